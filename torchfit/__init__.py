"""Keras's compile, fit, evaluate and predict for any PyTorch module."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from torchfit import callbacks, losses, metrics, optimizers
from torchfit._base.rng import set_random_seed
from torchfit.callbacks import Callback, History
from torchfit.errors import NonFiniteError
from torchfit.model import Model

__all__ = [
    "Callback",
    "History",
    "Model",
    "NonFiniteError",
    "callbacks",
    "compare",
    "cross_validate",
    "from_keras",
    "losses",
    "metrics",
    "optimizers",
    "set_random_seed",
    "split",
]

# These stand on optional packages, so they load on first use.
if TYPE_CHECKING:
    from torchfit import data as data
    from torchfit import model_selection as model_selection
    from torchfit import reports as reports
    from torchfit import sklearn as sklearn
    from torchfit import tuning as tuning
    from torchfit._convert import from_keras
    from torchfit.model_selection import cross_validate, split
    from torchfit.reports import compare
else:  # a type checker that saw `__getattr__` would accept any misspelt name
    _HOMES = {
        "compare": "reports",
        "cross_validate": "model_selection",
        "from_keras": "_convert",
        "split": "model_selection",
    }

    def __getattr__(name: str) -> object:
        if name in ("data", "model_selection", "reports", "sklearn", "tuning"):
            return importlib.import_module(f"torchfit.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"torchfit.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'torchfit' has no attribute {name!r}")
