"""The one way in which torchfit writes a file: beside its place, synced, then renamed."""

from __future__ import annotations

import errno
import os
import stat
import sys
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from torchfit._distributed import replicas

FilePath = str | os.PathLike[str]

# What a file system answers when it has no locks, or cannot sync a folder.
_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_locked_files: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, so an orphaned DataLoader worker would keep them alive."""
    for file in _locked_files:
        if not file.closed:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_drop_inherited_locks)


def as_path(path: FilePath, argument: str = "path") -> str:
    """A path that the user gave, with `~` as the home folder."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"`{argument}` must be a path, as text or a pathlib.Path, but is {path!r}.")
    return os.path.expanduser(path)


@contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _create(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC | getattr(os, "O_NOFOLLOW", 0), 0o666)


def open_locked(path: FilePath, wait: bool) -> BinaryIO:
    """Create or open `path`, locked until it is closed or the process dies.

    The holder may rename or delete the file. Without `wait`, a taken lock raises BlockingIOError.
    """
    while True:
        file = open(path, "wb", opener=_create)  # noqa: SIM115
        _locked_files.add(file)
        try:
            if sys.platform != "win32":
                with _where_supported():
                    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    return file
        except BaseException:
            file.close()
            raise
        file.close()  # the last holder moved it away


def _partial_path(target: str) -> str:
    # One name per target, so the next write reuses what a killed process left behind.
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{zlib.crc32(os.fsencode(name)):08x}.torchfit-partial")


def remove_written(path: FilePath) -> None:
    """Delete a file of `atomic_write`, and any unfinished write of it."""
    for name in (_partial_path(_resolve(path)), path):
        with suppress(FileNotFoundError):
            os.unlink(name)


def _resolve(path: FilePath) -> str:
    path = as_path(path)
    return os.path.realpath(path) if os.path.islink(path) else path


def _existing_permissions(target: str) -> int | None:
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
    permissions = _existing_permissions(target)
    partial = _partial_path(target)
    try:
        file = open_locked(partial, wait=True)
    except OSError as error:  # it names the hidden file
        raise OSError(error.errno, error.strerror, target) from None
    with file:
        try:
            found = os.fstat(file.fileno())
            if found.st_size:
                file.truncate(0)
            if permissions not in (None, stat.S_IMODE(found.st_mode)):
                os.chmod(partial, permissions)  # type: ignore[arg-type]
            yield file
        except BaseException:
            with suppress(OSError):
                os.unlink(partial)
            raise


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
        if sys.platform == "win32":
            file.close()  # Windows renames no open file
        os.replace(file.name, target)
    if sys.platform != "win32":
        folder = os.open(os.path.dirname(target) or os.curdir, os.O_RDONLY)
        try:
            with _where_supported():
                os.fsync(folder)
        finally:
            os.close(folder)


def check_writable(path: FilePath) -> None:
    """Create the folders of `path`, and raise now what writing it would raise later."""
    if not replicas().is_first:
        return
    with _partial_file(_resolve(path)) as file:
        if sys.platform == "win32":
            file.close()
        os.unlink(file.name)
