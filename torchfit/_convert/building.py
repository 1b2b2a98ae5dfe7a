"""Runs the generated source, and fills its `Net` with the weights."""

from __future__ import annotations

import copyreg
import functools
import hashlib
import linecache
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torchfit._convert.files import ConversionError, WeightFile
from torchfit._convert.translation import Translation

_MOST_CONSTANTS = 1 << 26


def run_source(source: str) -> Any:
    """The source as a Python module. Tracebacks show its lines, and its classes pickle together with it."""
    name = f"converted_from_keras_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    if name not in sys.modules:
        module, path = ModuleType(name), f"{name}.py"
        linecache.cache[path] = (len(source), None, source.splitlines(True), path)
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        module.__file__, sys.modules[name] = path, module
        for kind in vars(module).values():
            if isinstance(kind, type) and kind.__module__ == name:
                copyreg.pickle(kind, functools.partial(_reduced, source))
    return sys.modules[name]


def _reduced(source: str, instance: Any) -> Any:
    if isinstance(instance, tuple):
        return _blank, (source, type(instance).__name__, tuple(instance))
    return _blank, (source, type(instance).__name__), instance.__reduce_ex__(2)[2]


def _blank(source: str, name: str, *items: Any) -> Any:
    kind = getattr(run_source(source), name)
    return tuple.__new__(kind, *items) if items else kind.__new__(kind)


def built(source: str, translation: Translation, file: WeightFile) -> nn.Module:
    """`Net` with its weights, in eval mode. It is made without any, so that each exists only once."""
    found = translation.found
    with torch.device("meta"):
        net = run_source(source).Net(**dict(found.supplied.values()))
    state = net.state_dict()
    if sum(state[key].numel() for key in found.constants) > _MOST_CONSTANTS:
        raise ConversionError(
            f"its settings ask for more than {_MOST_CONSTANTS:,} values that it does not hold."
        )
    for weight in (weight for weights in found.weights.values() for weight in weights if weight.keys):
        state |= weight.for_torch(file.read(weight.saved))
    for key, value in found.constants.items():
        state[key] = torch.empty_like(state[key], device="cpu").copy_(torch.as_tensor(value))
    net.load_state_dict(state, assign=True)
    return net.eval()
