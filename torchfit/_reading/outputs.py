"""Finding each named output, its target and the module's own loss in nested structures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchfit._base.output_format import label_axes, main_or_none, same_rows, spread_weight
from torchfit._base.tree import describe
from torchfit._reading.hugging_face import is_model_output
from torchfit.errors import unknown_name


def part_names(tree: Any) -> list[str]:
    """A mapping's keys, a named tuple's fields, or output_1, output_2 and so on."""
    if isinstance(tree, (tuple, list)):
        return list(getattr(tree, "_fields", [f"output_{n + 1}" for n in range(len(tree))]))
    return list(tree) if isinstance(tree, Mapping) else []


def unwrap_logits(output: Any) -> Any:
    if type(output) is Tensor:
        return output
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) and type(output) is not dict else output


def known_class_axis(output: Any) -> int | None:
    """Hugging Face puts the classes of tokens last. It and torchvision put those of pixels on axis 1."""
    if not isinstance(output, Mapping):
        return None
    if is_model_output(output):
        return {3: -1, 4: 1}.get(getattr(output.get("logits"), "ndim", 0))
    return 1 if getattr(output.get("out"), "ndim", 0) == 4 else None


def pick_output(output: Any, name: str) -> Any:
    if not name:
        return unwrap_logits(output)
    if isinstance(output, Mapping) and name in output:
        return unwrap_logits(output[name])
    if isinstance(output, (tuple, list)):
        for names in (part_names(output), part_names(list(output))):
            if name in names:
                return unwrap_logits(output[names.index(name)])
    if names := part_names(output):
        raise unknown_name("output in `loss`, `loss_weights` or `metrics`:", name, names)
    raise ValueError(
        f"There are several losses or targets, but the module's one output is {describe(output)}."
    )


def pick_target(target: Any, name: str, order: list[str]) -> Any:
    """The part of a target or weight for one output: by name, else by the output's place in `order`."""
    if not name or not isinstance(target, (Mapping, tuple, list)):
        return target
    if isinstance(target, Mapping):
        return target.get(name)
    if len(target) != len(order):
        raise ValueError(
            f"The outputs are {', '.join(order)}, but the targets or weights are {describe(target)}. "
            "Give one for each output, or a dict by output name."
        )
    return target[order.index(name)]


def own_losses(output: Any) -> dict[str, Tensor]:
    """The losses that a module computed itself, by log key; empty if it gave none."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    elif isinstance(output, tuple) and output and isinstance(output[0], Tensor) and output[0].ndim == 0:
        output = output[0]
    else:
        output = getattr(output, "loss", output)
    losses = dict(output) if isinstance(output, Mapping) else {"loss": output}
    scalars = all(isinstance(value, Tensor) and value.ndim == 0 for value in losses.values())
    return losses if scalars else {}


def without_own_loss(output: Any) -> Any:
    """What a module has returned beside its own loss. Hugging Face's outputs keep theirs out of the way."""
    if isinstance(output, tuple) and len(output) > 1 and getattr(output[0], "ndim", None) == 0:
        return output[1] if len(output) == 2 else output[1:]
    if type(output) is dict and "loss" in output and len(output) > 1:
        return {key: value for key, value in output.items() if key != "loss"}
    return output


def fits(output: Any, target: Tensor) -> bool:
    """Whether `target` has a shape that a loss could score `output` against."""
    prediction = main_or_none(output)
    if prediction is None:
        return False
    holds_labels = not target.is_floating_point() and bool(label_axes(prediction, target))
    return holds_labels or same_rows(prediction.shape, target.shape)


def with_row_axis(prediction: Tensor, target: Tensor) -> Tensor:
    """Give back the row axis that `squeeze()` takes from a batch of one."""
    lost = target.shape[:1] == (1,) and prediction.shape[:1] != (1,)
    return prediction.unsqueeze(0) if lost else prediction


def zero_where_weightless(target: Tensor, weight: Tensor) -> Tensor:
    """`target` with 0 for each NaN that weighs 0."""
    if not target.is_floating_point():
        return target
    return target.masked_fill(target.isnan() & (spread_weight(weight, target.shape) == 0), 0)
