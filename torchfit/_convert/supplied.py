"""The rule for a layer whose module the user supplies."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from torchfit._base.modes import eval_mode
from torchfit._base.tree import leaves, map_leaves
from torchfit._convert.calls import CUSTOM, LayerCall
from torchfit._convert.files import ConversionError
from torchfit._convert.rules import rule
from torchfit._convert.writer import (
    NAMES,
    RESERVED,
    Symbol,
    filled,
    identifier,
    spell,
)


def _supplied(call: LayerCall) -> tuple[str, nn.Module]:
    found, layer = call.found, call.layer
    factory: Any = found.factory_for(layer)
    parameters = inspect.signature(factory).parameters.values()
    count = sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters)
    if (weights := found.finder.take_all(layer) if layer.config else {}) and count < 2:
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        raise ConversionError(
            f"{layer} has the weights {shapes}, so its factory must take (config, weights)."
        )
    module = factory(*[layer.config, weights][:count])
    if not isinstance(module, nn.Module):
        raise ConversionError(
            f"the factory for {layer} must return an nn.Module, but returned {module!r:.80}."
        )
    if not layer.is_trainable:
        module.requires_grad_(False)
    return identifier(call.name, {*RESERVED, *(name for name, _ in found.supplied.values())}), module


@rule(CUSTOM, "sets", casts=())
def custom_layer(call: LayerCall, *args: Any, **keywords: Any) -> Any:
    if call.layer not in call.found.supplied:
        call.found.supplied[call.layer] = _supplied(call)
    name, module = call.found.supplied[call.layer]
    if name not in call.writer.arguments:
        call.writer.arguments.append(name)
    attribute, first = call.define(name), next(leaves(args))
    keywords = {key: value for key, value in keywords.items() if value is not None}
    if not all(key.isidentifier() and key.isascii() for key in keywords):
        raise ValueError("the name of an argument is not a Python name")
    if first.mask and "mask" in inspect.signature(module.forward).parameters:
        keywords["mask"] = first.mask
    args, keywords = map_leaves(lambda x: call.last(x) if type(x) is Symbol else x, (args, keywords))
    args = tuple(list(one) if type(one) is tuple else one for one in args)

    def described(method: str, *args: Any, **keywords: Any) -> Any:
        """What the module's method returns, as variables."""
        code, scope = spell("module" + method, *args, **keywords), {**NAMES, "module": module}
        with eval_mode([module]), torch.random.fork_rng(devices=[]):
            found = call.probe(
                lambda names, values: eval(filled(code, names), scope, values), code, "cpu", 32
            )
        results = [call.writer.variable(*one) for one in (found if isinstance(found, list) else [found])]
        targets = ", ".join(map(repr, results))
        call.statement(
            f"[{targets}]" if isinstance(found, list) else targets, code.replace("module", attribute, 1)
        )
        return results

    mask = first.mask if getattr(module, "supports_masking", False) else None
    if hasattr(module, "compute_mask"):
        [mask] = described(".compute_mask", args[0], first.mask)
    elif first.mask and not hasattr(module, "supports_masking"):
        call.found.note(
            f"The mask ends at {call.layer}. To pass it on, give the module `supports_masking = True`."
        )
    outputs = [x.but(mask=mask) for x in described("", *args, **keywords)]
    return outputs if outputs[1:] else outputs[0]
