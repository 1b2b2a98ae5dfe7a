"""What every metric is to the tracker: a `Scorer`, which starts a fresh `Tally` for each pass."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfit._base.contracts import Direction, ScoredOutput
from torchfit._base.devices import HOST, is_host, widest_float
from torchfit._base.labels import guard_labels
from torchfit._base.output_format import (
    ONE_OF_SEVERAL,
    OutputFormat,
    align,
    is_counted,
    main_tensor,
    probabilities,
    settle,
    spread_weight,
)
from torchfit.losses._criterion import Array, without_padding

_Result = TypeVar("_Result")


class AlignedRows:
    """One or more batches, prepared once for all the metrics that read an output in the same format."""

    prediction: Tensor  # on the format's scale, with any class axis last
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
        self.prediction = prediction
        self.target, self.counted = without_padding(format, target, scored.padded)

    @cached_property
    def weight(self) -> Tensor:
        """One weight per position: the prediction's shape without any class axis."""
        prediction = self.prediction
        shape = prediction.shape[:-1] if self.format.encoding in ("sparse", "one_hot") else prediction.shape
        dtype = widest_float(prediction)
        if self.scored.weight is not None:
            weight = spread_weight(self.scored.weight, shape).to(dtype)
        else:  # Without float64 it counts in integers, since float32 stops counting at 16 million.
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
    """The target as class indices or as one-hot rows, whichever `format` reads, and where it counts."""
    given = format.for_target(main_tensor(output).ndim, target)
    if given is format:
        return target, None
    target = align(given, output, guard_labels(given, target)[0])[1]
    if given.encoding == "one_hot":
        return target.argmax(format.axis), None
    counted = is_counted(given, target)
    return F.one_hot(target * counted, format.classes).movedim(-1, format.axis or -1), counted


def read_as(format: OutputFormat, scored: ScoredOutput, weighted: bool) -> AlignedRows:
    """Convert `scored` from the loss's format to the `format` of a metric."""
    base, output, target, weight, padded = scored
    if format == base and (weighted or weight is None):
        return AlignedRows(scored)
    weight = weight if weighted else None
    counted = None
    if format.task in ONE_OF_SEVERAL and format.encoding in ("sparse", "one_hot"):
        target, counted = _in_form(format, output, target)
    if format.classifies and format != base:  # the loss has not checked these labels
        target, padded = guard_labels(format, target)
    # A metric such as "mse" must compare a classifier's targets with its probabilities, not with its logits.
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
    """The format that turns the output into probabilities of the target's shape, if the loss does that."""
    if base.encoding is None and base.squashed and getattr(target, "shape", ()) == main_tensor(output).shape:
        return settle(base._replace(encoding="classes"), output, target)
    return base if base.encoding in ("binary", "one_hot") else None


class RowMean(NamedTuple):
    """A metric that is the sum of each row's total over the sum of each row's size."""

    terms: Callable[[AlignedRows], tuple[Array, Array]]  # gives the totals and the sizes
    is_share: bool = False  # whether it lies between 0 and 1
    then: Literal["root", "negate", "exp"] | None = None  # what is done to the mean


# A `CountRatio` counts binary labels as classes: 2n means that label n is off, and 2n + 1 that it is on.
POSITIVE_CLASSES = slice(1, None, 2)
ALL_CLASSES = slice(None)


class CountRatio(NamedTuple):
    """A metric that is hits / (hits + false positives + false negatives), with a factor for each error."""

    false_positives: float
    false_negatives: float
    classes: slice | list[int] = ALL_CLASSES
    average: str | None = None


class RocArea(NamedTuple):
    """The area under the ROC curve: of all columns pooled, or else the mean of each column's own."""

    pooled: bool


class PlainR2:
    """R² without weights or adjustment, averaged over the columns."""


# The kinds of statistic whose confidence interval a report can compute without resampling.
PerRowForm = RowMean | CountRatio | RocArea | PlainR2


class Tally(ABC):
    """One metric's state over one pass."""

    # Whether `result` is cheap enough to log after each batch. If not, it waits for the end of the pass.
    running: bool = True
    is_trial = False  # It only looks for mistakes in the first batch, and its result is not read.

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

    def per_row(self, first: AlignedRows) -> PerRowForm | None:
        """How single rows make up the result, given the `first` of them. With None, a report resamples."""
        return None


class BuiltInTally(Tally):
    """The tally of one of our own metrics, whose attributes are the user's arguments."""

    def __init__(self, metric: Any, format: OutputFormat, device: torch.device) -> None:
        self.metric, self.format, self.device = metric, format, device

    def check_columns(self, before: int, now: int) -> None:
        if before != now:
            raise ValueError(
                f"The metric {self.metric.name!r} scores each column of the output, but one batch has "
                f"{before} and another has {now}. For one value per time step, give the output a last axis "
                "of length 1."
            )


def on_device_or_host(attempt: Callable[[torch.device], _Result], device: torch.device) -> _Result:
    """Try the user's metric on `device`, and on the host if it fails there, as NumPy code does."""
    if not is_host(device):
        with suppress(Exception):  # If the device is not to blame, the host raises the error again.
            return attempt(device)
    return attempt(HOST)


class ObjectTally(Tally):
    """Feeds a copy of the user's metric object, on the model's device if it works there."""

    def __init__(self, metric: Any, device: torch.device) -> None:
        self.metric, self.device = metric, device
        self.is_placed = is_host(device)

    @abstractmethod
    def move(self, metric: Any, device: torch.device) -> None: ...

    @abstractmethod
    def update(self, metric: Any, batch: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def compute(self, metric: Any) -> Any: ...

    def feed(self, *batch: Any) -> None:
        if not self.is_placed:
            self.device = on_device_or_host(partial(self._try, batch), self.device)
            self.move(self.metric, self.device)
            self.is_placed = True
        self.update(self.metric, batch)

    def _try(self, batch: tuple[Any, ...], device: torch.device) -> torch.device:
        if not is_host(device):
            trial = copy.deepcopy(self.metric)  # An update that fails halfway would spoil the state.
            self.move(trial, device)
            self.update(trial, batch)
            with suppress(ValueError):  # One batch may be too few rows for a result.
                self.compute(trial)
        return device

    def result(self) -> Any:
        return self.compute(self.metric)


class Scorer(ABC):
    """A metric as the tracker sees it. It holds no state of a pass, so passes never share any."""

    name: str
    direction: Direction | None = None
    format: OutputFormat = OutputFormat()
    # Whether the result is the same however the rows are batched.
    rowwise: bool = True

    @abstractmethod
    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        """An empty tally for an output that is read in `format`."""
