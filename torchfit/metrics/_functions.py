"""Functions as metrics: streamed if they score each sample, else called once on the whole pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchfit._head import PADDING, TARGET_NAMES, Head, align_for_function, is_counted, spread_weight
from torchfit._tree import concatenate, describe, map_tensors, tensors
from torchfit.losses._function import name_of
from torchfit.metrics._base import Rows, Scorer, Tally

WHOLE_PASS_BYTES = 1 << 30


class FunctionScorer(Scorer):
    rowwise = False

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.target_first = next(iter(inspect.signature(function).parameters), "") in TARGET_NAMES
        # What the first call shows about the function.
        self.streams: bool | None = None
        self.on_host = False
        self.gives_dict = False

    def call(self, output: Any, target: Any) -> Any:
        if self.on_host:
            output, target = map_tensors(Tensor.cpu, (output, target))
        return self.function(target, output) if self.target_first else self.function(output, target)

    def start(self, head: Head, device: torch.device) -> Tally:
        return FunctionTally(self, device)


class BatchMean(FunctionScorer):
    """The mean of a function's value per batch, weighted by batch size.

    It keeps nothing in memory, but the result may depend on the batch size.
    """

    def __init__(self, fn: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(fn, name or name_of(fn))
        self.streams = True


class FunctionTally(Tally):
    def __init__(self, scorer: FunctionScorer, device: torch.device) -> None:
        self.scorer, self.device = scorer, device
        self.total: Any = 0.0
        self.weight: Any = 0.0
        self.kept: list[tuple[Any, Any]] = []
        self.kept_bytes = 0
        self.turns: list[int] = []  # the batch that each kept part is of, which orders those of processes

    @property
    def running(self) -> bool:  # type: ignore[override]
        return bool(self.scorer.streams)

    def add(self, rows: Rows) -> None:
        output = rows.scored.output
        target = align_for_function(output, rows.scored.target)
        count = len(target) if isinstance(target, (Tensor, list)) else len(tensors(output)[0])
        value = None if self.scorer.streams is False else self._value(rows.head, output, target, count)
        if self.scorer.streams is None:
            self.scorer.streams = self._scores_each_row(value, output, target, count)
            self.scorer.gives_dict = isinstance(value, dict)
        if self.scorer.streams:
            self._stream(torch.as_tensor(value), rows, target, count)
        elif rows.scored.weight is not None:
            raise ValueError(f"The weighted metric {self.scorer.name!r} must return one value per sample.")
        else:
            self.kept.append(map_tensors(lambda tensor: tensor.to("cpu", copy=True), (output, target)))
            self.turns.append(len(self.turns))
            self.kept_bytes += sum(tensor.nbytes for tensor in tensors(self.kept[-1]))
            self.check_memory(1)

    def _scores_each_row(self, value: Any, output: Any, target: Any, count: int) -> bool:
        if getattr(value, "shape", ())[:1] != (count,):
            return False
        if not (isinstance(output, Tensor) and count in output.shape[1:]):
            return True
        # With as many rows as columns, only a longer batch tells a value per row from one per class.
        return len(self.scorer.call(*concatenate([(output, target)] * 2))) == 2 * count

    def _value(self, head: Head, output: Any, target: Any, count: int) -> Any:
        try:
            return self.scorer.call(output, target)
        except TypeError:
            if self.scorer.on_host or self.device.type == "cpu":
                raise
            self.scorer.on_host = True  # written with NumPy or scikit-learn, which cannot read a GPU's memory
            return self._value(head, output, target, count)
        except ValueError:
            # A score such as ROC AUC is undefined on a batch that lacks a class, but not on the whole pass.
            lacks_class = isinstance(target, Tensor) and len(target.unique()) < max(head.classes, 2)
            if self.scorer.streams is None and lacks_class:
                return None
            raise

    def _stream(self, values: Tensor, rows: Rows, target: Any, count: int) -> None:
        values = values.cpu().double() if values.is_mps else values.double()
        values = values.expand(count) if values.ndim == 0 else values
        weight = torch.ones_like(values)
        if rows.scored.weight is not None:
            weight = weight * spread_weight(rows.scored.weight.to(values.device), values.shape)
        if rows.scored.padded and isinstance(target, Tensor) and target.shape == values.shape:
            counted = is_counted(rows.head, target).to(values.device)
            values, weight = values.where(counted, 0), weight * counted
        self.total = self.total + (values * weight).sum()
        self.weight = self.weight + weight.sum()

    def check_memory(self, times: int) -> None:
        """Refuse to keep `times` as much as is kept now, if that is past the limit."""
        if self.kept_bytes * times > WHOLE_PASS_BYTES:
            raise ValueError(
                f"The metric {self.scorer.name!r} returns one number, so it is called once on all outputs, "
                f"which take more than {WHOLE_PASS_BYTES / 2**30:g} GiB. Return one value per sample, or "
                "average it over batches with torchfit.metrics.BatchMean(fn)."
            )

    def result(self) -> Any:
        if self.scorer.streams:
            return self.total / self.weight
        whole = self._joined()
        if not self.scorer.on_host:
            whole = map_tensors(lambda tensor: tensor.to(self.device), whole)
        value = self.scorer.call(*whole)
        per_sample = getattr(value, "shape", ())[:1] == (len(tensors(whole)[0]),)
        return torch.as_tensor(value).cpu().double().mean() if per_sample else value

    def _joined(self) -> tuple[Any, Any]:
        in_order = (self.kept[index] for index in sorted(range(len(self.kept)), key=self.turns.__getitem__))
        outputs, targets = map(list, zip(*in_order, strict=True))
        if all(isinstance(target, Tensor) and not target.is_floating_point() for target in targets):
            outputs, targets = _padded(outputs, 0), _padded(targets, PADDING)
        try:
            return concatenate(outputs), concatenate(targets)
        except (RuntimeError, TypeError, KeyError) as error:
            raise ValueError(
                f"The metric {self.scorer.name!r} is called once on all outputs, but batches such as "
                f"{describe(self.kept[0])} cannot be joined. Wrap it in torchfit.metrics.BatchMean(fn)."
            ) from error

    def state_dict(self) -> dict[str, Any]:
        return {
            "total": self.total,
            "weight": self.weight,
            "kept": list(self.kept),
            "streams": self.scorer.streams,
        }

    def absorb(self, state: dict[str, Any]) -> None:
        if state["streams"] is not None:
            self.scorer.streams = state["streams"]
        self.total, self.weight = self.total + float(state["total"]), self.weight + float(state["weight"])
        self.kept += state["kept"]
        self.turns += range(len(state["kept"]))


def _padded(parts: list[Any], value: int) -> list[Any]:
    """Batches of sequences, each padded to the longest."""
    if not all(isinstance(part, Tensor) and part.ndim == parts[0].ndim for part in parts):
        return parts
    longest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    pads = [
        [n for size, full in zip(part.shape[1:], longest, strict=True) for n in (full - size, 0)]
        for part in parts
    ]
    return [
        torch.nn.functional.pad(part, pad[::-1], value=value) if any(pad) else part
        for part, pad in zip(parts, pads, strict=True)
    ]
