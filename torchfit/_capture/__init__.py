"""Steps that are recorded once as tensor operations, and then replayed without the module or autograd."""

from torchfit._capture.inference import CapturedForward, gains_from_replay
from torchfit._capture.training import CapturedStep, Training

__all__ = ["CapturedForward", "CapturedStep", "Training", "gains_from_replay"]
