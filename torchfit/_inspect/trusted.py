"""The parts of torch that are taken on trust, and what calling them may do to their arguments."""

from __future__ import annotations

from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._inspect.bytecode import Refusal, words
from torchfit._inspect.values import (
    CONTEXT,
    DATA,
    FRESH,
    ROWS,
    SHAPE,
    SIZE,
    STATE,
    Arguments,
    Member,
    Value,
    constant,
    marks,
)

_NATIVE_MODULES = words("torch torch._C._nn torch._C._linalg torch._C._fft torch._C._special")
_HELPERS = words(
    """torch.tensor torch.as_tensor torch.is_tensor torch.finfo torch.iinfo torch.device torch._assert
    torch._jit_internal.is_scripting torch.jit._trace.is_tracing
    torchvision.ops.stochastic_depth.stochastic_depth"""
)
_CONTEXTS = (torch.no_grad, torch.autocast)
# Besides those that are operators.
_METHODS = words(
    """float double half bfloat16 long int short bool byte type cpu cuda new_tensor ndimension nelement
    get keys values items lower upper startswith endswith format"""
)
_METHODS_WITH_EFFECTS = words("backward retain_grad record_stream set_ requires_grad_")
_DESCRIPTIONS = words("dtype device ndim layout is_cuda is_nested is_sparse")
_NEVER_VIEWS = words("clone repeat cat stack dim zeros_like ones_like full_like new_zeros new_ones new_full")
_VIEWS_OF_ANY = words("einsum broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
_UPDATE_ARGUMENTS = words("batch_norm native_batch_norm instance_norm fused_moving_avg_obs_fake_quant")
# A subclass may replace these and still have its stock `forward` trusted.
_NOT_USED_BY_FORWARD = words("forward __init__ __repr__ extra_repr reset_parameters train __setstate__")
_CALL_MACHINERY = ("__call__", "__getattr__", "__getattribute__")


def home_of(function: FunctionType) -> str:
    """The module whose code `function` runs. A wrapper's `__module__` names that of the function it wraps."""
    return function.__globals__.get("__name__", "")


def is_stock(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.modules.")


def is_stock_method(function: Any) -> bool:
    return isinstance(function, FunctionType) and home_of(function).startswith("torch.nn.modules.")


def _replaced(kind: type) -> set[str]:
    """The methods and properties that the user's part of a class defines."""
    return {
        name
        for base in kind.__mro__[:-1]
        if not is_stock(base)
        for name, member in vars(base).items()
        if isinstance(member, (FunctionType, property, staticmethod, classmethod))
    }


def check_module(module: nn.Module) -> None:
    """Refuse a module whose call would not go straight to its class's `forward`."""
    kind = type(module)
    for name in _replaced(kind):
        if name in _CALL_MACHINERY or (name.startswith("_") and "call" in name and hasattr(nn.Module, name)):
            raise Refusal(f"uses a {kind.__name__}, which overrides {name}")
    for name, member in vars(module).items():
        if callable(member) and hasattr(kind, name):
            raise Refusal(f"uses a {kind.__name__} whose {name} has been replaced")


def check_stock_base(module: nn.Module) -> None:
    """Refuse a subclass of a stock layer that changes what the stock code would run."""
    kind = type(module)
    base = next(base for base in kind.__mro__ if is_stock(base))
    for name in _replaced(kind) - _NOT_USED_BY_FORWARD:
        inherited = hasattr(base, name) and not hasattr(nn.Module, name)
        computed = isinstance(getattr(kind, name), property) and base not in (nn.Module, nn.Sequential)
        if inherited or computed:
            raise Refusal(f"uses a {kind.__name__}, which overrides {name}")


@lru_cache(maxsize=512)
def _is_operator(name: str) -> bool:
    return not name.startswith("_") and hasattr(torch.ops.aten, name)


def is_torch_function(function: Any) -> bool:
    if not isinstance(function, (FunctionType, BuiltinFunctionType, type)):
        return False
    home = home_of(function) if isinstance(function, FunctionType) else function.__module__
    return (
        function in _CONTEXTS
        or home in ("torch.nn.functional", "torch.functional")
        or getattr(nn.functional, function.__name__, None) is function
        or f"{home}.{function.__name__}" in _HELPERS
        or (
            isinstance(function, BuiltinFunctionType)
            and home in _NATIVE_MODULES
            and _is_operator(function.__name__)
        )
    )


def call_torch_function(function: Any, arguments: Arguments) -> Value:
    name, parameters = function.__name__, getattr(getattr(function, "__code__", None), "co_varnames", ())
    updates = name in _UPDATE_ARGUMENTS or (
        "max_norm" in parameters and ("max_norm" in arguments.named or len(arguments.positional) > 3)
    )
    if STATE in marks(arguments.all if updates else arguments.first) and (updates or "inplace" in parameters):
        raise Refusal(f"may change a stored tensor with {name}")
    result = _call(name, arguments)
    return frozenset({CONTEXT}) if function in _CONTEXTS else result


def call_tensor_method(method: Member, arguments: Arguments) -> Value:
    name = method.name
    if name not in _METHODS and (
        name in _METHODS_WITH_EFFECTS or not (hasattr(Tensor, name) and _is_operator(name))
    ):
        raise Refusal(f"calls .{name}()")
    if name == "size":
        axis = constant(arguments.first)
        return frozenset({SHAPE if not arguments.all else SIZE if isinstance(axis, int) and axis else ROWS})
    return _call(name, arguments._replace(positional=[frozenset({method.owner}), *arguments.positional]))


def _call(name: str, arguments: Arguments) -> Value:
    given, first = marks(arguments.all), marks(arguments.first)
    written = marks(arguments.named.get("out", arguments.starred))
    if STATE in written or (STATE in first and name.endswith("_")):
        raise Refusal(f"changes a stored tensor with {name}")
    if name in ("numel", "nelement", "stride"):
        return frozenset({ROWS})
    aliases = STATE in (given if name in _VIEWS_OF_ANY else first) and name not in _NEVER_VIEWS
    return frozenset({STATE}) if aliases else FRESH


def tensor_attribute(mark: str, name: str) -> Any:
    """The attribute `name` of a tensor, a number or an input."""
    if name in ("shape", "nbytes"):
        return SHAPE if name == "shape" else ROWS
    if name in _DESCRIPTIONS:
        return DATA
    if name in ("data", "T", "mT", "H", "mH", "real", "imag"):
        return mark
    if name.startswith("_") or name in ("grad", "grad_fn"):
        raise Refusal(f"reads .{name}")
    return Member(mark, name)
