"""What a classifier's outputs are reduced to: counts of its decisions, its ranking and its calibration."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse, special
from torch import Tensor

from torchfit._head import Head, probabilities
from torchfit.metrics._base import Rows, widest_float
from torchfit.metrics._counts import Pooled, _decide, as_table, chosen_column, labels_of, truth_of
from torchfit.metrics._curves import _log_odds
from torchfit.reports._intervals import Linearised, Macro, Sample
from torchfit.reports._means import Recorder, on_host, with_slopes
from torchfit.reports._results import Array, Calibration, Curve, Estimate

_CURVE_POINTS = 400
_CALIBRATION_BINS = 10
_BIN_EDGES = np.linspace(-16, 16, 641)  # in log odds
_MOST_BINNED_CLASSES = 1000


def _owners(rows: Rows, positions: int) -> Tensor:
    """The row that each line of `as_table` comes from."""
    count = len(rows.prediction)
    return torch.arange(count, device=rows.prediction.device).repeat_interleave(positions // count)


class Counts(Recorder):
    """For each row and class or label: the hits, the predicted and the actual, as sparse matrices."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.width = 0
        self._parts: list[list[Any]] = []
        self._pairs: Any = 0  # the confusion matrix of class labels, or the positions of each binary label

    def add(self, rows: Rows) -> None:
        scores, labels, weight = as_table(rows)
        count, width = len(rows.prediction), scores.shape[1]
        if self.width not in (0, width):
            raise ValueError(
                f"A report scores each column of the output, but one batch has {self.width} and another has "
                f"{width}. For one value per time step, give the output a last axis of length 1."
            )
        self.width = width
        if self.head.encoding == "binary":
            [guess] = _decide(self.head, scores, None)
            parts: list[Any] = [guess & labels, guess, labels, 1]
            sums = [on_host((weight * part).reshape(count, -1, width).sum(1)) for part in parts]
            self._parts.append([*map(sparse.csr_array, sums[:3]), sums[3].mean(1)])
            self._pairs = self._pairs + sums[3].sum(0)
            return
        keys = (_owners(rows, len(scores)) * width + labels_of(rows).flatten()) * width + scores.max(
            1
        ).indices
        cells, cell = keys.unique(return_inverse=True)
        sizes = on_host(weight.new_zeros(len(cells)).index_add_(0, cell, weight[:, 0]))
        row, true, guess = np.unravel_index(cells.cpu().numpy(), (count, width, width))
        entries = [(sizes * (true == guess), (row, true)), (sizes, (row, guess)), (sizes, (row, true))]
        matrices = [sparse.csr_array(entry, shape=(count, width)) for entry in entries]
        self._parts.append([*matrices, np.bincount(row, sizes, count)])
        self._pairs = self._pairs + sparse.csr_array((sizes, (true, guess)), shape=(width, width))

    @property
    def multi_label(self) -> bool:
        return self.head.encoding == "binary" and self.width > 1

    @cached_property
    def _joined(self) -> list[Any]:
        """In the layout of the metrics' own counts, whose last item is the weight of all positions."""
        *matrices, totals = zip(*self._parts, strict=True)
        return [*(sparse.vstack(parts, format="csr") for parts in matrices), np.concatenate(totals)]

    @cached_property
    def by_class(self) -> list[Any]:
        """The three matrices, where a lone binary unit is two classes."""
        hits, predicted, actual, total = self._joined
        if self.width > 1:
            return [hits, predicted, actual]
        total = sparse.csr_array(total[:, None])
        negative = [total - predicted - actual + hits, total - predicted, total - actual]
        return [sparse.hstack(pair, format="csr") for pair in zip(negative, self._joined, strict=False)]

    def statistic(self, tally: Any, sample: Sample) -> Linearised:
        """Any function of the counts: the gradient of its own formula gives each unit's influence."""
        *matrices, total = map(sample.by_unit, self._joined)
        sums = [*(matrix.sum(0) for matrix in matrices), np.full(self.width, total.sum())]
        pooled = isinstance(tally, Pooled)

        def formula(counts: Tensor) -> Tensor:
            return tally.finish(counts.sum(1, keepdim=True) if pooled else counts)

        value, slopes = with_slopes(formula, np.stack(sums))
        influence = total * slopes[3].sum() + sum(m @ s for m, s in zip(matrices, slopes, strict=False))
        # The score rests on the units whose counts it reads: precision on those with a positive prediction.
        reads = with_slopes(formula, np.outer([1, 2, 2, 5], np.ones(self.width)))[1] != 0
        read: Any = sum(matrix.multiply(flags) for matrix, flags in zip(matrices, reads, strict=False)) != 0
        trials = np.count_nonzero(total if reads[3].any() else read.sum(1))
        macro = None
        if not pooled and getattr(tally.metric, "average", None) not in ("micro", "weighted"):
            macro = Macro.of(2 * sums[0] / (sums[1] + sums[2]), read.sum(0))
        return Linearised(value, influence, "0 to 1", int(trials), macro)

    def per_class(self, sample: Sample) -> list[dict[str, Any]]:
        hits, predicted, actual = map(sample.by_unit, self.by_class)
        ratios = {
            "precision": (hits, predicted),
            "recall": (hits, actual),
            "f1": (2 * hits, predicted + actual),
        }
        columns = {name: _ratios(*pair, sample) for name, pair in ratios.items()}
        columns["support"] = actual.sum(0).round().astype(int).tolist()
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def confusion(self) -> Any:
        if self.head.encoding != "binary":
            matrix = self._pairs.astype(np.int64)
            matrix.eliminate_zeros()
            return matrix
        hits, predicted, actual = (matrix.sum(0) for matrix in self._joined[:3])
        cells = [self._pairs - predicted - actual + hits, predicted - hits, actual - hits, hits]
        matrices = np.stack(cells, 1).round().astype(np.int64).reshape(-1, 2, 2)
        return matrices if self.multi_label else sparse.csr_array(matrices[0])

    def of_majority(self) -> tuple[Tensor, float]:
        """The counts and the accuracy of always predicting the commonest answer."""
        actual = self._joined[2].sum(0)
        if self.head.encoding == "binary":
            total, chosen = self._pairs, 2 * actual > self._pairs
            accuracy = np.maximum(actual, total - actual).sum() / total.sum()
        else:
            total, chosen = np.full(self.width, actual.sum()), np.arange(self.width) == actual.argmax()
            accuracy = actual.max() / actual.sum()
        return torch.tensor(np.stack([actual * chosen, total * chosen, actual, total])), float(accuracy)


def _ratios(numerators: Any, denominators: Any, sample: Sample) -> list[Any]:
    """The ratio of the sums of each column."""
    sizes = denominators.sum(0)
    values = numerators.sum(0) / sizes
    errors = numerators - denominators.multiply(np.nan_to_num(values))
    bounds = sample.wilson(values, errors.multiply(errors).sum(0) / sizes**2, (denominators != 0).sum(0))
    return [Estimate(*parts) for parts in np.stack([values, *bounds], 1).tolist()]


def _ranks(head: Head, scores: Tensor) -> Tensor:
    """Scores in the order of their probabilities, without the ties that rounding those would make."""
    return scores if head.encoding == "binary" or head.scale == "probabilities" else _log_odds(scores)


def _curve(thresholds: Array, positives: Array, negatives: Array) -> Curve:
    """From what lies at each threshold, highest first. A long curve is thinned evenly along its length."""
    hits, misses = positives.cumsum(), negatives.cumsum()
    kept = np.flatnonzero(positives + negatives)
    if len(kept) > _CURVE_POINTS:
        way = (hits / hits[-1] + misses / misses[-1])[kept]
        kept = kept[np.unique(np.searchsorted(way, np.linspace(0, 2, _CURVE_POINTS)))]
    hit, miss = hits[kept], misses[kept]
    return Curve(thresholds[kept], miss / misses[-1], hit / hits[-1], hit / (hit + miss))


class Rankings(Recorder):
    """Every score, for the exact ROC curve of each column and DeLong's variance of the area under it."""

    def __init__(self, head: Head, pooled: bool) -> None:
        self.head, self.pooled = head, pooled
        self.rows = 0
        self._parts: list[list[Array]] = []
        self._whole: tuple[Linearised, dict[int, tuple[Estimate, Curve]]] | None = None

    def add(self, rows: Rows) -> None:
        scores, labels, weight = as_table(rows)
        self._columns = chosen_column(None, self.head, scores.shape[1])
        owners = (self.rows + _owners(rows, len(scores)))[:, None]
        table = [_ranks(self.head, scores), truth_of(self.head, labels), weight, owners]
        if self.pooled:
            table = [part.expand(scores.shape)[:, self._columns].reshape(-1, 1) for part in table]
        self._parts.append([part.T.cpu().numpy().copy() for part in table])
        self.rows += len(rows.prediction)

    @cached_property
    def _table(self) -> list[Array]:
        parts, self._parts = self._parts, []
        return [np.concatenate(pieces, 1) for pieces in zip(*parts, strict=True)]

    def _sweeps(self, sample: Sample) -> Iterator[tuple[int, Linearised, Curve]]:
        """The area and the curve of each column that has both positives and negatives."""
        all_scores, all_truth, weights, [owners] = self._table
        weights = np.broadcast_to(weights, all_scores.shape)
        unit_of_row = np.full(self.rows, -1)
        unit_of_row[sample.rows] = sample.unit
        units = unit_of_row[owners]
        sampled, columns = np.flatnonzero(units >= 0), range(len(all_scores))
        for column in columns if self.pooled else columns[self._columns]:
            scores, truth, weight = all_scores[column], all_truth[column], weights[column]
            lines = sampled[weight[sampled] != 0]
            if not 0 < np.count_nonzero(truth[lines]) < len(lines):
                continue
            lines = lines[np.argsort(scores[lines])[::-1]]
            scores, truth, weight, unit = scores[lines], truth[lines], weight[lines], units[lines]
            first_of_ties = np.r_[True, scores[1:] != scores[:-1]]
            tie = first_of_ties.cumsum() - 1
            positives, negatives = np.bincount(tie, weight * truth), np.bincount(tie, weight * ~truth)
            # The share of the other side that each line is ranked correctly against.
            above = (positives.cumsum() - positives / 2) / positives.sum()
            below = 1 - (negatives.cumsum() - negatives / 2) / negatives.sum()
            area = np.nan if np.isnan(scores[0]) else np.clip(positives @ below / positives.sum(), 0, 1)
            pulls = (below - area) / positives.sum(), (above - area) / negatives.sum()
            influence = np.bincount(
                unit, weight * np.where(truth, pulls[0][tie], pulls[1][tie]), sample.units
            )
            trials = min(np.count_nonzero(np.bincount(unit, side)) for side in (truth, ~truth))
            curve = _curve(scores[first_of_ties], positives, negatives)
            curve = curve._replace(threshold=self._probability(curve.threshold.astype(float)))
            yield column, Linearised(float(area), influence, "0 to 1", int(trials)), curve

    def _probability(self, ranks: Array) -> Array:
        if self.head.scale == "probabilities":
            return ranks
        is_log = self.head.encoding == "binary" and self.head.scale == "log_probabilities"
        return np.exp(ranks) if is_log else special.expit(ranks)

    def areas(self, sample: Sample) -> tuple[Linearised, dict[int, tuple[Estimate, Curve]]]:
        """The mean area, and each column's own with its curve."""
        if sample.subgroup is None and self._whole is not None:
            return self._whole
        influence, columns = np.zeros(sample.units), {}
        scores, trials = np.full(len(self._table[0]), np.nan), np.zeros(len(self._table[0]), int)
        for column, area, curve in self._sweeps(sample):
            influence += area.influence
            scores[column], trials[column] = area.value, area.trials
            columns[column] = area.estimate(sample), curve
        value, units = float(scores[trials > 0].sum() / len(columns)), min(trials.sum(), sample.units)
        macro = Macro.of(scores, trials, 1 / 3)  # a uniform rank varies a third as much as a coin
        result = Linearised(value, influence / len(columns), "0 to 1", units, macro), columns
        if sample.subgroup is None:
            self._whole = result
        return result

    def statistic(self, tally: Any, sample: Sample) -> Linearised:
        return self.areas(sample)[0]


class Histograms(Recorder):
    """Binned probabilities: for calibration, and for the curves of tokens and pixels, which are not kept."""

    def __init__(self, head: Head, with_curves: bool) -> None:
        self.head, self.with_curves = head, with_curves
        self.pooled = False  # the classes of a large vocabulary share a single curve
        self._calibration = np.zeros((3, _CALIBRATION_BINS))
        self._scores: Any = 0

    def add(self, rows: Rows) -> None:
        scores, labels, weight = as_table(rows)
        width = scores.shape[1]
        self.pooled = width > _MOST_BINNED_CLASSES
        # A slice at a time, since several copies of a batch of vocabulary scores might not fit.
        for part in zip(*(t.split(max(1, 2**20 // width)) for t in (scores, labels, weight)), strict=True):
            self._add(*part)

    def _add(self, scores: Tensor, labels: Tensor, weight: Tensor) -> None:
        chances = probabilities(self.head._replace(axis=-1), scores.to(widest_float(scores)))
        truth, width = truth_of(self.head, labels), scores.shape[1]
        if self.head.encoding == "binary" or width == 2:
            column = chosen_column(None, self.head, width)
            claimed, right = chances[:, column], truth[:, column]
        else:
            claimed, top = chances.max(1, keepdim=True)
            right = truth.gather(1, top)
        claim, hit, size = (on_host(t).ravel() for t in (claimed, right, weight.expand(claimed.shape)))
        size, claim = np.where(np.isnan(claim), 0, size), np.nan_to_num(claim)
        bins = np.searchsorted(np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], claim)
        self._calibration += [np.bincount(bins, size * part, _CALIBRATION_BINS) for part in (claim, hit, 1)]
        if self.with_curves:
            low, step, count = _BIN_EDGES[0], _BIN_EDGES[1] - _BIN_EDGES[0], len(_BIN_EDGES)
            cells = ((chances.clamp(0, 1).logit().nan_to_num() - low) / step).clamp(
                0, count - 1
            ).long() * 2 + truth
            curves = 1 if self.pooled else width
            cells += torch.arange(curves, device=cells.device) * 2 * count
            found = (
                cells.where(weight != 0, curves * 2 * count).flatten().bincount(minlength=curves * 2 * count)
            )
            self._scores = self._scores + on_host(found[: curves * 2 * count]).reshape(curves, count, 2)

    def calibration(self) -> Calibration:
        claims, hits, sizes = self._calibration[:, self._calibration[2] > 0]
        error = np.abs(claims - hits).sum() / sizes.sum()
        return Calibration(claims / sizes, hits / sizes, sizes.round().astype(np.int64), float(error))

    def curves(self) -> dict[int, Curve]:
        thresholds = np.r_[0, special.expit(_BIN_EDGES[1:])][::-1]
        return {
            column: _curve(thresholds, self._scores[column, ::-1, 1], self._scores[column, ::-1, 0])
            for column in range(len(self._scores))[chosen_column(None, self.head, len(self._scores))]
            if self._scores[column].any(0).all()
        }
