"""The only place that loads `_fast/` and `_distributed/`. Either folder may be missing until it is needed."""

from __future__ import annotations

import os
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import nn

from torchfit._base.devices import choose_device, devices_of
from torchfit._base.replicas import Replicas, replicas
from torchfit._base.shards import check_all_present, is_shard, is_sharded
from torchfit._engine.planner import Planner
from torchfit._engine.setup import Setup
from torchfit._engine.spread import Spread

if find_spec("torchfit._fast"):  # loaded now, so that the first call does not wait for it
    import torchfit._fast  # noqa: F401


def planner_for(setup: Setup, call: str) -> Planner:
    if setup.settings and setup.settings.run_eagerly:
        return Planner(setup, call, _spread(setup, call))
    from torchfit._fast import FastPlanner

    return FastPlanner(setup, call, _spread(setup, call))


def _spread(setup: Setup, call: str) -> Spread:
    if replicas().count == 1 and not is_sharded(setup.module):
        return Spread()
    from torchfit._distributed import SpreadOverProcesses

    check_all_present(dist.get_world_size())
    return SpreadOverProcesses(setup, call)


def device_for(module: nn.Module, asked: str | int | torch.device | None) -> torch.device:
    """Where the module is to run. Under a launcher such as torchrun, this also meets the other processes."""
    own = None
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    if is_launched:
        from torchfit._distributed import join, local_accelerator

        own = local_accelerator()
    device = choose_device(module, asked, own)
    if is_sharded(module):
        home = next(iter(devices_of(module)), device)
        if asked is not None and device != home:
            raise ValueError(f"A sharded module stays on {home}, where it was sharded. Drop `device`.")
        device = home
    if is_launched:
        join(device)
    replicas()  # several processes set up their own connection now, while all of them are here
    return device


def follow_sharding(module: nn.Module, asked: str | int | torch.device | None, *, shard: bool) -> None:
    """Shard the module if that is wanted and there are several processes, or take the user's own shards."""
    device = device_for(module, asked) if shard else None
    if not (dist.is_available() and dist.is_initialized()):
        return
    from torchfit._distributed import adopt_sharded, shard_module

    if device is not None and replicas().count > 1 and not is_sharded(module):
        shard_module(module, device)
    if is_sharded(module) or any(map(is_shard, module.parameters())):
        adopt_sharded(module)


def check_compiled(setup: Setup) -> None:
    if is_sharded(setup.module):
        from torchfit._distributed import check_shardable

        check_shardable(setup)


def _find_several() -> Replicas:
    from torchfit._distributed import processes

    return processes()


Replicas.find_several = _find_several
