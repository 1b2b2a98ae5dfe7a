"""Settings and logs in a Weights & Biases run."""

from __future__ import annotations

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchfit.callbacks._tracking import Axis, Outcome, TrackingCallback, beside
from torchfit.errors import require

# W&B's own step may only rise, and is shared with the user's calls. So the charts get axes of their own.
_AXES = {"epoch": "epoch", "step": "global_step"}
_EXIT_CODES = {"finished": 0, "pruned": 0, "interrupted": 255, "failed": 1}


class WandB(TrackingCallback):
    """Log the settings, each epoch's logs and every so many steps to Weights & Biases.

    A run that you have started is used and left open. Otherwise the callback starts and ends one, whose id
    stays in `run_id`.

    Args:
        project: For `wandb.init`, as are `name` and all further keywords, such as `config` and `mode`.
        update_freq: The number of batches from one logged step to the next, "batch", or "epoch" for none.
    """

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        *,
        update_freq: str | int = 50,
        **init: Any,
    ) -> None:
        super().__init__(update_freq)
        self.project, self.name, self.init = project, name, init

    def _open(self) -> None:
        wandb, known = require("wandb", "The WandB callback"), self.run_id
        self._owns_run = wandb.run is None
        self._handle = run = wandb.run or wandb.init(**self._init_arguments())
        self.run_id, self._charted = run.id, set(_AXES.values())
        if self._is_restored and run.id == known:
            self._written = self._last_written()
        self._reached = dict(self._written)

    def _init_arguments(self) -> dict[str, Any]:
        arguments = {"project": self.project, "name": self.name or self._trial_name(), **self.init}
        if threading.current_thread() is not threading.main_thread():
            arguments.setdefault("reinit", "create_new")  # or other threads would take it for the user's run
        return arguments | ({"id": self.run_id, "resume": "allow"} if self.run_id else {})

    def _last_written(self) -> dict[str, int]:
        if self._server_knows():
            return {axis: self._handle.summary.get(key, -1) for axis, key in _AXES.items()}
        with suppress(OSError, ValueError):
            began, reached = json.loads(self._note().read_bytes())
            return reached if began == self._began else {}
        return {}

    def _server_knows(self) -> bool:
        """Whether the summary tells how far this `fit` got. That of the user's run may be of another."""
        return self._owns_run and not self._handle.offline

    def _note(self) -> Path:
        return Path(self._handle.settings.wandb_dir, f"torchfit-{self.run_id}.json")

    def _write_settings(self, settings: dict[str, Any]) -> None:
        self._handle.config.update(beside(dict(self._handle.config), settings), allow_val_change=True)

    def _write(self, axis: Axis, number: int, values: dict[str, float]) -> None:
        for key in values.keys() - self._charted:
            self._handle.define_metric(key, step_metric=_AXES[axis])
            self._charted.add(key)
        self._handle.log(values | {_AXES[axis]: number})
        if self._is_backed_up and not (self._server_knows() or self._handle.disabled):
            self._reached[axis] = number
            self._note().write_text(json.dumps([self._began, self._reached]))

    def _close(self, outcome: Outcome) -> None:
        if self._owns_run:
            self._handle.finish(exit_code=_EXIT_CODES[outcome])
