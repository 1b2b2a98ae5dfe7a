"""Functions as metrics: streamed if they score each sample, else called once on the whole pass.

The first call tells which. One value per row can be averaged batch by batch. Any other result, such as a
median, cannot be, so the outputs are kept until the pass ends.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchfit._base.contracts import ScoredOutput
from torchfit._base.devices import HOST, fetch, is_host, place, send, widest_float
from torchfit._base.output_format import PADDING, OutputFormat, align_for_function, is_counted, spread_weight
from torchfit._base.tree import concatenate, describe, map_tensors, tensors
from torchfit.losses._function import name_of, parameter_names, takes_target_first
from torchfit.metrics._base import AlignedRows, Scorer, Tally, on_device_or_host

WHOLE_PASS_BYTES = 1 << 30
# Kept outputs move to the host once they take this much, since each move stalls the device.
_DEVICE_BYTES = 32 << 20


class FunctionScorer(Scorer):
    rowwise = False

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.target_first = takes_target_first(parameter_names(function))
        # What the first call shows about the function.
        self.streams: bool | None = None
        self.on_host = False
        self.gives_dict = False
        self._learnt_on_host = True

    def call(self, output: Any, target: Any) -> Any:
        if self.on_host:
            output, target = map_tensors(Tensor.cpu, (output, target))
        return self.function(target, output) if self.target_first else self.function(output, target)

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        if is_host(device) != self._learnt_on_host:  # The function may behave differently on this device.
            self.streams = None
            self.on_host = False
            self._learnt_on_host = is_host(device)
        self.place(device)
        return FunctionTally(self, device)

    def place(self, device: torch.device) -> None:
        if isinstance(self.function, nn.Module):
            place(self.function, HOST if self.on_host else device, may_round=True)

    def probe(self, format: OutputFormat, output: Any, target: Any, device: torch.device) -> Any:
        """Call the function for the first time, and learn where it runs and what it gives."""

        def attempt(where: torch.device) -> Any:
            self.on_host = is_host(where) and not is_host(device)
            self.place(device)
            return self._first_value(format, output, target)

        try:
            value = on_device_or_host(attempt, device)
        except ValueError as error:
            raise ValueError(
                f"The metric {self.name!r} failed on the raw output {describe(output)} and the target "
                f"{describe(target)}: {error}\nIf it needs predicted classes, give it `y_pred.argmax(-1)`, "
                "or `y_pred > 0` for binary logits. If it needs probabilities, apply softmax or sigmoid."
            ) from error
        if value is None or isinstance(value, str):
            raise TypeError(f"The metric {self.name!r} must return numbers, but returned {value!r:.40}.")
        self.gives_dict = isinstance(value, dict)
        self.streams = self._scores_each_row(value, output, target)
        return value

    def _scores_each_row(self, value: Any, output: Any, target: Any) -> bool:
        count = _count(output, target)
        if getattr(value, "shape", ())[:1] != (count,):
            return False
        if not (type(output) is type(target) is Tensor and count in (1, 2, *output.shape[1:])):
            return True
        # The length could also be the number of classes. Only a value per row doubles with the batch.
        return len(self.call(*concatenate([(output, target)] * 2))) == 2 * count

    def _first_value(self, format: OutputFormat, output: Any, target: Any) -> Any:
        try:
            return self.call(output, target)
        except ValueError:
            # A score such as ROC AUC is undefined on a batch that lacks a class, but not on the whole pass.
            classes = max(format.classes, 2)
            if not isinstance(target, Tensor) or len(target.unique()) >= classes:
                raise
            # With made-up targets that hold every class, a real mistake in the function shows now.
            if isinstance(output, Tensor) and target.numel() == len(target) >= classes:
                every_class = torch.arange(len(target)).remainder(classes).to(target).view_as(target)
                self._first_value(format, output, every_class)
            return math.nan


class BatchMean(FunctionScorer):
    """The mean of a function's value per batch, weighted by batch size.

    It keeps nothing in memory, but the result may depend on the batch size.
    """

    def __init__(self, fn: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(fn, name or name_of(fn))

    def _scores_each_row(self, value: Any, output: Any, target: Any) -> bool:
        return True


class FunctionTally(Tally):
    def __init__(self, scorer: FunctionScorer, device: torch.device) -> None:
        self.scorer, self.device = scorer, device
        self.total: Any = 0.0
        self.weight: Any = 0.0
        self.kept: list[tuple[Any, Any]] = []
        self.kept_bytes = 0
        self._fetched = self._fetched_bytes = 0  # how much of `kept` is on the host already
        self.turns: list[int] = []  # Each kept batch's number, to interleave those of several processes.

    @property
    def running(self) -> bool:  # type: ignore[override]
        return bool(self.scorer.streams)

    def add(self, rows: AlignedRows) -> None:
        scorer, output = self.scorer, rows.scored.output
        target = align_for_function(output, rows.scored.target)
        if scorer.streams is None:
            value = scorer.probe(rows.format, output, target, self.device)
        elif scorer.streams:
            value = scorer.call(output, target)
        if scorer.streams:
            self._stream(torch.as_tensor(value), rows.scored, target)
        elif rows.scored.weight is not None:
            raise ValueError(f"The weighted metric {scorer.name!r} must return one value per sample.")
        else:
            self.kept.append((map_tensors(self._keep, output), map_tensors(self._keep, target)))
            self.turns.append(len(self.turns))
            self.check_memory(1)
            if self.kept_bytes - self._fetched_bytes > _DEVICE_BYTES:
                self._fetch_kept()

    def _keep(self, tensor: Tensor) -> Tensor:
        self.kept_bytes += tensor.nbytes
        return tensor.clone()

    def _fetch_kept(self) -> None:
        self.kept[self._fetched :] = fetch(self.kept[self._fetched :])
        self._fetched, self._fetched_bytes = len(self.kept), self.kept_bytes

    def _stream(self, values: Tensor, scored: ScoredOutput, target: Any) -> None:
        values = values if widest_float(values) is torch.float64 else values.cpu()
        values = values if values.ndim else values.expand(_count(scored.output, target))
        weight = scored.weight
        if weight is not None:
            weight = spread_weight(weight.to(values.device), values.shape)
        if scored.padded and isinstance(target, Tensor) and target.shape == values.shape:
            counted = is_counted(scored.format, target).to(values.device)
            values = values.where(counted, 0)
            weight = counted if weight is None else weight * counted
        weighed = values if weight is None else values * weight.double()
        self.total = weighed.sum(dtype=torch.float64) + self.total
        size = values.numel() if weight is None else weight.expand_as(values).sum(dtype=torch.float64)
        self.weight = self.weight + size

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
            return self.total / self.weight if self.weight else math.nan
        self._fetch_kept()
        whole = self._joined()
        if not self.scorer.on_host:
            whole = map_tensors(lambda tensor: send(tensor, self.device), whole)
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
        self._fetch_kept()
        learnt = {"streams": self.scorer.streams, "on_host": self.scorer.on_host}
        return {"total": self.total, "weight": self.weight, "kept": list(self.kept), **learnt}

    def absorb(self, state: dict[str, Any]) -> None:
        if state["streams"] is not None:
            self.scorer.streams = state["streams"]
            self.scorer.on_host = state.get("on_host", False)  # Release 0.1.0 did not save it.
            self.scorer.place(self.device)
        self.total = self.total + float(state["total"])
        self.weight = self.weight + float(state["weight"])
        self.kept += state["kept"]
        self.turns += range(len(state["kept"]))


def _count(output: Any, target: Any) -> int:
    return len(target) if isinstance(target, (Tensor, list)) else len(tensors(output)[0])


def _padded(parts: list[Any], value: int) -> list[Any]:
    """Batches of sequences, each padded to the longest."""
    if not all(isinstance(part, Tensor) and part.ndim == parts[0].ndim for part in parts):
        return parts
    longest = np.max([part.shape for part in parts], 0)
    padded = []
    for part in parts:
        gaps = (longest - part.shape)[1:].tolist()
        sides = [side for gap in reversed(gaps) for side in (0, gap)]  # F.pad starts at the last axis.
        padded.append(F.pad(part, sides, value=value) if any(gaps) else part)
    return padded
