"""Each epoch's logs as a row of a CSV file."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchfit._checkpoint import check_writable
from torchfit._contracts import Direction, Logs
from torchfit._distributed import replicas
from torchfit.callbacks._base import Callback
from torchfit.callbacks._values import on_host
from torchfit.errors import warn


def _cell(value: Any) -> str:
    value = on_host(value)
    if isinstance(value, (int, float)):
        return str(value)
    text = str(value.tolist() if isinstance(value, np.ndarray) else value)
    # A spreadsheet would run such text as a formula.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


class CSVLogger(Callback):
    """Write a row per epoch: `epoch`, counted from 0, then the first epoch's keys in sorted order.

    A value that an epoch lacks is `NA`. With `append`, rows go under the file's own header.
    """

    def __init__(self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"`separator` must be one character, but is {separator!r}.")
        self.filename = os.fspath(filename)
        self.sep = separator
        self.append = append
        self._declared: list[str] = []
        self._reset()

    def _reset(self) -> None:
        self._header: list[str] = []
        self._kept_bytes = 0  # what earlier runs wrote
        self._lines: list[str] = []  # what this run wrote
        self._dropped: set[str] = set()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # The file is only read here, since this run may turn out to be a resumed one.
        check_writable(self.filename)
        self._reset()
        if self.append and replicas().is_first and os.path.exists(self.filename):
            self._kept_bytes = os.path.getsize(self.filename)
            with open(self.filename, newline="", encoding="utf-8-sig") as file:
                self._header = next(csv.reader(file, delimiter=self.sep), [])
            if self._kept_bytes and "epoch" not in self._header:
                raise ValueError(
                    f"CSVLogger cannot append to {self.filename!r}: split at {self.sep!r}, its first row "
                    "has no 'epoch' column. Pass that file's `separator`, or another `filename`."
                )

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        self._declared = list(keys)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        written = len(self._lines)
        if not self._header:
            self._header = [_cell(key) for key in self._columns(logs)]
            self._add_line(self._header)
        cells = {_cell(key): _cell(value) for key, value in {**logs, "epoch": epoch}.items()}
        self._add_line(cells.get(column, "NA") for column in self._header)
        self._write(written)
        if dropped := cells.keys() - self._header - self._dropped:
            self._dropped |= dropped
            warn(f"The header of {self.filename!r} has no column for {sorted(dropped)}, which are left out.")

    def _columns(self, logs: Logs) -> Iterable[str]:
        keys = sorted(logs)
        if not any(key.startswith("val_") for key in keys):
            keys += [f"val_{key}" for key in keys]
        return dict.fromkeys(["epoch", *keys, *sorted(self._declared)])

    def _add_line(self, cells: Iterable[str]) -> None:
        line = io.StringIO()
        csv.writer(line, delimiter=self.sep).writerow(cells)
        self._lines.append(line.getvalue())

    def _write(self, written: int) -> None:
        """Bring the file up to date, given that it has the first `written` of this run's lines."""
        if not replicas().is_first:
            return
        with Path(self.filename).open("a", newline="", encoding="utf-8") as file:
            if not written:
                file.truncate(min(self._kept_bytes, file.tell()))
            file.writelines(self._lines[written:])

    def state_dict(self) -> dict[str, Any]:
        return {"header": list(self._header), "kept_bytes": self._kept_bytes, "lines": list(self._lines)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._header, self._lines = list(state["header"]), list(state["lines"])
        self._kept_bytes = state["kept_bytes"]
        self._write(0)
