"""Checks of values on an accelerator, made some steps later so that no step waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torchfit._base.devices import fetch

_MOST_WAITING = 4096


class LateChecks:
    """The checks of one pass. They run whenever its losses are fetched, and as it ends."""

    def __init__(self, may_wait: Callable[[], bool], fetch_losses: Callable[[], Any]) -> None:
        self.may_wait, self.fetch_losses = may_wait, fetch_losses
        self.waiting: list[tuple[Callable[..., Any], tuple[Tensor, ...]]] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _COLLECTING.set(self)
        try:
            yield
            run_late_checks()
        finally:
            self.waiting = []
            _COLLECTING.reset(token)


_COLLECTING: ContextVar[LateChecks | None] = ContextVar("late_checks", default=None)


def _queue_for(tensor: Tensor) -> LateChecks | None:
    checks = None if tensor.is_cpu else _COLLECTING.get()
    return checks if checks is not None and checks.may_wait() else None


def is_checked_late(tensor: Tensor) -> bool:
    return _queue_for(tensor) is not None


def check_later(check: Callable[..., Any], *values: Tensor) -> None:
    """Call `check` with the Python values of some small tensors, which nothing may change meanwhile."""
    checks = _queue_for(values[0])
    if checks is None:
        check(*(value.tolist() for value in values))
        return
    checks.waiting.append((check, values))
    if len(checks.waiting) >= _MOST_WAITING:
        run_late_checks()


def run_late_checks() -> None:
    checks = _COLLECTING.get()
    if checks is None or not checks.waiting:
        return
    for check, values in fetch(checks.waiting):
        check(*(value.tolist() for value in values))
    checks.waiting = []  # emptied last, so that an error which the user's code catches is raised again


def raise_late_errors() -> None:
    """Call it before saving weights. They may have learnt from a wrong label that is not reported yet."""
    if (checks := _COLLECTING.get()) is not None:
        checks.fetch_losses()


def refuse_any(wrong: Tensor, values: Tensor, message: str) -> None:
    """Raise a ValueError if any of `wrong` is true. `message` is formatted with the first such value."""

    def check(found: list[int], value: list[float]) -> None:
        if found[0]:
            raise ValueError(message.format(value[0]))

    if wrong.numel() and (is_checked_late(wrong) or wrong.any()):
        found, first = wrong.flatten().to(torch.uint8).max(0, keepdim=True)
        check_later(check, found, values.flatten().gather(0, first))
