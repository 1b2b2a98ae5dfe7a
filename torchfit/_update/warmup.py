"""A rate that rises in equal steps to whatever the optimizer, a schedule or a callback has set."""

from __future__ import annotations

import math
import numbers
from typing import Any

from torch.optim import Optimizer

from torchfit._base.rates import scale_rates


class Warmup:
    """`setting` is a number of updates, or a share of those of a `fit`."""

    def __init__(self, setting: Any) -> None:
        self.is_share = not isinstance(setting, numbers.Integral)
        is_number = isinstance(setting, numbers.Real) and not isinstance(setting, bool)
        if not (is_number and 0 <= setting <= (1 if self.is_share else math.inf)):
            raise ValueError(
                "`warmup` must be a whole number of updates, such as 500, or a share of the run from 0 to 1, "
                f"such as 0.05, but is {setting!r}."
            )
        self.setting = float(setting) if self.is_share else int(setting)
        self.length, self.done = 0 if self.is_share else int(setting), 0
        self.delays_schedule = False  # a schedule that spans the `fit` begins where the warm-up ends

    @property
    def is_active(self) -> bool:
        return self.done < self.length

    def span(self, total: int, done: int) -> None:
        """Begin anew, for a run of `total` updates of which some are `done`."""
        self.done = done
        self.length = math.ceil(round(self.setting * total, 6)) if self.is_share else int(self.setting)

    def apply(self, optimizer: Optimizer) -> None:
        scale_rates(optimizer, (self.done + 1) / self.length if self.is_active else 1.0)

    def end_fit(self) -> None:
        if self.is_share or self.delays_schedule:
            self.length = 0

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
