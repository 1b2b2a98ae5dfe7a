"""Refuses a network that a subclass holds, if it gets gradients that nothing applies."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from torchfit._contracts import Step, StepOutput


class WatchingUntrained:
    """A training step, beside `weights` that no optimizer holds, each with the name of its network.

    The user's own step may update them by hand, so there the verdict waits until the step has ended.
    """

    def __init__(self, step: Step, weights: Mapping[Tensor, str], *, is_users_step: bool) -> None:
        self.step, self.weights, self.is_users_step = step, dict(weights), is_users_step
        self._reached: dict[Tensor, Tensor] = {}  # each weight that has got a gradient, and its value then

    def __call__(self, raw: Any) -> StepOutput:
        with ExitStack() as hooks:
            for weight in filter(lambda one: one.requires_grad, self.weights):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(self._note))
            output = self.step(raw)
        if self._reached:
            reached, self._reached = self._reached, {}
            moved = {self.weights[one] for one, before in reached.items() if not one.equal(before)}
            for name in {self.weights[one] for one in reached} - moved:
                raise _untrained(name)
            self.weights = {one: name for one, name in self.weights.items() if name not in moved}
        return output

    def _note(self, weight: Tensor) -> None:
        if not self.is_users_step:
            raise _untrained(self.weights[weight])
        self._reached.setdefault(weight, weight.detach().clone())


def _untrained(name: str) -> ValueError:
    return ValueError(
        f"`self.{name}` gets gradients, but no optimizer holds its parameters, so it would never learn. To "
        "train it, make it a part of the module, or give it an optimizer that the model holds as an "
        f"attribute. To keep it as it is, call self.{name}.requires_grad_(False)."
    )
