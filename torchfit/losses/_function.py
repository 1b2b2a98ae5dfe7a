"""Losses whose formula we do not know: functions, and modules with a `forward` of their own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchfit._contracts import Scored
from torchfit._head import PADDING, TARGET_NAMES, Head, align_for_function, is_counted, same_rows
from torchfit._tree import describe, map_tensors
from torchfit.losses._arguments import snake_case
from torchfit.losses._criterion import BaseCriterion, Unreduced


def _parameters(function: Callable[..., Any]) -> list[str]:
    """The positional parameters to fill: the first two, and any other that has no default."""
    try:
        found = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a function written in C
        return ["prediction", "target"]
    parameters = list(found.parameters.values())
    names = [
        parameter.name
        for position, parameter in enumerate(parameters)
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        and (position < 2 or parameter.default is parameter.empty)
    ]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        names += ["prediction", "target"][len(names) :]
    if not names:
        raise TypeError(f"A `loss` function must take (prediction, target), but {function!r} takes nothing.")
    return names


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
    def __init__(self, function: Callable[..., Any], owner: Any = None, target_first: bool = False) -> None:
        """`owner` is the object that `function` is a method of."""
        owner = function if owner is None else owner
        settings = owner.keywords if isinstance(owner, functools.partial) else getattr(owner, "__dict__", {})
        self.function = function
        self.name = name_of(owner)
        self.module = owner if isinstance(owner, nn.Module) else None
        self.reduction = settings.get("reduction", "mean")
        ignore = settings.get("ignore_index")
        self.head = Head(ignore=ignore if isinstance(ignore, int) else PADDING)
        self.parameters = ["y_true", "y_pred"] if target_first else _parameters(function)

    def _arguments(self, output: Any, target: Any) -> list[Any]:
        names = self.parameters
        if len(names) == 1:
            return [output]
        if len(names) == 2:
            return [target, output] if names[0] in TARGET_NAMES else [output, target]
        outputs = _items(output)
        slots = [i for i, name in enumerate(names) if name in TARGET_NAMES or name.startswith("target_")]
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

    def unreduced(self, scored: Scored) -> Unreduced:
        return self.run(self.function, scored)

    def run(self, function: Callable[..., Any], scored: Scored) -> Unreduced:
        target = align_for_function(scored.output, scored.target)
        # A copy, since the function may write to it, as in `y[y == 0] = -1`.
        values = function(*self._arguments(scored.output, map_tensors(Tensor.clone, target)))
        if not isinstance(values, Tensor) or not values.is_floating_point():
            raise TypeError(
                f"The loss {self.name!r} must return a float tensor, with one value or one per row, but "
                f"returned {describe(values)}. Compute it with torch operations, without `.item()`."
            )
        values = values.float() if values.itemsize < 4 else values
        if values.shape == (1,) and self.count_rows(scored) > 1:
            values = values[0]
        if not isinstance(target, Tensor) or len(self.parameters) == 1:
            return Unreduced(values)
        counted = is_counted(self.head, target) if scored.padded and not target.is_floating_point() else None
        if values.ndim == 0:
            return Unreduced(values, size=target.numel() if counted is None else counted.sum())
        if values.shape == (target.numel(),) and target.ndim > 1:  # positions that the function flattened
            values = values.reshape(target.shape if target.shape[1:].numel() > 1 else -1)
        if counted is not None and same_rows(values.shape, target.shape):
            return Unreduced(values, counted.reshape(values.shape))
        return Unreduced(values)
