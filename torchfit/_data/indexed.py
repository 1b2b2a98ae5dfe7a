"""Batches picked by row number, from arrays or a Dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch

from torchfit._base.contracts import RawBatch
from torchfit._base.devices import HOST
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data.kinds import Adapter, adapter_for, collate_for
from torchfit._data.memory import Rows
from torchfit._data.source import Changes, Source
from torchfit._data.tables import ReadTarget, Table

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
    joined: bool = False  # a last batch of one row joins the one before it
    changes: Changes = Changes.NEVER
    # A faster `read`, from `_fast/`. It returns None for a pass that it cannot serve.
    gather: Callable[[IndexedSource, Rows, list[int], int], Iterator[RawBatch] | None] | None = None

    def __post_init__(self) -> None:
        self.origin = None if isinstance(self.data, Table) else self.data
        self.shuffles = getattr(self.order, "shuffle", None)
        self._collate = collate_for(self.origin)
        self._count(len(self.order), self.size, joined=self.joined)
        self._note_generators(self.data)

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        rows = self.order.draw()
        return self.read(rows, self.edges(len(rows)), start)

    def edges(self, rows: int) -> list[int]:
        """Where each batch of a pass begins, and where the last one ends."""
        edges = [*range(0, rows, self.size), rows]
        if self.joined and len(edges) > 2 and edges[-1] - edges[-2] == 1:
            del edges[-2]
        return edges

    def read(self, rows: Rows, edges: list[int], start: int) -> Iterator[RawBatch]:
        """The batches from number `start` on. They stay on the host, where labels are quick to check."""
        if self.gather and (gathered := self.gather(self, rows, edges, start)) is not None:
            return gathered
        batches = (rows[low:high] for low, high in pairwise(edges[start:]))
        if not isinstance(self.data, Table):
            return map(partial(self.fetch, self.adapter()), batches)
        table = self.data.current() if self.changes else self.data
        return map(table.take_current if self.changes is Changes.BETWEEN_BATCHES else table.take, batches)

    def adapter(self) -> Adapter:
        return adapter_for(self.data)

    def fetch(self, adapter: Adapter, rows: Rows) -> RawBatch:
        if isinstance(self.data, Table):
            return self.data.take(rows)
        return self._collate(adapter.samples(list(rows) if isinstance(rows, range) else rows.tolist()))

    def table(self, *, inputs: bool = True) -> Table | str:
        return self.adapter().table(inputs=inputs)

    def in_memory(self, *, inputs: bool = True) -> IndexedSource | str:
        table = self.table(inputs=inputs)
        return table if isinstance(table, str) else self

    def by_number(self) -> IndexedSource:
        return self

    def first_rows(self, rows: int) -> RawBatch:
        chosen = self.order.pool()[:rows]
        if isinstance(table := self.table(), Table):
            return table.take(chosen)
        with preserved(saved_random_state(HOST, self.generators)):
            return self.fetch(self.adapter(), chosen)

    def labels(self, read_target: ReadTarget) -> Iterator[Any] | None:
        table = self.table(inputs=False)
        if isinstance(table, str):
            return None
        return (table.current(inputs=False) if self.changes else table).labels(self.order.pool(), read_target)

    @property
    def stacks_rows(self) -> bool:
        return super().stacks_rows or bool(self.shuffles)

    def spot_labels(self, read_target: ReadTarget) -> list[Any]:
        return list(map(read_target, self._spots()))

    def _spots(self, times: int = 1) -> list[Any]:
        """Some evenly spaced rows, each as a batch, read `times` over. The random state is put back."""
        rows = self.order.pool()
        spots = range(0, len(rows), -(-len(rows) // _SPOT_ROWS))
        with preserved(saved_random_state(HOST, self.generators)):
            return [self.fetch(self.adapter(), rows[spot : spot + 1]) for _ in range(times) for spot in spots]

    def identity(self) -> list[Any]:
        return [*super().identity(), adapter_for(self.data).identity()]

    def order_settings(self) -> dict[str, Any]:
        return {"indices of the Subset": adapter_for(self.data).picks()}

    def without_lone_row(self) -> Source:
        return replace(self, joined=True)
