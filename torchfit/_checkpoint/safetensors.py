"""Weights in the safetensors format: the length of a JSON header, the header, then each tensor's bytes.

Tied weights are stored once, and the header's metadata maps their other names to the stored one. The
metadata also holds a checksum, which the format itself lacks.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchfit._checkpoint.archive import PENDING_NOTE, open_for_reading, unreadable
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
_PREFIX = "torchfit:"  # marks torchfit's own entries in the metadata
_CHECKSUM = "torchfit:crc32"


def write_safetensors(
    path: FilePath, state: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> None:
    """Stream one tensor at a time: the library's writers take no open file, or copy all the weights.

    `read_safetensors_metadata` gives `metadata` back.
    """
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
    entries = aliases | {_PREFIX + name: text for name, text in (metadata or {}).items()}
    if note := PENDING_NOTE.get():
        entries[_PREFIX + "note"] = note
    header: dict[str, Any] = {"__metadata__": {**entries, "format": "pt", _CHECKSUM: "0" * 8}}
    offset = 0
    for key in keys:
        tensor = state[key]
        span = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    with atomic_write(path) as file:
        file.write(_encoded(header))
        sums = {}
        for key in keys:
            content = _bytes_of(state[key])
            file.write(content)
            sums[key] = zlib.crc32(content)
        # The checksum is known only now. It has the length of its placeholder, so nothing moves.
        header["__metadata__"][_CHECKSUM] = _checksum(state, sums, entries)
        file.seek(0)
        file.write(_encoded(header))


def _encoded(header: dict[str, Any]) -> bytes:
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def _checksum(state: Mapping[str, Tensor], sums: dict[str, int], entries: dict[str, str]) -> str:
    """A checksum of the tensors and entries that ignores their order, which other programs may change."""
    tensors = {key: [_DTYPE_NAMES.get(state[key].dtype), state[key].shape, sums[key]] for key in sums}
    return f"{zlib.crc32(json.dumps([tensors, entries], sort_keys=True).encode()):08x}"


def is_safetensors(path: FilePath) -> bool:
    with open_for_reading(path) as file:
        start = file.read(9)
    # The header's length takes 8 bytes, of which the upper 4 are zero. Then its JSON begins.
    return start[4:] == b"\0\0\0\0{"


def read_safetensors(path: FilePath) -> dict[str, Tensor]:
    library = require("safetensors", "Loading a safetensors file")
    try:
        with library.safe_open(path, framework="pt") as file:
            # The library's tensors keep the file mapped, and Windows cannot replace a mapped file.
            state = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except library.SafetensorError as error:
        raise unreadable(path, f"it is truncated or corrupted ({error}).") from error
    expected = metadata.pop(_CHECKSUM, None)
    ours = {name: text for name, text in metadata.items() if name.startswith(_PREFIX)}
    aliases = {
        alias: first
        for alias, first in metadata.items()
        if first in state and alias not in ours and (alias, first) != ("format", "pt")
    }
    if expected is not None:
        sums = {key: zlib.crc32(_bytes_of(tensor)) for key, tensor in state.items()}
        if _checksum(state, sums, aliases | ours) != expected:
            raise unreadable(
                path,
                "it is corrupted: its checksum is wrong. If you changed the file on purpose, remove "
                f"{_CHECKSUM!r} from its metadata.",
            )
    return {alias: state[first] for alias, first in aliases.items()} | state


def read_safetensors_metadata(path: FilePath) -> dict[str, str]:
    """The `metadata` that `write_safetensors` was given. Only `read_safetensors` checks the checksum."""
    with open_for_reading(path) as file:
        text = file.read(int.from_bytes(file.read(8), "little"))
    try:
        metadata = json.loads(text).get("__metadata__") or {}
    except ValueError as error:
        raise unreadable(path, f"it is truncated or corrupted ({error}).") from error
    metadata.pop(_CHECKSUM, None)
    return {name.removeprefix(_PREFIX): text for name, text in metadata.items() if name.startswith(_PREFIX)}
