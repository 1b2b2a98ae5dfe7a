"""The one batch loop, which serves fit, evaluate and predict without knowing which it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torchfit._base.contracts import BatchHook, RawBatch, Sink, Step


@dataclass(slots=True)
class Progress:
    """Counts only the work that is complete."""

    epoch: int = 0
    batch: int = 0  # within the epoch
    steps: int = 0  # over all epochs


def run_pass(
    batches: Iterable[RawBatch],
    step: Step,
    sink: Sink,
    progress: Progress,
    before: Sequence[BatchHook],
    after: Sequence[BatchHook],
    should_stop: Callable[[], bool],
    turn: AbstractContextManager[Any] = nullcontext(),  # noqa: B008
) -> None:
    for batch in batches:
        index = progress.batch
        for hook in before:
            hook(index)
        with turn:  # other threads may use the module between two steps
            sink.add(step(batch))
        progress.batch += 1
        progress.steps += 1
        for hook in after:
            hook(index)
        if should_stop():
            break
