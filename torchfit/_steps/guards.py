"""Protects a step from the accelerator's kernels that would crash or refuse to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchfit._base.devices import is_host
from torchfit._base.late_checks import check_later
from torchfit._base.torch_internals import is_compiled, is_transformed
from torchfit._steps.mistakes import EMBEDDINGS, explain_devices, table_rows, unknown_id

_A = TypeVar("_A")
_T = TypeVar("_T")


def _stock(modules: Sequence[nn.Module], *kinds: type[nn.Module]) -> dict[Any, str]:
    """The layers of these kinds, with their names. One with a `forward` of its own may take other inputs."""
    if not modules:
        return {}
    forwards = [kind.forward for kind in kinds]
    named = (pair for module in modules for pair in module.named_modules())
    return {
        layer: name for name, layer in named if isinstance(layer, kinds) and type(layer).forward in forwards
    }


class Guards:
    """Hooks that are in place for the length of one call, so that they reach no copy or file of the module.

    An id beyond an Embedding would kill a CUDA process. So the layer gets its ids clamped, and their
    extremes are checked on the host. cuDNN has no backward pass through a recurrent layer in eval mode. So
    such a layer runs in train mode without dropout, which computes the same.
    """

    def __init__(
        self, modules: Callable[[], Sequence[nn.Module]], device: torch.device, *, is_jitted: bool
    ) -> None:
        self.is_needed = not is_host(device)
        guarded = modules() if self.is_needed else []
        # Compiled code would keep the hooks that it met first.
        self.lookups = {} if is_jitted or any(map(is_compiled, guarded)) else _stock(guarded, *EMBEDDINGS)
        self.recurrent = _stock(guarded, nn.LSTM, nn.GRU, nn.RNN)
        # The dropout rates to give back to the recurrent layers that are running now.
        self._dropouts: dict[Any, float] = {}

    def around(self, function: Callable[[_A], _T], *, is_probe: bool = False) -> Callable[[_A], _T]:
        """`function` under the guards. A probe's ids are only clamped, since the pass itself checks them."""
        return partial(self._run, function, is_probe) if self.is_needed else function

    def _run(self, function: Callable[[_A], _T], is_probe: bool, batch: _A) -> _T:
        with ExitStack() as hooks:
            for layer in self.lookups:
                clamp = partial(self._clamp_ids, is_probe)
                hooks.enter_context(layer.register_forward_pre_hook(clamp, with_kwargs=True))
            for layer in self.recurrent:
                hooks.enter_context(layer.register_forward_pre_hook(self._allow_backward))
                hooks.enter_context(layer.register_forward_hook(self._back_to_eval, always_call=True))
            try:
                return function(batch)
            except RuntimeError as error:
                explain_devices(error)
                raise

    def _clamp_ids(self, is_probe: bool, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ids: Any = args[0] if args else kwargs.get("input")
        is_plain = type(ids) is Tensor and not (ids.is_cpu or ids.is_nested or is_transformed(ids))
        if not is_plain or ids.dtype not in (torch.int64, torch.int32):
            return None
        if ids.numel() and not is_probe:
            check_later(partial(_check_ids, self.lookups.get(layer, ""), layer), *ids.aminmax())
        ids = ids.clamp(0, table_rows(layer) - 1)
        return ((ids, *args[1:]), kwargs) if args else (args, kwargs | {"input": ids})

    def _allow_backward(self, layer: Any, args: Any) -> None:
        if not layer.training and torch.is_grad_enabled():
            self._dropouts[layer] = layer.dropout
            layer.training, layer.dropout = True, 0.0

    def _back_to_eval(self, layer: Any, args: Any, output: Any) -> None:
        if layer in self._dropouts:
            layer.training, layer.dropout = False, self._dropouts.pop(layer)


def _check_ids(name: str, layer: Any, low: int, high: int) -> None:
    if fix := unknown_id(layer, low, high):
        raise IndexError(f"The layer {name!r}, {layer}, got a wrong input. {fix}")
