"""A recorded function as a CUDA graph, which launches all its kernels in one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


class CudaGraph:
    """Has the function's signature, but returns the same tensors each time, overwritten.

    Making it runs the function once.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self.function = function  # keeps the memory of its constants alive
        self.inputs = [tensor.clone() for tensor in inputs]
        device = self.inputs[0].device
        backend, stream = torch.get_device_module(device), _capture_stream(device)
        self.graph = backend.CUDAGraph()
        stream.wait_stream(backend.current_stream(device))
        try:
            with backend.stream(stream):
                self._capture()
        finally:
            backend.current_stream(device).wait_stream(stream)

    def _capture(self) -> None:
        self.function(*self.inputs)  # libraries set up their workspaces on a stream's first use
        # Not torch.cuda.graph, which empties the allocator's cache and collects garbage each time.
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.outputs = self.function(*self.inputs)
        finally:
            self.graph.capture_end()

    def __call__(self, *inputs: Tensor) -> Any:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor, non_blocking=True)
        self.graph.replay()
        return self.outputs


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.get_device_module(device).Stream(device)
