"""A job with its plain loop, and readers of what each tracker's library has stored."""

import json
import os
import struct
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn

import torchfit
from torchfit.callbacks import Callback
from torchfit.callbacks._tracking import TrackingCallback

# Set before either library loads, so that neither reaches a server.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_MODE="offline")

_generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(22, 4, generator=_generator), torch.randn(22, 1, generator=_generator)
LIMIT = 0.5  # of the gradient's norm


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def halving(optimizer, total):
    return torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)


def compiled(kind=torchfit.Model, shard=False, **settings):
    model = kind(network(), shard=shard)
    defaults = {"learning_rate": 0.1, "lr_schedule": halving, "global_clipnorm": LIMIT}
    model.compile("sgd", "mse", **defaults | settings)
    return model


def train(model, *callbacks, **arguments):
    """Each epoch has five batches of four rows, and one of two."""
    defaults = {"batch_size": 4, "epochs": 3, "shuffle": False, "verbose": 0, "validation_data": (X, Y)}
    return model.fit(X, Y, callbacks=list(callbacks), **defaults | arguments)


def plain_loop(every, accumulated=1, epochs=3):
    """What `train` should log, as a list of (step, value) for each key."""
    module, logged, step = network(), defaultdict(list), 0
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    schedule = halving(optimizer, None)
    for epoch in range(epochs):
        total = 0
        for x, y in zip(X.split(4 * accumulated), Y.split(4 * accumulated), strict=True):
            optimizer.zero_grad()
            errors = (module(x) - y).square()
            errors.mean().backward()
            norm = nn.utils.clip_grad_norm_(module.parameters(), LIMIT)
            for batch in errors.detach().split(4):
                step, total = step + 1, total + batch.sum().item()
                if step % every == 0:
                    logged["step/loss"].append((step, batch.mean().item()))
                    logged["step/gradient_norm"].append((step, norm.item()))
                    logged["step/learning_rate"].append((step, schedule.get_last_lr()[0]))
            optimizer.step()
            schedule.step()
        logged["loss"].append((epoch, total / len(X)))
        logged["val_loss"].append((epoch, (module(X) - Y).square().mean().item()))
    return logged


def assert_logged(found, expected):
    for key, pairs in expected.items():
        assert sorted(found[key]) == [(step, pytest.approx(one, rel=1e-4)) for step, one in pairs], key
    assert sorted(step for step, one in found["step/rows_per_second"] if one > 0) == [
        step for step, _ in expected["step/loss"]
    ]


class Raise(Callback):
    """Raises before the batch with this number, counted from 1 over all epochs."""

    def __init__(self, number, error=InterruptedError):
        self.left, self.error = number, error

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise self.error


class InMemory(TrackingCallback):
    """For what all trackers share."""

    def __init__(self, update_freq):
        super().__init__(update_freq)
        self.logged = defaultdict(list)

    def _open(self): ...

    def _write_settings(self, settings): ...

    def _close(self, outcome): ...

    def _write(self, axis, number, values):
        for key, value in values.items():
            self.logged[key].append((number, value))


def mlflow_runs():
    import mlflow

    found = [one.experiment_id for one in mlflow.search_experiments()]
    return mlflow.search_runs(found, order_by=["start_time"], output_format="list")


def mlflow_values(run):
    import mlflow

    history = mlflow.MlflowClient().get_metric_history
    return {key: [(one.step, one.value) for one in history(run.info.run_id, key)] for key in run.data.metrics}


def wandb_records(file):
    """A LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def wandb_run(folder):
    """All that the offline folders hold. Each value is placed on the axis that was declared for it."""
    run, axes = {"ids": set(), "exits": [], "config": {}, "values": defaultdict(list)}, {}

    def as_dict(items):
        return {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}

    for file in sorted(Path(folder).glob("wandb/offline-*/*.wandb"), key=os.path.getmtime):
        for record in wandb_records(file):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run["ids"].add(record.run.run_id)
                run["config"] |= as_dict(record.run.config.update)
            elif kind == "config":
                run["config"] |= as_dict(record.config.update)
            elif kind == "exit":
                run["exits"].append(record.exit.exit_code)
            elif kind == "metric" and record.metric.step_metric:
                axes[record.metric.name] = record.metric.step_metric
            elif kind == "history":
                row = as_dict(record.history.item)
                for key in row.keys() & axes.keys():
                    run["values"][key].append((row[axes[key]], row[key]))
    return run
