"""Each epoch's logs as a row of a CSV file.

The file is the lines that are kept from earlier runs, followed by those of this run. A backup holds the
number of the former and the text of the latter, from which a resumed run writes the file again. A row is
normally appended. The first row of a run, and one that adds a column, replace the file atomically.
"""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from torchfit._base.contracts import Direction, Logs
from torchfit._base.replicas import replicas
from torchfit._checkpoint import as_path, check_writable
from torchfit._checkpoint.atomic import replacing
from torchfit._checkpoint.sharing import once_free
from torchfit.callbacks._base import Callback, initial_epoch_of, on_host
from torchfit.callbacks._monitor import has_validation


def _cell(value: Any) -> str:
    value = on_host(value)
    if isinstance(value, (int, float)):
        return str(value)
    text = str(value.tolist() if isinstance(value, np.ndarray) else value)
    # A spreadsheet would run such text as a formula, also with the signs in their full-width forms.
    return "'" + text if text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text


class _CsvRow(NamedTuple):
    lines: list[str]  # several if a cell holds a line break
    cells: list[str]


class CSVLogger(Callback):
    """Write a row per epoch: `epoch`, counted from 0, then the first epoch's keys in sorted order.

    A value that an epoch lacks is `NA`, and a new key gets a new column. With `append`, rows go under the
    file's own header. Without it the file starts afresh, but keeps the rows before `initial_epoch`.
    """

    def __init__(self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"`separator` must be one character, but is {separator!r}.")
        self.filename = as_path(filename, "filename")
        self.sep = separator
        self.append = append
        self._declared: list[str] = []
        self._initial_epoch = 0
        self._reset()

    def _reset(self) -> None:
        self._header: list[str] = []
        self._kept = 0  # the number of lines that are kept from earlier runs
        self._lines: list[str] = []  # what this run wrote

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # The file is only read here, since this run may turn out to be a resumed one.
        check_writable(self.filename)
        self._reset()
        self._initial_epoch = initial_epoch_of(self.model)
        rows, self._header = self._earlier_rows()
        if not self.append:  # The epochs from `initial_epoch` on will be logged again.
            while len(rows) > 1 and _epoch_of(rows[-1], self._header) >= self._initial_epoch:
                rows.pop()
        self._kept = len(_lines_of(rows))

    def _earlier_rows(self) -> tuple[list[_CsvRow], list[str]]:
        """The rows and the header of the file to go on with."""
        rows = self._read() if self.append or self._initial_epoch else []
        header = [_cell(name.strip()) for name in rows[0].cells] if rows else []
        if rows and "epoch" not in header:
            raise ValueError(
                f"CSVLogger cannot append to {self.filename!r}: split at {self.sep!r}, its first row "
                f"{rows[0].lines[0].strip()!r:.80} has no 'epoch' column. Pass that file's `separator`, or "
                "another `filename`."
            )
        return rows, header

    def _read(self) -> list[_CsvRow]:
        if not (replicas().is_first and os.path.exists(self.filename)):
            return []
        try:
            with open(self.filename, newline="", encoding="utf-8") as file:
                rows = self._parse(file.readlines())
        except UnicodeDecodeError:
            raise ValueError(
                f"CSVLogger cannot append to {self.filename!r}: it is not UTF-8. Save it so, or give another "
                "`filename`."
            ) from None
        if rows and not rows[-1].lines[-1].endswith(("\n", "\r")):
            if len(rows[-1].cells) < len(rows[0].cells):  # A power cut has left half a row.
                rows.pop()
            else:  # An editor has left the last line without its ending.
                rows[-1].lines[-1] += "\r\n"
        return rows

    def _parse(self, lines: list[str]) -> list[_CsvRow]:
        reader = csv.reader((line.removeprefix("\ufeff") for line in lines), delimiter=self.sep)
        rows, start = [], 0
        # One cell may hold a confusion matrix, which is longer than the reader allows.
        limit = csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
        try:
            for cells in reader:
                rows.append(_CsvRow(lines[start : reader.line_num], cells))
                start = reader.line_num
        finally:
            csv.field_size_limit(limit)
        return rows

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        self._declared = list(keys)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        cells = {_cell(key.strip()): _cell(value) for key, value in {**logs, "epoch": epoch}.items()}
        has_begun = bool(self._lines)
        if not self._header:
            self._header = [_cell(key.strip()) for key in self._columns(logs)]
            self._lines.append(self._line(self._header))
        new_columns = sorted(cells.keys() - self._header)
        self._header += new_columns
        line = self._line(cells.get(column, "NA") for column in self._header)
        self._lines.append(line)
        if not has_begun:
            self._write_afresh()
        elif new_columns:
            self._rewrite([*_lines_of(self._read()), line])
        elif replicas().is_first:
            once_free(lambda: self._append(line), self.filename)  # A spreadsheet may have it open.

    def _columns(self, logs: Logs) -> Iterable[str]:
        keys = sorted(logs)
        if not has_validation([*keys, *self._declared]):
            keys += [f"val_{key}" for key in keys]
        return dict.fromkeys(["epoch", *keys, *sorted(self._declared)])

    def _line(self, cells: Iterable[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self.sep).writerow(cells)
        return line.getvalue()

    def _write_afresh(self) -> None:
        """Leave in the file only the kept lines and those of this run."""
        kept = _lines_of(self._read())[: self._kept] if self._kept else []
        self._rewrite([*kept, *self._lines])

    def _append(self, line: str) -> None:
        size = os.path.getsize(self.filename) if os.path.exists(self.filename) else 0
        try:
            with open(self.filename, "ab") as file:
                file.write(line.encode(errors="backslashreplace"))
        except BaseException:
            with suppress(OSError):
                os.truncate(self.filename, size)  # A full disk may have taken a part of the row.
            raise

    def _rewrite(self, lines: list[str]) -> None:
        """Replace the file by `lines`. The columns that they lack are added, and their text is kept."""
        if not replicas().is_first:
            return
        with replacing(self.filename) as file:
            for number, row in enumerate(self._parse(lines)):
                text = "".join(row.lines)
                if row.cells and (missing := self._header[len(row.cells) :]):
                    added = self._line(missing if number == 0 else ["NA"] * len(missing))
                    text = text.rstrip("\r\n") + self.sep + added
                file.write(text.encode(errors="backslashreplace"))

    def state_dict(self) -> dict[str, Any]:
        return {"header": list(self._header), "kept": self._kept, "lines": list(self._lines)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Drop the rows that will be logged again, unless the file has been put to other use since."""
        rows, header = self._earlier_rows()
        since = self._parse(_lines_of(rows)[state["kept"] :])
        epochs = [epoch for row in since if (epoch := _epoch_of(row, header)) >= 0]
        # The run itself may have added columns after its backup.
        has_other_columns = header and header[: len(state["header"])] != state["header"]
        if has_other_columns or epochs != sorted(set(epochs)):
            return
        self._kept = state["kept"]
        self._lines = list(state["lines"])
        self._header = header if self._kept and rows else list(state["header"])
        if self._kept and not rows:  # The file is gone, and with it the header.
            self._kept = 0
            self._lines.insert(0, self._line(self._header))
        self._write_afresh()


def _epoch_of(row: _CsvRow, header: list[str]) -> int:
    """The number in the row's `epoch` cell, or -1 if there is none."""
    cell = dict(zip(header, row.cells, strict=False)).get("epoch", "").strip()
    return int(cell) if cell.isdecimal() else -1


def _lines_of(rows: list[_CsvRow]) -> list[str]:
    return [line for row in rows for line in row.lines]
