"""A static proof that calling a module runs none of the user's code that has effects or hidden inputs.

The bytecode is run on sets of possible values, taking every branch, until no set grows any more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from torchfit._inspect import calls, trusted
from torchfit._inspect.bytecode import Refusal
from torchfit._inspect.frame import Frame, Impure
from torchfit._inspect.values import (
    FRESH,
    Arguments,
    Known,
    known,
)
from torchfit._private import has_hooks


class Analysis:
    """The proof for one module or function. Making it raises `Impure` if it fails."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.deciders: set[str] = set()  # the sizes that Python code branches on, or rounds or divides by
        self._admitted: set[int] = set()
        self._grew = True
        root = Frame(self, impurity.__code__, {}, 0)
        try:
            while self._grew:
                self._grew = False
                calls.call(root, Known(function), Arguments([], {}, FRESH))
        except Refusal as refusal:
            raise Impure(f"{_subject(function)} {refusal}") from None

    def admit(self, module: nn.Module) -> None:
        if id(module) in self._admitted:
            return
        if has_hooks(module):
            raise Refusal("has hooks")
        for part in module.modules():
            trusted.check_module(part)
            self._admitted.add(id(part))
        for tensor in (*module.parameters(), *module.buffers()):
            known(tensor)

    def grow(self, known_so_far: set[Any], more: Iterable[Any]) -> None:
        before = len(known_so_far)
        known_so_far.update(more)
        self._grew |= len(known_so_far) > before


def _subject(function: Callable[..., Any]) -> str:
    return "the module" if isinstance(function, nn.Module) else "the function"


def impurity(function: Callable[..., Any]) -> str | None:
    """Why calling a module or function on tensors may have effects or hidden inputs, or None if it cannot.

    Draws from torch's generator do not count, nor does what stock layers do to their own buffers.
    """
    try:
        Analysis(function)
    except Impure as refusal:
        return str(refusal)
    except Exception as error:  # no proof is a safe answer, whatever stood in its way
        return f"{_subject(function)} could not be inspected ({error!r})"
    return None
