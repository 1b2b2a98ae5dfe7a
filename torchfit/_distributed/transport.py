"""Python values and tensors between processes."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchfit._base.checksums import bytes_of
from torchfit._base.devices import abilities

_SLOT_BYTES = 1024  # a message that fits takes one round
_BUCKET_BYTES = 32 << 20
_SMALL_BYTES = 1 << 18  # up to here, the number of rounds costs more than their size
_AS_THE_GROUP = timedelta(0)  # which tells torch to wait for as long as the group's own timeout


class _Pickler(pickle.Pickler):
    """torch would send the whole storage behind a view, and name the sender's GPU."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_quantized or value.is_nested:
            return NotImplemented
        if value.is_sparse:
            value = value.detach().coalesce()
            return _sparse, (value.indices(), value.values(), value.shape)
        if value.layout is not torch.strided:
            return NotImplemented
        return _dense, (bytes_of(value), value.dtype, value.shape, value.device.type)


def _dense(content: np.ndarray, dtype: torch.dtype, shape: torch.Size, device: str) -> Tensor:
    tensor = torch.empty(shape.numel(), dtype=dtype, device="cpu")
    tensor.view(torch.uint8).numpy()[:] = content
    return tensor.view(shape).to(device)


def _sparse(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)


def encode(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def exchange(message: bytes, group: Any) -> list[bytes]:
    """Each process's message."""
    slots = np.zeros((group.size(), _SLOT_BYTES), np.uint8)
    own = len(message).to_bytes(8, "little") + message[: _SLOT_BYTES - 8]
    slots[group.rank(), : len(own)] = np.frombuffer(own, np.uint8)
    dist.all_gather(list(torch.from_numpy(slots)), torch.from_numpy(slots[group.rank()].copy()), group)
    messages = []
    for rank, slot in enumerate(slots):
        size = int.from_bytes(slot[:8].tobytes(), "little")
        content = slot[8 : 8 + size]
        if len(content) < size:
            content = np.frombuffer(bytearray(message if rank == group.rank() else size), np.uint8)
            dist.broadcast(torch.from_numpy(content), rank, group)
        messages.append(content.tobytes())
    return messages


def is_small(flat: Tensor) -> bool:
    return flat.is_cpu and flat.nbytes <= _SMALL_BYTES


def sum_in_rounds(flat: Tensor, group: Any, tag: int = 0, patience: timedelta = _AS_THE_GROUP) -> Tensor:
    """`all_reduce` on the host in log2(n) rounds, where gloo's ring takes 2(n - 1) and a further thread.

    In each round, pairs of processes swap their sums. Those beyond the last power of 2 have a deputy.
    """
    rank, count, other = group.rank(), group.size(), torch.empty_like(flat)
    paired = 1 << (count.bit_length() - 1)
    if rank >= paired:
        group.send([flat], rank - paired, tag).wait(patience)
        group.recv([flat], rank - paired, tag).wait(patience)
        return flat
    if rank + paired < count:
        group.recv([other], rank + paired, tag).wait(patience)
        flat += other
    for bit in range(paired.bit_length() - 1):
        partner = rank ^ (1 << bit)
        # They take turns. If both send at once on busy cores, gloo's threads stall for milliseconds.
        turns = [(group.send, flat), (group.recv, other)]
        for operation, tensor in turns if rank > partner else reversed(turns):
            operation([tensor], partner, tag).wait(patience)
        flat += other
    if rank + paired < count:
        group.send([flat], rank + paired, tag).wait(patience)
    return flat


def add_up(flat: Tensor, group: Any) -> None:
    sum_in_rounds(flat, group) if is_small(flat) else dist.all_reduce(flat, group=group)


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.pop((tensor.device, tensor.dtype), ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes < _BUCKET_BYTES:
            filling[tensor.device, tensor.dtype] = bucket, size + tensor.nbytes
        else:
            yield bucket
    yield from (bucket for bucket, _ in filling.values())


def _unexpanded(tensor: Tensor) -> Tensor:
    """A view that can be written to, as a buffer made by `expand` cannot."""
    strides = tensor.stride()
    return tensor if all(strides) else tensor[tuple(slice(None if one else 1) for one in strides)]


@torch.no_grad()
def in_buckets(
    collective: Callable[..., Any], tensors: Iterable[Tensor], host_group: Any, *, is_direct: bool
) -> None:
    """Apply an in-place collective to many tensors, a few large pieces at a time.

    With `is_direct`, those on an accelerator are carried by its own backend.
    """
    for bucket in _buckets(map(_unexpanded, tensors)):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        flat = flat if is_direct and abilities(flat.device).collectives else flat.cpu()
        collective(flat, group=host_group if flat.is_cpu else None)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
