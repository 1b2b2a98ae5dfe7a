"""One `fit`: what it checks first, and its epochs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from torchfit._base.contracts import Direction, Logs, StepOutput
from torchfit._base.modes import eval_undoer, train_mode
from torchfit._base.rng import preserved_random_state, streams_for_evaluation
from torchfit._base.weights import float16_advice
from torchfit._checkpoint import SubclassState
from torchfit._data import Cursor, Source, find_non_finite, warn_of_rounding
from torchfit._distributed import replicas
from torchfit._distributed.passes import agree, agreeing
from torchfit._distributed.same_rows import check_same_rows
from torchfit._distributed.sharding import divided
from torchfit._distributed.state import copy_weights, own_randomness, same_weights
from torchfit._engine.loop import Progress, run_pass
from torchfit._engine.passes import Evaluation, ScoredPass, reads_logs_lazily
from torchfit._engine.plan import changes_to
from torchfit._engine.preflight import check_split, has_one_value_per_channel, try_validation
from torchfit._engine.resume import Resumable
from torchfit._update import EarlierEpochs
from torchfit.callbacks import History
from torchfit.callbacks._dispatch import BatchHook, Dispatch
from torchfit.errors import NonFiniteError

if TYPE_CHECKING:
    from torchfit.model import Model


class Validation(NamedTuple):
    source: Source
    steps: int | None
    epochs: frozenset[int]  # counted from 0
    is_split: bool


class Fit:
    def __init__(
        self,
        model: Model,
        source: Source,
        epochs: range,
        steps: int | None,
        class_weight: Any,
        validation: Validation | None,
        dispatch: Dispatch,
    ) -> None:
        self.model, self.source, self.epochs, self.validation = model, source, epochs, validation
        self.dispatch, self.class_weight, self.steps = dispatch, class_weight, steps
        self.optimization = model._compiled().optimization
        self.progress = Progress(epochs.start)
        self.logs: Logs = {}
        self.announced: tuple[dict[str, Direction | None], bool] | None = None
        self.planner = planner = model._planner("fit")
        self.keeping = ScoredPass(model, planner, source, training=True)
        self.keeping.after_first = self._before_first_update
        check_same_rows(source)
        warn_of_rounding(source, self.keeping.forward.dtype)
        self.keeping.weigh_classes(class_weight, self._targets)
        may_be_alone = source.has_lone_row or replicas().count > 1
        needs_two = may_be_alone and has_one_value_per_channel(model, self.keeping.forward, source)
        if needs_two and source.has_lone_row:
            source = source.without_lone_row()
        self._expect_changes(source)
        reread = len(epochs) > 1
        source = divided(planner.gathered(source, model.device, reread=reread), least=2 if needs_two else 1)
        self.cursor = Cursor(source, model.device, steps, carry_on=True)
        self.cursor.check_epochs(len(epochs))
        self.fused = planner.allows("fused optimizer", self.optimization.fused_obstacle)
        self.evaluation: Evaluation | None = None
        if validation is not None:
            self.evaluation = Evaluation(model, "validation", validation.source, validation.steps, dispatch)
            self.evaluation.cursor.check_epochs(len(validation.epochs))
            try_validation(model, self.evaluation.keeping, validation.source)
        self.finished = False
        self.earlier = self._earlier_epochs(model.history)

    def _earlier_epochs(self, previous: History | None) -> EarlierEpochs:
        """Hand the history of the epochs before `initial_epoch` on to this call's."""
        start, logs = self.epochs.start, []
        first = self.optimization.begin_run(start, has_history=previous is not None)
        for callback in self.dispatch.callbacks:
            if isinstance(callback, History):
                callback.follow(previous, start, first)
                logs = list(callback.earlier_logs(since_compile=True).values())
        return EarlierEpochs(start - first, self.cursor.epoch_lengths(start - first), logs)

    def run(self, verbose: Any) -> None:
        model, dispatch, keeping = self.model, self.dispatch, self.keeping
        should_stop = partial(getattr, model, "stop_training")
        with self._set_up(verbose), self._training():
            # A run may resume in the middle of the epoch that it was told to stop in.
            while self.progress.epoch < self.epochs.stop and (self.progress.batch or not model.stop_training):
                before, after = self._begin_epoch()
                with train_mode(model._training_modules()) as turn, keeping.active():
                    self._undo_eval = eval_undoer(model.module)
                    self.updater.use_live_weights()
                    if not (self.progress.batch and model.stop_training):
                        step = self.planner.training_step(keeping, self.cursor, len(self.epochs), dispatch)
                        # Closed here, or a kept traceback would keep the loader's workers alive.
                        with closing(self.cursor.epoch()) as batches:
                            run_pass(
                                batches,
                                step,
                                keeping.tracker,
                                self.progress,
                                before,
                                after,
                                should_stop,
                                turn,
                            )
                    logs = keeping.sink.result()
                    self.updater.end_pass()
                self.updater.release_weights()
                self._end_epoch(logs)

    @contextmanager
    def _set_up(self, verbose: Any) -> Iterator[None]:
        model, epochs = self.model, len(self.epochs)
        params = {"verbose": verbose, "epochs": self.epochs.stop, "steps": self.cursor.num_batches}
        model.stop_training = False
        held = SubclassState(model).parts.values() if self.keeping.custom or replicas().count > 1 else ()
        lengths = self.cursor.epoch_lengths(epochs)
        with (
            replicas().together("fit"),
            same_weights([*model._modules(), *(one for one in held if isinstance(one, nn.Module))]),
            own_randomness(model.device),
            self.dispatch.attached(model, params),
            self.optimization.updater(
                steps_per_epoch=lengths, epochs=epochs, fused=self.fused, earlier=self.earlier, held=held
            ) as self.updater,
            streams_for_evaluation(lambda: (self.progress.epoch, self.progress.steps)),
            train_mode(model._training_modules(), hold_frozen_norms=False),
            self._watching_loads(),
            closing(self),
        ):
            self.keeping.train_with(self.updater)
            self.resumable = Resumable(self)
            yield

    def _users_code_runs_between_steps(self) -> bool:
        users = self.dispatch.of_users()
        return users.watches_batches("train") or bool(users.listeners("on_step"))

    def _watching_loads(self) -> AbstractContextManager[None]:
        average = self.optimization.average
        return (
            average.watching_loads() if average and self._users_code_runs_between_steps() else nullcontext()
        )

    @contextmanager
    def _training(self) -> Iterator[None]:
        """What comes before the first epoch and after the last."""
        self.dispatch.call("on_train_begin", {})
        self.dispatch.call("on_run_ready", self.resumable)
        try:
            with replicas().together("training"):
                agree(self.model, "stop_training")
                yield
        except NonFiniteError as error:
            self.updater.release_weights()
            what, _, advice = str(error).partition(". ")
            advice = find_non_finite(self.source) or float16_advice(self.model.module) or advice
            failure = NonFiniteError(
                f"Training diverged in epoch {self.progress.epoch + 1}. {what}. {advice}"
            )
            if not any(self.dispatch.call("on_non_finite", failure)):
                raise failure from None
        else:
            self.finished = True
            self.updater.release_weights()
            if self.optimization.average is not None:
                self.optimization.average.overwrite()
        copy_weights(self.model._modules())
        with replicas().together("on_train_end"):
            self.dispatch.call("on_train_end", dict(self.logs))
        self.dispatch.call("on_run_done")

    def close(self) -> None:
        """Let go of the data. Reference cycles would keep it, and persistent workers, until a collection."""
        self.cursor.close()
        self.resumable.close(finished=self.finished)
        del self.resumable
        self.keeping.after_first = self.keeping.source = self.keeping.scoring.class_weights = None
        if self.evaluation is not None:
            self.evaluation.keeping.source = None
            self.evaluation.cursor.source.close()

    def _begin_epoch(self) -> tuple[list[BatchHook], list[BatchHook]]:
        """Returns what to call before and after each batch."""
        if not self.progress.batch:
            self.keeping.tracker.reset()
            self.cursor.set_epoch(self.progress.epoch)
            self.dispatch.call("on_epoch_begin", self.progress.epoch, {})
        self.optimization.check_unfrozen(self.model._optimized)
        self._follow_changes()
        before, after = self.dispatch.batch_hooks(
            "train", self.keeping.sink.running, lazily=reads_logs_lazily(self.model)
        )
        if self._users_code_runs_between_steps():
            if self.updater.swaps_weights:
                before, after = self._between_steps(before), self._between_steps(after)
            after.append(lambda _: self._undo_eval())
        after += agreeing(self.model, "stop_training")
        for hook in self.dispatch.listeners("on_resume_point"):
            self.resumable.note_modes()
            after.append(partial(self._at_resume_point, hook))
        return before, after

    def _expect_changes(self, reading: Source) -> None:
        self.source.changes = reading.changes = changes_to(
            reading, self.dispatch, "train", is_overridden=self.keeping.runs_user_code, steps=self.steps
        )

    def _follow_changes(self) -> None:
        """Check and count the labels again, if the user's code has had a turn since the last epoch."""
        keeping, source = self.keeping, self.source
        if self.dispatch.of_users().callbacks:  # one of them may have assigned further hooks
            self._expect_changes(self.cursor.source)
        if not source.changes:
            return
        if keeping.scoring.outputs:
            keeping.scoring.padding = {}
            keeping.check_labels_of(source)
        # Labels that only a further pass over the data would show stay as they were first counted.
        if not isinstance(self.class_weight, str) or source.labels(keeping.target_of) is not None:
            keeping.weigh_classes(self.class_weight, self._targets)

    def _between_steps(self, hooks: list[BatchHook]) -> list[BatchHook]:
        def call(batch: int) -> None:
            with self.updater.between_steps():
                for hook in hooks:
                    hook(batch)

        return [call] if hooks else []

    def _at_resume_point(self, hook: Any, batch: int) -> None:
        hook(self.resumable)

    def _end_epoch(self, logs: Logs) -> None:
        self.check_finite()
        if self.evaluation and self.validation and self.progress.epoch in self.validation.epochs:
            average = self.optimization.average
            with average.validating() if average else nullcontext():
                logs |= {f"val_{key}": value for key, value in self.evaluation.run().items()}
        self.updater.end_epoch(logs)
        self.dispatch.end_epoch(self.progress.epoch, logs)
        agree(self.model, "stop_training")
        self.logs, self.progress.epoch, self.progress.batch = logs, self.progress.epoch + 1, 0
        self.dispatch.call("on_resume_point", self.resumable)

    def check_finite(self) -> None:
        self.keeping.tracker.terms.result()
        try:
            self.model.check_finite_weights()
        except NonFiniteError as error:
            raise NonFiniteError(f"After step {self.progress.batch}: {error}") from None

    def _targets(self) -> Iterator[Any]:
        """The target of every training row, for class_weight="balanced"."""
        known = self.source.labels(self.keeping.target_of)
        if known is not None:
            yield from known
        elif self.source.one_shot or self.source.endless:
            raise ValueError(
                "class_weight='balanced' reads the data twice, which an iterator or endless data forbids. "
                "Pass a dict."
            )
        else:
            with preserved_random_state(self.model.device, self.source.generators):
                yield from map(self.keeping.target_of, self.source.batches())

    def _before_first_update(self, output: StepOutput) -> None:
        keeping, validation = self.keeping, self.validation
        keys: dict[str, Direction | None] = dict.fromkeys(keeping.objectives.loss_keys, "min")
        keys |= dict.fromkeys([key for key in (*output.terms, *keeping.tracker.own) if key not in keys])
        keys |= keeping.tracker.directions()
        complete = keeping.tracker.knows_all_keys() and keeping.custom is None
        if validation is not None and self.evaluation is not None:
            keeping.check_labels_of(validation.source)
            if validation.is_split:
                check_split(keeping, self.source, validation.source)
            keys |= {f"val_{key}": direction for key, direction in keys.items()}
            complete = complete and self.evaluation.keeping.custom is None
        if self.announced is None:
            self.announced = keys, complete
            self.dispatch.announce_keys(keys, complete)
