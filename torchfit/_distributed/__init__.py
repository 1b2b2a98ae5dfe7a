"""All that exists only for several processes. It is loaded when a script runs under a launcher.

- `launch` meets the other processes, and `group` talks to them, through `transport`.
- `spread` plugs into the engine. It gives each process a part of every batch (`dividing`, `streams`), keeps
  the weights equal (`state`), and joins the scores and predictions.
- `updater` weighs each process's loss. `replicated` sums the gradients with DDP, and `sharded` with FSDP2.
  Both ask `graph` which weights a backward pass will reach. `script` keeps FSDP2's exchanges in step.
- `norms` and `whole_loss` show the whole batch to BatchNorm, and to a loss that compares rows.
"""

from torchfit._distributed.group import processes
from torchfit._distributed.launch import join, local_accelerator
from torchfit._distributed.sharded import adopt_sharded, check_shardable, shard_module
from torchfit._distributed.spread import SpreadOverProcesses

__all__ = [
    "SpreadOverProcesses",
    "adopt_sharded",
    "check_shardable",
    "join",
    "local_accelerator",
    "processes",
    "shard_module",
]
