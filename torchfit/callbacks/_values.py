"""Logged values, which may be of any type, in the forms that callbacks need."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch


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
