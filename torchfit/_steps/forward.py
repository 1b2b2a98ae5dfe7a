"""From a raw batch to the module's output: device, dtypes, autocast and the call itself."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchfit._private import CONV_BASE, NORM_BASE, write_count
from torchfit._steps.layout import STEP_TO_WRITE, TARGET_KEYS, Batch, Layout
from torchfit._tree import describe, map_leaves, map_tensors, tensors

AUTOCAST_DTYPES = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}


def as_tensors(tree: Any) -> Any:
    """`tree` with the NumPy arrays and the list of numbers that a generator may yield made tensors."""
    if tree is None or type(tree) is Tensor:
        return tree
    if isinstance(tree, list) and tree and isinstance(tree[0], numbers.Number):
        tree = np.asarray(tree)
    return map_leaves(_array_as_tensor, tree)


def _array_as_tensor(leaf: Any) -> Any:
    is_array = hasattr(leaf, "__array__") and not isinstance(leaf, Tensor)
    array = np.array(leaf, order="C") if is_array else None
    return torch.from_numpy(array) if array is not None and array.dtype.kind in "biufc" else leaf


def move(tree: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """`tree` on `device`, with its floats in `dtype` if one is given."""
    if type(tree) is Tensor:
        return _move_leaf(device, dtype, tree)
    return None if tree is None else map_leaves(partial(_move_leaf, device, dtype), tree)


def _move_leaf(device: torch.device, dtype: torch.dtype | None, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if leaf.dtype is dtype or not leaf.is_floating_point():
            dtype = None
        elif dtype is None and leaf.dtype is torch.float64 and device.type == "mps":
            dtype = torch.float32
        if dtype is None and leaf.device == device:
            return leaf
        return leaf.to(device, dtype, non_blocking=device.type == "cuda")
    if isinstance(leaf, PackedSequence):
        moved = leaf.to(device=device)  # type: ignore[call-arg]
        return moved._replace(data=_move_leaf(device, dtype, moved.data))
    # A graph batch moves in place, and the user's own must stay where it is.
    return copy.copy(leaf).to(device) if hasattr(leaf, "to") else leaf


def _with_copied_inputs(batch: Batch) -> Batch:
    return batch._replace(x=map_tensors(Tensor.clone, batch.x))


def _cast_integer_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].to(next(layer.parameters(), torch.empty(0)).dtype), *args[1:])


class Forward:
    """Calls one module on batches."""

    def __init__(
        self,
        module: nn.Module,
        layout: Layout,
        device: torch.device,
        *,
        call: Callable[..., Any] | None = None,
        precision: str = "float32",
        own_loss: bool = False,
        predicting: bool = False,
        needs_target: bool = False,
    ) -> None:
        self.module, self.layout, self.device = module, layout, device
        self.call = call or module
        self.own_loss, self.predicting, self.needs_target = own_loss, predicting, needs_target
        self.autocast_dtype = AUTOCAST_DTYPES.get(precision)
        floats = (one.dtype for one in (*module.parameters(), *module.buffers()) if one.is_floating_point())
        self.dtype = next(floats, torch.get_default_dtype())
        self.integer_layers: list[nn.Module] | None = None  # layers that integer inputs go straight into
        self.writes_inputs = False  # then it gets copies, since ready batches are the user's own tensors

    @property
    def is_fresh(self) -> bool:
        return self.integer_layers is None

    def read(self, raw: Any) -> Batch:
        """Split a raw batch. Its target stays where it is, so that labels are checked on the host."""
        x, y, weight, spread, key = self.layout.read(raw, own_loss=self.own_loss, predicting=self.predicting)
        if y is None and self.needs_target and isinstance(raw, Mapping):
            raise ValueError(
                f"The loss needs a target, but the batch {describe(raw)} has none of the keys "
                f"{', '.join(TARGET_KEYS)}. Rename its target. {STEP_TO_WRITE}"
            )
        x = move(as_tensors(x), self.device, self.dtype)
        if type(y) is PackedSequence and not self.own_loss:
            y = y.data  # in the order of a packed output's
        return Batch(x, as_tensors(y), as_tensors(weight), spread, key)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast_dtype) if self.autocast_dtype else nullcontext()

    def __call__(self, batch: Batch) -> Any:
        if self.integer_layers is None:
            self.layout.remember(batch)
            batch = _with_copied_inputs(batch)
            writes = [write_count(tensor) for tensor in tensors(batch.x)]
            output = self._first_call(batch)
            self.writes_inputs = None in writes or writes != [write_count(one) for one in tensors(batch.x)]
            return output
        if self.writes_inputs:
            batch = _with_copied_inputs(batch)
        if not self.integer_layers:
            return self._call(batch)
        with ExitStack() as hooks:
            for layer in self.integer_layers:
                hooks.enter_context(layer.register_forward_pre_hook(_cast_integer_input))
            return self._call(batch)

    def _call(self, batch: Batch) -> Any:
        if self.own_loss:
            batch = batch._replace(y=move(batch.y, self.device, self.dtype))
        elif batch.spread == "whole" and self.autocast_dtype is None:
            return self.call(batch.x)
        args, kwargs = self.layout.arguments(batch, with_target=self.own_loss)
        with self.autocast():
            output = self.call(*args, **kwargs)
        return map_tensors(self._widen, output) if self.autocast_dtype else output

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype is self.autocast_dtype else tensor

    def _first_call(self, batch: Batch) -> Any:
        """Call the module as it is. If that fails on integer inputs, find the layers that need floats."""
        is_opaque = not isinstance(batch.x, Tensor) and batch.spread == "whole"
        self.integer_layers = []
        try:
            return self._call(batch)
        except (TypeError, AttributeError) as error:
            if not is_opaque:
                raise
            raise TypeError(
                f"`forward({', '.join(self.layout.names)})` failed on the input {describe(batch.x)}, which "
                f"it got as one argument: {error}\nIf it was meant to get the parts, name or order them as "
                f"its parameters are. {STEP_TO_WRITE}"
            ) from error
        except RuntimeError as error:
            if getattr(batch.x, "ndim", 0) == 1 and "shapes cannot be multiplied" in str(error):
                raise ValueError(
                    f"`x` has one number per row, but the module wants a column of them: {error}. "
                    "Pass x[:, None], or frame[['column']]."
                ) from error
            if all(tensor.is_floating_point() for tensor in tensors(batch.x)):
                raise
        found = self.integer_layers

        def note_and_cast(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if not args or args[0].is_floating_point() or args[0].is_complex():
                return None
            found.append(layer)
            return _cast_integer_input(layer, args)

        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, (nn.Linear, CONV_BASE, NORM_BASE, nn.LayerNorm)):
                    hooks.enter_context(layer.register_forward_pre_hook(note_and_cast))
            return self._call(batch)
