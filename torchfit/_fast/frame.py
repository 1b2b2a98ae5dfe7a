"""Runs one function's bytecode on sets of possible values."""

from __future__ import annotations

import builtins
import inspect
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from torch import nn

from torchfit._fast.bytecode import operations
from torchfit._fast.trusted import CONTEXT
from torchfit._fast.values import (
    DATA,
    NOTHING,
    PLAIN,
    ROWS,
    SIZE,
    SLICE,
    STATE,
    Arguments,
    Box,
    Known,
    Refusal,
    Value,
    check_lists,
    check_printable,
    constant,
    containers,
    elements,
    is_container,
    is_later_axis,
    is_scalar,
    known,
    marks,
    one,
    sliced,
    union,
)

if TYPE_CHECKING:
    from torchfit._fast.purity import Analysis

_NULL = one(None)


class Impure(Exception):
    """A refusal that names the function it arose in."""


class Frame:
    """All calls of one function at once. Its `do_` methods are the operations of `bytecode`."""

    def __init__(self, analysis: Analysis, function: FunctionType, code: CodeType) -> None:
        """`code` is that of `function`, or of a lambda, comprehension or function inside it."""
        self.analysis, self.function, self.code = analysis, function, code
        self.variables: dict[str, set[Any]] = defaultdict(set)
        self.results: set[Any] = set()
        self.arrivals: dict[int, list[set[Any]]] = {}  # the stack at each label
        self.made: dict[Any, Any] = {}  # the boxes and inner frames of each place
        self.stack: list[Value] = []
        self.place, self.round, self.reachable = -1, -1, True

    def call(self, arguments: Arguments) -> Value:
        """What the function may return. It runs once in a round, so the next round sees later calls."""
        code, given = self.code, arguments.by_name(self.code)
        rest = arguments._replace(positional=arguments.positional[code.co_argcount :]).all | PLAIN
        collectors = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        for name in code.co_varnames[len(given) :][:collectors]:
            given[name] = self.box(rest, place=name)
        for name, value in given.items():
            self.analysis.grow(self.variables[name], value)
        if self.round != self.analysis.round:
            self.round, self.stack, self.reachable = self.analysis.round, [], True
            try:
                for self.place, (name, *operands) in enumerate(operations(code)):
                    if self.reachable or name == "label":
                        getattr(self, f"do_{name}")(*operands)
            except Refusal as refusal:
                raise Impure(f"{self.function.__qualname__.rpartition('<locals>.')[2]} {refusal}") from None
        results = frozenset(self.results)
        return self.box(results, place="yield") if code.co_flags & inspect.CO_GENERATOR else results

    def box(self, items: Value = NOTHING, slots: Sequence[Value] = (), place: str = "") -> Value:
        """The container that the current instruction makes."""
        box = self.made.setdefault((place or self.place, len(slots)), Box(len(slots)))
        for held, more in zip([box.items, *box.slots], [items.union(*slots), *slots], strict=True):
            self.analysis.grow(held, more)
        return one(box)

    def change(self, target: Value, added: Value) -> None:
        for atom in target:
            if isinstance(atom, Box):
                self.analysis.grow(atom.items, added)
            elif not isinstance(atom, Known):
                if marks(one(atom)) & STATE:
                    raise Refusal("changes a stored tensor")
            elif not is_scalar(atom.target) and type(atom.target) is not tuple:
                raise Refusal(f"changes a stored {type(atom.target).__name__}")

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
        self.stack.append(frozenset(self.variables[name]))

    def do_store(self, name: str) -> None:
        if name in self.function.__code__.co_freevars:
            raise Refusal(f"sets the outer variable {name}")
        self.analysis.grow(self.variables[name], self.stack.pop())

    def do_load_global(self, name: str) -> None:
        self.do_constant(self.function.__globals__.get(name, getattr(builtins, name, None)))

    def do_attribute(self, name: str) -> None:
        self.stack.append(self.analysis.attribute(self, self.stack.pop(), name))

    def do_function(self, extras: int) -> None:
        code = constant(self.do_pop(extras + 1)[-1])
        inner = self.made.setdefault(self.place, Frame(self.analysis, self.function, code))
        inner.variables.update({name: self.variables[name] for name in code.co_freevars})
        self.stack.append(one(inner))

    def do_call(self, count: int, keywords: tuple[str, ...]) -> None:
        callee, *values = (value for value in self.do_pop(count) if value != _NULL)
        split = len(values) - len(keywords)
        arguments = Arguments(values[:split], dict(zip(keywords, values[split:], strict=True)))
        self.stack.append(self.analysis.call(self, callee, arguments))

    def do_call_starred(self, count: int) -> None:
        callee, *values = (value for value in self.do_pop(count) if value != _NULL)
        self.stack.append(self.analysis.call(self, callee, Arguments([], {}, elements(union(values)))))

    def do_result(self) -> None:
        self.analysis.grow(self.results, self.stack.pop())

    def do_enter(self) -> None:
        if self.stack[-1] - CONTEXT:
            raise Refusal("has a with statement")
        self.stack.append(PLAIN)

    def do_stop(self) -> None:
        self.reachable = False

    def do_label(self, label: int) -> None:
        if self.reachable:
            self.do_branch(label)
        self.reachable = label in self.arrivals
        self.stack = [frozenset(value) for value in self.arrivals.get(label, ())]

    def do_branch(self, label: int) -> None:
        if label not in self.arrivals:
            self.arrivals[label], self.analysis.grew = [set() for _ in self.stack], True
        for held, value in zip(self.arrivals[label], self.stack, strict=True):
            self.analysis.grow(held, value)

    def do_branch_if(self, label: int, truth: bool) -> None:
        """No code that is accepted can change a setting, so a branch that one turns off is never taken."""
        value = self.stack.pop()
        self.analysis.decide(frozenset(atom for atom in value if not isinstance(atom, Box)))
        settled = value and all(isinstance(atom, Known) and type(atom.target) is bool for atom in value)
        outcomes = {atom.target for atom in value} if settled else {False, True}
        if truth in outcomes:
            self.do_branch(label)
        self.reachable = outcomes != {truth}

    def do_loop(self, label: int, leaves_items: bool) -> None:
        iterable = self.stack.pop()
        self.stack += [iterable, NOTHING] if leaves_items else []
        self.do_branch(label)
        self.stack += [] if leaves_items else [iterable, NOTHING]
        self.stack[-1] = elements(iterable)

    def do_compute(self, count: int, symbol: str) -> None:
        operands = self.do_pop(count)
        marks(union(operands))  # Refuses operands with code of their own, also inside containers.
        if symbol.startswith("%"):
            check_printable(operands[1])
        joined = NOTHING if symbol == "<" else containers(union(operands))
        found = marks(union(operands) - joined)
        # A sum or product of lengths still shows in the shapes and arguments of tensor operations.
        if symbol.rstrip("=") not in (("+",) if joined else ("+", "-", "*")):
            self.analysis.decide(found)
            found -= ROWS | SIZE
        result = found - STATE | (DATA if found & STATE else PLAIN if found or not joined else NOTHING)
        if symbol.endswith("="):
            self.change(operands[0], elements(joined) | found)
            result |= joined & operands[0]
        self.stack.append(result | self.box(elements(joined) | result) if joined else result)

    def do_format(self, count: int) -> None:
        check_printable(union(self.stack[-count:]))
        self.do_compute(count, "+")

    def do_hash(self) -> None:
        marks(self.stack[-1])  # Refuses a key with code of its own.

    def do_item(self) -> None:
        target, index = self.do_pop(2)
        self._check_index(target, index)
        if target & ROWS and is_later_axis(index):
            target = target - ROWS | SIZE
        self.stack.append(union(self._item(atom, index) for atom in target))

    def _check_index(self, target: Value, index: Value) -> None:
        self.analysis.decide(index)
        if target & (DATA | STATE):
            check_lists(
                union(atom.items if isinstance(atom, Box) and atom.slots else {atom} for atom in index)
            )

    def _item(self, atom: Any, index: Value) -> Value:
        if is_container(atom) and index & SLICE:
            is_layers = isinstance(atom, Known) and isinstance(atom.target, nn.Module)
            return one(atom) if is_layers else self.box(elements(one(atom)))
        if isinstance(atom, Box) and constant(index) in range(len(atom.slots)):
            return frozenset(atom.slots[constant(index)])
        return elements(one(atom))

    def do_set_item(self) -> None:
        value, target, index = self.do_pop(3)
        self._check_index(target, index)
        if target - containers(target):  # A tensor converts what it is given.
            marks(value)
        self.change(target, elements(value) if index & SLICE else value | index)

    def do_slice(self, count: int) -> None:
        self.stack.append(sliced(*self.do_pop(count)))

    def do_tuple(self, count: int) -> None:
        self.stack.append(self.box(slots=self.do_pop(count)))

    def do_list(self, count: int) -> None:
        self.stack.append(self.box(union(self.do_pop(count))))

    def do_spread(self) -> None:
        self.stack.append(elements(self.stack.pop()))

    def do_append(self, depth: int) -> None:
        value = self.stack.pop()
        self.change(self.stack[-depth], value)

    def do_unpack(self, count: int) -> None:
        value = self.stack.pop()
        for position in reversed(range(count)):
            self.stack += [value, known(position)]
            self.do_item()

    def do_unpack_starred(self, before: int, after: int) -> None:
        items = elements(self.stack.pop())
        self.stack += [*[items] * after, self.box(items), *[items] * before]
