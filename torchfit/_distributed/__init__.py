"""Several processes that run one script. With a single one, all that is here does nothing."""

from torchfit._distributed.group import Replicas, alone, join, local_accelerator, replicas

__all__ = ["Replicas", "alone", "join", "local_accelerator", "replicas"]
