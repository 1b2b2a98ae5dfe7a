"""Targets in any of their forms as one label for each row, which a stratified split needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchfit._base.contracts import TARGET_KEYS, Columns


def target_of(item: Any) -> Any:
    """The target of a sample or of a batch."""
    if isinstance(item, Columns):
        return item.y
    if isinstance(item, Mapping):
        return next((item[key] for key in TARGET_KEYS if key in item), None)
    if isinstance(item, (tuple, list)):
        return item[-1] if len(item) > 1 else None
    return getattr(item, "y", None)


def as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.double() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, list) and values and isinstance(values[0], Tensor):
        return np.array([as_numpy(value) for value in values])
    return np.asarray(values)


def _as_labels(targets: Any) -> np.ndarray | None:
    if targets is None or (isinstance(targets, list) and isinstance(targets[0], tuple)):
        return None  # there is none, or there are several outputs
    try:
        array = as_numpy(targets)
    except ValueError:  # rows of different lengths
        return None
    if array.dtype == object:
        return array.astype(str) if all(isinstance(item, str) for item in array.flat) else None
    if array.ndim > 0 and array.size == len(array):
        return array.reshape(-1)
    one_hot = array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()
    return array.argmax(1) if one_hot else None


def one_label_per_row(blocks: Iterable[Any] | None) -> np.ndarray | None:
    """Blocks of targets as one array, if each row has one value or is one-hot. Else it stops reading."""
    kept = []
    for block in blocks or ():
        if (labels := _as_labels(block)) is None:
            return None
        kept.append(labels)
    return np.concatenate(kept) if kept else None
