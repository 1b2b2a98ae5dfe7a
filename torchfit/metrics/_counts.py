"""Metrics that count right and wrong decisions: accuracy, precision, recall, F-scores and IoU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.devices import widest_float
from torchfit._base.output_format import PADDING, OutputFormat, probabilities
from torchfit.losses._criterion import Array, row_sums
from torchfit.metrics._base import ALL_CLASSES, POSITIVE_CLASSES, AlignedRows, CountRatio, PerRowForm, RowMean
from torchfit.metrics._sums import Average, Sums


def true_classes(rows: AlignedRows) -> Tensor:
    """The target as class indices, or as flags for a binary output."""
    if rows.format.encoding == "binary":
        return rows.target > 0.5
    return rows.target if rows.format.encoding == "sparse" else rows.target.max(-1).indices


def predicted_classes(format: OutputFormat, scores: Tensor, threshold: float | None = None) -> Tensor:
    """The model's decisions, in the form of `true_classes`."""
    if format.encoding == "binary":
        [guess] = _decide(format, scores, threshold)
        return guess
    return scores.max(-1).indices  # This is faster than argmax over a few classes. The first wins a tie.


def _above(format: OutputFormat, scores: Tensor, threshold: float) -> Tensor:
    """Where the probability exceeds `threshold`, judged on the output's own scale so that nothing rounds."""
    if format.scale == "probabilities":
        return scores > threshold
    if format.encoding != "binary":
        return probabilities(format._replace(axis=-1), scores.to(widest_float(scores))) > threshold
    if threshold in (0, 1):
        return scores > (math.inf if threshold else -math.inf)
    if format.scale == "log_probabilities":
        return scores > math.log(threshold)
    return scores > math.log(threshold / (1 - threshold))


def _decide(format: OutputFormat, scores: Tensor, thresholds: float | list[float] | None) -> list[Tensor]:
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
    # Further axes may be pixels or time steps, so one of them holds labels only if the loss names it.
    axis = -1 if format.axis is None else format.axis
    has_labels = scores.ndim == 2 or (scores.ndim > 2 and format.axis is not None)
    width = scores.shape[axis] if has_labels else 1
    scores, truth, weight = (
        t.movedim(axis, -1).reshape(-1, width) for t in (scores, true_classes(rows), weight)
    )
    return scores, truth, weight


def is_multi_label(rows: AlignedRows) -> bool:
    return rows.format.encoding == "binary" and as_table(rows)[0].shape[1] > 1


def truth_of(format: OutputFormat, labels: Tensor) -> Tensor:
    """The second item of `as_table` as True or False in each column."""
    if format.encoding != "sparse":
        return labels
    return labels == torch.arange(format.classes, device=labels.device)


def chosen_column(metric: object, format: OutputFormat, width: int) -> slice:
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
        threshold = getattr(self.metric, "threshold", None)
        return predicted_classes(rows.format, rows.prediction, threshold).eq(true_classes(rows))

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        hits = self.hits(rows)
        if rows.scored.weight is None and rows.counted is None:
            count = hits.count_nonzero()
            return count.item() if count.is_cpu else count, hits.numel()
        return (hits * rows.weight).sum(), rows.weight.sum()

    def per_row(self, first: AlignedRows) -> PerRowForm:
        def terms(rows: AlignedRows) -> tuple[Array, Array]:
            return row_sums(self.hits(rows) * rows.weight), row_sums(rows.weight)

        return RowMean(terms, is_share=True)


class TopHits(Hits):
    def hits(self, rows: AlignedRows) -> Tensor:
        scores = rows.prediction
        labels = true_classes(rows).unsqueeze(-1)
        own = scores.gather(-1, labels)
        # Ties go to the first class, as in accuracy. Otherwise a constant output would always be right.
        earlier = torch.arange(self.format.classes, device=scores.device) < labels
        behind = torch.where(earlier, scores < own, scores <= own).sum(-1)
        return self.format.classes - behind < self.metric.k


class Decisions(Sums):
    """Four counts for each class or label: its hits, its predictions, its true rows and all rows."""

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        format, threshold = rows.format, getattr(self.metric, "threshold", None)
        if format.encoding == "binary" or threshold is not None:
            scores, labels, weight = as_table(rows)
            [guess] = _decide(format, scores, threshold)
            return [_count(guess, truth_of(format, labels), weight)]
        guess = predicted_classes(format, rows.prediction).flatten()
        labels = true_classes(rows).flatten()
        weight = rows.weight.flatten()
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

    def counts_usual_decisions(self) -> bool:
        """Whether it counts what `predicted_classes` gives by default, as a `CountRatio` assumes."""
        threshold = getattr(self.metric, "threshold", None)
        if self.format.encoding == "binary":
            return threshold in (None, 0.5)
        return threshold is None and (self.format.encoding == "sparse" or self.format.ignore == PADDING)


def _count(guess: Tensor, truth: Tensor, weight: Tensor) -> Tensor:
    weight = weight.expand(guess.shape)
    return torch.stack([(part * weight).sum(0) for part in (guess & truth, guess, truth)] + [weight.sum(0)])


def _with_negative_class(counts: Tensor) -> Tensor:
    """The counts of one binary label as those of classes 0 and 1."""
    hits, predicted, actual, total = counts
    negative = torch.stack([total - predicted - actual + hits, total - predicted, total - actual, total])
    # The subtractions can leave rounding residue where a class is absent.
    return torch.cat([negative.where(negative > 1e-12 * total, 0), counts], 1)


@dataclass(frozen=True)
class FScore:
    """The hits over a weighted mean of the predictions and the true rows. F-beta weighs them 1 to beta²."""

    predicted: float
    actual: float

    def __call__(self, counts: Tensor) -> Tensor:
        hits, predicted, actual, _ = counts.unbind()
        return (self.predicted + self.actual) * hits / (self.actual * actual + self.predicted * predicted)

    def as_ratio(self, classes: slice = ALL_CLASSES, average: str | None = None) -> CountRatio:
        share = self.predicted / (self.predicted + self.actual)
        return CountRatio(share, 1 - share, classes, average)


F_SCORES = {"precision": FScore(1, 0), "recall": FScore(0, 1), "f1": FScore(1, 1)}


def true_positives(counts: Tensor) -> Tensor:
    return counts[0]


def false_positives(counts: Tensor) -> Tensor:
    return counts[1] - counts[0]


def false_negatives(counts: Tensor) -> Tensor:
    return counts[2] - counts[0]


def true_negatives(counts: Tensor) -> Tensor:
    return (counts[3] - counts[1] - counts[2] + counts[0]).clamp(min=0)


class ClassScores(Decisions):
    """Keras's F-scores, for which an output with one unit has one class."""

    def finish(self, *sums: Any) -> Tensor:
        return self.combine(sums[0], self.metric.average)

    def combine(self, counts: Tensor, average: str | None) -> Tensor:
        scores = self.metric.score(counts.sum(1) if average == "micro" else counts)
        if average is None:
            return scores.nan_to_num(0).squeeze(0)
        return average_classes(scores, counts[2] if average == "weighted" else None)

    def per_row(self, first: AlignedRows) -> PerRowForm | None:
        if self.metric.average is None or not self.counts_usual_decisions():
            return None
        classes = POSITIVE_CLASSES if self.format.encoding == "binary" else ALL_CLASSES
        return self.metric.score.as_ratio(classes, self.metric.average)


class NamedScores(ClassScores):
    """scikit-learn's precision, recall and F1, for which an output with one unit has two classes."""

    def finish(self, *sums: Any) -> Tensor:
        counts, average = sums[0], self.metric.average
        if average is None:
            return self.combine(counts[:, chosen_column(self.metric, self.format, counts.shape[1])], "macro")
        return self.combine(_with_negative_class(counts) if counts.shape[1] == 1 else counts, average)

    def per_row(self, first: AlignedRows) -> PerRowForm | None:
        if not self.counts_usual_decisions():
            return None
        average = self.metric.average
        is_positive_alone = is_multi_label(first) or (average is None and self.format.classes == 2)
        return self.metric.score.as_ratio(POSITIVE_CLASSES if is_positive_alone else ALL_CLASSES, average)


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

    def per_row(self, first: AlignedRows) -> PerRowForm | None:
        is_ratio = self.counts_usual_decisions() and not is_multi_label(first)
        return CountRatio(1, 1, self.ids) if is_ratio else None


class Pooled(Sums):
    """Keras's Precision and its kin: every element is one binary decision, at each threshold."""

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        scores, labels, weight = as_table(rows)
        thresholds, top_k = self.metric.thresholds, getattr(self.metric, "top_k", None)
        guesses = _decide(rows.format, scores, thresholds)
        if top_k is not None:
            if top_k > scores.shape[1]:
                raise ValueError(
                    f"`top_k` must be at most the output's {scores.shape[1]} columns, but is {top_k}."
                )
            best = torch.zeros_like(guesses[0]).scatter_(1, scores.topk(top_k).indices, True)
            guesses = [best] if thresholds is None else [guess & best for guess in guesses]
        truth = truth_of(self.format, labels)
        column = chosen_column(self.metric, self.format, scores.shape[1])
        return [torch.stack([_count(guess, truth, weight)[:, column].sum(1) for guess in guesses], 1)]

    def finish(self, *sums: Any) -> Tensor:
        return self.metric.score(sums[0]).nan_to_num(0).squeeze(0)

    def per_row(self, first: AlignedRows) -> PerRowForm | None:
        metric = self.metric
        if not isinstance(metric.score, FScore) or self.format.encoding != "binary":
            return None
        is_plain = metric.thresholds is None and metric.top_k is None and metric.class_id is None
        return metric.score.as_ratio(POSITIVE_CLASSES, "micro") if is_plain else None
