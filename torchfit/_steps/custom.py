"""A `train_step` or `test_step` that the user wrote."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from torchfit._contracts import Columns, Logs, Step, StepOutput, Term
from torchfit._inspect import trace_scales
from torchfit._steps.forward import Forward, as_tensors, move
from torchfit._steps.layout import Batch, count_rows
from torchfit._steps.supervised import Supervised, total_loss
from torchfit._tree import describe


def as_data(raw: Any, forward: Forward) -> Any:
    """A batch as Keras hands it to a step: `x`, `(x, y)` or `(x, y, sample_weight)`, on the device."""
    if type(raw) is Columns:
        raw = tuple(raw) if raw.weight is not None else (raw.x, raw.y) if raw.y is not None else raw.x
    return move(as_tensors(raw), forward.device, forward.dtype)


def rows_of(data: Any) -> int:
    return count_rows(Batch(data, None, None, "positional" if isinstance(data, (tuple, list)) else "whole"))


class CustomStep:
    """Runs the user's step, and gathers what it returns and what it told the default methods."""

    def __init__(self, user_step: Callable[[Any], Any], task: Supervised, default: Step) -> None:
        self.user_step, self.task, self.default = user_step, task, default
        self.default_loss: Any = None
        self.as_columns = False

    def run_default(self, data: Any) -> Logs:
        """`Model.train_step` or `Model.test_step`, when the user's override calls it."""
        if self.as_columns and not isinstance(data, Columns):
            data = Columns(*data)
        result = self.default(data)
        self.task.recorded, self.default_loss = result, total_loss(result).detach()
        return {"loss": self.default_loss}

    def __call__(self, raw: Any) -> StepOutput:
        task, outputs = self.task, []
        data = as_data(raw, task.forward)
        self.as_columns = type(raw) is Columns and raw.y is not None
        task.recorded = self.default_loss = None
        with ExitStack() as stack:
            if task.on_first is not None:
                task.scale_of = stack.enter_context(trace_scales()).scale_of
            if task.scoring.keep_pairs:
                hook = task.forward.module.register_forward_hook(
                    lambda _, args, output: outputs.append(output)
                )
                stack.enter_context(hook)
            stack.enter_context(task.forward.autocast())
            logs = self.user_step(data)
        result = task.recorded or self._from_outputs(Columns(*data) if self.as_columns else data, outputs)
        result = result._replace(terms=self._terms(result, {} if logs is None else logs))
        task.announce(result)
        return result

    def _from_outputs(self, data: Any, outputs: list[Any]) -> StepOutput:
        """Score the metrics on what the module returned, when the step has not said what to score."""
        if not self.task.scoring.keep_pairs:
            return StepOutput(rows_of(data), {}, {})
        if len(outputs) != 1:
            raise ValueError(
                f"The step called the module {len(outputs)} times, so it is unclear what the metrics "
                "should score. Call self.compute_metrics(x, y, y_pred) in the step."
            )
        batch = self.task.forward.read(data)
        return self.task.score(outputs[0], batch.y, batch.weight, count_rows(batch), with_loss=False)

    def _terms(self, result: StepOutput, logs: Any) -> dict[str, Term]:
        logs = {"loss": logs} if isinstance(logs, Tensor) else logs
        if not isinstance(logs, Mapping):
            raise TypeError(f"A step must return a dict of numbers, but returned {describe(logs)}.")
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
                terms[key] = Term(number, result.rows, factor=0.0)
            elif value is not self.default_loss:
                terms = Supervised.with_total(result._replace(terms=terms), number, result.rows)
        return terms
