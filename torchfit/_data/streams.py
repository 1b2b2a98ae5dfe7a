"""The two sources that can only be iterated: ready batches, and the samples of an IterableDataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from torchfit._base.contracts import RawBatch
from torchfit._data.arrays import as_batch
from torchfit._data.frames import ColumnNames, library
from torchfit._data.kinds import collate_for, length
from torchfit._data.source import Source, is_one_shot, skip
from torchfit._data.sparse import is_scipy
from torchfit._data.tables import ReadTarget


class IterableSource(Source):
    """Ready batches, as the user's iterable gives them."""

    def __init__(self, iterable: Iterable[Any], columns: ColumnNames | None, training: bool) -> None:
        self.origin, self._columns, self._record = iterable, columns, training
        self.num_batches = length(iterable)
        self._note_generators(iterable)
        self._note_position(iterable, is_one_shot(iterable))

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        return map(self._read_frames, skip(iter(self.origin), start))

    def targets_at_hand(self, read_target: ReadTarget) -> Iterator[Any] | None:
        if type(self.origin) not in (list, tuple):
            return None
        return (read_target(batch) for batch in self.batches() if batch is not None)

    def _read_frames(self, batch: Any) -> Any:
        """A chunk of a table or of a sparse matrix, alone or with its targets, is read as a whole one is."""
        parts = batch if type(batch) in (tuple, list) else (batch,)
        if len(parts) > 2 or not any(library(part) or is_scipy(part) for part in parts):
            return batch
        x, y = (*parts, None)[:2]
        record, self._record = self._record, False  # later chunks must match the first
        return as_batch(x, y, None, self._columns, record)[: len(parts)]


class StreamSource(Source):
    """The samples of an IterableDataset, collated in the order in which they come."""

    def __init__(self, dataset: IterableDataset[Any], batch_size: int, *, joined: bool = False) -> None:
        self.origin, self._size, self._joined = dataset, batch_size, joined
        self.batch_size, self.has_lone_row = batch_size, batch_size > 1 and not joined
        self._note_generators(dataset)
        self._note_position(None, is_one_shot(dataset))
        if (rows := length(dataset)) is not None:
            self._count(rows, batch_size, joined=joined)

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        return skip(self._collate(iter(self.origin)), start)

    def _collate(self, samples: Iterator[Any]) -> Iterator[Any]:
        size, collate = self._size, collate_for(self.origin)
        # To know that the next row is not the last and alone, two rows are read ahead.
        reach = size + 2 if self._joined else size
        held: list[Any] = []
        while held := held + list(islice(samples, reach - len(held))):
            cut = size + 1 if len(held) == size + 1 else size
            self.read_ahead = held[cut:]
            yield collate(held[:cut])
            held = self.read_ahead

    def in_memory(self, *, inputs: bool = True) -> str:
        return "an IterableDataset is read sample by sample"

    def without_lone_row(self) -> Source:
        return StreamSource(self.origin, self._size, joined=True) if self.has_lone_row else self
