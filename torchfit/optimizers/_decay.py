"""Which weights an optimizer spares from its weight decay, and the decay that torch's classes lack."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from torchfit._base.torch_internals import foreach

_KERAS_NAMES = {"weight": "gamma", "bias": "beta"}  # of a normalisation's parameters


class Exclusions(NamedTuple):
    parameters: Sequence[Tensor] = ()
    patterns: Sequence[str] = ()

    def among(self, modules: Sequence[nn.Module], *, biases_and_norms: bool) -> set[Tensor]:
        """The spared parameters of `modules`."""
        named = [pair for module in modules for pair in _named(module)]
        if not set(self.parameters) <= {parameter for _, parameter in named}:
            raise ValueError("`exclude_from_weight_decay` lists a tensor that is no parameter of the module.")
        spared = set(self.parameters)
        for pattern in self.patterns:
            if not (found := [parameter for name, parameter in named if re.search(pattern, name)]):
                raise ValueError(
                    f"`exclude_from_weight_decay` names {pattern!r}, which is in no parameter's name. "
                    f"The first are {', '.join(name for name, _ in named[:6])}."
                )
            spared.update(found)
        for layer in nn.ModuleList(modules).modules() if biases_and_norms else ():
            for name, parameter in layer.named_parameters(recurse=False):
                is_vector = not nn.parameter.is_lazy(parameter) and parameter.ndim < 2
                if is_vector or name == "bias" or (name == "weight" and _is_norm(layer)):
                    spared.add(parameter)
        return spared


def _is_norm(layer: nn.Module) -> bool:
    return bool(re.search(r"Norm(\dd)?$", type(layer).__name__))


def _named(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, layer in module.named_modules(remove_duplicate=False):
        for name, parameter in layer.named_parameters(recurse=False):
            yield f"{path}.{name}".lstrip("."), parameter
            if _is_norm(layer) and name in _KERAS_NAMES:
                yield _KERAS_NAMES[name], parameter


def grouped(parameters: Sequence[Tensor], spared: set[Tensor]) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = [
        {"params": [one for one in parameters if one not in spared]},
        {"params": [one for one in parameters if one in spared], "weight_decay": 0.0, "spared": True},
    ]
    return [group for group in groups if group["params"]]


def decay_weights(optimizer: Optimizer, decay: float) -> None:
    for group in optimizer.param_groups:
        if "spared" not in group and (weights := [p.detach() for p in group["params"] if p.grad is not None]):
            foreach("mul_")(weights, 1 - float(group["lr"]) * decay)
