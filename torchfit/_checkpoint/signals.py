"""Holds Ctrl-C and SIGTERM back until the run has been backed up."""

from __future__ import annotations

import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

_DEFERRED = (signal.SIGINT, signal.SIGTERM)


class DeferredSignals:
    """From `install` to `uninstall`, the first signal only sets `pending`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _DEFERRED:
            # None stands for a handler that was set outside Python, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) in (self._handle, _ignore):
                signal.signal(number, handler)

    def deliver(self) -> None:
        """Do what the pending signal would have done, but exit by an exception, so that files are closed."""
        number, self.pending = self.pending, None
        if number is None:
            return
        if not callable(self._previous[number]):
            raise SystemExit(128 + number)
        self._previous[number](number, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked child obeys the signal, unless it is a DataLoader worker that the step still needs.
            if get_worker_info() is None:
                self.uninstall()
                signal.raise_signal(number)
        elif self.pending is None:
            self.pending = number
            self._outlive_workers()
        elif number == signal.SIGINT:
            self.pending = number
            self.deliver()

    def _outlive_workers(self) -> None:
        """A job scheduler's SIGTERM also kills the workers. Keep torch from raising that within the step."""
        if sys.platform != "win32" and callable(signal.getsignal(signal.SIGCHLD)):
            self._previous.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, _ignore))


def signals_are_deferred() -> bool:
    return _installed() is not None


def signal_is_pending() -> bool:
    signals = _installed()
    return signals is not None and signals.pending is not None


def _installed() -> DeferredSignals | None:
    owners = (getattr(signal.getsignal(number), "__self__", None) for number in _DEFERRED)
    return next((owner for owner in owners if isinstance(owner, DeferredSignals)), None)


def _ignore(number: int, frame: FrameType | None) -> None: ...
