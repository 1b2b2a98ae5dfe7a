"""Hugging Face's data sets, whose rows are dicts of plain Python values until a format is set."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from torchfit._data.memory import to_tensor
from torchfit._data.numeric import is_array


def is_hugging_face(value: object) -> bool:
    """Whether `value` comes from the package `datasets`, which is not imported for this."""
    return any(base.__module__.startswith("datasets.") for base in type(value).__mro__)


def refuse_splits(value: object, argument: str) -> None:
    if isinstance(value, Mapping) and is_hugging_face(value):
        raise TypeError(
            f"`{argument}` is a {type(value).__name__} of the splits {list(value)}. "
            f"Pass one of them, as in data[{next(iter(value), 'train')!r}]."
        )


def collate_rows(rows: list[Any]) -> Any:
    """Unlike torch's own, which would turn a list of tokens into a list with a tensor for each position."""
    if not isinstance(rows[0], Mapping):
        return default_collate(rows)
    return {name: _collate_column(name, [row[name] for row in rows]) for name in rows[0]}


def _collate_column(name: str, values: list[Any]) -> Any:
    example = next((leaf for leaf in map(_first_leaf, values) if leaf is not None), None)
    if all(isinstance(value, Mapping) for value in values):
        return {key: _collate_column(f"{name}.{key}", [one[key] for one in values]) for key in values[0]}
    is_image = hasattr(example, "getbands")
    if not (
        is_image or isinstance(example, (numbers.Number, np.number, np.bool_)) or _holds_numbers(example)
    ):
        return values  # text and the like, which a module may use or ignore
    if any(value is None for value in values):
        raise _missing(name)
    if is_image:  # with its channels first, as the format "torch" has it
        values = [np.moveaxis(np.atleast_3d(image), 2, 0) for image in values]
    if not isinstance(values[0], (list, np.ndarray, numbers.Number)):
        if len({value.shape for value in values}) > 1:
            raise _ragged(name)
        return default_collate(values)
    try:
        array = np.array(values)
    except ValueError:
        raise _ragged(name) from None
    if array.dtype == object:
        raise _missing(name)
    return to_tensor(array)


def _first_leaf(value: Any) -> Any:
    while isinstance(value, list):
        value = value[0] if value else None
    return value


def _holds_numbers(value: Any) -> bool:
    return is_array(value) and getattr(value.dtype, "kind", "f") in "biufc"  # torch's dtypes have no kind


def _missing(name: str) -> ValueError:
    return ValueError(
        f"The column {name!r} of the data set has missing values. Drop those rows with `filter`, or the "
        "column with `remove_columns`."
    )


def _ragged(name: str) -> ValueError:
    # The right padding depends on the tokenizer and the task, and a wrong one would pass unnoticed.
    return ValueError(
        f"The rows of the column {name!r} of the data set have different lengths or shapes. Pad them: pass "
        "collate_fn=DataCollatorWithPadding(tokenizer) to this call, or tokenize with "
        "padding='max_length'. Drop an unused column with `remove_columns`."
    )
