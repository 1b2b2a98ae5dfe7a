"""Keeps the weights and gradients of the processes equal, and their random numbers apart."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from torchfit._base.rng import random_state, set_random_state
from torchfit._base.shards import is_shard
from torchfit._base.tree import tensors
from torchfit._base.weights import saved_tensors
from torchfit._distributed.group import processes

_NONE, _SPARSE, _DENSE = range(3)


def copy_weights(modules: Iterable[nn.Module]) -> None:
    """Give every process the first one's parameters and saved buffers."""
    saved = saved_tensors(nn.ModuleList(modules)).values()
    dense = [one for one in saved if not nn.parameter.is_lazy(one) and one.layout is torch.strided]
    dense = [one for one in dense if not is_shard(one)]
    processes().copy_tensors("the weights", dense)


@contextmanager
def same_weights(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Copy the first process's weights: now, and those of a lazy layer as soon as it has made them."""

    def copy_once(layer: nn.Module, args: Any) -> None:
        hooks[layer].remove()
        copy_weights([layer])

    copy_weights(modules)
    layers = nn.ModuleList(modules).modules()
    lazy: list[Any] = [layer for layer in layers if isinstance(layer, LazyModuleMixin)]
    with ExitStack() as stack:
        hooks = {layer: stack.enter_context(layer.register_forward_pre_hook(copy_once)) for layer in lazy}
        yield


def sum_gradients(parameters: Sequence[Tensor]) -> None:
    """Add up gradients that DDP cannot carry. A parameter that none of them has used keeps None."""
    group = processes()
    own = bytes(_NONE if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in parameters)
    dense, sparse = [], []
    for parameter, *kinds in zip(parameters, *group.gather("the gradients in use", own), strict=True):
        if max(kinds) == _SPARSE:
            sparse.append(parameter)
        elif max(kinds) == _DENSE:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = gradient
            dense.append(gradient)
    group.sum_tensors("the gradients", dense)
    if sparse:
        everyone = group.gather("the sparse gradients", [parameter.grad for parameter in sparse])
        for parameter, *parts in zip(sparse, *everyone, strict=True):
            first, *rest = (part.coalesce().to(parameter.device) for part in parts if part is not None)
            parameter.grad = sum(rest, first).coalesce()


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Give each process its own dropout masks. Afterwards all have the first one's random state."""
    group = processes()

    def follow_first() -> dict[str, Any]:
        state = group.from_first("the random state", lambda: random_state(device))
        set_random_state(state, device)
        return state

    torch_states = b"".join(state.numpy().tobytes() for state in tensors(follow_first()))
    if not group.is_first:  # the first process keeps its state, so it shuffles as a single one would
        torch.manual_seed(zlib.crc32(torch_states) + group.rank)
    yield
    follow_first()
