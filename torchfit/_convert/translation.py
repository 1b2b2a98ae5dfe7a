"""Walks a model, has each layer's rule write its lines, and gives every inner model a class of its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from torchfit._base.tree import map_leaves
from torchfit._convert import layers, preprocessing, recurrent, spatial, supplied  # noqa: F401  (rules)
from torchfit._convert.calls import CUSTOM, Findings, LayerCall
from torchfit._convert.files import ConversionError, SavedKeras, failing_as
from torchfit._convert.graph import INPUT, MODEL, MOST_LAYERS, KerasLayer, Link, flattened, read_layer
from torchfit._convert.operations import FUNCTIONS
from torchfit._convert.rules import LAYERS, advice, operation_name, rule, unsupported
from torchfit._convert.weights import WeightFinder
from torchfit._convert.writer import (
    RESERVED,
    ClassWriter,
    Symbol,
    check_shape,
    identifier,
    spell,
)

_UNNAMED_INPUT = re.compile(r"(input(_layer)?(_\d+)?|.*_input(_\d+)?|)")
_OTHER_POLICIES = ("float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16")


@dataclass
class Translation:
    model: KerasLayer
    found: Findings
    inputs: dict[str, Symbol]  # by Keras's name, in the order of `forward`
    outputs: list[str]  # their names in logs and in `compile`
    keras_outputs: list[str]  # the names of their layers
    masked_outputs: list[bool]
    gives_dict: bool


def translate(saved: SavedKeras, factories: Mapping[str, Callable[..., nn.Module]]) -> Translation:
    with failing_as("its architecture is not as Keras writes it"):
        model = read_layer(saved.config)
        if model.kind != MODEL:
            raise ConversionError(
                f"{model} is a subclass of keras.Model, whose `call` is Python that no file holds. Convert "
                "its Sequential or functional parts, or call its layers on a keras.Input and convert that."
            )
        if sum(1 for _ in model.walk()) > MOST_LAYERS:
            raise ConversionError(f"it has more than {MOST_LAYERS:,} layers.")
        for layer in model.walk() if saved.version < (3,) else ():  # Keras 3 asks each layer alone
            for child in layer.children:
                child.is_trainable &= layer.is_trainable
        found = Findings(saved.version, saved.release, WeightFinder(saved, model), factories)
        if problems := list(dict.fromkeys(_problems(found, model))):
            raise ConversionError("\n".join(["it has what torchfit cannot translate.", *problems]))
        translation = _write_net(found, model)
        found.finder.bind(found.weights)
    return translation


def _problems(found: Findings, layer: KerasLayer, owner: KerasLayer | None = None) -> Iterator[str]:
    """All unknown layers and options. `owner` is the layer to replace, for a part that cannot be."""
    known = found.rule_for(layer)
    if known is LAYERS[CUSTOM]:
        return
    if known is None:
        is_code = layer.kind == "Lambda"
        what = "holds Python code, which is never run" if is_code else "is not a layer that torchfit knows"
        yield advice(owner, f"has the cell {layer}") if owner else advice(layer, what)
        return
    for key in ("activation", "recurrent_activation") if layer.kind.endswith("Cell") else ():
        if operation_name(name := layer.options.get(key, "tanh")) not in FUNCTIONS:
            yield advice(owner or layer, f"has {key}={name!r:.60}")
    calls = [((), layer.options), *layer.calls]
    if options := [one for args, settings in calls for one in unsupported(known, args, settings)]:
        yield advice(owner or layer, f"has {', '.join(dict.fromkeys(options))}")
    policy = layer.options.get("dtype")
    policy = policy["config"].get("name") if isinstance(policy, dict) else policy
    if policy in _OTHER_POLICIES and layer.kind != INPUT and not layer.is_operation:
        found.note(f"The dtype policy {policy} becomes float32. `compile` has a mixed `precision`.")
    is_whole = layer.kind in ("RNN", "StackedRNNCells", "Bidirectional")
    for child in layer.children:
        yield from _problems(found, child, (owner or layer) if is_whole else None)


@rule(INPUT)
def input_layer(call: LayerCall, *, batch_shape: Any = None, batch_input_shape: Any = None) -> Symbol:
    shape, dtype = batch_shape or batch_input_shape, str(call.layer.options.get("dtype"))
    if shape is None:
        raise ConversionError("it was saved before it was built, so the shape of its input is unknown.")
    check_shape(shape)
    symbol = Symbol(0, shape, "int" if "int" in dtype else "bool" if dtype == "bool" else "any")
    return symbol.but(origin=call.layer.name, sources=frozenset([call.layer.name]))


def _parameter_name(model: KerasLayer, link: Link) -> str:
    if isinstance(model.inputs, dict):
        return next((key for key, one in model.inputs.items() if one is link), link.name)
    return "x" if len(flattened(model.inputs)) == 1 and _UNNAMED_INPUT.fullmatch(link.name) else link.name


def _write_net(found: Findings, model: KerasLayer) -> Translation:
    writer = ClassWriter("Net", "")
    call, by_name = LayerCall(found, writer, model, "net"), {one.name: one for one in model.children}
    inputs = {
        link.name: writer.parameter(_parameter_name(model, link), call.part(by_name[link.name]).run())
        for link in flattened(model.inputs)
    }
    results = _write_graph(call, list(inputs.values()))
    outputs = [call.last(x) for x in flattened(results)]
    is_dict = isinstance(results, dict) and len(results) == len(outputs)
    names: list[str] = sorted(results) if is_dict else []
    owners = [link.name for link in flattened(model.outputs) * len(outputs)][: len(outputs)]
    for owner in () if is_dict else owners:
        names.append(identifier(owner, names))
    if activity := _activity(call):
        call.statement("", f"self.activity = {activity}")
    if any(x.mask for x in outputs):
        call.statement("", f"self.output_masks = {[x.mask for x in outputs]}")
    if is_dict:
        result = "{" + ", ".join(f"{name!r}: {x}" for name, x in zip(names, outputs, strict=True)) + "}"
    else:
        result = spell("Outputs", *outputs) if outputs[1:] else repr(outputs[0])
    _end(call, result, outputs)
    found.classes[model] = writer
    if not found.release and any(one.dtype == "bool" for one in writer.symbols):
        call.found.note("The JSON names no version of Keras, so masks behave as in 3.15.")
    return Translation(model, found, inputs, names, owners, [x.mask is not None for x in outputs], is_dict)


def _end(call: LayerCall, result: str, outputs: list[Symbol]) -> None:
    for x in outputs if outputs[1:] else ():
        symbol = call.writer.symbols[x.number]
        if symbol.role == "x" and x.number not in call.writer.parameters:
            symbol.role = "named"
    call.statement("", f"return {result}", "plain" if outputs[1:] else "wraps")


def _write_graph(call: LayerCall, inputs: list[Symbol]) -> Any:
    """Write each call after those that it needs, one branch at a time."""
    model, by_name = call.layer, {one.name: one for one in call.layer.children}
    results: dict[tuple[str, int], Any] = {
        (link.name, 0): x for link, x in zip(flattened(model.inputs), inputs, strict=True)
    }

    def resolve(link: Any) -> Any:
        if type(link) is slice:
            return slice(*map(resolve, (link.start, link.stop, link.step)))
        if type(link) is not Link:
            return link
        result = results[link.name, link.call]
        # A tuple is a shape, which is one tensor for Keras.
        is_whole = link.index < 0 or type(result) is tuple
        return result if is_whole else flattened(result)[link.index]

    def needs(arguments: Any) -> list[tuple[str, int]]:
        parts = flattened(
            [(one.start, one.stop) if type(one) is slice else one for one in flattened(arguments)]
        )
        return [(link.name, link.call) for link in reversed(parts) if type(link) is Link]

    ends = [(one.name, 0) for one in model.children if one.kind in ("AddLoss", "AddMetric")]
    waiting, entered = [*ends, *needs(model.outputs)], set()
    while waiting:
        name, number = place = waiting[-1]
        if place in results:
            waiting.pop()
        elif missing := [one for one in needs(by_name[name].calls[number]) if one not in results]:
            if place in entered:
                raise ConversionError(f"the layer {by_name[name]} depends on its own output.")
            entered.add(place)
            waiting += missing
        else:
            args, keywords = map_leaves(resolve, by_name[name].calls[number])
            results[place] = _write_call(call, by_name[name], args, dict(keywords))
    return map_leaves(resolve, model.outputs)


def _write_call(outer: LayerCall, layer: KerasLayer, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    training = keywords.pop("training", None)
    # From 3.0 to 3.15 Keras saves `training=False` for every Dropout, and then overrules it.
    training = training if isinstance(training, bool) and not (3,) <= outer.version < (3, 16) else None
    is_shared = outer.is_shared or len(layer.calls) > 1
    call = LayerCall(
        outer.found, outer.writer, layer, layer.name, is_shared, training, bool(keywords.get("mask"))
    )
    result = call.run(*args, **keywords)
    for index, x in enumerate(flattened(result)):
        if type(x) is Symbol and not layer.is_operation:
            call.statement("", f"trace({len(call.found.traced)}, {x})", "trace")
            call.found.traced.append((layer, index, x.is_moved))
    return result


@rule(MODEL, "sets", casts=())
def inner_model(call: LayerCall, inputs: Any) -> Any:
    found, model, earlier = call.found, call.layer, call.found.classes.get(call.layer)
    taken = {*RESERVED, *(one.name for one in found.classes.values())}
    name = earlier.name if earlier else identifier(re.sub(r"[\W_]", "", model.name.title()), taken)
    attribute = call.writer.attribute((model, ""), call.name)
    writer = found.classes[model] = ClassWriter(name, f"{call.writer.prefix}{attribute}.")
    inner, own = replace(call, writer=writer, training=None), []
    outside: dict[int, Symbol] = {}  # the caller's variable for each of the inner model's
    for link, x in zip(flattened(model.inputs), flattened(inputs), strict=True):
        x = call.last(x).but(dtype="any") if call.is_shared else x
        parameter = writer.parameter(_parameter_name(model, link), x)
        own.append(parameter.but(mask=x.mask and writer.parameter("mask", x.mask)))
        outside[parameter.number] = x
        if own[-1].mask and x.mask:
            outside[own[-1].mask.number] = x.mask
    given, results = list(outside.values()), _write_graph(inner, own)
    outputs, activity = flattened(results), _activity(inner)
    returned = {x.number: x for x in outputs}
    returned |= {x.mask.number: x.mask for x in outputs if x.mask and x.mask.number not in outside}
    returned |= {activity.number: activity} if activity else {}
    _end(inner, ", ".join(map(repr, returned.values())), outputs)
    sides = [side for side, group in [("takes", own), ("returns", outputs)] if any(x.is_moved for x in group)]
    writer.about = f"It {' and '.join(sides)} channels first." if sides else ""
    if earlier and earlier.forward(False) != writer.forward(False):
        raise call.refuse("is shared between calls that need different code")
    del found.classes[model]  # a class follows those inside it
    found.classes[model] = earlier or writer

    module = call.define(f"{name}({', '.join(writer.arguments)})")
    call.writer.arguments += [one for one in writer.arguments if one not in call.writer.arguments]
    for number, x in returned.items():
        outside[number] = call.writer.variable(
            x.shape, x.dtype, x.is_moved, "activity" if x is activity else ""
        )
    call.statement(", ".join(repr(outside[number]) for number in returned), spell(module, *given))
    call.writer.activities += [outside[activity.number]] if activity else []
    return map_leaves(
        lambda x: outside[x.number].but(
            shape=x.shape, is_moved=x.is_moved, mask=x.mask and outside[x.mask.number]
        ),
        list(results) if type(results) is tuple else results,
    )


def _activity(call: LayerCall) -> Symbol | None:
    """The sum of the penalties on this model's activations."""
    terms = call.writer.activities
    if len(terms) < 2:
        return terms[0] if terms else None
    return call.emit(" + ".join(map(repr, terms)), (), style="minor", role="activity")
