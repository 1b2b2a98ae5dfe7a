"""Arrays and Datasets as numbered rows: their parts, their class labels and their groups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from torchfit._base.contracts import Columns
from torchfit._base.devices import HOST
from torchfit._base.rng import preserved_random_state
from torchfit._base.tree import map_tensors
from torchfit._data import open_source
from torchfit._data.datasets import is_stock, read_table
from torchfit._data.indexed import IndexedSource
from torchfit._data.source import length
from torchfit._data.tables import Table
from torchfit._steps.batches import TARGET_KEYS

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
    if source.data is x:
        return x
    rows = np.arange(len(source.order))
    return ArrayRows(source.data.columns, rows, names=names, indices=rows.tolist())


def part_of(dataset: Any, rows: np.ndarray) -> Any:
    if isinstance(dataset, ArrayRows):
        assert dataset.subset is not None
        return replace(dataset, subset=dataset.subset[rows], indices=rows.tolist())
    return Subset(dataset, rows.tolist())


def read_labels(dataset: Any) -> np.ndarray | None:
    """Each row's target, if that is one value or one-hot. Samples are read only where nothing else tells."""
    if (labels := _listed_labels(dataset)) is not None:
        return labels
    with preserved_random_state(HOST):
        return _joined(_as_labels([_target_of(dataset[row])]) for row in range(len(dataset)))


def _listed_labels(dataset: Any) -> np.ndarray | None:
    if is_stock(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    if is_stock(dataset, ConcatDataset):
        return _joined(_listed_labels(part) for part in dataset.datasets if len(part))
    table = dataset if isinstance(dataset, Table) else read_table(dataset, inputs=False)
    if isinstance(table, Table):
        blocks = table.labels(range(len(dataset)), _target_of)
        return _joined(_as_labels(block) if isinstance(block, Tensor) else None for block in blocks)
    if (column := _label_column(dataset)) is not None:
        return _as_labels(column)
    for name in ("targets", "labels"):
        labels: Any = getattr(dataset, name, None)
        if not isinstance(labels, Mapping) and length(labels) == len(dataset):
            return _as_labels(labels)
    return None


def _label_column(dataset: Any) -> list[Any] | None:
    """The labels of a Hugging Face Dataset, read at once, unless a transform may change them."""
    if not type(dataset).__module__.startswith("datasets.") or dataset.format["type"] == "custom":
        return None
    first = dataset[0]
    key = next((key for key in TARGET_KEYS if key in first), None)
    if key is None or np.size(first[key]) != 1:  # Labels for each token would fill the memory.
        return None
    return dataset.with_format(None, columns=[key])[:][key]


def _target_of(item: Any) -> Any:
    """The target of a sample or of a batch."""
    if isinstance(item, Columns):
        return item.y
    if isinstance(item, Mapping):
        return next((item[key] for key in TARGET_KEYS if key in item), None)
    if isinstance(item, (tuple, list)):
        return item[-1] if len(item) > 1 else None
    return getattr(item, "y", None)


def _as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.double() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        return np.array([_as_numpy(value) for value in values])
    return np.asarray(values)


def _as_labels(targets: Any) -> np.ndarray | None:
    if isinstance(targets, list) and isinstance(targets[0], tuple):
        return None  # several outputs
    try:
        array = _as_numpy(targets)
    except ValueError:  # rows of different lengths
        return None
    if array.dtype == object:
        return array.astype(str) if all(isinstance(item, str) for item in array.flat) else None
    if array.ndim > 0 and array.size == len(array):
        return array.reshape(-1)
    one_hot = array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()
    return array.argmax(1) if one_hot else None


def _joined(blocks: Any) -> np.ndarray | None:
    """The blocks as one array. Stops reading at the first that holds no labels."""
    kept = []
    for block in blocks:
        if block is None:
            return None
        kept.append(block)
    return np.concatenate(kept)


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
    array = _as_numpy(values)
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
