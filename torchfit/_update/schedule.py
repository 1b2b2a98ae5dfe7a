"""Learning-rate schedules: the user's own scheduler, or one that is made anew to span each `fit`."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchfit import optimizers
from torchfit._base.contracts import Logs
from torchfit._base.rates import reconcile_rate, set_group_rate
from torchfit._update.binding import settings_of
from torchfit.errors import ignored_warnings, unknown_name
from torchfit.optimizers._stepping import follow
from torchfit.optimizers.schedules import LearningRateSchedule


def one_cycle(optimizer: Optimizer, total: int, rise: int | None = None) -> LRScheduler:
    """`rise` is the number of ticks up to the peak, which torch needs to be 2 or more."""
    peaks = [float(group["lr"]) for group in optimizer.param_groups]
    share = 0.3 if rise is None else min(max(rise, 2), total - 0.5) / total
    return lr_scheduler.OneCycleLR(optimizer, peaks, total, pct_start=share, cycle_momentum=False)


_NAMED: dict[str, Callable[[Optimizer, int], LRScheduler]] = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "linear": lambda optimizer, total: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total),
    "onecycle": one_cycle,
}


class Following(LRScheduler):
    """One of Keras's schedules as a torch scheduler. It gets its optimizer once that is built."""

    def __init__(self, schedule: LearningRateSchedule) -> None:
        self.schedule = schedule

    def step(self, epoch: int | None = None) -> None:
        follow(self.schedule, self.optimizer, 1)

    def state_dict(self) -> dict[str, Any]:
        return {}


def schedule_object(optimizer: Any, learning_rate: Any, lr_schedule: Any) -> LearningRateSchedule | None:
    """The one of Keras's schedules that `compile` got, in any of its three places."""
    own = optimizer.learning_rate if isinstance(optimizer, optimizers.Optimizer) else None
    rate = learning_rate if learning_rate is not None and not isinstance(learning_rate, Mapping) else own
    found = [one for one in (rate, lr_schedule) if isinstance(one, LearningRateSchedule)]
    others = [one for one in (learning_rate, lr_schedule) if one is not None and [one] != found]
    if found and others:
        raise ValueError(
            f"{type(found[0]).__name__} gives the whole rate, so it cannot go with {others[-1]!r:.60} as "
            "`learning_rate` or `lr_schedule`. Keep one of them."
        )
    return found[0] if found else None


def checked_interval(schedule: Any, interval: str | None, optimizer: Any) -> str | None:
    """Check `lr_schedule` and `lr_interval`, and return "step" or "epoch" if there is a schedule."""
    if interval not in (None, "step", "epoch"):
        raise unknown_name("`lr_interval`", interval, ("step", "epoch"))
    if schedule is None:
        if interval is not None:
            raise ValueError(
                f"`lr_interval` is {interval!r}, but there is no `lr_schedule` for it to apply to."
            )
        return None
    if isinstance(schedule, LearningRateSchedule):
        return interval or "step"
    if isinstance(schedule, LRScheduler):
        return _interval_of(schedule, interval, optimizer)
    if isinstance(schedule, str):
        if schedule not in _NAMED:
            error = unknown_name("`lr_schedule`", schedule, _NAMED)
            raise ValueError(f"{error} torchfit.optimizers.schedules has others, such as ExponentialDecay.")
    elif not callable(schedule) or not _takes_two_arguments(schedule):
        raise TypeError(
            f"`lr_schedule` must be one of {', '.join(_NAMED)}, an object from torchfit.optimizers."
            f"schedules, a torch scheduler, or a function (optimizer, total_steps) -> scheduler, but is "
            f"{schedule!r}."
        )
    return interval or "step"


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    return True


def _interval_of(scheduler: LRScheduler, interval: str | None, optimizer: Any) -> str:
    name = type(scheduler).__name__
    if scheduler.optimizer is not optimizer:
        raise ValueError(
            f"`lr_schedule` is a {name} over another optimizer than `optimizer`. Pass the one that it was "
            "built on, or a function (optimizer, total_steps) -> scheduler."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        if interval == "step":
            raise ValueError(f'{name} watches the loss of each epoch, so it needs lr_interval="epoch".')
        if scheduler.mode == "max":
            raise ValueError(
                f'{name} has mode="max", but as `lr_schedule` it is given the loss, which should fall. To '
                'follow a metric, pass torchfit.callbacks.ReduceLROnPlateau("val_accuracy") to `fit` instead.'
            )
        return "epoch"
    if interval is None and not isinstance(scheduler, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)):
        raise ValueError(
            f'A {name} does not say what it counts. Pass lr_interval="epoch" or lr_interval="step".'
        )
    return interval or "step"


class Schedule:
    """Ticks a scheduler. One that the user built runs on from one `fit` to the next."""

    def __init__(self, scheduler: LRScheduler, interval: str | None) -> None:
        self.scheduler = scheduler
        self.per_step = interval == "step"

    def tick(self, logs: Logs | None = None) -> None:
        optimizer = self.scheduler.optimizer
        reconcile_rate(optimizer)
        self._advance(logs or {})
        reconcile_rate(optimizer)

    def _advance(self, logs: Logs) -> None:
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
            return
        # Under `validation_freq` some epochs lack val_loss, and the two losses must not be compared.
        # The choice is kept on the scheduler, so that it is saved beside its best value.
        watched = getattr(self.scheduler, "watched", None)
        if "val_loss" in logs and watched == "loss":
            self.scheduler.best, self.scheduler.num_bad_epochs = self.scheduler.mode_worse, 0
        monitor = "val_loss" if "val_loss" in logs else watched or "loss"
        if "val_loss" not in logs and (named := [key for key in logs if re.fullmatch("val_.+_loss", key)]):
            raise ValueError(
                "torch's ReduceLROnPlateau cannot be told which validation set to watch. Pass "
                f"torchfit.callbacks.ReduceLROnPlateau({named[0]!r}) to `fit` instead."
            )
        if monitor in logs:
            vars(self.scheduler)["watched"] = monitor
            self.scheduler.step(logs[monitor])
        elif watched is None:
            raise ValueError(
                f"ReduceLROnPlateau needs val_loss or loss, but the logs hold {', '.join(logs)}."
            )


class FitSchedule(Schedule):
    """A schedule that ends with one `fit`, and gives the optimizer its rates back afterwards.

    Of its `total` ticks, `skipped` belong to the epochs before `initial_epoch`.
    """

    def __init__(
        self, schedule: Any, interval: str | None, optimizer: Optimizer, total: int, skipped: int
    ) -> None:
        self._schedule, self._interval = schedule, interval
        self._start(optimizer, total, skipped)

    def _start(self, optimizer: Optimizer, total: int, skipped: int) -> None:
        schedule, interval = self._schedule, self._interval
        self.total, self._skipped, self._ticks = total, skipped, 0
        groups = optimizer.param_groups
        before = [settings_of(group) | {"lr": float(group["lr"])} for group in groups]
        for group in groups:
            group.pop("initial_lr", None)  # an earlier scheduler's peak would win over the present rate
        try:
            scheduler = (_NAMED[schedule] if isinstance(schedule, str) else schedule)(optimizer, total)
            if not isinstance(scheduler, LRScheduler):
                raise TypeError(f"`lr_schedule` must return a torch scheduler, but returned {scheduler!r}.")
            _interval_of(scheduler, interval, optimizer)
        except BaseException:
            undo_schedule(optimizer, list(map(_changes, groups, before)))
            raise
        super().__init__(scheduler, interval)
        self._undo = list(map(_changes, groups, before))
        reconcile_rate(optimizer)

    def skip_earlier_epochs(self, earlier: Sequence[Logs]) -> None:
        """Tick through the earlier epochs, since a scheduler may compute each rate from the one before."""
        is_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        with ignored_warnings(r"Detected call of `lr_scheduler\.step\(\)` before"):
            for logs in earlier if is_plateau else itertools.repeat({}, self._skipped):
                self.tick(logs)
        self._ticks = self._skipped

    def close(self) -> None:
        undo_schedule(self.scheduler.optimizer, self._undo)

    def state_dict(self) -> dict[str, Any]:
        return {
            "total": self.total,
            "skipped": self._skipped,
            "ticks": self._ticks,
            "undo": self._undo,
            "scheduler": self.scheduler.state_dict(),
        }

    def _had_short_epochs(self, state: dict[str, Any]) -> bool:
        """In a backup of release 0.1.0, epochs ended with the data, so they may have had fewer updates."""
        return "skipped" not in state and state["total"] < self.total - self._skipped

    def stretch_over_whole_epochs(self, state: dict[str, Any]) -> None:
        """Call it once the optimizer is loaded, since that brings the rate of the shorter curve."""
        if self._had_short_epochs(state):
            optimizer, skipped = self.scheduler.optimizer, self._skipped
            undo_schedule(optimizer, state["undo"])
            self._start(optimizer, self.total, skipped + state["ticks"])
            self.skip_earlier_epochs(())
            self._skipped = skipped

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._had_short_epochs(state):
            return
        total, skipped = state["total"], state.get("skipped", 0)
        if total != self.total:
            if total - skipped != self.total - self._skipped:
                raise ValueError(
                    f"The saved `lr_schedule` spans {total} updates, but this `fit` has {self.total}. "
                    "Continue with the same `epochs` and steps, or start afresh."
                )
            # It is the same `fit`, but it counted its earlier epochs differently. The saved schedule is used.
            self.close()
            self._start(self.scheduler.optimizer, total, skipped)
        self.scheduler.load_state_dict(state["scheduler"])
        self._ticks, self._undo = state["ticks"], state["undo"]

    def _advance(self, logs: Logs) -> None:
        if self._ticks >= self.total:
            return
        self._ticks += 1
        # If a callback has changed a rate, the rest of the curve is scaled to pass through the new one.
        groups = self.scheduler.optimizer.param_groups
        planned = [float(rate) for rate in self.scheduler.get_last_lr()]
        scales = [
            float(group["lr"]) / rate if rate else 1.0 for group, rate in zip(groups, planned, strict=True)
        ]
        for group, rate in zip(groups, planned, strict=True):
            set_group_rate(group, rate)
        super()._advance(logs)
        for group, scale in zip(groups, scales, strict=True):
            set_group_rate(group, float(group["lr"]) * scale)


def _changes(group: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """What building a scheduler did to a group: the keys that it added, and the values that it replaced."""
    replaced = {key: value for key, value in before.items() if key == "lr" or group.get(key) is not value}
    return {"added": sorted(settings_of(group).keys() - before.keys()), "replaced": replaced}


def undo_schedule(optimizer: Optimizer, undo: list[dict[str, Any]]) -> None:
    reconcile_rate(optimizer)
    for group, changes in zip(optimizer.param_groups, undo, strict=False):
        for key in changes["added"]:
            group.pop(key, None)
        group.update(changes["replaced"] | {"lr": group["lr"]})
        set_group_rate(group, changes["replaced"]["lr"])
    reconcile_rate(optimizer)
