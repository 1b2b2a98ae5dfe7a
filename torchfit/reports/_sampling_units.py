"""Which row of the user's data set each row of a pass is, and its group and subgroup."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from torchfit._base.replicas import replicas
from torchfit._data import open_source
from torchfit._data.frames import check_labels_beside
from torchfit.errors import check_count
from torchfit.losses._criterion import Array
from torchfit.reports._intervals import Sample


def _encoded(argument: str, values: Any) -> tuple[list[str], Array]:
    """The distinct values as text, and the number of each row's value among them."""
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.ndim == 0 or array.size != len(array):
        found = f"has shape {list(array.shape)}" if array.ndim else f"is a lone {type(values).__name__}"
        raise ValueError(f"`{argument}` must hold one value for each row, but {found}.")
    comparable = array.astype(str) if array.dtype == object else array
    _, firsts, codes = np.unique(comparable.ravel(), return_index=True, return_inverse=True)
    # The names come from the original values: NumPy turns [1, NaN] into floats, and ["a", NaN] into text.
    values = values.to_list() if hasattr(values, "to_list") else values
    distinct = (np.asarray(values, object) if isinstance(values, list) else array).ravel()[firsts]
    for row, value in zip(firsts, distinct, strict=True):
        is_missing = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")
        if is_missing and argument == "groups":
            raise ValueError(f"`groups` has no value in row {row}. Give every row one.")
    return [str(value) for value in distinct], codes


class SamplingUnits:
    """The data and the settings that a report, or both halves of a comparison, are made with."""

    def __init__(self, x: Any, y: Any, groups: Any, by: Any, confidence: float, seed: int) -> None:
        if not (isinstance(confidence, (float, np.floating)) and 0 < confidence < 1):
            raise ValueError(f"`confidence` must lie between 0 and 1, as 0.95 does, but is {confidence!r}.")
        check_count("seed", seed, minimum=0)
        check_labels_beside(x, y, groups=groups, by=by)
        self.y = y
        self.confidence = float(confidence)
        # For seed=None one is drawn here, so that both models and all processes get the same resamples.
        self.seed = replicas().from_first("the seed", lambda: np.random.SeedSequence(seed))
        self.groups = None if groups is None else _encoded("groups", groups)[1]
        self.subgroups: Array | None
        self.subgroup_names, self.subgroups = ([], None) if by is None else _encoded("by", by)
        source = open_source(x, y, training=True)
        self.x, self._indices = source.repeatable(x)
        is_traceable = self._indices is not None or source.by_number() is not None
        self._size = source.dataset_rows if is_traceable else None
        if self._size is not None:
            self._check_lengths(self._size)

    def _check_lengths(self, rows: int, *, so_far: bool = False) -> None:
        for argument, values in (("groups", self.groups), ("by", self.subgroups)):
            if values is not None and (len(values) < rows if so_far else len(values) != rows):
                size = f"at least {rows}" if so_far else rows
                raise ValueError(
                    f"`{argument}` has {len(values)} values, but the data set has {size} rows. Give one "
                    "value for each row of the data set, in its order: for a part of a split, "
                    f"{argument}[part.indices]."
                )

    def indices(self, start: int, stop: int) -> Array:
        """Where the rows from `start` to `stop` of the pass lie in the data set."""
        if self._indices is None:
            self._check_lengths(stop, so_far=True)
            return np.arange(start, stop)
        if stop > len(self._indices):
            raise _untraceable(stop, len(self._indices))
        return self._indices[start:stop]

    def units(self, indices: Array) -> Array:
        """The unit of each row: its group, or else its index, so that a row picked twice is one unit."""
        return indices if self.groups is None else self.groups[indices]

    def samples(self, rows: int, positional: bool) -> tuple[Sample, dict[str, Sample]]:
        """The whole pass, and each subgroup that it holds."""
        if self._indices is not None and rows != len(self._indices):
            raise _untraceable(rows, len(self._indices))
        self._check_lengths(rows if self._size is None else self._size)
        indices = self.indices(0, rows)
        settings = self.units(indices), self.confidence, positional
        whole = Sample(np.arange(rows), *settings)
        if self.groups is not None and whole.units < 2:
            raise ValueError("`groups` puts all rows in one group, but an interval needs at least two.")
        members = self.members(indices).items()
        return whole, {self.subgroup_names[code]: Sample(part, *settings, code) for code, part in members}

    def members(self, indices: Array) -> dict[int, Array]:
        """For each subgroup among these rows, their positions in `indices`."""
        if self.subgroups is None:
            return {}
        codes = self.subgroups[indices]
        parts = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        return {code: part for code, part in enumerate(parts) if len(part)}


def _untraceable(rows: int, picked: int) -> ValueError:
    return ValueError(
        f"The DataLoader picks {picked} rows, but its batches hold {rows}, so they cannot be traced to the "
        "data set. Pass iter(loader), whose rows are numbered as they come."
    )
