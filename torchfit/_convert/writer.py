"""Collects the lines of one generated class, and lays out its `forward` as a person would."""

from __future__ import annotations

import copy
import inspect
import itertools
import json
import keyword
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from torchfit._convert import helpers

Shape = tuple[Any, ...]  # None for a size that varies
Style = Literal["plain", "minor", "wraps", "trace"]

NAMES = {**vars(helpers), "inf": math.inf, "nan": math.nan}  # what generated code can refer to
# No class, argument or variable may hide one of these.
RESERVED = {*NAMES, "ENCODERS", "Net", "Outputs", "encode", "len", "self", "super", "trace", "training"}
_VARIABLE = re.compile("\0(\\d+)\0")  # `repr` escapes this character, so no text can pass for a variable
_LONGEST_EXPRESSION = 84
_FAR_AHEAD = 16  # a tensor that waits for so many lines is named after its layer
_OF_THE_CLASS = frozenset(
    {*dir(nn.Module()), "activity", "constrain", "output_masks", "penalty", "reset_states"}
)


class Symbol:
    """A tensor of the generated code. It formats as a placeholder, which later gets a name.

    `shape` is Keras's. With `is_moved` the tensor really has its last axis in second place, as torch's
    convolutions need it. The `dtype` "any" is that of an input that Keras would cast to floats.
    """

    def __init__(self, number: int, shape: Shape, dtype: str = "float", is_moved: bool = False) -> None:
        self.number, self.shape, self.dtype = number, tuple(shape), dtype
        self.is_moved = is_moved and len(shape) > 2
        self.role = "x"  # what its name starts with, or "named" for the name of its layer
        self.mask: Symbol | None = None
        self.origin: str | None = None  # the model's input, if it is one
        self.sources: frozenset[str] = frozenset()  # the inputs that it depends on

    def __repr__(self) -> str:
        return f"\0{self.number}\0"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def real_shape(self) -> Shape:
        return (self.shape[0], self.shape[-1], *self.shape[1:-1]) if self.is_moved else self.shape

    def but(self, **changes: Any) -> Symbol:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def dim(self, axis: int) -> int:
        """The tensor's real axis for one of Keras's."""
        place = range(self.rank)[axis]
        return [0, *range(2, self.rank), 1][place] if self.is_moved else axis


def check_shape(shape: Shape) -> None:
    if len(shape) > 8 or not all(size is None or (type(size) is int and 0 < size < 2**31) for size in shape):
        raise ValueError(f"its output would have the shape {shape}")


def identifier(text: str, taken: Collection[str]) -> str:
    """A new Python name that resembles `text`. Nothing else of a layer's name reaches the code."""
    stem = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")[:60]
    stem = stem if stem[:1].isalpha() else f"layer_{stem}".rstrip("_")
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken and not keyword.iskeyword(name))


def numbers_in(code: str) -> list[int]:
    return list(map(int, _VARIABLE.findall(code)))


def filled(code: str, names: Mapping[int, str]) -> str:
    return _VARIABLE.sub(lambda found: names.get(int(found[1]), found[0]), code)


def spell(function: str, *args: Any, **keywords: Any) -> str:
    """A call as code, without the keywords that are None or a class's own default."""
    target = getattr(nn, function[3:]) if function.startswith("nn.") else NAMES.get(function)
    known = inspect.signature(target).parameters if isinstance(target, type) else {}
    shown = {k: v for k, v in keywords.items() if v is not None and (k not in known or known[k].default != v)}
    parts = [*map(_literal, args), *(f"{key}={_literal(value)}" for key, value in shown.items())]
    return f"{function}({', '.join(parts)})"


def _literal(value: Any) -> str:
    return json.dumps(value) if type(value) is str and value.isascii() else repr(value)


class Code(str):
    """Text that `spell` writes as it is."""

    __repr__ = str.__str__


def brief(sizes: Sequence[Any]) -> Any:
    """3 for (3, 3)."""
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def broadcast(*shapes: Shape) -> Shape:
    columns = zip(*((1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [(set(column) - {1, None}) or ({None} if None in column else {1}) for column in columns]
    if any(len(options) > 1 for options in sizes):
        raise ValueError(f"the shapes {shapes} do not fit together")
    return tuple(options.pop() for options in sizes)


@dataclass
class Statement:
    """`targets = code`. A "minor" one joins the line that uses it, and one that "wraps" takes the last in."""

    targets: str
    code: str
    layer: str = ""
    style: Style = "plain"


@dataclass
class ClassWriter:
    name: str
    prefix: str  # of its keys in the state dict
    about: str = ""
    arguments: list[str] = field(default_factory=list)  # of `__init__`: the modules that the user supplies
    attributes: dict[Any, str] = field(default_factory=dict)  # by layer and part
    setup: dict[str, None] = field(default_factory=dict)  # the lines of `__init__`, each once
    modes: dict[str, None] = field(default_factory=dict)  # the lines of `train`
    parameters: dict[int, str] = field(default_factory=dict)  # of `forward`
    statements: list[Statement] = field(default_factory=list)
    activities: list[Symbol] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)  # by number
    known: dict[str, Symbol] = field(default_factory=dict)  # by their code, results that may be used again

    def attribute(self, owner: Any, name: str) -> str:
        if owner not in self.attributes:
            self.attributes[owner] = identifier(name, _OF_THE_CLASS | set(self.attributes.values()))
        return self.attributes[owner]

    def variable(self, shape: Shape, dtype: str = "float", is_moved: bool = False, role: str = "") -> Symbol:
        self.symbols.append(symbol := Symbol(len(self.symbols), shape, dtype, is_moved))
        symbol.role = role or ("mask" if dtype == "bool" else "x")
        return symbol

    def parameter(self, name: str, like: Symbol) -> Symbol:
        self.symbols.append(symbol := like.but(number=len(self.symbols), mask=None, role="x"))
        self.parameters[symbol.number] = identifier(name, {*RESERVED, *self.parameters.values()})
        return symbol

    def forward(self, trace: bool) -> list[str]:
        """The body of `forward`. With `trace`, the calls of that function stay in it."""
        statements = _joined(_needed([one for one in self.statements if trace or one.style != "trace"]))
        last_use = {number: place for place, one in enumerate(statements) for number in numbers_in(one.code)}
        names, lines = dict(self.parameters), []
        taken = {*RESERVED, *names.values()} - {"x"}
        holders = {name: number for number, name in names.items() if name == "x"}
        for place, one in enumerate(statements):
            code = filled(one.code, names)
            for number in numbers_in(one.targets):
                end, role = last_use.get(number), self.symbols[number].role
                if end is None:
                    names[number] = "_"
                elif role == "named" or (role == "x" and end - place > _FAR_AHEAD):
                    names[number] = identifier(one.layer, {*taken, *holders})
                    taken.add(names[number])
                else:
                    spent = [names[used] for used in numbers_in(one.code) if self.symbols[used].role == role]
                    choices = itertools.chain(
                        sorted(set(spent) & set(holders), key=_rank_of), _names_for(role)
                    )
                    free = (
                        n for n in choices if n not in taken and last_use.get(holders.get(n, -1), 0) <= place
                    )
                    names[number] = next(free)
                    holders[names[number]] = number
            lines.append(f"{filled(one.targets, names)} = {code}" if one.targets else code)
        return lines


def _rank_of(name: str) -> tuple[int, str]:
    return len(name), name


def _names_for(role: str) -> Iterator[str]:
    numbered = (f"{role}{number}" for number in itertools.count(2))
    return itertools.chain("xyz" if role == "x" else [role], numbered)


def _needed(statements: list[Statement]) -> list[Statement]:
    """Without those whose result is never used, as most masks are not."""
    wanted: set[int] = set()
    kept = []
    for one in reversed(statements):
        if not (targets := numbers_in(one.targets)) or wanted.intersection(targets):
            wanted.update(numbers_in(one.code))
            kept.append(one)
    return kept[::-1]


def _joined(statements: list[Statement]) -> list[Statement]:
    uses = Counter(number for one in statements for number in numbers_in(one.code))
    lines: list[Statement | None] = []
    places: dict[int, int] = {}  # of the results that are used once, and need no brackets
    for one in statements:
        one = copy.copy(one)
        for number in numbers_in(one.code):
            if (earlier := lines[places[number]] if number in places else None) is None:
                continue
            code = filled(one.code, {number: earlier.code})
            is_wrapped = one.style == "wraps" and places[number] == len(lines) - 1
            if (earlier.style == "minor" or is_wrapped) and len(code) <= _LONGEST_EXPRESSION:
                one.code, lines[places[number]] = code, None
                one.style = "plain" if one.style == "minor" and earlier.style != "minor" else one.style
        target = _VARIABLE.fullmatch(one.targets)
        is_returned = bool(target) and statements[-1].code == f"return {one.targets}"
        if target and uses[int(target[1])] == 1 and (is_returned or is_operand(one.code)):
            places[int(target[1])] = len(lines)
        lines.append(one)
    return [one for one in lines if one is not None]


def is_operand(code: str) -> bool:
    """Whether `code` has no operator outside its brackets."""
    count = 1
    while count:
        code, count = re.subn(r"[(\[][^()\[\]]*[)\]]", "", code)
    return re.fullmatch("[\\w.\0]+", code) is not None
