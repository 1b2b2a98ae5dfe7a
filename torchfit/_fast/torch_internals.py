"""The private names of torch that only fast paths use. Where one is missing, the answer is the slow one."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import __name__ as _OPTIMIZER_MODULE

from torchfit._base.torch_internals import MODULE_HOOKS, Observing, Operator
from torchfit._base.tree import map_tensors

# The attributes of every module that torch reads when the module is called.
MODULE_MEMBERS = frozenset({"_parameters", "_buffers", "_modules", "_compiled_call_impl", *MODULE_HOOKS})
_optimizer_globals = vars(sys.modules[_OPTIMIZER_MODULE])


def global_hooks() -> list[dict[int, Any]]:
    """The live dicts of the hooks that apply to every module."""
    return [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


def fused_kernel(name: Literal["adam", "adamw", "sgd"]) -> Callable[..., Any] | None:
    """The kernel behind `fused=True`, which updates lists of tensors in place."""
    return getattr(torch, f"_fused_{name}_", None)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer.step()` would call a hook, its own or a global one."""
    return bool(
        getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
        or _optimizer_globals.get("_global_optimizer_pre_hooks", True)
        or _optimizer_globals.get("_global_optimizer_post_hooks", True)
    )


def has_tensor_hooks(tensor: Tensor) -> bool:
    """Whether a hook would see the gradient of this parameter."""
    return bool(
        getattr(tensor, "_backward_hooks", True) or getattr(tensor, "_post_accumulate_grad_hooks", True)
    )


class _Dispatched(Exception):
    """Carries the operator that a call reached, before it runs."""


def _stop_at(operator: Operator, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise _Dispatched(function, args, kwargs)


_direct_calls: dict[tuple[Any, ...], Callable[..., Any]] = {}


def direct_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """The cheapest callable that reaches the operator `function` with arguments of these types."""
    form = (function, *map(type, args), *kwargs)
    if form not in _direct_calls:
        _direct_calls[form] = _binding(function, args, kwargs)
    return _direct_calls[form]


def _binding(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Python bindings cost a third of `torch.ops`, but are used only where one is seen to do the same."""
    name = getattr(getattr(function, "_schema", None), "name", "").removeprefix("aten::")
    for home in ("_VariableFunctions", "_nn", "TensorBase"):
        binding = getattr(getattr(torch._C, home, None), name, None)
        try:
            with Observing(_stop_at), suppress(TypeError, RuntimeError):
                binding(*args, **kwargs)  # type: ignore[misc]
        except _Dispatched as reached:
            if reached.args[0] is function and _plain(reached.args[1:]) == _plain((args, kwargs)):
                return binding  # type: ignore[return-value]
    return getattr(function, "_op", function)


def _plain(arguments: Any) -> Any:
    return map_tensors(id, arguments)


def without_writing(function: Any) -> Any:
    """The operator that gives a new view where `function` would change a tensor's shape in place."""
    name, _, overload = function.__name__.partition(".")
    twin = getattr(torch.ops.aten, name.removesuffix("_"))
    return twin.int if name == "transpose_" else getattr(twin, overload)


# Operators in the block skip the bookkeeping for gradients, views and versions.
without_autograd: Callable[[], AbstractContextManager[Any]] = getattr(
    torch._C, "_AutoDispatchBelowADInplaceOrView", nullcontext
)


def _onednn(name: str) -> Any:
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    operator = getattr(getattr(torch.ops.mkldnn, name, None), "default", None) if usable else None
    return getattr(operator, "_op", operator)


def onednn_product() -> Callable[..., Tensor] | None:
    """`left @ right + bias` through oneDNN."""
    linear = _onednn("_linear_pointwise")
    return linear and (lambda left, right, bias=None: linear(left, right.t(), bias, "none", [], ""))


def onednn_convolution(
    weight: Tensor, bias: Tensor | None, settings: Sequence[Any], shape: Sequence[int]
) -> Callable[[Tensor], Tensor] | None:
    """A convolution of channels-last images, with a copy of `weight` in oneDNN's own layout.

    `settings` are the padding, stride, dilation and groups.
    """
    pack, convolve = _onednn("_reorder_convolution_weight"), _onednn("_convolution_pointwise")
    if not (pack and convolve):
        return None
    packed = pack(weight, *settings, shape)
    bias = None if bias is None else bias.contiguous()
    return lambda images: convolve(images, packed, bias, *settings, "none", [], "")


@cache
def _thread_setters() -> tuple[Callable[[int], Any], Callable[[int], Any]]:
    """OpenMP's and MKL's, from the libraries that torch has loaded. `int` does nothing in their place."""
    library = ctypes.PyDLL(torch._C.__file__)
    return getattr(library, "omp_set_num_threads", int), getattr(library, "MKL_Set_Num_Threads_Local", int)


class OneThread:
    """Operators in the block run on the calling thread alone. Other threads are not affected.

    `torch.set_num_threads` is process-wide, rebuilds a thread pool and leaves a setting of MKL changed.
    """

    def __init__(self) -> None:
        self._set_openmp, self._set_mkl = _thread_setters()

    def __enter__(self) -> None:
        self._openmp = torch.get_num_threads()
        self._set_openmp(1)
        self._mkl = self._set_mkl(1)

    def __exit__(self, *_: object) -> None:
        self._set_openmp(self._openmp)
        self._set_mkl(self._mkl)
