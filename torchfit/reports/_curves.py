"""How a classifier ranks, and how well its probabilities are calibrated."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from torchfit._base.devices import widest_float
from torchfit._base.output_format import OutputFormat, probabilities
from torchfit.losses._criterion import Array
from torchfit.metrics._base import AlignedRows
from torchfit.metrics._counts import as_table, chosen_column, truth_of
from torchfit.metrics._curves import compact_copy, joined_ranks, joined_weights
from torchfit.reports._intervals import Linearised, Sample, Shares, class_average
from torchfit.reports._means import on_host
from torchfit.reports._results import Calibration, Curve

_CURVE_POINTS = 400
_CALIBRATION_BINS = 10
_BIN_EDGES = np.linspace(-16, 16, 641)  # in log odds
_MOST_BINNED_CLASSES = 1000


def _curve(thresholds: Array, hits: Array, misses: Array) -> Curve:
    """The curve for the hits and misses at or above each falling threshold. A long one is thinned evenly."""
    recall, rate = hits / hits[-1], misses / misses[-1]
    kept = np.arange(len(hits))
    if len(kept) > _CURVE_POINTS:
        kept = np.unique(np.searchsorted(recall + rate, np.linspace(0, 2, _CURVE_POINTS)))
    return Curve(thresholds[kept], rate[kept], recall[kept], hits[kept] / (hits[kept] + misses[kept]))


def _placements(scores: Array, positive: Array, negative: Array) -> tuple[Array, Curve]:
    """For each positive the share of the negatives below it, and for each negative of the positives above."""
    order = np.argsort(scores)[::-1]
    scores, positive, negative = scores[order], positive[order], negative[order]
    ends = np.flatnonzero(np.r_[scores[1:] != scores[:-1], True])  # the last of each run of ties
    hits, misses = positive.cumsum()[ends], negative.cumsum()[ends]
    ties = np.diff(ends, prepend=-1)
    above, ahead = ((np.r_[0, part[:-1]] + part).repeat(ties) / (2 * part[-1]) for part in (hits, misses))
    placements = np.empty(len(scores))
    placements[order] = np.nan if np.isnan(scores[0]) else np.where(positive != 0, 1 - ahead, above)
    return placements, _curve(scores[ends], hits, misses)


class Areas(NamedTuple):
    mean: Linearised
    columns: Shares  # NaN for a column that lacks positives or negatives
    curves: dict[int, Curve]


class Rankings:
    """Every score, for the exact ROC curve of each column and DeLong's variance of the area under it.

    The area is the mean of the `_placements`, so a row's influence is its placement's distance from the area.
    """

    def __init__(self, first: AlignedRows, pooled: bool) -> None:
        self.format, self.pooled = first.format, pooled
        self._parts: list[list[Tensor]] = []
        self._owners: list[Array] = []
        self._whole: Areas | None = None

    def add(self, rows: AlignedRows, span: range) -> None:
        table = as_table(rows)
        self._parts.append([compact_copy(part) for part in table])
        self._owners.append(np.arange(span.start, span.stop).repeat(len(table[0]) // len(span)))

    @cached_property
    def _table(self) -> list[Array]:
        """The scores, truth and weights with a line for each curve, and the row that owns each place."""
        scores, labels, weights = zip(*self._parts, strict=True)
        ranks = joined_ranks(self.format, scores)
        del scores, self._parts  # The ranks replace them, so their memory is freed.
        columns = chosen_column(None, self.format, ranks.shape[1])
        parts = (
            ranks.float() if ranks.dtype is torch.bfloat16 else ranks,  # NumPy has no bfloat16.
            truth_of(self.format, torch.cat(labels).cpu()),
            joined_weights(weights).expand(ranks.shape),
        )
        table = [part.numpy()[:, columns] for part in parts]
        owners = np.concatenate(self._owners)
        if self.pooled:
            return [*(part.reshape(1, -1) for part in table), owners.repeat(table[0].shape[1])]
        return [*(part.T for part in table), owners]

    def areas(self, sample: Sample) -> Areas:
        if sample.subgroup is None and self._whole is not None:
            return self._whole
        all_scores, all_truth, weights, owners = self._table
        sampled, units = sample.locate(owners)
        columns = Shares(*np.full((3, len(all_scores)), np.nan))
        curves = {}
        influence: Array = np.zeros(sample.units)
        total = np.zeros(sample.units)  # the sum of the areas without each unit
        for column, weight in enumerate(weights):
            counted = weight[sampled] != 0
            lines, unit = sampled[counted], units[counted]
            truth, weight = all_truth[column][lines], weight[lines]
            if truth.all() or not truth.any():
                continue
            positive, negative = weight * truth, weight * ~truth
            placements, curve = _placements(all_scores[column][lines], positive, negative)
            curves[column] = curve._replace(threshold=_as_probability(self.format, curve.threshold))
            positive, negative = positive / positive.sum(), negative / negative.sum()
            area = np.clip((positive * placements).sum(), 0, 1)
            influence = np.bincount(unit, (positive + negative) * (placements - area), sample.units)
            sides = [np.bincount(unit, side, sample.units) for side in (positive, negative)]
            count = min(map(np.count_nonzero, sides))
            # A lone positive would show no variance, so that of one unit with a uniform rank is added.
            variance = np.square(influence).sum() + area * (1 - area) / 3 / count**2
            columns.value[column], columns.variance[column], columns.trials[column] = area, variance, count
            left = (1 - sides[0] / sides[0].sum()) * (1 - sides[1] / sides[1].sum())
            total += np.where(left != 0, area - influence / left, area)
        found = columns.trials > 0
        trials = min(int(columns.trials[found].sum()), sample.units)
        mean = class_average(columns, found, total / found.sum(), trials, sample)
        areas = Areas(mean if len(curves) > 1 else mean._replace(influence=influence), columns, curves)
        if sample.subgroup is None:
            self._whole = areas
        return areas

    def statistic(self, sample: Sample) -> Linearised:
        return self.areas(sample).mean


def _as_probability(format: OutputFormat, ranks: Array) -> Array:
    if format.scale == "probabilities":
        return ranks.astype(float)
    if format.encoding == "binary" and format.scale == "log_probabilities":
        return np.exp(ranks.astype(float))
    return special.expit(ranks.astype(float))


class Histograms:
    """Binned probabilities: for calibration, and for the curves of tokens and pixels, which are not kept."""

    def __init__(self, first: AlignedRows, with_curves: bool) -> None:
        width = as_table(first)[0].shape[1]
        self.columns = chosen_column(None, first.format, width)
        self.pooled = width > _MOST_BINNED_CLASSES  # the classes of a large vocabulary share a single curve
        self._calibration = np.zeros((3, _CALIBRATION_BINS))
        curves = 1 if self.pooled else len(range(width)[self.columns])
        self._scores = np.zeros((curves if with_curves else 0, len(_BIN_EDGES), 2))  # negatives, positives

    def add(self, rows: AlignedRows, span: range) -> None:
        table = as_table(rows)
        # A slice at a time, since several copies of a batch of vocabulary scores might not fit.
        for part in zip(*(t.split(max(1, 2**20 // table[0].shape[1])) for t in table), strict=True):
            self._add(rows.format, *part)

    def _add(self, format: OutputFormat, scores: Tensor, labels: Tensor, weight: Tensor) -> None:
        chances = probabilities(format._replace(axis=-1), scores.to(widest_float(scores)))[:, self.columns]
        truth = truth_of(format, labels)[:, self.columns]
        claimed, right = chances, truth
        if format.classes > 2:  # Calibration then judges the likeliest class alone.
            claimed, top = chances.max(1, keepdim=True)
            right = truth.gather(1, top)
        claim, hit, size = (on_host(t).ravel() for t in (claimed, right, weight))
        size = np.where(np.isnan(claim), 0, size)
        claim = np.nan_to_num(claim)
        bins = np.searchsorted(np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], claim)
        self._calibration += [np.bincount(bins, size * part, _CALIBRATION_BINS) for part in (claim, hit, 1)]
        if spare := self._scores.size:  # Padding is counted in this extra cell, and then dropped.
            edges, step = len(_BIN_EDGES), _BIN_EDGES[1] - _BIN_EDGES[0]
            places = (chances.clamp(0, 1).logit().nan_to_num() - _BIN_EDGES[0]) / step
            cells = places.clamp(0, edges - 1).long() * 2 + truth
            cells += torch.arange(0, spare, 2 * edges, device=cells.device)
            found = cells.where(weight != 0, spare).flatten().bincount(minlength=spare)
            self._scores += on_host(found[:spare]).reshape(self._scores.shape)

    def calibration(self) -> Calibration:
        claims, hits, sizes = self._calibration[:, self._calibration[2] > 0]
        error = np.abs(claims - hits).sum() / sizes.sum()
        return Calibration(claims / sizes, hits / sizes, sizes.round().astype(np.int64), float(error))

    def curves(self) -> dict[int, Curve]:
        thresholds = np.r_[0, special.expit(_BIN_EDGES[1:])][::-1]
        return {
            column: _curve(thresholds[bins.any(1)], *bins[bins.any(1), ::-1].cumsum(0).T)
            for column, bins in enumerate(self._scores[:, ::-1])
            if bins.any(0).all()
        }
