"""Callbacks that end `fit` before its last epoch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from torchfit._base.checksums import digest
from torchfit._base.contracts import Logs
from torchfit._base.tree import map_leaves, map_tensors, to_numpy
from torchfit._base.weights import get_weights, set_weights, weights_with_values
from torchfit.callbacks._base import Callback
from torchfit.callbacks._monitor import MonitorCallback
from torchfit.callbacks._progress import announce, announce_at
from torchfit.errors import NonFiniteError, check_count, warn


class EarlyStopping(MonitorCallback):
    """Stop after `patience` epochs in a row in which `monitor` did not improve by more than `min_delta`.

    A new best resets the count only if it also beats `baseline`. Epochs before `start_from_epoch`, and
    those without the monitored validation, are not counted. `restore_best_weights` ends every `fit` with
    the weights of the best epoch, whether it stopped early or not. With `initial_epoch` the count goes on.
    A learnt loss and the networks that a subclass holds are restored too.
    """

    _state_names = ("wait", "stopped_epoch", "best_epoch", "best_weights", "_best_beside")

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
        super().__init__(monitor, mode, verbose, min_delta)
        check_count("patience", patience, minimum=0)
        check_count("start_from_epoch", start_from_epoch, minimum=0)
        self.patience = patience
        self.baseline = baseline
        self.restore_best_weights = restore_best_weights
        self.start_from_epoch = start_from_epoch
        self._reset()

    def _reset(self) -> None:
        self.wait = self.stopped_epoch = self.best_epoch = 0
        self.best = None
        self.best_weights: list[np.ndarray] | None = None
        self._best_beside: list[np.ndarray] | None = None  # the weights of the losses and the held networks

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        previous_best = (self.best_epoch, self.best)
        previous_weights = (self.best_weights, self._best_beside)
        self._reset()
        # With `initial_epoch`, count the earlier epochs again to find where the patience stands.
        for epoch, value in self._earlier_values(since_compile=True).items():
            if epoch >= self.start_from_epoch:
                self._count(epoch, value)
        if self.wait >= self.patience:  # The user has chosen to go on after a stop.
            self.wait = 0
        if not self.restore_best_weights or self.best is None:
            return
        if previous_best == (self.best_epoch, self.best) and previous_weights[0]:
            self.best_weights, self._best_beside = previous_weights
        elif self._holds_restored_weights():
            self._keep_weights()
        else:  # An epoch whose weights are gone must not count as the best.
            self._reset()

    def _holds_restored_weights(self) -> bool:
        """Whether the module's weights are still those that an earlier `fit` restored as the best."""
        history = self.model.history
        restored = history and history.earlier and history.earlier.restored
        return bool(restored) and restored == (self.best_epoch, digest(self.model.get_weights()))

    def _beside_the_module(self) -> nn.Module:
        return nn.ModuleList(self.model.all_modules()[1:])

    def _keep_weights(self) -> None:
        self.best_weights = self.model.get_weights()
        self._best_beside = get_weights(self._beside_the_module())

    def _layers_have_changed(self) -> bool:
        """Whether the best weights no longer fit, as after pruning or with a new layer."""
        module_fits = _fit_into(self.best_weights, self.model.module)
        return not (module_fits and _fit_into(self._best_beside, self._beside_the_module()))

    def _count(self, epoch: int, value: float) -> bool:
        """Count an epoch, and tell whether it is the best so far."""
        self.wait += 1
        if not self._is_improvement(value, self.best):
            return False
        self.best = value
        self.best_epoch = epoch
        if self._is_improvement(value, self.baseline):
            self.wait = 0
        return True

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        value = self._read(logs or {})
        if value is None or epoch < self.start_from_epoch:
            return
        if self.best_weights is not None and self._layers_have_changed():
            self._reset()
        if self._count(epoch, value):
            if self.restore_best_weights:
                with self._scored_weights():
                    self._keep_weights()
        elif self.wait >= self.patience and epoch > 0:
            if self.best is None:
                warn(
                    f"EarlyStopping ends the run, since {self.monitor!r} was NaN in every epoch. A score "
                    "such as AUC is undefined on data with one class. Check that data, or monitor a loss."
                )
            self.stopped_epoch = epoch
            self.model.stop_training = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.stopped_epoch:
            announce_at(self.stopped_epoch, "early stopping", self.verbose)
        if self.best_weights is None:
            return
        if self._layers_have_changed():
            warn("The layers have changed, so the best weights are not restored. See `best_weights`.")
            return
        if self.verbose:
            announce(f"Restoring the weights of the best epoch, {self.best_epoch + 1}.")
        self.model.set_weights(self.best_weights)
        if self._best_beside is not None:
            set_weights(self._beside_the_module(), self._best_beside)
        if self.model.history is not None:
            self.model.history.restored = self.best_epoch, digest(self.best_weights)

    def state_dict(self) -> dict[str, Any]:
        # Saving copies an array but not a tensor, and the best weights are as large as the module.
        state: dict[str, Any] = map_leaves(_array_as_tensor, super().state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(map_tensors(to_numpy, state))


def _fit_into(weights: list[np.ndarray] | None, module: nn.Module) -> bool:
    if weights is None:
        return True
    return [one.shape for one in weights] == [one.shape for one in weights_with_values(module).values()]


def _array_as_tensor(value: object) -> object:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


class TerminateOnNaN(Callback):
    """Have `fit` return, and not raise, when a loss or a weight turns NaN or infinite."""

    def __init__(self, raise_error: bool = False) -> None:
        self.raise_error = raise_error

    def on_non_finite(self, error: NonFiniteError) -> bool:
        if self.params["verbose"] and not self.raise_error:
            announce(f"Terminating training: {error}")
        return not self.raise_error
