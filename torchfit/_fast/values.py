"""What a variable in `forward` may hold, as far as can be told without running it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum, EnumMeta
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# A value is the set of everything that it may be: these marks, and instances of the classes below.
Value = frozenset[Any]
NOTHING: Value = frozenset()
DATA: Value = frozenset({"data"})  # an input, or what torch made during the call
STATE: Value = frozenset({"state"})  # a tensor that outlives the call, or perhaps a view of one
PLAIN: Value = frozenset({"plain"})  # some number or text
ROWS: Value = frozenset({"rows"})  # made from a whole shape, or from the length of a first axis
SIZE: Value = frozenset({"size"})  # made from the length of another axis
SLICE: Value = frozenset({"slice"})


class Refusal(Exception):
    """Something could not be shown to be safe. The message says what, for the user."""


class Known:
    """An object that exists before the call."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and other.target is self.target


class Box:
    """The containers that one place in the code makes. Tuples also keep their items apart, in slots."""

    def __init__(self, slots: int) -> None:
        self.items: set[Any] = set()
        self.slots: list[set[Any]] = [set() for _ in range(slots)]


class Bound(NamedTuple):
    function: FunctionType
    owner: Known


class Member(NamedTuple):
    """The attribute `name` of a mark or a container: a tensor's method, say."""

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

    def after(self, *values: Value) -> Arguments:
        return Arguments([*values, *self.positional], self.named, self.starred)

    def by_name(self, code: CodeType) -> dict[str, Value]:
        """What each parameter of `code` may get, its default aside."""
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = self.named | dict(zip(names[: code.co_argcount], self.positional, strict=False))
        return {name: given.get(name, self.starred) for name in names}


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def one(atom: Any) -> Value:
    return frozenset({atom})


def union(values: Iterable[Iterable[Any]]) -> Value:
    return NOTHING.union(*values)


_LITERALS = {type(None), type(...), bool, int, float, complex, str, bytes, range, torch.Size}
_SETTINGS = (np.number, np.bool_, torch.dtype, torch.device, torch.memory_format, torch.layout)
_MAPPINGS = (dict, nn.ModuleDict, nn.ParameterDict)
_CONTAINERS = (*_MAPPINGS, list, tuple, set, frozenset, nn.Sequential, nn.ModuleList, nn.ParameterList)
_CODE = (FunctionType, BuiltinFunctionType, CodeType, np.ufunc)
_PLAIN_BASES = {*_CONTAINERS, *_LITERALS, *_CODE, OrderedDict, Generic, object}
# Classes of these kinds are plain too, where one of these libraries defines them.
_PLAIN_KINDS, _LIBRARIES = (type, ModuleType, Enum, np.generic), words("builtins abc enum numpy torch")
# No operator, comparison, conversion or loop runs these. Every other special method is refused.
_HARMLESS_METHODS = {
    f"__{name}__"
    for name in words(
        """new init post_init init_subclass call dict weakref setattr delattr annotate annotate_func
        getstate setstate getnewargs reduce reduce_ex copy deepcopy replace"""
    )
}
_MOST_OBJECTS = 1000  # in one container, so that a data set's list of samples is not walked


def home_of(function: Any) -> str:
    """The module whose code `function` runs. A wrapper's `__module__` names that of the function it wraps."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "")
    return getattr(function, "__module__", None) or ""


def is_stock(member: Any) -> bool:
    return home_of(member).startswith("torch.nn.modules.")


def is_library(item: Any) -> bool:
    return home_of(item).partition(".")[0] in _LIBRARIES


def _is_plain(base: type) -> bool:
    return base in _PLAIN_BASES or is_stock(base) or (issubclass(base, _PLAIN_KINDS) and is_library(base))


def own_members(kind: type) -> dict[str, Any]:
    """What a class defines, apart from Python's plain types and torch's layers."""
    bases = [base for base in kind.__mro__ if not _is_plain(base)]
    return {name: member for base in reversed(bases) for name, member in vars(base).items()}


def is_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__get__")


def has_special_methods(kind: type) -> bool:
    """Whether Python or torch may run code of this class without a call that names it."""
    for name, member in own_members(kind).items():
        is_special = name.startswith("__") and name.endswith("__") and name not in _HARMLESS_METHODS
        if not (is_special and (callable(member) or is_descriptor(member))):
            continue
        # Named tuples and enums are given some methods by the code that makes their classes.
        is_given = home_of(getattr(member, "__func__", member)) in ("collections", "enum")
        if not is_given and getattr(member, "__objclass__", None) not in _LITERALS:
            return True
    return False


def is_scalar(target: Any) -> bool:
    return type(target) in _LITERALS or (isinstance(target, _SETTINGS) and is_library(type(target)))


def known(target: Any) -> Value:
    if type(target) in (Tensor, nn.Parameter):
        return STATE
    kind = type(target)
    has_own_class = any("__class__" in vars(base) for base in kind.__mro__[:-1])
    if has_own_class or isinstance(kind.__getattribute__, FunctionType):  # Even `isinstance` would run these.
        raise Refusal(f"reads from a {kind.__name__}")
    if isinstance(target, (Tensor, torch.Generator)):  # code of its own, or random state of its own
        raise Refusal(f"uses a {type(target).__name__}")
    if type(target) is slice:
        return sliced(known(target.start), known(target.stop), known(target.step))
    if type(target) is MethodType and isinstance(target.__func__, FunctionType):
        return one(Bound(target.__func__, Known(target.__self__)))
    return one(Known(target))


def check_operators(target: Any) -> None:
    """Refuse an object whose truth, items, hash, text, comparisons or arithmetic are code of its own."""
    if is_scalar(target):
        return
    if isinstance(target, EnumMeta):
        members = list(target.__members__.values())  # type: ignore[var-annotated]
        marks(union(map(known, members)))
    elif isinstance(target, Enum):
        marks(known(target._value_))
    is_indexed = (
        isinstance(target, type) and type(own_members(target).get("__class_getitem__")) is classmethod
    )
    if is_indexed or has_special_methods(type(target)):
        raise Refusal(f"computes with a {type(target).__name__}")


def check_printable(value: Value) -> None:
    """Refuse to make text of a layer or a method, since that asks every layer within for its own."""
    for atom in _at_any_depth(value):
        if isinstance(atom, Bound) or (isinstance(atom, Known) and isinstance(atom.target, nn.Module)):
            raise Refusal("formats a layer or a method")


def constant(value: Value) -> Any:
    """The one object that `value` can be, or else `...`."""
    only = next(iter(value)) if len(value) == 1 else None
    return only.target if isinstance(only, Known) else ...


def is_later_axis(index: Value) -> bool:
    axis = constant(index - SLICE - SIZE)
    return isinstance(axis, int) and axis != 0


def sliced(start: Value, stop: Value, step: Value = NOTHING) -> Value:
    marks(start | stop | step)  # Refuses bounds with code of their own.
    # torch leaves no trace of x[:100, 0] in a small batch, so such a slice is a branch on a length.
    hidden = NOTHING if constant(stop) in (None, -2, -1, 1, 2) else SIZE
    return SLICE | start | hidden | ((stop | step) & (ROWS | SIZE))


def is_container(atom: Any) -> bool:
    return isinstance(atom, Box) or (isinstance(atom, Known) and isinstance(atom.target, _CONTAINERS))


def _held(container: Any) -> Value:
    items = [*container, *(container.values() if isinstance(container, _MAPPINGS) else ())]
    objects = [item for item in items if type(item) not in _LITERALS]
    if len(objects) > _MOST_OBJECTS:
        raise Refusal(f"reads from a long {type(container).__name__}")
    if isinstance(container, (dict, set, frozenset)):  # A look-up compares with the keys.
        marks(union(known(key) for key in container if type(key) not in _LITERALS))
    return union(map(known, objects)) | (PLAIN if len(objects) < len(items) else NOTHING)


def containers(value: Value) -> Value:
    return frozenset(filter(is_container, value))


def check_lists(value: Value) -> None:
    """Refuse a list of tensors that torch is to turn into one tensor: no observer sees it read them."""
    if marks(containers(value)) & (DATA | STATE):
        raise Refusal("reads the values of a list of tensors")


def elements(value: Value) -> Value:
    """What iterating over `value` or indexing it gives. Keys and values are not told apart."""
    found: set[Any] = set()
    for atom in value:
        if isinstance(atom, Box):
            found |= atom.items
        elif isinstance(atom, Known):
            check_operators(atom.target)
            found |= _held(atom.target) if is_container(atom) else PLAIN
        else:
            found |= {atom} if isinstance(atom, str) else {atom.owner} if isinstance(atom, Member) else PLAIN
    return frozenset(found)


def _at_any_depth(value: Value) -> Value:
    while not (inner := elements(value)) <= value:
        value |= inner
    return value


def marks(value: Value) -> Value:
    """The marks in `value`, at any depth. It refuses every object there that has special methods."""
    return frozenset(atom for atom in _at_any_depth(value) if isinstance(atom, str))
