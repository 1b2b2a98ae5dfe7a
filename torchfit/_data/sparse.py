"""Sparse matrices and tensors, of which only the rows that are asked for are made dense."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_scipy(value: object) -> bool:
    """Whether `value` is a SciPy sparse matrix or array. It does not import SciPy."""
    return hasattr(type(value), "tocsr")


class SparseRows:
    """A sparse array in a format whose rows are quick to pick."""

    def __init__(self, array: Any) -> None:
        self.shape, self.ndim = tuple(array.shape), array.ndim
        self.nbytes = math.prod(self.shape) * array.dtype.itemsize  # if it were dense
        if isinstance(array, Tensor):
            self.matrix = array.detach().to_sparse_coo().coalesce()
        else:
            has_one_row_axis = array.ndim == 2
            self.matrix = (array if has_one_row_axis else array.tocoo().reshape(self.shape[0], -1)).tocsr()

    def __len__(self) -> int:
        return self.shape[0]

    def dense(self, rows: np.ndarray) -> Any:
        """A new tensor or NumPy array of `rows`."""
        if isinstance(self.matrix, Tensor):
            return self.matrix.index_select(0, torch.tensor(rows, device=self.matrix.device)).to_dense()
        return self.matrix[rows].toarray().reshape(len(rows), *self.shape[1:])
