"""A private replay of a module's forward pass, for one pass of evaluate or predict."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.devices import is_host
from torchfit._base.torch_internals import write_count
from torchfit._base.tree import map_tensors
from torchfit._fast.kernels import prefers_onednn, threads_for
from torchfit._fast.program import Refusal
from torchfit._fast.recording import form_of, prefers_channels_last, record, weights_of
from torchfit._fast.watch import Watch

_MULTIPLICATIONS_WORTH_REPLAYING = 1 << 23


def gains_from_replay(module: nn.Module, device: torch.device, rows: int) -> bool:
    """Without a backward pass there is little Python to save, so the gain must come from better kernels."""
    is_wide = rows * sum(map(Tensor.numel, weights_of(module, nn.Linear))) >= _MULTIPLICATIONS_WORTH_REPLAYING
    return (is_wide and is_host(device) and prefers_onednn()) or prefers_channels_last(module, device)


class CapturedForward:
    """Stands in for a pure module in eval mode, for as long as its weights stay as the first call saw them.

    The first call is recorded, and batches of another form go to the module. A module that `is_rowwise` is
    known to be pure, to draw no random numbers and to move no statistics, so the recording gives the first
    result. Any other module is watched in a real first call, and its guard is checked before each replay.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, report: Callable[[str], Any], *, is_rowwise: bool
    ) -> None:
        self.module, self.device, self.report = module, device, report
        self.watch = None if is_rowwise else Watch(module)
        self.replay: Callable[..., Any] | None = None
        self.form: list[Any] | None = None
        # A kernel may hold its own copy of a weight, so the weights' values must stay the same too.
        self.weights = [] if is_rowwise else weights_of(module, nn.Conv2d)
        self.writes = list(map(write_count, self.weights))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        items = [*args, *kwargs.values()]
        if self.form is None:
            return self._first_call(args, kwargs, items)
        if self.replay is not None and form_of([*items, *kwargs]) == self.form and self._still_holds():
            # After an error the module runs, since its own traceback explains more.
            with self.threads, suppress(IndexError, RuntimeError):
                return self.replay(*items)
        return self.module(*args, **kwargs)

    def _still_holds(self) -> bool:
        if self.watch and not (
            self.watch.guard.holds() and self.writes == list(map(write_count, self.weights))
        ):
            self.report("your code has changed the module between two batches")
            self.replay = None
        return self.replay is not None

    def _first_call(self, args: Any, kwargs: Any, items: list[Any]) -> Any:
        self.form = []
        if self.watch is not None:
            with self.watch.real_call(items):
                output = self.module(*args, **kwargs)
        try:
            if self.watch is not None and self.watch.obstacle:
                raise Refusal(self.watch.obstacle)
            recorded = self._record(args, kwargs, items)
        except (Refusal, Exception) as obstacle:  # if it is a real error, the module itself will raise it
            self.report(str(obstacle).partition("\n")[0])
            return output if self.watch else self.module(*args, **kwargs)
        return output if self.watch else recorded

    def _record(self, args: Any, kwargs: Any, items: list[Any]) -> Any:
        def call(batch: Any, _: Any) -> Any:
            return map_tensors(Tensor.contiguous, self.module(*batch[0], **batch[1]))

        if not all(type(item) is Tensor for item in items):
            raise Refusal("an input is not a tensor")
        program, output = record(call, (args, kwargs), self.module, self.device)
        self.threads = threads_for(program)
        self.replay, self.form = program.function(), form_of([*items, *kwargs])
        return output
