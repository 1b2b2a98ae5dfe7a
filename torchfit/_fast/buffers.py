"""The buffers that operators fill inside, which can be far larger than any tensor that a recording sees."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from torchfit._base.devices import is_host
from torchfit._fast.rows import TracedStep, TracedTensor


def hidden_bytes(step: TracedStep, device: torch.device) -> int:
    """The size of the largest such buffer that grows with the batch, or 0 if there is none."""
    name, arguments, result = step.operator.name, step.arguments, step.results[0]
    elements = 0
    if name == "convolution" and _unfolds(result.dtype, device):
        elements = _unfolded(arguments, result)
    elif name in ("transformer_encoder_layer_fwd", "native_multi_head_attention"):
        elements = _widest_of_attention(arguments, result)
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
