"""Files that survive a kill or a full disk, and that load without running code."""

from torchfit._checkpoint.archive import read_versioned, write_versioned
from torchfit._checkpoint.atomic import atomic_write, check_writable, open_locked, remove_written
from torchfit._checkpoint.matching import weights_restored_on_error
from torchfit._checkpoint.model import load_model, load_weights, save_model, save_weights
from torchfit._checkpoint.signals import DeferredSignals

__all__ = [
    "DeferredSignals",
    "atomic_write",
    "check_writable",
    "load_model",
    "load_weights",
    "open_locked",
    "read_versioned",
    "remove_written",
    "save_model",
    "save_weights",
    "weights_restored_on_error",
    "write_versioned",
]
