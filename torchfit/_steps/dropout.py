"""Dropout in a prediction. All else stays in eval mode, so no statistics move and no output is added."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from torchfit._base.contracts import RawBatch, Step, StepOutput
from torchfit._base.devices import random_state_of
from torchfit._base.tree import tensors

# Layers whose mode decides on dropout alone. The transformer's would take a kernel that has none.
_LAYERS = re.compile(r"Drop|StochasticDepth|Attention|^RNNBase$|^Transformer(En|De)coderLayer$")
_FUNCTIONS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}


class _Forcing(TorchFunctionMode):
    """For a `forward` that calls `F.dropout(x, training=self.training)`."""

    was_needed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _FUNCTIONS and not kwargs["training"]:
            self.was_needed, kwargs = True, kwargs | {"training": True}
        return function(*args, **kwargs or {})


class WithDropout:
    """Make it in eval mode, whose end puts the layers' modes back."""

    def __init__(self, step: Step, modules: Sequence[nn.Module], device: torch.device) -> None:
        self.step, self.device, self.forcing, self.is_first = step, device, _Forcing(), True
        for layer in nn.ModuleList(modules).modules():
            if any(_LAYERS.search(kind.__name__) for kind in type(layer).__mro__):
                layer.training = True

    def __call__(self, raw: RawBatch) -> StepOutput:
        if not (self.is_first or self.forcing.was_needed):
            return self.step(raw)
        before = self._random_state() if self.is_first else []
        with self.forcing:
            output = self.step(raw)
        if self.is_first and all(map(torch.equal, before, self._random_state())):
            raise ValueError(
                "`dropout=True` would change nothing: the module ran no dropout with a rate above 0."
            )
        self.is_first = False
        return output

    def _random_state(self) -> list[torch.Tensor]:
        return tensors([torch.get_rng_state(), random_state_of(self.device)])
