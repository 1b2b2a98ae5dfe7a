"""Batches picked by row number, from arrays or a Dataset."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from torchfit._data.datasets import code_of, read_table
from torchfit._data.memory import Rows
from torchfit._data.shuttle import Shuttle
from torchfit._data.source import ReadTarget, Source
from torchfit._data.tables import Table, cut
from torchfit._rng import preserved_random_state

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

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self) -> Rows:
        return permutation(len(self.rows)) + self.rows.start if self.shuffle else self.rows

    def pool(self) -> Rows:
        return self.rows


@dataclass(eq=False, repr=False)
class IndexedSource(Source):
    data: Any  # a Table or a Dataset
    order: Order
    size: int
    device: torch.device | None = None  # where blocks are gathered; None reads each batch by itself
    joined: bool = False
    shuttle: Shuttle | None = None

    def __post_init__(self) -> None:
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
        # Asked anew for each pass, because a callback may have swapped the data set's transform.
        if self.device is not None and isinstance(table := self._table(), Table):
            return chain.from_iterable(self._blocks(table, rows, edges, start))
        return (self._fetch(rows[low:high]) for low, high in pairwise(edges[start:]))

    def _blocks(self, table: Table, rows: Rows, edges: list[int], start: int) -> Iterator[Iterator[Any]]:
        count = min(max(1, table.block_rows() // self.size), _BLOCK_BATCHES)
        # Blocks begin at the same batches after a seek, since alignment in memory can affect rounding.
        for first in range(start - start % count, len(edges) - 1, count):
            bounds = edges[first : first + count + 1]
            picked = rows[bounds[0] : bounds[-1]]
            block = self.shuttle.take(table, picked) if self.shuttle else table.take(picked, self.device)
            batches = cut(block, [high - low for low, high in pairwise(bounds)])
            yield islice(batches, start - first, None) if first < start else batches

    def _table(self, *, inputs: bool = True) -> Table | str:
        return self.data if isinstance(self.data, Table) else read_table(self.data, inputs=inputs)

    def _fetch(self, rows: Rows) -> Any:
        if isinstance(self.data, Table):
            return self.data.take(rows)
        indices = list(rows) if isinstance(rows, range) else rows.tolist()
        many = getattr(self.data, "__getitems__", None)
        return default_collate(many(indices) if many else [self.data[index] for index in indices])

    def sample(self, rows: int) -> Any | None:
        chosen = self.order.pool()[:rows]
        if isinstance(table := self._table(), Table):
            return table.take(chosen, self.device)
        with preserved_random_state(torch.device("cpu"), self.generators):
            return self._fetch(chosen)

    def labels(self, read_target: ReadTarget) -> Iterator[Any] | None:
        table = self._table(inputs=False)
        return table.labels(self.order.pool(), read_target) if isinstance(table, Table) else None

    def spot_labels(self, read_target: ReadTarget) -> list[Any]:
        rows = self.order.pool()
        spots = range(0, len(rows), -(-len(rows) // _SPOT_ROWS))
        with preserved_random_state(torch.device("cpu"), self.generators):
            return [read_target(self._fetch(rows[spot : spot + 1])) for spot in spots]

    def users_code(self) -> list[Any] | None:
        return [] if isinstance(self.data, Table) else code_of(self.data)

    def gathered(self, device: torch.device, shuttle: Shuttle | None = None) -> Source | str:
        table = self._table()
        return table if isinstance(table, str) else replace(self, device=device, shuttle=shuttle)

    def rebatched(self, rows: int) -> Source | str:
        return super().rebatched(rows) if self.device is None else replace(self, size=rows)

    def without_lone_row(self) -> Source:
        return replace(self, joined=True)
