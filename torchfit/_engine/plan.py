"""The one place that chooses between fast paths and the reference path, and records why."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfit._base.contracts import Phase, Step
from torchfit._base.devices import abilities, free_bytes, is_host
from torchfit._base.modes import no_trace
from torchfit._base.readings import Readings
from torchfit._base.torch_internals import has_hooks, has_tensor_hooks
from torchfit._base.tree import leaves, map_tensors, tensors
from torchfit._data import Changes, Cursor, Source, has_users_hooks
from torchfit._distributed import replicas
from torchfit._fast.batch_size import choose_batch_size
from torchfit._fast.device_cache import DeviceCache
from torchfit._fast.inference import CapturedForward, gains_from_replay
from torchfit._fast.purity import impurity
from torchfit._fast.training import CapturedStep, Training
from torchfit._steps.batches import Batch
from torchfit._steps.forward import Forward
from torchfit._update.binding import parameters_of
from torchfit.callbacks import LearningRateScheduler
from torchfit.callbacks._dispatch import Dispatch

if TYPE_CHECKING:
    from torchfit._engine.passes import ScoredPass
    from torchfit.model import Model

# Below these counts, setting a fast path up costs more than it saves.
_BATCHES_WORTH_PROBING = 16
_BATCHES_WORTH_RECORDING = 4
_BATCHES_WORTH_PROVING = 50
_STEPS_WORTH_RECORDING = 100
_ROWS_TO_PROBE = 32


class Choice(NamedTuple):
    used: bool
    detail: str


class Plan:
    """How each output is read and on what evidence, and which fast paths the latest calls took and why."""

    def __init__(self) -> None:
        self.readings = Readings()
        self.calls: dict[str, dict[str, Choice]] = {}

    def __repr__(self) -> str:
        lines = self.readings.lines()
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
        self.first_form: str | None = None
        self._cache: DeviceCache | None = None
        self._lasting_step: Step | None = None

    def allows(self, path: str, obstacle: Callable[[], str | None]) -> bool:
        reason = "run_eagerly=True" if self.run_eagerly else obstacle()
        self.choices[path] = Choice(reason is None, reason or "")
        return reason is None

    def refuse(self, path: str, reason: str) -> None:
        self.choices[path] = Choice(False, reason)

    def gathered(self, source: Source, device: torch.device, *, reread: bool) -> Source:
        """`reread` tells that the call reads the data again. Set the source's `changes` first."""
        if abilities(device).is_proven and self._cache is None:
            room = free_bytes(device) // 8 if reread and not source.changes else 0
            self._cache = DeviceCache(device, room)
        fast = source if self.run_eagerly else source.gathered(device, self._cache)
        fast = fast if isinstance(fast, str) else source.stale_copies() or fast
        allowed = self.allows("whole batches", lambda: fast if isinstance(fast, str) else None)
        return fast if allowed and not isinstance(fast, str) else source

    def training_step(self, keeping: ScoredPass, cursor: Cursor, epochs: int, dispatch: Dispatch) -> Step:
        """The step for the next epoch. Call it in train mode."""
        if self._lasting_step is not None:
            return self._lasting_step
        model, updater, users = keeping.model, keeping.updater, dispatch.of_users()
        assert updater is not None
        # The user's code may change the module between epochs, so a recording then lasts for one.
        lasts = (
            _is_alone(model, dispatch)
            and not has_users_hooks(cursor.source.origin)
            and not _impurity("the schedule", updater.users_code(per_step=False))
        )
        epochs = epochs if lasts else 1
        step, steps = keeping.step, (cursor.num_batches or 0) * epochs
        if self.allows("captured step", partial(_capture_obstacle, keeping, steps, users)):
            updater.use_live_weights()
            is_gathered = self._is_gathered(keeping.source, model.device)
            training = Training(
                step,
                keeping.surveyed_task,
                None if is_gathered else keeping.survey,
                updater.apply,
                parameters_of(model.optimizer),
                nn.ModuleList(model._modules()),
                model.device,
            )
            is_common = partial(_is_common, cursor.source, epochs) if is_gathered else self._is_like_the_first
            step = CapturedStep(training, is_common, partial(self.refuse, "captured step"))
        self._lasting_step = step if lasts else None
        return step

    def _is_gathered(self, source: Source | None, device: torch.device) -> bool:
        """Whether this epoch's batches are all cut from one table, whose labels have been checked."""
        if source is None or source.changes is Changes.BETWEEN_BATCHES or source.stale_copies():
            return False
        # Asked anew, because a callback may have swapped the data set's transform.
        return not isinstance(source.gathered(device), str)

    def _is_like_the_first(self, raw: Any) -> bool:
        """Batches that we do not cut may all differ. A backup keeps the first's form, to choose alike."""
        if not all(type(one) is Tensor and _is_plain(one) for one in leaves(raw) if one is not None):
            return False
        form = repr(map_tensors(lambda one: (one.shape, one.stride(), one.dtype, one.device), raw))
        self.first_form = self.first_form or form
        return form == self.first_form

    def rebatched(self, source: Source, forward: Forward, obstacle: str | None) -> Source:
        """`source` in batches of the size that runs fastest. Call it in eval mode, after `gathered`."""
        if isinstance(forward.call, CapturedForward):  # of an earlier pass, whose weights were others
            forward.call = forward.module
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

        module, device, size = forward.module, forward.device, source.batch_size or 1
        # Large tensors cost a replay less, since it keeps their memory mapped.
        stretch = 4 if gains_from_replay(module, device, size) and not _replay_obstacle(forward) else 1
        with no_trace(module, device, is_observed=True):
            probe = forward.guarded(forward, is_probe=True)
            rows = choose_batch_size(module, probe, sample, size, device, source.rows or 0, stretch)
        fast = rows if isinstance(rows, str) else source.rebatched(rows)
        if isinstance(fast, str):
            self.refuse("own batch size", fast)
            return source
        self.choices["own batch size"] = Choice(True, f"{rows} rows")
        return fast

    def capture_forward(self, forward: Forward, source: Source, batches: int, obstacle: str | None) -> None:
        """Have `forward` replay its module, if that gains. Call it after `rebatched`."""

        is_proven = self.choices["own batch size"].used

        def first_obstacle() -> str | None:
            if reason := obstacle or _replay_obstacle(forward):
                return reason
            if batches < (_BATCHES_WORTH_RECORDING if is_proven else _BATCHES_WORTH_PROVING):
                return "too few batches to gain"
            if not gains_from_replay(forward.module, forward.device, source.batch_size or 1):
                return "no kernel would gain"
            if is_proven:
                return None
            return _impurity("reading the data", source.users_code()) or impurity(forward.module)

        if self.allows("captured forward", first_obstacle):
            report = partial(self.refuse, "captured forward")
            forward.call = CapturedForward(forward.module, forward.device, report, is_rowwise=is_proven)


def changes_to(
    source: Source, dispatch: Dispatch, phase: Phase, *, is_overridden: bool, steps: int | None = None
) -> Changes:
    """When the user's code gets a turn, in which it may change the data that `source` reads.

    `is_overridden` tells that a step is the user's own. `steps` is `steps_per_epoch`.
    """
    if is_overridden or dispatch.of_users().runs_between_batches(phase):
        return Changes.BETWEEN_BATCHES
    if not (_calls_users_code(dispatch) or has_users_hooks(source.origin)):
        return Changes.NEVER
    ends_amid_a_pass = steps is not None and steps < (source.num_batches or math.inf)
    return Changes.BETWEEN_BATCHES if ends_amid_a_pass else Changes.BETWEEN_PASSES


def _calls_users_code(dispatch: Dispatch) -> bool:
    schedules = [one.schedule for one in dispatch.callbacks if isinstance(one, LearningRateScheduler)]
    return bool(dispatch.of_users().callbacks) or any(map(impurity, schedules))


def _is_alone(model: Model, dispatch: Dispatch) -> bool:
    """Whether no callback or override can change the module between epochs."""
    if _calls_users_code(dispatch) or model._override("test_step"):
        return False
    kinds = {type(part) for module in model._modules() for part in module.modules()}
    return all(kind.train is nn.Module.train and kind.eval is nn.Module.eval for kind in kinds)


def _replay_obstacle(forward: Forward) -> str | None:
    if not is_host(forward.device) or forward.own_loss:
        return "the module is not on the CPU, or computes its own loss"
    if forward.call is not forward.module or forward.autocast_dtype or forward.integer_layers:
        return "the module is compiled or its inputs are cast"
    return None


def _is_common(source: Source, epochs: int, raw: Any) -> bool:
    return len(tensors(raw)[0]) == source.batch_size or epochs >= _STEPS_WORTH_RECORDING


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.requires_grad)


def _impurity(subject: str, functions: Iterable[Any] | None) -> str | None:
    is_pure = functions is not None and not any(map(impurity, functions))
    return None if is_pure else f"{subject} runs code that may have effects"


def _device_obstacle(model: Model, trainable: list[Tensor]) -> str | None:
    if any(one.device != model.device for one in trainable):
        return "the module is on several devices"
    if is_host(model.device):
        return None
    if not (abilities(model.device).has_graphs and abilities(model.device).is_proven):
        return f"it is off on {model.device.type}"
    return "a graph could not check an embedding's ids" if model._guards().lookups else None


def _capture_obstacle(keeping: ScoredPass, steps: int, users: Dispatch) -> str | None:
    model, updater, source, objectives = keeping.model, keeping.updater, keeping.source, keeping.objectives
    assert updater is not None
    assert source is not None
    if keeping.runs_user_code:
        return "a step or `compute_loss` is overridden"
    if users.runs_between_batches("train"):
        return "a callback runs between batches"
    if steps < _STEPS_WORTH_RECORDING:
        return "too few steps to gain"
    trainable = [parameter for parameter in parameters_of(model.optimizer) if parameter.requires_grad]
    if reason := _device_obstacle(model, trainable):
        return reason
    if replicas().count > 1:
        return "several processes are training"
    if model._compiled().jit_compile or torch.is_anomaly_enabled():
        return "torch.compile or anomaly detection is on"
    if {one for one in model.module.parameters() if one.requires_grad} - {*trainable}:
        return "the optimizer lacks some parameters"
    if any(map(has_tensor_hooks, trainable)) or any(map(has_hooks, objectives.loss_modules)):
        return "a parameter or the loss has hooks"
    # What runs between steps could change what the module reads, and a recording would not follow.
    return (
        updater.capture_obstacle()
        or _impurity("the schedule", updater.users_code(per_step=True))
        or _impurity("reading the data", source.users_code())
        or _impurity(
            "the loss", [one.function for one in objectives.criteria.values() if one and one.function]
        )
        or impurity(model.module)
    )
