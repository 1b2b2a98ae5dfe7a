"""Which rows a DataLoader picks, and how to read them in data set order."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from torchfit._base.replicas import replicas
from torchfit._data.indexed import permutation
from torchfit._data.kinds import length
from torchfit._data.memory import Rows, as_indices
from torchfit._data.stock import is_stock, lists_rows

Loader = DataLoader[Any]

_FIXED = (SequentialSampler, range, list, tuple, np.ndarray, Tensor)
_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def is_fixed(sampler: Any) -> bool:
    return is_stock(sampler, *_FIXED)


def is_known(sampler: Any) -> bool:
    """Whether `sampler` picks row numbers with none of the user's code."""
    if is_stock(sampler, SubsetRandomSampler):
        return lists_rows(sampler.indices)
    return is_stock(sampler, SequentialSampler, *_SHUFFLING, DistributedSampler) or lists_rows(sampler)


def _permutes(sampler: Any) -> bool:
    return (
        is_stock(sampler, RandomSampler)
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )


def batching(loader: Loader) -> BatchSampler | None:
    """The rule by which `loader` cuts one sequence of rows into equal batches, if it does."""
    rule: Any = loader.batch_sampler
    if rule is None or is_stock(rule, BatchSampler):
        return rule  # type: ignore[no-any-return]
    return BatchSampler(loader.sampler, loader.batch_size, loader.drop_last) if loader.batch_size else None


def slot(loader: Loader) -> str:
    """The attribute of `loader` that picks the rows of each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def draw(sampler: Any) -> Rows:
    """One pass of a known sampler."""
    if isinstance(sampler, SequentialSampler):
        return range(len(sampler))
    if isinstance(sampler, range):
        return sampler
    if _permutes(sampler) and sampler.generator is None:
        return permutation(len(sampler))
    return as_indices(sampler if is_fixed(sampler) else list(sampler))


def pool(sampler: Any) -> Rows:
    """The rows that a known sampler may pick: in its own order if that is fixed, else in the data set's."""
    if is_fixed(sampler):
        return draw(sampler)
    if isinstance(sampler, SubsetRandomSampler):
        return np.sort(as_indices(sampler.indices))
    if isinstance(sampler, WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.cpu().numpy())
    return range(len(sampler.data_source if isinstance(sampler, RandomSampler) else sampler.dataset))


def with_samplers(loader: Loader, **settings: Any) -> Loader:
    """A shallow copy of `loader` with other samplers, which a DataLoader refuses to have assigned."""
    changed = copy.copy(loader)
    # Persistent workers belong to the original, and go on reading its sampler.
    vars(changed).update(dict.fromkeys(live_iterators(loader)) | {"persistent_workers": False} | settings)
    return changed


def live_iterators(loader: Loader) -> list[str]:
    """The attributes in which `loader` keeps persistent workers that are running."""
    held = vars(loader).items() if loader.persistent_workers else ()
    return [name for name, value in held if isinstance(value, Iterator) and "sampler" not in name]


def without_resampling(loader: Any) -> Any:
    """If `loader` draws with replacement, a copy that reads each row once, as predictions must."""
    rule = batching(loader) if isinstance(loader, DataLoader) else None
    if rule is None or not (
        is_stock(rule.sampler, *_SHUFFLING) and getattr(rule.sampler, "replacement", False)
    ):
        return loader
    rows = range(len(loader.dataset))
    return with_samplers(
        loader, sampler=rows, batch_sampler=BatchSampler(rows, rule.batch_size, rule.drop_last)
    )


def in_data_set_order(
    loader: Loader, generators: tuple[torch.Generator, ...]
) -> tuple[Loader, list[list[int]] | None]:
    """`loader` without its shuffling. If a batch sampler has grouped the rows, also its batches."""
    if isinstance(loader.dataset, IterableDataset):
        return loader, None
    loader = replicas().over_all_rows(loader)
    rule = batching(loader)
    picks = _shuffled_picks(getattr(loader, slot(loader)) if rule is None else rule.sampler, generators)
    picks = replicas().gather("the rows to read", picks)[0]
    if picks is None or not len(picks):
        return loader, None
    if isinstance(picks[0], list):
        return with_samplers(loader, **{slot(loader): picks}), picks if rule is None else None
    rows = picks if isinstance(picks, range) else sorted(picks)
    batches = None if rule is None else BatchSampler(rows, rule.batch_size, rule.drop_last)
    return with_samplers(loader, sampler=rows, batch_sampler=batches), None


def _shuffled_picks(sampler: Any, generators: tuple[torch.Generator, ...]) -> Any:
    """What `sampler` picks in one pass if it shuffles, else None.

    The global generators are never rewound, since another thread may be drawing from them.
    """
    count = length(sampler)
    if is_fixed(sampler) or count is None or isinstance(sampler, Iterator):
        return None
    if _permutes(sampler):
        return range(count)
    if is_known(sampler) and _only_shuffles(sampler):
        return as_indices(pool(sampler)).tolist()
    states = [(one, one.get_state()) for one in generators if one is not torch.default_generator]
    try:
        picks = _one_pass(sampler, count)
        if picks is None or isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", None) is True:
            return picks
        tries = 1 if count > 12 else 30  # a few rows often come in the same order by chance
        return picks if any(_one_pass(sampler, count) != picks for _ in range(tries)) else None
    finally:
        for generator, state in states:
            generator.set_state(state)


def _only_shuffles(sampler: Any) -> bool:
    """Whether a known sampler picks each row of its pool once, so that it need not be drawn."""
    if isinstance(sampler, WeightedRandomSampler):
        return not sampler.replacement and len(sampler) == len(pool(sampler))
    return isinstance(sampler, SubsetRandomSampler)


def _one_pass(sampler: Any, count: int) -> list[Any] | None:
    """Row numbers, or lists of them. None for other keys, and for a sampler that seems endless."""
    limit = 2 * count + 1000  # the length of a bucketing sampler is often an estimate
    picks = [_plain(pick) for pick in islice(sampler, limit)]
    return None if len(picks) == limit or None in picks else picks


def _plain(pick: Any) -> Any:
    if isinstance(pick, (Tensor, np.ndarray)):
        pick = pick.tolist()
    if isinstance(pick, list):
        rows = [_plain(row) for row in pick]
        return None if None in rows else rows
    return int(pick) if isinstance(pick, numbers.Integral) else None
