"""torch's own losses. They keep their torch meaning, and we add the true denominator of each mean."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchfit._base.contracts import LossTerm, ScoredOutput
from torchfit._base.output_format import PADDING, Encoding, OutputFormat, Scale, is_counted
from torchfit._base.tree import describe
from torchfit.losses._criterion import Criterion, Unreduced, without_padding
from torchfit.losses._function import FunctionCriterion, name_of

# Each class with its function, the encoding of its target (None: passed on as it is) and its input's scale.
_LOSSES: dict[type[nn.Module], tuple[Callable[..., Tensor], Encoding | None, Scale | None]] = {
    nn.CrossEntropyLoss: (F.cross_entropy, "classes", "logits"),
    nn.NLLLoss: (F.nll_loss, "sparse", "log_probabilities"),
    nn.MultiMarginLoss: (F.multi_margin_loss, "sparse", None),
    nn.BCEWithLogitsLoss: (F.binary_cross_entropy_with_logits, "binary", "logits"),
    nn.BCELoss: (F.binary_cross_entropy, "binary", "probabilities"),
    nn.MultiLabelSoftMarginLoss: (F.multilabel_soft_margin_loss, "binary", "logits"),
    nn.KLDivLoss: (F.kl_div, "values", "log_probabilities"),
    nn.MSELoss: (F.mse_loss, "values", None),
    nn.L1Loss: (F.l1_loss, "values", None),
    nn.SmoothL1Loss: (F.smooth_l1_loss, "values", None),
    nn.HuberLoss: (F.huber_loss, "values", None),
    nn.PoissonNLLLoss: (F.poisson_nll_loss, "values", None),
    nn.SoftMarginLoss: (F.soft_margin_loss, "values", "logits"),
    nn.HingeEmbeddingLoss: (F.hinge_embedding_loss, "values", None),
    nn.MultiLabelMarginLoss: (F.multilabel_margin_loss, None, None),
    nn.GaussianNLLLoss: (F.gaussian_nll_loss, None, None),
    nn.CosineEmbeddingLoss: (F.cosine_embedding_loss, None, None),
    nn.MarginRankingLoss: (F.margin_ranking_loss, None, None),
    nn.TripletMarginLoss: (F.triplet_margin_loss, None, None),
    nn.TripletMarginWithDistanceLoss: (F.triplet_margin_with_distance_loss, None, None),
}

# What else the type of a loss says about its targets.
_STATED: dict[type[nn.Module], dict[str, Any]] = {
    nn.CrossEntropyLoss: {"task": "multiclass"},
    nn.SoftMarginLoss: {"rule": "not 0"},
    nn.HingeEmbeddingLoss: {"rule": "not 0"},
    nn.CosineEmbeddingLoss: {"rule": "not 0"},
}


def criterion_for(loss: Any) -> Criterion:
    """The criterion for any callable. The type of a torch loss also tells how to read its output."""
    name = name_of(loss)
    loss = _as_module(loss)
    kind = next((kind for kind in _LOSSES if isinstance(loss, kind)), None)
    if kind is None:
        return TimeFirstCriterion(loss) if isinstance(loss, nn.CTCLoss) else FunctionCriterion(loss)
    _, encoding, expects = _LOSSES[kind]
    criterion: Criterion
    has_own_forward = getattr(loss.forward, "__func__", None) is not kind.forward
    if has_own_forward or type(loss).__call__ is not nn.Module.__call__:
        criterion = FunctionCriterion(loss)
    else:
        criterion = SpreadCriterion(loss) if encoding is None else TorchCriterion(loss, encoding)
        criterion.format = criterion.format._replace(**_STATED.get(kind, {}))
    criterion.name, criterion.expects = name, expects
    # A divergence is nearly always taken over the last axis; the other losses put channels first.
    criterion.format = criterion.format._replace(channels_first=kind is not nn.KLDivLoss)
    return criterion


def _as_module(loss: Any) -> Any:
    """F.cross_entropy and its kin, also under functools.partial, as objects of their classes."""
    bound = functools.partial(loss)  # nested partials are flattened
    for kind, (function, _, _) in _LOSSES.items():
        is_plain_call = bound.func is function and not bound.args
        if is_plain_call and bound.keywords.keys() <= inspect.signature(kind).parameters.keys():
            return kind(**bound.keywords)
    return loss


def _unreducing(loss: Any) -> Any:
    twin = copy.copy(loss)  # shares the parameters and buffers, and leaves the user's `reduction` alone
    twin.reduction = "none"
    return twin


class SpreadCriterion(FunctionCriterion):
    """A torch loss that reads the raw output, which is mostly a tuple."""

    def unreduced(self, scored: ScoredOutput) -> Unreduced:
        loss = self.function if scored.weight is None else _unreducing(self.function)
        return self.by_position(self.call(loss, scored.output, scored.target), scored)


class TimeFirstCriterion(FunctionCriterion):
    """CTCLoss, whose output has time on axis 0 and ends with each row's length."""

    def count_rows(self, scored: ScoredOutput) -> int:
        return len(scored.output[-1])


class TorchCriterion(Criterion):
    """A torch loss of one prediction and one target. Where it can, torch itself takes the mean."""

    rowwise = True

    def __init__(self, loss: Any, encoding: Encoding) -> None:
        self.module = self.loss = loss
        self.reduction = loss.reduction
        self._skips_padding = hasattr(loss, "ignore_index")
        self.format = OutputFormat(encoding, ignore=loss.ignore_index if self._skips_padding else PADDING)

    @property
    def _class_weighted(self) -> bool:
        """Not cached, since a callback may give the loss its class weights during training."""
        return self._skips_padding and self.reduction == "mean" and self.loss.weight is not None

    def _call(self, loss: Any, format: OutputFormat, prediction: Tensor, target: Tensor) -> Tensor:
        if format.encoding == "binary" and self.format.encoding == "classes":
            raise ValueError(
                "CrossEntropyLoss needs two or more classes on axis 1, with class indices or with "
                f"probabilities that sum to 1, but got the output {describe(prediction)} and the target "
                f"{describe(target)}. For one unit or several labels per row use BCEWithLogitsLoss."
            )
        if format.encoding != "sparse" or format.axis == 1 or prediction.ndim == 2:
            return loss(prediction, target)
        values = loss(prediction.flatten(0, -2), target.flatten())
        return values.view(target.shape) if values.ndim else values

    def _shares(self, format: OutputFormat, target: Tensor, counted: Tensor | None) -> Tensor | None:
        """What each position adds to the denominator. With class weights, torch adds that of its label."""
        if not (self._class_weighted and format.encoding == "sparse"):
            return counted
        weight = self.loss.weight
        return weight[target] if counted is None else weight[target * counted] * counted

    def _size(self, format: OutputFormat, target: Tensor, shares: Tensor | None) -> Tensor | int:
        """What torch divides the sum by."""
        if self.reduction == "batchmean":
            return len(target)
        if shares is not None:
            return shares.sum()
        return target.numel() // (format.classes if format.encoding == "one_hot" else 1)

    def term(self, scored: ScoredOutput) -> LossTerm:
        format, prediction, target, weight, padded = scored
        padded = padded and format.encoding in ("sparse", "binary")
        if weight is not None or (padded and (self.reduction == "none" or not self._skips_padding)):
            return super().term(scored)
        counted = is_counted(format, target) if padded else None
        if counted is not None and format.ignore != PADDING:
            target = target.where(counted, format.ignore)
        size = self._size(format, target, self._shares(format, target, counted))
        if self._class_weighted and isinstance(size, Tensor):  # 0 / 0 must not reach the gradient
            prediction = prediction.where(size != 0, prediction.detach())
        value = self._call(self.loss, format, prediction, target)
        if self.reduction == "sum":
            return LossTerm(value, len(target), summed=True)
        return LossTerm(value.mean() if value.ndim else value, size)

    def unreduced(self, scored: ScoredOutput) -> Unreduced:
        format, prediction, target, _, padded = scored
        target, counted = without_padding(format, target, padded)
        if isinstance(self.loss, nn.MultiLabelSoftMarginLoss):
            # Its own reduction="none" averages the labels of a row, which would include padded ones.
            values = F.binary_cross_entropy_with_logits(
                prediction, target, self.loss.weight, reduction="none"
            )
            if self.reduction == "sum":
                values = values / values.shape[-1]
        else:
            values = self._call(_unreducing(self.loss), format, prediction, target)
        shares = self._shares(format, target, counted)
        return Unreduced(values, counted, self._size(format, target, shares), shares)
