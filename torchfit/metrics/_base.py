"""What every metric is to the tracker: a description that starts a fresh tally for each pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchfit._contracts import Direction, Scored
from torchfit._head import Head, align, check_labels, is_counted, probabilities, spread_weight


def widest_float(tensor: Tensor) -> torch.dtype:
    """float64, except on Apple GPUs, which lack it."""
    return torch.float32 if tensor.is_mps else torch.float64


class Rows:
    """One or more batches in the forms that metrics read. Metrics with the same head share each form."""

    prediction: Tensor  # on the head's scale, with any class axis last
    target: Tensor  # labels, or in the prediction's shape; padding reads as 0 and weighs nothing
    counted: Tensor | None = None  # False at each padded position

    def __init__(self, scored: Scored) -> None:
        self.scored = scored
        self.head = head = scored.head
        if head.encoding is None:
            return
        prediction, target = align(head, scored.output, scored.target)
        if head.axis not in (None, -1) and head.encoding in ("sparse", "one_hot"):
            prediction = prediction.movedim(head.axis, -1)
            target = target if head.encoding == "sparse" else target.movedim(head.axis, -1)
        if scored.padded and head.encoding in ("sparse", "binary"):
            self.counted = is_counted(head, target)
            target = target * self.counted
        self.prediction, self.target = prediction, target

    @cached_property
    def weight(self) -> Tensor:
        """One weight per position: the prediction's shape without any class axis."""
        prediction = self.prediction
        shape = prediction.shape[:-1] if self.head.encoding in ("sparse", "one_hot") else prediction.shape
        weight = prediction.new_ones((), dtype=widest_float(prediction))
        if self.scored.weight is not None:
            weight = spread_weight(self.scored.weight, shape).to(weight.dtype)
        return weight.expand(shape) if self.counted is None else weight * self.counted


def read_as(head: Head, scored: Scored, weighted: bool) -> Rows:
    """`scored`, which has the loss's head, for the metrics that read it by `head`."""
    base, output, target, weight, padded = scored
    if head == base and (weighted or weight is None):
        return Rows(scored)
    weight = weight if weighted else None
    if head.classifies and head != base:  # the loss has not checked these labels
        padded = check_labels(head, target)
    if (base.encoding, head.encoding) in (("binary", "values"), ("one_hot", "values"), ("one_hot", "binary")):
        # Element by element, a classifier's target can be compared with its probabilities alone.
        output, target = align(base, output, target)
        if "probabilities" not in (base.scale, head.scale):
            output = probabilities(base, output.to(widest_float(output)))
            head = head._replace(scale="probabilities")
        if padded and base.encoding == "binary":
            counted = is_counted(base, target)
            weight = counted if weight is None else counted * spread_weight(weight, counted.shape)
    return Rows(Scored(head, output, target, weight, padded))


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
