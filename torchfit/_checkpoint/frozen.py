"""The frozen base, which `trainable_only` leaves out of a file and notes by its checksums.

A weight belongs to it if it is frozen, and has the value that it had when the module first trained.
`requires_grad` alone cannot tell: a layer may have been trained earlier, or follow another as its average.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchfit._base.checksums import bytes_of
from torchfit._base.shards import is_shard
from torchfit._base.torch_internals import write_count
from torchfit._base.tree import describe

# A smaller buffer, such as a norm's statistics, costs little, and is always saved.
_LARGE_BUFFER = 1 << 16
_WORDS_IN_A_ROW = 1021  # a prime, so that the rows do not line up with those of a weight

# Checksums by layer and attribute, with None for a weight that is not of the base. The keys are not the
# tensors, since `module.to` replaces some, and refuses others if they have a weak reference.
_ORIGINALS: WeakKeyDictionary[nn.Module, dict[str, str | None]] = WeakKeyDictionary()


def checksum(weight: Tensor) -> str:
    """The dtype, the shape and a hash of the bits. Files store it, so it must never change."""
    return f"{describe(weight)} {_hashed(weight.detach()):08x}"


def _hashed(tensor: Tensor) -> int:
    """The bits are laid out as a table, and summed along both of its axes on the tensor's own device."""
    if tensor.nbytes < 8 * _WORDS_IN_A_ROW:
        return zlib.crc32(bytes_of(tensor).data)
    raw = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    end = len(raw) - len(raw) % (8 * _WORDS_IN_A_ROW)
    table = raw[:end].view(torch.int64).view(-1, _WORDS_IN_A_ROW)
    sums = torch.cat([table.sum(0), table.sum(1)])
    return zlib.crc32(bytes_of(torch.cat([sums.view(torch.uint8), raw[end:]])).data)


def has_plain_bits(weight: Any) -> bool:
    if not isinstance(weight, Tensor) or nn.parameter.is_lazy(weight) or type(weight.detach()) is not Tensor:
        return False
    return weight.layout is torch.strided and not (weight.is_meta or weight.is_quantized)


def _is_frozen(weight: Tensor) -> bool:
    if weight.requires_grad or not has_plain_bits(weight):
        return False
    return weight.numel() >= (1 if isinstance(weight, nn.Parameter) else _LARGE_BUFFER)


def _weights(module: nn.Module) -> Iterator[tuple[dict[str, str | None], str, Tensor]]:
    """Each weight, with its layer's originals and its name among them."""
    for layer in module.modules():
        if own := dict([*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]):
            originals = _ORIGINALS.setdefault(layer, {})
            if originals.keys() - own.keys():  # Pruning renames a weight, which may have been trained.
                originals.update(dict.fromkeys(own.keys() - originals.keys()))
            yield from ((originals, name, weight) for name, weight in own.items())


def note_base(module: nn.Module) -> None:
    """Call it before any training. Only the first call hashes a weight."""
    for originals, name, weight in _weights(module):
        if name not in originals:
            originals[name] = checksum(weight) if _is_frozen(weight) else None


@contextmanager
def apart_from_base(module: nn.Module) -> Iterator[None]:
    """The weights that the block loads were trained in another run, so later files must hold them too."""
    before = [(originals, name, one, write_count(one)) for originals, name, one in _weights(module)]
    yield
    for originals, name, weight, count in before:
        if write_count(weight) != count:
            originals[name] = None


def refuse_shards(module: nn.Module, what: str, advice: str = "Save all the weights.") -> None:
    if any(map(is_shard, module.parameters())):
        raise ValueError(f"{what} does not work with a sharded module. {advice}")


def base_of(module: nn.Module) -> dict[str, str]:
    """The checksums of the weights that a file may leave out, by their keys in the `state_dict`."""
    refuse_shards(module, "`trainable_only`")
    found: dict[int, str] = {}
    kept = set()  # A tied weight is left out only if each of its layers allows that.
    for originals, name, weight in _weights(module):
        if not _is_frozen(weight) or originals.get(name, True) is None:
            kept.add(id(weight))
            continue
        present = checksum(weight)  # each time, since torch does not count a write through `.data`
        if originals.get(name, present) != present:
            originals[name] = None
            kept.add(id(weight))
        else:
            originals[name] = found[id(weight)] = present
    state = module.state_dict(keep_vars=True)
    return {key: found[id(one)] for key, one in state.items() if id(one) in found and id(one) not in kept}


def base_differences(base: Mapping[str, str], own: Mapping[str, Any]) -> list[str]:
    """One line for each weight of `base` that the state dict `own` does not have bit for bit."""
    lines = []
    for key, saved in base.items():
        if not has_plain_bits(own.get(key)):
            lines.append(f"{key} is not in the module, or has no plain values there")
        elif (present := checksum(own[key])) != saved:
            was, now = saved.rpartition(" ")[0], present.rpartition(" ")[0]
            lines.append(f"{key} has other values" if was == now else f"{key} was {was}, and is now {now}")
    return lines
