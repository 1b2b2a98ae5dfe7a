"""Metrics with Keras's interface. Each is a Scorer inside a Model, and keeps its own state outside one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfit._base.contracts import ScoredOutput
from torchfit._base.devices import widest_float
from torchfit._base.output_format import (
    Encoding,
    OutputFormat,
    align_for_function,
    is_counted,
    same_rows,
    settle,
    spread_weight,
)
from torchfit.losses._arguments import as_tensor, read_alone, snake_case, stated_format
from torchfit.metrics._base import AlignedRows, BuiltInTally, Scorer, Tally
from torchfit.metrics._counts import ClassScores
from torchfit.metrics._keras_style import KerasStyleScorer


class Metric(Scorer):
    """Base class for a metric in Keras's style: define `update_state`, `result` and `reset_state`."""

    rowwise = False

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        self.name = name or snake_case(type(self).__name__)
        self.dtype = dtype

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update_state(self, y_true, y_pred).")

    def result(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define result(self).")

    def reset_state(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define reset_state(self).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.update_state(*args, **kwargs)
        return self.result()

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        return KerasStyleScorer(self).start(format, device)


def _compensated_sum(total: Any, addend: Any, lost: Any) -> tuple[Any, Any]:
    """Kahan's summation: the new total, and what its rounding has lost, for the next call to make up."""
    if not isinstance(addend, Tensor) and not isinstance(total, Tensor):
        return total + addend, lost
    addend = addend + lost
    new = total + addend
    return new, (addend - (new - total)).nan_to_num(0, 0, 0)


class Sum(Metric):
    """The weighted sum of any values. It never waits for the device, so it suits a custom step."""

    total: Any = 0.0
    count: Any = 0
    _lost: Any = (0.0, 0.0)  # what rounding has taken from each of the two, on a device without float64

    def update_state(self, values: Any, sample_weight: Any = None) -> None:
        values = torch.atleast_1d(as_tensor(values).detach())
        values = values.to(widest_float(values))
        count: Tensor | int = values.numel()
        if sample_weight is not None:
            weight = as_tensor(sample_weight, values.device).detach().to(values.dtype)
            weight = spread_weight(weight, values.shape).expand_as(values)
            values = values * weight
            count = weight.sum()
        if values.dtype is torch.float64:
            self.total = self.total + values.sum()
            self.count = self.count + count
        else:
            self.total, lost_total = _compensated_sum(self.total, values.sum(), self._lost[0])
            self.count, lost_count = _compensated_sum(self.count, count, self._lost[1])
            self._lost = lost_total, lost_count

    def result(self) -> Tensor:
        return as_tensor(self.total)

    def reset_state(self) -> None:
        self.total, self.count, self._lost = 0.0, 0, Sum._lost

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        if type(self).update_state is Sum.update_state:
            raise TypeError(
                f"{type(self).__name__} adds up the values that a custom step gives it, so `metrics` cannot "
                "hold it. Pass a function of (y_true, y_pred) instead."
            )
        return super().start(format, device)

    def state_dict(self) -> dict[str, Any]:
        return {"total": float(self.total), "count": float(self.count), "lost": [*map(float, self._lost)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self.count = state["total"], state["count"]
        self._lost = state.get("lost", Sum._lost)  # Release 0.1.0 did not save it.


class Mean(Sum):
    """The weighted mean of any values, and 0 before the first."""

    def result(self) -> Tensor:
        return super().result() / (self.count + (self.count == 0))  # An `if` would wait for the device.


class MeanMetricWrapper(Mean):
    """The mean of `fn(y_true, y_pred, **kwargs)`."""

    def __init__(
        self, fn: Callable[..., Any], name: str | None = None, dtype: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(name, dtype)
        self.fn, self.kwargs = fn, kwargs

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        y_pred = as_tensor(y_pred)
        y_true = align_for_function(y_pred, as_tensor(y_true, y_pred.device))
        values = as_tensor(self.fn(y_true, y_pred, **self.kwargs))
        super().update_state(values if values.ndim else values.expand(len(y_pred)), sample_weight)


class TallyMetric(Metric):
    """A built-in metric: a kind of tally, and the arguments that it reads."""

    tally: ClassVar[type[BuiltInTally]]
    encoding: ClassVar[Encoding]
    required: ClassVar[list[str]]  # the arguments without a default
    scaled: ClassVar[bool]  # it compares with a threshold, so it must know logits from probabilities
    margins: ClassVar[bool] = False  # it reads the output as it is, whatever the loss makes of it
    _own: BuiltInTally | None = None  # the tally of the calls made outside a Model

    if TYPE_CHECKING:  # `define` gives each subclass its own

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    @property
    def rowwise(self) -> bool:  # type: ignore[override]
        """False for a subclass with its own `update_state` or `result`, which a Model must then call."""
        return (type(self).update_state, type(self).result) == (TallyMetric.update_state, TallyMetric.result)

    @property
    def format(self) -> OutputFormat:  # type: ignore[override]
        format = stated_format(self, self.encoding) if self.rowwise else OutputFormat()
        return format._replace(scale="probabilities") if self.margins else format

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        return self.tally(self, format, device) if self.rowwise else super().start(format, device)

    def _read(self, y_true: Any, y_pred: Any, sample_weight: Any) -> ScoredOutput:
        y_true, y_pred = as_tensor(y_true), as_tensor(y_pred)
        stated = stated_format(self, self.encoding)
        if self._own is None:
            format = settle(stated, y_pred, y_true)
        else:
            format = self._own.format._replace(scale=stated.scale)
        cut = getattr(self, "thresholds", getattr(self, "threshold", None))
        on_logits = isinstance(cut, (int, float)) and cut == 0
        by_argmax = issubclass(self.tally, ClassScores) and format.encoding != "binary"
        if not by_argmax:  # Each element is scored alone, so a later row may hold several labels.
            format = format._replace(rule=None)
        by_rank = cut is None and (by_argmax or getattr(self, "top_k", None))
        needs_probabilities = self.scaled and not on_logits and not by_rank
        return read_alone(format, y_true, y_pred, sample_weight, needs_probabilities)

    @torch.no_grad()
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        scored = self._read(y_true, y_pred, sample_weight)
        if self._own is None:
            self._own = self.tally(self, scored.format, scored.output.device)
        elif self._own.device != scored.output.device:
            self.load_state_dict(self.state_dict(), scored.output.device)
        self._own.add(AlignedRows(scored))

    def result(self) -> Tensor:
        return as_tensor(0.0 if self._own is None else self._own.result())

    def reset_state(self) -> None:
        self._own = None

    def state_dict(self) -> dict[str, Any]:
        # "head" is the name of an output's format in saved files.
        return {} if self._own is None else {"head": tuple(self._own.format), "tally": self._own.state_dict()}

    def load_state_dict(self, state: dict[str, Any], device: torch.device | str = "cpu") -> None:
        self._own = None
        if state:
            self._own = self.tally(self, OutputFormat(*state["head"]), torch.device(device))
            self._own.absorb(state["tally"])

    def merge_state(self, metrics: Iterable[TallyMetric]) -> None:
        """Add the rows that other metrics of this kind have seen."""
        for other in metrics:
            if self._own is None:
                self.load_state_dict(other.state_dict())
            elif other._own is not None:
                self._own.absorb(other._own.state_dict())


class EqualityMetric(TallyMetric):
    """On its own it compares labels, as in Keras. A Model hands it scores, where equality would give 0."""

    def _read(self, y_true: Any, y_pred: Any, sample_weight: Any) -> ScoredOutput:
        return read_alone(OutputFormat("values"), y_true, y_pred, sample_weight, scaled=False)


class OverlapMetric(TallyMetric):
    """On its own it also takes predicted labels, as in Keras."""

    num_classes: int
    sparse_y_pred: bool

    def _read(self, y_true: Any, y_pred: Any, sample_weight: Any) -> ScoredOutput:
        target, prediction = as_tensor(y_true), as_tensor(y_pred)
        format = stated_format(self, self.encoding)
        sparse = getattr(self, "sparse_y_true", False)
        if self.sparse_y_pred and (not sparse or same_rows(target.shape, prediction.shape)):
            labels = prediction.long()
            if sparse:  # what is predicted for an ignored position need not be a class
                labels = labels * is_counted(format, target.to(labels.device)).reshape(labels.shape)
            if (prediction != prediction.long()).any() or ((labels < 0) | (labels >= self.num_classes)).any():
                raise ValueError(
                    f"With `sparse_y_pred=True`, `y_pred` must hold labels from 0 to {self.num_classes - 1}. "
                    "Pass one score per class instead, or use BinaryIoU for probabilities."
                )
            axis = -1 if sparse or format.axis is None else format.axis
            prediction = F.one_hot(labels, self.num_classes).movedim(-1, axis)
            format = format._replace(axis=axis)
        format = format._replace(encoding="sparse" if sparse else "one_hot")
        return read_alone(format, target, prediction, sample_weight, scaled=False)
