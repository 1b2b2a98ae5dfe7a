"""What every source of batches offers."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, Sampler, Subset

from torchfit._base.contracts import RawBatch, Stateful
from torchfit._data.tables import ReadTarget

if TYPE_CHECKING:
    from torchfit._data.indexed import IndexedSource


class Changes(IntEnum):
    """When the user's code may change the data. A copy or a check of the data holds only until then."""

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
    shuffles: bool | None = None  # None where torchfit does not choose the order
    one_shot = False
    endless = False  # known never to run out
    has_lone_row = False  # the last batch holds one row, or may do so in a stream of unknown length
    generators: tuple[torch.Generator, ...] = ()
    stateful: Stateful | None = None  # the user's object, if it keeps its own position
    hidden_state: str | None = None  # what a resumed run cannot get back
    read_ahead: Any = None  # samples of the next batch. A backup keeps them, since their reading is random.

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        """One pass. The first `start` batches are passed over before this returns."""
        raise NotImplementedError

    def in_memory(self, *, inputs: bool = True) -> IndexedSource | str:
        """The same rows from a table, which needs none of the user's code, or else the reason why not.

        Without `inputs`, only the targets need to be in memory.
        """
        return "the batches come from an iterable"

    def by_number(self) -> IndexedSource | None:
        """What reads the next pass, if torchfit itself picks its rows by their numbers."""
        return None

    def first_rows(self, rows: int) -> RawBatch | None:
        """A batch of up to `rows` rows, read without moving any pass on or drawing a random number."""
        source = self.in_memory()
        return None if isinstance(source, str) else source.first_rows(rows)

    def labels(self, read_target: ReadTarget) -> Iterator[Any] | None:
        """The targets of all rows in use, in data set order and large chunks, if they are in memory."""
        source = self.in_memory(inputs=False)
        return None if isinstance(source, str) else source.labels(read_target)

    def targets_at_hand(self, read_target: ReadTarget) -> Iterator[Any] | None:
        """All targets that cost no reading: `labels`, or else those of a list of ready batches."""
        return self.labels(read_target)

    @property
    def stacks_rows(self) -> bool:
        """Whether single rows are stacked on axis 0, in batches that the user has not composed."""
        return self.batch_size is not None and self.num_batches != 1

    def spot_labels(self, read_target: ReadTarget) -> list[Any]:
        """The targets of some evenly spaced rows, for which the user's Dataset may be called."""
        return []

    def identity(self) -> list[Any]:
        """What is equal in two processes that were given the same data."""
        return [self.num_batches, self.batch_size]

    def order_settings(self) -> dict[str, Any]:
        """What picks the rows and their order. A backup compares it with that of the run that it resumes."""
        return {"indices of the Subset": []}  # every backup has this entry, whatever its data

    @property
    def dataset_rows(self) -> int | None:
        """The rows of the data set, of which a sampler may pick fewer or more."""
        return self.rows

    def repeatable(self, x: Any) -> tuple[Any, np.ndarray | None]:
        """`x` in a form that gives the same rows on every pass, and their numbers if a sampler picks them."""
        return x, None

    def trial_arguments(self, batch_size: int | None) -> dict[str, Any]:
        """The arguments of `fit` that differ when a finder of `tuning` tries out a rate or a `batch_size`."""
        return {}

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


def is_one_shot(items: object) -> bool:
    # If an iterator's `__iter__` does more than `return self`, it mentions a name, and is taken to rewind.
    code = getattr(getattr(type(items), "__iter__", None), "__code__", None)
    return isinstance(items, Iterator) and not (code and code.co_names)
