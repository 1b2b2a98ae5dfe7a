"""Metrics of the ROC and precision-recall curves. They keep every score, so no binning blurs them."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from torchfit._head import Head
from torchfit.metrics._base import Rows, Tally, widest_float
from torchfit.metrics._counts import as_table, average_classes, chosen_column, truth_of
from torchfit.metrics._sums import check_columns


def _log_odds(logits: Tensor) -> Tensor:
    """A score that ranks rows as their softmax does, but does not saturate at 1."""
    logits = logits.to(widest_float(logits))
    top, best = logits.max(1, keepdim=True)
    shifted = logits - top
    shares = shifted.exp()
    others = (shares.sum(1, keepdim=True) - shares).log()
    # For the top class that subtraction would cancel.
    return shifted - others.scatter(1, best, shifted.scatter(1, best, -math.inf).logsumexp(1, keepdim=True))


def _curve(scores: Tensor, truth: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The true and the false positives as the threshold falls past each distinct score, from none to all."""
    counted = weight != 0
    scores, order = scores[counted].sort(descending=True)
    truth, weight = truth[counted][order], weight[counted][order]
    last_of_ties = torch.ones_like(truth)
    last_of_ties[:-1] = scores[1:] != scores[:-1]
    hits, misses = (
        torch.cat([weight.new_zeros(1), (weight * part).cumsum(0)[last_of_ties]]) for part in (truth, ~truth)
    )
    return hits, misses


class Curves(Tally):
    running = False

    def __init__(self, metric: Any, head: Head, device: torch.device) -> None:
        self.metric, self.head, self.device = metric, head, device
        self.tables: list[list[Tensor]] = []
        self.by_column = getattr(metric, "multi_label", False)
        self.label_weights = getattr(metric, "label_weights", None)

    @abstractmethod
    def score(self, hits: Tensor, misses: Tensor) -> Tensor: ...

    def add(self, rows: Rows) -> None:
        if not rows.prediction.numel():
            return
        table = [part.detach().clone(memory_format=torch.contiguous_format) for part in as_table(rows)]
        width = table[0].shape[1]
        chosen_column(self.metric, self.head, width)  # refuses a wrong `class_id` now, not after the pass
        if self.label_weights is not None and len(self.label_weights) != width:
            raise ValueError(f"`label_weights` must hold {width} numbers, but is {self.label_weights}.")
        by_label = (
            self.by_column
            or self.label_weights is not None
            or getattr(self.metric, "class_id", None) is not None
        )
        if self.head.encoding == "binary" and not by_label:
            table = [part.reshape(-1, 1) for part in table]
        self._include(table)

    def _include(self, table: list[Tensor]) -> None:
        if self.tables:
            check_columns(self.metric, self.tables[0][0].shape[1], table[0].shape[1])
        self.tables.append(table)

    def _joined(self) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*self.tables, strict=True)]

    def result(self) -> float:
        if not self.tables:
            return math.nan
        scores, labels, weight = self._joined()
        if self.head.encoding != "binary" and self.head.scale != "probabilities":
            scores = _log_odds(scores)
        if (scores.isnan() & (weight != 0)).any():
            return math.nan
        shares = weight.new_tensor(
            [1] * scores.shape[1] if self.label_weights is None else list(self.label_weights)
        )
        column = chosen_column(self.metric, self.head, scores.shape[1])
        scores, truth, weight = (
            t[:, column] for t in (scores, truth_of(self.head, labels), weight.expand(scores.shape))
        )
        shares = shares[column]
        if not self.by_column:
            return self.score(*_curve(scores.flatten(), truth.flatten(), (weight * shares).flatten())).item()
        values = torch.stack(
            [self.score(*_curve(*parts)) for parts in zip(scores.T, truth.T, weight.T, strict=True)]
        )
        by_support = getattr(self.metric, "average", None) == "weighted"
        return average_classes(values, (truth * weight).sum(0) if by_support else shares).item()

    def state_dict(self) -> dict[str, Any]:
        return {"table": self._joined()}

    def absorb(self, state: dict[str, Any]) -> None:
        if state["table"]:
            self._include([part.to(self.device) for part in state["table"]])


class Area(Curves):
    """The area under the ROC curve, or the average precision."""

    def score(self, hits: Tensor, misses: Tensor) -> Tensor:
        if self.metric.curve.upper() == "ROC":
            return torch.trapezoid(hits, misses) / (hits[-1] * misses[-1])
        return (hits.diff() * (hits / (hits + misses))[1:]).sum() / hits[-1]


class BestAt(Curves):
    """The best value of one rate over the thresholds at which another reaches its target."""

    def score(self, hits: Tensor, misses: Tensor) -> Tensor:
        rates = {
            "precision": hits / (hits + misses),
            "recall": hits / hits[-1],
            "sensitivity": hits / hits[-1],
            "specificity": (misses[-1] - misses) / misses[-1],
        }
        wanted, held = self.metric.rates
        feasible = rates[held].nan_to_num(0) >= getattr(self.metric, held)
        return rates[wanted].nan_to_num(0).where(feasible, 0).max()
