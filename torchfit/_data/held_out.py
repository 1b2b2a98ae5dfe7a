"""The rows that `validation_split` holds out of a Dataset, which must be read without augmentation."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import Dataset

from torchfit._base.checksums import digest
from torchfit._data.epochs import has_users_hooks
from torchfit._data.indexed import IndexedSource, Span
from torchfit._data.kinds import Adapter, adapter_for
from torchfit._data.source import Source
from torchfit._data.tables import Table
from torchfit._data.vision import is_vision_transform
from torchfit.errors import warn

_ATTRIBUTES = ("transform", "transforms", "target_transform")
# Those of torchvision's random transforms that leave the size and type of an image as they are.
_AUGMENTATIONS = (
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide", "RandomApply"),
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine", "RandomPerspective"),
    *("ColorJitter", "RandomPhotometricDistort", "RandomChannelPermutation", "RandomGrayscale"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomEqualize", "RandomErasing", "ElasticTransform", "GaussianBlur", "GaussianNoise"),
)
_RANGES = ("degrees", "sigma", "brightness", "contrast", "saturation", "hue", "scale", "shear")
_ADVICE = "Make a second Dataset without that, and pass a Subset of it as `validation_data`."


def held_out_rows(source: IndexedSource) -> Source:
    """`source` without its random transforms. If some are unknown, all stay, with a warning."""
    if isinstance(source.data, Table):
        return source
    held = _HeldOut(source.data, source.order, source.size)
    if isinstance(held.table(), Table) or not held.is_random():
        return held
    warn(
        f"The held-out rows of {type(source.data).__name__} differ each time they are read, so they are "
        f"scored with random augmentation. {_ADVICE}"
    )
    # It is all or nothing, since an image and its mask may be meant to be flipped alike.
    return replace(held, is_plain=False, first_read=None)


def for_scoring(dataset: Any) -> Any:
    """`dataset`, or a shallow copy of it without its random transforms, for the held-out parts of a split."""
    if isinstance(dataset, Table) or (plain := _without_augmentation(dataset)) is dataset:
        return dataset
    held = held_out_rows(IndexedSource(dataset, Span(range(len(dataset)), False), 1))
    return plain if getattr(held, "is_plain", True) else dataset


@dataclass(eq=False, repr=False)
class _HeldOut(IndexedSource):
    is_plain: bool = True
    first_read: str | None = None  # the digest of some rows, for as long as they are watched

    def __post_init__(self) -> None:
        super().__post_init__()
        self.origin = None  # training tells the data set of each epoch

    def adapter(self) -> Adapter:
        # Made anew for each pass, because a callback may have swapped the transform.
        return adapter_for(_without_augmentation(self.data) if self.is_plain else self.data)

    def is_random(self) -> bool:
        rows = self._spots(times=2)
        self.first_read = digest(rows[: len(rows) // 2])
        return self.first_read != digest(rows[len(rows) // 2 :])

    def batches(self, start: int = 0) -> Iterator[Any]:
        is_watched = self.first_read is not None and has_users_hooks(self.data)
        if is_watched and digest(self._spots()) != self.first_read:
            self.first_read = None
            warn(
                f"The rows that `validation_split` holds out of {type(self.data).__name__} change from epoch "
                f"to epoch, so they are augmented, or are shuffled in among the training rows. {_ADVICE}"
            )
        return super().batches(start)


def _without_augmentation(dataset: Any) -> Any:
    """A shallow copy of `dataset` without torchvision's random transforms, or itself if it has none."""
    held = getattr(dataset, "__dict__", {})
    changed = {}
    for name, value in held.items():
        if name in _ATTRIBUTES:
            plain = _without_random_steps(value)
        elif isinstance(value, Dataset) or name == "dataset":
            plain = _without_augmentation(value)
        elif name == "datasets" and type(value) in (list, tuple):
            plain = type(value)(map(_without_augmentation, value))
            plain = value if list(map(id, plain)) == list(map(id, value)) else plain
        else:
            continue
        if plain is not value:
            changed[name] = plain
    # A copy that closes its files as it goes would close those of the original.
    if not changed or hasattr(type(dataset), "__del__") or isinstance(dataset, (list, dict)):
        return dataset
    twin = object.__new__(type(dataset))
    vars(twin).update(held | changed)
    return twin


def _without_random_steps(transform: Any) -> Any:
    """What `transform` does to an image apart from augmenting it. It is itself if it has no such steps."""
    # This is a data set's pair of transforms, for the image and the target.
    if type(transform).__name__ == "StandardTransform":
        return _without_augmentation(transform)
    if is_vision_transform(transform, "Compose"):
        steps = list(map(_without_random_steps, transform.transforms))
        if list(map(id, steps)) == list(map(id, transform.transforms)):
            return transform
        plain = copy.copy(transform)
        plain.transforms = [step for step in steps if step is not _unchanged] or [_unchanged]
        return plain
    if is_vision_transform(transform, "RandomCrop", "RandomResizedCrop"):
        return _central_crop(transform)
    is_known = is_vision_transform(transform, *_AUGMENTATIONS)
    return _unchanged if is_known and not _is_constant(transform) else transform


def _central_crop(crop: Any) -> Any:
    """The transform that gives images of the same size as a random crop does."""
    is_v2 = ".v2." in type(crop).__module__
    transforms = sys.modules["torchvision.transforms.v2" if is_v2 else "torchvision.transforms"]
    central = transforms.CenterCrop(crop.size)
    if type(crop).__name__ == "RandomCrop":
        return central
    height, width = crop.size
    size = height if height == width else crop.size  # one number keeps the image's proportions
    return transforms.Compose(
        [transforms.Resize(size, crop.interpolation, antialias=crop.antialias), central]
    )


def _is_constant(transform: Any) -> bool:
    """Whether a random transform always does the same, as RandomRotation((90, 90)) does. It must stay."""
    if hasattr(transform, "p"):
        return bool(transform.p == 1)
    settings = [getattr(transform, name, None) for name in _RANGES]
    ranges = [one for one in settings if isinstance(one, (list, tuple)) and len(one) == 2 and any(one)]
    is_elastic = type(transform).__name__ == "ElasticTransform"  # its `sigma` has a value for each axis
    return bool(ranges) and not is_elastic and all(low == high for low, high in ranges)


def _unchanged(*inputs: Any) -> Any:
    return inputs[0] if len(inputs) == 1 else inputs
