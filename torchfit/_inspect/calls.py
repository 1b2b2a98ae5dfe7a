"""Where attribute look-ups and calls in `forward` lead."""

from __future__ import annotations

import builtins
import inspect
import math
from collections import OrderedDict
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from torchfit._inspect import trusted
from torchfit._inspect.bytecode import Refusal
from torchfit._inspect.values import (
    CONTEXT,
    DATA,
    FRESH,
    NOTHING,
    READERS,
    ROWS,
    SIZES,
    STATE,
    Arguments,
    Box,
    Known,
    Member,
    Value,
    constant,
    contents,
    elements,
    is_container,
    is_scalar,
    known,
    marks,
    union,
)

if TYPE_CHECKING:
    from torchfit._inspect.frame import Frame

_COLLECTORS = (list, tuple, reversed, iter, dict, OrderedDict, torch.Size)
_ARITHMETIC = (abs, all, any, bool, divmod, float, int, max, min, pow, range, round, slice, str, sum)
_MISSING = object()


class Bound(NamedTuple):
    function: FunctionType
    owner: Known


class Super(NamedTuple):
    start: type
    owner: Known


class Nested(NamedTuple):
    """A function, lambda or comprehension made during the call."""

    code: CodeType
    parent: Frame


def attribute(frame: Frame, atom: Any, name: str) -> Value:
    if isinstance(atom, Box):  # a method, or the field of a named tuple
        return frozenset({Member(atom, name)} if hasattr(list, name) or hasattr(dict, name) else atom.items)
    if isinstance(atom, Super):
        classes = type(atom.owner.target).__mro__
        return _bind(frame, _class_member(classes[classes.index(atom.start) + 1 :], name), atom.owner, name)
    if isinstance(atom, (str, Member)):
        return frozenset({trusted.tensor_attribute(atom if isinstance(atom, str) else DATA, name)})
    if not isinstance(atom, Known):
        raise Refusal(f"reads .{name} of a function")
    target, kind = atom.target, type(atom.target)
    if is_scalar(target):
        return NOTHING if target is None else attribute(frame, DATA, name)
    if name in READERS and hasattr(kind, name) and is_container(target):
        return frozenset({Member(atom, name)})
    if isinstance(target, (ModuleType, type)):
        member = inspect.getattr_static(target, name, _MISSING)
        if member is _MISSING:
            raise Refusal(f"reads {target.__name__}.{name}")
        return known(member.__func__ if isinstance(member, staticmethod) else member)
    if isinstance(target, nn.Module):
        frame.analysis.admit(target)
    elif hasattr(kind, "__getattr__") or isinstance(kind.__getattribute__, FunctionType):
        raise Refusal(f"reads from a {kind.__name__}")
    member = _class_member(kind.__mro__, name)
    if (
        member is _MISSING
        or isinstance(member, MemberDescriptorType)
        or (not isinstance(member, property) and name in getattr(target, "__dict__", ()))
    ):
        return known(getattr(target, name, None))
    return _bind(frame, member, atom, name)


def _class_member(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), _MISSING)


def _bind(frame: Frame, member: Any, owner: Known, name: str) -> Value:
    if isinstance(member, FunctionType):
        return frozenset({Bound(member, owner)})
    if isinstance(member, staticmethod):
        return known(member.__func__)
    if type(member) is property and isinstance(member.fget, FunctionType):
        return call(frame, Bound(member.fget, owner), Arguments([], {}))
    if member is _MISSING or hasattr(member, "__get__"):
        raise Refusal(f"uses {type(owner.target).__name__}.{name}")
    return known(member)


def call(frame: Frame, atom: Any, arguments: Arguments) -> Value:
    """What calling `atom` may return. Refuses a call that may have an effect."""
    if isinstance(atom, Member):
        if isinstance(atom.owner, str):
            return trusted.call_tensor_method(atom, arguments)
        return _container_method(frame, atom.owner, atom.name, arguments)
    if isinstance(atom, Nested):
        return frame.follow(atom, arguments)
    if isinstance(atom, Bound):
        function, owner = atom
        if trusted.is_stock_method(function):
            return _stock_method(frame, atom, arguments)
        positional = [frozenset({owner}), *arguments.positional]
        return frame.follow(function, arguments._replace(positional=positional), owner)
    if atom == CONTEXT:  # the end of a `with` block
        return FRESH
    if not isinstance(atom, Known):
        raise Refusal("calls something that is known only at run time")
    target = atom.target
    if isinstance(target, nn.Module):
        return union(call(frame, method, arguments) for method in attribute(frame, atom, "forward"))
    if trusted.is_torch_function(target):
        return trusted.call_torch_function(target, arguments)
    if isinstance(target, FunctionType):
        return frame.follow(target, arguments)
    if isinstance(target, MethodType) and isinstance(target.__func__, FunctionType):
        return call(frame, Bound(target.__func__, Known(target.__self__)), arguments)
    if type(target) is partial:
        named = {name: known(value) for name, value in target.keywords.items()} | arguments.named
        positional = [*map(known, target.args), *arguments.positional]
        return call(frame, Known(target.func), Arguments(positional, named, arguments.starred))
    return NOTHING if target is None else _builtin(frame, target, arguments)


def _stock_method(frame: Frame, method: Bound, arguments: Arguments) -> Value:
    module, name = method.owner.target, method.function.__name__
    trusted.check_stock_base(module)
    if name in ("parameters", "buffers", "children"):
        return frame.box(union(map(known, getattr(module, name)())))
    if name == "flatten_parameters":
        return FRESH
    if not name.endswith("forward"):
        raise Refusal(f"calls {type(module).__name__}.{name}")
    if isinstance(module, nn.Sequential):
        value = arguments.first
        for position, layer in enumerate(module):
            with frame.at(position):
                value = call(frame, Known(layer), Arguments([value], {}))
        return value
    stored = STATE in marks(arguments.all if name == "forward" else arguments.first)
    if stored and getattr(module, "inplace", False):
        raise Refusal(f"changes a stored tensor with {type(module).__name__}(inplace=True)")
    result = FRESH | {STATE} if stored else FRESH
    # A transformer runs whatever layers and activation it was given.
    for part in [*filter(callable, vars(module).values()), *_layers(module)]:
        result |= marks(call(frame, Known(part), Arguments([], {}, result))) & {STATE}
    return result


def _layers(module: nn.Module) -> list[nn.Module]:
    groups = (_layers(child) if isinstance(child, nn.ModuleList) else [child] for child in module.children())
    return [layer for group in groups for layer in group]


def _container_method(frame: Frame, owner: Box | Known, name: str, arguments: Arguments) -> Value:
    value = frozenset({owner})
    if isinstance(owner, Box) and name in ("append", "insert", "extend", "update"):
        added = arguments.all if name in ("append", "insert") else contents(arguments.first)
        frame.analysis.grow(owner.items, added.union(*arguments.named.values()))
        return FRESH
    if name in ("get", "pop"):
        frame.decide(arguments.first)
        return elements(value, "values").union(arguments.starred, *arguments.positional[1:])
    if name == "items":
        return frame.box(frame.box(NOTHING, "tuple", [elements(value), elements(value, "values")]))
    if name in READERS:
        return frame.box(contents(value) if name == "copy" else elements(value, name))
    if name == "reverse":
        return FRESH
    raise Refusal(f"calls .{name}()")


def _builtin(frame: Frame, function: Any, arguments: Arguments) -> Value:
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(function, (type, BuiltinFunctionType)):
        raise Refusal(f"calls {name}")
    first, positional = arguments.first, arguments.positional
    if function in _COLLECTORS and len(positional) < 2:
        items = union(map(contents if function in (dict, OrderedDict) else elements, positional))
        if function in (dict, OrderedDict):  # it may have been given pairs
            items |= elements(frozenset(atom for atom in items if isinstance(atom, Box)))
        return frame.box(
            items.union(arguments.starred, elements(arguments.starred), *arguments.named.values())
        )
    if isinstance(function, type) and function.__bases__ == (tuple,) and hasattr(function, "_fields"):
        return frame.box(arguments.all)
    if function in (zip, enumerate) and not arguments.starred:
        columns = list(map(elements, positional)) if function is zip else [FRESH, elements(first)]
        frame.decide(union([*arguments.named.values(), *(positional[1:] if function is enumerate else ())]))
        return frame.box(frame.box(NOTHING, "tuple", columns))
    if function is next and all(isinstance(atom, Box) for atom in first):
        return elements(first).union(*positional[1:])
    if function is len:
        elements(first)
        return (
            frozenset({ROWS})
            if any(atom in (DATA, STATE) or isinstance(atom, Member) for atom in first)
            else FRESH
        )
    if function is isinstance or (
        isinstance(function, type) and issubclass(function, Exception) and _is_builtin(function)
    ):
        return FRESH
    if (
        function in (getattr, hasattr)
        and len(positional) > 1
        and isinstance(key := constant(positional[1]), str)
    ):
        found = union(attribute(frame, atom, key) for atom in first).union(*positional[2:])
        return found if function is getattr else FRESH
    if function is super:
        start, owner = positional or (
            frame.load_name("__class__"),
            frame.load_name(frame.code.co_varnames[0]),
        )
        if isinstance(constant(start), type) and isinstance(constant(owner), nn.Module):
            return frozenset({Super(constant(start), Known(constant(owner)))})
    if function in _ARITHMETIC or getattr(math, name, None) is function:
        if function is not sum:
            frame.decide(arguments.all)
        return FRESH | (marks(arguments.all) & (SIZES | {STATE} if function is sum else {STATE}))
    raise Refusal(f"calls {name}")


def _is_builtin(function: Any) -> bool:
    return getattr(builtins, function.__name__, None) is function
