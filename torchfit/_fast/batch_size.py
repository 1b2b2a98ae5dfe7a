"""The batch size for evaluate and predict, where another one is known to give the same result.

The module is tried on a few rows under a `Watch`, and `rows.py` proves that it treats each row on its own.
The size is then the power of two at which the largest tensor fills the budget below.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import nn

from torchfit._base.devices import is_host
from torchfit._base.tree import describe, tensors
from torchfit._base.undo import no_trace
from torchfit._fast.program import Refusal
from torchfit._fast.rows import Proof, Trace, TracedStep, TracedTensor
from torchfit._fast.watch import Watch, cannot_watch

# The bytes of the largest tensor or buffer.
# On the CPU a larger one leaves the cache and is mapped afresh each time.
_CPU_BUDGET, _GPU_BUDGET = 4 << 20, 256 << 20
_FEWEST_ROWS, _MOST_ROWS = 8, 1 << 14

Verdicts = dict[str, tuple[Watch, int]]


def choose_batch_size(
    module: nn.Module,
    forward: Callable[[Any], Any],
    sample: Callable[[int], Any],
    current: int,
    device: torch.device,
    total: int = 0,
    verdicts: Verdicts | None = None,
    *,
    cuts: bool = False,
) -> int | str:
    """Rows per batch, or why re-batching is not known to keep the result.

    Call it in eval mode under no_grad. `sample(n)` gives a fresh batch of up to n rows, and `forward(batch)`
    runs `module` on it. `total`, the number of rows in the pass, tells the size of its last batch.
    `verdicts` keeps the answer for the next pass.
    With `cuts`, the answer divides `current`, so that each batch can be cut into equal slices.
    """
    verdicts = {} if verdicts is None else verdicts
    try:
        with no_trace(module, device, is_observed=True):
            question = f"{describe(few := sample(2))} {current} {total}"
            if question in verdicts and verdicts[question][0].guard.holds() and not cannot_watch(module):
                forward(few)  # a first call has checks to make, which are quicker on two rows
            else:
                verdicts.clear()
                watch = Watch(module)
                verdicts[question] = (
                    watch,
                    _proven_size(watch, forward, sample, current, device, total, cuts),
                )
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:  # if it is real, the pass itself will raise it
        return f"the module could not be inspected ({type(error).__name__})"
    return verdicts[question][1]


def _proven_size(
    watch: Watch,
    forward: Callable[[Any], Any],
    sample: Callable[[int], Any],
    current: int,
    device: torch.device,
    total: int,
    cuts: bool,
) -> int:
    def trace(size: int) -> Trace:
        batch = sample(size)
        return Trace(forward, batch, len(tensors(batch)[0]))

    with watch.trial():
        forward(sample(2))
        if watch.reads_sizes:
            forward(sample(3))
    proof = Proof(trace(2), trace(3))
    hidden = [hidden_bytes(step, device) // proof.rows for step in proof.steps_with_rows if step.results]
    rows = _fitting_rows(max([proof.bytes_per_row, *hidden]), current, device)
    if cuts:
        dividing = (size for size in range(min(rows, current), _FEWEST_ROWS // 2, -1) if current % size == 0)
        rows = next(dividing, current)
    if watch.reads_sizes and rows != current:
        # The code may branch on the batch size, so every size that either pass would use is tried.
        with watch.trial():
            few = trace(2)
            for size in sorted({current, rows, total % current, total % rows} - {0, 2, 3}):
                if size > 1:
                    Proof(few, trace(size))
                else:
                    _compare_lone_row(forward(sample(1)), forward(sample(2)))
    return rows


def _compare_lone_row(alone: Any, in_pair: Any) -> None:
    """For one row torch itself runs other operations, such as fewer copies. So the values are compared."""
    for one, two in zip(tensors(alone), tensors(in_pair), strict=True):
        if one.shape != two[:1].shape or not torch.allclose(one, two[:1], rtol=1e-4, atol=1e-5):
            raise Refusal("it runs other operations for another batch size")


def _fitting_rows(bytes_per_row: int, current: int, device: torch.device) -> int:
    on_cpu = is_host(device)
    fitting = (_CPU_BUDGET if on_cpu else _GPU_BUDGET) // bytes_per_row
    power_of_two = 1 << fitting.bit_length() >> 1
    return max(min(power_of_two, _MOST_ROWS), min(current, _FEWEST_ROWS) if on_cpu else current)


def hidden_bytes(step: TracedStep, device: torch.device) -> int:
    """The largest buffer that an operator fills inside and that grows with the batch. No trace sees it."""
    name, arguments, result = step.operator.name, step.arguments, step.results[0]
    elements = 0
    if name == "convolution" and _unfolds(result.dtype, device):
        elements = _unfolded(arguments, result)
    elif name in ("transformer_encoder_layer_fwd", "native_multi_head_attention"):
        elements = _widest_of_attention(arguments, result)
    elif name.startswith("scaled_dot_product"):
        elements = 3 * prod(result.shape)  # The queries, keys and values are all held at once.
    elif name in ("mkldnn_rnn_layer", "cudnn_rnn"):
        elements = 4 * prod(result.shape)  # An LSTM has four gates for each unit and time step.
    elif name.startswith("upsample_") and name.endswith("_aa"):
        # Antialiasing resizes the width first, and keeps the input's height meanwhile.
        elements = prod(arguments["self"].shape[:-1]) * result.shape[-1]
    return elements * result.dtype.itemsize


def _unfolds(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a convolution may copy out every window. oneDNN avoids that for float32."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return is_host(device) and not (has_onednn and dtype is torch.float32)


def _unfolded(arguments: dict[str, Any], result: TracedTensor) -> int:
    """One window for each row and position. The groups take turns, and the weight has one's channels."""
    rows, _, *positions = (arguments["input"] if arguments["transposed"] else result).shape
    return rows * prod(positions) * prod(arguments["weight"].shape[1:])


def _widest_of_attention(arguments: dict[str, Any], result: TracedTensor) -> int:
    """The projections, the scores of every head, or the feed-forward layer."""
    rows, length, width = result.shape
    heads = arguments.get("num_heads") or arguments["num_head"]
    feed_forward = arguments["ffn_bias_1"].shape[0] if "ffn_bias_1" in arguments else 0
    return rows * length * max(3 * width, heads * length, feed_forward)
