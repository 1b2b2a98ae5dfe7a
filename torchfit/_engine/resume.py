"""A `fit` in progress as callbacks see it: what it must be continued with, and all its state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchfit._base.checksums import digest
from torchfit._base.contracts import Logs, LossTerm, Stateful, StepOutput
from torchfit._base.replicas import replicas
from torchfit._base.rng import random_state, set_random_state
from torchfit._base.shards import class_name, placed_in
from torchfit._base.undo import preserved, saved_weights
from torchfit._base.weights import weights_with_values
from torchfit._checkpoint import held_optimizers
from torchfit._checkpoint.fingerprint import (
    LAYER_SETTINGS,
    is_plain,
    is_torch_layer,
    layer_settings,
    settings_of,
)
from torchfit._checkpoint.frozen import base_of, checksum
from torchfit._engine.loop import Progress
from torchfit._engine.training_run import TrainingRun
from torchfit._update import Updater
from torchfit._update.window import joined_windows
from torchfit.callbacks import EarlyStopping
from torchfit.callbacks._history import storable
from torchfit.errors import warn
from torchfit.metrics._tracker import TermMeans

# For a module whose backed-up `fit` broke off: the settings that it began with, and those that it left.
# A notebook calls `fit` again on the same module, whose settings a callback may have changed on the way.
_BROKEN_OFF: WeakKeyDictionary[nn.Module, tuple[dict[str, Any], dict[str, Any]]] = WeakKeyDictionary()


class Resumable:
    def __init__(self, run: TrainingRun, updater: Updater) -> None:
        self.run, self.updater, self.module = run, updater, run.setup.module
        self.optimization = run.setup.compiled.optimization
        self.is_finished = False
        self.modes: dict[str, bool] = {}
        self._first_settings: dict[str, Any] | None = None

    def note_modes(self) -> None:
        """Remember the layers' modes as callbacks have left them for this epoch."""
        self.modes = self._modes()

    def _modes(self) -> dict[str, bool]:
        return {name: part.training for name, part in self.module.named_modules()}

    def _settings(self) -> dict[str, Any]:
        settings = {
            f"{path}.{name}".lstrip("."): settings_of(value)
            for path, layer in self.module.named_modules()
            for name, value in layer_settings(layer).items()
        }
        return settings | {
            f"{name}.requires_grad": one.requires_grad for name, one in self.module.named_parameters()
        }

    def _settings_at_start(self) -> dict[str, Any]:
        began, left = _BROKEN_OFF.get(self.module, ({}, {}))
        self._first_settings = {
            name: began[name] if name in began and left.get(name) == value else value
            for name, value in self._settings().items()
        }
        return self._first_settings

    def close(self) -> None:
        if self.is_finished:
            _BROKEN_OFF.pop(self.module, None)
        elif self._first_settings is not None and self.steps:
            _BROKEN_OFF[self.module] = self._first_settings, self._settings()

    @property
    def epoch(self) -> int:
        return self.run.progress.epoch

    @property
    def batch(self) -> int:
        return self.run.progress.batch

    @property
    def steps(self) -> int:
        return self.run.progress.steps

    @property
    def has_schedule(self) -> bool:
        return self.optimization.has_schedule

    def optimizers_in_use(self) -> dict[str, Optimizer]:
        compiled, held = self.updater.optimizer, held_optimizers(self.run.setup.attributes)
        own = {place: one for place, one in held.items() if one is not compiled}
        return {"": compiled, **own} if self.updater.has_updated or not own else own

    @property
    def is_accumulating(self) -> bool:
        return self.updater.options.window.batches > 0

    def observe(
        self, on_output: Callable[[StepOutput], None], on_update: Callable[[Callable[[], Tensor]], None]
    ) -> None:
        self.run.scored.tracker.observers.append(on_output)
        self.updater.observers.append(on_update)

    def whole_terms(self, terms: Mapping[str, LossTerm]) -> Logs:
        own, whole = TermMeans(must_be_finite=False), TermMeans(must_be_finite=False)
        own.add(terms)
        for part in replicas().gather("the loss of a batch", own.state_dict()):
            whole.absorb(part)
        return whole.result()

    def settings(self) -> dict[str, Any]:
        run, compiled, updates = self.run, self.run.setup.compiled, self.optimization.describe()
        objectives, clipping, ema = compiled.objectives, updates.pop("clipping"), updates.pop("ema")
        groups = updates.pop("hyperparameters")
        given = {name: getattr(objectives, name) for name in ("loss", "loss_weights", "penalty", "task")}
        return {
            "module": class_name(self.module),
            **{name: settings_of(value) for name, value in given.items() if value is not None},
            "metrics": list(objectives.metrics),
            **updates,
            "optimizer": {"kind": updates["optimizer"], **groups[0]},
            **dict([clipping] if clipping else []),
            "ema_momentum": ema and ema[0],
            "run_eagerly": compiled.run_eagerly,
            "jit_compile": compiled.jit_compile,
            "batch_size": run.request.source.batch_size,
            "epochs": run.request.epochs.stop,
            "steps_per_epoch": run.cursor.num_batches,
            "device": run.setup.device.type,
            "processes": replicas().count,
        }

    def between_steps(self) -> AbstractContextManager[None]:
        return self.updater.between_steps()

    def fingerprint(self) -> dict[str, Any]:
        run, request, source = self.run, self.run.request, self.run.request.source
        objectives, settings = run.scored.objectives, self.optimization.describe()
        targets = None if run.scored.custom else source.labels(run.scored.target_of)
        first_rows = None if isinstance(source.in_memory(), str) else source.first_rows(64)
        parameters = self.module.named_parameters()
        return {
            "module": {name: class_name(part) for name, part in self.module.named_modules()},
            "module parameter": {name: None if is_lazy(one) else list(one.shape) for name, one in parameters},
            LAYER_SETTINGS: self._settings_at_start(),
            "device": run.setup.device.type,
            "loss": settings_of(objectives.loss),
            "loss_weights": list(objectives.factors.values()),
            "penalty": settings_of(objectives.penalty),
            "task": settings_of(objectives.task),
            "metrics": list(objectives.metrics),
            "run_eagerly": run.setup.compiled.run_eagerly,
            "jit_compile": run.setup.compiled.jit_compile,
            **settings,
            "the model's own": run.setup.subclass_state().describe(),
            "batch size": source.batch_size,
            "data length": source.rows,
            "steps per epoch": min(
                filter(None, (request.steps, run.cursor.source.num_batches)), default=None
            ),
            "steps_per_epoch": request.steps,
            # A named schedule spans the epochs. A torch scheduler runs on for any number of them.
            "epochs of the schedule": len(request.epochs)
            if isinstance(settings["lr_schedule"], str)
            else None,
            "shuffle": source.shuffles,
            **settings_of(source.order_settings()),
            "validation length": sum(one.source.rows or 0 for one in run.evaluations.values()) or None,
            "digest of the targets": digest(targets or ()),
            "digest of the first rows": digest([first_rows]),
            "class_weight": settings_of(request.class_weight),
            "callbacks": [type(callback).__name__ for callback in self._stateful_callbacks()],
        }

    def _stateful_callbacks(self) -> list[Stateful]:
        return [callback for callback in self.run.dispatch.callbacks if isinstance(callback, Stateful)]

    def state_dict(self) -> dict[str, Any]:
        run = self.run
        run.check_finite()
        weights = self.module.state_dict()
        for key in [key for key, value in weights.items() if is_lazy(value)]:
            del weights[key]
        optimization = self.optimization.state_dict()
        own = {
            # Sharded gradients have been summed already, and are the same window on every process.
            "window": None if run.planner.spread.is_sharded else optimization.pop("window"),
            "own stream": getattr(run.cursor.source, "is_own", False),
            "cursor": run.cursor.state_dict(),
            **run.planner.state_dict(),
            "tracker": run.scored.tracker.state_dict() if self.batch else None,
            "random": random_state(run.setup.device, run.request.source.generators),
        }
        return {
            "progress": asdict(run.progress),
            "stopped": run.setup.state.should_stop["train"],
            "logs": storable(run.logs),
            "log keys": run.announced,
            "weights": weights,
            **run.setup.meaning()._asdict(),
            # A callback may have frozen or unfrozen layers in an epoch that will not run again.
            "trainable": [parameter.requires_grad for parameter in self.module.parameters()],
            # Or it may have changed a dropout rate. A number in the user's own layer may belong to a cache.
            "layer settings": {
                path: {name: one for name, one in layer_settings(layer).items() if is_plain(one)}
                for path, layer in self.module.named_modules()
                if is_torch_layer(layer)
            },
            "modes": self.modes if self.batch else self._modes(),
            "optimization": optimization,
            "held": run.setup.subclass_state().state_dict(),
            "callbacks": [
                one.state_dict() if _runs_here(one) else None for one in self._stateful_callbacks()
            ],
            "processes": replicas().gather("the state of the run", own),
        }

    def state_without_base(self) -> dict[str, Any]:
        state, base = self.state_dict(), base_of(self.module)
        for key in base:
            del state["weights"][key]
        weights = weights_with_values(self.module)
        for best in self._best_weights_in(state):
            for index, (kept, (key, weight)) in enumerate(zip(best, weights.items(), strict=False)):
                # NumPy has no bfloat16, so the copy may be wider. Layers may also have been added since.
                if key in base and checksum(kept.to(weight.dtype)) == base[key]:
                    best[index] = key
        return state | {"base": base}

    def _best_weights_in(self, state: dict[str, Any]) -> list[list[Any]]:
        """The lists in which EarlyStopping holds a copy of each weight, also of the base."""
        pairs = zip(self._stateful_callbacks(), state["callbacks"], strict=True)
        found = (
            saved.get("best_weights") for one, saved in pairs if isinstance(one, EarlyStopping) and saved
        )
        return list(filter(None, found))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run, base = self.run, state.get("base", {})
        own = self.module.state_dict()
        for best in self._best_weights_in(state):
            best[:] = [own[one] if isinstance(one, str) else one for one in best]
        # The first batch announces the log keys, but this epoch may have no batch left.
        if announced := state["log keys"]:
            run.announced = announced
            run.dispatch.announce_keys(*announced)
        if any(one.source.one_shot for one in run.evaluations.values()):
            warn("Resuming cannot restore the position of `validation_data`, which is a one-shot iterator.")
        with preserved(saved_weights(self.module, without=base), only_on_error=True):
            self._load(state)
        if self.batch:
            # Callbacks set an epoch up as it begins. Loading again undoes any change that they make twice.
            run.dispatch.call("on_epoch_begin", self.epoch, {})
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        run = self.run
        module, own = self.module, self._own_part(state)
        # An optimizer with modes is backed up in train mode within an epoch, and in eval mode at its end.
        self.updater.modes.set(training=bool(state["progress"]["batch"]))
        may_lack = state.get("base") or any(map(is_lazy, module.state_dict().values()))
        module.load_state_dict(placed_in(module, state["weights"]), strict=not may_lack)
        run.setup.subclass_state().load_state_dict(state["held"])
        # The next batch alone may tell less about the outputs than the run's first one did.
        run.setup.plan.readings.load_state_dict(state.get("readings", {}))
        self.optimization.load_state_dict(state["optimization"] | {"window": own["window"]})
        for parameter, trainable in zip(module.parameters(), state["trainable"], strict=True):
            parameter.requires_grad = trainable
        for name, part in module.named_modules():
            part.training = state["modes"].get(name, part.training)
            vars(part).update(state.get("layer settings", {}).get(name, {}))
        run.progress, run.logs = Progress(**state["progress"]), state["logs"]
        run.setup.state.should_stop["train"] = state["stopped"]
        run.cursor.load_state_dict(own["cursor"])
        if own["tracker"] is not None:
            run.scored.tracker.load_state_dict(own["tracker"])
        for callback, saved in zip(self._stateful_callbacks(), state["callbacks"], strict=True):
            if _runs_here(callback):
                callback.load_state_dict(saved)
        run.planner.load_state_dict(own)
        set_random_state(own["random"], run.setup.device, run.request.source.generators)
        if len(state["processes"]) != replicas().count and not replicas().is_first:
            torch.manual_seed(int(torch.randint(1 << 62, (), device="cpu")) + replicas().rank)  # own masks

    def _own_part(self, state: dict[str, Any]) -> dict[str, Any]:
        """What this process had. If their number has changed, the first takes over what all had counted."""
        group, saved, is_sharded = replicas(), state["processes"], self.run.planner.spread.is_sharded
        is_same = len(saved) == group.count
        if not is_same and saved[0].get("own stream"):
            raise ValueError(
                f"The backup is of {len(saved)} processes that each read a stream of their own, so "
                f"{group.count} cannot find its position in the data. Resume with {len(saved)} processes."
            )
        own = dict(saved[group.rank if is_same else 0])
        if not is_same or is_sharded or own["window"] is None:
            windows = [one["window"] for one in saved if one["window"]] or [state["optimization"]["window"]]
            own["window"] = joined_windows(windows, with_gradients=is_sharded or group.is_first)
        if not is_same and not group.is_first:
            own |= {"tracker": None, "cursor": own["cursor"] | {"source": None}}
        elif not is_same and own["tracker"] is not None:
            tracker, summaries = self.run.scored.tracker, []
            for counted in filter(None, (one["tracker"] for one in saved)):
                tracker.load_state_dict(counted)
                summaries.append(copy.deepcopy(tracker.summary(running=False)))
            own["tracker"] = tracker.state_dict() | tracker.joined(summaries).state_dict()
        return own


def _runs_here(callback: object) -> bool:
    return replicas().is_first or not getattr(callback, "first_process_only", False)
