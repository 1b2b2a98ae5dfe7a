"""Rules for activations, and for the operations of `keras.ops` and TensorFlow that functional models hold."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Literal

from torchfit._convert.calls import LayerCall
from torchfit._convert.rules import OPERATIONS, operation_name, rule
from torchfit._convert.writer import Style, Symbol, broadcast, check_shape, spell

operation = functools.partial(rule, table=OPERATIONS, casts=("any",))
Axes = int | tuple[int, ...] | None

_IN_TORCH = (
    "abs ceil cos erf exp expm1 floor log log1p neg reciprocal round rsqrt sigmoid sign sin sqrt square tanh"
)
_IN_FUNCTIONAL = (
    "celu elu gelu hardshrink hardsigmoid hardswish hardtanh logsigmoid mish relu relu6 selu silu"
)
FUNCTIONS = {name: f"torch.{name}" for name in _IN_TORCH.split()}
FUNCTIONS |= {
    name: f"F.{name}" for name in f"{_IN_FUNCTIONAL} softplus softshrink softsign tanhshrink".split()
}
FUNCTIONS |= {
    "absolute": "torch.abs", "converttotensor": "identity", "exponential": "torch.exp",
    "hardsilu": "F.hardswish", "identity": "identity", "linear": "identity",
    "logicalnot": "torch.logical_not", "negative": "torch.neg", "oneslike": "torch.ones_like",
    "stopgradient": "torch.detach", "swish": "F.silu", "zeroslike": "torch.zeros_like",
}  # fmt: skip
_ARITHMETIC = {
    **dict.fromkeys(["add", "biasadd"], "{} + {}"),
    **dict.fromkeys(["subtract", "sub"], "{} - {}"),
    **dict.fromkeys(["multiply", "mul"], "{} * {}"),
    **dict.fromkeys(["divide", "truedivide", "truediv", "realdiv"], "{} / {}"),
    **dict.fromkeys(["floordivide", "floordiv"], "{} // {}"),
    **dict.fromkeys(["power", "pow"], "{} ** {}"),
    **{"mod": "{} % {}", "squareddifference": "({} - {}).square()"},
    **{"maximum": "{}.clamp(min={})", "minimum": "{}.clamp(max={})"},
}
_ON_SIZES = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
_COMPARISONS = {
    **{"equal": "{} == {}", "eq": "{} == {}", "notequal": "{}.ne({})", "ne": "{}.ne({})"},
    **{"greater": "{} > {}", "greaterequal": "{} >= {}", "less": "{} < {}", "lessequal": "{} <= {}"},
    **{"logicaland": "torch.logical_and({}, {})", "logicalor": "torch.logical_or({}, {})"},
}
_REDUCTIONS = {
    one: one for one in ("all", "any", "argmax", "argmin", "logsumexp", "mean", "std", "sum", "var")
}
_REDUCTIONS |= {"max": "amax", "min": "amin", "amax": "amax", "amin": "amin", "variance": "var"}


def function_for(call: LayerCall, kind: str) -> str | None:
    name = operation_name(kind)
    return "hard_sigmoid" if name == "hardsigmoid" and call.version < (3,) else FUNCTIONS.get(name)


def dims_of(x: Symbol, axis: Axes) -> Any:
    dims = sorted(map(x.dim, range(x.rank) if axis is None else [axis] if isinstance(axis, int) else axis))
    return dims[0] if len(dims) == 1 else tuple(dims)


@operation(" ".join(FUNCTIONS), casts=())
def elementwise(
    call: LayerCall, x: Symbol, alpha: float = 1.0, approximate: bool = False, dtype: Any | str = None
) -> Symbol:
    function = function_for(call, call.layer.kind) or ""
    if function.endswith(("_like", "_not", "identity")):
        x = (
            x
            if function == "identity"
            else call.emit(f"{function}({x})", x.shape, x.dtype, x.is_moved, "minor")
        )
        return cast(call, x, dtype) if isinstance(dtype, str) and "trainable" not in call.layer.config else x
    x = call.floats(x) if x.dtype != "float" else x
    settings = {"alpha": None if alpha == 1 else alpha, "approximate": "tanh" if approximate else None}
    return call.like(x, spell(function, x, **settings), "wraps")


@operation("leakyrelu")
def leaky_relu(call: LayerCall, x: Symbol, negative_slope: float = 0.2, alpha: float | None = None) -> Symbol:
    return call.like(x, f"F.leaky_relu({x}, {negative_slope if alpha is None else alpha})", "wraps")


@operation("softmax logsoftmax")
def softmax(call: LayerCall, x: Symbol, axis: Axes = -1) -> Symbol:
    dims, is_log = dims_of(x, -1 if axis is None else axis), call.layer.kind.lower().startswith("log")
    if isinstance(dims, tuple):
        return call.like(x, f"({x} - {x}.logsumexp({dims}, keepdim=True)){'' if is_log else '.exp()'}")
    return call.like(x, f"F.{'log_' * is_log}softmax({x}, dim={dims})", "wraps")


@operation("glu")
def glu(call: LayerCall, x: Symbol, axis: int = -1) -> Symbol:
    return call.emit(f"F.glu({x}, {x.dim(axis)})", is_moved=x.is_moved, style="wraps")


@operation(" ".join([*_ARITHMETIC, *_COMPARISONS]))
def binary(call: LayerCall, x: Any, y: Any, data_format: Literal[None, "NHWC"] = None) -> Any:
    name, operands = operation_name(call.layer.kind), call.alike([call.constant(x), call.constant(y)])
    tensors = [one for one in operands if type(one) is Symbol]
    if name in ("maximum", "minimum", "notequal", "ne") and type(operands[0]) is not Symbol:
        operands.reverse()
    texts = [f"({one})" if name.startswith("pow") and repr(one)[0] == "-" else repr(one) for one in operands]
    if not tensors:  # arithmetic on known sizes, which is done now
        size = _ON_SIZES[_ARITHMETIC[name][3:-3]](*operands)
        check_shape((size,))
        return size
    kinds = {getattr(one, "dtype", "float" if isinstance(one, float) else "size") for one in operands}
    dtype = next(kind for kind in ("float", "int", "bool", "size") if kind in kinds)
    dtype = "bool" if name in _COMPARISONS else "float" if " / " in _ARITHMETIC[name] else dtype
    code = (_ARITHMETIC | _COMPARISONS)[name].format(*texts)
    shape, is_moved = broadcast(*(one.shape for one in tensors)), any(x.is_moved for x in tensors)
    return call.emit(code, shape, dtype, is_moved, "minor" if dtype == "bool" else "plain")


@operation("where select")
def where(call: LayerCall, condition: Symbol, x: Any, y: Any) -> Symbol:
    condition, x, y = call.alike(list(map(call.constant, (condition, x, y))))
    test = condition if condition.dtype == "bool" else f"{condition} != 0"
    return call.emit(f"torch.where({test}, {x}, {y})", is_moved=condition.is_moved)


@operation("clip clipbyvalue")
def clip(call: LayerCall, x: Symbol, x_min: Any, x_max: Any) -> Symbol:
    return call.emit(f"{x}.clamp({x_min}, {x_max})", is_moved=x.is_moved)


@operation("cast", casts=())
def cast(call: LayerCall, x: Symbol, dtype: str) -> Symbol:
    kind = next(kind for kind in ("bool", "int", "float") if kind in dtype.replace("double", "float"))
    if x.dtype == "size":
        return x
    return (
        x
        if kind == x.dtype
        else call.emit(f"{x}.{kind.replace('int', 'long')}()", x.shape, kind, x.is_moved, "minor")
    )


@operation(" ".join(_REDUCTIONS))
def reduction(call: LayerCall, x: Symbol, axis: Axes = None, keepdims: bool = False) -> Symbol:
    method, dims = _REDUCTIONS[operation_name(call.layer.kind)], dims_of(x, axis)
    return reduced(call, x, method, dims, keepdims, correction=0 if method in ("std", "var") else None)


def reduced(call: LayerCall, x: Symbol, method: str, dims: Any, keeps: bool, **settings: Any) -> Symbol:
    """Reduce over real axes. Without its channels a tensor has Keras's layout again."""
    gone = {dim % x.rank for dim in (dims if isinstance(dims, tuple) else [dims])}
    if x.is_moved and 0 in gone and not keeps:
        raise call.refuse("reduces the rows of a batch of images")
    shape = [
        1 if x.dim(axis) in gone else size
        for axis, size in enumerate(x.shape)
        if keeps or x.dim(axis) not in gone
    ]
    dtype = "bool" if method in ("all", "any") else "int" if "arg" in method or x.dtype == "bool" else x.dtype
    code = spell(f"{x}.{method}", dims, keepdim=keeps or None, **settings)
    return call.emit(code, tuple(shape), dtype, x.is_moved and (keeps or 1 not in gone))


@operation("l2normalize normalize")
def normalize(
    call: LayerCall, x: Symbol, axis: Axes = None, order: int = 2, epsilon: float | None = None
) -> Symbol:
    # TensorFlow's epsilon limits the square of the norm.
    floor = math.sqrt(epsilon or 1e-12) if "l2" in call.layer.kind.lower() else epsilon or 1e-7
    return call.like(x, f"F.normalize({x}, {order}, dim={dims_of(x, axis)}, eps={floor})")


@operation("concatenate concat")
def concatenate(call: LayerCall, inputs: Any, axis: int = 0) -> Any:
    if all(type(one) is tuple for one in inputs):
        return sum(inputs, ())
    inputs = call.alike(list(map(call.constant, inputs)))
    x, place = inputs[0], range(inputs[0].rank)[axis]
    sizes = [one.shape[place] for one in inputs]
    shape = list(broadcast(*((*one.shape[:place], 1, *one.shape[place + 1 :]) for one in inputs)))
    shape[place] = None if None in sizes else sum(sizes)
    dtype = x.dtype if len({one.dtype for one in inputs}) == 1 else "float"
    return call.emit(f"torch.cat({inputs}, dim={x.dim(axis)})", tuple(shape), dtype, x.is_moved)


@operation("stack pack")
def stack(call: LayerCall, inputs: Any, axis: int = 0) -> Any:
    if all(getattr(one, "dtype", "size") == "size" for one in inputs):
        return tuple(inputs)
    return call.emit(f"torch.stack({list(map(call.last, inputs))}, dim={axis})")


@operation("split")
def split(
    call: LayerCall, x: Symbol, indices_or_sections: Any = None, axis: int = 0, num_or_size_splits: Any = None
) -> list[Symbol]:
    how = indices_or_sections or num_or_size_splits
    method = "split" if isinstance(num_or_size_splits, tuple) else "tensor_split"
    count = how if isinstance(how, int) else len(how) + (method != "split")
    call.found.count(count)
    return [call.emit(f"{x}.{method}({how}, {x.dim(axis)})[{n}]", is_moved=x.is_moved) for n in range(count)]


@operation("shape")
def shape_of(call: LayerCall, x: Symbol, out_type: str = "") -> tuple[Any, ...]:
    sizes = enumerate(x.shape)
    return tuple(
        size or call.emit(f"{x}.shape[{x.dim(n)}]", (), "size", style="minor", role="size")
        for n, size in sizes
    )


@operation("getitem")
def get_item(call: LayerCall, x: Any, key: Any) -> Any:
    if isinstance(x, tuple):
        return x[key]
    x, parts = call.last(x), []
    keys = key if isinstance(key, tuple) else (key,)
    for place, one in enumerate(keys):
        if type(one) is not slice:
            parts.append("..." if one is ... else repr(one))
        elif one == slice(None, None, -1):  # torch has no negative steps
            later = ... in keys[:place]
            dim = (
                -sum(k is not None for k in keys[place:])
                if later
                else sum(k is not None for k in keys[:place])
            )
            x, parts = call.emit(f"{x}.flip({dim})", style="minor"), [*parts, ":"]
        else:
            bounds = ["" if bound is None else repr(bound) for bound in (one.start, one.stop, one.step)]
            parts.append(":".join(bounds[:2] if one.step in (None, 1) else bounds))
    return call.emit(f"{x}[{', '.join(parts)}]")


@operation("stridedslice")
def strided_slice(
    call: LayerCall,
    x: Any,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
) -> Any:
    keys: list[Any] = []
    for n, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        key = slice(None if begin_mask >> n & 1 else start, None if end_mask >> n & 1 else stop, step)
        special = [(ellipsis_mask, ...), (new_axis_mask, None), (shrink_axis_mask, start)]
        keys.append(next((meant for bits, meant in special if bits >> n & 1), key))
    return get_item(call, x, keys[0] if isinstance(x, tuple) else tuple(keys))


def _method(call: LayerCall, x: Symbol, method: str, *args: Any, style: Style = "plain") -> Symbol:
    return call.emit(spell(f"{call.last(x)}.{method}", *args), style=style)


@operation("reshape")
def reshape(call: LayerCall, x: Symbol, shape: Any) -> Symbol:
    sizes = [-1 if size is None else size for size in (shape if isinstance(shape, tuple) else [shape])]
    return _method(call, x, "reshape", *sizes)


@operation("transpose")
def transpose(call: LayerCall, x: Symbol, axes: Any = None) -> Symbol:
    order = [range(x.rank)[axis] for axis in axes or reversed(range(x.rank))]
    shape, dims = tuple(x.shape[axis] for axis in order), tuple(map(x.dim, order))
    if dims == tuple(range(x.rank)):
        return x.but(shape=shape, is_moved=False, origin=None)
    return call.emit(f"{x}.permute{dims}", shape, x.dtype)


@operation("expanddims")
def expand_dims(call: LayerCall, x: Symbol, axis: int) -> Symbol:
    return _method(call, x, "unsqueeze", axis, style="minor")


@operation("squeeze")
def squeeze(call: LayerCall, x: Symbol, axis: Axes = None) -> Symbol:
    ones = tuple(place for place, size in enumerate(x.shape) if size == 1)
    return _method(call, x, "squeeze", ones if axis in (None, ()) else axis)


@operation("tile")
def tile(call: LayerCall, x: Symbol, repeats: Any) -> Symbol:
    return _method(call, x, "tile", repeats)


@operation("repeat")
def repeat(call: LayerCall, x: Symbol, repeats: int, axis: int) -> Symbol:
    return _method(call, x, "repeat_interleave", repeats, axis)


@operation("broadcastto")
def broadcast_to(call: LayerCall, x: Symbol, shape: Any) -> Symbol:
    return _method(call, x, "expand", *(-1 if size is None else size for size in shape))


@operation("pad")
def pad(
    call: LayerCall,
    x: Symbol,
    paddings: Any,
    mode: Literal["constant", "CONSTANT", "reflect", "REFLECT"] = "constant",
    constant_values: float | None = None,
) -> Symbol:
    widths = dict(enumerate(map(tuple, paddings)))
    x = call.first(x) if mode.lower() == "reflect" and widths[x.rank - 1] == (0, 0) else x
    sizes = [size for axis in sorted(widths, key=x.dim, reverse=True) for size in widths[axis]]
    while len(sizes) > 2 * (x.rank - 2) and sizes[-2:] == [0, 0]:
        del sizes[-2:]
    settings = {"mode": "reflect"} if mode.lower() == "reflect" else {"value": constant_values or None}
    return call.emit(spell("F.pad", x, tuple(sizes), **settings), is_moved=x.is_moved)


@operation("matmul batchmatmul")
def matmul(call: LayerCall, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Symbol:
    a, b = (call.last(call.constant(one)) for one in (a, b))
    return call.emit(f"{a}{'.mT' * transpose_a} @ {b}{'.mT' * transpose_b}")


@operation("einsum")
def einsum(call: LayerCall, x: Symbol, y: Symbol | None = None, *, subscripts: str) -> Symbol:
    return call.emit(spell("torch.einsum", subscripts, *(call.last(one) for one in (x, y) if one)))


@operation("depthtospace")
def depth_to_space(
    call: LayerCall, x: Symbol, block_size: int, data_format: Literal["NHWC"] = "NHWC"
) -> Symbol:
    return call.emit(f"depth_to_space({call.first(x)}, {block_size})", is_moved=True)
