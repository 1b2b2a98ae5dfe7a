"""One adapter for each kind of data set whose rows can be picked by number.

Sources, backups, `split`, reports and processes all ask `adapter_for(data)`, and never test its type. To add
a kind, subclass `Adapter`, override what differs, and list the class in `_KINDS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from torchfit._base.checksums import digest
from torchfit._base.contracts import TARGET_KEYS, RawBatch
from torchfit._data.epochs import all_parts
from torchfit._data.hugging_face import collate_rows, is_hugging_face
from torchfit._data.labels import one_label_per_row, target_of
from torchfit._data.memory import as_indices, pick
from torchfit._data.numeric import is_array
from torchfit._data.stock import is_stock, lists_rows
from torchfit._data.tables import Table
from torchfit._data.vision import is_image_set, read_images

_ROWS_COMPARED = 1024


class Adapter:
    """Any Dataset, or any object with a length whose items are samples. Its own code reads each row."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @staticmethod
    def matches(data: object) -> bool:
        """Whether `data` is of this kind."""
        if isinstance(data, IterableDataset) or is_array(data):
            return False
        is_indexed = (
            hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)
        )
        return isinstance(data, Dataset) or hasattr(type(data), "__getitems__") or is_indexed

    def length(self) -> int | None:
        return length(self.data)

    def sample(self, row: int) -> Any:
        """One row: `(x, y)`, a dict by name, or an input alone."""
        return self.data[row]

    def samples(self, rows: list[int]) -> Any:
        many = getattr(self.data, "__getitems__", None)
        return many(rows) if many else [self.sample(row) for row in rows]

    def table(self, *, inputs: bool = True, rows: list[int] | None = None) -> Table | str:
        """The rows as arrays, read without any of the user's code, or else the reason why not.

        Without `inputs`, only the targets count. With `rows`, the table holds those alone.
        """
        return f"{type(self.data).__name__} is read sample by sample, by its own code"

    def labels(self) -> Iterable[Any] | None:
        """The targets of all rows, in one or more blocks, if they can be had without reading the samples."""
        if isinstance(table := self.table(inputs=False), Table):
            blocks = table.labels(range(self.length() or 0), target_of)
            return (block if isinstance(block, Tensor) else None for block in blocks)
        for name in ("targets", "labels"):
            listed = getattr(self.data, name, None)
            if not isinstance(listed, Mapping) and length(listed) == self.length():
                return [listed]
        return None

    def picks(self) -> list[Any]:
        """The lists of row numbers by which this data set picks its rows from others, the outermost first."""
        return []

    def parts(self) -> list[Any]:
        """The data sets that this one is made of."""
        return [one for one in getattr(self.data, "__dict__", {}).values() if isinstance(one, Dataset)]

    def identity(self) -> list[Any]:
        """What two processes with the same rows agree on, as far as it is known without the user's code."""
        rows = self.length()
        if isinstance(table := self.table(), Table) and rows:
            compared = range(0, rows, rows // min(_ROWS_COMPARED, table.block_rows()) + 1)
            return [rows, digest([Table(table.columns, table.subset).take(compared)])]
        return [
            rows,
            digest(map(as_indices, self.picks())),
            [adapter_for(one).identity() for one in self.parts()],
        ]


class ArraysAdapter(Adapter):
    """Arrays, tensors and data frames, once `arrays.py` has checked them."""

    @staticmethod
    def matches(data: object) -> bool:
        return isinstance(data, Table)

    def length(self) -> int:
        return self.data.rows

    def table(self, *, inputs: bool = True, rows: list[int] | None = None) -> Table | str:
        return self.data if rows is None else self.data.picked(rows)


class TensorsAdapter(Adapter):
    @staticmethod
    def matches(data: object) -> bool:
        return is_stock(data, TensorDataset)

    def table(self, *, inputs: bool = True, rows: list[int] | None = None) -> Table | str:
        columns = list(self.data.tensors)
        if any(
            type(one) is not Tensor or one.layout != torch.strided or one.requires_grad for one in columns
        ):
            return "the TensorDataset holds tensors that are sparse, subclassed or need gradients"
        return Table(columns, None if rows is None else as_indices(rows))


class ImagesAdapter(Adapter):
    """torchvision's MNIST, CIFAR, their kin, and folders of images."""

    @staticmethod
    def matches(data: object) -> bool:
        return is_image_set(data, in_memory=False)

    def table(self, *, inputs: bool = True, rows: list[int] | None = None) -> Table | str:
        if inputs and not is_image_set(self.data, in_memory=True):
            return super().table()
        return read_images(self.data, inputs=inputs, rows=rows)


class SubsetAdapter(Adapter):
    """A subclass may read its rows in another way, so only a plain Subset is looked into."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.is_plain = is_stock(data, Subset) and lists_rows(data.indices)
        self._dataset, self._whole = data.dataset, adapter_for(data.dataset)

    @property
    def whole(self) -> Adapter:
        if self._dataset is not self.data.dataset:  # a callback has replaced it
            self._dataset, self._whole = self.data.dataset, adapter_for(self.data.dataset)
        return self._whole

    @staticmethod
    def matches(data: object) -> bool:
        return isinstance(data, Subset) and {"dataset", "indices"} <= vars(data).keys()

    def samples(self, rows: list[int]) -> Any:
        if not self.is_plain:
            return super().samples(rows)
        return self.whole.samples([self.data.indices[row] for row in rows])

    def table(self, *, inputs: bool = True, rows: list[int] | None = None) -> Table | str:
        if not self.is_plain:
            return super().table()
        if rows is not None:
            return self.whole.table(inputs=inputs, rows=pick(self.data.indices, rows).tolist())
        table = self.whole.table(inputs=inputs)
        return table if isinstance(table, str) else table.picked(self.data.indices)

    def labels(self) -> Iterable[Any] | None:
        if not self.is_plain:
            return super().labels()
        whole = one_label_per_row(self.whole.labels())
        return None if whole is None else [whole[as_indices(self.data.indices)]]

    def picks(self) -> list[Any]:
        return [self.data.indices, *self.whole.picks()]


class ConcatAdapter(Adapter):
    @staticmethod
    def matches(data: object) -> bool:
        return isinstance(data, ConcatDataset)

    def parts(self) -> list[Any]:
        return self.data.datasets

    def labels(self) -> Iterable[Any] | None:
        if not is_stock(self.data, ConcatDataset):
            return super().labels()
        labels = [one_label_per_row(adapter_for(part).labels()) for part in self.parts() if len(part)]
        return None if any(one is None for one in labels) else labels


class HuggingFaceAdapter(Adapter):
    @staticmethod
    def matches(data: object) -> bool:
        return hasattr(type(data), "__getitems__") and is_hugging_face(data)

    def labels(self) -> Iterable[Any] | None:
        if self.data.format["type"] == "custom":  # a transform may change them
            return None
        first = self.data[0]
        key = next((key for key in TARGET_KEYS if key in first), None)
        if key is None or np.size(first[key]) != 1:  # labels for each token would fill the memory
            return None
        return [self.data.with_format(None, columns=[key])[:][key]]


# The first that matches is used.
_KINDS = (ArraysAdapter, TensorsAdapter, SubsetAdapter, ConcatAdapter, ImagesAdapter, HuggingFaceAdapter)


class AdaptedRows(Dataset[Any]):
    """Stands in for data whose rows only its adapter can count or read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return adapter_for(self.dataset).length() or 0

    def __getitem__(self, row: int) -> Any:
        return adapter_for(self.dataset).sample(row)


def as_indexable(data: object) -> Any:
    """`data` in a form that torch's Subset and DataLoader can take."""
    has_own_rows = type(adapter_for(data)).sample is Adapter.sample and length(data) is not None
    return data if has_own_rows else AdaptedRows(data)


def adapter_for(data: object) -> Adapter:
    if type(data) is AdaptedRows:
        data = data.dataset
    return next((kind for kind in _KINDS if kind.matches(data)), Adapter)(data)


def is_known_kind(data: object) -> bool:
    return any(kind.matches(data) for kind in _KINDS)


def is_dataset(data: object) -> bool:
    return Adapter.matches(data) or is_known_kind(data)


class Unencoded(Dataset[Any]):
    """Rows of a table that `fit` would refuse as a whole. Only the user's `collate_fn` can batch them."""


def _refuse_unencoded(samples: list[Any]) -> RawBatch:
    raise ValueError(
        "These rows were split from a table that holds text, dates or missing values, and a module needs "
        "numbers. Encode the part's `.x` and `.y` and pass those, or pass a `collate_fn` that does so."
    )


def collate_for(data: object) -> Callable[[list[Any]], RawBatch]:
    """What joins samples into a batch. It serves streams too, and data sets that wrap others."""
    parts = all_parts(data)
    if any(isinstance(part, Unencoded) for part in parts):
        return _refuse_unencoded
    return collate_rows if any(map(is_hugging_face, parts)) else default_collate


def length(items: object) -> int | None:
    """`len(items)` if it has one. Wrappers define `__len__` even when what they wrap has none."""
    try:
        return len(items) if isinstance(items, Sized) else None
    except (TypeError, NotImplementedError):
        return None
