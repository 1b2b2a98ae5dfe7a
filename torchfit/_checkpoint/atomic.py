"""The one way in which torchfit writes a file: beside its place, synced, then renamed."""

from __future__ import annotations

import os
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import BinaryIO

from torchfit._base.replicas import replicas
from torchfit._checkpoint.sharing import FilePath as FilePath
from torchfit._checkpoint.sharing import locked, once_free, where_supported

_FORBIDDEN_IN_NAMES = '<>:"|?*' if sys.platform == "win32" else ""


def as_path(path: FilePath, argument: str = "path") -> str:
    """A path that the user gave, with `~` as the home folder."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"`{argument}` must be a path, as text or a pathlib.Path, but is {path!r}.")
    return os.path.expanduser(path)


def check_name(path: str) -> None:
    """Windows would take what follows a colon for a hidden stream of another file."""
    if found := set(os.path.splitdrive(path)[1]) & set(_FORBIDDEN_IN_NAMES):
        raise OSError(
            f"Cannot write {path!r}: Windows allows no {min(found)!r} in a name. Give another path."
        )


def _hidden_path(target: str, kind: str) -> str:
    # The name depends on the target alone, so the next write clears what a killed one has left.
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{zlib.crc32(os.fsencode(name.lower())):08x}.torchfit-{kind}")


def _remove(path: FilePath) -> None:
    with suppress(FileNotFoundError):
        once_free(partial(os.unlink, path), path)


def remove_written(path: FilePath) -> None:
    """Delete a file of `atomic_write`, and what an unfinished write of it has left."""
    target = _resolve(path)
    for name in (_hidden_path(target, "partial"), _hidden_path(target, "lock"), path):
        _remove(name)


def _resolve(path: FilePath) -> str:
    path = as_path(path)
    return os.path.realpath(path) if os.path.islink(path) else path


def _existing_permissions(target: str) -> int | None:
    check_name(target)
    folder, name = os.path.split(target)
    try:
        mode = os.stat(target).st_mode if name else stat.S_IFDIR
    except FileNotFoundError:
        os.makedirs(folder or os.curdir, exist_ok=True)
        return None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"Cannot write {target!r}: it is a folder. Give the path of a file.")
    if not stat.S_ISREG(mode):
        raise OSError(f"Cannot write {target!r}: it is not a regular file. Give another path.")
    if not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {target!r}: it is read-only. Give another path.")
    return stat.S_IMODE(mode)


@contextmanager
def _partial_file(target: str) -> Iterator[BinaryIO]:
    """An empty file beside `target`, which is deleted after the block unless the block has renamed it."""
    permissions = _existing_permissions(target)
    name = _hidden_path(target, "partial")
    with ExitStack() as cleanup:
        try:
            # The lock is a file of its own, since the partial one must be closed before it is renamed.
            cleanup.enter_context(locked(_hidden_path(target, "lock"), wait=True))
            _remove(name)
            cleanup.callback(_remove, name)
            file = cleanup.enter_context(open(name, "xb"))
        except OSError as error:
            if error.filename:
                error.filename = target  # not the hidden file
            raise
        if permissions not in (None, stat.S_IMODE(os.fstat(file.fileno()).st_mode)):
            os.chmod(name, permissions)  # type: ignore[arg-type]
        yield file


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` once the block has ended without an error, and not before.

    Of several processes the first alone writes, and the others wait for it.
    """
    group = replicas()
    with (
        group.together("writing a file"),
        replacing(path) if group.is_first else open(os.devnull, "wb") as file,
    ):
        yield file


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """`atomic_write` by this process alone."""
    target = _resolve(path)
    with _partial_file(target) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()
        once_free(partial(os.replace, file.name, target), target)
    if sys.platform != "win32":  # Windows opens no folder
        folder = os.open(os.path.dirname(target) or os.curdir, os.O_RDONLY)
        try:
            with where_supported():
                os.fsync(folder)
        finally:
            os.close(folder)


def check_writable(path: FilePath) -> None:
    """Create the folders of `path`, and raise now what writing it would raise later."""
    if replicas().is_first:
        with _partial_file(_resolve(path)):
            pass
