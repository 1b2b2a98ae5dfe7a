"""Wires source, step, sink and callbacks into the passes of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchfit._base.contracts import Logs, Phase, Sink, Step, StepOutput
from torchfit._base.devices import is_host
from torchfit._base.late_checks import LateChecks
from torchfit._base.modes import eval_mode, observers_paused
from torchfit._base.output_format import OutputFormat
from torchfit._base.rng import apart_from_training
from torchfit._base.turns import Turn
from torchfit._data import Changes, Cursor, Source, warn_of_rounding
from torchfit._distributed import replicas
from torchfit._distributed.passes import agreeing, whole_observer, whole_outputs, whole_scores, with_fillers
from torchfit._distributed.same_rows import check_same_rows
from torchfit._distributed.sharding import divided
from torchfit._distributed.state import copy_weights, same_weights
from torchfit._distributed.updater import SharedUpdater
from torchfit._engine.loop import Progress, run_pass
from torchfit._engine.plan import Choice, Planner, changes_to
from torchfit._engine.predictions import Predictions
from torchfit._fast.coalescing import CoalescedTracker
from torchfit._fast.shrinking import Shrinking
from torchfit._steps.class_weights import ClassWeights
from torchfit._steps.custom import CustomStep, rows_of
from torchfit._steps.first_batch import FirstBatch
from torchfit._steps.forward import Forward, as_tensors
from torchfit._steps.graphs import Stage, only_chosen
from torchfit._steps.guards import Guards
from torchfit._steps.predicting import Predicting
from torchfit._steps.scoring import Scoring
from torchfit._steps.supervised import Supervised
from torchfit._steps.untrained import WatchingUntrained, unregistered_weights, weights_of_networks
from torchfit._update import Updater
from torchfit.callbacks._dispatch import BatchHook, Dispatch
from torchfit.metrics._adapters import torchmetrics_preserved
from torchfit.metrics._keras_style import is_keras_style
from torchfit.metrics._tracker import Tracker

if TYPE_CHECKING:
    from torchfit.model import Model

Observer = Callable[[Any, StepOutput], None]


class ScoredPass:
    """The step and the tracker of training or of evaluation."""

    def __init__(
        self,
        model: Model,
        planner: Planner,
        source: Source | None,
        *,
        training: bool,
        observer: Observer | None = None,
    ) -> None:
        self.model, self.source = model, source
        self.objectives = objectives = model._compiled().objectives
        self.after_first: Callable[[StepOutput], None] | None = None
        self.updater: Updater | None = None
        compute_loss = model._override("compute_loss")
        user_step = model._override("train_step" if training else "test_step")
        own = {getattr(one, "name", key): one for key, one in vars(model).items() if is_keras_style(one)}
        own = own if training or user_step or compute_loss else {}  # else nothing updates them
        dependent = objectives.batch_dependent_metric()
        coalesce = planner.allows("coalesced metrics", lambda: dependent and f"{dependent!r} sees each batch")
        self.tracker = (CoalescedTracker if coalesce else Tracker)(
            objectives.declared, model.device, training=training, own=own
        )
        self.runs_user_code = bool(user_step or compute_loss)
        first = FirstBatch(
            model.module, objectives, model.plan.readings, self._all_targets, training=training
        )
        stage: Stage = "train" if training else "validation" if planner.call == "validation" else "test"
        self.scoring = Scoring(first, stage, keep_pairs=bool(objectives.metrics or observer))
        if not is_host(model.device):
            self.scoring.on_settled = self._find_padding
        self.formats: dict[
            str, OutputFormat
        ] = {}  # how the loss, or else a metric, reads each output's classes
        self.forward = model._forward(own_loss=objectives.own_loss and compute_loss is None)
        self.forward.stacks_rows = source is not None and source.stacks_rows
        self.task = Supervised(self.forward, self.scoring, self._on_first, compute_loss)
        self.custom = user_step and CustomStep(user_step, self.task, self.task)
        self._guards = Guards([])
        self.step = self._guarded(self.custom or self.task)
        self.sink = whole_scores(self.tracker)
        if training and source is None:
            copy_weights(model._modules())

    def train_with(self, updater: Updater) -> None:
        """Make `step` a training step."""
        self.updater, self.step = updater, partial(updater.step, self.task)
        if self.custom:
            self.custom.default, self.step = self.step, self._custom_train
        if untrained := self._untrained_weights():
            self.step = watching = WatchingUntrained(self.step, untrained, is_users_step=bool(self.custom))
            updater.check_gradients = watching.check_before_update
        self.step = self._guarded(self.step)
        if self.source is not None:
            self.step = with_fillers(self.step, partial(self.rehearse, self.step))

    def _guarded(self, step: Step) -> Step:
        return step if is_host(self.model.device) else lambda raw: self._guards.run(step, raw)

    @cached_property
    def _unregistered(self) -> dict[Tensor, str]:
        return unregistered_weights(self.model.module)

    def _untrained_weights(self) -> dict[Tensor, str]:
        """The weights that no optimizer holds, each with the message that refuses it."""
        suspects = self._unregistered | weights_of_networks(self.model._networks())
        if not suspects:
            return {}
        # The optimizer's own checks cover the module and the losses.
        own = nn.ModuleList([self.model.module, *self.objectives.loss_modules]).parameters()
        known = {*own, *self.model._optimized()}
        return {one: message for one, message in suspects.items() if one not in known}

    def _custom_train(self, raw: Any) -> StepOutput:
        assert self.updater is not None
        assert self.custom is not None
        with self.updater.hooked():
            if not isinstance(self.updater, SharedUpdater):
                return self.custom(raw)
            with self.updater.following(self._held_modules(), self._recorded):
                return self.custom(raw)

    def _held_modules(self) -> list[nn.Module]:
        return self.model._modules()[1:]

    def _recorded(self) -> StepOutput:
        assert self.custom is not None
        return self.task.recorded or StepOutput(rows_of(self.custom.data), {}, {})

    def rehearse(self, step: Step, raw: Any) -> StepOutput:
        """Run `step` on rows that add to no gradient and no metric."""
        shared = self.updater if isinstance(self.updater, SharedUpdater) else None
        uncounted = shared.uncounted() if shared else nullcontext()
        with self.tracker.own_preserved(), torchmetrics_preserved(self._held_modules()), uncounted:
            return step(raw)

    def weigh_classes(self, class_weight: Any, read_targets: Callable[[], Iterator[Any]]) -> None:
        self.scoring.class_weights = (
            None if class_weight is None else ClassWeights(class_weight, read_targets)
        )

    def target_of(self, raw: Any) -> Any:
        batch = self.forward.reader.read(raw, own_loss=self.forward.own_loss)
        target = as_tensors(batch.y)
        return only_chosen(batch.node_masks, self.scoring.stage, target)[0] if batch.node_masks else target

    def _all_targets(self) -> Iterator[Any] | None:
        # The user's own step may score other targets than the data holds.
        return None if self.custom or self.source is None else self.source.targets_at_hand(self.target_of)

    def check_labels_of(self, source: Source) -> None:
        # The user's own code may score other targets than the data holds.
        if not self.runs_user_code and (targets := source.labels(self.target_of)) is not None:
            padding = self.scoring.check_labels(targets, self.tracker.label_formats())
            # `fit` checks its training labels again as each epoch begins.
            holds_through = Changes.BETWEEN_PASSES if self.scoring.training else Changes.NEVER
            if source is self.source and source.changes <= holds_through:
                self.scoring.padding = padding

    def _find_padding(self) -> None:
        """Before the first loss, which must round as later ones do, or a resumed run would differ."""
        if self.source is not None:
            self.check_labels_of(self.source)

    def survey(self, raw: Any) -> dict[str, bool]:
        """Check the labels of one batch, and tell which outputs have padding."""
        return self.scoring.check_labels([self.target_of(raw)], []) if self.scoring.outputs else {}

    def surveyed_task(self, raw: Any, padding: dict[str, bool] | None) -> StepOutput:
        if padding is None:
            return self.task(raw)
        before, self.scoring.padding = self.scoring.padding, padding
        try:
            return self.task(raw)
        finally:
            self.scoring.padding = before

    def _on_first(self, output: StepOutput) -> None:
        self.tracker.probe(output, self.source.num_batches if self.source else None)
        read_as = [*self.tracker.label_formats()[::-1], *self.scoring.formats.items()]
        self.formats = {name: format for name, format in read_as if format.classifies}
        if self.source is not None:
            self.check_labels_of(self.source)
        if self.after_first is not None:
            self.after_first(output)

    def batch_dependence(self) -> str | None:
        if not self.objectives.has_rowwise_loss():
            return "the loss may depend on the batch"
        dependent = self.objectives.batch_dependent_metric()
        return dependent and f"{dependent!r} may depend on the batch"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the model's default methods, which the user's overrides call, find this pass."""
        turn = Turn([self.model.module])  # another thread's pass must end first
        with turn:
            previous, self.model._scorekeeping = self.model._scorekeeping, self
        try:
            if is_host(self.model.device):
                yield
            else:
                self._guards = self.model._guards()  # anew, since a callback may have replaced layers
                # The first batch is waited for, so that a mistake there shows before any update.
                checks = LateChecks(lambda: self.tracker.terms.steps > 0, lambda: self.tracker.terms.result())
                with checks.collecting():
                    yield
        finally:
            with turn:
                self.model._scorekeeping = previous


class Inference:
    """A pass that changes no weight. A validation runs the same one after each epoch."""

    phase: Phase
    stop_flag: str

    def __init__(
        self, model: Model, call: str, source: Source, steps: int | None, dispatch: Dispatch
    ) -> None:
        self.model, self.source, self.steps, self.dispatch = model, source, steps, dispatch
        self.planner = model._planner(call)
        self.cursor = Cursor(source, model.device, steps, carry_on=False)
        self._planned: Source | None = None
        check_same_rows(source)

    def _plan(self, forward: Forward, override: str | None, dependence: str | None) -> None:
        """Choose afresh for each pass, since a callback may have changed the module or the data.

        `override` names code of the user's that runs the module, and `dependence` what depends on the batch.
        """
        users = self.dispatch.of_users()
        if self._planned is None:
            warn_of_rounding(self.source, forward.dtype)
        is_overridden = bool(override)
        self.source.changes = changes_to(self.source, self.dispatch, self.phase, is_overridden=is_overridden)
        if self.dispatch.watches_batches(self.phase):
            override = "a callback watches each batch"
        elif users.listeners(f"on_{self.phase}_begin"):
            override = "a callback may change the module as the pass begins"
        dependence = dependence if self.steps is None else "`steps` counts batches"
        reread = self.planner.call == "validation"
        fast = self.planner.gathered(self.source, self.model.device, reread=reread)
        fast = self.planner.rebatched(fast, forward, override or dependence)
        if fast is not self._planned:
            self._planned = fast
            self.cursor = Cursor(divided(fast), self.model.device, self.steps, carry_on=False)
        self.cursor.source.changes = self.source.changes
        self.planner.capture_forward(forward, fast, self.cursor.num_batches or 0, override)

    def _fitting_memory(self, step: Step, sink: Sink, done: Observer | None = None) -> Step:
        """`step`, retried on fewer rows if their number was our choice. `done` sees what has run."""
        if self.planner.choices["own batch size"].used:
            return Shrinking(step, sink, done, self._note_shrunk)
        return step if done is None else partial(_observed, step, done)

    def _note_shrunk(self, rows: int) -> None:
        self.planner.choices["own batch size"] = Choice(True, f"{rows} rows, since more ran out of memory")

    def _run(self, step: Step, sink: Sink, first_hooks: Sequence[BatchHook] = ()) -> Logs:
        model, dispatch = self.model, self.dispatch
        setattr(model, self.stop_flag, False)
        sink.reset()
        dispatch.call(f"on_{self.phase}_begin", {})
        before, after = dispatch.batch_hooks(self.phase, sink.running, lazily=reads_logs_lazily(model))
        after = [*first_hooks, *after]
        if dispatch.watches_batches(self.phase):
            after += agreeing(model, self.stop_flag)
        with closing(self.cursor), closing(self.cursor.epoch()) as batches:
            run_pass(
                batches,
                step,
                sink,
                Progress(),
                before,
                after,
                partial(getattr, model, self.stop_flag),
            )
        logs = sink.result()
        dispatch.call(f"on_{self.phase}_end", dict(logs))
        return logs


class Evaluation(Inference):
    phase, stop_flag = "test", "stop_evaluating"

    def __init__(
        self,
        model: Model,
        call: str,
        source: Source,
        steps: int | None,
        dispatch: Dispatch,
        observer: Observer | None = None,
    ) -> None:
        super().__init__(model, call, source, steps, dispatch)
        self.keeping = ScoredPass(model, self.planner, source, training=False, observer=observer)
        self.observer = observer

    def run(self, params: dict[str, Any] | None = None) -> Logs:
        model, keeping = self.model, self.keeping
        modules = model._modules()
        with (
            replicas().together("evaluate"),
            same_weights(modules),
            apart_from_training(model.device, self.source.generators),
            eval_mode(modules),
            observers_paused(model.module) if self.planner.call == "validation" else nullcontext(),
            keeping.active(),
        ):
            override = "a step or `compute_loss` is overridden" if keeping.runs_user_code else None
            self._plan(keeping.forward, override, keeping.batch_dependence())
            if params is not None:
                params["steps"] = self.cursor.num_batches
            observer, hooks = whole_observer(self.observer) if self.observer else (None, [])
            done = observer and (lambda raw, output: observer(keeping.forward.read(raw).x, output))
            step = self._fitting_memory(keeping.step, keeping.tracker, done)
            return self._run(with_fillers(step, partial(keeping.rehearse, keeping.step)), keeping.sink, hooks)


class Prediction(Inference):
    phase, stop_flag = "predict", "stop_predicting"

    def run(self, step: Predicting, params: dict[str, Any]) -> Any:
        own, modules = Predictions(), self.model._modules()
        sink = whole_outputs(own)
        with replicas().together("predict"), same_weights(modules), eval_mode(modules):
            step.forward.stacks_rows = self.source.stacks_rows
            self._plan(step.forward, step.user_step and "`predict_step` is overridden", None)
            params["steps"] = self.cursor.num_batches
            guarded = self.model._guarded(step)
            self._run(with_fillers(self._fitting_memory(guarded, own), guarded), sink)
        return sink.joined(self.cursor.source.row_order)


def reads_logs_lazily(model: Model) -> bool:
    """Several processes must all compute a batch's logs, whichever of them reads."""
    return not is_host(model.device) and replicas().count == 1


def _observed(step: Step, done: Observer, raw: Any) -> StepOutput:
    output = step(raw)
    done(raw, output)
    return output
