"""The module's weights as a whole: their values, and whether they are finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._base.shards import own_part, placed_like, whole
from torchfit._base.tree import to_numpy
from torchfit.errors import NonFiniteError


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a file holds, layer by layer. A shared one is listed once."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            unique.setdefault(id(value), (name, value))
    return dict(unique.values())


def weights_with_values(module: nn.Module) -> dict[str, Tensor]:
    """`saved_tensors`, detached, and without those of lazy layers that have not run yet."""
    return {
        name: one.detach() for name, one in saved_tensors(module).items() if not nn.parameter.is_lazy(one)
    }


def get_weights(module: nn.Module) -> list[np.ndarray]:
    return [to_numpy(whole(one)) for one in weights_with_values(module).values()]


def set_weights(module: nn.Module, weights: Sequence[Any]) -> None:
    own = weights_with_values(module)
    if len(weights) != len(own):
        raise ValueError(
            f"`weights` has {len(weights)} arrays, but the module has {len(own)}: {', '.join(own)}."
        )
    values = [
        one if isinstance(one, Tensor) else torch.from_numpy(np.array(one, order="C")) for one in weights
    ]
    for (name, tensor), value in zip(own.items(), values, strict=True):
        if value.shape != tensor.shape:
            raise ValueError(
                f"`weights` gives {name!r} the shape {list(value.shape)}, but it has {list(tensor.shape)}. "
                "Arrays are in torch's layout: transpose a Keras kernel."
            )
    for tensor, value in zip(own.values(), values, strict=True):
        tensor.copy_(placed_like(value.detach(), tensor))


def non_finite_weights(module: nn.Module) -> set[str]:
    """Of sharded weights, only this process's parts are looked at."""
    weights = {name: own_part(one) for name, one in weights_with_values(module).items()}
    floats = {
        name: torch.view_as_real(one) if one.is_complex() else one
        for name, one in weights.items()
        if one.is_floating_point() or one.is_complex()
    }
    # A sum finds the suspects in one pass, and without a mask as large as the weight.
    sums = [one.sum(dtype=torch.float32) for one in floats.values()]
    if not sums or math.isfinite(torch.stack([one.to(sums[0].device) for one in sums]).sum()):
        return set()
    suspects = (name for name, total in zip(floats, sums, strict=True) if not total.isfinite())
    return {name for name in suspects if not floats[name].isfinite().all()}


def check_finite(module: nn.Module, never_finite: set[str]) -> None:
    """`never_finite` names the weights that were not finite before training, such as an attention mask."""
    if broken := sorted(non_finite_weights(module) - never_finite):
        advice = "Look for the gradient of sqrt, log or a norm at 0, or lower the learning rate."
        raise NonFiniteError(
            f"{broken[0]!r} is no longer finite, although the loss was. {float16_advice(module) or advice}"
        )


def float16_advice(module: nn.Module) -> str | None:
    """The likeliest cause of divergence, if the module trains in float16."""
    if not any(one.requires_grad and one.dtype is torch.float16 for one in module.parameters()):
        return None
    return (
        "The weights are float16, in which Adam's epsilon and small squared gradients round to 0, and values "
        'above 65504 overflow. Train `module.float()` with precision="mixed_float16", or `module.bfloat16()`.'
    )
