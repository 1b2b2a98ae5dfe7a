"""What the trackers share: which values go out, when a run opens and ends, and how it resumes."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, count
from time import perf_counter, time
from typing import Any, Literal

from torchfit._base.contracts import Logs, Phase, Run
from torchfit._base.replicas import replicas
from torchfit.callbacks._base import Callback, as_number, check_frequency, initial_epoch_of
from torchfit.callbacks._step_values import StepValues
from torchfit.errors import NonFiniteError, warn

Axis = Literal["epoch", "step"]
Outcome = Literal["finished", "pruned", "interrupted", "failed"]
# A server may take minutes to fail. The next try waits this many times as long, so training keeps its pace.
_REST_AFTER_FAILURE = 20


class TrackingCallback(Callback):
    """A subclass writes `_open`, `_write_settings`, `_write` and `_close`. They run on the first process."""

    def __init__(self, update_freq: str | int) -> None:
        check_frequency("update_freq", update_freq, "epoch", "batch")
        self.update_freq = 1 if update_freq == "batch" else update_freq
        self.run_id: str | None = None
        self._reset(batches=0)

    def _reset(self, batches: int) -> None:
        self._handle: Any = None  # the library's own object
        self._is_open = self._owns_run = self._is_backed_up = self._is_restored = self._has_warned = False
        self._began: float | None = None  # when this fit did, before any resume
        self._outcome: Outcome | None = None
        self._unwritten_settings: dict[str, Any] = {}
        self._written: dict[str, int] = {}  # the last number on each axis that the broken run wrote
        self._next_try = 0.0
        self._read_rates: Callable[[], Logs] = dict
        self._fit_params: dict[str, Any] | None = None
        self._steps = StepValues(None if isinstance(self.update_freq, str) else self.update_freq, batches)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_handle": None,
            "_is_open": False,
            "_fit_params": None,
            "_began": None,
            "_read_rates": dict,
            "_steps": StepValues(self._steps.every, self._steps.batches),
        }

    def _open(self) -> None:
        """Join the user's run, or else continue `run_id`, or else start a run."""
        raise NotImplementedError

    def _write_settings(self, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def _write(self, axis: Axis, number: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def _close(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.first_process_only and self.process_count > 1:
            raise ValueError(
                f"{type(self).__name__} needs the values of all processes, and writes from the first alone. "
                "Leave `first_process_only` off."
            )
        first_epoch, batches = initial_epoch_of(self.model), self._steps.batches
        if self.run_id and not first_epoch:
            self.run_id, batches = None, 0
        # A new callback that continues a run must not write over the steps of its earlier epochs.
        self._reset(batches or first_epoch * (self.params["steps"] or 0))
        self._began, self._fit_params = time(), self.params

    def on_run_ready(self, run: Run) -> None:
        trial = {**self._trial.get("params", {}), "number": self._trial.get("number")}
        self._unwritten_settings = flattened(run.settings() | {"trial": trial})
        self._read_rates = partial(_rates_of, run)
        if self._steps.every:
            self._steps.follow(run, lambda: _rates_of(run)["learning_rate"])

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._ensure_open()  # only now has a backup had its chance to name the run
        if self._unwritten_settings and self._attempt(self._write_settings, self._unwritten_settings):
            self._unwritten_settings = {}
        self._steps.restart_clock()

    def on_step(self, phase: Phase, batch: int, read_logs: Callable[[], Logs]) -> None:
        if phase == "train" and (complete := self._steps.end_step()):
            self._log_steps(complete)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._log_steps(self._steps.take())
        self._log("epoch", epoch, self._read_rates() | (logs or {}))

    def on_test_end(self, logs: Logs | None = None) -> None:
        if self.params is not self._fit_params:  # a validation's values come with those of its epoch
            self._log("step", self._steps.batches, {f"test_{key}": one for key, one in (logs or {}).items()})
        if self._fit_params is None:
            self._outcome = "finished"

    def on_non_finite(self, error: NonFiniteError) -> bool:
        self._outcome = "failed"
        return False

    def on_run_done(self) -> None:
        self._ensure_open()  # a resumed run may have had no epoch left
        self._outcome = self._outcome or ("pruned" if self._trial.get("is_pruned") else "finished")

    def on_teardown(self) -> None:
        if self._fit_params is not None and self.params is not self._fit_params:
            self.params = self._fit_params  # only an `evaluate` within the fit has ended
            return
        self._next_try = 0.0
        try:
            self._attempt(self._close, self._outcome or _outcome_of(sys.exc_info()[1]))
        finally:
            self._reset(self._steps.batches)  # they count on over every fit

    def state_dict(self) -> dict[str, Any]:
        if self._began is not None:
            self._ensure_open()  # the backup before the first epoch must name the run too
            self._is_backed_up = True
        steps = {"batches": self._steps.batches, "waiting": dict(self._steps.waiting)}
        return steps | {"run": self.run_id, "began": self._began}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 saved the count of batches alone.
        self._steps.batches, self._steps.waiting = state["batches"], dict(state.get("waiting", {}))
        if not self._is_open:
            self.run_id, self._began = state.get("run"), state.get("began", self._began)
            self._is_backed_up = self._is_restored = True

    @property
    def _trial(self) -> dict[str, Any]:
        """What OptunaPruning has noted of its trial, if it is among the callbacks."""
        return self.params.get("trial", {})

    def _trial_name(self) -> str | None:
        return f"trial-{self._trial['number']}" if self._trial else None

    def _ensure_open(self) -> None:
        """A failure here is an error, since no training is lost yet and the cause is usually a setting."""
        if not self._is_open and replicas().is_first:
            with _apart_from_random():
                self._open()
            self._is_open = True

    def _log_steps(self, complete: dict[int, Logs]) -> None:
        for number, values in complete.items():
            self._log("step", number, {f"step/{key}": value for key, value in values.items()})

    def _log(self, axis: Axis, number: int, logs: Logs) -> None:
        self._ensure_open()
        if self._is_open and number > self._written.get(axis, -1):
            self._attempt(self._write, axis, number, numbers_in(logs))

    def _attempt(self, write: Callable[..., None], *arguments: Any) -> bool:
        """Call `write` on the first process, and tell whether that has worked."""
        if not self._is_open or (started := perf_counter()) < self._next_try:
            return False
        try:
            with _apart_from_random():
                write(*arguments)
        except Exception as error:
            self._next_try = perf_counter() + _REST_AFTER_FAILURE * (perf_counter() - started)
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"{type(self).__name__} failed with {type(error).__name__}: {error}\n"
                    "Training goes on, but its values are not tracked for as long as that lasts."
                )
            return False
        return True


def _rates_of(run: Run) -> Logs:
    """The rate of the first optimizer in use, and that of each of a subclass's own under its name."""
    rates = {place: float(one.param_groups[0]["lr"]) for place, one in run.optimizers_in_use().items()}
    own = {"_".join(re.findall(r"\w+", f"learning_rate {place}")): rate for place, rate in rates.items()}
    return {"learning_rate": next(iter(rates.values())), **own}


def numbers_in(logs: Logs) -> dict[str, float]:
    return {key: number for key, value in logs.items() if (number := as_number(value)) is not None}


def beside(existing: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, with a number after each name to which the user or an earlier `fit` gave another value."""
    renamed = {}
    for name, value in settings.items():
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        renamed[next(one for one in names if str(existing.get(one, value)) == str(value))] = value
    return renamed


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """One number or text under each name, as a table of runs needs them."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = prefix if prefix and key == "kind" else f"{prefix}_{key}" if prefix else str(key)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, Mapping):
            flat |= flattened(value, name)
        elif value is not None:
            flat[name] = value if isinstance(value, (str, int, float)) else str(value)
    return flat


def _outcome_of(error: BaseException | None) -> Outcome:
    if type(error).__name__ == "TrialPruned":  # from a callback of the user's own
        return "pruned"
    return "interrupted" if isinstance(error, (KeyboardInterrupt, SystemExit)) else "failed"


@contextmanager
def _apart_from_random() -> Iterator[None]:
    """MLflow draws a run's name from `random`, on which the user's augmentation may depend."""
    state = random.getstate()
    random.seed()
    try:
        yield
    finally:
        random.setstate(state)
