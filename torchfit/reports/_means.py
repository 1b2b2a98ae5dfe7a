"""Losses and metrics that a few sums for each row are enough for."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from torch import Tensor

from torchfit._base.tree import to_numpy
from torchfit.losses._criterion import Array
from torchfit.metrics._base import AlignedRows, RowMean
from torchfit.reports._intervals import Linearised, Range, Sample, ratio
from torchfit.reports._results import Residuals

_RESIDUALS_KEPT = 5000


def on_host(tensor: Tensor) -> Array:
    return to_numpy(tensor).astype(float, copy=False)


class Means:
    """A mean over positions, such as an accuracy or a loss, from each row's total and size."""

    def __init__(self, form: RowMean) -> None:
        self.form = form
        self.parts: list[tuple[Array, Array]] = []

    def add(self, rows: AlignedRows, span: range) -> None:
        self.parts.append(self.form.terms(rows))

    @cached_property
    def _joined(self) -> Array:
        return np.concatenate(self.parts, 1)

    def statistic(self, sample: Sample) -> Linearised:
        totals, sizes = map(sample.by_unit, self._joined)
        bounds: Range = "0 to 1" if self.form.is_share else "from 0"
        mean = ratio(totals, sizes, bounds if totals.min() >= 0 else "any")
        if self.form.then == "root":
            root = np.sqrt(mean.value)
            return Linearised(root, mean.influence / (2 * root or 1), mean.range)
        if self.form.then == "exp":
            return Linearised(np.exp(mean.value), mean.influence * np.exp(mean.value), mean.range)
        return Linearised(-mean.value, -mean.influence) if self.form.then == "negate" else mean


class TargetSpread:
    """For each column and row of a regression: how its targets vary, and its squared error."""

    def __init__(self, first: AlignedRows) -> None:
        self.width = first.prediction.shape[-1] if first.prediction.ndim > 1 else 1
        self._parts: list[Array] = []

    def add(self, rows: AlignedRows, span: range) -> None:
        if rows.prediction.shape[1:][-1:].numel() != self.width:  # R² needs the same columns in each batch.
            self._parts.append(np.full((4, self.width, len(span)), np.nan))
            return
        shape = len(span), -1, self.width
        prediction, target = (on_host(t).reshape(shape) for t in (rows.prediction, rows.target))
        error = np.square(prediction - target).sum(1)
        # Measuring from one of the targets makes the variance of a constant exactly 0.
        shifted = target - target[:, :1]
        sizes = np.full_like(error, target.shape[1])
        means = target[:, 0] + shifted.mean(1)
        self._parts.append(np.stack([sizes, means, shifted.var(1), error]).swapaxes(1, 2))

    @cached_property
    def _joined(self) -> Array:
        return np.concatenate(self._parts, 2)

    @property
    def targets(self) -> Array:
        """The mean target of each row and column."""
        return self._joined[1].T

    def _about_mean(self, rows: Array | slice) -> tuple[Array, Array, Array, Array]:
        """Each row's size, distance from the mean target, sum of squares about that, and error."""
        sizes, means, variances, errors = self._joined[:, :, rows]
        shifted = means - means[:, :1]
        distances = shifted - np.average(shifted, 1, sizes, keepdims=True)
        return sizes, distances, sizes * (variances + distances**2), errors

    def statistic(self, sample: Sample) -> Linearised:
        """R², averaged over the columns."""
        sizes, _, scatters, errors = self._about_mean(sample.rows)
        scatter, error = scatters.sum(1, keepdims=True), errors.sum(1, keepdims=True)
        unexplained = np.where(scatter != 0, error / scatter, np.sign(error))
        influence = np.where(scatter != 0, (unexplained * scatters - errors) / scatter, 0).mean(0)
        value = 1 - unexplained.mean() if sizes[0].sum() > 1 else np.nan
        return Linearised(value, np.bincount(sample.unit, influence), "up to 1")

    def baseline(self) -> dict[str, float]:
        """The scores of predicting each column's mean. The MAE of that needs every target."""
        sizes, distances, scatters, _ = self._about_mean(slice(None))
        mae = {"mae": float(np.abs(distances).mean())} if (sizes == 1).all() else {}
        r2 = np.nan if np.isnan(scatters).any() else (scatters.sum(1) == 0).mean()
        return {**mae, "rmse": float(np.sqrt(scatters.sum() / sizes.sum())), "r2": float(r2)}


class ResidualSample:
    """A uniform sample of the finite residuals: those that drew the lowest random keys."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        self._generator = np.random.default_rng(seed)
        self._kept = np.empty((3, 0))

    def add(self, rows: AlignedRows, span: range) -> None:
        prediction, target = (on_host(t).ravel() for t in (rows.prediction, rows.target))
        drawn = np.stack([self._generator.random(len(target)), prediction, target - prediction])
        kept = np.hstack([self._kept, drawn[:, np.isfinite(drawn[2])]])
        if kept.shape[1] > _RESIDUALS_KEPT:
            kept = kept[:, np.sort(np.argpartition(kept[0], _RESIDUALS_KEPT)[:_RESIDUALS_KEPT])]
        self._kept = kept

    def residuals(self) -> Residuals:
        return Residuals(*self._kept[1:])
