"""Everything that `x` may be, turned into a source of raw batches."""

from torchfit._data.arrays import as_batch
from torchfit._data.cursor import Cursor
from torchfit._data.divided import divided
from torchfit._data.inputs import check_validation_classes, open_source, open_validation, split_for_validation
from torchfit._data.same_rows import check_same_rows
from torchfit._data.shuttle import Shuttle
from torchfit._data.source import Source

__all__ = [
    "Cursor",
    "Shuttle",
    "Source",
    "as_batch",
    "check_same_rows",
    "check_validation_classes",
    "divided",
    "open_source",
    "open_validation",
    "split_for_validation",
]
