"""The step of `predict` and `predict_proba`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from torchfit._base.contracts import RawBatch, StepOutput
from torchfit._base.output_format import ONE_OF_SEVERAL, OutputFormat, main_tensor, probabilities
from torchfit._base.readings import Readings
from torchfit._base.tree import describe, tensors
from torchfit._reading.evidence import Clues, read_output
from torchfit._reading.outputs import part_names, pick_output, unwrap_logits
from torchfit._reading.scales import ScaleTrace, trace_scales
from torchfit._steps.batches import count_rows
from torchfit._steps.custom import as_data, rows_of
from torchfit._steps.first_batch import Losses, present_outputs
from torchfit._steps.forward import Forward


class Predicting:
    """The module's raw output. A wrapper around nothing but logits is dropped."""

    keeps_whole = False

    def __init__(self, forward: Forward, user_step: Callable[[Any], Any] | None) -> None:
        self.forward, self.user_step = forward, user_step
        self.whole: Any = None  # the output with its wrapper, whose type may tell how to read it

    def __call__(self, raw: RawBatch) -> StepOutput:
        if self.user_step is not None:
            data = as_data(raw, self.forward)
            return StepOutput(rows_of(data), {}, {}, self.user_step(data))
        batch = self.forward.read(raw)
        output = self.forward(batch)
        if type(output) is not Tensor:
            logits, self.whole = unwrap_logits(output), output if self.keeps_whole else None
            if logits is not output and sum(tensor.ndim > 0 for tensor in tensors(output)) == 1:
                output = logits
        return StepOutput(count_rows(batch.x, None, batch.passing), {}, {}, output)


class Probabilities(Predicting):
    """Each classifying output as probabilities. The first batch shows whether it already holds them."""

    def __init__(self, plain: Predicting, losses: Losses, readings: Readings) -> None:
        super().__init__(plain.forward, plain.user_step)
        self.losses, self.readings = losses, readings
        self.formats: dict[str, OutputFormat | None] = {}
        self.keeps_whole = True

    def __call__(self, raw: RawBatch) -> StepOutput:
        if self.formats:
            result = super().__call__(raw)
        else:
            with trace_scales() as trace:
                result = super().__call__(raw)
            self.formats = {
                name: self._format(name, result.output, trace) for name in self._names(result.output)
            }
            self.whole, self.keeps_whole = None, False
            if not any(self.formats.values()):
                raise ValueError(
                    "`predict_proba` needs a classifier, but the loss is for regression. Use `predict`, or "
                    "declare the `task` in `compile`."
                )
        output: Any = result.output
        if isinstance(output, Tensor) or "" in self.formats:
            [format] = self.formats.values()
            return result._replace(
                output=probabilities(format or OutputFormat(), main_tensor(unwrap_logits(output)))
            )
        parts = {
            name: probabilities(format, main_tensor(pick_output(output, name)))
            for name, format in self.formats.items()
            if format
        }
        if isinstance(output, Mapping):
            return result._replace(output={**output, **parts})
        names = part_names(output) if set(parts) <= set(part_names(output)) else part_names(list(output))
        return result._replace(output=tuple(parts.get(*pair) for pair in zip(names, output, strict=True)))

    def _names(self, output: Any) -> list[str]:
        # There are no targets to show that a lone loss serves several outputs, but the readings know it.
        self.losses.fit_to(output, dict.fromkeys(self.readings.by_output))
        return present_outputs(output, list(self.losses.criteria), self.readings)

    def _format(self, name: str, output: Any, trace: ScaleTrace) -> OutputFormat | None:
        prediction = main_tensor(output if isinstance(output, Tensor) else pick_output(output, name))
        traced, losses = trace.scale_of(prediction), self.losses
        clues = Clues(
            self.forward.module,
            self.whole,
            prediction,
            losses.criteria[name],
            losses.tasks[name],
            self.readings.earlier(name, training=False),
            losses.class_metrics(name),
            traced,
            trace.ending_of(prediction),
        )
        format, _ = read_output(clues)
        if format.task == "regression" and traced is None:
            return None
        if format.scale != "logits" or format.encoding == "binary":
            return format._replace(encoding="binary")  # these are converted element by element
        if format.task is None:
            raise ValueError(
                f"The output {describe(prediction)} holds logits, and nothing tells whether a softmax or a "
                "sigmoid turns them into probabilities. Say which, with compile(task='multiclass') or "
                "compile(task='multilabel')."
            )
        if format.task not in ONE_OF_SEVERAL or prediction.shape[1:].numel() == 1:
            return format._replace(encoding="binary")
        if prediction.ndim > 2 and format.axis is None:
            raise ValueError(
                f"The class axis of the output {describe(prediction)} is not known yet. Call `fit` or "
                "`evaluate` first, or name it, as in torchfit.losses.SparseCategoricalCrossentropy(axis=1)."
            )
        return format._replace(encoding="one_hot")
