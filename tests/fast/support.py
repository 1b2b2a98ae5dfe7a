import torch
from torch import nn

from torchfit._fast.program import Refusal
from torchfit._fast.watch import Watch


def impurity(function, *inputs):
    """Why a trial call of a module or a function is refused, or None."""
    watch = Watch(function) if isinstance(function, nn.Module) else Watch(nn.Identity(), function)
    try:
        with watch.trial():
            function(*inputs or [torch.ones(3, 4)])
    except Refusal as refusal:
        return str(refusal)
    return None
