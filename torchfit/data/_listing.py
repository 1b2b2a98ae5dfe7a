"""The classes and image files of a folder, in an order that is the same on every system."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Iterator

from torchvision.datasets.folder import IMG_EXTENSIONS

from torchfit.errors import unknown_name, warn

# Pillow needs a plug-in for HEIC. Such photos count all the same, so that none is left out silently.
_EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif", ".avif", ".heic", ".heif")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")
_PARTS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def _composed(name: str) -> str:
    """macOS may store "é" as two characters, where a keyboard types one."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [one for one in entries if not one.name.startswith(".") and one.name not in _SYSTEM_FOLDERS]
    return sorted(visible, key=lambda one: (_composed(one.name), one.name))


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(_EXTENSIONS) and not entry.is_dir()


def images_under(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images at any depth. Links are followed, except back to a folder `above`."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        if _is_image(entry):
            yield entry.path
        elif entry.is_dir():
            yield from images_under(entry.path, (*above, real))


def labelled_images(root: str, class_names: Iterable[str] | None) -> tuple[list[str], list[tuple[str, int]]]:
    """The names of the classes, and each image's path with the number of its class."""
    entries, above = _entries(root), (os.path.realpath(root),)
    found: dict[str, list[str]] = {}
    for entry in filter(os.DirEntry.is_dir, entries):
        found.setdefault(_composed(entry.name), []).extend(images_under(entry.path, above))
    loose = [entry.name for entry in filter(_is_image, entries)]
    if not any(found.values()):
        fix = " For images without classes, pass labels=None." if loose else ""
        raise ValueError(f"{root!r} must hold a folder of images for each class, but has none.{fix}")
    if loose:
        warn(f"{len(loose)} of the images in {root!r} are in no class folder and are left out: {loose[:3]}.")
    names = _found_names(root, found) if class_names is None else _given_names(root, found, class_names)
    return names, [(path, label) for label, name in enumerate(names) for path in found.get(name, ())]


def _found_names(root: str, found: dict[str, list[str]]) -> list[str]:
    if len(found) > 1 and {name.lower() for name in found} <= _PARTS:
        raise ValueError(
            f"The folders {list(found)} in {root!r} look like parts of a data set. Pass one of them as "
            "`directory`, or name them in `class_names` if they are classes."
        )
    if empty := [name for name, paths in found.items() if not paths]:
        warn(
            f"The folders {empty[:10]} in {root!r} hold no image, but count as classes. Remove them, or list "
            "the classes in `class_names`."
        )
    return list(found)


def _given_names(root: str, found: dict[str, list[str]], class_names: Iterable[str]) -> list[str]:
    names = [] if isinstance(class_names, str) else [_composed(str(name)) for name in class_names]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"`class_names` must list each class once, but is {class_names!r}.")
    if others := [name for name, paths in found.items() if paths and name not in names]:
        if not all(map(found.get, names)):  # Then one of the two may be a misspelling of the other.
            error = unknown_name("class folder", others[0], names)
            raise ValueError(f"{error} Rename that folder in {root!r}, or add it to `class_names`.")
        warn(f"The folders {others[:10]} in {root!r} are not in `class_names`, so they are left out.")
    return names
