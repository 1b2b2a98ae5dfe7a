"""Train and eval modes, set for a call and put back after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchfit._base.torch_internals import NORM_BASE
from torchfit._base.turns import Turn
from torchfit._base.undo import only_sets_flags, preserved, saved_modes


def _layers_of(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [layer for module in modules for layer in module.modules()]


def _set_mode(modules: Sequence[nn.Module], layers: list[nn.Module], *, training: bool) -> None:
    if only_sets_flags(layers):
        for layer in layers:
            vars(layer)["training"] = training
        return
    for module in modules:
        module.train() if training else module.eval()


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _is_single_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.MultiheadAttention, NORM_BASE)) or next(module.children(), None) is None


def _pinned_to_eval(layers: list[nn.Module]) -> list[nn.Module]:
    """Submodules whose eval mode was the user's choice, and not how a pretrained model happened to arrive."""
    return [
        child
        for parent in layers
        if parent.training
        for child in parent.children()
        if not child.training and (_is_single_layer(child) or _is_frozen(child))
    ]


@contextmanager
def train_mode(modules: Sequence[nn.Module], *, hold_frozen_norms: bool = True) -> Iterator[Turn]:
    """It yields the lock that each step takes. Another thread may use the module between two steps."""
    layers = _layers_of(modules)
    turn = Turn(layers)
    with turn:
        restore_modes = saved_modes(layers)
    try:
        with turn:
            _set_training(modules, layers, hold_frozen_norms)
        with torch.enable_grad():
            yield turn
    finally:
        with turn:
            restore_modes()


def _set_training(modules: Sequence[nn.Module], layers: list[nn.Module], hold_frozen_norms: bool) -> None:
    # The modules may share layers, so the pinned ones are found before any mode changes.
    held = [] if all(layer.training for layer in layers) else _pinned_to_eval(layers)
    _set_mode(modules, layers, training=True)
    norms = [part for part in layers if isinstance(part, NORM_BASE) and hold_frozen_norms]
    held += [norm for norm in norms if norm.track_running_stats and norm.affine and _is_frozen(norm)]
    for part in held:
        part.eval()


def eval_undoer(module: nn.Module) -> Callable[[], object]:
    """A function that restores the present modes if a callback has called `module.eval()`."""
    restore_modes = saved_modes(module.modules())
    return lambda: None if module.training else restore_modes()


@contextmanager
def eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    layers = _layers_of(modules)
    with Turn(layers), torch.no_grad():
        restore_modes = saved_modes(layers)
        try:
            _set_mode(modules, layers, training=False)
            yield
        finally:
            restore_modes()


@contextmanager
def loss_mode(module: nn.Module) -> Iterator[None]:
    """Train mode for containers alone. A detector then returns its losses, with no dropout or learning."""
    with preserved(saved_modes(module.modules())):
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
