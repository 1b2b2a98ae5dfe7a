"""`class_weight`, turned into a weight for each target."""

from __future__ import annotations

import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchfit._base.devices import send
from torchfit._base.labels import guard_labels
from torchfit._base.output_format import PADDING, Encoding, OutputFormat, align, main_tensor, settle, unsigned
from torchfit._base.tree import describe


class ClassWeights:
    def __init__(self, class_weight: Any, read_targets: Callable[[], Iterable[Any]]) -> None:
        self.given: Mapping[int, float] | None = None
        # Only the first forward shows whether targets are labels or one-hot on some axis. So they are
        # counted in each way, by their number of axes and the class axis, which is None for labels.
        self.counts: defaultdict[tuple[int, int | None], Counter[int]] = defaultdict(Counter)
        self.settled: tuple[OutputFormat, Tensor] | None = None
        if isinstance(class_weight, Mapping) and all(map(_is_weighted_class, class_weight.items())):
            self.given = {int(label): float(weight) for label, weight in class_weight.items()}
        elif isinstance(class_weight, str) and class_weight == "balanced":
            for target in read_targets():
                self._count(target)
        else:
            raise ValueError(
                "`class_weight` must be 'balanced' or a dict from class index to a weight of 0 or more, but "
                f"is {class_weight!r}. With several outputs, pass `sample_weight` as a dict by output."
            )

    def _count(self, target: Any) -> None:
        for axis in (None, 1, -1):
            if isinstance(target, Tensor) and (axis is None or target.ndim > 1):
                if axis is None:
                    labels = target.float().round().long()
                else:
                    top, labels = target.float().max(axis)
                    labels = labels[top > 0]  # a row of zeros is padding
                values, times = labels.unique(return_counts=True)
                counts = self.counts[target.squeeze(-1).ndim if target.ndim > 1 else 1, axis]
                counts.update(dict(zip(values.tolist(), times.tolist(), strict=True)))

    def _table(self, format: OutputFormat, soft_ndim: int, checked: bool) -> Tensor:
        weights = self.given
        if weights is None:
            counts: Counter[int] = Counter()
            for (ndim, axis), found in self.counts.items():
                is_soft = format.encoding != "binary" and ndim == soft_ndim
                counts.update(found if axis == (format.axis if is_soft else None) else {})
            present: Counter[int] = Counter()
            for label, n in counts.items():
                if label not in (PADDING, format.ignore):
                    present[0 if format.signed and label == -1 else label] += n
            weights = {
                label: present.total() / (len(present) * n) for label, n in present.items() if label >= 0
            }
        elif checked and (wrong := [label for label in weights if label >= format.classes]):
            raise ValueError(
                f"`class_weight` names class {wrong[0]}, but the classes are 0 to {format.classes - 1}."
            )
        # The last entry serves every label that is not listed, padding included.
        return torch.tensor([weights.get(label, 1.0) for label in range(max(weights, default=0) + 2)])

    def weigh(self, loss_format: OutputFormat, output: Any, target: Any) -> Tensor:
        """The weight of each target. `output` is None when the user's step has yet to call the module."""
        if self.settled is None:
            if not isinstance(target, Tensor):
                raise ValueError(
                    f"`class_weight` needs a single output with class labels, but the target is "
                    f"{describe(target)}. Pass `sample_weight`."
                )
            format = _classes(loss_format, output, target)
            checked = loss_format.classifies and output is not None
            soft_ndim = target.ndim if format.encoding == "one_hot" else 0
            soft_ndim = soft_ndim if output is None else main_tensor(output).ndim
            self.settled = format, send(self._table(format, soft_ndim, checked), target.device)
        format, table = self.settled
        if output is not None:
            format = format.for_target(main_tensor(output).ndim, target)
        if format.rule is not None and not loss_format.classifies:  # else the loss has checked it
            guard_labels(format, target)
        target = unsigned(format, target).float() if output is None else align(format, output, target)[1]
        labels = target.argmax(format.axis) if format.encoding == "one_hot" else target.round().long()
        return table[labels.clamp(-1, len(table) - 1)]


def _classes(loss_format: OutputFormat, output: Any, target: Tensor) -> OutputFormat:
    """How the target names its classes."""
    if loss_format.task == "regression":  # Keras weighs its targets as the classes that they round to
        loss_format = loss_format._replace(task=None)
    if output is not None:
        format = settle(OutputFormat("classes").over(loss_format), output, target)
        if loss_format.encoding == "values" and format.encoding == "binary" and target.shape[1:].numel() > 1:
            return settle(
                format._replace(encoding="one_hot", rule=None), output, target
            )  # as Keras reads such rows
        return format
    if loss_format.encoding in ("sparse", "binary"):
        return loss_format
    encoding: Encoding = "one_hot" if loss_format.encoding == "one_hot" else "classes"
    return settle(loss_format._replace(encoding=encoding), target, target)


def _is_weighted_class(item: tuple[Any, Any]) -> bool:
    label, weight = item
    is_index = isinstance(label, numbers.Real) and float(label) >= 0 and float(label).is_integer()
    return is_index and isinstance(weight, (numbers.Real, Tensor)) and 0 <= float(weight) < math.inf
