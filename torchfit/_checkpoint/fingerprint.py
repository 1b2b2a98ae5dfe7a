"""Plain descriptions of a run's settings, by which a backup knows its own run from another."""

from __future__ import annotations

import dis
import hashlib
import inspect
import numbers
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

_NOT_SETTINGS = ("training", "epoch", "dataset", "data_source")
# The last two change no result. Users change them after running out of memory, and then resume.
_NOT_LAYER_SETTINGS = ("training", "inplace", "gradient_checkpointing")
LAYER_SETTINGS = "module setting"


def settings_of(value: Any) -> Any:
    """What a loss or a sampler was built with. For the user's own class, which may change, its name."""
    if value is None or isinstance(value, (str, numbers.Number, range)):
        return str(value)
    if isinstance(value, (Tensor, np.ndarray)):
        return settings_of(value.tolist())
    if isinstance(value, (list, tuple)):
        items = [settings_of(item) for item in value]
        return items if len(items) <= 8 else hashlib.sha256(repr(items).encode()).hexdigest()[:16]
    if isinstance(value, Mapping):
        return {str(key): settings_of(item) for key, item in value.items()}
    if isinstance(value, partial):
        return settings_of({"kind": value.func, **value.keywords})
    name = getattr(value, "__name__", type(value).__name__)
    held = dict(getattr(value, "__dict__", {}))
    if not type(value).__module__.startswith(("torch.", "torchfit.")):
        held = {"shuffle": held["shuffle"]} if "shuffle" in held else {}
    elif isinstance(value, nn.Module):
        held.update(value.named_buffers())
    settings = {key: item for key, item in held.items() if key[0] != "_" and key not in _NOT_SETTINGS}
    return settings_of({"kind": name, **settings}) if settings else name


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def is_torch_layer(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.modules.")


def layer_settings(layer: nn.Module) -> dict[str, Any]:
    """The attributes that decide what a layer computes, such as a dropout rate.

    A class of the user's may also hold a time or a run's name, which differ each time that the script runs.
    So there only the attributes that `forward` reads count, and the numbers that the constructor takes.
    """
    kind: Any = type(layer)
    read, given = _names_in(kind)
    settings = {}
    for name, value in vars(layer).items():
        if isinstance(value, np.generic):
            value = value.item()
        if name[0] == "_" or name in _NOT_LAYER_SETTINGS or not (is_plain(value) or inspect.isroutine(value)):
            continue
        if is_torch_layer(layer) or name in read or (name in given and isinstance(value, numbers.Number)):
            settings[name] = value
    return settings


@lru_cache(256)
def _names_in(kind: type) -> tuple[set[str], set[str]]:
    """The attributes that a class's `forward` reads, and the arguments of its `__init__`.

    What `forward` assigns is left out of both, since a counter or a cache's length is no setting.
    """
    forwards, constructors = (list(_code_of(kind, name)) for name in ("forward", "__init__"))
    instructions = [one for code in forwards for one in dis.get_instructions(code)]
    assigned = {one.argval for one in instructions if one.opname == "STORE_ATTR"}
    read = {name for code in forwards for name in code.co_names}
    given = {
        name
        for code in constructors
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    }
    return read - assigned, given - assigned


def _code_of(kind: type, method: str) -> Iterator[CodeType]:
    """The code of a method in a class and in each of its bases, without decorators."""
    for base in kind.__mro__:
        function = vars(base).get(method)
        if inspect.isfunction(function) and inspect.isfunction(plain := inspect.unwrap(function)):
            yield plain.__code__


def differences(saved: dict[str, Any], current: dict[str, Any], within: str = "") -> list[str]:
    """One line for each entry that has changed."""
    names = list(saved | current)
    if not within:  # an earlier release recorded fewer entries
        names = list(saved)
    elif within == f"{LAYER_SETTINGS} ":  # another release of torch may give its layers other attributes
        names = [name for name in saved if name in current]
    lines = []
    for name in names:
        was, now = saved.get(name), current.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            lines += differences(was, now, f"{within}{name} ")[:5]
        elif was != now:
            lines.append(f"\n  {within}{name} was {was!s:.200}, and is now {now!s:.200}")
    return lines
