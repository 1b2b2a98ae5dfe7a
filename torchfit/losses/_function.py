"""Losses whose formula we do not know: functions, and modules with a `forward` of their own.

Keras passes the target first and torch passes it last, so the names of the parameters decide the order.
Each word of a name counts for the target or for the prediction. Metric functions follow the same rule.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.contracts import Joining, LossTerm, ScoredOutput
from torchfit._base.output_format import PADDING, OutputFormat, align_for_function, is_counted, same_rows
from torchfit._base.tree import describe, map_tensors
from torchfit.losses._arguments import snake_case
from torchfit.losses._criterion import Criterion, Unreduced

# How strongly each word in a name speaks for the target (above 0) or for the prediction (below 0).
_WORDS = {
    **dict.fromkeys(["true", "truth", "ytrue", "groundtruth", "gt", "gold", "actual", "expected"], 2),
    **dict.fromkeys(["target", "tgt", "trg", "targ", "t", "observed", "obs", "reference", "teacher"], 2),
    **dict.fromkeys(["pred", "ypred", "predict", "predicted", "prediction", "hat", "yhat", "guess"], -3),
    **dict.fromkeys(["estimate", "estimated", "forecast", "fitted", "recon", "reconstruction"], -3),
    **dict.fromkeys(["logit", "output", "out"], -1),
}


def _leaning(name: str) -> int:
    words = [word.lower() for word in re.findall("[A-Za-z][a-z]*", name)]
    score = sum(_WORDS.get(word, _WORDS.get(word.removesuffix("s"), 0)) for word in words)
    # These count for less: in Chainer's `(y, t)` the prediction is `y`, and "label_logits" are no labels.
    hints_at_target = name == "y" or words[-1:] in (["label"], ["labels"])
    return score + 1 if hints_at_target else score


def takes_target_first(names: Sequence[str]) -> bool:
    """Where neither of the first two names tells, the order is torch's: the prediction, then the target."""
    return len(names) > 1 and _leaning(names[0]) > _leaning(names[1])


def _parameters(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """The first two positional parameters and any other without a default, and whether it takes *args."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a function written in C
        return ["first", "second"], False
    names = [
        parameter.name
        for position, parameter in enumerate(parameters)
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        and (position < 2 or parameter.default is parameter.empty)
    ]
    return names, any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The positional parameters that a call must fill."""
    names, takes_more = _parameters(function)
    if not names and isinstance(function, nn.Module):  # Its `__call__` only hands them on to `forward`.
        names, takes_more = _parameters(function.forward)
    return names + ["first", "second"][len(names) :] if takes_more else names


def name_of(owner: object) -> str:
    """The name under which a user's loss or metric is logged."""
    if isinstance(owner, functools.partial):
        owner = owner.func
    if isinstance(name := getattr(owner, "name", None), str):
        return name
    return snake_case(getattr(owner, "__name__", type(owner).__name__).strip("<>"))


def _items(tree: Any) -> list[Any]:
    return list(tree) if isinstance(tree, (tuple, list)) else [tree]


class FunctionCriterion(Criterion):
    """Calls the user's code on the raw output."""

    function: Callable[..., Any]
    joining = Joining()  # how the function reduces a batch, which is set after watching its first call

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
        """With more than two parameters, a tuple output is spread over those that name no target."""
        names = self.parameters
        if len(names) == 1:
            return [output]
        if len(names) == 2:
            return [target, output] if self.target_first else [output, target]
        outputs = _items(output)
        slots = [i for i, name in enumerate(names) if _leaning(name) > 0]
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
        """Match the `values` that the function returned with the targets, to leave padding out."""
        format, output, target, _, padded = scored
        if values.shape == (1,) and self.count_rows(scored) > 1:
            values = values[0]
        if not isinstance(target, Tensor) or len(self.parameters) == 1:
            return Unreduced(values)
        if values.ndim == 0:
            size = self.joining.size(format, getattr(output, "ndim", 0), target, padded=padded)
            return Unreduced(values, size=size)
        may_skip = padded and (format.has_masks or not target.is_floating_point())
        counted = is_counted(format, target) if may_skip else None
        if values.shape == (target.numel(),) and target.ndim > 1:  # positions that the function flattened
            values = values.reshape(target.shape if target.shape[1:].numel() > 1 else -1)
        if counted is not None and same_rows(values.shape, target.shape):
            return Unreduced(values, counted.reshape(values.shape))
        return Unreduced(values)
