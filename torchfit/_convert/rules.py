"""The table of rules, and the `LayerCall` through which a rule writes its code.

A rule is a function of the call, the layer's arguments and its options. Its signature lists all that it
accounts for, and anything else is an error. Text gets in only where an annotation names `str` or a `Literal`.
"""

from __future__ import annotations

import functools
import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor, nn

from torchfit._base.tree import leaves, map_leaves
from torchfit._convert import helpers
from torchfit._convert.files import ConversionError, failing_as
from torchfit._convert.graph import KerasLayer, Link
from torchfit._convert.weights import KerasWeight, WeightFinder
from torchfit._convert.writer import ClassWriter, Shape, Statement, Style, Symbol, filled, numbers_in

MOST_CALLS = 20_000
CUSTOM = "<custom>"
NAMES = {**vars(helpers), "inf": math.inf, "nan": math.nan}  # what generated code can refer to
REGULARIZERS = ("L1", "L2", "L1L2", "OrthogonalRegularizer")
CONSTRAINTS = ("MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm")

# These decide how a layer starts or how fast it runs, or are read for every layer alike.
_WITHOUT_EFFECT = {
    *("name", "dtype", "trainable", "seed", "batch_input_shape", "input_length", "input_shape", "input_dim"),
    *(
        "autocast",
        "dynamic",
        "implementation",
        "unroll",
        "unit_forget_bias",
        "synchronized",
        "virtual_device",
    ),
    *("query_shape", "key_shape", "value_shape", "renorm_momentum", "vocabulary_size", "init_values"),
    *("training", "mask", "bounding_box_format", "has_input_vocabulary", "flash_attention", "rng_type"),
}
_DEFAULTS = {
    **dict.fromkeys(("time_major", "renorm", "sparse", "ragged", "optional", "use_gate", "invert"), False),
    **dict.fromkeys(("rms_scaling", "pad_to_aspect_ratio", "softmax_robust_masking"), False),
    **{"groups": 1, "fill_mode": "constant", "fill_value": 0, "oov_method": "floormod", "encoding": "utf-8"},
    **{"data_format": "channels_last", "ellipsis_mask": 0, "new_axis_mask": 0},
}
_SYNONYMS = {"keep_dims": "keepdims", "perm": "axes", "newshape": "shape", "squeeze_dims": "axis"}
_DTYPES = {"int": torch.int64, "bool": torch.bool}
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    mask: Literal["drops", "keeps", "sets"]
    is_spatial: bool  # it is written for channels last, and channels first is handled for it
    casts: tuple[str, ...]  # the dtypes that are made floats for it


LAYERS: dict[str, Rule] = {}
OPERATIONS: dict[str, Rule] = {}


def rule(
    kinds: str,
    mask: Literal["drops", "keeps", "sets"] = "drops",
    is_spatial: bool = False,
    casts: tuple[str, ...] = ("any", "int", "bool"),
    table: dict[str, Rule] = LAYERS,
) -> Callable[[_Function], _Function]:
    """Enter a function for each of `kinds`, in which "#" stands for 1, 2 and 3."""

    def enter(function: _Function) -> _Function:
        for kind in kinds.split():
            table.update({kind.replace("#", n): Rule(function, mask, is_spatial, casts) for n in "123"})
        return function

    return enter


def operation_name(kind: str) -> str:
    """One spelling for Keras's and TensorFlow's."""
    return kind.lower().replace("_", "").removeprefix("reduce").removesuffix("v2")


@functools.cache
def _signature(function: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    return inspect.signature(function), get_type_hints(function)


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list, slice)):
        return all(map(_is_plain, (value.start, value.stop, value.step) if type(value) is slice else value))
    return value is None or value is ... or isinstance(value, (int, float, Link, Symbol))


def _is_accepted(value: Any, hint: Any) -> bool:
    choices = [
        one for part in (hint, *get_args(hint)) if get_origin(part) is Literal for one in get_args(part)
    ]
    if choices and (isinstance(value, str) or get_origin(hint) is Literal):
        return value in choices
    return _is_plain(value) or str in (hint, *get_args(hint))


def unsupported(found: Rule, args: tuple[Any, ...], settings: dict[str, Any]) -> Iterator[str]:
    """The arguments and options that the rule does not account for."""
    signature, hints = _signature(found.function)
    names = list(signature.parameters)[1:]
    for key, value in [*zip(names, args, strict=False), *settings.items()]:
        name = _SYNONYMS.get(key, key)
        if name in names:
            is_fine = _is_accepted(value, hints[name])
        elif key.endswith(("_regularizer", "_constraint")) and isinstance(value, dict):
            value = value.get("class_name")
            is_fine = value in (CONSTRAINTS if key.endswith("_constraint") else REGULARIZERS)
        elif key == "data_format" and found.is_spatial:
            is_fine = value in (None, "channels_last", "channels_first")
        else:
            is_harmless = key in _WITHOUT_EFFECT or key.endswith("_initializer")
            is_fine = is_harmless or value is None or _DEFAULTS.get(key, ...) == value
        if not is_fine:
            yield f"{key!r:.60}={value!r:.60}".replace("'", "", 2)


def spell(function: str, *args: Any, **keywords: Any) -> str:
    """A call as code, without the keywords that are None or a class's own default."""
    target = getattr(nn, function[3:]) if function.startswith("nn.") else NAMES.get(function)
    known = inspect.signature(target).parameters if isinstance(target, type) else {}
    shown = {k: v for k, v in keywords.items() if v is not None and (k not in known or known[k].default != v)}
    parts = [*map(_literal, args), *(f"{key}={_literal(value)}" for key, value in shown.items())]
    return f"{function}({', '.join(parts)})"


def _literal(value: Any) -> str:
    return json.dumps(value) if type(value) is str and value.isascii() else repr(value)


class Code(str):
    """Text that `spell` writes as it is."""

    __repr__ = str.__str__


def brief(sizes: Shape) -> Any:
    """3 for (3, 3)."""
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def broadcast(*shapes: Shape) -> Shape:
    columns = zip(*((1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [(set(column) - {1, None}) or ({None} if None in column else {1}) for column in columns]
    if any(len(options) > 1 for options in sizes):
        raise ValueError(f"the shapes {shapes} do not fit together")
    return tuple(options.pop() for options in sizes)


@dataclass
class Findings:
    """What the rules collect for the whole model."""

    version: tuple[int, ...]
    release: str
    finder: WeightFinder
    factories: Mapping[str, Callable[..., nn.Module]]
    classes: dict[KerasLayer, ClassWriter] = field(default_factory=dict)
    weights: dict[KerasLayer, list[KerasWeight]] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # the entries of the state dict that Keras lacks
    modules: dict[KerasLayer, dict[str, str]] = field(default_factory=dict)  # each constructor, by its path
    supplied: dict[KerasLayer, tuple[str, nn.Module]] = field(
        default_factory=dict
    )  # with the argument's name
    encoders: dict[str, str] = field(default_factory=dict)  # as code, by input
    examples: dict[str, list[Any]] = field(default_factory=dict)  # values that an input may have, if not any
    traced: list[tuple[KerasLayer, int, bool]] = field(default_factory=list)  # layer, output, `is_moved`
    notes: dict[str, None] = field(default_factory=dict)
    calls: int = 0

    def rule_for(self, layer: KerasLayer) -> Rule | None:
        names = [layer.kind, layer.saved_class.rpartition(">")[2], *[layer.name] * bool(layer.config)]
        if any(name in self.factories for name in names) and layer.folder != "cell":
            return LAYERS[CUSTOM]
        found = OPERATIONS.get(operation_name(layer.kind)) if layer.is_operation else LAYERS.get(layer.kind)
        return None if layer.is_foreign or layer.kind == CUSTOM else found


@dataclass
class LayerCall:
    found: Findings
    writer: ClassWriter
    layer: KerasLayer
    name: str  # of its attribute
    is_shared: bool = False  # then its code must fit inputs of any size
    training: bool | None = None  # the mode that the call is fixed to
    names_mask: bool = False

    @property
    def version(self) -> tuple[int, ...]:
        return self.found.version

    def part(self, layer: KerasLayer, suffix: str = "") -> LayerCall:
        return replace(self, layer=layer, name=self.name + suffix)

    def run(self, *args: Any, **keywords: Any) -> Any:
        """Write this call, with what all rules share: casts, masks, channel order and activity penalties."""
        found, layer = self.found.rule_for(self.layer), self.layer
        self.found.calls += 1
        if found is None or self.found.calls > MOST_CALLS:
            raise ConversionError(f"it calls layers more than {MOST_CALLS:,} times.")
        self.found.weights.setdefault(layer, [])
        with failing_as(f"the layer {layer} cannot be translated"):
            args = _with_masks(args, keywords.pop("mask", None))
            args = map_leaves(lambda x: self.floats(x) if getattr(x, "dtype", "") in found.casts else x, args)
            is_first = found.is_spatial and layer.options.get("data_format") == "channels_first"
            if is_first:
                x = self.last(args[0])
                args = (x.but(shape=(x.shape[0], *x.shape[2:], x.shape[1]), is_moved=x.rank > 2), *args[1:])
            settings = {_SYNONYMS.get(key, key): value for key, value in (layer.options | keywords).items()}
            if found is not LAYERS[CUSTOM]:
                keywords = {
                    k: v for k, v in settings.items() if k in _signature(found.function)[0].parameters
                }
            result = found.function(self, *args, **keywords)
            if is_first:
                result = self.first(result)
                result = result.but(shape=result.real_shape, is_moved=False)
            if found.mask != "sets":
                mask = getattr(next(leaves(args)), "mask", None) if found.mask == "keeps" else None
                result = result.but(mask=mask) if type(result) is Symbol else result
            for output in leaves(result) if layer.options.get("activity_regularizer") else ():
                self.penalise(output, layer.options["activity_regularizer"]["config"])
        return result

    def penalise(self, x: Symbol, factors: dict[str, Any]) -> None:
        if terms := penalty_terms(repr(x), factors):
            # Keras 2 took the mean over the rows under TensorFlow alone, and Keras 3 does since 3.14.
            is_mean = "tf" in self.found.release or (2, 4) <= self.version < (3,) or self.version >= (3, 14)
            code = f"({terms}) / len({x})" if is_mean else terms
            self.writer.activities.append(self.emit(code, (), role="activity"))

    def refuse(self, what: str) -> ConversionError:
        return ConversionError(f"it has what torchfit cannot translate.\n{advice(self.layer, what)}")

    def note(self, text: str) -> None:
        self.found.notes[text] = None

    def define(self, constructor: str, suffix: str = "") -> str:
        """Make the layer's module in `__init__`, and return the code that refers to it."""
        module = f"self.{self.writer.attribute((self.layer, suffix), self.name + suffix)}"
        if (
            self.found.modules.setdefault(self.layer, {}).setdefault(self.key(module), constructor)
            != constructor
        ):
            raise self.refuse("is shared between calls that need different modules")
        self.writer.setup[f"{module} = {constructor}"] = None
        if self.training is not None:
            self.writer.modes[f"{module}.{'train' if self.training else 'eval'}()"] = None
        return module

    def key(self, code: str) -> str:
        return self.writer.prefix + code.removeprefix("self.").replace("[", ".").replace("]", "")

    def weight(self, name: str, shape: Shape, *targets: str, learns: bool = True, **layout: Any) -> None:
        """Ask for Keras's next weight of this layer, to fill `targets`."""
        if None in shape:
            raise ValueError(f"the shape of its {name}, {shape}, depends on a size that is not known")
        weights, keys = self.found.weights.setdefault(self.layer, []), list(map(self.key, targets))
        if all(one.keys != keys for one in weights):
            is_trainable = learns and self.layer.is_trainable
            weights.append(KerasWeight(name, tuple(shape), keys, is_trainable=is_trainable, **layout))
        if learns and not self.layer.is_trainable:
            self.writer.setup[
                ".".join(targets[0].split(".")[:2]).split("[")[0] + ".requires_grad_(False)"
            ] = None

    def fix(self, target: str, value: float, why: str) -> None:
        """A parameter of torch's that Keras lacks."""
        self.found.constants[self.key(target)] = value
        self.writer.setup[f"{target}.requires_grad_(False)  # {why}"] = None

    def constant(self, value: Any) -> Any:
        """A number as it is, and an array as a buffer."""
        if not isinstance(value, tuple):
            return value
        tensor = torch.tensor(value)
        kind = "float" if tensor.is_floating_point() else "bool" if tensor.dtype is torch.bool else "int"
        buffer = f"self.{self.writer.attribute((self.layer, value), self.name)}"
        zeros = spell("torch.zeros", tuple(tensor.shape), dtype=_DTYPES.get(kind))
        self.writer.setup[f"{buffer} = nn.Buffer({zeros})"] = None
        self.found.constants[self.key(buffer)] = tensor
        return self.emit(buffer, tuple(tensor.shape), kind, style="minor")

    def emit(
        self,
        code: str,
        shape: Shape | None = None,
        dtype: str = "float",
        is_moved: bool = False,
        style: Style = "plain",
        role: str = "",
    ) -> Symbol:
        """Add a line to `forward`. Without a `shape`, the code is tried on tensors without data to find it."""
        writer = self.writer
        if code in writer.known:
            return writer.known[code]
        if shape is None:
            shape, dtype = self.probe(lambda names, values: eval(filled(code, names), NAMES, values), code)
            shape = (shape[0], *shape[2:], shape[1]) if is_moved and len(shape) > 2 else shape
        if any(size is not None and not (type(size) is int and 0 < size < 2**31) for size in shape):
            raise ValueError(f"its output would have the shape {shape}")
        symbol = writer.variable(shape, dtype, is_moved, role)
        self.statement(repr(symbol), code, style)
        if "self." not in code:  # a module may be random, or have a state
            writer.known[code] = symbol
        return symbol

    def like(self, x: Symbol, code: str, style: Style = "plain") -> Symbol:
        return self.emit(code, x.shape, "float", x.is_moved, style)

    def statement(self, targets: str, code: str, style: Style = "plain") -> None:
        symbols = self.writer.symbols
        for number in numbers_in(targets):
            symbols[number].sources = frozenset().union(*(symbols[one].sources for one in numbers_in(code)))
        self.writer.statements.append(Statement(targets, code, self.name, style))

    def probe(self, run: Callable[..., Any], code: str, device: str = "meta", size: int = 720) -> Any:
        """The shape and dtype of what `run` returns. A second try shows which of its sizes vary."""
        symbols, results = [self.writer.symbols[number] for number in numbers_in(code)], []
        for unknown in (size, 2 * size):
            values = {f"v{one.number}": _sample(one, unknown, device) for one in symbols}
            results.append(run({one.number: f"v{one.number}" for one in symbols}, values))
        others = iter(leaves(results[1]))

        def describe(one: Tensor) -> Any:
            shape = tuple(a if a == b else None for a, b in zip(one.shape, next(others).shape, strict=True))
            return shape, "float" if one.is_floating_point() else "bool" if one.dtype is torch.bool else "int"

        return describe(results[0]) if isinstance(results[0], Tensor) else list(map(describe, results[0]))

    def floats(self, x: Symbol) -> Symbol:
        return self.like(x, f"{x}.float()", "minor").but(mask=x.mask)

    def first(self, x: Symbol) -> Symbol:
        """`x` with its channels in second place."""
        return self._laid_out(x, True, (0, x.rank - 1, *range(1, x.rank - 1)))

    def last(self, x: Symbol) -> Symbol:
        """`x` in Keras's layout."""
        return self._laid_out(x, False, (0, *range(2, x.rank), 1))

    def _laid_out(self, x: Symbol, is_moved: bool, order: tuple[int, ...]) -> Symbol:
        if x.is_moved == is_moved or x.rank <= 2:
            return x
        code = f"{x}.transpose(1, 2)" if x.rank == 3 else f"{x}.permute{order}"
        return self.emit(code, x.shape, x.dtype, is_moved, "minor").but(
            mask=x.mask, shape=x.shape, is_moved=is_moved
        )

    def alike(self, inputs: Any) -> list[Any]:
        """The tensors in one layout, which stays torch's if any has it. Numbers pass as they are."""
        tensors = [x for x in inputs if type(x) is Symbol and x.rank]
        is_moved = any(x.is_moved for x in tensors) and len({x.rank for x in tensors}) == 1
        return [(self.first if is_moved else self.last)(x) if type(x) is Symbol else x for x in inputs]

    def activated(self, x: Symbol) -> Symbol:
        for one in self.layer.children:
            x = self.part(
                one, "" if one.is_operation and one.kind not in self.found.factories else "_activation"
            ).run(x)
        return x


def _sample(symbol: Symbol, unknown: int, device: str) -> Any:
    if symbol.dtype == "size":
        return unknown
    shape = [
        size or (unknown if place or device == "meta" else unknown // 16)
        for place, size in enumerate(symbol.real_shape)
    ]
    return torch.zeros(shape, dtype=_DTYPES.get(symbol.dtype), device=device)


def _with_masks(args: tuple[Any, ...], masks: Any) -> tuple[Any, ...]:
    """A mask that a call names replaces the one that its input has brought along."""
    given = iter(leaves(masks))
    return map_leaves(lambda x: x.but(mask=mask) if (mask := next(given, None)) else x, args)


def penalty_terms(tensor: str, factors: dict[str, Any], is_transposed: bool = False) -> str:
    if "factor" in factors:
        rows = f"{tensor}.T" if (factors["mode"] == "rows") == is_transposed else tensor
        return f"{float(factors['factor'])} * orthogonality({rows})"
    sums = {"l1": f"{tensor}.abs().sum()", "l2": f"{tensor}.square().sum()"}
    return " + ".join(f"{float(factors[key])} * {total}" for key, total in sums.items() if factors.get(key))


def advice(layer: KerasLayer, what: str) -> str:
    is_class_unknown = what.startswith("is not") and layer.kind != "Lambda"
    key = layer.kind.rpartition(">")[2] if is_class_unknown else layer.name
    return f"- {layer} {what}. Supply it with from_keras(..., custom_layers={{{key!r:.80}: factory}})."
