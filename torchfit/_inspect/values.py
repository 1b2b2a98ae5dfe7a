"""What a variable in `forward` may hold, as far as can be told without running it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._inspect.bytecode import Refusal

# A value is the set of everything that it may be: these marks, and instances of the classes below.
Value = frozenset[Any]
DATA = "data"  # an input, or a tensor or number made during the call
STATE = "state"  # a tensor that outlives the call, or perhaps a view of one
SHAPE = "shape"  # a tensor's whole shape
ROWS = "rows"  # made from the length of a first axis
SIZE = "size"  # made from the length of another axis
CONTEXT = "context"  # no_grad or autocast

NOTHING: Value = frozenset()
FRESH: Value = frozenset({DATA})
SIZES: Value = frozenset({SHAPE, ROWS, SIZE})

READERS = ("get", "keys", "values", "items", "copy")  # methods that leave a container as it is

_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, torch.Size)
_SCALARS_OF_TORCH = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_MAPPINGS = (dict, OrderedDict, nn.ModuleDict, nn.ParameterDict)
_SEQUENCES = (list, tuple, set, frozenset, nn.Sequential, nn.ModuleList, nn.ParameterList)


class Known:
    """An object that exists before the call."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and other.target is self.target


@dataclass(eq=False)
class Box:
    """The containers that one place in the code makes. Tuples and slices also keep their items apart."""

    kind: str = "list"
    items: set[Any] = field(default_factory=set)
    slots: list[set[Any]] = field(default_factory=list)


class Member(NamedTuple):
    """The attribute `name` of something that is not an object to look into: a tensor's method, say."""

    owner: Any
    name: str


class Arguments(NamedTuple):
    positional: list[Value]
    named: dict[str, Value]
    starred: Value = NOTHING  # what * and ** spread, which any parameter may get

    @property
    def all(self) -> Value:
        return self.starred.union(*self.positional, *self.named.values())

    @property
    def first(self) -> Value:
        return self.positional[0] if self.positional else self.all


def union(values: Iterable[Iterable[Any]]) -> Value:
    return NOTHING.union(*values)


def is_scalar(target: Any) -> bool:
    return type(target) in _SCALARS or isinstance(target, (*_SCALARS_OF_TORCH, np.number, np.bool_, Enum))


def known(target: Any) -> Value:
    if not isinstance(target, Tensor):
        return frozenset({Known(target)})
    if type(target) not in (Tensor, nn.Parameter):
        raise Refusal(f"uses a {type(target).__name__}")
    return frozenset({STATE})


def constant(value: Value) -> Any:
    """The one object that `value` can be, or else `...`."""
    only = next(iter(value)) if len(value) == 1 else None
    return only.target if isinstance(only, Known) else ...


def is_mapping(target: Any) -> bool:
    return isinstance(target, _MAPPINGS) and is_container(target)


def is_container(target: Any) -> bool:
    """Whether `target` is a container that can be read without running the user's code."""
    own = type(target)
    base = next((base for base in own.__mro__ if base in _MAPPINGS or base in _SEQUENCES), None)
    methods = (*READERS, "__iter__", "__getitem__", "__len__", "__contains__", "__missing__")
    return base is own or (
        base is not None and all(getattr(own, name, None) is getattr(base, name, None) for name in methods)
    )


def _held(targets: Iterable[Any]) -> Value:
    return union(FRESH if is_scalar(target) else known(target) for target in targets)


def elements(value: Value, part: str = "keys") -> Value:
    """What iterating over `value` gives; with `part="values"`, what indexing it gives."""
    found: set[Any] = set()
    for atom in value:
        if isinstance(atom, Box):
            found |= atom.items
        elif not isinstance(atom, Known):
            found |= {ROWS, SIZE} if atom == SHAPE else {atom} if isinstance(atom, str) else FRESH
        elif is_scalar(atom.target):
            found |= NOTHING if atom.target is None else FRESH
        elif is_container(atom.target):
            found |= _held(getattr(atom.target, part)() if is_mapping(atom.target) else atom.target)
        else:
            raise Refusal(f"reads from a {type(atom.target).__name__}")
    return frozenset(found)


def contents(value: Value) -> Value:
    """The keys and the values in `value`."""
    return elements(value) | elements(value, "values")


def marks(value: Value) -> Value:
    """The marks in `value`, at any depth. Refuses objects whose operators could be the user's code."""
    seen, pending = set(value), list(value)
    while pending:
        atom = pending.pop()
        if isinstance(atom, (str, Member)) or (isinstance(atom, Known) and is_scalar(atom.target)):
            continue
        if not isinstance(atom, Box) and not (isinstance(atom, Known) and is_container(atom.target)):
            raise Refusal(
                f"computes with a {type(atom.target).__name__ if isinstance(atom, Known) else 'function'}"
            )
        inner = contents(frozenset({atom})) - seen
        seen |= inner
        pending += inner
    return frozenset(atom for atom in seen if isinstance(atom, str))
