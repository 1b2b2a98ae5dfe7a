"""The random states of Python, NumPy and torch, handled as one."""

from __future__ import annotations

import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from torchfit._base.devices import random_state_of, seed_alone, set_random_state_of

# Set during a `fit`. It gives each evaluation a name, from which its random seed is derived.
_NEXT_STREAM: ContextVar[Callable[[], tuple[int, ...]] | None] = ContextVar("next_stream", default=None)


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
        "device": random_state_of(device),
        "generators": [generator.get_state() for generator in generators],
    }


def set_random_state(
    state: dict[str, Any], device: torch.device, generators: Iterable[torch.Generator] = ()
) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    set_random_state_of(device, state["device"])
    for generator, saved in zip(generators, state["generators"], strict=True):
        generator.set_state(saved)


@contextmanager
def _separate_stream(
    device: torch.device, generators: tuple[torch.Generator, ...], name: tuple[int, ...]
) -> Iterator[None]:
    """Give the block its own random numbers. Afterwards the usual ones go on as if it had not run.

    They follow from the present state and from `name`, so a seeded or resumed run draws the same ones.
    """
    state = random_state(device, generators)
    seed = zlib.crc32(state["torch"].numpy().tobytes() + repr(name).encode())
    try:
        np.random.seed(seed)
        random.seed(seed)
        seed_alone(device, seed)
        yield
    finally:
        set_random_state(state, device, generators)


@contextmanager
def streams_for_evaluation(position: Callable[[], tuple[int, int]]) -> Iterator[None]:
    """Wrap a `fit` in this. An evaluation's name is the run's `position` and a count of evaluations there."""
    latest: tuple[int, ...] = ()

    def next_stream() -> tuple[int, ...]:
        nonlocal latest
        here = position()
        latest = (*here, latest[-1] + 1 if latest[:-1] == here else 0)
        return latest

    token = _NEXT_STREAM.set(next_stream)
    try:
        yield
    finally:
        _NEXT_STREAM.reset(token)


def apart_from_training(
    device: torch.device, generators: tuple[torch.Generator, ...] = ()
) -> AbstractContextManager[None]:
    """Within a `fit`, keep an evaluation's random numbers apart from training's. Outside one, do nothing."""
    next_stream = _NEXT_STREAM.get()
    return nullcontext() if next_stream is None else _separate_stream(device, generators, next_stream())
