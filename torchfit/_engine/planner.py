"""Chooses the parts that one call runs with. This planner always takes the reference path.

`_fast/` has the subclass that takes a fast path wherever one applies.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from torchfit._base.contracts import Observer, RawBatch, Sink, Step, StepOutput
from torchfit._data import Cursor, Source
from torchfit._engine.plan import Choice
from torchfit._engine.scored_pass import ScoredPass
from torchfit._engine.setup import Setup
from torchfit._engine.spread import Spread
from torchfit._steps.forward import Forward
from torchfit._update import FusedUpdate
from torchfit.metrics._tracker import Tracker

_EAGER = "run_eagerly=True"


class Planner:
    """Its choices show in `model.plan` under the name `call`. A call on one batch has no name."""

    def __init__(self, setup: Setup, call: str, spread: Spread) -> None:
        self.setup, self.call, self.spread = setup, call, spread
        self.choices: dict[str, Choice] = {}
        if call:
            setup.plan.calls[call] = self.choices

    def allows(self, path: str, obstacle: str | None) -> bool:
        """Record the choice of a path, which is taken unless there is an obstacle."""
        self.choices[path] = Choice(obstacle is None, obstacle or "")
        return obstacle is None

    def tracker_class(self) -> type[Tracker]:
        self.allows("coalesced metrics", _EAGER)
        return Tracker

    def fused_update(self, optimizer: Optimizer) -> FusedUpdate | None:
        self.allows("fused optimizer", _EAGER)
        return None

    def reading(self, source: Source, *, is_reread: bool) -> Source:
        """The source to read in place of `source`, whose `changes` must be set."""
        self.allows("whole batches", _EAGER)
        return source

    def training_step(self, scored: ScoredPass, cursor: Cursor, epochs: int, *, is_start: bool) -> Step:
        """The step for an epoch, or for the rest of one that is resumed. Call it in train mode."""
        self.allows("captured step", _EAGER)
        return scored.step()

    def rebatched(self, source: Source, forward: Forward, obstacle: str | None) -> Source:
        """The batches of an evaluation or a prediction. Call it in eval mode, after `reading`."""
        self.allows("own batch size", _EAGER)
        return source

    def prepare_forward(self, forward: Forward, cursor: Cursor, obstacle: str | None) -> None:
        """Call it after `rebatched`."""
        self.allows("captured forward", _EAGER)

    def inference_step(self, step: Step, sink: Sink, observer: Observer | None) -> Step:
        """`step`, each of whose batches and outputs `observer` sees."""
        return step if observer is None else partial(_observed, step, observer)

    def try_out(self, call: Callable[[], object]) -> None:
        """Make an extra `call` of the module, to see it fail early, if that call can have no effect."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs in order to choose as the unbroken one does."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The reference path has no state."""


def _observed(step: Step, observer: Observer, raw: RawBatch) -> StepOutput:
    output = step(raw)
    observer(raw, output)
    return output
