"""Cheap ways to tell whether tensors have changed, or differ between two runs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from torchfit._base.replicas import replicas
from torchfit._base.shards import copies_of, own_part
from torchfit._base.tree import leaves

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bytes_of(tensor: Tensor) -> np.ndarray:
    """A copy of the tensor's bytes on the host, in row order."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy()


def digest(batches: Iterable[object]) -> str:
    """A hash of the numbers in some data. Backups store it, so it must never change."""
    hashed = hashlib.sha256()
    for leaf in (leaf for batch in batches for leaf in leaves(batch)):
        if isinstance(leaf, Tensor):
            hashed.update(bytes_of(leaf.to_dense()).data)
        elif isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype != object:
            hashed.update(leaf.tobytes())
    return hashed.hexdigest()[:16]


def checksums(weights: Iterable[Tensor]) -> list[int]:
    """The sum of each weight's bits, read as integers. It is computed where the weight is, without a copy.

    torch's own count of a tensor's changes would miss a write through `.data`.
    """
    sums, copies = [], []
    for weight in weights:
        own = own_part(weight.detach())
        real = torch.view_as_real(own) if own.is_complex() else own
        sums.append(real.to_dense().view(_INTEGERS[real.element_size()]).sum())
        copies.append(copies_of(weight))
    found = torch.stack([one.to(sums[0].device) for one in sums]).tolist() if sums else []
    if not any(copies):
        return found
    # The shards of all processes add up to the checksum of the whole weight.
    totals = map(sum, zip(*replicas().gather("the checksums", found), strict=True))
    return [
        (total // count + 2**63) % 2**64 - 2**63 if count else own
        for own, total, count in zip(found, totals, copies, strict=True)
    ]
