"""What a watched call may use without being looked into. All that is not listed here is refused."""

from __future__ import annotations

import re
import types
from collections import deque
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.torch_internals import words

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # flags of a type. A class statement sets only the second.

# Libraries in C whose functions and types only compute.
_COMPUTING = words(
    """builtins math cmath operator _operator functools _functools itertools collections _collections types
    typing _typing abc _abc weakref _weakref _contextvars re numpy numpy.dtypes numpy._core._multiarray_umath
    numpy.core._multiarray_umath"""
)
_WITH_EFFECTS = words("print input exec eval breakpoint globals __import__ fromfile tofile")
# A method of these changes at most its own object, which is either noted or was made in the call.
_VALUES: tuple[type, ...] = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, deque, slice, range, BaseException),
    *(types.GeneratorType, types.MappingProxyType, type({}.keys()), re.Pattern, re.Match, ContextVar),
    *(Tensor, torch.dtype, torch.device, np.generic, np.ndarray, np.ufunc),
)

# The parts of torch in Python that only compute. Any code of the user's that they call is still seen.
_TORCH_MODULES = tuple(
    f"torch.{name}"
    for name in words(
        """nn.modules nn.functional nn._reduction nn.parameter nn.utils.parametriz nn.utils.rnn functional
        _tensor _VF _jit_internal overrides amp autograd.grad_mode utils._contextlib backends
        distributions _dynamo.mutation_guard"""
    )
)
_TORCH_PLUMBING = ("torch._ops", "torch._library.simple_registry", "torch.utils.backend_registration")
_QUESTION = re.compile(r"_*(is|has|are)_|_?get_(default|autocast|tracing)")
_TORCH_HELPERS = words(
    """tensor as_tensor from_numpy typename _assert _check _check_with __getattr__ _set_grad_enabled
    _log_api_usage_once annotate"""
)

# What a tensor offers besides operators and questions.
_TENSOR_MEMBERS = words(
    """shape dtype device ndim layout requires_grad data T mT H real imag itemsize nbytes names float double
    half bfloat16 long int short bool byte char type cpu cuda new new_tensor ndimension nelement unique"""
)
# No observer of operators sees these read a tensor's values or change it.
_UNOBSERVED = words(
    """tensor_split backward retain_grad record_stream requires_grad_ detach_ __array__ __dlpack__ __repr__
    __format__ __reduce_ex__ __deepcopy__ __set__ __delete__ grad grad_fn"""
)


def home_of(item: Any) -> str:
    """The module that holds the code of a function or a class. A wrapper's `__module__` would mislead."""
    if type(item) is types.FunctionType:
        return item.__globals__.get("__name__", "")
    return (item.__name__ if isinstance(item, types.ModuleType) else item.__module__) or ""


def is_torchs(item: Any) -> bool:
    return home_of(item).partition(".")[0] == "torch"


@lru_cache(maxsize=1024)
def native_base(kind: type) -> type:
    """The nearest base of `kind` that is written in C. It may be `kind` itself."""

    def is_native(base: type) -> bool:
        has_own_memory = getattr(vars(base).get("__new__"), "__self__", None) is base
        has_native_flags = base.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE
        return has_own_memory or has_native_flags or base.__basicsize__ > _python_size(base)

    return next(filter(is_native, kind.__mro__))


def _python_size(kind: Any) -> int:
    """The most bytes that a class statement could give an instance: slots, a dict and weak references."""
    slots = sum(type(member) is types.MemberDescriptorType for member in vars(kind).values())
    return kind.__base__.__basicsize__ + 8 * (slots * ("__slots__" in vars(kind)) + 2)


@lru_cache(maxsize=1024)
def _is_operator(name: str) -> bool:
    return hasattr(torch.ops.aten, name)


def is_harmless(builtin: Any) -> bool:
    """Whether a function or a type that is written in C has no effect and no hidden input."""
    name, owner = builtin.__name__, getattr(builtin, "__self__", None)
    if name in _WITH_EFFECTS:
        return False
    if isinstance(builtin, type):
        return builtin.__module__ in _COMPUTING or is_torchs(builtin)
    if issubclass(type(owner), _VALUES) or name in (
        "__new__",
        "__reduce_ex__",
        "exc_info",
        "getrecursionlimit",
    ):
        return True
    home = builtin.__module__ or getattr(owner, "__module__", "")
    if home.partition(".")[0] == "torch":
        return name in _TORCH_HELPERS or bool(_QUESTION.match(name)) or _is_operator(name)
    return home in _COMPUTING


def is_torch_plumbing(module: str, function: str) -> bool:
    """Whether this code of torch's only looks up an operator or a setting, and need not be followed."""
    return module in _TORCH_PLUMBING or bool(_QUESTION.match(function))


def is_trusted_torch_code(module: str, function: str) -> bool:
    return module.startswith(_TORCH_MODULES) or (
        module in ("torch", "torch.jit") and function in _TORCH_HELPERS
    )


def is_observable(name: str) -> bool:
    """Whether all that this function, method or attribute of tensors does shows in its operators."""
    is_known = name.startswith("__") or name in _TENSOR_MEMBERS or name in _TORCH_HELPERS
    return name not in _UNOBSERVED and (is_known or bool(_QUESTION.match(name)) or _is_operator(name))
