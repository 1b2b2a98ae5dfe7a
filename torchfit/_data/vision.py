"""torchvision's data sets of images in memory, read as a table under the transforms that are known."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._base.torch_internals import has_hooks
from torchfit._data.memory import blank, pick
from torchfit._data.stock import is_stock
from torchfit._data.tables import Table

_GREY = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST")
_COLOUR = ("CIFAR10", "CIFAR100")
_FOLDERS = ("ImageFolder", "DatasetFolder")
TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")
_ELEMENTWISE = ("Normalize", "ConvertImageDtype", "ToDtype", "ToPureTensor")

Transform = Callable[[Tensor], Tensor]


class FixedImageStep:
    """A loader or transform of our own. It is immutable, and gives the same uint8 PIL image on any thread."""


def _is_vision(item: object, modules: tuple[str, ...], names: tuple[str, ...]) -> bool:
    # Whoever holds a torchvision object has imported torchvision, which is slow to import.
    loaded = [sys.modules.get(f"torchvision.{module}") for module in modules]
    return is_stock(item, *(getattr(module, name, None) for module in loaded for name in names))


def is_vision_transform(item: object, *names: str) -> bool:
    """Whether `item` is exactly one of torchvision's transforms of these names, v1 or v2."""
    known = _is_vision(item, ("transforms", "transforms.v2"), names)
    return known and not (isinstance(item, nn.Module) and has_hooks(item))


def _is_image_set(item: object, *names: str) -> bool:
    return _is_vision(item, ("datasets",), names)


def is_image_set(item: object, *, in_memory: bool) -> bool:
    """Whether `item` is exactly one of the known data sets. A folder has only its labels `in_memory`."""
    return _is_image_set(item, *_GREY, *_COLOUR, *(() if in_memory else _FOLDERS))


def read_images(dataset: Any, *, inputs: bool, rows: list[int] | None) -> Table | str:
    if isinstance(targets := read_targets(dataset, rows), str):
        return targets
    if not inputs:
        return Table([torch.empty(len(targets), 0), targets])
    if isinstance(images := read_pixels(dataset), str):
        return images
    steps = _bulk_transforms(dataset.transform)
    if isinstance(steps, str):
        return steps
    images = images if rows is None else images[rows]
    return Table([images, targets], convert=partial(_transform_images, steps))


def read_pixels(dataset: Any) -> Any:
    """The uint8 images of a data set in memory, as a view with the channels first, or the reason why not."""
    images, grey = dataset.data, _is_image_set(dataset, *_GREY)
    kind, dtype, channels = (Tensor, torch.uint8, ()) if grey else (np.ndarray, np.uint8, (3,))
    if not is_stock(images, kind) or images.dtype != dtype or images.ndim < 3 or images.shape[3:] != channels:
        return f"the images of {type(dataset).__name__} have been replaced"
    return images[:, None] if grey else np.moveaxis(images, 3, 1)


def read_targets(dataset: Any, rows: list[int] | None) -> Tensor | str:
    if dataset.target_transform is not None or (targets := _read_targets(dataset, rows)) is None:
        return f"the targets of {type(dataset).__name__} are transformed, or are not numbers"
    return targets


def _read_targets(dataset: Any, rows: list[int] | None) -> Tensor | None:
    targets: Any
    if _is_image_set(dataset, *_FOLDERS):
        samples = dataset.samples if rows is None else [dataset.samples[row] for row in rows]
        targets, rows = [target for _, target in samples], None
    else:
        targets = dataset.targets
    is_tensor = type(targets) is Tensor
    if not is_tensor and not (
        is_stock(targets, list, tuple, np.ndarray) and isinstance(next(iter(targets), 0), Real)
    ):
        return None
    targets = targets if rows is None else pick(targets, rows)
    targets = targets if is_tensor else torch.from_numpy(np.array(targets))
    return targets.long().flatten() if _is_image_set(dataset, *_GREY) else targets


def _transform_images(steps: list[Transform], batch: list[Tensor]) -> list[Tensor]:
    images, targets = batch
    for step in steps:
        images = step(images)
    return [images, targets]


def unpack(transform: Any) -> list[Any]:
    """The steps of `transform`, with every Compose opened."""
    if is_vision_transform(transform, "Compose"):
        return [step for part in transform.transforms for step in unpack(part)]
    return [transform]


def _bulk_transforms(transform: Any) -> list[Transform] | str:
    """Steps that do to a batch of uint8 images what `transform` does to each as a PIL image."""
    first, *rest = unpack(transform) or [None]
    if not is_vision_transform(first, *TO_TENSOR):
        return _unknown(first)
    steps: list[Transform] = [to_unit_range] if is_vision_transform(first, "ToTensor") else []
    for position, step in enumerate(rest, 1):
        if (bulk := for_batches(step, is_last=position == len(rest))) is None:
            return _unknown(step)
        steps.append(bulk)
    return steps


def for_batches(step: Any, *, is_last: bool) -> Transform | None:
    """What does to a batch what `step` does to each tensor, if `step` only changes values or flattens."""
    if is_vision_transform(step, *_ELEMENTWISE) and not isinstance(getattr(step, "dtype", None), dict):
        return step
    if is_last and step is torch.flatten:
        return partial(torch.flatten, start_dim=1)
    if is_last and is_stock(step, nn.Flatten) and not has_hooks(step):
        start, end = (axis + (axis >= 0) for axis in (step.start_dim, step.end_dim))
        return partial(torch.flatten, start_dim=start, end_dim=end)
    return None


def _unknown(transform: object) -> str:
    return f"the transform {getattr(transform, '__name__', type(transform).__name__)} runs image by image"


def to_unit_range(images: Tensor) -> Tensor:
    dtype = torch.get_default_dtype()
    return (blank(images.shape, dtype).copy_(images) if images.is_cpu else images.to(dtype)).div_(255)
