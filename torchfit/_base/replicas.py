"""The processes that run one script, as the rest of torchfit sees them. Usually there is just one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader

_T = TypeVar("_T")
_ALONE = ContextVar("alone", default=False)


class Replicas:
    """A single process. Several must all make the same calls in the same order, which `purpose` checks."""

    rank, count = 0, 1
    # Gives the replicas of a run that has several processes. `_plugins.py` sets it.
    find_several: Callable[[], Replicas]

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, purpose: str, value: _T) -> list[_T]:
        """Each process's value, in order of rank."""
        return [value]

    def anyone(self, purpose: str, flag: bool) -> bool:
        """Whether any process's flag is set. It is much quicker than `gather`."""
        return flag

    def from_first(self, purpose: str, function: Callable[[], _T]) -> _T:
        """Call `function` on the first process alone, and give all of them its result or its error."""
        return function()

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        """A block that all processes leave together. If it fails on one, it fails on all."""
        yield

    def over_all_rows(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """`loader`, or a copy that reads every row once if it has a DistributedSampler."""
        return loader


_SINGLE = Replicas()


def replicas() -> Replicas:
    if not (dist.is_available() and dist.is_initialized()) or _ALONE.get() or dist.get_world_size() == 1:
        return _SINGLE
    return Replicas.find_several()


@contextmanager
def alone() -> Iterator[None]:
    """Act as if there were no other process."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)
