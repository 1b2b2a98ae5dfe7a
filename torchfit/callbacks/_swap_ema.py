"""Evaluating with the moving average of the weights."""

from __future__ import annotations

from torchfit._base.contracts import Logs
from torchfit.callbacks._base import Callback


class SwapEMAWeights(Callback):
    """Put the averaged weights in the module for validation, `evaluate` and `predict`.

    With `swap_on_epoch` they are also there as each epoch ends, for the callbacks listed after this one.
    """

    def __init__(self, swap_on_epoch: bool = False) -> None:
        self.swap_on_epoch = swap_on_epoch
        self._was_swapped: bool | None = None  # whether the module held the average before this pass

    def _use_average(self, wanted: bool) -> None:
        average = self.model.weight_average
        if average is None:
            raise ValueError("SwapEMAWeights needs a moving average. Pass use_ema=True to compile.")
        if wanted != average.swapped:
            average.swap()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._was_swapped = False
        self._use_average(False)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._use_average(False)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._use_average(self.swap_on_epoch)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        # A loaded checkpoint may hold the average, and must go on holding it.
        self._was_swapped = bool(self.model.weight_average and self.model.weight_average.swapped)
        self._use_average(True)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._use_average(bool(self._was_swapped))

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        self.on_test_begin()

    def on_predict_end(self, logs: Logs | None = None) -> None:
        self.on_test_end()

    def on_teardown(self) -> None:
        if self.model.weight_average is not None and self._was_swapped is not None:
            self._use_average(self._was_swapped)
        self._was_swapped = None
