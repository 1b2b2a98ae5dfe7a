"""Dividing rows into disjoint parts: at random by class and group, or by time."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from torchfit._data.frames import check_labels_beside
from torchfit.errors import check_count, unknown_name
from torchfit.model_selection._raw_rows import column_or_itself, labels_of, picked, rows_to_split
from torchfit.model_selection._rows import are_classes, one_per_row
from torchfit.model_selection._time_order import cut_by_time, read_times

Fold = tuple[np.ndarray, np.ndarray]


def split(
    x: Any,
    y: Any = None,
    fractions: Sequence[float] = (0.8, 0.1, 0.1),
    stratify: Any = "auto",
    groups: Any = None,
    seed: int | None = 0,
    *,
    shuffle: bool = True,
    time: Any = None,
    gap: int = 0,
) -> tuple[Any, ...]:
    """Divide arrays or a Dataset into disjoint Datasets, at random or by time, without copying the data.

    Args:
        x, y: Arrays as `fit` takes them, or a Dataset and no `y`. A data frame may also hold text and
            missing values, and `stratify`, `groups` and `time` may name its columns.
        fractions: Each part's share of the rows. They sum to 1.
        stratify: Whether each part gets its share of each class. "auto" does so where the targets look like
            class labels. An array gives the value to stratify by for each row.
        groups: A value for each row. Rows with the same value stay in one part.
        seed: The same seed gives the same parts. No global random state is read or changed.
        shuffle: False keeps time order, so that the last part holds the latest rows. That is the order of
            the rows, unless dates index them or make the `groups`.
        time: Each row's time, which turns `shuffle` off. Rows with the same time stay in one part.
        gap: How many points in time, or else rows, to leave out at the end of each part but the last.

    Returns:
        One Dataset per fraction. Its `.indices` are its rows' numbers in `x`. If `x` is a data frame, its
        `.x` and `.y` are those rows of `x` and `y`.
    """
    _check_fractions(fractions)
    check_count("seed", seed, minimum=0)
    check_count("gap", gap, minimum=0)
    if not (isinstance(stratify, str) and stratify == "auto"):
        stratify = column_or_itself(x, stratify, "stratify")
    groups, time = column_or_itself(x, groups, "groups"), column_or_itself(x, time, "time")
    check_labels_beside(x, y, stratify=stratify, groups=groups, time=time)
    dataset = rows_to_split(x, y)
    rows = len(dataset)
    groups = None if groups is None else one_per_row(groups, "groups", rows)
    if time is not None or not shuffle:
        if not (stratify is None or stratify is False or (isinstance(stratify, str) and stratify == "auto")):
            raise ValueError("Parts in time order cannot be stratified. Leave `stratify` out.")
        parts = cut_by_time(rows, fractions, read_times(time, (x, y), groups, rows), groups, gap or 0)
        return tuple(picked(dataset, part) for part in parts)
    if gap:
        raise ValueError("`gap` needs time order. Pass shuffle=False, or each row's `time`.")
    labels = _labels_to_stratify_by(stratify, dataset)
    if labels is not None:
        check_class_sizes(labels, groups, len(fractions), "parts", "pass stratify=False")
    return tuple(picked(dataset, part) for part in deal(rows, fractions, labels, groups, seed))


def _check_fractions(fractions: Any) -> None:
    shares = list(fractions) if np.iterable(fractions) else []
    are_shares = all(isinstance(share, numbers.Real) and 0 < float(share) < 1 for share in shares)
    if len(shares) < 2 or not are_shares:
        raise ValueError(f"`fractions` must be two or more numbers between 0 and 1, but is {fractions!r}.")
    if not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise ValueError(f"`fractions` must sum to 1, but {fractions!r} sum to {sum(shares):g}.")


def _labels_to_stratify_by(stratify: Any, dataset: Any) -> np.ndarray | None:
    if isinstance(stratify, str):
        if stratify != "auto":
            raise unknown_name("`stratify`", stratify, ["auto", "True", "False", "an array"])
        labels = labels_of(dataset)
        return labels if are_classes(labels) else None
    if stratify is None or stratify is False:
        return None
    if stratify is not True:
        return one_per_row(stratify, "stratify", len(dataset))
    if (labels := labels_of(dataset)) is None:
        raise ValueError(
            "`stratify=True` needs one label per row, but the targets are missing or hold several values. "
            "Pass the value to stratify by as an array, or stratify=False."
        )
    return labels


def check_class_sizes(
    labels: np.ndarray, groups: np.ndarray | None, count: int, parts: str, fix: str
) -> None:
    """Refuse a class that cannot appear in each of `count` parts."""
    classes, codes = np.unique(labels, return_inverse=True)
    unit = "row"
    if groups is not None:  # Count each class once in each group that has it.
        codes = np.unique(codes_of(groups) * len(classes) + codes) % len(classes)
        unit = "group"
    sizes = np.bincount(codes)
    if sizes.min() < count:
        size = f"{sizes.min()} {unit}s" if sizes.min() > 1 else f"1 {unit}"
        raise ValueError(
            f"Class {classes.tolist()[sizes.argmin()]!r} is too small to stratify: it has {size} for "
            f"{count} {parts}. Merge or drop rare classes, or {fix}."
        )


def codes_of(values: np.ndarray) -> np.ndarray:
    """Each value's position among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]


def _nearest_cut(sizes: np.ndarray, share: float, lowest: int, highest: int) -> int:
    """How many of the leading groups come nearest to `share` of the rows, within the given bounds."""
    nearest = int(np.abs(sizes.cumsum() - share * sizes.sum()).argmin()) + 1
    return min(max(nearest, lowest), highest)


def deal(
    rows: int,
    fractions: Sequence[float],
    labels: np.ndarray | None,
    groups: np.ndarray | None,
    seed: int | None,
) -> list[np.ndarray]:
    """The row numbers of each part. scikit-learn has no splitter for fractions, classes and groups at once.

    The groups are lined up at random with each class spread evenly along the line, so that any stretch of it
    holds its share of each class. The line is then cut between groups. Without `groups`, each row is one.
    """
    group_of = np.arange(rows) if groups is None else codes_of(groups)
    sizes = np.bincount(group_of)
    if len(sizes) < len(fractions):
        unit = "rows" if groups is None else "groups"
        raise ValueError(f"{len(fractions)} parts need as many {unit}, but there are only {len(sizes)}.")
    strata = np.zeros_like(sizes) if labels is None else _rarest_classes(labels, group_of)
    line = _line_up(sizes, strata, np.random.default_rng(seed))
    cuts = [0]
    for number, share in enumerate(np.cumsum(fractions)[:-1], 1):
        later_parts = len(fractions) - number  # Each part needs at least one group.
        cuts.append(_nearest_cut(sizes[line], share, cuts[-1] + 1, len(line) - later_parts))
    rows_in_line = line if groups is None else np.argsort(np.argsort(line)[group_of], kind="stable")
    return np.split(rows_in_line, [sizes[line[:cut]].sum() for cut in cuts[1:]])


def _rarest_classes(labels: np.ndarray, group_of: np.ndarray) -> np.ndarray:
    """For each group the rarest class among its rows, as that class's rank by size."""
    codes = codes_of(labels)
    ranks = np.argsort(np.argsort(np.bincount(codes), kind="stable"))
    rarest = np.full(group_of.max() + 1, len(ranks))
    np.minimum.at(rarest, group_of, ranks[codes])
    return rarest


def _line_up(sizes: np.ndarray, strata: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An order of the groups, in which those of each stratum are spaced evenly between 0 and 1."""
    shuffled = random.permutation(len(sizes))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    places = np.empty(len(sizes))
    for members in np.split(by_stratum, np.flatnonzero(np.diff(strata[by_stratum])) + 1):
        own = sizes[members]
        places[members] = (own.cumsum() - random.random() * own) / own.sum()
        places[members[0]] = 0  # The first part trains, so it must see every class.
    return shuffled[np.argsort(places[shuffled], kind="stable")]


class Timeline(NamedTuple):
    """When each row happened, so that validation can follow training. Rows of one moment stay together."""

    moments: np.ndarray | None  # None if the rows have an order in time, but it is unknown
    gap: int = 0  # how many moments are left out between training and validation

    def of(self, rows: np.ndarray) -> Timeline:
        return self if self.moments is None else self._replace(moments=self.moments[rows])

    def sorts_classes(self, labels: np.ndarray | None) -> bool:
        """Whether the classes come one after another, so that a cut by time could take a whole class."""
        if labels is None or self.moments is None:
            return False
        labels = labels[np.argsort(self.moments, kind="stable")]
        changes = int(np.count_nonzero(labels[1:] != labels[:-1]))
        return 0 < changes < len(np.unique(labels))

    def cut(self, share: float) -> list[np.ndarray]:
        """The numbers of the earlier rows, and those of the latest `share`."""
        if self.moments is None:
            raise ValueError(
                "The folds of `cv` move forward in time, so validation must take the latest training rows, "
                "but their order is unknown. Sort the rows by time, or pass each row's time as `groups`."
            )
        _, rank, sizes = np.unique(self.moments, return_inverse=True, return_counts=True)
        if len(sizes) < 2 + self.gap:
            raise ValueError(
                f"Training and validation need {2 + self.gap} points in time, but there are only "
                f"{len(sizes)}. Use fewer folds or a smaller gap."
            )
        first_held = _nearest_cut(sizes, 1 - share, 1 + self.gap, len(sizes) - 1)
        return [np.flatnonzero(rank < first_held - self.gap), np.flatnonzero(rank >= first_held)]


def timeline_of(folds: Sequence[Fold], rows: int, groups: np.ndarray | None, gap: int) -> Timeline | None:
    """The order of time, if every fold trains on the past and scores the future.

    Splitters do not say whether they follow time, so each likely order is tried against the folds.
    """
    clocks = [np.arange(rows)]
    if groups is not None:
        codes = codes_of(groups)
        last_rows = np.zeros(codes.max() + 1, int)
        np.maximum.at(last_rows, codes, np.arange(rows))
        clocks = [codes, last_rows[codes]]  # Groups are in order either by value, as dates are, or by row.
    for moments in [*clocks, *(-clock for clock in clocks)]:  # The newest rows may come first.
        if all(moments[train].max() < moments[test].min() for train, test in folds):
            return Timeline(moments, gap)
    return Timeline(None) if _moves_forward(folds) or _moves_forward(folds[::-1]) else None


def _moves_forward(folds: Sequence[Fold]) -> bool:
    """Whether each fold trains on rows that the one before it scored, and never the other way round."""
    return len(folds) > 1 and all(
        np.isin(test, next_train).any() and not np.isin(next_test, train).any()
        for (train, test), (next_train, next_test) in pairwise(folds)
    )
