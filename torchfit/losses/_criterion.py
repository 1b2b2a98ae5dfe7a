"""What all criteria share: how the loss at each position becomes one term, or one for each row.

Padding is set to 0 and the values are multiplied by their weights. Their sum is then divided by the number
of positions that count. The term keeps that denominator, so batches of any size join to the exact mean.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchfit._base.contracts import LossTerm, ScoredOutput
from torchfit._base.devices import widest_float
from torchfit._base.output_format import OutputFormat, Scale, align, is_counted, may_leave_out, spread_weight
from torchfit._base.tree import map_tensors, tensors, to_numpy

Array = NDArray[Any]


class Unreduced(NamedTuple):
    """The loss at each position of a batch."""

    values: Tensor
    counted: Tensor | None = None  # False at padding
    size: Tensor | int | None = None  # the denominator of the mean, if the criterion knows it
    shares: Tensor | None = None  # what each position adds to the denominator, if that is not `counted`


def for_loss(scored: ScoredOutput, exact: bool = False) -> ScoredOutput:
    """`scored` as a criterion reads it. With `exact`, a float64 target is not rounded to float32."""
    format, output, given, weight, padded = scored
    if format.encoding is None:
        return scored
    prediction, target = align(format, output, given)
    if format.encoding == "values" and target.dtype != prediction.dtype:
        prediction = prediction.to(widest_float(prediction)) if exact else prediction
        target = target.to(prediction.dtype)
    is_same = prediction is output and target is given
    return scored if is_same else ScoredOutput(format, prediction, target, weight, padded)


def without_padding(format: OutputFormat, target: Tensor, padded: bool) -> tuple[Tensor, Tensor | None]:
    """The target with 0 for each padded label, and where it counts."""
    if not padded or not may_leave_out(format):
        return target, None
    counted = is_counted(format, target)
    return target.where(counted, 0), counted


def take_rows(scored: ScoredOutput, rows: int, chosen: Array) -> ScoredOutput:
    """The `chosen` of a batch's `rows`. A list may have one item for each row, as a detector's output has."""
    index = torch.from_numpy(chosen)

    def has_rows(item: object) -> bool:
        return isinstance(item, Tensor) and item.shape[:1] == (rows,)

    def pick(tree: Any) -> Any:
        if isinstance(tree, (list, tuple)) and len(tree) == rows and not all(map(has_rows, tree)):
            return [tree[row] for row in chosen]
        return map_tensors(lambda t: t.index_select(0, index.to(t.device)) if has_rows(t) else t, tree)

    return scored._replace(output=pick(scored.output), target=pick(scored.target), weight=pick(scored.weight))


def row_sums(values: Tensor) -> Array:
    """The sum of each row, in float64 on the host."""
    sums = values.reshape(len(values), -1).sum(1, dtype=widest_float(values))
    return to_numpy(sums).astype(float, copy=False)


def _divide(total: Tensor, size: Tensor | int) -> Tensor:
    """A mean of nothing is 0, so that its gradient is 0 too."""
    if isinstance(size, Tensor):
        return total / size.where(size != 0, 1)
    return total / (size or 1)


class Criterion(ABC):
    """A loss for one output."""

    name: str
    format: OutputFormat = OutputFormat()  # with an encoding, `term` gets aligned and checked tensors
    rowwise: bool = False  # whether its terms join to the same value at any batch size
    reduction: str | None = "mean"
    loss: Any = None  # the object whose settings it reads at each step
    module: nn.Module | None = None  # moves to the device, and its parameters are trained
    function: Callable[..., Any] | None = None  # the user's code that it calls
    expects: Scale | None = None  # the scale of the output that the type of the loss implies

    @abstractmethod
    def unreduced(self, scored: ScoredOutput) -> Unreduced:
        """Values with the rows first, or one value for the whole batch."""

    def count_rows(self, scored: ScoredOutput) -> int:
        if isinstance(scored.target, Tensor) and scored.target.ndim:
            return len(scored.target)
        return next((len(tensor) for tensor in tensors((scored.output, scored.target)) if tensor.ndim), 1)

    def term(self, scored: ScoredOutput) -> LossTerm:
        return self.reduced(self.unreduced(scored), scored)

    def reduced(self, unreduced: Unreduced, scored: ScoredOutput) -> LossTerm:
        values, shares = self._weighed(unreduced, scored.weight)
        size = unreduced.size
        if self.reduction == "sum":
            return LossTerm(values.sum(), self.count_rows(scored), summed=True)
        if values.ndim == 0:
            return LossTerm(values, self.count_rows(scored) if size is None else size)
        if size is None:
            if shares is None:
                return LossTerm(values.mean(), values.numel())
            size = shares.sum()
        return LossTerm(_divide(values.sum(), size), size)

    def per_row(self, scored: ScoredOutput) -> tuple[Array, Array]:
        """Each row's part in the numerator and in the denominator of the loss, for a report."""
        scored = for_loss(scored, exact=True)
        unreduced = self.unreduced(scored)
        rows = self.count_rows(scored)
        if unreduced.values.shape[:1] != (
            rows,
        ):  # The loss reduces the batch itself, so each row goes alone.
            terms = [self.term(take_rows(scored, rows, np.array([row]))) for row in range(rows)]
            means, sizes = np.array([(float(term.value), float(term.size)) for term in terms]).T
            return np.where(sizes != 0, means * sizes, 0), sizes
        values, shares = self._weighed(unreduced, scored.weight)
        if self.reduction in ("sum", "batchmean"):
            return row_sums(values), np.ones(rows)
        ones = torch.ones_like(values)
        return row_sums(values), row_sums(ones if shares is None else ones * shares)

    def _weighed(self, unreduced: Unreduced, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What each position adds to the numerator, and to the denominator if that is not 1."""
        values, counted, _, shares = unreduced
        if counted is not None:
            values = values.where(counted, 0)
        if shares is None:
            shares = counted
        if weight is not None:
            weight = self.weight_for(values, weight)
            values = values * weight
            if self.reduction == "mean_with_sample_weight":
                shares = weight.expand_as(values) if counted is None else weight * counted
        return values, shares

    def weight_for(self, values: Tensor, weight: Tensor) -> Tensor:
        if values.ndim == 0:
            raise ValueError(
                f"The loss {self.name!r} gives one number for the whole batch, so `sample_weight` and "
                "`class_weight` cannot weigh its rows. Make it return one value per row."
            )
        return spread_weight(weight, values.shape).to(values.dtype)
