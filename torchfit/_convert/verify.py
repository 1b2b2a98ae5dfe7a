"""Compares a converted module with the Keras model, and finds the first layer at which they part."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from torchfit._base.tree import map_leaves, to_numpy
from torchfit._convert.building import run_source
from torchfit._convert.calls import Findings
from torchfit._convert.files import ConversionError, failing_as
from torchfit._convert.graph import MODEL, KerasLayer, flattened
from torchfit._convert.source import source_of
from torchfit._convert.translation import Translation
from torchfit._convert.writer import Symbol
from torchfit.errors import ignored_warnings

_ROWS = 3
_UNKNOWN_SIZES = (32, 64, 224)  # a network may need a least size, or one that it can halve several times


def _example(found: Findings, name: str, x: Symbol, unknown: int) -> np.ndarray:
    random = np.random.default_rng(list(name.encode()))
    shape = [size or (unknown if axis else _ROWS) for axis, size in enumerate(x.shape)]
    choices = found.examples.get(name) or ([0, 1] if x.dtype != "any" else [])
    if found.encoders.get(name, "").startswith("Text"):
        texts = [" ".join(random.choice(choices, 6)) + ", And So on." for _ in range(shape[0])]
        return np.array(texts, object).reshape(-1, *[1] * (len(shape) - 1))
    if name in found.encoders:
        return random.choice(np.array(choices, object), shape)
    array = random.choice(choices, shape) if choices else random.normal(size=shape)
    if array.ndim > 1 and (not choices or 0 in choices):
        array[-1, (shape[1] + 1) // 2 :] = 0  # padding, for any mask to find
    return array.astype({"bool": "bool", "int": "int64"}.get(x.dtype, "float32"))


def _as_array(value: Any) -> np.ndarray:
    return to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)


def _difference(ours: Any, theirs: Any, tolerance: float) -> str | None:
    ours, theirs = _as_array(ours).astype(float), _as_array(theirs).astype(float)
    if ours.shape != theirs.shape:
        return f"the shape {ours.shape} against Keras's {theirs.shape}"
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-3)
    if np.allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True):
        return None
    return f"values up to {np.abs(ours - theirs).max():.3g} apart, where Keras's largest is {scale:.3g}"


def _paired(layer: KerasLayer, theirs: Any) -> Iterator[tuple[KerasLayer, Any]]:
    by_name = {one.name: one for one in getattr(theirs, "layers", ())}
    for child in layer.children if layer.kind == MODEL else ():
        if child.name in by_name:
            yield child, by_name[child.name]
            yield from _paired(child, by_name[child.name])


def _first_to_differ(
    translation: Translation,
    net: nn.Module,
    theirs: Any,
    runs: tuple[Callable[..., Any], ...],
    tolerance: float,
) -> str:
    seen: dict[KerasLayer, list[list[np.ndarray]]] = {}

    def recording(layer: KerasLayer, call: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **keywords: Any) -> Any:
            result = call(*args, **keywords)
            seen.setdefault(layer, []).append([_as_array(one) for one in flattened(result)])
            return result

        return record

    with ExitStack() as patches:
        for layer, live in _paired(translation.model, theirs):
            patches.enter_context(mock.patch.dict(vars(live), call=recording(layer, live.call)))
        runs[0]()
    differences = []

    def trace(number: int, x: torch.Tensor) -> None:
        layer, index, is_moved = translation.found.traced[number]
        # Keras may make the calls of a shared layer in another order.
        found = [
            _difference(x.movedim(1, -1) if is_moved else x, one[index], tolerance)
            for one in seen.get(layer, ())
        ]
        if found and all(found):
            differences.append(f"The first layer that differs is {layer}, with {found[0]}.")

    traced = run_source(source_of(translation, trace=True))
    traced.trace = trace
    with torch.device("meta"):
        twin = traced.Net(**dict(translation.found.supplied.values()))
    twin.load_state_dict(net.state_dict(), assign=True)
    runs[1](twin.eval())
    return differences[0] if differences else "All layers agree, so an operation after the last one differs."


def verify(translation: Translation, net: nn.Module, theirs: Any) -> None:
    found = translation.found
    is_random = any(".train()" in line for one in found.classes.values() for line in one.modes)
    if is_random or hasattr(net, "reset_states"):
        found.note("Its predictions were not compared with Keras's, since they vary from call to call.")
        return
    tolerance = 5e-2 if any("float16 becomes" in note for note in found.notes) else 1e-3
    encoders = getattr(sys.modules[type(net).__module__], "encode", None)

    def run_keras() -> list[Any]:
        tensorflow = sys.modules.get("tensorflow")
        given = {name: tensorflow.constant(x) if tensorflow and encoders else x for name, x in arrays.items()}
        with ignored_warnings(), torch.no_grad():
            inputs = map_leaves(lambda link: given[link.name], translation.model.inputs)
            inputs = list(inputs) if type(inputs) is tuple else inputs
            return flattened(
                theirs(inputs[0] if type(inputs) is list and not inputs[1:] else inputs, training=False)
            )

    def run_torch(module: nn.Module) -> list[Any]:
        inputs = flattened(encoders(*arrays.values())) if encoders else arrays.values()
        with torch.no_grad():
            return flattened(module(*map(torch.as_tensor, inputs)))

    for unknown in _UNKNOWN_SIZES:
        arrays = {name: _example(found, name, x, unknown) for name, x in translation.inputs.items()}
        try:
            with failing_as("Keras cannot run it on random inputs, so pass verify=False"):
                expected = run_keras()
            break
        except ConversionError:
            if unknown == _UNKNOWN_SIZES[-1]:
                raise
    with failing_as("the converted module fails on inputs that Keras takes"):
        pairs = list(zip(run_torch(net), expected, strict=True))
    if difference := next(filter(None, (_difference(*pair, tolerance) for pair in pairs)), None):
        where = _first_to_differ(translation, net, theirs, (run_keras, run_torch), tolerance)
        raise ConversionError(f"its predictions differ from Keras's, with {difference}. {where}")
