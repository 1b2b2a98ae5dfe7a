"""Optimizers that have `train()` and `eval()`, as those of the schedulefree package do.

Such an optimizer keeps one set of weights in the module for its steps, and another for all other uses.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchfit._base.checksums import checksums
from torchfit._update.binding import parameters_of

# The keys under which schedulefree's optimizers keep copies of a weight. Each of them has a "z".
_COPIES = ("x", "y", "z")
_AS_LEFT = "torchfit_as_left"


class OptimizerModes:
    """Switches those of the optimizers that have modes. It is false if none has."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self._optimizers = [
            optimizer
            for optimizer in dict.fromkeys(optimizers)
            if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
        ]
        self._training = False

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    def set(self, *, training: bool) -> None:
        # It is set even if it seems right, since the user's own code may have switched it.
        self._training = training
        for optimizer in self._optimizers:
            (optimizer.train if training else optimizer.eval)()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode between two steps. Switching there and back rounds the weights, so they are restored."""
        if not (self and self._training):
            yield
            return
        weights = [one.detach() for optimizer in self._optimizers for one in parameters_of(optimizer)]
        exact = [weight.clone() for weight in weights]
        self.set(training=False)
        shown = checksums(weights)
        try:
            yield
        finally:
            left = checksums(weights)
            self.set(training=True)
            for weight, value, before, after in zip(weights, exact, shown, left, strict=True):
                if before == after:
                    weight.copy_(value)

    def release(self) -> None:
        """Go to eval mode, and note where training has left each weight, in the state that is saved."""
        has_trained = self._training
        self.set(training=False)
        for weight, state in self._states() if has_trained else ():
            state[_AS_LEFT] = _relation(weight, state["z"])

    def take_back(self) -> None:
        """Go to train mode, starting from any weights that were loaded since `release`."""
        if self._optimizers and not self._training:
            self._restart_at_loaded_weights()
        self.set(training=True)

    def _restart_at_loaded_weights(self) -> None:
        """The optimizer keeps a copy of each weight, and its steps would lead back there after a load."""
        found = []
        for weight, state in self._states():
            checksum, distance = _relation(weight, state["z"])
            checksum_before, distance_before = state.get(_AS_LEFT, (None, None))
            if checksum == checksum_before:  # or else the user's own loop has trained on
                found.append((weight, state, distance, distance_before))
        # A clamp, or the user's own switch of mode, moves the weights a little. A load moves them far.
        all_moved = sum(now for *_, now, _ in found) > 2 * sum(before for *_, before in found)
        for weight, state, now, before in found:
            if all_moved or now > 2 * before:
                for key in state.keys() & _COPIES:
                    state[key].copy_(weight.detach())

    def _states(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        for optimizer in self._optimizers:
            yield from ((weight, state) for weight, state in optimizer.state.items() if "z" in state)


def _relation(weight: Tensor, copy: Tensor) -> tuple[int, float]:
    """The copy's checksum, and how far the weight is from it."""
    return checksums([copy])[0], torch.dist(weight.detach(), copy.to(weight.device)).item()
