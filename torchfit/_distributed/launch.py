"""Meets the other processes that a launcher such as torchrun has started."""

from __future__ import annotations

import atexit
import os
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, rendezvous  # type: ignore[attr-defined]

from torchfit._base.devices import abilities, accelerator, is_host
from torchfit._distributed.group import forget_processes


def local_accelerator() -> torch.device | None:
    """The GPU that the launcher means for this process."""
    kind = accelerator() if "LOCAL_RANK" in os.environ else None
    return kind and torch.device(kind.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def join(device: torch.device) -> None:
    """Make the process group, unless the script has."""
    if not is_host(device) and torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        backend = abilities(device).collectives
        backend = backend if backend and dist.is_backend_available(backend) else "gloo"
        store, rank, count = next(rendezvous("env://"))
        store = PrefixStore(_name_of_this_attempt(store, rank, count), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)
        atexit.register(_leave)
    atexit.unregister(_let_gloo_finish)  # each Model joins, but one wait is enough
    atexit.register(_let_gloo_finish)


def _name_of_this_attempt(store: Any, rank: int, count: int) -> str:
    """torchrun keeps its store over restarts, and torch would find the addresses of dead processes there.

    Nodes count their restarts differently. So each process asks under a new name, and the first answers.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + store.timeout.total_seconds()
    if rank:
        store.set(f"torchfit/asks/{rank}", name)
        store.add(name := store.get(f"torchfit/answers/{name}").decode(), 1)
    while not rank and store.add(name, 0) < count - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("Not all processes have started. Look for their own errors.")
        for asker in store.multi_get([f"torchfit/asks/{other}" for other in range(1, count)]):
            store.set(f"torchfit/answers/{asker.decode()}", name)
        time.sleep(0.01)
    return name


def _let_gloo_finish() -> None:
    """gloo's threads need the GIL to free their last tensors, and abort the process once Python has ended.

    Destroying a group does not end them while DDP or a mesh holds it, and torch has no call to wait for them.
    """
    time.sleep(0.2)


def _leave() -> None:
    forget_processes()
    if dist.is_initialized():
        dist.destroy_process_group()
