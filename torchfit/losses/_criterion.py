"""What all criteria share: how unreduced values, weights and padding become one term."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchfit._base.contracts import LossTerm, ScoredOutput
from torchfit._base.devices import widest_float
from torchfit._base.output_format import OutputFormat, Scale, align, is_counted, may_leave_out, spread_weight
from torchfit._base.tree import tensors


class Unreduced(NamedTuple):
    """The loss at each position of a batch."""

    values: Tensor
    counted: Tensor | None = None  # False at padding
    size: Any = None  # the denominator of the mean, where it is not the number of counted values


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


def without_padding(scored: ScoredOutput) -> tuple[Tensor, Tensor | None]:
    """The target with 0 for each padded label, and where it counts."""
    if not scored.padded or not may_leave_out(scored.format):
        return scored.target, None
    counted = is_counted(scored.format, scored.target)
    return scored.target.where(counted, 0), counted


def _divide(total: Tensor, size: Any) -> Tensor:
    """A mean of nothing is 0, so that its gradient is 0 too."""
    return total / (size.where(size != 0, 1) if isinstance(size, Tensor) else size or 1)


class BaseCriterion(ABC):
    """A loss for one output."""

    name: str
    format: OutputFormat = OutputFormat()
    rowwise: bool = False
    reduction: str | None = "mean"
    module: nn.Module | None = None  # moves to the device, and its parameters are trained
    function: Any = None  # the user's code that it calls
    expects: Scale | None = None  # what the type of a torch loss implies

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
        values, counted, size = unreduced
        if counted is not None:
            values = values.where(counted, 0)
        if scored.weight is not None:
            weight = self.weight_for(values, scored.weight)
            values = values * weight
            if self.reduction == "mean_with_sample_weight":
                size = (weight.expand_as(values) if counted is None else weight * counted).sum()
        if self.reduction == "sum":
            return LossTerm(values.sum(), self.count_rows(scored), summed=True)
        if values.ndim == 0:
            return LossTerm(values, self.count_rows(scored) if size is None else size)
        if size is None and counted is None:
            return LossTerm(values.mean(), values.numel())
        size = counted.sum() if size is None and counted is not None else size
        return LossTerm(_divide(values.sum(), size), size)

    def weight_for(self, values: Tensor, weight: Tensor) -> Tensor:
        if values.ndim == 0:
            raise ValueError(
                f"The loss {self.name!r} gives one number for the whole batch, so `sample_weight` and "
                "`class_weight` cannot weigh its rows. Make it return one value per row."
            )
        return spread_weight(weight, values.shape).to(values.dtype)
