"""Finds the Python state that a call can reach, and notes it in a snapshot.

It starts from a module and its losses. Containers, layers and tensors are followed at once. Any other
attribute is followed only when code that mentions its name starts to run, which is before that code can read
or change it. So a data set or a logger that merely hangs on the module costs nothing.

An object that keeps its state in C, such as an iterator, a NumPy array or a random generator, cannot be
noted. Code that mentions one is refused.
"""

from __future__ import annotations

import builtins
import functools
import gc
import inspect
import operator
import re
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._fast.code_facts import facts_of
from torchfit._fast.program import Refusal
from torchfit._fast.snapshot import CACHED_FUNCTION, CONTAINERS, MISSING, LiveView, Snapshot
from torchfit._fast.torch_internals import MODULE_MEMBERS, global_hooks
from torchfit._fast.trusted import is_harmless, is_torchs, native_base

_MOST_ITEMS = 10_000  # in one container, since each is compared before a replay
_NUMBERS = {type(None), bool, int, float}
# These never change, and hold nothing that can.
_CONSTANTS = (
    *(object, int, float, complex, str, bytes, range, type(...), type(NotImplemented), re.Pattern),
    *(types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias),
    *(types.UnionType, types.WrapperDescriptorType, types.MethodDescriptorType, types.SimpleNamespace),
    *(types.ClassMethodDescriptorType, type(inspect.FullArgSpec.args)),  # a field of a named tuple
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, torch.Size),
    *(np.ufunc, *np.sctypeDict.values()),
    type(getattr(functools, "Placeholder", None)),  # new in Python 3.14
)
# These never change either, but what they hold may.
_WRAPPERS = (tuple, frozenset, slice, partial, types.MethodType, property, staticmethod, classmethod)


class Guard(Snapshot):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()  # all that the code which has run mentions
        self.may_write = False  # whether that code can change Python state at all
        self._looks_up_names = False  # as `getattr` does. Then any text that it can reach may be a name.
        self._texts: set[str] = set()
        self._name_pieces: set[str] = set()  # of which it may build such names
        self.cached_code: set[types.CodeType] = set()  # its results outlive the call
        self._seen: dict[int, Any] = {}
        self._unmentioned: defaultdict[str, list[Any]] = defaultdict(list)
        self._not_yet_run: defaultdict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        self._entered: set[tuple[types.CodeType, int]] = set()  # each with the id of its globals
        self._known_code: set[types.CodeType] = set()  # also of the functions that the call makes
        self._python_modules: list[types.ModuleType] = []
        for hooks in global_hooks():
            self.note(hooks, "a global hook")

    def undo_own_changes(self) -> list[str]:
        """Put back what the watched code has changed, and name it. If it cannot write, another thread has."""
        if not self.may_write or self.holds():
            return []
        changed = self.changed_names() or ["its state"]
        self.restore()
        return changed

    def has_met(self, value: object) -> bool:
        return id(value) in self._seen

    def knows(self, code: types.CodeType) -> bool:
        """Whether `code` belongs to a function that was noted, or that such a function makes."""
        return code in self._known_code or code in self._not_yet_run

    def enter(self, frame: types.FrameType) -> None:
        """Note all that a function can reach. Call it as the function starts."""
        code, scope = frame.f_code, frame.f_globals
        facts = facts_of(code)
        for function in self._not_yet_run.pop(code, ()):
            self._note_closure(function)
            self._note_attributes(function, function.__name__)
            self.add_defaults(function)
        if facts.lists_attributes:
            self._note_all_attributes(frame, facts.names)
        if (code, id(scope)) in self._entered:
            return
        self._entered.add((code, id(scope)))
        self._known_code.update([code, *(one for one in code.co_consts if type(one) is types.CodeType)])
        self.may_write |= facts.may_write
        if facts.looks_up_names and not self._looks_up_names:
            self._looks_up_names = True
            self._mention(list(self._texts))
        if not facts.name_pieces <= self._name_pieces:
            self._name_pieces |= facts.name_pieces
            self._mention_computed(chain(self._unmentioned, *map(_users_globals, self._python_modules)))
        self._mention(facts.names)
        for name in facts.global_names:
            self._note_global(scope, name)
            if name not in scope:
                self._note_global(frame.f_builtins, name)
        for name in facts.imports:
            self.note((sys.modules.get(name), sys.modules.get(name.partition(".")[0])), name)
        if facts.calls_back:
            for owner in (scope, vars(builtins), *map(vars, self._python_modules)):
                for name in owner.keys() & set(code.co_names):
                    self._refuse_if_harmful(owner[name])

    def _note_all_attributes(self, frame: types.FrameType, names: frozenset[str]) -> None:
        """`vars` may be applied to an argument, to a global, or to a member of theirs that the code names."""
        owners = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
        owners += [member for one in owners for member in map(_attributes_of(one).get, names)]
        for owner in filter(self.has_met, owners):
            for name, member in list(_attributes_of(owner).items()):
                self.note(member, name)

    def _mention_computed(self, names: Iterable[str]) -> None:
        """`getattr(self, f"head_{n}")` may reach any of the `names` that starts or ends with "head_"."""
        if pieces := tuple(self._name_pieces):
            self._mention([name for name in names if name.startswith(pieces) or name.endswith(pieces)])

    def _mention(self, names: Iterable[str]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            for value in self._unmentioned.pop(name, ()):
                self.note(value, name)
            for module in list(self._python_modules):
                if name in vars(module):
                    self._note_global(vars(module), name)

    def _note_global(self, scope: dict[str, Any], name: str) -> None:
        if self.add_global(scope, name):
            value = scope.get(name)
            # A built-in function is judged when it is called, so that a `print` which is turned off is fine.
            if type(value) is types.BuiltinFunctionType:
                value = value.__self__ if isinstance(value.__self__, CONTAINERS) else None
            if scope is not vars(nn.functional):  # there it only matters that nothing is replaced
                self.note(value, name)

    def note(self, value: Any, name: str) -> None:
        """Note `value` and what it holds. None of the user's code runs for this."""
        kind: Any = type(value)
        if kind is str:
            self._texts.add(value)
            self._mention([value] if self._looks_up_names else [])
        if kind is str or kind in _NUMBERS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is Tensor or kind is nn.Parameter:
            self.add_tensor(value)
            self._note_attributes(value, name)
        elif kind is types.FunctionType:
            self._note_function(value)
        elif kind is types.BuiltinFunctionType:
            self._refuse_if_harmful(value)
            self.note(value.__self__, name)
        elif issubclass(kind, types.ModuleType):
            self._note_python_module(value)
        elif issubclass(kind, type):
            self._note_class(value)
        else:
            self._note_native_state(value, name)
            if kind is not native_base(kind) or kind is types.SimpleNamespace:
                self._note_attributes(value, name)
                self.note(kind, name)
                self.add_class_of(value)

    def _refuse_if_harmful(self, value: Any) -> None:
        if type(value) is types.BuiltinFunctionType and not is_harmless(value):
            raise Refusal(f"it may call {value.__name__}")

    def _note_native_state(self, value: Any, name: str) -> None:
        """What `value` holds by being of a type that is written in C."""
        base: Any = native_base(type(value))  # type: ignore[arg-type]
        parts: Iterable[Any] = ()
        if base in CONTAINERS:
            if base.__len__(value) > _MOST_ITEMS:
                raise Refusal(f"it uses `{name}`, a very long {base.__name__}")
            if issubclass(base, dict):
                noted = self.add_contents(value, name, base.keys(value), base.values(value))  # type: ignore[arg-type]
            else:
                noted = self.add_contents(
                    value, name, (), value if type(value) is base else LiveView(partial(base.__iter__, value))
                )
            parts = [*(key for key in noted.saved_keys if not isinstance(key, type)), *noted.saved_values]
            if base is defaultdict:  # reading it may add a key
                parts, self.may_write = [*parts, value.default_factory], True
        elif base is ContextVar:
            parts = self.add_contents(value, name, (), LiveView(lambda: [value.get(None)])).saved_values
        elif base is operator.attrgetter:
            self._mention(".".join(value.__reduce__()[1]).split("."))
        elif base is weakref.ref:
            parts = [value()]
        elif base in _WRAPPERS or base is types.MappingProxyType:
            parts = gc.get_referents(value)
        elif base is CACHED_FUNCTION:
            self.cached_code.add(getattr(value.__wrapped__, "__code__", None))  # type: ignore[arg-type]
            results = _cached_results(value)
            self.add_contents(value, name, (), LiveView(partial(_still_cached, value, results)))
            parts = [value.__wrapped__, *results]
        elif base is type(np.prod):  # NumPy wraps each of its functions in this
            parts = [inspect.unwrap(value)]
        elif base not in _CONSTANTS and not issubclass(base, np.dtype) and base.__module__ != "typing":
            raise Refusal(f"it uses `{name}`, a {type(value).__name__}, whose state cannot be seen")
        for part in parts:
            self.note(part, name)

    def _note_attributes(self, value: Any, name: str) -> None:
        kind: Any = type(value)
        if kind.__dictoffset__:
            own = object.__getattribute__(value, "__dict__")
            self.add_contents(own, name, own.keys(), own.values())
            self._follow_members(own.items(), kind)
        if slots := _slots_of(kind):
            view = LiveView(lambda: [_slot_value(slot, value) for slot in slots.values()])
            noted = self.add_contents(value, name, slots, view, is_inline=True)
            self._follow_members(zip(slots, noted.saved_values, strict=True), kind)

    def _follow_members(self, members: Iterable[tuple[str, Any]], kind: type) -> None:
        """torch's own code is not watched, so what it reads from an object of this `kind` is followed now."""
        read_by_torch = _names_read_by_torch(kind)
        by_name = dict(members)
        self._mention_computed(by_name)
        for name, member in by_name.items():
            if name in self.names or name in read_by_torch:
                self.note(member, name)
            elif type(member) not in _NUMBERS:
                self._unmentioned[name].append(member)

    def _note_class(self, kind: type) -> None:
        if native_base(kind) is kind:
            if not is_harmless(kind):
                raise Refusal(f"it uses {kind.__name__}, whose state cannot be seen")
            return
        for base in (*kind.__bases__, type(kind)):
            if native_base(base) is not base:
                self.note(base, base.__name__)
        if is_torchs(kind):
            return
        members = vars(kind)
        self.add_contents(kind, kind.__name__, members.keys(), members.values())
        self._follow_members(members.items(), kind)
        for name, member in members.items():
            # Python calls special methods without a mention, and torch calls `forward`.
            is_method = type(member) in (types.FunctionType, property, staticmethod, classmethod)
            if is_method or (name.startswith("__") and callable(member)):
                self.note(member, name)

    def _note_function(self, function: types.FunctionType) -> None:
        if is_torchs(function):  # it may wrap the user's own, as `torch.no_grad()` does
            self._note_closure(function)
        else:
            self._not_yet_run[function.__code__].append(function)
        if any(not name.startswith("__") for name in vars(function)):
            self._note_attributes(function, function.__name__)

    def _note_closure(self, function: types.FunctionType) -> None:
        self.note((function.__defaults__, function.__kwdefaults__), "a default argument")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            view = LiveView(partial(gc.get_referents, cell))  # `cell_contents` would raise for an empty one
            for content in self.add_contents(cell, name, (), view, is_inline=True).saved_values:
                self.note(content, name)

    def _note_python_module(self, module: types.ModuleType) -> None:
        if (is_torchs(module) and module is not nn.functional) or module in (sys, builtins):
            return
        scope = vars(module)
        self._python_modules.append(module)
        self._mention_computed(_users_globals(module))
        self.note(scope.get("__getattr__"), "__getattr__")
        self.note(type(module), "the module")
        for name in self.names & scope.keys():
            self._note_global(scope, name)


def _cached_results(function: Any) -> list[Any]:
    """What an `lru_cache` holds. Python lists the entries of a bounded one first, and then its dict."""
    parts = gc.get_referents(function)
    *entries, cache = parts[: list(map(id, parts)).index(id(function.__wrapped__))]
    return list(cache.values()) if function.cache_parameters()["maxsize"] is None else entries


def _still_cached(function: Any, results: list[Any]) -> list[Any]:
    """A cache may grow without harm. One that loses a result would compute it again, maybe differently."""
    present = set(map(id, _cached_results(function)))
    return [result for result in results if id(result) in present]


def _users_globals(module: types.ModuleType) -> list[str]:
    """No setting is looked up by a computed name in Python's own modules, and their caches are large."""
    return [] if module.__name__.partition(".")[0] in sys.stdlib_module_names else list(vars(module))


def _attributes_of(value: Any) -> dict[str, Any]:
    is_plain = type(value).__dictoffset__ and not issubclass(type(value), (type, types.ModuleType))
    return object.__getattribute__(value, "__dict__") if is_plain else {}


def _slot_value(slot: Any, owner: object) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


@lru_cache(maxsize=1024)
def _slots_of(kind: type) -> dict[str, Any]:
    members = (pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}


@lru_cache(maxsize=1024)
def _names_read_by_torch(kind: type) -> frozenset[str]:
    """The attributes that the methods of torch's classes among the bases of `kind` mention."""
    bases = [
        base for base in kind.__mro__ if is_torchs(base) and base not in (nn.Module, Tensor, nn.Parameter)
    ]
    methods = [
        inspect.unwrap(one) for base in bases for one in vars(base).values() if inspect.isfunction(one)
    ]
    names = frozenset(
        name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names
    )
    return names | MODULE_MEMBERS | {"forward"} if issubclass(kind, nn.Module) else names
