"""Recording a call without a trace, in the best memory layout that works for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._capture.channels_last import ChannelsLast
from torchfit._capture.recorder import NotCapturable, Recorder
from torchfit._private import observe_operators
from torchfit._rng import preserved_random_state
from torchfit._tree import map_tensors, tensors

# Past this many bytes of results in one step, the kernels' own time leaves little to gain.
_BUDGETS = {"cpu": 256 << 20, "cuda": 2 << 30}
_LARGEST_REUSED_BLOCK = (32 << 20) - (64 << 10)


@contextmanager
def no_trace(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back all that a call of a pure module can change: its buffers and the random state."""
    buffers = [one for one in module.buffers() if module.training and one.layout is torch.strided]
    saved = [(one, one.clone()) for one in buffers if 0 not in one.stride()]  # expanded ones cannot change
    try:
        with preserved_random_state(device):
            yield
    finally:
        with torch.no_grad():
            for buffer, value in saved:
                buffer.copy_(value)


def record(
    call: Callable[[Any, Recorder], Any], example: Any, module: nn.Module, device: torch.device
) -> tuple[Recorder, Any, Sequence[Tensor]]:
    """The recording of `call` on a copy of `example`, what it returned, and the tensors of that copy."""

    def attempt(channels_last: bool) -> tuple[Recorder, Any, Sequence[Tensor]]:
        copy = map_tensors(lambda tensor: tensor.to(device, copy=True), example)
        recorder = Recorder(tensors(copy), module.buffers(), _BUDGETS[device.type])
        with (
            no_trace(module, device),
            observe_operators(ChannelsLast(recorder) if channels_last else recorder),
        ):
            return recorder, call(copy, recorder), tensors(copy)

    if prefers_channels_last(module, device) and all(one.is_contiguous() for one in tensors(example)):
        # Once glibc has freed a block this large, it keeps activations for reuse instead of mapping and
        # page-faulting them anew at each step. The block is never touched, so it costs no memory.
        torch.empty(_LARGEST_REUSED_BLOCK, dtype=torch.uint8, device=device)
        with suppress(NotCapturable, RuntimeError):
            fast = attempt(channels_last=True)
            exposed = fast[0].writes or fast[0].effects
            if not exposed or fast[0].effects == attempt(channels_last=False)[0].effects:
                return fast
    return attempt(channels_last=False)


def prefers_channels_last(module: nn.Module, device: torch.device) -> bool:
    weights = [part.weight for part in module.modules() if isinstance(part, nn.Conv2d)]
    return device.type == "cpu" and bool(weights) and all(weight.is_contiguous() for weight in weights)


def form_of(inputs: Sequence[Any]) -> list[Any]:
    """What a replay relies on to be the same in each batch."""
    return [(one.shape, one.stride(), one.dtype) if type(one) is Tensor else one for one in inputs]
