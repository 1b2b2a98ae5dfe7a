"""The callback that calls a LightningModule's hooks around epochs and passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from torchfit._base.contracts import Logs
from torchfit._base.undo import set_torchmetrics_states, torchmetrics_states
from torchfit.callbacks import Callback

if TYPE_CHECKING:
    from torchfit._lightning.steps import Lightning


def without_val(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Keys for `fit`, which puts "val_" before each."""
    return {key.removeprefix("val_"): value for key, value in logs.items()}


class Hooks(Callback):
    """It comes first, so that other callbacks see what the hooks log."""

    def __init__(self, lightning: Lightning, fitting: bool) -> None:
        self.lightning, self.guest, self.fitting = lightning, lightning.guest, fitting
        self.logged: Logs = {}  # in this epoch, outside its batches

    def _call(self, stage: str, *hooks: str) -> Logs:
        """Call `hooks`, and return the numbers that they log."""
        self.guest.trainer.stage = stage
        for hook in hooks:
            self.guest.call(hook)
        return self.guest.journal.take_numbers()

    def _show(self, logs: Logs) -> None:
        numbers = {key: torch.tensor(value) for key, value in logs.items() if isinstance(value, float)}
        self.guest.trainer.callback_metrics |= numbers

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.guest.trainer.optimizers = [self.model.optimizer]
        self._call("train", "on_fit_start", "on_train_start")

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self.guest.trainer.current_epoch, self.lightning.batches["train"] = epoch, 0
        self.logged = self._call("train", "on_train_epoch_start")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        assert logs is not None
        lightning = self.lightning
        self.guest.trainer.global_step += lightning.batches["train"] % lightning.window > 0
        if lightning.schedulers:
            lightning.schedulers.end_epoch(epoch, None)
        logs |= self.logged
        self._show(logs)
        logs |= self._call("train", "on_train_epoch_end") | self.guest.journal.take_metrics()
        if lightning.schedulers:
            lightning.schedulers.end_epoch(epoch, logs)
        self.guest.trainer.current_epoch = epoch + 1

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._call("train", "on_train_end", "on_fit_end")

    def on_test_begin(self, logs: Logs | None = None) -> None:
        lightning = self.lightning
        lightning.validating = self.fitting
        stage = lightning.evaluation_stage
        lightning.batches[stage] = 0
        lightning.evaluated = self._call(stage, f"on_{stage}_start", f"on_{stage}_epoch_start")

    def on_test_end(self, logs: Logs | None = None) -> None:
        assert logs is not None
        lightning, stage = self.lightning, self.lightning.evaluation_stage
        self._show({f"val_{key}": value for key, value in logs.items()} if self.fitting else logs)
        late = lightning.evaluated
        late |= self._call(stage, f"on_{stage}_epoch_end") | self.guest.journal.take_metrics()
        self._call(stage, f"on_{stage}_end")
        logs |= without_val(late) if self.fitting else late
        if self.fitting:
            self.logged |= {f"val_{key}": value for key, value in without_val(late).items()}
        lightning.validating = False

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        self.lightning.batches["predict"] = 0
        self._call("predict", "on_predict_start", "on_predict_epoch_start")

    def on_predict_end(self, logs: Logs | None = None) -> None:
        self._call("predict", "on_predict_epoch_end", "on_predict_end")

    def on_teardown(self) -> None:
        """After an error, what was logged must not reach the next call."""
        self.lightning.validating = False
        journal = self.guest.journal
        journal.entries = []
        for stage, metrics in journal.metrics.items():
            while metrics and (self.fitting or stage != "train"):  # a callback may evaluate amid an epoch
                metrics.popitem()[1].reset()

    def state_dict(self) -> dict[str, Any]:
        guest = self.guest
        paths = {id(part): path for path, part in guest.module.named_modules()}
        logged = {key: paths.get(id(metric)) for key, metric in guest.journal.metrics["train"].items()}
        return {
            "batch": self.lightning.batches["train"],
            "step": guest.trainer.global_step,
            "metrics": torchmetrics_states(guest.module),
            "logged": {key: path for key, path in logged.items() if path},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        guest = self.guest
        self.lightning.batches["train"], guest.trainer.global_step = state["batch"], state["step"]
        set_torchmetrics_states(guest.module, state["metrics"])
        guest.journal.metrics["train"] = {
            key: guest.module.get_submodule(path) for key, path in state["logged"].items()
        }
