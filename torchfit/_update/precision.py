"""Which precisions a device offers, and the loss scaling that float16 needs."""

from __future__ import annotations

import torch
from torch import nn

from torchfit._base.devices import has_bfloat16
from torchfit.errors import unknown_name

_PRECISIONS = ("float32", "tensorfloat32", "mixed_bfloat16", "mixed_float16")


def check_precision(precision: str, device: torch.device, module: nn.Module) -> None:
    if precision not in _PRECISIONS:
        raise unknown_name("`precision`", precision, _PRECISIONS)
    if precision.startswith("mixed") and not torch.amp.is_autocast_available(device.type):
        raise ValueError(f'`precision` is {precision!r}, but {device} has no mixed precision. Use "float32".')
    if precision == "mixed_bfloat16" and not has_bfloat16(device):
        raise ValueError(f'`precision` is {precision!r}, but {device} lacks bfloat16. Use "mixed_float16".')
    halved = (parameter.requires_grad and parameter.element_size() == 2 for parameter in module.parameters())
    if precision == "mixed_float16" and any(halved):
        raise ValueError(
            f"`precision` is {precision!r}, which trains float32 weights, but the module's are in half "
            "precision. Call `module.float()` first."
        )


def unscale(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Unscale the gradients, adjust the scale, and say whether they are finite. It waits once."""
    one = torch.ones((), device=device)
    before = scaler.scale(one)
    scaler.unscale_(optimizer)
    scaler.update()
    return bool(scaler.scale(one) >= before)


def scaler_on(device: torch.device, earlier: torch.amp.GradScaler | None = None) -> torch.amp.GradScaler:
    """A scaler that goes on from `earlier`, since one cannot be moved."""
    scaler = torch.amp.GradScaler(device.type)
    if earlier is not None:
        scaler.load_state_dict(earlier.state_dict())
    return scaler
