"""The batch size for evaluate and predict, where another one is known to give the same result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._inspect.bytecode import Refusal
from torchfit._inspect.frame import Impure
from torchfit._inspect.purity import Analysis
from torchfit._inspect.rows import Proof, Recording
from torchfit._inspect.values import SIZE
from torchfit._rng import preserved_random_state
from torchfit._tree import map_tensors

_PROBE_ROWS = (3, 5)
# The bytes of the largest tensor. On the CPU a larger one leaves the cache and is mapped afresh each time.
_CPU_BUDGET, _GPU_BUDGET = 4 << 20, 256 << 20
_FEWEST_ROWS, _MOST_ROWS = 8, 1 << 14


def choose_batch_size(
    module: nn.Module,
    forward: Callable[[Any], Any],
    sample: Callable[[int], Any],
    current: int,
    device: torch.device,
) -> int | str:
    """Rows per batch, or why re-batching is not known to keep the result.

    Call it in eval mode under no_grad. `sample(n)` gives a fresh batch of the first n rows, and
    `forward(batch)` runs `module` on it.
    """
    try:
        deciders = Analysis(module).deciders
        if deciders - {SIZE}:
            raise Refusal("branches on or computes with the batch size")
        device = torch.device(device)
        with preserved_random_state(device):
            few, more = (Recording(module, forward, sample(rows), rows) for rows in _PROBE_ROWS)
            if len(few.steps) != len(more.steps):  # `forward` may set itself up on its first call
                few = Recording(module, forward, sample(few.rows), few.rows)
            rows = _fitting_rows(Proof(few, more).bytes_per_row, current, device)
            if not all(map(_agree, few.outputs, more.outputs)):
                raise Refusal("gives a row another result in another batch")
            # The length of any axis may be the batch size, after a transpose.
            for size in sorted({current, rows} - {few.rows}) if deciders else ():
                Proof(few, Recording(module, forward, _repeated(sample(few.rows), few.rows, size), size))
        return rows
    except Impure as refusal:
        return str(refusal)
    except Refusal as refusal:
        return f"the module {refusal}"
    except Exception as error:  # if it is real, the pass itself will raise it
        return f"the module could not be inspected ({type(error).__name__})"


def _fitting_rows(bytes_per_row: int, current: int, device: torch.device) -> int:
    on_cpu = device.type == "cpu"
    fitting = (_CPU_BUDGET if on_cpu else _GPU_BUDGET) // bytes_per_row
    power_of_two = 1 << fitting.bit_length() >> 1
    return max(min(power_of_two, _MOST_ROWS), min(current, _FEWEST_ROWS) if on_cpu else current)


def _repeated(batch: Any, rows: int, size: int) -> Any:
    picks = torch.arange(size) % rows
    return map_tensors(lambda tensor: tensor[picks] if tensor.shape[:1] == (rows,) else tensor, batch)


def _agree(few: Tensor, more: Tensor) -> bool:
    """Whether the rows that both hold differ by rounding alone."""
    more = more[: len(few)]
    if torch.equal(few, more) or not few.is_floating_point():
        return torch.equal(few, more)
    tolerance = max(1e-3, 4 * torch.finfo(few.dtype).eps)  # a GPU may multiply float32 with 10 bits
    scale = float(few.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(few, more, rtol=0, atol=tolerance * scale, equal_nan=True)
