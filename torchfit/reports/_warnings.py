"""Silencing warnings while other threads may be doing the same."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def ignored_warnings(pattern: str = "") -> Iterator[None]:
    """Ignore the warnings whose message starts with `pattern`.

    `warnings.catch_warnings` puts back all the filters that it found, another thread's temporary ones
    included. This adds one filter and takes that one away.
    """
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(pattern), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # The block may have reset the filters.
            filters.remove(entry)
