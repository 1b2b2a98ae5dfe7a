"""torch's zip archive: written atomically, and read with its checksums checked and no code run."""

from __future__ import annotations

import os
import pickle
import zipfile
from collections import OrderedDict
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, BinaryIO

import torch

from torchfit._checkpoint.atomic import FilePath, atomic_write
from torchfit._checkpoint.encoding import decode, encode

FORMAT_VERSION = 1
_VERSION_WITHOUT_BASE = 2  # so that a release which would not check the base refuses the file
# The JSON text that `notes.noting` wants on saved files. It cannot be an argument, because it has to pass
# through `Model.save`, which users override.
PENDING_NOTE: ContextVar[str] = ContextVar("note", default="")
_LIGHTNING_KEY = "pytorch-lightning_version"
_ZIP_MAGIC = b"PK\x03\x04"
_HDF5_MAGIC = b"\x89HDF"
_FOLDER_ATTRIBUTE = 0x10
_LONGEST_COMMENT = 0xFFFF


def write_archive(path: FilePath, state: Any) -> None:
    encoded = encode(state)
    with atomic_write(path) as file:
        try:
            torch.save(encoded, file)
        except RuntimeError as error:
            # When a write fails, torch fails again while closing the archive and hides the reason.
            if isinstance(error.__context__, (OSError, KeyboardInterrupt, SystemExit)):
                raise error.__context__ from None
            raise
        _add_comment(file, PENDING_NOTE.get().encode())


def _add_comment(file: BinaryIO, comment: bytes) -> None:
    # A zip archive ends with two bytes that give the length of the comment after them.
    if 0 < len(comment) <= _LONGEST_COMMENT:
        file.seek(-2, os.SEEK_END)
        file.write(len(comment).to_bytes(2, "little") + comment)


def unreadable(path: FilePath, reason: str) -> ValueError:
    return ValueError(f"Cannot load {os.fspath(path)!r}: {reason}")


def open_for_reading(path: FilePath) -> BinaryIO:
    if os.path.isdir(path):
        raise IsADirectoryError(f"Cannot load {os.fspath(path)!r}: it is a folder. Give the path of a file.")
    if not os.path.getsize(path):
        raise unreadable(path, "the file is empty.")
    return open(path, "rb")


def _check_checksums(file: BinaryIO) -> None:
    """torch writes a CRC-32 for each record, unless told not to, but never reads one."""
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        damaged = archive.testzip() if any(record.CRC for record in records) else None
    if damaged is not None:
        raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
    # torch skips a record that is marked as a folder, and would leave its tensor uninitialised.
    if any(record.file_size and record.external_attr & _FOLDER_ATTRIBUTE for record in records):
        raise zipfile.BadZipFile("a record is marked as a folder")


class _Unread:
    """Stands in for a class or function that a file names, and does nothing."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _UnreadDict:
    """Stands in for a subclass of dict. torch's unpickler puts items only into the standard dicts."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _load(file: BinaryIO) -> Any:
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True, mmap=False)


def _load_lightning(file: BinaryIO, unsafe: list[str]) -> dict[str, Any] | None:
    """The weights of a Lightning checkpoint whose hyperparameters hold objects (a path, a Namespace)."""
    stand_ins: list[Any] = [
        (_UnreadDict if name.lower().endswith("dict") else _Unread, name) for name in unsafe
    ]
    try:
        with torch.serialization.safe_globals(stand_ins):
            content = _load(file)
        return {_LIGHTNING_KEY: content[_LIGHTNING_KEY], "state_dict": encode(content["state_dict"])}
    except (pickle.UnpicklingError, LookupError, TypeError):
        return None


def _refuse_keras(path: FilePath, file: BinaryIO) -> None:
    """Recognise a Keras file by its content, since torchfit's own files may have any name."""
    start = file.read(4)
    kind = None
    if start == _HDF5_MAGIC:
        kind = "an HDF5 file, as Keras writes them"
    elif start == _ZIP_MAGIC:
        # A damaged archive gets its own message later.
        with suppress(Exception), zipfile.ZipFile(file) as archive:
            if {"config.json", "metadata.json"} <= set(archive.namelist()):
                kind = "a Keras model"
    if kind is not None:
        raise unreadable(
            path,
            f"it is {kind}, and this method reads torch's files and safetensors. Convert the model with "
            "torchfit.from_keras(path), or from_keras(architecture, weights=path) for weights alone.",
        )
    file.seek(0)


def read_archive(path: FilePath) -> Any:
    """What `torch.save` wrote, on the CPU."""
    with open_for_reading(path) as file:
        _refuse_keras(path, file)
        unsafe: list[str] = []  # the classes and functions that the file would have torch import
        try:
            if file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
                _check_checksums(file)
                file.seek(0)
                unsafe = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
            content = decode(_load_lightning(file, unsafe) if unsafe else _load(file))
        except MemoryError:
            raise
        except pickle.UnpicklingError as error:
            raise unreadable(path, "it is not a file of weights, or it would run code.") from error
        except Exception as error:  # damaged bytes can raise nearly anything
            reason = f"it is truncated, corrupted or not a file of weights ({type(error).__name__}: {error})."
            raise unreadable(path, reason) from error
    if unsafe and content is None:
        raise unreadable(
            path,
            f"it would run code ({', '.join(unsafe[:5])}). If you trust it, read it with torch.load and save "
            "the module's state_dict() alone.",
        )
    return content


def write_versioned(path: FilePath, kind: str, content: dict[str, Any]) -> None:
    version = _VERSION_WITHOUT_BASE if "base" in content else FORMAT_VERSION
    write_archive(path, {"format": f"torchfit.{kind}", "format_version": version, **content})


def is_versioned(path: FilePath, content: Any, kind: str) -> bool:
    """Whether `content` is our file of this kind. One of a later version is an error."""
    if not (isinstance(content, dict) and content.get("format") == f"torchfit.{kind}"):
        return False
    version = content.get("format_version")
    if version not in (FORMAT_VERSION, _VERSION_WITHOUT_BASE):
        raise unreadable(
            path,
            f"it has format version {version!r}, and this release of torchfit reads versions up to "
            f"{_VERSION_WITHOUT_BASE}. Upgrade torchfit.",
        )
    return True


def read_versioned(path: FilePath, kind: str, advice: str) -> dict[str, Any]:
    content = read_archive(path)
    if not is_versioned(path, content, kind):
        raise unreadable(path, f"it is not a torchfit {kind} file. {advice}")
    return content
