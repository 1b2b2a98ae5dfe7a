"""The parts of one `fit`: its data, step and validation, checked and wired before the first epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torchfit._base.contracts import Direction, Logs, StepOutput
from torchfit._base.replicas import replicas
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data import Cursor, Source, warn_of_rounding
from torchfit._engine.hooks import changes_to
from torchfit._engine.inference import Evaluation
from torchfit._engine.loop import Progress
from torchfit._engine.planner import Planner
from torchfit._engine.preflight import check_split, has_one_value_per_channel, try_validation
from torchfit._engine.scored_pass import ScoredPass
from torchfit.callbacks._dispatch import Dispatch
from torchfit.errors import NonFiniteError


class Validation(NamedTuple):
    sources: dict[str, Source]  # by the start of their log keys
    steps: int | None
    epochs: frozenset[int]  # counted from 0
    is_split: bool


class FitRequest(NamedTuple):
    """The arguments of `fit`, with the data opened."""

    source: Source
    epochs: range
    steps: int | None
    class_weight: Any
    validation: Validation | None


class TrainingRun:
    def __init__(self, planner: Planner, request: FitRequest, dispatch: Dispatch) -> None:
        self.planner, self.request, self.dispatch = planner, request, dispatch
        self.setup = setup = planner.setup
        self.progress = Progress(request.epochs.start)
        self.logs: Logs = {}  # of the latest epoch
        self.announced: tuple[dict[str, Direction | None], bool] | None = None  # what `on_log_keys` was told
        self.scored = ScoredPass(setup, "train", request.source, planner.tracker_class())
        self.scored.after_first = self._before_first_update
        planner.spread.share_losses(self.scored, "fit")
        planner.spread.check_same_rows(request.source)
        warn_of_rounding(request.source, self.scored.forward.dtype)
        self.scored.weigh_classes(request.class_weight, self._targets)
        self.cursor = Cursor(self._source_to_read(), setup.device, request.steps, carry_on=True)
        self.cursor.check_epochs(len(request.epochs))
        self.evaluations: dict[str, Evaluation] = {}
        if (validation := request.validation) is not None:
            self.evaluations = {
                key: self._evaluation_of(one, validation) for key, one in validation.sources.items()
            }

    def _source_to_read(self) -> Source:
        source = self.request.source
        may_get_one_row = source.has_lone_row or replicas().count > 1
        needs_two_rows = may_get_one_row and has_one_value_per_channel(self.scored, source)
        if needs_two_rows and source.has_lone_row:
            source = source.without_lone_row()
        self._expect_changes(source)
        source = self.planner.reading(source, is_reread=len(self.request.epochs) > 1)
        return self.planner.spread.divided(source, "fit", least=2 if needs_two_rows else 1)

    def _evaluation_of(self, source: Source, validation: Validation) -> Evaluation:
        planner = type(self.planner)(self.setup, "validation", self.planner.spread)
        evaluation = Evaluation(planner, source, validation.steps, self.dispatch)
        evaluation.cursor.check_epochs(len(validation.epochs))
        try_validation(planner, evaluation.scored, source)
        return evaluation

    def _expect_changes(self, read: Source) -> None:
        is_overridden, steps = self.scored.runs_user_code, self.request.steps
        changes = changes_to(read, self.dispatch, "train", is_overridden=is_overridden, steps=steps)
        self.request.source.changes = read.changes = changes

    def follow_changes(self) -> None:
        """Check and count the labels again, if the user's code may have changed them since the last epoch."""
        scored, source, class_weight = self.scored, self.request.source, self.request.class_weight
        if self.dispatch.of_users().callbacks:  # one of them may have assigned further hooks
            self._expect_changes(self.cursor.source)
        if not source.changes:
            return
        if scored.scoring.outputs:
            scored.scoring.padding = {}
            scored.check_labels_of(source)
        # Where counting the classes would take a further pass over the data, the first count stays.
        if not isinstance(class_weight, str) or source.labels(scored.target_of) is not None:
            scored.weigh_classes(class_weight, self._targets)

    def _targets(self) -> Iterator[Any]:
        """The target of every training row, for class_weight="balanced"."""
        source, target_of = self.request.source, self.scored.target_of
        if (known := source.labels(target_of)) is not None:
            yield from known
        elif source.one_shot or source.endless:
            raise ValueError(
                "class_weight='balanced' reads the data twice, which an iterator or endless data forbids. "
                "Pass a dict."
            )
        else:
            with preserved(saved_random_state(self.setup.device, source.generators)):
                yield from map(target_of, source.batches())

    def _before_first_update(self, output: StepOutput) -> None:
        """The first batch has shown how labels are read and what is logged, so both can now be checked."""
        scored, validation = self.scored, self.request.validation
        keys: dict[str, Direction | None] = dict.fromkeys(scored.objectives.loss_keys, "min")
        keys |= dict.fromkeys([key for key in (*output.terms, *scored.tracker.own) if key not in keys])
        keys |= scored.tracker.directions()
        complete = scored.tracker.knows_all_keys() and scored.custom is None
        trained = dict(keys)
        for prefix, evaluation in self.evaluations.items():
            scored.check_labels_of(evaluation.source)
            if validation is not None and validation.is_split:
                check_split(scored, self.request.source, evaluation.source)
            keys |= {prefix + key: direction for key, direction in trained.items()}
            complete = complete and evaluation.scored.custom is None
        if self.announced is None:
            self.announced = keys, complete
            self.dispatch.announce_keys(keys, complete)

    def check_finite(self) -> None:
        self.scored.tracker.terms.result()
        try:
            self.setup.check_finite_weights()
        except NonFiniteError as error:
            raise NonFiniteError(f"After step {self.progress.batch}: {error}") from None

    def close(self) -> None:
        """Let go of the data. Reference cycles would keep it, and persistent workers, until a collection."""
        self.cursor.close()
        self.scored.task.over_batch = None
        self.scored.after_first = self.scored.source = self.scored.scoring.class_weights = None
        for evaluation in self.evaluations.values():
            evaluation.scored.source = None
            evaluation.cursor.source.close()
