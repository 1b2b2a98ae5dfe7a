"""The labels of pandas and Polars objects. Values are read by position, so their labels must agree."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from torchfit.errors import warn

ColumnNames = dict[str, list[str]]  # by argument, as training saw them


@lru_cache
def _library(kind: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return next(iter(packages & {"pandas", "polars"}), None) if hasattr(kind, "__array__") else None


def library(value: object) -> str | None:
    """Which of "pandas" and "polars" made this frame or series. It imports neither."""
    return _library(type(value))  # type: ignore[arg-type]


def in_known_order(value: Any, name: str, columns: ColumnNames | None, training: bool) -> Any:
    """A frame with its columns in the order in which training saw them. Training may bring new ones."""
    if columns is None or not library(value):
        return value
    known = columns.get(name, [])
    if _is_row_of(value, known):
        value = value.to_frame().T.infer_objects()
    if len(value.shape) != 2:
        return value
    labels = list(value.columns)
    names = list(map(str, labels))
    if names == known:
        return value
    if sorted(names) == sorted(known):
        if repeated := [column for column, count in Counter(names).items() if count > 1]:
            raise ValueError(
                f"The columns of `{name}` are in another order than training saw, and cannot be matched by "
                f"name, since {repeated[:10]} occur more than once. Give each column a name of its own, or "
                "put them in training's order."
            )
        by_name = dict(zip(names, labels, strict=True))
        return value[[by_name[column] for column in known]]
    if training:
        columns[name] = names
    elif _share_a_name(names, known):
        lacking, new = sorted(Counter(known) - Counter(names)), sorted(Counter(names) - Counter(known))
        raise ValueError(
            f"`{name}` has other columns than training saw: it lacks {lacking[:10]} and adds {new[:10]}. "
            f"Give it each of training's columns once, or pass {name}.to_numpy() to read them by position."
        )
    return value


def _is_row_of(value: Any, known: list[str]) -> bool:
    """Whether `value` is a Series that is labelled by training's columns, as `frame.iloc[0]` is."""
    labels = getattr(value, "index", None) if known and library(value) == "pandas" else None
    if labels is None or value.ndim != 1 or labels.dtype.kind in "iu":  # numbers are likelier to label rows
        return False
    return _share_a_name(list(map(str, labels)), known)


def _share_a_name(names: list[str], known: list[str]) -> bool:
    """Whether some column has the same name in both. Columns that are numbered 0, 1, 2... have none."""
    are_numbered = any(side == list(map(str, range(len(side)))) for side in (names, known))
    return not are_numbered and not set(names).isdisjoint(known)


def check_names(names: ColumnNames, columns: ColumnNames, training: bool) -> None:
    """`in_known_order` for frames that have already been read, and can no longer be put in order."""
    for name, own in names.items():
        known = columns.get(name, [])
        is_shuffled = own != known and sorted(own) == sorted(known)
        if training and not is_shuffled:
            columns[name] = own
        elif is_shuffled or (own != known and _share_a_name(own, known)):
            raise ValueError(
                f"These rows of `{name}` have the columns {own[:10]}, but training saw {known[:10]}. "
                "Select training's columns, in its order, before you split the frame."
            )


def check_labels_beside(x: Any, y: Any, **values: Any) -> None:
    """`check_row_labels` for values that describe the rows of `x` and `y`, such as their groups."""
    for name, data in (("x", x), ("y", y)):
        parts = data.values() if isinstance(data, dict) else data if type(data) in (tuple, list) else [data]
        if (first := next(filter(lambda part: library(part) == "pandas", parts), None)) is not None:
            return check_row_labels({name: first, **values})
    return check_row_labels(values)


def check_row_labels(arrays: dict[str, Any]) -> None:
    """Refuse pandas objects whose indexes hold the same labels in different orders."""
    indexes = {
        name: value.index
        for name, value in arrays.items()
        if library(value) == "pandas" and hasattr(value, "index")
    }
    for (name, index), (other_name, other) in combinations(indexes.items(), 2):
        if index.nlevels != other.nlevels or index.equals(other):
            continue
        if not (index.isin(other).all() and other.isin(index).all()):
            continue
        message = (
            f"`{name}` and `{other_name}` have the same index labels in different orders "
            f"({index[:3].tolist()}... and {other[:3].tolist()}...), but rows are paired by position. "
            f"To pair them by label, pass {other_name}.loc[{name}.index]; "
            f"if the positions are right, pass {other_name}.to_numpy()."
        )
        # An index of 0, 1, 2... may have been reset after the shuffle, and then the positions are right.
        if not any(np.array_equal(one, np.arange(len(one))) for one in (index, other)):
            raise ValueError(message)
        warn(message)
