"""The default steps: the module's output, scored by the compiled losses."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from torchfit._contracts import StepOutput, Term
from torchfit._head import Head, spread_weight
from torchfit._inspect import trace_scales
from torchfit._modes import buffers_restored_on_error, loss_mode
from torchfit._steps.forward import Forward, move
from torchfit._steps.layout import Batch, count_rows
from torchfit._steps.outputs import own_losses, part_names
from torchfit._steps.scoring import Scoring
from torchfit._tree import describe
from torchfit.errors import unknown_name

ComputeLoss = Callable[..., Tensor]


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
    ) -> None:
        self.forward, self.scoring = forward, scoring
        self.on_first: Callable[[StepOutput], None] | None = on_first
        if compute_loss is not None and "training" in inspect.signature(compute_loss).parameters:
            compute_loss = partial(compute_loss, training=scoring.training)
        self.compute_loss = compute_loss
        self.scale_of: Callable[[Tensor], Any] = lambda tensor: None
        self.recorded: StepOutput | None = None  # from the user's calls of default methods in this step

    def __call__(self, raw: Any) -> StepOutput:
        batch = self.forward.read(raw)
        if self.on_first is None:
            return self._score(batch, self.forward(batch))
        with buffers_restored_on_error(self.forward.module):
            with trace_scales() as trace:
                output = self.forward(batch)
            self.scale_of = trace.scale_of
            result = self._score(batch, output)
            self.announce(result)
        return result

    def announce(self, result: StepOutput) -> None:
        if self.on_first is not None:
            self.on_first(result)
            self.on_first = None

    def _score(self, batch: Batch, output: Any) -> StepOutput:
        if self.compute_loss is not None:
            return self._score_with_override(self.compute_loss, batch, output)
        if not self.forward.own_loss:
            return self.score(output, batch.y, batch.weight, count_rows(batch))
        with_losses = output
        if not self.scoring.training and not own_losses(output):
            with loss_mode(self.forward.module):
                with_losses = self.forward(batch)
        self._settle(output, batch.y)
        return self.scoring.score_own_loss(with_losses, output, batch.y, batch.weight, count_rows(batch))

    def _settle(self, output: Any, target: Any) -> None:
        if not self.scoring.heads:
            self.scoring.settle(output, target, self.scale_of)

    def score(self, output: Any, target: Any, weight: Any, rows: int, with_loss: bool = True) -> StepOutput:
        if isinstance(weight, Mapping) and not self.scoring.heads:
            for name in weight:
                if name not in part_names(output):
                    raise unknown_name("output in `sample_weight`:", name, part_names(output))
        self._settle(output, target)
        return self.scoring.score(output, target, weight, rows, with_loss=with_loss)

    def _score_with_override(self, compute_loss: ComputeLoss, batch: Batch, output: Any) -> StepOutput:
        self.recorded, rows = None, count_rows(batch)
        y, weight = move((batch.y, batch.weight), self.forward.device, self.forward.dtype)
        with self.with_class_weights(y, weight) as weight:
            loss = compute_loss(batch.x, y, output, weight)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError(f"`compute_loss` must return a scalar tensor, but returned {describe(loss)}.")
            result = self.recorded
            if result is None:
                scores = self.scoring.keep_pairs
                result = self.score(output, y, weight, rows, False) if scores else StepOutput(rows, {}, {})
        return result._replace(terms=self.with_total(result, loss.reshape(()), self.scoring.counted(y, rows)))

    @contextmanager
    def with_class_weights(self, target: Any, weight: Any) -> Iterator[Any]:
        """`weight` times `class_weight`, for the user's code to apply. Scoring meanwhile leaves it out."""
        scoring, class_weights = self.scoring, self.scoring.class_weights
        if class_weights is not None:
            criterion = next(iter(scoring.losses.criteria.values()))
            by_class = class_weights.weigh(criterion.head if criterion else Head(), None, target)
            if by_class.ndim == 2:
                by_class = by_class.squeeze(1)  # one weight per row has Keras's shape
            by_class = by_class.to(self.forward.dtype)
            weight = by_class if weight is None else by_class * spread_weight(weight, by_class.shape)
        scoring.class_weights = None
        try:
            yield weight
        finally:
            scoring.class_weights = class_weights

    @staticmethod
    def with_total(result: StepOutput, loss: Any, size: Any) -> dict[str, Term]:
        """The user's own total in place of the compiled one, which lends it its size if it is a lone term."""
        total = result.terms.get("loss", Term(loss, size))._replace(value=loss, factor=1.0)
        return {key: term._replace(factor=0.0) for key, term in result.terms.items()} | {"loss": total}

    def compiled_loss(self, x: Any, y: Any, y_pred: Any, weight: Any) -> Tensor:
        """`Model.compute_loss`, when the user's code calls it. The first call of a step is the one logged."""
        rows = count_rows(Batch(x, y, weight))
        if self.scoring.losses.own_loss:
            self._settle(y_pred, y)
            result = self.scoring.score_own_loss(y_pred, y_pred, y, weight, rows)
        else:
            result = self.score(y_pred, y, weight, rows)
        earlier = self.recorded or result
        self.recorded = earlier._replace(terms=earlier.terms or result.terms)
        return result.total_loss()

    def record(self, x: Any, y: Any, y_pred: Any, weight: Any) -> None:
        """`Model.compute_metrics`: what the metrics score, beside any loss that has been recorded."""
        result = self.score(y_pred, y, weight, count_rows(Batch(x, y, weight)), with_loss=False)
        self.recorded = result._replace(terms=self.recorded.terms) if self.recorded else result
