"""The step and the tracker of training or of evaluation, wired together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from torchfit._base.contracts import RawBatch, Step, StepOutput
from torchfit._base.devices import is_host
from torchfit._base.late_checks import LateChecks
from torchfit._base.output_format import OutputFormat
from torchfit._base.turns import Turn
from torchfit._data import Changes, Source
from torchfit._engine.setup import RunningPass, Setup
from torchfit._steps.class_weights import ClassWeights
from torchfit._steps.custom import CustomStep
from torchfit._steps.first_batch import FirstBatch
from torchfit._steps.forward import as_tensors
from torchfit._steps.graphs import Stage, only_chosen
from torchfit._steps.scoring import Scoring
from torchfit._steps.supervised import Supervised
from torchfit._steps.untrained import UntrainedWeights, unregistered_weights, weights_of_networks
from torchfit._update import Updater
from torchfit.metrics._keras_style import is_keras_style
from torchfit.metrics._tracker import Tracker


class ScoredPass:
    """`source` is None for the calls on one batch. `is_observed` keeps each output beside its target."""

    def __init__(
        self,
        setup: Setup,
        stage: Stage,
        source: Source | None = None,
        tracker_class: type[Tracker] = Tracker,
        *,
        is_observed: bool = False,
    ) -> None:
        self.setup, self.source = setup, source
        self.objectives = objectives = setup.compiled.objectives
        training, compute_loss = stage == "train", setup.overrides.compute_loss
        user_step = setup.overrides.train_step if training else setup.overrides.test_step
        self.runs_user_code = bool(user_step or compute_loss)

        own = {getattr(one, "name", key): one for key, one in setup.attributes.items() if is_keras_style(one)}
        own = own if training or self.runs_user_code else {}  # or else nothing updates them
        self.tracker = tracker_class(objectives.declared, setup.device, training=training, own=own)

        self.forward = setup.forward(own_loss=objectives.own_loss and compute_loss is None)
        self.forward.stacks_rows = source is not None and source.stacks_rows
        first = FirstBatch(
            setup.module, objectives, setup.plan.readings, self._all_targets, training=training
        )
        self.scoring = Scoring(first, stage, keep_pairs=bool(objectives.metrics) or is_observed)
        if not is_host(setup.device):
            # Knowing the padding changes how a loss rounds there, so the first loss must know it too.
            self.scoring.on_settled = self._check_own_labels
        self.task = Supervised(self.forward, self.scoring, self._on_first, compute_loss, objectives.penalty)
        self.custom = None if user_step is None else CustomStep(user_step, self.task)

        self.updater: Updater | None = None
        self.after_first: Callable[[StepOutput], None] | None = None
        self.formats: dict[
            str, OutputFormat
        ] = {}  # how the loss, or else a metric, reads each output's classes
        self._untrained: UntrainedWeights | None = None

    @property
    def running(self) -> RunningPass:
        return RunningPass(self.task, self.custom, self.tracker, self.updater)

    def train_with(self, updater: Updater) -> None:
        """From now on, a step also updates the weights."""
        self.updater = updater
        if self.custom:
            self.custom.default = partial(updater.step, self.task)
        suspects = self._unregistered | weights_of_networks(self.setup.networks())
        if suspects:  # the optimizer's own checks cover the module and the losses
            own = nn.ModuleList([self.setup.module, *self.setup.loss_modules]).parameters()
            known = {*own, *self.setup.optimized()}
            suspects = {weight: message for weight, message in suspects.items() if weight not in known}
        self._untrained = UntrainedWeights(suspects, is_users_step=bool(self.custom)) if suspects else None
        updater.check_gradients = self._untrained.check_before_update if self._untrained else None

    @cached_property
    def _unregistered(self) -> dict[Tensor, str]:
        return unregistered_weights(self.setup.module)

    def step(self) -> Step:
        """The reference step. Ask for it anew after a callback has run, which may have replaced layers."""
        if self.updater is None:
            return self.checked(self.custom or self.task)
        if self.custom:
            return self.checked(partial(self.updater.users_step, self.custom, self.custom.recorded))
        return self.checked(partial(self.updater.step, self.task))

    def checked(self, step: Step) -> Step:
        """`step` under the checks that every step has."""
        return self.setup.guards().around(partial(self._untrained.run, step) if self._untrained else step)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the model's default methods, which the user's overrides call, find this pass."""
        state, tracker = self.setup.state, self.tracker
        turn = Turn([self.setup.module])  # another thread's pass must end first
        with turn:
            previous, state.running = state.running, self.running
        # The first batch's checks are not put off, so that a mistake there shows before any update.
        checks = LateChecks(lambda: tracker.terms.steps > 0, lambda: tracker.terms.result())
        try:
            with nullcontext() if is_host(self.setup.device) else checks.collecting():
                yield
        finally:
            with turn:
                state.running = previous

    def weigh_classes(self, class_weight: Any, read_targets: Callable[[], Iterator[Any]]) -> None:
        self.scoring.class_weights = (
            None if class_weight is None else ClassWeights(class_weight, read_targets)
        )

    def target_of(self, raw: RawBatch) -> Any:
        batch = self.forward.reader.read(raw, own_loss=self.forward.own_loss)
        target = as_tensors(batch.y)
        return only_chosen(batch.node_masks, self.scoring.stage, target)[0] if batch.node_masks else target

    def _all_targets(self) -> Iterator[Any] | None:
        # The user's own step may score other targets than the data holds.
        return None if self.custom or self.source is None else self.source.targets_at_hand(self.target_of)

    def check_labels_of(self, source: Source) -> None:
        """Check all labels at once, if they can be read cheaply. The steps then need not."""
        if not self.runs_user_code and (targets := source.labels(self.target_of)) is not None:
            padding = self.scoring.check_labels(targets, self.tracker.label_formats())
            # `fit` checks its training labels again as each epoch begins.
            holds_through = Changes.BETWEEN_PASSES if self.scoring.training else Changes.NEVER
            if source is self.source and source.changes <= holds_through:
                self.scoring.padding = padding

    def _check_own_labels(self) -> None:
        if self.source is not None:
            self.check_labels_of(self.source)

    def _on_first(self, output: StepOutput) -> None:
        self.tracker.probe(output, self.source.num_batches if self.source else None)
        read_as = [*self.tracker.label_formats()[::-1], *self.scoring.formats.items()]
        self.formats = {name: format for name, format in read_as if format.classifies}
        self._check_own_labels()
        if self.after_first is not None:
            self.after_first(output)
