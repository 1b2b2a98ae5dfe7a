"""Metrics of the ROC and precision-recall curves. They keep every score, so no binning blurs them.

At the end of a pass the scores of the positives and of the negatives are sorted apart. A curve turns only at
the score of a positive, so a binary search for each of those gives the hits and misses at every corner.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.devices import fetch
from torchfit._base.output_format import OutputFormat
from torchfit.losses._criterion import Array
from torchfit.metrics._base import AlignedRows, BuiltInTally, PerRowForm, RocArea
from torchfit.metrics._counts import as_table, average_classes, chosen_column, truth_of

# Tables and curves are worked on this many numbers at a time, so that the temporaries stay small.
_SLICE = 1 << 17


def _log_odds(logits: Tensor) -> Tensor:
    """A score that ranks rows as their softmax does, but does not saturate at 1."""
    top, best = logits.max(1, keepdim=True)
    shifted = logits - top
    shares = shifted.exp()
    others = (shares.sum(1, keepdim=True) - shares).log()
    # For the top class that subtraction would cancel.
    return shifted - others.scatter(1, best, shifted.scatter(1, best, -math.inf).logsumexp(1, keepdim=True))


def compact_copy(part: Tensor) -> Tensor:
    """A private copy in which an expanded axis, such as that of equal weights, still takes no memory."""
    distinct = part.detach()
    if not all(part.stride()):
        distinct = distinct[tuple(slice(None if step else 1) for step in part.stride())]
    if distinct.is_cpu and distinct.numel() >= _SLICE and distinct.dtype is not torch.bfloat16:
        # NumPy reuses the memory that earlier batches freed. Torch's aligned blocks do not fit into it.
        return torch.from_numpy(distinct.numpy().copy()).expand(part.shape)
    return distinct.clone().expand(part.shape)


def joined_weights(parts: Sequence[Tensor]) -> Tensor:
    """The batches' weights on the host. Those that are equal along an axis are stored only once."""
    shape = sum(len(part) for part in parts), parts[0].shape[1]
    if not any(part.stride(0) and len(part) > 1 for part in parts):
        firsts = torch.cat([part[:1] for part in parts])
        if (firsts == firsts[0, 0]).all():
            return firsts[0, 0].cpu().expand(shape)
    by_row = not any(part.stride(1) for part in parts)
    return torch.cat([part[:, :1] if by_row else part for part in parts]).cpu().expand(shape)


def joined_ranks(format: OutputFormat, parts: Sequence[Tensor]) -> Tensor:
    """The batches' scores on the host, on a scale that ranks each column as its probabilities do."""
    if format.encoding == "binary" or format.scale == "probabilities":
        return torch.cat([*parts]).cpu()
    sizes = [len(part) for part in parts]
    width = parts[0].shape[1]
    ranks = torch.empty(sum(sizes), width, dtype=torch.float64, device="cpu")
    for place, part in zip(ranks.split(sizes), fetch(parts), strict=True):
        place.copy_(part)
    for rows in ranks.split(max(1, _SLICE // width)):
        rows.copy_(_log_odds(rows))
    return ranks


class _Side:
    """The scores of the positives, or of the negatives, in rising order."""

    def __init__(self, scores: Array, weight: Array, members: Array, common_weight: float | None) -> None:
        self.scores, self.common_weight = scores[members], common_weight
        if common_weight is not None:  # Sorting values is several times faster than sorting rows.
            self.scores.sort()
        else:
            order = self.scores.argsort()
            self.scores = self.scores[order]
            self._totals = np.append(0, weight[members][order[::-1]].cumsum())
        self.total = self._weight_of_top(len(self.scores))

    def _weight_of_top(self, count: Any) -> Any:
        return self._totals[count] if self.common_weight is None else count * self.common_weight

    def weight_above(self, cuts: Array) -> Array:
        """For each of the falling `cuts`: the weight of the scores above it, then of those at or above it."""
        below = np.stack([self.scores.searchsorted(cuts, side) for side in ("right", "left")], 1)
        return self._weight_of_top(len(self.scores) - below.ravel())


class RankedScores:
    """The true and the false positives at each corner of a curve, as the threshold falls."""

    def __init__(self, scores: Array, truth: Array, weight: Array) -> None:
        counted = weight != 0
        heaviest = weight.max()
        common = heaviest if weight.min(where=counted, initial=heaviest) == heaviest else None
        self._sides = [_Side(scores, weight, counted & side, common) for side in (truth, ~truth)]
        self.positives, self.negatives = (side.total for side in self._sides)

    def stretches(self) -> Iterator[list[Array]]:
        """The hits and the misses, a slice of the curve at a time. Each starts where the last one ended."""
        scores = self._sides[0].scores
        is_new = np.ones(len(scores), bool)
        is_new[1:] = scores[1:] != scores[:-1]
        cuts = scores[is_new][::-1]
        stretch = [np.zeros(1), np.zeros(1)]
        for start in range(0, len(cuts) or 1, _SLICE):
            is_last = start + _SLICE >= len(cuts)
            part = cuts[start : start + _SLICE]
            stretch = [
                np.concatenate([before[-1:], side.weight_above(part), [side.total] if is_last else []])
                for before, side in zip(stretch, self._sides, strict=True)
            ]
            yield stretch


class KeptScores(BuiltInTally):
    """Keeps the tables of a whole pass, and scores them at its end."""

    running = False

    def __init__(self, metric: Any, format: OutputFormat, device: torch.device) -> None:
        super().__init__(metric, format, device)
        self.tables: list[list[Tensor]] = []

    @abstractmethod
    def finish(self, scores: Tensor, labels: Tensor, weight: Tensor) -> Any:
        """The result for the joined table, which is on the host."""

    def join_scores(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([*parts]).cpu()

    def table_of(self, rows: AlignedRows) -> Sequence[Tensor]:
        return as_table(rows)

    def add(self, rows: AlignedRows) -> None:
        if rows.prediction.numel():
            self._include([compact_copy(part) for part in self.table_of(rows)])

    def _include(self, table: list[Tensor]) -> None:
        if self.tables:
            self.check_columns(self.tables[0][0].shape[1], table[0].shape[1])
        self.tables.append(table)

    def result(self) -> Any:
        if not self.tables:
            return math.nan
        scores, labels, weights = zip(*self.tables, strict=True)
        return self.finish(self.join_scores(scores), torch.cat(labels).cpu(), joined_weights(weights))

    def state_dict(self) -> dict[str, Any]:
        return {"table": [torch.cat(parts) for parts in zip(*self.tables, strict=True)]}

    def absorb(self, state: dict[str, Any]) -> None:
        if state["table"]:
            self._include([part.to(self.device) for part in state["table"]])


class Curves(KeptScores):
    """Scores one curve of all columns pooled, or with `multi_label` averages the score of each column's."""

    def __init__(self, metric: Any, format: OutputFormat, device: torch.device) -> None:
        super().__init__(metric, format, device)
        self.by_column = getattr(metric, "multi_label", False)
        self.label_weights = getattr(metric, "label_weights", None)
        self.weighs_by_support = getattr(metric, "average", None) == "weighted"

    @abstractmethod
    def score(self, curve: RankedScores) -> float: ...

    def join_scores(self, parts: Sequence[Tensor]) -> Tensor:
        return joined_ranks(self.format, parts)

    def table_of(self, rows: AlignedRows) -> Sequence[Tensor]:
        table = as_table(rows)
        width = table[0].shape[1]
        chosen_column(self.metric, self.format, width)  # refuses a wrong `class_id` now, not after the pass
        if self.label_weights is not None and len(self.label_weights) != width:
            raise ValueError(f"`label_weights` must hold {width} numbers, but is {self.label_weights}.")
        names_labels = self.label_weights is not None or getattr(self.metric, "class_id", None) is not None
        pooled = self.format.encoding == "binary" and not (self.by_column or names_labels)
        return [part.reshape(-1, 1) for part in table] if pooled else table

    def finish(self, scores: Tensor, labels: Tensor, weight: Tensor) -> float:
        # The largest score is NaN if any is, and finding it takes no memory.
        if scores.max().isnan() and (scores.isnan() & (weight != 0)).any():
            return math.nan
        width = scores.shape[1]
        column = chosen_column(self.metric, self.format, width)
        shares = np.ones(width) if self.label_weights is None else np.array(self.label_weights, float)
        shares = shares[column]
        table = scores, truth_of(self.format, labels), weight.double().expand(scores.shape)
        ranks, truth, weights = (part.numpy()[:, column] for part in table)
        with np.errstate(divide="ignore", invalid="ignore"):
            if not self.by_column:
                weights = weights if (shares == 1).all() else weights * shares
                return self.score(RankedScores(ranks, truth, weights))
            columns = zip(ranks.T, truth.T, weights.T, strict=True)
            values = [self.score(RankedScores(*one)) for one in columns]
        if self.weighs_by_support:
            shares = weights.sum(0, where=truth)
        return average_classes(torch.from_numpy(np.array(values)), torch.from_numpy(shares)).item()


class Area(Curves):
    """The area under the ROC curve, or the average precision."""

    def score(self, curve: RankedScores) -> float:
        stretches = curve.stretches()
        if self.metric.curve.upper() == "ROC":
            twice = sum((np.diff(misses) * (hits[1:] + hits[:-1])).sum() for hits, misses in stretches)
            return float(twice / (2 * curve.positives * curve.negatives))
        area = sum(np.nansum(np.diff(hits) * (hits / (hits + misses))[1:]) for hits, misses in stretches)
        return float(area / curve.positives)

    def per_row(self, first: AlignedRows) -> PerRowForm | None:
        if self.metric.curve.upper() != "ROC" or self.label_weights is not None or self.weighs_by_support:
            return None
        return RocArea(pooled=not self.by_column)


class BestAt(Curves):
    """The best value of one rate over the thresholds at which another reaches its target."""

    def score(self, curve: RankedScores) -> float:
        wanted, held = self.metric.rates
        target = getattr(self.metric, held)
        best = 0.0
        for hits, misses in curve.stretches():
            rates = {
                "precision": hits / (hits + misses),
                "recall": hits / curve.positives,
                "sensitivity": hits / curve.positives,
                "specificity": (curve.negatives - misses) / curve.negatives,
            }
            reaches_target = np.nan_to_num(rates[held]) >= target
            best = float(np.nan_to_num(rates[wanted]).max(where=reaches_target, initial=best))
        return best
