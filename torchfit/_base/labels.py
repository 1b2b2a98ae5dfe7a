"""Checks that a batch's labels fit the format of its output."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from torchfit._base.late_checks import refuse_any, run_late_checks
from torchfit._base.output_format import (
    PADDING,
    OutputFormat,
    comparable,
    is_counted,
    off_one,
    one_hot_axis,
    unsigned,
)

_LABEL_NOISE = 0.3  # a GAN's labels are often jittered past 0 and 1


def check_labels(format: OutputFormat, target: Any) -> bool:
    """Refuse labels that `format` cannot hold, and tell whether any are padding. It waits for the device."""
    if not isinstance(target, Tensor) or not target.numel():
        return False
    if format.rule is not None:
        _check_rule(format, target)
    if not format.classifies:
        if target.is_floating_point() and not format.masked:
            return format.masks_nan and math.isnan(target.sum().item())
        return (format.encoding is None or bool(format.masked)) and not is_counted(format, target).all()
    target = unsigned(format, target)
    if format.encoding != "sparse" or not target.is_floating_point():
        low, high = _extent(target)
        if low >= 0 and high <= _top(format) and not 0 <= format.ignore <= _top(format) and not format.masked:
            return False
    _refuse_wrong(format, target)
    if not target.is_cpu:
        run_late_checks()
    return format.encoding != "one_hot" and not is_counted(format, target).all()


def guard_labels(format: OutputFormat, target: Any) -> tuple[Any, bool]:
    """`check_labels` within a step. It gives the target to go on with, and whether that may hold padding.

    On an accelerator the error may come later. Meanwhile wrong labels read as 0, since one would kill CUDA.
    """
    if not isinstance(target, Tensor) or target.is_cpu:
        return target, check_labels(format, target)
    if format.rule is not None:
        _check_rule(format, target)
    if not format.classifies:
        return target, format.encoding is None or format.has_masks
    return target.masked_fill(
        _refuse_wrong(format, unsigned(format, target)), 0
    ), format.encoding != "one_hot"


def _top(format: OutputFormat) -> int:
    return format.classes - 1 if format.encoding == "sparse" else 1


def _extent(target: Tensor) -> tuple[float, float]:
    if target.ndim == 1 and target.numel() <= 128 and not target.is_floating_point():
        labels = target.tolist()  # quicker than a kernel
        return min(labels), max(labels)
    low, high = (comparable(target) if target.itemsize > 1 else target).aminmax()
    return low.item(), high.item()


def _refuse_wrong(format: OutputFormat, target: Tensor) -> Tensor:
    """Returns where the labels are out of range, for a caller whose error comes late."""
    target, slack = comparable(target), _LABEL_NOISE if format.encoding == "binary" else 0
    wrong = ~((target >= -slack) & (target <= _top(format) + slack))
    if format.encoding != "one_hot":  # only a label can be padding
        wrong &= is_counted(format, target)
    if format.encoding != "sparse":
        message = (
            "Binary and one-hot targets must lie in [0, 1], but the target holds {:g}. Rescale them, or use "
            "'sparse_categorical_crossentropy' for class indices."
        )
    else:
        if target.is_floating_point():
            message = (
                "Class labels must be whole numbers, but the target holds {:g}. Use a regression loss such "
                "as 'mse', or 'categorical_crossentropy' for class probabilities."
            )
            refuse_any((target.frac() != 0) & is_counted(format, target), target, message)
        message = (
            f"The target holds the label {{:g}}, but the output has {format.classes} classes, 0 to "
            f"{_top(format)}. Number the classes from 0, widen the last layer, or mark padding with "
            f"{PADDING}."
        )
    refuse_any(wrong, target, message)
    return wrong


def _check_rule(format: OutputFormat, target: Tensor) -> None:
    if format.rule == "not 0":
        message = (
            "The loss needs labels of 1 and -1, but the target holds 0, from which it cannot learn. "
            "Pass 2 * y - 1."
        )
        refuse_any(target == 0, target, message)
    elif format.encoding == "one_hot" and target.ndim > 1:
        message = (
            "The output is read as one class per row, but a row of the target does not sum to 1. If rows "
            "have several labels or none, use a binary loss such as BCEWithLogitsLoss, or "
            "compile(task='multilabel'). To keep such rows as class scores, use compile(task='multiclass')."
        )
        wrong = off_one(unsigned(format, target), one_hot_axis(format))
        refuse_any(wrong, wrong, message)
