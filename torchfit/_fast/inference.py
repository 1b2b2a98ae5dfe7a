"""A private replay of a module's forward pass, for one pass of evaluate or predict.

A large batch of images leaves the processor's cache after each layer. So where the module is proven to treat
each row on its own, the batch is replayed in slices, whose outputs are joined. Losses, metrics and callbacks
still see the whole batch, and it may come from any source.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.devices import is_host
from torchfit._base.tree import concatenate, map_tensors
from torchfit._fast.batch_size import Verdicts, choose_batch_size
from torchfit._fast.folding import CopiedWeights
from torchfit._fast.kernels import prefers_onednn, threads_for
from torchfit._fast.program import Refusal
from torchfit._fast.recording import form_of, prefers_channels_last, record, weights_of
from torchfit._fast.watch import Watch

_MULTIPLICATIONS_WORTH_REPLAYING = 1 << 23
_BATCHES_WORTH_WATCHING = 50
_PIXELS_WORTH_SLICING = 1 << 22  # in the whole pass


def gains_from_replay(module: nn.Module, device: torch.device, rows: int) -> bool:
    """Without a backward pass there is little Python to save, so the gain must come from better kernels."""
    is_wide = rows * sum(map(Tensor.numel, weights_of(module, nn.Linear))) >= _MULTIPLICATIONS_WORTH_REPLAYING
    return (is_wide and is_host(device) and prefers_onednn()) or prefers_channels_last(module, device)


class CapturedForward:
    """Stands in for a pure module in eval mode, for as long as its weights stay as the first call saw them.

    The first call is recorded, and batches of another form go to the module.

    Args:
        report: Is told why there is no replay, or else None and the rows of a slice.
        batches: How many the pass has.
        verdicts: Keeps the proof for the next pass. It is None if the batches are of torchfit's own size.
            Then the module is known to be pure, and none of the user's code runs between two batches.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        report: Callable[[str | None, int | None], Any],
        batches: int,
        verdicts: Verdicts | None,
    ) -> None:
        self.module, self.device, self.report = module, device, report
        self.batches, self.verdicts = batches, verdicts
        self.watch: Watch | None = None
        self.replay: Callable[..., Any] | None = None
        self.form: list[Any] | None = None
        self.slice_rows: int | None = None
        self.copied = CopiedWeights([])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.form is None:
            return self._first_call(args, kwargs)
        items = [*args, *kwargs.values()]
        if self.replay is not None and form_of([*items, *kwargs]) == self.form and self._still_holds():
            # After an error the module runs, since its own traceback explains more.
            with suppress(IndexError, RuntimeError):
                return self._replayed(items)
        return self.module(*args, **kwargs)

    def _replayed(self, items: list[Tensor], done: list[Any] | None = None) -> Any:
        """`done` holds the output of the first slice, if the recording has given it."""
        assert self.replay is not None
        with self.threads:
            if self.slice_rows is None:
                return self.replay(*items)
            done = done or []
            slices = list(zip(*(item.split(self.slice_rows) for item in items), strict=True))
            return concatenate([*done, *(self.replay(*parts) for parts in slices[len(done) :])])

    def _still_holds(self) -> bool:
        if self.watch and not (self.watch.guard.holds() and self.copied.are_unchanged()):
            self.report("your code has changed the module between two batches", None)
            self.replay = None
        return self.replay is not None

    def _first_call(self, args: Any, kwargs: Any) -> Any:
        items, self.form = [*args, *kwargs.values()], []
        if not all(type(item) is Tensor for item in items):
            self.report("an input is not a tensor", None)
            return self.module(*args, **kwargs)
        is_large = self.batches * sum(map(Tensor.numel, items)) >= _PIXELS_WORTH_SLICING
        is_large = is_large and prefers_channels_last(self.module, self.device)
        if self.verdicts is None or (is_large and self._is_rowwise(args, kwargs, items)):
            # The module draws no random numbers and moves no statistics, so the recording's output counts.
            done = self._record(args, kwargs)
            if done:
                with suppress(IndexError, RuntimeError):
                    return self._replayed(items, done) if self.slice_rows else done[0]
            return self.module(*args, **kwargs)
        if self.batches < _BATCHES_WORTH_WATCHING and not (is_large and self.batches > 2):
            self.report("too little work to gain", None)
            return self.module(*args, **kwargs)
        self.watch = Watch(self.module)
        with self.watch.real_call(items):
            output = self.module(*args, **kwargs)
        if self.watch.obstacle:
            self.report(self.watch.obstacle, None)
        else:
            self._record(args, kwargs)
        return output

    def _is_rowwise(self, args: Any, kwargs: Any, items: list[Tensor]) -> bool:
        """Try to prove that the module treats each row on its own, and choose the rows of a slice."""
        lengths = {len(item) if item.ndim else 0 for item in items}
        if len(lengths) != 1 or (rows := lengths.pop()) < 3 or self.verdicts is None:
            return False

        def sample(count: int) -> Any:
            return map_tensors(lambda item: item[:count].clone(), (args, kwargs))

        def forward(batch: Any) -> Any:
            return self.module(*batch[0], **batch[1])

        size = choose_batch_size(
            self.module, forward, sample, rows, self.device, verdicts=self.verdicts, cuts=True
        )
        if isinstance(size, str):
            return False
        ((self.watch, _),) = self.verdicts.values()
        self.slice_rows = size if size < rows else None
        return True

    def _record(self, args: Any, kwargs: Any) -> list[Any]:
        """The output of the first slice in a list, which is empty if no recording can be made."""

        def call(batch: Any, _: Any) -> Any:
            return map_tensors(Tensor.contiguous, self.module(*batch[0], **batch[1]))

        rows = self.slice_rows
        example = map_tensors(lambda item: item[:rows], (args, kwargs)) if rows else (args, kwargs)
        try:
            program, output, self.copied, _ = record(call, example, self.module, self.device)
            self.replay, self.threads = program.function(), threads_for(program)
        except (Refusal, Exception) as obstacle:  # if it is a real error, the module itself will raise it
            self.report(str(obstacle).partition("\n")[0], None)
            return []
        self.form = form_of([*args, *kwargs.values(), *kwargs])
        self.report(None, rows)
        return [output]
