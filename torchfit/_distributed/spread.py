"""Spreads a call over several processes, so that its results are those of a single one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn

from torchfit._base.contracts import BatchHook, Logs, Observer, Phase, RawBatch, Sink, Step, StepOutput
from torchfit._base.replicas import replicas
from torchfit._base.undo import preserved, saved_torchmetrics
from torchfit._data import Source
from torchfit._distributed import sharding, state
from torchfit._distributed.updater import SharedUpdater
from torchfit._engine.predictions import Predictions
from torchfit._engine.setup import RunningPass, Setup
from torchfit._engine.spread import Spread
from torchfit._update import Updater
from torchfit.metrics._tracker import Tracker


class SpreadOverProcesses(Spread):
    def check_same_rows(self, source: Source) -> None:
        sharding.check_same_data(source.identity())

    def sharded(self, source: Source, least: int = 1) -> Source:
        return sharding.sharded(source, least)

    def with_fillers(self, step: Step, plain: Step, setup: Setup, running: RunningPass | None) -> Step:
        def run(raw: RawBatch) -> StepOutput:
            if type(raw) is not sharding.FillerBatch:
                return step(raw)
            # These rows must add to no gradient, and to none of the metrics that the user's step updates.
            updater = running and running.updater
            undos = [running.tracker.saved_own_metrics()] if running else []
            undos += [saved_torchmetrics(nn.ModuleList(setup.modules()[1:]))] if running else []
            with (
                preserved(*undos),
                updater.uncounted() if isinstance(updater, SharedUpdater) else nullcontext(),
            ):
                return plain(raw.batch)._replace(rows=0, terms={}, scored={}, output=None)

        return run

    def copy_weights(self, modules: Sequence[nn.Module]) -> None:
        state.copy_weights(modules)

    def same_weights(self, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
        return state.same_weights(modules)

    def own_randomness(self, device: torch.device) -> AbstractContextManager[None]:
        return state.own_randomness(device)

    def updater_class(self, setup: Setup, *, is_sharded: bool) -> Callable[..., Updater]:
        return partial(SharedUpdater, setup=setup, is_sharded=is_sharded)

    def stop_hooks(self, setup: Setup, phase: Phase) -> list[BatchHook]:
        def agree(batch: int) -> None:
            flags = setup.state.should_stop
            flags[phase] = any(replicas().gather(f"whether to stop ({phase})", bool(flags[phase])))

        return [agree]

    def whole_scores(self, tracker: Tracker) -> Sink:
        return _WholeScores(tracker)

    def whole_outputs(self, own: Predictions) -> Predictions:
        return _WholeOutputs(own)

    def whole_observer(self, observer: Observer) -> tuple[Observer, list[BatchHook]]:
        seen: list[tuple[Any, StepOutput]] = []

        def show(batch: int) -> None:
            for inputs, output in chain(*replicas().gather("the rows of a report", seen)):
                observer(inputs, output)
            seen.clear()

        return lambda inputs, output: seen.append((inputs, output)), [show]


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


class _WholeOutputs(Predictions):
    """Each process keeps its own outputs, and they are joined batch by batch."""

    def __init__(self, own: Predictions) -> None:
        self.own = own
        self.edges = [0]  # where each batch's outputs end. One that was cut to fit memory has several.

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
        own, whole = self.own, Predictions()
        batches = [(own.outputs[low:high], own.sizes[low:high]) for low, high in pairwise(edges)]
        for outputs, sizes in chain(*zip(*replicas().gather("the outputs", batches), strict=False)):
            whole.outputs += outputs
            whole.sizes += sizes
        return whole
