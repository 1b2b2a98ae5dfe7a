"""Keras's callbacks, with Keras's arguments."""

from torchfit.callbacks._base import Callback
from torchfit.callbacks._history import History
from torchfit.callbacks._progress import ProgbarLogger

__all__ = ["Callback", "History", "ProgbarLogger"]
