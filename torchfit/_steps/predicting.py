"""The step of `predict` and `predict_proba`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from torchfit._contracts import StepOutput
from torchfit._head import Head, main_tensor, probabilities
from torchfit._inspect import trace_scales
from torchfit._steps.custom import as_data, rows_of
from torchfit._steps.forward import Forward
from torchfit._steps.layout import count_rows
from torchfit._steps.outputs import known_class_axis, part_names, pick_output, unwrap_logits
from torchfit._steps.scoring import Losses, scaled
from torchfit._tree import describe, tensors


class Predicting:
    """The module's raw output. A wrapper around nothing but logits is dropped."""

    def __init__(self, forward: Forward, user_step: Callable[[Any], Any] | None) -> None:
        self.forward, self.user_step = forward, user_step
        self.class_axis: int | None = None  # where the type of the output tells it

    def __call__(self, raw: Any) -> StepOutput:
        if self.user_step is not None:
            data = as_data(raw, self.forward)
            return StepOutput(rows_of(data), {}, {}, self.user_step(data))
        batch = self.forward.read(raw)
        output = self.forward(batch)
        if type(output) is not Tensor:
            logits, self.class_axis = unwrap_logits(output), known_class_axis(output)
            if logits is not output and sum(tensor.ndim > 0 for tensor in tensors(output)) == 1:
                output = logits
        return StepOutput(count_rows(batch.x, None, batch.spread), {}, {}, output)


class Probabilities(Predicting):
    """Each classifying output as probabilities, on the scale that the first batch shows."""

    def __init__(
        self, forward: Forward, user_step: Callable[[Any], Any] | None, losses: Losses | None
    ) -> None:
        super().__init__(forward, user_step)
        self.losses = losses
        self.heads: dict[str, Head | None] = {}

    def __call__(self, raw: Any) -> StepOutput:
        if self.heads:
            result = super().__call__(raw)
        else:
            with trace_scales() as trace:
                result = super().__call__(raw)
            names = self.losses.criteria if self.losses else [""]
            self.heads = {name: self._head(name, result.output, trace.scale_of) for name in names}
            if not any(self.heads.values()):
                raise ValueError(
                    "`predict_proba` needs a classifier, but the loss is for regression. Use `predict`."
                )
        output = result.output
        parts = {
            name: probabilities(head, main_tensor(pick_output(output, name)))
            for name, head in self.heads.items()
            if head
        }
        if "" in parts:
            return result._replace(output=parts[""])
        if isinstance(output, Mapping):
            return result._replace(output={**output, **parts})
        names = part_names(output) if set(parts) <= set(part_names(output)) else part_names(list(output))
        return result._replace(output=tuple(parts.get(*pair) for pair in zip(names, output, strict=True)))

    def _head(self, name: str, output: Any, scale_of: Callable[[Tensor], Any]) -> Head | None:
        criterion = self.losses.criteria[name] if self.losses else None
        prediction = main_tensor(pick_output(output, name))
        traced = scale_of(prediction)
        head = scaled(criterion, traced)
        if self.losses and (known := self.losses.heads.get(name, Head())).classifies:
            return known._replace(scale=head.scale)
        if head.encoding == "values" and traced is None:
            return None
        has_one_unit = prediction.ndim == 1 or 1 in (prediction.shape[1], prediction.shape[-1])
        names_classes = head.encoding in ("sparse", "one_hot") and prediction.shape[1:].numel() > 1
        if head.encoding == "binary" or (has_one_unit and not names_classes):
            return head._replace(encoding="binary")
        head = head._replace(axis=head.axis or self.class_axis)
        has_default_axis = head.channels_first or head.encoding in ("one_hot", None)
        if prediction.ndim > 2 and head.axis is None and traced is None and not has_default_axis:
            raise ValueError(
                f"The class axis of the output {describe(prediction)} is not known yet. Call `fit` or "
                "`evaluate` first, or name it, as in torchfit.losses.SparseCategoricalCrossentropy(axis=1)."
            )
        return head._replace(encoding="one_hot")
