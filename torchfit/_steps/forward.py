"""From a raw batch to the module's output: device, dtypes, autocast and the call itself."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from torchfit._base.contracts import TARGET_KEYS, Nested, RawBatch
from torchfit._base.devices import is_host, is_out_of_memory, send
from torchfit._base.late_checks import refuse_any
from torchfit._base.torch_internals import CONV_BASE, NORM_BASE, write_count
from torchfit._base.tree import describe, map_leaves, map_tensors, tensors
from torchfit._base.undo import preserved, saved_random_state, saved_statistics
from torchfit._reading import hugging_face
from torchfit._reading.outputs import fits, without_own_loss
from torchfit._reading.scales import trace_scales
from torchfit._steps.batches import STEP_TO_WRITE, Batch, BatchReader
from torchfit._steps.guards import Guards
from torchfit._steps.mistakes import EMBEDDINGS, explain_arguments, explain_layer, unclear_weights
from torchfit._steps.time_axis import check_time_axis, sequence_layers, time_first_inputs
from torchfit.errors import warn

AUTOCAST_DTYPES = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}
_NORMS = (NORM_BASE, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_FLOAT_LAYERS = (nn.Linear, CONV_BASE, nn.RNNBase, nn.RNNCellBase, *_NORMS)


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
    if type(tree) is Tensor and tree.device == device and (dtype is None or tree.dtype is dtype):
        return tree
    return None if tree is None else map_leaves(partial(_move_leaf, device, dtype), tree)


def move_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> tuple[Any, Any]:
    """Move the arguments of `model(x, ...)`, unless one of them is on `device` already.

    A caller who has placed some may have left others on the host on purpose, such as sequence lengths.
    After the first argument only tensors move, since `forward` may keep a state in any other object.
    """
    given = tensors((args, kwargs))
    if any(tensor.device == device for tensor in given) or (is_host(device) and not given):
        return args, kwargs

    def moved(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(moved, value))
        return move(value, device) if isinstance(value, (Tensor, PackedSequence)) else value

    return (*move(args[:1], device), *moved(args[1:])), {name: moved(one) for name, one in kwargs.items()}


def _move_leaf(device: torch.device, dtype: torch.dtype | None, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if leaf.dtype is dtype or not leaf.is_floating_point():
            dtype = None
        return leaf if dtype is None and leaf.device == device else send(leaf, device, dtype)
    if isinstance(leaf, PackedSequence):  # its `batch_sizes` stay on the host
        data, *orders = move((leaf.data, leaf.sorted_indices, leaf.unsorted_indices), device, dtype)
        return PackedSequence(data, leaf.batch_sizes, *orders)
    if not hasattr(leaf, "to"):
        return leaf
    # A graph batch moves in place, and the user's own must stay where it is.
    if hasattr(leaf, "stores") and hasattr(leaf, "apply") and not is_host(device):
        return copy.copy(leaf).apply(partial(_move_leaf, device, None))
    return copy.copy(leaf).to(device)


def _as_ids(layer: Any, ids: Tensor) -> Tensor:
    if ids.is_floating_point():
        if layer.num_embeddings > 2 / torch.finfo(ids.dtype).eps:
            raise ValueError(f"{layer} has more ids than {ids.dtype} tells apart. Pass them as integers.")
        message = (
            f"{type(layer).__name__}({layer.num_embeddings}, {layer.embedding_dim}) needs whole numbers as "
            "ids, but got {:g}. Do not scale ids, and give continuous features to nn.Linear."
        )
        refuse_any(ids.frac() != 0, ids, message)
    return ids.long()


def _undone_on_error(module: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """A failed attempt must leave no trace, or a resumed run, which repeats it, would differ."""
    return preserved(saved_statistics(module), saved_random_state(device), only_on_error=True)


class _CallAgain(Exception):
    """The first call has shown that the module must be called in another way. Its effects are undone."""


class Forward:
    """Calls one module on batches."""

    def __init__(
        self,
        module: nn.Module,
        reader: BatchReader,
        device: torch.device,
        *,
        call: Callable[..., Any] | None = None,
        precision: str = "float32",
        own_loss: bool = False,
        predicting: bool = False,
        needs_target: bool = False,
        keeps_precision: bool = False,
    ) -> None:
        self.module, self.reader, self.device = module, reader, device
        self.call = module if call is None else call
        self.own_loss, self.predicting, self.needs_target = own_loss, predicting, needs_target
        self.autocast_dtype = AUTOCAST_DTYPES.get(precision)
        weights = chain(module.parameters(), module.buffers())
        self.dtype = next(
            (one.dtype for one in weights if one.is_floating_point()), torch.get_default_dtype()
        )
        # A module in half precision gets float32 inputs if it can. Values such as times would be rounded.
        self._input_dtype = torch.float32 if keeps_precision and self.dtype.itemsize < 4 else self.dtype
        self._widens_ending = False
        self.is_fresh = True  # until the first call has settled `integer_layers` and `writes_inputs`
        self.integer_layers: list[
            nn.Module
        ] = []  # the layers whose input is cast: integers to floats, or floats to ids
        self.writes_inputs = False  # then the module gets copies, since a ready batch is the user's own data
        self.passes_target = own_loss
        self.stacks_rows = False  # whether axis 0 of each input is known to hold rows that are independent
        self._may_be_weighted = False  # the first batch could also be read as (x, y, sample_weight)
        self._were_cast: set[nn.Module] = set()

    def read(self, raw: RawBatch) -> Batch:
        """Split a raw batch. Its target stays where it is, so that labels are checked on the host."""
        x, y, weight, *_ = batch = self.reader.split(raw, self.own_loss, self.predicting)
        if self.is_fresh and not self.predicting and type(x) is tuple:
            parts = batch._replace(x=as_tensors(x), y=as_tensors(y))
            self._may_be_weighted = self.reader.may_end_in_weights(raw, parts)
        moved = move(x if type(x) is Tensor else as_tensors(x), self.device, self._input_dtype)
        if moved is x and weight is None and (type(y) is Tensor or self.predicting):
            return batch
        if y is None and self.needs_target and isinstance(raw, Mapping):
            raise ValueError(
                f"The loss needs a target, but the batch {describe(raw)} has none of the keys "
                f"{', '.join(TARGET_KEYS)}. Rename its target. {STEP_TO_WRITE}"
            )
        if type(y) is PackedSequence and not self.own_loss:
            y = y.data  # in the order of a packed output's
        return Batch(moved, as_tensors(y), as_tensors(weight), *batch[3:])

    def __call__(self, batch: Batch) -> Nested:
        if self.is_fresh:
            return self._first_call(batch)
        if self.writes_inputs:
            batch = self._copied(batch)
        target = move(as_tensors(batch.y), self.device, self.dtype) if self.passes_target else None
        args, kwargs = self.reader.arguments(batch, target)
        if self.reader.takes_mode:
            kwargs = {**kwargs, "training": self.module.training}
        try:
            if not (self.integer_layers or self.autocast_dtype or self.passes_target):
                return self.call(*args, **kwargs)
            with ExitStack() as stack:
                for layer in self.integer_layers:
                    stack.enter_context(layer.register_forward_pre_hook(self._cast_input, prepend=True))
                if self.autocast_dtype:
                    stack.enter_context(torch.autocast(self.device.type, self.autocast_dtype))
                if self._widens_ending:
                    stack.enter_context(WideEndings())
                # Compiled code does not notice new hooks.
                output = (self.module if self.integer_layers else self.call)(*args, **kwargs)
        except Exception as error:
            explain_layer(error, self.module)
            raise
        if self.passes_target and not self.own_loss:
            output = without_own_loss(output)
        return self.widened(output) if self.autocast_dtype else output

    def outside_autocast(self) -> AbstractContextManager[Any]:
        """The user's own step runs under autocast, but the losses and updates that it calls must not."""
        return torch.autocast(self.device.type, enabled=False) if self.autocast_dtype else nullcontext()

    def widened(self, output: Any) -> Any:
        return map_tensors(self._widen, output) if self.autocast_dtype else output

    def guarded(self, function: Callable[[Batch], Any], *, is_probe: bool = False) -> Callable[[Batch], Any]:
        """Add the guards to a call of the module outside a step. A step has its own."""
        guards = Guards(lambda: [self.module], self.device, is_jitted=self.call is not self.module)
        return guards.around(function, is_probe=is_probe)

    def _widen(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype is self.autocast_dtype else tensor

    def _copied(self, batch: Batch) -> Batch:
        y = map_tensors(Tensor.clone, batch.y) if self.passes_target else batch.y
        return Batch(map_tensors(Tensor.clone, batch.x), y, *batch[2:])

    def _cast_input(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Floats for a layer that computes with its input, and ids for one that looks it up."""
        if not args or not isinstance(x := args[0], Tensor):
            return None
        if isinstance(layer, EMBEDDINGS):
            cast = x if x.dtype is torch.int32 else _as_ids(layer, x)
        else:
            cast = x if x.is_floating_point() or x.is_complex() else x.to(self.dtype)
        if cast.dtype is not x.dtype:
            self._were_cast.add(layer)
        return (cast, *args[1:])

    def _first_call(self, batch: Batch) -> Any:
        """Settle how the module is called, and refuse a call that cannot be meant."""
        watched = sequence_layers(self.module) if self.stacks_rows and tensors(batch.x) else {}
        # Compiled code would keep the hooks that watch those layers.
        call, self.call = self.call, self.module if watched else self.call
        try:
            with time_first_inputs(watched) as seen:
                output = self.guarded(self._call_mixed if self.autocast_dtype else self._settling_call)(batch)
            if seen:
                check_time_axis(
                    self.module, seen, batch[:2], lambda xy: self(batch._replace(x=xy[0], y=xy[1]))
                )
            if self._may_be_weighted and fits(output, batch.x[1]):
                raise unclear_weights(self.reader, batch)
        except BaseException:
            self.is_fresh = True
            raise
        finally:
            self.call = call
        self.reader.remember(batch)  # only now, since `summary` must still work after a failure
        return output

    def _settling_call(self, batch: Batch) -> Any:
        return self._call_with_labels(batch) if self._wants_labels(batch) else self._call_casting(batch)

    def _call_mixed(self, batch: Batch) -> Any:
        """Under mixed precision. A module that turns out to end in probabilities is called again."""
        with suppress(_CallAgain), _undone_on_error(self.module, self.device):
            with trace_scales() as trace:
                output = self._settling_call(batch)
            if self._widens_ending or "probabilities" not in map(trace.scale_of, tensors(output)):
                return output
            raise _CallAgain
        self._widens_ending = True
        return self._settling_call(batch)

    def _wants_labels(self, batch: Batch) -> bool:
        """Whether `forward` needs the target although a compiled loss scores its output."""
        if self.own_loss or batch.y is None:
            return False
        reader, key = self.reader, batch.target_key
        accepts = "labels" in reader.names or (reader.any_keyword and batch.passing == "keywords")
        if accepts and hugging_face.is_encoder_decoder(self.module):
            return True
        is_named = key in reader.names and batch.passing == "keywords" and not self.predicting
        # Hugging Face's other models use the labels for their own loss alone.
        return is_named and not hugging_face.has_stock_forward(self.module)

    def _call_with_labels(self, batch: Batch) -> Any:
        """Pass the labels. If they are optional and make the module fail or return only a loss, do not."""
        is_optional = batch.target_key not in self.reader.required_names
        self.passes_target = True
        try:
            with _undone_on_error(self.module, self.device):
                output = self._call_casting(batch)
                if is_optional and all(tensor.ndim == 0 for tensor in tensors(output)):
                    raise _CallAgain
                return output
        except _CallAgain:
            pass
        except (RuntimeError, ValueError):
            wraps = hugging_face.holds_model(self.module) and not hugging_face.is_encoder_decoder(self.module)
            if not (is_optional and wraps):
                raise
        self.passes_target = False
        return self._call_casting(batch)

    def _call_casting(self, batch: Batch) -> Any:
        """Call the module as it is. If that fails, find the layers that need their input cast."""
        if self._input_dtype is not self.dtype:
            with suppress(RuntimeError, ValueError), _undone_on_error(self.module, self.device):
                return self._attempt(batch, [])
            self._input_dtype = self.dtype
        batch = batch._replace(x=move(batch.x, self.device, self.dtype))
        try:
            with _undone_on_error(self.module, self.device) if self.module.training else nullcontext():
                return self._attempt(batch, [])
        except (RuntimeError, ValueError) as error:
            has_integers = not all(tensor.is_floating_point() for tensor in tensors(batch.x))
            kinds = (*EMBEDDINGS, *_FLOAT_LAYERS) if has_integers else EMBEDDINGS
            layers: list[nn.Module] = [layer for layer in self.module.modules() if isinstance(layer, kinds)]
            if not layers or is_out_of_memory(error):
                raise
        output = self._attempt(batch, layers)
        if self.call is not self.module:
            warn(
                f"`jit_compile` is left out, since the input {describe(batch.x)} must be cast inside the "
                "module. Pass floats to a Linear or Conv layer, and int64 ids to an Embedding."
            )
        return output

    def _attempt(self, batch: Batch, layers: list[nn.Module]) -> Any:
        batch = self._copied(batch)
        given = tensors(batch[:2] if self.passes_target else batch.x)
        writes = list(map(write_count, given))
        self.is_fresh, self.integer_layers = False, layers
        try:
            output = self(batch)
        except BaseException as error:
            self.is_fresh = True
            if self._may_be_weighted and isinstance(error, Exception):
                raise unclear_weights(
                    self.reader, batch, f" Read as the first, it failed: {error}"
                ) from error
            explain_arguments(error, self.reader, batch)
            raise
        self.integer_layers = [layer for layer in layers if layer in self._were_cast]
        self.writes_inputs = None in writes or writes != list(map(write_count, given))
        return output


_ENDINGS = {
    torch.sigmoid,
    Tensor.sigmoid,
    F.sigmoid,
    torch.special.expit,
    torch.softmax,
    Tensor.softmax,
    F.softmax,
}


class WideEndings(TorchFunctionMode):
    """Under mixed precision, computes a sigmoid or softmax in float32.

    In bfloat16 the sigmoid of 7 is exactly 1. A confident mistake would then have no gradient.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _ENDINGS and args and args[0].itemsize < 4:
            args = (args[0].float(), *args[1:])
        return function(*args, **(kwargs or {}))
