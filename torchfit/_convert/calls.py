"""`LayerCall`, through which a rule writes its code and asks for its weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.tree import leaves, map_leaves
from torchfit._convert.files import ConversionError, failing_as
from torchfit._convert.graph import MOST_LAYERS, KerasLayer
from torchfit._convert.rules import LAYERS, OPERATIONS, Rule, accepted, advice, operation_name
from torchfit._convert.weights import KerasWeight, WeightFinder
from torchfit._convert.writer import (
    NAMES,
    ClassWriter,
    Shape,
    Statement,
    Style,
    Symbol,
    check_shape,
    filled,
    numbers_in,
    spell,
)

CUSTOM = "<custom>"
_DTYPES = {"int": torch.int64, "bool": torch.bool}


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
    supplied: dict[KerasLayer, tuple[str, nn.Module]] = field(default_factory=dict)  # name and module
    encoders: dict[str, str] = field(default_factory=dict)  # as code, by input
    examples: dict[str, list[Any]] = field(default_factory=dict)  # values that an input may have, if not any
    traced: list[tuple[KerasLayer, int, bool]] = field(default_factory=list)  # layer, output, `is_moved`
    notes: dict[str, None] = field(default_factory=dict)
    calls: int = 0

    def note(self, text: str) -> None:
        self.notes[text] = None

    def count(self, calls: int) -> None:
        self.calls += calls
        if self.calls > MOST_LAYERS:
            raise ConversionError(f"it calls layers more than {MOST_LAYERS:,} times.")

    def factory_for(self, layer: KerasLayer) -> Callable[..., nn.Module] | None:
        """The user's. An activation has no config, and bears the name of its layer."""
        names = [layer.name if layer.config else "", layer.saved_class.rpartition(">")[2], layer.kind]
        return next((self.factories[name] for name in names if name in self.factories), None)

    def rule_for(self, layer: KerasLayer) -> Rule | None:
        if self.factory_for(layer) is not None and layer.folder != "cell":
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
    names_mask: bool = False  # whether the model passes it a mask in so many words
    is_stepwise: bool = False  # whether TimeDistributed makes it, on all steps as one batch

    @property
    def version(self) -> tuple[int, ...]:
        return self.found.version

    @property
    def penalises_output(self) -> bool:
        # Keras 3 skips the regularizer of what TimeDistributed holds, and attention hands its own on.
        is_skipped = self.version >= (3,) and (self.is_stepwise or self.layer.kind == "MultiHeadAttention")
        return bool(self.layer.options.get("activity_regularizer")) and not is_skipped

    def part(self, layer: KerasLayer, suffix: str = "") -> LayerCall:
        return replace(self, layer=layer, name=self.name + suffix, is_stepwise=False)

    def run(self, *args: Any, **keywords: Any) -> Any:
        """Write this call, with what all rules share: casts, masks, channel order and activity penalties."""
        found, layer = self.found.rule_for(self.layer), self.layer
        assert found is not None  # an unknown layer has been refused already
        self.found.count(1)
        self.found.weights.setdefault(layer, [])
        with failing_as(f"the layer {layer} cannot be translated"):
            args = _with_masks(args, keywords.pop("mask", None))
            args = map_leaves(lambda x: self.floats(x) if getattr(x, "dtype", "") in found.casts else x, args)
            is_first = found.is_spatial and layer.options.get("data_format") == "channels_first"
            if is_first:
                x = self.last(args[0])
                args = (x.but(shape=(x.shape[0], *x.shape[2:], x.shape[1]), is_moved=x.rank > 2), *args[1:])
            keywords = keywords if found is LAYERS[CUSTOM] else accepted(found, layer.options | keywords)
            result = found.function(self, *args, **keywords)
            if is_first:
                result = self.first(result)
                result = result.but(shape=result.real_shape, is_moved=False)
            if found.mask != "sets":
                mask = getattr(next(leaves(args)), "mask", None) if found.mask == "keeps" else None
                result = result.but(mask=mask) if type(result) is Symbol else result
            for output in leaves(result) if self.penalises_output else ():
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

    def define(self, constructor: str, suffix: str = "") -> str:
        """Make the layer's module in `__init__`, and return the code that refers to it."""
        module = f"self.{self.writer.attribute((self.layer, suffix), self.name + suffix)}"
        known = self.found.modules.setdefault(self.layer, {})
        if known.setdefault(self.key(module), constructor) != constructor:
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
            module = re.split(r"(?<!^self)[.\[]", targets[0])[0]
            self.writer.setup[f"{module}.requires_grad_(False)"] = None

    def fix(self, target: str, value: float, why: str) -> None:
        """A parameter of torch's that Keras lacks."""
        self.found.constants[self.key(target)] = value
        self.writer.setup[f"{target}.requires_grad_(False)  # {why}"] = None

    def constant(self, value: Any) -> Any:
        """A number as it is, and an array as a buffer."""
        if not isinstance(value, tuple):
            return value
        tensor = torch.tensor(value)
        kind = _dtype_of(tensor)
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
        """Add a line to `forward`. Without a `shape`, a trial on tensors without data finds it."""
        writer = self.writer
        if code in writer.known:
            return writer.known[code]
        if shape is None:
            shape, dtype = self.probe(lambda names, values: eval(filled(code, names), NAMES, values), code)
            shape = (shape[0], *shape[2:], shape[1]) if is_moved and len(shape) > 2 else shape
        check_shape(shape)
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
            return shape, _dtype_of(one)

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
        result = self.emit(code, x.shape, x.dtype, is_moved, "minor")
        return result.but(mask=x.mask, shape=x.shape, is_moved=is_moved)

    def alike(self, inputs: Any) -> list[Any]:
        """The tensors in one layout, which stays torch's if any has it. Numbers pass as they are."""
        tensors = [x for x in inputs if type(x) is Symbol and x.rank]
        is_moved = any(x.is_moved for x in tensors) and len({x.rank for x in tensors}) == 1
        return [(self.first if is_moved else self.last)(x) if type(x) is Symbol else x for x in inputs]

    def activated(self, x: Symbol) -> Symbol:
        for one in self.layer.children:
            is_function = one.is_operation and self.found.factory_for(one) is None
            x = self.part(one, "" if is_function else "_activation").run(x)
        return x


def _dtype_of(tensor: Tensor) -> str:
    return "float" if tensor.is_floating_point() else "bool" if tensor.dtype is torch.bool else "int"


def _sample(symbol: Symbol, unknown: int, device: str) -> Any:
    if symbol.dtype == "size":
        return unknown
    rows = unknown if device == "meta" else unknown // 16  # real rows take time
    shape = [size or (unknown if axis else rows) for axis, size in enumerate(symbol.real_shape)]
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
