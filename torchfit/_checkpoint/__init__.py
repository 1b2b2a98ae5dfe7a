"""Files that survive a kill or a full disk, and that load without running code.

- `model` writes and reads the files of `save` and `save_weights`, as an `archive` or as `safetensors`.
- `encoding` turns a state into what torch loads safely, and `matching` puts saved weights into a module.
- `atomic` replaces a file in one step, and `sharing` copes with other programs that use it.
- `shard_files` holds the sharded tensors of a backup.
- `subclass` finds what a subclass of Model trains with, and `notes` puts a score on a file.
- `frozen` finds the base that `trainable_only` leaves out, and `adapters` loads the files of peft.
- `series` knows the files among which `ModelCheckpoint(keep=...)` chooses.
- `fingerprint` and `signals` serve backups: the first tells one run from another, the second defers Ctrl-C.
"""

from torchfit._checkpoint.archive import read_versioned, write_versioned
from torchfit._checkpoint.atomic import as_path, atomic_write, check_writable, remove_written
from torchfit._checkpoint.frozen import note_base
from torchfit._checkpoint.model import Meaning, load_model, load_weights, save_model, save_weights
from torchfit._checkpoint.subclass import SubclassState, held_networks, held_optimizers

__all__ = [
    "Meaning",
    "SubclassState",
    "as_path",
    "atomic_write",
    "check_writable",
    "held_networks",
    "held_optimizers",
    "load_model",
    "load_weights",
    "note_base",
    "read_versioned",
    "remove_written",
    "save_model",
    "save_weights",
    "write_versioned",
]
