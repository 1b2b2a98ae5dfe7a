"""A recording as a list of operations, and the straight-line Python function that replays it."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchfit._base.tree import leaves


class Refusal(BaseException):
    """Says why a fast path does not apply. The user's `except Exception` must not catch it."""


class Value:
    """Stands for a tensor. Views of one another share `memory`. A weight or constant is `bound` to itself."""

    def __init__(self, tensor: Tensor, memory: int, *, bound: bool) -> None:
        self.shape, self.stride, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.memory, self.on_cpu, self.is_contiguous = memory, tensor.is_cpu, tensor.is_contiguous()
        self.bound = tensor.detach() if bound else None
        self.original = tensor if bound else None  # which counts its writes, as an observer's alias cannot

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_like(self, other: Value) -> bool:
        return all(
            getattr(self, key) == getattr(other, key) for key in ("shape", "stride", "dtype", "on_cpu")
        )


def is_channels_last(shape: Sequence[int], stride: tuple[int, ...]) -> bool:
    """Whether the strides are exactly so. Kernels disagree about other strides on an axis of length 1."""
    if len(shape) != 4:
        return False
    _, channels, height, width = shape
    return stride == (height * width * channels, 1, width * channels, channels)


def values(tree: Any) -> list[Value]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Value)]


@dataclass(eq=False)
class Line:
    """`results = function(*args, **kwargs)`, with None for a result that is not kept."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    results: Any
    kwargs: dict[str, Any] = field(default_factory=dict)
    writes: frozenset[int] = frozenset()
    is_random: bool = False

    def __post_init__(self) -> None:
        self.reads = values((self.args, self.kwargs))


@dataclass
class Program:
    inputs: list[Value]
    lines: list[Line]
    returned: Any

    def readers(self) -> dict[int, list[Line | None]]:
        """For each memory, the lines that use it, in order. None stands for the caller, who sees it last."""
        found: dict[int, list[Line | None]] = {}
        for line in self.lines:
            for memory in {value.memory for value in line.reads}:
                found.setdefault(memory, []).append(line)
        for value in values((self.inputs, self.returned)):
            found.setdefault(value.memory, []).append(None)
        return found

    def rewrite(self, changes: dict[Line, list[Line]]) -> None:
        """Put other lines in the place of some. Changing them one by one would take quadratic time."""
        self.lines = [new for line in self.lines for new in changes.get(line, [line])]

    def function(self) -> Callable[..., Any]:
        source = _SourceText()
        parameters = ", ".join(map(source.of, self.inputs))
        body, needed = [f"return {source.of(self.returned)}"], {*self.inputs, *values(self.returned)}
        for line in reversed(self.lines):
            used = dict.fromkeys([*line.reads, *values(line.results)])
            if spent := [value for value in used if value.bound is None and value not in needed]:
                body.append(
                    f"del {', '.join(map(source.of, spent))}"
                )  # so that the next result reuses cached memory
                needed.update(spent)
            arguments = [*map(source.of, line.args), *(f"{k}={source.of(v)}" for k, v in line.kwargs.items())]
            body.append(f"{source.target(line.results)} = {source.of(line.function)}({', '.join(arguments)})")
        # The source holds nothing but names made here; every value comes through the namespace.
        text = "\n    ".join([f"def replay({parameters}):", *reversed(body)])
        exec(compile(text, "<torchfit captured step>", "exec"), source.namespace)
        return source.namespace.pop("replay")


class _SourceText:
    """Names for the variables and constants of a replay."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.namespace: dict[str, Any] = {}

    def of(self, item: Any) -> str:
        if isinstance(item, Value):
            if item not in self.names:
                self.names[item] = f"v{len(self.names)}" if item.bound is None else self._constant(item.bound)
            return self.names[item]
        if not values(item):
            return self._constant(item)
        kind = type(item)
        if kind in (dict, OrderedDict):
            display = f"{{{', '.join(f'{self.of(key)}: {self.of(part)}' for key, part in item.items())}}}"
        elif isinstance(item, (tuple, list)):
            parts = "".join(f"{self.of(part)}, " for part in item)
            display = f"[{parts}]" if kind is list else f"({parts})"
        else:
            raise Refusal(f"it returns a {kind.__name__}")
        if hasattr(item, "_fields"):
            return f"{self.of(tuple.__new__)}({self.of(kind)}, {display})"
        return display if kind in (dict, list, tuple) else f"{self.of(kind)}({display})"

    def target(self, results: Any) -> str:
        if isinstance(results, (tuple, list)):
            return f"({''.join(f'{self.target(part)}, ' for part in results)})"
        return "_" if results is None else self.of(results)

    def _constant(self, item: Any) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = item
        return name
