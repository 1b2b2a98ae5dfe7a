"""Confidence intervals and paired tests: from each unit's influence where that is known, else by bootstrap.

A unit is what was drawn independently: a row, or a group of rows. Its influence is about how far it moves
the metric, so the squares of the influences add up to the metric's variance. A score from 0 to 1 then gets
Wilson's interval, and any other gets Student's.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from torchfit.errors import ignored_warnings
from torchfit.losses._criterion import Array
from torchfit.reports._results import Difference, Estimate

Range = Literal["0 to 1", "from 0", "up to 1", "any"]

# A variance below this is rounding error in influences that cancel.
_NO_VARIANCE = 1e-24


class Sample:
    """All rows of a pass or those of one subgroup, and the units that they form."""

    def __init__(
        self, rows: Array, unit_of_row: Array, confidence: float, clustered: bool, subgroup: int | None = None
    ) -> None:
        self.rows, self.subgroup = rows, subgroup
        names, self.unit = np.unique(unit_of_row[rows], return_inverse=True)
        self.units = len(names)
        self.level = (1 + confidence) / 2
        self.clustered = clustered or self.units < len(rows)  # a unit may hold several trials

    def by_unit(self, values: Array) -> Array:
        """A number for each row of the pass, summed within each of these units."""
        return np.bincount(self.unit, values[self.rows])

    def locate(self, owners: Array) -> tuple[Array, Array]:
        """Which items belong to these rows, and to which unit. `owners`, each item's row, is sorted."""
        starts, stops = np.searchsorted(owners, [self.rows, self.rows + 1])
        counts = stops - starts
        return np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts), self.unit.repeat(counts)

    def quantile(self, units: Any) -> Any:
        """Student's quantile, times Bessel's correction for a variance measured about the units' own mean."""
        return special.stdtrit(units - 1, self.level) * np.sqrt(np.divide(units, units - 1))


class Shares(NamedTuple):
    """Scores between 0 and 1, such as one for each class, with their variances and their numbers of units."""

    value: Any
    variance: Any
    trials: Any

    def wilson(self, quantile: Any) -> tuple[Array, Array]:
        """Wilson's interval, at the number of independent trials that would have this variance."""
        value, variance, trials = self
        size = np.where(variance > _NO_VARIANCE, np.divide(value * (1 - value), variance), trials)
        pull = quantile**2 / size
        centre = value + pull / 2
        margin = np.sqrt(pull * value * (1 - value) + pull**2 / 4)
        low, high = (centre - margin) / (1 + pull), (centre + margin) / (1 + pull)
        return np.clip(low, 0, value), np.clip(high, value, 1)

    def bounds(self, sample: Sample) -> tuple[Array, Array]:
        return self.wilson(sample.quantile(self.trials) if sample.clustered else special.ndtri(sample.level))

    def estimates(self, sample: Sample) -> list[Estimate]:
        return [Estimate(*parts) for parts in np.stack([self.value, *self.bounds(sample)], 1).tolist()]


def _numbers(*values: Any) -> list[Any]:
    return [value if np.ndim(value) else float(value) for value in values]


class Linearised(NamedTuple):
    """A metric to first order: its error is about the sum of the units' influences.

    The delta method's influences sum to 0. The jackknife's sum to the correction for the metric's bias.
    """

    value: Any
    influence: Array
    range: Range = "any"
    trials: Any = 0  # the units that a score from 0 to 1 rests on
    reach: tuple[float, float] = (0, 0)  # how far its interval extends at least, downwards and upwards

    def estimate(self, sample: Sample) -> Estimate:
        value = self.value
        if self.range == "0 to 1":
            low, high = Shares(value, self._squares().sum(), self.trials).bounds(sample)
            correction = self.influence.sum()
            low = np.minimum(low, value - self.reach[0]) + np.minimum(correction, 0)
            high = np.maximum(high, value + self.reach[1]) + np.maximum(correction, 0)
            return Estimate(*_numbers(value, *np.clip([low, high], 0, 1)))
        error, freedom = self.standard_error()
        margin = special.stdtrit(freedom, sample.level) * error
        distance = 1 - value if self.range == "up to 1" else value
        if self.range == "any" or not distance > 0:
            return Estimate(*_numbers(value, value - margin, value + margin))
        # A metric with a bound is skewed away from it. The logarithm of its distance is nearly symmetric.
        near, far = distance * np.exp(np.array([-margin, margin]) / distance)
        bounds = (near, far) if self.range == "from 0" else (1 - far, 1 - near)
        return Estimate(*_numbers(value, *bounds))

    def minus(self, a: Any, sample: Sample) -> Difference:
        """A paired t-test on the differences between the influences."""
        gap = Linearised(self.value - a.value, self.influence - a.influence)
        error, freedom = gap.standard_error()
        margin = special.stdtrit(freedom, sample.level) * error
        low, high = np.sort([gap.value, gap.value + gap.influence.sum(0)], 0)  # with and without its bias
        p_value = 2 * special.stdtr(freedom, -np.abs(np.clip(0, low, high)) / error)
        p_value = np.where((np.abs(gap.value) <= 1e-12 * np.abs(a.value)) & (error >= 0), 1.0, p_value)
        return Difference(*_numbers(gap.value, low - margin, high + margin, p_value, a.value, self.value))

    def _squares(self) -> Array:
        return np.square(self.influence - self.influence.mean(0))

    def standard_error(self) -> tuple[Any, Any]:
        """The error, and Satterthwaite's degrees of freedom, which fall if a few units carry the variance."""
        squares, units = self._squares(), len(self.influence)
        variance = squares.sum(0)
        freedom = np.fmin(units - 1, 2 * variance**2 / (squares.var(0) * units))
        return np.sqrt(variance * np.divide(units, units - 1)), freedom


def ratio(totals: Array, sizes: Array, bounds: Range) -> Linearised:
    """The ratio of two sums over the units."""
    value = totals.sum() / sizes.sum()
    return Linearised(value, (totals - value * sizes) / sizes.sum(), bounds, int(np.count_nonzero(sizes)))


def class_average(classes: Shares, weights: Array, without: Array, trials: int, sample: Sample) -> Linearised:
    """The weighted mean of the classes' scores, given its value `without` each unit.

    A small class that is all right or all wrong shows the jackknife no variance. So the interval reaches at
    least as far as the classes' own do when their errors are joined (the method of variance recovery, MOVER).
    """
    weights = weights / weights.sum()
    value = np.where(weights != 0, weights * classes.value, 0).sum()
    influence = (value - without) * (1 - 1 / sample.units)
    quantile = special.ndtri(sample.level)
    # The jackknife cannot see the variance of a class with one unit, so its absence shows no covariance.
    separately = np.nansum(weights**2 * classes.variance * (classes.trials > 1))
    covariance = np.fmin(influence.var() * sample.units - separately, 0)
    below, above = (
        np.sqrt(max(np.nansum(np.square(weights * (bound - classes.value))) + quantile**2 * covariance, 0))
        for bound in classes.wilson(quantile)
    )
    return Linearised(min(value, 1), influence, "0 to 1", trials, (below, above))


class Jackknifed(Linearised):
    """Its influences are those of a few random blocks of units, found by leaving each block out."""


class Bootstrapped(NamedTuple):
    """A metric on the rows as they are, and on resamples of their units."""

    value: Any
    resampled: Array
    jackknifed: Jackknifed  # for a comparison with a model whose metric cannot be bootstrapped

    def estimate(self, sample: Sample) -> Estimate:
        """The percentile interval, widened as Student's t widens a normal one."""
        if sample.units < 2:
            return Estimate(*_numbers(self.value, self.value * np.nan, self.value * np.nan))
        tail = special.ndtr(-sample.quantile(sample.units))
        with ignored_warnings("All-NaN slice"):
            return Estimate(*_numbers(self.value, *np.nanquantile(self.resampled, [tail, 1 - tail], axis=0)))

    def minus(self, a: Any, sample: Sample) -> Difference:
        """The difference from a metric that saw the same resamples."""
        gaps = self.resampled - a.resampled
        fewer = np.minimum((gaps <= 0).sum(0), (gaps >= 0).sum(0))
        defined = np.isfinite(gaps).sum(0)
        tail = np.where(defined > 0, np.minimum((fewer + 1) / (defined + 1), 0.5), np.nan)
        p_value = 2 * special.stdtr(sample.units - 1, special.ndtri(tail) * np.sqrt(1 - 1 / sample.units))
        estimate = self._replace(value=self.value - a.value, resampled=gaps).estimate(sample)
        return Difference(*estimate, *_numbers(p_value, a.value, self.value))


Statistic = Linearised | Bootstrapped


def _without_bootstrap(one: Statistic) -> Linearised:
    return one.jackknifed._replace(value=one.value) if isinstance(one, Bootstrapped) else one


def difference(a: Statistic, b: Statistic, sample: Sample) -> Difference | None:
    """`b` minus `a`, or None if their errors were not measured on the same draws."""
    if type(a) is not type(b):
        a, b = _without_bootstrap(a), _without_bootstrap(b)
    return b.minus(a, sample) if type(a) is type(b) else None
