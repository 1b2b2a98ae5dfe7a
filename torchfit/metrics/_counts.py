"""Metrics that count right and wrong decisions: accuracy, precision, recall, F-scores and IoU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.devices import widest_float
from torchfit._base.output_format import PADDING, OutputFormat, probabilities
from torchfit.metrics._base import AlignedRows
from torchfit.metrics._sums import Average, Sums


def _top(scores: Tensor) -> Tensor:
    return scores.max(-1).indices  # faster than argmax over a few classes; the first wins a tie


def labels_of(rows: AlignedRows) -> Tensor:
    return rows.target if rows.format.encoding == "sparse" else _top(rows.target)


def _above(format: OutputFormat, scores: Tensor, threshold: float) -> Tensor:
    """Where the probability exceeds `threshold`, judged on the output's own scale so that nothing rounds."""
    if format.scale == "probabilities":
        return scores > threshold
    if format.encoding != "binary":
        return probabilities(format._replace(axis=-1), scores.to(widest_float(scores))) > threshold
    if threshold in (0, 1):
        return scores > (math.inf if threshold else -math.inf)
    return scores > math.log(
        threshold if format.scale == "log_probabilities" else threshold / (1 - threshold)
    )


def decide(format: OutputFormat, scores: Tensor, thresholds: Any) -> list[Tensor]:
    cuts = [0.5] if thresholds is None else np.ravel(thresholds).tolist()
    if cuts == [0] and format.scale == "logits":  # Keras's way to say that the output holds logits
        return [scores > 0]
    return [_above(format, scores, cut) for cut in cuts]


def as_table(rows: AlignedRows) -> tuple[Tensor, Tensor, Tensor]:
    """Scores with a column for each class or label, their truth (one column if sparse) and weights."""
    format, scores, weight = rows.format, rows.prediction, rows.weight
    if format.encoding != "binary":
        target = rows.target.reshape(weight.numel(), -1)
        if format.encoding == "one_hot":
            target = (target == target.amax(1, keepdim=True)) & (target > 0)
        return scores.reshape(-1, format.classes), target, weight.reshape(-1, 1)
    # Further axes may be pixels or time steps, so they hold labels only if the loss names one.
    axis = -1 if format.axis is None else format.axis
    width = scores.shape[axis] if scores.ndim == 2 or (scores.ndim > 2 and format.axis is not None) else 1
    scores, truth, weight = (
        t.movedim(axis, -1).reshape(-1, width) for t in (scores, rows.target > 0.5, weight)
    )
    return scores, truth, weight


def truth_of(format: OutputFormat, labels: Tensor) -> Tensor:
    """The second item of `as_table` as True or False in each column."""
    return (
        labels
        if format.encoding != "sparse"
        else labels == torch.arange(format.classes, device=labels.device)
    )


def chosen_column(metric: Any, format: OutputFormat, width: int) -> slice:
    """The column that `class_id` names, the positive one of two classes, or else all."""
    class_id = getattr(metric, "class_id", None)
    if class_id is None:
        positive = format.encoding != "binary" and width == 2 and getattr(metric, "top_k", None) is None
        return slice(1, 2) if positive else slice(None)
    if class_id >= width:
        raise ValueError(f"`class_id` must be below the output's {width} columns, but is {class_id}.")
    return slice(class_id, class_id + 1)


def average_classes(scores: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean over the classes whose score is defined."""
    if weights is not None and (weights := weights.where(~scores.isnan(), 0)).any():
        return (scores * weights).nansum() / weights.sum()
    return scores.nanmean()


class Hits(Average):
    """Accuracy, for any encoding."""

    def hits(self, rows: AlignedRows) -> Tensor:
        if rows.format.encoding == "values":
            return rows.prediction == rows.target.to(rows.prediction.dtype)
        if rows.format.encoding == "binary":
            [guess] = decide(rows.format, rows.prediction, getattr(self.metric, "threshold", None))
            return guess == (rows.target > 0.5)
        return _top(rows.prediction).eq(labels_of(rows))

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        hits = self.hits(rows)
        if rows.scored.weight is None and rows.counted is None:
            count = hits.count_nonzero()
            return count.item() if count.is_cpu else count, hits.numel()
        return (hits * rows.weight).sum(), rows.weight.sum()


class TopHits(Hits):
    def hits(self, rows: AlignedRows) -> Tensor:
        scores, labels = rows.prediction, labels_of(rows).unsqueeze(-1)
        own = scores.gather(-1, labels)
        # Ties go to the first class, as in accuracy: a constant output is not always right.
        earlier = torch.arange(self.format.classes, device=scores.device) < labels
        behind = torch.where(earlier, scores < own, scores <= own).sum(-1)
        return self.format.classes - behind < self.metric.k


class Decisions(Sums):
    """For each class or label: the weight of the hits, the predicted, the actual and all rows."""

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        format, threshold = rows.format, getattr(self.metric, "threshold", None)
        if format.encoding == "binary" or threshold is not None:
            scores, labels, weight = as_table(rows)
            [guess] = decide(format, scores, threshold)
            return [_count(guess, truth_of(format, labels), weight)]
        guess, labels, weight = (t.flatten() for t in (_top(rows.prediction), labels_of(rows), rows.weight))
        if format.encoding == "one_hot" and format.ignore != PADDING:
            weight = weight * (labels != format.ignore)
        if weight.dtype is torch.float32:  # on a device without float64, where these sums would drift
            guess, labels, weight = guess.cpu(), labels.cpu(), weight.cpu().double()
        counts = weight.new_zeros(4, format.classes)
        hits, predicted, actual, total = counts.unbind()
        hits.index_add_(0, labels, weight * (guess == labels))
        predicted.index_add_(0, guess, weight)
        actual.index_add_(0, labels, weight)
        total += weight.sum()
        return [counts]


def _count(guess: Tensor, truth: Tensor, weight: Tensor) -> Tensor:
    weight = weight.expand(guess.shape)
    return torch.stack([(part * weight).sum(0) for part in (guess & truth, guess, truth)] + [weight.sum(0)])


def _with_negative_class(counts: Tensor) -> Tensor:
    """The counts of one binary label as those of classes 0 and 1."""
    hits, predicted, actual, total = counts
    negative = torch.stack([total - predicted - actual + hits, total - predicted, total - actual, total])
    # The subtractions can leave rounding residue where a class is absent.
    return torch.cat([negative.where(negative > 1e-12 * total, 0), counts], 1)


def precision(counts: Tensor, metric: Any) -> Tensor:
    return counts[0] / counts[1]


def recall(counts: Tensor, metric: Any) -> Tensor:
    return counts[0] / counts[2]


def f_score(counts: Tensor, metric: Any) -> Tensor:
    square = getattr(metric, "beta", 1.0) ** 2
    return (1 + square) * counts[0] / (square * counts[2] + counts[1])


def true_positives(counts: Tensor, metric: Any) -> Tensor:
    return counts[0]


def false_positives(counts: Tensor, metric: Any) -> Tensor:
    return counts[1] - counts[0]


def false_negatives(counts: Tensor, metric: Any) -> Tensor:
    return counts[2] - counts[0]


def true_negatives(counts: Tensor, metric: Any) -> Tensor:
    return (counts[3] - counts[1] - counts[2] + counts[0]).clamp(min=0)


class ClassScores(Decisions):
    """Keras's F-scores, where one unit is one class."""

    def finish(self, *sums: Any) -> Tensor:
        return self.combine(sums[0], self.metric.average)

    def combine(self, counts: Tensor, average: str | None) -> Tensor:
        scores = self.metric.score(counts.sum(1) if average == "micro" else counts, self.metric)
        if average is None:
            return scores.nan_to_num(0).squeeze(0)
        return average_classes(scores, counts[2] if average == "weighted" else None)


class NamedScores(ClassScores):
    """scikit-learn's precision, recall and F1, where one unit is two classes."""

    def finish(self, *sums: Any) -> Tensor:
        counts, average = sums[0], self.metric.average
        if average is None:
            return self.combine(counts[:, chosen_column(self.metric, self.format, counts.shape[1])], "macro")
        return self.combine(_with_negative_class(counts) if counts.shape[1] == 1 else counts, average)


class Overlap(Decisions):
    """Intersection over union."""

    def __init__(self, metric: Any, format: OutputFormat, device: torch.device) -> None:
        super().__init__(metric, format, device)
        classes = getattr(metric, "num_classes", 2)
        self.ids = list(getattr(metric, "target_class_ids", range(classes)))
        if classes != format.classes:
            raise ValueError(
                f"`num_classes` of {metric.name!r} is {classes}, but the output has {format.classes}."
            )
        if not self.ids or not all(0 <= class_id < classes for class_id in self.ids):
            raise ValueError(
                f"`target_class_ids` must name classes from 0 to {classes - 1}, but is {self.ids}."
            )

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        [counts] = super().measure(rows)
        return [counts.sum(1, keepdim=True) if self.format.encoding == "binary" else counts]

    def finish(self, *sums: Any) -> Tensor:
        counts = _with_negative_class(sums[0]) if self.format.encoding == "binary" else sums[0]
        return (counts[0] / (counts[1] + counts[2] - counts[0]))[self.ids].nanmean()


class Pooled(Sums):
    """Keras's Precision and its kin: every element is one binary decision, at each threshold."""

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        scores, labels, weight = as_table(rows)
        thresholds, top_k = self.metric.thresholds, getattr(self.metric, "top_k", None)
        guesses = decide(rows.format, scores, thresholds)
        if top_k is not None:
            if top_k > scores.shape[1]:
                raise ValueError(
                    f"`top_k` must be at most the output's {scores.shape[1]} columns, but is {top_k}."
                )
            best = torch.zeros_like(guesses[0]).scatter_(1, scores.topk(top_k).indices, True)
            guesses = [best] if thresholds is None else [guess & best for guess in guesses]
        truth, column = (
            truth_of(self.format, labels),
            chosen_column(self.metric, self.format, scores.shape[1]),
        )
        return [torch.stack([_count(guess, truth, weight)[:, column].sum(1) for guess in guesses], 1)]

    def finish(self, *sums: Any) -> Tensor:
        return self.metric.score(sums[0], self.metric).nan_to_num(0).squeeze(0)
