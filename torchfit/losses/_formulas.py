"""The formulas of Keras's losses. Each takes the prediction, the target and the format; classes lie last."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfit._base.devices import send
from torchfit._base.output_format import OutputFormat, probabilities
from torchfit._base.tree import describe

EPSILON = 1e-7  # Keras's floor under logarithms and divisors


def _negated(values: Tensor, reduction: str) -> Tensor:
    return values.sum() / -values.numel() if reduction == "mean" else -values


def _log(p: Tensor) -> Tensor:
    return torch.threshold(p, EPSILON, EPSILON).log()  # Its backward pass is cheaper than a clamp's.


def squared_error(p: Tensor, y: Tensor, format: OutputFormat, reduction: str = "none") -> Tensor:
    return F.mse_loss(p, y, reduction=reduction)


def absolute_error(p: Tensor, y: Tensor, format: OutputFormat, reduction: str = "none") -> Tensor:
    return F.l1_loss(p, y, reduction=reduction)


def huber(p: Tensor, y: Tensor, format: OutputFormat, delta: float, reduction: str = "none") -> Tensor:
    return F.huber_loss(p, y, reduction=reduction, delta=delta)


def percentage_error(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    return 100 * (p - y).abs() / y.abs().clamp(min=EPSILON)


def squared_log_error(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    return (p.clamp(min=EPSILON).log1p() - y.clamp(min=EPSILON).log1p()).square()


def log_cosh(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    # cosh(x) - 1 = 2 sinh(x/2)^2 keeps small errors exact; past 20 the curve is a straight line.
    error = (p - y).abs()
    curved = (2 * (error.clamp(max=20) / 2).sinh().square()).log1p()
    return torch.where(error < 20, curved, error - math.log(2))


def poisson(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    return p - y * (p + EPSILON).log()


def negative_cosine(p: Tensor, y: Tensor, format: OutputFormat, axis: int) -> Tensor:
    if p.ndim < 2:
        raise ValueError(f"Cosine similarity needs a vector in each row, but the output is {describe(p)}.")
    return -(F.normalize(p, dim=axis, eps=EPSILON) * F.normalize(y, dim=axis, eps=EPSILON)).sum(axis)


def hinge(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    return (1 - y.where(y != 0, -1) * p).relu()


def squared_hinge(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    return hinge(p, y, format).square()


def categorical_hinge(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    return (((1 - y) * p).amax(-1) - (y * p).sum(-1) + 1).relu()


def _log_probabilities(p: Tensor, format: OutputFormat, rescale: bool = True) -> Tensor:
    if format.scale == "probabilities":
        return _log(p / p.sum(-1, keepdim=True) if rescale else p)
    return p.log_softmax(-1)


def _smooth(y: Tensor, label_smoothing: float, classes: int) -> Tensor:
    return y * (1 - label_smoothing) + label_smoothing / classes if label_smoothing else y


def _pick(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(-1, labels.unsqueeze(-1)).squeeze(-1)


def _cross(log_p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    """y log p, which is 0 for a class that the target rules out, even if its logit is masked to -inf."""
    return y * (log_p if format.scale == "probabilities" else log_p.masked_fill(y == 0, 0))


def binary_crossentropy(
    p: Tensor, y: Tensor, format: OutputFormat, label_smoothing: float = 0.0, reduction: str = "none"
) -> Tensor:
    y = _smooth(y, label_smoothing, 2)
    if format.scale == "probabilities":
        log_p, rest = _log(p), 1 - p
    elif format.scale == "log_probabilities":
        log_p, rest = p, -p.expm1()
    else:
        return F.binary_cross_entropy_with_logits(p, y, reduction=reduction)
    return _negated(_log(rest).lerp(log_p, y), reduction)


def categorical_crossentropy(
    p: Tensor, y: Tensor, format: OutputFormat, label_smoothing: float = 0.0, reduction: str = "none"
) -> Tensor:
    terms = _cross(_log_probabilities(p, format), _smooth(y, label_smoothing, p.shape[-1]), format)
    return terms.sum() / -p.shape[:-1].numel() if reduction == "mean" else -terms.sum(-1)


def sparse_crossentropy(
    p: Tensor, y: Tensor, format: OutputFormat, label_smoothing: float = 0.0, reduction: str = "none"
) -> Tensor:
    if p.ndim > 2:
        values = sparse_crossentropy(p.flatten(0, -2), y.flatten(), format, label_smoothing, reduction)
        return values.view(y.shape) if values.ndim else values
    if format.scale != "probabilities":
        return F.cross_entropy(p, y, reduction=reduction, label_smoothing=label_smoothing)
    log_p = _log_probabilities(p, format)
    values = F.nll_loss(log_p, y, reduction=reduction)
    return values.lerp(_negated(log_p.mean(-1), reduction), label_smoothing) if label_smoothing else values


def any_crossentropy(p: Tensor, y: Tensor, format: OutputFormat, reduction: str = "none") -> Tensor:
    by_encoding = {"sparse": sparse_crossentropy, "one_hot": categorical_crossentropy}
    return by_encoding.get(str(format.encoding), binary_crossentropy)(p, y, format, reduction=reduction)


def _focus(miss: Tensor, gamma: float) -> Tensor:
    # The floor keeps the gradient finite at a perfect prediction when gamma < 1.
    return miss.clamp(min=EPSILON) ** gamma


def binary_focal(
    p: Tensor,
    y: Tensor,
    format: OutputFormat,
    apply_class_balancing: bool,
    alpha: float,
    gamma: float,
    label_smoothing: float,
) -> Tensor:
    y, chance = _smooth(y, label_smoothing, 2), probabilities(format, p)
    values = _focus(y * (1 - chance) + (1 - y) * chance, gamma) * binary_crossentropy(p, y, format)
    return values * (y * alpha + (1 - y) * (1 - alpha)) if apply_class_balancing else values


def _per_class(alpha: Any, p: Tensor) -> Any:
    if isinstance(alpha, (int, float)):
        return alpha
    weights = send(torch.as_tensor(alpha, dtype=p.dtype), p.device)
    if weights.shape not in ((), p.shape[-1:]):
        raise ValueError(
            f"`alpha` must be a number or one for each of {p.shape[-1]} classes, but is {alpha}."
        )
    return weights.expand(p.shape[-1])


def categorical_focal(
    p: Tensor, y: Tensor, format: OutputFormat, alpha: Any, gamma: float, label_smoothing: float
) -> Tensor:
    log_p, y = _log_probabilities(p, format), _smooth(y, label_smoothing, p.shape[-1])
    return -(_per_class(alpha, p) * _focus(-log_p.expm1(), gamma) * _cross(log_p, y, format)).sum(-1)


def sparse_focal(p: Tensor, y: Tensor, format: OutputFormat, alpha: Any, gamma: float) -> Tensor:
    log_p, alpha = _pick(_log_probabilities(p, format), y), _per_class(alpha, p)
    return -(alpha[y] if isinstance(alpha, Tensor) else alpha) * _focus(-log_p.expm1(), gamma) * log_p


def generalized_crossentropy(p: Tensor, y: Tensor, format: OutputFormat, q: float) -> Tensor:
    return -(q * _pick(_log_probabilities(p, format, rescale=False), y)).expm1() / q


def kl_divergence(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    log_p = _log_probabilities(p, format, rescale=False)
    return (y.xlogy(y.clamp(min=EPSILON)) - _cross(log_p, y, format)).sum(-1)


def tversky(p: Tensor, y: Tensor, format: OutputFormat, alpha: float, beta: float, axis: Any) -> Tensor:
    p = probabilities(format, p)
    overlap = p * y
    with_errors = overlap + alpha * (p - overlap) + beta * (y - overlap)
    return 1 - overlap.sum(axis) / (with_errors.sum(axis) + EPSILON)


def dice(p: Tensor, y: Tensor, format: OutputFormat, axis: Any) -> Tensor:
    p = probabilities(format, p)
    return 1 - 2 * (p * y).sum(axis) / ((p + y).sum(axis) + EPSILON)


def ctc(p: Tensor, y: Tensor, format: OutputFormat) -> Tensor:
    # ctc_loss reads the lengths on the host anyway, so looking at the labels adds no wait.
    if p.ndim != 3 or y.ndim != 2 or y.max() >= p.shape[-1]:
        raise ValueError(
            "CTC needs an output of shape (rows, steps, classes) and labels below the number of classes, of "
            f"shape (rows, length) and padded with 0, but got {describe(p)} and {describe(y)}."
        )
    log_p, labels = _log_probabilities(p, format).transpose(0, 1), y.long().clamp(min=0)
    steps = torch.full(p.shape[:1], p.shape[1])
    return F.ctc_loss(log_p, labels, steps, labels.count_nonzero(1), reduction="none")


def circle(
    p: Tensor, y: Tensor, format: OutputFormat, gamma: float, margin: float, remove_diagonal: bool
) -> Tensor:
    distance = (1 - p @ p.T).relu()
    same = y.reshape(len(p), 1) == y.reshape(1, len(p))
    positive = same & ~torch.eye(len(p), dtype=torch.bool, device=p.device) if remove_diagonal else same
    pull = gamma * (distance + margin) * (distance - margin)
    push = gamma * (1 + margin - distance).relu() * (1 - margin - distance)
    # A finite floor gives a row without pairs a loss of 0 and, unlike -inf, a gradient of 0.
    return F.softplus(pull.where(positive, -1e30).logsumexp(1) + push.where(~same, -1e30).logsumexp(1))
