"""Whole batches: rows in memory are copied about 2 MB at a time, and then cut into batches.

A DataLoader over such rows is not iterated at all. Its sampler is asked for the same rows, and the same
random numbers are drawn, so the batches equal the loader's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise, repeat
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import RandomSampler

from torchfit._base.contracts import RawBatch
from torchfit._base.devices import abilities, is_host, send
from torchfit._base.tree import map_leaves, map_tensors
from torchfit._data import Changes, Source, samplers
from torchfit._data.indexed import IndexedSource
from torchfit._data.loader import LoaderOrder, LoaderSource
from torchfit._data.memory import Rows, as_indices
from torchfit._data.tables import Table
from torchfit._fast.device_cache import DeviceCache

_BLOCK_BATCHES = 512  # each batch of a block is a live tensor object
_ROW_MAJOR_BYTES = 256 << 20  # the largest array that is copied for speed

# Loaders whose persistent workers would be running by now, had their batches not been gathered.
_SEEDED: WeakSet[samplers.Loader] = WeakSet()


def gathered(source: Source, device: torch.device, cache: DeviceCache | None = None) -> Source | str:
    """The same batches, gathered in bulk on `device`, or the reason why not."""
    if isinstance(rows := source.in_memory(), str):
        return rows
    gather = _Gather(device, cache)
    if not isinstance(source, LoaderSource):
        return replace(rows, gather=gather)
    return must_be_iterated(source) or _GatheredLoader(source, gather)


def must_be_iterated(source: LoaderSource) -> str | None:
    """Why a stock loader's batches may differ from those that are read here, by rows drawn at the start."""
    loader: Any = source.loader
    sampler = loader.batch_sampler.sampler
    if isinstance(sampler, RandomSampler) and sampler.generator is torch.default_generator:
        return "the sampler draws from the global generator between steps"
    # Workers copy the data set as they start: for each pass, or just once if they are persistent.
    missed = Changes.BETWEEN_PASSES if loader.persistent_workers else Changes.BETWEEN_BATCHES
    if loader.num_workers and source.changes >= missed:
        return "your code may change the data set, of which the workers keep their own copies"
    return None


class _Gather:
    """Stands in for `IndexedSource.read`."""

    def __init__(self, device: torch.device, cache: DeviceCache | None) -> None:
        self.device, self.cache = device, cache
        self._row_major: Table | None = None

    def __call__(
        self, source: IndexedSource, rows: Rows, edges: list[int], start: int
    ) -> Iterator[RawBatch] | None:
        are_arrays = isinstance(source.data, Table)
        if source.changes is Changes.BETWEEN_BATCHES:
            batches = (rows[low:high] for low, high in pairwise(edges[start:]))
            return None if are_arrays else map(partial(_one_batch, source), batches)
        # Asked anew for each pass, because a callback may have swapped the data set's transform.
        if isinstance(table := source.table(), str):
            return None
        table = table.current() if source.changes else table
        if are_arrays and source.shuffles:
            if self._row_major is None or source.changes:
                self._row_major = replace(table, columns=map_leaves(_row_major, table.columns))
            table = self._row_major
        return chain.from_iterable(self._blocks(table, source.size, rows, edges, start))

    def _blocks(
        self, table: Table, size: int, rows: Rows, edges: list[int], start: int
    ) -> Iterator[Iterator[RawBatch]]:
        count = min(max(1, table.block_rows() // size), _BLOCK_BATCHES)
        # Blocks begin at the same batches after a seek, since alignment in memory can affect rounding.
        for first in range(start - start % count, len(edges) - 1, count):
            bounds = edges[first : first + count + 1]
            picked = rows[bounds[0] : bounds[-1]]
            block = self.cache.take(table, picked) if self.cache else table.take(picked)
            if not is_host(self.device):
                block = map_tensors(partial(send, device=self.device), block)
            batches = _cut(block, [high - low for low, high in pairwise(bounds)])
            if not abilities(self.device).reads_offsets:
                batches = map(partial(map_tensors, Tensor.clone), batches)
            yield islice(batches, start - first, None) if first < start else batches


def _one_batch(source: IndexedSource, rows: Rows) -> RawBatch:
    """One batch of a Dataset as it is now, in bulk if all its parts are still known."""
    adapter = source.adapter()
    table = adapter.table(rows=as_indices(rows).tolist())
    return source.fetch(adapter, rows) if isinstance(table, str) else table.take(range(len(rows)))


def _cut(block: Any, sizes: list[int]) -> Iterator[Any]:
    """The batches of a block. Each has its own version counter, so a `forward` may work in place."""
    if block is None:
        return repeat(None, len(sizes))
    if isinstance(block, Tensor):
        return iter(block.unsafe_split_with_sizes(sizes))
    if isinstance(block, dict):
        return (dict(zip(block, parts, strict=True)) for parts in _cut(tuple(block.values()), sizes))
    parts = zip(*(_cut(column, sizes) for column in block), strict=True)
    # A named tuple's own constructor is Python code, which would run for each batch.
    return map(partial(tuple.__new__, type(block)) if isinstance(block, tuple) else list, parts)


def _row_major(column: Any) -> Any:
    """A matrix that is stored by column, as a data frame is, in a form whose rows are quick to shuffle."""
    by_column = isinstance(column, np.ndarray) and column.ndim == 2 and column.flags.fnc
    if not by_column or column.nbytes > _ROW_MAJOR_BYTES:
        return column
    rows = np.empty(column.shape, column.dtype)
    for start in range(0, len(rows), 512):  # in strips, which stay in the cache
        rows[start : start + 512] = column[start : start + 512]
    return rows


class IdleLoader(LoaderSource):
    """A loader that is not iterated. A backup finds its persistent workers as they would have been."""

    @property
    def workers_started(self) -> bool:
        return super().workers_started or self.loader in _SEEDED

    def restore_workers(self, started: bool) -> None:
        (_SEEDED.add if started else _SEEDED.discard)(self.loader)


class _GatheredLoader(IdleLoader):
    def __init__(self, source: LoaderSource, gather: _Gather) -> None:
        vars(self).update(vars(source))
        self._gather, self.hidden_state = gather, None

    def by_number(self) -> IndexedSource | None:
        # Asked anew for each pass, because a callback may have changed the loader or its data set.
        if isinstance(rows := self.in_memory(), str):
            return None
        assert isinstance(rows.order, LoaderOrder)
        order = _SeedingOrder(rows.order.rule, self.loader) if self.training else rows.order
        return replace(rows, order=order, gather=self._gather)

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        rows = self.by_number()
        return super().batches(start) if rows is None else rows.batches(start)


@dataclass(frozen=True)
class _SeedingOrder(LoaderOrder):
    loader: samplers.Loader

    def draw(self) -> Rows:
        draw_seed(self.loader)
        return super().draw()


def draw_seed(loader: samplers.Loader) -> int:
    """Every new iterator of a loader draws a seed for its workers, even if it has none. So does this.

    Persistent workers that have their seed draw no other, and then the result is 0.
    """
    is_seeded = loader in _SEEDED or samplers.live_iterators(loader)
    if loader.persistent_workers:
        _SEEDED.add(loader)
    return 0 if is_seeded else int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
