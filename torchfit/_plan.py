"""The one place that chooses between fast paths and the reference path, and records why."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torchfit._capture import CapturedForward, CapturedStep, gains_from_replay
from torchfit._contracts import Step
from torchfit._data import Cursor, Shuttle, Source
from torchfit._distributed import replicas
from torchfit._inspect import choose_batch_size, impurity
from torchfit._private import has_hooks, has_tensor_hooks
from torchfit._steps.forward import Forward
from torchfit._steps.layout import Batch
from torchfit._update.binding import needs_closure, parameters_of
from torchfit.callbacks._dispatch import Dispatch

if TYPE_CHECKING:
    from torchfit._passes import Scorekeeping

# Below these counts, setting a fast path up costs more than it saves.
_BATCHES_WORTH_PROBING = 16
_BATCHES_WORTH_RECORDING = 4
_STEPS_WORTH_RECORDING = 100
_ROWS_TO_PROBE = 32
# CUDA graphs and the shuttle. They come on once their tests, which set this, have passed on a real GPU.
CUDA_PATHS = False


class Choice(NamedTuple):
    used: bool
    detail: str


class Plan:
    """The fast paths of the latest `fit`, `evaluate` and `predict`, and why the others were not taken."""

    def __init__(self) -> None:
        self.calls: dict[str, dict[str, Choice]] = {}

    def __repr__(self) -> str:
        lines = []
        for call, choices in self.calls.items():
            lines.append(f"{call}:")
            for path, (used, detail) in choices.items():
                lines.append(f"  {path:<18} {'yes' if used else 'no'}{f' ({detail})' if detail else ''}")
        return "\n".join(lines) or "No plan yet: each call of fit, evaluate or predict makes its own."


class Planner:
    """Makes the choices of one call."""

    def __init__(self, plan: Plan, call: str, run_eagerly: bool) -> None:
        self.choices = plan.calls[call] = {}
        self.call, self.run_eagerly = call, run_eagerly
        self._shuttle: Shuttle | None = None
        self._lasting_step: Step | None = None
        self._module_call: Callable[..., Any] | None = None

    def allows(self, path: str, obstacle: Callable[[], str | None]) -> bool:
        reason = "run_eagerly=True" if self.run_eagerly else obstacle()
        self.choices[path] = Choice(reason is None, reason or "")
        return reason is None

    def refuse(self, path: str, reason: str) -> None:
        self.choices[path] = Choice(False, reason)

    def gathered(self, source: Source, device: torch.device, *, reread: bool) -> Source:
        """`reread` tells that the call reads the data again, and that no callback can change it meanwhile."""
        if CUDA_PATHS and device.type == "cuda" and self._shuttle is None:
            self._shuttle = Shuttle(device, torch.cuda.mem_get_info(device)[0] // 8 if reread else 0)
        fast = source if self.run_eagerly else source.gathered(device, self._shuttle)
        allowed = self.allows("whole batches", lambda: fast if isinstance(fast, str) else None)
        return fast if allowed and not isinstance(fast, str) else source

    def training_step(self, keeping: Scorekeeping, cursor: Cursor, epochs: int, dispatch: Dispatch) -> Step:
        """The step for the next epoch. Call it in train mode."""
        if self._lasting_step is not None:
            return self._lasting_step
        model, source = keeping.model, cursor.source
        users = dispatch.of_users()
        # The user's code may change the module between epochs, so a recording then lasts for one.
        lasts = not users.callbacks and model._override("test_step") is None
        epochs = epochs if lasts else 1
        steps = (cursor.num_batches or 0) * epochs
        step = keeping.step
        if self.allows("captured step", partial(_capture_obstacle, keeping, steps, users)):
            assert keeping.updater is not None
            step = CapturedStep(
                step,
                keeping.task,
                keeping.updater.apply,
                model.module,
                model.device,
                rows=lambda rows: rows == source.batch_size or epochs >= _STEPS_WORTH_RECORDING,
                report=partial(self.refuse, "captured step"),
            )
        self._lasting_step = step if lasts else None
        return step

    def rebatched(self, source: Source, forward: Forward, obstacle: str | None) -> Source:
        """`source` in batches of the size that runs fastest. Call it in eval mode, after `gathered`."""
        forward.call = self._module_call = self._module_call or forward.call
        if not self.choices["whole batches"].used:
            obstacle = "the data is read batch by batch"
        elif (source.num_batches or 0) < _BATCHES_WORTH_PROBING or (source.rows or 0) < _ROWS_TO_PROBE:
            obstacle = obstacle or "too few batches to gain"
        if not self.allows("own batch size", lambda: obstacle):
            return source

        def sample(rows: int) -> Batch:
            if forward.is_fresh:  # its first call differs from the later ones, which are compared
                forward(forward.read(source.sample(rows)))
            return forward.read(source.sample(rows))

        rows = choose_batch_size(forward.module, forward, sample, source.batch_size or 1, forward.device)
        fast = rows if isinstance(rows, str) else source.rebatched(rows)
        if isinstance(fast, str):
            self.refuse("own batch size", fast)
            return source
        self.choices["own batch size"] = Choice(True, f"{rows} rows")
        self._capture_forward(forward, fast)
        return fast

    def _capture_forward(self, forward: Forward, source: Source) -> None:
        def obstacle() -> str | None:
            if forward.call is not forward.module or forward.autocast_dtype or forward.integer_layers:
                return "the module is compiled or its inputs are cast"
            if (source.num_batches or 0) < _BATCHES_WORTH_RECORDING:
                return "too few batches to gain"
            return None if gains_from_replay(forward.module, forward.device) else "no kernel would gain"

        if self.allows("captured forward", obstacle):
            report = partial(self.refuse, "captured forward")
            forward.call = CapturedForward(forward.module, forward.device, report)


def _capture_obstacle(keeping: Scorekeeping, steps: int, users: Dispatch) -> str | None:
    model = keeping.model
    settings, module = model._compiled().optimization.describe(), model.module
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if keeping.runs_user_code:
        return "a step or `compute_loss` is overridden"
    if users.watches_batches("train") or users.listeners("on_step") or users.listeners("on_resume_point"):
        return "a callback runs between batches"
    if steps < _STEPS_WORTH_RECORDING:
        return "too few steps to gain"
    devices = ("cpu", "cuda") if CUDA_PATHS else ("cpu",)
    if model.device.type not in devices or any(one.device != model.device for one in trainable):
        return f"the module is not wholly on {' or '.join(devices)}"
    if replicas().count > 1:
        return "several processes are training"
    if model._compiled().jit_compile or torch.is_anomaly_enabled():
        return "torch.compile or anomaly detection is on"
    if settings["gradient_accumulation_steps"] > 1 or settings["precision"] == "mixed_float16":
        return "gradients are accumulated or scaled"
    if needs_closure(model.optimizer) or {*trainable} - {*parameters_of(model.optimizer)}:
        return "the optimizer needs a closure or lacks some parameters"
    if not keeping.recipe.has_rowwise_loss() or any(map(has_hooks, keeping.recipe.loss_modules)):
        return "the loss is the user's own code"
    if keeping.source is None or keeping.source.labels(keeping.target_of) is None:
        return "the targets are not known in advance"
    if any(map(has_tensor_hooks, trainable)):
        return "a parameter has hooks"
    return impurity(module)
