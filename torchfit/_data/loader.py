"""The user's DataLoader: iterated as it is, or stood in for where the result is the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, default_collate

from torchfit._contracts import Stateful
from torchfit._data import samplers
from torchfit._data.datasets import is_stock, read_table
from torchfit._data.indexed import IndexedSource
from torchfit._data.samplers import Loader
from torchfit._data.source import ReadTarget, Source, is_one_shot, length, skip
from torchfit._data.tables import Rows
from torchfit.errors import warn

# Loaders whose persistent workers would be running by now, had their batches not been gathered.
_SEEDED: WeakSet[Loader] = WeakSet()


def _is_persistent(loader: Loader) -> bool:
    return loader.persistent_workers and loader.num_workers > 0


def _has_live_workers(loader: Loader) -> bool:
    return _is_persistent(loader) and any(isinstance(value, Iterator) for value in vars(loader).values())


def _lone_row_error(source: Source) -> ValueError:
    return ValueError(
        f"The DataLoader's last batch has one row ({source.rows} rows in batches of {source.batch_size}), "
        "and BatchNorm cannot train on one value per channel. Pass drop_last=True to the DataLoader, "
        "or choose another batch size."
    )


class LoaderSource(Source):
    def __init__(self, loader: Loader, *, training: bool) -> None:
        self._note_generators(loader, loader.sampler, loader.batch_sampler)
        self._drawn: list[list[int]] | None = None  # the batches of a shuffling batch sampler
        self._yielded = 0
        if not training:
            loader, self._drawn = samplers.in_data_set_order(loader, self.generators)
        self.loader = loader
        self.one_shot = is_one_shot(loader.dataset) and loader.num_workers == 0
        if isinstance(loader, Stateful):
            self.stateful, self.hidden_state = loader, None
        if _is_persistent(loader):
            self.hidden_state = "the random state inside persistent workers"
        elif self.one_shot and self.stateful is None:
            self.hidden_state = "the position of a one-shot iterator"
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
        if self._drawn is not None:
            return skip(self._counted(), start)
        indexed = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if not (start and indexed and loader.num_workers == 0):
            return skip(iter(loader), start)
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        picks = iter(getattr(loader, slot))
        batches = iter(samplers.with_samplers(loader, **{slot: picks}))
        skip(picks, start)
        return batches

    def _counted(self) -> Iterator[Any]:
        self._yielded = 0
        for batch in self.loader:
            self._yielded += 1
            yield batch

    @property
    def row_order(self) -> np.ndarray | None:
        if self._drawn is None:
            return None
        return np.argsort(list(chain.from_iterable(self._drawn[: self._yielded])), kind="stable")

    def _stand_in(self) -> _Gathered | str:
        """A source that picks the same rows without the loader, if none of its parts is the user's code."""
        loader, rule = self.loader, samplers.batching(self.loader)
        if not is_stock(loader, DataLoader):
            return f"{type(loader).__name__} is not a plain DataLoader"
        if isinstance(loader.dataset, IterableDataset):
            return "an IterableDataset is read sample by sample"
        if rule is None or not is_stock(loader.batch_sampler, BatchSampler):
            return "the DataLoader has ready batches or its own batch_sampler"
        if not samplers.is_known(rule.sampler):
            return f"the sampler {type(rule.sampler).__name__} is custom"
        if loader.collate_fn is not default_collate or loader.worker_init_fn is not None:
            return "the DataLoader has its own collate_fn or worker_init_fn"
        return _Gathered(loader.dataset, LoaderOrder(loader, rule), rule.batch_size)

    def sample(self, rows: int) -> Any | None:
        source = self._stand_in()
        # Reading the user's own data set could advance a generator of its own, and so change training.
        if isinstance(source, str) or isinstance(read_table(source.data), str):
            return None
        return source.sample(rows)

    def labels(self, read_target: ReadTarget) -> Iterator[Any] | None:
        source = self._stand_in()
        return None if isinstance(source, str) else source.labels(read_target)

    def gathered(self, device: torch.device) -> Source | str:
        source = self._stand_in()
        if isinstance(source, str):
            return source
        sampler = source.order.rule.sampler
        if isinstance(sampler, RandomSampler) and sampler.generator is torch.default_generator:
            return "the sampler draws from the global generator between steps"
        return source.gathered(device)

    def without_lone_row(self) -> Source:
        if self.has_lone_row:
            raise _lone_row_error(self)
        return self

    @property
    def workers_started(self) -> bool:
        return _has_live_workers(self.loader)

    def restore_workers(self, started: bool) -> None:
        if started and self.stateful is None and not self.workers_started:
            iter(self.loader)


@dataclass(frozen=True)
class LoaderOrder:
    """The rows that a stock loader picks, at the cost of the same random numbers."""

    loader: Loader
    rule: BatchSampler

    def __len__(self) -> int:
        rows = len(self.rule.sampler)  # type: ignore[arg-type]
        return rows - rows % self.rule.batch_size * self.rule.drop_last

    @property
    def seeded(self) -> bool:
        return self.loader in _SEEDED or _has_live_workers(self.loader)

    def draw(self) -> Rows:
        if not self.seeded:  # every new iterator of a loader draws a seed for its workers, even with none
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        if _is_persistent(self.loader):
            _SEEDED.add(self.loader)
        return samplers.draw(self.rule.sampler)[: len(self)]

    def pool(self) -> Rows:
        if not samplers.is_fixed(self.rule.sampler):
            return samplers.pool(self.rule.sampler)
        return samplers.draw(self.rule.sampler)[: len(self)]


class _Gathered(IndexedSource):
    order: LoaderOrder

    def __post_init__(self) -> None:
        super().__post_init__()
        self._note_generators(self.order.loader)

    def without_lone_row(self) -> Source:
        if self.has_lone_row:
            raise _lone_row_error(self)
        return self

    @property
    def workers_started(self) -> bool:
        return self.order.seeded

    def restore_workers(self, started: bool) -> None:
        (_SEEDED.add if started else _SEEDED.discard)(self.order.loader)
