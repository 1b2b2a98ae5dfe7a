"""A `train_step` or `test_step` that the user wrote."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from torchfit._base.contracts import Columns, Logs, LossTerm, RawBatch, Step, StepOutput
from torchfit._base.tree import describe, map_tensors, tensors
from torchfit._steps.batches import count_rows
from torchfit._steps.forward import Forward, as_tensors, move
from torchfit._steps.graphs import masks_of
from torchfit._steps.supervised import Supervised, with_total


def as_data(raw: Any, forward: Forward) -> Any:
    """A batch as Keras hands it to a step: `x`, `(x, y)` or `(x, y, sample_weight)`, on the device."""
    if type(raw) is Columns:
        raw = tuple(raw) if raw.weight is not None else (raw.x, raw.y) if raw.y is not None else raw.x
    else:
        raw = map_tensors(Tensor.clone, raw)  # a ready batch is the user's data, and a step may write to it
    return move(as_tensors(raw), forward.device, forward.dtype)


def rows_of(data: Any) -> int:
    if not isinstance(data, (tuple, list)):
        return count_rows(data)
    # A list in first place may hold samples or several inputs. The target tells the rows.
    listed = isinstance(data[0], list) and len(data) > 1
    return count_rows(data, data[1] if listed else None, "positional")


class CustomStep:
    """Runs the user's step, and gathers what it returns and what it told the default methods."""

    def __init__(self, user_step: Callable[[Any], Any], task: Supervised) -> None:
        self.user_step, self.task = user_step, task
        self.default: Step = task  # what `super().train_step` or `super().test_step` runs
        self.default_loss: Any = None
        self.data: Any = None
        self.columns: Columns | None = None  # the parts of `data`, unless it is the user's own batch

    def _as_raw(self, data: Any) -> Any:
        """What the user's step hands to a default method, as `Columns` if its parts are already known."""
        if self.columns is None:
            return data
        if data is self.data:
            return self.columns
        return Columns(*data) if self.columns.y is not None and isinstance(data, (tuple, list)) else data

    def recorded(self) -> StepOutput:
        """The rows of the running step, and the terms of its last call of `compute_loss`."""
        return self.task.recorded or StepOutput(rows_of(self.data), {}, {})

    def run_default(self, data: Any) -> Logs:
        """`Model.train_step` or `Model.test_step`, when the user's override calls it."""
        with self.task.forward.outside_autocast():
            result = self.default(self._as_raw(data))
        self.task.recorded, self.default_loss = result, result.total_loss().detach()
        return {"loss": self.default_loss}

    def __call__(self, raw: RawBatch) -> StepOutput:
        task, forward, outputs = self.task, self.task.forward, []
        task.recorded = self.default_loss = None
        if task.scoring.class_weights is not None and type(raw) is not Columns:
            raw = Columns(*forward.read(raw)[:3])
        with ExitStack() as stack:
            if type(raw) is Columns:
                x, y, weight = move(as_tensors(tuple(raw)), forward.device, forward.dtype)
                raw = self.columns = Columns(x, y, stack.enter_context(task.with_class_weights(y, weight)))
            else:
                self.columns = None
            data = self.data = as_data(raw, forward)
            task.scoring.node_masks = masks_of(data[0] if type(data) in (tuple, list) else data)
            if is_first := task.on_first is not None:
                stack.enter_context(task.scoring.first.watching(data, with_tape=True))
            if task.scoring.keep_pairs or is_first:
                hook = forward.module.register_forward_hook(lambda _, args, output: outputs.append(output))
                stack.enter_context(hook)
            if forward.autocast_dtype is not None:
                # Cached casts would outlive an update in the middle of the step, as a GAN makes.
                cast = torch.autocast(forward.device.type, forward.autocast_dtype, cache_enabled=False)
                stack.enter_context(cast)
            logs = self.user_step(data)
            rows = len(tensors(raw)[0]) if self.columns and tensors(raw) else rows_of(data)
            loss = logs.get("loss") if isinstance(logs, Mapping) else logs
            result = task.recorded or self._from_outputs(self._as_raw(data), outputs, rows, loss)
            if is_first and len(outputs) == 1 and not task.scoring.outputs:
                with suppress(ValueError):  # the step may take batches that fit no rule
                    task.scoring.glance(outputs[0], forward.read(self._as_raw(data)).y, loss)
        if task.scoring.node_masks is None or not result.scored:
            result = result._replace(rows=rows)
        result = result._replace(terms=self._terms(result, {} if logs is None else logs))
        task.announce(result)
        return result

    def _from_outputs(self, data: Any, outputs: list[Any], rows: int, loss: Any) -> StepOutput:
        """Score the metrics on what the module returned, when the step has not said what to score."""
        if not self.task.scoring.keep_pairs:
            return StepOutput(rows, {}, {})
        if len(outputs) != 1:
            raise ValueError(
                f"The step called the module {len(outputs)} times, so it is unclear what the metrics "
                "should score. Call self.compute_metrics(x, y, y_pred) in the step."
            )
        batch = self.task.forward.read(data)
        with self.task.forward.outside_autocast():
            return self.task.score(outputs[0], batch.y, batch.weight, rows, with_loss=False, loss=loss)

    def _terms(self, result: StepOutput, logs: Any) -> dict[str, LossTerm]:
        logs = {"loss": logs} if isinstance(logs, Tensor) else logs
        if not isinstance(logs, Mapping):
            raise TypeError(f"A step must return a dict of numbers, but returned {describe(logs)}.")
        if self.task.compute_loss and result.terms and self.default_loss is None and "loss" not in logs:
            raise ValueError(
                "The step calls your own `compute_loss` but does not return its value, so the logged loss "
                "would be the compiled part alone. Return {'loss': loss}."
            )
        terms = dict(result.terms)
        for key, value in logs.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                number: Any = value.detach().reshape(())
            elif isinstance(value, numbers.Real):
                number = float(value)
            else:
                raise TypeError(
                    f"A step must return numbers, but {key!r} is {describe(value)}. Take its mean."
                )
            if key != "loss":
                terms[key] = terms.get(key, LossTerm(number, result.rows, factor=0.0))._replace(value=number)
            elif value is not self.default_loss:
                terms = with_total(terms, LossTerm(number, result.rows))
        return terms
