"""Runs one function's bytecode on sets of possible values, taking every branch."""

from __future__ import annotations

import builtins
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from torch import nn

from torchfit._inspect import calls, trusted
from torchfit._inspect.bytecode import Refusal, operations
from torchfit._inspect.values import (
    CONTEXT,
    FRESH,
    NOTHING,
    ROWS,
    SHAPE,
    SIZE,
    SIZES,
    STATE,
    Arguments,
    Box,
    Known,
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
    from torchfit._inspect.purity import Analysis

_NULL: Value = frozenset({None})
_MAX_DEPTH = 40


class Impure(Exception):
    """A refusal that names the function it arose in."""


class Frame:
    """One function as called from one place. Its `do_` methods are the operations of `bytecode`."""

    def __init__(self, analysis: Analysis, code: CodeType, scope: dict[str, Any], depth: int) -> None:
        self.analysis, self.code, self.scope, self.depth = analysis, code, scope, depth
        self.variables: dict[str, set[Any]] = defaultdict(set)
        self.read_only: set[str] = set()
        self.results: set[Any] = set()
        self.stack: list[Value] = []
        self.place: Any = None
        self.made: dict[Any, Any] = {}  # the boxes and frames of each place
        self.arrivals: dict[int, list[set[Any]]] = {}  # the stack at each label

    @contextmanager
    def at(self, position: int) -> Iterator[None]:
        """Tell apart the calls that one instruction makes in turn."""
        outer, self.place = self.place, (self.place, position)
        yield
        self.place = outer

    def box(self, items: Value, kind: str = "list", slots: Sequence[Value] = ()) -> Value:
        box = self.made.setdefault((self.place, kind, len(slots)), Box(kind, set(), [set() for _ in slots]))
        for held, more in zip([box.items, *box.slots], [items.union(*slots), *slots], strict=True):
            self.analysis.grow(held, more)
        return frozenset({box})

    def decide(self, value: Value) -> None:
        self.analysis.deciders |= marks(value) & SIZES

    def load_name(self, name: str) -> Value:
        return frozenset(self.variables[name])

    def follow(self, function: FunctionType | calls.Nested, arguments: Arguments, owner: Any = None) -> Value:
        """What `function` may return for `arguments`."""
        key = (self.place, function, owner)
        if key not in self.made:
            self.made[key] = self._open(function)
        frame: Frame = self.made[key]
        try:
            frame._receive(arguments)
            return frame._run()
        except Refusal as refusal:
            name = function.__qualname__ if isinstance(function, FunctionType) else None
            raise (Impure(f"{name.rpartition('<locals>.')[2]} {refusal}") if name else refusal) from None

    def _open(self, function: FunctionType | calls.Nested) -> Frame:
        if self.depth > _MAX_DEPTH:
            raise Refusal("is recursive")
        if isinstance(function, calls.Nested):
            frame = Frame(self.analysis, function.code, function.parent.scope, self.depth + 1)
            frame.variables.update({name: function.parent.variables[name] for name in frame.code.co_freevars})
            frame.read_only = function.parent.read_only
            return frame
        code, defaults = function.__code__, function.__defaults__ or ()
        if trusted.home_of(function).partition(".")[0] in (
            "torch",
            "numpy",
            "random",
            "logging",
        ):
            raise Refusal(f"calls {function.__module__}.{function.__name__}")
        frame = Frame(self.analysis, code, function.__globals__, self.depth + 1)
        frame.read_only = set(code.co_freevars)
        for name, target in (
            *zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True),
            *zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False),
            *(function.__kwdefaults__ or {}).items(),
        ):
            frame.variables[name] |= known(target)
        return frame

    def _receive(self, arguments: Arguments) -> None:
        code, (positional, named, starred) = self.code, arguments
        count = code.co_argcount + code.co_kwonlyargcount
        given = {**named, **dict(zip(code.co_varnames[: code.co_argcount], positional, strict=False))}
        for name in code.co_varnames[:count]:
            self.analysis.grow(self.variables[name], given.pop(name, starred))
        self.place = None
        rest = starred.union(*positional[code.co_argcount :], *given.values())
        collectors = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        for name in code.co_varnames[count : count + collectors]:
            self.analysis.grow(self.variables[name], self.box(rest | FRESH))

    def _run(self) -> Value:
        self.stack, reachable = [], True
        for place, (name, *arguments) in enumerate(operations(self.code)):
            self.place = place
            if name == "label":
                if reachable:
                    self.do_branch(arguments[0])
                if reachable := arguments[0] in self.arrivals:
                    self.stack = [frozenset(value) for value in self.arrivals[arguments[0]]]
            elif name == "stop":
                reachable = False
            elif reachable:
                getattr(self, f"do_{name}")(*arguments)
        results = frozenset(self.results)
        return self.box(results) if self.code.co_flags & inspect.CO_GENERATOR else results

    def do_refuse(self, reason: str) -> None:
        raise Refusal(reason)

    def do_pop(self, count: int) -> list[Value]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def do_copy(self, depth: int) -> None:
        self.stack.append(self.stack[-depth])

    def do_swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    def do_null(self) -> None:
        self.stack.append(_NULL)

    def do_constant(self, target: Any) -> None:
        self.stack.append(known(target))

    def do_load(self, name: str) -> None:
        self.stack.append(self.load_name(name))

    def do_store(self, name: str) -> None:
        if name in self.read_only:
            raise Refusal(f"sets the outer variable {name}")
        self.analysis.grow(self.variables[name], self.stack.pop())

    def do_load_global(self, name: str) -> None:
        self.do_constant(self.scope[name] if name in self.scope else getattr(builtins, name, None))

    def do_attribute(self, name: str) -> None:
        self.stack.append(union(calls.attribute(self, atom, name) for atom in self.stack.pop()))

    def do_function(self, extras: int) -> None:
        code = constant(self.do_pop(extras + 1)[-1])
        self.stack.append(frozenset({calls.Nested(code, self)}))

    def do_call(self, count: int, keywords: tuple[str, ...]) -> None:
        callee, *values = (value for value in self.do_pop(count) if value != _NULL)
        split = len(values) - len(keywords)
        arguments = Arguments(values[:split], dict(zip(keywords, values[split:], strict=True)))
        self.stack.append(union(calls.call(self, atom, arguments) for atom in callee))

    def do_call_starred(self, slots: int, count: int) -> None:
        arguments = Arguments([], {}, contents(union(self.do_pop(count)) - _NULL))
        self.stack.append(
            union(calls.call(self, atom, arguments) for atom in union(self.do_pop(slots)) - _NULL)
        )

    def do_result(self) -> None:
        self.analysis.grow(self.results, self.stack.pop())

    def do_enter(self) -> None:
        if self.stack[-1] - {CONTEXT}:
            raise Refusal("has a with statement")
        self.stack.append(FRESH)

    def do_branch(self, label: int) -> None:
        saved = self.arrivals.setdefault(label, [set() for _ in self.stack])
        for held, value in zip(saved, self.stack, strict=True):
            self.analysis.grow(held, value)

    def do_loop(self, label: int, leaves_items: bool) -> None:
        iterable = self.stack.pop()
        self.stack += [iterable, NOTHING] if leaves_items else []
        self.do_branch(label)
        self.stack += [] if leaves_items else [iterable, NOTHING]
        self.stack[-1] = elements(iterable)

    def do_test(self) -> None:
        for atom in self.stack.pop():
            if atom in SIZES:
                self.analysis.deciders.add(atom)
            elif isinstance(atom, Known) and not is_container(atom.target):
                kind = type(atom.target)
                if any(
                    isinstance(getattr(kind, name, None), FunctionType) for name in ("__bool__", "__len__")
                ):
                    raise Refusal(f"tests a {kind.__name__}")

    def do_contains(self) -> None:
        item, container = self.do_pop(2)
        self.decide(item | elements(container))
        self.stack.append(FRESH)

    def do_combine(self, count: int) -> None:
        self.stack.append(FRESH | (marks(union(self.do_pop(count))) & SIZES))

    def do_binary(self, symbol: str) -> None:
        left, right = self.do_pop(2)
        containers = {
            atom
            for atom in left | right
            if isinstance(atom, Box) or (isinstance(atom, Known) and is_container(atom.target))
        }
        items = contents(frozenset(containers))
        if symbol.endswith("="):
            self._change(
                frozenset(atom for atom in left if not _is_immutable(atom)), items | (right - containers)
            )
        sizes = marks((left | right) - containers) & SIZES
        if symbol.removesuffix("=") not in ("+", "-", "*"):
            self.decide(left | right)
            sizes = NOTHING
        elif containers and symbol.startswith("*"):  # [x] * len(x)
            self.decide(sizes)
        sizes = frozenset(ROWS if size == SHAPE else size for size in sizes)
        joined = self.box(items | sizes) if containers else NOTHING
        self.stack.append(joined | sizes | (NOTHING if left | right == containers else FRESH))

    def _change(self, target: Value, added: Value) -> None:
        for atom in target:
            if isinstance(atom, Box):
                self.analysis.grow(atom.items, added)
            elif atom == STATE or isinstance(atom, Known):
                raise Refusal(f"changes a stored {'tensor' if atom == STATE else type(atom.target).__name__}")

    def do_set_item(self) -> None:
        value, target, index = self.do_pop(3)
        marks(index if all(isinstance(atom, Box) for atom in target) else index | value)
        slices = any(isinstance(atom, Box) and atom.kind == "slice" for atom in index)
        self._change(target, elements(value) if slices else value)

    def do_item(self) -> None:
        target, index = self.do_pop(2)
        marks(index)
        self.stack.append(union(self._item(atom, key) for atom in target for key in index))

    def _item(self, atom: Any, key: Any) -> Value:
        value, position = frozenset({atom}), constant(frozenset({key}))
        sliced = isinstance(key, Box) and key.kind == "slice"
        if atom == SHAPE:
            start = constant(frozenset(key.slots[0])) if sliced else position
            return frozenset({SIZE if isinstance(start, int) and start else ROWS})
        if isinstance(atom, (Box, Known)):
            self.decide(frozenset({key}))
        if sliced and isinstance(atom, (Box, Known)):
            chain = isinstance(atom, Known) and isinstance(atom.target, nn.Sequential)
            return value if chain else self.box(elements(value))
        if (
            isinstance(atom, Box)
            and isinstance(position, int)
            and -len(atom.slots) <= position < len(atom.slots)
        ):
            return frozenset(atom.slots[position])
        return elements(value, "values")

    def do_build(self, kind: str, count: int) -> None:
        parts = self.do_pop(count)
        if kind == "slice" and constant(parts[1]) not in (None, -1, 1, 2, 3, 4):
            self.analysis.deciders.add(SIZE)  # torch leaves no trace of x[:100, 0] in a batch of five
        self.stack.append(self.box(union(parts), kind, () if kind == "list" else parts))

    def do_spread(self) -> None:
        self.stack.append(contents(self.stack.pop()))

    def do_append(self, depth: int) -> None:
        value = self.stack.pop()
        self._change(self.stack[-depth], value)

    def do_unpack(self, count: int) -> None:
        value = self.stack.pop()
        for position in reversed(range(count)):
            self.stack.append(union(self._unpacked(atom, position, count) for atom in value))

    def _unpacked(self, atom: Any, position: int, count: int) -> Value:
        if atom == SHAPE or (isinstance(atom, Box) and len(atom.slots) == count):
            return self._item(atom, Known(position))
        return elements(frozenset({atom}))

    def do_unpack_starred(self, before: int, after: int) -> None:
        items = elements(self.stack.pop())
        self.stack += [*[items] * after, self.box(items), *[items] * before]


def _is_immutable(atom: Any) -> bool:
    return isinstance(atom, Known) and (type(atom.target) is tuple or is_scalar(atom.target))
