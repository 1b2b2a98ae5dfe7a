"""A cheap way to see that weights were set, by whichever route."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """The sum of each tensor's bits, read as integers, which is the same on every device.

    torch's own count of a tensor's changes would miss a write through `.data`.
    """
    sums = []
    for tensor in tensors:
        real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        sums.append(real.to_dense().view(_INTEGERS[real.element_size()]).sum())
    return torch.stack([one.to(sums[0].device) for one in sums]).tolist() if sums else []
