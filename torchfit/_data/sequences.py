"""Keras's `Sequence` or `PyDataset`: an object whose items are whole batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from torchfit._base.contracts import RawBatch
from torchfit._base.devices import HOST
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data.arrays import as_batch, is_nesting
from torchfit._data.epochs import KERAS_HOOKS, KERAS_PACKAGES, hook_of
from torchfit._data.frames import ColumnNames
from torchfit._data.indexed import permutation
from torchfit._data.kinds import length
from torchfit._data.numeric import is_array
from torchfit._data.source import Source, generators_of


class SequenceSource(Source):
    """The batches of a Sequence. Shuffling changes their order, and never their rows."""

    def __init__(self, sequence: Any, columns: ColumnNames | None, training: bool, shuffle: bool) -> None:
        self.origin, self._columns, self._record, self._shuffle = sequence, columns, training, shuffle
        self.num_batches = _count_batches(sequence)
        self.endless = self.num_batches is None
        self._note_generators(sequence)

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        count = _count_batches(self.origin)  # asked anew, because its hooks may have changed it
        if count is None:
            return map(self._read, itertools.count(start))
        order = permutation(count).tolist() if self._shuffle else range(count)
        return map(self._read, order[start:])

    def _read(self, index: int) -> Any:
        batch = self.origin[index]
        if batch is None or isinstance(batch, Mapping):
            return batch
        parts = batch if isinstance(batch, (tuple, list)) else (batch,)
        if not 1 <= len(parts) <= 3:
            raise ValueError(
                f"An item of {type(self.origin).__name__} must be a batch (x,), (x, y) or (x, y, "
                f"sample_weight), but has {len(parts)} parts. Put several inputs in a tuple or a dict."
            )
        x, y, weight = (*parts, None, None)[:3]
        record, self._record = self._record, False  # later batches must have the columns of the first
        return as_batch(x, y, weight, self._columns, record)


def _count_batches(sequence: Any) -> int | None:
    """None is how a PyDataset says that it is endless."""
    is_counted_by_keras = _has_keras_base(sequence) or not hasattr(sequence, "__len__")
    count = (
        sequence.num_batches if is_counted_by_keras and hasattr(sequence, "num_batches") else len(sequence)
    )
    return None if count is None else int(count)


def _has_keras_base(x: object) -> bool:
    return any(
        base.__name__ in ("PyDataset", "Sequence") and base.__module__.partition(".")[0] in KERAS_PACKAGES
        for base in type(x).__mro__
    )


def is_sequence(x: Any, training: bool) -> bool:
    """Whether the items of `x` are batches, and not samples.

    Without Keras's base class, the first item must have the form of a batch. So may a sample, such as a
    sentence with a tag for each word, so two of three signs must agree: `x` has Keras's hooks, it has a
    `batch_size` that fits the item, and it is no torch Dataset. One sign alone is an error.
    """
    if is_array(x) or isinstance(x, (tuple, list, Mapping, IterableDataset)):
        return False
    if _has_keras_base(x):
        return True
    if not hasattr(type(x), "__getitem__") or not (length(x) or hasattr(x, "num_batches")):
        return False
    has_hooks = any(hook_of(x, name) for name in KERAS_HOOKS)
    is_plain = not (isinstance(x, Dataset) or hasattr(type(x), "__getitems__"))
    size = getattr(x, "batch_size", None)
    if not has_hooks and (isinstance(x, Iterable) or not (is_plain or isinstance(size, int))):
        return False
    with preserved(saved_random_state(HOST, generators_of(x))) if training else nullcontext():
        shapes = _shapes(x[0])
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        return False
    rows = shapes[0][0]
    has_size = isinstance(size, int) and (rows == size or (rows < size and length(x) == 1 and is_plain))
    if has_hooks + has_size + is_plain >= 2:
        return True
    # A lone array or a few vectors are a common form of sample, so they raise no error.
    if has_hooks or has_size or (is_plain and len(shapes) > 1 and len(shapes[0]) > 1):
        raise ValueError(
            f"It is unclear whether an item of {type(x).__name__} is one sample or a batch of {rows}, since "
            f"its parts have the shapes {shapes}. For samples, pass DataLoader(data, batch_size=32). For "
            "batches, pass DataLoader(data, batch_size=None), or subclass keras.utils.PyDataset."
        )
    return False


def _shapes(item: Any) -> list[tuple[int, ...]]:
    """Of the arrays in `item`. Anything without rows has an empty one."""
    if is_nesting(item):
        parts = item.values() if isinstance(item, Mapping) else item
        return [shape for part in parts if part is not None for shape in _shapes(part)]
    return [tuple(np.shape(item)) if is_array(item) else (len(item),) if isinstance(item, list) else ()]
