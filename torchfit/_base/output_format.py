"""How one output and its target are read: the encoding, logits or probabilities, and the class axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchfit._base.tree import describe

PADDING = -100

MAIN_KEYS = ("logits", "out")  # torchvision's segmentation models give "out"
_BOTH_FORMS = " Where the two forms alternate, as under MixUp, use 'crossentropy' or nn.CrossEntropyLoss."

Task = Literal["binary", "multiclass", "multilabel", "regression", "next_token"]
# "binary" covers multi-label outputs. "classes" has `settle` choose "binary", "sparse" or "one_hot".
Encoding = Literal["values", "binary", "sparse", "one_hot", "classes"]
Scale = Literal["logits", "probabilities", "log_probabilities"]

ONE_OF_SEVERAL = ("multiclass", "next_token")  # the tasks in which the classes exclude each other


class OutputFormat(NamedTuple):
    """How one output is read. A loss or metric states what it knows, and `settle` fills in the rest.

    Backups hold it as a plain tuple, so a new field goes last and has a default.
    """

    encoding: Encoding | None = None  # None: the user's own code reads the raw output
    scale: Scale | None = None
    axis: int | None = None  # the class axis, 1 or -1
    ignore: int = PADDING  # a label that counts nowhere, besides PADDING
    classes: int = 0
    channels_first: bool = False  # torch's convention: axis 1 wins when both axes fit
    signed: bool = False  # a hinge loss's negative label may be -1 as well as 0
    task: Task | None = None
    rule: Literal["sums to 1", "not 0"] | None = None  # what the targets of every batch must satisfy
    # Targets that the user's loss leaves out: (v, v) is one value, and (low, high) all between the two.
    masked: tuple[tuple[float, float], ...] = ()
    masks_nan: bool = False
    squashed: bool = False  # the user's loss was seen to apply a softmax or sigmoid to the output

    @property
    def classifies(self) -> bool:
        return self.encoding not in (None, "values")

    @property
    def has_masks(self) -> bool:
        return self.masks_nan or bool(self.masked)

    def over(self, base: OutputFormat) -> OutputFormat:
        """What a metric states, completed from the format that the loss has settled."""
        # A binary loss may train classes that exclude each other, if the user has declared that.
        differs = base.encoding == "binary" and base.task in ONE_OF_SEVERAL
        follows_base = self.encoding == "classes" and base.classifies and not differs
        return base._replace(
            encoding=base.encoding if follows_base else self.encoding,
            scale=self.scale or base.scale,
            axis=base.axis if self.axis is None else self.axis,
            ignore=base.ignore if self.ignore == PADDING else self.ignore,
        )

    def for_target(self, ndim: int, target: Any) -> OutputFormat:
        """This format, with the encoding that `target` has. Under MixUp, batches alternate between two."""
        if self.encoding not in ("sparse", "one_hot") or not isinstance(target, Tensor):
            return self
        is_soft = target.ndim == ndim and target.shape[self.axis or -1] == self.classes
        encoding: Encoding = "one_hot" if is_soft else "sparse"
        return self if encoding == self.encoding else self._replace(encoding=encoding)


def main_tensor(output: Any) -> Tensor:
    """What built-in losses and metrics read: the output, a tuple's first item, or a mapping's main one."""
    item = output[0] if isinstance(output, (tuple, list)) and output else output
    if isinstance(output, Mapping):
        item = next((output[key] for key in output if key in MAIN_KEYS or len(output) == 1), None)
    if not isinstance(item, Tensor):
        raise TypeError(
            f"A built-in loss or metric needs a tensor, but the module returned {describe(output)}. Give a "
            "dict of losses by output name, or subclass Model with\n"
            "    def compute_loss(self, x, y, y_pred, sample_weight=None):\n"
            "        return super().compute_loss(x, y, y_pred[...], sample_weight)"
        )
    return item


def main_or_none(output: Any) -> Tensor | None:
    try:
        return main_tensor(output)
    except TypeError:
        return None


def same_rows(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes differ only by axes of length 1, as (N,) and (N, 1) do."""
    return first[:1] == second[:1] and [n for n in first if n != 1] == [n for n in second if n != 1]


def _without(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    lengths = list(shape)
    del lengths[axis]
    return tuple(lengths)


def label_axes(prediction: Tensor, target: Tensor) -> list[int]:
    """The axes that could hold the classes if `target` holds labels."""
    axes = [-1, 1][: max(prediction.ndim - 1, 0)]
    wide = [axis for axis in axes if prediction.shape[axis] > 1]
    return [axis for axis in wide if same_rows(_without(prediction.shape, axis), target.shape)]


def unsigned(format: OutputFormat, target: Tensor) -> Tensor:
    """`target` with a hinge loss's label -1 as 0, for a metric that reads classes."""
    is_signed = format.signed and format.classifies and target.dtype.is_signed
    return target.where(target != -1, 0) if is_signed else target


def has_one_unit(prediction: Tensor, axis: int = -1) -> bool:
    return prediction.ndim < 2 or 1 in (prediction.shape[1], prediction.shape[axis])


def off_one(target: Tensor, axis: int) -> Tensor:
    """True wherever the sum along `axis` is not 1."""
    return ~((target.sum(axis, dtype=torch.float32) - 1).abs() < 1e-3)


def sums_to_one(target: Tensor, axis: int) -> bool:
    """Whether `target` holds one class, or one distribution over the classes, along `axis`."""
    return not off_one(target, axis).any()


def _with_encoding(format: OutputFormat, prediction: Tensor, target: Tensor) -> OutputFormat:
    """`format` with "classes" narrowed down. Without a task, this batch decides and later ones must agree."""
    axis = one_hot_axis(format)
    if format.task == "regression":
        raise ValueError("It reads classes, but the task is regression. Name another in compile(task=...).")
    if not same_rows(prediction.shape, target.shape):
        return format._replace(encoding="sparse")
    if format.task in ("binary", "multilabel") or has_one_unit(prediction, axis):
        return format._replace(encoding="binary")
    if format.task is not None:
        return format._replace(encoding="one_hot")
    if sums_to_one(unsigned(format, target).reshape(prediction.shape), axis):
        return format._replace(encoding="one_hot", rule="sums to 1")
    return format._replace(encoding="binary")


def one_hot_axis(format: OutputFormat) -> int:
    return format.axis if format.axis is not None else 1 if format.channels_first else -1


def settle(format: OutputFormat, output: Any, target: Any) -> OutputFormat:
    """Complete `format` from the shapes of the first batch."""
    if not format.classifies:
        return format
    prediction, target = main_tensor(output), _tensor_target(target)
    if format.encoding == "classes":
        format = _with_encoding(format, prediction, target)
    encoding = format.encoding
    if encoding == "binary":
        return format._replace(classes=2)
    axes = [one_hot_axis(format)]
    if encoding == "sparse" and format.axis is None:
        axes = label_axes(prediction, target)
        if len(axes) > 1 and not format.channels_first:
            raise ValueError(
                f"The classes could lie on axis 1 or on the last axis of the output {describe(prediction)}. "
                "Say which with `axis=`, as in torchfit.losses.SparseCategoricalCrossentropy(axis=-1)."
            )
    if not axes or prediction.ndim < 2 or prediction.shape[axes[-1]] < 2:
        raise _mismatch(encoding, prediction, target)
    return format._replace(axis=axes[-1], classes=prediction.shape[axes[-1]])


def _tensor_target(target: Any) -> Tensor:
    if target is None:
        raise ValueError(
            "A built-in loss or metric needs a target: pass `y`, or batches of (inputs, target). An "
            "autoencoder's target is its input, as in fit(x, x), or as images_from_directory gives it with "
            "labels='input'."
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
        fix += _BOTH_FORMS
    elif encoding != "values" and label_axes(prediction, target):
        fix = "Class indices take 'sparse_categorical_crossentropy'." + _BOTH_FORMS
    elif prediction.ndim == 3 and same_rows(_without(prediction.shape, 1), target.shape):
        fix = "If the module returns every time step, keep the last one, as in output[:, -1]."
    else:
        fix = "They would broadcast or fail: give both the same shape."
        if target.ndim == 1 and not target.is_floating_point():
            fix += " Class labels take 'sparse_categorical_crossentropy'; an autoencoder needs (x, x)."
    return ValueError(f"The target {describe(target)} does not fit the output {describe(prediction)}. {fix}")


def align(format: OutputFormat, output: Any, target: Any) -> tuple[Tensor, Tensor]:
    """The prediction in at least float32, and its target in the shape and dtype that `format` implies.

    A "values" target keeps its dtype, so that float64 targets can be scored without rounding.
    """
    prediction = output
    if type(output) is not Tensor or type(target) is not Tensor or format.signed:
        prediction, target = main_tensor(output), unsigned(format, _tensor_target(target))
    if prediction.dtype not in (torch.float32, torch.float64):
        prediction = prediction.float()
    shape: Sequence[int] = prediction.shape
    if format.axis is not None and format.encoding in ("sparse", "one_hot"):
        if len(shape) < 2 or shape[format.axis] != format.classes:
            raise ValueError(
                f"The output {describe(prediction)} does not have {format.classes} classes on axis "
                f"{format.axis}, as the first batch had. Name the class axis with the loss's `axis=`."
            )
        if format.encoding == "sparse":
            shape = _without(shape, format.axis)
    if target.shape != shape:
        if not same_rows(shape, target.shape):
            raise _mismatch(format.encoding, prediction, target)
        target = target.reshape(shape)
    dtype = torch.int64 if format.encoding == "sparse" else prediction.dtype
    if format.masks_nan and dtype is torch.int64 and target.is_floating_point():
        target = target.nan_to_num(PADDING)  # an integer has no NaN
    return prediction, target if format.encoding == "values" or target.dtype == dtype else target.to(dtype)


def align_for_function(output: Any, target: Any) -> Any:
    """The target as a user's function gets it: (N,) and (N, 1) aligned, floats and flags in its dtype."""
    prediction = output[0] if isinstance(output, (tuple, list)) and output else output
    if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
        return target
    if target.shape != prediction.shape and same_rows(prediction.shape, target.shape):
        target = target.reshape(prediction.shape)
    is_real = target.is_floating_point() or target.dtype is torch.bool
    if not (is_real and prediction.is_floating_point()):
        return target
    # Half precision would round a target such as 1001.5.
    keeps_precision = prediction.itemsize < 4 <= target.itemsize
    return target.to(torch.float32 if keeps_precision else prediction.dtype)


def comparable(target: Tensor) -> Tensor:
    """Unsigned integers would wrap PADDING around, and the wide ones have next to no kernels."""
    return target.long() if target.dtype is torch.int8 or not target.dtype.is_signed else target


def is_counted(format: OutputFormat, target: Tensor) -> Tensor:
    """True wherever `target` is neither padding nor masked by the user's loss."""
    labels = comparable(target)
    # A number to predict may well be -100. A hinge loss's "values" are labels.
    is_number = format.has_masks and labels.is_floating_point() and not (format.classifies or format.signed)
    counted = torch.ones_like(labels, dtype=torch.bool) if is_number else labels != PADDING
    if format.ignore != PADDING:
        counted = counted & (labels != format.ignore)
    for low, high in format.masked:
        counted = counted & (labels != low if low == high else ~((low < labels) & (labels < high)))
    return counted & ~labels.isnan() if format.masks_nan and labels.is_floating_point() else counted


def may_leave_out(format: OutputFormat) -> bool:
    """Whether single targets of this format may be padding. One-hot targets have no padding label."""
    return format.encoding in ("sparse", "binary") or (format.encoding == "values" and format.has_masks)


def probabilities(format: OutputFormat, prediction: Tensor) -> Tensor:
    """`prediction` as probabilities, with its axes as they were."""
    prediction = prediction.float() if prediction.itemsize < 4 else prediction
    if format.scale == "probabilities":
        return prediction
    if format.encoding in ("sparse", "one_hot"):
        return prediction.softmax(one_hot_axis(format))
    return prediction.exp() if format.scale == "log_probabilities" else prediction.sigmoid()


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
