"""Everything that `x` may be, turned into a source of raw batches.

- `inputs` tells what the user has passed, and opens a `Source` (`source`) for it: `indexed` for arrays and
  Datasets, `loader` for a DataLoader, `sequences` for Keras's PyDataset, and `streams` for other iterables.
- `collating` makes the DataLoader for a `collate_fn`.
- `kinds` has an adapter for each kind of data set. `vision`, `hugging_face`, `stock` and `labels` serve it.
- `arrays`, `numeric`, `frames` and `sparse` check arrays, and `tables` and `memory` copy their rows.
- `cursor` cuts a source into epochs, and resumes it. `epochs` tells the data which epoch it is.
- `samplers`, `workers`, `worker_pass` and `spawning` deal with a DataLoader's order and its workers.
- `held_out` reads validation rows without augmentation, and `values` finds values that explain a bad result.
"""

from torchfit._data.arrays import as_batch
from torchfit._data.collating import DEFAULT_BATCH_SIZE, Collate, collated
from torchfit._data.cursor import Cursor
from torchfit._data.epochs import has_users_hooks
from torchfit._data.frames import ColumnNames
from torchfit._data.inputs import (
    check_validation_classes,
    open_source,
    open_validation,
    split_for_validation,
)
from torchfit._data.samplers import without_resampling
from torchfit._data.source import Changes, Source
from torchfit._data.values import find_non_finite, warn_of_rounding

__all__ = [
    "DEFAULT_BATCH_SIZE",
    "Changes",
    "Collate",
    "ColumnNames",
    "Cursor",
    "Source",
    "as_batch",
    "check_validation_classes",
    "collated",
    "find_non_finite",
    "has_users_hooks",
    "open_source",
    "open_validation",
    "split_for_validation",
    "warn_of_rounding",
    "without_resampling",
]
