"""Files that another program or another run uses too."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

FilePath = str | os.PathLike[str]
_R = TypeVar("_R")

# What a file system answers when it has no locks, or cannot sync a folder.
_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
# The seconds between tries, about ten in all. By then a virus scanner or a reader has closed the file.
_PAUSES = (0.01, 0.05, 0.2, *[0.5] * 20)


@contextmanager
def where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


@contextmanager
def locked(path: FilePath, wait: bool) -> Iterator[None]:
    """Hold the lock file `path` until the block ends or the process dies. The block's end deletes it.

    Without `wait`, a lock that is taken raises TimeoutError.
    """
    from filelock import FileLock  # At the top of the file it would slow `import torchfit` by a third.

    with ExitStack() as held:
        with where_supported():
            # A soft lock would outlive a job that was killed on another machine.
            held.enter_context(FileLock(path, blocking=wait, fallback_to_soft=False))
        try:
            yield
        finally:
            # Delete the file before releasing the lock, after which it may belong to the next holder.
            # Windows refuses this, but there filelock deletes the file itself.
            with suppress(OSError):
                os.unlink(path)


def once_free(change: Callable[[], _R], *paths: FilePath) -> _R:
    """Call `change` until it is allowed: Windows renames, replaces and deletes no file that is open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return change()
        time.sleep(pause)
    try:
        return change()
    except PermissionError as error:
        names = " or ".join(repr(os.fspath(path)) for path in paths)
        raise PermissionError(
            f"Cannot change {names}: a program has it open, or you lack the permission. The file is as it "
            "was. Close it in that program, or give another path."
        ) from error


def move(source: FilePath, target: FilePath) -> None:
    once_free(lambda: os.replace(source, target), source, target)
