"""A private, channels-last replay of a convolutional module, for evaluate and predict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._capture.recording import form_of, prefers_channels_last, record
from torchfit._tree import map_tensors


def captured_forward(module: nn.Module, example: Any, device: torch.device) -> Callable[..., Any] | str:
    """A stand-in for the pure `module` in eval mode, or why there is none. Other shapes go to the module."""
    if not prefers_channels_last(module, device):
        return "it gains only for 2D convolutions on the CPU"
    if type(example) is not Tensor:
        return "the input is not one tensor"
    try:
        recorder, returned, inputs = record(
            lambda x, _: map_tensors(Tensor.contiguous, module(x)), example, module, device
        )
        replay, form = recorder.function(returned), form_of(inputs)
    except Exception as obstacle:  # if it is real, the module itself will raise it
        return str(obstacle).partition("\n")[0]
    return lambda x: replay(x) if form_of([x]) == form else module(x)
