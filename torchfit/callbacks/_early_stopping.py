"""Callbacks that end `fit` before its last epoch."""

from __future__ import annotations

from typing import Any

import torch

from torchfit._checkpoint.fingerprint import digest
from torchfit._contracts import Logs
from torchfit.callbacks._base import Callback
from torchfit.callbacks._monitor import MonitorCallback
from torchfit.callbacks._progress import announce
from torchfit.errors import NonFiniteError, check_count


class EarlyStopping(MonitorCallback):
    """Stop after `patience` epochs in a row in which `monitor` did not improve by more than `min_delta`.

    A new best resets the count only if it also beats `baseline`. Epochs before `start_from_epoch`, and
    those without the monitored validation, are not counted. `restore_best_weights` ends every `fit` with
    the weights of the best epoch, whether it stopped early or not. With `initial_epoch` the count goes on.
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
        before = self.best_epoch, self.best, self.best_weights
        self._reset()
        for epoch, value in self._earlier_values(since_compile=True).items():
            if epoch >= self.start_from_epoch:
                self._count(epoch, value)
        if self.wait >= self.patience:  # the user has chosen to go on after a stop
            self.wait = 0
        if self.restore_best_weights and self.best is not None:
            is_own = before[:2] == (self.best_epoch, self.best)
            self.best_weights = before[2] if is_own and before[2] else self._restored_weights()
            if self.best_weights is None:  # an epoch that cannot be restored must not stand as the best
                self._reset()

    def _restored_weights(self) -> list[Any] | None:
        """The module's weights, if they are still those that an earlier `fit` restored as the best."""
        history, weights = self.model.history, self.model.get_weights()
        restored = history and history.earlier and history.earlier.restored
        return weights if restored and restored == (self.best_epoch, _digest(weights)) else None

    def _count(self, epoch: int, value: float) -> bool:
        """Returns whether the epoch is the best so far."""
        self.wait += 1
        if not self._is_improvement(value, self.best):
            return False
        self.best, self.best_epoch = value, epoch
        if self._is_improvement(value, self.baseline):
            self.wait = 0
        return True

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        value = self._read(logs or {})
        if value is None or epoch < self.start_from_epoch:
            return
        if self._count(epoch, value):
            if self.restore_best_weights:
                with self._scored_weights():
                    self.best_weights = self.model.get_weights()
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
            if self.model.history is not None:
                self.model.history.restored = self.best_epoch, _digest(self.best_weights)


def _digest(weights: list[Any]) -> str:
    return digest(map(torch.as_tensor, weights))


class TerminateOnNaN(Callback):
    """Have `fit` return, and not raise, when a loss or a weight turns NaN or infinite."""

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def on_non_finite(self, error: NonFiniteError) -> bool:
        if self.params["verbose"] and not self.raise_error:
            announce(f"Terminating training: {error}")
        return not self.raise_error
