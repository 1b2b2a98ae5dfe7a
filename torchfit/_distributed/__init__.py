"""All that exists only for several processes. It is loaded when a script runs under a launcher.

- `group` meets the other processes and talks to them, through `transport`.
- `spread` plugs into the engine. It gives each process a part of every batch (`sharding`), sums the gradients
  (`updater`), keeps the weights equal (`state`), and joins the scores and predictions.
"""

from torchfit._distributed.group import join, local_accelerator, processes
from torchfit._distributed.spread import SpreadOverProcesses

__all__ = ["SpreadOverProcesses", "join", "local_accelerator", "processes"]
