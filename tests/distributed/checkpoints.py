"""Two processes, each in a folder of its own, keep small checkpoints through a crash. Then they shard."""

import os

import pytest
import torch
from torch import nn

import torchfit
from tests.callbacks.support import Crash, CrashError, Script
from torchfit.callbacks import BackupAndRestore, EarlyStopping, ModelCheckpoint

RANK = int(os.environ["RANK"])
os.mkdir(f"node-{RANK}")
os.chdir(f"node-{RANK}")
X = torch.arange(32.0).view(8, 4) / 32


def build(seed=0, **arguments):
    torchfit.set_random_seed(seed)
    module = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model = torchfit.Model(module, "cpu", **arguments)
    model.compile(loss="mse")
    return model


def run(*more):
    model = build(seed=RANK)  # The first process supplies the base.
    callbacks = [
        Script(score=[4.0, 1.0, 3.0, 2.0, 5.0]),
        EarlyStopping("score", mode="min", patience=9, restore_best_weights=True),
        ModelCheckpoint("best/{epoch}.pt", "score", mode="min", keep=2, trainable_only=True),
        ModelCheckpoint("last/{epoch}.pt", keep=2),
        BackupAndRestore("backup", 1, trainable_only=True),
    ]
    model.fit(X, X, 4, 5, verbose=0, callbacks=[*callbacks, *more])
    return model.module.state_dict()


with pytest.raises(CrashError):
    run(Crash(2, 1))
resumed, loaded = run(), build()
if RANK == 0:
    assert (sorted(os.listdir("best")), sorted(os.listdir("last"))) == (["2.pt", "4.pt"], ["4.pt", "5.pt"])
else:
    assert os.listdir() == []
loaded.load_weights("best/2.pt")
for other in (loaded.module.state_dict(), run()):
    torch.testing.assert_close(resumed, other, rtol=0, atol=0)
with pytest.raises(Exception, match="another frozen base"):
    build(seed=RANK).load_weights("best/2.pt")

sharded = build(shard=True)
for refused in (
    lambda: sharded.save_weights("a.pt", trainable_only=True),
    lambda: sharded.load_weights("best/2.pt"),
    lambda: sharded.fit(X, X, verbose=0, callbacks=[ModelCheckpoint("a.pt", trainable_only=True)]),
    lambda: sharded.fit(X, X, verbose=0, callbacks=[BackupAndRestore("backup", trainable_only=True)]),
):
    with pytest.raises(ValueError, match=r"`trainable_only` does not work with a sharded module"):
        refused()
sharded.fit(X, X, epochs=3, verbose=0, callbacks=[ModelCheckpoint("sharded/{epoch}.pt", keep=1)])
assert RANK or os.listdir("sharded") == ["3.pt"]
