"""A `fit` in progress as a backup sees it: what it must be continued with, and all its state."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parameter import is_lazy

from torchfit._base.contracts import Stateful
from torchfit._base.devices import HOST
from torchfit._base.rng import random_state, set_random_state
from torchfit._checkpoint import SubclassState
from torchfit._checkpoint.fingerprint import (
    LAYER_SETTINGS,
    digest,
    is_plain,
    is_torch_layer,
    layer_settings,
    order_of,
    settings_of,
)
from torchfit._checkpoint.matching import weights_restored_on_error
from torchfit._distributed import replicas
from torchfit._engine.loop import Progress
from torchfit.errors import warn

if TYPE_CHECKING:
    from torchfit._engine.fit import Fit

# For a module whose backed-up `fit` broke off: the settings that it began with, and those that it left.
# A notebook calls `fit` again on the same module, whose settings a callback may have changed on the way.
_BROKEN_OFF: WeakKeyDictionary[nn.Module, tuple[dict[str, Any], dict[str, Any]]] = WeakKeyDictionary()


class Resumable:
    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self.modes: dict[str, bool] = {}
        self._first_settings: dict[str, Any] | None = None

    def note_modes(self) -> None:
        """Remember the layers' modes as callbacks have left them for this epoch."""
        self.modes = self._modes()

    def _modes(self) -> dict[str, bool]:
        return {name: part.training for name, part in self.fit.model.module.named_modules()}

    def _settings(self) -> dict[str, Any]:
        module = self.fit.model.module
        settings = {
            f"{path}.{name}".lstrip("."): settings_of(value)
            for path, layer in module.named_modules()
            for name, value in layer_settings(layer).items()
        }
        return settings | {
            f"{name}.requires_grad": one.requires_grad for name, one in module.named_parameters()
        }

    def _settings_at_start(self) -> dict[str, Any]:
        began, left = _BROKEN_OFF.get(self.fit.model.module, ({}, {}))
        self._first_settings = {
            name: began[name] if name in began and left.get(name) == value else value
            for name, value in self._settings().items()
        }
        return self._first_settings

    def close(self, *, finished: bool) -> None:
        if finished:
            _BROKEN_OFF.pop(self.fit.model.module, None)
        elif self._first_settings is not None and self.steps:
            _BROKEN_OFF[self.fit.model.module] = self._first_settings, self._settings()

    @property
    def epoch(self) -> int:
        return self.fit.progress.epoch

    @property
    def batch(self) -> int:
        return self.fit.progress.batch

    @property
    def steps(self) -> int:
        return self.fit.progress.steps

    def fingerprint(self) -> dict[str, Any]:
        fit = self.fit
        model, objectives, settings = fit.model, fit.keeping.objectives, fit.optimization.describe()
        targets = None if fit.keeping.custom else fit.source.labels(fit.keeping.target_of)
        in_memory = fit.source.gathered(HOST)
        first_rows = None if isinstance(in_memory, str) else in_memory.sample(64)
        parameters = model.module.named_parameters()
        data = getattr(fit.source, "loader", getattr(fit.source, "data", None))
        return {
            "module": {name: type(part).__name__ for name, part in model.module.named_modules()},
            "module parameter": {name: None if is_lazy(one) else list(one.shape) for name, one in parameters},
            LAYER_SETTINGS: self._settings_at_start(),
            "device": model.device.type,
            "number of processes": replicas().count,
            "loss": settings_of(objectives.loss),
            "loss_weights": list(objectives.factors.values()),
            "task": settings_of(objectives.task),
            "metrics": list(objectives.metrics),
            "run_eagerly": model._compiled().run_eagerly,
            "jit_compile": model._compiled().jit_compile,
            **settings,
            "the model's own": SubclassState(model).describe(),
            "batch size": fit.source.batch_size,
            "data length": fit.source.rows,
            "steps per epoch": fit.cursor.num_batches,
            # A torch scheduler, which is described by a list, runs on for any number of epochs.
            "epochs of the schedule": len(fit.epochs) if isinstance(settings["lr_schedule"], str) else None,
            "shuffle": getattr(getattr(fit.source, "order", None), "shuffle", None),
            **order_of(data),
            "validation length": fit.validation and fit.validation.source.rows,
            "digest of the targets": digest(targets or ()),
            "digest of the first rows": digest([first_rows]),
            "class_weight": settings_of(fit.class_weight),
            "callbacks": [type(callback).__name__ for callback in self._stateful_callbacks()],
        }

    def _stateful_callbacks(self) -> list[Stateful]:
        return [callback for callback in self.fit.dispatch.callbacks if isinstance(callback, Stateful)]

    def state_dict(self) -> dict[str, Any]:
        fit = self.fit
        fit.check_finite()
        weights = fit.model.module.state_dict()
        for key in [key for key, value in weights.items() if is_lazy(value)]:
            del weights[key]
        optimization = fit.optimization.state_dict()
        own = {
            "window": optimization.pop("window"),
            "cursor": fit.cursor.state_dict(),
            "first form": fit.planner.first_form,
            "tracker": fit.keeping.tracker.state_dict() if self.batch else None,
            "random": random_state(fit.model.device, fit.source.generators),
        }
        return {
            "progress": asdict(fit.progress),
            "stopped": fit.model.stop_training,
            "logs": fit.logs,
            "log keys": fit.announced,
            "weights": weights,
            **fit.model._meaning()._asdict(),
            # A callback may have frozen or unfrozen layers in an epoch that will not run again.
            "trainable": [parameter.requires_grad for parameter in fit.model.module.parameters()],
            # Or it may have changed a dropout rate. In the user's own layers, a number may describe a cache.
            "layer settings": {
                path: {name: one for name, one in layer_settings(layer).items() if is_plain(one)}
                for path, layer in fit.model.module.named_modules()
                if is_torch_layer(layer)
            },
            "modes": self.modes if self.batch else self._modes(),
            "optimization": optimization,
            "held": SubclassState(fit.model).state_dict(),
            "callbacks": [callback.state_dict() for callback in self._stateful_callbacks()],
            "processes": replicas().gather("the state of the run", own),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fit = self.fit
        # No batch may be left to announce them before the epoch ends.
        if announced := state["log keys"]:
            fit.announced = announced
            fit.dispatch.announce_keys(*announced)
        if fit.validation and fit.validation.source.one_shot:
            warn("Resuming cannot restore the position of `validation_data`, which is a one-shot iterator.")
        with weights_restored_on_error(fit.model.module):
            self._load(state)
        if self.batch:
            # Callbacks set an epoch up as it begins. Loading again undoes what they have then done twice.
            fit.dispatch.call("on_epoch_begin", self.epoch, {})
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        fit = self.fit
        module, own = fit.model.module, state["processes"][replicas().rank]
        # An optimizer with modes is backed up in train mode within an epoch, and in eval mode at its end.
        fit.updater.modes.set(training=bool(state["progress"]["batch"]))
        module.load_state_dict(state["weights"], strict=not any(map(is_lazy, module.state_dict().values())))
        SubclassState(fit.model).load_state_dict(state["held"])
        # The next batch alone may tell less about the outputs than the run's first one did.
        fit.model.plan.readings.load_state_dict(state.get("readings", {}))
        fit.optimization.load_state_dict(state["optimization"] | {"window": own["window"]})
        for parameter, trainable in zip(module.parameters(), state["trainable"], strict=True):
            parameter.requires_grad = trainable
        for name, part in module.named_modules():
            part.training = state["modes"].get(name, part.training)
            vars(part).update(state.get("layer settings", {}).get(name, {}))
        fit.progress, fit.logs = Progress(**state["progress"]), state["logs"]
        fit.model.stop_training = state["stopped"]
        fit.cursor.load_state_dict(own["cursor"])
        fit.planner.first_form = own["first form"]
        if own["tracker"] is not None:
            fit.keeping.tracker.load_state_dict(own["tracker"])
        for callback, saved in zip(self._stateful_callbacks(), state["callbacks"], strict=True):
            callback.load_state_dict(saved)
        set_random_state(own["random"], fit.model.device, fit.source.generators)
