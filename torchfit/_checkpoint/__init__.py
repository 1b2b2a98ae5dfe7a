"""Files that survive a kill or a full disk, and that load without running code."""

from torchfit._checkpoint.archive import read_versioned, write_versioned
from torchfit._checkpoint.atomic import as_path, atomic_write, check_writable, remove_written
from torchfit._checkpoint.model import Meaning, load_model, load_weights, save_model, save_weights
from torchfit._checkpoint.subclass import SubclassState, held_networks

__all__ = [
    "Meaning",
    "SubclassState",
    "as_path",
    "atomic_write",
    "check_writable",
    "held_networks",
    "load_model",
    "load_weights",
    "read_versioned",
    "remove_written",
    "save_model",
    "save_weights",
    "write_versioned",
]
