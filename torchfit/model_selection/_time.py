"""Validation for rows in time order, which must come after the rows that train."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchfit.model_selection._split import codes_of, nearest_cut

Fold = tuple[np.ndarray, np.ndarray]


class Timeline(NamedTuple):
    """When each row happened. Rows of one moment stay together."""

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
        first_held = nearest_cut(sizes, 1 - share, 1 + self.gap, len(sizes) - 1)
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
