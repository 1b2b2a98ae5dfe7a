"""One training step, from the forward pass to new weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam
from torch.utils.hooks import RemovableHandle

from torchfit._base.clipping import Clipping, total_norm
from torchfit._base.contracts import Logs, RawBatch, Step, StepOutput
from torchfit._base.rates import reconcile_rate, scale_rates
from torchfit._update.average import WeightAverage
from torchfit._update.binding import is_stock, needs_closure, parameters_of
from torchfit._update.modes import OptimizerModes
from torchfit._update.precision import unscale
from torchfit._update.schedule import Schedule
from torchfit._update.warmup import Warmup
from torchfit._update.window import Gradients, Window
from torchfit.optimizers._decay import decay_weights

# Stands in for `optimizer.step()`, or returns False. Its argument is that of `Updater.apply`.
FusedUpdate = Callable[[bool], bool]


@dataclass
class Options:
    """What surrounds the optimizer's own step. It outlasts each `fit`."""

    accumulation_steps: int
    scaler: torch.amp.GradScaler | None
    clipping: Clipping | None
    decay: float
    average: WeightAverage | None
    device: torch.device
    warmup: Warmup | None = None
    window: Window = field(default_factory=Window)

    @property
    def deferring(self) -> str | None:
        """The setting, if any, under which the gradients need more work after a backward pass."""
        if self.accumulation_steps > 1:
            return f"gradient_accumulation_steps={self.accumulation_steps}"
        return None if self.scaler is None else 'precision="mixed_float16"'

    def check(self, optimizer: Optimizer, *, has_closure: bool = False) -> None:
        if self.deferring and (has_closure or needs_closure(optimizer)):
            raise ValueError(
                f"{type(optimizer).__name__} evaluates each batch several times, which rules out "
                f"{self.deferring}. Drop that setting, or choose another optimizer."
            )


class Updater:
    """The order is Keras's: accumulate, unscale, clip, decay, update, average, schedule."""

    def __init__(
        self,
        optimizer: Optimizer,
        options: Options,
        schedule: Schedule | None,
        fused: FusedUpdate | None,
        modes: OptimizerModes,
    ) -> None:
        self.optimizer, self.options, self.schedule = optimizer, options, schedule
        self._fused, self.modes = fused, modes
        # Whether the module may hold other weights than the steps need.
        self.swaps_weights = options.average is not None or bool(modes)
        self._needs_closure = fused is None and needs_closure(optimizer)
        self.check_gradients: Callable[[], None] | None = None  # may refuse an update, by raising
        self.observers: list[Callable[[Callable[[], Tensor]], None]] = []  # each is given `gradient_norm`
        self.has_updated = bool(optimizer.state)
        self._hooks: list[RemovableHandle] = []
        self._depth = (
            0  # of nested `optimizer.step` calls. A subclass's call of its parent fires the hooks again.
        )
        if fused is not None and schedule is not None:
            # A scheduler warns unless it has seen `optimizer.step`, which does nothing without gradients.
            optimizer.zero_grad()
            optimizer.step()

    def use_live_weights(self) -> None:
        """Give the module the weights that training works on."""
        if not self.swaps_weights:
            return
        if (average := self.options.average) is not None:
            if average.swapped:
                average.swap()
            average.catch_up()
        self.modes.take_back()

    def release_weights(self) -> None:
        """Training pauses, and others may now score, save or set the weights."""
        self.modes.release()
        if self.options.average is not None:
            self.options.average.watch()

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """For code that may score, save or set the weights in the middle of an epoch."""
        average = self.options.average
        with self.modes.evaluating():
            try:
                yield
            finally:
                if average is not None:
                    if average.swapped and self.modes:  # the optimizer must get its own weights back
                        average.swap()
                    average.catch_up()

    def step(self, forward: Callable[..., StepOutput], *batch: RawBatch) -> StepOutput:
        """Train on one batch, and return the output of the first call to `forward(*batch)`."""
        if self._hooks:
            return self._step_without_hooks(partial(forward, *batch))
        self.begin_step()
        return self.finish_step(forward(*batch), forward, *batch)

    def begin_step(self) -> None:
        self.use_live_weights()
        # The stock method does no more than the loop below, but spends 20 µs on a profiler's mark.
        if getattr(self.optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def finish_step(
        self, output: StepOutput, forward: Callable[..., StepOutput], *batch: RawBatch
    ) -> StepOutput:
        """Learn from `output`. Some optimizers call `forward(*batch)` again."""
        options = self.options
        objective = _objective(output)
        if output.has_diverged(objective):
            return output
        if options.accumulation_steps > 1:
            last = options.window.batches + 1 >= options.accumulation_steps
            terms = {name: term for name, term in output.terms.items() if term.factor}
            options.window.add(
                terms, parameters_of(self.optimizer), partial(self.backward, ends_step=last), last
            )
            if last:
                self.end_pass()
        elif self._needs_closure:
            self._update_by_closure(partial(forward, *batch), [objective])
        else:
            self.backward(objective)
            try:
                self.update()
            except Exception as error:
                # SAM's `step` declares its closure optional, but needs it beside the ready gradients.
                if is_stock(self.optimizer) or "closure" not in str(error).lower():
                    raise
                options.check(self.optimizer, has_closure=True)
                self._update_by_closure(partial(forward, *batch), [])
        return output

    def accumulate(self, output: StepOutput, gradients: Mapping[str, Gradients]) -> None:
        """Learn from a batch whose backward passes have run already, one for each term."""
        window = self.options.window
        window.add_gradients({name: term for name, term in output.terms.items() if term.factor}, gradients)
        if window.batches >= self.options.accumulation_steps:
            self.end_pass()

    def end_pass(self) -> None:
        """Apply the batches that are still waiting, as a whole step."""
        if self.options.window.batches:
            self.options.window.close(parameters_of(self.optimizer))
            self.update()

    def end_epoch(self, logs: Logs) -> None:
        if self.schedule is not None and not self.schedule.per_step:
            self._tick(logs)

    def users_step(self, step: Step, recorded: Callable[[], StepOutput], raw: RawBatch) -> StepOutput:
        """Run a `train_step` that may call `optimizer.step()` itself. Hooks then apply the options.

        `recorded` gives the rows and the loss terms that the step has reported so far.
        """
        self.use_live_weights()
        self._add_hooks()
        try:
            return step(raw)
        finally:
            self._remove_hooks()

    def backward(self, objective: Tensor, retain_graph: bool = False, *, ends_step: bool = True) -> None:
        scaler = self.options.scaler
        (objective if scaler is None else scaler.scale(objective)).backward(retain_graph=retain_graph)

    def update(self) -> None:
        """Apply the gradients that a backward pass has left."""
        scaler = self.options.scaler
        if scaler is None or (
            self._with_gradients() and unscale(scaler, self.optimizer, self.options.device)
        ):
            self.apply()

    def apply(self, as_before: bool = False) -> None:
        """Apply finished gradients. `as_before` says that only values have changed since the last call."""
        self._before_update()
        if self._fused is None or not self._fused(as_before):
            self._densify()
            self.optimizer.step()
        self._after_update()

    def _update_by_closure(self, forward: Callable[[], StepOutput], waiting: list[Tensor]) -> None:
        def closure() -> Tensor:
            self.optimizer.zero_grad()
            objective = waiting.pop() if waiting else _objective(forward())
            self.backward(objective)
            return objective.detach()

        reconcile_rate(self.optimizer)
        self.optimizer.step(self._with_options(closure))
        self._after_update()

    def _with_options(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def prepared() -> Any:
            loss = closure()
            self._before_update()
            self._densify()
            return loss

        return prepared

    def _before_update(self) -> None:
        self.has_updated = True
        if self.check_gradients is not None:
            self.check_gradients()
        reconcile_rate(self.optimizer)
        for observer in self.observers:
            observer(self.gradient_norm)
        options = self.options
        if options.clipping is not None and (parameters := self._with_gradients()):
            options.clipping.apply(parameters)
        if options.decay:
            decay_weights(self.optimizer, options.decay)

    def _after_update(self) -> None:
        if self.options.average is not None:
            self.options.average.update()
        warmup, ticks = self.options.warmup, self.schedule is not None and self.schedule.per_step
        if warmup is not None and warmup.is_active:
            warmup.done += 1
            if ticks and not warmup.delays_schedule:
                self._tick()
            warmup.apply(self.optimizer)
        elif ticks:
            self._tick()

    def _tick(self, logs: Logs | None = None) -> None:
        """A scheduler may compute each rate from the one before, so it must see the full ones."""
        assert self.schedule is not None
        if (warmup := self.options.warmup) is not None and "warmup" in self.optimizer.param_groups[0]:
            scale_rates(self.optimizer, 1.0)
            self.schedule.tick(logs)
            warmup.apply(self.optimizer)
        else:
            self.schedule.tick(logs)

    def gradient_norm(self) -> Tensor:
        return total_norm(self._with_gradients())

    def _with_gradients(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]

    def _densify(self) -> None:
        optimizer = self.optimizer
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is not None and gradient.is_sparse and not _takes_sparse(optimizer, group):
                    parameter.grad = gradient.to_dense()

    def _step_without_hooks(self, forward: Callable[[], StepOutput]) -> StepOutput:
        self._remove_hooks()
        try:
            return self.step(forward)
        finally:
            self._add_hooks()

    def _add_hooks(self) -> None:
        self._depth = 0
        self._hooks = [
            self.optimizer.register_step_pre_hook(self._before_users_step),
            self.optimizer.register_step_post_hook(self._after_users_step),
        ]

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_users_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.options.deferring:
            raise RuntimeError(
                f"`train_step` calls `optimizer.step()` itself, which bypasses {self.options.deferring}. "
                "Override `compute_loss` instead, call `super().train_step(data)`, or drop that setting."
            )
        self._depth += 1
        if self._depth > 1:
            return None
        reconcile_rate(optimizer)
        if len(args) > 1 and callable(args[1]):
            return (optimizer, self._with_options(args[1]), *args[2:]), kwargs
        if kwargs.get("closure") is not None:
            return args, {**kwargs, "closure": self._with_options(kwargs["closure"])}
        self._before_update()
        self._densify()
        return None

    def _after_users_step(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._after_update()


def _objective(output: StepOutput) -> Tensor:
    objective = output.total_loss() if any(term.factor for term in output.terms.values()) else None
    if not (isinstance(objective, Tensor) and objective.requires_grad):
        raise RuntimeError(
            "The loss does not depend on any trainable parameter, so it has no gradient. Look for `detach`, "
            "`item`, `argmax`, NumPy or `no_grad` in `forward` and in the loss, and for `loss_weights` of 0."
        )
    return objective


def _takes_sparse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if isinstance(optimizer, (SGD, Adagrad)):
        return not (group["weight_decay"] or group["fused"])
    return isinstance(optimizer, SparseAdam) or not is_stock(optimizer)
