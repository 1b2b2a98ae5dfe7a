"""What can be learned about a module's `forward` by reading it and by watching it run."""

from torchfit._inspect.batch_size import choose_batch_size
from torchfit._inspect.purity import impurity
from torchfit._inspect.scales import ScaleTrace, trace_scales

__all__ = ["ScaleTrace", "choose_batch_size", "impurity", "trace_scales"]
