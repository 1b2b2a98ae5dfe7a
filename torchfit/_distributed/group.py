"""The processes of a run, and the few ways in which they talk."""

from __future__ import annotations

import atexit
import os
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from torchfit._base.devices import abilities, accelerator, hardware_id, is_host
from torchfit._base.replicas import Replicas, alone
from torchfit._data import samplers
from torchfit._distributed import transport
from torchfit.errors import NonFiniteError

_T = TypeVar("_T")
# Every process raises these as the same type, so that they all take the same `except` branch.
_RELAYED = (NonFiniteError, torch.OutOfMemoryError, FileNotFoundError, OSError, ValueError, TypeError)


class _Failure(NamedTuple):
    kind: type[Exception]
    text: str


class Processes(Replicas):
    """Each call starts with an exchange of messages. A process that has failed sends its error instead."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._group: Any = dist.new_group(backend="gloo")  # its own, so no message of the user's crosses ours

    def gather(self, purpose: str, value: _T) -> list[_T]:
        messages = self._exchange((purpose, value))
        for rank, message in enumerate(messages):
            if isinstance(message, _Failure):
                raise _known_to_all(message.kind(f"Process {rank} failed with {message.text}"))
        purposes, values = zip(*messages, strict=True)
        if len(set(purposes)) > 1:
            found = ", ".join(f"process {rank} is at {one!r}" for rank, one in enumerate(purposes))
            advice = "Each must make the same calls, on the same module and data, whatever its rank."
            raise _known_to_all(RuntimeError(f"The processes are out of step: {found}. {advice}"))
        return list(values)

    def from_first(self, purpose: str, function: Callable[[], _T]) -> _T:
        with self._announcing_errors():
            with alone():
                value: Any = function() if self.is_first else None
            return self.gather(purpose, value)[0]

    def sum_tensors(self, purpose: str, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        self._apply(purpose, dist.all_reduce, tensors)

    def copy_tensors(self, purpose: str, tensors: Sequence[Tensor]) -> None:
        """Give each tensor the first process's values."""
        shapes = zlib.crc32(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode())
        self._apply(f"{purpose} of shapes {shapes:08x}", _broadcast, tensors)

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        with self._announcing_errors():
            yield
        self.gather(f"the end of {purpose}", None)

    def over_all_rows(self, loader: samplers.Loader) -> samplers.Loader:
        own, rule = distributed_sampler(loader), samplers.batching(loader)
        if own is None:
            return loader
        rows = range(len(own.dataset))  # type: ignore[arg-type]
        if loader.batch_sampler is None:
            return samplers.with_samplers(loader, sampler=rows)
        if rule is None:
            raise ValueError(
                "The DataLoader's own `batch_sampler` draws from a DistributedSampler, which repeats rows. "
                "To evaluate or predict, give it a plain sampler: each batch is divided among the processes."
            )
        whole = BatchSampler(rows, rule.batch_size * own.num_replicas, rule.drop_last)
        return samplers.with_samplers(loader, sampler=rows, batch_sampler=whole, batch_size=whole.batch_size)

    def _apply(self, purpose: str, collective: Callable[..., Any], tensors: Sequence[Tensor]) -> None:
        devices = {tensor.device for tensor in tensors}
        own = [hardware_id(device) for device in devices if abilities(device).collectives]
        everyone = self.gather(purpose, own)
        # NCCL refuses two processes on one GPU. Their tensors go through the host.
        is_direct = all(everyone) and len(set().union(*everyone)) == sum(map(len, everyone))
        with self._connected():
            transport.in_buckets(collective, tensors, self._group, is_direct=is_direct)

    def _exchange(self, message: Any) -> list[Any]:
        encoded = transport.encode(message)
        with self._connected():
            received = transport.exchange(encoded, self._group)
        return [message if rank == self.rank else pickle.loads(one) for rank, one in enumerate(received)]

    @contextmanager
    def _announcing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not hasattr(error, "known_to_all"):
                kind = next((kind for kind in _RELAYED if isinstance(error, kind)), RuntimeError)
                with suppress(RuntimeError):
                    self._exchange(_Failure(kind, f"{type(error).__name__}: {error}"))
                _known_to_all(error)
            raise

    @contextmanager
    def _connected(self) -> Iterator[None]:
        lost = "The connection to another process is lost. Look for that process's own error."
        if self._group is None:
            raise _known_to_all(RuntimeError(lost))
        try:
            yield
        except RuntimeError as error:
            # Closing the connections tells those that are waiting for this process.
            group, self._group = self._group, None
            dist.destroy_process_group(group)
            raise _known_to_all(RuntimeError(f"{lost} ({error})")) from None


def distributed_sampler(loader: samplers.Loader) -> DistributedSampler[Any] | None:
    """The sampler with which the user has divided the rows among the processes, if any."""
    candidates = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    found = (one for one in candidates if isinstance(one, DistributedSampler) and one.num_replicas > 1)
    return next(found, None)


def _broadcast(flat: Tensor, group: Any) -> None:
    dist.broadcast(flat.view(torch.uint8), 0, group)


def _known_to_all(error: Exception) -> Exception:
    vars(error)["known_to_all"] = True
    return error


def processes() -> Processes:
    return _processes_of(dist.group.WORLD)


@lru_cache(maxsize=1)
def _processes_of(world: Any) -> Processes:
    return Processes()


def local_accelerator() -> torch.device | None:
    """The GPU that the launcher means for this process."""
    kind = accelerator() if "LOCAL_RANK" in os.environ else None
    return kind and torch.device(kind.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def join(device: torch.device) -> None:
    """Meet the other processes that a launcher such as torchrun has started, unless the script has."""
    if not is_host(device) and torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        backend = abilities(device).collectives
        dist.init_process_group(backend if backend and dist.is_backend_available(backend) else "gloo")
        atexit.register(_leave)


def _leave() -> None:
    _processes_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
