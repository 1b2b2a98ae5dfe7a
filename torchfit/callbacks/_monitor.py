"""Whether a logged value has improved. Every callback that asks gets its answer here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchfit._base.contracts import Direction, Logs
from torchfit.callbacks._base import Callback, as_number
from torchfit.errors import unknown_name

LEARNING_RATE = "learning_rate"  # Callbacks log it, so it is not among the keys known in advance.


def direction_of(key: str, declared: Mapping[str, Direction | None]) -> Direction | None:
    """Which way a log key improves: as its metric declares, or else as its name suggests."""
    if direction := declared.get(key):
        return direction
    if key.endswith("loss"):
        return "min"
    # A detector's mean average precision and recall come in a dict, whose keys declare no direction.
    return "max" if re.match(r"(val_)?ma[pr](_|$)", key) else None


def has_validation(keys: Iterable[str]) -> bool:
    return any(key.startswith("val_") for key in keys)


class MonitorCallback(Callback):
    """A callback that acts on one log key, and refuses a key that can never appear."""

    _state_names: tuple[str, ...] = ()  # the attributes that a backup holds, beside `best`

    def __init__(self, monitor: str, mode: str, verbose: int, min_delta: float = 0.0) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"`monitor` must be a log key such as 'val_loss', but is {monitor!r}.")
        if mode not in ("auto", "min", "max"):
            raise unknown_name("`mode`", mode, ("auto", "min", "max"))
        self.monitor = monitor
        self.mode = mode
        self.verbose = verbose
        self.min_delta = abs(min_delta)
        self.best: float | None = None
        self._declared: dict[str, Direction | None] = {}
        self._appeared = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._appeared = False

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best", "_appeared", *self._state_names)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        self._declared = dict(keys)
        if self.monitor in keys:
            self._direction()
        elif complete and self.monitor != LEARNING_RATE:
            raise self._not_logged("`monitor`", self.monitor, keys)

    def _direction(self) -> Direction:
        if self.mode != "auto":
            return "min" if self.mode == "min" else "max"
        direction = direction_of(self.monitor, self._declared)
        if direction is None:
            raise ValueError(
                f"{type(self).__name__} cannot tell whether monitor={self.monitor!r} should rise or fall. "
                "Pass mode='max' or mode='min'."
            )
        return direction

    def _earlier_values(self, *, since_compile: bool) -> dict[int, float]:
        """The monitored values before `initial_epoch`, as far as the model's history has them."""
        history = self.model.history
        if history is None or history.earlier is None:
            return {}
        # This `fit` announces its keys only after its first batch, so use the earlier directions until then.
        self._declared = history.earlier._declared | self._declared
        logs = history.earlier_logs(since_compile=since_compile)
        values = {epoch: as_number(one.get(self.monitor)) for epoch, one in logs.items()}
        return {epoch: value for epoch, value in values.items() if value is not None}

    def _scored_weights(self) -> AbstractContextManager[None]:
        """Put in the module the weights that validation scored, whatever the order of the callbacks."""
        average = self.model.weight_average
        if average is None or average.was_validated is None or not self.monitor.startswith("val_"):
            return nullcontext()
        return average.swapped_in(average.was_validated)

    def _is_improvement(self, value: float, reference: float | None) -> bool:
        """Whether `value` beats `reference` by more than `min_delta`. NaN beats nothing."""
        direction = self._direction()
        if reference is None:
            return not math.isnan(value)
        if direction == "min":
            return value + self.min_delta < reference
        return value - self.min_delta > reference

    def _read(self, logs: Logs) -> float | None:
        """The monitored value, or None when it is not due in this epoch."""
        if self.monitor not in logs:
            # A key that has been seen before may come from a callback that skips epochs.
            if self._appeared or self._awaits_validation(self.monitor, logs):
                return None
            raise self._not_logged("`monitor`", self.monitor, logs)
        self._appeared = True
        value = as_number(logs[self.monitor])
        if value is None:
            raise ValueError(
                f"{type(self).__name__} needs one number, but monitor={self.monitor!r} is "
                f"{logs[self.monitor]!r}. Monitor an average, such as a metric with average='macro'."
            )
        return value

    def _awaits_validation(self, key: str, logs: Logs) -> bool:
        return key.startswith("val_") and has_validation(self._declared) and not has_validation(logs)

    def _not_logged(self, argument: str, key: str, keys: Iterable[str]) -> ValueError:
        message = str(unknown_name(f"{type(self).__name__} {argument}", key, keys))
        if key.startswith("val_") and not has_validation(self._declared):
            message += " Keys that start with 'val_' need `validation_data` or `validation_split`."
        return ValueError(message)
