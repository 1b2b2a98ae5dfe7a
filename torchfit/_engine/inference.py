"""The passes that change no weight: evaluation, validation and prediction."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, nullcontext
from typing import Any

from torchfit._base.contracts import BatchHook, Logs, Observer, Phase, Sink, Step
from torchfit._base.modes import eval_mode, observers_paused
from torchfit._base.replicas import replicas
from torchfit._base.rng import apart_from_training
from torchfit._data import Cursor, Source, warn_of_rounding
from torchfit._engine.hooks import batch_hooks, changes_to
from torchfit._engine.loop import Progress, run_pass
from torchfit._engine.planner import Planner
from torchfit._engine.predictions import Predictions
from torchfit._engine.scored_pass import ScoredPass
from torchfit._steps.dropout import WithDropout
from torchfit._steps.forward import Forward
from torchfit._steps.predicting import Predicting
from torchfit.callbacks._dispatch import Dispatch


class Inference:
    phase: Phase

    def __init__(self, planner: Planner, source: Source, steps: int | None, dispatch: Dispatch) -> None:
        self.planner, self.setup, self.spread = planner, planner.setup, planner.spread
        self.source, self.steps, self.dispatch = source, steps, dispatch
        self.cursor = Cursor(source, self.setup.device, steps, carry_on=False)
        self._planned: Source | None = None
        self.spread.check_same_rows(source)

    def _plan(
        self, forward: Forward, override: str | None, dependence: str | None, *, is_random: bool = False
    ) -> None:
        """Choose afresh for each pass, since a callback may have changed the module or the data.

        `override` names code of the user's that runs the module, and `dependence` what depends on the batch.
        """
        planner, dispatch = self.planner, self.dispatch
        if self._planned is None:
            warn_of_rounding(self.source, forward.dtype)
        self.source.changes = changes_to(self.source, dispatch, self.phase, is_overridden=bool(override))
        if dispatch.watches_batches(self.phase):
            override = "a callback watches each batch"
        elif dispatch.of_users().listeners(f"on_{self.phase}_begin"):
            override = "a callback may change the module as the pass begins"
        if self.spread.is_sharded:
            override = "the module is sharded"
        if is_random:
            override = "dropout is on"
        if self.steps is not None:
            dependence = "`steps` counts batches"
        source = planner.reading(self.source, is_reread=planner.call == "validation")
        source = planner.rebatched(source, forward, override or dependence)
        if source is not self._planned:
            self._planned = source
            own = self.spread.divided(source, planner.call)
            self.cursor = Cursor(own, self.setup.device, self.steps, carry_on=False)
        self.cursor.source.changes = self.source.changes
        planner.prepare_forward(forward, self.cursor, override)

    def _run(self, step: Step, sink: Sink, first_hooks: Sequence[BatchHook] = ()) -> Logs:
        phase, dispatch, should_stop = self.phase, self.dispatch, self.setup.state.should_stop
        should_stop[phase] = False
        sink.reset()
        dispatch.call(f"on_{phase}_begin", {})
        before, after = batch_hooks(self.setup, dispatch, phase, sink)
        after = [*first_hooks, *after]
        if dispatch.watches_batches(phase):
            after.append(lambda _: self.spread.agree_on_stopping(phase))
        with closing(self.cursor), closing(self.cursor.epoch()) as batches:
            run_pass(batches, step, sink, Progress(), before, after, lambda: should_stop[phase])
        logs = sink.result()
        dispatch.call(f"on_{phase}_end", dict(logs))
        return logs


class Evaluation(Inference):
    """A validation runs the same one after each epoch. `observer` sees each batch's inputs and output."""

    phase = "test"

    def __init__(
        self,
        planner: Planner,
        source: Source,
        steps: int | None,
        dispatch: Dispatch,
        observer: Observer | None = None,
    ) -> None:
        super().__init__(planner, source, steps, dispatch)
        self.observer, self.is_validation = observer, planner.call == "validation"
        self.scored = ScoredPass(
            self.setup,
            "validation" if self.is_validation else "test",
            source,
            planner.tracker_class(),
            is_observed=observer is not None,
        )
        self.spread.share_losses(self.scored, planner.call)

    def run(self, params: dict[str, Any] | None = None) -> Logs:
        setup, scored, spread, modules = self.setup, self.scored, self.spread, self.setup.modules()
        with (
            replicas().together("evaluate"),
            spread.same_weights(modules),
            apart_from_training(setup.device, self.source.generators),
            eval_mode(modules),
            observers_paused(setup.module) if self.is_validation else nullcontext(),
            scored.active(),
        ):
            override = "a step or `compute_loss` is overridden" if scored.runs_user_code else None
            self._plan(scored.forward, override, scored.objectives.batch_dependence())
            if params is not None:
                params["steps"] = self.cursor.num_batches
            observer, hooks = spread.whole_observer(self.observer) if self.observer else (None, [])
            of_raw = observer and (lambda raw, output: observer(scored.forward.read(raw).x, output))
            step = self.planner.inference_step(scored.step(), scored.tracker, of_raw)
            step = spread.with_fillers(step, scored.step(), scored.running)
            return self._run(step, spread.whole_scores(scored.tracker), hooks)


class Prediction(Inference):
    phase = "predict"

    def run(self, predicting: Predicting, params: dict[str, Any], *, dropout: bool = False) -> Any:
        own, spread, modules = Predictions(), self.spread, self.setup.modules()
        sink = spread.whole_outputs(own)
        masks = spread.own_randomness(self.setup.device) if dropout else nullcontext()
        with replicas().together("predict"), spread.same_weights(modules), eval_mode(modules), masks:
            predicting.forward.stacks_rows = self.source.stacks_rows
            self._plan(
                predicting.forward,
                predicting.user_step and "`predict_step` is overridden",
                None,
                is_random=dropout,
            )
            params["steps"] = self.cursor.num_batches
            plain = self.setup.guards().around(predicting)
            if dropout:
                plain = WithDropout(plain, modules, self.setup.device)
            step = self.planner.inference_step(plain, own, None)
            self._run(spread.with_fillers(step, plain, None), sink)
        return sink.joined(self.cursor.source.row_order)
