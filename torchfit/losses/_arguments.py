"""What the Keras-style classes share: making one from its list of arguments, and calls outside a Model."""

from __future__ import annotations

import re
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import ScoredOutput
from torchfit._base.devices import send
from torchfit._base.labels import guard_labels
from torchfit._base.late_checks import refuse_any
from torchfit._base.output_format import PADDING, Encoding, OutputFormat, Scale, settle

REQUIRED = Parameter.empty
_BY_POSITION_OR_NAME = Parameter.POSITIONAL_OR_KEYWORD

Rule = tuple[Callable[[Any], Any], str]  # a test of an argument's value, and the same in words


def _one_of(*choices: Any) -> Rule:
    return choices.__contains__, f"one of {', '.join(map(repr, choices))}"


def _whole(minimum: int) -> Rule:
    return lambda n: isinstance(n, (int, np.integer)) and n >= minimum, f"a whole number from {minimum}"


_FRACTION: Rule = lambda x: 0 <= x <= 1, "a number from 0 to 1"
_RULES: dict[str, Rule] = {
    "reduction": _one_of("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None),
    "from_logits": _one_of(None, True, False),
    "average": _one_of(None, "micro", "macro", "weighted"),
    "class_aggregation": _one_of(None, "uniform_average", "variance_weighted_average"),
    "curve": _one_of("ROC", "PR", "roc", "pr"),
    "name": (lambda name: isinstance(name, str), "a string"),
    "q": (lambda q: 0 < q < 1, "a number between 0 and 1"),
    **dict.fromkeys(["gamma", "beta"], (lambda x: x >= 0, "0 or more")),
    "thresholds": (lambda cuts: all(0 <= cut <= 1 for cut in np.ravel(cuts)), "numbers from 0 to 1"),
    **dict.fromkeys(["label_smoothing", "threshold", "precision", "recall"], _FRACTION),
    **dict.fromkeys(["sensitivity", "specificity"], _FRACTION),
    "delta": (lambda delta: delta > 0, "a positive number"),
    **dict.fromkeys(["k", "top_k", "num_classes"], _whole(1)),
    **dict.fromkeys(["class_id", "num_regressors"], _whole(0)),
}


def check_argument(argument: str, value: Any) -> None:
    if argument not in _RULES:
        return
    accepts, wanted = _RULES[argument]
    try:
        valid = accepts(value)
    except TypeError:
        valid = False
    if not valid:
        raise ValueError(f"`{argument}` must be {wanted}, but is {value!r}.")


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def spelling(name: str) -> str:
    """One form for "BinaryIoU", "binary_io_u" and "binary_iou"."""
    return name.lower().replace("_", "")


def define(
    title: str,
    base: type,
    module: str,
    defaults: dict[str, Any],
    keep: Callable[..., None],
    **attributes: Any,
) -> type[Any]:
    """A subclass of `base` whose signature shows `defaults`.

    Its constructor calls `keep(self, title, signature, args, kwargs)` to check and store the arguments.
    """
    parameters = [Parameter(name, _BY_POSITION_OR_NAME, default=value) for name, value in defaults.items()]
    signature = Signature(parameters)

    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        keep(self, title, signature, args, kwargs)

    __init__.__signature__ = Signature([Parameter("self", _BY_POSITION_OR_NAME), *parameters])  # type: ignore[attr-defined]
    return type(title, (base,), {"__init__": __init__, "__module__": module, **attributes})


def define_named(
    title: str, base: type, module: str, defaults: dict[str, Any], **attributes: Any
) -> type[Any]:
    """`define` for a loss or a metric, which also takes `name` and `dtype`."""
    defaults = {**defaults, "name": defaults.get("name") or snake_case(title), "dtype": None}
    return define(title, base, module, defaults, _keep_arguments, **attributes)


def _keep_arguments(
    owner: object, title: str, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{title}: {error}. Its arguments are {', '.join(signature.parameters)}.") from None
    for argument, parameter in signature.parameters.items():
        value = given.get(argument, parameter.default)
        if value is None and argument == "name":
            value = parameter.default
        if value is not parameter.default:
            check_argument(argument, value)
        setattr(owner, argument, value)


def stated_format(owner: object, encoding: Encoding | None) -> OutputFormat:
    """What the arguments of a loss or metric say about its output."""
    scale: Scale | None = None
    if (from_logits := getattr(owner, "from_logits", None)) is not None:
        scale = "logits" if from_logits else "probabilities"
    axis = None if encoding in (None, "values") else getattr(owner, "axis", None)
    ignore = getattr(owner, "ignore_class", None)
    return OutputFormat(encoding, scale, axis, PADDING if ignore is None else ignore)


def as_tensor(value: Any, device: torch.device | None = None) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.as_tensor(np.array(value))
    return tensor if device is None else send(tensor, device)


def read_alone(
    format: OutputFormat, y_true: Any, y_pred: Any, sample_weight: Any, scaled: bool
) -> ScoredOutput:
    """Read a call made outside a Model. Nothing tells how `y_pred` was made, so Keras's default holds."""
    prediction = as_tensor(y_pred)
    target = as_tensor(y_true, prediction.device)
    weight = None if sample_weight is None else as_tensor(sample_weight, prediction.device)
    if scaled and format.scale is None:
        message = (
            "`y_pred` holds values outside [0, 1], but a loss or metric that is called on its own reads "
            "probabilities. Pass `from_logits=True` where it is offered, or apply sigmoid or softmax first."
        )
        refuse_any((prediction < 0) | (prediction > 1 + 1e-4), prediction, message)
    if format.scale is None:
        format = format._replace(scale="probabilities" if scaled else "logits")
    if not format.classes:
        format = settle(format, prediction, target)
    target, padded = guard_labels(format, target)
    return ScoredOutput(format, prediction, target, weight, padded)
