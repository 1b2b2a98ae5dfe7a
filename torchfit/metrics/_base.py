"""What every metric is to the tracker: a description that starts a fresh tally for each pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchfit._contracts import Direction, Scored
from torchfit._head import Head, align, is_counted, spread_weight


def widest_float(tensor: Tensor) -> torch.dtype:
    """float64, except on Apple GPUs, which lack it."""
    return torch.float32 if tensor.is_mps else torch.float64


class Rows:
    """One or more batches in the forms that metrics read. Metrics with the same head share each form."""

    def __init__(self, scored: Scored) -> None:
        self.scored = scored
        self.head = scored.head

    @cached_property
    def _aligned(self) -> tuple[Tensor, Tensor]:
        prediction, target = align(self.head, self.scored.output, self.scored.target)
        has_class_axis = self.head.encoding in ("sparse", "one_hot")
        if self.head.axis is None or self.head.axis in (-1, prediction.ndim - 1) or not has_class_axis:
            return prediction, target
        if self.head.encoding == "one_hot":
            target = target.movedim(self.head.axis, -1)
        return prediction.movedim(self.head.axis, -1), target

    @property
    def prediction(self) -> Tensor:
        """The output on the head's scale, with any class axis last."""
        return self._aligned[0]

    @cached_property
    def counted(self) -> Tensor | None:
        """False at each padded position; None when there is no padding."""
        if self.scored.padded and self.head.encoding in ("sparse", "binary"):
            return is_counted(self.head, self._aligned[1])
        return None

    @cached_property
    def target(self) -> Tensor:
        """Labels (sparse), or a target in the prediction's shape. Padding reads as 0 and weighs nothing."""
        target = self._aligned[1]
        return target if self.counted is None else target * self.counted

    @cached_property
    def weight(self) -> Tensor:
        """One weight per position: the prediction's shape without any class axis."""
        prediction = self.prediction
        shape = prediction.shape[:-1] if self.head.encoding in ("sparse", "one_hot") else prediction.shape
        weight = prediction.new_ones((), dtype=widest_float(prediction))
        if self.scored.weight is not None:
            weight = spread_weight(self.scored.weight, shape).to(weight.dtype)
        return weight.expand(shape) if self.counted is None else weight * self.counted


class Tally(ABC):
    """One metric's state over one pass."""

    # False when `result` reads every row again, so that it waits for the end of the pass.
    running: bool = True

    @abstractmethod
    def add(self, rows: Rows) -> None: ...

    @abstractmethod
    def result(self) -> Any:
        """A number, an array, or a dict of them."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain Python values alone."""

    @abstractmethod
    def absorb(self, state: dict[str, Any]) -> None:
        """Add the rows that another tally has seen: an earlier run's, or another process's."""


class Scorer(ABC):
    """A metric as the tracker sees it. It holds no state of a pass, so passes never share any."""

    name: str
    direction: Direction | None = None
    head: Head = Head()
    # Whether the result is the same however the rows are batched.
    rowwise: bool = True

    @abstractmethod
    def start(self, head: Head, device: torch.device) -> Tally:
        """An empty tally for an output that is read as `head`."""
