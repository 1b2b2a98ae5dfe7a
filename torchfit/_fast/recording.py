"""Records a call without a trace, in the best memory layout that works for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfit._base.devices import is_host
from torchfit._base.torch_internals import observe_operators
from torchfit._base.tree import map_tensors, tensors
from torchfit._base.undo import moving_statistics, no_trace
from torchfit._fast.branches import takes_same_branches
from torchfit._fast.channels_last import ChannelsLast
from torchfit._fast.folding import CopiedWeights, fold_convolutions
from torchfit._fast.kernels import choose_kernels
from torchfit._fast.pooling import lighten_unpooling, pool_before_relu
from torchfit._fast.program import Program, Refusal
from torchfit._fast.recorder import Recorder

_LARGEST_REUSED_BLOCK = (32 << 20) - (64 << 10)


class Recorded(NamedTuple):
    program: Program
    returned: Any  # by the call that was recorded
    copied: CopiedWeights  # whose later changes it would miss
    suits: Callable[..., bool] | None  # if the call has branched: whether other inputs take the same way


def record(
    call: Callable[[Any, Recorder], Any],
    example: Any,
    module: nn.Module,
    device: torch.device,
    *,
    may_branch: bool = False,
    trained: Sequence[Tensor] = (),
) -> Recorded:
    """Record `call` on a copy of `example`, and tune the program.

    Only a module in train mode may change in the call. The weights in `trained` change between two replays.
    """
    if torch.is_autocast_enabled(device.type):
        # It would also cast what the module exempts, and the gradients.
        raise Refusal("it runs inside `torch.autocast`")

    def attempt(channels_last: bool) -> tuple[Recorder, Any]:
        copy = map_tensors(lambda tensor: tensor.to(device, copy=True), example)
        if form_of(tensors(copy)) != form_of(tensors(example)):
            raise Refusal("the batch has an unusual memory layout")
        recorder = Recorder(tensors(copy), module.buffers() if module.training else (), may_branch=may_branch)
        observer = (
            ChannelsLast(recorder, trained=set(map(recorder.memory_of, trained)))
            if channels_last
            else recorder
        )
        with no_trace(module, device, is_observed=True), observe_operators(observer):
            return recorder, call(copy, recorder)

    def best_attempt() -> tuple[Recorder, Any]:
        if prefers_channels_last(module, device) and all(one.is_contiguous() for one in tensors(example)):
            with suppress(Refusal, RuntimeError):
                fast = attempt(channels_last=True)
                exposed = fast[0].writes or fast[0].effects
                if not exposed or fast[0].effects == attempt(channels_last=False)[0].effects:
                    return fast
        return attempt(channels_last=False)

    # Once glibc has freed a block this large, it keeps activations for reuse instead of mapping and
    # page-faulting them anew at each step. The block is never touched, so it costs no memory.
    torch.empty(_LARGEST_REUSED_BLOCK, dtype=torch.uint8, device="cpu")
    recorder, returned = best_attempt()
    program = recorder.program(returned)
    suits = takes_same_branches(program, recorder.answers) if recorder.answers else None
    pool_before_relu(program)
    lighten_unpooling(program)
    choose_kernels(program)
    changing = [*trained, *moving_statistics(module)] if module.training else []
    copied = fold_convolutions(program, set(map(recorder.memory_of, changing)))
    return Recorded(program, returned, copied, suits)


def weights_of(module: nn.Module, kind: type[nn.Module]) -> list[Tensor]:
    """Not through `.weight`, which may be missing, lazy or computed by the user's code."""
    layers = [part for part in module.modules() if isinstance(part, kind)]
    return [one for layer in layers for one in layer.parameters(False) if not nn.parameter.is_lazy(one)]


def prefers_channels_last(module: nn.Module, device: torch.device) -> bool:
    weights = weights_of(module, nn.Conv2d)
    return is_host(device) and bool(weights) and all(weight.is_contiguous() for weight in weights)


def form_of(inputs: Sequence[Any]) -> list[Any]:
    """What a replay relies on to be the same in each batch."""
    return [(one.shape, one.stride(), one.dtype) if type(one) is Tensor else one for one in inputs]
