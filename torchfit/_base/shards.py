"""Tensors of which each process holds a part, as FSDP2 makes them. Other values pass through unchanged."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.replicas import replicas
from torchfit._base.torch_internals import unwrap
from torchfit._base.tree import map_tensors

STAND_IN = "_torchfit_forward"  # a module has this attribute while `as_forward` runs


def is_shard(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(type(value), "full_tensor")


def is_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` has been called on this very module."""
    return hasattr(type(unwrap(module)), "set_reshard_after_backward")


def class_name(layer: nn.Module) -> str:
    """`fully_shard` gives a layer a class of its own making. This is the name from before."""
    return type(layer).__name__.removeprefix("FSDP" if is_sharded(layer) else "")


def reshard(module: nn.Module) -> None:
    """A forward pass leaves some whole weights in the module, for the backward pass. Put the shards back."""
    for part in module.modules() if is_sharded(module) else ():
        if is_sharded(part):
            unwrap(part).reshard()  # type: ignore[operator]


def as_forward(module: nn.Module, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call `method` with the whole weights that FSDP2 gives to `forward`."""
    if not is_sharded(module):
        return method(*arguments)
    from torch.distributed.fsdp import register_fsdp_forward_method

    vars(module)[STAND_IN] = method
    try:
        register_fsdp_forward_method(module, STAND_IN)
        return getattr(module, STAND_IN)(*arguments)
    finally:
        del vars(module)[STAND_IN]
        if not torch.is_grad_enabled():
            reshard(module)


def together_if_sharded(module: nn.Module, purpose: str) -> AbstractContextManager[None]:
    """For a call that needs the other processes only for their shards."""
    return replicas().together(purpose) if is_sharded(module) else nullcontext()


def recover(module: Any) -> None:
    """FSDP2 remembers where a pass broke off, and would leave gradients out of the next one."""
    with suppress(AttributeError):  # no pass has begun yet, or this release of torch cannot
        module.reset_iter_state()


def own_part(tensor: Any) -> Tensor:
    if not is_shard(tensor):
        return tensor
    with torch.no_grad():  # which gives the shard itself, and takes a tenth of the time
        return tensor.to_local()


def copies_of(tensor: Any) -> int:
    """How many processes hold each shard, or 0 for a whole tensor."""
    return tensor.device_mesh.size() // tensor.device_mesh.shape[-1] if is_shard(tensor) else 0


def check_all_present(processes: int) -> None:
    if replicas().count < processes:
        raise RuntimeError(
            "A sharded module needs all processes, so a callback with `first_process_only` cannot run it or "
            "read its weights. Let that callback run on every process."
        )


def whole(tensor: Any) -> Tensor:
    """All processes must call it together."""
    if not is_shard(tensor):
        return tensor
    check_all_present(tensor.device_mesh.size())
    replicas().anyone("joining shards", False)  # a process that has failed says so here
    return tensor.full_tensor()


def shards_in_the_loss(method: str) -> RuntimeError:
    return RuntimeError(
        f"`{method}` computes its loss from sharded weights, outside the module's `forward`. Move that part "
        "to compile(penalty=...)."
    )


def explain(error: Exception) -> RuntimeError | None:
    """Our words for torch's errors about a shard that was taken for a whole weight."""
    signs = "got mixed torch.Tensor and DTensor", "running forward through the root module first"
    if not any(sign in str(error) for sign in signs):
        return None
    return RuntimeError(
        "A sharded weight was used outside the `forward` of its block, where it is not whole. Call the "
        "module, not one of its layers or other methods. If `forward` reads a block's weights, choose the "
        "blocks yourself with `fully_shard`."
    )


def whole_number(value: Any) -> Any:
    """A number that was computed from shards, for a loss that each process weighs in its own way."""
    if not is_shard(value):
        return value
    number = whole(value)
    if number.requires_grad:  # each process has other shards, which must all get the same weight
        number.register_hook(lambda own: torch.stack(replicas().gather("a penalty's weight", own)).mean(0))
    return number


def whole_on_first(state: Any) -> Any:
    """`state` for a file. The first process gets each sharded tensor whole, and the others a stand-in."""
    joined: dict[int, Tensor] = {}  # tied weights stay one tensor

    def join(tensor: Tensor) -> Tensor:
        if not is_shard(tensor):
            return tensor
        # An empty shard has no address, so the first process, whose shards are the largest, tells the ties.
        key = replicas().from_first("the tied weights", own_part(tensor).data_ptr) or id(tensor)
        if key not in joined:
            full = whole(tensor.detach())
            joined[key] = (
                full.cpu() if replicas().is_first else torch.zeros(1, dtype=full.dtype, device="cpu")
            )
        return joined[key]

    return map_tensors(join, state)


def placed_like(value: Any, weight: Any) -> Any:
    """`value`, divided as `weight` is if it has its shape. A whole one must be equal on all processes."""
    if not (is_shard(weight) and isinstance(value, Tensor) and value.shape == weight.shape):
        return value
    if is_shard(value):
        return value.redistribute(weight.device_mesh, weight.placements)  # type: ignore[attr-defined]
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.detach(), weight.device_mesh, weight.placements, src_data_rank=None)


def placed_in(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a state dict, divided as the module's weights are. It keeps the layers' versions."""
    held, placed = module.state_dict(), copy.copy(state)
    placed.update({key: placed_like(value, held.get(key)) for key, value in state.items()})
    return placed


def shard_state(optimizer: torch.optim.Optimizer) -> None:
    """Divide a state that has been loaded whole."""
    for weight, held in optimizer.state.items():
        if is_shard(weight):
            held.update({name: placed_like(value, weight) for name, value in held.items() if name != "step"})
