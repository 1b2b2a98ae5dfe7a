"""Losses and metrics that a few sums for each row are enough for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._contracts import Scored
from torchfit._head import align
from torchfit._tree import map_tensors
from torchfit.losses._criterion import without_padding
from torchfit.metrics._base import Rows, widest_float
from torchfit.metrics._counts import Hits
from torchfit.reports._intervals import Linearised, Range, Sample
from torchfit.reports._results import Array, Residuals

_RESIDUALS_KEPT = 5000


class Recorder(ABC):
    """Reduces a pass, one chunk of rows at a time, to what its intervals need."""

    @abstractmethod
    def add(self, rows: Rows) -> None: ...


def on_host(tensor: Tensor) -> Array:
    return tensor.detach().cpu().to(torch.float64, copy=True).numpy()


def with_slopes(formula: Callable[[Tensor], Tensor], sums: Any) -> tuple[float, Array]:
    """A metric's own formula and its gradient, which is 0 for a class whose score is undefined."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.tensor(sums, dtype=torch.float64, device="cpu", requires_grad=True)
        value = formula(leaf)
        return value.item(), torch.autograd.grad(value, leaf)[0].nan_to_num(0, 0, 0).numpy()


def take(scored: Scored, rows: int, chosen: Array) -> Scored:
    """Some of a chunk's `rows`. A list may have one item for each, as a detector's output has."""
    index = torch.from_numpy(chosen)

    def pick(tree: Any) -> Any:
        is_list = isinstance(tree, (list, tuple)) and len(tree) == rows
        if is_list and not all(isinstance(item, Tensor) and item.shape[:1] == (rows,) for item in tree):
            return [tree[row] for row in chosen]
        return map_tensors(
            lambda t: t.index_select(0, index.to(t.device)) if t.shape[:1] == (rows,) else t, tree
        )

    return Scored(scored.head, pick(scored.output), pick(scored.target), pick(scored.weight), scored.padded)


def for_loss(scored: Scored) -> Scored:
    """The aligned tensors that a criterion expects, without rounding a float64 target."""
    if scored.head.encoding is None:
        return scored
    prediction, target = align(scored.head, scored.output, scored.target)
    if scored.head.encoding == "values" and target.dtype != prediction.dtype:
        prediction, target = prediction.to(widest_float(prediction)), target.to(widest_float(prediction))
    return scored._replace(output=prediction, target=target)


def _row_sums(values: Tensor) -> Array:
    return on_host(values.reshape(len(values), -1).sum(1, dtype=widest_float(values)))


def row_terms(criterion: Any, scored: Scored) -> tuple[Array, Array]:
    """Each row's part in the numerator and in the denominator of a loss."""
    values, counted, size = criterion.unreduced(scored)
    rows = criterion.count_rows(scored)
    if values.shape[:1] != (rows,):
        terms = [criterion.term(take(scored, rows, np.array([row]))) for row in range(rows)]
        means, sizes = np.array([(float(term.value), float(term.size)) for term in terms]).T
        return np.where(sizes != 0, means * sizes, 0), sizes
    shares = torch.ones_like(values) if counted is None else counted.expand_as(values)
    values = values.where(shares != 0, 0)
    if scored.weight is not None:
        weight = criterion.weight_for(values, scored.weight)
        values = values * weight
        shares = shares * weight if criterion.reduction == "mean_with_sample_weight" else shares
    if criterion.reduction in ("sum", "batchmean"):
        return _row_sums(values), np.ones(rows)
    class_weights = getattr(criterion.module, "weight", None)
    if size is not None and class_weights is not None and criterion.reduction == "mean":
        # torch's weighted cross-entropy divides by the weights of the labels.
        is_sparse = scored.head.encoding == "sparse"
        shares = shares * class_weights[without_padding(scored)[0]] if is_sparse else shares
    return _row_sums(values), _row_sums(shares)


def ratio(parts: list[tuple[Array, Array]], sample: Sample, bounds: Range | None = None) -> Linearised:
    """The mean over positions, from each row's total and size."""
    totals, sizes = (sample.by_unit(np.concatenate(columns)) for columns in zip(*parts, strict=True))
    value = totals.sum() / sizes.sum()
    bounds = bounds or ("from 0" if totals.min() >= 0 else "any")
    return Linearised(
        float(value), (totals - value * sizes) / sizes.sum(), bounds, int(np.count_nonzero(sizes))
    )


class Means(Recorder):
    """An accuracy, or the mean of a loss's formula."""

    def __init__(self, tally: Any) -> None:
        self.tally = tally
        self._parts: list[tuple[Array, Array]] = []

    def add(self, rows: Rows) -> None:
        if isinstance(self.tally, Hits):
            self._parts.append((_row_sums(self.tally.hits(rows) * rows.weight), _row_sums(rows.weight)))
        else:
            self._parts.append(row_terms(self.tally.criterion, for_loss(rows.scored)))

    def statistic(self, tally: Any, sample: Sample) -> Linearised:
        mean = ratio(self._parts, sample, "0 to 1" if isinstance(tally, Hits) else None)
        value, slope = with_slopes(lambda total: tally.finish(total, 1), mean.value)  # a root, or a sign
        return Linearised(value, mean.influence * slope, "any" if slope < 0 else mean.range, mean.trials)


class Spread(Recorder):
    """For each row and column of a regression: how its targets vary, and its squared error."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._origin: Array | None = None

    def add(self, rows: Rows) -> None:
        shape = len(rows.prediction), -1, rows.prediction.shape[-1] if rows.prediction.ndim > 1 else 1
        prediction, target = (on_host(t).reshape(shape) for t in (rows.prediction, rows.target))
        if self._origin is None:
            self._origin = target[0, 0].copy()
        if len(self._origin) != shape[-1]:  # columns that come and go have no R²
            self._parts.append(np.full((4, shape[0], len(self._origin)), np.nan))
            return
        error = np.square(prediction - target).sum(1)
        # Measuring from one of the targets makes the variance of a constant exactly 0.
        target, sizes = target - self._origin, np.full_like(error, target.shape[1])
        self._parts.append(np.stack([sizes, target.mean(1), target.var(1), error]))

    @cached_property
    def _joined(self) -> Array:
        return np.concatenate(self._parts, 1)

    @property
    def means(self) -> Array:
        """The mean target of each row and column."""
        return self._joined[1] + self._origin

    def _about_mean(self, rows: Any) -> tuple[Array, Array]:
        """Each row's distance from the mean target of `rows`, and its sum of squares about that."""
        sizes, means, variances, _ = self._joined
        shifted = means - means[rows][0]
        distances = shifted - np.average(shifted[rows], 0, sizes[rows])
        return distances, sizes * (variances + distances**2)

    def statistic(self, tally: Any, sample: Sample) -> Linearised:
        """R², averaged over the columns."""
        scatters, errors = map(sample.by_unit, (self._about_mean(sample.rows)[1], self._joined[3]))
        scatter, error = scatters.sum(0), errors.sum(0)
        unexplained = np.where(scatter != 0, error / scatter, np.sign(error))
        influence = np.where(scatter != 0, (unexplained * scatters - errors) / scatter, 0).mean(1)
        enough = self._joined[0, sample.rows, 0].sum() > 1
        return Linearised(float(1 - unexplained.mean()) if enough else np.nan, influence, "up to 1")

    def baseline(self) -> dict[str, float]:
        """The scores of predicting each column's mean. The MAE of that needs every target."""
        distances, scatters = self._about_mean(slice(None))
        sizes = self._joined[0]
        mae = {"mae": float(np.abs(distances).mean())} if (sizes == 1).all() else {}
        r2 = np.nan if np.isnan(scatters).any() else (scatters.sum(0) == 0).mean()
        return {**mae, "rmse": float(np.sqrt(scatters.sum() / sizes.sum())), "r2": float(r2)}


class ResidualSample(Recorder):
    """A uniform sample of the finite residuals: those that drew the lowest random keys."""

    def __init__(self, seed: Any) -> None:
        self._generator = np.random.default_rng(seed)
        self._kept = np.empty((3, 0))

    def add(self, rows: Rows) -> None:
        prediction, target = (on_host(t).ravel() for t in (rows.prediction, rows.target))
        drawn = np.stack([self._generator.random(len(target)), prediction, target - prediction])
        kept = np.hstack([self._kept, drawn[:, np.isfinite(drawn[2])]])
        if kept.shape[1] > _RESIDUALS_KEPT:
            kept = kept[:, np.sort(np.argpartition(kept[0], _RESIDUALS_KEPT)[:_RESIDUALS_KEPT])]
        self._kept = kept

    def residuals(self) -> Residuals:
        return Residuals(*self._kept[1:])
