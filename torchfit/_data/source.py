"""What every source of batches offers, and the two that can only be iterated."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sized
from enum import IntEnum
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Sampler, Subset

from torchfit._base.contracts import Stateful
from torchfit._data.arrays import as_batch
from torchfit._data.frames import ColumnNames, library
from torchfit._data.hugging_face import collate_for
from torchfit._data.sparse import is_scipy

if TYPE_CHECKING:
    from torchfit._fast.device_cache import DeviceCache

ReadTarget = Callable[[Any], Any]


class Changes(IntEnum):
    """When the user's code may change the data, which is how long a copy or a check of it holds."""

    NEVER = 0
    BETWEEN_PASSES = 1
    BETWEEN_BATCHES = 2


class Source:
    """Raw batches, one pass at a time. A count is None where it is unknown."""

    num_batches: int | None = None
    rows: int | None = None
    batch_size: int | None = None
    origin: Any = None  # the user's loader, data set or iterable, which is told of each epoch
    changes = Changes.NEVER
    one_shot = False
    endless = False  # known never to run out
    has_lone_row = False  # the last batch holds one row, or may do so in a stream of unknown length
    generators: tuple[torch.Generator, ...] = ()
    stateful: Stateful | None = None  # the user's object, if it keeps its own position
    hidden_state: str | None = None  # what a resumed run cannot get back
    read_ahead: Any = None  # samples for the next batch, which a replay would augment differently

    def batches(self, start: int = 0) -> Iterator[Any]:
        """One pass. The first `start` batches are passed over before this returns."""
        raise NotImplementedError

    def sample(self, rows: int) -> Any | None:
        """A batch of up to `rows` rows that costs no pass a batch or a random number."""
        return None

    def labels(self, read_target: ReadTarget) -> Iterator[Any] | None:
        """The targets of all rows in use, in data set order and large chunks, if no user code is needed."""
        return None

    def targets_at_hand(self, read_target: ReadTarget) -> Iterator[Any] | None:
        """`labels`, or else the targets of ready batches that lie in memory."""
        return self.labels(read_target)

    @property
    def stacks_rows(self) -> bool:
        """Whether single rows are stacked on axis 0, in batches that the user has not composed."""
        return self.batch_size is not None and self.num_batches != 1

    def spot_labels(self, read_target: ReadTarget) -> list[Any]:
        """The targets of some evenly spaced rows, for which the user's Dataset may be called."""
        return []

    def users_code(self) -> list[Any] | None:
        """The user's functions that reading a batch calls in this process, if they can be listed."""
        return None

    def gathered(self, device: torch.device, cache: DeviceCache | None = None) -> Source | str:
        """The same batches, gathered in bulk on `device`, or the reason why not."""
        return "the batches come from an iterable"

    def stale_copies(self) -> str | None:
        """Why the reference path would miss `changes` that gathered batches show, if it would."""
        return None

    def rebatched(self, rows: int) -> Source | str:
        """The same rows in the same order, in batches of `rows`, or the reason why not."""
        return "the batches are not gathered from memory"

    def without_lone_row(self) -> Source:
        """The same batches, but a last one of a single row joins the one before it."""
        return self

    @property
    def row_order(self) -> np.ndarray | None:
        """The permutation that puts the rows of the latest pass in data set order, if they need one."""
        return None

    @property
    def workers_started(self) -> bool:
        """Whether persistent workers have their seed, so that a new pass draws none."""
        return False

    def restore_workers(self, started: bool) -> None:
        """Bring back an earlier value of `workers_started`."""

    def close(self) -> None:
        """End the workers that outlive a pass, unless they are the user's own."""

    def _note_generators(self, *owners: Any) -> None:
        """Keep the torch generators that `owners` hold, and note any other kind as lost on resuming."""
        self.generators = generators_of(*owners)
        for owner, value in _attributes(owners):
            if isinstance(value, (random.Random, np.random.Generator, np.random.RandomState)):
                self.hidden_state = f"the random generator inside {type(owner).__name__}"

    def _note_position(self, reader: object, one_shot: bool) -> None:
        """Note whether `reader` keeps its own position, or has one that nothing can restore."""
        self.one_shot = one_shot
        if isinstance(reader, Stateful):
            self.stateful, self.hidden_state = reader, None
        elif one_shot:
            self.hidden_state = "the position of a one-shot iterator"

    def _count(self, rows: int, batch_size: int, *, joined: bool = False) -> None:
        lone = rows > batch_size and rows % batch_size == 1
        self.rows, self.batch_size = rows, batch_size
        self.num_batches = -(-rows // batch_size) - (lone and joined)
        self.has_lone_row = lone and not joined


def generators_of(*owners: Any) -> tuple[torch.Generator, ...]:
    found = {id(value): value for _, value in _attributes(owners) if isinstance(value, torch.Generator)}
    return tuple(found.values())


def _attributes(owners: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for owner in owners:
        for value in getattr(owner, "__dict__", {}).values():
            yield owner, value
            if isinstance(value, (Dataset, Sampler)) and isinstance(
                owner, (DataLoader, Subset, BatchSampler)
            ):
                yield from _attributes([value])


def skip(batches: Iterator[Any], count: int) -> Iterator[Any]:
    found = sum(1 for _ in islice(batches, count))
    if found < count:
        raise ValueError(
            f"The run stopped after {count} batches of `x`, but `x` now ends after {found}. "
            "Resume with the same data, or delete the backup."
        )
    return batches


def length(items: object) -> int | None:
    """`len(items)` if it has one. Wrappers define `__len__` even when what they wrap has none."""
    try:
        return len(items) if isinstance(items, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def is_one_shot(items: object) -> bool:
    # An iterator whose `__iter__` does more than `return self` is taken to rewind itself.
    code = getattr(getattr(type(items), "__iter__", None), "__code__", None)
    return isinstance(items, Iterator) and not (code and code.co_names)


class IterableSource(Source):
    """Ready batches, as the user's iterable gives them."""

    def __init__(self, iterable: Iterable[Any], columns: ColumnNames | None, training: bool) -> None:
        self.origin, self._columns, self._record = iterable, columns, training
        self.num_batches = length(iterable)
        self._note_generators(iterable)
        self._note_position(iterable, is_one_shot(iterable))

    def batches(self, start: int = 0) -> Iterator[Any]:
        return map(self._read_frames, skip(iter(self.origin), start))

    def users_code(self) -> list[Any] | None:
        return [] if type(self.origin) in (list, tuple) else None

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

    def batches(self, start: int = 0) -> Iterator[Any]:
        return skip(self._collate(iter(self.origin)), start)

    def _collate(self, samples: Iterator[Any]) -> Iterator[Any]:
        size, collate = self._size, collate_for(self.origin)
        reach = size + 2 * self._joined  # only a second row after the batch shows that the first is not alone
        held: list[Any] = []
        while held := held + list(islice(samples, reach - len(held))):
            cut = size + 1 if len(held) == size + 1 else size
            self.read_ahead = held[cut:]
            yield collate(held[:cut])
            held = self.read_ahead

    def gathered(self, device: torch.device, cache: DeviceCache | None = None) -> Source | str:
        return "an IterableDataset is read sample by sample"

    def without_lone_row(self) -> Source:
        return StreamSource(self.origin, self._size, joined=True) if self.has_lone_row else self
