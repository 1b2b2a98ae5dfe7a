"""The text of model.py, and the module that running it gives."""

from __future__ import annotations

import ast
import copyreg
import functools
import hashlib
import inspect
import json
import linecache
import re
import sys
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torchfit._convert import helpers
from torchfit._convert.files import ConversionError, WeightFile
from torchfit._convert.graph import MODEL, KerasLayer
from torchfit._convert.rules import penalty_terms
from torchfit._convert.translation import Translation
from torchfit._convert.weights import KerasWeight
from torchfit._convert.writer import ClassWriter

_WIDTH = 110
_IMPORTS = [
    {"re": "import re", "string": "import string", "namedtuple": "from collections import"}
    | {
        "Callable": "from collections.abc import",
        "Sequence": "from collections.abc import",
        "Any": "from typing import",
    },
    {"np": "import numpy as np", "torch": "import torch", "F": "import torch.nn.functional as F"}
    | dict.fromkeys(["Tensor", "inf", "nan", "nn"], "from torch import"),
]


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
            yield from [f"{tensor}.requires_grad * ({terms})" if is_left_out else terms] * bool(terms)


def _constraints(translation: Translation) -> Iterator[str]:
    for layer, weight, constraint in _settings(translation, "_constraint"):
        kind, config, tensors = (
            constraint["class_name"],
            constraint["config"],
            list(map(_as_code, weight.keys)),
        )
        if kind == "NonNeg":
            yield from (f"{tensor}.clamp_(min=0)" for tensor in tensors if weight.is_trainable)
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
    if len(indent + line) <= _WIDTH or parts is None or not _is_balanced(parts[2]):
        return indent + line
    pieces = ast.parse(f"f({parts[2]})", mode="eval").body
    arguments = [ast.unparse(one) for one in [*pieces.args, *pieces.keywords]]  # type: ignore[attr-defined]
    rows = [parts[2]] if len(indent + parts[2]) + 4 <= _WIDTH else [f"{one}," for one in arguments]
    return "\n".join([indent + parts[1], *(f"{indent}    {row}" for row in rows), f"{indent})"])


def _is_balanced(arguments: str) -> bool:
    try:
        return isinstance(ast.parse(f"[f({arguments})]", mode="eval").body.elts[0].func, ast.Name)  # type: ignore[attr-defined]
    except (SyntaxError, AttributeError):
        return False


def _method(head: str, lines: list[str]) -> str:
    return "\n".join([f"    {head}:", *map(_wrapped, lines)])


def _class(writer: ClassWriter, trace: bool, ties: list[str], methods: list[str]) -> str:
    parts = [f'    """{writer.about}"""'] * bool(writer.about)
    if writer.setup:
        parts.append(
            _method(
                f"def __init__({', '.join(['self', *writer.arguments])})",
                ["super().__init__()", *writer.setup, *ties],
            )
        )
    parts.append(
        _method(f"def forward({', '.join(['self', *writer.parameters.values()])})", writer.forward(trace))
    )
    if writer.modes:
        parts.append(
            _method("def train(self, mode=True)", ["super().train(mode)", *writer.modes, "return self"])
        )
    return f"class {writer.name}(nn.Module):\n" + "\n\n".join(parts + methods)


def _own_methods(translation: Translation, net: ClassWriter) -> list[str]:
    methods = []
    if (terms := list(_penalties(translation))) or net.activities:
        lines = ['"""Add it to the loss after each forward pass, as compile(penalty=Net.penalty) does."""']
        if net.activities:
            lines.append("activity, self.activity = self.activity, None")
            terms.append("activity")
        if terms[1:]:
            lines += ["terms = [", *(f"    {term}," for term in terms), "]"]
        methods.append(
            _method("def penalty(self)", [*lines, "return sum(terms)" if terms[1:] else f"return {terms[0]}"])
        )
    if lines := list(_constraints(translation)):
        methods.append(
            _method("@torch.no_grad()\n    def constrain(self)", ['"""Call it after each update."""', *lines])
        )
    paths = [
        path
        for modules in translation.found.modules.values()
        for path, code in modules.items()
        if code.startswith("StatefulRNN(")
    ]
    if paths:
        methods.append(
            _method("def reset_states(self)", [f"{_as_code(path)}.state = None" for path in paths])
        )
    return methods


def _encoders(translation: Translation, net: ClassWriter) -> list[str]:
    names = {
        net.parameters[x.number]: translation.found.encoders.get(name)
        for name, x in translation.inputs.items()
    }
    if not any(names.values()):
        return []
    results = [f"ENCODERS[{name!r}]({name})" if code else name for name, code in names.items()]
    rows = []
    for name, code in names.items():
        # Only a comma between two tokens may end a line, and one inside a token is followed by no quote.
        pieces = (
            re.findall(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'" ])+ ?""", f"{name!r}: {code},")
            if code
            else []
        )
        for number, piece in enumerate(pieces):
            if not number or len(rows[-1] + piece) > _WIDTH:
                rows.append(" " * (8 if number else 4))
            rows[-1] += piece
    return [
        f'def encode({", ".join(names)}):\n    """Turns text into the ids that Net takes."""\n    return {", ".join(results)}',
        "\n".join(["ENCODERS = {", *(row.rstrip() for row in rows), "}"]),
    ]


def source_of(translation: Translation, trace: bool = False) -> str:
    *inner, net = translation.found.classes.values()
    shapes = [
        f"{net.parameters[x.number]} of shape ({', '.join(['N', *(str(int(n)) if n else '?' for n in x.shape[1:])])})"
        for x in translation.inputs.values()
    ]
    net.about = "\n    ".join(textwrap.wrap(f"Takes {', '.join(shapes)}.", _WIDTH - 10))
    blocks = [_class(writer, trace, [], []) for writer in inner]
    if "return Outputs(" in net.statements[-1].code:
        blocks.append(f'Outputs = namedtuple("Outputs", {json.dumps(translation.outputs)})')
    blocks += [
        _class(net, trace, list(_ties(translation)), _own_methods(translation, net)),
        *_encoders(translation, net),
    ]
    used = _names_in(ast.parse("\n".join(blocks)))
    for name, (code, names) in reversed(_helpers().items()):  # a helper uses only those above it
        if name in used:
            blocks.insert(0, code)
            used |= names
    groups = []
    for table in _IMPORTS:
        lines = {
            line: [name for name in table if table[name] == line and name in used] for line in table.values()
        }
        groups.append(
            "\n".join(
                f"{line} {', '.join(names)}" if line.startswith("from") else line
                for line, names in lines.items()
                if names
            )
        )
    about = (
        '"""Converted from Keras. To use it: net = Net(); net.load_state_dict(torch.load("weights.pt"))."""'
    )
    return "\n\n\n".join(["\n\n".join(filter(None, [about, *groups])), *blocks]) + "\n"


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
    for weight in (weight for weights in found.weights.values() for weight in weights if weight.keys):
        state |= weight.for_torch(file.read(weight.saved))
    for key, value in found.constants.items():
        state[key] = torch.empty_like(state[key], device="cpu").copy_(torch.as_tensor(value))
    net.load_state_dict(state, assign=True)
    return net.eval()
