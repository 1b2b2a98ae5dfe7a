"""One array, data frame or list as numbers, or the error that says why it holds none."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._data.frames import library
from torchfit._data.memory import Array
from torchfit._data.sparse import SparseRows, is_scipy


def is_array(value: object) -> bool:
    return (hasattr(value, "__array__") and not isinstance(value, np.generic)) or is_scipy(value)


def is_listed(value: object) -> bool:
    """Whether `value` is a list or the like, such as a column of a Hugging Face data set."""
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def wrong_type(argument: str, value: object, expected: str) -> TypeError:
    fix = ""
    if type(value).__name__ == "LazyFrame":
        fix = " Call its .collect() first."
    elif isinstance(value, (str, os.PathLike)):
        fix = " Pass a column as frame[name], and read a file first, as with pandas.read_csv or np.load."
    return TypeError(f"`{argument}` must be {expected}, but is of type {type(value).__name__}.{fix}")


def as_numbers(value: Any, name: str, *, allow_missing: bool = False) -> Array:
    """`value` as an array with a row for each sample. Missing values, if they are allowed, become NaN."""
    subject = f"`{name}`"
    array: Array
    if isinstance(value, Tensor):
        if value.is_nested:
            raise TypeError(f"{subject} is ragged. Pad it, or pass a DataLoader of batches.")
        array = value.detach() if value.layout == torch.strided else SparseRows(value)
    elif is_scipy(value):
        array = _from_scipy(value, subject)
    elif library(value):
        read = _from_frame if len(value.shape) == 2 else _from_series
        array = read(value, subject, allow_missing)
    elif is_array(value) or is_listed(value):
        array = _numeric(value, subject, allow_missing)
    else:
        raise wrong_type(name, value, "an array, a tensor, a data frame or a list of numbers")
    if array.ndim == 0:
        raise ValueError(f"{subject} is a single number, but needs one row per sample.")
    return array


def _from_scipy(value: Any, subject: str) -> SparseRows:
    array = SparseRows(value)
    stored = array.matrix.data
    if stored.size and np.isnan(stored.min()):
        row = np.searchsorted(array.matrix.indptr, np.isnan(stored).argmax(), side="right") - 1
        raise ValueError(
            f"{subject} has missing values (NaN), the first in row {row}. Fill them in or drop those rows."
        )
    return array


def _from_frame(frame: Any, subject: str, allow_missing: bool) -> np.ndarray:
    if 0 in frame.shape:
        raise ValueError(f"{subject} has no rows or no columns: its shape is {frame.shape}.")
    pandas, dtypes = library(frame) == "pandas", set(frame.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        whole: np.ndarray = frame.to_numpy(np.result_type(*dtypes))
        if np.isfinite(whole.min()) and np.isfinite(whole.max()):
            return whole
    pairs = frame.items() if pandas else zip(frame.columns, frame.get_columns(), strict=True)
    parts = [_from_series(column, f"Column {label!r} of {subject}", allow_missing) for label, column in pairs]
    return np.vstack([part.T for part in parts]).T  # a column of vectors gives several


def _from_series(series: Any, subject: str, allow_missing: bool) -> np.ndarray:
    missing = np.asarray(series.is_null() if library(series) == "polars" else series.isna())
    if missing.any() and not allow_missing:
        raise missing_values(subject, missing)
    array = _numeric(series.to_numpy(), subject, allow_missing)
    if (infinite := np.isinf(array)).any():
        raise ValueError(
            f"{subject} is infinite in row {infinite.nonzero()[0][0]}. Replace it or drop the row. "
            "To pass infinity on purpose, pass an array."
        )
    return array


def _numeric(value: Any, subject: str, allow_missing: bool) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        if not allow_missing:
            raise missing_values(subject, np.ma.getmaskarray(value))
        value = np.where(np.ma.getmaskarray(value), np.nan, value.data)
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(
            f"{subject} has rows of different lengths. Pad them, or pass a DataLoader with a collate_fn."
        ) from error
    if array.dtype == object:
        missing = np.array([type(item).__name__ in ("NoneType", "NAType") for item in array.flat]).reshape(
            array.shape
        )
        if missing.any() and not allow_missing:
            raise missing_values(subject, missing)
        array[missing] = np.nan
        if all(isinstance(item, numbers.Number) for item in array.flat):
            array = array.astype(np.float64)
    if array.dtype.kind not in "biufc":
        raise _not_numeric(subject, array)
    # `min` passes NaN on, and unlike `isnan` it allocates nothing.
    if not allow_missing and array.size and array.dtype.kind in "fc" and np.isnan(array.min()):
        raise missing_values(subject, np.isnan(array))
    return array


def missing_values(subject: str, mask: np.ndarray) -> ValueError:
    first = np.unravel_index(mask.argmax(), mask.shape or (1,))
    place = f"row {first[0]}" + (f", column {first[1]}" if mask.ndim == 2 else "")
    weigh = ", or give them a `sample_weight` of 0" if _is_target(subject) else ""
    return ValueError(
        f"{subject} has missing values (NaN, None or masked): {mask.sum()} in all, the first in {place}. "
        f"Fill them in or drop those rows{weigh}. To pass NaN on purpose, pass a tensor."
    )


def _is_target(subject: str) -> bool:
    return re.search(r"`(validation_data\W*)?y\b", subject) is not None


def _not_numeric(subject: str, array: np.ndarray) -> ValueError:
    # One stray cell makes text of a whole column of numbers, so that cell is the one to show.
    odd = (item for item in array.flat if str(item).strip("+-. 0123456789"))
    value = next(odd, array.flat[0] if array.size else None)
    if array.dtype.kind in "SUT":
        kind = "text"
        if _is_target(subject):
            fix = "Number class labels, as with np.unique(labels, return_inverse=True)"
        else:
            fix = "Encode categories, as with pandas.get_dummies, turn sentences into token ids"
        fix += ", and parse numbers, as with pandas.to_numeric"
    elif array.dtype.kind in "mM":
        kind, fix = "dates or times", "Turn them into numbers, such as days since a start"
    else:
        kind, fix = f"values of type {type(value).__name__}", "Turn them into numbers"
    return ValueError(f"{subject} must hold numbers, but holds {kind}, such as '{value}'. {fix}.")
