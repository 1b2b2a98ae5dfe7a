"""The loss, learning rate, gradient norm and speed of single training steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from torch import Tensor

from torchfit._base.contracts import Logs, LossTerm, Run, StepOutput
from torchfit._base.replicas import replicas


class StepValues:
    """Measures every so many batches. The others are only counted, so they never wait for the device.

    A batch gets the rate and the norm of the update that it goes into. Under accumulation it waits for that.
    """

    def __init__(self, every: int | None, batches: int = 0) -> None:
        self.every, self.batches = every, batches
        self.waiting: dict[int, Logs] = {}  # by the number of the batch, counted from 1
        self._terms: Mapping[str, LossTerm] = {}
        self._update: dict[str, Any] = {}
        self.restart_clock()

    def follow(self, run: Run, read_rate: Callable[[], float]) -> None:
        self._run, self._read_rate = run, read_rate
        run.observe(self._see_output, self._see_update)

    def restart_clock(self) -> None:
        self._rows, self._since = 0, perf_counter()

    def is_due(self, number: int) -> bool:
        return self.every is not None and number % self.every == 0

    def first_unlogged(self) -> int:
        return min(self.waiting, default=self.batches + 1)

    def _see_output(self, output: StepOutput) -> None:
        self._rows += output.rows
        if self.is_due(self.batches + 1):
            self._terms = output.terms

    def _see_update(self, gradient_norm: Callable[[], Tensor]) -> None:
        # Some optimizers ask for several gradients in one step. The first belongs to the logged loss.
        if (self.waiting or self.is_due(self.batches + 1)) and not self._update:
            self._update = {"learning_rate": self._read_rate(), "gradient_norm": gradient_norm()}

    def end_step(self) -> dict[int, Logs]:
        """Count a batch, and give the values that are now complete."""
        self.batches += 1
        if self.is_due(self.batches):
            values, self._terms = self._run.whole_terms(self._terms), {}
            rows = sum(replicas().gather("the rows since the last logged step", self._rows))
            # The loss has been fetched, so the device has caught up with the clock.
            values["rows_per_second"] = rows / (perf_counter() - self._since)
            self.waiting[self.batches] = values | {"learning_rate": self._read_rate()}
            self.restart_clock()
        return self.take() if self.waiting and not self._run.is_accumulating else {}

    def take(self) -> dict[int, Logs]:
        complete = {number: values | self._update for number, values in self.waiting.items()}
        self.waiting, self._update = {}, {}
        return complete
