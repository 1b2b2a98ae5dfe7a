"""Validation for rows in time order, which must come after the rows that train."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Fold = tuple[np.ndarray, np.ndarray]


class Timeline(NamedTuple):
    """When each row happened. Rows of one moment stay together."""

    moments: np.ndarray | None  # None if the rows have an order, but nothing tells which
    gap: int = 0  # how many moments neither train nor validate

    def of(self, rows: np.ndarray) -> Timeline:
        return self if self.moments is None else self._replace(moments=self.moments[rows])

    def sorts(self, labels: np.ndarray | None) -> bool:
        """Whether each class comes in one run. The latest rows would then leave training without a class."""
        if labels is None or self.moments is None:
            return False
        labels = labels[np.argsort(self.moments, kind="stable")]
        return 0 < int(np.count_nonzero(labels[1:] != labels[:-1])) < len(np.unique(labels))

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
        nearest = int(np.abs(sizes.cumsum() - (1 - share) * len(rank)).argmin()) + 1
        first_held = min(max(nearest, 1 + self.gap), len(sizes) - 1)
        return [np.flatnonzero(rank < first_held - self.gap), np.flatnonzero(rank >= first_held)]


def timeline_of(folds: Sequence[Fold], rows: int, groups: np.ndarray | None, gap: int) -> Timeline | None:
    """The order of time, if every fold trains on the past and scores the future."""
    clocks = [np.arange(rows)]
    if groups is not None:
        codes = np.unique(groups, return_inverse=True)[1]
        last_rows = np.zeros(codes.max() + 1, int)
        np.maximum.at(last_rows, codes, np.arange(rows))
        clocks = [codes, last_rows[codes]]  # Groups may be dates. If they are mere names, their rows tell.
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
