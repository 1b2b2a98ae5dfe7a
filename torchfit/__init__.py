"""Keras's compile, fit, evaluate and predict for any PyTorch module."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torchfit import callbacks, losses, metrics, optimizers
from torchfit._rng import set_random_seed
from torchfit.callbacks import Callback, History
from torchfit.errors import NonFiniteError
from torchfit.model import Model

if TYPE_CHECKING:
    from torchfit import sklearn as sklearn
    from torchfit.model_selection import cross_validate, split
    from torchfit.reports import compare

__all__ = [
    "Callback",
    "History",
    "Model",
    "NonFiniteError",
    "callbacks",
    "compare",
    "cross_validate",
    "losses",
    "metrics",
    "optimizers",
    "set_random_seed",
    "split",
]

# These stand on optional packages, so they load on first use.
_HOMES = {"compare": "reports", "cross_validate": "model_selection", "split": "model_selection"}


def __getattr__(name: str) -> Any:
    if name == "sklearn":
        return importlib.import_module("torchfit.sklearn")
    if name in _HOMES:
        return getattr(importlib.import_module(f"torchfit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'torchfit' has no attribute {name!r}")
