"""The table of rules, and the check of a layer's options against it.

A rule is a function of the call, the layer's arguments and its options. Its signature lists all that it
accounts for, and anything else is an error. Text gets in only where an annotation names `str` or a `Literal`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from torchfit._convert.graph import KerasLayer, Link
from torchfit._convert.writer import Symbol

REGULARIZERS = ("L1", "L2", "L1L2", "OrthogonalRegularizer")
CONSTRAINTS = ("MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm")

# These decide how a layer starts or how fast it runs, or are read for every layer alike.
_WITHOUT_EFFECT = (
    "autocast", "batch_input_shape", "bounding_box_format", "dtype", "dynamic", "flash_attention",
    "has_input_vocabulary", "implementation", "init_values", "input_dim", "input_length", "input_shape",
    "key_shape", "name", "query_shape", "renorm_momentum", "rng_type", "seed", "synchronized", "trainable",
    "training", "unit_forget_bias", "unroll", "value_shape", "vocabulary_size",
)  # fmt: skip
# A rule that does not list one of these accepts it at this value alone.
_DEFAULTS = {
    "conjugate": False, "data_format": "channels_last", "decimals": 0, "encoding": "utf-8",
    "fill_mode": "constant", "fill_value": 0, "groups": 1, "invert": False, "oov_method": "floormod",
    "optional": False, "pad_to_aspect_ratio": False, "ragged": False, "renorm": False, "rms_scaling": False,
    "softmax_robust_masking": False, "sparse": False, "threshold": 0.5, "time_major": False,
    "Truncate": False, "use_gate": False,
}  # fmt: skip
# The operations of Keras and of TensorFlow have other names for the same argument.
_SYNONYMS = {
    "bias": "y", "clip_value_max": "x_max", "clip_value_min": "x_min", "keep_dims": "keepdims",
    "multiples": "repeats", "newshape": "shape", "pad_width": "paddings", "perm": "axes", "slice_spec": "key",
    "squeeze_dims": "axis",
}  # fmt: skip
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
        elif key == "mask":
            is_fine = _is_plain(value)
        elif key == "data_format" and found.is_spatial:
            is_fine = value in (None, "channels_last", "channels_first")
        else:
            is_harmless = key in _WITHOUT_EFFECT or key.endswith("_initializer")
            is_fine = is_harmless or value is None or _DEFAULTS.get(key, ...) == value
        if not is_fine:
            yield f"{key!r:.60}={value!r:.60}".replace("'", "", 2)


def accepted(found: Rule, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that the rule takes, under its names."""
    renamed = {_SYNONYMS.get(key, key): value for key, value in settings.items()}
    return {key: value for key, value in renamed.items() if key in _signature(found.function)[0].parameters}


def advice(layer: KerasLayer, what: str) -> str:
    is_class_unknown = what.startswith("is not") and layer.kind != "Lambda"
    key = layer.kind.rpartition(">")[2] if is_class_unknown else layer.name
    return f"- {layer} {what}. Supply it with from_keras(..., custom_layers={{{key!r:.80}: factory}})."
