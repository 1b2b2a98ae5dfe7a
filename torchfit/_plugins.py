"""The only place that loads `_fast/` and `_distributed/`. Either folder may be missing until it is needed."""

from __future__ import annotations

import os
from importlib.util import find_spec

import torch
from torch import nn

from torchfit._base.devices import choose_device
from torchfit._base.replicas import Replicas, replicas
from torchfit._engine.planner import Planner
from torchfit._engine.setup import Setup
from torchfit._engine.spread import Spread

if find_spec("torchfit._fast"):  # loaded now, so that the first call does not wait for it
    import torchfit._fast  # noqa: F401


def planner_for(setup: Setup, call: str) -> Planner:
    if setup.settings and setup.settings.run_eagerly:
        return Planner(setup, call, spread())
    from torchfit._fast import FastPlanner

    return FastPlanner(setup, call, spread())


def spread() -> Spread:
    if replicas().count == 1:
        return Spread()
    from torchfit._distributed import SpreadOverProcesses

    return SpreadOverProcesses()


def device_for(module: nn.Module, asked: str | int | torch.device | None) -> torch.device:
    """Where the module is to run. Under a launcher such as torchrun, this also meets the other processes."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        from torchfit._distributed import join, local_accelerator

        device = choose_device(module, asked, local_accelerator())
        join(device)
    else:
        device = choose_device(module, asked, None)
    replicas()  # several processes set up their own connection now, while all of them are here
    return device


def _find_several() -> Replicas:
    from torchfit._distributed import processes

    return processes()


Replicas.find_several = _find_several
