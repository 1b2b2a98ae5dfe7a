"""The captured training step: forward, loss and backward replayed as plain tensor operations.

The first batch of each form runs as a real step under a `Watch`. If its code turns out to have effects, that
step goes on to the backward pass, so no effect happens twice. If it is pure, it has left nothing behind, and
the batch is recorded and replayed. So a resumed run, which records anew, gets the bits of an unbroken one.

The watch's guard is checked whenever the user's code may have run since the last replay. A change drops the
recordings. A module that keeps changing would then be recorded again and again, so each failure is followed
by a rest on the reference path, four times as long as the last. A backup holds the count of that rest.

A resumed run cannot know what an epoch's callbacks change, since it has no guard yet. That matters where a
replay rounds differently, as it does for convolutions, GRUs and accumulation. There a change between epochs
costs no rest.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from torchfit._base.contracts import RawBatch, StepOutput
from torchfit._base.tree import leaves, tensors
from torchfit._base.undo import saved_random_state, saved_statistics
from torchfit._data import Cursor
from torchfit._engine.scored_pass import ScoredPass
from torchfit._fast.coalescing import CoalescedTracker
from torchfit._fast.forms import BatchForms
from torchfit._fast.fused import is_customised
from torchfit._fast.program import Refusal
from torchfit._fast.recording import prefers_channels_last, weights_of
from torchfit._fast.step_recording import CHANGES_TARGETS, TOTAL, Replay, record_step
from torchfit._fast.torch_internals import has_tensor_hooks, without_autograd
from torchfit._fast.watch import Watch, cannot_watch
from torchfit._update import parameters_of
from torchfit._update.binding import is_stock, needs_closure

STEPS_WORTH_RECORDING = 100
_MOST_PATHS = 16  # through the branches of the module, for one form of batch


class CapturedStep:
    """Stands in for the reference step. `report` is told each obstacle, and None when a recording is made."""

    def __init__(
        self, scored: ScoredPass, cursor: Cursor, epochs: int, report: Callable[[str | None], Any]
    ) -> None:
        assert scored.updater is not None
        self.scored, self.updater, self.report = scored, scored.updater, report
        self.epochs, self.batch_size = epochs, cursor.source.batch_size
        self.has_long_epochs = (cursor.num_batches or 0) >= STEPS_WORTH_RECORDING
        self.accumulates = self.updater.options.accumulation_steps > 1
        layers = nn.ModuleList(scored.setup.modules())
        has_own_formulas = prefers_channels_last(layers, scored.setup.device) or weights_of(layers, nn.GRU)
        self.rounds_differently = self.accumulates or bool(has_own_formulas)
        self.users_code_runs = True  # between two steps
        self.forgives = False  # True until an epoch's first step, if a change there is to cost no rest
        self.reference = scored.step()
        self.is_gathered = False  # then all labels have been checked, and batches differ in their rows alone
        report("no shape of batch comes often enough")  # until one does
        self.forms = BatchForms((cursor.num_batches or 0) * epochs)
        self.resting = self.last_rest = 0  # in steps
        self.was_pure = False  # at the last watched step
        self.may_warm_up = False  # after a resume, until the module has run
        self._forget()

    def _forget(self) -> None:
        self.replays: list[tuple[Any, Replay | None]] = []  # by the form of the batch
        self.watch: Watch | None = None
        self.context: list[Any] = []
        self.latest: Replay | None = None  # of the last step, if none of the user's code has run since
        self.change_before_backup: str | None = None
        self.needs_check = False

    def for_epoch(self, is_gathered: bool, *, is_start: bool) -> CapturedStep:
        self.reference, self.is_gathered, self.latest = self.scored.step(), is_gathered, None
        is_quiet = is_gathered and isinstance(self.scored.tracker, CoalescedTracker)
        self.users_code_runs = not is_quiet or self._schedule_runs_users_code()
        self.forgives |= is_start and self.rounds_differently
        if self.watch is not None or is_start:
            self._check(modes_may_differ=True)
        self.needs_check = self.users_code_runs
        if is_start and self.has_long_epochs:  # one recording is repaid within the epoch
            self.resting = self.last_rest = 0
        return self

    def __call__(self, raw: RawBatch) -> StepOutput:
        latest, self.latest = self.latest, None
        inputs, form = _inputs_of(raw), None
        if not self.resting:
            form = inputs[0].shape if self.is_gathered else self._form_of_own(raw)
        if form is not None and self.needs_check:
            self._check()
        if form is None or self.resting:
            output = self._on_reference_path(raw)
        else:
            output = self._step(raw, inputs, form, latest)
        self.forgives = False
        return output

    def _form_of_own(self, raw: RawBatch) -> Any:
        """What picks the recording for a batch of the user's making, or None if it is to have none."""
        text = self.forms.recurring(raw)
        padding = self._padding_of(raw) if text else None
        return None if padding is None else (text, padding)

    def _step(self, raw: RawBatch, inputs: list[Tensor], form: Any, latest: Replay | None) -> StepOutput:
        for known, replay in self.replays:
            if form == known and (replay is None or replay.suits is None or replay.suits(*inputs)):
                break
        else:
            met = self._meet(raw, form)
            if isinstance(met, StepOutput):
                return met
            # The first step settles how the outputs are read, and with that what counts as padding.
            form, replay = form if self.is_gathered else (form[0], self._padding_of(raw)), met
            self.replays.append((form, replay))
        if replay is None:
            return self._on_reference_path(raw)
        for parameter in latest.parameters[TOTAL] if latest else parameters_of(self.updater.optimizer):
            parameter.grad = None  # so that the new gradient takes its place, in memory and in the cache
        with replay.threads:
            try:
                with without_autograd():
                    objective, gradients, output = replay.function(*inputs)
            except (IndexError, RuntimeError) as error:
                objective, failure = None, str(error).partition("\n")[0]
            if objective is not None and not output.has_diverged(objective):
                self._learn(replay, gradients, output, is_as_before=replay is latest)
        if objective is None:  # the module's own traceback explains more, or the module handles the error
            output = self.reference(raw)
            self._rest(failure, STEPS_WORTH_RECORDING)
        self.needs_check = self.users_code_runs
        self.latest = None if self.users_code_runs or self.accumulates else replay
        return output

    def _learn(
        self, replay: Replay, gradients: dict[str, list[Tensor]], output: StepOutput, *, is_as_before: bool
    ) -> None:
        if self.accumulates:
            by_term = {name: (replay.parameters[name], found) for name, found in gradients.items()}
            self.updater.accumulate(output, by_term)
            return
        for parameter, gradient in zip(replay.parameters[TOTAL], gradients[TOTAL], strict=True):
            parameter.grad = gradient
        self.updater.apply(is_as_before)

    def _on_reference_path(self, raw: RawBatch) -> StepOutput:
        if self.resting:
            self.resting -= 1
            self.may_warm_up = False
        self.needs_check = True  # another form of batch may take another path through the user's code
        return self.reference(raw)

    def _padding_of(self, raw: RawBatch) -> dict[str, bool] | None:
        """Check the labels of one batch, which a replay cannot, and tell which outputs have padding.

        It is None for wrong labels that the user's `compute_loss` may yet mend.
        """
        scoring = self.scored.scoring
        try:
            return scoring.check_labels([self.scored.target_of(raw)], []) if scoring.outputs else {}
        except (LookupError, TypeError, ValueError):
            if self.scored.task.compute_loss is None:
                raise
            self.report(CHANGES_TARGETS)
            return None

    def _check(self, *, modes_may_differ: bool = False) -> None:
        """Drop the recordings if they no longer hold."""
        self.updater.use_live_weights()
        self.needs_check = False
        if self.watch is None:
            is_unchanged = self.change_before_backup is None
        else:
            is_unchanged = (
                self.watch.guard.holds() and self.context == self._context() and self._copies_hold()
            )
        if is_unchanged:
            return
        change = self._change()
        if self.forgives or (modes_may_differ and change is None):
            self._forget()
        else:
            self._rest(f"your code has changed {change or 'a mode'} between two steps", STEPS_WORTH_RECORDING)

    def _change(self) -> str | None:
        """What has changed since the recording. Modes are left out, since each validation changes them."""
        if self.watch is None:
            return self.change_before_backup
        if self.context != self._context():
            return "the optimizer or the labels"
        if not self._copies_hold():
            return "a frozen weight"
        return next((f"`{name}`" for name in self.watch.guard.changed_names() if name != "training"), None)

    def _copies_hold(self) -> bool:
        return all(replay is None or replay.copied.are_unchanged() for _, replay in self.replays)

    def _context(self) -> list[Any]:
        """What a recording depends on outside the user's code."""
        scoring, weights = self.scored.scoring, self.scored.scoring.class_weights
        optimizer = self.updater.optimizer
        return [
            self.is_gathered,
            dict(scoring.padding),
            weights and (weights.given, weights.counts),
            list(map(id, parameters_of(optimizer))),
            is_customised(optimizer),
        ]

    def _rest(self, obstacle: str, least: int) -> None:
        self.report(obstacle)
        self.resting = self.last_rest = max(least, 4 * self.last_rest)
        self._forget()

    def _meet(self, raw: RawBatch, form: Any) -> StepOutput | Replay | None:
        """Try to record a new form of batch. If that turns into a real step, its output is returned."""
        self._check()
        is_rare = self.is_gathered and form[0] != self.batch_size and self.epochs < STEPS_WORTH_RECORDING
        if not self.resting and (is_rare or [known for known, _ in self.replays].count(form) >= _MOST_PATHS):
            return None
        if not self.resting and (obstacle := self._obstacle()):
            self._rest(obstacle, STEPS_WORTH_RECORDING)
        if self.resting:
            return self._on_reference_path(raw)
        return self._watched_step(raw) or self._record(raw)

    def _watched_step(self, raw: RawBatch) -> StepOutput | None:
        """Begin a real step. If it is pure, take it back and return None. Otherwise finish it."""
        scored, setup = self.scored, self.scored.setup
        criteria = filter(None, scored.objectives.criteria.values())
        losses = [part for one in criteria for part in (one.loss, one.function)]
        self.updater.begin_step()
        override = setup.overrides.compute_loss
        functions = *setup.loss_modules, *losses, scored.objectives.penalty, override
        undos = [saved_statistics(nn.ModuleList(setup.modules())), saved_random_state(setup.device)]
        watch = self.watch = self.watch or Watch(
            setup.module, *functions, model=getattr(override, "__self__", None)
        )
        with watch.real_call():
            output = setup.guards().around(scored.task)(raw)
        # A module may fill a cache in its first call. The unbroken run did that long ago, and replayed.
        is_warm_up, self.may_warm_up = self.may_warm_up, False
        self.was_pure = watch.obstacle is None
        if watch.obstacle is not None and not is_warm_up:
            self._rest(watch.obstacle, 1)
            self.resting -= 1  # this step counts, so the first retry is the next step
            return scored.checked(partial(self.updater.finish_step, output, scored.task))(raw)
        for undo in undos:
            undo()
        if watch.obstacle is not None:
            self.watch = None
            return self._watched_step(raw)
        self.context = self._context()
        return None

    def _record(self, raw: RawBatch) -> Replay | None:
        scoring, setup = self.scored.scoring, self.scored.setup
        module, parameters = nn.ModuleList(setup.modules()), parameters_of(self.updater.optimizer)
        before = scoring.padding
        padding = before if self.is_gathered else self._padding_of(raw)
        if padding is None:
            return None
        scoring.padding = padding
        try:
            replay = record_step(
                self.scored.task, raw, module, parameters, setup.device, by_term=self.accumulates
            )
        except (Refusal, Exception) as obstacle:  # if it is a real error, the reference step will raise it
            self.report(str(obstacle).partition("\n")[0])
            return None
        finally:
            scoring.padding = before
        self.report(None)
        return replay

    def _obstacle(self) -> str | None:
        setup, optimizer = self.scored.setup, self.updater.optimizer
        trainable = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        if any(one.device != setup.device for one in trainable):
            return "the module is on several devices"
        if setup.guards().lookups:
            return "a graph could not check an embedding's ids"
        if torch.is_anomaly_enabled():
            return "anomaly detection is on"
        if {one for one in setup.module.parameters() if one.requires_grad} - {*trainable}:
            return "the optimizer lacks some parameters"
        if any(map(has_tensor_hooks, trainable)):
            return "a parameter has hooks"
        if not is_stock(optimizer) or needs_closure(optimizer) or is_customised(optimizer):
            return "the optimizer has hooks, needs a closure or is the user's own code"
        if self.updater.options.scaler is not None:
            return 'precision="mixed_float16"'
        return cannot_watch(setup.module)

    def _schedule_runs_users_code(self) -> bool:
        schedule = self.updater.schedule
        if schedule is None or not schedule.per_step:
            return False
        holds_code = any(
            callable(one) or isinstance(one, LRScheduler) for one in leaves(vars(schedule.scheduler))
        )
        return holds_code or type(schedule.scheduler).__module__ != LRScheduler.__module__

    def state_dict(self) -> dict[str, Any]:
        rest = {"left": self.resting, "length": self.last_rest}
        return {
            "rest": rest,
            "was pure": self.was_pure,
            "change": self._change(),
            "forms": self.forms.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.resting, self.last_rest = state["rest"]["left"], state["rest"]["length"]
        self.was_pure = self.may_warm_up = state["was pure"]
        self.change_before_backup = state["change"]
        self.forms.load_state_dict(state["forms"])


def _inputs_of(raw: Any) -> list[Tensor]:
    """The tensors of a batch. Most batches are flat, and need no walk."""
    if not isinstance(raw, (tuple, list)):
        return tensors(raw)
    inputs = []
    for item in raw:
        if type(item) is Tensor:
            inputs.append(item)
        elif item is not None:
            inputs += tensors(item)
    return inputs
