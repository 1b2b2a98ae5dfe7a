"""Intervals for any other metric, by scoring other choices of the rows with the metric itself."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._contracts import Scored
from torchfit._tree import concatenate, map_tensors
from torchfit.metrics._base import Rows, Tally
from torchfit.reports._design import Design
from torchfit.reports._intervals import Bootstrapped, Linearised, Sample
from torchfit.reports._means import take
from torchfit.reports._results import Array

RESAMPLES = 1000
BLOCKS = 10
_MOST_BOOTSTRAPPED = 1_000_000  # rows times classes

# By the key of a metric that returns a dict; None is the key of any other result.
Values = dict[str | None, Array]
Choice = tuple[Scored, int, Array]  # a chunk, the number of its rows, and those to score


def _array(value: Any) -> Array:
    if isinstance(value, (tuple, list)):
        return np.array([_array(item) for item in value])
    array = np.array(value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value, float)
    return array.reshape(()) if array.size == 1 else array


def _score(tally: Tally, choices: Iterable[Choice] = ()) -> Values:
    """Nothing where the metric is undefined, as an AUC is on a choice that lacks a class."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            for choice in choices:
                if len(choice[2]):
                    tally.add(Rows(take(*choice)))
            result = tally.result()
            parts: Any = result if isinstance(result, Mapping) else {None: result}
            return {key: _array(part) for key, part in parts.items()}
        except (ValueError, ZeroDivisionError, IndexError):
            return {}


def _stacked(key: str | None, value: Array, others: list[Values]) -> Array:
    found = (other.get(key) for other in others)
    return np.stack([value * np.nan if one is None or one.shape != value.shape else one for one in found])


def copied(scored: Scored) -> Scored:
    """The module or the loader may write to its tensors again."""
    output, target, weight = map_tensors(Tensor.clone, scored[1:4])
    return scored._replace(output=output, target=target, weight=weight)


def form_of(scored: Scored) -> list[Any] | None:
    """Equal for batches that can be joined, and None for one that is not plain tensors."""
    if not (isinstance(scored.output, Tensor) and isinstance(scored.target, Tensor)):
        return None
    return [None if part is None else part.shape[1:] for part in scored[1:4]]


def joined(batches: list[Scored]) -> Scored:
    if len(batches) == 1:
        return batches[0]
    heads, outputs, targets, weights, padded = map(list, zip(*batches, strict=True))
    return Scored(heads[0], concatenate(outputs), concatenate(targets), concatenate(weights), any(padded))


class Bootstrap:
    """Keeps the outputs, which are one prediction for each row, and resamples the units."""

    def __init__(self, start: Callable[[], Tally], design: Design) -> None:
        self.start, self.design = start, design
        self._chunks: list[tuple[Scored, Array]] = []

    def add(self, scored: Scored, indices: Array) -> None:
        self._chunks.append((scored, indices))

    @cached_property
    def _joined(self) -> list[tuple[Scored, int]]:
        """As few chunks as their shapes allow, since each costs a call for every resample."""
        runs = (list(run) for _, run in groupby(self._chunks, lambda chunk: form_of(chunk[0]) or object()))
        return [(joined([scored for scored, _ in run]), sum(len(rows) for _, rows in run)) for run in runs]

    @cached_property
    def _jackknife(self) -> Jackknife | None:
        """Takes over where there are too many predictions."""
        rows, classes = sum(len(indices) for _, indices in self._chunks), self._chunks[0][0].head.classes
        if rows * max(classes, 1) <= _MOST_BOOTSTRAPPED:
            return None
        jackknife = Jackknife(self.start, self.design)
        for chunk in self._chunks:
            jackknife.add(*chunk)
        return jackknife

    def _values(self, sample: Sample, draws: Array) -> Values:
        rows = np.repeat(sample.rows, draws[sample.unit])
        starts = np.cumsum([0, *(size for _, size in self._joined)])
        chunks = zip(self._joined, np.split(rows, np.searchsorted(rows, starts[1:-1])), starts, strict=False)
        return _score(self.start(), ((*chunk, part - start) for chunk, part, start in chunks))

    def statistics(self, sample: Sample) -> dict[str | None, Any]:
        if self._jackknife is not None:
            return self._jackknife.statistics(sample)
        generator, units = np.random.default_rng(self.design.seed), sample.units
        draws = (generator.integers(units, size=units) for _ in range(RESAMPLES))
        resampled = [self._values(sample, np.bincount(draw, minlength=units)) for draw in draws]
        values = self._values(sample, np.ones(units, int))
        return {key: Bootstrapped(value, _stacked(key, value, resampled)) for key, value in values.items()}


class _Blocks:
    """One sample's units dealt into blocks, with a tally that leaves out each block and one that has all."""

    def __init__(self, start: Callable[[], Tally], seed: Any) -> None:
        self.generator = np.random.default_rng(seed)
        self.block_of_unit: dict[int, int] = {}
        self.tallies = [start() for _ in range(BLOCKS + 1)]
        self.waiting: list[list[Choice]] = [[] for _ in self.tallies]

    def add(self, scored: Scored, units: Array, chosen: Array, streams: bool) -> None:
        known = self.block_of_unit
        for unit in units[chosen].tolist():
            if unit not in known:
                known[unit] = len(known) if len(known) < BLOCKS else int(self.generator.integers(BLOCKS))
        blocks = np.array([known[unit] for unit in units[chosen].tolist()])
        for block, tally in enumerate(self.tallies):
            choice = scored, len(units), chosen[blocks != block]
            if not streams:
                self.waiting[block].append(choice)
            elif len(choice[2]):
                tally.add(Rows(take(*choice)))


class Jackknife:
    """For predictions that are too many to keep or to score a thousand times, such as tokens and pixels."""

    def __init__(self, start: Callable[[], Tally], design: Design) -> None:
        self.start, self.design = start, design
        self.streams: bool | None = None
        self._blocks: dict[int | None, _Blocks] = {}

    @torch.no_grad()
    def add(self, scored: Scored, indices: Array) -> None:
        if self.streams is None:
            probe = self.start()
            probe.add(Rows(scored))
            self.streams = probe.running
        # A metric that keeps every row itself is scored at the end, on one shared copy of them.
        scored = scored if self.streams else copied(scored)
        chosen: dict[int | None, Array] = {None: np.arange(len(indices))}
        if self.design.subgroups is not None:
            codes = self.design.subgroups[indices]
            chosen |= {code: np.flatnonzero(codes == code) for code in np.unique(codes).tolist()}
        for code, rows in chosen.items():
            if code not in self._blocks:
                self._blocks[code] = _Blocks(self.start, self.design.seed)
            self._blocks[code].add(scored, self.design.units(indices), rows, self.streams)

    def statistics(self, sample: Sample) -> dict[str | None, Any]:
        blocks = self._blocks[sample.subgroup]
        shares = np.bincount(list(blocks.block_of_unit.values())) / len(blocks.block_of_unit)
        *left_out, values = (
            _score(blocks.tallies[block]) if self.streams else _score(self.start(), blocks.waiting[block])
            for block in ([*range(len(shares))] if len(shares) > 1 else [BLOCKS]) + [BLOCKS]
        )
        statistics = {}
        for key, value in values.items():
            share = shares.reshape(-1, *[1] * value.ndim)
            influence = (value - _stacked(key, value, left_out)) * (1 - share)
            statistics[key] = Linearised(value, influence - share * influence.sum(0))
        return statistics
