"""From the arguments of fit, evaluate and predict to a source."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from torchfit._base.contracts import TARGET_KEYS, Columns
from torchfit._base.devices import HOST
from torchfit._base.tree import leaves
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data.arrays import GivenArrays, is_nesting, no_rows
from torchfit._data.collating import (
    DEFAULT_BATCH_SIZE,
    Collate,
    CollatedSource,
    collated,
    for_held_out,
    has_samples,
)
from torchfit._data.frames import ColumnNames, check_names
from torchfit._data.held_out import for_scoring, held_out_rows
from torchfit._data.hugging_face import is_hugging_face, refuse_splits
from torchfit._data.indexed import IndexedSource, Span
from torchfit._data.kinds import adapter_for, as_indexable, is_dataset, is_known_kind
from torchfit._data.loader import LoaderSource
from torchfit._data.numeric import is_array, is_listed, wrong_type
from torchfit._data.sequences import SequenceSource, is_sequence
from torchfit._data.source import Source, generators_of
from torchfit._data.streams import IterableSource, StreamSource
from torchfit._data.tables import Table
from torchfit.errors import check_count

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
    validating: bool = False,
    collate_fn: Collate | None = None,
) -> Source:
    """The batches of `x`. Training records the names of data frames' columns in `columns`.

    `validating` tells that `x` is `validation_data`, whose `batch_size` applies only if it has rows.
    """
    within = "validation_data: " if validating else ""
    check_count("batch_size", batch_size)
    check_count("steps_per_epoch" if training else "steps", steps)
    if shuffle not in (True, False, None):
        raise ValueError(f"`shuffle` must be True or False, but is {shuffle!r}.")
    refuse_splits(x, within + "x")
    if collate_fn is not None:
        loader, _ = collated(x, collate_fn, batch_size, shuffle=training and shuffle)
        _refuse_beside(x, y=y, sample_weight=sample_weight)
        return CollatedSource(loader, training=training, validating=validating)
    if isinstance(table := x.dataset if isinstance(x, DataLoader) else x, Table) and columns is not None:
        check_names(table.names, columns, training)
    gives_batches = not is_known_kind(x) and is_sequence(x, training)
    if not gives_batches and _has_rows(x):
        data, rows = _read_rows(x, y, sample_weight, columns, training, within)
        span = Span(range(rows), training and bool(shuffle), None if isinstance(data, Table) else data)
        return _indexed(data, span, batch_size, steps)
    if not (gives_batches or isinstance(x, Iterable)) or isinstance(x, (str, bytes)):
        raise wrong_type(within + "x", x, "arrays, a Dataset, a DataLoader or an iterable of batches")
    _refuse_beside(x, y=y, sample_weight=sample_weight)
    if isinstance(x, IterableDataset):
        return StreamSource(x, int(batch_size or DEFAULT_BATCH_SIZE))
    if not validating:
        _refuse_beside(x, batch_size=batch_size)
    if gives_batches:
        return SequenceSource(x, columns, training, training and bool(shuffle))
    if isinstance(x, DataLoader):
        return LoaderSource(x, training=training, validating=validating)
    return IterableSource(x, columns, training)


def open_validation(
    validation_data: Any,
    *,
    batch_size: int | None,
    columns: ColumnNames | None,
    collate_fn: Collate | None = None,
    training_collate_fn: Collate | None = None,
) -> dict[str, Source]:
    """A source for each validation set, by the start of its log keys."""
    sets = {"val_": validation_data}
    if _names_sets(validation_data):
        sets = {f"val_{name}_": data for name, data in validation_data.items()}
    if collate_fn is not None and not any(map(has_samples, sets.values())):
        raise ValueError("`validation_collate_fn` needs a Dataset as `validation_data`.")
    collate_fn = for_held_out(collate_fn, training_collate_fn, list(sets.values()))
    return {
        prefix: _open_held_out(data, batch_size, columns, collate_fn if has_samples(data) else None)
        for prefix, data in sets.items()
    }


def _names_sets(data: Any) -> bool:
    """Whether `data` maps names to validation sets. A dict may also hold the arrays of one, by keyword."""
    if not (isinstance(data, Mapping) and data) or is_hugging_face(data) or data.keys() & set(TARGET_KEYS):
        return False
    return not any(
        is_array(one) or (type(one) is list and not _is_batch_list(one) and not all(map(is_array, one)))
        for one in data.values()
    )


def _open_held_out(
    validation_data: Any, batch_size: int | None, columns: ColumnNames | None, collate_fn: Collate | None
) -> Source:
    parts = (validation_data,)
    if (
        collate_fn is None
        and isinstance(validation_data, (tuple, list))
        and not _is_batch_list(validation_data)
    ):
        parts = tuple(validation_data)
    if not 1 <= len(parts) <= 3:
        raise ValueError(
            "`validation_data` must be (x, y), (x, y, sample_weight), a Dataset or batches, "
            f"but is a {type(validation_data).__name__} of {len(parts)} items."
        )
    check_count("validation_batch_size", batch_size)
    # Opening may try out a sampler, and validation must not change the random numbers of training.
    with preserved(saved_random_state(HOST, generators_of(parts[0]))):
        return open_source(
            *parts,
            training=False,
            batch_size=batch_size,
            columns=columns,
            validating=True,
            collate_fn=collate_fn,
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
    collate_fn: Collate | None = None,
    validation_collate_fn: Collate | None = None,
) -> tuple[Source, Source]:
    """Sources for training and validation. The last `fraction` of the rows validate."""
    if not (isinstance(fraction, numbers.Real) and 0 < fraction < 1):
        raise ValueError(f"`validation_split` must be a number between 0 and 1, but is {fraction!r}.")
    check_count("batch_size", batch_size)
    check_count("validation_batch_size", validation_batch_size)
    reading: dict[str, Any] = {"training": True, "shuffle": shuffle, "steps": steps, "columns": columns}
    whole = open_source(x, y, sample_weight, **reading, collate_fn=collate_fn)
    if isinstance(whole, IndexedSource):
        data, rows = whole.data, len(whole.order)
    elif isinstance(whole, CollatedSource) and not isinstance(x, IterableDataset):
        data, rows = whole.loader.dataset, whole.rows or 0
    else:
        raise ValueError(
            f"`validation_split` needs arrays or a Dataset with a length, but `x` is a {type(x).__name__}. "
            "Split the data with torchfit.split and pass `validation_data`."
        )
    kept = math.floor(round(rows * (1 - float(fraction)), 6))  # 10 * (1 - 0.8) is just below 2
    if not 0 < kept < rows:
        raise ValueError(
            f"`validation_split={fraction}` of {rows} rows leaves {kept} for training and {rows - kept} "
            "for validation. Each needs at least one: change the fraction, or pass more rows."
        )
    if collate_fn or validation_collate_fn:
        held_out = open_validation(
            Subset(for_scoring(data), range(kept, rows)), batch_size=validation_batch_size or batch_size,
            columns=columns, collate_fn=validation_collate_fn, training_collate_fn=collate_fn,
        )  # fmt: skip
        first = Subset(data, range(kept))
        return open_source(first, **reading, batch_size=batch_size, collate_fn=collate_fn), held_out["val_"]
    train = _indexed(data, Span(range(kept), bool(shuffle)), batch_size, steps)
    held = _indexed(data, Span(range(kept, rows), False), validation_batch_size or batch_size, None)
    return train, held_out_rows(held)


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


def _is_batch(item: Any) -> bool:
    if isinstance(item, (tuple, list)):
        return is_nesting(item) or any(is_array(leaf) and leaf.shape for leaf in leaves(item))
    return isinstance(item, Mapping) or (hasattr(item, "to") and not is_array(item))


def _is_batch_list(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(map(_is_batch, x))


def _has_rows(x: Any) -> bool:
    """Whether `x` is arrays or a Dataset, whose rows can be picked by number."""
    if isinstance(x, (tuple, list, range, Mapping)) and not (isinstance(x, Dataset) or is_known_kind(x)):
        return not _is_batch_list(x)
    return is_array(x) or is_dataset(x) or (is_listed(x) and is_hugging_face(x))


def _read_rows(
    x: Any, y: Any, sample_weight: Any, columns: ColumnNames | None, training: bool, within: str
) -> tuple[Any, int]:
    if is_dataset(x):
        _refuse_beside(x, y=y, sample_weight=sample_weight)
        rows = adapter_for(x).length()
        if rows is None:
            raise TypeError(f"The Dataset {type(x).__name__} has no length. Give it a `__len__` method.")
        if rows == 0:
            raise no_rows(within + "x")
        return (x if isinstance(x, Table) else as_indexable(x)), rows
    given = GivenArrays(Columns(x, y, sample_weight), columns, training, within)
    return Table(given.checked, given=given), given.rows


def _indexed(data: Any, rows: Span, batch_size: int | None, steps: int | None) -> IndexedSource:
    if batch_size is None:
        batch_size = -(-len(rows) // steps) if steps and isinstance(data, Table) else DEFAULT_BATCH_SIZE
    return IndexedSource(data, rows, int(batch_size))


def _refuse_beside(x: Any, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            fix = "set the size where the batches are made" if name == "batch_size" else "have `x` yield it"
            kind = "list of batches" if isinstance(x, list) else type(x).__name__
            if isinstance(x, Table):
                kind, fix = "part of a split", "pass the arrays' rows, as x[part.indices] gives them"
            raise ValueError(f"`{name}` cannot be given when `x` is a {kind}. Leave it out, and {fix}.")
