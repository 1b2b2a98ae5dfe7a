"""The rate of each update is read from the weights: with a gradient of 1, SGD moves them by that rate."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from torchfit import callbacks
from torchfit.optimizers import schedules

X = torch.ones(5, 1, dtype=torch.float64)
RISE = [0.25, 0.5, 0.75, 1.0]


class Moves(callbacks.Callback):
    def __init__(self):
        self.rates, self.shown = [], []

    def on_train_batch_begin(self, batch, logs=None):
        self.before = self.model.module.weight.item()
        self.shown.append(self.model.optimizer.learning_rate)

    def on_train_batch_end(self, batch, logs=None):
        self.rates.append(self.before - self.model.module.weight.item())


def compiled(optimizer="sgd", **settings):
    module = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(module.weight)
    if optimizer == "own":
        optimizer = torch.optim.SGD(module.parameters(), 1.0)
        settings["lr_schedule"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    elif "learning_rate" not in settings:
        settings["learning_rate"] = 1.0
    model = torchfit.Model(module, "cpu")
    model.compile(optimizer, lambda y_true, y_pred: y_pred.mean(), **settings)
    return model


def rates(model, epochs=2, others=(), **settings):
    model.fit(X, X, 1, epochs, 0, [moves := Moves(), *others], **settings)
    return moves.rates


COSINE = [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
HALVED = [0.5**step * min(1, (step + 1) / 4) for step in range(10)]
CURVES = {
    "count": ({"warmup": 4}, RISE + [1] * 6),
    "share": ({"warmup": 0.35}, RISE + [1] * 6),
    "cosine": ({"warmup": 4, "lr_schedule": "cosine"}, RISE + COSINE),
    "linear": ({"warmup": 0.4, "lr_schedule": "linear"}, RISE + [1 - step / 6 for step in range(6)]),
    "by epoch": (
        {"warmup": 8, "lr_schedule": "linear", "lr_interval": "epoch"},
        [min(1, (step + 1) / 8) * (1 if step < 5 else 0.5) for step in range(10)],
    ),
    "torch's": ({"optimizer": "own", "lr_interval": "step", "warmup": 4}, HALVED),
    "Keras's": ({"learning_rate": schedules.ExponentialDecay(1.0, 1, 0.5), "warmup": 4}, HALVED),
    "too long": ({"warmup": 20, "lr_schedule": "cosine"}, [step / 20 for step in range(1, 11)]),
}


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize("name", CURVES)
def test_the_curve(name, run_eagerly):
    settings, expected = CURVES[name]
    compiled(**settings, run_eagerly=run_eagerly).fit(X, X, 1, 2, 0, [moves := Moves()])
    np.testing.assert_allclose([moves.rates, moves.shown], [expected] * 2, atol=1e-12)


class Crash(callbacks.Callback):
    def __init__(self, step):
        self.left = step

    def on_train_batch_begin(self, batch, logs=None):
        if not self.left:
            raise KeyError
        self.left -= 1


@pytest.mark.parametrize("step", [2, 6])
@pytest.mark.parametrize("name", CURVES)
def test_a_resumed_run_joins_the_curve(name, step, tmp_path):
    settings, expected = CURVES[name]
    with pytest.raises(KeyError):
        rates(compiled(**settings), others=[callbacks.BackupAndRestore(tmp_path, 1), Crash(step)])
    found = rates(compiled(**settings), others=[callbacks.BackupAndRestore(tmp_path, 1)])
    np.testing.assert_allclose(found, expected[step:], atol=1e-12)


@pytest.mark.parametrize("name", ["count", "share", "cosine", "linear", "by epoch", "too long"])
def test_initial_epoch_joins_the_curve(name):
    settings, expected = CURVES[name]
    np.testing.assert_allclose(rates(compiled(**settings), initial_epoch=1), expected[5:], atol=1e-12)


def test_a_count_runs_on_over_calls_and_files(tmp_path):
    model, loaded = compiled(warmup=8), compiled(warmup=8)
    model.train_on_batch(X, X)
    assert model.module.weight.item() == -1 / 8
    assert rates(model, 1) == [2 / 8, 3 / 8, 4 / 8, 5 / 8, 6 / 8]
    assert model.optimizer.learning_rate == 1
    model.save(tmp_path / "model.pt")
    loaded.load(tmp_path / "model.pt")
    assert rates(loaded, 1) == [7 / 8, 1, 1, 1, 1]


def test_a_file_from_the_middle_of_a_warm_up_has_the_full_rate(tmp_path):
    rates(compiled(warmup=100), 1, [callbacks.ModelCheckpoint(tmp_path / "model.pt")])
    (plain := compiled(learning_rate=0.5)).load(tmp_path / "model.pt")
    assert rates(plain, 1) == pytest.approx([1] * 5)


def test_it_counts_updates_and_covers_a_long_captured_run():
    assert rates(compiled(warmup=2, gradient_accumulation_steps=5)) == [0, 0, 0, 0, 0.5, 0, 0, 0, 0, 1]
    model = compiled(warmup=400)
    model.fit(X, X, 1, steps_per_epoch=500, verbose=0)
    assert model.module.weight.item() == pytest.approx(-(401 / 2 + 100))


def test_it_sets_the_rise_of_one_cycle():
    found = rates(compiled(warmup=6, lr_schedule="onecycle"))
    assert (found[0], np.argmax(found), max(found)) == pytest.approx((1 / 25, 5, 1))


def test_the_rate_callbacks_work_on_the_full_rate():
    halve = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    expected = [step / 10 * (0.5 if step <= 5 else 0.25) for step in range(1, 11)]
    assert rates(compiled(warmup=10), others=[halve]) == pytest.approx(expected)
    plateau = callbacks.ReduceLROnPlateau("loss", 0.1, patience=0, mode="max")
    assert rates(compiled(warmup=20), 3, [plateau])[9:11] == pytest.approx([0.5, 0.055])


def test_an_unclear_change_of_the_rate_is_refused():
    model = compiled(warmup=8)
    assign = callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model.optimizer, "learning_rate", 0.3))
    with pytest.raises(ValueError, match="changed during `warmup`"):
        rates(model, others=[assign])
    assert model.optimizer.learning_rate == 1


@pytest.mark.parametrize("warmup", [-1, 1.5, 500.0, True, "5%", math.nan])
def test_bad_settings(warmup):
    with pytest.raises(ValueError, match="`warmup` must be"):
        compiled(warmup=warmup)


def test_a_share_needs_a_length():
    with pytest.raises(ValueError, match="`warmup` spans.*steps_per_epoch"):
        compiled(warmup=0.1).fit(iter([(X, X)]), verbose=0)
