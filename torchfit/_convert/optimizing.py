"""Keras's optimizer, with its schedule and the state that it had reached."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchfit import optimizers
from torchfit._convert.files import SavedKeras
from torchfit._convert.graph import name_of
from torchfit._convert.translation import Translation
from torchfit.model import Model, setup_of
from torchfit.optimizers import schedules

_WITHOUT_EFFECT = ("jit_compile", "is_legacy_optimizer", "name")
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


def _schedule(entry: dict[str, Any]) -> schedules.LearningRateSchedule:
    if (name := name_of(entry)) not in schedules.__all__ or name == "LearningRateSchedule":
        raise ValueError(f"torchfit does not know its schedule, {name}")
    return getattr(schedules, name).from_config(entry["config"])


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
        if isinstance(rate, dict):
            given["learning_rate"] = _schedule(rate)
        default = optimizers.get(name_of(entry))
        for key in given.keys() - default.get_config().keys():
            if given.pop(key) and key not in _WITHOUT_EFFECT:
                self._note(f"The optimizer's setting {key!r:.40} is left out.")
        self.recipe = type(default)(**given)

        file = saved.weights
        paths = [f"/optimizer_weights/{name}" for name in file.listed("/optimizer_weights", "weight_names")]
        numbered = sum(path.startswith("/optimizer/vars/") for path in file.shapes)
        paths = paths or [f"/optimizer/vars/{number}" for number in range(numbered)]
        # The count of batches comes first, among other single numbers.
        singles = next((number for number, path in enumerate(paths) if file.shapes.get(path)), len(paths))
        batches, self._paths = int(file.read(paths[0])) if singles else 0, paths[singles:]
        self._updates = batches // (self.recipe.gradient_accumulation_steps or 1)

    def fill(self, model: Model) -> None:
        """Give the compiled optimizer the state, all of it or none."""
        recipe, file, found = self.recipe, self._saved.weights, self._translation.found
        setup_of(model).compiled.optimization.skip_updates(self._updates)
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
