"""One `fit`: its epochs, and the state from which it can resume."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchfit._checkpoint import Held
from torchfit._checkpoint.fingerprint import digest, order_of, settings_of
from torchfit._checkpoint.matching import weights_restored_on_error
from torchfit._contracts import Direction, Logs, Stateful, StepOutput
from torchfit._data import Cursor, Source, check_same_rows, divided
from torchfit._distributed import replicas
from torchfit._distributed.passes import agree, agreeing
from torchfit._distributed.state import copy_weights, own_randomness, same_weights
from torchfit._loop import Progress, run_pass
from torchfit._modes import train_mode
from torchfit._passes import Evaluation, Scorekeeping
from torchfit._preflight import check_split, has_one_value_per_channel, try_validation
from torchfit._rng import preserved_random_state, random_state, set_random_state
from torchfit.callbacks._dispatch import BatchHook, Dispatch
from torchfit.errors import NonFiniteError, warn

if TYPE_CHECKING:
    from torchfit.model import Model


class Validation(NamedTuple):
    source: Source
    steps: int | None
    epochs: frozenset[int]  # counted from 0
    is_split: bool


class Fit:
    def __init__(
        self,
        model: Model,
        source: Source,
        epochs: range,
        steps: int | None,
        class_weight: Any,
        validation: Validation | None,
        dispatch: Dispatch,
    ) -> None:
        self.model, self.source, self.epochs, self.validation = model, source, epochs, validation
        self.dispatch, self.class_weight = dispatch, class_weight
        self.optimization = model._compiled().optimization
        self.progress = Progress(epochs.start)
        self.logs: Logs = {}
        self.modes: dict[str, bool] = {}  # of the layers, as callbacks have left them for this epoch
        self.announced: tuple[dict[str, Direction | None], bool] | None = None
        self.planner = planner = model._planner("fit")
        self.keeping = Scorekeeping(model, planner, source, training=True)
        self.keeping.after_first = self._before_first_update
        check_same_rows(source)
        self.keeping.weigh_classes(class_weight, self._targets)
        may_be_alone = source.has_lone_row or replicas().count > 1
        needs_two = may_be_alone and has_one_value_per_channel(model, self.keeping.forward, source)
        if needs_two and source.has_lone_row:
            source = source.without_lone_row()
        source = divided(planner.gathered(source, model.device), least=2 if needs_two else 1)
        self.cursor = Cursor(source, model.device, steps, carry_on=True)
        self.cursor.check_epochs(len(epochs))
        self.fused = planner.allows("fused optimizer", self.optimization.fused_obstacle)
        self.evaluation: Evaluation | None = None
        if validation is not None:
            self.evaluation = Evaluation(model, "validation", validation.source, validation.steps, dispatch)
            self.evaluation.cursor.check_epochs(len(validation.epochs))
            try_validation(model, self.evaluation.keeping, validation.source)

    def run(self, params: dict[str, Any]) -> None:
        model, dispatch, keeping = self.model, self.dispatch, self.keeping
        should_stop = partial(getattr, model, "stop_training")
        with self._set_up(params), self._training():
            # A run may resume in the middle of the epoch that it was told to stop in.
            while self.epoch < self.epochs.stop and (self.batch or not model.stop_training):
                before, after = self._begin_epoch()
                with train_mode(model._modules()), keeping.active():
                    if not (self.batch and model.stop_training):
                        step = self.planner.training_step(keeping, self.cursor, len(self.epochs), dispatch)
                        # Closed here, or a kept traceback would keep the loader's workers alive.
                        with closing(self.cursor.epoch()) as batches:
                            run_pass(
                                batches, step, keeping.tracker, self.progress, before, after, should_stop
                            )
                    logs = keeping.sink.result()
                    self.updater.end_pass()
                self._end_epoch(logs)

    @contextmanager
    def _set_up(self, params: dict[str, Any]) -> Iterator[None]:
        model, epochs = self.model, len(self.epochs)
        params["steps"], model.stop_training = self.cursor.num_batches, False
        held = Held(model).parts.values() if replicas().count > 1 else ()
        lengths = self.cursor.epoch_lengths(epochs)
        with (
            replicas().together("fit"),
            same_weights([*model._modules(), *(one for one in held if isinstance(one, nn.Module))]),
            own_randomness(model.device),
            self.dispatch.attached(model, params),
            self.optimization.updater(
                steps_per_epoch=lengths, epochs=epochs, fused=self.fused
            ) as self.updater,
            train_mode(model._modules(), hold_frozen_norms=False),
            closing(self),
        ):
            self.keeping.updater = self.updater
            yield

    @contextmanager
    def _training(self) -> Iterator[None]:
        """What comes before the first epoch and after the last."""
        self.dispatch.call("on_train_begin", {})
        self.dispatch.call("on_run_ready", self)
        try:
            with replicas().together("training"):
                agree(self.model, "stop_training")
                yield
        except NonFiniteError as error:
            failure = NonFiniteError(f"Training diverged in epoch {self.epoch + 1}. {error}")
            if not any(self.dispatch.call("on_non_finite", failure)):
                raise failure from None
        else:
            if self.optimization.average is not None:
                self.optimization.average.overwrite()
        copy_weights(self.model._modules())
        with replicas().together("on_train_end"):
            self.dispatch.call("on_train_end", dict(self.logs))
        self.dispatch.call("on_run_done")

    def close(self) -> None:
        """Let go of the data. Reference cycles would keep it, and persistent workers, until a collection."""
        self.cursor.close()
        self.keeping.after_first = self.keeping.source = self.keeping.scoring.class_weights = None
        if self.evaluation is not None:
            self.evaluation.keeping.source = None

    def _begin_epoch(self) -> tuple[list[BatchHook], list[BatchHook]]:
        """Returns what to call before and after each batch."""
        if not self.batch:
            self.keeping.tracker.reset()
            self.dispatch.call("on_epoch_begin", self.epoch, {})
        before, after = self.dispatch.batch_hooks("train", self.keeping.sink.running)
        after += agreeing(self.model, "stop_training")
        for hook in self.dispatch.listeners("on_resume_point"):
            self.modes = self._modes()
            after.append(partial(self._at_resume_point, hook))
        return before, after

    def _at_resume_point(self, hook: Any, batch: int) -> None:
        hook(self)

    def _end_epoch(self, logs: Logs) -> None:
        self._check_finite()
        if self.evaluation and self.validation and self.epoch in self.validation.epochs:
            logs |= {f"val_{key}": value for key, value in self.evaluation.run().items()}
        self.updater.end_epoch(logs)
        self.dispatch.end_epoch(self.epoch, logs)
        agree(self.model, "stop_training")
        self.logs, self.progress.epoch, self.progress.batch = logs, self.epoch + 1, 0
        self.dispatch.call("on_resume_point", self)

    def _modes(self) -> dict[str, bool]:
        return {name: part.training for name, part in self.model.module.named_modules()}

    def _check_finite(self) -> None:
        self.keeping.tracker.terms.result()
        try:
            self.model.check_finite_weights()
        except NonFiniteError as error:
            raise NonFiniteError(f"After step {self.batch}: {error}") from None

    def _targets(self) -> Iterator[Any]:
        """The target of every training row, for class_weight="balanced"."""
        known = self.source.labels(self.keeping.target_of)
        if known is not None:
            yield from known
        elif self.source.one_shot:
            raise ValueError(
                "class_weight='balanced' reads the data twice, which an iterator forbids. Pass a dict."
            )
        else:
            with preserved_random_state(self.model.device, self.source.generators):
                yield from map(self.keeping.target_of, self.source.batches())

    def _before_first_update(self, output: StepOutput) -> None:
        keeping, validation = self.keeping, self.validation
        keys: dict[str, Direction | None] = dict.fromkeys(keeping.recipe.loss_keys, "min")
        keys |= dict.fromkeys([key for key in (*output.terms, *keeping.tracker.own) if key not in keys])
        keys |= keeping.tracker.directions()
        complete = keeping.tracker.knows_all_keys() and keeping.custom is None
        if validation is not None and self.evaluation is not None:
            keeping.check_labels_of(validation.source)
            if validation.is_split:
                check_split(keeping, self.source, validation.source)
            keys |= {f"val_{key}": direction for key, direction in keys.items()}
            complete = complete and self.evaluation.keeping.custom is None
        if self.announced is None:
            self.announced = keys, complete
            self.dispatch.announce_keys(keys, complete)

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    @property
    def batch(self) -> int:
        return self.progress.batch

    @property
    def steps(self) -> int:
        return self.progress.steps

    def fingerprint(self) -> dict[str, Any]:
        model, recipe, settings = self.model, self.keeping.recipe, self.optimization.describe()
        targets = None if self.keeping.custom else self.source.labels(self.keeping.target_of)
        in_memory = self.source.gathered(torch.device("cpu"))
        first_rows = None if isinstance(in_memory, str) else in_memory.sample(64)
        parameters = model.module.named_parameters()
        data = getattr(self.source, "loader", getattr(self.source, "data", None))
        return {
            "module": {name: type(part).__name__ for name, part in model.module.named_modules()},
            "module parameter": {name: None if is_lazy(one) else list(one.shape) for name, one in parameters},
            "device": model.device.type,
            "number of processes": replicas().count,
            "loss": settings_of(recipe.loss),
            "loss_weights": list(recipe.factors.values()),
            "metrics": list(recipe.metrics),
            "run_eagerly": model._compiled().run_eagerly,
            "jit_compile": model._compiled().jit_compile,
            **settings,
            "the model's own": Held(model).describe(),
            "batch size": self.source.batch_size,
            "data length": self.source.rows,
            "steps per epoch": self.cursor.num_batches,
            # A torch scheduler, which is described by a list, runs on for any number of epochs.
            "epochs of the schedule": len(self.epochs) if isinstance(settings["lr_schedule"], str) else None,
            "shuffle": getattr(getattr(self.source, "order", None), "shuffle", None),
            **order_of(data),
            "validation length": self.validation and self.validation.source.rows,
            "digest of the targets": digest(targets or ()),
            "digest of the first rows": digest([first_rows]),
            "class_weight": settings_of(self.class_weight),
            "callbacks": [type(callback).__name__ for callback in self._stateful_callbacks()],
        }

    def _stateful_callbacks(self) -> list[Stateful]:
        return [callback for callback in self.dispatch.callbacks if isinstance(callback, Stateful)]

    def state_dict(self) -> dict[str, Any]:
        self._check_finite()
        weights = self.model.module.state_dict()
        for key in [key for key, value in weights.items() if is_lazy(value)]:
            del weights[key]
        optimization = self.optimization.state_dict()
        own = {
            "window": optimization.pop("window"),
            "cursor": self.cursor.state_dict(),
            "tracker": self.keeping.tracker.state_dict() if self.batch else None,
            "random": random_state(self.model.device, self.source.generators),
        }
        return {
            "progress": asdict(self.progress),
            "stopped": self.model.stop_training,
            "logs": self.logs,
            "log keys": self.announced,
            "weights": weights,
            # A callback may have frozen or unfrozen layers in an epoch that will not run again.
            "trainable": [parameter.requires_grad for parameter in self.model.module.parameters()],
            "modes": self.modes if self.batch else self._modes(),
            "optimization": optimization,
            "held": Held(self.model).state_dict(),
            "callbacks": [callback.state_dict() for callback in self._stateful_callbacks()],
            "processes": replicas().gather("the state of the run", own),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # No batch may be left to announce them before the epoch ends.
        if announced := state["log keys"]:
            self.announced = announced
            self.dispatch.announce_keys(*announced)
        if self.validation and self.validation.source.one_shot:
            warn("Resuming cannot restore the position of `validation_data`, which is a one-shot iterator.")
        with weights_restored_on_error(self.model.module):
            self._load(state)
        if self.batch:
            # Callbacks set an epoch up as it begins. Loading again undoes what they have then done twice.
            self.dispatch.call("on_epoch_begin", self.epoch, {})
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        module, own = self.model.module, state["processes"][replicas().rank]
        module.load_state_dict(state["weights"], strict=not any(map(is_lazy, module.state_dict().values())))
        Held(self.model).load_state_dict(state["held"])
        self.optimization.load_state_dict(state["optimization"] | {"window": own["window"]})
        for parameter, trainable in zip(module.parameters(), state["trainable"], strict=True):
            parameter.requires_grad = trainable
        for name, part in module.named_modules():
            part.training = state["modes"].get(name, part.training)
        self.progress, self.logs = Progress(**state["progress"]), state["logs"]
        self.model.stop_training = state["stopped"]
        self.cursor.load_state_dict(own["cursor"])
        if own["tracker"] is not None:
            self.keeping.tracker.load_state_dict(own["tracker"])
        for callback, saved in zip(self._stateful_callbacks(), state["callbacks"], strict=True):
            callback.load_state_dict(saved)
        set_random_state(own["random"], self.model.device, self.source.generators)
