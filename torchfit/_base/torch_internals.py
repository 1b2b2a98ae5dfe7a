"""Uses of torch's private names. Where a name is missing, the answer is the slow or cautious one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from torchfit._base.turns import ProcessWide


def _base(name: str, *layers: type[nn.Module]) -> Any:
    """The base class `name` of `layers`. If torch has renamed it, the layers serve `isinstance` too."""
    return next((base for base in layers[0].__mro__ if base.__name__ == name), layers)


_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
BATCH_NORM_BASE = _base("_BatchNorm", *_BATCH_NORMS)
NORM_BASE = _base("_NormBase", *_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
CONV_BASE = _base(
    "_ConvNd", nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
)

MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def foreach(name: str) -> Callable[..., Any]:
    """The tensor method `name` over lists of tensors."""

    def one_by_one(tensors: list[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
        return [
            getattr(tensor, name)(
                *(arg[i] if isinstance(arg, (list, tuple)) else arg for arg in args), **kwargs
            )
            for i, tensor in enumerate(tensors)
        ]

    return getattr(torch, f"_foreach_{name}", one_by_one)


def has_hooks(module: nn.Module) -> bool:
    """Whether a forward or backward hook is set on `module`, on a submodule, or globally."""
    return any(getattr(nn.modules.module, f"_global{name}", True) for name in MODULE_HOOKS) or any(
        getattr(part, name, True) for part in module.modules() for name in MODULE_HOOKS
    )


def may_be_view(tensor: Tensor) -> bool:
    return getattr(tensor, "_base", True) is not None


def write_count(tensor: Tensor) -> int | None:
    """A number that each in-place change of `tensor` raises, or None if there is none."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def is_view(tensor: Tensor) -> bool:
    """Whether `tensor` may share its memory with the one that it was made from."""
    return getattr(tensor, "_base", True) is not None


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to a call of `torch.vmap` or its kin, outside which it cannot be read."""
    test = getattr(getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", None)
    return test is None or test(tensor)


def is_compiled(module: nn.Module) -> bool:
    """Whether any part of `module` runs through torch.compile."""
    return any(
        hasattr(part, "_orig_mod") or getattr(part, "_compiled_call_impl", None) for part in module.modules()
    )


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any torch.compile, DistributedDataParallel and DataParallel wrappers."""
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrap(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrap(inner)


class PowerIteration(NamedTuple):
    """How a spectral norm estimates the norm of its weight."""

    weights: list[Tensor]
    vectors: list[Tensor]
    step: Callable[[], Any]  # brings the vectors closer to the weight's singular vectors, in place


def power_iterations(module: nn.Module) -> Iterator[PowerIteration]:
    """Those of the module's layers, under either of torch's two `spectral_norm` functions."""
    for layer in module.modules():
        for hook in getattr(layer, "_forward_pre_hooks", {}).values():
            if isinstance(hook, SpectralNorm):
                weight, *vectors = (getattr(layer, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
                yield PowerIteration([weight], vectors, partial(hook.compute_weight, layer, True))
        chain = list(layer) if isinstance(layer, ParametrizationList) else []
        for index, part in enumerate(chain):
            if hasattr(part, "_power_method") and (vectors := list(part.buffers())):
                weights: list[Tensor] = list(layer.parameters(recurse=False))
                yield PowerIteration(weights, vectors, partial(_iterate, part, chain[:index], weights))


def _iterate(norm: Any, earlier: list[nn.Module], weights: list[Tensor]) -> None:
    for parametrization in earlier:
        weights = [parametrization(*weights)]
    norm._power_method(norm._reshape_weight_to_matrix(*weights), 1)


class Operator(NamedTuple):
    """What torch declares about one of its operators."""

    name: str  # "add" for add.Tensor and add_.Scalar alike; one from outside ATen keeps its namespace
    defaults: dict[str, Any]  # every parameter, in order
    writes: tuple[str, ...]  # the parameters whose values it changes
    tags: frozenset[str]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}


# The beginnings of the names of operators that pool, resize or pad each image on its own.
SPATIAL = ("avg_pool", "max_pool", "adaptive_", "upsample_", "reflection_pad", "replication_pad")


def words(text: str) -> frozenset[str]:
    """For the long lists of operators."""
    return frozenset(text.split())


@cache
def _operator(function: Any) -> Operator:
    schema = getattr(function, "_schema", None)
    if schema is None:  # a higher-order operator, such as torch.cond
        return Operator(f"higher_order::{function.__name__}", {}, (), frozenset())
    tags = frozenset(tag.name for tag in function.tags)
    written = [item.name for item in schema.arguments if item.alias_info and item.alias_info.is_write]
    return Operator(
        schema.name.removeprefix("aten::").strip("_"),
        {item.name: item.default_value for item in schema.arguments},
        () if "inplace_view" in tags else tuple(written),
        tags,
    )


# Gets the operator, a function that runs it, and its arguments. Returns the operator's result.
OperatorObserver = Callable[[Operator, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


_random_operators = ContextVar("random_operators", default=0)


def random_operators_seen() -> int:
    """How many operators that may draw random numbers this thread has run under `observe_operators`."""
    return _random_operators.get()


class Observing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: OperatorObserver) -> None:
        super().__init__()
        self.observer = observer

    # The stack of modes belongs to the thread. The base class also saves and restores flags of the whole
    # process, which overlapping threads would leave set.
    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise Dynamo may give up for good on the code that it meets under this mode

    def dispatch(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator = _operator(function)
        if "nondeterministic_seeded" in operator.tags:
            _random_operators.set(_random_operators.get() + 1)
        return self.observer(operator, function, args, kwargs or {})


# In the class body, torch would wrap this method to hide it from Dynamo, which takes a second to import.
Observing.__torch_dispatch__ = Observing.dispatch  # type: ignore[assignment, method-assign]
with suppress(AttributeError):  # this hides it too, without the import
    _frames: Any = torch._C._dynamo.eval_frame
    _skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    _frames.set_code_exec_strategy(Observing.dispatch.__code__, _skip)


# Compiled code runs operation by operation, since fused kernels would hide their operations.
# "force_eager" will not do, since torch.cond loses its gradients under it.
_eager_backend = ProcessWide(lambda: torch.compiler.set_stance(force_backend="eager"))


@contextmanager
def observe_operators(observer: OperatorObserver) -> Iterator[None]:
    """Pass every tensor operation in the block through `observer`, also those of compiled code."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    may_compile = getattr(stance, "stance", None) == "default"
    with _eager_backend if may_compile else nullcontext(), Observing(observer):
        yield
