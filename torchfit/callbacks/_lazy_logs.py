"""A batch's logs, computed only if a hook reads them, because computing them waits for the accelerator."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torchfit._base.contracts import Logs


class LazyLogs(dict[str, Any]):
    """A real dict, since loggers test for one. Each of its methods fills it first."""

    def __init__(self, read: Callable[[], Logs]) -> None:
        super().__init__(loss=math.nan)  # json writes an empty dict without calling any of its methods.
        self._read: Callable[[], Logs] | None = read
        self.error: Exception | None = None  # Reading the logs may reveal that training has failed.

    def fill(self) -> None:
        if self._read is not None:
            try:
                logs = self._read()
            except Exception as error:
                self.error = error
                raise
            self._read = None
            super().clear()
            super().update(logs)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def filled(*args: Any, **kwargs: Any) -> Any:
        for logs in args:
            if isinstance(logs, LazyLogs):
                logs.fill()
        return method(*args, **kwargs)

    return filled


_OPERATORS = "getitem setitem delitem contains iter reversed len repr eq ne or ror ior"
_METHODS = "get keys values items copy pop popitem setdefault update clear"
for _name in [*_METHODS.split(), *(f"__{name}__" for name in _OPERATORS.split())]:
    setattr(LazyLogs, _name, _after_filling(getattr(dict, _name)))


def call_lazily(hooks: Sequence[Callable[[int, Logs], Any]], batch: int, read: Callable[[], Logs]) -> None:
    logs = LazyLogs(read)
    for hook in hooks:
        hook(batch, logs)
    if logs.error is not None:  # A hook that catches the error must not hide it.
        raise logs.error
    reference = weakref.ref(logs)
    del logs
    if (kept := reference()) is not None:  # A hook has kept the logs: fill them while they are current.
        kept.fill()
