"""Dividing rows into parts that follow each other in time."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np

from torchfit._data.frames import library
from torchfit.errors import ignored_warnings
from torchfit.model_selection._rows import one_per_row


def read_times(time: Any, tables: Sequence[Any], groups: np.ndarray | None, rows: int) -> np.ndarray | None:
    """`time`, or else the dates that index a table or make the groups. With None, the rows are in order."""
    if time is None:
        indexes = (table.index for table in tables if library(table) == "pandas")
        time = next((one for one in indexes if type(one).__name__ in ("DatetimeIndex", "PeriodIndex")), None)
    if time is None:
        return groups if groups is not None and isinstance(groups[0], (date, np.datetime64)) else None
    times = one_per_row(time, "time", rows)
    if not isinstance(times[0], str):
        return times
    try:
        with ignored_warnings("no explicit representation of timezones"):
            times = times.astype("datetime64")
    except ValueError as error:
        raise ValueError(
            f"`time` holds text that is not in the form 2024-01-31, so its order is unknown. {error}. "
            "Parse it first, as with pandas.to_datetime."
        ) from error
    return one_per_row(times, "time", rows)  # Empty text has become a missing time.


def cut_by_time(
    rows: int, fractions: Sequence[float], times: np.ndarray | None, groups: np.ndarray | None, gap: int
) -> list[np.ndarray]:
    """The row numbers of each part, the earliest first. No cut divides a moment or a group."""
    order = np.arange(rows) if times is None else np.argsort(times, kind="stable")
    moments = order if times is None else times[order]
    starts = np.flatnonzero(np.r_[True, moments[1:] != moments[:-1]])  # of each moment, within `order`
    allowed = np.arange(len(starts))  # the moments with which a part may begin
    if groups is not None:
        codes = np.unique(groups, return_inverse=True)[1][order]
        last_places = np.zeros(codes.max() + 1, int)
        np.maximum.at(last_places, codes, np.arange(rows))
        allowed = allowed[np.maximum.accumulate(last_places[codes])[starts - 1] < starts]
    # Each part needs a moment beyond its gap, so the later parts limit how late a cut may come.
    latest = [len(starts) + gap]
    for _ in fractions[1:]:
        latest.append(allowed[allowed < latest[-1] - gap].max(initial=0))
    if latest[-1] <= gap:
        fix = "Use more rows or fewer parts" + (", or a smaller `gap`." if gap else ".")
        if groups is not None:
            fix += " Groups that overlap in time cannot be parted: leave `groups` out, or pass it as `time`."
        raise ValueError(
            f"{rows} row(s) at {len(starts)} point(s) in time cannot be cut into {len(fractions)} parts with "
            f"gap={gap}. {fix}"
        )
    parts, first = [], 0
    for share, limit in zip(np.cumsum(fractions), latest[:0:-1], strict=False):
        choices = allowed[(first + gap < allowed) & (allowed <= limit)]
        cut = choices[np.abs(starts[choices] - share * rows).argmin()]
        parts.append(order[starts[first] : starts[cut - gap]])
        first = cut
    return [*parts, order[starts[first] :]]
