"""The text of model.py."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torchfit._convert import helpers
from torchfit._convert.calls import penalty_terms
from torchfit._convert.files import ConversionError
from torchfit._convert.graph import MODEL, KerasLayer
from torchfit._convert.translation import Translation
from torchfit._convert.weights import KerasWeight
from torchfit._convert.writer import ClassWriter, Symbol

_WIDTH = 110
_ABOUT = '"""Converted from Keras. To use it: net = Net(); net.load_state_dict(torch.load("weights.pt"))."""'
# In two groups, each line with the names that it can bring.
_IMPORTS = [
    {
        "import re": "re",
        "import string": "string",
        "from collections import {}": "namedtuple",
        "from collections.abc import {}": "Callable Sequence",
        "from typing import {}": "Any",
    },
    {
        "import numpy as np": "np",
        "import torch": "torch",
        "import torch.nn.functional as F": "F",
        "from torch import {}": "Tensor inf nan nn",
    },
]
_WORD = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'" ])+ ?""")  # a string is never cut


@functools.cache
def _helpers() -> dict[str, tuple[str, set[str]]]:
    """The source of each helper, and the names that it uses."""
    text = inspect.getsource(helpers)
    lines = re.sub(r"  # type: .*", "", text).split("\n")
    nodes = [node for node in ast.parse(text).body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    return {
        node.name: ("\n".join(lines[node.lineno - 1 : node.end_lineno]), _names_in(node)) for node in nodes
    }


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _as_code(key: str) -> str:
    return "self." + re.sub(r"\.(\d+)", r"[\1]", key)


def _settings(
    translation: Translation, suffix: str
) -> Iterator[tuple[KerasLayer, KerasWeight, dict[str, Any]]]:
    """Each weight that has a regularizer or a constraint, with that."""
    for layer, weights in translation.found.weights.items():
        for weight in weights if layer not in translation.found.finder.twins else ():
            if setting := layer.options.get(weight.name.replace("_kernel", "") + suffix):
                yield layer, weight, setting


def _penalties(translation: Translation) -> Iterator[str]:
    for _, weight, regularizer in _settings(translation, "_regularizer"):
        for tensor in map(_as_code, weight.keys):
            terms = penalty_terms(tensor, regularizer["config"], is_transposed=weight.axes == (1, 0))
            # Keras 3 leaves a weight out for as long as it is frozen.
            is_left_out = translation.found.version >= (3,) and not weight.is_trainable
            if terms:
                yield f"{tensor}.requires_grad * ({terms})" if is_left_out else terms


def _constraints(translation: Translation) -> Iterator[str]:
    for layer, weight, constraint in _settings(translation, "_constraint"):
        kind, config = constraint["class_name"], constraint["config"]
        tensors = list(map(_as_code, weight.keys))
        if kind == "NonNeg":
            for tensor in tensors:  # a frozen weight is left alone until it is unfrozen
                yield f"{tensor}.clamp_(min=0)" if weight.is_trainable else f"clamp_if_trainable({tensor})"
            continue
        if tensors[1:]:
            raise ConversionError(f"{layer} has {kind} on the two biases of a GRU. Remove that constraint.")
        axes = config["axis"] if isinstance(config["axis"], tuple) else [config["axis"]]
        dims = tuple(sorted(weight.order.index(axis % len(weight.shape)) for axis in axes))
        view = f".view({tuple(weight.shape[axis] for axis in weight.order)})" if weight.form else ""
        low, high = (1, 1) if kind == "UnitNorm" else (config.get("min_value", 0), config["max_value"])
        rate = f", rate={float(config['rate'])}" if config.get("rate", 1) != 1 else ""
        yield f"limit_norm({tensors[0]}{view}, {dims}, {float(low)}, {float(high)}{rate})"


def _ties(translation: Translation) -> Iterator[str]:
    modules = translation.found.modules
    for twin, layer in translation.found.finder.twins.items():
        own, theirs = (modules.get(one, {}) if one.kind != MODEL else {} for one in (twin, layer))
        if list(own.values()) != list(theirs.values()):
            raise ConversionError(f"inner models share the layer {layer}, but need different modules for it.")
        yield from (f"{_as_code(a)} = {_as_code(b)}" for a, b in zip(own, theirs, strict=True))


def _wrapped(line: str, indent: str = " " * 8) -> str:
    """A long call gets its arguments on lines of their own."""
    parts = re.fullmatch(r"([\w.]+ = [\w.]+\(|return \w+\()(.*)\)", line)
    if len(indent + line) <= _WIDTH or parts is None:
        return indent + line
    call = ast.parse(line).body[0].value  # type: ignore[attr-defined]
    if not isinstance(call, ast.Call) or not parts[1].endswith(f" {ast.unparse(call.func)}("):
        return indent + line
    arguments = [f"{ast.get_source_segment(line, one)}," for one in [*call.args, *call.keywords]]
    rows = [parts[2]] if len(indent + parts[2]) + 4 <= _WIDTH else arguments
    return "\n".join([indent + parts[1], *(f"{indent}    {row}" for row in rows), f"{indent})"])


def _method(name: str, arguments: Iterable[str], lines: list[str]) -> str:
    return "\n".join([f"    def {name}({', '.join(['self', *arguments])}):", *map(_wrapped, lines)])


def _class(writer: ClassWriter, trace: bool, ties: list[str], methods: list[str]) -> str:
    parts = [f'    """{writer.about}"""'] if writer.about else []
    if writer.setup:
        parts.append(_method("__init__", writer.arguments, ["super().__init__()", *writer.setup, *ties]))
    parts.append(_method("forward", writer.parameters.values(), writer.forward(trace)))
    if writer.modes:
        parts.append(_method("train", ["mode=True"], ["super().train(mode)", *writer.modes, "return self"]))
    return f"class {writer.name}(nn.Module):\n" + "\n\n".join(parts + methods)


def _own_methods(translation: Translation, net: ClassWriter) -> Iterator[str]:
    if (terms := list(_penalties(translation))) or net.activities:
        lines = ['"""Add it to the loss after each forward pass, as compile(penalty=Net.penalty) does."""']
        if net.activities:
            lines.append("activity, self.activity = self.activity, None")
            terms.append("activity")
        listed = ["terms = [", *(f"    {term}," for term in terms), "]", "return sum(terms)"]
        yield _method("penalty", [], lines + (listed if terms[1:] else [f"return {terms[0]}"]))
    if lines := list(_constraints(translation)):
        yield "    @torch.no_grad()\n" + _method(
            "constrain", [], ['"""Call it after each update."""', *lines]
        )
    modules = [pair for own in translation.found.modules.values() for pair in own.items()]
    if lines := [f"{_as_code(key)}.state = None" for key, code in modules if code.startswith("StatefulRNN(")]:
        yield _method("reset_states", [], lines)


def _encoders(translation: Translation, net: ClassWriter) -> Iterator[str]:
    names = {name: net.parameters[x.number] for name, x in translation.inputs.items()}
    if not (encoders := {names[name]: code for name, code in translation.found.encoders.items()}):
        return
    results = ", ".join(
        f'ENCODERS["{name}"]({name})' if name in encoders else name for name in names.values()
    )
    about = '"""Turns text into the ids that Net takes."""'
    yield f"def encode({', '.join(names.values())}):\n    {about}\n    return {results}"
    rows = []
    for name, code in encoders.items():
        rows.append(f'    "{name}": ')
        for word in _WORD.findall(f"{code},"):
            if len(rows[-1] + word) > _WIDTH:
                rows.append(" " * 8)
            rows[-1] += word
    yield "\n".join(["ENCODERS = {", *map(str.rstrip, rows), "}"])


def _imports(used: set[str]) -> Iterator[str]:
    for group in _IMPORTS:
        needed = {line: [name for name in names.split() if name in used] for line, names in group.items()}
        if lines := [line.format(", ".join(names)) for line, names in needed.items() if names]:
            yield "\n".join(lines)


def _described(name: str, x: Symbol) -> str:
    return f"{name} of shape ({', '.join(['N', *(str(size or '?') for size in x.shape[1:])])})"


def source_of(translation: Translation, trace: bool = False) -> str:
    """With `trace`, the code hands each layer's output to a global function of that name."""
    *inner, net = translation.found.classes.values()
    inputs = [
        _described(net.parameters[x.number], net.symbols[x.number]) for x in translation.inputs.values()
    ]
    net.about = "\n    ".join(["Takes:", *inputs, ""]) if inputs[1:] else f"Takes {inputs[0]}."
    blocks = [_class(writer, trace, [], []) for writer in inner]
    if translation.outputs[1:] and not translation.gives_dict:
        blocks.append(f'Outputs = namedtuple("Outputs", {json.dumps(translation.outputs)})')
    blocks.append(_class(net, trace, list(_ties(translation)), list(_own_methods(translation, net))))
    blocks += _encoders(translation, net)
    used = _names_in(ast.parse("\n".join(blocks)))
    for name, (code, names) in reversed(_helpers().items()):  # a helper uses only those above it
        if name in used:
            blocks.insert(0, code)
            used |= names
    return "\n\n\n".join(["\n\n".join([_ABOUT, *_imports(used)]), *blocks]) + "\n"
