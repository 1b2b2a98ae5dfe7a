"""Steps that are recorded once as tensor operations, and then replayed without the module or autograd."""

from torchfit._capture.inference import captured_forward
from torchfit._capture.training import CapturedStep

__all__ = ["CapturedStep", "captured_forward"]
