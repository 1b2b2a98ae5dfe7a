"""Adam, AdamW and SGD through torch's fused kernels, without the Python of `optimizer.step`.

The kernels work on the optimizer's own state in its stock format, so any step may be a stock one instead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, AdamW, Optimizer

from torchfit._base.devices import abilities, send
from torchfit._base.shards import is_shard, own_part
from torchfit._fast.torch_internals import fused_kernel, has_step_hooks

_DENORMAL, _EPSILON_HIDING_DENORMALS = 5e-324, 1e-10
_NO_STATE: dict[str, Any] = {}


def obstacle(module: nn.Module, optimizer: Optimizer) -> str | None:
    """Why the kernels cannot stand in for `optimizer.step`, or None."""
    if any(isinstance(one, (nn.Embedding, nn.EmbeddingBag)) and one.sparse for one in module.modules()):
        return "an embedding has sparse gradients"
    if type(optimizer) not in (Adam, AdamW, SGD):
        return f"{type(optimizer).__name__} is not torch's Adam, AdamW or SGD"
    if not all(_kernels().values()):
        return "this torch has no fused kernels"
    if is_customised(optimizer):
        return "the optimizer has step hooks or a replaced step"
    for group in optimizer.param_groups:
        if group.get("capturable") or group.get("differentiable"):
            return "the optimizer is capturable or differentiable"
        if any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ()))):
            return "a setting of the optimizer is a tensor"
        if not all(nn.parameter.is_lazy(p) or not p.requires_grad or _is_plain(p) for p in group["params"]):
            return "no kernel takes a parameter's device, dtype or layout"
    return None


def _kernels() -> dict[str, Any]:
    return {"adam": fused_kernel("adam"), "adamw": fused_kernel("adamw"), "sgd": fused_kernel("sgd")}


def is_customised(optimizer: Optimizer) -> bool:
    step = vars(optimizer).get("step")
    # A scheduler wraps the class's own step, only to note that it was called.
    replaced = step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step
    return replaced or has_step_hooks(optimizer)


def _is_plain(parameter: Tensor) -> bool:
    parameter = own_part(parameter)
    return (
        type(parameter) in (nn.Parameter, Tensor)
        and parameter.layout is torch.strided
        and parameter.dtype in abilities(parameter.device).fused_dtypes
        and (
            parameter.is_contiguous()
            or parameter.is_contiguous(memory_format=torch.channels_last)
            or parameter.is_contiguous(memory_format=torch.channels_last_3d)
        )
    )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """The kernels walk raw memory, so the tensors of one parameter must agree on all of this."""
    tensor = own_part(tensor)
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.layout, tensor.device, tensor.dtype, tensor.shape, strides


def _moment_names(group: dict[str, Any]) -> tuple[str, ...]:
    if "betas" in group:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")
    return ("momentum_buffer",) if group["momentum"] else ()


class _Call(NamedTuple):
    """The arguments of one kernel call: the parameters of one group that share a device and a dtype."""

    group: int
    parameters: list[Tensor]
    weights: list[Tensor]  # the same, detached
    moments: list[list[Tensor]]
    counts: Any = None  # Adam's step counts in one tensor, of which the state holds views
    kernel_counts: Any = None  # the same on the parameters' device
    steps: Any = None  # views of those
    state_steps: Any = None  # the views that the state holds
    mirrored: Any = None  # what `kernel_counts` holds, known without asking the device


class FusedStep:
    """Keeps the kernels' argument lists for as long as parameters, gradients and state stay as they were."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._kernels = _kernels()
        self._one = torch.ones((), dtype=torch.float32, device="cpu")
        self._calls: list[_Call] = []
        self._seen: list[Any] | None = None
        self._moments: list[tuple[str, ...]] = []
        self._is_ready = self._has_shards = False

    def __call__(self, as_before: bool = False) -> bool:
        """Update the weights, or return False if this step needs `optimizer.step`."""
        if not (as_before and self._is_ready and self._moments == self._moment_names()):
            self._moments = self._moment_names()  # a schedule may switch momentum on
            self._is_ready = not is_customised(self._optimizer) and (
                self._fingerprint() == self._seen or self._prepare()
            )
        if not self._is_ready:
            return False
        for call in self._calls:
            group = self._optimizer.param_groups[call.group]
            gradients = [parameter.grad for parameter in call.parameters]
            if self._has_shards:
                gradients = list(map(own_part, gradients))
            if call.counts is None:
                self._sgd(call, gradients, group)
            elif group["eps"] >= _EPSILON_HIDING_DENORMALS and torch.get_num_threads() == 1:
                self._adam_without_denormals(call, gradients, group)
            else:
                self._adam(call, gradients, group)
            increment_version(call.weights)  # the kernels do not, and caches of weights rely on it
        return True

    def _adam_without_denormals(self, call: _Call, gradients: list[Any], group: dict[str, Any]) -> None:
        """The moments of idle weights decay below 1e-38, which is slow. The switch is per thread."""
        was_flushing = _DENORMAL + _DENORMAL == 0
        torch.set_flush_denormal(True)
        try:
            self._adam(call, gradients, group)
        finally:
            torch.set_flush_denormal(was_flushing)

    def _adam(self, call: _Call, gradients: list[Any], group: dict[str, Any]) -> None:
        call.counts.add_(self._one)
        if call.kernel_counts is not call.counts:
            self._count_on_device(call)
        self._kernels["adamw" if group["decoupled_weight_decay"] else "adam"](
            call.weights,
            gradients,
            *call.moments,
            call.steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )

    def _count_on_device(self, call: _Call) -> None:
        if abilities(call.kernel_counts.device).uploads_without_waiting:
            call.kernel_counts.copy_(call.counts, non_blocking=True)
        elif call.mirrored.add_(self._one).equal(call.counts):
            call.kernel_counts.add_(1)
        else:  # a stock step has run in between
            call.kernel_counts.copy_(call.mirrored.copy_(call.counts))

    def _sgd(self, call: _Call, gradients: list[Any], group: dict[str, Any]) -> None:
        self._kernels["sgd"](
            call.weights,
            gradients,
            call.moments[0],
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=False,
        )

    def _moment_names(self) -> list[tuple[str, ...]]:
        return list(map(_moment_names, self._optimizer.param_groups))

    def _fingerprint(self) -> list[Any]:
        """What the kernels' arguments depend on. No id is reused, since `_calls` keeps the objects alive."""
        state = self._optimizer.state
        seen: list[Any] = [self._moments]
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    seen += (
                        (own_part(parameter) if self._has_shards else parameter).data_ptr(),
                        gradient.stride(),
                        *map(id, state.get(parameter, _NO_STATE).values()),
                    )
        return seen

    def _prepare(self) -> bool:
        self._calls, self._seen = [], None
        alike: dict[tuple[int, torch.device, torch.dtype], list[Tensor]] = {}
        for index, group in enumerate(self._optimizer.param_groups):
            names = _moment_names(group)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self._optimizer.state.get(parameter, _NO_STATE)
                # The stock step creates missing state, and copes with any layout.
                if not _is_plain(parameter) or any(state.get(name) is None for name in names):
                    return False
                layout = _layout(parameter)
                if any(
                    _layout(tensor) != layout for tensor in (parameter.grad, *map(state.__getitem__, names))
                ):
                    return False
                alike.setdefault((index, parameter.device, parameter.dtype), []).append(parameter)
        self._calls = [self._call(index, parameters) for (index, _, _), parameters in alike.items()]
        self._has_shards = any(is_shard(one) for parameters in alike.values() for one in parameters)
        self._seen = self._fingerprint()
        return True

    def _call(self, index: int, parameters: list[Tensor]) -> _Call:
        group, state = self._optimizer.param_groups[index], self._optimizer.state
        weights = [own_part(parameter).detach() for parameter in parameters]
        moments = [
            [own_part(state[parameter][name]) for parameter in parameters] for name in _moment_names(group)
        ]
        if "betas" not in group:
            return _Call(index, parameters, weights, moments or [[]])
        counts = torch.stack([state[parameter]["step"] for parameter in parameters])
        views = counts.unbind()
        for parameter, view in zip(parameters, views, strict=True):
            state[parameter]["step"] = view
        kernel_counts = send(counts, weights[0].device, torch.float32)
        moments += [[]] * (3 - len(moments))
        return _Call(
            index,
            parameters,
            weights,
            moments,
            counts,
            kernel_counts,
            kernel_counts.unbind(),
            views,
            counts.clone(),
        )
