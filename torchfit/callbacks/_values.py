"""Logged values, which may be anything, and arguments, in the forms that callbacks need."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchfit.errors import check_count, unknown_name


def check_frequency(argument: str, value: Any, *names: str) -> None:
    """Refuse anything but one of `names` or a number of batches."""
    if value is not None and not isinstance(value, str):
        check_count(argument, value)
    elif value not in names:
        raise unknown_name(f"`{argument}`", value, names)


def on_host(value: Any) -> Any:
    """A Python number for a scalar and a NumPy copy of a longer tensor or array. Anything else is kept."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return np.array(value.tolist()) if value.ndim else value.item()
    return value


def as_number(value: Any) -> float | None:
    """The value as a float, or None unless it is one real number."""
    value = on_host(value)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, (int, float)) else None
