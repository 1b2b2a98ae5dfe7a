"""Tables that are split before they are encoded, so that they may still hold text and missing values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from torchfit._base.contracts import TARGET_KEYS
from torchfit._data.arrays import no_rows
from torchfit._data.frames import check_row_labels, library
from torchfit._data.kinds import Unencoded
from torchfit._data.labels import as_numpy, one_label_per_row
from torchfit._data.numeric import is_array, is_listed
from torchfit.errors import unknown_name
from torchfit.model_selection._rows import ArrayRows, as_dataset, part_of, read_labels, rows_of


@dataclass(frozen=True, eq=False, repr=False)
class RawRows(Unencoded):
    """Some rows of a table as they are. A sample is a row, or `(row, target)`; a frame's row is a dict."""

    whole: tuple[Any, Any]
    rows: np.ndarray | range

    @cached_property
    def indices(self) -> list[int]:
        return np.asarray(self.rows).tolist()

    @property
    def x(self) -> Any:
        return rows_of(self.whole[0], self.rows)

    @property
    def y(self) -> Any:
        return rows_of(self.whole[1], self.rows)

    def labels(self) -> np.ndarray | None:
        """Each row's target, from `y` or a column such as "label". A missing one is a class of its own."""
        x, y = self.whole
        if y is None:
            y = next((x[key] for key in TARGET_KEYS if key in getattr(x, "columns", ())), None)
        if y is None:
            return None
        values = as_numpy(rows_of(y, self.rows))
        if values.dtype == object:
            names = list(map(str, values.flat))
            if 2 * len(set(names)) > len(names):  # such as sentences, which would fill the memory as an array
                return None
            values = np.reshape(names, values.shape)
        return one_label_per_row([values])

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} rows that are not encoded yet: see its .x and .y>"

    def __getitem__(self, index: int) -> Any:
        x, y = (_row_of(table, self.indices[index]) for table in self.whole)
        return x if self.whole[1] is None else (x, y)


def _row_of(table: Any, row: int) -> Any:
    is_pandas = library(table) == "pandas"
    if hasattr(table, "columns"):
        return table.take([row]).to_dict("records")[0] if is_pandas else table.row(row, named=True)
    return None if table is None else table.iloc[row] if is_pandas else table[row]


def _starts_with_text(table: Any) -> bool:
    is_vector = isinstance(table, list) or (isinstance(table, np.ndarray) and table.ndim == 1)
    if not (library(table) or is_vector) or not len(table):
        return False
    first = _row_of(table, 0)
    cells = first.values() if hasattr(table, "columns") else [first]
    return any(isinstance(cell, str) for cell in cells)


def rows_to_split(x: Any, y: Any) -> Any:
    """A Dataset that `fit` takes, if the rows are numbers, and else one that only picks them."""
    # Text is not tried as numbers, since NumPy would pad every cell to the length of the longest.
    if not _starts_with_text(x):
        try:
            dataset = as_dataset(x, y)
            return (
                replace(dataset, whole=(x, y)) if library(x) and isinstance(dataset, ArrayRows) else dataset
            )
        except ValueError:
            if not library(x):
                raise
    if not len(x):
        raise no_rows("x")
    if y is not None and not ((is_array(y) or is_listed(y)) and len(y) == len(x)):
        raise ValueError(f"`y` must be one array with a target for each of the {len(x)} rows of `x`.")
    check_row_labels({"x": x, "y": y})
    return RawRows((x, y), range(len(x)))


def labels_of(dataset: Any) -> np.ndarray | None:
    return dataset.labels() if isinstance(dataset, RawRows) else read_labels(dataset)


def picked(dataset: Any, rows: np.ndarray) -> Any:
    if not isinstance(dataset, RawRows):
        return part_of(dataset, rows)
    return RawRows((dataset.x, dataset.y), rows)


def column_or_itself(x: Any, value: Any, argument: str) -> Any:
    """The column of the frame `x`, if `value` is text."""
    if not (isinstance(value, str) and library(x) and hasattr(x, "columns")):
        return value
    if value not in x.columns:
        raise unknown_name(f"column in `{argument}`:", value, map(str, x.columns))
    return x[value]
