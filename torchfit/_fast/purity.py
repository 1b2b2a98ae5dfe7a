"""A static proof that a call runs none of the user's code that has effects or hidden inputs.

The bytecode is run on sets of possible values, round after round, until no set grows any more. This
file says where look-ups and calls lead; whatever it does not know, it refuses.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from enum import Enum, EnumMeta
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from torchfit._base.torch_internals import NORM_BASE, has_hooks
from torchfit._fast import trusted
from torchfit._fast.frame import Frame, Impure
from torchfit._fast.values import (
    DATA,
    NOTHING,
    PLAIN,
    ROWS,
    SIZE,
    STATE,
    Arguments,
    Bound,
    Box,
    Known,
    Member,
    Refusal,
    Value,
    check_printable,
    constant,
    containers,
    elements,
    has_special_methods,
    home_of,
    is_container,
    is_library,
    is_scalar,
    is_stock,
    known,
    marks,
    one,
    own_members,
    union,
)

_COLLECTORS = (list, tuple, reversed, iter, dict, OrderedDict, torch.Size)
_ARITHMETIC = (abs, all, any, bool, divmod, float, int, max, min, pow, range, round, str)
_READERS = ("get", "keys", "values", "items", "copy")  # methods that leave a container as it is
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_CALLBACKS = {"key", "distance_function"}  # the parameters through which trusted code calls back
_MOST_ROUNDS = 100


class Super(NamedTuple):
    start: type
    owner: Known


def impurity(function: Callable[..., Any]) -> str | None:
    """Why calling a module or function on tensors may have effects or hidden inputs, or None if it cannot.

    Draws from torch's generator do not count, nor do a normalisation layer's updates of its statistics.
    """
    try:
        Analysis(function)
    except Impure as refusal:
        return str(refusal)
    return None


class Analysis:
    """The proof for one module or function. Making it raises `Impure` if it fails."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.deciders = NOTHING  # the lengths that Python code branches on, or rounds or divides by
        self.round, self.grew = 0, True
        self._frames: dict[FunctionType, Frame] = {}
        self._admitted: set[int] = set()
        self._owned = set(map(id, function.modules())) if isinstance(function, nn.Module) else set()
        self._parts: dict[int, list[Value]] = {}
        subject = "the module" if isinstance(function, nn.Module) else "the function"
        try:
            root = self._frame(lambda: None)
            while self.grew:
                if self.round == _MOST_ROUNDS:
                    raise Refusal("is too involved to inspect")
                self.round, self.grew = self.round + 1, False
                self.call(root, known(function), Arguments([], {}, DATA))
        except Impure:
            raise
        except Refusal as refusal:
            raise Impure(f"{subject} {refusal}") from None
        except Exception as error:  # no proof is a safe answer, whatever stood in its way
            raise Impure(f"{subject} could not be inspected ({error!r})") from error

    def grow(self, held: set[Any], more: Iterable[Any]) -> None:
        before = len(held)
        held.update(more)
        self.grew |= len(held) > before

    def decide(self, value: Value) -> None:
        self.deciders |= marks(value) & (ROWS | SIZE)

    def attribute(self, frame: Frame, value: Value, name: str) -> Value:
        return union(self._attribute(frame, atom, name) for atom in value)

    def call(self, frame: Frame, callee: Value, arguments: Arguments) -> Value:
        """What calling `callee` may return. Refuses a call that may have an effect."""
        return union(self._call(frame, atom, arguments) for atom in callee)

    def _admit(self, module: nn.Module) -> None:
        if id(module) not in self._admitted:
            if has_hooks(module):
                raise Refusal("has hooks")
            union(map(known, (*module.parameters(), *module.buffers())))  # refuses subclasses of Tensor
            self._admitted.update(map(id, module.modules()))

    def _frame(self, function: Any) -> Frame:
        if function not in self._frames:
            code, defaults = function.__code__, function.__defaults__ or ()
            frame = self._frames[function] = Frame(self, function, code)
            outer = [cell.cell_contents for cell in function.__closure__ or ()]
            for name, target in (
                *zip(code.co_freevars, outer, strict=True),
                *zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False),
                *(function.__kwdefaults__ or {}).items(),
            ):
                frame.variables[name] |= known(target)
        return self._frames[function]

    def _attribute(self, frame: Frame, atom: Any, name: str) -> Value:
        if isinstance(atom, Box):  # the field of a named tuple, or a method
            return frozenset(atom.items) if atom.slots else one(Member(atom, name))
        owner = atom.owner if isinstance(atom, Super) else atom
        if isinstance(owner, (Bound, Frame)):
            raise Refusal(f"reads .{name} of a function")
        if not isinstance(owner, Known) or is_scalar(owner.target):
            marked = NOTHING if owner == Known(None) else marks(one(owner))
            return union(trusted.attribute(mark, name) for mark in marked)
        target, kind = owner.target, type(owner.target)
        _check_look_up(target, name)
        if isinstance(target, Enum) and name in ("name", "value") and name not in own_members(kind):
            return known(getattr(target, name))
        classes = kind.__mro__[kind.__mro__.index(atom.start) + 1 if isinstance(atom, Super) else 0 :]
        member = _member(classes, name)
        if isinstance(target, nn.Module):
            self._admit(target)
            if name == "training" and member is None:  # the proof holds for both modes
                return PLAIN
            if name in _STATISTICS and member is None and isinstance(target, NORM_BASE):
                return DATA
            moves = isinstance(target, NORM_BASE) and target.training and target.track_running_stats
            if moves and name == "forward" and id(target) not in self._owned:
                raise Refusal(f"moves the statistics of a {kind.__name__} that is not its submodule")
        if type(member) is property and isinstance(member.fget, FunctionType):
            return self._call(frame, Bound(member.fget, owner), Arguments([], {}))
        if trusted.is_computed(member):
            if name in _READERS and is_container(owner):
                return one(Member(owner, name))
            raise Refusal(f"uses {kind.__name__}.{name}")
        return known(getattr(super(atom.start, target) if isinstance(atom, Super) else target, name, None))

    def _call(self, frame: Frame, atom: Any, arguments: Arguments) -> Value:
        if isinstance(atom, Frame):
            return atom.call(arguments)
        if isinstance(atom, Member):
            if isinstance(atom.owner, str):
                return trusted.call_method(atom, arguments)
            return self._container_method(frame, atom, arguments)
        if isinstance(atom, Bound):
            if is_stock(atom.function):
                return self._stock_method(frame, atom.owner, atom.function.__name__, arguments)
            return self._call(frame, Known(atom.function), arguments.after(one(atom.owner)))
        if atom == Known(None):  # such a call would fail, so it is not made
            return NOTHING
        if isinstance(atom, str):
            marks(arguments.all)  # refuses arguments with operators of their own
        if atom in PLAIN:  # It would fail too, unless it is a tuple's `index` or `count`.
            return NOTHING
        if atom in trusted.CONTEXT or (atom in trusted.LAYER and not marks(arguments.first) & STATE):
            return DATA
        if not isinstance(atom, Known):
            raise Refusal("calls something that is known only at run time")
        target = atom.target
        if isinstance(target, nn.Module):
            trusted.check_call(target)
            return self.call(frame, self._attribute(frame, atom, "forward"), arguments)
        if type(target) is partial:
            named = {name: known(value) for name, value in target.keywords.items()} | arguments.named
            arguments = arguments._replace(named=named).after(*map(known, target.args))
            return self.call(frame, known(target.func), arguments)
        if not isinstance(target, type) and isinstance(type(target).__call__, FunctionType):
            return self.call(frame, known(target.__call__), arguments)
        is_foreign = home_of(target).partition(".")[0] in ("torch", "numpy", "random", "logging")
        if (is_foreign or not isinstance(target, FunctionType)) and arguments.named.keys() & _CALLBACKS:
            raise Refusal("hands a function to code that is not inspected")
        result = trusted.call_function(target, arguments)
        if result is None and isinstance(target, FunctionType) and not is_foreign:
            return self._frame(target).call(arguments)
        if result is None:
            return self._builtin(frame, target, arguments)
        marks(arguments.all)  # refuses arguments with operators of their own
        return result

    def _stock_method(self, frame: Frame, owner: Known, name: str, arguments: Arguments) -> Value:
        module = owner.target
        if id(module) not in self._parts:
            self._admit(module)
            self._parts[id(module)] = list(map(known, trusted.parts_of(module)))
        if name in ("parameters", "buffers", "children"):
            return frame.box(union(map(known, getattr(module, name)())))
        if name in _READERS:
            return self._container_method(frame, Member(owner, name), arguments)
        if not name.endswith(("forward", "flatten_parameters")):
            raise Refusal(f"calls {type(module).__name__}.{name}")
        value = arguments.first
        marks(arguments.all)  # refuses arguments with operators of their own
        if vars(module).get("inplace") and marks(value) & STATE:
            raise Refusal(f"changes a stored tensor with {type(module).__name__}(inplace=True)")
        for part in self._parts[id(module)]:
            if isinstance(module, nn.Sequential):
                value = self.call(frame, part, Arguments([value], {}))
            else:
                value |= self.call(frame, part, Arguments([], {}, DATA | value | arguments.all))
        return DATA | value  # it may hand its input on, as Identity and Dropout do

    def _container_method(self, frame: Frame, method: Member, arguments: Arguments) -> Value:
        value, name = one(method.owner), method.name
        if name in ("get", "pop", "insert"):
            self.decide(arguments.first)
        if name == "update":
            marks(arguments.all)  # refuses keys with a hash of their own
        if name in ("append", "insert", "extend", "update", "reverse", "pop"):
            added = elements(arguments.first) if name in ("extend", "update") else arguments.all
            frame.change(value, added.union(*arguments.named.values()))
        elif name not in _READERS:
            raise Refusal(f"calls .{name}()")
        if name in ("get", "pop"):
            return elements(value) | arguments.all | PLAIN
        return frame.box(frame.box(slots=[elements(value)] * 2) if name == "items" else elements(value))

    def _builtin(self, frame: Frame, function: Any, arguments: Arguments) -> Value:
        name = getattr(function, "__name__", type(function).__name__)
        first, positional = arguments.first, arguments.positional
        if function in _COLLECTORS and len(positional) < 2:
            items = elements(first).union(arguments.starred, *arguments.named.values())
            pairs = containers(items) if function in (dict, OrderedDict) else NOTHING
            if function in (dict, OrderedDict, torch.Size):
                marks(elements(first))  # refuses keys and sizes with code of their own
            return frame.box(items | elements(pairs))
        if _is_record(function):
            return frame.box(slots=[arguments.all] * len(function._fields))
        if function is zip and not arguments.starred:
            return frame.box(frame.box(slots=list(map(elements, positional))))
        if function is enumerate and not arguments.starred:
            count = marks(PLAIN.union(*positional[1:], *arguments.named.values()))
            return frame.box(frame.box(slots=[count, elements(first)]))
        if function is next:
            return elements(first).union(*positional[1:])
        if function is len:
            elements(first)  # refuses a length that is the user's code
            return ROWS if marks(first - containers(first)) & (DATA | STATE) else PLAIN
        if function is isinstance:
            marks(arguments.starred.union(*positional[1:]))  # refuses a class that judges by its own code
            return PLAIN
        if function in (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError):
            return PLAIN
        if function in (getattr, hasattr) and positional[1:] and isinstance(constant(positional[1]), str):
            found = self.attribute(frame, first, constant(positional[1])).union(*positional[2:])
            return found if function is getattr else PLAIN
        if function is super:
            implied = [frozenset(frame.variables[key]) for key in ("__class__", frame.code.co_varnames[0])]
            start, owners = positional or implied
            return frozenset(Super(constant(start), owner) for owner in owners)
        found = marks(arguments.all)
        is_numpy = (function is np.prod or isinstance(function, np.ufunc)) and not found & (DATA | STATE)
        if function is str:
            check_printable(arguments.all)
        if function is sum:  # of numbers, tensors or lists
            lists = containers(elements(first).union(*positional[1:]))
            return found | PLAIN | (frame.box(elements(lists)) if lists else NOTHING)
        if function in _ARITHMETIC or getattr(math, name, None) is function or is_numpy:
            self.decide(found)
            return found - ROWS - SIZE | PLAIN
        raise Refusal(f"calls {name}")


def _member(classes: Iterable[type], name: str) -> Any:
    return next((vars(base)[name] for base in classes if name in vars(base)), None)


def _check_look_up(target: Any, name: str) -> None:
    """Refuse a look-up that runs code other than a descriptor of the object's class."""
    kind = type(target)
    if kind is not SimpleNamespace and own_members(kind).keys() & {"__getattr__", "__getattribute__"}:
        raise Refusal(f"reads from a {kind.__name__}")
    if isinstance(target, ModuleType) and "__getattr__" in vars(target) and name not in vars(target):
        if target.__name__.partition(".")[0] not in ("torch", "numpy"):
            raise Refusal(f"reads {target.__name__}.{name}")
    elif isinstance(target, type) and not (isinstance(target, EnumMeta) and name in target.__members__):
        member = _member(target.__mro__, name)
        if trusted.is_computed(member) and not (is_library(type(member)) and type(member) is not classmethod):
            raise Refusal(f"uses {target.__name__}.{name}")


def _is_record(kind: Any) -> bool:
    """Whether `kind` is a named tuple without methods or properties of the user's."""
    is_named_tuple = isinstance(kind, type) and kind.__bases__ == (tuple,) and hasattr(kind, "_fields")
    if not is_named_tuple or has_special_methods(kind):
        return False
    helpers = ("_fields", "_field_defaults", "_make", "_replace", "_asdict")
    return all(name in (*kind._fields, *helpers) for name in vars(kind) if not name.startswith("__"))
