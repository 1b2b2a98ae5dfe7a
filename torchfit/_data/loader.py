"""The user's DataLoader: iterated as it is, or stood in for where the result is the same."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    IterDataPipe,
    RandomSampler,
    default_collate,
)

from torchfit._data import samplers
from torchfit._data.datasets import code_of, is_stock, read_table
from torchfit._data.indexed import IndexedSource
from torchfit._data.memory import Rows
from torchfit._data.samplers import Loader
from torchfit._data.source import Changes, ReadTarget, Source, is_one_shot, length, skip
from torchfit._data.worker_pass import WorkerPass
from torchfit._data.workers import RepeatedStream
from torchfit._fast.device_cache import DeviceCache
from torchfit.errors import warn

# Loaders whose persistent workers would be running by now, had their batches not been gathered.
_SEEDED: WeakSet[Loader] = WeakSet()


class LoaderSource(Source):
    def __init__(self, loader: Loader, *, training: bool, validating: bool = False) -> None:
        self._note_generators(loader, loader.sampler, loader.batch_sampler)
        self.origin, self._training = loader, training
        self._drawn: list[list[int]] | None = None  # the batches of a shuffling batch sampler
        self._yielded: list[list[int]] = []  # those of them that the latest pass has given
        self._repeats = RepeatedStream()
        if not training:
            loader, self._drawn = samplers.in_data_set_order(loader, self.generators)
        if validating and loader is not self.origin:  # the copy gets workers of its own, for the whole `fit`
            loader = samplers.with_samplers(loader, persistent_workers=self.origin.persistent_workers)
        self.loader = loader
        self.device: torch.device | None = None  # where its rows are gathered; None iterates the loader
        self.cache: DeviceCache | None = None
        self._note_position(loader, is_one_shot(loader.dataset) and loader.num_workers == 0)
        if loader.persistent_workers:
            self.hidden_state = "the random state inside persistent workers"
        if (rule := samplers.batching(loader)) is not None:
            self._count_rows(rule, training)
        self.num_batches = length(loader)

    def _count_rows(self, rule: BatchSampler, training: bool) -> None:
        dataset, self.batch_size = self.loader.dataset, rule.batch_size
        rows = length(dataset if isinstance(dataset, IterableDataset) else rule.sampler)
        dropped = rows % rule.batch_size if rows is not None and rule.drop_last else 0
        if rows is not None:
            self._count(rows - dropped, rule.batch_size)
        if not training and (dropped or (rule.drop_last and rows is None)):
            count = f"{dropped} of its {rows}" if dropped else f"up to {rule.batch_size - 1}"
            warn(f"The DataLoader has drop_last=True, which leaves out {count} rows. Pass drop_last=False.")

    def batches(self, start: int = 0) -> Iterator[Any]:
        loader = self.loader
        # Asked anew for each pass, because a callback may have changed the loader or its data set.
        if self.device is not None and isinstance(source := self.stand_in(), Source):
            return source.batches(start)
        if self._drawn is not None:
            return skip(self._counted(self._drawn), start)
        indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if not (start and indexed and loader.num_workers == 0):
            return skip(self._iterate(), start)
        picks = iter(getattr(loader, samplers.slot(loader)))
        batches = iter(samplers.with_samplers(loader, **{samplers.slot(loader): picks}))
        skip(picks, start)
        return batches

    def _iterate(self) -> Iterator[Any]:
        loader = self.loader
        if not self._training and self._seed_is_unused():
            loader = samplers.with_samplers(loader, generator=torch.Generator())
        batches = WorkerPass(loader, self.generators) if loader.num_workers else iter(loader)
        if isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1:
            return self._repeats.read_once(loader, batches)
        return batches

    def _seed_is_unused(self) -> bool:
        """Each pass draws a seed for the workers. If nothing depends on it, a copy may draw it elsewhere."""
        loader = self.loader
        if type(loader).__iter__ is not DataLoader.__iter__ or isinstance(loader.dataset, IterDataPipe):
            return False
        return not loader.num_workers or not (loader.persistent_workers or isinstance(self.stand_in(), str))

    def _counted(self, drawn: list[list[int]]) -> Iterator[Any]:
        self._yielded = []
        for batch, rows in zip(self._iterate(), drawn, strict=False):
            if batch is not None:
                self._yielded.append(rows)
            yield batch

    @property
    def row_order(self) -> np.ndarray | None:
        if self._drawn is None:
            return None
        return np.argsort(list(chain.from_iterable(self._yielded)), kind="stable")

    def _stock_batching(self) -> BatchSampler | str:
        """The rule by which the loader picks rows, if none of the user's code has a part in it."""
        loader, rule = self.loader, samplers.batching(self.loader)
        if not is_stock(loader, DataLoader):
            return f"{type(loader).__name__} is not a plain DataLoader"
        if isinstance(loader.dataset, IterableDataset):
            return "an IterableDataset is read sample by sample"
        if rule is None or not is_stock(loader.batch_sampler, BatchSampler):
            return "the DataLoader has ready batches or its own batch_sampler"
        if not samplers.is_known(rule.sampler):
            return f"the sampler {type(rule.sampler).__name__} is custom"
        return rule

    def stand_in(self, *, inputs: bool = True) -> IndexedSource | str:
        """A source of the same rows without the loader, if none of its parts is the user's code."""
        loader, rule = self.loader, self._stock_batching()
        if isinstance(rule, str):
            return rule
        if loader.collate_fn is not default_collate or loader.worker_init_fn is not None:
            return "the DataLoader has its own collate_fn or worker_init_fn"
        if isinstance(table := read_table(loader.dataset, inputs=inputs), str):
            return table
        data = loader.dataset if inputs and self.changes is Changes.BETWEEN_BATCHES else table
        order = _LoaderOrder(loader, rule, self._training)
        return IndexedSource(
            data, order, rule.batch_size, self.device, cache=self.cache, changes=self.changes
        )

    def sample(self, rows: int) -> Any | None:
        source = self.stand_in()
        return None if isinstance(source, str) else source.sample(rows)

    def labels(self, read_target: ReadTarget) -> Iterator[Any] | None:
        source = self.stand_in(inputs=False)
        return None if isinstance(source, str) else source.labels(read_target)

    @property
    def stacks_rows(self) -> bool:
        return super().stacks_rows and self.loader.collate_fn is default_collate

    def users_code(self) -> list[Any] | None:
        loader = self.loader
        if isinstance(self._stock_batching(), str):
            return None
        if loader.num_workers:
            return []
        code = code_of(loader.dataset)
        return code if code is None or loader.collate_fn is default_collate else [*code, loader.collate_fn]

    def gathered(self, device: torch.device, cache: DeviceCache | None = None) -> Source | str:
        if isinstance(source := self.stand_in(), str):
            return source
        sampler = self.loader.batch_sampler.sampler  # type: ignore[union-attr]
        if isinstance(sampler, RandomSampler) and sampler.generator is torch.default_generator:
            return "the sampler draws from the global generator between steps"
        gathered = copy.copy(self)
        gathered.device, gathered.cache, gathered.hidden_state = device, cache, None
        return gathered

    def stale_copies(self) -> str | None:
        # Workers copy the data set as they start: for each pass, or just once if they are persistent.
        missed = Changes.BETWEEN_PASSES if self.loader.persistent_workers else Changes.BETWEEN_BATCHES
        if self.loader.num_workers and self.changes >= missed:
            return "your code may change the data set, of which the workers keep their own copies"
        return None

    def rebatched(self, rows: int) -> Source | str:
        source = self.stand_in()
        return source if isinstance(source, str) else source.rebatched(rows)

    def without_lone_row(self) -> Source:
        if self.has_lone_row:
            raise ValueError(
                f"The DataLoader's last batch has one row ({self.rows} rows in batches of "
                f"{self.batch_size}), and BatchNorm cannot train on one value per channel. "
                "Pass drop_last=True to the DataLoader, or choose another batch size."
            )
        return self

    @property
    def workers_started(self) -> bool:
        return bool(samplers.live_iterators(self.loader)) or (
            self.device is not None and self.loader in _SEEDED
        )

    def restore_workers(self, started: bool) -> None:
        if self.device is not None:
            (_SEEDED.add if started else _SEEDED.discard)(self.loader)
        elif started and self.stateful is None and not self.workers_started:
            WorkerPass(self.loader, self.generators)

    def close(self) -> None:
        if self.loader is not self.origin:
            vars(self.loader).update(dict.fromkeys(samplers.live_iterators(self.loader)))


@dataclass(frozen=True)
class _LoaderOrder:
    """The rows that a stock loader picks, in training at the cost of the same random numbers."""

    loader: Loader
    rule: BatchSampler
    training: bool

    def __len__(self) -> int:
        rows = len(self.rule.sampler)  # type: ignore[arg-type]
        return rows - rows % self.rule.batch_size * self.rule.drop_last

    def draw(self) -> Rows:
        # Every new iterator of a loader draws a seed for its workers, even with none.
        if self.training and self.loader not in _SEEDED and not samplers.live_iterators(self.loader):
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        if self.training and self.loader.persistent_workers:
            _SEEDED.add(self.loader)
        return samplers.draw(self.rule.sampler)[: len(self)]

    def pool(self) -> Rows:
        rows = samplers.pool(self.rule.sampler)
        return rows[: len(self)] if samplers.is_fixed(self.rule.sampler) else rows
