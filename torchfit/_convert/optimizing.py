"""Keras's optimizer, with its schedule and the state that it had reached."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from torchfit import optimizers
from torchfit._convert.files import SavedKeras
from torchfit._convert.graph import name_of
from torchfit._convert.translation import Translation
from torchfit.model import Model

_WITHOUT_EFFECT = ("jit_compile", "is_legacy_optimizer", "name")
_ALSO_IN_COMPILE = "clipnorm clipvalue global_clipnorm use_ema ema_momentum gradient_accumulation_steps"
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


def _decayed(step: int, config: dict[str, Any]) -> float:
    """How many periods of decay have passed."""
    return step // config["decay_steps"] if config.get("staircase") else step / config["decay_steps"]


def _polynomial(step: int, start: float, config: dict[str, Any]) -> float:
    periods, end = _decayed(step, config), config["end_learning_rate"]
    share = periods / max(math.ceil(periods), 1) if config["cycle"] else min(periods, 1)
    return (start - end) * math.pow(1 - share, config["power"]) + end


def _cosine(step: int, start: float, config: dict[str, Any]) -> float:
    peak, floor = config.get("warmup_target"), config["alpha"]
    if peak is not None and step < config["warmup_steps"]:
        return start + (peak - start) * step / config["warmup_steps"]
    share = min(_decayed(step if peak is None else step - config["warmup_steps"], config), 1)
    return (start if peak is None else peak) * (floor + (1 - floor) * (1 + math.cos(math.pi * share)) / 2)


_SCHEDULES: dict[str, Callable[[int, Any, Any], float]] = {
    "ExponentialDecay": lambda step, start, config: (
        start * math.pow(config["decay_rate"], _decayed(step, config))
    ),
    "InverseTimeDecay": lambda step, start, config: (
        start / (1 + config["decay_rate"] * _decayed(step, config))
    ),
    "PiecewiseConstantDecay": lambda step, _, config: config["values"][
        sum(step > n for n in config["boundaries"])
    ],
    "PolynomialDecay": _polynomial,
    "CosineDecay": _cosine,
}


def _rate(kind: str, config: dict[str, Any], earlier: int, ticks: int) -> float:
    return _SCHEDULES[kind](earlier + ticks, config.get("initial_learning_rate"), config)


class SavedOptimizer:
    def __init__(self, entry: Any, saved: SavedKeras, translation: Translation) -> None:
        if not entry:
            raise ValueError("the file names none")
        self._saved, self._translation, self._note = saved, translation, translation.found.note
        entry = entry["config"].get("inner_optimizer", entry) if isinstance(entry, dict) else entry
        config = entry["config"] if isinstance(entry, dict) else {"use_ema": False}
        self._alternates = "use_ema" in config  # the optimizers since Keras 2.11, which have that setting
        given = {key.replace("lr", "learning_rate"): one for key, one in config.items() if one is not None}
        rate, decay = given.get("learning_rate"), given.pop("decay", 0)
        if decay:
            settings = {"initial_learning_rate": rate, "decay_steps": 1, "decay_rate": decay}
            rate = {"class_name": "InverseTimeDecay", "config": settings}
        self._schedule = (name_of(rate), rate["config"]) if isinstance(rate, dict) else None
        if self._schedule is not None:
            if self._schedule[0] not in _SCHEDULES:
                raise ValueError(f"torchfit does not know its schedule, {self._schedule[0]}")
            given["learning_rate"] = 1.0  # the schedule gives the whole rate
        default = optimizers.get(name_of(entry))
        for key in given.keys() - default.get_config().keys():
            if given.pop(key) and key not in _WITHOUT_EFFECT:
                self._note(f"The optimizer's setting {key!r:.40} is left out.")
        self._recipe = type(default)(**given)

        file = saved.weights
        paths = [f"/optimizer_weights/{name}" for name in file.listed("/optimizer_weights", "weight_names")]
        numbered = sum(path.startswith("/optimizer/vars/") for path in file.shapes)
        paths = paths or [f"/optimizer/vars/{number}" for number in range(numbered)]
        # The count of batches comes first, among other single numbers.
        singles = next((number for number, path in enumerate(paths) if file.shapes.get(path)), len(paths))
        batches, self._paths = int(file.read(paths[0])) if singles else 0, paths[singles:]
        self._updates = batches // (self._recipe.gradient_accumulation_steps or 1)

    def arguments(self, module: nn.Module) -> dict[str, Any]:
        """Those of `compile`. A schedule that runs on from `fit` to `fit` needs a built optimizer."""
        recipe = self._recipe
        if self._schedule is None:
            return {"optimizer": recipe}
        if recipe.extra_decay or recipe.ema_overwrite_frequency:
            self._note("Beside a schedule, `weight_decay` and `ema_overwrite_frequency` are left out.")
        optimizer = recipe.build(module.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, partial(_rate, *self._schedule, self._updates)
        )
        shared = {key: value for key in _ALSO_IN_COMPILE.split() if (value := getattr(recipe, key))}
        return {"optimizer": optimizer, "lr_schedule": scheduler, "lr_interval": "step", **shared}

    def fill(self, model: Model) -> None:
        """Give the compiled optimizer the state, all of it or none."""
        recipe, file, found = self._recipe, self._saved.weights, self._translation.found
        if not self._paths:
            return
        if (kind := type(recipe).__name__) not in _SLOTS:
            raise ValueError(f"torch's {kind} keeps another state than Keras's")
        slots = [slot for slot, setting in _SLOTS[kind].items() if not setting or getattr(recipe, setting)]
        layers = [layer for layer in self._translation.model.walk() if layer not in found.finder.twins]
        weights = [one for layer in layers for one in found.weights.get(layer, ()) if one.is_trainable]
        count = len(weights)
        paths = self._paths[count * (bool(recipe.use_ema) + bool(recipe.gradient_accumulation_steps)) :]
        if self._alternates and kind != "RMSprop" and slots[1:]:  # their first two slots take turns
            paths = [*paths[: 2 * count : 2], *paths[1 : 2 * count : 2], *paths[2 * count :]]
        paths = paths[: count * len(slots)]
        # The first releases of Keras 2 sorted the weights by name.
        orders = [weights, sorted(weights, key=lambda one: one.saved.split("/", 3)[-1])]
        shapes = [file.shapes[path] for path in paths]
        if not (orders := [order for order in orders if shapes == [one.shape for one in order] * len(slots)]):
            raise ValueError("it does not fit the weights that are trainable now")
        order = orders[-1] if self._saved.version < (2, 0, 5) else orders[0]

        rate = float(model.optimizer.param_groups[0]["lr"]) or math.inf
        counters = {} if kind == "SGD" else {"step": float(self._updates)}
        if kind == "Nadam":  # the product has reached 0 long before this limit
            steps = range(1, min(self._updates, 2000) + 1)
            counters["mu_product"] = math.prod(
                (recipe.beta_1 * (1 - 0.5 * 0.96**n) for n in steps), start=1.0
            )
        state: dict[torch.Tensor, Any] = {}
        for number, path in enumerate(paths):
            slot = slots[number // count]
            for key, tensor in order[number % count].for_torch(file.read(path)).items():
                if slot == "momentum_buffer":  # Keras's holds steps, and torch's gradients
                    tensor /= -rate if kind == "SGD" else rate
                parameter = model.module.get_parameter(key)
                entry = state.setdefault(parameter, {name: torch.tensor(n) for name, n in counters.items()})
                entry[slot] = (tensor + recipe.epsilon if slot == "sum" else tensor).to(parameter.device)
        model.optimizer.state.update(state)
        if recipe.use_ema:
            self._note("The moving average of the weights starts afresh.")
