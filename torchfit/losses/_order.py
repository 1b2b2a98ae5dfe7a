"""Which argument of a user's loss or metric is the target, told by the names of its parameters."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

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
    # These count for less: Chainer's `(y, t)` has the prediction first, and "label_logits" are no labels.
    return score + (name == "y" or words[-1:] in (["label"], ["labels"]))


def names_target(name: str) -> bool:
    return _leaning(name) > 0


def takes_target_first(names: Sequence[str]) -> bool:
    """Where neither of the first two names tells, the order is torch's: the prediction, then the target."""
    return len(names) > 1 and _leaning(names[0]) > _leaning(names[1])


def has_own_call(module: nn.Module) -> bool:
    return type(module).__call__ is not nn.Module.__call__


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The positional parameters to fill: the first two, and any other that has no default."""
    is_module = isinstance(function, nn.Module)
    for candidate in (function, function.forward) if isinstance(function, nn.Module) else (function,):
        try:
            parameters = list(inspect.signature(candidate).parameters.values())
        except ValueError:  # a function written in C
            return ["first", "second"]
        names = [
            parameter.name
            for position, parameter in enumerate(parameters)
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            and (position < 2 or parameter.default is parameter.empty)
        ]
        if names or not is_module:  # else the module's `__call__` only hands its arguments to `forward`
            break
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        names += ["first", "second"][len(names) :]
    return names
