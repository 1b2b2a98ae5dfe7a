"""Batches picked by row number, from arrays or a Dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchfit._base.devices import HOST, abilities
from torchfit._base.rng import preserved_random_state
from torchfit._base.tree import map_leaves, map_tensors
from torchfit._data.datasets import code_of, read_table
from torchfit._data.hugging_face import collate_for
from torchfit._data.memory import Rows, as_indices, row_major
from torchfit._data.source import Changes, ReadTarget, Source
from torchfit._data.tables import Table, cut
from torchfit._fast.device_cache import DeviceCache

_BLOCK_BATCHES = 512  # each batch of a block is a live tensor object
_SPOT_ROWS = 32


def permutation(rows: int) -> np.ndarray:
    """The order that `DataLoader(shuffle=True)` draws, for one number from torch's global generator."""
    seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed), device="cpu").numpy()


class Order(Protocol):
    def __len__(self) -> int: ...

    def draw(self) -> Rows:
        """The rows of one pass."""

    def pool(self) -> Rows:
        """The rows that a pass may hold, in data set order."""


@dataclass(frozen=True)
class Span:
    """Neighbouring rows, as they lie or shuffled anew for each pass."""

    rows: range
    shuffle: bool
    whole: Sized | None = None  # the Dataset, if these are all its rows, since it may grow or shrink

    def __len__(self) -> int:
        return len(self.pool())

    def draw(self) -> Rows:
        rows = self.pool()
        return permutation(len(rows)) + rows.start if self.shuffle else rows

    def pool(self) -> range:
        return self.rows if self.whole is None else range(len(self.whole))


@dataclass(eq=False, repr=False)
class IndexedSource(Source):
    data: Any  # a Table or a Dataset
    order: Order
    size: int
    device: torch.device | None = None  # where blocks are gathered; None reads each batch by itself
    joined: bool = False
    cache: DeviceCache | None = None
    changes: Changes = Changes.NEVER

    def __post_init__(self) -> None:
        self.origin = None if isinstance(self.data, Table) else self.data
        self._collate = collate_for(self.origin)
        self._row_major: Table | None = None
        self._count(len(self.order), self.size, joined=self.joined)
        self._note_generators(self.data)

    def batches(self, start: int = 0) -> Iterator[Any]:
        rows = self.order.draw()
        return self.read(rows, self.edges(len(rows)), start)

    def edges(self, rows: int) -> list[int]:
        """Where each batch of a pass begins, and where the last one ends."""
        edges = [*range(0, rows, self.size), rows]
        if self.joined and len(edges) > 2 and edges[-1] - edges[-2] == 1:
            del edges[-2]
        return edges

    def read(self, rows: Rows, edges: list[int], start: int) -> Iterator[Any]:
        batches = (rows[low:high] for low, high in pairwise(edges[start:]))
        table: Table | str
        # A batch that is read by itself stays on the host, where the step checks its labels without waiting.
        if isinstance(self.data, Table):
            table = self.data.current() if self.changes else self.data
            if self.changes is Changes.BETWEEN_BATCHES:
                return map(table.take_current, batches)
            if self.device is None:
                return map(table.take, batches)
            table = self._quick_to_shuffle(table)
        elif self.device is None:
            return map(self._fetch, batches)
        elif self.changes is Changes.BETWEEN_BATCHES:
            return map(self._gather, batches)
        # Asked anew for each pass, because a callback may have swapped the data set's transform.
        elif isinstance(table := self.table(), str):
            return map(self._fetch, batches)
        return chain.from_iterable(self._blocks(table, rows, edges, start))

    def _quick_to_shuffle(self, table: Table) -> Table:
        if not (isinstance(self.order, Span) and self.order.shuffle):
            return table
        if self._row_major is None or self.changes:
            self._row_major = replace(table, columns=map_leaves(row_major, table.columns))
        return self._row_major

    def _blocks(self, table: Table, rows: Rows, edges: list[int], start: int) -> Iterator[Iterator[Any]]:
        count = min(max(1, table.block_rows() // self.size), _BLOCK_BATCHES)
        # Blocks begin at the same batches after a seek, since alignment in memory can affect rounding.
        for first in range(start - start % count, len(edges) - 1, count):
            bounds = edges[first : first + count + 1]
            picked = rows[bounds[0] : bounds[-1]]
            block = self.cache.take(table, picked) if self.cache else table.take(picked, self.device)
            batches = cut(block, [high - low for low, high in pairwise(bounds)])
            if self.device is not None and not abilities(self.device).reads_offsets:
                batches = map(partial(map_tensors, Tensor.clone), batches)
            yield islice(batches, start - first, None) if first < start else batches

    def _dataset(self) -> Any:
        return self.data

    def table(self, *, inputs: bool = True) -> Table | str:
        return self.data if isinstance(self.data, Table) else read_table(self._dataset(), inputs=inputs)

    def _gather(self, rows: Rows) -> Any:
        """One batch of the Dataset as it is now, in bulk if all its parts are still known."""
        table = read_table(self._dataset(), rows=as_indices(rows).tolist())
        return self._fetch(rows) if isinstance(table, str) else table.take(range(len(rows)))

    def _fetch(self, rows: Rows) -> Any:
        if isinstance(self.data, Table):
            return self.data.take(rows)
        dataset, indices = self._dataset(), list(rows) if isinstance(rows, range) else rows.tolist()
        many = getattr(dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [dataset[index] for index in indices])

    def sample(self, rows: int) -> Any | None:
        chosen = self.order.pool()[:rows]
        if isinstance(table := self.table(), Table):
            return table.take(chosen, self.device)
        with preserved_random_state(HOST, self.generators):
            return self._fetch(chosen)

    def labels(self, read_target: ReadTarget) -> Iterator[Any] | None:
        table = self.table(inputs=False)
        if isinstance(table, str):
            return None
        return (table.current(inputs=False) if self.changes else table).labels(self.order.pool(), read_target)

    @property
    def stacks_rows(self) -> bool:
        return super().stacks_rows or (isinstance(self.order, Span) and self.order.shuffle)

    def spot_labels(self, read_target: ReadTarget) -> list[Any]:
        return list(map(read_target, self._spots()))

    def _spots(self, times: int = 1) -> list[Any]:
        """Some evenly spaced rows, each as a batch, read `times` over at the cost of no random number."""
        rows = self.order.pool()
        spots = range(0, len(rows), -(-len(rows) // _SPOT_ROWS))
        with preserved_random_state(HOST, self.generators):
            return [self._fetch(rows[spot : spot + 1]) for _ in range(times) for spot in spots]

    def users_code(self) -> list[Any] | None:
        return [] if isinstance(self.data, Table) else code_of(self.data)

    def gathered(self, device: torch.device, cache: DeviceCache | None = None) -> Source | str:
        table = self.table()
        return table if isinstance(table, str) else replace(self, device=device, cache=cache)

    def rebatched(self, rows: int) -> Source | str:
        return super().rebatched(rows) if self.device is None else replace(self, size=rows)

    def without_lone_row(self) -> Source:
        return replace(self, joined=True)
