"""The step and the sinks of a pass whose batches are divided. A single process gets its own back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from torchfit._distributed.group import replicas

if TYPE_CHECKING:
    from torchfit._base.contracts import Logs, Sink, Step, StepOutput
    from torchfit._engine.predictions import Predictions
    from torchfit.metrics._tracker import Tracker


class FillerBatch(NamedTuple):
    """Another process's rows. One that has none runs these to stay in step, and they count for nothing."""

    batch: Any


def with_fillers(step: Step, rehearse: Step) -> Step:
    return step if replicas().count == 1 else partial(_step_or_rehearse, step, rehearse)


def _step_or_rehearse(step: Step, rehearse: Step, raw: Any) -> StepOutput:
    if type(raw) is not FillerBatch:
        return step(raw)
    return rehearse(raw.batch)._replace(rows=0, terms={}, scored={}, output=None)


def agree(model: Any, flag: str, *_: Any) -> None:
    """Set a stop flag on every process if any has set it."""
    setattr(model, flag, any(replicas().gather(flag, bool(getattr(model, flag)))))


def agreeing(model: Any, flag: str) -> list[Callable[[int], None]]:
    """The hooks that do so after each batch."""
    return [] if replicas().count == 1 else [partial(agree, model, flag)]


def whole_scores(tracker: Tracker) -> Sink:
    return tracker if replicas().count == 1 else _WholeScores(tracker)


class _WholeScores:
    """Each process tracks its own rows, and they are merged when a value is asked for."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self.reset, self.add = tracker, tracker.reset, tracker.add

    def running(self) -> Logs:
        group, tracker = replicas(), self.tracker
        summaries = group.gather("the running scores", tracker.summary(running=True))
        return tracker.joined(summaries).running()

    def result(self) -> Logs:
        group, tracker = replicas(), self.tracker
        summaries = group.gather("the scores", tracker.summary(running=False))

        def compute() -> tuple[Logs, Logs]:
            whole = tracker.joined(summaries)
            return whole.result(), whole.values

        # Callbacks must decide alike, also on machines that round differently.
        logs, tracker.values = group.from_first("the merged scores", compute)
        return logs


def whole_outputs(own: Predictions) -> Any:
    return own if replicas().count == 1 else _WholeOutputs(own)


class _WholeOutputs:
    """Each process keeps its own outputs, and they are joined batch by batch."""

    def __init__(self, own: Predictions) -> None:
        self.own, self.result = own, own.result
        self.edges = [0]  # a batch that ran out of memory has left several outputs

    def reset(self) -> None:
        self.own.reset()
        self.edges = [0]

    def add(self, output: StepOutput) -> None:
        if output.rows:
            self.own.add(output)
        self.edges.append(len(self.own.sizes))

    def running(self) -> Logs:
        return {"outputs": self._gathered(self.edges[-2:]).joined(None)}

    def joined(self, row_order: Any) -> Any:
        return self._gathered(self.edges).joined(row_order)

    def _gathered(self, edges: list[int]) -> Predictions:
        own, whole = self.own, type(self.own)()
        batches = [(own.outputs[low:high], own.sizes[low:high]) for low, high in pairwise(edges)]
        for outputs, sizes in chain(*zip(*replicas().gather("the outputs", batches), strict=False)):
            whole.outputs += outputs
            whole.sizes += sizes
        return whole


def whole_observer(observer: Callable[..., None]) -> tuple[Callable[..., None], list[Callable[[int], None]]]:
    """What to call in place of `observer`, and the hooks that then show it each batch's parts in order."""
    if replicas().count == 1:
        return observer, []
    seen: list[tuple[Any, ...]] = []

    def show(batch: int) -> None:
        for arguments in chain(*replicas().gather("the rows of a report", seen)):
            observer(*arguments)
        seen.clear()

    return lambda *arguments: seen.append(arguments), [show]
