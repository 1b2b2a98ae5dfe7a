"""An exponential moving average of the weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.checksums import checksums
from torchfit._base.shards import own_part, placed_like
from torchfit._base.torch_internals import PowerIteration, foreach, power_iterations
from torchfit._base.weights import saved_tensors

# The names under which normalisation layers, also those of other libraries, keep their statistics.
_STATISTICS = ("running_mean", "running_var", "running_std")
_POWER_ITERATIONS = 30


class WeightAverage:
    """Averages trainable parameters and running statistics, starting from their values after one update.

    Other buffers keep their latest values, since the average of a mask, a counter or a unit vector is none.

    Weights that someone else sets must not be replaced by the average of the old ones. So `watch` notes their
    checksums whenever training lets go of them, and `catch_up` restarts the average of those that differ.
    """

    def __init__(self, module: nn.Module, momentum: float, overwrite_frequency: int | None) -> None:
        self._module = module
        self.momentum, self.overwrite_frequency = momentum, overwrite_frequency
        self._updates = 0
        self._averages: dict[str, Tensor] = {}
        self._set_aside: dict[str, Tensor] = {}  # the live weights, while the module holds the average
        self._checksums: dict[str, int] | None = None  # from `watch` to `catch_up`
        self._swaps = 0
        self.was_validated: bool | None = None  # whether this `fit`'s latest validation scored the average
        # A parameter is held itself, since pruning renames it.
        self._parameters: dict[str, Tensor] = {}
        # A buffer is held by owner and attribute, since a `forward` may assign a new one.
        self._buffers: dict[str, tuple[nn.Module, str]] = {}

    @property
    def swapped(self) -> bool:
        """Whether the module holds the average at present."""
        return bool(self._set_aside)

    def attach(self) -> None:
        """Catch up with the module before training."""
        self.was_validated = None
        self._follow_module()
        if self._updates:
            self._include(self._live())

    def watch(self) -> None:
        """Note the weights' checksums. Call it before anyone but the optimizer may set the weights."""
        if self._checksums is None:
            self._checksums = self._present_checksums()

    def catch_up(self) -> None:
        """Restart the average of each weight that was set since `watch`."""
        if self._checksums is None:
            return
        self._follow_module()
        before, self._checksums, live = self._checksums, None, self._live()
        for name, checksum in self._present_checksums().items():
            if checksum != before.get(name, checksum):
                weight = live[name].detach()
                if name in self._averages:
                    self._averages[name] = weight.to(_average_dtype(weight), copy=True)
                if name in self._set_aside:
                    self._set_aside[name] = weight.clone()

    def _present_checksums(self) -> dict[str, int]:
        known = self._averages | self._set_aside
        live = {name: one for name, one in self._live().items() if name in known}
        return dict(zip(live, checksums(live.values()), strict=True))

    @contextmanager
    def watching_loads(self) -> Iterator[None]:
        """Between batches, only `load_state_dict` restarts the average. Clamping is a part of training."""
        with ExitStack() as hooks:
            for layer in self._module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(layer.register_load_state_dict_pre_hook(_BeforeLoad(self)))
            yield

    @contextmanager
    def validating(self) -> Iterator[None]:
        swaps = self._swaps
        yield
        self.was_validated = self.swapped or self._swaps != swaps

    @contextmanager
    def swapped_in(self, wanted: bool) -> Iterator[None]:
        """Have the module hold the average, or the live weights, for the length of the block."""
        before = self.swapped
        if wanted != before:
            self.swap()
        try:
            yield
        finally:
            if self.swapped != before:
                self.swap()

    @torch.no_grad()
    def update(self) -> None:
        live = self._live()
        if self._averages:
            targets = [own_part(live[name]).to(average.dtype) for name, average in self._averages.items()]
            foreach("lerp_")(list(map(own_part, self._averages.values())), targets, 1 - self.momentum)
        self._include(live)
        self._updates += 1
        if self.overwrite_frequency and self._updates % self.overwrite_frequency == 0:
            self._copy_average_in()

    def swap(self) -> None:
        """Put the average into the module, or the live weights back."""
        self.catch_up()
        self._swaps += 1
        if self.swapped:
            self._copy_in(self._set_aside)
            self._set_aside = {}
        else:
            vectors = {one for norm in self._spectral_norms() for one in norm.vectors}
            self._set_aside = {
                name: one.detach().clone()
                for name, one in self._live().items()
                if name in self._averages or one in vectors
            }
            self._copy_average_in()
        self.watch()

    def overwrite(self) -> None:
        """Make the average the module's weights for good."""
        self.catch_up()
        self._copy_average_in()
        # The next `fit` takes the average from the module again.
        self._averages, self._set_aside = {}, {}

    def state_dict(self) -> dict[str, Any]:
        self._follow_module()
        return {
            "updates": self._updates,
            "averages": dict(self._averages),
            "set_aside": dict(self._set_aside),
            "checksums": self._checksums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._follow_module()
        live = self._live()
        for name, average in state["averages"].items():
            if name not in live or live[name].shape != average.shape:
                raise ValueError(f"The saved average of {name.partition('.')[2]} does not fit this module.")
        self._updates = state["updates"]
        self._set_aside = {name: placed_like(one, live.get(name)) for name, one in state["set_aside"].items()}
        self._averages = {
            name: placed_like(one.to(live[name].device), live[name])
            for name, one in state["averages"].items()
        }
        self._checksums = state.get("checksums")
        self.watch()

    def _follow_module(self) -> None:
        """Find the module's tensors, which may have been added, renamed, moved or replaced."""
        saved, before = saved_tensors(self._module), self._parameters
        self._parameters, self._buffers = {}, {}
        for name, tensor in itertools.chain(self._module.named_parameters(), self._module.named_buffers()):
            if name not in saved or not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
                continue
            if isinstance(tensor, nn.Parameter):
                self._parameters[name] = tensor
            else:
                owner, _, attribute = name.rpartition(".")
                self._buffers[name] = self._module.get_submodule(owner), attribute
        names, live = {id(one): name for name, one in self._parameters.items()}, self._live()
        new_names = {name: names.get(id(one), name) for name, one in before.items()}

        def fitting(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            renamed = ((new_names.get(name, name), one) for name, one in tensors.items())
            return {name: one for name, one in renamed if name in live and one.shape == live[name].shape}

        self._set_aside = fitting(self._set_aside)
        self._averages = {
            name: average.to(live[name].device, _average_dtype(live[name]))
            for name, average in fitting(self._averages).items()
        }
        if self._checksums is not None:
            self._checksums = {new_names.get(name, name): one for name, one in self._checksums.items()}

    def _live(self) -> dict[str, Tensor]:
        buffers = ((name, getattr(*place, None)) for name, place in self._buffers.items())
        return self._parameters | {name: one for name, one in buffers if one is not None}

    def _include(self, live: dict[str, Tensor]) -> None:
        for name, tensor in live.items():
            if name not in self._averages and (tensor.requires_grad or name.endswith(_STATISTICS)):
                self._averages[name] = tensor.detach().to(_average_dtype(tensor), copy=True)

    def _spectral_norms(self) -> list[PowerIteration]:
        averaged = {one for name, one in self._parameters.items() if name in self._averages}
        return [norm for norm in power_iterations(self._module) if averaged.intersection(norm.weights)]

    @torch.no_grad()
    def _copy_average_in(self) -> None:
        self._copy_in(self._averages)
        # A spectral norm's vectors still belong to the old weights, and eval mode does not update them.
        for norm in self._spectral_norms():
            for _ in range(_POWER_ITERATIONS):
                norm.step()

    @torch.no_grad()
    def _copy_in(self, tensors: dict[str, Tensor]) -> None:
        live = self._live()
        for name, tensor in tensors.items():
            live[name].copy_(tensor)


class _BeforeLoad:
    """A hook on a module. A copy or a pickle of the module gets an empty one, without the average."""

    def __init__(self, average: WeightAverage | None = None) -> None:
        self._average = average

    def __call__(self, *arguments: Any) -> None:
        if self._average is not None:
            self._average.watch()

    def __reduce__(self) -> tuple[Any, ...]:
        return _BeforeLoad, ()


def _average_dtype(tensor: Tensor) -> torch.dtype:
    """Half precision would round each small step of the average away."""
    return torch.promote_types(tensor.dtype, torch.float32)
