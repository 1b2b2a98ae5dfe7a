"""Settings and logs in an MLflow run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from time import time
from types import ModuleType
from typing import Any

from torchfit.callbacks._tracking import Axis, Outcome, TrackingCallback, beside, flattened
from torchfit.errors import require, warn

_STATUS = {"finished": "FINISHED", "pruned": "KILLED", "interrupted": "KILLED", "failed": "FAILED"}
_ALWAYS_LOGGED = {"epoch": "learning_rate", "step": "step/learning_rate"}
_LONGEST_VALUE = 6000


def _mlflow() -> ModuleType:
    return require("mlflow", "The MLflow callback")


def _accepted(name: str) -> str:
    """MLflow refuses a whole batch of values for one name such as "recall@5"."""
    return re.sub(r"[^\w./ -]", "_", name)


class MLflow(TrackingCallback):
    """Log the settings, each epoch's logs and every so many steps to MLflow.

    A run that you have started is used and left open. Otherwise the callback starts and ends one, whose id
    stays in `run_id`. Beside `OptunaPruning`, a run that was started before the trial becomes the parent.

    Args:
        experiment: The name for `mlflow.set_experiment`.
        run_name: For a run that the callback starts, as are `tags`.
        tracking_uri: The server or store for `mlflow.set_tracking_uri`.
        params: Your own values, to log beside the settings of `compile`.
        update_freq: The number of batches from one logged step to the next, "batch", or "epoch" for none.
    """

    def __init__(
        self,
        experiment: str | None = None,
        run_name: str | None = None,
        *,
        tracking_uri: str | Path | None = None,
        tags: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        update_freq: str | int = 50,
    ) -> None:
        super().__init__(update_freq)
        for argument, value in (("tags", tags), ("params", params)):
            if not isinstance(value, Mapping | None):
                raise TypeError(f"`{argument}` must be a dict from names to values, but is {value!r}.")
        self.experiment, self.run_name, self.tracking_uri = experiment, run_name, tracking_uri
        self.tags = {name: str(value) for name, value in (tags or {}).items()}
        self._users_params = flattened(params or {})

    def _open(self) -> None:
        mlflow, known = _mlflow(), self.run_id
        run = mlflow.active_run()
        is_parent = run is not None and run.info.start_time < _milliseconds(self._trial.get("began", 0))
        self._owns_run = run is None or is_parent
        if self._owns_run:
            run = self._start(parent=run)
        self._handle, self.run_id = mlflow.MlflowClient(), run.info.run_id
        if self._is_restored and self.run_id == known:
            since = _milliseconds(self._began or 0)
            for axis, key in _ALWAYS_LOGGED.items():
                history = self._handle.get_metric_history(known, key)
                self._written[axis] = max((one.step for one in history if one.timestamp >= since), default=-1)

    def _start(self, parent: Any) -> Any:
        mlflow, experiment_id = _mlflow(), parent and parent.info.experiment_id
        if parent is None and self.tracking_uri is not None:
            mlflow.set_tracking_uri(self.tracking_uri)
        if self.experiment is not None:
            experiment_id = mlflow.set_experiment(self.experiment).experiment_id
        if self.run_id is not None:
            try:
                return mlflow.start_run(self.run_id, nested=True)
            except mlflow.MlflowException as error:  # A deleted run must not keep a backup from resuming.
                warn(f"MLflow cannot continue the run {self.run_id}, and starts another. {error}")
        name = self.run_name or self._trial_name()
        return mlflow.start_run(experiment_id=experiment_id, run_name=name, nested=True, tags=self.tags)

    def _write_settings(self, settings: dict[str, Any]) -> None:
        settings = beside(self._users_params, settings) | self._users_params
        texts = {_accepted(name): str(value)[:_LONGEST_VALUE] for name, value in settings.items()}
        texts = beside(self._handle.get_run(self.run_id).data.params, texts)  # a parameter cannot change
        self._handle.log_batch(self.run_id, params=[_mlflow().entities.Param(*one) for one in texts.items()])

    def _write(self, axis: Axis, number: int, values: dict[str, float]) -> None:
        metric, now = _mlflow().entities.Metric, _milliseconds(time())
        self._handle.log_batch(
            self.run_id, [metric(_accepted(key), one, now, number) for key, one in values.items()]
        )

    def _close(self, outcome: Outcome) -> None:
        active = _mlflow().active_run()
        if self._owns_run and active is not None and active.info.run_id == self.run_id:
            _mlflow().end_run(_STATUS[outcome])
        elif self._owns_run:  # the user's code has ended it, or has left a run of its own open inside it
            self._handle.set_terminated(self.run_id, _STATUS[outcome])


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)
