"""The files of an ImageFolder, decoded on several threads, and kept for the later epochs of one call."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor

from torchfit._data.vision import TO_TENSOR, FixedImageStep, is_vision_transform
from torchfit._fast.augmentation import in_turn

# A `fit` keeps at most 256 MB of images in all.
_KEPT_BYTES = {"fit": 192 << 20, "validation": 64 << 20}
_BYTES_PER_ENTRY = 1024  # the Python objects around the pixels
# Smaller files are decoded mostly by Python code, for which threads only wait on each other.
_BYTES_WORTH_THREADS = 8 << 10
# These draw no random number, and leave a uint8 image as uint8.
_FIXED = ("Resize", "CenterCrop", "Grayscale", "Pad", "RGB", "PILToTensor", "ToImage")


class _Stamp(NamedTuple):
    """What tells that a file has changed, or that another has taken its place."""

    size: int
    modified: int
    changed: int
    inode: int


def has_stock_loader(folder: Any) -> bool:
    if isinstance(folder.loader, FixedImageStep):
        return True
    module = sys.modules["torchvision.datasets.folder"]
    loaders = (module.default_loader, module.pil_loader)
    is_unpatched = all(getattr(one, "__globals__", None) is vars(module) for one in loaders)
    is_pil = sys.modules["torchvision"].get_image_backend() == "PIL"
    return is_unpatched and is_pil and any(folder.loader is one for one in loaders)


def fixed_start(transforms: list[Any]) -> list[Any]:
    """The first steps of a pipeline, as far as they give the same uint8 image each time."""
    return list(takewhile(_is_fixed, transforms))


def _is_fixed(step: Any) -> bool:
    return isinstance(step, FixedImageStep) or is_vision_transform(step, *_FIXED)


class ImageFiles:
    """Keeps the first images, up to `limit` bytes. Each epoch reads all, so evicting would not gain."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._kept: dict[Any, tuple[_Stamp, Any]] = {}
        self._settings = ""  # of the steps that the kept images have been through

    @classmethod
    def for_call(cls, call: str, *, is_reread: bool) -> ImageFiles:
        return cls(_KEPT_BYTES.get(call, 0) if is_reread else 0)

    def first_of(self, folder: Any, start: list[Any], count: int) -> Any:
        """The folder's first image, if `count` of its size fit into the limit, and else None."""
        if not self.limit:
            return None
        try:
            (image,) = self.read(folder, [0], start, 1)
        except Exception:  # the loader will raise it, if it reads that file at all
            return None
        return image if count * _size(image) <= self.limit else None

    def read(
        self, folder: Any, rows: list[int], start: list[Any], threads: int
    ) -> Generator[Any, None, None]:
        """The images of `rows` after the steps `start`, each a private one. Closing ends the threads."""
        self._follow([folder.loader, *start])
        paths = [folder.samples[row][0] for row in rows]
        # A file is stamped before it is read, so that a change in between shows the next time.
        stamps = list(map(_stamp, paths))
        kept = list(map(self._find, paths, stamps))
        missing = [place for place, image in enumerate(kept) if image is None]
        size = sum(stamp.size for place in missing if (stamp := stamps[place]))
        is_threaded = threads > 1 and len(missing) > 1 and size >= len(missing) * _BYTES_WORTH_THREADS
        # Steps on tensors stay on this thread, since torch would start a pool of its own for each other.
        on_pil = list(takewhile(lambda step: not is_vision_transform(step, *TO_TENSOR), start))
        decode = partial(in_turn, [folder.loader, *on_pil])
        unread = [paths[place] for place in missing]
        with closing(_in_order(decode, unread, threads if is_threaded else 1)) as decoded:
            for path, stamp, found in zip(paths, stamps, kept, strict=True):
                image = in_turn(start[len(on_pil) :], next(decoded)) if found is None else found
                if found is not None or self._keep(path, stamp, image):
                    image = image.clone() if isinstance(image, Tensor) else image.copy()
                yield image

    def _follow(self, start: list[Any]) -> None:
        """Drop all images if the steps differ. Their values count, since a callback may edit one in place."""
        settings = repr([(type(step), vars(step)) for step in start])
        if settings != self._settings:
            self._settings, self._kept, self.used = settings, {}, 0

    def _find(self, path: Any, stamp: _Stamp | None) -> Any:
        known, image = self._kept.get(path, (stamp, None))
        if known == stamp:
            return image
        del self._kept[path]
        self.used -= _size(image)
        return None

    def _keep(self, path: Any, stamp: _Stamp | None, image: Any) -> bool:
        size = _size(image)
        if stamp is None or path in self._kept or self.used + size > self.limit:
            return False
        self._kept[path] = stamp, image
        self.used += size
        return True


def _stamp(path: Any) -> _Stamp | None:
    try:
        status = os.stat(path)
    except (OSError, TypeError, ValueError):  # opening it will raise the plain loader's error
        return None
    return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _size(image: Any) -> int:
    if isinstance(image, Tensor):
        return _BYTES_PER_ENTRY + image.untyped_storage().nbytes()
    # PIL stores a colour pixel in four bytes, and carries the file's EXIF data and colour profile along.
    pixels: int = image.width * image.height * (1 if image.mode == "L" else 4)
    return _BYTES_PER_ENTRY + pixels + sum(map(sys.getsizeof, image.info.values()))


def _in_order(decode: Callable[[Any], Any], paths: list[Any], threads: int) -> Generator[Any, None, None]:
    """`map(decode, paths)`. The threads stay only a little ahead, since whole photographs are large."""
    if threads == 1:
        yield from map(decode, paths)
        return
    with ThreadPoolExecutor(threads, "torchfit-images") as pool:
        ahead: deque[Future[Any]] = deque()
        for path in paths:
            ahead.append(pool.submit(decode, path))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
