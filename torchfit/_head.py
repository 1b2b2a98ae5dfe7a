"""How one output and its target are read: the encoding, logits or probabilities, and the class axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchfit._tree import describe

PADDING = -100
# A function whose first parameter has one of these names takes the target first, as in Keras.
TARGET_NAMES = ("y", "y_true", "target", "targets", "label", "labels")
_MAIN_KEYS = ("logits", "out")  # torchvision's segmentation models give "out"

# "binary" covers multi-label outputs. "classes" asks `settle` to choose among the three before it.
Encoding = Literal["values", "binary", "sparse", "one_hot", "classes"]
Scale = Literal["logits", "probabilities", "log_probabilities"]


class Head(NamedTuple):
    """The reading of one output. A loss or metric states what it knows; `settle` fills in the rest."""

    encoding: Encoding | None = None  # None: the user's own code reads the raw output
    scale: Scale | None = None
    axis: int | None = None  # the class axis, 1 or -1
    ignore: int = PADDING  # a label that counts nowhere, besides PADDING
    classes: int = 0
    channels_first: bool = False  # torch's convention: axis 1 wins when both axes fit
    signed: bool = False  # a hinge loss's negative label may be -1 as well as 0

    @property
    def classifies(self) -> bool:
        return self.encoding not in (None, "values")

    def over(self, base: Head) -> Head:
        """A metric's wishes, completed from the head that the loss settled."""
        follows_base = self.encoding == "classes" and base.classifies
        return base._replace(
            encoding=base.encoding if follows_base else self.encoding,
            scale=self.scale or base.scale,
            axis=base.axis if self.axis is None else self.axis,
            ignore=base.ignore if self.ignore == PADDING else self.ignore,
        )


def main_tensor(output: Any) -> Tensor:
    """What built-in losses and metrics read: the output, a tuple's first item, or a mapping's main one."""
    item = output[0] if isinstance(output, (tuple, list)) and output else output
    if isinstance(output, Mapping):
        item = next((output[key] for key in output if key in _MAIN_KEYS or len(output) == 1), None)
    if not isinstance(item, Tensor):
        raise TypeError(
            f"A built-in loss or metric needs a tensor, but the module returned {describe(output)}. Give a "
            "dict of losses by output name, or subclass Model with\n"
            "    def compute_loss(self, x, y, y_pred, sample_weight=None):\n"
            "        return super().compute_loss(x, y, y_pred[...], sample_weight)"
        )
    return item


def same_rows(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes differ only by axes of length 1, as (N,) and (N, 1) do."""
    return first[:1] == second[:1] and [n for n in first if n != 1] == [n for n in second if n != 1]


def _without(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    lengths = list(shape)
    del lengths[axis]
    return tuple(lengths)


def _label_axes(prediction: Tensor, target: Tensor) -> list[int]:
    """The axes that could hold the classes if `target` holds labels."""
    axes = [-1, 1][: max(prediction.ndim - 1, 0)]
    wide = [axis for axis in axes if prediction.shape[axis] > 1]
    return [axis for axis in wide if same_rows(_without(prediction.shape, axis), target.shape)]


def unsigned(head: Head, target: Tensor) -> Tensor:
    """`target` with a hinge loss's label -1 as 0, for a metric that reads classes."""
    is_signed = head.signed and head.classifies and target.dtype.is_signed
    return target.where(target != -1, 0) if is_signed else target


def _infer_encoding(head: Head, prediction: Tensor, target: Tensor) -> Encoding:
    if not same_rows(prediction.shape, target.shape):
        return "sparse"
    axis = _one_hot_axis(head)
    if prediction.ndim < 2 or prediction.shape[axis] == 1 or prediction.shape[1] == 1:
        return "binary"
    totals = unsigned(head, target).reshape(prediction.shape).sum(axis, dtype=torch.float32)
    return "one_hot" if bool(((totals - 1).abs() < 1e-3).all()) else "binary"


def _one_hot_axis(head: Head) -> int:
    return head.axis if head.axis is not None else 1 if head.channels_first else -1


def settle(head: Head, output: Any, target: Any) -> Head:
    """Complete `head` from the shapes of the first batch."""
    if not head.classifies:
        return head
    prediction, target = main_tensor(output), _tensor_target(target)
    encoding = _infer_encoding(head, prediction, target) if head.encoding == "classes" else head.encoding
    if encoding == "binary":
        return head._replace(encoding=encoding, classes=2)
    axes = [_one_hot_axis(head)]
    if encoding == "sparse" and head.axis is None:
        axes = _label_axes(prediction, target)
        if len(axes) > 1 and not head.channels_first:
            raise ValueError(
                f"The classes could lie on axis 1 or on the last axis of the output {describe(prediction)}. "
                "Say which with `axis=`, as in torchfit.losses.SparseCategoricalCrossentropy(axis=-1)."
            )
    if not axes or prediction.ndim < 2 or prediction.shape[axes[-1]] < 2:
        raise _mismatch(encoding, prediction, target)
    return head._replace(encoding=encoding, axis=axes[-1], classes=prediction.shape[axes[-1]])


def _tensor_target(target: Any) -> Tensor:
    if target is None:
        raise ValueError(
            "A built-in loss or metric needs a target: pass `y`, or batches of (inputs, target). An "
            "autoencoder's target is its input, as in fit(x, x)."
        )
    if not isinstance(target, Tensor):
        raise TypeError(
            f"The target must be a tensor of numbers, but is {describe(target)}. Turn text labels into class "
            "indices, give several targets one loss each, or subclass Model with\n"
            "    def compute_loss(self, x, y, y_pred, sample_weight=None):\n"
            "        return super().compute_loss(x, y[...], y_pred, sample_weight)"
        )
    return target


def _mismatch(encoding: Encoding | None, prediction: Tensor, target: Tensor) -> ValueError:
    if encoding in ("sparse", "one_hot") and prediction.shape[1:].numel() == 1:
        fix = "An output with one unit takes 'binary_crossentropy'."
    elif encoding == "sparse":
        fix = "It needs one class index per row or position; one-hot targets take 'categorical_crossentropy'."
    elif encoding != "values" and _label_axes(prediction, target):
        fix = "Class indices take 'sparse_categorical_crossentropy'."
    elif prediction.ndim == 3 and same_rows(_without(prediction.shape, 1), target.shape):
        fix = "If the module returns every time step, keep the last one, as in output[:, -1]."
    else:
        fix = "They would broadcast or fail: give both the same shape."
        if target.ndim == 1 and not target.is_floating_point():
            fix += " Class labels take 'sparse_categorical_crossentropy'; an autoencoder needs (x, x)."
    return ValueError(f"The target {describe(target)} does not fit the output {describe(prediction)}. {fix}")


def align(head: Head, output: Any, target: Any) -> tuple[Tensor, Tensor]:
    """The prediction in at least float32, and its target in the shape and dtype that `head` implies.

    A "values" target keeps its dtype, so that float64 targets can be scored without rounding.
    """
    prediction = output
    if type(output) is not Tensor or type(target) is not Tensor or head.signed:
        prediction, target = main_tensor(output), unsigned(head, _tensor_target(target))
    if prediction.dtype not in (torch.float32, torch.float64):
        prediction = prediction.float()
    shape: Sequence[int] = prediction.shape
    if head.axis is not None and head.encoding in ("sparse", "one_hot"):
        if len(shape) < 2 or shape[head.axis] != head.classes:
            raise ValueError(
                f"The output {describe(prediction)} does not have {head.classes} classes on axis "
                f"{head.axis}, as the first batch had. Name the class axis with the loss's `axis=`."
            )
        if head.encoding == "sparse":
            shape = _without(shape, head.axis)
    if target.shape != shape:
        if not same_rows(shape, target.shape):
            raise _mismatch(head.encoding, prediction, target)
        target = target.reshape(shape)
    dtype = torch.int64 if head.encoding == "sparse" else prediction.dtype
    return prediction, target if head.encoding == "values" or target.dtype == dtype else target.to(dtype)


def align_for_function(output: Any, target: Any) -> Any:
    """The target as a user's function gets it: (N,) and (N, 1) aligned, floats and flags in its dtype."""
    prediction = output[0] if isinstance(output, (tuple, list)) and output else output
    if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
        return target
    if target.shape != prediction.shape and same_rows(prediction.shape, target.shape):
        target = target.reshape(prediction.shape)
    is_real = target.is_floating_point() or target.dtype is torch.bool
    return target.to(prediction.dtype) if is_real and prediction.is_floating_point() else target


def _comparable(target: Tensor) -> Tensor:
    """Unsigned integers would wrap PADDING around, and the wide ones have next to no kernels."""
    return target.long() if target.dtype is torch.int8 or not target.dtype.is_signed else target


def is_counted(head: Head, target: Tensor) -> Tensor:
    """True wherever `target` is not padding."""
    labels = _comparable(target)
    counted = labels != PADDING
    return counted if head.ignore == PADDING else counted & (labels != head.ignore)


def _extent(target: Tensor) -> tuple[float, float]:
    if target.ndim == 1 and target.numel() <= 128 and not target.is_floating_point():
        labels = target.tolist()  # quicker than a kernel
        return min(labels), max(labels)
    low, high = (_comparable(target) if target.itemsize > 1 else target).aminmax()
    return low.item(), high.item()


def check_labels(head: Head, target: Any) -> bool:
    """Refuse labels that `head` cannot hold, and tell whether any are padding. Reads `target` on the host."""
    if head.encoding == "values" or not isinstance(target, Tensor) or not target.numel():
        return False
    if head.encoding is None:
        return not target.is_floating_point() and not is_counted(head, target).all()
    top, target = head.classes - 1 if head.encoding == "sparse" else 1, unsigned(head, target)
    if head.encoding == "sparse" and target.is_floating_point() and (fractions := target.frac() != 0).any():
        raise ValueError(
            f"Class labels must be whole numbers, but the target holds {target[fractions][0].item():g}. Use "
            "a regression loss such as 'mse', or 'categorical_crossentropy' for class probabilities."
        )
    low, high = _extent(target)
    if low >= 0 and high <= top and not 0 <= head.ignore <= top:
        return False
    target = _comparable(target)
    counted = is_counted(head, target) | (head.encoding == "one_hot")  # only a label can be padding
    wrong = target[counted & ~((target >= 0) & (target <= top))]
    if len(wrong) and head.encoding == "sparse":
        raise ValueError(
            f"The target holds the label {wrong[0].item():g}, but the output has {head.classes} classes, 0 "
            f"to {top}. Number the classes from 0, widen the last layer, or mark padding with {PADDING}."
        )
    if len(wrong):
        raise ValueError(
            f"Binary and one-hot targets must lie in [0, 1], but the target holds {wrong[0].item():g}. "
            "Rescale them, or use 'sparse_categorical_crossentropy' for class indices."
        )
    return not counted.all()


def probabilities(head: Head, prediction: Tensor) -> Tensor:
    """`prediction` as probabilities, with its axes as they were."""
    if head.scale == "probabilities":
        return prediction
    if head.encoding in ("sparse", "one_hot"):
        return prediction.softmax(_one_hot_axis(head))
    return prediction.exp() if head.scale == "log_probabilities" else prediction.sigmoid()


def spread_weight(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Weights per row or per time step, shaped to multiply values of `shape` along their leading axes."""
    while weight.ndim > 1 and weight.shape[-1] == 1:
        weight = weight.squeeze(-1)
    if weight.ndim > len(shape) or tuple(shape[: weight.ndim]) != weight.shape:
        if same_rows(shape, weight.shape):
            return weight.reshape(shape)
        raise ValueError(
            f"`sample_weight` of shape {list(weight.shape)} does not fit values of shape {list(shape)}. "
            "Give one weight per row, or one per time step."
        )
    return weight.reshape((*weight.shape, *[1] * (len(shape) - weight.ndim)))
