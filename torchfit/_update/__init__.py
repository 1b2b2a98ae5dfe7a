"""From loss terms to new weights.

- `optimization` holds what `compile` settles, and its saved state. It makes an `Updater` for each call.
- `updater` takes one step: accumulate (`window`), unscale (`precision`), clip, update, average
  (`average`), and tick the `warmup` and the `schedule`.
- `binding` builds the torch optimizer, and `modes` switches one that has a train and an eval mode.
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
