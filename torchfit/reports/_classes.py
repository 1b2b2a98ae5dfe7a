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
from torchfit.metrics._counts import _decide, as_table, chosen_column, truth_of
from torchfit.metrics._curves import _log_odds
from torchfit.reports._intervals import Linearised, Sample
from torchfit.reports._means import Recorder, on_host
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
            parts = [guess & labels, guess, labels, 1]
            sums = [on_host((weight * part).reshape(count, -1, width).sum(1)) for part in parts]
            self._parts.append([*map(sparse.csr_array, sums[:3]), sums[3].mean(1)])
            self._pairs = self._pairs + sums[3].sum(0)
            return
        keys = (_owners(rows, len(scores)) * width + labels[:, 0]) * width + scores.max(1).indices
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
        """Any function of the counts. Autograd on the metric's own formula gives each unit's influence."""
        *matrices, total = map(sample.by_unit, self._joined)
        sums = [*(matrix.sum(0) for matrix in matrices), np.full(self.width, total.sum())]
        with torch.inference_mode(False), torch.enable_grad():
            counts = torch.tensor(np.stack(sums), requires_grad=True)
            value = tally.finish(counts)
            slopes = torch.autograd.grad(value, counts)[0].nan_to_num(0, 0, 0).numpy()
        influence = total * slopes[3].sum() + sum(
            m @ slope for m, slope in zip(matrices, slopes, strict=False)
        )
        # The score rests on the units that could move it: precision on those with a positive prediction.
        moving = total * slopes[3].any() + sum(m @ (s != 0) for m, s in zip(matrices, slopes, strict=False))
        return Linearised(value.item(), influence, "0 to 1", np.count_nonzero(moving))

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

    def _column(self, item: int, column: int) -> Array:
        return np.concatenate([part[item][min(column, len(part[item]) - 1)] for part in self._parts])

    def _sweeps(self, sample: Sample) -> Iterator[tuple[int, Linearised, Curve]]:
        """The area and the curve of each column that has both positives and negatives."""
        unit_of_row = np.full(self.rows, -1)
        unit_of_row[sample.rows] = sample.unit
        units = unit_of_row[self._column(3, 0)]
        columns = range(len(self._parts[0][0]))
        for column in columns if self.pooled else columns[self._columns]:
            truth, weight = self._column(1, column), self._column(2, column)
            lines = np.flatnonzero((units >= 0) & (weight != 0))
            if not 0 < np.count_nonzero(truth[lines]) < len(lines):
                continue
            scores = self._column(0, column)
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
        influence, trials, columns = np.zeros(sample.units), 0, {}
        for column, area, curve in self._sweeps(sample):
            influence, trials = influence + area.influence, trials + (area.trials or 0)
            columns[column] = area.estimate(sample), curve
        value = np.divide(sum(estimate.value for estimate, _ in columns.values()), len(columns))
        result = (
            Linearised(float(value), influence / len(columns), "0 to 1", min(trials, sample.units)),
            columns,
        )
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
            right = top == labels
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
