"""A small model and scripted logs, for testing what callbacks decide."""

import torch
from torch import nn

import torchfit
from torchfit.callbacks import Callback

X, Y = torch.ones(6, 1), torch.zeros(6, 1)


def build(metrics=None, **arguments):
    """Under SGD at 0.1 each step multiplies the one weight, which starts at 1, by 0.8."""
    module = nn.Linear(1, 1, bias=False)
    nn.init.ones_(module.weight)
    model = torchfit.Model(module, device="cpu")
    arguments.setdefault("optimizer", lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    model.compile(**{"loss": "mse", "metrics": metrics, **arguments})
    return model


def fit(model, *callbacks, **arguments):
    arguments = {"batch_size": 6, "verbose": 0, "validation_data": (X, Y), **arguments}
    return model.fit(X, Y, callbacks=list(callbacks), **arguments)


def weight(model):
    return model.module.weight.item()


def saved_weight(path):
    return torch.load(path)["weight"].item()


class Script(Callback):
    """Puts the given values in the logs, one per epoch. None leaves that epoch alone."""

    def __init__(self, **values):
        self.values = values

    def on_epoch_end(self, epoch, logs=None):
        logs.update({key: values[epoch] for key, values in self.values.items() if values[epoch] is not None})


class CrashError(Exception):
    pass


class Crash(Callback):
    """Raises as the epoch ends, or before one of its batches."""

    def __init__(self, epoch, batch=None):
        self.at = epoch, batch

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.at:
            raise CrashError

    def on_epoch_end(self, epoch, logs=None):
        if (epoch, None) == self.at:
            raise CrashError
