"""Rules for the layers that scale, resize, augment and look up their input."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch

from torchfit._convert.calls import LayerCall
from torchfit._convert.graph import flattened
from torchfit._convert.operations import cast
from torchfit._convert.rules import rule
from torchfit._convert.spatial import Interpolation
from torchfit._convert.writer import Code, Symbol, spell

Encoding = Literal["int", "one_hot", "multi_hot", "binary", "count", "tf_idf"]
_OUTSIDE = {"reflect": "reflection", "nearest": "border", "constant": "zeros", "wrap": "wrap"}


def _keeping_mask(call: LayerCall, x: Symbol, code: str) -> Symbol:
    return call.like(x, code).but(mask=x.mask if call.version >= (3,) else None)


@rule("Rescaling", "sets")
def rescaling(call: LayerCall, x: Symbol, *, scale: Any, offset: Any = 0.0) -> Symbol:
    x = call.last(x) if tuple in (type(scale), type(offset)) else x
    is_fraction = isinstance(scale, float) and 0 < scale < 1 and math.isclose(1 / scale * 2, round(2 / scale))
    code = f"{x} / {1 / scale:g}" if is_fraction and scale > 1e-5 else f"{x} * {call.constant(scale)}"
    return _keeping_mask(
        call, x, f"{code} + {call.constant(offset)}".replace("+ -", "- ") if offset else code
    )


@rule("Normalization", "sets")
def normalization(
    call: LayerCall,
    x: Symbol,
    *,
    axis: Any = -1,
    mean: Any = None,
    variance: Any = None,
    invert: bool = False,
) -> Symbol:
    axes = sorted(range(x.rank)[one] for one in flattened(axis) if one is not None)
    kept = tuple(x.shape[one] for one in axes)
    shape = tuple(x.shape[one] if one in axes else 1 for one in range(min(axes, default=x.rank - 1), x.rank))
    module = call.define(spell("Normalization", *shape, invert=invert))
    if mean is None:
        call.weight("mean", kept, f"{module}.mean", learns=False, form=shape)
        call.weight("variance", kept, f"{module}.variance", learns=False, form=shape)
        call.weight("count", (), learns=False)
    else:
        for name, values in [("mean", mean), ("variance", variance)]:
            given = torch.tensor(values)
            given = given if given.numel() == math.prod(kept) else given.expand(kept)
            call.found.constants[call.key(f"{module}.{name}")] = given.reshape(shape)
    x = call.last(x)
    return _keeping_mask(call, x, f"{module}({x})")


def _resized(call: LayerCall, x: Symbol, code: str, height: int | None, width: int | None) -> Symbol:
    return call.emit(code, (x.shape[0], height, width, x.shape[3]), is_moved=True)


@rule("Resizing", is_spatial=True)
def resizing(
    call: LayerCall,
    x: Symbol,
    *,
    height: int,
    width: int,
    interpolation: Interpolation = "bilinear",
    crop_to_aspect_ratio: bool = False,
    antialias: bool = False,
) -> Symbol:
    shrinks = not all(old and old <= new for old, new in zip(x.shape[1:3], (height, width), strict=True))
    if interpolation == "bicubic" and shrinks and not antialias:
        raise call.refuse("may shrink images with bicubic interpolation")
    source = (
        Code(spell("crop_to_ratio", call.first(x), height, width)) if crop_to_aspect_ratio else call.first(x)
    )
    mode = interpolation.replace("nearest", "nearest-exact")
    smooth = mode == "bicubic" or (antialias and mode == "bilinear") or None
    return _resized(
        call, x, spell("F.interpolate", source, (height, width), mode=mode, antialias=smooth), height, width
    )


@rule("CenterCrop", is_spatial=True)
def center_crop(call: LayerCall, x: Symbol, *, height: int, width: int) -> Symbol:
    return _resized(call, x, spell("crop_or_resize", call.first(x), height, width), height, width)


@rule("RandomCrop", is_spatial=True)
def random_crop(call: LayerCall, x: Symbol, *, height: int, width: int) -> Symbol:
    resizes = call.version < (3, 6)  # later releases leave the images alone outside training
    module = call.define(spell("RandomCrop", height, width, resizes=resizes))
    size = (height, width) if resizes or x.shape[1:3] == (height, width) else (None, None)
    return _resized(call, x, f"{module}({call.first(x)})", *size)


def _augmented(call: LayerCall, x: Symbol, constructor: str) -> Symbol:
    return _resized(call, x, f"{call.define(constructor)}({call.first(x)})", *x.shape[1:3])


def _range(factor: Any) -> tuple[float, ...] | None:
    return None if factor is None else factor if isinstance(factor, tuple) else (-abs(factor), abs(factor))


@rule("RandomFlip", is_spatial=True)
def random_flip(
    call: LayerCall, x: Symbol, *, mode: Literal["horizontal", "vertical", "horizontal_and_vertical"]
) -> Symbol:
    return _augmented(
        call, x, spell("RandomFlip", *[2] * ("vertical" in mode), *[3] * ("horizontal" in mode))
    )


@rule("RandomRotation RandomZoom RandomTranslation", is_spatial=True)
def random_affine(
    call: LayerCall,
    x: Symbol,
    *,
    factor: Any = None,
    height_factor: Any = None,
    width_factor: Any = None,
    fill_mode: Literal["reflect", "nearest", "constant", "wrap"] = "reflect",
    fill_value: float = 0.0,
    interpolation: Literal["nearest", "bilinear"] = "bilinear",
) -> Symbol:
    names = (
        ("turns", "zoom", "zoom_across") if call.layer.kind == "RandomZoom" else ("turns", "down", "right")
    )
    ranges = dict(zip(names, map(_range, (factor, height_factor, width_factor)), strict=True))
    settings = {"mode": interpolation, "outside": _OUTSIDE[fill_mode], "fill": fill_value}
    return _augmented(call, x, spell("RandomAffine", **ranges, **settings))


@rule("RandomContrast RandomBrightness", is_spatial=True)
def random_colour(call: LayerCall, x: Symbol, *, factor: Any, value_range: Any = (0, 255)) -> Symbol:
    if call.layer.kind == "RandomContrast":
        less, more = factor if isinstance(factor, tuple) else (factor, factor)
        return _augmented(call, x, spell("RandomColour", value_range, contrast=(1 - less, 1 + more)))
    shifts = tuple(end * (value_range[1] - value_range[0]) for end in _range(factor) or ())
    return _augmented(call, x, spell("RandomColour", value_range, brightness=shifts))


def _encoded(call: LayerCall, ids: Symbol, mode: str, size: int) -> Symbol:
    if mode == "int":
        return ids
    if mode == "one_hot":
        is_column = ids.rank > 1 and ids.shape[-1] == 1
        shape = ids.shape[:-1] if is_column else ids.shape
        return call.emit(f"count_ids({ids}{'' if is_column else '[..., None]'}, {size})", (*shape, size))
    if ids.rank != 2:
        raise call.refuse(f"has output_mode={mode!r} on an input of the shape {ids.shape}")
    code = f"count_ids({ids}, {size})" + ".clamp(max=1)" * (mode in ("multi_hot", "binary"))
    if mode == "tf_idf":
        module = call.define(spell("Scale", size) + ".requires_grad_(False)", "_idf")
        call.weight("idf_weights", (size,), f"{module}.weight", learns=False)
        code = f"{module}({code})"
    return call.emit(code, (ids.shape[0], size))


@rule("CategoryEncoding", casts=())
def category_encoding(
    call: LayerCall, x: Symbol, *, num_tokens: int, output_mode: Encoding = "multi_hot"
) -> Symbol:
    call.found.examples.update(
        {name: list(range(min(num_tokens, 1000))) for name in x.sources - call.found.examples.keys()}
    )
    return _encoded(call, cast(call, call.last(x), "int"), output_mode, num_tokens)


@rule("Discretization")
def discretization(
    call: LayerCall,
    x: Symbol,
    *,
    bin_boundaries: Any,
    output_mode: Encoding = "int",
    num_bins: Any = None,
    epsilon: float = 0,
) -> Symbol:
    x, bounds = call.last(x), call.constant(tuple(map(float, bin_boundaries)))
    call.found.examples.update({name: [*bin_boundaries, bin_boundaries[0] - 1.0] for name in x.sources})
    ids = call.emit(f"torch.bucketize({x}.contiguous(), {bounds}, right=True)", x.shape, "int")
    return _encoded(call, ids, output_mode, len(bin_boundaries) + 1)


def _vocabulary(call: LayerCall, given: Any, special: list[Any], kind: type) -> list[Any]:
    """The tokens after the special ones. A layer that was adapted has them in a file of their own."""
    if given is None:
        if (text := call.found.finder.vocabulary(call.layer)) is None:
            raise call.refuse("has no vocabulary in this file")
        given = text.decode().replace("\r\n", "\n").split("\n")
    elif not isinstance(given, tuple):
        raise call.refuse("keeps its vocabulary in another file")
    tokens = [kind(token) for token in given]
    return tokens[len(special) :] if tokens[: len(special)] == special else tokens


def _string_lookup(first: int, unknown: int | None, special: dict[str, int], tokens: list[str]) -> str:
    return f"StringLookup({first}, unknown={unknown}, special={special}, vocabulary={tokens})"


def _looked_up(call: LayerCall, x: Symbol, encoder: str, tokens: list[str], shape: tuple[Any, ...]) -> Symbol:
    """Put `encoder` in front of the input, which then holds ids."""
    if x.origin is None or call.found.encoders.setdefault(x.origin, encoder) != encoder:
        raise call.refuse("does not take an input of the model that it has to itself")
    call.found.examples[x.origin] = [*tokens[:1000], *["an unknown token"] * ("unknown=None" not in encoder)]
    ids = call.writer.symbols[x.number] = x.but(shape=shape, dtype="int")
    return ids


@rule("StringLookup IntegerLookup", casts=())
def lookup(
    call: LayerCall,
    x: Symbol,
    *,
    vocabulary: Any | str = None,
    max_tokens: int | None = None,
    num_oov_indices: int = 1,
    mask_token: int | str | None = None,
    oov_token: int | str | None = None,
    output_mode: Encoding = "int",
    pad_to_max_tokens: bool = False,
    idf_weights: Any = None,
    vocabulary_dtype: str = "",
) -> Symbol:
    is_text, masks = (
        call.layer.kind == "StringLookup",
        [mask_token] * (mask_token is not None and output_mode == "int"),
    )
    if num_oov_indices > (1 if is_text else 10_000):
        raise call.refuse("hashes unknown tokens")
    tokens = _vocabulary(call, vocabulary, masks + [oov_token] * num_oov_indices, str if is_text else int)
    first = len(masks) + num_oov_indices
    special: dict[Any, int] = {} if mask_token is None else {mask_token: 0 if masks else -1}
    if is_text:
        encoder = _string_lookup(first, len(masks) if num_oov_indices else None, special, tokens)
        ids = _looked_up(call, x, encoder, tokens, x.shape)
    else:
        table = dict(sorted(({token: n for n, token in enumerate(tokens, first)} | special).items()))
        module = call.define(
            spell("IntegerLookup", len(table), first_spare=len(masks), spare=num_oov_indices)
        )
        for name, values in [("keys", table), ("ids", table.values())]:
            call.found.constants[call.key(f"{module}.{name}")] = torch.tensor(list(values))
        call.found.examples.update(
            {name: [*tokens[:1000], *[max(table) + 1] * num_oov_indices] for name in x.sources}
        )
        ids = call.emit(f"{module}({call.last(x)})", x.shape, "int")
    return _encoded(call, ids, output_mode, (pad_to_max_tokens and max_tokens) or first + len(tokens))


@rule("TextVectorization", casts=())
def text_vectorization(
    call: LayerCall,
    x: Symbol,
    *,
    vocabulary: Any | str = None,
    max_tokens: int | None = None,
    standardize: Literal["lower_and_strip_punctuation", "lower", "strip_punctuation", None] = None,
    split: Literal["whitespace", "character", None] = None,
    ngrams: Any = None,
    output_mode: Encoding = "int",
    output_sequence_length: int | None = None,
    pad_to_max_tokens: bool = False,
    idf_weights: Any = None,
) -> Symbol:
    special = ["", "[UNK]"] if output_mode == "int" else ["[UNK]"]
    tokens, blank = _vocabulary(call, vocabulary, special, str), len(special) - 2
    table = _string_lookup(len(special), len(special) - 1, {"": blank}, tokens)
    steps, widths = standardize or "", tuple(range(1, ngrams + 1)) if ngrams in range(100) else ngrams
    encoder = spell(
        "TextVectorization", lower="lower" in steps, strip="strip" in steps, split=split or Code("None"),
        ngrams=widths, length=output_sequence_length, padding=blank, lookup=Code(table),
    )  # fmt: skip
    ids = _looked_up(call, x, encoder, tokens, (x.shape[0], output_sequence_length))
    return _encoded(call, ids, output_mode, (pad_to_max_tokens and max_tokens) or len(special) + len(tokens))
