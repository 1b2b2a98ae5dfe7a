"""A classifier's decisions, counted for each row, and the scores that are ratios of those counts."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from torchfit.losses._criterion import Array
from torchfit.metrics._base import ALL_CLASSES, POSITIVE_CLASSES, AlignedRows, CountRatio
from torchfit.metrics._counts import F_SCORES, as_table, is_multi_label, predicted_classes, true_classes
from torchfit.reports._intervals import Linearised, Sample, Shares, class_average, ratio
from torchfit.reports._means import on_host

_USUAL_SCORES = {name: score.as_ratio() for name, score in F_SCORES.items()}


def _trials(score: CountRatio, counts: Array) -> Array:
    """The denominator of `score`, from the hits, the false positives and the false negatives."""
    return counts[0] + score.false_positives * counts[1] + score.false_negatives * counts[2]


def _draws(score: CountRatio, value: Array, units: Array) -> Array:
    """How many trials `units` stand for. Without a hit each is an error, which F1 counts as half a trial."""
    return np.where(value == 0, max(score.false_positives, score.false_negatives), 1) * units


def _summed(values: Array, first: Array, second: Array) -> sparse.coo_array:
    """The sum of the values for each distinct pair of numbers, sorted. A sum of 0 keeps its place."""
    shape = first.max(initial=0) + 1, second.max(initial=0) + 1
    return sparse.csr_array((values, (first, second)), shape).tocoo()


class Counts:
    """Each row's part of the confusion matrix. Binary label n counts as the classes 2n and 2n + 1."""

    def __init__(self, first: AlignedRows) -> None:
        self.width = as_table(first)[0].shape[1]
        self.multi_label = is_multi_label(first)
        binary = first.format.encoding == "binary"
        self.answers = 2 if binary else self.width  # what one decision chooses among
        self.classes = 2 * self.width if binary else self.width
        self.confusion: Any = 0  # classes by answers; sparse, since a vocabulary squared fits no memory
        self.targets: list[Array] = []  # a number for each row's target, to check that a comparison is paired
        self._parts: list[list[Array]] = []
        self._latest: tuple[Sample, tuple[Array, Array, Array]] | None = None

    def add(self, rows: AlignedRows, span: range) -> None:
        scores, labels, weight = as_table(rows)
        if scores.shape[1] != self.width:
            raise ValueError(
                f"A report scores each column of the output, but one batch has {self.width} and another has "
                f"{scores.shape[1]}. For one value per time step, give the output a last axis of length 1."
            )
        if rows.format.encoding == "binary":
            true = labels.cpu().numpy() + 2 * np.arange(self.width)
        else:
            true = true_classes(rows).cpu().numpy().ravel()
        cells = (true * self.answers + predicted_classes(rows.format, scores).cpu().numpy()).ravel()
        owners = np.arange(len(span)).repeat(len(cells) // len(span))
        found = _summed(on_host(weight).ravel(), owners, cells)
        row, size = found.row, found.data
        true, answer = np.divmod(found.col, self.answers)
        self.confusion += sparse.csr_array((size, (true, answer)), (self.classes, self.answers))
        self.targets.append(np.bincount(row, size * np.sqrt(true + 1), len(span)))
        guess = true - true % self.answers + answer
        # Most of several labels are true negatives, which no score needs.
        kept = (true | guess) % 2 == 1 if self.multi_label else size != 0
        self._parts.append([part[kept] for part in (row + span.start, true, guess, size)])

    @cached_property
    def _cells(self) -> list[Array]:
        return [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]

    def _by_unit(self, sample: Sample) -> tuple[Array, Array, Array]:
        """Pairs of a unit and a class, and the hits, false positives and false negatives of each."""
        if self._latest is None or self._latest[0] is not sample:
            chosen, unit = sample.locate(self._cells[0])
            true, guess, size = (part[chosen] for part in self._cells[1:])
            wrong = true != guess
            pairs = np.r_[unit, unit[wrong]], np.r_[true, guess[wrong]]
            counts = np.zeros((3, len(pairs[0])))
            counts[0, : len(size)] = size * ~wrong
            counts[1, len(size) :] = size[wrong]
            counts[2, : len(size)] = size * wrong
            sums = [_summed(values, *pairs) for values in counts]
            self._latest = sample, (sums[0].row, sums[0].col, np.stack([one.data for one in sums]))
        return self._latest[1]

    def _shares(self, score: CountRatio, counts: Array, label: Array) -> Shares:
        """The score of each class."""
        hits, trials = counts[0], _trials(score, counts)
        sizes = np.bincount(label, trials, self.classes)
        values = np.bincount(label, hits, self.classes) / sizes
        variances = np.bincount(label, np.square(hits - values[label] * trials), self.classes) / sizes**2
        return Shares(values, variances, _draws(score, values, np.bincount(label, trials != 0, self.classes)))

    def statistic(self, score: CountRatio, sample: Sample) -> Linearised:
        """One class or a micro average is a ratio of sums. Any other average is jackknifed over the units."""
        unit, label, counts = self._by_unit(sample)
        scored = np.zeros(self.classes, bool)
        scored[score.classes] = True
        kept = np.flatnonzero(scored[label])
        unit, label, counts = unit[kept], label[kept], counts.take(kept, 1)
        hits, trials = counts[0], _trials(score, counts)
        sizes = np.bincount(label, trials, self.classes)
        pooled = ratio(
            np.bincount(unit, hits, sample.units), np.bincount(unit, trials, sample.units), "0 to 1"
        )
        if score.average == "micro" or np.count_nonzero(sizes) < 2:
            return pooled._replace(trials=_draws(score, pooled.value, pooled.trials))
        classes = self._shares(score, counts, label)
        # Each name that ends in `left` holds, for a unit and a class, what is left of the class without it.
        left = sizes[label] - trials
        weights = (sizes != 0).astype(float)
        weights_left = weights[label]
        if score.average == "weighted":
            actual = hits + counts[2]
            weights *= np.bincount(label, actual, self.classes)
            weights_left *= weights[label] - actual
        # Leaving a unit out changes only the classes that it touches.
        terms = np.nan_to_num(weights * classes.value)
        # A class that rests on that unit alone keeps its score. Its own interval covers that doubt.
        values_left = np.where(
            left != 0, (np.bincount(label, hits)[label] - hits) / left, classes.value[label]
        )
        terms_left = weights_left * np.nan_to_num(values_left)
        total, weight = (
            whole.sum() + np.bincount(unit, rest - whole[label], sample.units)
            for whole, rest in ((terms, terms_left), (weights, weights_left))
        )
        return class_average(classes, weights, total / weight, pooled.trials, sample)

    def per_class(self, sample: Sample) -> list[dict[str, Any]]:
        _, label, counts = self._by_unit(sample)
        columns: dict[str, list[Any]] = {
            name: self._shares(score, counts, label).estimates(sample)
            for name, score in _USUAL_SCORES.items()
        }
        columns["support"] = self.confusion.sum(1).astype(int).tolist()
        scores = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return scores[POSITIVE_CLASSES] if self.multi_label else scores

    def baseline(self) -> dict[str, float]:
        """The scores of always giving the commonest answer."""
        actual = self.confusion.sum(1).reshape(-1, self.answers)
        given = np.arange(self.answers) == actual.argmax(1, keepdims=True)
        counts = np.stack([actual * given, (actual.sum(1, keepdims=True) - actual) * given, actual * ~given])
        usual = counts.reshape(3, -1)[:, POSITIVE_CLASSES if self.answers == 2 else ALL_CLASSES]
        scores = {name: usual[0] / _trials(score, usual) for name, score in _USUAL_SCORES.items()}
        means = {name: float(np.nansum(one) / np.isfinite(one).sum()) for name, one in scores.items()}
        return {"accuracy": float(counts[0].sum() / actual.sum()), **means}
