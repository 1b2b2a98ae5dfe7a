"""Tells torch's and torchvision's own objects, whose code is known, from those that the user has changed."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

_METHODS = (
    *("__getitem__", "__getitems__", "__iter__", "__call__"),
    *("forward", "transform", "get_params", "make_params"),
)


def is_stock(item: object, *kinds: type | None) -> bool:
    """Whether `item` is exactly one of `kinds`, with no method replaced."""
    kind = type(item)
    if kind not in kinds:
        return False
    own = getattr(item, "__dict__", {})
    patched = "__getitems__" in own or any(callable(getattr(kind, name, None)) for name in own)
    return not patched and all(_is_torchs(getattr(kind, name, None)) for name in _METHODS)


def _is_torchs(method: object) -> bool:
    # functools.wraps copies `__module__`, but not the globals. Built-in methods have neither.
    home = getattr(method, "__globals__", {}).get("__name__") or getattr(method, "__module__", None)
    return home is None or home.partition(".")[0] in ("torch", "torchvision")


def lists_rows(indices: Any) -> bool:
    """Whether `indices` is a plain sequence of row numbers, and not a mask, say, or a column of them."""
    if not is_stock(indices, range, list, tuple, np.ndarray, Tensor):
        return False
    first = indices[0] if len(indices) else 0
    return type(first.tolist() if hasattr(first, "tolist") else first) is int
