"""Arrays and Datasets as numbered rows: their parts, their class labels and their groups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from torchfit._base.devices import HOST
from torchfit._base.tree import map_tensors
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data import open_source
from torchfit._data.arrays import is_nesting
from torchfit._data.frames import library
from torchfit._data.indexed import IndexedSource
from torchfit._data.kinds import adapter_for
from torchfit._data.labels import as_numpy, one_label_per_row, target_of
from torchfit._data.numeric import is_array
from torchfit._data.tables import Table

_FEW_CLASSES = 20


class _Several(tuple[Any, ...]):
    """A tuple that passes for a named one, since `default_collate` turns any other into a list."""

    _fields = ()

    def __new__(cls, *items: Any) -> _Several:
        return super().__new__(cls, items)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


@dataclass(frozen=True, eq=False, repr=False)
class ArrayRows(Table, Dataset[tuple[Any, ...]]):
    """Some rows of the user's arrays. As a Table, it is read exactly as the arrays themselves are."""

    indices: list[int] = field(default_factory=list)
    whole: tuple[Any, Any] | None = None  # the `x` and `y` that `split` was given, if `x` is a data frame

    @property
    def x(self) -> Any:
        return self._rows_of_whole(0)

    @property
    def y(self) -> Any:
        return self._rows_of_whole(1)

    def _rows_of_whole(self, place: int) -> Any:
        if self.whole is None:
            raise AttributeError("Only the parts of a data frame have `.x` and `.y`. Use x[part.indices].")
        return rows_of(self.whole[place], self.subset)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        sample = map_tensors(lambda column: column[0], self.take(np.array([index])))
        return tuple(_Several(*part) if type(part) is tuple else part for part in sample if part is not None)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} rows>"


def as_dataset(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """`x` itself if it is a Dataset, else the arrays as one, checked as `fit` checks them."""
    names: dict[str, list[str]] = {}
    source = open_source(x, y, sample_weight, training=True, columns=names)
    if not isinstance(source, IndexedSource):
        raise TypeError(
            f"`x` must be arrays or a Dataset whose rows can be picked by number, but is a "
            f"{type(x).__name__}, which is read in batches or as a stream. For a DataLoader, pass its "
            "`.dataset`: each part of `split` can go in a DataLoader of its own, and `cross_validate` "
            "takes a `batch_size`."
        )
    if source.data is x or not isinstance(source.data, Table):
        return source.data
    rows = np.arange(len(source.order))
    return ArrayRows(source.data.columns, rows, names=names, indices=rows.tolist())


def part_of(dataset: Any, rows: np.ndarray) -> Any:
    if isinstance(dataset, ArrayRows):
        assert dataset.subset is not None
        return replace(dataset, subset=dataset.subset[rows], indices=rows.tolist())
    return Subset(dataset, rows.tolist())


def rows_of(table: Any, rows: Any) -> Any:
    """`rows` of a frame, an array or a list, in the same type."""
    if table is None or (isinstance(rows, range) and len(rows) == len(table)):
        return table
    if is_nesting(table):  # several targets
        if isinstance(table, Mapping):
            return {name: rows_of(one, rows) for name, one in table.items()}
        return tuple(rows_of(one, rows) for one in table)
    if library(table) == "pandas":
        return table.take(rows)
    return table[rows] if is_array(table) else [table[row] for row in rows]


def read_labels(dataset: Any) -> np.ndarray | None:
    """Each row's target, if that is one value or one-hot. Samples are read only where nothing else tells."""
    adapter = adapter_for(dataset)
    if (labels := one_label_per_row(adapter.labels())) is not None:
        return labels
    with preserved(saved_random_state(HOST)):
        return one_label_per_row([target_of(adapter.samples([row])[0])] for row in range(len(dataset)))


def are_classes(labels: np.ndarray | None) -> bool:
    """Whether these look like class labels, and not like a regression's whole-numbered targets."""
    if labels is None:
        return False
    values = np.unique(labels)
    if 2 * len(values) > len(labels):
        return False
    if values.dtype.kind in "bSUT":
        return True
    few = len(values) <= _FEW_CLASSES and (values == values.round()).all()
    return bool(few or np.array_equal(values, np.arange(len(values))))


def one_per_row(values: Any, argument: str, rows: int) -> np.ndarray:
    array = as_numpy(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"`{argument}` must hold one value for each of the {rows} rows, but has shape {array.shape}."
        )
    array = array.reshape(-1)
    missing = np.array([*map(_is_missing, array)]) if array.dtype == object else array != array
    if missing.any():
        raise ValueError(f"`{argument}` has no value in row {missing.argmax()}. Give every row one.")
    return array


def _is_missing(value: object) -> bool:
    # pandas's NA is neither equal nor unequal to itself.
    equal = value == value
    return value is None or not (isinstance(equal, (bool, np.bool_)) and equal)
