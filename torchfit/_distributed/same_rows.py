"""The check that several processes were given the same data."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, DistributedSampler, IterableDataset, Subset

from torchfit._base.tree import leaves
from torchfit._data import samplers
from torchfit._data.datasets import read_table
from torchfit._data.indexed import IndexedSource
from torchfit._data.loader import LoaderSource
from torchfit._data.memory import as_indices, checksum
from torchfit._data.source import Source, length
from torchfit._data.tables import Table
from torchfit._distributed import replicas

_ROWS_COMPARED = 1024


def check_same_rows(source: Source) -> None:
    """Refuse arrays or data sets that differ from one process to the next."""
    if replicas().count == 1:
        return
    rows = _identity(source.data) if isinstance(source, IndexedSource) else []
    if isinstance(source, LoaderSource) and not isinstance(source.loader.dataset, IterableDataset):
        rows = _identity(source.loader.dataset)
        sampler = getattr(samplers.batching(source.loader), "sampler", None)
        if samplers.is_known(sampler) and not isinstance(sampler, DistributedSampler):
            rows.append(checksum(np.sort(as_indices(samplers.pool(sampler)))))
    check_same_data([source.num_batches, source.batch_size, rows])


def _identity(data: Any) -> list[Any]:
    """What shows that two processes hold the same rows, as far as it is known without the user's code."""
    table = data if isinstance(data, Table) else read_table(data)
    if isinstance(table, Table):
        rows = len(next(leaves(data.columns))) if table is data else len(data)
        compared = range(0, rows, rows // min(_ROWS_COMPARED, table.block_rows()) + 1)
        return [rows, checksum(Table(table.columns, table.subset).take(compared))]
    inner = data.datasets if isinstance(data, ConcatDataset) else getattr(data, "__dict__", {}).values()
    indices = checksum(as_indices(data.indices)) if isinstance(data, Subset) else None
    return [length(data), indices, [_identity(one) for one in inner if isinstance(one, Dataset)]]


def check_same_data(own: Any) -> None:
    first, *others = replicas().gather("the comparison of the data", own)
    if different := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise ValueError(
            f"The data of process {different[0]} differs from the first process's, so one could train on "
            "rows that another validates on. Give each the whole data, and call torchfit.set_random_seed "
            "before it is split, shuffled or generated."
        )
