"""Callbacks that end `fit` before its last epoch."""

from __future__ import annotations

from typing import Any

from torchfit._contracts import Logs
from torchfit.callbacks._base import Callback
from torchfit.callbacks._monitor import MonitorCallback
from torchfit.callbacks._progress import announce
from torchfit.errors import NonFiniteError, check_count


class EarlyStopping(MonitorCallback):
    """Stop after `patience` epochs in a row in which `monitor` did not improve by more than `min_delta`.

    A new best resets the count only if it also beats `baseline`. Epochs before `start_from_epoch`, and
    those without the monitored validation, are not counted. `restore_best_weights` ends every `fit` with
    the weights of the best epoch, whether it stopped early or not.
    """

    _state_names = ("wait", "stopped_epoch", "best_epoch", "best_weights")

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        check_count("patience", patience, minimum=0)
        check_count("start_from_epoch", start_from_epoch, minimum=0)
        self.patience = patience
        self.verbose = verbose
        self.baseline = baseline
        self.restore_best_weights = restore_best_weights
        self.start_from_epoch = start_from_epoch
        self._reset()

    def _reset(self) -> None:
        self.wait = self.stopped_epoch = self.best_epoch = 0
        self.best = None
        self.best_weights: list[Any] | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._reset()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        value = self._read(logs or {})
        if value is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._is_improvement(value, self.best):
            self.best, self.best_epoch = value, epoch
            if self.restore_best_weights:
                self.best_weights = self.model.get_weights()
            if self._is_improvement(value, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch = epoch
            self.model.stop_training = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.stopped_epoch and self.verbose:
            announce(f"Epoch {self.stopped_epoch + 1}: early stopping")
        if self.best_weights is not None:
            if self.verbose:
                announce(f"Restoring the weights of the best epoch, {self.best_epoch + 1}.")
            self.model.set_weights(self.best_weights)


class TerminateOnNaN(Callback):
    """Have `fit` return, and not raise, when a loss or a weight turns NaN or infinite."""

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def on_non_finite(self, error: NonFiniteError) -> bool:
        if self.params["verbose"] and not self.raise_error:
            announce(f"Terminating training: {error}")
        return not self.raise_error
