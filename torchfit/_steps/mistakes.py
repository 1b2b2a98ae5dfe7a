"""Common mistakes in a module or its data, told with their fix in place of torch's own words."""

from __future__ import annotations

import numbers
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.devices import is_device_mismatch
from torchfit._base.output_format import Scale
from torchfit._base.torch_internals import CONV_BASE
from torchfit._base.tree import describe
from torchfit._steps.batches import STEP_TO_WRITE, Batch, BatchReader
from torchfit.errors import warn
from torchfit.losses._criterion import Criterion

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def explain_layer(error: Exception, module: nn.Module) -> None:
    """Raise a clearer error if `error` came from a layer of `module` that got an input that cannot fit."""
    if "does not require grad" in str(error) and not torch.is_grad_enabled():
        raise RuntimeError(
            "`forward` takes a derivative, but evaluation and prediction run without gradients. Put its body "
            f"under `with torch.enable_grad():`. (torch: {error})"
        ) from error
    if isinstance(error, NotImplementedError) and type(module).forward is nn.Module.forward:
        raise NotImplementedError(
            f"The module, a {type(module).__name__}, has no `forward`. To evaluate or predict, write "
            "`test_step` or `predict_step`. To use or export one of its networks, wrap that alone, as in "
            "torchfit.Model(model.module.generator)."
        ) from error
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_name != "forward" or frame.f_globals.get("__package__") != "torch.nn.modules":
            continue
        local = frame.f_locals  # a recurrent layer reshapes `input`, and keeps what it got as `orig_input`
        layer, given = local.get("self"), local.get("orig_input", local.get("input"))
        name = next((name for name, part in module.named_modules() if part is layer), None)
        if name is not None and (fix := _fix(error, layer, given)):
            where = f"The layer {name!r}, {layer}," if name else f"The module {layer}"
            raise type(error)(f"{where} got {describe(given)}. {fix} (torch: {error})") from error
        return


def table_rows(layer: Any) -> int:
    """The number of ids that an embedding knows. Reading a parametrized weight may have effects."""
    return layer.num_embeddings if nn.utils.parametrize.is_parametrized(layer) else len(layer.weight)


def unknown_id(layer: Any, low: int, high: int) -> str | None:
    """The fix, if ids from `low` to `high` do not all lie in an embedding's table."""
    if low >= 0 and high < table_rows(layer):
        return None
    return (
        f"It holds the id {low if low < 0 else high}, but the layer knows 0 to {table_rows(layer) - 1}. "
        "Number the ids from 0, and make `num_embeddings` the largest id plus 1."
    )


def explain_devices(error: RuntimeError) -> None:
    """Raise a clearer error if the user's code has used a CPU tensor beside the accelerator's."""
    if not is_device_mismatch(error) or is_device_mismatch(error.__cause__ or Exception()):
        return
    raise RuntimeError(
        "A tensor is not on the model's device. Only the batch and the parameters and buffers of modules are "
        "moved. In `forward` or a loss, make a new tensor with `device=x.device`, keep a constant with "
        f"`self.register_buffer`, and hold layers in nn.ModuleList. (torch: {error})"
    ) from error


def _fix(error: Exception, layer: Any, x: Any) -> str | None:
    if isinstance(x, tuple) and isinstance(error, TypeError) and isinstance(layer, nn.Linear):
        return (
            "A recurrent or attention layer returns a tuple, so it cannot stand in nn.Sequential. Write a "
            "`forward` that picks from it, as in `steps, _ = self.lstm(x)` and `self.head(steps[:, -1])`."
        )
    if not isinstance(x, Tensor) or not x.ndim:
        return None
    if isinstance(layer, EMBEDDINGS) and x.is_cpu and x.numel() and not x.is_floating_point():
        return unknown_id(layer, *map(int, x.long().aminmax()))
    if isinstance(layer, nn.Linear) and x.shape[-1] != layer.in_features:
        need = f"It needs {layer.in_features} on the last axis"
        if x.ndim == 1:
            return f"{need}. Pass a single feature as x[:, None] or frame[['column']], one sample as x[None]."
        if x.shape[1:].numel() == layer.in_features:
            return f"{need}. Put nn.Flatten() before it."
        return f"{need}. Change the data or `in_features`, or let nn.LazyLinear find the width."
    if isinstance(layer, nn.RNNBase) and x.shape[-1] != layer.input_size:
        fix = "Pass x[..., None]" if layer.input_size == 1 else "Change the data or `input_size`"
        return f"It needs {layer.input_size} on the last axis, after the rows and the steps. {fix}."
    if isinstance(layer, CONV_BASE):
        need = f"It needs the rows on axis 0 and {layer.in_channels} on axis 1, the channels"
        missing = len(layer.kernel_size) + 2 - x.ndim
        if missing == 1 and len(x) != layer.in_channels:
            return f"{need}. Add the axis that is missing, as in x[:, None]."
        if not missing and x.shape[1] != layer.in_channels == x.shape[-1]:
            return f"{need}, which Keras puts last. Pass np.moveaxis(x, -1, 1), or x.movedim(-1, 1)."
        if not missing and x.shape[1] != layer.in_channels:
            return f"{need}. Change the data or `in_channels`."
    return None


def explain_arguments(error: BaseException, reader: BatchReader, batch: Batch) -> None:
    """Raise a clearer error if `error` may come from how the first batch was handed to `forward`."""
    call = f"`forward({', '.join(reader.names)})`"
    if batch.passing == "positional" and batch.y is not None:
        note = f"{call} got {describe(batch.x)}, beside the target {describe(batch.y)}, which must come last."
        vars(error).setdefault("__notes__", []).append(note)  # add_note needs Python 3.11
    if batch.passing != "whole" or not isinstance(error, (TypeError, AttributeError)):
        return
    if isinstance(batch.x, Mapping) and reader.required > 1 and "required positional" in str(error):
        missing = [name for name in reader.names if name in reader.required_names - batch.x.keys()]
        raise TypeError(
            f"{call} needs the keys {missing}, but the input is {describe(batch.x)}. Name them as its "
            f"parameters are. {STEP_TO_WRITE}"
        ) from error
    if not isinstance(batch.x, Tensor):
        raise TypeError(
            f"{call} failed on the input {describe(batch.x)}, which it got as one argument: {error}\n"
            f"If it was meant to get the parts, name or order them as its parameters are. {STEP_TO_WRITE}"
        ) from error
    if reader.required > 1 and "required positional" in str(error):
        columns = ", ".join(f"frame[{name!r}]" for name in reader.names[: reader.required])
        raise TypeError(
            f"{call} takes {reader.required} inputs, but `x` is one array, here {describe(batch.x)}. "
            f"Pass a list with an array for each input, as in [{columns}], or a dict by name."
        ) from error


def unclear_weights(reader: BatchReader, batch: Batch, failure: str = "") -> ValueError:
    first, second = reader.names[:2]
    return ValueError(
        f"The batch {describe((*batch.x, batch.y))} could be ({first}, {second}, target), since `forward` "
        f"has an optional {second!r}, or ({first}, target, sample_weight). Say which by yielding the inputs "
        f"in a dict: ({{{first!r}: ..., {second!r}: ...}}, target), or ({{{first!r}: ...}}, target, "
        f"weight).{failure}"
    )


@contextmanager
def explaining_samples(raw: Any) -> Iterator[None]:
    """Raise a clearer error if a batch that fails looks like one sample."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        target = raw[-1] if type(raw) in (tuple, list) and len(raw) > 1 else None
        if isinstance(target, numbers.Number) or getattr(target, "ndim", None) == 0:
            raise ValueError(
                f"The batch {describe(raw)} has a lone number as its target, so it looks like one sample. "
                "A list of tuples or a generator must hold batches: pass DataLoader(samples, batch_size=32)."
            ) from error
        raise


def check_loss(criterion: Criterion, traced: Scale | None, output: Any, has_warned: bool) -> bool:
    """Refuse an output that a torch loss cannot be meant to read. Returns whether it has given a warning."""
    name = type(criterion.module).__name__
    # A subclass with a `forward` of its own may do anything to the output first.
    reads = criterion.expects if criterion.format.encoding and isinstance(output, Tensor) else None
    if reads == "probabilities" and ((output < 0) | (output > 1)).any():
        raise ValueError(
            f"{name} needs probabilities, but the module returns values outside [0, 1]. End it in a sigmoid, "
            "or use 'binary_crossentropy', which suits logits too."
        )
    if reads == "log_probabilities" and traced != reads and _exceeds_one(output):
        raise ValueError(
            f"{name} needs log-probabilities, but the module returns {traced or 'logits'}. End it in a "
            "log-softmax, or use a Keras loss name, which suits any ending."
        )
    by_label = getattr(criterion.module, "pos_weight", None) if reads else None
    if (
        isinstance(by_label, Tensor)
        and output.ndim > 2
        and by_label.shape == output.shape[1:2] != output.shape[-1:]
        and len(by_label) > 1
    ):
        raise ValueError(
            f"torch spreads `pos_weight` along the last axis, but the output {describe(output)} has its "
            f"{len(by_label)} labels on axis 1. Give it the shape "
            f"{[len(by_label), *[1] * (output.ndim - 2)]}."
        )
    is_applied_twice = criterion.expects == "logits" and traced == "probabilities"
    if is_applied_twice and not has_warned:
        warn(
            "The loss expects logits, but the module ends in a softmax or sigmoid, so it is applied "
            "twice. Remove that layer, or use a Keras loss name, which suits both."
        )
    return is_applied_twice


def _exceeds_one(logs: Tensor) -> bool:
    """Whether `logs`, read as log-probabilities, add up to more than 1 wherever the classes lie."""
    logs = logs.detach().float()
    axes = (1, -1) if logs.ndim > 1 else ()
    return bool((logs > 1e-3).any()) or (bool(axes) and all((logs.logsumexp(a) > 0.05).any() for a in axes))
