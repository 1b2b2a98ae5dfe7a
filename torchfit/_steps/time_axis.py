"""Refuses a recurrent or attention layer that would take the rows of a batch for time steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.modes import eval_mode
from torchfit._base.tree import describe, map_tensors, tensors
from torchfit._base.undo import no_trace, preserved, saved_items

_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)


def sequence_layers(module: nn.Module) -> dict[nn.Module, str]:
    """The layers to watch, with their names. A hook would turn off the fast path of batch-first attention."""
    return {
        layer: name
        for name, layer in module.named_modules()
        if isinstance(layer, nn.RNNBase) or (isinstance(layer, _SEQUENCE_LAYERS) and not layer.batch_first)
    }


@contextmanager
def time_first_inputs(layers: dict[nn.Module, str]) -> Iterator[dict[nn.Module, Tensor]]:
    """Collects, as tensors without data, the first input of each layer that reads its axis 0 as time."""
    seen: dict[nn.Module, Tensor] = {}

    def note(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = args[0] if args else kwargs.get("input", kwargs.get("query"))
        if isinstance(given, Tensor) and not given.is_nested and (not layer.batch_first or given.ndim == 2):
            seen.setdefault(layer, torch.empty(given.shape, dtype=given.dtype, device="meta"))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield seen


def check_time_axis(
    module: nn.Module, seen: dict[nn.Module, Tensor], inputs: Any, call: Callable[[Any], Any]
) -> None:
    """`seen` is what the layers got while `module` ran on `inputs`. `call` runs it on other inputs."""
    rows = len(tensors(inputs)[0])
    suspects = {layer: given for layer, given in seen.items() if len(given) == rows}
    # The number of steps may equal the number of rows by chance. A batch of another size settles it.
    if rows == 1 or any(given.ndim > 2 and given.shape[1] % rows == 0 for given in suspects.values()):
        others = 3 if rows == 2 else 2
        again = _inputs_with(module, inputs, others, call) if suspects else {}
        suspects = {layer: one for layer, one in suspects.items() if len(again.get(layer, ())) == others}
    for layer, given in suspects.items():
        fix = "Build it with batch_first=True"
        if given.ndim == 2:
            fix = "Give it (rows, steps, features), as in x[:, :, None], and build it with batch_first=True"
        raise ValueError(
            f"The layer {sequence_layers(module)[layer]!r}, a {type(layer).__name__}, reads axis 0 as time, "
            f"but got {describe(given)} with the batch's {rows} rows there. Each row would see the rows "
            f"beside it. {fix}. If the rows are meant to be time steps, pass a list of ready batches."
        )


def _inputs_with(
    module: nn.Module, inputs: Any, rows: int, call: Callable[[Any], Any]
) -> dict[nn.Module, Tensor]:
    """What the layers get from a batch of `rows` rows. A state that the module keeps is put back."""
    picked = map_tensors(lambda one: one[torch.arange(rows, device=one.device) % len(one)], inputs)
    attributes = [saved_items(vars(part)) for part in module.modules()]
    with (
        preserved(*attributes),
        eval_mode([module]),
        no_trace(module, tensors(inputs)[0].device),
        time_first_inputs(sequence_layers(module)) as seen,
        suppress(RuntimeError, ValueError, AssertionError),  # as for a state made for the usual batch size
    ):
        call(picked)
    return seen
