"""NumPy arrays, tensors, data frames and lists of numbers: checked once, and not copied if avoidable."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import Columns
from torchfit._base.tree import leaves, to_numpy
from torchfit._data.frames import ColumnNames, check_row_labels, in_known_order, library
from torchfit._data.memory import Array, Rows, as_indices, take, to_tensor
from torchfit._data.numeric import as_numbers, is_array, missing_values
from torchfit._data.sparse import SparseRows, is_scipy


class GivenArrays:
    """The user's own `x`, `y` and `sample_weight`, which can be read again after a callback has run.

    Making it checks them. `arrays` holds each as numbers, under a name such as "x[0]". `within` goes before
    that name in messages.
    """

    def __init__(self, given: Columns, columns: ColumnNames | None, training: bool, within: str) -> None:
        self._given, self._columns, self._within = given, columns, within
        self.arrays: dict[str, Array] = {}
        found: dict[str, Any] = {}

        def read(value: Any, name: str) -> Array:
            found[name], self.arrays[name] = value, self._as_numbers(value, name, training)
            return self.arrays[name]

        self.checked = _map_arguments(read, given)
        self.rows = len(next(leaves(self.checked.x), ()))
        if not self.rows:
            raise no_rows(within + "x")
        self._check_lengths()
        check_row_labels(found)
        if given.weight is not None:
            _check_weights(self.checked.weight, within + "sample_weight")
            _check_missing_targets(self.arrays, within)

    def _as_numbers(self, value: Any, name: str, training: bool = False) -> Array:
        ordered = in_known_order(value, name, self._columns, training)
        return as_numbers(ordered, self._within + name, allow_missing=_may_be_missing(name, self._given))

    def _check_lengths(self) -> None:
        first = self._within + next(iter(self.arrays))
        if odd := [name for name, array in self.arrays.items() if len(array) != self.rows]:
            raise ValueError(
                f"All arrays must have the same number of rows, but `{first}` has {self.rows}, "
                f"`{odd[0]}` has {len(self.arrays[odd[0]])}. Give each one row per sample. "
                "A list of arrays counts as several inputs; join samples with np.stack."
            )

    def read_again(self, *, inputs: bool = True) -> Columns:
        """All rows as they are now. Without `inputs`, `x` stays as it was last read."""

        def read(value: Any, name: str) -> Array:
            if (view := _view_of(value)) is not None:
                self.arrays[name] = view
            elif inputs or not name.startswith("x"):
                self.arrays[name] = self._as_numbers(value, name)
            if len(self.arrays[name]) != self.rows:
                raise ValueError(
                    f"`{self._within}{name}` had {self.rows} rows, and now has {len(self.arrays[name])}. "
                    "To add or remove rows during a call, pass a Dataset."
                )
            return self.arrays[name]

        return _map_arguments(read, self._given)

    def take(self, rows: Rows) -> Columns:
        """A private copy of `rows` as they are now."""

        def read(value: Any, name: str) -> Tensor | None:
            if (view := _view_of(value)) is not None:
                return take(rows, view)
            # Most sparse formats have no quick way to a few rows, so their copy serves for a whole pass.
            if isinstance(array := self.arrays[name], SparseRows):
                return take(rows, array)
            is_whole = len(array) == 1  # as for a frame's single row, whose items are columns
            picked: Any = self._as_numbers(value if is_whole else _pick(value, as_indices(rows)), name)
            # A few rows of a list of floats may all happen to be integers.
            if isinstance(array, np.ndarray):
                picked = picked.astype(np.result_type(picked, array), copy=False)
            return take(range(len(rows)), picked)

        return _map_arguments(read, self._given)


def _view_of(value: Any) -> Array | None:
    """`value` where it lies, if its rows can be read with no conversion."""
    if isinstance(value, Tensor):
        return value.detach() if value.layout is torch.strided else None
    is_plain = isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)
    return np.asarray(value) if is_plain and value.dtype.kind in "biufc" else None


def _pick(value: Any, rows: np.ndarray) -> Any:
    if library(value) == "pandas":
        return value.take(rows)
    if library(value) or isinstance(value, np.ndarray):
        return value[rows]
    if not hasattr(value, "__getitem__"):
        return np.asarray(value)[rows]
    return [value[row] for row in rows.tolist()]


def as_batch(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    columns: ColumnNames | None = None,
    training: bool = False,
) -> Columns:
    """One batch. Tensors, and objects that are not arrays, pass through as they are."""
    given = Columns(x, y, sample_weight)
    found: dict[str, Any] = {}
    arrays: dict[str, Any] = {}

    def read(value: Any, name: str) -> Any:
        arrays[name] = value
        if isinstance(value, Tensor):
            return value
        if not (_starts_with_number(value) if isinstance(value, (list, tuple)) else is_array(value)):
            return value
        ordered = in_known_order(value, name, columns, training)
        array = as_numbers(ordered, name, allow_missing=_may_be_missing(name, given))
        found[name], arrays[name] = value, array
        return to_tensor(array) if isinstance(array, np.ndarray) else take(range(len(array)), array)

    batch = _map_arguments(read, given)
    if len(found) > 1:
        check_row_labels(found)
    if sample_weight is not None:
        _check_weights(batch.weight, "sample_weight")
        _check_missing_targets(arrays, "")
    return batch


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


def _may_be_missing(name: str, given: Columns) -> bool:
    return given.weight is not None and name.startswith("y")


def _check_missing_targets(arrays: dict[str, Any], within: str) -> None:
    """A NumPy target may be NaN where it weighs 0, since it then counts nowhere."""
    for name, target in arrays.items():
        if not (name.startswith("y") and isinstance(target, np.ndarray) and target.dtype.kind in "fc"):
            continue
        missing = np.isnan(target)
        # Each output has a weight of its own, or all share one.
        weight = arrays.get("sample_weight" + name.removeprefix("y"), arrays.get("sample_weight"))
        if isinstance(weight, (np.ndarray, Tensor)) and missing.any():
            counts = to_numpy(weight != 0) if isinstance(weight, Tensor) else weight != 0
            if counts.shape[-1] == 1 and counts.ndim > 1:
                counts = counts[..., 0]
            if counts.shape == missing.shape[: counts.ndim]:
                missing &= counts.reshape(counts.shape + (1,) * (missing.ndim - counts.ndim))
        if missing.any():
            raise missing_values(f"`{within}{name}`", missing)


def _starts_with_number(value: Any) -> bool:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return isinstance(value, (numbers.Number, np.bool_)) or (is_array(value) and np.ndim(value) == 0)


def is_nesting(value: Any) -> bool:
    """Whether `value` holds several arrays, rather than the rows of one."""
    if not isinstance(value, (list, tuple)) or not value:
        return _is_mapping(value)
    if value[0] is None:  # the target of an output that has no loss
        return is_nesting([item for item in value if item is not None])
    if isinstance(value, tuple) and isinstance(value[0], list):
        return True
    if not isinstance(value[0], (list, tuple)):
        return _is_mapping(value[0]) or (is_array(value[0]) and np.ndim(value[0]) > 0)
    return is_nesting(value[0]) or is_array(value[-1])


def _is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) and not is_scipy(value)  # SciPy's DOK format is a dict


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
