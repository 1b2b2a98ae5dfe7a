"""Everything that `x` may be, turned into a source of raw batches."""

from torchfit._data.arrays import as_batch
from torchfit._data.cursor import Cursor
from torchfit._data.epochs import has_users_hooks
from torchfit._data.inputs import check_validation_classes, open_source, open_validation, split_for_validation
from torchfit._data.source import Changes, Source
from torchfit._data.values import find_non_finite, warn_of_rounding

__all__ = [
    "Changes",
    "Cursor",
    "Source",
    "as_batch",
    "check_validation_classes",
    "find_non_finite",
    "has_users_hooks",
    "open_source",
    "open_validation",
    "split_for_validation",
    "warn_of_rounding",
]
