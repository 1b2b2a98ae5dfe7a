"""What a subclass of Model trains with beside its module and its compiled optimizer, as a GAN does."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchfit._base.shards import placed_in, placed_like, shard_state
from torchfit._checkpoint.fingerprint import settings_of


def _weight_ids(module: nn.Module) -> set[int]:
    return {id(one) for one in (*module.parameters(), *module.buffers())}


def _held(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An attribute, or what it holds in lists, tuples and dicts, with the expression that reaches each."""
    if not isinstance(value, (dict, list, tuple)):
        yield place, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (dict, list, tuple, nn.Module, Optimizer, LRScheduler, GradScaler)):
            yield from _held(f"{place}[{key!r}]", item)


def held_networks(attributes: Mapping[str, Any], module: nn.Module) -> dict[str, nn.Module]:
    """The modules among `attributes` that are not part of `module`, by the expression that reaches each."""
    holders = [
        (name, value)
        for name, value in attributes.items()
        if value is not module
        and (isinstance(value, nn.Module) or (isinstance(value, (dict, list, tuple)) and value))
    ]
    found = (pair for name, value in holders for pair in _held(name, value))
    networks = {place: one for place, one in found if isinstance(one, nn.Module)}
    known = set(module.modules()) if networks else set()
    return {place: one for place, one in networks.items() if one not in known}


def held_optimizers(attributes: Mapping[str, Any]) -> dict[str, Optimizer]:
    """The optimizers among `attributes`, by the expression that reaches each."""
    found = (pair for name, value in attributes.items() for pair in _held(name, value))
    return {place: one for place, one in found if isinstance(one, Optimizer)}


class SubclassState:
    """The model's attributes that training changes, also those in lists, tuples and dicts."""

    def __init__(self, attributes: Mapping[str, Any], module: nn.Module) -> None:
        self._module = module
        found = (pair for name, value in attributes.items() for pair in _held(name, value))
        self.parts = dict(part for place, value in found for part in self._parts_of(place, value))

    @cached_property
    def _known(self) -> set[int]:
        return _weight_ids(self._module)

    def _parts_of(self, place: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, (Optimizer, LRScheduler, GradScaler)) or self._is_another_network(value):
            yield f"{place} ({type(value).__name__})", value
        if isinstance(value, Optimizer):
            for index, weight in enumerate(one for group in value.param_groups for one in group["params"]):
                if id(weight) not in self._known:
                    yield f"{place}'s parameter {index}", weight

    def optimizers(self) -> list[Optimizer]:
        return [part for part in self.parts.values() if isinstance(part, Optimizer)]

    def _is_another_network(self, value: Any) -> bool:
        if not isinstance(value, nn.Module) or hasattr(value, "update_state"):  # a metric restarts each epoch
            return False
        return not _weight_ids(value) <= self._known

    def describe(self) -> dict[str, Any]:
        # Loading a state adds defaults that are False.
        return {
            place: settings_of({key: one for key, one in part.defaults.items() if one is not False})
            for place, part in self.parts.items()
            if isinstance(part, Optimizer)
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            place: part.detach() if isinstance(part, Tensor) else part.state_dict()
            for place, part in self.parts.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.keys() != self.parts.keys():
            raise ValueError(
                f"The saved model holds {sorted(state)}, but this one holds {sorted(self.parts)}. Create the "
                "same attributes in `__init__` or `compile`, or use `load_weights`."
            )
        for place, part in self.parts.items():
            if isinstance(part, Tensor):
                part.detach().copy_(placed_like(state[place], part))
            elif isinstance(part, nn.Module):
                part.load_state_dict(placed_in(part, state[place]))
            else:  # an optimizer keeps the tensors that it is given, and would change them
                part.load_state_dict(copy.deepcopy(state[place]))
        for optimizer in self.optimizers():
            shard_state(optimizer)
