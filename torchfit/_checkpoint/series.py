"""The files that one ModelCheckpoint has written, of which it keeps some.

A file's own note says whose it is, and under which name it was written. So a file that someone has replaced,
renamed or copied is not of the series, and one that was written after the latest backup still is.
"""

from __future__ import annotations

import glob
import os
import string
import uuid
from collections.abc import Sequence
from typing import Any

from torchfit._checkpoint.atomic import remove_written
from torchfit._checkpoint.notes import read_note
from torchfit.errors import warn


class Series:
    """Of several processes, only the first may call the methods that look at files."""

    def __init__(self, filepath: str) -> None:
        self._folder = os.path.dirname(filepath.partition("{")[0]) or os.curdir
        parts = string.Formatter().parse(filepath)
        self._pattern = "".join(glob.escape(text) + ("*" if field else "") for text, field, _, _ in parts)
        self.names: list[str] = []  # its random name, and those that it had before a restart
        self._paths: set[str] = set()
        self._has_resumed = False

    def begin(self) -> None:
        self.names = self.names or [uuid.uuid4().hex]

    def resume(self, names: Sequence[str]) -> None:
        self.names = list(dict.fromkeys([*names, *self.names]))
        self._has_resumed = True

    def notes(self) -> dict[str, dict[str, Any]]:
        """The note of each file that is still as it was written, by absolute path, the oldest first."""
        if self._has_resumed:
            self._paths.update(map(os.path.abspath, glob.glob(self._pattern)))
            self._has_resumed = False
        notes = {path: read_note(path) for path in self._paths}
        self._paths = {
            path
            for path, note in notes.items()
            if note.get("series") in self.names and note.get("name") == self._name_of(path)
        }
        return {path: notes[path] for path in sorted(self._paths, key=lambda path: notes[path]["number"])}

    def _name_of(self, path: str) -> str:
        return os.path.relpath(path, self._folder)

    def next_note(self, path: str) -> dict[str, Any]:
        number = 1 + max((note["number"] for note in self.notes().values()), default=0)
        return {"series": self.names[0], "name": self._name_of(path), "number": number}

    def add(self, path: str) -> None:
        if not os.path.isfile(path) or read_note(path).get("series") not in self.names:
            raise ValueError(
                f"ModelCheckpoint cannot `keep` track of {path!r}, which torchfit did not write. Have your "
                "own `save` or `save_weights` pass its path to that of Model, or leave `keep` out."
            )
        self._paths.add(os.path.abspath(path))

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._paths.discard(path)
            try:
                if not os.path.islink(path):  # A link is the user's.
                    remove_written(path)
            except OSError as error:  # A file too many is no reason to stop training.
                warn(f"An old checkpoint stays. {error}")
