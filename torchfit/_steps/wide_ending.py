"""A final sigmoid or softmax under mixed precision, which must be computed in float32.

In bfloat16 the sigmoid of 7 is exactly 1. A confident mistake would then have no gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ENDINGS = {
    torch.sigmoid,
    Tensor.sigmoid,
    F.sigmoid,
    torch.special.expit,
    torch.softmax,
    Tensor.softmax,
    F.softmax,
}


class WideEndings(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _ENDINGS and args and args[0].itemsize < 4:
            args = (args[0].float(), *args[1:])
        return function(*args, **(kwargs or {}))
