"""Weights in the safetensors format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchfit._checkpoint.archive import open_for_reading, unreadable
from torchfit._checkpoint.atomic import FilePath, atomic_write
from torchfit._checkpoint.matching import tied_keys
from torchfit.errors import require

_DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def write_safetensors(path: FilePath, state: Mapping[str, Any]) -> None:
    """Stream one tensor at a time: the library's writers take no open file, or copy all the weights."""
    for key, value in state.items():
        dense = isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in _DTYPE_NAMES
        if not dense or torch.nn.parameter.is_lazy(value):
            raise ValueError(
                f"Cannot save {key!r} as safetensors, which holds only dense, initialised tensors of the "
                "usual dtypes. Give a path with another suffix, such as .pt."
            )
    aliases = {alias: first for first, *others in tied_keys(state) for alias in others}
    # The widest dtypes go first, so that every tensor is aligned.
    keys = sorted((key for key in state if key not in aliases), key=lambda key: -state[key].element_size())
    header: dict[str, Any] = {"__metadata__": {**aliases, "format": "pt"}}
    offset = 0
    for key in keys:
        tensor = state[key]
        span = [offset, offset := offset + tensor.nbytes]
        header[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            flat = state[key].detach().cpu().resolve_conj().contiguous()
            file.write(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data)


def is_safetensors(path: FilePath) -> bool:
    with open_for_reading(path) as file:
        start = file.read(9)
    return start[4:] == b"\0\0\0\0{"  # the top of the header's length, then its JSON


def read_safetensors(path: FilePath) -> dict[str, Tensor]:
    library = require("safetensors", "Loading a safetensors file")
    try:
        with library.safe_open(path, framework="pt") as file:
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            aliases = file.metadata() or {}
    except library.SafetensorError as error:
        raise unreadable(path, f"it is truncated or corrupted ({error}).") from error
    return {alias: state[first] for alias, first in aliases.items() if first in state} | state
