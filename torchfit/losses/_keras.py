"""Losses with Keras's interface: the base class, and the criterion that runs a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import LossTerm, ScoredOutput
from torchfit._base.output_format import Encoding, OutputFormat, is_counted, main_tensor, may_leave_out
from torchfit.losses._arguments import as_tensor, check_argument, read_alone, snake_case, stated_format
from torchfit.losses._criterion import Criterion, Unreduced, for_loss, without_padding
from torchfit.losses._function import FunctionCriterion


class Loss:
    """Base class for a loss in Keras's style: `call(y_true, y_pred)` returns one value per sample."""

    def __init__(
        self, name: str | None = None, reduction: str | None = "sum_over_batch_size", dtype: Any = None
    ) -> None:
        check_argument("reduction", reduction)
        self.name = name or snake_case(type(self).__name__)
        self.reduction = reduction
        self.dtype = dtype

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define call(self, y_true, y_pred).")

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        criterion = self._criterion()
        scored = self._read(criterion, y_true, y_pred, sample_weight)
        if self.reduction in (None, "none"):
            return _per_sample(criterion, scored)
        return torch.as_tensor(criterion.term(scored).value)

    def _criterion(self) -> Criterion:
        return FunctionCriterion(self.call, owner=self, target_first=True)

    def _read(self, criterion: Criterion, y_true: Any, y_pred: Any, sample_weight: Any) -> ScoredOutput:
        """The arguments of a call outside a Model, as the criterion reads them."""
        if isinstance(criterion, FormulaCriterion):
            scaled = criterion.formula.scaled
            return for_loss(read_alone(criterion.format, y_true, y_pred, sample_weight, scaled))
        y_true, y_pred = (as_tensor(y) if isinstance(y, (list, np.ndarray)) else y for y in (y_true, y_pred))
        weight = None if sample_weight is None else as_tensor(sample_weight, main_tensor(y_pred).device)
        return ScoredOutput(criterion.format, y_pred, y_true, weight)


def _per_sample(criterion: Criterion, scored: ScoredOutput) -> Tensor:
    """What Keras returns with reduction=None."""
    values, counted, _, _ = criterion.unreduced(scored)
    values = values if counted is None else values.where(counted, 0)
    if isinstance(criterion, FormulaCriterion) and criterion.averages_last_axis(scored):
        values = values.mean(-1) if counted is None else values.sum(-1) / counted.sum(-1).clamp(min=1)
    return values if scored.weight is None else values * criterion.weight_for(values, scored.weight)


class Formula(NamedTuple):
    """One row of the table of losses."""

    function: Callable[..., Tensor]
    encoding: Encoding | None
    options: tuple[str, ...]  # the arguments of the loss that `function` takes
    # It gives a value for each element (or label), each vector, each region along `axis`, or each anchor row.
    unit: Literal["element", "vector", "region", "anchor"] = "element"
    scaled: bool = False  # logits and probabilities are read differently
    fused: bool = False  # `function` also takes reduction="mean", which saves kernels
    signed: bool = False  # the "values" are labels of -1 and 1, so they can be padded


class FormulaLoss(Loss):
    """A built-in loss."""

    formula: ClassVar[Formula]
    axis: Any  # set only for a loss that takes this argument

    if TYPE_CHECKING:  # `define` gives each subclass its own

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        criterion = FormulaCriterion(self, None)
        return _per_sample(criterion, self._read(criterion, y_true, y_pred, None))

    def _criterion(self) -> Criterion:
        overridden = type(self).call is not FormulaLoss.call
        return super()._criterion() if overridden else FormulaCriterion(self, self.reduction)


class LossFunction:
    """A built-in loss as one of Keras's functions, which give one value per sample."""

    __signature__ = Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("y_true", "y_pred")]
    )

    def __init__(self, kind: type[Loss], name: str) -> None:
        self.kind = kind
        self.__name__ = name

    def __call__(self, y_true: Any, y_pred: Any, **arguments: Any) -> Tensor:
        return self.kind(**arguments).call(y_true, y_pred)


class FormulaCriterion(Criterion):
    def __init__(self, loss: FormulaLoss, reduction: str | None) -> None:
        self.loss = loss
        self.name = loss.name
        self.reduction = reduction
        self.formula = formula = loss.formula
        self.format = stated_format(loss, formula.encoding)
        self.expects = "logits" if formula.signed else None  # A hinge loss splits the classes at 0 too.
        self.rowwise = formula.unit != "anchor"
        if "axis" in formula.options:  # an axis to sum over, which does not hold the classes
            self.format = self.format._replace(axis=None)
            self.rowwise = loss.axis is not None and 0 not in np.ravel(loss.axis)
        self._fused = formula.fused and reduction != "sum"

    def _apply(self, format: OutputFormat, prediction: Tensor, target: Tensor, **reduction: str) -> Tensor:
        if format.axis not in (None, -1) and format.classifies:
            prediction = prediction.movedim(format.axis, -1)
            target = target if format.encoding == "sparse" else target.movedim(format.axis, -1)
        options = {option: getattr(self.loss, option) for option in self.formula.options}
        return self.formula.function(prediction, target, format, **options, **reduction)

    def averages_last_axis(self, scored: ScoredOutput) -> bool:
        """Whether Keras's value for one sample is the mean over the last axis of the formula's values."""
        by_element = self.formula.unit == "element" and scored.format.encoding in ("values", "binary")
        return by_element and scored.output.ndim > 1

    def term(self, scored: ScoredOutput) -> LossTerm:
        format, prediction, target, weight, padded = scored
        if self._fused and weight is None and not (padded and may_leave_out(format)):
            size = target.numel() // (format.classes if format.encoding == "one_hot" else 1)
            return LossTerm(self._apply(format, prediction, target, reduction="mean"), size)
        return super().term(scored)

    def unreduced(self, scored: ScoredOutput) -> Unreduced:
        format, prediction, target, _, padded = scored
        unit = self.formula.unit
        if format.encoding is None:
            prediction = main_tensor(prediction)
            if not isinstance(target, Tensor):
                raise TypeError(f"The loss {self.name!r} needs a tensor of labels as its target.")
            if prediction.itemsize < 4:
                prediction = prediction.float()
            values = self._apply(format, prediction, target)
            return Unreduced(values, values > 0 if unit == "anchor" else None)
        target, counted = without_padding(format, target, padded)
        if self.formula.signed:
            counted = is_counted(format._replace(signed=True), scored.target)
        if unit == "vector" and counted is not None:  # A vector counts if any of its values does.
            prediction = prediction.where(counted, 0)
            counted = counted.any(self.loss.axis)
        if unit == "region" and counted is not None:
            # Padding gets the probability 0, so that it adds nothing to the sums over the region.
            prediction = prediction.where(counted, 0 if format.scale == "probabilities" else -math.inf)
            counted = None
        values = self._apply(format, prediction, target)
        if counted is not None and format.encoding == "binary" and format.axis is not None:
            counted = counted.movedim(format.axis, -1)
        if self.reduction == "sum" and self.averages_last_axis(scored):
            values = values / values.shape[-1]
        return Unreduced(values, counted)
