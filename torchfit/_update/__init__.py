"""From loss terms to new weights.

- `optimization` holds what `compile` settles, and its saved state. It makes an `Updater` for each call.
- `updater` takes one step: accumulate (`window`), unscale (`precision`), clip (`clipping`), update, average
  (`average`), and tick the `schedule`.
- `binding` builds the torch optimizer, `rates` gives it Keras's `learning_rate`, and `modes` switches one
  that has a train and an eval mode.
"""

from torchfit._update.average import WeightAverage
from torchfit._update.binding import parameters_of, reload_state
from torchfit._update.optimization import EarlierEpochs, Optimization
from torchfit._update.updater import FusedUpdate, Updater

__all__ = [
    "EarlierEpochs",
    "FusedUpdate",
    "Optimization",
    "Updater",
    "WeightAverage",
    "parameters_of",
    "reload_state",
]
