"""Batches of torchfit's own size, run in smaller pieces where they cannot be run whole."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter

from torchfit._base.contracts import Observer, RawBatch, Sink, Step, StepOutput
from torchfit._base.devices import is_out_of_memory
from torchfit._base.tree import map_tensors, tensors


class TooManyRows(BaseException):
    """What stands in for the module raises this before it runs, to be given `rows` at a time."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class InPieces:
    """A step that cuts its batch when told to or when memory runs out. The loop still sees one batch.

    `sink` gets the outputs of all its pieces but the last, and `done` sees each piece that has run.
    `report` is told how many rows still fit in memory. Without it, running out of memory stays an error.
    """

    def __init__(
        self, step: Step, sink: Sink, done: Observer | None, report: Callable[[int], None] | None
    ) -> None:
        self.step, self.sink, self.done, self.report = step, sink, done, report
        self.limit: int | None = None

    def __call__(self, raw: RawBatch) -> StepOutput:
        start, rows, asked = 0, len(tensors(raw)[0]), None
        while True:
            size, asked = min(asked or rows, self.limit or rows, rows - start), None
            piece = raw if size == rows else map_tensors(itemgetter(slice(start, start + size)), raw)
            try:
                output = self.step(piece)
            except TooManyRows as request:
                asked = request.rows
                continue
            except RuntimeError as error:
                if self.report is None or size == 1 or not is_out_of_memory(error):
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
