"""Intervals for any other metric, by scoring other choices of the rows with the metric itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import ScoredOutput, joined
from torchfit._base.tree import map_tensors
from torchfit.errors import ignored_warnings
from torchfit.losses._criterion import Array, take_rows
from torchfit.metrics._base import AlignedRows, Tally
from torchfit.reports._intervals import Bootstrapped, Jackknifed, Sample, Statistic
from torchfit.reports._sampling_units import SamplingUnits

RESAMPLES = 1000
BLOCKS = 10
_MOST_BOOTSTRAPPED = 1_000_000  # rows times classes

# A metric's result: the items of its dict, or else its one value under the key None.
Values = dict[str | None, Array]


def form_of(scored: ScoredOutput) -> object:
    """A value that is equal for batches that can be joined."""
    if not (isinstance(scored.output, Tensor) and isinstance(scored.target, Tensor)):
        return object()
    return [None if part is None else part.shape[1:] for part in scored[1:4]]


def _array(value: Any) -> Array:
    value = map_tensors(lambda tensor: tensor.cpu().double().numpy(), value)
    array = np.array(value, float)
    return array.reshape(()) if array.size == 1 else array


def _values(tally: Tally, chunks: Iterable[ScoredOutput] = ()) -> Values:
    """The result after adding `chunks`. It is empty if undefined, as an AUC is on rows that lack a class."""
    with ignored_warnings(), torch.no_grad():
        try:
            for chunk in chunks:
                tally.add(AlignedRows(chunk))
            result = tally.result()
            parts: Any = result if isinstance(result, Mapping) else {None: result}
            return {key: _array(part) for key, part in parts.items()}
        except (ValueError, ZeroDivisionError, IndexError, RuntimeError):
            return {}


def _rounding(value: Array) -> Array:
    return 1e-5 * np.abs(value)


def _stacked(key: str | None, value: Array, others: list[Values]) -> Array:
    found = (other.get(key) for other in others)
    return np.stack([value * np.nan if one is None or one.shape != value.shape else one for one in found])


class Resampler:
    """Bootstraps the units, or else leaves out each of a few random blocks of them.

    A resample holds some rows twice. That misleads a metric that compares rows with each other: in retrieval,
    a row finds its own copy. Leaving blocks out repeats no row, and it also costs far less.
    """

    def __init__(self, start: Callable[[], Tally], sampling: SamplingUnits, positional: bool) -> None:
        self.start, self.sampling, self.positional = start, sampling, positional
        # Tokens and pixels are too many to keep. Each pair of a subgroup and a left-out block has a tally.
        self._streams = positional and start().running
        self._tallies: dict[tuple[int | None, int | None], Tally] = defaultdict(start)
        self._kept: list[tuple[ScoredOutput, int]] = []
        generator = np.random.default_rng(sampling.seed)
        # The first units get a block each, so that no block is empty. Later ones get a random block.
        draws = chain(range(BLOCKS), iter(lambda: int(generator.integers(BLOCKS)), None))
        self._block_of_unit: dict[int, int] = defaultdict(draws.__next__)

    def _blocks(self, indices: Array) -> Array:
        return np.array([self._block_of_unit[unit] for unit in self.sampling.units(indices).tolist()])

    def add(self, rows: AlignedRows, span: range) -> None:
        if not self._streams:
            self._kept.append((map_tensors(Tensor.clone, rows.scored), len(span)))
            return
        indices = self.sampling.indices(span.start, span.stop)
        blocks = self._blocks(indices)
        members = {None: np.arange(len(span))} | self.sampling.members(indices)
        for subgroup, chosen in members.items():
            for block in [*range(BLOCKS), None]:
                if len(others := chosen[blocks[chosen] != block]):
                    self._tallies[subgroup, block].add(AlignedRows(take_rows(rows.scored, len(span), others)))

    @cached_property
    def _chunks(self) -> list[tuple[ScoredOutput, int]]:
        """The kept rows in as few chunks as their shapes allow, since each costs a call in every resample."""
        kept, self._kept = self._kept, []
        runs = (list(run) for _, run in groupby(kept, lambda chunk: form_of(chunk[0])))
        return [(joined([scored for scored, _ in run]), sum(rows for _, rows in run)) for run in runs]

    def _score(self, rows: Array) -> Values:
        """The metric on these sorted rows of the pass."""
        starts = np.cumsum([0, *(size for _, size in self._chunks)])
        parts = zip(self._chunks, np.split(rows, np.searchsorted(rows, starts[1:-1])), starts, strict=False)
        chosen = (take_rows(*chunk, part - start) for chunk, part, start in parts if len(part))
        return _values(self.start(), chosen)

    def statistics(self, sample: Sample) -> dict[str | None, Statistic]:
        jackknifed = self._jackknife(sample)
        statistics: dict[str | None, Statistic] = {**jackknifed}
        if self.positional:
            return statistics
        classes = max(self._chunks[0][0].format.classes, 1)
        if len(sample.rows) * classes > _MOST_BOOTSTRAPPED:
            return statistics
        generator, units = np.random.default_rng(self.sampling.seed), sample.units
        if not (keys := self._indifferent_to_copies(jackknifed, sample)):
            return statistics
        draws = (np.bincount(generator.integers(units, size=units), None, units) for _ in range(RESAMPLES))
        resampled = [self._score(sample.rows.repeat(draw[sample.unit])) for draw in draws]
        for key in keys:
            value = jackknifed[key].value
            bootstrapped = Bootstrapped(value, _stacked(key, value, resampled), jackknifed[key])
            _, low, high = bootstrapped.estimate(sample)
            # Resamples hold fewer distinct rows. If that moves the interval off the value, it is not used.
            if not np.any((value < low - _rounding(low)) | (value > high + _rounding(high))):
                statistics[key] = bootstrapped
        return statistics

    def _indifferent_to_copies(self, found: dict[str | None, Jackknifed], sample: Sample) -> list[str | None]:
        """The keys whose value stays as it is, or doubles as a count does, when each row comes twice."""
        # Half of the units, so that the metric never gets many more rows than `evaluate` gave it.
        chosen = np.random.default_rng(self.sampling.seed).permutation(sample.units) % 2 == 0
        half = sample.rows[chosen[sample.unit]]
        scores = [self._score(half), self._score(half.repeat(2))]
        keys = []
        for key, statistic in found.items():
            once, twice = _stacked(key, statistic.value, scores)
            shift = np.minimum(np.abs(twice - once), np.abs(twice - 2 * once))
            # Bessel's correction and interpolated quantiles also move, but by far less than their error.
            allowed = np.fmax(statistic.standard_error()[0] / 2, _rounding(once))
            if np.all((shift <= allowed) | ~np.isfinite(once)):
                keys.append(key)
        return keys

    def _jackknife(self, sample: Sample) -> dict[str | None, Jackknifed]:
        blocks = self._blocks(self.sampling.indices(0, sample.rows[-1] + 1)[sample.rows])
        present, sizes = np.unique(blocks, return_counts=True)

        def without(block: int | None) -> Values:
            if self._streams:
                return _values(self._tallies[sample.subgroup, block])
            return self._score(sample.rows[blocks != block])

        left_out = [without(block) for block in present.tolist()]
        statistics = {}
        for key, value in without(None).items():
            share = (sizes / sizes.sum()).reshape(-1, *[1] * value.ndim)
            influence = (value - _stacked(key, value, left_out)) * (1 - share)
            statistics[key] = Jackknifed(value, influence - share * influence.sum(0))
        return statistics
