"""Users' objects with `update_state`, `result` and `reset_state`: their state, and their scorer."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._base.devices import HOST, has_float64, is_host, place
from torchfit._base.output_format import OutputFormat, align_for_function
from torchfit._base.tree import leaves, map_tensors
from torchfit.losses._function import name_of
from torchfit.metrics._base import AlignedRows, ObjectTally, Scorer, Tally

_INNER = "inner metrics"  # a key that no attribute has


def is_keras_style(metric: object) -> bool:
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
    """`own` plus what `other` has gained over the `fresh` state, so that a threshold is not doubled."""
    if own is None or other is None:
        return other if own is None else own
    if isinstance(own, Mapping):
        return {key: _added(own.get(key), other.get(key), (fresh or {}).get(key)) for key in {**own, **other}}
    if isinstance(own, set):
        return own | other
    if isinstance(own, list):
        # The items that a fresh list has are counters. Later ones were appended, batch by batch.
        fresh = fresh or []
        counters = starmap(_added, zip(own, other, fresh, strict=False))
        return [*counters, *own[len(fresh) :], *other[len(fresh) :]]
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


def move_totals(metric: Any, device: torch.device) -> None:
    """Move the scalars of a step's own metric. On the device, they can add tensors from the host too."""
    for name, value in vars(metric).items():
        is_scalar = type(value) is Tensor and not value.ndim
        if is_scalar and (has_float64(device) or value.dtype is not torch.float64):
            vars(metric)[name] = value.to(device)


class _KerasStyleTally(ObjectTally):
    def __init__(self, metric: Any, device: torch.device) -> None:
        super().__init__(metric, device)
        self.fed = False
        metric.reset_state()

    def add(self, rows: AlignedRows) -> None:
        self.fed = True
        _, output, target, weight, _ = rows.scored
        self.feed(align_for_function(output, target), output, weight)

    def move(self, metric: Any, device: torch.device) -> None:
        if isinstance(metric, nn.Module):
            place(metric, device)
        if not hasattr(metric, "variables"):  # Keras places its variables itself.
            of_torch = vars(nn.Module())
            plain = {name: one for name, one in vars(metric).items() if name not in of_torch}
            # Unlike `send`, `to` fails where the device lacks float64, so such a state stays on the host.
            vars(metric).update(map_tensors(lambda one: one.to(device), plain))
        for one in _inner(metric):
            self.move(one, device)

    def update(self, metric: Any, batch: tuple[Any, ...]) -> None:
        target, output, weight = map_tensors(Tensor.cpu, batch) if is_host(self.device) else batch
        if weight is None:
            metric.update_state(target, output)
        else:
            metric.update_state(target, output, sample_weight=weight)

    def compute(self, metric: Any) -> Any:
        return metric.result()

    def state_dict(self) -> dict[str, Any]:
        return keras_style_state(self.metric)

    def absorb(self, state: dict[str, Any]) -> None:
        if self.fed:
            merge_keras_style(self.metric, state)
        else:
            set_keras_style_state(self.metric, state)
        self.fed = True
        if not self.is_placed:  # A backup's tensors are on the host, so the metric's others join them there.
            self.move(self.metric, HOST)
