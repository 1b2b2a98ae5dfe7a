"""Copies of rows, made as cheaply as the layout of their array allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.devices import send
from torchfit._data.sparse import SparseRows

Array = np.ndarray | Tensor | SparseRows
Rows = range | np.ndarray

_LARGE_BYTES = 128 << 10
_ALIGNMENT = 64  # in bytes, as torch aligns. It can affect rounding, so it must not differ between runs.


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty` on the host. Large tensors of torch's own are page-faulted anew, and NumPy's are not."""
    count = math.prod(shape)
    if count * dtype.itemsize < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw = np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)
    return torch.frombuffer(raw, dtype=dtype, count=count, offset=-raw.ctypes.data % _ALIGNMENT).view(shape)


def to_tensor(array: Any) -> Tensor:
    """A contiguous copy of a NumPy array."""
    tensor = blank(array.shape, _torch_dtype(array.dtype))
    tensor.numpy()[...] = array
    return tensor


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    if dtype.kind == "u" and dtype.itemsize > 1:
        return torch.int64  # torch has few operations on wide unsigned integers
    return (
        torch.float64 if dtype.char == "g" else torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype
    )


def as_indices(rows: Any) -> np.ndarray:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step)
    return np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows, dtype=np.int64)


def pick(values: Any, rows: list[int]) -> Any:
    """Some items of an array or a list, as an array."""
    return (
        values[rows] if isinstance(values, (Tensor, np.ndarray)) else np.array([values[row] for row in rows])
    )


def take(rows: Rows, column: Array | None) -> Tensor | None:
    """A contiguous copy of `rows`."""
    if column is None:
        return None
    if isinstance(column, SparseRows):
        dense = column.dense(as_indices(rows))
        return dense if isinstance(dense, Tensor) else to_tensor(dense)
    is_run = isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= len(column)
    key: Any = slice(rows.start, rows.stop) if is_run else as_indices(rows)  # type: ignore[union-attr]
    if isinstance(column, np.ndarray):
        # torch copies on several threads, so a large copy is quicker through a tensor.
        if column[: len(rows)].nbytes < _LARGE_BYTES or not _is_viewable(column):
            return to_tensor(column[key])
        column = _view(column)
    if not is_run and column.is_cpu and len(rows) * column.nbytes < _LARGE_BYTES * column.shape[0]:
        return column[torch.from_numpy(key)].contiguous()  # the fewest calls
    shape = (len(rows), *column.shape[1:])
    taken = blank(shape, column.dtype) if column.is_cpu else column.new_empty(shape)
    if is_run:
        return taken.copy_(column[key])
    # Unlike indexing, index_select does not count negative rows from the end.
    key = np.where(key < 0, key + column.shape[0], key)
    index = send(torch.from_numpy(key), column.device)
    return torch.index_select(column, 0, index, out=taken)


def _is_viewable(array: np.ndarray) -> bool:
    regular = array.flags.forc and array.flags.aligned and min(array.strides) > 0
    return regular and array.dtype in (np.float32, np.float64, np.float16, np.uint8, np.int32, np.int64)


def _view(array: np.ndarray) -> Tensor:
    """A tensor over `array`, only to be read. Torch would warn about an array that is marked read-only."""
    unmarked = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=unmarked, owner=array)))
