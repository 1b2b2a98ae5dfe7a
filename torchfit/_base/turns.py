"""Calls from several threads take turns at a module, since modes and hooks are shared by all who use it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

# Every layer has an entry, so two models that share a backbone also share a lock.
_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()
_assigning = threading.Lock()


def _forget_locks() -> None:
    """In a forked child, such as a DataLoader's worker, the threads that held them do not exist."""
    global _assigning
    _assigning = threading.Lock()
    _LOCKS.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)


class Turn:
    """Holds the locks of some layers while its block runs. A thread that has the turn may take it again."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        with _assigning:
            known = {layer: _LOCKS.get(layer) for layer in layers}
            # All threads take several locks in the same order, so that none waits for another in a circle.
            self._locks = sorted({lock for lock in known.values() if lock}, key=id) or [threading.RLock()]
            for layer in [layer for layer, lock in known.items() if lock is None]:
                _LOCKS[layer] = self._locks[0]

    @classmethod
    def at(cls, modules: Iterable[nn.Module]) -> Turn:
        return cls(layer for module in modules for layer in module.modules())

    def __enter__(self) -> None:
        for taken, lock in enumerate(self._locks):
            try:
                lock.acquire()
            except BaseException:  # Ctrl-C while waiting
                self._release(self._locks[:taken])
                raise

    def __exit__(self, *_: object) -> None:
        self._release(self._locks)

    @staticmethod
    def _release(locks: list[threading.RLock]) -> None:
        for lock in locks:
            lock.release()


class ProcessWide:
    """A setting of the whole process. The first thread to enter makes it, and the last to leave undoes it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setting, self._lock, self._blocks, self._undo = setting, threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._undo.enter_context(self._setting())
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()
