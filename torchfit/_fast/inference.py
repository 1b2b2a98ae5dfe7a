"""A private replay of a module's forward pass, for one pass of evaluate or predict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.devices import is_host
from torchfit._base.tree import map_tensors
from torchfit._fast.kernels import prefers_onednn, threads_for
from torchfit._fast.program import NotCapturable
from torchfit._fast.recording import form_of, prefers_channels_last, record, weights_of

_MULTIPLICATIONS_WORTH_REPLAYING = 1 << 23


def gains_from_replay(module: nn.Module, device: torch.device, rows: int) -> bool:
    """Without a backward pass there is little Python to save, so the gain must come from better kernels."""
    is_wide = rows * sum(map(Tensor.numel, weights_of(module, nn.Linear))) >= _MULTIPLICATIONS_WORTH_REPLAYING
    return (is_wide and is_host(device) and prefers_onednn()) or prefers_channels_last(module, device)


class CapturedForward:
    """Stands in for a pure module in eval mode, for as long as its weights stay as the first call saw them.

    The first call is recorded, and batches of another form go to the module. If the module `is_rowwise`, it
    draws no random numbers and moves no statistics, so the recorded call can give the first result.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, report: Callable[[str], None], *, is_rowwise: bool
    ) -> None:
        self.module, self.device, self.report, self.is_rowwise = module, device, report, is_rowwise
        self.replay: Callable[..., Any] | None = None
        self.form: list[Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        items = [*args, *kwargs.values()]
        if self.replay is not None:
            try:
                if form_of([*items, *kwargs]) == self.form:
                    with self.threads:
                        return self.replay(*items)
            except (IndexError, RuntimeError):
                pass  # the module's own traceback explains more
        elif self.form is None:
            self.form = []
            try:
                output = self._record(args, kwargs, items)
            except Exception as obstacle:  # if it is real, the module itself will raise it
                self.report(str(obstacle).partition("\n")[0])
            else:
                if self.is_rowwise:
                    return output
        return self.module(*args, **kwargs)

    def _record(self, args: Any, kwargs: Any, items: list[Any]) -> Any:
        def call(batch: Any, _: Any) -> Any:
            return map_tensors(Tensor.contiguous, self.module(*batch[0], **batch[1]))

        if not all(type(item) is Tensor for item in items):
            raise NotCapturable("an input is not a tensor")
        program, output = record(call, (args, kwargs), self.module, self.device)
        self.threads = threads_for(program)
        self.replay, self.form = program.function(), form_of([*items, *kwargs])
        return output
