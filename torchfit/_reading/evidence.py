"""Settles what one output means from the evidence at hand, the strongest first, and says why."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfit._base.output_format import (
    ONE_OF_SEVERAL,
    PADDING,
    OutputFormat,
    Scale,
    Task,
    has_one_unit,
    is_counted,
    label_axes,
    same_rows,
    settle,
    sums_to_one,
    unsigned,
)
from torchfit._base.readings import Reading
from torchfit._base.tree import describe
from torchfit._reading import hugging_face
from torchfit._reading.loss_ops import LossOperations
from torchfit._reading.outputs import known_class_axis
from torchfit._reading.scales import Ending
from torchfit.losses._criterion import Criterion

_DECLARED = "declared in `compile`"
_REMEMBERED = "as the weights were trained or last evaluated"


@dataclass(frozen=True)
class Clues:
    """All that is known about one output after a first batch."""

    module: nn.Module
    output: Any  # all that the module returned
    prediction: Tensor | None  # None if the output has no main tensor
    criterion: Criterion | None
    declared: Task | None
    earlier: Reading | None
    metrics: list[OutputFormat]  # what the metrics and class weights that read classes state
    traced: Scale | None
    ending: Ending | None
    target: Any = None
    all_targets: Callable[[], Iterable[Any] | None] = lambda: None  # None unless they are at hand
    operations: LossOperations | None = None  # for a loss that the user wrote
    shift: str | None = None  # why the labels are scored one position later, if they are
    is_weighted: bool = False

    @property
    def stated(self) -> OutputFormat:
        return self.criterion.format if self.criterion else OutputFormat()

    @property
    def loss(self) -> LossOperations:
        return self.operations or LossOperations()

    @property
    def needs_classes(self) -> bool:
        return self.stated.classifies or bool(self.metrics)

    @property
    def compares_values(self) -> bool:
        return self.stated.encoding == "values" or self.loss.treatment == "difference"

    @property
    def each_unit(self) -> Task:
        """The task in which each unit of the output answers yes or no."""
        return "binary" if self.prediction is None or has_one_unit(self.prediction) else "multilabel"


class _Found(NamedTuple):
    task: Task | None
    why: str
    axis: int | None = None


def stated_format(criterion: Criterion | None) -> OutputFormat:
    """What the type of a loss says, before the module has run."""
    format, expected = (criterion.format, criterion.expects) if criterion else (OutputFormat(), None)
    return format._replace(signed=format.encoding == "values" and expected == "logits")


def read_output(clues: Clues) -> tuple[OutputFormat, Reading]:
    """The format in which the loss and the metrics read the output, and the reasons for it."""
    found, (scale, scale_why) = _task(clues), _scale(clues)
    format = stated_format(clues.criterion)._replace(task=found.task, scale=scale)
    format = format._replace(squashed=clues.loss.treatment in ("softmax", "sigmoid"))
    findings = {"task": f"{found.task or 'not known'} ({found.why})"}
    if found.why == _REMEMBERED and clues.earlier is not None and clues.earlier.task == found.task:
        findings["task"] = clues.earlier.findings["task"]
    if found.task != "regression":
        findings["scale"] = f"{scale.replace('_', '-')} ({scale_why})"
    if found.task in ONE_OF_SEVERAL and clues.prediction is not None:
        axis, axis_why = _class_axis(clues, clues.prediction, found.axis)
        # Keras's one-hot losses take any rows, and so does a task that the user has declared.
        is_certain = clues.declared is not None or format.encoding == "one_hot"
        format = format._replace(axis=axis, rule=format.rule or (None if is_certain else "sums to 1"))
        if axis is not None and clues.prediction.ndim > 2:
            findings["class axis"] = f"{axis} ({axis_why})"
    format = _with_masks(clues, format)
    if left_out := _describe_masks(clues, format):
        findings["left out"] = left_out
    if clues.prediction is not None:
        _check_declared(clues, format, clues.prediction)
        _check_ending(clues, format, clues.prediction)
    loss_scale = clues.loss.scale or (clues.earlier.loss_scale if clues.earlier else None)
    return format, Reading(
        format.task, loss_scale, format.axis, _units(clues.prediction, format.axis), findings
    )


def _units(prediction: Tensor | None, axis: int | None) -> int:
    if prediction is None or prediction.ndim < 2:
        return 1
    return prediction.shape[axis if axis is not None and axis < prediction.ndim else -1]


def still_holds(earlier: Reading | None, prediction: Tensor | None) -> Reading | None:
    """`earlier`, unless the last layer has since been replaced by one of another width."""
    return earlier if earlier and earlier.units == _units(prediction, earlier.axis) else None


def _task(clues: Clues) -> _Found:
    stated, treatment, prediction = clues.stated, clues.loss.treatment, clues.prediction
    by_softmax: Task = (
        "binary" if prediction is not None and prediction.shape[1:].numel() == 1 else "multiclass"
    )
    names_classes = stated.task is not None or stated.encoding in ("sparse", "one_hot")
    has_two_classes = getattr(prediction, "shape", ())[1:] == (2,) and stated.encoding != "binary"
    if clues.declared == "binary" and has_two_classes and treatment != "sigmoid":
        return _Found("multiclass", "declared as binary, with a unit for each of the two classes")
    if clues.declared is not None:
        return _Found(clues.declared, _DECLARED)
    if clues.shift is not None:
        return _Found("next_token", clues.shift)
    if names_classes or stated.encoding == "binary":
        return _Found("multiclass" if names_classes else clues.each_unit, "the type of the loss")
    if clues.compares_values and not clues.needs_classes:
        return _Found("regression", "the loss compares the output with the target")
    if treatment in ("softmax", "sigmoid"):
        return _Found(
            by_softmax if treatment == "softmax" else clues.each_unit, f"the loss applies a {treatment}"
        )
    if prediction is None:
        return _Found(None, "the output has no main tensor")
    if _holds_class_indices(prediction, clues.target):
        return _Found("multiclass", "the targets are class indices")
    # Under a regression loss, a final sigmoid only bounds the output.
    if clues.ending is not None and (clues.ending.kind == "softmax" or not clues.compares_values):
        task = by_softmax if clues.ending.kind == "softmax" else clues.each_unit
        return _Found(task, f"the module ends in a {clues.ending.kind}")
    return _task_without_operations(clues, prediction)


def _task_without_operations(clues: Clues, prediction: Tensor) -> _Found:
    def suits(task: Task | None) -> bool:
        return task is not None and not (task == "regression" and clues.needs_classes)

    if clues.earlier is not None and suits(clues.earlier.task) and clues.earlier.task != "next_token":
        return _Found(clues.earlier.task, _REMEMBERED)
    units = _units(prediction, None)
    if suits(task := hugging_face.configured_task(clues.module, units)):
        return _Found(task, "`problem_type` in the model's config")
    if isinstance(clues.target, Tensor) and same_rows(prediction.shape, clues.target.shape):
        return _task_of_targets(clues, prediction)
    if clues.earlier is not None and clues.earlier.task == "next_token":
        return _Found("multiclass", _REMEMBERED)
    if prediction.shape[1:].numel() == 1 or (has_one_unit(prediction) and clues.target is None):
        return _Found("binary", "the output has one unit")
    stated = {format.encoding for format in clues.metrics} - {"classes"}
    if stated == {"binary"} or (stated and "binary" not in stated):
        return _Found(clues.each_unit if "binary" in stated else "multiclass", "the type of a metric")
    if hugging_face.trains_with_softmax(clues.module, clues.output, units):
        return _Found("multiclass", "the type of the Hugging Face model")
    return _Found(None, "nothing tells a softmax from a sigmoid")


def _holds_class_indices(prediction: Tensor, target: Any) -> bool:
    if not isinstance(target, Tensor) or same_rows(prediction.shape, target.shape):
        return False
    is_whole = not target.is_floating_point() or not target.nan_to_num().frac().any()
    return is_whole and bool(label_axes(prediction, target))


def _task_of_targets(clues: Clues, prediction: Tensor) -> _Found:
    """The task, for targets in the output's shape. A row that does not sum to 1 rules out multiclass."""
    stated = stated_format(clues.criterion)._replace(encoding="classes")
    axes = [stated.axis] if stated.axis is not None else [1] if stated.channels_first else [-1, 1]
    axes = [] if has_one_unit(prediction, axes[0]) else axes
    all_targets = clues.all_targets()
    for target in [clues.target] if all_targets is None else all_targets:
        if _holds_class_indices(prediction[:1].expand(len(target), *prediction.shape[1:]), target):
            return _Found("multiclass", "some targets are class indices")
        if target.ndim != prediction.ndim:
            target = target.reshape(len(target), *prediction.shape[1:])
        axes = [axis for axis in axes if sums_to_one(unsigned(stated, target), axis)]
        if not axes:
            return _task_of_other_targets(clues, target)
    if all_targets is not None:
        return _Found("multiclass", "every row of the targets sums to 1", axes[0])
    if clues.needs_classes:
        return _Found("multiclass", "each row of the first batch sums to 1; later rows are checked", axes[0])
    return _Found(None, "only the first batch's targets were seen")


def _task_of_other_targets(clues: Clues, target: Tensor) -> _Found:
    why = (
        "the output has one unit" if clues.each_unit == "binary" else "a row of the targets does not sum to 1"
    )
    if clues.needs_classes:
        return _Found(clues.each_unit, why)
    values = target[is_counted(OutputFormat("binary", masks_nan=True), target)].float()
    if torch.isin(values, values.new_tensor([-1, 0, 1])).all():
        return _Found(clues.each_unit, why)
    if ((values < 0) | (values > 1)).any():
        return _Found("regression", "the targets lie outside [0, 1]")
    return _Found(None, "the targets may be numbers or soft labels")


def _scale(clues: Clues) -> tuple[Scale, str]:
    expected = clues.criterion.expects if clues.criterion else None
    remembered = clues.earlier.loss_scale if clues.earlier and clues.stated.encoding is None else None
    # A regression loss pulls the output towards the target itself, so 0.5 divides the labels 0 and 1.
    pulled: Scale | None = "probabilities" if clues.stated.encoding == "values" else None
    evidence: list[tuple[Scale | None, str]] = [
        (clues.stated.scale, "`from_logits`"),
        (clues.traced, "the module's last operations"),
        (expected or pulled, "the type of the loss"),
        (clues.loss.scale, "the operations of the loss"),
        (remembered, _REMEMBERED),
    ]
    found = ((scale, why) for scale, why in evidence if scale is not None)
    return next(found, ("logits", "no softmax or sigmoid has made the output"))


def _class_axis(clues: Clues, prediction: Tensor, by_targets: int | None) -> tuple[int | None, str]:
    """The class axis, or None where `settle` is left to choose it or to refuse."""
    stated, target, last = clues.stated, clues.target, prediction.ndim - 1
    if stated.axis is not None or prediction.ndim <= 2:
        return stated.axis, "the loss's `axis`"
    fitting = [-1, 1]
    is_soft = isinstance(target, Tensor) and target.shape == prediction.shape
    if is_soft and stated.channels_first:
        return 1, "torch's convention"
    if is_soft:
        # A row of zeros is padding. Where both axes could hold one-hot rows, other evidence decides.
        fitting = [axis for axis in fitting if _is_one_hot(target, axis)] or fitting
    elif isinstance(target, Tensor) and clues.shift is None:
        fitting = label_axes(prediction, target)
    ends_on = clues.ending.axes if clues.ending else ()
    evidence = [
        (fitting[0] if len(fitting) == 1 else by_targets, "the targets"),
        (clues.loss.axis, "the softmax in the loss"),
        (ends_on[0] if ends_on else None, "the module's softmax"),
        (-1 if clues.shift or clues.declared == "next_token" else None, "a language model"),
        (known_class_axis(clues.output), "the type of the output"),
        (clues.earlier.axis if clues.earlier else None, _REMEMBERED),
        (1 if stated.channels_first else None, "torch's convention"),
        (-1 if is_soft or stated.encoding == "one_hot" else None, "Keras's convention"),
    ]
    found = ((-1 if axis == last else axis, why) for axis, why in evidence)
    return next(((axis, why) for axis, why in found if axis in fitting), (None, ""))


def _is_one_hot(target: Tensor, axis: int) -> bool:
    totals = target.sum(axis, dtype=torch.float32)
    return bool((((totals - 1).abs() < 1e-3) | (totals == 0)).all())


def _with_masks(clues: Clues, format: OutputFormat) -> OutputFormat:
    """`format` with the targets that the user's loss masks. A NaN that it does not mask shows in the loss."""
    target = clues.target
    if not isinstance(target, Tensor):
        return format
    masked = clues.loss.masked
    if not target.is_floating_point():
        masked = tuple(part for part in masked if part != (PADDING, PADDING))
    format = format._replace(masked=masked)
    is_soft = format.task in ONE_OF_SEVERAL and target.ndim == getattr(clues.prediction, "ndim", 0) > 1
    has_flags = format.task in ("binary", "multilabel") and target.shape == getattr(
        clues.prediction, "shape", ()
    )
    if (is_soft and target.shape[-1] > 1) or (
        has_flags and masked and not is_counted(format, torch.tensor([0.0, 1.0])).all()
    ):
        # A loss that looks at the 1s alone, as in p[y > 0], still means the 0s as labels.
        format = format._replace(masked=())
    may_mask = clues.operations is not None or clues.is_weighted
    return format._replace(masks_nan=may_mask and target.is_floating_point())


def _describe_masks(clues: Clues, format: OutputFormat) -> str:
    def in_words(low: float, high: float) -> str:
        if math.isinf(low) or math.isinf(high):
            return f"below {high:g}" if math.isinf(low) else f"above {low:g}"
        return f"{low:g}" if low == high else f"between {low:g} and {high:g}"

    masked = [in_words(*part) for part in format.masked if part != (PADDING, PADDING)]
    if masked:
        return f"targets of {', '.join(masked)} (the loss masks them)"
    return "" if format.ignore == PADDING else f"targets of {format.ignore} (the loss ignores them)"


def _check_declared(clues: Clues, format: OutputFormat, prediction: Tensor) -> None:
    stated = clues.stated
    excludes = stated.task is not None or stated.encoding in ("sparse", "one_hot")
    if clues.declared is not None and excludes and format.task not in ONE_OF_SEVERAL:
        raise ValueError(
            f"`task` is {clues.declared!r}, but the loss picks one of several classes from the output "
            f"{describe(prediction)}. Declare task='multiclass', or choose a loss that suits the task."
        )


def _check_ending(clues: Clues, format: OutputFormat, prediction: Tensor) -> None:
    """Refuse a final softmax that does not run along the classes."""
    ending = clues.ending
    if ending is None or not ending.axes or not clues.needs_classes or clues.target is None:
        return
    axis = ending.axes[-1]
    if prediction.shape[axis] == 1 and axis:
        raise ValueError(
            f"The module ends in a softmax over the one unit of {describe(prediction)}, which always gives "
            "1. Use a sigmoid, or no activation."
        )
    if format.task in ONE_OF_SEVERAL and prediction.ndim > 1:
        classes = settle(format._replace(encoding="classes"), prediction, clues.target).axis or -1
        is_wrong = classes % prediction.ndim not in ending.axes
    else:
        classes, is_wrong = -1, ending.axes == (0,)
    if is_wrong:
        raise ValueError(
            f"The module ends in a softmax over axis {axis} of {describe(prediction)}, but the classes lie "
            f"on axis {classes}. Give the softmax dim={classes}, or remove it."
        )
