"""Rules for convolutions, pooling, padding, cropping and upsampling in one to three dimensions."""

from __future__ import annotations

import math
from typing import Any, Literal

from torchfit._convert.calls import LayerCall
from torchfit._convert.layers import STOCK
from torchfit._convert.operations import dims_of, reduced
from torchfit._convert.rules import rule
from torchfit._convert.writer import Code, Shape, Symbol, brief, spell

Padding = Literal["valid", "same", "causal"]
Interpolation = Literal["nearest", "bilinear", "bicubic"]


def per_axis(value: Any, rank: int) -> Shape:
    sizes = value if isinstance(value, tuple) else (value,) * rank
    if len(sizes) != rank or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"{value} are not {rank} sizes")
    return sizes


def spans(kernel: Shape, dilation: Shape) -> Shape:
    return tuple(gap * (size - 1) + 1 for size, gap in zip(kernel, dilation, strict=True))


def slid(sizes: Shape, window: Shape, strides: Shape, padding: str) -> Shape:
    """The number of positions along each axis."""
    rows = zip(sizes, window, strides, strict=True)
    return tuple(
        size and (size - (span if padding == "valid" else 1)) // step + 1 for size, span, step in rows
    )


def _margins(call: LayerCall, x: Symbol, window: Shape, strides: Shape, padding: str) -> list[Shape] | None:
    """The padding before and after each axis, or None if it depends on a size that varies."""
    margins: list[Shape] = []
    for size, span, stride in zip(x.shape[1:-1], window, strides, strict=True):
        if padding == "same" and min(span, stride) > 1 and (size is None or call.is_shared):
            return None
        total = {"valid": 0, "causal": span - 1}.get(padding, max(span - ((size or 0) % stride or stride), 0))
        margins.append((total, 0) if padding == "causal" else (total // 2, total - total // 2))
    return margins


def _padded(
    x: Any, margins: list[Shape] | None, window: Shape, strides: Shape, value: float | None = None
) -> str:
    if margins is None:
        return spell("pad_same", x, window, strides, value=value)
    return spell("F.pad", x, sum(reversed(margins), ()), value=value)


def kernel_layout(rank: int, *ends: int) -> dict[str, Any]:
    """torch puts the channels before the window. `ends` orders Keras's last two axes."""
    return {"axes": (*(rank + end for end in ends), *range(rank)), "windows": rank}


@rule("Conv#D Convolution#D DepthwiseConv#D SeparableConv#D", is_spatial=True, casts=STOCK)
def convolution(
    call: LayerCall,
    x: Symbol,
    *,
    kernel_size: Any,
    filters: int | None = None,
    strides: Any = 1,
    padding: Padding = "valid",
    dilation_rate: Any = 1,
    groups: int = 1,
    depth_multiplier: int = 1,
    use_bias: bool = True,
) -> Symbol:
    x, rank, channels, kind = call.first(x), int(call.layer.kind[-2]), x.shape[-1], call.layer.kind[:-2]
    kernel, strides, dilation = (per_axis(one, rank) for one in (kernel_size, strides, dilation_rate))
    window = spans(kernel, dilation)
    margins = _margins(call, x, window, strides, padding)
    is_even = margins is not None and all(before == after for before, after in margins)
    is_depthwise, is_separable = not kind.startswith("Conv"), kind == "SeparableConv"
    width = channels * depth_multiplier if is_depthwise else filters
    shape = (x.shape[0], *slid(x.shape[1:-1], window, strides, padding))
    # On the CPU, the backward pass of this convolution corrupts memory when the channels lie last.
    if max(kernel) == 1 < max(strides) and (is_depthwise or channels // groups < 16):
        picked = f"{x}[:, :, {', '.join(f'::{stride}' for stride in strides)}]"
        x, strides = call.emit(picked, (*shape, channels), is_moved=True, style="minor"), kernel
    constructor = spell(
        f"nn.Conv{rank}d", channels, width, brief(kernel), stride=brief(strides),
        padding=brief([before for before, _ in margins or ()]) if is_even else 0, dilation=brief(dilation),
        groups=channels if is_depthwise else groups, bias=use_bias and not is_separable,
    )  # fmt: skip
    if is_separable:
        pointwise = spell(f"nn.Conv{rank}d", width, filters, 1, bias=use_bias)
        constructor = f"nn.Sequential({constructor}, {pointwise})"
    first = last = module = call.define(constructor)
    if is_separable:
        first, last = f"{module}[0]", f"{module}[1]"
    if is_depthwise:
        layout = {**kernel_layout(rank, 0, 1), "form": (width, 1, *kernel)}
        call.weight("depthwise_kernel", (*kernel, channels, depth_multiplier), f"{first}.weight", **layout)
    if is_separable or not is_depthwise:
        sizes = (*[1] * rank, width, filters) if is_separable else (*kernel, channels // groups, filters)
        call.weight(
            "pointwise_" * is_separable + "kernel", sizes, f"{last}.weight", **kernel_layout(rank, 1, 0)
        )
    width = filters if is_separable else width
    if use_bias:
        call.weight("bias", (width,), f"{last}.bias")
    code = f"{module}({x if is_even else _padded(x, margins, window, strides)})"
    return call.activated(call.emit(code, (*shape, width), is_moved=True))


@rule("Conv#DTranspose", is_spatial=True, casts=STOCK)
def transposed_convolution(
    call: LayerCall,
    x: Symbol,
    *,
    filters: int,
    kernel_size: Any,
    strides: Any = 1,
    padding: Literal["valid", "same"] = "valid",
    output_padding: Any = None,
    dilation_rate: Any = 1,
    use_bias: bool = True,
) -> Symbol:
    x, rank = call.first(x), int(call.layer.kind[4])
    kernel, strides, dilation = (per_axis(one, rank) for one in (kernel_size, strides, dilation_rate))
    extras = output_padding if isinstance(output_padding, tuple) else (output_padding,) * rank
    crops, sizes = [], []  # what Keras cuts from both ends of the full result, where less than 0 adds
    for size, span, stride, extra in zip(
        x.shape[1:-1], spans(kernel, dilation), strides, extras, strict=True
    ):
        if padding == "valid":
            total = -(max(stride - span, 0) if extra is None else extra)
        else:
            total = span - stride if extra is None else span // 2 * 2 - extra
        crops.append((max(total // 2, 0), total - max(total // 2, 0)))
        sizes.append(size and (size - 1) * stride + span - total)
    constructor = spell(
        f"nn.ConvTranspose{rank}d", x.shape[-1], filters, brief(kernel), stride=brief(strides),
        padding=brief([before for before, _ in crops]), dilation=brief(dilation), bias=use_bias,
        output_padding=brief([max(before - after, 0) for before, after in crops]),
    )  # fmt: skip
    module = call.define(constructor)
    call.weight("kernel", (*kernel, filters, x.shape[-1]), f"{module}.weight", **kernel_layout(rank, 1, 0))
    if use_bias:
        call.weight("bias", (filters,), f"{module}.bias")
    cut = _slices([(0, max(after - before, 0)) for before, after in crops], ":, :")
    return call.activated(call.emit(f"{module}({x}){cut}", (x.shape[0], *sizes, filters), is_moved=True))


def _slices(crops: list[Shape], start: str) -> str:
    parts = [f"{before or ''}:{-after or ''}" for before, after in crops]
    return f"[{start}, {', '.join(parts)}]" if any(map(any, crops)) else ""


@rule("MaxPooling#D AveragePooling#D", is_spatial=True)
def pooling(
    call: LayerCall,
    x: Symbol,
    *,
    pool_size: Any = 2,
    strides: Any = None,
    padding: Literal["valid", "same"] = "valid",
) -> Symbol:
    x, rank, is_max = call.first(x), int(call.layer.kind[-2]), call.layer.kind.startswith("Max")
    window, strides = per_axis(pool_size, rank), per_axis(strides or pool_size, rank)
    margins, function = (
        _margins(call, x, window, strides, padding),
        f"F.{'max' if is_max else 'avg'}_pool{rank}d",
    )
    sizes = (brief(window), *[brief(strides)] * (strides != window))
    rows = list(zip(margins or (), x.shape[1:-1], window, strides, strict=False))
    uneven = [step > 1 and size >= span for (before, after), size, span, step in rows if before != after]
    is_small = not is_max and rank == 3 and any((size or 0) < span for _, size, span, _ in rows)
    # With a stride, torch's ceil_mode is the same as one more cell of padding at the end.
    if padding == "valid" or (margins is not None and all(uneven) and not is_small):
        width = brief([before for before, _ in margins or ()]) or None
        counts = False if width and not is_max else None
        code = spell(
            function, x, *sizes, padding=width, ceil_mode=bool(uneven) or None, count_include_pad=counts
        )
    elif is_max:
        code = spell(function, Code(_padded(x, margins, window, strides, -math.inf)), *sizes)
    else:  # padding does not count in the mean
        padded = (
            _padded(one, margins, window, strides) for one in (x, Code(f"torch.ones_like({x}[:1, :1])"))
        )
        code = " / ".join(spell(function, Code(one), *sizes) for one in padded)
    return call.emit(
        code, (x.shape[0], *slid(x.shape[1:-1], window, strides, padding), x.shape[-1]), is_moved=True
    )


@rule("GlobalMaxPooling#D GlobalAveragePooling#D", is_spatial=True)
def global_pooling(call: LayerCall, x: Symbol, *, keepdims: bool = False) -> Symbol:
    if x.mask is None or call.layer.kind != "GlobalAveragePooling1D":
        dims = dims_of(x, tuple(range(1, x.rank - 1)))
        return reduced(call, x, "amax" if "Max" in call.layer.kind else "mean", dims, keepdims)
    code = f"({call.last(x)} * {x.mask}[..., None]).sum(1) / {x.mask}.sum(1, keepdim=True)"
    x = call.emit(code, (x.shape[0], x.shape[2]))
    return call.emit(f"{x}[:, None]", (x.shape[0], 1, x.shape[1])) if keepdims else x


@rule("AdaptiveMaxPooling#D AdaptiveAveragePooling#D", is_spatial=True)
def adaptive_pooling(call: LayerCall, x: Symbol, *, output_size: Any) -> Symbol:
    function = f"F.adaptive_{'max' if 'Max' in call.layer.kind else 'avg'}_pool{x.rank - 2}d"
    return call.emit(f"{function}({call.first(x)}, {output_size})", is_moved=True)


def _both_ends(x: Symbol, amounts: Any) -> list[Shape]:
    axes = [amounts] * (x.rank - 2) if x.rank == 3 or isinstance(amounts, int) else amounts
    return [(one, one) if isinstance(one, int) else one for one in axes]


def _grown(x: Symbol, margins: list[Shape], sign: int) -> Shape:
    sizes = (size and size + sign * sum(ends) for size, ends in zip(x.shape[1:-1], margins, strict=True))
    return (x.shape[0], *sizes, x.shape[-1])


@rule("ZeroPadding#D", is_spatial=True, casts=())
def zero_padding(call: LayerCall, x: Symbol, *, padding: Any) -> Symbol:
    x, margins = call.first(x) if x.rank > 3 else x, _both_ends(x, padding)
    code = _padded(x, margins if x.is_moved else [*margins, (0, 0)], (), ())
    return call.emit(code, _grown(x, margins, 1), x.dtype, x.is_moved)


@rule("Cropping#D", is_spatial=True, casts=())
def cropping(call: LayerCall, x: Symbol, *, cropping: Any) -> Symbol:
    crops = _both_ends(x, cropping)
    cut = _slices(crops, ":, :" if x.is_moved else ":")
    return call.emit(f"{x}{cut}", _grown(x, crops, -1), x.dtype, x.is_moved) if cut else x


@rule("UpSampling#D", is_spatial=True)
def upsampling(
    call: LayerCall, x: Symbol, *, size: Any = 2, interpolation: Interpolation = "nearest"
) -> Symbol:
    factors = per_axis(size, x.rank - 2)
    shape = (
        x.shape[0],
        *(n and n * factor for n, factor in zip(x.shape[1:-1], factors, strict=True)),
        x.shape[-1],
    )
    if x.rank == 3:
        return call.emit(f"{x}.repeat_interleave({factors[0]}, {x.dim(1)})", shape, is_moved=x.is_moved)
    if interpolation != "nearest" and call.version < (2, 4) and "tf" not in call.found.release:
        call.found.note(
            f"{call.layer} samples at the centres of pixels, as Keras does today. TensorFlow 1 did not."
        )
    # Only with antialias does torch use TensorFlow's cubic, and when enlarging it changes nothing else.
    mode = {
        "mode": None if interpolation == "nearest" else interpolation,
        "antialias": interpolation == "bicubic" or None,
    }
    return call.emit(
        spell("F.interpolate", call.first(x), scale_factor=brief(factors), **mode), shape, is_moved=True
    )
