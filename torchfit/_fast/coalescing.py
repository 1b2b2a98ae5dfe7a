"""A tracker that updates its metrics once for many small batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Size, Tensor

from torchfit._base.contracts import KEPT_ELEMENTS, Logs, ScoredOutput, joined
from torchfit._base.output_format import OutputFormat
from torchfit._base.tree import map_tensors
from torchfit.metrics._tracker import Tracker

_HELD_BATCHES = 256
_HELD_ELEMENTS = 1 << 20


class CoalescedTracker(Tracker):
    """For metrics whose result does not depend on how the rows are batched.

    An update of thousands of rows costs little more than one of ten.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.held: list[Mapping[str, ScoredOutput]] = []
        self.form: list[Any] = []  # the shapes that the held batches share
        self.capacity = 0

    def reset(self) -> None:
        super().reset()
        self.held = []

    def _take(self, scored: Mapping[str, ScoredOutput]) -> None:
        form: list[Any] = []
        for _, output, target, weight, _ in scored.values():
            if not type(output) is type(target) is Tensor:
                self._release()
                return super()._take(scored)
            form += output.shape, target.shape, None if weight is None else weight.shape
        if form != self.form:
            self._release()
            self.form, self.capacity = form, _capacity([*form[0::3], *form[1::3]])
        self.held.append(scored)
        if len(self.held) >= self.capacity:
            self._release()

    def _release(self) -> None:
        held, self.held = self.held, []
        if held:
            super()._take({name: joined([batch[name] for batch in held]) for name in held[0]})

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
        held = [{name: (tuple(one.format), *one[1:]) for name, one in batch.items()} for batch in self.held]
        return super().state_dict() | {"held": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for batch in map_tensors(lambda tensor: tensor.to(self.device), state["held"]):
            self._take({name: ScoredOutput(OutputFormat(*one[0]), *one[1:]) for name, one in batch.items()})


def _capacity(shapes: list[Size]) -> int:
    """How many batches of such outputs and targets to hold. Large ones are not the step's own copies."""
    elements = sum(shape.numel() for shape in shapes)
    can_wait = 0 < elements <= KEPT_ELEMENTS and all(shapes)
    return min(_HELD_BATCHES, _HELD_ELEMENTS // elements) if can_wait else 1
