"""Plain descriptions of a run's settings, by which a backup knows its own run from another."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from torchfit._distributed.wire import bytes_of
from torchfit._tree import tensors

_NOT_SETTINGS = ("training", "epoch", "dataset", "data_source")


def digest(batches: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for batch in batches:
        for tensor in tensors(batch):
            hashed.update(bytes_of(tensor.to_dense()).data)
    return hashed.hexdigest()[:16]


def settings_of(value: Any) -> Any:
    """What a loss or a sampler was built with. The user's own class may keep state, so it gives its name."""
    if value is None or isinstance(value, (str, numbers.Number, range)):
        return str(value)
    if isinstance(value, (Tensor, np.ndarray)):
        return settings_of(value.tolist())
    if isinstance(value, (list, tuple)):
        items = [settings_of(item) for item in value]
        return items if len(items) <= 8 else hashlib.sha256(repr(items).encode()).hexdigest()[:16]
    if isinstance(value, Mapping):
        return {str(key): settings_of(item) for key, item in value.items()}
    if isinstance(value, partial):
        return settings_of({"kind": value.func, **value.keywords})
    name = getattr(value, "__name__", type(value).__name__)
    held = dict(getattr(value, "__dict__", {}))
    if not type(value).__module__.startswith(("torch.", "torchfit.")):
        held = {"shuffle": held["shuffle"]} if "shuffle" in held else {}
    elif isinstance(value, nn.Module):
        held.update(value.named_buffers())
    settings = {key: item for key, item in held.items() if key[0] != "_" and key not in _NOT_SETTINGS}
    return settings_of({"kind": name, **settings}) if settings else name


def order_of(data: Any) -> dict[str, Any]:
    """What picks the rows of a DataLoader or a Dataset."""
    order: dict[str, Any] = {}
    if isinstance(data, DataLoader):
        order["sampler"] = data.sampler
        order["batch_sampler"] = data.batch_sampler if data.batch_size is None else None
        # Workers take turns at a stream, so their number decides its order.
        order["num_workers"] = data.num_workers if isinstance(data.dataset, IterableDataset) else None
        data = data.dataset
    subsets = []
    while isinstance(data, Subset):
        subsets.append(data.indices)
        data = data.dataset
    return settings_of({**order, "indices of the Subset": subsets})


def differences(saved: dict[str, Any], current: dict[str, Any], within: str = "") -> list[str]:
    lines = []
    for name in saved | current:
        was, now = saved.get(name), current.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            lines += differences(was, now, f"{within}{name} ")[:5]
        elif was != now:
            lines.append(f"\n  {within}{name} was {was!s:.200}, and is now {now!s:.200}")
    return lines
