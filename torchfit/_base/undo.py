"""The one way to save some state and put it back.

Each `saved_...` function notes a part of the state now, and returns what restores it:

    with preserved(saved_modes([module]), saved_random_state(device)):
        ...
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchfit._base.contracts import Stateful
from torchfit._base.devices import HOST, torchmetrics_in
from torchfit._base.rng import random_state, set_random_state
from torchfit._base.shards import is_shard
from torchfit._base.torch_internals import NORM_BASE, random_operators_seen
from torchfit._base.tree import map_tensors

Undo = Callable[[], object]
_STOCK_MODES = nn.Module.train, nn.Module.eval, nn.Module.__setattr__


@contextmanager
def preserved(*undos: Undo, only_on_error: bool = False) -> Iterator[None]:
    """Call each of `undos` after the block."""
    try:
        yield
        if only_on_error:
            undos = ()
    finally:
        for undo in undos:
            undo()


def saved_random_state(device: torch.device = HOST, generators: Sequence[torch.Generator] = ()) -> Undo:
    return partial(set_random_state, random_state(device, generators), device, generators)


def only_sets_flags(layers: Iterable[nn.Module]) -> bool:
    """Whether `train` and `eval` do nothing but set `training`. Setting it directly is ten times quicker."""
    for layer in layers:
        kind, own = type(layer), vars(layer)
        if (kind.train, kind.eval, kind.__setattr__) != _STOCK_MODES or "train" in own or "eval" in own:
            return False
    return True


def saved_modes(layers: Iterable[nn.Module]) -> Undo:
    """`layers` must list each parent before its children, as `module.modules()` does."""
    modes = [(layer, layer.training) for layer in layers]

    def undo() -> None:
        changed = [pair for pair in modes if pair[0].training != pair[1]]
        known = {layer for layer, _ in modes}
        # A layer that was added meanwhile gets its mode from its parent's `train`.
        has_new = any(child not in known for layer, _ in changed for child in layer.children())
        if not changed or (not has_new and only_sets_flags(known)):
            for layer, training in changed:
                vars(layer)["training"] = training
            return
        # A module may override `train`, so that comes first. It also sets the children, which may differ.
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)
        for layer, training in modes:
            if layer.training != training:
                layer.training = training

    return undo


def moving_statistics(module: nn.Module) -> list[Tensor]:
    """The running statistics that a call may move. A subclass of a norm may do so in eval mode too."""
    norms = [part for part in module.modules() if isinstance(part, NORM_BASE)]
    moving = [norm for norm in norms if norm.training or not type(norm).__module__.startswith("torch.")]
    return [buffer for norm in moving for buffer in norm.buffers() if not is_lazy(buffer)]


def saved_statistics(module: nn.Module) -> Undo:
    saved = [(buffer, buffer.clone()) for buffer in moving_statistics(module)]
    return lambda: [buffer.copy_(value) for buffer, value in saved]


def saved_weights(module: nn.Module, without: Container[str] = ()) -> Undo:
    """The copies are kept on the host, since the accelerator may have no room for them."""
    saved = module.state_dict()
    for key, value in list(saved.items()):
        if is_lazy(value) or key in without:
            del saved[key]
        elif is_shard(value):
            saved[key] = value.clone()
        else:
            saved[key] = value.to(HOST, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    return partial(module.load_state_dict, saved, strict=False)


def saved_state(owner: Stateful) -> Undo:
    return partial(owner.load_state_dict, copy.deepcopy(owner.state_dict()))


def saved_items(container: dict[Any, Any] | list[Any] | deque[Any]) -> Undo:
    """Which objects `container` holds. Pass `vars(layer)` for a layer's attributes."""
    saved: Any = container.copy()

    def undo() -> None:
        if isinstance(container, dict):  # another thread may be reading it, so it is never left empty
            for key in container.keys() - saved.keys():
                del container[key]
            container.update(saved)
        else:
            container.clear()
            container.extend(saved)

    return undo


def torchmetrics_states(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Copies of what the module's torchmetrics objects have counted, which `state_dict` leaves out."""
    return {
        name: {key: _copied(value, metric.device) for key, value in metric.metric_state.items()}
        for name, metric in torchmetrics_in(module).items()
    }


def set_torchmetrics_states(module: nn.Module, states: dict[str, dict[str, Any]]) -> None:
    for name, state in states.items():
        metric: Any = module.get_submodule(name)
        for key, value in state.items():
            setattr(metric, key, _copied(value, metric.device))


def _copied(value: Any, device: torch.device) -> Any:
    return copy.copy(map_tensors(lambda tensor: tensor.detach().to(device, copy=True), value))


def saved_torchmetrics(module: nn.Module) -> Undo:
    return partial(set_torchmetrics_states, module, torchmetrics_states(module))


@contextmanager
def no_trace(module: nn.Module, device: torch.device, *, is_observed: bool = False) -> Iterator[None]:
    """For a call that the plain loop would not make: put back running statistics and the random state.

    `is_observed` says that all the block's operators are observed. If none of them is random, the random
    state is left alone, since only another thread can have changed it.
    """
    undo_draws, seen = saved_random_state(device), random_operators_seen()

    def undo_own_draws() -> None:
        if not is_observed or random_operators_seen() != seen:
            undo_draws()

    with preserved(saved_statistics(module), undo_own_draws):
        yield
