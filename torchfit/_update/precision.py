"""Which precisions a device offers, and the loss scaling that float16 needs."""

from __future__ import annotations

import torch
from torch import nn

from torchfit.errors import unknown_name

_PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")


def check_precision(precision: str, device: torch.device, module: nn.Module) -> None:
    if precision not in _PRECISIONS:
        raise unknown_name("`precision`", precision, _PRECISIONS)
    if precision != "float32" and not torch.amp.is_autocast_available(device.type):
        raise ValueError(f'`precision` is {precision!r}, but {device} has no mixed precision. Use "float32".')
    if precision == "mixed_bfloat16" and not _has_bfloat16(device):
        raise ValueError(f'`precision` is {precision!r}, but {device} lacks bfloat16. Use "mixed_float16".')
    halved = (parameter.requires_grad and parameter.element_size() == 2 for parameter in module.parameters())
    if precision == "mixed_float16" and any(halved):
        raise ValueError(
            f"`precision` is {precision!r}, which trains float32 weights, but the module's are in half "
            "precision. Call `module.float()` first."
        )


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)


def unscale(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Unscale the gradients, adjust the scale, and say whether they are finite."""
    before = scaler.get_scale()
    scaler.unscale_(optimizer)
    scaler.update()
    return scaler.get_scale() >= before
