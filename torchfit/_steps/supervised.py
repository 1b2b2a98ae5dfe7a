"""The default steps: the module's output, scored by the compiled losses."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from torchfit._base.contracts import Columns, LossTerm, RawBatch, StepOutput
from torchfit._base.modes import loss_mode
from torchfit._base.output_format import spread_weight
from torchfit._base.shards import is_shard, shards_in_the_loss, whole
from torchfit._base.tree import describe, map_tensors
from torchfit._base.undo import preserved, saved_statistics
from torchfit._reading import hugging_face
from torchfit._reading.evidence import stated_format
from torchfit._reading.outputs import own_losses
from torchfit._steps.batches import Batch, check_weights, count_rows
from torchfit._steps.forward import Forward, move
from torchfit._steps.mistakes import explaining_samples
from torchfit._steps.scoring import Scoring
from torchfit.losses._penalty import Penalty, check_penalty, with_penalty

ComputeLoss = Callable[..., Tensor]
Score = Callable[[Batch, Any], StepOutput]  # of a batch and the module's output for it


def with_total(terms: Mapping[str, LossTerm], own: LossTerm) -> dict[str, LossTerm]:
    """The user's own total in place of the compiled one. It keeps the denominator of a lone loss."""
    total = terms.get("loss", own)._replace(value=own.value, factor=1.0)
    return {key: term._replace(factor=0.0) for key, term in terms.items()} | {"loss": total}


class Supervised:
    """Turns a raw batch into loss terms and scored outputs.

    `on_first` sees the first batch's result before any weight changes. `compute_loss` is the user's override.
    """

    def __init__(
        self,
        forward: Forward,
        scoring: Scoring,
        on_first: Callable[[StepOutput], None],
        compute_loss: ComputeLoss | None,
        penalty: Penalty | None,
    ) -> None:
        self.forward, self.scoring, self.score = forward, scoring, scoring.score
        self.on_first: Callable[[StepOutput], None] | None = on_first
        if compute_loss is not None and "training" in inspect.signature(compute_loss).parameters:
            compute_loss = partial(compute_loss, training=scoring.training)
        self.compute_loss, self.penalty = compute_loss, penalty
        self.recorded: StepOutput | None = None  # from the user's calls of default methods in this step
        self.given_target: Any = None  # to the user's `compute_loss`, in this step
        self.scores_other_targets = False  # whether that has ever handed on another
        # With several processes, it may score the rows of all in place of this one's.
        self.over_batch: Callable[[Score, Batch, Any], StepOutput] | None = None

    def __call__(self, raw: RawBatch) -> StepOutput:
        batch = self.forward.read(raw)
        if batch.weight is not None and type(raw) is not Columns:  # arrays were checked as they came
            check_weights(batch.weight)
        if self.on_first is None:
            return self._score(batch, self.forward(batch))
        has_own_loss = self.forward.own_loss or self.compute_loss is not None
        with (
            # A first batch that is refused must not have moved BatchNorm's statistics.
            preserved(saved_statistics(self.forward.module), only_on_error=True),
            explaining_samples(raw),
            self.scoring.first.watching(batch.x, with_tape=has_own_loss) as stop_watching,
        ):
            output = self.forward(batch)
            if not has_own_loss:  # else the user's code has yet to run, and may apply a softmax
                stop_watching()
            result = self._score(batch, output)
            stop_watching()
            self.announce(result)
        return result

    def announce(self, result: StepOutput) -> None:
        if self.on_first is not None:
            if self.penalty is not None:
                check_penalty(result, self.forward.module, training=self.scoring.training)
            self.on_first(result)
            self.on_first = None

    def _score(self, batch: Batch, output: Any) -> StepOutput:
        if self.over_batch is None:
            return self._penalised(self._losses(batch, output))
        return self._penalised(self.over_batch(self._losses, batch, output))

    def _losses(self, batch: Batch, output: Any) -> StepOutput:
        x, y, weight, passing, _, self.scoring.node_masks = batch
        rows = count_rows(x, y, passing)
        if self.compute_loss is not None:
            return self._score_with_override(self.compute_loss, batch, output, rows)
        if not self.forward.own_loss:
            result = self.score(output, y, weight, rows)
            return result if type(output) is Tensor else self._with_router_loss(result, output)
        with_losses = output
        if not self.scoring.training and not own_losses(output):
            with loss_mode(self.forward.module):
                with_losses = self.forward(batch)
        return self.scoring.score_own_loss(with_losses, output, y, weight, rows)

    def _penalised(self, result: StepOutput) -> StepOutput:
        return result if self.penalty is None else with_penalty(result, self.penalty, self.forward.module)

    def _with_router_loss(self, result: StepOutput, output: Any) -> StepOutput:
        """A mixture of experts adds this to its own loss, and its experts collapse without it."""
        if not hugging_face.is_model_output(output) or output.get("aux_loss") is None:
            return result
        term = LossTerm(
            output["aux_loss"], result.rows, factor=hugging_face.router_weight(self.forward.module)
        )
        return result._replace(terms={**result.terms, "aux_loss": term})

    def _score_with_override(
        self, compute_loss: ComputeLoss, batch: Batch, output: Any, rows: int
    ) -> StepOutput:
        self.recorded, copies = None, map_tensors(Tensor.clone, (batch.y, batch.weight))
        y, weight = move(copies, self.forward.device, self.forward.dtype)
        self.given_target = y
        with self.with_class_weights(y, weight) as weight:
            # The penalty is added afterwards, once and as a term of its own.
            penalty, self.penalty = self.penalty, None
            try:
                loss = compute_loss(batch.x, y, output, weight)
            finally:
                self.penalty = penalty
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError(f"`compute_loss` must return a scalar tensor, but returned {describe(loss)}.")
            if is_shard(loss) and loss.requires_grad:
                raise shards_in_the_loss("compute_loss")
            result, loss = self.recorded or StepOutput(rows, {}, {}), whole(loss)
            if self.recorded is None and self.scoring.keep_pairs:
                result = self.score(output, y, weight, rows, with_loss=False, loss=loss)
            elif self.on_first is not None:
                self.scoring.glance(output, y, loss)
        return result._replace(
            terms=with_total(result.terms, self.scoring.own_term(loss.reshape(()), y, rows))
        )

    @contextmanager
    def with_class_weights(self, target: Any, weight: Any) -> Iterator[Any]:
        """`weight` times `class_weight`, for the user's code to apply. Scoring meanwhile leaves it out."""
        scoring, class_weights = self.scoring, self.scoring.class_weights
        if class_weights is not None:
            criterion = next(iter(scoring.losses.criteria.values()))
            format = stated_format(criterion)._replace(task=next(iter(scoring.losses.tasks.values())))
            by_class = class_weights.weigh(format, None, target)
            if by_class.ndim == 2:
                by_class = by_class.squeeze(1)  # one weight per row has Keras's shape
            by_class = by_class.to(self.forward.dtype)
            weight = by_class if weight is None else by_class * spread_weight(weight, by_class.shape)
        scoring.class_weights = None
        try:
            yield weight
        finally:
            scoring.class_weights = class_weights

    def compiled_loss(self, x: Any, y: Any, y_pred: Any, weight: Any) -> Tensor:
        """`Model.compute_loss`, when the user's code calls it. The first call of a step is the one logged."""
        rows, y_pred = count_rows(x, y), self.forward.widened(y_pred)
        self.scores_other_targets |= y is not self.given_target
        with self.forward.outside_autocast():
            if self.scoring.losses.own_loss:
                result = self.scoring.score_own_loss(y_pred, y_pred, y, weight, rows)
            elif self.over_batch is None or self.compute_loss is not None:
                result = self.score(y_pred, y, weight, rows)
            else:
                result = self.over_batch(self._compiled_losses, Batch(x, y, weight), y_pred)
            result = self._penalised(result)
        earlier = self.recorded or result
        self.recorded = earlier._replace(terms=earlier.terms or result.terms)
        return result.total_loss()

    def _compiled_losses(self, batch: Batch, output: Any) -> StepOutput:
        return self.score(output, batch.y, batch.weight, count_rows(batch.x, batch.y))

    def record(self, x: Any, y: Any, y_pred: Any, weight: Any) -> None:
        """`Model.compute_metrics`: what the metrics score, beside any loss that has been recorded."""
        with self.forward.outside_autocast():
            result = self.score(self.forward.widened(y_pred), y, weight, count_rows(x, y), with_loss=False)
        self.recorded = result._replace(terms=self.recorded.terms) if self.recorded else result
