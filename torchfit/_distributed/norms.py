"""BatchNorm over the rows of all processes.

torch's SyncBatchNorm would replace the user's layers, runs on GPUs alone, and cannot leave out filler rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from torchfit._base.devices import widest_float
from torchfit._base.torch_internals import BATCH_NORM_BASE
from torchfit._distributed.group import processes


class Summed(torch.autograd.Function):
    """The sum over the processes. Each one's loss depends on it, so its gradient is a sum too."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, purpose: str) -> Tensor:
        ctx.purpose, total = purpose, own.clone()
        processes().sum_tensors(purpose, [total])
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Summed.apply(gradient, f"the gradient of {ctx.purpose}"), None


class _Synchronising(TorchFunctionMode):
    def __init__(self, name: str, counts: bool) -> None:
        super().__init__()
        self.purpose, self.counts = f"the statistics of the BatchNorm {name!r}", counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_training_norm = function is F.batch_norm and kwargs["training"]
        return (self._normalise if is_training_norm else function)(*args, **kwargs or {})

    def _normalise(self, given: Tensor, *running: Tensor | None, **settings: Any) -> Tensor:
        x, channels = given.to(torch.promote_types(given.dtype, torch.float32)), given.shape[1]
        axes, own = [0, *range(2, x.ndim)], x.numel() // channels * self.counts
        moments = torch.var_mean(x, axes, correction=0) if x.numel() else [x.sum(axes)] * 2
        variance, mean = (one.to(widest_float(x)) for one in moments)
        sums = Summed.apply(torch.cat([mean, variance + mean * mean, mean.new_ones(1)]) * own, self.purpose)
        if not self.counts:  # filler rows must send the others zeros, also in the user's `autograd.grad`
            sums = sums.where(sums.new_zeros((), dtype=torch.bool), sums.detach())
        count = sums[-1].detach()
        mean, square = (sums[:-1] / count).split(channels)
        variance = (square - mean * mean).clamp(min=0)
        with torch.no_grad():
            for kept, value in zip(running, (mean, variance * count / (count - 1).clamp(min=1)), strict=True):
                if kept is not None:  # through `data`, as torch's kernel does not count this write either
                    kept.data.lerp_(value.to(kept.dtype), settings["momentum"])
        weight, bias = settings["weight"], settings["bias"]
        scale = (variance + settings["eps"]).rsqrt() * (1 if weight is None else weight)
        shift, shape = (0 if bias is None else bias) - mean * scale, [channels] + [1] * (x.ndim - 2)
        return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape)).to(given.dtype)


class WholeNorms:
    """The BatchNorm layers of `modules`, but for those inside the user's own DDP, which stays as it is."""

    def __init__(self, modules: Iterable[nn.Module], counts: Callable[[], bool]) -> None:
        named = [pair for module in modules for pair in module.named_modules()]
        wrappers = (part for _, part in named if isinstance(part, DistributedDataParallel))
        left_alone = set(nn.ModuleList(wrappers).modules())
        self.names = names = {
            layer: name
            for name, layer in named
            if isinstance(layer, BATCH_NORM_BASE) and not (layer in left_alone or "forward" in vars(layer))
        }

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            with _Synchronising(names[layer], counts()) if layer in names else nullcontext():
                return type(layer).forward(layer, *args, **kwargs)

        self._forwards = {layer: MethodType(torch.compiler.disable(forward), layer) for layer in names}

    @contextmanager
    def synchronised(self) -> Iterator[None]:
        """It must span the backward pass too, in which checkpointing calls the layers again."""
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]
