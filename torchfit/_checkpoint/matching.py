"""Puts saved weights into a module: all of them, or none."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchfit._base.replicas import replicas
from torchfit._base.shards import is_shard, own_part, placed_like
from torchfit._base.undo import preserved, saved_weights
from torchfit._checkpoint.frozen import apart_from_base, base_differences, refuse_shards
from torchfit.errors import warn

_LISTED_PROBLEMS = 20


class _LeftOut(str):
    """A checksum that stands in a state dict for a weight of the base, and is renamed with the rest."""


def tied_keys(state: Mapping[str, Any]) -> list[list[str]]:
    """The groups of keys that name one and the same tensor."""
    groups = defaultdict(list)
    for key, value in state.items():
        if type(value := own_part(value)) is Tensor and value.layout == torch.strided and value.data_ptr():
            groups[value.device, value.data_ptr(), value.dtype, value.shape, value.stride()].append(key)
    return [keys for keys in groups.values() if len(keys) > 1]


def _uncompiled(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def _wrapper_prefix(saved_keys: list[str], own_keys: Mapping[str, str]) -> str:
    """The prefix under which most of the module's keys are found, if only one has that many."""
    found: Counter[str] = Counter()
    for key in saved_keys:
        starts = [0] + [index + 1 for index, character in enumerate(key) if character == "."]
        found.update(key[:start] for start in starts if key[start:] in own_keys)
    most = max(found.values(), default=0)
    best = [prefix for prefix, count in found.items() if count == most]
    return best[0] if len(best) == 1 else ""


def _renamed(saved: Mapping[str, Any], module: nn.Module, own: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """`saved` under the module's keys, whichever wrappers either side had."""
    own_keys = {_uncompiled(key): key for key in own}
    prefix = _wrapper_prefix([_uncompiled(key) for key in saved], own_keys)
    renamed = OrderedDict()
    for key, value in saved.items():
        plain = _uncompiled(key)
        name = plain.removeprefix(prefix)
        if plain.startswith(prefix):
            renamed[own_keys.get(name, name)] = value
        else:
            renamed[f"{key} (outside {prefix!r})"] = value
    # Layers read their version from here, to convert weights of an older layout.
    versions = {_uncompiled(name): entry for name, entry in getattr(saved, "_metadata", {}).items()}
    vars(renamed)["_metadata"] = {
        name: {"version": entry["version"]}
        for name, _ in module.named_modules(remove_duplicate=False)
        if "version" in (entry := versions.get((prefix + _uncompiled(name)).rstrip("."), {}))
    }
    return renamed


def has_unknown_keys(saved: Mapping[str, Any], module: nn.Module) -> bool:
    own = module.state_dict()
    return not _renamed(saved, module, own).keys() <= own.keys()


def listed(problems: list[str]) -> str:
    more = [f"and {len(problems) - _LISTED_PROBLEMS} more"] if len(problems) > _LISTED_PROBLEMS else []
    return "".join(f"\n  {problem}" for problem in problems[:_LISTED_PROBLEMS] + more)


def misfits_of(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    misfits = {}
    for key, mine in own.items():
        if key not in state or not isinstance(mine, Tensor) or key.endswith("_extra_state"):
            continue
        if not isinstance(state[key], Tensor):
            misfits[key] = f"is a {type(state[key]).__name__} in the file, not a tensor"
        elif not is_lazy(mine) and state[key].shape != mine.shape:
            misfits[key] = (
                f"has shape {list(state[key].shape)} in the file but {list(mine.shape)} in the module"
            )
    return misfits


def _share_tied(state: dict[str, Any], own: Mapping[str, Any], misfits: dict[str, str]) -> None:
    """One key is enough to fill tied weights. Several must agree, or the last would silently win."""
    ties = tied_keys(own)
    # Only the first process is sure to have a part of each sharded weight.
    for keys in replicas().gather("the tied weights", ties)[0] if any(map(is_shard, own.values())) else ties:
        given = [key for key in keys if key in state and key not in misfits]
        if not given:
            continue
        first, *others = (state[key].to(own[key].dtype) for key in given)
        if all(other.equal(first) or other.allclose(first, 0, 0, equal_nan=True) for other in others):
            state.update({key: first for key in keys if key not in state})
        else:
            misfits.update(dict.fromkeys(given, "is tied in the module, but its copies in the file differ"))


@contextmanager
def filled(
    module: nn.Module,
    saved: dict[str, Any],
    left_out: Mapping[str, str] | None,
    source: str,
    skip_mismatch: bool,
) -> Iterator[None]:
    """Copy `saved` into the module. The weights go back if that fails, or if the block does.

    `left_out` holds the checksums of the frozen base, if `trainable_only` saved the weights.
    """
    while isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        module = module.module
    own = module.state_dict()
    saved = copy.copy(saved)
    saved.update({key: _LeftOut(checksum) for key, checksum in (left_out or {}).items()})
    state = _renamed(saved, module, own)
    base = {key: state.pop(key) for key, value in list(state.items()) if isinstance(value, _LeftOut)}
    if base:
        refuse_shards(module, "A file saved with `trainable_only`", "Load it before the module is sharded.")
        with replicas().together("checking the frozen base"):
            _check_base(base, own, source, skip_mismatch)
    # Weights that are tied here, but were not when they were saved, would overwrite the base.
    for keys in tied_keys(own) if base else ():
        if not state.keys().isdisjoint(keys):
            state.update({key: own[key] for key in keys if base.pop(key, None)})
    with (
        apart_from_base(module) if left_out is not None else nullcontext(),
        preserved(saved_weights(module, without=base), only_on_error=True),
    ):
        _fill(module, state, {key: own[key] for key in own if key not in base}, base, source, skip_mismatch)
        yield


def _check_base(base: Mapping[str, str], own: Mapping[str, Any], source: str, skip_mismatch: bool) -> None:
    if not (problems := base_differences(base, own)):
        return
    start = f"{source!r} was saved with `trainable_only`, on another frozen base than this module's"
    if not skip_mismatch:
        raise ValueError(
            f"{start}, so nothing was loaded:{listed(problems)}\nLoad the same base first. "
            "load_weights(path, skip_mismatch=True) loads the trained weights on top of this one."
        )
    warn(f"{start}:{listed(problems)}")


def _fill(
    module: nn.Module,
    state: dict[str, Any],
    own: Mapping[str, Any],
    base: Mapping[str, str],
    source: str,
    skip_mismatch: bool,
) -> None:
    """Only loading tells which keys are missing, since a layer may rename those of its older versions."""
    misfits = misfits_of(state, own)
    _share_tied(state, own, misfits)
    for key in misfits:
        del state[key]
    missing, unexpected = [key for key in own if key not in state], [key for key in state if key not in own]
    # A lazy layer cannot be made lazy again, so it is loaded only if all will fit.
    refused = not skip_mismatch and (misfits or ((missing or unexpected) and any(map(is_lazy, own.values()))))
    if not refused:
        state.update({key: placed_like(value, own.get(key)) for key, value in state.items()})
        missing, unexpected = module.load_state_dict(state, strict=False)
        missing = [key for key in missing if key not in base]

    problems = [f"{key} {reason}" for key, reason in misfits.items()]
    problems += [f"{key}{_shape(own.get(key))} is not in the file" for key in missing if key not in misfits]
    problems += [f"{key}{_shape(state.get(key))} is not in the module" for key in unexpected]
    if not problems:
        return
    listing = listed(problems)
    nothing_fits = own.keys() <= set(missing)
    if skip_mismatch and not nothing_fits:
        warn(f"Skipped these weights while loading {source!r}:{listing}")
        return
    advice = "" if nothing_fits else "\nload_weights(path, skip_mismatch=True) loads those that do fit."
    raise ValueError(f"The weights in {source!r} do not fit the module, so none was loaded:{listing}{advice}")


def _shape(value: Any) -> str:
    return f" {list(value.shape)}" if isinstance(value, Tensor) and not is_lazy(value) else ""
