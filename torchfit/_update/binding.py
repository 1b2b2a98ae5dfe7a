"""Turns `compile`'s `optimizer` and `learning_rate` into a torch optimizer over the right parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchfit import optimizers
from torchfit._base.rates import checked_rate, reconcile_rate, set_rate
from torchfit._base.tree import map_tensors
from torchfit.errors import unknown_name, warn


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _plain_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return map_tensors(Tensor.tolist, [settings_of(group) for group in optimizer.param_groups])


def is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _resolve(optimizer: Any) -> Any:
    if optimizer is None or isinstance(optimizer, str):
        return optimizers.get("adam" if optimizer is None else optimizer)
    if isinstance(optimizer, type) and issubclass(optimizer, optimizers.Optimizer):
        return optimizer()
    is_factory = callable(optimizer) and not isinstance(optimizer, nn.Module)
    if is_factory or isinstance(optimizer, (Optimizer, optimizers.Optimizer)):
        return optimizer
    raise TypeError(
        "`optimizer` must be a name, an object from torchfit.optimizers, a torch optimizer, or a function "
        f"from parameters to one, but is a {type(optimizer).__module__}.{type(optimizer).__name__}."
    )


class Binding:
    """Builds the optimizer on first use, and keeps it in step with the module's parameters."""

    def __init__(self, owners: nn.ModuleList, optimizer: Any, learning_rate: Any) -> None:
        self._owners = owners  # the module, then the losses
        self.source = _resolve(optimizer)
        self._rate: float | None = None
        self._submodule_rates: dict[str, float] = {}
        if isinstance(learning_rate, Mapping):
            self._submodule_rates = self._checked_submodule_rates(learning_rate)
        elif learning_rate is not None:
            self._rate = checked_rate("learning_rate", learning_rate)
        self._offered: list[tuple[Tensor, bool]] = []  # each parameter at the last build, and if it trained
        self._as_built: list[dict[str, Any]] = []  # the groups' settings at the last build
        self.first_settings: list[dict[str, Any]] = []
        self.built: Optimizer | None = None
        self._left_out_frozen: list[Tensor] = []  # as by `filter(lambda p: p.requires_grad, ...)`
        if isinstance(self.source, Optimizer):
            self._check_parameters(self.source)
            self._note_left_out(self.source)
            if self._rate is not None:
                reconcile_rate(self.source)
                set_rate(self.source, self._rate)
            self._adopt(self.source)

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self.built or self._adopt(self._build())
        reconcile_rate(optimizer)
        return optimizer

    def parameters(self) -> list[Tensor]:
        return [p for p in self._owners.parameters() if p.is_floating_point() or p.dtype.is_complex]

    def refresh(self) -> Optimizer:
        """The optimizer, after catching up with parameters that were added, unfrozen or moved."""
        optimizer = self.optimizer
        if optimizer is self.source:
            self._check_overlap(optimizer)
        elif [(id(p), on) for p, on in self._offered] != [
            (id(p), p.requires_grad) for p in self.parameters()
        ]:
            optimizer = self._rebuild(optimizer)
        if _state_is_misplaced(optimizer):
            reload_state(optimizer)
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        if self.built is not None:
            reconcile_rate(self.built)  # a copy of an optimizer keeps its groups, but no attributes
        return vars(self)

    def _checked_submodule_rates(self, rates: Mapping[str, Any]) -> dict[str, float]:
        if isinstance(self.source, Optimizer):
            raise ValueError(
                "`learning_rate` is a dict, but `optimizer` is already built. Give that optimizer parameter "
                "groups of its own, or pass a name or a function from parameters to an optimizer."
            )
        submodules = self._owners[0].named_modules(remove_duplicate=False)
        names = [name for name, module in submodules if next(module.parameters(), None) is not None]
        for name in rates:
            if name not in names:
                raise unknown_name("`learning_rate` submodule", name, filter(None, names))
        return {name: checked_rate(f"learning_rate[{name!r}]", rate) for name, rate in rates.items()}

    def _adopt(self, optimizer: Optimizer) -> Optimizer:
        self.built, self.first_settings = optimizer, _plain_settings(optimizer)
        return optimizer

    def _build(self) -> Optimizer:
        parameters = self.parameters()
        if not parameters:
            raise ValueError("There is nothing to train: the module has no parameters.")
        if isinstance(self.source, optimizers.Optimizer):
            optimizer = self.source._bare(list(parameters), list(self._owners))
        else:
            optimizer = self.source(list(parameters))
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"The `optimizer` function must return a torch optimizer, but returned {optimizer!r}."
            )
        self._check_overlap(optimizer)
        if self._rate is not None:
            set_rate(optimizer, self._rate)
        if self._submodule_rates:
            self._split_groups(optimizer)
        self._offered = [(parameter, parameter.requires_grad) for parameter in parameters]
        self._as_built = _plain_settings(optimizer)
        self._note_left_out(optimizer)
        return optimizer

    def _note_left_out(self, optimizer: Optimizer) -> None:
        held = set(parameters_of(optimizer))
        self._left_out_frozen = [p for p in self.parameters() if not p.requires_grad and p not in held]

    def check_unfrozen(self, optimized: Callable[[], set[Tensor]]) -> None:
        """Refuse a parameter that was left out for being frozen, and is now unfrozen but in no optimizer."""
        unfrozen = {p for p in self._left_out_frozen if p.requires_grad}
        missing = unfrozen and unfrozen - optimized()
        for name, parameter in self._owners[0].named_parameters() if missing else ():
            if parameter in missing:
                raise ValueError(
                    f"{name!r} has been unfrozen, but the optimizer was built without it, so it would never "
                    "learn. Give the optimizer all parameters, since it skips frozen ones by itself, or call "
                    "model.optimizer.add_param_group({'params': ...}) as you unfreeze."
                )

    def _split_groups(self, optimizer: Optimizer) -> None:
        """One group per rate: first what no name covers, then from the highest rate down."""
        rates: dict[Tensor, float] = {}
        for name in sorted(self._submodule_rates, key=len):  # so that the innermost name wins
            submodule = self._owners[0].get_submodule(name)
            rates |= dict.fromkeys(submodule.parameters(), self._submodule_rates[name])
        groups = [
            settings_of(group) | {"params": members, "lr": group["lr"] if rate is None else rate}
            for rate in (None, *sorted(set(rates.values()), reverse=True))
            for group in optimizer.param_groups
            if (members := [parameter for parameter in group["params"] if rates.get(parameter) == rate])
        ]
        if len(groups) > 1 and needs_closure(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} has a single rate, so `learning_rate` must be a number."
            )
        optimizer.param_groups = groups

    def _rebuild(self, optimizer: Optimizer) -> Optimizer:
        """Keep the state, but group the parameters as a new `compile` would, so that it can load it."""
        before, fresh = self._as_built, self._build()
        if self._as_built == before and len(before) == len(optimizer.param_groups):
            for new, old in zip(fresh.param_groups, optimizer.param_groups, strict=True):
                new.update(settings_of(old))
        else:  # the groups differ, so only the change of the rate is carried over
            moved = float(optimizer.param_groups[0]["lr"]) / before[0]["lr"] if before[0]["lr"] else 1.0
            set_rate(fresh, float(fresh.param_groups[0]["lr"]) * moved)
            if followed := optimizer.param_groups[0].get("schedule"):
                fresh.param_groups[0]["schedule"] = followed
                set_rate(fresh, followed[1])
        if needs_closure(optimizer):  # LBFGS has one history over all parameters
            self.built = fresh
        else:
            fresh.state.update({p: optimizer.state[p] for p in parameters_of(fresh) if p in optimizer.state})
            optimizer.param_groups, optimizer.state = fresh.param_groups, fresh.state
        return self.optimizer

    def _check_overlap(self, optimizer: Optimizer) -> None:
        """Other parameters may join the module's (a learnt temperature, say), but not replace them."""
        held, own = set(parameters_of(optimizer)), set(self._owners.parameters())
        if held <= own:
            return
        left_out = [
            name for name, p in self._owners[0].named_parameters() if p.requires_grad and p not in held
        ]
        if left_out or not held & own:
            raise ValueError(
                f"`optimizer` holds {len(held - own)} parameters of another module, and lacks this module's "
                f"{', '.join(left_out[:3]) or 'own'}. Build it from `model.module.parameters()` after the "
                'last change to the layers, or pass a name such as "adam".'
            )

    def _check_parameters(self, optimizer: Optimizer) -> None:
        self._check_overlap(optimizer)
        covered = {*parameters_of(optimizer), *self._owners[0].parameters()}
        if any(p.requires_grad and p not in covered for p in self._owners.parameters()):
            warn(
                "The loss has trainable parameters that `optimizer` does not hold, so they will not move. "
                "Add them to it, freeze them, or pass the optimizer as a name or a function."
            )


def reload_state(optimizer: Optimizer) -> None:
    """Give the optimizer's state the device and dtype that its parameters have now."""
    optimizer.load_state_dict(optimizer.state_dict())


def _state_is_misplaced(optimizer: Optimizer) -> bool:
    same_dtype = is_stock(optimizer)  # other optimizers may choose a precision of their own
    return any(
        value.device != parameter.device or (same_dtype and value.dtype != parameter.dtype)
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, Tensor)
        for value in state.values()
        if isinstance(value, Tensor) and value.dim()
    )
