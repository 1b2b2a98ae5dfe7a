"""Users' objects with `update_state`, `result` and `reset_state`: their state, and their scorer."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._base.devices import HOST, has_float64, is_host, place
from torchfit._base.output_format import OutputFormat, align_for_function
from torchfit._base.tree import leaves, map_tensors
from torchfit.losses._function import name_of
from torchfit.metrics._base import AlignedRows, Scorer, Tally

_INNER = "inner metrics"  # a key that no attribute has


def is_keras_style(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update_state", "result", "reset_state"))


def _inner(metric: Any) -> list[Any]:
    """The metrics that one is built from, as an F1 is from a precision and a recall."""
    return [leaf for leaf in leaves(vars(metric)) if is_keras_style(leaf)]


def keras_style_state(metric: Any) -> dict[str, Any]:
    """The state of an object with `update_state`: Keras variables, its `state_dict`, or its attributes."""
    if hasattr(metric, "variables"):
        return {str(index): variable.value for index, variable in enumerate(metric.variables)}
    if hasattr(metric, "state_dict"):
        return metric.state_dict()
    plain = {
        name: value
        for name, value in vars(metric).items()
        if isinstance(value, (numbers.Number, Tensor, np.ndarray, list, dict, set))
        and not any(callable(leaf) or is_keras_style(leaf) for leaf in leaves(value))
    }
    return plain | {_INNER: [keras_style_state(one) for one in _inner(metric)]}


def set_keras_style_state(metric: Any, state: Mapping[str, Any]) -> None:
    if hasattr(metric, "variables"):
        for variable, value in zip(metric.variables, state.values(), strict=True):
            variable.assign(value)
    elif hasattr(metric, "state_dict"):
        metric.load_state_dict(state)
    else:
        vars(metric).update(copy.deepcopy(_without_inner(state)))
        for one, saved in zip(_inner(metric), state.get(_INNER, ()), strict=False):
            set_keras_style_state(one, saved)


def merge_keras_style(metric: Any, state: Mapping[str, Any]) -> None:
    """Add the rows behind `state`: by the metric's own `merge_state`, or else by adding up its numbers."""
    other = copy.deepcopy(metric)
    if hasattr(metric, "merge_state"):
        set_keras_style_state(other, state)
        metric.merge_state([other])
        return
    other.reset_state()
    states = keras_style_state(metric), state, keras_style_state(other)
    set_keras_style_state(metric, _added(*map(_without_inner, states)))
    for one, saved in zip(_inner(metric), state.get(_INNER, ()), strict=False):
        merge_keras_style(one, saved)


def _without_inner(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != _INNER}


def _added(own: Any, other: Any, fresh: Any) -> Any:
    """`own` plus what `other` has gained since a reset, which leaves settings such as a threshold alone."""
    if own is None or other is None:
        return other if own is None else own
    if isinstance(own, Mapping):
        return {key: _added(own.get(key), other.get(key), (fresh or {}).get(key)) for key in {**own, **other}}
    if isinstance(own, set):
        return own | other
    if isinstance(own, list):
        pairs = zip(own, other, fresh or (), strict=False)
        return [*starmap(_added, pairs), *own[len(fresh or ()) :], *other[len(fresh or ()) :]]
    if not isinstance(own, (numbers.Number, Tensor, np.ndarray)) or _equal(other, fresh):
        return own
    if _equal(own, fresh):
        return other
    return own + other if fresh is None or _equal(fresh, 0) else own + (other - fresh)


def _equal(first: Any, second: Any) -> bool:
    return second is not None and bool(torch.as_tensor(first == second).all())


class KerasStyleScorer(Scorer):
    """Any object with `update_state(y_true, y_pred, sample_weight)`, `result` and `reset_state`."""

    rowwise = False

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.name = name_of(metric)
        self.direction = getattr(metric, "direction", None)

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        return _KerasStyleTally(copy.deepcopy(self.metric), device)


def _move_state(metric: Any, device: torch.device) -> None:
    if isinstance(metric, nn.Module):
        place(metric, device)
    if not hasattr(metric, "variables"):  # Keras places its own
        of_torch = vars(nn.Module())
        plain = {name: one for name, one in vars(metric).items() if name not in of_torch}
        vars(metric).update(map_tensors(lambda one: one.to(device), plain))  # which never rounds float64
    for one in _inner(metric):
        _move_state(one, device)


def move_totals(metric: Any, device: torch.device) -> None:
    """For a step's own tracker, which may get tensors from either side. A lone number can add up both."""
    for name, value in vars(metric).items():
        if (
            type(value) is Tensor
            and not value.ndim
            and (has_float64(device) or value.dtype is not torch.float64)
        ):
            vars(metric)[name] = value.to(device)


class _KerasStyleTally(Tally):
    """The metric and its state follow the model's device. One that fails there runs on the host."""

    def __init__(self, metric: Any, device: torch.device) -> None:
        self.metric, self.device, self.fed = metric, device, False
        self.is_placed = is_host(device)
        metric.reset_state()

    def add(self, rows: AlignedRows) -> None:
        self.fed = True
        _, output, target, weight, _ = rows.scored
        batch = align_for_function(output, target), output, weight
        if self.is_placed or not self._works_on_device(batch):
            self._update(self.metric, map_tensors(Tensor.cpu, batch) if is_host(self.device) else batch)

    @staticmethod
    def _update(metric: Any, batch: tuple[Any, Any, Any]) -> None:
        weights = {} if batch[2] is None else {"sample_weight": batch[2]}
        metric.update_state(*batch[:2], **weights)

    def _works_on_device(self, batch: tuple[Any, Any, Any]) -> bool:
        """Try the first batch on a copy, which takes the metric's place if it works."""
        trial, self.is_placed = copy.deepcopy(self.metric), True
        try:
            _move_state(trial, self.device)
            self._update(trial, batch)
            with suppress(ValueError):  # one batch may be too few rows
                trial.result()
        except Exception:  # if the device is not to blame, the host will raise it again
            self.device = HOST
            _move_state(self.metric, HOST)
            return False
        self.metric = trial
        return True

    def result(self) -> Any:
        return self.metric.result()

    def state_dict(self) -> dict[str, Any]:
        return keras_style_state(self.metric)

    def absorb(self, state: dict[str, Any]) -> None:
        (merge_keras_style if self.fed else set_keras_style_state)(self.metric, state)
        self.fed = True
        if not self.is_placed:  # a backup's tensors are on the host, and a constant may be elsewhere
            _move_state(self.metric, HOST)
