"""Batches of torchfit's own size, cut smaller when they turn out not to fit in memory."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter

from torchfit._base.contracts import Observer, RawBatch, Sink, Step, StepOutput
from torchfit._base.devices import is_out_of_memory
from torchfit._base.tree import map_tensors, tensors


class Shrinking:
    """A step that halves its batch when memory runs out. The loop and its hooks still see one batch.

    `sink` gets the outputs of all its pieces but the last, and `done` sees each piece that has run.
    """

    def __init__(
        self,
        step: Step,
        sink: Sink,
        done: Observer | None,
        report: Callable[[int], None],
    ) -> None:
        self.step, self.sink, self.done, self.report = step, sink, done, report
        self.limit: int | None = None

    def __call__(self, raw: RawBatch) -> StepOutput:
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
                continue  # retry outside the handler, where the failed attempt's tensors are freed
            if self.done is not None:
                self.done(piece, output)
            start += size
            if start == rows:
                return output
            self.sink.add(output)
