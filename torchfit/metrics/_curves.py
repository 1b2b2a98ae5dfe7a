"""Metrics of the ROC and precision-recall curves. They keep every score, so no binning blurs them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchfit._head import Head
from torchfit.metrics._base import Rows, Tally, widest_float
from torchfit.metrics._counts import as_table, average_classes, chosen_column, truth_of
from torchfit.metrics._sums import check_columns

Array = NDArray[Any]


def _log_odds(logits: Tensor) -> Tensor:
    """A score that ranks rows as their softmax does, but does not saturate at 1."""
    logits = logits.to(widest_float(logits))
    top, best = logits.max(1, keepdim=True)
    shifted = logits - top
    shares = shifted.exp()
    others = (shares.sum(1, keepdim=True) - shares).log()
    # For the top class that subtraction would cancel.
    return shifted - others.scatter(1, best, shifted.scatter(1, best, -math.inf).logsumexp(1, keepdim=True))


def _weight_above(scores: Array, weight: Array, cuts: Array) -> Array:
    """For each of the falling `cuts`: the weight of the scores above it, then of those at or above it."""
    if len(weight) and weight.min() == weight.max():  # sorting values is several times faster than rows
        scores, totals = np.sort(scores), np.arange(len(scores) + 1) * weight[0]
    else:
        order = scores.argsort()
        scores, totals = scores[order], np.append(0, weight[order[::-1]].cumsum())
    below = np.stack([scores.searchsorted(cuts, "right"), scores.searchsorted(cuts, "left")], 1)
    return np.append(totals[len(scores) - below], totals[-1])


def _curve(scores: Array, truth: Array, weight: Array) -> tuple[Array, Array]:
    """The true and the false positives at each corner of the curve, as the threshold falls."""
    counted = weight != 0
    positive, negative = np.flatnonzero(counted & truth), np.flatnonzero(counted & ~truth)
    cuts = np.unique(scores[positive])[::-1]
    hits, misses = (np.append(0, _weight_above(scores[i], weight[i], cuts)) for i in (positive, negative))
    return hits, misses


class Tables(Tally):
    """Keeps the tables of a whole pass, and scores them at its end."""

    running = False

    def __init__(self, metric: Any, head: Head, device: torch.device) -> None:
        self.metric, self.head, self.device = metric, head, device
        self.tables: list[list[Tensor]] = []

    @abstractmethod
    def finish(self, scores: Tensor, labels: Tensor, weight: Tensor) -> Any:
        """The result for the joined table, which is on the host."""

    def table_of(self, rows: Rows) -> Sequence[Tensor]:
        return as_table(rows)

    def add(self, rows: Rows) -> None:
        if rows.prediction.numel():
            self._include([part.detach().clone() for part in self.table_of(rows)])

    def _include(self, table: list[Tensor]) -> None:
        if self.tables:
            check_columns(self.metric, self.tables[0][0].shape[1], table[0].shape[1])
        self.tables.append(table)

    def _joined(self) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*self.tables, strict=True)]

    def result(self) -> Any:
        return self.finish(*map(Tensor.cpu, self._joined())) if self.tables else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"table": self._joined()}

    def absorb(self, state: dict[str, Any]) -> None:
        if state["table"]:
            self._include([part.to(self.device) for part in state["table"]])


class Curves(Tables):
    def __init__(self, metric: Any, head: Head, device: torch.device) -> None:
        super().__init__(metric, head, device)
        self.by_column = getattr(metric, "multi_label", False)
        self.label_weights = getattr(metric, "label_weights", None)

    @abstractmethod
    def score(self, hits: Array, misses: Array) -> float: ...

    def table_of(self, rows: Rows) -> Sequence[Tensor]:
        table = as_table(rows)
        width = table[0].shape[1]
        chosen_column(self.metric, self.head, width)  # refuses a wrong `class_id` now, not after the pass
        if self.label_weights is not None and len(self.label_weights) != width:
            raise ValueError(f"`label_weights` must hold {width} numbers, but is {self.label_weights}.")
        names_labels = self.label_weights is not None or getattr(self.metric, "class_id", None) is not None
        pooled = self.head.encoding == "binary" and not (self.by_column or names_labels)
        return [part.reshape(-1, 1) for part in table] if pooled else table

    def finish(self, scores: Tensor, labels: Tensor, weight: Tensor) -> float:
        if self.head.encoding != "binary" and self.head.scale != "probabilities":
            scores = _log_odds(scores)
        if (scores.isnan() & (weight != 0)).any():
            return math.nan
        width, column = scores.shape[1], chosen_column(self.metric, self.head, scores.shape[1])
        shares = np.ones(width) if self.label_weights is None else np.array(self.label_weights, float)
        table = scores, truth_of(self.head, labels), weight.double().expand(scores.shape)
        (ranks, truth, weights), shares = (part.numpy()[:, column] for part in table), shares[column]
        with np.errstate(divide="ignore", invalid="ignore"):
            if not self.by_column:
                return self.score(*_curve(ranks.ravel(), truth.ravel(), (weights * shares).ravel()))
            values = [self.score(*_curve(*parts)) for parts in zip(ranks.T, truth.T, weights.T, strict=True)]
        if getattr(self.metric, "average", None) == "weighted":
            shares = (weights * truth).sum(0)
        return average_classes(torch.from_numpy(np.array(values)), torch.from_numpy(shares)).item()


class Area(Curves):
    """The area under the ROC curve, or the average precision."""

    def score(self, hits: Array, misses: Array) -> float:
        if self.metric.curve.upper() == "ROC":
            return float((np.diff(misses) * (hits[1:] + hits[:-1])).sum() / (2 * hits[-1] * misses[-1]))
        return float(np.nansum(np.diff(hits) * (hits / (hits + misses))[1:]) / hits[-1])


class BestAt(Curves):
    """The best value of one rate over the thresholds at which another reaches its target."""

    def score(self, hits: Array, misses: Array) -> float:
        rates = {
            "precision": hits / (hits + misses),
            "recall": hits / hits[-1],
            "sensitivity": hits / hits[-1],
            "specificity": (misses[-1] - misses) / misses[-1],
        }
        wanted, held = (np.nan_to_num(rates[name]) for name in self.metric.rates)
        return float(wanted.max(where=held >= getattr(self.metric, self.metric.rates[1]), initial=0))
