"""NumPy arrays, tensors, data frames and lists of numbers: checked once, and not copied if avoidable."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._contracts import Columns
from torchfit._data.frames import ColumnNames, check_row_labels, in_known_order, library
from torchfit._data.memory import Array, to_tensor
from torchfit._tree import leaves


def read_arrays(
    given: Columns, columns: ColumnNames | None, training: bool, within: str
) -> tuple[Columns, int]:
    """`given` as numeric arrays and tensors, and their length. `within` prefixes names in messages."""
    found: dict[str, Any] = {}
    lengths: dict[str, int] = {}

    def read(value: Any, name: str) -> Array:
        array = _check_array(in_known_order(value, name, columns, training), within + name)
        found[name], lengths[name] = value, len(array)
        return array

    checked = _map_arguments(read, given)
    rows = len(next(leaves(checked.x), ()))
    if odd := [name for name, count in lengths.items() if rows and count != rows]:
        raise ValueError(
            f"All arrays must have the same number of rows, but `{within}{next(iter(lengths))}` has {rows}, "
            f"`{odd[0]}` has {lengths[odd[0]]}. Give each one row per sample. "
            "A list of arrays counts as several inputs; join samples with np.stack."
        )
    if not rows:
        raise no_rows(within + "x")
    check_row_labels(found)
    _check_weights(checked.weight, within + "sample_weight")
    return checked, rows


def as_batch(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    columns: ColumnNames | None = None,
    training: bool = False,
) -> Columns:
    """One batch. Tensors, and objects that are not arrays, pass through as they are."""
    found: dict[str, Any] = {}

    def read(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return value
        if not (_starts_with_number(value) if isinstance(value, (list, tuple)) else is_array(value)):
            return value
        found[name] = value
        return to_tensor(_check_array(in_known_order(value, name, columns, training), name))

    batch = _map_arguments(read, Columns(x, y, sample_weight))
    if len(found) > 1:
        check_row_labels(found)
    if sample_weight is not None:
        _check_weights(batch.weight, "sample_weight")
    return batch


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def wrong_type(argument: str, value: object, expected: str) -> TypeError:
    fix = ""
    if type(value).__name__ == "LazyFrame":
        fix = " Call its .collect() first."
    elif isinstance(value, (str, os.PathLike)):
        fix = " Pass a column as frame[name], and read a file first, as with pandas.read_csv or np.load."
    return TypeError(f"`{argument}` must be {expected}, but is of type {type(value).__name__}.{fix}")


def no_rows(argument: str) -> ValueError:
    return ValueError(f"`{argument}` has no rows: it is empty. Pass at least one sample.")


def _check_weights(tree: Any, argument: str) -> None:
    for weight in leaves(tree):
        if isinstance(weight, (np.ndarray, Tensor)):
            bad: Any = ~((weight >= 0) & (weight < float("inf")))
            if bad.any():
                raise ValueError(
                    f"`{argument}` must be finite and not negative, but holds {weight[bad][0].item()}. "
                    "A weight of 0 leaves a row out."
                )


def _starts_with_number(value: Any) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return isinstance(value, (numbers.Number, np.bool_)) or (is_array(value) and np.ndim(value) == 0)


def is_nesting(value: Any) -> bool:
    """Whether `value` holds several arrays, rather than the rows of one."""
    if not isinstance(value, (list, tuple)) or not value:
        return isinstance(value, Mapping)
    if value[0] is None:  # the target of an output that has no loss
        return is_nesting([item for item in value if item is not None])
    if isinstance(value, tuple) and isinstance(value[0], list):
        return True
    if not isinstance(value[0], (list, tuple)):
        return isinstance(value[0], Mapping) or (is_array(value[0]) and np.ndim(value[0]) > 0)
    return is_nesting(value[0]) or is_array(value[-1])


def _map_arguments(function: Callable[[Any, str], Any], given: Columns) -> Columns:
    return Columns(
        _map_arrays(function, given.x, "x"),
        _map_arrays(function, given.y, "y"),
        _map_arrays(function, given.weight, "sample_weight"),
    )


def _map_arrays(function: Callable[[Any, str], Any], tree: Any, name: str) -> Any:
    if tree is None and not name.startswith("x"):  # any output may go without a target or a weight
        return None
    if isinstance(tree, (Tensor, np.ndarray)) or not is_nesting(tree):
        return function(tree, name)
    if isinstance(tree, Mapping):
        return {key: _map_arrays(function, child, f"{name}[{key!r}]") for key, child in tree.items()}
    children = [_map_arrays(function, child, f"{name}[{place}]") for place, child in enumerate(tree)]
    return getattr(tree, "_make", type(tree))(children)


def _check_array(value: Any, name: str) -> Array:
    subject = f"`{name}`"
    array: Array
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        array = value.detach()
    elif isinstance(value, Tensor) or hasattr(value, "toarray"):
        raise TypeError(f"{subject} is sparse or ragged. Make it dense, or pass a DataLoader of batches.")
    elif library(value):
        array = _from_frame(value, subject) if len(value.shape) == 2 else _from_series(value, subject)
    elif is_array(value) or isinstance(value, (list, tuple, range)):
        array = _numeric(value, subject)
    else:
        raise wrong_type(name, value, "an array, a tensor, a data frame or a list of numbers")
    if array.ndim == 0:
        raise ValueError(f"{subject} is a single number, but needs one row per sample.")
    return array


def _from_frame(frame: Any, subject: str) -> np.ndarray:
    if 0 in frame.shape:
        raise ValueError(f"{subject} has no rows or no columns: its shape is {frame.shape}.")
    pandas, dtypes = library(frame) == "pandas", set(frame.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        whole: np.ndarray = frame.to_numpy(np.result_type(*dtypes))
        if np.isfinite(whole.min()) and np.isfinite(whole.max()):
            return whole
    pairs = frame.items() if pandas else zip(frame.columns, frame.get_columns(), strict=True)
    parts = [_from_series(column, f"Column {label!r} of {subject}") for label, column in pairs]
    return np.vstack([part.T for part in parts]).T  # a column of vectors gives several


def _from_series(series: Any, subject: str) -> np.ndarray:
    missing = np.asarray(series.is_null() if library(series) == "polars" else series.isna())
    if missing.any():
        raise _missing(subject, missing)
    array = _numeric(series.to_numpy(), subject)
    if (infinite := np.isinf(array)).any():
        raise ValueError(
            f"{subject} is infinite in row {infinite.nonzero()[0][0]}. Replace it or drop the row. "
            "To pass infinity on purpose, pass an array."
        )
    return array


def _numeric(value: Any, subject: str) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise _missing(subject, np.ma.getmaskarray(value))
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
        if missing.any():
            raise _missing(subject, missing)
        if all(isinstance(item, numbers.Number) for item in array.flat):
            array = array.astype(np.float64)
    if array.dtype.kind not in "biufc":
        raise _not_numeric(subject, array)
    # `min` passes NaN on, and unlike `isnan` it allocates nothing.
    if array.size and array.dtype.kind in "fc" and np.isnan(array.min()):
        raise _missing(subject, np.isnan(array))
    return array


def _missing(subject: str, mask: np.ndarray) -> ValueError:
    first = np.unravel_index(mask.argmax(), mask.shape or (1,))
    place = f"row {first[0]}" + (f", column {first[1]}" if mask.ndim == 2 else "")
    return ValueError(
        f"{subject} has missing values (NaN, None or masked): {mask.sum()} in all, the first in {place}. "
        "Fill them in or drop those rows. To pass NaN on purpose, pass a tensor."
    )


def _not_numeric(subject: str, array: np.ndarray) -> ValueError:
    # One stray cell makes text of a whole column of numbers, so that cell is the one to show.
    odd = (item for item in array.flat if str(item).strip("+-. 0123456789"))
    value = next(odd, array.flat[0] if array.size else None)
    if array.dtype.kind in "SUT":
        kind = "text"
        if re.search(r"`(validation_data\W*)?y\b", subject):
            fix = "Number class labels, as with np.unique(labels, return_inverse=True)"
        else:
            fix = "Encode categories, as with pandas.get_dummies, turn sentences into token ids"
        fix += ", and parse numbers, as with pandas.to_numeric"
    elif array.dtype.kind in "mM":
        kind, fix = "dates or times", "Turn them into numbers, such as days since a start"
    else:
        kind, fix = f"values of type {type(value).__name__}", "Turn them into numbers"
    return ValueError(f"{subject} must hold numbers, but holds {kind}, such as '{value}'. {fix}.")
