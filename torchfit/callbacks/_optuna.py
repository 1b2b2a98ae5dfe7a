"""Lets an Optuna study end its hopeless trials early."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torchfit._base.contracts import Direction, Logs
from torchfit._base.replicas import replicas
from torchfit.callbacks._monitor import MonitorCallback, direction_of
from torchfit.errors import ignored_warnings, require


class OptunaPruning(MonitorCallback):
    """Report `monitor` to `trial` after each epoch, and end the trial when the study's pruner says so.

    A pruned `fit` ends as after an early stop, and then raises `optuna.TrialPruned`. A tracker beside it logs
    the trial's number and parameters. Under torchrun the first process's trial decides for all, and the
    others may pass None.
    """

    _state_names = ("pruned_epoch",)

    def __init__(self, trial: Any, monitor: str = "val_loss") -> None:
        super().__init__(
            monitor, mode="min", verbose=0
        )  # the study compares the values, in its own direction
        require("optuna", "The OptunaPruning callback")
        if trial is not None and not hasattr(trial, "should_prune"):
            raise TypeError(f"`trial` must be the trial that Optuna gave the objective, but is {trial!r}.")
        if hasattr(trial, "study") and len(trial.study.directions) > 1:
            raise ValueError("Optuna cannot prune a study with several objectives. Drop OptunaPruning.")
        self.trial = trial
        self.pruned_epoch: int | None = None
        self._must_raise = False

    def __deepcopy__(self, memo: dict[int, Any]) -> OptunaPruning:
        return copy.copy(self)  # a fold's copy must report to the study itself

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self.pruned_epoch = None
        if (trial := self.trial) is not None:
            began = trial.datetime_start.timestamp() if trial.datetime_start else 0
            # All callbacks share `params`, where the trackers look for this.
            self.params["trial"] = {"number": trial.number, "params": trial.params, "began": began}
        elif replicas().is_first:
            raise TypeError("`trial` is None. Under torchrun, only the other processes may go without one.")

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        super().on_log_keys(keys, complete)
        better = direction_of(self.monitor, keys)
        if better and hasattr(self.trial, "study") and better != self.trial.study.direction.name[:3].lower():
            raise ValueError(
                f"The study's direction is the worse one for monitor={self.monitor!r}, so the best trials "
                f"would be pruned. Use create_study(direction='{better}imize'), or monitor another key."
            )

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if (value := self._read(logs or {})) is None:
            return
        if self.trial is not None:
            with ignored_warnings(
                "The reported value is ignored"
            ):  # a resumed run or a later fold repeats it
                self.trial.report(value, epoch)
        if replicas().gather("whether to prune", self.trial is not None and self.trial.should_prune())[0]:
            self.pruned_epoch, self.model.stop_training = epoch, True

    def on_train_end(self, logs: Logs | None = None) -> None:
        self.params.get("trial", {})["is_pruned"] = self.pruned_epoch is not None

    def on_run_done(self) -> None:
        self._must_raise = self.pruned_epoch is not None

    def on_teardown(self) -> None:
        # Raising any earlier would skip the hooks of the callbacks after this one.
        if self._must_raise:
            self._must_raise = False
            raise require("optuna", "Pruning").TrialPruned(
                f"Pruned after epoch {(self.pruned_epoch or 0) + 1}."
            )
