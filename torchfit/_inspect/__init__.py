"""What can be learned about a module's `forward` or a loss by reading it and by watching it run."""

from torchfit._inspect.batch_size import choose_batch_size
from torchfit._inspect.loss_ops import LossOperations, read_loss
from torchfit._inspect.purity import impurity
from torchfit._inspect.scales import Ending, ScaleTrace, trace_scales
from torchfit._inspect.tape import Tape

__all__ = [
    "Ending",
    "LossOperations",
    "ScaleTrace",
    "Tape",
    "choose_batch_size",
    "impurity",
    "read_loss",
    "trace_scales",
]
