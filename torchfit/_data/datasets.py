"""Data sets whose `__getitem__` is known, so that their rows can be read without calling it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from torchfit._base.torch_internals import has_hooks
from torchfit._data.memory import as_indices, blank
from torchfit._data.tables import Table

_GREY = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST")
_COLOUR = ("CIFAR10", "CIFAR100")
_FOLDERS = ("ImageFolder", "DatasetFolder")
_ELEMENTWISE = ("Normalize", "ConvertImageDtype", "ToDtype", "ToPureTensor")
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward", "transform")

Transform = Callable[[Tensor], Tensor]


def is_stock(item: object, *kinds: type | None) -> bool:
    """Whether `item` is exactly one of `kinds`, with no method replaced."""
    kind = type(item)
    if kind not in kinds:
        return False
    own = getattr(item, "__dict__", {})
    patched = "__getitems__" in own or any(callable(getattr(kind, name, None)) for name in own)
    return not patched and all(_is_torchs(getattr(kind, name, None)) for name in _METHODS)


def _is_torchs(method: object) -> bool:
    # functools.wraps copies `__module__`, but not the globals. Built-in methods have neither.
    home = getattr(method, "__globals__", {}).get("__name__") or getattr(method, "__module__", None)
    return home is None or home.partition(".")[0] in ("torch", "torchvision")


def lists_rows(indices: Any) -> bool:
    """Whether `indices` is a plain sequence of row numbers, and not a mask, say, or a column of them."""
    if not is_stock(indices, range, list, tuple, np.ndarray, Tensor):
        return False
    first = indices[0] if len(indices) else 0
    return type(first.tolist() if hasattr(first, "tolist") else first) is int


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


def code_of(dataset: Any) -> list[Any] | None:
    """The user's functions that reading a sample calls, if they can be listed."""
    if is_stock(dataset, Subset):
        return code_of(dataset.dataset) if lists_rows(dataset.indices) else None
    if is_stock(dataset, TensorDataset):
        return []
    if _is_image_set(dataset, *_GREY, *_COLOUR, *_FOLDERS):
        return _code_in(
            [getattr(dataset, name, None) for name in ("loader", "transform", "target_transform")]
        )
    readers = [getattr(dataset, name) for name in ("__getitem__", "__getitems__") if hasattr(dataset, name)]
    return None if any(map(_is_torchs, readers)) else readers


def _code_in(steps: Iterable[Any]) -> list[Any]:
    code = []
    for step in steps:
        if is_vision_transform(step, type(step).__name__):
            code += _code_in([*getattr(step, "transforms", ()), getattr(step, "lambd", None)])
        elif step is not None and not (inspect.isfunction(step) and _is_torchs(step)):
            code.append(step)
    return code


def read_table(dataset: Any, *, inputs: bool = True, rows: list[int] | None = None) -> Table | str:
    """The rows of `dataset` as a table, or the reason why not. Without `inputs`, only its labels count.

    With `rows` it holds those alone, and takes no longer for a larger data set.
    """
    name = type(dataset).__name__
    if is_stock(dataset, Subset) and lists_rows(dataset.indices):
        if rows is not None:
            return read_table(dataset.dataset, inputs=inputs, rows=_pick(dataset.indices, rows).tolist())
        table = read_table(dataset.dataset, inputs=inputs)
        if isinstance(table, str):
            return table
        picked = as_indices(dataset.indices)
        return replace(table, subset=picked if table.subset is None else table.subset[picked])
    if is_stock(dataset, TensorDataset):
        plain = all(type(column) is Tensor and column.layout == torch.strided for column in dataset.tensors)
        if plain and not any(column.requires_grad for column in dataset.tensors):
            return Table(list(dataset.tensors), None if rows is None else as_indices(rows))
        return "the TensorDataset holds tensors that are sparse, subclassed or need gradients"
    if not _is_image_set(dataset, *_GREY, *_COLOUR, *(() if inputs else _FOLDERS)):
        return f"{name} is read sample by sample, by its own code"
    if dataset.target_transform is not None or (targets := _read_targets(dataset, rows)) is None:
        return f"the targets of {name} are transformed, or are not numbers"
    if not inputs:
        return Table([torch.empty(len(targets), 0), targets])
    images, grey = dataset.data, _is_image_set(dataset, *_GREY)
    kind, dtype, channels = (Tensor, torch.uint8, ()) if grey else (np.ndarray, np.uint8, (3,))
    if not is_stock(images, kind) or images.dtype != dtype or images.ndim < 3 or images.shape[3:] != channels:
        return f"the images of {name} have been replaced"
    steps = _bulk_transforms(dataset.transform)
    if isinstance(steps, str):
        return steps
    images = images if rows is None else images[rows]
    channels_first = images[:, None] if grey else np.moveaxis(images, 3, 1)
    return Table([channels_first, targets], convert=partial(_transform_images, steps))


def _pick(values: Any, rows: list[int]) -> Any:
    return (
        values[rows] if isinstance(values, (Tensor, np.ndarray)) else np.array([values[row] for row in rows])
    )


def _read_targets(dataset: Any, rows: list[int] | None) -> Tensor | None:
    targets: Any = (
        [target for _, target in dataset.samples] if _is_image_set(dataset, *_FOLDERS) else dataset.targets
    )
    is_tensor = type(targets) is Tensor
    if not is_tensor and not (
        is_stock(targets, list, tuple, np.ndarray) and isinstance(next(iter(targets), 0), Real)
    ):
        return None
    targets = targets if rows is None else _pick(targets, rows)
    targets = targets if is_tensor else torch.from_numpy(np.array(targets))
    return targets.long().flatten() if _is_image_set(dataset, *_GREY) else targets


def _transform_images(steps: list[Transform], batch: list[Tensor]) -> list[Tensor]:
    images, targets = batch
    for step in steps:
        images = step(images)
    return [images, targets]


def _unpack(transform: Any) -> list[Any]:
    if is_vision_transform(transform, "Compose"):
        return [step for part in transform.transforms for step in _unpack(part)]
    return [transform]


def _bulk_transforms(transform: Any) -> list[Transform] | str:
    """Steps that do to a batch of uint8 images what `transform` does to each as a PIL image."""
    first, *rest = _unpack(transform) or [None]
    if not is_vision_transform(first, "ToTensor", "PILToTensor", "ToImage"):
        return _unknown(first)
    steps: list[Transform] = [_to_unit_range] if is_vision_transform(first, "ToTensor") else []
    for position, step in enumerate(rest, 1):
        last = position == len(rest)
        if is_vision_transform(step, *_ELEMENTWISE) and not isinstance(getattr(step, "dtype", None), dict):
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
    dtype = torch.get_default_dtype()
    return (blank(images.shape, dtype).copy_(images) if images.is_cpu else images.to(dtype)).div_(255)
