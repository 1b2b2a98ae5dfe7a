"""Compiles a converted model as Keras had it, and fills the optimizer's state."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchfit import losses, metrics, optimizers
from torchfit._convert.files import SavedKeras
from torchfit._convert.graph import decoded
from torchfit._convert.translation import Translation
from torchfit._convert.weights import KerasWeight
from torchfit.losses._arguments import spelling
from torchfit.metrics._named import CLASSES, lookup
from torchfit.model import Model

_OWN_PACKAGES = ("keras", "tf_keras", "tensorflow")
_ABOUT_SPEED = ("jit_compile", "is_legacy_optimizer", "name")
_ALSO_IN_COMPILE = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "gradient_accumulation_steps",
)
# torch's name for each of Keras's slots, in Keras's order, with the setting that brings it about.
_MOMENTS = {"exp_avg": "", "exp_avg_sq": ""}
_SLOTS = {
    **dict.fromkeys(["Adam", "AdamW"], _MOMENTS | {"max_exp_avg_sq": "amsgrad"}),
    "Nadam": _MOMENTS,
    "Adamax": {"exp_avg": "", "exp_inf": ""},
    "Adadelta": {"square_avg": "", "acc_delta": ""},
    "Adagrad": {"sum": ""},
    "RMSprop": {"square_avg": "", "momentum_buffer": "momentum", "grad_avg": "centered"},
    "SGD": {"momentum_buffer": "momentum"},
}


def _exponential(
    step: int, initial_learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool
) -> float:
    return initial_learning_rate * decay_rate ** (step // decay_steps if staircase else step / decay_steps)


def _inverse_time(
    step: int, initial_learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool
) -> float:
    return initial_learning_rate / (
        1 + decay_rate * (step // decay_steps if staircase else step / decay_steps)
    )


def _piecewise(step: int, boundaries: list[int], values: list[float]) -> float:
    return values[sum(step > boundary for boundary in boundaries)]


def _polynomial(
    step: int,
    initial_learning_rate: float,
    decay_steps: int,
    end_learning_rate: float,
    power: float,
    cycle: bool,
) -> float:
    span = decay_steps * (max(math.ceil(step / decay_steps), 1) if cycle else 1)
    return (initial_learning_rate - end_learning_rate) * (1 - min(step / span, 1)) ** float(
        power
    ) + end_learning_rate


def _cosine(
    step: int,
    initial_learning_rate: float,
    decay_steps: int,
    alpha: float,
    warmup_target: float | None = None,
    warmup_steps: int = 0,
) -> float:
    peak, start = (initial_learning_rate, 0) if warmup_target is None else (warmup_target, warmup_steps)
    if step < start:
        return initial_learning_rate + (peak - initial_learning_rate) * step / start
    return peak * (alpha + (1 - alpha) * (1 + math.cos(math.pi * min((step - start) / decay_steps, 1))) / 2)


_SCHEDULES: dict[str, Callable[..., float]] = {
    "ExponentialDecay": _exponential,
    "InverseTimeDecay": _inverse_time,
    "PiecewiseConstantDecay": _piecewise,
    "PolynomialDecay": _polynomial,
    "CosineDecay": _cosine,
}


def _rate_at(schedule: Callable[..., float], start: int, ticks: int) -> float:
    return schedule(start + ticks)


def _agreement(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """What Keras logs as the accuracy of a regression. torchfit's own would refuse such targets."""
    if y_pred.shape[-1] == 1:
        return (y_true.reshape(y_pred.shape) == (y_pred > 0.5))[..., 0].float()
    return (y_true.argmax(-1) == y_pred.argmax(-1)).float()


def _name_of(saved: Any) -> str:
    """The name of a function or a class, in any of the forms in which Keras saves one."""
    if not isinstance(saved, dict):
        return str(saved)
    return saved["config"] if isinstance(saved["config"], str) else saved["class_name"].rpartition(">")[2]


def _instance(package: ModuleType, saved: Any, **given: Any) -> Any:
    """Our loss or metric for one of Keras's."""
    name, config = _name_of(saved), saved.get("config") if isinstance(saved, dict) else None
    if isinstance(saved, dict) and (saved.get("module") or "keras").partition(".")[0] not in _OWN_PACKAGES:
        raise ValueError("it is not one of Keras's own")
    config = (
        {key: value for key, value in config.items() if key != "dtype"} if isinstance(config, dict) else {}
    )
    if "fn" in config:
        name = _name_of(config.pop("fn"))
    if package is metrics:
        kind = next(
            (one for key, one in CLASSES.items() if spelling(name) in map(spelling, (key, one.__name__))),
            None,
        )
        if not config or kind is None:
            lookup(name)
            return name
    else:
        kind = (
            getattr(losses, name)
            if name[0].isupper() and name in losses.__all__
            else type(losses.as_criterion(name).loss)
        )
        config["reduction"] = config.get("reduction", "auto").replace("auto", "sum_over_batch_size")
    known = inspect.signature(kind).parameters
    # Keras's names take probabilities, whatever the last layer is.
    return kind(**{key: value for key, value in given.items() if key in known} | config)


class CompileReader:
    """Whatever cannot carry over is left out, and named in `notes`."""

    def __init__(self, saved: SavedKeras, translation: Translation) -> None:
        self.saved, self.translation, self.notes = saved, translation, translation.found.notes
        self.config: dict[str, Any] = {}
        self._regressions: set[str] = set()

    def _attempt(self, what: str, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except Exception as error:  # the settings come from a file, and may be anything
            reason = str(error).split(". ")[0].rstrip(".")
            self.notes[f"{what:.120} is left out: {reason:.200}."] = None
            return None

    def _by_output(self, value: Any, convert: Callable[[str, Any], Any]) -> Any:
        """One entry for each output, by name. A lone output's entry is bare."""
        names, links = self.translation.outputs, self.translation.keras_outputs
        if isinstance(value, dict) and "class_name" not in value:
            entries = [value.get(name, value.get(link)) for name, link in zip(names, links, strict=True)]
        else:
            is_each = isinstance(value, tuple) and len(value) == len(names)
            entries = list(value) if is_each else [value] * len(names)
        results = [
            None if one is None else convert(name, one) for name, one in zip(names, entries, strict=True)
        ]
        return (
            dict(zip(names, results, strict=True)) if names[1:] or self.translation.gives_dict else results[0]
        )

    def _metrics(self, output: str, entry: Any) -> list[Any]:
        if isinstance(entry, tuple):
            return [metric for one in entry for metric in self._metrics(output, one)]
        if entry is None:
            return []
        if isinstance(entry, dict) and isinstance(entry.get("config"), dict):
            # Keras 2 has put the output's name in front, as torchfit will again.
            for name in self.translation.keras_outputs:
                entry["config"]["name"] = entry["config"].get("name", "").removeprefix(f"{name}_")
        found = self._attempt(f"The metric {_name_of(entry)!r}", lambda: _instance(metrics, entry))
        name = getattr(found, "name", found)
        if name in ("acc", "accuracy") and output in self._regressions:
            return [metrics.MeanMetricWrapper(_agreement, name)]
        return [] if found is None else [found]

    def _listed_metrics(self, key: str) -> Any:
        value = self.config.get(key)
        # Keras 2 gives a flat list to every output. Keras 3 wants one entry for each.
        if (
            isinstance(value, tuple)
            and self.saved.version < (3,)
            and not all(type(one) is tuple for one in value)
        ):
            value = (value,) * len(self.translation.outputs)
        return self._by_output(value, self._metrics)

    def _optimizer(self) -> tuple[optimizers.Optimizer, Callable[[int], float] | None]:
        if not (saved := self.config.get("optimizer_config") or self.config.get("optimizer")):
            raise ValueError("the file names none")
        saved = saved["config"].get("inner_optimizer", saved) if isinstance(saved, dict) else saved
        self.settings = config = dict(saved["config"]) if isinstance(saved, dict) else {"use_ema": False}
        default = optimizers.get(_name_of(saved))
        given = {key.replace("lr", "learning_rate"): one for key, one in config.items() if one is not None}
        rate, decay, schedule = given.get("learning_rate"), given.pop("decay", 0), None
        if isinstance(rate, dict):
            if _name_of(rate) not in _SCHEDULES:
                raise ValueError(f"torchfit does not know its schedule, {_name_of(rate)}")
            settings = {key: value for key, value in rate["config"].items() if key != "name"}
            schedule = functools.partial(_SCHEDULES[_name_of(rate)], **settings)
        elif decay:
            settings = {
                "initial_learning_rate": rate,
                "decay_steps": 1,
                "decay_rate": decay,
                "staircase": False,
            }
            schedule = functools.partial(_inverse_time, **settings)
        if schedule is not None:
            given["learning_rate"] = 1.0  # the schedule gives the whole rate
        for key in given.keys() - default.get_config().keys():
            if given.pop(key) and key not in _ABOUT_SPEED:
                self.notes[f"The optimizer's setting {key!r:.40} is left out."] = None
        return type(default)(**given), schedule

    def _saved_state(self) -> tuple[int, list[str]]:
        """The number of updates so far, and the paths of the optimizer's other arrays."""
        file = self.saved.weights
        paths = [f"/optimizer_weights/{name}" for name in file.listed("/optimizer_weights", "weight_names")]
        paths = paths or [
            f"/optimizer/vars/{n}"
            for n in range(sum(one.startswith("/optimizer/vars/") for one in file.shapes))
        ]
        count = next((n for n, path in enumerate(paths) if file.shapes[path]), len(paths))
        return int(file.read(paths[0])) if count else 0, paths[count:]

    def _load_state(self, model: Model, recipe: optimizers.Optimizer, step: int, paths: list[str]) -> None:
        kind, file, found = type(recipe).__name__, self.saved.weights, self.translation.found
        if kind not in _SLOTS:
            raise ValueError(f"torch's {kind} keeps another state than Keras's")
        slots = [slot for slot, setting in _SLOTS[kind].items() if not setting or getattr(recipe, setting)]
        layers = [layer for layer in self.translation.model.walk() if layer not in found.finder.twins]
        weights = [one for layer in layers for one in found.weights.get(layer, ()) if one.is_trainable]
        count = len(weights)
        paths = paths[count * (bool(recipe.use_ema) + bool(recipe.gradient_accumulation_steps)) :]
        if (
            "use_ema" in self.settings and kind != "RMSprop" and slots[1:]
        ):  # these alternate their first two slots
            paths = [*paths[: 2 * count : 2], *paths[1 : 2 * count : 2], *paths[2 * count :]]
        paths = paths[: count * len(slots)]

        def fits(order: list[KerasWeight]) -> bool:
            return [file.shapes[path] for path in paths] == [one.shape for one in order] * len(slots)

        # The first releases of Keras 2 sorted the weights by name.
        orders = [weights, sorted(weights, key=lambda one: one.saved.split("/", 3)[-1])]
        if (
            order := next(filter(fits, orders[:: -1 if self.saved.version < (2, 0, 5) else 1]), None)
        ) is None:
            raise ValueError("it does not fit the weights that are trainable now")
        rate, state = float(model.optimizer.param_groups[0]["lr"]), {}  # type: float, dict[Any, Any]
        for number, path in enumerate(paths):
            slot = slots[number // count]
            for key, tensor in order[number % count].for_torch(file.read(path)).items():
                if slot == "momentum_buffer":  # Keras's holds steps, and torch's gradients
                    tensor /= -rate if kind == "SGD" else rate
                parameter = model.module.get_parameter(key)
                entry = state.setdefault(
                    parameter, {} if kind == "SGD" else {"step": torch.tensor(float(step))}
                )
                entry[slot] = (tensor + recipe.epsilon if slot == "sum" else tensor).to(parameter.device)
                if kind == "Nadam":
                    factors = (recipe.beta_1 * (1 - 0.5 * 0.96**n) for n in range(1, min(step, 2000) + 1))
                    entry["mu_product"] = torch.tensor(math.prod(factors), dtype=torch.float32)
        model.optimizer.state.update(state)

    def compile(self, model: Model) -> None:
        self._attempt("All that `compile` set", lambda: self._compile(model))

    def _loss(self, output: str, entry: Any) -> Any:
        try:
            loss = _instance(losses, entry, from_logits=False)
        except Exception as error:
            raise ValueError(
                f"torchfit does not have the loss {_name_of(entry)!r}, so call `compile`"
            ) from error
        if loss.formula.encoding == "values" and not loss.formula.signed:
            self._regressions.add(output)
        return loss

    def _compile(self, model: Model) -> None:
        self.config = decoded(self.saved.compiled)
        if not self.config.get("loss"):
            raise ValueError("it names no loss, so call `compile`")
        arguments = {"loss": self._by_output(self.config["loss"], self._loss)}
        arguments["loss_weights"] = self._by_output(
            self.config.get("loss_weights"), lambda _, weight: float(weight)
        )
        plain, weighted = self._listed_metrics("metrics"), self._listed_metrics("weighted_metrics")
        if any(self.translation.masked_outputs):  # the mask reaches the metrics as weights
            pairs = (plain, weighted) if isinstance(plain, dict) else ({"": plain}, {"": weighted})
            joined = {name: (pairs[0][name] or []) + (pairs[1][name] or []) for name in pairs[0]}
            plain, weighted = None, joined.get("", joined)
        arguments |= {"metrics": plain, "weighted_metrics": weighted}
        recipe, schedule = self._attempt("The optimizer, which Adam replaces,", self._optimizer) or (
            None,
            None,
        )
        step, paths = self._attempt("The optimizer's state", self._saved_state) or (0, [])
        if next(model.module.parameters(), None) is None or recipe is None:
            return model.compile(**arguments)
        arguments["optimizer"] = recipe
        if schedule is not None:
            optimizer = arguments["optimizer"] = recipe.build(model.module.parameters())
            updates = step // (recipe.gradient_accumulation_steps or 1)
            scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer, functools.partial(_rate_at, schedule, updates)
            )
            arguments |= {key: getattr(recipe, key) for key in _ALSO_IN_COMPILE if getattr(recipe, key)}
            arguments |= {"lr_schedule": scheduler, "lr_interval": "step"}
            if recipe.extra_decay or recipe.ema_overwrite_frequency:
                self.notes[
                    "Beside a schedule, `weight_decay` and `ema_overwrite_frequency` are left out."
                ] = None
        model.compile(**arguments)
        if paths:
            updates = step // (recipe.gradient_accumulation_steps or 1)
            self._attempt("The optimizer's state", lambda: self._load_state(model, recipe, updates, paths))
        if paths and recipe.use_ema:
            self.notes["The moving average of the weights starts afresh."] = None
