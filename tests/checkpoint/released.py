"""The programs whose files are in tests/fixtures/cc4252d.

Running this file writes them into the working directory, with whichever torchfit is on the path. The data and
the first weights are exact fractions, so that they have the same bits on every machine.
"""

import contextlib
import os
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from torchfit import callbacks

X = (torch.arange(72.0).reshape(24, 3) * 7 % 17 - 8) / 8
Y = (X[:, 0] + X[:, 1] > 0).long()
FRAME = pd.DataFrame(X.numpy(), columns=["age", "dose", "weight"])


def filled(module):
    for parameter in module.parameters():
        values = (torch.arange(parameter.numel()) * 5 % 11 - 4) / 8
        parameter.detach().copy_(values.view_as(parameter))
    return module


def network():
    return filled(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 2)))


def tied():
    module = filled(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    module[1].weight = module[0].weight
    return module


def averaged():
    model = torchfit.Model(network(), device="cpu")
    optimizer = torch.optim.Adam(model.module.parameters(), 0.05)
    model.compile(
        optimizer,
        "sparse_categorical_crossentropy",
        ["accuracy"],
        lr_schedule=torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        lr_interval="step",
        use_ema=True,
        ema_momentum=0.5,
    )
    return model


class WithCritic(torchfit.Model):
    def __init__(self):
        super().__init__(filled(nn.Linear(3, 3)), device="cpu")
        self.critic = filled(nn.Linear(3, 1))
        self.both = torch.optim.Adam([*self.module.parameters(), *self.critic.parameters()], 0.05)
        self.compile()

    def train_step(self, data):
        loss = (self.critic(self.module(data[0]))[:, 0] - data[1]).square().mean()
        self.both.zero_grad()
        loss.backward()
        self.both.step()
        return {"loss": loss}


def train(model, epochs, x=X, **options):
    return model.fit(x, Y, batch_size=6, epochs=epochs, shuffle=False, verbose=0, **options)


class Crash(Exception):
    pass


class CrashAfter(callbacks.Callback):
    def __init__(self, steps):
        self.steps, self.seen = steps, 0

    def on_train_batch_end(self, batch, logs=None):
        self.seen += 1
        if self.seen == self.steps:
            raise Crash


# Whether the data is a DataLoader, `save_freq`, `initial_epoch`, and the steps that the backup holds.
BACKUPS = {
    "epoch-arrays": (False, "epoch", 0, 8),
    "batch-arrays": (False, 3, 0, 9),
    "batch-loader": (True, 3, 0, 9),
    "initial-epoch": (False, 3, 2, 9),
}


def warm_up_and_decay(optimizer, total):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 2, 1 - step / total))


def backed_up_run(name, crash, *, seed=0, new_schedule=False):
    """Four epochs of four batches in the working directory.

    The release always began a schedule at `initial_epoch`. With `new_schedule` today's code does so too.
    """
    is_loader, save_freq, initial_epoch, _ = BACKUPS[name]
    torchfit.set_random_seed(seed)
    model = torchfit.Model(network(), device="cpu")
    if new_schedule:  # as if an earlier `fit` had run under another `compile`
        model.history = callbacks.History()
    model.compile(
        "adam",
        "sparse_categorical_crossentropy",
        ["accuracy", "auc"],
        learning_rate=0.05,
        lr_schedule=warm_up_and_decay if initial_epoch else "cosine",
        gradient_accumulation_steps=2,
        use_ema=is_loader,
    )
    data = {"x": X, "y": Y, "batch_size": 6}
    if is_loader:
        data = {"x": DataLoader(TensorDataset(X, Y), 6, shuffle=True)}
    watchers = [
        callbacks.BackupAndRestore("backup", save_freq),
        callbacks.CSVLogger("log.csv"),
        # The last epochs are the worst, so the best weights have to come from the backup.
        callbacks.ModelCheckpoint("best.pt", "loss", mode="max", save_best_only=True, save_weights_only=True),
        callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=is_loader),
        crash,
    ]
    span = {"initial_epoch": initial_epoch, "epochs": initial_epoch + 4}
    model.fit(**data, **span, validation_data=(X, Y), verbose=0, callbacks=watchers)
    return model


def run_by_steps(*watchers):
    """Epochs of three steps on four batches. The release ended every second one early, with the data."""
    torchfit.set_random_seed(0)
    model = torchfit.Model(network(), device="cpu")
    model.compile("adam", "sparse_categorical_crossentropy", learning_rate=0.05, lr_schedule="linear")
    watchers = [callbacks.BackupAndRestore("backup", 1), *watchers]
    return model.fit(X, Y, batch_size=6, epochs=4, steps_per_epoch=3, verbose=0, callbacks=watchers)


def write_all():
    model = averaged()
    train(model, 2, FRAME, validation_data=(FRAME, Y), callbacks=[callbacks.ModelCheckpoint("averaged.pt")])
    model = WithCritic()
    train(model, 2)
    model.save("with-critic.pt")
    for name in ("weights.pt", "weights.safetensors"):
        torchfit.Model(tied(), device="cpu").save_weights(name)
    root = Path.cwd()
    for name in BACKUPS:
        (root / name).mkdir()
        os.chdir(root / name)
        with contextlib.suppress(Crash):
            backed_up_run(name, CrashAfter(11))
    (root / "short-epochs").mkdir()
    os.chdir(root / "short-epochs")
    with contextlib.suppress(Crash):
        run_by_steps(CrashAfter(6))


if __name__ == "__main__":
    write_all()
