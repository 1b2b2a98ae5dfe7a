"""A stream that does not divide itself among a DataLoader's workers, so that each of them reads all of it.

Nothing is done until the batches of two workers look alike. That alone proves nothing, since rows may well be
equal, so a trial with fresh workers then finds out whether the stream ever asks which worker it is in.
"""

from __future__ import annotations

import numbers
import sys
import zlib
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterDataPipe, get_worker_info

from torchfit._base.checksums import bytes_of, digest
from torchfit._base.contracts import Stateful
from torchfit._base.tree import leaves, tensors
from torchfit._data.epochs import all_parts
from torchfit._data.worker_pass import WorkerPass
from torchfit.errors import warn

_TRIAL_SAMPLES = 64  # from each worker
_ROWS_COMPARED = 2048  # from each of two workers
_VALUES_COMPARED = 1024  # in each row
_FIX = "Have `__iter__` keep one worker's share, by torch.utils.data.get_worker_info(), or set num_workers=1."

Row = tuple[int, ...]  # a checksum for each tensor of the batch


class RepeatedStream:
    """Reads the passes of one loader over an IterableDataset, and remembers what they have shown."""

    def __init__(self) -> None:
        self._trial: _Trial | None = None
        self._rows_are_judged = False

    def read_once(self, loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        """The `batches` of one pass, without those that further workers repeat."""
        workers, first, is_repeated = loader.num_workers, None, False
        rows: tuple[list[Row], list[Row]] = [], []
        # Workers take turns, unless the loader hands over whichever batch is ready first.
        second_worker = range(1, 2 if loader.in_order else 4 * workers)
        for index, batch in enumerate(batches):
            worker = index % workers
            if index == 0 or (is_repeated and worker == 0):
                first = _content(batch)
            elif is_repeated:
                if _content(batch) != first:
                    raise ValueError(f"{_cause(loader)}, though not in the same batches. {_FIX}")
                continue
            elif index in second_worker and first and _content(batch) == first and self._repeats(loader):
                is_repeated = True
                continue
            if worker < 2 and len(rows[worker]) < _ROWS_COMPARED and not self._rows_are_judged:
                rows[worker].extend(_rows_of(batch))
            yield batch
        if not (is_repeated or self._rows_are_judged):
            self._judge_rows(loader, *rows)

    def _tried(self, loader: DataLoader[Any]) -> _Trial:
        self._trial = self._trial or _run_trial(loader)
        return self._trial

    def _repeats(self, loader: DataLoader[Any]) -> bool:
        is_news = self._trial is None
        if not self._tried(loader).gives_same_batches:
            return False
        # Repeats are recognised by their position, which needs a fixed order that a resumed run keeps.
        if not loader.in_order or isinstance(loader, Stateful):
            raise ValueError(f"{_cause(loader)}. {_FIX}")
        if is_news:
            warn(f"{_cause(loader)}. Each batch is used once, so the other workers' effort is wasted. {_FIX}")
        return True

    def _judge_rows(self, loader: DataLoader[Any], first: list[Row], second: list[Row]) -> None:
        """A stream that shuffles or augments repeats its rows in other batches. A whole pass shows that."""
        self._rows_are_judged = True
        if _are_same_rows(first, second) and not self._tried(loader).asks_for_worker:
            raise ValueError(f"{_cause(loader)}, so each row came {loader.num_workers} times. {_FIX}")
        if _share_a_column(first, second) and not self._tried(loader).asks_for_worker:
            warn(f"{_cause(loader)}, it seems: they gave the same labels in the same order. {_FIX}")


def _cause(loader: DataLoader[Any]) -> str:
    name = type(loader.dataset).__name__
    return f"Each of the DataLoader's {loader.num_workers} workers reads the whole IterableDataset {name}"


def _content(batch: Any) -> list[Any]:
    """What is equal for equal batches. It is empty for one that holds nothing to compare."""
    batch = batch.to_dict() if hasattr(batch, "to_dict") else batch  # as a graph batch has
    plain = [leaf for leaf in leaves(batch) if isinstance(leaf, (str, bytes, numbers.Number))]
    numbers_in_it = digest([batch])
    return plain if numbers_in_it == digest([]) else [numbers_in_it, *plain]


def _rows_of(batch: Any) -> list[Row]:
    columns = [one for one in tensors(batch) if one.layout is torch.strided and one.ndim and one.numel()]
    marks = []
    for column in columns:
        if len(column) == len(columns[0]):
            flat = column.reshape(len(column), -1)
            some = flat[:, :: flat.shape[1] // _VALUES_COMPARED + 1]
            marks.append([zlib.crc32(row.data) for row in bytes_of(some).reshape(len(column), -1)])
    return list(zip(*marks, strict=True))


def _are_same_rows(first: list[Row], second: list[Row]) -> bool:
    """If rows seldom repeat within one worker, chance cannot explain that two workers share them."""
    distinct = set(first)
    return len(distinct) >= max(8, 0.9 * len(first)) and 2 * len(distinct & set(second)) > len(distinct)


def _share_a_column(first: list[Row], second: list[Row]) -> bool:
    """Whether some column is the same in both, and has no short pattern, such as 0, 1, 0, 1."""
    for one, other in zip(zip(*first, strict=False), zip(*second, strict=False), strict=False):
        stretches = {one[start : start + 16] for start in range(len(one) - 15)}
        if len(one) >= 32 and one == other and 2 * len(stretches) > len(one):
            return True
    return False


class _Trial(NamedTuple):
    asks_for_worker: bool
    gives_same_batches: bool  # in every worker, without asking


def _run_trial(loader: DataLoader[Any]) -> _Trial:
    watch, workers = _WorkerSpy(loader), loader.num_workers
    trial = DataLoader(
        loader.dataset,
        loader.batch_size,
        num_workers=workers,
        collate_fn=watch.collate,
        worker_init_fn=watch.start,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # so that training's random numbers stay as they are
    )
    rounds = max(2, _TRIAL_SAMPLES // (loader.batch_size or 1))
    reports = list(islice(WorkerPass(trial, ()), rounds * workers))
    # torch itself divides a DataPipe that has a `sharding_filter`.
    asks = any(asked for asked, _ in reports) or isinstance(loader.dataset, IterDataPipe)
    own, *others = ([content for _, content in reports[worker::workers]] for worker in range(workers))
    return _Trial(asks, not asks and all(other == own for other in others))


def _attributes_of(stream: object) -> list[Any]:
    return [value for part in all_parts(stream) for value in getattr(part, "__dict__", {}).values()]


class _WorkerSpy:
    """Runs inside a worker of the trial, and notes whether the stream learns which worker it is in."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._start, self._collate, self._asked = loader.worker_init_fn, loader.collate_fn, False

    def start(self, worker: int) -> None:
        if self._start is not None:  # a `worker_init_fn` may set the stream's share from outside
            stream = getattr(get_worker_info(), "dataset", None)
            before = _attributes_of(stream)
            self._start(worker)
            after = _attributes_of(stream)
            self._asked = list(map(id, before)) != list(map(id, after))
        sys.setprofile(self._note_call)

    def _note_call(self, frame: FrameType, event: str, argument: object) -> None:
        self._asked |= frame.f_code is get_worker_info.__code__

    def collate(self, samples: Any) -> tuple[bool, list[Any]]:
        asked = self._asked
        content = _content(self._collate(samples))
        self._asked = asked  # torch's own `collate_fn` asks too
        return asked, content
