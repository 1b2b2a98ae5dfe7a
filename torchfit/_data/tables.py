"""Rows held in memory, which can be gathered many at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._contracts import Columns
from torchfit._data.arrays import Array, to_tensor
from torchfit._data.source import ReadTarget
from torchfit._tree import leaves, map_leaves

BLOCK_BYTES = 2 << 20

Rows = range | np.ndarray


@dataclass(frozen=True, eq=False)
class Table:
    columns: Any  # a tree of arrays, in the shape of a batch
    subset: np.ndarray | None = None  # where each row lies in the columns
    convert: Callable[[Any], Any] | None = None  # applied to the gathered rows

    def take(self, rows: Rows) -> Any:
        """A private copy of `rows`, as one batch."""
        if self.subset is not None:
            rows = self.subset[as_indices(rows)]
        batch = map_leaves(lambda column: None if column is None else _take(column, rows), self.columns)
        return self.convert(batch) if self.convert else batch

    def block_rows(self) -> int:
        """How many rows fill one block."""
        row = [column for column in leaves(self.take(range(1))) if column is not None]
        return max(1, BLOCK_BYTES // max(1, sum(column.nbytes for column in row)))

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


def as_indices(rows: Any) -> np.ndarray:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step)
    return np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows, dtype=np.int64)


def _take(column: Array, rows: Rows) -> Tensor:
    if isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= len(column):
        part = column[rows.start : rows.stop]
        if isinstance(part, Tensor):
            return part.clone(memory_format=torch.contiguous_format)
        return to_tensor(part, copy=True)
    indices = as_indices(rows)
    if isinstance(column, np.ndarray):
        return to_tensor(column[indices], copy=False)
    # Unlike indexing, index_select does not count negative rows from the end.
    indices = np.where(indices < 0, indices + len(column), indices)
    return column.index_select(0, torch.from_numpy(indices).to(column.device))


def move(column: Tensor | None, device: torch.device | None) -> Tensor | None:
    if column is None or device is None:
        return column
    if device.type == "mps" and column.dtype == torch.float64:
        column = column.float()
    return column.to(device)


def cut(block: Any, sizes: list[int]) -> Iterator[Any]:
    """The batches of a block. Each has its own version counter, so a `forward` may work in place."""
    if block is None:
        return repeat(None, len(sizes))
    if isinstance(block, Tensor):
        return iter(block.unsafe_split_with_sizes(sizes))
    if isinstance(block, dict):
        return (dict(zip(block, parts, strict=True)) for parts in cut(tuple(block.values()), sizes))
    parts = zip(*(cut(column, sizes) for column in block), strict=True)
    return map(getattr(block, "_make", type(block)), parts)
