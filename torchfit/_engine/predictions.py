"""The sink of `predict`: outputs as NumPy, one result per sample, in the output's structure."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from torchfit._base.contracts import Logs, StepOutput
from torchfit._base.tree import children_of, map_leaves, rebuilt_with, to_numpy


class _Samples(list[Any]):
    """One batch's results, known to be one for each sample."""


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return to_numpy(leaf)  # a copy, since it may be the module's own buffer or a view of the user's data
    return _Samples(map(to_numpy, unpack_sequence(leaf))) if isinstance(leaf, PackedSequence) else leaf


class Predictions:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.outputs: list[Any] = []
        self.sizes: list[int] = []

    def add(self, output: StepOutput) -> None:
        self.outputs.append(map_leaves(_on_host, output.output))
        self.sizes.append(output.rows)

    def running(self) -> Logs:
        return {"outputs": self.outputs[-1]}

    def result(self) -> Logs:
        return {}

    def joined(self, row_order: np.ndarray | None) -> Any:
        return _join(self.outputs, self.sizes, row_order)


def _join(parts: list[Any], sizes: list[int], order: np.ndarray | None) -> Any:
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _join([part[key] for part in parts], sizes, order) for key in first}
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = children_of(first) or ()
        return rebuilt_with(
            first, {name: _join([getattr(part, name) for part in parts], sizes, order) for name in names}
        )
    if isinstance(first, (tuple, list)) and not _lists_samples(parts, sizes):
        items = [_join(list(column), sizes, order) for column in zip(*parts, strict=True)]
        if hasattr(first, "_fields"):
            return type(first)(*items)
        return items if isinstance(first, list) else tuple(items)
    if isinstance(first, np.ndarray):
        parts = [
            part[np.newaxis] if part.ndim == 0 or (size == 1 and _lost_row_axis(part, parts)) else part
            for part, size in zip(parts, sizes, strict=True)
        ]
        axis = _row_axis(parts, sizes)
        if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1:
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
            return (
                joined.take(order, axis) if order is not None and joined.shape[axis] == len(order) else joined
            )
        parts = [np.moveaxis(part, axis, 0) for part in parts]
    elif not isinstance(first, (tuple, list)):
        return None if first is None else parts
    samples = [sample for part in parts for sample in part]
    return samples if order is None else [samples[row] for row in order]


def _lists_samples(parts: list[Any], sizes: list[int]) -> bool:
    """Whether each batch gave one entry per sample, as a detector does, and not several outputs."""
    if isinstance(parts[0], _Samples) or not all(isinstance(part, list) for part in parts):
        return isinstance(parts[0], _Samples)
    batches = list(zip(parts, sizes, strict=True))
    if any(len(part) != size for part, size in batches):
        return len({len(part) for part in parts}) > 1
    has_rows = (getattr(item, "shape", ())[:1] == (size,) for part, size in batches for item in part)
    return len(set(sizes)) > 1 or not all(has_rows)


def _lost_row_axis(part: np.ndarray, parts: list[np.ndarray]) -> bool:
    """Whether the module's `squeeze()` has removed the row axis from this batch of one."""
    return part.ndim < parts[0].ndim or (part.ndim == 1 and len(part) > 1 and parts[0].shape == part.shape)


def _row_axis(parts: list[np.ndarray], sizes: list[int]) -> int:
    """Axis 0, unless only axis 1 counts the rows, as in a recurrent layer's state."""
    batches = list(zip(parts, sizes, strict=True))
    fits = [all(part.shape[axis : axis + 1] == (size,) for part, size in batches) for axis in (0, 1)]
    return int(fits == [False, True])
