"""Each batch divided among the processes, with no row added and none left out."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from torchfit._data.arrays import is_array
from torchfit._data.datasets import read_table
from torchfit._data.source import Source, length
from torchfit._data.tables import Table, as_indices
from torchfit._distributed import replicas
from torchfit._distributed.passes import Spare
from torchfit._distributed.wire import bytes_of
from torchfit._rng import preserved_random_state, random_state, set_random_state
from torchfit._tree import describe, leaves, map_leaves
from torchfit.errors import warn

_BATCHES_PER_DRAW = 4096  # a sampler may be endless
_ROWS_COMPARED = 1024
_HOST = torch.device("cpu")


def own_part(rows: int, least: int) -> tuple[slice, bool]:
    """This process's rows of a batch, and whether they are spare. No part has fewer than `least` rows."""
    group = replicas()
    parts = min(group.count, max(1, rows // least))
    if group.rank >= parts:
        return slice(least), True
    return slice(-(-rows * group.rank // parts), -(-rows * (group.rank + 1) // parts)), False


def mark_spare(batches: Iterable[Any], spare: list[bool], start: int) -> Iterator[Any]:
    return (Spare(batch) if spare[index] else batch for index, batch in enumerate(batches, start))


class DividedSampler:
    """This process's part of each batch that the first process's batch sampler picks."""

    def __init__(self, whole: Any, least: int) -> None:
        self.whole, self.least = whole, least
        self.spare: list[bool] = []  # by batch of the open pass

    def __len__(self) -> int:
        return len(self.whole)

    def __iter__(self) -> Iterator[Any]:
        self.spare.clear()
        picks = iter(self.whole)
        while drawn := replicas().gather("the order of the rows", self._draw(picks))[0]:
            for rows in drawn:
                part, spare = own_part(len(rows), self.least)
                self.spare.append(spare)
                yield rows[part]
            if len(drawn) < _BATCHES_PER_DRAW:
                return

    def _draw(self, picks: Iterator[Any]) -> list[Any]:
        drawn = [list(rows) for rows in islice(picks, _BATCHES_PER_DRAW)]  # on all, so generators stay alike
        return drawn if replicas().is_first else []


class Wrapper(Source):
    """A part of each batch of `whole`, which it is like in all else."""

    def __init__(self, whole: Source, least: int) -> None:
        self.whole, self.least = whole, least
        self.num_batches, self.rows, self.batch_size = whole.num_batches, whole.rows, whole.batch_size
        self.one_shot, self.generators, self.hidden_state = (
            whole.one_shot,
            whole.generators,
            whole.hidden_state,
        )

    @property
    def row_order(self) -> Any:
        return replicas().from_first("the order of the rows", lambda: self.whole.row_order)

    @property
    def workers_started(self) -> bool:
        return self.whole.workers_started

    def restore_workers(self, started: bool) -> None:
        self.whole.restore_workers(started)


class Dealt(Wrapper):
    """Batches whose rows cannot be picked by number. The first process reads them and hands them round."""

    def __init__(self, whole: Source, least: int) -> None:
        super().__init__(whole, least)
        self._compared = self._warned = False
        self.stateful = whole.stateful if replicas().is_first else None

    def batches(self, start: int = 0) -> Iterator[Any]:
        group = replicas()
        compare, self._compared = not (self._compared or start or self.whole.stateful), True
        state = group.from_first("the random state", partial(random_state, _HOST, self.generators))
        batches = self.whole.batches(start) if group.is_first else iter(())
        return self._deal(batches, state if compare else None)

    def _deal(self, batches: Iterator[Any], state: dict[str, Any] | None) -> Iterator[Any]:
        for index in count():
            found = replicas().from_first("the next batch", lambda: list(islice(batches, 1)))
            if state is not None and not index:
                self._compare(found, state)
            if not found:
                return
            yield self._cut(found[0])

    def _compare(self, found: list[Any], state: dict[str, Any]) -> None:
        """A stream that divides itself by rank would otherwise lose the rows of all but the first."""
        if not replicas().is_first:
            with preserved_random_state(_HOST, self.generators):
                set_random_state(state, _HOST, self.generators)
                found = list(islice(self.whole.batches(), 1))
        check_same_data(checksum(found))

    def _cut(self, batch: Any) -> Any:
        sizes = {len(leaf) for leaf in leaves(batch) if _has_rows(leaf)}
        plain = all(is_array(leaf) or isinstance(leaf, (int, float, type(None))) for leaf in leaves(batch))
        if plain and len(sizes) == 1 and not _lists_samples(batch):
            part, spare = own_part(sizes.pop(), self.least)
            batch = map_leaves(lambda leaf: leaf[part] if _has_rows(leaf) else leaf, batch)
        else:
            spare = not replicas().is_first
            if not (spare or self._warned):
                self._warned = True
                warn(
                    f"The ready batch {describe(batch)} cannot be cut into rows, so one process does all the "
                    "work. Pass a DataLoader over a Dataset with a length, and make batches in `collate_fn`."
                )
        return Spare(batch) if spare else batch


def _has_rows(leaf: Any) -> bool:
    return is_array(leaf) and bool(leaf.shape)


def _lists_samples(batch: Any) -> bool:
    """Whether a part of the batch is a list, whose items may be rows, as a detector's images are."""
    parts = (
        batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else ()
    )
    return any(isinstance(part, list) for part in parts)


def checksum(tree: Any) -> int:
    """Of the numbers in `tree`."""
    total = 0
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor):
            total = zlib.crc32(bytes_of(leaf.to_dense()).data, total)
        elif hasattr(leaf, "tobytes") and leaf.dtype != object:
            total = zlib.crc32(leaf.tobytes(), total)
    return total


def identity(data: Any) -> list[Any]:
    """What shows that two processes hold the same rows, as far as it is known without the user's code."""
    table = data if isinstance(data, Table) else read_table(data)
    if isinstance(table, Table):
        rows = len(next(leaves(data.columns))) if table is data else len(data)
        compared = range(0, rows, rows // min(_ROWS_COMPARED, table.block_rows()) + 1)
        return [rows, checksum(Table(table.columns, table.subset).take(compared))]
    inner = data.datasets if isinstance(data, ConcatDataset) else getattr(data, "__dict__", {}).values()
    indices = checksum(as_indices(data.indices)) if isinstance(data, Subset) else None
    return [length(data), indices, [identity(one) for one in inner if isinstance(one, Dataset)]]


def check_same_data(own: Any) -> None:
    first, *others = replicas().gather("the comparison of the data", own)
    if different := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise ValueError(
            f"The data of process {different[0]} differs from the first process's, so one could train on "
            "rows that another validates on. Give each the whole data, and call torchfit.set_random_seed "
            "before it is split, shuffled or generated."
        )
