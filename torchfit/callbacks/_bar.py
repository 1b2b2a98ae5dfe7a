"""The tqdm bar. It is imported only when there is a terminal or a notebook to draw in."""

from __future__ import annotations

import shutil
import sys
import threading
import warnings
from typing import Any

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[misc,type-arg]
    """A bar that is drawn only when told to, starts no thread and erases itself on closing."""

    monitor_interval = 0

    def __init__(self, title: str, total: int | None, done: int) -> None:
        # A terminal cannot redraw a line that has wrapped. A notebook can, so it needs no limit.
        columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else 1000
        cells = "{bar:20}" if columns >= 100 else "{bar:8}"
        meter = "{n}/{total} |" + cells + "| {remaining} left" if total else "{n}/?"
        super().__init__(
            desc=title,
            total=total,
            initial=done,
            file=sys.stdout,
            leave=False,
            bar_format="{desc}" + meter + "{unit}",
            unit="",
            ncols=columns - 1,
            nrows=20,
        )
        self._showwarning = warnings.showwarning
        warnings.showwarning = self._warn_above

    def _warn_above(self, *args: Any, **kwargs: Any) -> None:
        with self.external_write_mode(sys.stdout):
            self._showwarning(*args, **kwargs)
            sys.stderr.flush()  # Otherwise a notebook shows the warning after later output.

    def close(self) -> None:
        if warnings.showwarning == self._warn_above:
            warnings.showwarning = self._showwarning
        super().close()

    def show(self, done: int, text: str) -> None:
        self.n = done
        self.unit = text  # tqdm would put a comma before a `postfix`.
        self.refresh()


# tqdm's own lock would fix the start method of multiprocessing for the whole process.
Bar.set_lock(threading.RLock())
