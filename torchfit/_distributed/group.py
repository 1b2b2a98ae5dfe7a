"""The processes of a run, and the few ways in which they talk."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from torchfit._base.devices import abilities, hardware_id
from torchfit._base.replicas import Replicas, alone
from torchfit._base.shards import explain, recover
from torchfit._data import samplers
from torchfit._distributed import transport
from torchfit._distributed.script import Script
from torchfit.errors import NonFiniteError

_T = TypeVar("_T")
# Every process raises these as the same type, so that they all take the same `except` branch.
_RELAYED = (NonFiniteError, torch.OutOfMemoryError, FileNotFoundError, OSError, ValueError, TypeError)
_LOST = "The connection to another process is lost. Look for that process's own error."
_NUMBERS = 24  # that a roll call can add up
# How long a failed process waits to tell the others. They may be waiting for it in the user's own collective.
_PATIENCE = timedelta(minutes=1)


class _Failure(NamedTuple):
    kind: type[Exception]
    text: str


class Processes(Replicas):
    """Every exchange starts with a roll call, which is always the same small sum, so that none can hang.

    It tells whether all are at the same place. A process that has failed answers it with its error.
    """

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        # Its own, so that no message of the user's crosses ours.
        self.host_group: Any = dist.new_group(backend="gloo")
        self._direct: dict[frozenset[torch.device], bool] = {}
        self.script = Script()
        self.sharded: WeakSet[torch.nn.Module] = WeakSet()
        self._depth = 0  # of the blocks that announce errors
        self._heard: Exception | None = None  # code in between may catch it, and then must not call again

    def roll_call(
        self, purpose: str, numbers: Sequence[float] = (), layout: object = None
    ) -> list[float] | None:
        """The sums of the processes' `numbers`, or None if their `layout` differs. It sends no pickle."""
        if self._heard is not None:
            raise self._heard
        with self.connected():
            if blanks := self.script.finish():
                purpose += f", having skipped {blanks} of the last step's exchanges"
        fits = len(numbers) <= _NUMBERS
        is_in_step, is_alike, sums = self._answer(purpose, numbers if fits else (), layout)
        if not is_in_step:
            self.script.known.clear()
            error = _known_to_all(_cause(self._exchange(purpose)))
            self._heard = error if self._depth else None
            raise error
        return sums[: len(numbers)] if is_alike and fits else None

    def _answer(
        self, purpose: str, numbers: Sequence[float], layout: object, **waiting: Any
    ) -> tuple[bool, bool, list[float]]:
        # Codes are all equal if their mean, and that of their squares, is this process's own.
        halves = (divmod(zlib.crc32(repr(one).encode()), 1 << 16) for one in (purpose, layout))
        codes = [code for high, low in halves for code in (high, low, high * high, low * low)]
        slots = np.zeros(len(codes) + _NUMBERS)
        slots[: len(codes) + len(numbers)] = *codes, *numbers
        with self.connected():
            sums = transport.sum_in_rounds(torch.from_numpy(slots), self.host_group, **waiting).tolist()
        expected = [code * self.count for code in codes]
        return sums[:4] == expected[:4], sums[4:8] == expected[4:], sums[8:]

    def anyone(self, purpose: str, flag: bool) -> bool:
        return self.roll_call(purpose, [flag]) != [0]

    def gather(self, purpose: str, value: _T) -> list[_T]:
        encoded = transport.encode(value)  # which may fail, so it comes first
        self.roll_call(purpose)
        return self._exchange(value, encoded)

    def from_first(self, purpose: str, function: Callable[[], _T]) -> _T:
        with self._announcing_errors():
            with alone():
                value: Any = function() if self.is_first else None
            return self.gather(purpose, value)[0]

    def sum_tensors(self, purpose: str, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        self._apply(purpose, transport.add_up, tensors)

    def copy_tensors(self, purpose: str, tensors: Sequence[Tensor]) -> None:
        """Give each tensor the first process's values."""
        shapes = zlib.crc32(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode())
        self._apply(f"{purpose} of shapes {shapes:08x}", _broadcast, tensors)

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        with self._announcing_errors():
            yield
        self.roll_call(f"the end of {purpose}")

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

    def is_direct(self, devices: frozenset[torch.device]) -> bool:
        """Whether the accelerator's backend can carry tensors. NCCL refuses two processes on one GPU."""
        if devices not in self._direct:
            own = [hardware_id(device) for device in devices if abilities(device).collectives]
            everyone = self.gather("the devices", own)
            self._direct[devices] = all(everyone) and len(set().union(*everyone)) == sum(map(len, everyone))
        return self._direct[devices]

    def _apply(self, purpose: str, collective: Callable[..., Any], tensors: Sequence[Tensor]) -> None:
        is_direct = self.is_direct(frozenset(tensor.device for tensor in tensors))
        self.roll_call(purpose)
        with self.connected():
            transport.in_buckets(collective, tensors, self.host_group, is_direct=is_direct)

    def _exchange(self, message: Any, encoded: bytes | None = None) -> list[Any]:
        with self.connected():
            received = transport.exchange(encoded or transport.encode(message), self.host_group)
        return [message if rank == self.rank else pickle.loads(one) for rank, one in enumerate(received)]

    def announce(self, error: Exception) -> None:
        """Tell the others of this process's error, at their next roll call."""
        if not hasattr(error, "known_to_all") and self._heard is None:
            kind = next((kind for kind in _RELAYED if isinstance(error, kind)), RuntimeError)
            with suppress(RuntimeError):
                self.script.finish()
                self.script.known.clear()
                self._answer("a failure", (), None, patience=_PATIENCE)
                self._exchange(_Failure(kind, f"{type(error).__name__}: {error}"))
            _known_to_all(error)

    @contextmanager
    def _announcing_errors(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        except Exception as error:
            explained = explain(error) if self.sharded else None
            self.announce(explained or error)
            for module in self.sharded:
                recover(module)
            if explained:
                raise explained from error
            if self.host_group is None and "gloo" in str(error) and _LOST not in str(error):
                raise _known_to_all(RuntimeError(f"{_LOST} ({error})")) from None
            raise
        finally:
            self._depth, self._heard = self._depth - 1, None

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self.host_group is None:
            raise _known_to_all(RuntimeError(_LOST))
        try:
            yield
        except RuntimeError as error:
            # Closing the connections tells those that are waiting for this process.
            group, self.host_group = self.host_group, None
            if group is not None:
                dist.destroy_process_group(group)
            raise _known_to_all(RuntimeError(f"{_LOST} ({error})")) from None


def _cause(messages: list[Any]) -> Exception:
    for rank, message in enumerate(messages):
        if isinstance(message, _Failure):
            return message.kind(f"Process {rank} failed with {message.text}")
    found = ", ".join(f"process {rank} is at {one!r}" for rank, one in enumerate(messages))
    return RuntimeError(
        f"The processes are out of step: {found}. Each must make the same calls, on the same module and "
        "data, whatever its rank. That includes each BatchNorm in training, and each sharded block."
    )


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


forget_processes = _processes_of.cache_clear
