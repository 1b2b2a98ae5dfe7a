"""From a loss to new weights: optimizer, accumulation, loss scaling, clipping, schedule and average."""

from torchfit._update.average import WeightAverage
from torchfit._update.optimization import EarlierEpochs, Optimization
from torchfit._update.updater import Updater

__all__ = ["EarlierEpochs", "Optimization", "Updater", "WeightAverage"]
