"""Values that are valid in an array, but explain a wrong result: large ids, and infinity."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import Columns
from torchfit._base.tree import leaves, tensors
from torchfit._data.indexed import IndexedSource
from torchfit._data.memory import take
from torchfit._data.source import Source
from torchfit._data.tables import Table
from torchfit.errors import warn

_EXACT_IN_FLOAT32 = 1 << 24
_CHUNK_VALUES = 1 << 18


def warn_of_rounding(data: Source | Columns, dtype: torch.dtype) -> None:
    """Warn of a column of whole numbers, such as ids, that the cast of the inputs to `dtype` would change."""
    if isinstance(data, IndexedSource) and isinstance(data.data, Table):
        data = data.data.columns
    if not isinstance(data, Columns) or dtype is torch.float64:
        return
    for array in leaves(data.x):
        if not (_is_double(array) and _starts_whole(array) and array.max() > _EXACT_IN_FLOAT32):
            continue
        if (found := _rounded_column(array, dtype)) is not None:
            column, value = found
            where = f"Column {column} of `x` (counted from 0)" if array.ndim > 1 else "`x`"
            warn(
                f"{where} holds whole numbers that the module's {dtype} rounds: {value:.0f} becomes "
                f"{torch.tensor(value, dtype=dtype).item():.0f}. If they are ids, pass them as an input of "
                "their own, in an integer array. If they are amounts, scale them."
            )


def _is_double(array: Any) -> bool:
    """A frame that mixes integers with floats is of this type too."""
    if isinstance(array, Tensor):
        is_double = array.dtype is torch.float64 and array.layout is torch.strided and not array.is_nested
    else:
        is_double = isinstance(array, np.ndarray) and array.dtype.name == "float64"
    return is_double and array.ndim > 0 and 0 not in array.shape


def _starts_whole(array: Any) -> bool:
    """Whether some column's first rows are whole numbers. If not, the other rows need no look."""
    first = array[:8].reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    return bool((first == first.round()).all(0).any())


def _rounded_column(array: Any, dtype: torch.dtype) -> tuple[int, float] | None:
    """A place on the last axis that holds whole numbers alone, and one of them that `dtype` lacks."""
    width = array.shape[-1] if array.ndim > 1 else 1
    is_whole = torch.ones(width, dtype=torch.bool)
    rounded = torch.zeros(width, dtype=torch.float64)
    size = max(1, _CHUNK_VALUES // width)
    for start in range(0, len(array), size):
        chunk: Any = take(range(len(array))[start : start + size], array)
        chunk = chunk.detach().cpu().double().reshape(-1, width)
        is_whole &= (chunk == chunk.round()).all(0)
        rounded = torch.maximum(rounded, chunk.where(chunk.to(dtype) != chunk, 0).amax(0))
    columns = (is_whole & (rounded > 0)).nonzero().flatten().tolist()
    return (columns[0], rounded[columns[0]].item()) if columns else None


def find_non_finite(source: Source) -> str | None:
    """Where data in memory is infinite or NaN. It reads all rows, so ask only once training has diverged."""
    rows = source.in_memory()
    if isinstance(rows, str) or isinstance(table := rows.table(), str):
        return None
    table, pool = table.current(), rows.order.pool()
    size = table.block_rows()
    for start in range(0, len(pool), size):
        picked = pool[start : start + size]
        block: Any = table.take(picked)
        inputs = tensors(block[0])
        for tensor in tensors(block):
            is_input = any(tensor is one for one in inputs)
            # A target that is NaN may well be masked, and is then not to blame.
            if len(bad := (~tensor.isfinite() if is_input else tensor.isinf()).nonzero()):
                first = bad[0].tolist()
                name = "y" if isinstance(block, Columns) and not is_input else "x"
                what = "NaN" if tensor[tuple(first)].isnan() else "infinity"
                place = f"row {picked[first[0]]}" + (f", column {first[1]}" if len(first) == 2 else "")
                return (
                    f"The likely cause is that `{name}` holds {what} in {place}. Replace it or drop the row."
                )
    return None
