"""Spreads a call over several processes, so that its results are those of a single one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn

from torchfit._base.contracts import BatchHook, Logs, Observer, Phase, RawBatch, Sink, Step, StepOutput
from torchfit._base.replicas import replicas
from torchfit._base.shards import is_shard, is_sharded
from torchfit._base.undo import preserved, saved_torchmetrics
from torchfit._data import Source
from torchfit._distributed import dividing, state
from torchfit._distributed.norms import WholeNorms
from torchfit._distributed.replicated import Replicated
from torchfit._distributed.sharded import Sharded
from torchfit._distributed.streams import Dealt, is_stream
from torchfit._distributed.updater import Member, SharedUpdater
from torchfit._distributed.whole_loss import WholeLoss
from torchfit._engine.plan import Choice
from torchfit._engine.predictions import Predictions
from torchfit._engine.scored_pass import ScoredPass
from torchfit._engine.setup import RunningPass, Setup
from torchfit._engine.spread import Spread
from torchfit._update import Updater
from torchfit.metrics._tracker import Tracker


class SpreadOverProcesses(Spread):
    def __init__(self, setup: Setup, call: str) -> None:
        self.setup, self.call, self.member = setup, call, Member()
        self.is_sharded = is_sharded(setup.module)
        self._engine: Replicated | Sharded | None = None  # kept from one lone batch to the next

    def _note(self, call: str, path: str, used: bool, detail: str | None = None) -> None:
        self.setup.plan.calls.get(call, {})[path] = Choice(used, detail or "")

    def check_same_rows(self, source: Source) -> None:
        dividing.check_same_data(None if is_stream(source) else source.identity())

    def divided(self, source: Source, call: str, least: int = 1) -> Source:
        report = partial(self._note, call, "own streams")
        return dividing.by_number(source, least) or Dealt(source, least, self.setup, report)

    def share_losses(self, scored: ScoredPass, call: str) -> None:
        task, criteria = scored.task, scored.objectives.criteria.values()
        if task.compute_loss is not None or not all(one is None or one.rowwise for one in criteria):
            task.over_batch = WholeLoss(
                scored, self._counts, lambda why: self._note(call, "whole-batch loss", bool(why), why)
            )

    def _counts(self) -> bool:
        return self.member.counts

    def training_step(self, step: Step, running: RunningPass) -> Step:
        norms, updater = WholeNorms(self.setup.modules(), self._counts), running.updater
        if not norms.names:
            return self.with_fillers(step, step, running)
        self._note(self.call, "whole-batch norms", True)
        assert isinstance(updater, SharedUpdater)
        stock = {layer for layer in norms.names if type(layer).forward is nn.BatchNorm1d.forward}
        updater.buffers = [place for place in updater.buffers if place[0] not in stock]  # these stay equal

        def synchronised(raw: RawBatch) -> StepOutput:
            with norms.synchronised():
                return step(raw)

        return self.with_fillers(synchronised, synchronised, running)

    def with_fillers(self, step: Step, plain: Step, running: RunningPass | None) -> Step:
        def run(raw: RawBatch) -> StepOutput:
            if type(raw) is not dividing.FillerBatch:
                return step(raw)
            # These rows must add to no gradient, and to none of the metrics that the user's step updates.
            undos = [running.tracker.saved_own_metrics()] if running else []
            undos.append(saved_torchmetrics(nn.ModuleList(self.setup.modules())))
            self.member.counts = False
            with preserved(*undos, partial(setattr, self.member, "counts", True)):
                return plain(raw.batch)._replace(rows=0, terms={}, scored={}, output=None)

        return run

    def copy_weights(self, modules: Sequence[nn.Module]) -> None:
        state.copy_weights(modules)

    def same_weights(self, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
        return state.same_weights(modules)

    def own_randomness(self, device: torch.device) -> AbstractContextManager[None]:
        return state.own_randomness(device)

    def updater_class(self, *, is_divided: bool) -> Callable[..., Updater]:
        if self._engine is None and self.is_sharded:
            self._engine = Sharded(self.setup.module)
            self._note(self.call, "FSDP2", True)
        elif self._engine is None:
            if any(map(is_shard, self.setup.optimized())):
                raise ValueError("A sharded network is trained beside a whole module. Pass `shard=True` too.")
            choices = self.setup.plan.calls.get(self.call, {})
            self._engine = Replicated(self.setup.modules(), partial(_note_ddp, choices))
        return partial(
            SharedUpdater, setup=self.setup, engine=self._engine, member=self.member, is_divided=is_divided
        )

    def agree_on_stopping(self, phase: Phase) -> None:
        flags = self.setup.state.should_stop
        flags[phase] = replicas().anyone(f"whether to stop ({phase})", bool(flags[phase]))

    def stop_test(self, flags: dict[str, bool], *, is_agreed: bool) -> Callable[[], bool]:
        return (lambda: flags["train"]) if is_agreed else (lambda: self.member.was_told_to_stop)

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


def _note_ddp(choices: dict[str, Choice], obstacle: str | None) -> None:
    choices["DDP"] = Choice(obstacle is None, f"summed by hand, since {obstacle}" if obstacle else "")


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
