"""Everything that callbacks print: a bar where it can be redrawn, and plain lines everywhere."""

from __future__ import annotations

import sys
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from torchfit._base.contracts import Logs, Phase
from torchfit._base.replicas import alone, replicas
from torchfit.callbacks._base import Callback, on_host

if TYPE_CHECKING:
    from torchfit.callbacks._bar import Bar

_REDRAW_SECONDS = 0.1
_NEVER = float("inf")


def _can_redraw() -> bool:
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return in_notebook or (hasattr(sys.stdout, "isatty") and sys.stdout.isatty())


def _printable(text: str) -> str:
    """Escape the letters that stdout cannot encode, as when it is redirected on Windows."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def announce(line: str) -> None:
    """Print a line, above the bar if one is showing. Of several processes, the first alone prints."""
    if not replicas().is_first:
        return
    line = _printable(line)
    if _can_redraw():
        from torchfit.callbacks._bar import Bar

        with Bar.external_write_mode(sys.stdout):
            print(line, flush=True)
    else:
        print(line, flush=True)


def announce_at(epoch: int, message: str, verbose: int) -> None:
    """Print what a callback has done in an epoch, if the callback is verbose."""
    if verbose:
        announce(f"Epoch {epoch + 1}: {message}")


def _format_value(value: Any) -> str:
    value = on_host(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size:
        value = float(value.mean())
    if isinstance(value, float):
        return f"{value:.4e}" if 0 < abs(value) <= 1e-3 or abs(value) >= 1e9 else f"{value:.4f}"
    return " ".join(str(value).split())


def _format_logs(logs: Logs | None) -> str:
    return "".join(f" - {key}: {_format_value(value)}" for key, value in (logs or {}).items())


def _format_pace(seconds: float, steps: int) -> str:
    pace = seconds / max(steps, 1)
    if pace >= 1:
        return f" - {pace:.0f}s/step"
    if pace >= 1e-3:
        return f" - {pace * 1e3:.0f}ms/step"
    return f" - {pace * 1e6:.0f}us/step"


class ProgbarLogger(Callback):
    """Prints one line per epoch, `evaluate` or `predict`, after a live bar in a terminal or a notebook."""

    def __init__(self) -> None:
        self._fitting = False
        self._bar: Bar | None = None
        self._phase: Phase | None = None  # the pass whose batches are counted
        self._total: int | None = None
        self._title = self._text = ""
        self._done = 0
        self._timed = 0  # the batches since `_started`, fewer than `_done` in an epoch that resumed midway
        self._started = 0.0
        self._redraw_at = _NEVER  # It is kept across epochs, so that quick epochs do not each draw a bar.

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._fitting = True

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._begin("train", f"Epoch {epoch + 1}/{self.params['epochs']} - ")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._end(logs)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if not self._fitting:
            self._begin("test")

    def on_test_end(self, logs: Logs | None = None) -> None:
        if self._fitting:
            self._erase()
        else:
            self._end(logs)

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        self._begin("predict")

    def on_predict_end(self, logs: Logs | None = None) -> None:
        self._end(None)

    def on_step(self, phase: Phase, batch: int, read_logs: Callable[[], Logs]) -> None:
        if phase != self._phase:
            if phase == "test" and self._fitting and perf_counter() >= self._redraw_at:
                self._show(" - validating" + self._text)
            return
        self._done = batch + 1
        self._timed += 1
        if self._done == self._total:
            self._erase()  # Other callbacks may print next.
        elif perf_counter() >= self._redraw_at:
            with alone():  # Only this process redraws, so it must not wait for the others' values.
                self._text = "" if phase == "predict" else _format_logs(read_logs())
            self._show(_format_pace(perf_counter() - self._started, self._timed) + self._text)

    def on_teardown(self) -> None:
        self._erase()
        self._fitting = False
        self._phase = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bar": None}

    def _begin(self, phase: Phase, title: str = "") -> None:
        self._erase()
        if self._phase is None:  # the first pass of a call
            draws = self.params["verbose"] != 2 and replicas().is_first and _can_redraw()
            self._redraw_at = 0.0 if draws else _NEVER
        # With no known length, the last epoch's count is the best guess.
        self._total = self.params["steps"] or (self._done if self._phase == phase else None)
        self._phase = phase
        self._title = title
        self._text = ""
        self._done = self._timed = 0
        self._started = perf_counter()
        if self._started >= self._redraw_at:
            self._show("")

    def _show(self, text: str) -> None:
        from torchfit.callbacks._bar import Bar

        if self._bar is None:
            self._bar = Bar(self._title, self._total, self._done)
        self._bar.initial = self._done - self._timed
        self._bar.show(self._done, _printable(text))
        self._redraw_at = perf_counter() + _REDRAW_SECONDS

    def _erase(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _end(self, logs: Logs | None) -> None:
        self._erase()
        seconds = perf_counter() - self._started
        count = f"{self._done}/{self.params['steps'] or self._done}"
        pace = _format_pace(seconds, self._timed)
        announce(f"{self._title}{count} - {seconds:.0f}s{pace}{_format_logs(logs)}")
