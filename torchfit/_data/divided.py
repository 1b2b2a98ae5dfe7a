"""Any source, as one of several processes reads it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler, IterableDataset

from torchfit._data import samplers
from torchfit._data.division import (
    Dealt,
    DividedSampler,
    Wrapper,
    check_same_data,
    checksum,
    identity,
    mark_spare,
    own_part,
)
from torchfit._data.indexed import IndexedSource
from torchfit._data.loader import LoaderOrder, LoaderSource
from torchfit._data.source import Source
from torchfit._data.tables import as_indices
from torchfit._distributed import replicas


def divided(source: Source, least: int = 1) -> Source:
    """This process's part of each batch, of at least `least` rows."""
    if replicas().count == 1:
        return source
    loader = _loader_of(source)
    if loader is not None and samplers.distributed_sampler(loader):
        return source
    if isinstance(source, IndexedSource):
        return _DividedRows(source, least)
    if isinstance(source, LoaderSource) and _picks_rows(source):
        return _DividedLoader(source, least)
    return Dealt(source, least)


def check_same_rows(source: Source) -> None:
    """Refuse arrays or data sets that differ from one process to the next."""
    if replicas().count == 1:
        return
    loader, rows = _loader_of(source), []
    if loader is not None and not isinstance(loader.dataset, IterableDataset):
        rule = samplers.batching(loader)
        rows = identity(loader.dataset)
        if (
            rule is not None
            and samplers.is_known(rule.sampler)
            and not isinstance(rule.sampler, DistributedSampler)
        ):
            pool = samplers.draw if samplers.is_fixed(rule.sampler) else samplers.pool
            rows.append(checksum(np.sort(as_indices(pool(rule.sampler)))))
    elif isinstance(source, IndexedSource):
        rows = identity(source.data)
    check_same_data([source.num_batches, source.batch_size, rows])


def _loader_of(source: Source) -> samplers.Loader | None:
    owner = source.order if isinstance(source, IndexedSource) else source
    return owner.loader if isinstance(owner, (LoaderOrder, LoaderSource)) else None


def _picks_rows(source: LoaderSource) -> bool:
    indexed = not isinstance(source.loader.dataset, IterableDataset)
    return indexed and source.loader.batch_sampler is not None and source.stateful is None


class _DividedRows(Wrapper):
    whole: IndexedSource

    def batches(self, start: int = 0) -> Iterator[Any]:
        group = replicas()
        drawn = self.whole.order.draw()  # on all, so that generators stay alike
        rows = group.gather("the order of the rows", drawn if group.is_first else range(0))[0]
        parts, spare = [], []
        for low, high in pairwise(self.whole.edges(len(rows))):
            part, is_spare = own_part(high - low, self.least)
            parts.append(as_indices(rows[low:high][part]))
            spare.append(is_spare)
        own = np.concatenate(parts) if parts else range(0)
        return mark_spare(self.whole.read(own, [0, *accumulate(map(len, parts))], start), spare, start)


class _DividedLoader(Wrapper):
    def __init__(self, source: LoaderSource, least: int) -> None:
        self._sampler = DividedSampler(source.loader.batch_sampler, least)
        own = copy.copy(source)
        own.loader = samplers.with_own_workers(source.loader, batch_sampler=self._sampler, in_order=True)
        super().__init__(own, least)

    def batches(self, start: int = 0) -> Iterator[Any]:
        return mark_spare(self.whole.batches(start), self._sampler.spare, start)
