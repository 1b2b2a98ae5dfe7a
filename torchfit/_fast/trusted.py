"""The parts of torch that are taken on trust, and what calling them may do to their arguments."""

from __future__ import annotations

import inspect
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._fast.values import (
    DATA,
    PLAIN,
    ROWS,
    SIZE,
    STATE,
    Arguments,
    Member,
    Refusal,
    Value,
    check_lists,
    check_printable,
    home_of,
    is_descriptor,
    is_later_axis,
    is_stock,
    known,
    marks,
    one,
    own_members,
    union,
    words,
)

CONTEXT = one("context")  # no_grad or autocast
LAYER = one("layer")  # a stock layer or loss without weights, made during the call

_OPERATOR_HOMES = words("torch torch._C._nn torch._C._linalg torch._C._fft torch._C._special")
_HELPERS = words(
    """torch.tensor torch.as_tensor torch.is_tensor torch.finfo torch.iinfo torch.device torch._assert
    torch.nn.modules.utils._pair torchvision.ops.stochastic_depth.stochastic_depth"""
)
_WHILE_COMPILING = words("is_scripting is_tracing is_compiling is_exporting")
_WEIGHTLESS = words("loss activation dropout flatten pooling distance")
# Besides those that are operators.
_METHODS = words(
    """float double half bfloat16 long int short bool byte type cpu cuda new_tensor ndimension nelement
    get keys values items lower upper startswith endswith format"""
)
_METHODS_WITH_EFFECTS = words("backward retain_grad record_stream set_ requires_grad_")
_NEVER_VIEWS = words("clone repeat cat stack dim zeros_like ones_like full_like new_zeros new_ones new_full")
_VIEWS_OF_ANY = words("einsum broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
_CALL_MACHINERY = {"__call__", *(name for name in vars(nn.Module) if name.endswith("call_impl"))}
_UPDATE_ARGUMENTS = ("batch_norm", "instance_norm", "moving_avg")


def check_call(module: nn.Module) -> None:
    """Refuse a module whose call would not go straight to `forward`."""
    own = own_members(type(module))
    for name in _CALL_MACHINERY:
        if own.get(name) or vars(module).get(name):
            raise Refusal(f"uses a {type(module).__name__}, which overrides {name}")


def is_computed(member: Any) -> bool:
    """Whether looking this member of a class up runs code, as it does for a property."""
    if type(member) is classmethod:  # Before Python 3.13 it passes the look-up on to what it wraps.
        member = member.__func__
    return is_descriptor(member) and type(member) not in (FunctionType, staticmethod, MemberDescriptorType)


@lru_cache(maxsize=512)
def _names_read_by(layer: type) -> frozenset[str]:
    """The public attributes that the code of a stock layer mentions."""
    members = [member for base in layer.__mro__ if base is not nn.Module for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    names = {name for function in functions for name in function.__code__.co_names}
    return frozenset(name for name in names if not name.startswith("_"))


def parts_of(module: nn.Module) -> list[Any]:
    """What stock code may call, as a transformer does its layers and activation. Refuses other surprises."""
    kind = type(module)
    if vars(module).get("max_norm") is not None:
        raise Refusal(f"writes to a parameter ({kind.__name__} with max_norm)")
    base = next(filter(is_stock, kind.__mro__))
    for name, member in own_members(kind).items():
        inherited = hasattr(base, name) and not hasattr(nn.Module, name)
        computed = (
            is_computed(member) and not name.startswith("__") and base not in (nn.Module, nn.Sequential)
        )
        if is_descriptor(member) and name != "reset_parameters" and (inherited or computed):
            raise Refusal(f"uses a {kind.__name__}, which overrides {name}")
    held = own_members(kind) | vars(module)
    settings = [held[name] for name in _names_read_by(base) & held.keys() if not callable(held[name])]
    marks(union(map(known, settings)))  # Refuses settings with code of their own, such as a dropout rate.
    if isinstance(module, nn.Sequential):
        return list(module)
    groups = [child if isinstance(child, nn.ModuleList) else [child] for child in module.children()]
    return [*filter(callable, vars(module).values()), *(layer for group in groups for layer in group)]


@lru_cache(maxsize=512)
def _is_operator(name: str) -> bool:
    # No observer sees tensor_split read its indices.
    return not name.startswith(("_", "tensor_split")) and hasattr(torch.ops.aten, name)


def call_function(function: Any, arguments: Arguments) -> Value | None:
    """What a function or class of torch returns, or None if it is not one that is trusted."""
    name, home = getattr(function, "__name__", ""), home_of(function)
    is_torch = home.partition(".")[0] == "torch"
    if is_torch and name in _WHILE_COMPILING:
        return known(False)
    if function in (torch.no_grad, torch.autocast):
        return CONTEXT
    if isinstance(function, type) and home.removeprefix("torch.nn.modules.") in _WEIGHTLESS and is_torch:
        return LAYER
    if not (
        home in ("torch.nn.functional", "torch.functional")
        or (is_torch and getattr(nn.functional, name, None) is function)
        or f"{home}.{name}" in _HELPERS
        or (isinstance(function, BuiltinFunctionType) and home in _OPERATOR_HOMES and _is_operator(name))
    ):
        return None
    written: list[Value | None] = [arguments.all for part in _UPDATE_ARGUMENTS if part in name]
    if isinstance(function, FunctionType):
        given = arguments.by_name(function.__code__)
        written = [given.get("running_mean"), given.get("running_var")]
        written += [given.get("inplace") and arguments.first, given.get("max_norm") and given["weight"]]
    if any(marks(value) & STATE for value in written if value):
        raise Refusal(f"may change a stored tensor with {name}")
    return _call(name, arguments)


def call_method(method: Member, arguments: Arguments) -> Value:
    owner, name = method
    if name not in _METHODS and (
        name in _METHODS_WITH_EFFECTS or not (hasattr(Tensor, name) and _is_operator(name))
    ):
        raise Refusal(f"calls .{name}()")
    marks(arguments.all)  # Refuses arguments with code of their own.
    if name == "format":
        check_printable(arguments.all)
    if name == "size":
        return SIZE if is_later_axis(arguments.first) else ROWS
    return _call(name, arguments.after(one(owner)))


def _call(name: str, arguments: Arguments) -> Value:
    given, first = marks(arguments.all), marks(arguments.first)
    if STATE & (first if name.endswith("_") else marks(arguments.named.get("out", arguments.starred))):
        raise Refusal(f"changes a stored tensor with {name}")
    if name in ("tensor", "as_tensor", "new_tensor"):
        check_lists(arguments.all)
    if name in ("numel", "nelement", "stride"):
        return ROWS
    viewed = given if name in _VIEWS_OF_ANY else first
    return DATA if name in _NEVER_VIEWS else DATA | (viewed & STATE)


def attribute(mark: str, name: str) -> Value:
    """The attribute `name` of a tensor, a number or an input."""
    if name in ("shape", "nbytes"):
        return ROWS
    if name in ("dtype", "device", "ndim", "layout", "is_cuda", "is_nested", "is_sparse"):
        return PLAIN
    if name.startswith("_") or name in ("grad", "grad_fn"):
        raise Refusal(f"reads .{name}")
    return one(Member(mark, name))
