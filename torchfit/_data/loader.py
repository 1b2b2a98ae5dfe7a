"""The user's DataLoader, iterated as it is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    default_collate,
)

from torchfit._base.checksums import digest
from torchfit._base.contracts import RawBatch
from torchfit._base.devices import HOST
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data import samplers
from torchfit._data.indexed import IndexedSource
from torchfit._data.kinds import adapter_for, length
from torchfit._data.memory import Rows, as_indices
from torchfit._data.samplers import Loader
from torchfit._data.source import Changes, Source, is_one_shot, skip
from torchfit._data.stock import is_stock
from torchfit._data.worker_pass import WorkerPass
from torchfit._data.workers import RepeatedStream
from torchfit.errors import warn


class LoaderSource(Source):
    def __init__(self, loader: Loader, *, training: bool, validating: bool = False) -> None:
        self._note_generators(loader, loader.sampler, loader.batch_sampler)
        self.origin, self.training = loader, training
        self._drawn: list[list[int]] | None = None  # the batches that a shuffling batch sampler has picked
        self._yielded: list[list[int]] = []  # those of them that the latest pass has given
        self._repeats = RepeatedStream()
        if not training:
            loader, self._drawn = samplers.in_data_set_order(loader, self.generators)
        if validating and loader is not self.origin:  # the copy gets workers of its own, for the whole `fit`
            loader = samplers.with_samplers(loader, persistent_workers=self.origin.persistent_workers)
        self.loader = loader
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

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        loader = self.loader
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
        if not self.training and self._seed_is_unused():
            loader = samplers.with_samplers(loader, generator=torch.Generator())
        batches = WorkerPass(loader, self.generators) if loader.num_workers else iter(loader)
        if isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1:
            return self._repeats.read_once(loader, batches)
        return batches

    def _seed_is_unused(self) -> bool:
        """Each pass draws a seed for the workers. If it is unused, it need not move the global generator."""
        loader = self.loader
        if type(loader).__iter__ is not DataLoader.__iter__ or isinstance(loader.dataset, IterDataPipe):
            return False
        return not loader.num_workers or not (loader.persistent_workers or isinstance(self.in_memory(), str))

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

    def stock_rule(self) -> BatchSampler | str:
        """The loader's rule for picking rows, if it runs no code but torch's and the data set's."""
        loader, rule = self.loader, self._stock_batching()
        is_plain = loader.collate_fn is default_collate and loader.worker_init_fn is None
        if isinstance(rule, str) or is_plain:
            return rule
        return "the DataLoader has its own collate_fn or worker_init_fn"

    def in_memory(self, *, inputs: bool = True) -> IndexedSource | str:
        loader, rule = self.loader, self.stock_rule()
        if isinstance(rule, str):
            return rule
        if isinstance(table := adapter_for(loader.dataset).table(inputs=inputs), str):
            return table
        # Where the data may change between batches, each batch is read from the data set as it then is.
        data = loader.dataset if inputs and self.changes is Changes.BETWEEN_BATCHES else table
        return IndexedSource(data, LoaderOrder(rule), rule.batch_size, changes=self.changes)

    @property
    def stacks_rows(self) -> bool:
        return super().stacks_rows and self.loader.collate_fn is default_collate

    def identity(self) -> list[Any]:
        if isinstance(self.loader.dataset, IterableDataset):
            return super().identity()
        sampler = getattr(samplers.batching(self.loader), "sampler", None)
        is_comparable = samplers.is_known(sampler) and not isinstance(sampler, DistributedSampler)
        picked = digest([np.sort(as_indices(samplers.pool(sampler)))]) if is_comparable else None
        return [*super().identity(), adapter_for(self.loader.dataset).identity(), picked]

    def order_settings(self) -> dict[str, Any]:
        loader = self.loader
        return {
            "sampler": loader.sampler,
            "batch_sampler": loader.batch_sampler if loader.batch_size is None else None,
            # Workers take turns at a stream, so their number decides its order.
            "num_workers": loader.num_workers if isinstance(loader.dataset, IterableDataset) else None,
            "indices of the Subset": adapter_for(loader.dataset).picks(),
        }

    @property
    def dataset_rows(self) -> int | None:
        return length(self.loader.dataset)

    def repeatable(self, x: Any) -> tuple[Any, np.ndarray | None]:
        if isinstance(self.loader.dataset, IterableDataset):
            return x, None
        loader, _ = samplers.in_data_set_order(self.loader, self.generators)
        with preserved(saved_random_state(HOST, self.generators)):
            picks = list(getattr(loader, samplers.slot(loader)))
        rule = samplers.batching(loader)
        if rule is None or not samplers.is_fixed(rule.sampler):
            loader = samplers.with_samplers(loader, **{samplers.slot(loader): picks})
        rows = np.concatenate(picks) if picks and np.ndim(picks[0]) == 1 else None
        return loader, rows if rows is not None and rows.dtype.kind in "iu" else None

    def trial_arguments(self, batch_size: int | None) -> dict[str, Any]:
        if batch_size is None:  # a copy, so that the loader's persistent workers do not advance
            return {"x": samplers.with_samplers(self.loader)}
        loader = DataLoader(
            self.loader.dataset, batch_size, collate_fn=self.loader.collate_fn, drop_last=True
        )
        return {"x": loader, "batch_size": None}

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
        return bool(samplers.live_iterators(self.loader))

    def restore_workers(self, started: bool) -> None:
        if started and self.stateful is None and not self.workers_started:
            WorkerPass(self.loader, self.generators)

    def close(self) -> None:
        if self.loader is not self.origin:
            vars(self.loader).update(dict.fromkeys(samplers.live_iterators(self.loader)))


@dataclass(frozen=True)
class LoaderOrder:
    """The rows that a stock loader picks."""

    rule: BatchSampler

    def __len__(self) -> int:
        rows = len(self.rule.sampler)  # type: ignore[arg-type]
        return rows - rows % self.rule.batch_size * self.rule.drop_last

    def draw(self) -> Rows:
        return samplers.draw(self.rule.sampler)[: len(self)]

    def pool(self) -> Rows:
        rows = samplers.pool(self.rule.sampler)
        return rows[: len(self)] if samplers.is_fixed(self.rule.sampler) else rows
