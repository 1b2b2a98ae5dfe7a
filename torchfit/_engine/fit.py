"""The epochs of one `fit`, and the callbacks around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from torchfit._base.contracts import BatchHook, Logs, Step
from torchfit._base.modes import eval_undoer, train_mode
from torchfit._base.replicas import replicas
from torchfit._base.rng import streams_for_evaluation
from torchfit._base.weights import float16_advice
from torchfit._checkpoint import note_base
from torchfit._data import find_non_finite
from torchfit._engine.hooks import batch_hooks
from torchfit._engine.loop import run_pass
from torchfit._engine.resume import Resumable
from torchfit._engine.training_run import TrainingRun
from torchfit._update import EarlierEpochs
from torchfit.callbacks import History
from torchfit.errors import NonFiniteError


class Fit:
    """`previous` is the history of the model's last `fit`, which `initial_epoch` may continue."""

    def __init__(self, run: TrainingRun, previous: History | None) -> None:
        self.run, self.setup, self.dispatch, self.spread = run, run.setup, run.dispatch, run.planner.spread
        self.optimization, self.should_stop = run.setup.compiled.optimization, run.setup.state.should_stop
        self.sink = self.spread.whole_scores(run.scored.tracker)
        self.earlier = self._earlier_epochs(previous)

    def _earlier_epochs(self, previous: History | None) -> EarlierEpochs:
        start, logs = self.run.request.epochs.start, []
        first = self.optimization.begin_run(start, has_history=previous is not None)
        for callback in self.dispatch.callbacks:
            if isinstance(callback, History):
                callback.follow(previous, start, first)
                logs = list(callback.earlier_logs(since_compile=True).values())
        return EarlierEpochs(start - first, logs)

    def train(self, verbose: Any) -> None:
        run, end = self.run, self.run.request.epochs.stop
        with self._set_up(verbose), self._training():
            # A run may resume in the middle of the epoch in which it was told to stop. That epoch still ends.
            while run.progress.epoch < end and (run.progress.batch or not self.should_stop["train"]):
                self._begin_epoch()
                with train_mode(self.setup.training_modules()) as turn, run.scored.active():
                    self.updater.use_live_weights()
                    if not (run.progress.batch and self.should_stop["train"]):
                        step, (before, after) = self._step(), self._hooks()
                        stops = self.spread.stop_test(self.should_stop, is_agreed=self._may_be_told_to_stop())
                        # Closed here, or a kept traceback would keep the loader's workers alive.
                        with closing(run.cursor.epoch()) as batches:
                            run_pass(
                                batches,
                                step,
                                run.scored.tracker,
                                run.progress,
                                before,
                                after,
                                stops,
                                turn,
                            )
                    logs = self.sink.result()
                    self.updater.end_pass()
                self.updater.release_weights()
                self._end_epoch(logs)

    def _may_be_told_to_stop(self) -> bool:
        """Whether several processes must ask each other after every step. Otherwise the next step tells."""
        is_told = self.run.scored.runs_user_code or self.dispatch.of_users().runs_between_batches("train")
        return is_told and replicas().count > 1

    @contextmanager
    def _set_up(self, verbose: Any) -> Iterator[None]:
        run, setup, spread, epochs = self.run, self.setup, self.spread, self.run.request.epochs
        self.should_stop["train"] = False
        needs_subclass_state = run.scored.custom or replicas().count > 1
        held = list(setup.subclass_state().parts.values()) if needs_subclass_state else []
        average = self.optimization.average
        with (
            replicas().together("fit"),
            spread.same_weights([*setup.modules(), *(one for one in held if isinstance(one, nn.Module))]),
            spread.own_randomness(setup.device),
            self.dispatch.attached(
                {"verbose": verbose, "epochs": epochs.stop, "steps": run.cursor.num_batches}
            ),
            self.optimization.updater(
                steps_per_epoch=run.cursor.num_batches,
                epochs=len(epochs),
                fuse=run.planner.fused_update,
                updater_class=spread.updater_class(is_divided=True),
                earlier=self.earlier,
                held=held,
            ) as self.updater,
            streams_for_evaluation(lambda: (run.progress.epoch, run.progress.steps)),
            train_mode(setup.training_modules(), hold_frozen_norms=False),
            average.watching_loads() if average and self._users_code_runs_between_steps() else nullcontext(),
            closing(run),
            closing(Resumable(run, self.updater)) as self.resumable,
        ):
            run.scored.train_with(self.updater)
            yield

    def _users_code_runs_between_steps(self) -> bool:
        users = self.dispatch.of_users()
        return users.watches_batches("train") or bool(users.listeners("on_step"))

    @contextmanager
    def _training(self) -> Iterator[None]:
        """What comes before the first epoch and after the last."""
        self.dispatch.call("on_train_begin", {})
        note_base(self.setup.module)  # A callback may have frozen layers just now.
        self.dispatch.call("on_run_ready", self.resumable)
        try:
            with replicas().together("training"):
                self.spread.agree_on_stopping("train")
                yield
        except NonFiniteError as error:
            self.updater.release_weights()
            failure = self._explained(error)
            if not any(self.dispatch.call("on_non_finite", failure)):
                raise failure from None
        else:
            self.resumable.is_finished = True
            self.updater.release_weights()
            if self.optimization.average is not None:
                self.optimization.average.overwrite()
        self.spread.copy_weights(self.setup.modules())
        with replicas().together("on_train_end"):
            self.dispatch.call("on_train_end", dict(self.run.logs))
        self.dispatch.call("on_run_done")

    def _explained(self, error: NonFiniteError) -> NonFiniteError:
        what, _, advice = str(error).partition(". ")
        advice = find_non_finite(self.run.request.source) or float16_advice(self.setup.module) or advice
        return NonFiniteError(f"Training diverged in epoch {self.run.progress.epoch + 1}. {what}. {advice}")

    def _begin_epoch(self) -> None:
        run = self.run
        if not run.progress.batch:
            run.scored.tracker.reset()
            run.cursor.begin_epoch(run.progress.epoch)
            self.dispatch.call("on_epoch_begin", run.progress.epoch, {})
        self.optimization.check_unfrozen(self.setup.optimized)
        run.follow_changes()
        if self.dispatch.listeners("on_resume_point"):
            self.resumable.note_modes()

    def _step(self) -> Step:
        run = self.run
        step = run.planner.training_step(
            run.scored, run.cursor, len(run.request.epochs), is_start=not run.progress.batch
        )
        return self.spread.training_step(step, run.scored.running)

    def _hooks(self) -> tuple[list[BatchHook], list[BatchHook]]:
        """What to call before and after each batch."""
        before, after = batch_hooks(self.setup, self.dispatch, "train", self.sink)
        if self._users_code_runs_between_steps():
            if self.updater.swaps_weights:
                before, after = self._between_steps(before), self._between_steps(after)
            undo_eval = eval_undoer(self.setup.module)
            after.append(lambda _: undo_eval())
        if self._may_be_told_to_stop():
            after.append(lambda _: self.spread.agree_on_stopping("train"))
        after += [partial(self._at_resume_point, hook) for hook in self.dispatch.listeners("on_resume_point")]
        return before, after

    def _between_steps(self, hooks: list[BatchHook]) -> list[BatchHook]:
        def call(batch: int) -> None:
            with self.updater.between_steps():
                for hook in hooks:
                    hook(batch)

        return [call] if hooks else []

    def _at_resume_point(self, hook: Callable[[Resumable], None], batch: int) -> None:
        hook(self.resumable)

    def _end_epoch(self, logs: Logs) -> None:
        run, average, epoch = self.run, self.optimization.average, self.run.progress.epoch
        run.check_finite()
        if run.request.validation and epoch in run.request.validation.epochs:
            with average.validating() if average else nullcontext():
                for prefix, evaluation in run.evaluations.items():
                    logs |= {prefix + key: value for key, value in evaluation.run().items()}
        self.updater.end_epoch(logs)
        self.dispatch.end_epoch(epoch, logs)
        self.spread.agree_on_stopping("train")
        run.logs, run.progress.epoch, run.progress.batch = logs, epoch + 1, 0
        self.dispatch.call("on_resume_point", self.resumable)
