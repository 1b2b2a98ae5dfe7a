"""A note on a saved file, such as the scores of a checkpoint, which is written in one piece with the file.

The note goes where no reader of the weights looks: into a zip archive's comment, or safetensors' metadata.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchfit._checkpoint.archive import PENDING_NOTE
from torchfit._checkpoint.safetensors import is_safetensors, read_safetensors_metadata


@contextmanager
def noting(note: dict[str, Any]) -> Iterator[None]:
    """Put `note` on the files that are saved inside the block."""
    token = PENDING_NOTE.set(json.dumps(note))
    try:
        yield
    finally:
        PENDING_NOTE.reset(token)


def read_note(path: str) -> dict[str, Any]:
    """The note on a file. It is empty if the file is damaged, or if another program wrote it."""
    try:
        if is_safetensors(path):
            note = json.loads(read_safetensors_metadata(path)["note"])
        else:
            with zipfile.ZipFile(path) as archive:
                note = json.loads(archive.comment)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile):
        return {}
    return note if isinstance(note, dict) else {}
