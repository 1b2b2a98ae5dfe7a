"""The architecture of a model as layers and their calls, from any of the ways in which Keras writes it."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchfit._base.tree import leaves
from torchfit._convert.files import ConversionError

MOST_NESTING, MOST_LAYERS = 20, 10_000
MODEL, INPUT = "Model", "InputLayer"
_TENSORFLOW_OPERATIONS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_FUSED_CELLS = ("SimpleRNN", "GRU", "LSTM", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
_OF_THE_LOOP = (
    *("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "time_major"),
    *("zero_output_for_mask", "activity_regularizer", "data_format"),
)


class Link:
    """One result of one call of a layer."""

    def __init__(self, name: str, call: int, index: int) -> None:
        self.name, self.call, self.index = name, call, index


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class KerasLayer:
    """A layer, an operation or a model. Its `children` are its layers, cells, directions or activation."""

    name: str
    kind: str
    config: dict[str, Any] = field(default_factory=dict)  # as it was saved
    options: dict[str, Any] = field(default_factory=dict)  # what its rule has to account for
    folder: str = ""  # the attribute that holds it, which a .keras file keeps its weights under
    is_operation: bool = False
    is_foreign: bool = False  # a class of the user's, even if Keras has one of that name
    calls: list[Arguments] = field(default_factory=list)
    children: list[KerasLayer] = field(default_factory=list)
    inputs: Any = None  # a model's links, in its own structure
    outputs: Any = None
    saved_class: str = ""
    is_trainable: bool = True

    def __str__(self) -> str:
        return f"{self.name!r:.80} ({self.saved_class or self.kind!s:.80})"

    def walk(self) -> Iterator[KerasLayer]:
        yield self
        for child in self.children:
            yield from child.walk()


def flattened(tree: Any) -> list[Any]:
    """The leaves in Keras's order, which sorts the keys of a dict."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    return [leaf for item in tree for leaf in flattened(item)] if isinstance(tree, (list, tuple)) else [tree]


def is_keras(module: str) -> bool:
    return module.partition(".")[0] in ("keras", "tf_keras", "tensorflow")


def name_of(saved: Any) -> str:
    """The name of a function or a class, in any of the forms in which Keras saves one."""
    if not isinstance(saved, dict):
        return str(saved)
    return saved["config"] if isinstance(saved["config"], str) else saved["class_name"].rpartition(">")[2]


def _is_link(value: Any) -> bool:
    return isinstance(value, list) and [type(item) for item in value[:3]] == [str, int, int]


def decoded(value: Any) -> Any:
    """A setting or an argument without its JSON wrappers. Lists become tuples."""
    if isinstance(value, float):  # Keras 2 writes 0.3 as float32 has it, 0.30000001192092896
        is_single = abs(value) < 1e38 and float(np.float32(value)) == value
        return float(str(np.float32(value))) if is_single and not value.is_integer() else value
    if isinstance(value, list):
        return Link(*value[:3]) if _is_link(value) else tuple(map(decoded, value))
    if not isinstance(value, dict):
        return value
    kind, content = value.get("class_name"), value.get("config")
    if kind == "__keras_tensor__":
        return Link(*value["config"]["keras_history"])
    if kind in ("__tuple__", "TensorShape"):
        return decoded(value["items"] if content is None else content["value"])
    if kind in ("__numpy__", "__tensor__", "ndarray"):
        return decoded(value["config"]["value"])
    if kind == "__ellipsis__":
        return Ellipsis
    if kind == "__slice__" or value.keys() == {"start", "stop", "step"}:
        return slice(*(decoded((content or value)[key]) for key in ("start", "stop", "step")))
    if value.get("type") == "ndarray":
        return decoded(value["value"])
    return {key: decoded(item) for key, item in value.items()}


def read_layer(saved: dict[str, Any], folder: str = "", depth: int = 0) -> KerasLayer:
    if depth > MOST_NESTING:
        raise ConversionError(f"its layers are nested more than {MOST_NESTING} deep.")
    kind, config = saved["class_name"], saved["config"]
    config = {"layers": config} if isinstance(config, list) else config
    name = saved.get("name") or config.get("name") or kind
    if not (isinstance(kind, str) and isinstance(name, str)):
        raise TypeError("a layer's name or class is not text")
    layer = KerasLayer(name, kind, config, folder=folder, saved_class=kind)
    layer.is_trainable = bool(config.get("trainable", True))
    layer.is_foreign = not is_keras(saved.get("module") or "keras")
    layer.calls = [_read_call(node) for node in saved.get("inbound_nodes", ())]
    if "layers" in config and (kind == "Sequential" or "input_layers" in config):
        _read_model(layer, saved, depth + 1)
        return layer
    layer.options = dict(config)
    if not layer.is_foreign:
        _read_children(layer, depth + 1)
    layer.options = decoded(layer.options)
    if kind in _TENSORFLOW_OPERATIONS:
        _read_tensorflow_operation(layer)
    # An operation may share its name with a layer, as Add does.
    elif ".ops." in (saved.get("module") or ("" if "trainable" in config else ".ops.")) and kind != INPUT:
        layer.is_operation = True
    return layer


def _read_call(node: Any) -> Arguments:
    if isinstance(node, dict) and "args" in node:
        return decoded(node["args"]), decoded(node["kwargs"])
    # Keras 2 lists the tensors of the first argument, and repeats the other arguments with each.
    keywords: dict[str, Any] = {}

    def first_argument(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: first_argument(item) for key, item in part.items()}
        if not isinstance(part[0], str):
            return tuple(map(first_argument, part))
        keywords.update(*map(decoded, part[3:]))
        return decoded(part[2]) if part[0] == "_CONSTANT_VALUE" else Link(*part[:3])

    first = first_argument(node)
    is_lone = isinstance(node, list) and len(node) == 1
    return (first[0] if is_lone else first,), keywords


def _read_model(model: KerasLayer, saved: dict[str, Any], depth: int) -> None:
    config, model.kind, model.is_foreign = model.config, MODEL, False
    layers = model.children = [read_layer(one, "layers", depth) for one in config["layers"]]
    if "input_layers" in config:
        model.inputs, model.outputs = decoded(config["input_layers"]), decoded(config["output_layers"])
        links = [one for one in leaves([model.outputs, [one.calls for one in layers]]) if type(one) is Link]
        # Some releases count the call that built a nested model, though they do not list it.
        calls = {layer.name: len(layer.calls) for layer in layers if layer.kind == MODEL}
        from_one = {link.name for link in links if link.call == calls.get(link.name)}
        for link in links:
            link.call -= link.name in from_one
        return
    if layers[0].kind != INPUT:
        built = config.get("build_input_shape") or (saved.get("build_config") or {}).get("input_shape")
        # The first layer may be a model or a wrapper, which then has the shape inside.
        stated = [one.config for one in layers[0].walk() if one.config.get("batch_input_shape")]
        options = {"batch_shape": decoded(built or (stated and stated[0]["batch_input_shape"]) or None)}
        layers.insert(0, KerasLayer("", INPUT, options=options))
    model.inputs = model.outputs = Link(layers[0].name, 0, 0)
    for layer in layers[1:]:
        layer.calls, model.outputs = [((model.outputs,), {})], Link(layer.name, 0, -1)


def _read_children(layer: KerasLayer, depth: int) -> None:
    options = layer.options
    if layer.kind in _FUSED_CELLS:
        layer.options = {key: options.pop(key) for key in _OF_THE_LOOP if key in options}
        layer.kind, cell = (
            "RNN",
            {"class_name": f"{layer.kind}Cell", "config": {"trainable": True, **options}},
        )
        layer.children = [read_layer(cell, "cell", depth)]
    elif layer.kind == "RNN":
        layer.children = [read_layer(options.pop("cell"), "cell", depth)]
    elif layer.kind == "StackedRNNCells":
        layer.children = [read_layer(cell, "cells", depth) for cell in options.pop("cells")]
    elif layer.kind == "TimeDistributed":
        layer.children = [read_layer(options.pop("layer"), "layer", depth)]
    elif layer.kind == "Bidirectional":
        # Each one doubles what is inside it, so they must not nest far.
        ahead, depth = options.pop("layer"), max(depth, MOST_NESTING - 3)
        turned = {**ahead["config"], "go_backwards": not ahead["config"].get("go_backwards")}
        back = options.pop("backward_layer", None) or {**ahead, "config": turned}
        layer.children = [
            read_layer(ahead, "forward_layer", depth),
            read_layer(back, "backward_layer", depth),
        ]
    elif layer.kind.endswith("Cell"):
        for key in options.keys() & {"activation", "recurrent_activation"}:
            options[key] = _read_activation(layer, options[key] or "linear", depth).kind
    elif options.get("activation") is not None:
        layer.children = [_read_activation(layer, options.pop("activation"), depth)]


def _read_activation(owner: KerasLayer, saved: Any, depth: int) -> KerasLayer:
    if isinstance(saved, dict) and isinstance(saved["config"], dict) and "name" in saved["config"]:
        return read_layer(saved, "activation", depth)
    name, home = (saved, "keras") if isinstance(saved, str) else (saved["config"], saved.get("module") or "")
    kind = name if isinstance(name, str) else "<lambda>"
    layer = KerasLayer(owner.name, kind, is_operation=True, saved_class=f"activation {kind}")
    layer.is_foreign = not is_keras(home)
    return layer


def _read_tensorflow_operation(layer: KerasLayer) -> None:
    options, layer.is_operation = layer.options, True
    if "function" in options:
        layer.kind = options.pop("function").rpartition(".")[2]
        layer.saved_class = f"tf.{layer.config['function']}"
        return
    node, constants = options.pop("node_def"), options.pop("constants")
    layer.kind, layer.saved_class = node["op"], f"tf.raw_ops.{node['op']}"
    for key, attribute in node.get("attr", {}).items():
        [(form, value)] = attribute.items()
        if form == "s":
            options[key] = base64.b64decode(value).decode()
        elif form == "list":
            options[key] = tuple(map(int, value.get("i", ())))
        elif key == "DstT":
            options["dtype"] = value.removeprefix("DT_").lower()
        elif form != "type" and key not in ("N", "_cloned"):  # these only describe the arguments
            options[key] = int(value) if form == "i" else value
    for number, ((first,), keywords) in enumerate(layer.calls):
        arguments = flattened(first)
        for place in sorted(constants, key=int):
            arguments.insert(int(place), constants[place])
        if layer.kind in ("ConcatV2", "Pack"):
            arguments = [arguments] if layer.kind == "Pack" else [arguments[:-1], arguments[-1]]
        layer.calls[number] = tuple(arguments), keywords
