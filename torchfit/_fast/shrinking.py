"""Batches of torchfit's own size, cut smaller when they turn out not to fit in memory."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torchfit._base.contracts import Sink, Step, StepOutput
from torchfit._base.devices import is_out_of_memory
from torchfit._base.tree import map_tensors, tensors


class Shrinking:
    """A step over rows that are independent. To the loop and its hooks, a cut batch is still one batch.

    `sink` gets the outputs of all its pieces but the last, and `done` sees each piece that has run.
    """

    def __init__(
        self,
        step: Step,
        sink: Sink,
        done: Callable[[Any, StepOutput], None] | None,
        report: Callable[[int], None],
    ) -> None:
        self.step, self.sink, self.done, self.report = step, sink, done, report
        self.limit: int | None = None

    def __call__(self, raw: Any) -> StepOutput:
        start, rows = 0, len(tensors(raw)[0])
        while True:
            size = min(self.limit or rows, rows - start)
            piece = raw if size == rows else map_tensors(itemgetter(slice(start, start + size)), raw)
            try:
                output = self.step(piece)
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.limit = size // 2
                self.report(self.limit)
                continue  # only now is the error gone, and with it the tensors of the failed attempt
            if self.done is not None:
                self.done(piece, output)
            start += size
            if start == rows:
                return output
            self.sink.add(output)
