"""What every metric is to the tracker: a description that starts a fresh tally for each pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfit._base.contracts import Direction, ScoredOutput
from torchfit._base.devices import widest_float
from torchfit._base.labels import guard_labels
from torchfit._base.output_format import (
    ONE_OF_SEVERAL,
    OutputFormat,
    align,
    is_counted,
    main_tensor,
    may_leave_out,
    probabilities,
    settle,
    spread_weight,
)


class AlignedRows:
    """One or more batches in the forms that metrics read. Metrics with the same head share each form."""

    prediction: Tensor  # on the head's scale, with any class axis last
    target: Tensor  # labels, or in the prediction's shape; padding reads as 0 and weighs nothing
    counted: Tensor | None = None  # False at each padded position

    def __init__(self, scored: ScoredOutput) -> None:
        self.scored = scored
        self.format = format = scored.format
        if format.encoding is None:
            return
        prediction, target = align(format, scored.output, scored.target)
        if format.axis not in (None, -1) and format.encoding in ("sparse", "one_hot"):
            prediction = prediction.movedim(format.axis, -1)
            target = target if format.encoding == "sparse" else target.movedim(format.axis, -1)
        if scored.padded and may_leave_out(format):
            self.counted = is_counted(format, target)
            target = target.where(self.counted, 0)
        self.prediction, self.target = prediction, target

    @cached_property
    def weight(self) -> Tensor:
        """One weight per position: the prediction's shape without any class axis."""
        prediction = self.prediction
        shape = prediction.shape[:-1] if self.format.encoding in ("sparse", "one_hot") else prediction.shape
        dtype = widest_float(prediction)
        if self.scored.weight is not None:
            weight = spread_weight(self.scored.weight, shape).to(dtype)
        else:  # float32 stops counting at 16 million
            weight = prediction.new_ones((), dtype=dtype if dtype is torch.float64 else torch.int32)
        return weight.expand(shape) if self.counted is None else weight * self.counted


def settle_metric(scorer: Scorer, scored: ScoredOutput) -> OutputFormat:
    """How `scorer` reads the output of which `scored` is the first batch."""
    base, output, target, _, _ = scored
    format = scorer.format.over(base)
    if base.task in ONE_OF_SEVERAL and scorer.format.encoding in ("sparse", "one_hot"):
        # It may get its targets in either form, since `read_as` converts them.
        return settle(format._replace(encoding="classes"), output, target)._replace(encoding=format.encoding)
    return settle(format, output, target)


def _in_form(format: OutputFormat, output: Any, target: Any) -> tuple[Any, Tensor | None]:
    """Class indices as one-hot rows or the reverse, if `head` reads the other form, and where they count."""
    given = format.for_target(main_tensor(output).ndim, target)
    if given is format:
        return target, None
    target = align(given, output, guard_labels(given, target)[0])[1]
    if given.encoding == "one_hot":
        return target.argmax(format.axis), None
    counted = is_counted(given, target)
    return F.one_hot(target * counted, format.classes).movedim(-1, format.axis or -1), counted


def read_as(format: OutputFormat, scored: ScoredOutput, weighted: bool) -> AlignedRows:
    """`scored`, which has the loss's head, for the metrics that read it by `head`."""
    base, output, target, weight, padded = scored
    if format == base and (weighted or weight is None):
        return AlignedRows(scored)
    weight, counted = weight if weighted else None, None
    if format.task in ONE_OF_SEVERAL and format.encoding in ("sparse", "one_hot"):
        target, counted = _in_form(format, output, target)
    if format.classifies and format != base:  # the loss has not checked these labels
        target, padded = guard_labels(format, target)
    # Element by element, a classifier's target can be compared with its probabilities alone.
    reads_elements = format.encoding == "values" or (
        format.encoding == "binary" and base.encoding == "one_hot"
    )
    if reads_elements and (classes := _as_classifier(base, output, target)) is not None:
        output, target = align(classes, output, target)
        if "probabilities" not in (base.scale, format.scale):
            output = probabilities(classes, output.to(widest_float(output)))
            format = format._replace(scale="probabilities")
        if padded and classes.encoding == "binary":
            counted = is_counted(classes, target)
    elif padded and format.encoding == "values" and format.has_masks:
        counted = is_counted(format, align(format, output, target)[1])
    if counted is not None:
        weight = counted if weight is None else counted * spread_weight(weight, counted.shape)
    return AlignedRows(ScoredOutput(format, output, target, weight, padded))


def _as_classifier(base: OutputFormat, output: Any, target: Any) -> OutputFormat | None:
    """How the loss turns the output into probabilities of the target's shape, if it is known to do so."""
    if base.encoding is None and base.squashed and getattr(target, "shape", ()) == main_tensor(output).shape:
        return settle(base._replace(encoding="classes"), output, target)
    return base if base.encoding in ("binary", "one_hot") else None


class Tally(ABC):
    """One metric's state over one pass."""

    # False when `result` reads every row again, so that it waits for the end of the pass.
    running: bool = True

    @abstractmethod
    def add(self, rows: AlignedRows) -> None: ...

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
    format: OutputFormat = OutputFormat()
    # Whether the result is the same however the rows are batched.
    rowwise: bool = True

    @abstractmethod
    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        """An empty tally for an output that is read as `head`."""
