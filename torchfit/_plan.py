"""The one place that chooses between fast paths and the reference path, and records why."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from torchfit._data import Source
from torchfit._inspect import choose_batch_size
from torchfit._steps.forward import Forward
from torchfit._steps.layout import Batch

# Below this many batches, showing that rows are independent costs more than it saves.
_BATCHES_WORTH_PROBING = 16
_ROWS_TO_PROBE = 32


class Choice(NamedTuple):
    used: bool
    detail: str


class Plan:
    """The fast paths of the latest `fit`, `evaluate` and `predict`, and why the others were not taken."""

    def __init__(self) -> None:
        self.calls: dict[str, dict[str, Choice]] = {}

    def __repr__(self) -> str:
        lines = []
        for call, choices in self.calls.items():
            lines.append(f"{call}:")
            for path, (used, detail) in choices.items():
                lines.append(f"  {path:<18} {'yes' if used else 'no'}{f' ({detail})' if detail else ''}")
        return "\n".join(lines) or "No plan yet: each call of fit, evaluate or predict makes its own."


class Planner:
    """Makes the choices of one call."""

    def __init__(self, plan: Plan, call: str, run_eagerly: bool) -> None:
        self.choices = plan.calls[call] = {}
        self.run_eagerly = run_eagerly

    def allows(self, path: str, obstacle: Callable[[], str | None]) -> bool:
        reason = "run_eagerly=True" if self.run_eagerly else obstacle()
        self.choices[path] = Choice(reason is None, reason or "")
        return reason is None

    def training_step(self, keeping: Any, batches: int, watched: bool) -> Any:
        return keeping.step

    def gathered(self, source: Source, device: torch.device) -> Source:
        fast = source if self.run_eagerly else source.gathered(device)
        allowed = self.allows("whole batches", lambda: fast if isinstance(fast, str) else None)
        return fast if allowed and not isinstance(fast, str) else source

    def rebatched(self, source: Source, forward: Forward, obstacle: str | None) -> Source:
        """`source` in batches of the size that runs fastest. Call it in eval mode, after `gathered`."""
        if not self.choices["whole batches"].used:
            obstacle = "the data is read batch by batch"
        elif (source.num_batches or 0) < _BATCHES_WORTH_PROBING or (source.rows or 0) < _ROWS_TO_PROBE:
            obstacle = obstacle or "too few batches to gain"
        if not self.allows("own batch size", lambda: obstacle):
            return source

        def sample(rows: int) -> Batch:
            if forward.is_fresh:  # its first call differs from the later ones, which are compared
                forward(forward.read(source.sample(rows)))
            return forward.read(source.sample(rows))

        rows = choose_batch_size(forward.module, forward, sample, source.batch_size or 1, forward.device)
        fast = rows if isinstance(rows, str) else source.rebatched(rows)
        if isinstance(fast, str):
            self.choices["own batch size"] = Choice(False, fast)
            return source
        self.choices["own batch size"] = Choice(True, f"{rows} rows")
        return fast
