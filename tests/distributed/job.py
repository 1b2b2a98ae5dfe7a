"""An ordinary script. With an argument, it first trains unbroken, and then waits midway to be killed."""

import os
import sys

import torch
from torch import nn

import torchfit
from torchfit import callbacks


def train(name, *hooks):
    torchfit.set_random_seed(0)
    x, y = torch.randn(50, 4), torch.randint(3, (50,))
    model = torchfit.Model(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)))
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"], lr_schedule="cosine")
    hooks += callbacks.BackupAndRestore("backup", save_freq=2), callbacks.CSVLogger(f"{name}.csv")
    model.fit(x, y, batch_size=9, epochs=3, validation_split=0.2, callbacks=hooks)
    model.save_weights(f"{name}.pt")
    model.load_weights(f"{name}.pt")
    sys.stdout.write(f"{name} {model.evaluate(x, y, verbose=0)}\n")


class Wait(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs):
        if (self.epoch, batch, os.environ["RANK"]) == (1, 3, "2"):
            print("waiting", flush=True)
            os.read(os.pipe()[0], 1)


if sys.argv[1:]:
    train("unbroken")
    train("resumed", Wait())
else:
    train("resumed")
