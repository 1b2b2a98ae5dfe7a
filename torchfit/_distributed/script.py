"""Lets FSDP2's exchanges go without a roll call each, as long as they repeat those of the last step.

A process that leaves the script, by an error or by skipping a block, plays the rest of it with blank tensors.
So it meets the others at their next roll call, which comes before any weight changes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple


class Exchange(NamedTuple):
    purpose: str
    blank: Callable[[], object]


class Script:
    def __init__(self) -> None:
        self.known: dict[str | None, list[Exchange]] = {}  # by the pass that made them
        self._name: str | None = None
        self._done: list[Exchange] = []
        self._left: deque[Exchange] = deque()

    def begin(self, name: str) -> None:
        """All processes must have been in step at the last roll call."""
        self._name, self._done, self._left = name, [], deque(self.known.get(name, ()))

    def admit(self, exchange: Exchange, roll_call: Callable[[str], object]) -> None:
        """Return once all processes are known or expected to make this exchange."""
        name, done = self._name, self._done
        if self._left and self._left[0].purpose == exchange.purpose:
            self._left.popleft()
        else:
            roll_call(exchange.purpose)
        self._name, self._done = name, [*done, exchange] if name else []

    def finish(self) -> int:
        """Call it before each roll call. It returns how many exchanges were blank."""
        left, self.known[self._name] = self._left, self._done
        self._name, self._done, self._left = None, [], deque()
        for exchange in left:
            exchange.blank()
        return len(left)
