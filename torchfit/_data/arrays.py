"""NumPy arrays, tensors, data frames and lists of numbers: checked once, and not copied if avoidable."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._contracts import Columns
from torchfit._tree import leaves, map_leaves
from torchfit.errors import warn

Array = np.ndarray | Tensor
ColumnNames = dict[str, list[str]]


def as_arrays(tree: Any, argument: str) -> Any:
    """`tree` as checked tensors of one length, which share the user's memory wherever torch can view it."""
    checked = check_arrays(tree, argument)
    count_rows({argument: checked})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return map_leaves(_view, checked)


def as_batch(x: Any, y: Any = None, sample_weight: Any = None, columns: ColumnNames | None = None) -> Columns:
    """One batch. Tensors, and objects that are not arrays, pass through as they are."""

    def convert(value: Any, name: str) -> Any:
        flat = isinstance(value, (list, tuple))
        if isinstance(value, Tensor) or not (_starts_with_number(value) if flat else is_array(value)):
            return value
        return to_tensor(_check_array(_in_known_order(value, name, columns, False), name), copy=True)

    weight = _map_arrays(convert, sample_weight, "sample_weight")
    check_weights(weight, "sample_weight")
    return Columns(_map_arrays(convert, x, "x"), _map_arrays(convert, y, "y"), weight)


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def check_arrays(
    tree: Any, argument: str, columns: ColumnNames | None = None, *, record: bool = False, within: str = ""
) -> Any:
    """`tree` with numeric NumPy arrays and tensors as leaves. `within` prefixes names in messages."""

    def check(value: Any, name: str) -> Array:
        return _check_array(_in_known_order(value, name, columns, record), within + name)

    return _map_arrays(check, tree, argument)


def count_rows(arguments: dict[str, Any]) -> int:
    """The length that all arrays of all `arguments` share."""
    lengths = {
        name: [len(leaf) for leaf in leaves(tree) if leaf is not None] for name, tree in arguments.items()
    }
    distinct = {rows for counts in lengths.values() for rows in counts}
    if len(distinct) > 1:
        found = ", ".join(
            f"`{name}` has {counts[0]}"
            if len(counts) == 1
            else f"`{name}` holds {len(counts)} arrays with {', '.join(map(str, counts[:6]))}"
            for name, counts in lengths.items()
        )
        raise ValueError(
            f"All arrays must have the same number of rows, but {found}. Give each one row per sample. "
            "A list of arrays counts as several inputs; join samples with np.stack."
        )
    for name, counts in lengths.items():
        if not any(counts):
            raise no_rows(name)
    return distinct.pop()


def no_rows(argument: str) -> ValueError:
    return ValueError(f"`{argument}` has no rows: it is empty. Pass at least one sample.")


def check_weights(tree: Any, argument: str) -> None:
    for weight in leaves(tree):
        if isinstance(weight, (np.ndarray, Tensor)):
            bad: Any = ~((weight >= 0) & (weight < float("inf")))
            if bad.any():
                raise ValueError(
                    f"`{argument}` must be finite and not negative, but holds {weight[bad][0].item()}. "
                    "A weight of 0 leaves a row out."
                )


def to_tensor(array: Any, *, copy: bool) -> Tensor:
    """A contiguous tensor. Without `copy`, `array` must be the caller's own."""
    convert: Any = np.array if copy else np.asarray
    return torch.from_numpy(convert(array, dtype=_torch_ready(array.dtype), order="C"))


def _torch_ready(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "u" and dtype.itemsize > 1:
        return np.dtype(np.int64)  # torch has few operations on wide unsigned integers
    return np.dtype(np.float64) if dtype.char == "g" else dtype.newbyteorder("=")


def _view(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array
    regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if regular and array.dtype == _torch_ready(array.dtype):
        return torch.from_numpy(array)
    return to_tensor(array, copy=True)


def _first_item(value: Any) -> Any:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return value


def _starts_with_number(value: Any) -> bool:
    first = _first_item(value)
    return isinstance(first, (numbers.Number, np.bool_)) or (is_array(first) and np.ndim(first) == 0)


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


def _map_arrays(function: Callable[[Any, str], Any], tree: Any, name: str) -> Any:
    if not is_nesting(tree):
        return function(tree, name)
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    optional = not name.startswith("x")  # an output may go without a target or a weight
    mapped = {
        key: None if child is None and optional else _map_arrays(function, child, f"{name}[{key!r}]")
        for key, child in items
    }
    if isinstance(tree, Mapping):
        return mapped
    return type(tree)(*mapped.values()) if hasattr(tree, "_fields") else type(tree)(mapped.values())


def _library(value: object) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return next(iter(packages & {"pandas", "polars"}), None)


def _is_frame(value: Any) -> bool:
    return is_array(value) and _library(value) is not None and len(value.shape) == 2


def _in_known_order(value: Any, name: str, columns: ColumnNames | None, record: bool) -> Any:
    """A data frame's columns in the order in which training saw them."""
    if columns is None or not _is_frame(value):
        return value
    by_name = {str(label): label for label in value.columns}
    names, known = [str(label) for label in value.columns], columns.get(name, [])
    if names != known and len(by_name) == len(names) and sorted(names) == sorted(known):
        return value[[by_name[column] for column in known]]
    if record:
        columns[name] = names
    elif any(new != old and new in known for new, old in zip(names, known, strict=False)):
        warn(f"`{name}` has the columns {names}, but training saw {known}. They are read by position.")
    return value


def _check_array(value: Any, name: str) -> Array:
    subject = f"`{name}`"
    array: Array
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        array = value.detach()
    elif isinstance(value, Tensor) or hasattr(value, "toarray"):
        raise TypeError(f"{subject} is sparse or ragged. Make it dense, or pass a DataLoader of batches.")
    elif _is_frame(value):
        array = _from_frame(value, subject)
    elif is_array(value) and _library(value):
        array = _from_series(value, subject)
    elif is_array(value) or isinstance(value, (list, tuple, range)):
        array = _numeric(value, subject)
    else:
        raise TypeError(
            f"{subject} must be an array, a tensor, a data frame or a list of numbers, "
            f"but is of type {type(value).__name__}."
        )
    if array.ndim == 0:
        raise ValueError(f"{subject} is a single number, but needs one row per sample.")
    return array


def _from_frame(frame: Any, subject: str) -> np.ndarray:
    if 0 in frame.shape:
        raise ValueError(f"{subject} has no rows or no columns: its shape is {frame.shape}.")
    pandas = _library(frame) == "pandas"
    if pandas and all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in set(frame.dtypes)):
        whole = frame.to_numpy()
        if not np.isnan(whole.min()):
            return whole
    pairs = frame.items() if pandas else zip(frame.columns, frame.get_columns(), strict=True)
    return np.stack([_from_series(column, f"Column {label!r} of {subject}") for label, column in pairs], 1)


def _from_series(series: Any, subject: str) -> np.ndarray:
    missing = np.asarray(series.is_null() if _library(series) == "polars" else series.isna())
    if missing.any():
        raise _missing(subject, missing)
    return _numeric(series.to_numpy(), subject)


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
        missing = np.array([item is None for item in array.flat]).reshape(array.shape)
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
    first = array.flat[0] if array.size else None
    if array.dtype.kind in "SUT":
        kind, fix = "text", "Encode it as numbers, e.g. with np.unique(values, return_inverse=True)"
    elif array.dtype.kind in "mM":
        kind, fix = "dates or times", "Turn them into numbers, such as days since a start"
    else:
        kind, fix = f"values of type {type(first).__name__}", "Turn them into numbers"
    return ValueError(f"{subject} must hold numbers, but holds {kind} (first value: {first}). {fix}.")
