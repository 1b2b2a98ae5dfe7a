"""Rules for the dense, activation, dropout, normalisation, merging, reshaping and attention layers."""

from __future__ import annotations

import math
import re
from typing import Any, Literal

from torchfit._convert import operations
from torchfit._convert.calls import LayerCall
from torchfit._convert.operations import Axes, dims_of
from torchfit._convert.rules import rule
from torchfit._convert.writer import Code, Shape, Symbol, broadcast, spell

# torchfit casts the integers that reach torch's own layers, so these need no cast in the code.
STOCK = ("int", "bool")
_MERGES = {"Add": " + ", "Subtract": " - ", "Multiply": " * ", "Average": " + ", "Maximum": "", "Minimum": ""}


@rule("Dense", "keeps", casts=STOCK)
def dense(call: LayerCall, x: Symbol, *, units: int, use_bias: bool = True) -> Symbol:
    module = call.define(spell("nn.Linear", x.shape[-1], units, bias=use_bias))
    call.weight("kernel", (x.shape[-1], units), f"{module}.weight", axes=(1, 0))
    if use_bias:
        call.weight("bias", (units,), f"{module}.bias")
    return call.activated(call.emit(f"{module}({call.last(x)})", (*x.shape[:-1], units)))


@rule("EinsumDense")
def einsum_dense(
    call: LayerCall, x: Symbol, *, equation: str, output_shape: Any, bias_axes: str | None = None
) -> Symbol:
    given, kernel, result = re.split(",|->", equation)
    if "..." in given:
        hidden = "ΑΒΓΔΕΖΗΘ"[: x.rank - len(given) + 3]
        given, result = given.replace("...", hidden), result.replace("...", hidden)
    stated = output_shape if isinstance(output_shape, tuple) else (output_shape,)
    named = [letter for letter in result if letter.isascii()]
    sizes = dict(zip(named[::-1], stated[::-1], strict=False)) | dict(zip(given, x.shape, strict=True))
    shape = tuple(sizes[letter] for letter in kernel)
    start = min(map(result.index, bias_axes)) if bias_axes else len(result)
    bias = tuple(sizes[one] if one in (bias_axes or "") else 1 for one in result[start:])
    module = call.define(spell("EinsumDense", equation, shape, bias_shape=bias or None))
    call.weight("kernel", shape, f"{module}.weight")
    if bias:
        call.weight("bias", bias, f"{module}.bias")
    return call.activated(call.emit(f"{module}({call.last(x)})", tuple(sizes[one] for one in result)))


@rule("Embedding", "sets", casts=())
def embedding(
    call: LayerCall, x: Symbol, *, input_dim: int, output_dim: int, mask_zero: bool = False
) -> Symbol:
    module, x = call.define(spell("nn.Embedding", input_dim, output_dim)), call.last(x)
    call.weight("embeddings", (input_dim, output_dim), f"{module}.weight")
    for name in x.sources:
        ids = call.found.examples.setdefault(name, list(range(min(input_dim, 1000))))
        if ids[-1] == len(ids) - 1:
            del ids[input_dim:]
    mask = call.emit(f"{x} != 0", x.shape, "bool") if mask_zero else None
    return call.emit(f"{module}({operations.cast(call, x, 'int')})", (*x.shape, output_dim)).but(mask=mask)


@rule("Masking", "sets")
def masking(call: LayerCall, x: Symbol, *, mask_value: float = 0.0) -> Symbol:
    x = call.last(x)
    differs = call.emit(f"{x}.ne({mask_value})", x.shape, "bool", style="minor")
    mask = operations.reduced(call, differs, "any", -1, False)
    return (x if mask_value == 0 else call.like(x, f"{x} * {mask}[..., None]")).but(mask=mask)


@rule("Activation Identity", "keeps")
def activation(call: LayerCall, x: Symbol) -> Symbol:
    return call.activated(x)


@rule("ActivityRegularization", "keeps")
def activity(call: LayerCall, x: Symbol, *, l1: float = 0.0, l2: float = 0.0) -> Symbol:
    if not call.layer.options.get("activity_regularizer"):
        call.penalise(x, {"l1": l1, "l2": l2})
    return x


@rule("AddLoss")
def add_loss(call: LayerCall, x: Symbol, *, unconditional: bool = False) -> Symbol:
    call.writer.activities.append(call.emit(f"{x}.mean()", (), role="activity") if x.rank else x)
    return x


@rule("AddMetric")
def add_metric(
    call: LayerCall, x: Symbol, *, aggregation: str | None = None, metric_name: str = ""
) -> Symbol:
    call.found.note(f"The metric {metric_name!r} from `add_metric` is left out.")
    return x


@rule("ReLU ThresholdedReLU", "keeps")
def relu(
    call: LayerCall,
    x: Symbol,
    *,
    max_value: Any = None,
    negative_slope: float = 0,
    threshold: float = 0,
    theta: float = 0,
) -> Symbol:
    threshold = threshold or theta
    if not (threshold or negative_slope) and max_value in (None, 6):
        return call.like(x, f"F.relu{'6' * bool(max_value)}({x})", "wraps")
    above = x if max_value is None else f"{x}.clamp(max={max_value})"
    below = f"{negative_slope} * ({x} - {threshold})" if negative_slope else 0.0
    return call.like(x, f"torch.where({x} > {threshold}, {above}, {below})")


@rule("LeakyReLU", "keeps")
def leaky_relu(
    call: LayerCall, x: Symbol, *, negative_slope: float = 0.3, alpha: float | None = None
) -> Symbol:
    return operations.leaky_relu(call, x, negative_slope, alpha)


@rule("ELU", "keeps")
def elu(call: LayerCall, x: Symbol, *, alpha: float = 1.0) -> Symbol:
    return call.like(x, spell("F.elu", x, alpha=None if alpha == 1 else alpha), "wraps")


@rule("PReLU", "keeps")
def prelu(call: LayerCall, x: Symbol, *, shared_axes: Any = None) -> Symbol:
    shape = tuple(1 if axis in (shared_axes or ()) else x.shape[axis] for axis in range(1, x.rank))
    is_stock = set(shape[:-1]) <= {1} and (x.is_moved or x.rank == 2) and not call.is_shared
    module = call.define(spell("nn.PReLU", shape[-1]) if is_stock else spell("PReLU", *shape))
    call.weight("alpha", shape, f"{module}.weight", form=shape[-1:] if is_stock else None)
    x = x if is_stock else call.last(x)
    return call.like(x, f"{module}({x})", "wraps")


@rule("Softmax", "keeps")
def softmax(call: LayerCall, x: Symbol, *, axis: Axes = -1) -> Symbol:
    if (mask := x.mask) is None:
        return operations.softmax(call, x, axis)
    x, mask = call.last(x), operations.cast(call, mask, "bool")
    x = operations.softmax(call, call.like(x, f"{x}.masked_fill(~{mask}, -1e9)"), axis)
    return call.like(x, f"{x} * {mask}") if call.version >= (3, 10) else x


def _through(call: LayerCall, x: Symbol, constructor: str) -> Symbol:
    return call.like(x, f"{call.define(constructor)}({x})")


@rule("Dropout", "keeps")
def dropout(call: LayerCall, x: Symbol, *, rate: float, noise_shape: Any = None) -> Symbol:
    shared = [
        axis for axis in range(x.rank) if noise_shape and ((1,) * x.rank + noise_shape)[axis - x.rank] == 1
    ]
    if not shared:
        return _through(call, x, spell("nn.Dropout", rate))
    x = call.last(x) if call.is_shared else x
    return _through(call, x, spell("SharedDropout", rate, dims=tuple(sorted(map(x.dim, shared)))))


@rule("SpatialDropout#D", "keeps", is_spatial=True)
def spatial_dropout(call: LayerCall, x: Symbol, *, rate: float, noise_shape: Any = None) -> Symbol:
    if x.rank == 3 and (call.is_shared or not x.is_moved):
        return dropout(call, x, rate=rate, noise_shape=(None, 1, None))
    return _through(call, call.first(x), spell(f"nn.Dropout{x.rank - 2}d", rate))


@rule("StochasticDepth")
def stochastic_depth(call: LayerCall, x: Symbol, *, drop_path_rate: float) -> Symbol:
    return dropout(call, x, rate=drop_path_rate, noise_shape=(None, *[1] * (x.rank - 1)))


@rule("AlphaDropout", "keeps")
def alpha_dropout(call: LayerCall, x: Symbol, *, rate: float) -> Symbol:
    return _through(call, x, spell("nn.AlphaDropout", rate))


@rule("GaussianNoise GaussianDropout", "keeps")
def noise(call: LayerCall, x: Symbol, *, stddev: float | None = None, rate: float = 0.0) -> Symbol:
    std = math.sqrt(rate / (1 - rate)) if stddev is None else stddev
    return _through(call, x, spell("GaussianNoise", std, multiplies=stddev is None))


def _affine(call: LayerCall, module: str, shape: Shape, scale: bool, center: bool) -> None:
    for name, target, is_there, neutral in [("gamma", "weight", scale, 1.0), ("beta", "bias", center, 0.0)]:
        if is_there:
            call.weight(name, shape, f"{module}.{target}")
        else:
            call.fix(f"{module}.{target}", neutral, f"Keras's layer has no {name}")


def _along_channels(call: LayerCall, x: Symbol, axis: Any, module: str) -> Symbol:
    """Apply a module that works along axis 1 to any of Keras's axes."""
    x = call.first(x) if axis == x.rank - 1 else call.last(x)
    if (dim := x.dim(axis)) == 1:
        return call.like(x, f"{module}({x})")
    return call.like(x, f"{module}({x}.transpose(1, {dim})).transpose(1, {dim})")


@rule("BatchNormalization BatchNormalizationV1 BatchNormalizationV2 SyncBatchNormalization", "keeps")
def batch_norm(
    call: LayerCall,
    x: Symbol,
    *,
    axis: Any = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
) -> Symbol:
    [axis] = [range(x.rank)[one] for one in (axis if isinstance(axis, tuple) else [axis])]
    is_masked = x.mask is not None and call.version >= (2, 12) and axis == x.rank - 1
    kind = "MaskedBatchNorm" if is_masked else f"nn.BatchNorm{max(x.rank - 2, 1)}d"
    # Only its parameters can show that a layer is frozen.
    is_affine, shape = scale or center or not call.layer.is_trainable, (x.shape[axis],)
    module = call.define(spell(kind, *shape, eps=epsilon, momentum=round(1 - momentum, 10), affine=is_affine))
    if is_affine:
        _affine(call, module, shape, scale, center)
    call.weight("moving_mean", shape, f"{module}.running_mean", learns=False)
    call.weight("moving_variance", shape, f"{module}.running_var", learns=False)
    call.found.constants[call.key(f"{module}.num_batches_tracked")] = 0
    if not call.layer.is_trainable:
        call.writer.modes["hold_frozen_norms(self)"] = None
    if is_masked:
        return call.emit(f"{module}({call.last(x)}, {x.mask})", x.shape)
    return _along_channels(call, x, axis, module)


@rule("GroupNormalization", "keeps")
def group_norm(
    call: LayerCall,
    x: Symbol,
    *,
    groups: int = 32,
    axis: int = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
) -> Symbol:
    size = x.shape[axis]
    module = call.define(
        spell("nn.GroupNorm", size if groups == -1 else groups, size, eps=epsilon, affine=scale or center)
    )
    if scale or center:
        _affine(call, module, (size,), scale, center)
    return _along_channels(call, x, range(x.rank)[axis], module)


def _over_axes(
    call: LayerCall, x: Symbol, axis: Any, kind: str, **settings: Any
) -> tuple[str, Shape, Symbol]:
    """Apply a module that works on the last axes to any of Keras's."""
    x = call.last(x)
    axes = tuple(sorted(range(x.rank)[one] for one in (axis if isinstance(axis, tuple) else [axis])))
    ends, shape = tuple(range(x.rank - len(axes), x.rank)), tuple(x.shape[one] for one in axes)
    if None in shape:
        raise call.refuse("normalises over an axis whose size varies")
    module = call.define(spell(kind, shape if shape[1:] else shape[0], **settings))
    code = (
        f"{module}({x})" if axes == ends else f"{module}({x}.movedim({axes}, {ends})).movedim({ends}, {axes})"
    )
    return module, shape, call.like(x, code)


@rule("LayerNormalization", "keeps")
def layer_norm(
    call: LayerCall,
    x: Symbol,
    *,
    axis: Any = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
) -> Symbol:
    module, shape, x = _over_axes(
        call, x, axis, "nn.LayerNorm", eps=epsilon, elementwise_affine=scale or center
    )
    if scale or center:
        _affine(call, module, shape, scale, center)
    return x


@rule("RMSNormalization")
def rms_norm(call: LayerCall, x: Symbol, *, axis: Any = -1, epsilon: float = 1e-6) -> Symbol:
    module, shape, x = _over_axes(call, x, axis, "nn.RMSNorm", eps=epsilon)
    call.weight("scale", shape, f"{module}.weight")
    return x


@rule("UnitNormalization", "keeps")
def unit_norm(call: LayerCall, x: Symbol, *, axis: Axes = -1) -> Symbol:
    return call.like(x, f"F.normalize({x}, dim={dims_of(x, axis)})")


@rule("LayerScale")
def layer_scale(call: LayerCall, x: Symbol, *, projection_dim: int) -> Symbol:
    module = call.define(spell("Scale", projection_dim))
    call.weight("scale", (projection_dim,), f"{module}.weight")
    return call.emit(f"{module}({call.last(x)})", x.shape)


@rule("CustomScaleLayer")
def scaled_sum(call: LayerCall, inputs: Any, *, scale: float) -> Symbol:
    x, y = call.alike(inputs)
    return call.like(x, f"{x} + {scale} * {y}")


def _joined_masks(call: LayerCall, masks: list[Any], operator: str) -> Symbol:
    masks = list({mask.number: mask for mask in masks}.values())
    shape = broadcast(*(mask.shape for mask in masks))
    return call.emit(operator.join(map(repr, masks)), shape, "bool") if masks[1:] else masks[0]


@rule(" ".join(_MERGES), "sets")
def merge(call: LayerCall, inputs: Any) -> Symbol:
    kind, rank, masks = call.layer.kind, max(x.rank for x in inputs), [x.mask for x in inputs]
    # Since 3.4 a step counts if it does in any input, and these three layers pass over masked values.
    is_lenient, mask = call.version >= (3, 4), None
    if all(masks) if is_lenient else any(masks):
        mask = _joined_masks(call, [one for one in masks if one], " | " if is_lenient else " & ")
    skips = is_lenient and any(masks) and kind in ("Multiply", "Maximum", "Minimum")
    inputs = (
        list(map(call.last, inputs)) if skips or any(x.rank < rank for x in inputs) else call.alike(inputs)
    )
    shape = broadcast(*((x.shape[0], *[1] * (rank - x.rank), *x.shape[1:]) for x in inputs))
    terms = [f"{x}[:{', None' * (rank - x.rank)}]" if x.rank < rank else repr(x) for x in inputs]
    if skips and kind == "Multiply":
        pairs = zip(terms, masks, strict=True)
        terms = [f"{x}.where({one}[..., None], 1)" if one else x for x, one in pairs]
        code = " * ".join(terms + [f"{mask}[..., None]"] * bool(mask))
    elif skips:
        code = spell(
            "merge_unmasked", Code(f"torch.{kind.lower()}"), *zip(map(Code, terms), masks, strict=True)
        )
    elif _MERGES[kind]:
        code = _MERGES[kind].join(terms)
    else:
        code = terms[0] + "".join(f".{kind.lower()}({term})" for term in terms[1:])
    code = f"({code}) / {len(terms)}" if kind == "Average" else code
    return call.emit(code, shape, "float", inputs[0].is_moved).but(mask=mask)


@rule("Concatenate", "sets")
def concatenate(call: LayerCall, inputs: Any, *, axis: int = -1) -> Symbol:
    result, masks = operations.concatenate(call, inputs, axis), [x.mask for x in inputs]
    place, is_lenient = range(result.rank)[axis], call.version >= (3, 4)
    if not any(masks):
        return result
    if place < result.rank - 1 or (is_lenient and not all(masks)):  # a tensor without a mask counts in full
        masks = [
            x.mask
            or call.emit(f"torch.ones_like({call.last(x)}[..., 0], dtype=torch.bool)", x.shape[:-1], "bool")
            for x in inputs
        ]
    if place < result.rank - 1:
        return result.but(mask=operations.concatenate(call, masks, place))
    return result.but(mask=_joined_masks(call, [one for one in masks if one], " | " if is_lenient else " & "))


@rule("Dot")
def dot(call: LayerCall, inputs: Any, *, axes: Any, normalize: bool = False) -> Symbol:
    operands, letters, kept = [], [], "n"
    for x, axis, names in zip(
        inputs, axes if isinstance(axes, tuple) else (axes, axes), ("abcde", "uvwxy"), strict=True
    ):
        x, place = call.last(x), range(1, x.rank)[axis - (axis > 0)] - 1
        operands.append(call.like(x, f"F.normalize({x}, dim={axis}, eps=1e-7)", "minor") if normalize else x)
        letters.append(f"n{names[:place]}k{names[place + 1 : x.rank - 1]}")
        kept += letters[-1][1:].replace("k", "")
    return call.emit(
        spell("torch.einsum", f"{','.join(letters)}->{kept}", *operands) + "[:, None]" * (kept == "n")
    )


def _in_keras_order(call: LayerCall, x: Symbol) -> Symbol:
    """`x` with its elements in Keras's order, which one channel or one position has in either layout."""
    return x if x.shape[-1] == 1 or set(x.shape[1:-1]) == {1} else call.last(x)


@rule("Flatten", is_spatial=True, casts=())
def flatten(call: LayerCall, x: Symbol) -> Symbol:
    size = None if None in x.shape[1:] else math.prod(x.shape[1:])
    code = f"{_in_keras_order(call, x)}.flatten(1)" if x.rank > 1 else f"{x}[:, None]"
    return x if x.rank == 2 else call.emit(code, (x.shape[0], size), x.dtype)


@rule("Reshape", casts=())
def reshape(call: LayerCall, x: Symbol, *, target_shape: Any) -> Symbol:
    x = _in_keras_order(call, x)
    shape: list[Any] = [None if size == -1 else size for size in target_shape]
    if None in shape and None not in x.shape[1:] and not call.is_shared:
        shape[shape.index(None)] = math.prod(x.shape[1:]) // math.prod(filter(None, shape))
    if None not in (*shape, *x.shape[1:]) and math.prod(shape) != math.prod(x.shape[1:]):
        raise ValueError(f"{x.shape[1:]} cannot become {target_shape}")
    # An image with one channel or one position can have torch's layout at no cost.
    is_moved = len(shape) > 2 and (shape[-1] == 1 or set(shape[:-1]) == {1})
    sizes = [size or -1 for size in (shape[-1:] + shape[:-1] if is_moved else shape)]
    code = spell(f"{x}.reshape", Code(f"len({x})"), *sizes)
    return call.emit(code, (x.shape[0], *shape), x.dtype, is_moved)


@rule("Permute")
def permute(call: LayerCall, x: Symbol, *, dims: Any) -> Symbol:
    return operations.transpose(call, x, (0, *dims))


@rule("RepeatVector")
def repeat_vector(call: LayerCall, x: Symbol, *, n: int) -> Symbol:
    return call.emit(f"{x}[:, None].expand(-1, {n}, -1)", (x.shape[0], n, x.shape[1]))


@rule("MultiHeadAttention GroupedQueryAttention GroupQueryAttention", "sets")
def multi_head_attention(
    call: LayerCall,
    query: Symbol,
    value: Symbol,
    key: Symbol | None = None,
    *,
    query_mask: Symbol | None = None,
    value_mask: Symbol | None = None,
    key_mask: Symbol | None = None,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    num_heads: int = 0,
    num_query_heads: int = 0,
    num_key_value_heads: int = 0,
    key_dim: int = 0,
    head_dim: int = 0,
    value_dim: int | None = None,
    output_shape: Any = None,
    attention_axes: Any = None,
    dropout: float = 0.0,
    use_bias: bool = True,
) -> Any:
    heads, size = num_heads or num_query_heads, key_dim or head_dim
    key_heads, value_size = num_key_value_heads or heads, value_dim or size
    inputs = [call.last(one) for one in (query, value, key) if one]
    ends = (output_shape,) if isinstance(output_shape, int) else output_shape or query.shape[-1:]
    features = (query.shape[-1], (key or value).shape[-1], value.shape[-1], math.prod(ends))
    # Keras zeroes such queries in its own softmax, which it skips where it can use the backend's attention.
    zero_blind = call.version >= (3, 10) and bool(dropout or return_attention_scores)
    settings = {
        "value_size": value_size * (value_size != size) or None,
        "key_heads": num_key_value_heads or None,
    }
    settings |= {"dropout": dropout, "bias": use_bias, "zero_blind": zero_blind}  # type: ignore[dict-item]
    module = call.define(spell("MultiHeadAttention", features, heads, size, **settings))
    kernels = [(heads, size), (key_heads, size), (key_heads, value_size)]
    for part, width, kernel in zip(
        ("query", "key", "value", "output"), features, [*kernels, ends], strict=True
    ):
        flat, folder = math.prod(kernel), f"{part}_dense"
        shape = (heads, value_size, *ends) if part == "output" else (width, *kernel)
        cut = len(shape) - len(kernel)
        layout: Any = {"axes": (*range(cut, len(shape)), *range(cut)), "form": (flat, -1), "folder": folder}
        call.weight("kernel", shape, f"{module}.{part}.weight", **layout)
        if use_bias:
            call.weight("bias", kernel, f"{module}.{part}.bias", form=(flat,), folder=folder)

    query_mask, masks = query_mask or query.mask, []
    if call.version >= (2, 10):
        masks += [f"{one}[:, :, None]" for one in [query_mask] if one]
        masks += dict.fromkeys(
            f"{one}[:, None]" for one in (value_mask or value.mask, key_mask or (key and key.mask)) if one
        )
    if attention_mask is not None:
        given = operations.cast(call, call.last(call.constant(attention_mask)), "bool")
        masks = [f"({' & '.join(masks)})[:, None]"] if masks and given.rank == 4 else masks
        masks.append(repr(given))
    middle = query.shape[1:-1]
    if query.rank > 3:
        axes = {range(query.rank)[axis] for axis in attention_axes or range(1, query.rank - 1)}
        if masks or use_causal_mask or return_attention_scores or len(axes) < len(middle):
            raise call.refuse("attends over several axes with masks, scores or some axes left out")
        inputs = [call.emit(f"{one}.flatten(1, -2)", style="minor") for one in inputs]
    mask = call.emit(" & ".join(masks), (), "bool", style="minor") if masks else None
    code = spell(
        module,
        *inputs,
        mask=mask,
        causal=use_causal_mask or None,
        with_scores=return_attention_scores or None,
    )
    code += f".unflatten(1, {call.last(query)}.shape[1:-1])" if query.rank > 3 else ""
    x = call.writer.variable((*query.shape[:-1], features[3]))
    scores = call.writer.variable((query.shape[0], heads, query.shape[1], value.shape[1]), role="scores")
    call.statement(f"{x}, {scores}" if return_attention_scores else repr(x), code)
    x = (call.emit(f"{x}.unflatten(-1, {ends})", (*x.shape[:-1], *ends)) if ends[1:] else x).but(
        mask=query_mask
    )
    # Keras 3 gives the activity regularizer to each of the four projections. Release 3.7 skipped them all.
    regularizer = call.layer.options.get("activity_regularizer")
    if regularizer and call.version >= (3,) and call.version[:2] != (3, 7):
        for part, given in [("query", inputs[0]), ("key", inputs[-1]), ("value", inputs[1])]:
            call.penalise(call.emit(f"{module}.{part}({given})", (), role=part), regularizer["config"])
        call.penalise(x, regularizer["config"])
    return [x, scores] if return_attention_scores else x


@rule("Attention AdditiveAttention", "keeps")
def attention(
    call: LayerCall,
    inputs: Any,
    *,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    causal: bool = False,
    use_scale: bool = False,
    score_mode: Literal["dot", "concat"] = "dot",
    dropout: float = 0.0,
) -> Any:
    query, value, key = map(call.last, [*inputs, inputs[1]][:3])
    mode = "additive" if call.layer.kind == "AdditiveAttention" else score_mode
    shape = (query.shape[-1:] if mode == "additive" else ()) if use_scale else None
    settings = {"scale_shape": shape, "dropout": dropout, "zero_blind": call.version >= (3, 16)}
    module = call.define(spell("Attention", mode, **settings))
    if shape is not None:
        call.weight("scale", shape, f"{module}.scale")
    if mode == "concat":
        call.weight("concat_score_weight", (), f"{module}.weight")
    x = call.writer.variable((*query.shape[:-1], value.shape[-1]))
    scores = call.writer.variable((*query.shape[:-1], value.shape[-2]), role="scores")
    mask = value.mask and Code(f"{value.mask}.unsqueeze(-2)")
    call.statement(
        f"{x}, {scores}",
        spell(module, query, value, key, mask=mask, causal=use_causal_mask or causal or None),
    )
    x = call.like(x, f"{x} * {query.mask}[..., None]").but(mask=query.mask) if query.mask else x
    return [x, scores] if return_attention_scores else x
