"""From the arguments of fit, evaluate and predict to a source."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchfit._contracts import Columns
from torchfit._data.arrays import is_array, is_nesting, no_rows, read_arrays, wrong_type
from torchfit._data.frames import ColumnNames, check_names
from torchfit._data.indexed import IndexedSource, Span
from torchfit._data.loader import LoaderSource
from torchfit._data.memory import row_major
from torchfit._data.source import IterableSource, Source, StreamSource, length
from torchfit._data.tables import Table
from torchfit._tree import leaves, map_leaves
from torchfit.errors import check_count

DEFAULT_BATCH_SIZE = 32
_SPLIT_ADVICE = "Shuffle the rows, or make a stratified split with torchfit.split and pass `validation_data`."


def open_source(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    training: bool,
    batch_size: int | None = None,
    shuffle: bool = False,
    steps: int | None = None,
    columns: ColumnNames | None = None,
    within: str = "",
) -> Source:
    """The batches of `x`. Training records the names of data frames' columns in `columns`."""
    check_count("batch_size", batch_size)
    check_count("steps_per_epoch" if training else "steps", steps)
    if isinstance(table := x.dataset if isinstance(x, DataLoader) else x, Table) and columns is not None:
        check_names(table.names, columns, training)
    if _has_rows(x):
        data, rows = _read_rows(x, y, sample_weight, columns, training, within)
        return _indexed(data, range(rows), batch_size, training and shuffle, steps)
    if not isinstance(x, Iterable) or isinstance(x, (str, bytes)):
        raise wrong_type(within + "x", x, "arrays, a Dataset, a DataLoader or an iterable of batches")
    _refuse_beside(x, y=y, sample_weight=sample_weight)
    if isinstance(x, IterableDataset):
        return StreamSource(x, int(batch_size or DEFAULT_BATCH_SIZE))
    _refuse_beside(x, batch_size=batch_size)
    return (
        LoaderSource(x, training=training)
        if isinstance(x, DataLoader)
        else IterableSource(x, columns, training)
    )


def open_validation(validation_data: Any, *, batch_size: int | None, columns: ColumnNames | None) -> Source:
    parts = (validation_data,)
    if isinstance(validation_data, (tuple, list)) and not _is_batch_list(validation_data):
        parts = tuple(validation_data)
    if not 1 <= len(parts) <= 3:
        raise ValueError(
            "`validation_data` must be (x, y), (x, y, sample_weight), a Dataset or batches, "
            f"but is a {type(validation_data).__name__} of {len(parts)} items."
        )
    check_count("validation_batch_size", batch_size)
    if not (_has_rows(parts[0]) or isinstance(parts[0], IterableDataset)):
        batch_size = None
    return open_source(
        *parts, training=False, batch_size=batch_size, columns=columns, within="validation_data: "
    )


def split_for_validation(
    x: Any,
    y: Any,
    sample_weight: Any,
    fraction: float,
    *,
    batch_size: int | None,
    validation_batch_size: int | None,
    shuffle: bool,
    steps: int | None,
    columns: ColumnNames | None,
) -> tuple[Source, Source]:
    """Sources for training and validation. The last `fraction` of the rows validate."""
    if not (isinstance(fraction, numbers.Real) and 0 < fraction < 1):
        raise ValueError(f"`validation_split` must be a number between 0 and 1, but is {fraction!r}.")
    check_count("batch_size", batch_size)
    check_count("validation_batch_size", validation_batch_size)
    whole = open_source(x, y, sample_weight, training=True, steps=steps, columns=columns)
    if not isinstance(whole, IndexedSource):
        raise ValueError(
            f"`validation_split` needs arrays or a Dataset with a length, but `x` is a {type(x).__name__}. "
            "Split the data with torchfit.split and pass `validation_data`."
        )
    data, rows = whole.data, len(whole.order)
    kept = math.floor(round(rows * (1 - float(fraction)), 6))  # 10 * (1 - 0.8) is just below 2
    if not 0 < kept < rows:
        raise ValueError(
            f"`validation_split={fraction}` of {rows} rows leaves {kept} for training and {rows - kept} "
            "for validation. Each needs at least one: change the fraction, or pass more rows."
        )
    return (
        _indexed(data, range(kept), batch_size, shuffle, steps),
        _indexed(data, range(kept, rows), validation_batch_size or batch_size, False, None),
    )


def check_validation_classes(train_labels: Tensor, validation_labels: Tensor, complete: bool = True) -> None:
    """Refuse a `validation_split` that hides a class from training, or cuts rows sorted by class.

    Labels that are not `complete` can show only the latter.
    """
    train, held = (labels[labels >= 0].cpu() for labels in (train_labels, validation_labels))
    unseen = held[~torch.isin(held, train)].unique().tolist()
    if unseen and complete:
        raise ValueError(
            f"`validation_split` takes the last rows, which leaves no row of class {unseen[:10]} for "
            f"training. Are the labels sorted by class? {_SPLIT_ADVICE}"
        )
    labels = torch.cat([train, held])
    runs = labels.unique_consecutive(return_counts=True)[1].tolist()
    if len(runs) > len(labels.unique()):
        return
    # The log of the chance that shuffled rows would put every class in one run.
    chance = sum(math.lgamma(count + 1) for count in [*runs, len(runs)]) - math.lgamma(len(labels) + 1)
    if chance < math.log(1e-4):
        raise ValueError(
            "`validation_split` takes the last rows, but the labels are sorted by class, so validation "
            f"would see only class {held.unique().tolist()}. {_SPLIT_ADVICE}"
        )


def _is_dataset(x: Any) -> bool:
    if isinstance(x, IterableDataset) or is_array(x) or hasattr(x, "toarray"):
        return False
    indexable = hasattr(x, "__getitem__") and hasattr(x, "__len__") and not isinstance(x, Iterable)
    return isinstance(x, Dataset) or hasattr(type(x), "__getitems__") or indexable


def _is_batch(item: Any) -> bool:
    if isinstance(item, (tuple, list)):
        return is_nesting(item) or any(is_array(leaf) and leaf.shape for leaf in leaves(item))
    return isinstance(item, Mapping) or (hasattr(item, "to") and not is_array(item))


def _is_batch_list(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(map(_is_batch, x))


def _has_rows(x: Any) -> bool:
    """Whether `x` is arrays or a Dataset, whose rows can be picked by number."""
    if isinstance(x, (tuple, list, range, Mapping)) and not isinstance(x, Dataset):
        return not _is_batch_list(x)
    return is_array(x) or hasattr(x, "toarray") or _is_dataset(x)


def _read_rows(
    x: Any, y: Any, sample_weight: Any, columns: ColumnNames | None, training: bool, within: str
) -> tuple[Any, int]:
    if _is_dataset(x):
        _refuse_beside(x, y=y, sample_weight=sample_weight)
        rows = length(x)
        if rows is None:
            raise TypeError(f"The Dataset {type(x).__name__} has no length. Give it a `__len__` method.")
        if rows == 0:
            raise no_rows(within + "x")
        return x, rows
    arrays, rows = read_arrays(Columns(x, y, sample_weight), columns, training, within)
    return Table(arrays), rows


def _indexed(data: Any, rows: range, batch_size: int | None, shuffle: bool, steps: int | None) -> Source:
    if shuffle not in (True, False, None):
        raise ValueError(f"`shuffle` must be True or False, but is {shuffle!r}.")
    if batch_size is None:
        batch_size = -(-len(rows) // steps) if steps and isinstance(data, Table) else DEFAULT_BATCH_SIZE
    if shuffle and isinstance(data, Table):
        data = replace(data, columns=map_leaves(row_major, data.columns))
    return IndexedSource(data, Span(rows, bool(shuffle)), int(batch_size))


def _refuse_beside(x: Any, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            fix = "set the size where the batches are made" if name == "batch_size" else "have `x` yield it"
            kind = "list of batches" if isinstance(x, list) else type(x).__name__
            raise ValueError(f"`{name}` cannot be given when `x` is a {kind}. Leave it out, and {fix}.")
