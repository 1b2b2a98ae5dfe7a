"""A module whose weights, gradients and optimizer state FSDP2 divides among the processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchfit._base.devices import abilities, is_host
from torchfit._base.shards import STAND_IN, check_all_present, is_shard, is_sharded, reshard
from torchfit._base.torch_internals import may_be_view, unwrap
from torchfit._base.tree import map_tensors
from torchfit._distributed import transport
from torchfit._distributed.graph import Graph
from torchfit._distributed.group import processes
from torchfit._distributed.script import Exchange
from torchfit._distributed.state import copy_weights
from torchfit._engine.setup import Setup
from torchfit._update.binding import needs_closure

_LEAST_WEIGHTS = 1 << 16  # a smaller block travels with the one around it, since each costs a few messages
_WHOLE_WEIGHTS = ("Adafactor", "LBFGS", "Muon", "Rprop", "SparseAdam")  # these cannot work on a shard
# Later releases of torch have renamed these.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _refuse(what: str, advice: str) -> ValueError:
    return ValueError(f"A sharded module cannot have {what}. {advice}")


def _blocks(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost layers that are listed with others of their kind. Experts inside one stay with it."""
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    kinds = Counter(map(type, module.children()))
    for name, child in module.named_children():
        is_called = not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        is_stage = isinstance(child, nn.Sequential) and len(child) > 1 == len(set(map(type, child)))
        if not (is_list and is_called and kinds[type(child)] > 1) or is_stage:
            yield from ((f"{name}.{path}", block) for path, block in _blocks(child))
        elif sum(one.numel() for one in child.parameters()) >= _LEAST_WEIGHTS:
            yield name, child


def shard_module(module: nn.Module, device: torch.device) -> None:
    """Shard each repeated block, and then the rest. All start from the first process's weights."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if unwrap(module) is not module:
        raise _refuse(f"the wrapper {type(module).__name__}", "Pass the module itself.")
    for name, weight in module.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise _refuse(f"the lazy weight {name!r}", "Run the module once first.")
        if weight.is_meta:
            raise _refuse(f"{name!r} on the meta device", "Call `fully_shard` and initialise it yourself.")
        if not weight.ndim:
            raise _refuse(f"the scalar weight {name!r}", "Give it the shape (1,).")
    if not (
        is_host(device) or (abilities(device).collectives and processes().is_direct(frozenset([device])))
    ):
        raise _refuse(f"its shards on {device}", "Each process needs a GPU of its own, or the CPU.")
    copy_weights([module])
    mesh, everywhere = init_device_mesh(device.type, (processes().count,)), _uses(module)
    for _, block in list(_blocks(module)):
        if all(everywhere[weight] == count for weight, count in _uses(block).items()):  # no tie leads outside
            fully_shard(block, mesh=mesh)
    fully_shard(module, mesh=mesh)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


class _Guarded:
    """One of FSDP2's collectives, which all processes must have reached for the same block.

    Without this, one that has failed would be waited for, and one that skips a block would mix up weights.
    """

    def __init__(self, collective: Callable[..., Any], purpose: str) -> None:
        self.collective, self.purpose = collective, purpose

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **settings: Any) -> Any:
        check_all_present(processes().count)
        purpose = f"{self.purpose} ({input_tensor.numel()} values of {input_tensor.dtype})"
        kind: Any = {"dtype": input_tensor.dtype, "device": input_tensor.device}
        shapes, waiting = (output_tensor.shape, input_tensor.shape), settings | {"async_op": False}

        def blank() -> None:
            self.collective(*(torch.zeros(shape, **kind) for shape in shapes), **waiting)

        processes().script.admit(Exchange(purpose, blank), processes().roll_call)
        return self.collective(output_tensor, input_tensor, **settings)


def _all_gather(output: Tensor, given: Tensor, *, group: Any, async_op: bool = False) -> Any:
    if not transport.is_small(output):
        return _ALL_GATHER(output, given, group=group, async_op=async_op)
    parts = torch.zeros_like(output).view(group.size(), -1)
    parts[group.rank()] = given
    transport.sum_in_rounds(parts.view(torch.uint8), group)  # as bytes, which keeps every bit
    output.copy_(parts.view(-1))
    return None


def _reduce_scatter(output: Tensor, given: Tensor, *, group: Any, op: Any, async_op: bool = False) -> Any:
    if not (given.is_cpu and op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)):
        return _REDUCE_SCATTER(output, given, group=group, op=op, async_op=async_op)
    if transport.is_small(given):
        output.copy_(transport.sum_in_rounds(given, group).view(group.size(), -1)[group.rank()])
    else:  # gloo's own would sum all shards on all processes, which is twice the traffic
        dist.all_to_all_single(parts := torch.empty_like(given), given, group=group)
        torch.sum(parts.view(group.size(), -1), 0, out=output)
    output /= group.size() if op == dist.ReduceOp.AVG else 1
    return None


def adopt_sharded(module: nn.Module) -> None:
    """Check a module that `fully_shard` has been called on, and guard its exchanges."""
    if not is_sharded(module):
        raise _refuse("a root that is not sharded", "Call `fully_shard` on the whole module too, last.")
    reshard(module)
    for name, weight in module.named_parameters():
        shard: Any = weight
        is_plain = is_shard(shard) and shard.device_mesh.size() == processes().count
        if not (is_plain and all(one.is_replicate() for one in shard.placements[:-1])):
            raise _refuse(f"{name!r} outside FSDP2's own mesh", "Each process takes its own rows of a batch.")
    for name, part in unwrap(module).named_modules():
        if is_sharded(part):
            unit: Any = unwrap(part)
            block = repr(name) if name else "the module"
            unit.set_custom_all_gather(_Guarded(_all_gather, f"the weights of {block}"))
            unit.set_custom_reduce_scatter(_Guarded(_reduce_scatter, f"the gradients of {block}"))
            unit.register_forward_hook(_without_views, prepend=True)
    unwrap(module).register_forward_hook(_reshard_unless_training)
    processes().sharded.add(unwrap(module))


def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP2 hooks each output. A view loses that hook if it is written to, as by ReLU(inplace=True)."""
    return map_tensors(lambda one: one.clone() if one.requires_grad and may_be_view(one) else one, output)


def _reshard_unless_training(module: Any, args: Any, output: Any) -> None:
    if not (torch.is_grad_enabled() or STAND_IN in vars(module)):
        module.reshard()


def check_shardable(setup: Setup) -> None:
    """Refuse, as the model is compiled, what needs whole weights."""
    reshard(setup.module)
    has_weights = next(setup.module.parameters(), None) is not None
    optimizer: Any = has_weights and setup.compiled.optimization.optimizer
    if optimizer and (needs_closure(optimizer) or type(optimizer).__name__ in _WHOLE_WEIGHTS):
        raise _refuse(
            f"the optimizer {type(optimizer).__name__}", "It needs whole weights. Take Adam or SGD."
        )
    for name, layer in setup.module.named_modules():
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and (layer.sparse or layer.max_norm):
            raise _refuse(f"`sparse` or `max_norm` in the embedding {name!r}", "Drop that setting.")
    if any(one.requires_grad for one in nn.ModuleList(setup.loss_modules).parameters()):
        raise _refuse("a loss with trainable parameters", "Move them into the module.")


class Sharded:
    """Takes the place of `Replicated`. FSDP2 averages the gradients in every backward pass."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._units: list[Any] = [unwrap(part) for part in module.modules() if is_sharded(part)]
        self._whole: dict[str, Tensor] = {}  # what stands for each shard in a forward pass
        self._hooks: dict[int, Any] = {}
        self._unseen = set(range(len(self._units)))

    def before_forward(self, *, ends_step: bool) -> None:
        processes().roll_call("a forward pass")
        if 0 in self._unseen:  # the root, whose hooks a method that stands in for `forward` does not call
            self._units[0].unshard()
            self._note(0, self._units[0], ())
            self._units[0].reshard()
        processes().script.begin("forward")
        for index in self._unseen:
            self._hooks[index] = self._units[index].register_forward_pre_hook(partial(self._note, index))

    def _note(self, index: int, unit: nn.Module, args: Any) -> None:
        self._whole |= {f"{index} {name}": one for name, one in unit.named_parameters() if not is_shard(one)}
        self._unseen.discard(index)

    def after_step(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        for unit in self._units:
            unit.reshard()

    def usage(self, graph: Graph, parameters: Sequence[Tensor]) -> list[str]:
        return [name for name, weight in self._whole.items() if weight in graph.leaves]

    def joined(self, everyone: list[list[str]]) -> list[str]:
        return [name for usage in everyone for name in usage]

    def backward(self, run: Callable[[], object], graph: Graph, networks: Any, usage: list[str]) -> None:
        for name in usage:  # FSDP2 sends the gradients that exist, so all processes need the same ones
            if (weight := self._whole[name]) not in graph.leaves:
                weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
        processes().script.begin("backward")
        try:
            run()
        except Exception:
            for weight in self._whole.values():  # or the next pass would add to what was not sent
                weight.grad = None
            raise
        processes().roll_call("the end of a backward pass")
