"""Checks that a batch's labels are ones that its head can hold."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from torchfit._head import PADDING, Head, comparable, is_counted, off_one, one_hot_axis, unsigned
from torchfit._late_checks import refuse_any, run_late_checks

_LABEL_NOISE = 0.3  # a GAN's labels are often jittered past 0 and 1


def check_labels(head: Head, target: Any) -> bool:
    """Refuse labels that `head` cannot hold, and tell whether any are padding. It waits for the device."""
    if not isinstance(target, Tensor) or not target.numel():
        return False
    if head.rule is not None:
        _check_rule(head, target)
    if not head.classifies:
        if target.is_floating_point() and not head.masked:
            return head.masks_nan and math.isnan(target.sum().item())
        return (head.encoding is None or bool(head.masked)) and not is_counted(head, target).all()
    target = unsigned(head, target)
    if head.encoding != "sparse" or not target.is_floating_point():
        low, high = _extent(target)
        if low >= 0 and high <= _top(head) and not 0 <= head.ignore <= _top(head) and not head.masked:
            return False
    _refuse_wrong(head, target)
    if not target.is_cpu:
        run_late_checks()
    return head.encoding != "one_hot" and not is_counted(head, target).all()


def guard_labels(head: Head, target: Any) -> tuple[Any, bool]:
    """`check_labels` within a step. It gives the target to go on with, and whether that may hold padding.

    On an accelerator the error may come later. Meanwhile wrong labels read as 0, since one would kill CUDA.
    """
    if not isinstance(target, Tensor) or target.is_cpu:
        return target, check_labels(head, target)
    if head.rule is not None:
        _check_rule(head, target)
    if not head.classifies:
        return target, head.encoding is None or head.has_masks
    return target.masked_fill(_refuse_wrong(head, unsigned(head, target)), 0), head.encoding != "one_hot"


def _top(head: Head) -> int:
    return head.classes - 1 if head.encoding == "sparse" else 1


def _extent(target: Tensor) -> tuple[float, float]:
    if target.ndim == 1 and target.numel() <= 128 and not target.is_floating_point():
        labels = target.tolist()  # quicker than a kernel
        return min(labels), max(labels)
    low, high = (comparable(target) if target.itemsize > 1 else target).aminmax()
    return low.item(), high.item()


def _refuse_wrong(head: Head, target: Tensor) -> Tensor:
    """Returns where the labels are out of range, for a caller whose error comes late."""
    target, slack = comparable(target), _LABEL_NOISE if head.encoding == "binary" else 0
    wrong = ~((target >= -slack) & (target <= _top(head) + slack))
    if head.encoding != "one_hot":  # only a label can be padding
        wrong &= is_counted(head, target)
    if head.encoding != "sparse":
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
            refuse_any((target.frac() != 0) & is_counted(head, target), target, message)
        message = (
            f"The target holds the label {{:g}}, but the output has {head.classes} classes, 0 to "
            f"{_top(head)}. Number the classes from 0, widen the last layer, or mark padding with {PADDING}."
        )
    refuse_any(wrong, target, message)
    return wrong


def _check_rule(head: Head, target: Tensor) -> None:
    if head.rule == "not 0":
        message = (
            "The loss needs labels of 1 and -1, but the target holds 0, from which it cannot learn. "
            "Pass 2 * y - 1."
        )
        refuse_any(target == 0, target, message)
    elif head.encoding == "one_hot" and target.ndim > 1:
        message = (
            "The output is read as one class per row, but a row of the target does not sum to 1. If rows "
            "have several labels or none, use a binary loss such as BCEWithLogitsLoss, or "
            "compile(task='multilabel'). To keep such rows as class scores, use compile(task='multiclass')."
        )
        wrong = off_one(unsigned(head, target), one_hot_axis(head))
        refuse_any(wrong, wrong, message)
