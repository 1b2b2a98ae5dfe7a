"""Losses whose formula we do not know: functions, and modules with a `forward` of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.contracts import Joining, LossTerm, ScoredOutput
from torchfit._base.output_format import PADDING, OutputFormat, align_for_function, is_counted, same_rows
from torchfit._base.tree import describe, map_tensors
from torchfit.losses._arguments import snake_case
from torchfit.losses._criterion import BaseCriterion, Unreduced
from torchfit.losses._order import names_target, parameter_names, takes_target_first


def name_of(loss: Any) -> str:
    loss = loss.func if isinstance(loss, functools.partial) else loss
    name = getattr(loss, "name", None)
    return (
        name
        if isinstance(name, str)
        else snake_case(getattr(loss, "__name__", type(loss).__name__).strip("<>"))
    )


def _items(tree: Any) -> list[Any]:
    return list(tree) if isinstance(tree, (tuple, list)) else [tree]


class FunctionCriterion(BaseCriterion):
    joining = Joining()  # its first call shows how it reduces a batch

    def __init__(self, function: Callable[..., Any], owner: Any = None, target_first: bool = False) -> None:
        """`owner` is the object that `function` is a method of."""
        owner = function if owner is None else owner
        settings = owner.keywords if isinstance(owner, functools.partial) else getattr(owner, "__dict__", {})
        self.function = function
        self.name = name_of(owner)
        self.module = owner if isinstance(owner, nn.Module) else None
        self.reduction = settings.get("reduction", "mean")
        ignore = settings.get("ignore_index")
        self.format = OutputFormat(ignore=ignore if isinstance(ignore, int) else PADDING)
        self.parameters = ["y_true", "y_pred"] if target_first else parameter_names(function)
        if not self.parameters:
            raise TypeError(
                f"A `loss` function must take (prediction, target), but {function!r} takes nothing."
            )
        self.target_first = takes_target_first(self.parameters)

    def _arguments(self, output: Any, target: Any) -> list[Any]:
        names = self.parameters
        if len(names) == 1:
            return [output]
        if len(names) == 2:
            return [target, output] if self.target_first else [output, target]
        outputs = _items(output)
        slots = [i for i, name in enumerate(names) if names_target(name)]
        if not slots and len(outputs) == len(names) - 1:
            slots = [len(outputs)]
        targets = _items(target) if len(slots) > 1 else [target] * len(slots)
        if len(targets) != len(slots) or len(outputs) + len(slots) != len(names):
            raise TypeError(
                f"The loss {self.name!r} takes ({', '.join(names)}), but the module returned "
                f"{describe(output)} and the target is {describe(target)}. Return a tuple with one item for "
                "each parameter that is not a target, or wrap the loss in a function of (prediction, target)."
            )
        return [(targets if i in slots else outputs).pop(0) for i in range(len(names))]

    def unreduced(self, scored: ScoredOutput) -> Unreduced:
        return self.by_position(self.call(self.function, scored.output, scored.target), scored)

    def reduced(self, unreduced: Unreduced, scored: ScoredOutput) -> LossTerm:
        term = super().reduced(unreduced, scored)
        return LossTerm(term.value, self.count_rows(scored), summed=True) if self.joining.summed else term

    def call(self, function: Callable[..., Any], output: Any, target: Any) -> Tensor:
        target = align_for_function(output, target)
        if getattr(target, "dtype", None) is torch.float32 and getattr(output, "itemsize", 4) < 4:
            # Some of torch's losses need both in one dtype. It is float32, unless the loss has its own.
            own = next((one.dtype for one in self.module.parameters()), None) if self.module else None
            output, target = (one.to(own or torch.float32) for one in (output, target))
        # A copy, since the function may write to it, as in `y[y == 0] = -1`.
        target = map_tensors(Tensor.clone, target)
        values = function(*self._arguments(output, target))
        if not isinstance(values, Tensor) or not values.is_floating_point():
            raise TypeError(
                f"The loss {self.name!r} must return a float tensor, with one value or one per row, but "
                f"returned {describe(values)}. Compute it with torch operations, without `.item()`."
            )
        return values.float() if values.itemsize < 4 else values

    def by_position(self, values: Tensor, scored: ScoredOutput) -> Unreduced:
        """What the function has returned, with the targets that it stands for."""
        format, output, target, _, padded = scored
        if values.shape == (1,) and self.count_rows(scored) > 1:
            values = values[0]
        if not isinstance(target, Tensor) or len(self.parameters) == 1:
            return Unreduced(values)
        if values.ndim == 0:
            return Unreduced(
                values, size=self.joining.size(format, getattr(output, "ndim", 0), target, padded=padded)
            )
        may_skip = padded and (format.has_masks or not target.is_floating_point())
        counted = is_counted(format, target) if may_skip else None
        if values.shape == (target.numel(),) and target.ndim > 1:  # positions that the function flattened
            values = values.reshape(target.shape if target.shape[1:].numel() > 1 else -1)
        if counted is not None and same_rows(values.shape, target.shape):
            return Unreduced(values, counted.reshape(values.shape))
        return Unreduced(values)
