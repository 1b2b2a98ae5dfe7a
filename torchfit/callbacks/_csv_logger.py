"""Each epoch's logs as a row of a CSV file."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from torchfit._checkpoint import as_path, check_writable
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
    # A spreadsheet would run such text as a formula, also with the signs in their full-width forms.
    return "'" + text if text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text


class CSVLogger(Callback):
    """Write a row per epoch: `epoch`, counted from 0, then the first epoch's keys in sorted order.

    A value that an epoch lacks is `NA`. With `append`, rows go under the file's own header.
    """

    def __init__(self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"`separator` must be one character, but is {separator!r}.")
        self.filename = as_path(filename, "filename")
        self.sep = separator
        self.append = append
        self._declared: list[str] = []
        self._reset()

    def _reset(self) -> None:
        self._header: list[str] = []
        self._kept = 0  # the number of lines that earlier runs wrote
        self._lines: list[str] = []  # what this run wrote
        self._dropped: set[str] = set()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # The file is only read here, since this run may turn out to be a resumed one.
        check_writable(self.filename)
        self._reset()
        lines, self._header = self._read()
        self._kept = len(lines)

    def _read(self) -> tuple[list[str], list[str]]:
        """The lines and the header of the file to append to."""
        if not (self.append and replicas().is_first and os.path.exists(self.filename)):
            return [], []
        refusal = f"CSVLogger cannot append to {self.filename!r}"
        try:
            with open(self.filename, newline="", encoding="utf-8-sig") as file:
                lines = file.readlines()
        except UnicodeDecodeError:
            raise ValueError(f"{refusal}: it is not UTF-8. Save it so, or give another `filename`.") from None
        header = next(csv.reader(lines, delimiter=self.sep), [])
        header = [_cell(name.strip()) for name in header]
        if lines and "epoch" not in header:
            raise ValueError(
                f"{refusal}: split at {self.sep!r}, its first row {lines[0].strip()!r:.80} has no 'epoch' "
                "column. Pass that file's `separator`, or another `filename`."
            )
        return lines, header

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        self._declared = list(keys)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        written = len(self._lines)
        if not self._header:
            self._header = [_cell(key.strip()) for key in self._columns(logs)]
            self._lines.append(self._line(self._header))
        cells = {_cell(key.strip()): _cell(value) for key, value in {**logs, "epoch": epoch}.items()}
        self._lines.append(self._line(cells.get(column, "NA") for column in self._header))
        self._write(written)
        if dropped := cells.keys() - self._header - self._dropped:
            self._dropped |= dropped
            warn(f"The header of {self.filename!r} has no column for {sorted(dropped)}, which are left out.")

    def _columns(self, logs: Logs) -> Iterable[str]:
        keys = sorted(logs)
        if not any(key.startswith("val_") for key in keys):
            keys += [f"val_{key}" for key in keys]
        return dict.fromkeys(["epoch", *keys, *sorted(self._declared)])

    def _line(self, cells: Iterable[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self.sep).writerow(cells)
        return line.getvalue()

    def _write(self, written: int) -> None:
        """Bring the file up to date, given that it has the first `written` of this run's lines."""
        if not replicas().is_first:
            return
        with open(self.filename, "ab+") as file:
            if not written:
                file.seek(0)
                kept = b"".join(file.read().splitlines(keepends=True)[: self._kept])
                file.truncate(len(kept))
                if kept and not kept.endswith((b"\n", b"\r")):  # as an editor may leave the last line
                    file.write(b"\r\n")
            file.write("".join(self._lines[written:]).encode(errors="backslashreplace"))

    def state_dict(self) -> dict[str, Any]:
        return {"header": list(self._header), "kept": self._kept, "lines": list(self._lines)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Drop the rows that will be logged again, unless the file has been put to other use since."""
        lines, header = self._read()
        rows = csv.DictReader(lines[state["kept"] :], header, delimiter=self.sep)
        epochs = [int(row["epoch"]) for row in rows if str(row["epoch"]).isdecimal()]
        has_other_columns = header and state["header"] and header != state["header"]
        if has_other_columns or epochs != sorted(set(epochs)):
            return
        self._header, self._kept, self._lines = list(state["header"]), state["kept"], list(state["lines"])
        if self._kept and not lines:  # the file is gone, and with it the header
            self._kept, self._lines = 0, [self._line(self._header), *self._lines]
        self._write(0)
