"""Keras's optimizers, with Keras's arguments and defaults, as recipes for stock torch.optim classes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from inspect import Signature
from typing import Any, ClassVar

import torch

from torchfit.errors import unknown_name
from torchfit.losses._arguments import define

__all__ = ["SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop"]
__all__ += ["Optimizer", "get"]

_SHARED_ARGUMENTS = {
    "weight_decay": None,
    "clipnorm": None,
    "clipvalue": None,
    "global_clipnorm": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
    "name": None,
}
_TORCH_SPELLINGS = {"lr": "learning_rate", "betas": "beta_1", "eps": "epsilon", "alpha": "rho"}
_NOT_OFFERED = ("ftrl", "lamb", "lion", "lossscaleoptimizer", "muon", "schedulefreeadamw", "schedules")
# The lowest and highest value of an argument, and how to say so. Any other number is at least 0.
_RANGES = {
    **dict.fromkeys(("beta_1", "beta_2"), (0, math.nextafter(1, 0), "from 0 to below 1")),
    **dict.fromkeys(("rho", "momentum"), (0, 1, "from 0 to 1")),
    "beta_2_decay": (-math.inf, 0, "of at most 0"),
    "clip_threshold": (1, math.inf, "of at least 1"),
}
_CLASSES: dict[str, type[Optimizer]] = {}


class Optimizer:
    """Settings without parameters. `compile` turns them into the torch optimizer at `model.optimizer`."""

    _defaults: ClassVar[dict[str, Any]]
    _torch_class: ClassVar[type[torch.optim.Optimizer]]
    _translate: ClassVar[Callable[[Any], dict[str, Any]]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kind = type(self).__name__
        raise TypeError(f"{kind} has no update rule. To write your own, subclass torch.optim.Optimizer.")

    def _keep_settings(
        self, title: str, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        kind, known = type(self).__name__, self._defaults
        for key in kwargs.keys() - known.keys():
            if (keras_key := _TORCH_SPELLINGS.get(key)) in known:
                raise TypeError(f"{kind} takes Keras's arguments: write `{keras_key}`, not `{key}`.")
            raise TypeError(str(unknown_name(f"{kind} argument", key, known)))
        for key, value in (known | signature.bind(*args, **kwargs).arguments).items():
            own_number = key not in _SHARED_ARGUMENTS and isinstance(known[key], float)
            is_decay = key == "weight_decay" and value is not None
            vars(self)[key] = _checked_number(key, value) if own_number or is_decay else value
        if self.loss_scale_factor is not None:
            raise ValueError('`loss_scale_factor` is not offered: precision="mixed_float16" scales the loss.')

    def build(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        """The torch optimizer alone. Clipping, averaging and `extra_decay` are the work of `fit`."""
        return self._torch_class(parameters, **{"lr": self.learning_rate, **self._translate()})

    @property
    def extra_decay(self) -> float:
        """The decoupled weight decay that the torch class cannot apply by itself."""
        return 0.0 if "weight_decay" in self._translate() else self.weight_decay or 0.0

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__} holds settings and has no `{name}`. See `model.optimizer`."
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"{type(self).__name__}'s settings are fixed, so `{name}` cannot be assigned. "
            "To change the rate after `compile`, write `model.optimizer.learning_rate = ...`."
        )

    def __repr__(self) -> str:
        changed = (f"{key}={value!r}" for key, value in vars(self).items() if value != self._defaults[key])
        return f"{type(self).__name__}({', '.join(changed)})"


def _checked_number(argument: str, value: Any) -> float:
    low, high, wording = _RANGES.get(argument, (0, math.inf, "of at least 0"))
    if isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high:
        return float(value)
    hint = ""
    if argument == "learning_rate" and not isinstance(value, numbers.Real):
        hint = " This class takes no parameters, and a schedule goes to `compile(lr_schedule=...)`."
    raise ValueError(f"`{argument}` must be a number {wording}, but is {value!r:.80}.{hint}")


def _optimizer(
    title: str, torch_class: type, translate: Callable[[Optimizer], dict[str, Any]], **own: Any
) -> type[Optimizer]:
    """`translate` turns Keras's arguments into torch's, and `own` are those that not every class has."""
    defaults = {"learning_rate": 0.001, **own}
    defaults |= {key: value for key, value in _SHARED_ARGUMENTS.items() if key not in own}
    attributes = {"_defaults": defaults, "_torch_class": torch_class, "_translate": translate}
    kind = define(title, Optimizer, __name__, defaults, Optimizer._keep_settings, **attributes)
    kind.__doc__ = f"Keras's {title}, carried out by torch.optim.{torch_class.__name__}."
    _CLASSES[title.lower()] = kind
    return kind


def _moments(keras: Optimizer) -> dict[str, Any]:
    return {"betas": (keras.beta_1, keras.beta_2), "eps": keras.epsilon}


def _decay(keras: Optimizer) -> dict[str, Any]:
    return {"weight_decay": keras.weight_decay, "decoupled_weight_decay": True} if keras.weight_decay else {}


_MOMENTS = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}

SGD = _optimizer(
    "SGD",
    torch.optim.SGD,
    lambda keras: {"momentum": keras.momentum, "nesterov": bool(keras.nesterov and keras.momentum)},
    learning_rate=0.01,
    momentum=0.0,
    nesterov=False,
)
RMSprop = _optimizer(
    "RMSprop",
    torch.optim.RMSprop,
    # Keras adds epsilon under the square root, torch outside it.
    lambda keras: {
        "alpha": keras.rho,
        "momentum": keras.momentum,
        "eps": math.sqrt(keras.epsilon),
        "centered": keras.centered,
    },
    rho=0.9,
    momentum=0.0,
    epsilon=1e-7,
    centered=False,
)
Adam = _optimizer(
    "Adam",
    torch.optim.Adam,
    lambda keras: {**_moments(keras), **_decay(keras), "amsgrad": keras.amsgrad},
    **_MOMENTS,
    amsgrad=False,
)
AdamW = _optimizer(
    "AdamW",
    torch.optim.AdamW,
    lambda keras: {**_moments(keras), "weight_decay": keras.weight_decay or 0.0, "amsgrad": keras.amsgrad},
    weight_decay=0.004,
    **_MOMENTS,
    amsgrad=False,
)
Adagrad = _optimizer(
    "Adagrad",
    torch.optim.Adagrad,
    # An epsilon under the square root is the same as a larger starting sum.
    lambda keras: {"initial_accumulator_value": keras.initial_accumulator_value + keras.epsilon, "eps": 0.0},
    initial_accumulator_value=0.1,
    epsilon=1e-7,
)
Adadelta = _optimizer(
    "Adadelta",
    torch.optim.Adadelta,
    lambda keras: {"rho": keras.rho, "eps": keras.epsilon},
    rho=0.95,
    epsilon=1e-7,
)
Adamax = _optimizer("Adamax", torch.optim.Adamax, _moments, **_MOMENTS)
Nadam = _optimizer(
    "Nadam",
    torch.optim.NAdam,
    lambda keras: {**_moments(keras), **_decay(keras), "momentum_decay": 1.0},
    **_MOMENTS,
)
Adafactor = _optimizer(
    "Adafactor",
    torch.optim.Adafactor,
    # torch squares its first epsilon. Both cap the rate at 1 / sqrt(step), whatever `relative_step` says.
    lambda keras: {
        "beta2_decay": keras.beta_2_decay,
        "eps": (math.sqrt(keras.epsilon_1), keras.epsilon_2),
        "d": keras.clip_threshold,
    },
    beta_2_decay=-0.8,
    epsilon_1=1e-30,
    epsilon_2=1e-3,
    clip_threshold=1.0,
    relative_step=True,
)


def _missing(name: str, choices: Iterable[str]) -> str:
    message = str(unknown_name("optimizer", name, choices))
    if name.lower() not in _NOT_OFFERED:
        return message
    return (
        f"Keras's {name} is not offered, because no torch.optim class does the same. `compile` takes "
        f"any torch optimizer, and any torch scheduler as `lr_schedule`.{message.partition('.')[2]}"
    )


def get(name: str) -> Optimizer:
    """The optimizer of that name, with Keras's defaults."""
    if name.lower() not in _CLASSES:
        raise ValueError(_missing(name, _CLASSES))
    return _CLASSES[name.lower()]()


def __getattr__(name: str) -> Any:
    raise AttributeError(_missing(name, [kind.__name__ for kind in _CLASSES.values()]))
