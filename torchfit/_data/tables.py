"""Rows held in memory, which can be gathered many at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from torchfit._base.contracts import Columns, RawBatch
from torchfit._base.tree import leaves, map_leaves, tensors
from torchfit._data.arrays import GivenArrays
from torchfit._data.frames import ColumnNames
from torchfit._data.memory import Rows, as_indices, take

BLOCK_BYTES = 2 << 20
ReadTarget = Callable[[RawBatch], Any]


@dataclass(frozen=True, eq=False)
class Table:
    columns: Any  # a tree of arrays, in the shape of a batch
    subset: np.ndarray | None = None  # where each row lies in the columns
    convert: Callable[[Any], Any] | None = None  # applied to the gathered rows
    names: ColumnNames = field(default_factory=dict)  # of the data frames that it was made from
    given: GivenArrays | None = None  # the user's objects, of which the columns may be copies

    @property
    def rows(self) -> int:
        return len(next(leaves(self.columns)) if self.subset is None else self.subset)

    def picked(self, rows: Any) -> Table:
        """A table of these rows alone. Nothing is copied."""
        picked = as_indices(rows)
        return Table(self.columns, picked if self.subset is None else self.subset[picked], self.convert)

    def take(self, rows: Rows) -> RawBatch:
        """A private copy of `rows`, as one batch."""
        if self.subset is not None:
            rows = self.subset[as_indices(rows)]
        batch = map_leaves(partial(take, rows), self.columns)
        batch = self.convert(batch) if self.convert else batch
        return batch

    def take_current(self, rows: Rows) -> Any:
        """`take`, with what the user's code has changed since the columns were made."""
        return self.take(rows) if self.given is None else self.given.take(rows)

    def current(self, *, inputs: bool = True) -> Table:
        """This table with what the user's code has changed since its columns were made."""
        return self if self.given is None else replace(self, columns=self.given.read_again(inputs=inputs))

    def block_rows(self) -> int:
        """How many rows fill one block."""
        row = sum(column.nbytes for column in tensors(self.take(range(1))))
        return max(1, BLOCK_BYTES // max(1, row))

    def labels(self, rows: Rows, read_target: ReadTarget) -> Iterator[Any]:
        table = self._without_inputs()
        size = table.block_rows()
        return (read_target(table.take(rows[start : start + size])) for start in range(0, len(rows), size))

    def _without_inputs(self) -> Table:
        inputs, *rest = self.columns
        if not rest or rest[0] is None:
            return self
        blank = map_leaves(lambda column: torch.empty(len(column), 0), inputs)
        columns = Columns(blank, *rest) if isinstance(self.columns, Columns) else [blank, *rest]
        return replace(self, columns=columns, convert=None)
