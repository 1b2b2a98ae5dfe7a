"""Probes and rehearsals leave no trace, and a recording does not outlast the user's code."""

import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.model.kit import declined, snapshot, used
from torchfit.callbacks import LearningRateScheduler


def compare(run):
    """`run` gives its model and its results. This returns the model that took the default path."""
    results = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        model, result = run(eagerly, torch.randn(400, 2), torch.randn(400, 2))
        results.append((result, torch.rand(1)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    return model


def compiled(module, eagerly, loss="mse"):
    model = torchfit.Model(module, "cpu")
    model.compile("sgd", loss, run_eagerly=eagerly)
    return model


class Sampling(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def test_a_module_that_samples_predicts_what_the_seed_says():
    def run(eagerly, x, y):
        model = compiled(Sampling(2, 2), eagerly)
        return model, model.predict(x, 4, verbose=0)

    assert "own batch size" in declined(compare(run), "predict")


def test_a_network_that_the_loss_calls_sees_each_batch_once():
    def run(eagerly, x, y):
        norm = nn.BatchNorm1d(2, affine=False)
        model = compiled(nn.Linear(2, 2), eagerly, lambda output, target: F.mse_loss(norm(output), target))
        model.fit(x, y, 4, verbose=0)
        return model, snapshot(norm)

    assert "captured step" in declined(compare(run), "fit")


class Merging(nn.Linear):
    def train(self, mode=True):
        if mode != self.training:
            self.weight.data = self.weight.data + (-1 if mode else 1)
        return super().train(mode)


def test_train_may_replace_the_weights():
    def run(eagerly, x, y):
        model = compiled(Merging(2, 2), eagerly)
        return model, model.fit(x, y, 4, epochs=3, validation_data=(x, y), verbose=0).history

    assert "captured step" in used(compare(run), "fit")


def test_the_function_of_a_rate_callback_may_change_the_module():
    def run(eagerly, x, y):
        def schedule(epoch, rate):
            model.module[1].p = epoch / 4
            return rate

        model = compiled(nn.Sequential(nn.Linear(2, 2), nn.Dropout()), eagerly)
        history = model.fit(x, y, 4, epochs=3, callbacks=[LearningRateScheduler(schedule)], verbose=0)
        return model, history.history

    assert "captured step" in used(compare(run), "fit")
