"""The description of one call, which is all that the engine knows of a Model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from torchfit._base.contracts import Logs, Nested, RawBatch
from torchfit._base.devices import accelerator, place, tensorfloat32
from torchfit._base.late_checks import raise_late_errors
from torchfit._base.shards import reshard
from torchfit._base.weights import check_finite
from torchfit._checkpoint import Meaning, SubclassState, held_networks
from torchfit._data import ColumnNames
from torchfit._engine.objectives import Objectives
from torchfit._engine.plan import Plan
from torchfit._steps.batches import BatchReader
from torchfit._steps.custom import CustomStep
from torchfit._steps.forward import Forward
from torchfit._steps.guards import Guards
from torchfit._steps.predicting import Predicting
from torchfit._steps.supervised import Supervised
from torchfit._update import Optimization, Updater, parameters_of
from torchfit.callbacks import Callback
from torchfit.metrics._tracker import Tracker


class Compiled(NamedTuple):
    """What `compile` was told."""

    objectives: Objectives
    optimization: Optimization
    precision: str
    run_eagerly: bool
    jit_compile: bool


class Overrides(NamedTuple):
    """The user's own versions of Model's methods. None stands for the default."""

    compute_loss: Callable[..., Tensor] | None
    train_step: Callable[[RawBatch], Logs] | None
    test_step: Callable[[RawBatch], Logs] | None
    predict_step: Callable[[RawBatch], Nested] | None


class RunningPass(NamedTuple):
    """What the default methods work on when one of the user's overrides calls them."""

    task: Supervised
    custom: CustomStep | None
    tracker: Tracker
    updater: Updater | None


class ModuleHooks(Protocol):
    """For a module that brings its own steps and hooks, as a LightningModule does."""

    evaluated: Logs  # what its hooks logged in the last evaluation

    def step_for(self, method: str) -> Callable[[Any], Any] | None: ...

    def callback_for(self, call: str) -> Callback: ...

    def prepare_fit(self, epochs: range, batches: int | None, validates: bool, class_weight: Any) -> None: ...

    def drop_schedule(self) -> None: ...


@dataclass
class ModelState:
    """What a model keeps from one call to the next."""

    reader: BatchReader
    compiled: Compiled | None = None
    module_hooks: ModuleHooks | None = None
    is_spread: bool = False  # the user has put the module on several devices, where it stays
    columns: ColumnNames = field(default_factory=dict)
    never_finite: set[str] = field(default_factory=set)  # weights that were not finite before training
    should_stop: dict[str, bool] = field(
        default_factory=lambda: dict.fromkeys(("train", "test", "predict"), False)
    )
    running: RunningPass | None = None
    cache: dict[str, Any] = field(default_factory=dict)  # emptied when the settings or the device change

    def require_compiled(self) -> Compiled:
        if self.compiled is None:
            raise RuntimeError(
                "The model has no loss yet. Call `compile` first, as in model.compile(loss='mse')."
            )
        return self.compiled

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"running": None, "cache": {}}


class Setup(NamedTuple):
    module: nn.Module
    device: torch.device
    settings: Compiled | None
    overrides: Overrides
    attributes: Mapping[str, Any]  # the model's, among which a subclass may hold networks and optimizers
    introduce: Callable[[Callback], None]  # gives a callback its `model`
    plan: Plan
    state: ModelState

    @property
    def compiled(self) -> Compiled:
        return self.settings or self.state.require_compiled()

    @property
    def loss_modules(self) -> list[nn.Module]:
        return self.settings.objectives.loss_modules if self.settings else []

    def networks(self) -> dict[str, nn.Module]:
        """The networks that a subclass holds beside the module, by the expression that reaches each."""
        return held_networks(self.attributes, self.module)

    def modules(self) -> list[nn.Module]:
        """The module, then the losses and the networks that a subclass holds."""
        return list(dict.fromkeys([self.module, *self.loss_modules, *self.networks().values()]))

    def subclass_state(self) -> SubclassState:
        return SubclassState(self.attributes, self.module)

    def optimized(self) -> set[Tensor]:
        """The parameters that some optimizer of the model holds."""
        optimizers = [self.compiled.optimization.optimizer, *self.subclass_state().optimizers()]
        return {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}

    def training_modules(self) -> list[nn.Module]:
        """Those that go into train mode. A held network in eval mode stays so, unless it is trained."""
        resting = [one for one in self.networks().values() if not one.training]
        trained = {one for one in self.optimized() if one.requires_grad} if resting else set()
        resting = [one for one in resting if trained.isdisjoint(one.parameters())]
        return [one for one in self.modules() if one not in resting]

    def place(self) -> None:
        """Move what is not on the device, such as a last layer that was replaced since the last call."""
        reshard(self.module)
        if accelerator() is not None:
            self.move()

    def move(self) -> None:
        for module in self.modules()[1:] if self.state.is_spread else self.modules():
            is_loss = module in self.loss_modules or type(module).__module__ == "torch.nn.modules.loss"
            place(module, self.device, may_round=is_loss)
        for weight in self.attributes.values():
            if isinstance(weight, nn.Parameter) and weight.device != self.device:
                place(nn.ParameterList([weight]), self.device)

    def precision(self) -> AbstractContextManager[None]:
        return (
            tensorfloat32 if self.settings and self.settings.precision == "tensorfloat32" else nullcontext()
        )

    def guards(self) -> Guards:
        return Guards(self.modules, self.device, is_jitted=bool(self.settings and self.settings.jit_compile))

    def forward(self, *, predicting: bool = False, own_loss: bool = False) -> Forward:
        settings, overrides, cache = self.settings, self.overrides, self.state.cache
        if settings and settings.jit_compile and "jitted" not in cache:
            cache["jitted"] = torch.compile(self.module)
        is_scored_by_user = overrides.compute_loss or overrides.train_step or overrides.test_step
        needs_target = settings and settings.objectives.needs_target and not (predicting or is_scored_by_user)
        return Forward(
            self.module,
            self.state.reader,
            self.device,
            call=cache.get("jitted"),
            precision=settings.precision if settings else "float32",
            own_loss=own_loss,
            predicting=predicting,
            needs_target=bool(needs_target),
            # The user's own code gets the inputs in the module's dtype, which their other networks may need.
            keeps_precision=not any(overrides),
        )

    def predicting(self) -> Predicting:
        return Predicting(self.forward(predicting=True), self.overrides.predict_step)

    def meaning(self) -> Meaning:
        return Meaning(self.state.columns, self.plan.readings.state_dict())

    def check_finite_weights(self) -> None:
        raise_late_errors()
        check_finite(self.module, self.state.never_finite)
