"""A folder of images as torchvision's own `ImageFolder`, so that every fast path for those applies."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder, VisionDataset

from torchfit._base.devices import HOST
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data.vision import is_vision_transform, unpack
from torchfit.data._decoding import ImageOpener, ResizeInProportion
from torchfit.data._listing import images_under, labelled_images
from torchfit.errors import check_count, checks_keywords, unknown_name
from torchfit.model_selection._split import deal

_MODES = {"rgb": "RGB", "grayscale": "L", "rgba": "RGBA"}
_INTERPOLATIONS = ("bilinear", "nearest", "bicubic", "lanczos", "box", "hamming")
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class UnlabelledImages(VisionDataset):  # type: ignore[misc]
    def __init__(
        self, root: str, paths: list[str], loader: ImageOpener, transform: Any, is_own_target: bool
    ) -> None:
        super().__init__(root, transform=transform)
        self.loader, self.file_paths, self.is_own_target = loader, paths, is_own_target

    def __len__(self) -> int:
        return len(self.file_paths)

    def __getitem__(self, index: int) -> Any:
        image = self.transform(self.loader(self.file_paths[index]))
        return (image, image) if self.is_own_target else image


@checks_keywords
def images_from_directory(
    directory: str | os.PathLike[str],
    image_size: int | Sequence[int],
    *,
    validation_split: float | None = None,
    augment: bool | Callable[[Any], Any] | None = False,
    normalize: Any = None,
    class_names: Iterable[str] | None = None,
    labels: Literal["inferred", "input"] | None = "inferred",
    color_mode: Literal["rgb", "grayscale", "rgba"] = "rgb",
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    seed: int | None = 0,
) -> Any:
    """A Dataset of `(image, class index)` from a directory that has a folder for each class.

    Each image is a float32 tensor of shape (channels, height, width), from 0 to 1 before `normalize`.

    Args:
        image_size: (height, width), or one number for a square.
        validation_split: The share of each class to hold out. `seed` and the files' names decide which.
        augment: True flips the training images and shifts them by up to an eighth. A transform of your own
            gets each resized PIL image, and returns an image or a tensor of the same size.
        normalize: "imagenet", `(mean, std)`, or an object that has both, such as `weights.transforms()`.
        class_names: The classes in the order of their indices, where a folder may lack some.
        labels: None gives the images alone, from any depth, for `predict`. "input" gives each as its own
            target, for an autoencoder.
        crop_to_aspect_ratio, pad_to_aspect_ratio: Keep the proportions, where the default stretches.

    Returns:
        One Dataset, or `(train, validation)` with a `validation_split`. Each has `.class_names` and
        `.file_paths`.
    """
    if color_mode not in _MODES:
        raise unknown_name("`color_mode`", color_mode, _MODES)
    if not (labels is None or (isinstance(labels, str) and labels in ("inferred", "input"))):
        raise ValueError("`labels` must be 'inferred', for the names of the folders, 'input' or None.")
    share = validation_split or 0
    if not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
        raise ValueError(f"`validation_split` must be a number between 0 and 1, but is {share!r}.")
    check_count("seed", seed, minimum=0)
    root, size = os.path.expanduser(directory), _height_and_width(image_size)
    loader = ImageOpener(_MODES[color_mode])
    resize = _resizing(size, interpolation, crop_to_aspect_ratio, pad_to_aspect_ratio)
    scaling = _normalizing(normalize, channels=len(loader.mode))
    training = transforms.Compose([resize, *_augmenting(augment, size, loader.mode), *scaling])
    if labels == "inferred":
        names, samples = labelled_images(root, class_names)
    elif class_names is not None:
        raise ValueError(f"`class_names` needs classes, but `labels` is {labels!r}.")
    elif not (samples := [(path, 0) for path in images_under(root)]):
        raise ValueError(f"{root!r} holds no image.")

    def dataset(samples: list[tuple[str, int]], transform: Any) -> Any:
        if labels == "inferred":
            return _image_folder(root, names, samples, loader, transform)
        return UnlabelledImages(root, [path for path, _ in samples], loader, transform, labels == "input")

    if not share:
        return dataset(samples, training)
    parts = deal(len(samples), (1 - share, share), np.array([label for _, label in samples]), None, seed)
    plain = transforms.Compose([resize, transforms.ToTensor(), *scaling])
    return tuple(
        dataset([samples[row] for row in sorted(rows.tolist())], transform)
        for rows, transform in zip(parts, (training, plain), strict=True)
    )


def _image_folder(
    root: str, names: list[str], samples: list[tuple[str, int]], loader: ImageOpener, transform: Any
) -> ImageFolder:
    # Its own constructor would list the files again, and take hidden folders for classes.
    folder = ImageFolder.__new__(ImageFolder)
    VisionDataset.__init__(folder, root, transform=transform)
    folder.loader, folder.extensions = loader, None
    folder.classes = folder.class_names = list(names)
    folder.class_to_idx = {name: label for label, name in enumerate(names)}
    folder.samples = folder.imgs = samples
    folder.file_paths, folder.targets = map(list, zip(*samples, strict=True))
    return folder


def _height_and_width(image_size: Any) -> tuple[int, int]:
    sides = list(image_size) if np.iterable(image_size) else [image_size] * 2
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and int(side) > 0 for side in sides):
        raise ValueError(f"`image_size` must be (height, width) or one whole number, but is {image_size!r}.")
    return int(sides[0]), int(sides[1])


def _resizing(size: tuple[int, int], interpolation: str, crops: bool, pads: bool) -> Any:
    if interpolation not in _INTERPOLATIONS:
        raise unknown_name("`interpolation`", interpolation, _INTERPOLATIONS)
    if crops and pads:
        raise ValueError("Pass only one of `crop_to_aspect_ratio` and `pad_to_aspect_ratio`.")
    if crops or pads:
        return ResizeInProportion(*size, interpolation, pads)
    return transforms.Resize(size, transforms.InterpolationMode(interpolation))


def _normalizing(normalize: Any, channels: int) -> list[Any]:
    if normalize is None:
        return []
    pair = _IMAGENET if isinstance(normalize, str) and normalize.lower() == "imagenet" else normalize
    try:
        pair = pair if np.iterable(pair) else (pair.mean, pair.std)
        mean, std = (np.broadcast_to(np.asarray(one, float), channels) for one in pair)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"`normalize` must be 'imagenet', (mean, std) or a pretrained network's weights.transforms(), "
            f"with a value for each of the {channels} channels, but is {normalize!r}."
        ) from error
    if not ((std > 0) & (std <= 1) & (abs(mean) <= 1)).all():
        raise ValueError(f"`normalize` must suit pixels from 0 to 1, but has the mean {mean} and std {std}.")
    return [transforms.Normalize(mean.tolist(), std.tolist())]


def _augmenting(augment: Any, size: tuple[int, int], mode: str) -> list[Any]:
    """The steps from a resized PIL image to a float tensor, for training."""
    if augment is None or augment is False:
        return [transforms.ToTensor()]
    if augment is True:  # Both steps run on whole batches.
        shift = transforms.RandomCrop(size, (size[1] // 8, size[0] // 8), padding_mode="reflect")
        return [shift, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    if not callable(augment) or isinstance(augment, type):
        raise TypeError(
            f"`augment` must be True, False or one transform, as a Compose is, but is {augment!r}."
        )
    if any(is_vision_transform(step, "Normalize") for step in unpack(augment)):
        raise ValueError(
            "`augment` holds Normalize, which validation would lack. Pass that step as `normalize` instead."
        )
    with preserved(saved_random_state(HOST)):
        trial = augment(Image.new(mode, size[::-1], "grey"))
    to_float = (
        transforms.ConvertImageDtype(torch.float32) if torch.is_tensor(trial) else transforms.ToTensor()
    )
    if (shape := tuple(to_float(trial).shape)) != (len(mode), *size):
        raise ValueError(
            f"`augment` must keep the shape {(len(mode), *size)}, which validation has, but gives {shape}. "
            "Give its crops the size of `image_size`."
        )
    return [augment, to_float]
