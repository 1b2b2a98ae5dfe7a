"""Quicker formulas for whole layers on the CPU. Each stands in for one of torch's functions.

A formula returns None for a call that it does not suit, and torch's own function then runs.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchfit._fast.gru import gru
from torchfit._fast.kernels import LARGE_PRODUCT
from torchfit._fast.torch_internals import onednn_product

Formulas = dict[Any, Callable[..., Any]]


def quicker_layers(module: nn.Module, formulas: Formulas) -> AbstractContextManager[Any]:
    """Call the module inside this."""
    # In eval mode this layer zeroes its padding, unless a function mode is on.
    minds = any(isinstance(part, nn.TransformerEncoder) and not part.training for part in module.modules())
    return nullcontext() if minds else _Substituting(formulas)


class _Substituting(TorchFunctionMode):
    def __init__(self, formulas: Formulas) -> None:
        super().__init__()
        self.formulas = formulas

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        formula, kwargs = self.formulas.get(function), kwargs or {}
        is_usual = formula and args and _is_plain(args[0]) and not torch.is_autocast_enabled("cpu")
        result = formula(*args, **kwargs) if formula and is_usual else None
        return function(*args, **kwargs) if result is None else result


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype is torch.float32 and not tensor.is_nested


def _linear(inputs: Tensor, weight: Any = None, bias: Any = None) -> Tensor | None:
    """Where `prefers_onednn`, and only without gradients. A recording has `kernels.py` for both passes."""
    if torch.is_grad_enabled() or not (_is_plain(weight) and weight.ndim == 2 and weight.is_contiguous()):
        return None
    fits = inputs.ndim > 1 and inputs.is_contiguous() and inputs.shape[-1] == weight.shape[1]
    fits &= bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous())
    gains = inputs.numel() * len(weight) >= LARGE_PRODUCT
    product = onednn_product() if fits and gains else None
    return product and product(inputs, weight.t(), bias)


FOR_RECORDINGS: Formulas = {torch.gru: gru}
FOR_PLAIN_CALLS: Formulas = {F.linear: _linear}
