"""A tracker that updates its metrics once for many small batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchfit._contracts import KEPT_ELEMENTS, Logs, Scored, StepOutput
from torchfit._head import Head
from torchfit._tree import concatenate, map_tensors
from torchfit.metrics._tracker import Tracker

_HELD_BATCHES = 256
_HELD_ELEMENTS = 1 << 20


class CoalescedTracker(Tracker):
    """For metrics whose result does not depend on how the rows are batched.

    An update of thousands of rows costs little more than one of ten.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.held: list[Mapping[str, Scored]] = []
        self.held_form: list[Any] | None = None
        self.held_elements = 0

    def reset(self) -> None:
        super().reset()
        self.held, self.held_elements = [], 0

    def add(self, output: StepOutput) -> None:
        form: list[Any] = []
        elements = 0
        for _, prediction, target, weight, _ in output.scored.values():
            if not (type(prediction) is type(target) is Tensor and target.ndim and prediction.ndim):
                elements = _HELD_ELEMENTS
                break
            elements += prediction.numel() + target.numel()
            form += prediction.shape[1:], target.shape[1:], None if weight is None else weight.shape[1:]
        if form != self.held_form or len(self.held) == _HELD_BATCHES or self.held_elements > _HELD_ELEMENTS:
            self._release()
            self.held_form = form
        if not 0 < elements <= KEPT_ELEMENTS:
            self._release()
            return super().add(output)
        self.add_terms(output)
        self.held.append(output.scored)
        self.held_elements += elements

    def _release(self) -> None:
        held, self.held, self.held_elements = self.held, [], 0
        if held:
            self.score({name: _joined([batch[name] for batch in held]) for name in held[0]}, self.tallies)

    def running(self) -> Logs:
        self._release()
        return super().running()

    def result(self) -> Logs:
        self._release()
        return super().result()

    def summary(self, *, running: bool) -> dict[str, Any]:
        self._release()
        return super().summary(running=running)

    def state_dict(self) -> dict[str, Any]:
        # Held batches are saved as they are: scoring them early would change the order of float sums.
        held = [{name: (tuple(one.head), *one[1:]) for name, one in batch.items()} for batch in self.held]
        return super().state_dict() | {"held": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for batch in map_tensors(lambda tensor: tensor.to(self.device), state["held"]):
            self.add(
                StepOutput(0, {}, {name: Scored(Head(*one[0]), *one[1:]) for name, one in batch.items()})
            )
        self.terms.load_state_dict(state["terms"])


def _joined(parts: list[Scored]) -> Scored:
    heads, outputs, targets, weights, padded = map(list, zip(*parts, strict=True))
    return Scored(heads[0], concatenate(outputs), concatenate(targets), concatenate(weights), any(padded))
