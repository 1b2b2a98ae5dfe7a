"""Confidence intervals and paired tests: from each unit's influence where that is known, else by bootstrap.

A unit is what was drawn independently: a row, or a group of rows.
"""

from __future__ import annotations

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse, special

from torchfit.reports._results import Array, Difference, Estimate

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
        self._membership = sparse.csr_array((np.ones(len(rows)), (self.unit, np.arange(len(rows)))))

    def by_unit(self, values: Any) -> Any:
        """Values for each row of the pass, dense or sparse, summed within each of these units."""
        return self._membership @ (values if self.subgroup is None else values[self.rows])

    def wilson(self, value: Any, variance: Any, trials: Any) -> tuple[Array, Array]:
        """Wilson's interval, at the number of independent trials that would have this variance."""
        size = np.where(variance > _NO_VARIANCE, np.divide(value * (1 - value), variance), trials)
        pull = (_student(trials, self.level) if self.clustered else special.ndtri(self.level)) ** 2 / size
        centre, margin = value + pull / 2, np.sqrt(pull * value * (1 - value) + pull**2 / 4)
        low, high = (centre - margin) / (1 + pull), (centre + margin) / (1 + pull)
        return np.clip(low, 0, value), np.clip(high, value, 1)


def _student(units: Any, level: float) -> Any:
    """The quantile for a standard deviation that was measured about the units' own mean."""
    return special.stdtrit(units - 1, level) * np.sqrt(np.divide(units, units - 1))


def _numbers(*values: Any) -> list[Any]:
    return [value if np.ndim(value) else float(value) for value in values]


class Macro(NamedTuple):
    """The classes that a score is the mean over.

    Influences are measured about each class's own score, which hides one unit's worth of its variance: all
    of it, for a class with one row. That much is put back, as `share` of the most that it can be.
    """

    scores: Array
    hidden: float  # what a variance of 1 in each of those units adds to the mean's

    @classmethod
    def of(cls, scores: Array, units: Array, share: float = 1.0) -> Macro | None:
        units = units[units > 0]
        return cls(scores, share * float(np.square(1 / units / len(units)).sum())) if len(units) > 1 else None


class Linearised(NamedTuple):
    """A metric to first order: its error is about the sum of the units' influences (the delta method)."""

    value: Any
    influence: Array
    range: Range = "any"
    trials: int | None = None  # the units that it rests on, where that is not all of them
    macro: Macro | None = None

    def estimate(self, sample: Sample) -> Estimate:
        value = self.value
        if self.range == "0 to 1":
            trials = len(self.influence) if self.trials is None else self.trials
            hidden = self.macro.hidden * value * (1 - value) if self.macro else 0
            variance = np.square(self.influence).sum() + hidden
            return Estimate(*_numbers(value, *sample.wilson(value, variance, trials)))
        error, freedom = self._standard_error()
        margin = special.stdtrit(freedom, sample.level) * error
        distance = 1 - value if self.range == "up to 1" else value
        if self.range == "any" or not distance > 0:
            return Estimate(*_numbers(value, value - margin, value + margin))
        # Errors are skewed away from their bound, and much less so in logarithms.
        near, far = distance * np.exp(np.array([-margin, margin]) / distance)
        return Estimate(*_numbers(value, *((near, far) if self.range == "from 0" else (1 - far, 1 - near))))

    def minus(self, a: Any, sample: Sample) -> Difference:
        gap, hidden = Linearised(self.value - a.value, self.influence - a.influence), 0.0
        if self.macro and a.macro:
            disagreement = np.nan_to_num(np.abs(self.macro.scores - a.macro.scores)).sum()
            hidden = self.macro.hidden * disagreement / np.isfinite(self.macro.scores).sum()
        error, freedom = gap._standard_error(hidden)
        margin = special.stdtrit(freedom, sample.level) * error
        p_value = 2 * special.stdtr(freedom, -np.abs(gap.value) / error)
        p_value = np.where((np.abs(gap.value) <= 1e-12 * np.abs(a.value)) & (error >= 0), 1.0, p_value)
        return Difference(
            *_numbers(gap.value, gap.value - margin, gap.value + margin, p_value, a.value, self.value)
        )

    def _standard_error(self, hidden: float = 0.0) -> tuple[Any, Any]:
        """With Satterthwaite's degrees of freedom, which fall when a few units carry the variance."""
        squares, units = np.square(self.influence), len(self.influence)
        variance = squares.sum(0) + hidden
        freedom = np.fmin(units - 1, 2 * variance**2 / (squares.var(0) * units))
        return np.sqrt(variance * np.divide(units, units - 1)), freedom


class Bootstrapped(NamedTuple):
    """A metric on the rows as they are, and on resamples of their units."""

    value: Any
    resampled: Array

    def estimate(self, sample: Sample) -> Estimate:
        """The percentile interval, widened as Student's t widens a normal one."""
        if sample.units < 2:
            return Estimate(*_numbers(self.value, self.value * np.nan, self.value * np.nan))
        tail = special.ndtr(-_student(sample.units, sample.level))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN slice")
            return Estimate(*_numbers(self.value, *np.nanquantile(self.resampled, [tail, 1 - tail], axis=0)))

    def minus(self, a: Any, sample: Sample) -> Difference:
        """The difference from a metric that saw the same resamples."""
        gaps = self.resampled - a.resampled
        fewer, defined = np.minimum((gaps <= 0).sum(0), (gaps >= 0).sum(0)), np.isfinite(gaps).sum(0)
        tail = np.where(defined > 0, np.minimum((fewer + 1) / (defined + 1), 0.5), np.nan)
        p_value = 2 * special.stdtr(sample.units - 1, special.ndtri(tail) * np.sqrt(1 - 1 / sample.units))
        estimate = Bootstrapped(self.value - a.value, gaps).estimate(sample)
        return Difference(*estimate, *_numbers(p_value, a.value, self.value))


Statistic = Linearised | Bootstrapped
