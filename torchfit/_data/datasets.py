"""Data sets whose `__getitem__` is known, so that their rows can be read without calling it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from torchfit._data.tables import Table, as_indices
from torchfit._private import has_hooks

_GREY = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST")
_COLOUR = ("CIFAR10", "CIFAR100")
_FOLDERS = ("ImageFolder", "DatasetFolder")
_ELEMENTWISE = ("Normalize", "ConvertImageDtype", "ToDtype", "ToPureTensor")

Transform = Callable[[Tensor], Tensor]


def is_stock(item: object, *kinds: type | None) -> bool:
    """Whether `item` is exactly one of `kinds`, with no method replaced."""
    kind = type(item)
    if kind not in kinds:
        return False
    own = getattr(item, "__dict__", {})
    methods = [getattr(kind, name, None) for name in ("__getitem__", "__iter__", "__call__", "forward")]
    homes = {(getattr(method, "__module__", None) or "torch").partition(".")[0] for method in methods}
    patched = "__getitems__" in own or any(callable(getattr(kind, name, None)) for name in own)
    return not patched and homes <= {"torch", "torchvision"}


def _is_vision(item: object, modules: tuple[str, ...], names: tuple[str, ...]) -> bool:
    # Whoever holds a torchvision object has imported torchvision, which is slow to import.
    loaded = [sys.modules.get(f"torchvision.{module}") for module in modules]
    return is_stock(item, *(getattr(module, name, None) for module in loaded for name in names))


def _is_dataset(item: object, *names: str) -> bool:
    return _is_vision(item, ("datasets",), names)


def _is_transform(item: object, *names: str) -> bool:
    known = _is_vision(item, ("transforms", "transforms.v2"), names)
    return known and not (isinstance(item, nn.Module) and has_hooks(item))


def read_table(dataset: Any, *, inputs: bool = True) -> Table | str:
    """The rows of `dataset` as a table, or the reason why not. Without `inputs`, only its labels count."""
    name = type(dataset).__name__
    if is_stock(dataset, Subset):
        table = read_table(dataset.dataset, inputs=inputs)
        if isinstance(table, str):
            return table
        rows = as_indices(dataset.indices)
        return replace(table, subset=rows if table.subset is None else table.subset[rows])
    if is_stock(dataset, TensorDataset):
        plain = all(type(column) is Tensor and column.layout == torch.strided for column in dataset.tensors)
        if plain and not any(column.requires_grad for column in dataset.tensors):
            return Table(list(dataset.tensors))
        return "the TensorDataset holds tensors that are sparse, subclassed or need gradients"
    if not _is_dataset(dataset, *_GREY, *_COLOUR, *(() if inputs else _FOLDERS)):
        return f"{name} is read sample by sample, by its own code"
    if dataset.target_transform is not None:
        return f"{name} has a target_transform"
    targets = _read_targets(dataset)
    if not inputs:
        return Table([torch.empty(len(targets), 0), targets])
    images, grey = dataset.data, _is_dataset(dataset, *_GREY)
    kind, dtype, channels = (Tensor, torch.uint8, ()) if grey else (np.ndarray, np.uint8, (3,))
    if not is_stock(images, kind) or images.dtype != dtype or images.ndim < 3 or images.shape[3:] != channels:
        return f"the images of {name} have been replaced"
    steps = _bulk_transforms(dataset.transform)
    if isinstance(steps, str):
        return steps
    channels_first = images[:, None] if grey else np.moveaxis(images, 3, 1)
    return Table([channels_first, targets], convert=partial(_transform_images, steps))


def _read_targets(dataset: Any) -> Tensor:
    if _is_dataset(dataset, *_FOLDERS):
        return torch.from_numpy(np.array([target for _, target in dataset.samples]))
    targets = dataset.targets
    targets = targets if isinstance(targets, Tensor) else torch.from_numpy(np.array(targets))
    return targets.long().flatten() if _is_dataset(dataset, *_GREY) else targets


def _transform_images(steps: list[Transform], batch: list[Tensor]) -> list[Tensor]:
    images, targets = batch
    for step in steps:
        images = step(images)
    return [images, targets]


def _unpack(transform: Any) -> list[Any]:
    if _is_transform(transform, "Compose"):
        return [step for part in transform.transforms for step in _unpack(part)]
    return [transform]


def _bulk_transforms(transform: Any) -> list[Transform] | str:
    """Steps that do to a batch of uint8 images what `transform` does to each as a PIL image."""
    first, *rest = _unpack(transform) or [None]
    if not _is_transform(first, "ToTensor", "PILToTensor", "ToImage"):
        return _unknown(first)
    steps: list[Transform] = [_to_unit_range] if _is_transform(first, "ToTensor") else []
    for position, step in enumerate(rest, 1):
        last = position == len(rest)
        if _is_transform(step, *_ELEMENTWISE) and not isinstance(getattr(step, "dtype", None), dict):
            steps.append(step)
        elif last and step is torch.flatten:
            steps.append(partial(torch.flatten, start_dim=1))
        elif last and is_stock(step, nn.Flatten) and not has_hooks(step):
            start, end = (axis + (axis >= 0) for axis in (step.start_dim, step.end_dim))
            steps.append(partial(torch.flatten, start_dim=start, end_dim=end))
        else:
            return _unknown(step)
    return steps


def _unknown(transform: object) -> str:
    return f"the transform {getattr(transform, '__name__', type(transform).__name__)} runs image by image"


def _to_unit_range(images: Tensor) -> Tensor:
    return images.to(torch.get_default_dtype()).div_(255)
