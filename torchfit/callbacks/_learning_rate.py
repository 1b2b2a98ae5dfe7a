"""Callbacks that change the learning rate between epochs. They act on every parameter group."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchfit._base.contracts import Logs, Run
from torchfit._base.rates import full_rate, set_full_rate
from torchfit.callbacks._base import Callback, as_number
from torchfit.callbacks._monitor import LEARNING_RATE, MonitorCallback
from torchfit.callbacks._progress import announce_at
from torchfit.errors import check_count, warn

if TYPE_CHECKING:
    from torchfit.model import Model


def learning_rates(model: Model) -> list[float]:
    return [float(group["lr"]) for group in model.optimizer.param_groups]


def _full_rates(model: Model) -> list[float]:
    return [full_rate(group) for group in model.optimizer.param_groups]


def _set_learning_rates(model: Model, rates: list[float]) -> None:
    for group, rate in zip(model.optimizer.param_groups, rates, strict=True):
        set_full_rate(group, rate)


class _RateCallback(Callback):
    _run: Run | None = None

    def on_run_ready(self, run: Run) -> None:
        if run.has_schedule:
            raise ValueError(
                f"{type(self).__name__} and the compiled schedule, an `lr_schedule` or the optimizer's own, "
                "would each overwrite the other's learning rate. Keep one of them. For a decay that "
                "ReduceLROnPlateau can cut further, use LearningRateScheduler(lambda epoch, rate: rate * "
                "0.9) in place of the schedule."
            )
        self._run = run

    def on_teardown(self) -> None:
        self._run = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def _log_rate(self, logs: Logs | None) -> None:
        if self._run is not None and "" not in (in_use := self._run.optimizers_in_use()):
            self._run = None  # so that it warns once
            warn(
                f"{type(self).__name__} has no effect: it sets and logs the rate of `self.optimizer`, but "
                f"the step has used only {', '.join(in_use)}. Build each of those with a schedule."
            )
        if logs is not None:
            logs[LEARNING_RATE] = learning_rates(self.model)[0]


def _listed(rates: list[float]) -> str:
    return ", ".join(f"{rate:.4g}" for rate in dict.fromkeys(rates))


class LearningRateScheduler(_RateCallback):
    """Set the rate to `schedule(epoch, rate)`, or `schedule(epoch)`, as each epoch begins."""

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        if not callable(schedule):
            raise TypeError(
                f"`schedule` must be a function of (epoch, rate) or (epoch), but is {schedule!r}. "
                "A torch scheduler goes to compile(lr_schedule=...)."
            )
        self.schedule = schedule
        self.verbose = verbose

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        rates = [self._next_rate(epoch, rate) for rate in _full_rates(self.model)]
        _set_learning_rates(self.model, rates)
        announce_at(epoch, f"LearningRateScheduler set the learning rate to {_listed(rates)}.", self.verbose)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._log_rate(logs)

    def _next_rate(self, epoch: int, rate: float) -> float:
        arguments: tuple[float, ...] = (epoch, rate)
        try:
            inspect.signature(self.schedule).bind(*arguments)
        except TypeError:
            arguments = (epoch,)
        returned = self.schedule(*arguments)
        new_rate = as_number(returned)
        if new_rate is None or not 0 <= new_rate < math.inf:
            raise ValueError(
                f"`schedule` must return a finite rate of at least 0, but gave {returned!r} at epoch {epoch}."
            )
        return new_rate


class ReduceLROnPlateau(MonitorCallback, _RateCallback):
    """Multiply the rate by `factor`, down to `min_lr`, after `patience` epochs without improvement.

    Counting starts again `cooldown` epochs after each reduction. With `initial_epoch` it goes on.
    """

    _state_names = ("wait", "cooldown_counter")

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, verbose, min_delta)
        if not 0 <= factor < 1:
            raise ValueError(f"`factor` must be at least 0 and below 1, but is {factor!r}.")
        check_count("patience", patience, minimum=0)
        check_count("cooldown", cooldown, minimum=0)
        self.factor = factor
        self.patience = patience
        self.cooldown = cooldown
        self.min_lr = min_lr
        self.wait = self.cooldown_counter = 0
        self._cut: tuple[int, tuple[float, float]] | None = None  # its epoch, and the rate before and after

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self.best = self._cut = None
        self.wait = self.cooldown_counter = 0
        # With `initial_epoch`, count the earlier epochs again to find where the patience stands.
        for epoch, value in self._earlier_values(since_compile=True).items():
            if self._ends_patience(value):
                if self._misses_reduction(epoch):
                    self._reduce(epoch)
                self._start_cooldown()

    def _misses_reduction(self, epoch: int) -> bool:
        """Whether the last earlier epoch was saved before its reduction, by a preceding callback."""
        history = self.model.history
        if history is None or epoch != history.initial_epoch - 1:
            return False
        rate = learning_rates(self.model)[0]
        return bool(history.earlier_logs()[epoch].get(LEARNING_RATE, rate) == rate)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        self._log_rate(logs)
        self._warn_if_undone(epoch)
        value = self._read(logs)
        if value is not None and self._ends_patience(value):
            self._reduce(epoch)

    def _warn_if_undone(self, epoch: int) -> None:
        """A cut is undone if the next epoch's rate is nearer to the old one than to the new one."""
        if self._cut is not None and self._cut[0] == epoch - 1:
            before, after = self._cut[1]
            if _full_rates(self.model)[0] > (before + after) / 2:
                warn(
                    "Something has undone the cut of ReduceLROnPlateau. A LearningRateScheduler must build "
                    "on the present rate, as `lambda epoch, rate: rate * 0.9` does."
                )

    def _ends_patience(self, value: float) -> bool:
        """Count an epoch, and tell whether a reduction is due."""
        if self.in_cooldown():
            self.cooldown_counter -= 1
        if self._is_improvement(value, self.best):
            self.best = value
            self.wait = 0
        elif not self.in_cooldown():
            self.wait += 1
            return self.wait >= self.patience
        return False

    def _start_cooldown(self) -> None:
        self.wait = 0
        self.cooldown_counter = self.cooldown

    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def _reduce(self, epoch: int) -> None:
        rates = _full_rates(self.model)
        # A group that is already below the floor stays where it is.
        reduced = [min(rate, max(rate * self.factor, self.min_lr)) for rate in rates]
        if all(math.isclose(old, new, rel_tol=1e-6) for old, new in zip(rates, reduced, strict=True)):
            return
        _set_learning_rates(self.model, reduced)
        self._cut = epoch, (rates[0], reduced[0])
        self._start_cooldown()
        announce_at(epoch, f"ReduceLROnPlateau cut the learning rate to {_listed(reduced)}.", self.verbose)
