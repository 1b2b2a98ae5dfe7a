"""A note on a saved file, such as the scores of a checkpoint, which is written in one piece with the file.

It goes where no reader of the weights looks: into a zip archive's comment, or into safetensors' metadata.
It reaches the writer through a context, because the call between them is `Model.save`, which users override.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_NOTE: ContextVar[str] = ContextVar("note", default="")


@contextmanager
def noting(note: dict[str, Any]) -> Iterator[None]:
    """Put `note` on the files that are saved inside the block."""
    token = _NOTE.set(json.dumps(note))
    try:
        yield
    finally:
        _NOTE.reset(token)


def pending_note() -> str:
    """The note for a file that is being written, as JSON. It is empty outside `noting`."""
    return _NOTE.get()
