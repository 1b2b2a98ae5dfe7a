"""The batch size for evaluate and predict, where another one is known to give the same result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchfit._base.devices import is_host
from torchfit._base.tree import tensors
from torchfit._fast.buffers import hidden_bytes
from torchfit._fast.frame import Impure
from torchfit._fast.purity import Analysis
from torchfit._fast.rows import Proof, Recording
from torchfit._fast.values import ROWS, Refusal

# The bytes of the largest tensor or buffer.
# On the CPU a larger one leaves the cache and is mapped afresh each time.
_CPU_BUDGET, _GPU_BUDGET = 4 << 20, 256 << 20
_FEWEST_ROWS, _MOST_ROWS = 8, 1 << 14
_BATCHES_OF_A_LONG_PASS = 64


def choose_batch_size(
    module: nn.Module,
    forward: Callable[[Any], Any],
    sample: Callable[[int], Any],
    current: int,
    device: torch.device,
    total: int = 0,
    stretch: int = 1,
) -> int | str:
    """Rows per batch, or why re-batching is not known to keep the result.

    Call it in eval mode under no_grad. `sample(n)` gives a fresh batch of up to n rows, and `forward(batch)`
    runs `module` on it. `total`, the number of rows in the pass, tells the size of its last batch.
    A long pass gets up to `stretch` times the usual rows.
    """

    def record(size: int) -> Recording:
        batch = sample(size)
        return Recording(module, forward, batch, len(tensors(batch)[0]))

    try:
        deciders = Analysis(module).deciders
        if deciders & ROWS:
            raise Refusal("branches on or computes with the batch size")
        few = record(2)
        proof = Proof(few, record(3))
        hidden = [hidden_bytes(step, device) // few.rows for step in proof.steps_with_rows if step.results]
        rows = _fitting_rows(max([proof.bytes_per_row, *hidden]), current, device)
        while stretch > 1 and total >= _BATCHES_OF_A_LONG_PASS * rows:
            rows, stretch = 2 * rows, stretch // 2
        if deciders and rows != current:  # after a transpose, the length of any axis may be the batch size
            for size in sorted({current, rows, total % current, total % rows} - {0, 2, 3}):
                Proof(few, record(size))
        return rows
    except Impure as refusal:
        return str(refusal)
    except Refusal as refusal:
        return f"the module {refusal}"
    except Exception as error:  # if it is real, the pass itself will raise it
        return f"the module could not be inspected ({type(error).__name__})"


def _fitting_rows(bytes_per_row: int, current: int, device: torch.device) -> int:
    on_cpu = is_host(device)
    fitting = (_CPU_BUDGET if on_cpu else _GPU_BUDGET) // bytes_per_row
    power_of_two = 1 << fitting.bit_length() >> 1
    return max(min(power_of_two, _MOST_ROWS), min(current, _FEWEST_ROWS) if on_cpu else current)
