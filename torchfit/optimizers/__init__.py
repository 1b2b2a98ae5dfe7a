"""Keras's optimizers, with Keras's arguments and defaults, as recipes for stock torch.optim classes.

`schedules` has Keras's schedules, `_decay` spares weights from decay, and `_stepping` surrounds an update.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from inspect import Signature
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchfit._base.clipping import Clipping
from torchfit.errors import unknown_name
from torchfit.losses._arguments import define
from torchfit.optimizers import schedules
from torchfit.optimizers._decay import Exclusions, grouped
from torchfit.optimizers._stepping import OwnSteps, rate_at
from torchfit.optimizers.schedules import LearningRateSchedule

__all__ = ["SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop"]
__all__ += ["Optimizer", "get", "schedules"]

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
    "decay_biases_and_norms": True,
}
_TORCH_SPELLINGS = {"lr": "learning_rate", "betas": "beta_1", "eps": "epsilon", "alpha": "rho"}
_NOT_OFFERED = ("ftrl", "lamb", "lion", "lossscaleoptimizer", "muon", "schedulefreeadamw")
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
    _exclusions = Exclusions()
    _is_built = False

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
            is_schedule = key == "learning_rate" and isinstance(value, LearningRateSchedule)
            is_number = (own_number or is_decay) and not is_schedule
            vars(self)[key] = _checked_number(key, value) if is_number else value
        if self.loss_scale_factor is not None:
            raise ValueError('`loss_scale_factor` is not offered: precision="mixed_float16" scales the loss.')

    def exclude_from_weight_decay(
        self, var_list: Iterable[Tensor] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Spare these parameters, and those whose names hold one of these regular expressions."""
        if self._is_built:
            raise ValueError("This optimizer is in use already. Call `exclude_from_weight_decay` earlier.")
        parameters = [var_list] if isinstance(var_list, Tensor) else list(var_list or ())
        patterns = [var_names] if isinstance(var_names, str) else list(var_names or ())
        if not all(isinstance(one, Tensor) for one in parameters):
            raise TypeError("`var_list` must hold parameters. Pass names as `var_names`.")
        vars(self)["_exclusions"] = Exclusions(parameters, patterns)

    def build(self, parameters: nn.Module | Iterable[Tensor]) -> torch.optim.Optimizer:
        """A torch optimizer for your own `train_step`. Its `step` clips, decays and follows the schedule."""
        for name in ("use_ema", "gradient_accumulation_steps"):
            if getattr(self, name):
                raise ValueError(f"`{name}` works only in the optimizer that `compile` gets.")
        if isinstance(parameters, nn.Module):
            optimizer = self._bare(list(parameters.parameters()), [parameters])
        else:
            listed = list(parameters)
            if self._exclusions.patterns or not self.decay_biases_and_norms:
                raise ValueError("To find the weights to spare from decay, `build` needs the module itself.")
            optimizer = self._bare(listed, [nn.ParameterList(listed)] if self._exclusions.parameters else [])
        limits = {kind: getattr(self, kind) for kind in ("global_clipnorm", "clipnorm", "clipvalue")}
        OwnSteps(Clipping.choose(**limits), self.extra_decay, self._schedule).attach(optimizer)
        return optimizer

    def _bare(self, parameters: list[Tensor], modules: Sequence[nn.Module]) -> torch.optim.Optimizer:
        """The torch optimizer alone, as `fit` needs it. `modules` own the parameters."""
        spared = self._exclusions.among(modules, biases_and_norms=not self.decay_biases_and_norms)
        rate = self.learning_rate if self._schedule is None else rate_at(self._schedule, 0)
        groups = grouped(parameters, spared) if spared else parameters
        vars(self)["_is_built"] = True
        return self._torch_class(groups, **{"lr": rate, **self._translate()})

    @property
    def _schedule(self) -> LearningRateSchedule | None:
        return self.learning_rate if isinstance(self.learning_rate, LearningRateSchedule) else None

    @property
    def extra_decay(self) -> float:
        """The decoupled weight decay that the torch class cannot apply by itself."""
        return 0.0 if "weight_decay" in self._translate() else self.weight_decay or 0.0

    def get_config(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key in self._defaults}

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__} holds settings and has no `{name}`. See `model.optimizer`, or for a "
            "further optimizer in your own step, keep the result of `build(module)`."
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"{type(self).__name__}'s settings are fixed, so `{name}` cannot be assigned. "
            "To change the rate after `compile`, write `model.optimizer.learning_rate = ...`."
        )

    def __repr__(self) -> str:
        changed = (f"{key}={one!r}" for key, one in self.get_config().items() if one != self._defaults[key])
        return f"{type(self).__name__}({', '.join(changed)})"


def _checked_number(argument: str, value: Any) -> float:
    low, high, wording = _RANGES.get(argument, (0, math.inf, "of at least 0"))
    if isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high:
        return float(value)
    hint = ""
    if argument == "learning_rate" and not isinstance(value, numbers.Real):
        hint = " This class takes no parameters. Schedules are in torchfit.optimizers.schedules."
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
