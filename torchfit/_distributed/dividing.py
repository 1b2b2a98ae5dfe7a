"""Each batch divided among the processes, with no row added and none left out."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from torchfit._base.contracts import RawBatch
from torchfit._base.replicas import replicas
from torchfit._data import samplers
from torchfit._data.indexed import IndexedSource
from torchfit._data.loader import LoaderSource
from torchfit._data.memory import as_indices
from torchfit._data.source import Changes, Source
from torchfit._distributed.group import distributed_sampler

_BATCHES_PER_DRAW = 4096  # a sampler may be endless


class FillerBatch(NamedTuple):
    """Another process's rows. A process without rows runs these to stay in step. They count nowhere."""

    batch: Any


def check_same_data(own: Any) -> None:
    first, *others = replicas().gather("the comparison of the data", own)
    if different := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise ValueError(
            f"The data of process {different[0]} differs from the first process's, so one could train on "
            "rows that another validates on. Give each the whole data, and call torchfit.set_random_seed "
            "before it is split, shuffled or generated."
        )


def by_number(source: Source, least: int) -> Source | None:
    """This process's part of each batch, of at least `least` rows, if rows can be picked by number."""
    if not isinstance(source, LoaderSource):
        return _PickedRows(source, least) if isinstance(source, IndexedSource) else None
    loader = source.loader
    if distributed_sampler(loader):
        return source if loader.collate_fn is default_collate else _Sampled(source, least)
    is_stream = isinstance(loader.dataset, IterableDataset) or source.stateful is not None
    if is_stream or loader.batch_sampler is None:
        return None
    return _Loaded(source, least) if source.by_number() is None else _PickedRows(source, least)


def own_rows(rows: int, least: int) -> tuple[slice, bool]:
    """This process's rows of a batch, at least `least` of them, and whether they are only a filler."""
    group = replicas()
    parts = min(group.count, max(1, rows // least))
    if group.rank >= parts:
        return slice(least), True
    return slice(-(-rows * group.rank // parts), -(-rows * (group.rank + 1) // parts)), False


def _mark_fillers(batches: Iterable[Any], fills: list[bool], start: int) -> Iterator[Any]:
    return (FillerBatch(batch) if fills[index] else batch for index, batch in enumerate(batches, start))


def in_step(batches: Iterable[Any]) -> Iterator[Any]:
    """Some processes alone may have None for a batch. They then run another's as a filler."""
    group = replicas()
    for batch in batches:
        is_empty = batch is None or (type(batch) is FillerBatch and batch.batch is None)
        if not group.anyone("whether a batch is None", is_empty):
            yield batch
            continue
        states = group.gather("which batches are None", (is_empty, type(batch) is FillerBatch))
        lenders = [rank for rank, (empty, fills) in enumerate(states) if not (empty or fills)]
        if not lenders:
            yield None
        else:
            lent = group.gather("a filler batch", batch if group.rank == lenders[0] else None)[lenders[0]]
            yield FillerBatch(lent) if is_empty else batch


class PartOfSource(Source):
    """This process's part of each batch of `whole`. All other properties are those of `whole`."""

    def __init__(self, whole: Source, least: int) -> None:
        self.whole, self.least = whole, least
        self.num_batches, self.rows, self.batch_size = whole.num_batches, whole.rows, whole.batch_size
        self.one_shot, self.hidden_state = whole.one_shot, whole.hidden_state
        self.generators, self.origin, self.endless = whole.generators, whole.origin, whole.endless

    @property
    def changes(self) -> Changes:
        return self.whole.changes

    @changes.setter
    def changes(self, changes: Changes) -> None:
        self.whole.changes = changes

    @property
    def row_order(self) -> Any:
        return replicas().from_first("the order of the rows", lambda: self.whole.row_order)

    @property
    def workers_started(self) -> bool:
        return self.whole.workers_started

    def restore_workers(self, started: bool) -> None:
        self.whole.restore_workers(started)

    def close(self) -> None:
        self.whole.close()


class _Sampled(PartOfSource):
    """A loader whose DistributedSampler has divided the rows already."""

    def __init__(self, whole: Source, least: int) -> None:
        super().__init__(whole, least)
        self.stateful = whole.stateful

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        return in_step(self.whole.batches(start))


class _PickedRows(PartOfSource):
    """Rows that are picked by number, in the order that the first process draws."""

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        source = self.whole.by_number()
        if source is None:  # a callback has changed the loader
            assert isinstance(self.whole, LoaderSource)
            return _Loaded(self.whole, self.least).batches(start)
        group = replicas()
        drawn = source.order.draw()  # every process draws, so that their generators stay alike
        rows = group.gather("the order of the rows", drawn if group.is_first else range(0))[0]
        parts, fills = [], []
        for low, high in pairwise(source.edges(len(rows))):
            part, is_filler = own_rows(high - low, self.least)
            parts.append(as_indices(rows[low:high][part]))
            fills.append(is_filler)
        own = np.concatenate(parts) if parts else range(0)
        return _mark_fillers(source.read(own, [0, *accumulate(map(len, parts))], start), fills, start)


class _Loaded(PartOfSource):
    """A copy of the user's loader, which loads this process's rows alone."""

    def __init__(self, source: LoaderSource, least: int) -> None:
        loader, own = source.loader, copy.copy(source)
        self._may_give_none = loader.collate_fn is not default_collate
        self._sampler = _DividedSampler(loader.batch_sampler, least)
        own.loader = samplers.with_samplers(
            loader, batch_sampler=self._sampler, in_order=True, persistent_workers=loader.persistent_workers
        )
        super().__init__(own, least)

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        batches = _mark_fillers(self.whole.batches(start), self._sampler.fills, start)
        return in_step(batches) if self._may_give_none else batches


class _DividedSampler:
    """This process's part of each batch that the first process's batch sampler picks."""

    def __init__(self, whole: Any, least: int) -> None:
        self.whole, self.least = whole, least
        self.fills: list[bool] = []  # by batch of the open pass

    def __len__(self) -> int:
        return len(self.whole)

    def __iter__(self) -> Iterator[Any]:
        self.fills.clear()
        picks = iter(self.whole)
        while drawn := replicas().gather("the order of the rows", self._draw(picks))[0]:
            for rows in drawn:
                part, fills = own_rows(len(rows), self.least)
                self.fills.append(fills)
                yield rows[part]
            if len(drawn) < _BATCHES_PER_DRAW:
                return

    def _draw(self, picks: Iterator[Any]) -> list[Any]:
        drawn = [list(rows) for rows in islice(picks, _BATCHES_PER_DRAW)]  # all draw, to keep in step
        return drawn if replicas().is_first else []
