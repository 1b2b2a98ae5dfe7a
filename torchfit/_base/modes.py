"""Train and eval modes, set for a call and put back after it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.rng import random_state, set_random_state
from torchfit._base.torch_internals import NORM_BASE, random_operators_seen
from torchfit._base.tree import map_tensors
from torchfit._base.turns import Turn


def _modes_of(modules: Sequence[nn.Module]) -> list[tuple[nn.Module, bool]]:
    return [(part, part.training) for module in modules for part in module.modules()]


def _restore(modes: list[tuple[nn.Module, bool]]) -> None:
    # Through `train`, which modules override, and parents first, since it recurses.
    for part, training in modes:
        if part.training != training:
            part.train(training)
    for part, training in modes:
        if part.training != training:
            part.training = training


@contextmanager
def _restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Keep other threads away from `modules` during the block, and put their modes back after it."""
    parts = [part for module in modules for part in module.modules()]
    with Turn(parts):
        modes = [(part, part.training) for part in parts]
        try:
            yield
        finally:
            _restore(modes)


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _is_single_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.MultiheadAttention, NORM_BASE)) or next(module.children(), None) is None


def _pinned_to_eval(module: nn.Module) -> list[nn.Module]:
    """Submodules whose eval mode was the user's choice, and not how a pretrained model happened to arrive."""
    return [
        child
        for parent in module.modules()
        if parent.training
        for child in parent.children()
        if not child.training and (_is_single_layer(child) or _is_frozen(child))
    ]


@contextmanager
def train_mode(modules: Sequence[nn.Module], *, hold_frozen_norms: bool = True) -> Iterator[Turn]:
    """It gives the turn for each step to take, so that another thread can predict between two steps."""
    turn = Turn.at(modules)
    with turn:
        modes = _modes_of(modules)
    try:
        with turn:
            _set_training(modules, hold_frozen_norms)
        with torch.enable_grad():
            yield turn
    finally:
        with turn:
            _restore(modes)


def _set_training(modules: Sequence[nn.Module], hold_frozen_norms: bool) -> None:
    # All are found first, since the modules may share layers.
    held = [part for module in modules for part in _pinned_to_eval(module)]
    for module in modules:
        module.train()
        norms = [part for part in module.modules() if isinstance(part, NORM_BASE) and hold_frozen_norms]
        held += [norm for norm in norms if norm.track_running_stats and norm.affine and _is_frozen(norm)]
    for part in held:
        part.eval()


def eval_undoer(module: nn.Module) -> Callable[[], None]:
    """What puts the present modes back after a callback has called `module.eval()`, as to draw samples."""
    modes = _modes_of([module])
    return lambda: None if module.training else _restore(modes)


@contextmanager
def eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    with _restored(modules), torch.no_grad():
        for module in modules:
            module.eval()
        yield


@contextmanager
def loss_mode(module: nn.Module) -> Iterator[None]:
    """Train mode for containers alone: a detector returns its losses, and no layer learns or drops."""
    with _restored([module]):
        for part in module.modules():
            stochastic = any(word in type(part).__name__ for word in ("Drop", "StochasticDepth"))
            part.training = part is module or not (_is_single_layer(part) or stochastic)
        yield


@contextmanager
def observers_paused(module: nn.Module) -> Iterator[None]:
    """The observers of quantisation-aware training ignore eval mode, and would learn from validation data."""
    parts: list[Any] = [part for part in module.modules() if hasattr(type(part), "disable_observer")]
    observing = [part for part in parts if getattr(part, "observer_enabled", False)]
    for part in observing:
        part.disable_observer()
    try:
        yield
    finally:
        for part in observing:
            part.enable_observer()


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def metric_states(module: Any) -> dict[str, dict[str, Any]]:
    """Copies of what the module's own torchmetrics objects have counted, which `state_dict` leaves out."""
    return {
        name: {key: copy.copy(map_tensors(_detached, one)) for key, one in part.metric_state.items()}
        for name, part in module.named_modules()
        if hasattr(part, "add_state")
    }


def set_metric_states(module: nn.Module, states: dict[str, dict[str, Any]]) -> None:
    for name, state in states.items():
        metric: Any = module.get_submodule(name)
        for key, value in state.items():
            setattr(
                metric,
                key,
                copy.copy(map_tensors(partial(Tensor.to, device=metric.device, copy=True), value)),
            )


def _saved_statistics(module: nn.Module) -> Callable[[], Any]:
    """What puts back the running statistics that a call may move. A subclass may do so in eval mode too."""
    norms = [part for part in module.modules() if isinstance(part, NORM_BASE)]
    moving = [norm for norm in norms if norm.training or not type(norm).__module__.startswith("torch.")]
    saved = [(one, one.clone()) for norm in moving for one in norm.buffers() if not nn.parameter.is_lazy(one)]
    return lambda: [buffer.copy_(value) for buffer, value in saved]


@contextmanager
def no_trace(module: nn.Module, device: torch.device, *, is_observed: bool = False) -> Iterator[None]:
    """For a probe, which the plain loop would not run: put back running statistics and the random state.

    If all its operators are observed and none is random, the state is left alone, since any change of it is
    then another thread's.
    """
    restore, state, seen = _saved_statistics(module), random_state(device), random_operators_seen()
    try:
        yield
    finally:
        restore()
        if not is_observed or random_operators_seen() != seen:
            set_random_state(state, device)


@contextmanager
def buffers_restored_on_error(module: nn.Module) -> Iterator[None]:
    """A refused first batch must not have moved BatchNorm's statistics."""
    restore = _saved_statistics(module)
    try:
        yield
    except Exception:
        restore()
        raise
