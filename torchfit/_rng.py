"""The random states of Python, NumPy and torch, handled as one."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def set_random_seed(seed: int) -> None:
    """Seed Python, NumPy and torch, on every device."""
    np.random.seed(seed)
    random.seed(int(seed))
    torch.manual_seed(seed)


def random_state(device: torch.device, generators: Iterable[torch.Generator] = ()) -> dict[str, Any]:
    """The global random states, and those of `device` and `generators`."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "device": None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device),
        "generators": [generator.get_state() for generator in generators],
    }


def set_random_state(
    state: dict[str, Any], device: torch.device, generators: Iterable[torch.Generator] = ()
) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["device"] is not None:
        torch.get_device_module(device).set_rng_state(state["device"], device)
    for generator, saved in zip(generators, state["generators"], strict=True):
        generator.set_state(saved)


@contextmanager
def preserved_random_state(
    device: torch.device, generators: tuple[torch.Generator, ...] = ()
) -> Iterator[None]:
    state = random_state(device, generators)
    try:
        yield
    finally:
        set_random_state(state, device, generators)
