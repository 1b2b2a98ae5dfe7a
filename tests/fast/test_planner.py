"""Fast paths give the reference path's result, and step aside for the user's code."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.model.kit import Echo, compiled, declined, mlp, table, used

SPARSE = "sparse_categorical_crossentropy"


def test_fast_evaluation_equals_the_reference():
    x, y = table(500)
    loader = DataLoader(TensorDataset(x, y), 10)
    fast, eager = (
        compiled(mlp(norm=True), SPARSE, ["accuracy", "auc"], run_eagerly=on) for on in (False, True)
    )
    assert fast.evaluate(loader, verbose=0) == pytest.approx(eager.evaluate(loader, verbose=0), rel=1e-6)
    np.testing.assert_allclose(fast.predict(loader, verbose=0), eager.predict(loader, verbose=0), atol=1e-6)
    assert used(fast, "evaluate") == {"whole batches", "own batch size", "coalesced metrics"}
    assert used(fast, "predict") == {"whole batches", "own batch size"}
    assert used(eager, "evaluate") == set()
    assert "no (run_eagerly=True)" in str(eager.plan)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("module", "loss", "metrics"),
    [
        (Centred(), "mse", None),
        (nn.Identity(), lambda prediction, target: prediction.max(), None),
        (nn.Identity(), "mse", [torchfit.metrics.BatchMean(lambda prediction, target: prediction.max())]),
        (nn.Identity(), "mse", [lambda prediction, target: prediction / prediction.max()]),
    ],
)
def test_what_depends_on_the_batch_keeps_its_batches(module, loss, metrics):
    x = torch.arange(1.0, 201.0)
    fast, eager = (compiled(module, loss=loss, metrics=metrics, run_eagerly=on) for on in (False, True))
    assert fast.evaluate(x, x, 4, verbose=0) == pytest.approx(eager.evaluate(x, x, 4, verbose=0))
    assert "own batch size" in declined(fast, "evaluate")


def test_a_batch_hook_sees_every_batch():
    seen = []
    watcher = torchfit.callbacks.LambdaCallback(on_test_batch_end=lambda batch, logs: seen.append(batch))
    model = compiled(mlp(), SPARSE)
    model.evaluate(*table(200), batch_size=4, callbacks=[watcher], verbose=0)
    assert seen == list(range(50))
    assert "own batch size" in declined(model, "evaluate")


def test_a_callback_that_changes_the_data_is_obeyed():
    data = TensorDataset(torch.ones(8), torch.zeros(8))

    def double(epoch, logs):
        data.tensors = (2 * data.tensors[0], data.tensors[1])

    callback, loader = torchfit.callbacks.LambdaCallback(on_epoch_end=double), DataLoader(data, 4)
    model = compiled(Echo(), "mae")
    history = model.fit(loader, epochs=3, validation_data=loader, callbacks=callback, verbose=0)
    assert history.history == {"loss": [1, 2, 4], "val_loss": [1, 2, 4]}
    assert "whole batches" in used(model, "fit") & used(model, "validation")


def test_evaluating_imports_nothing_heavy():
    script = """
import sys, torch, torchfit
model = torchfit.Model(torch.nn.Linear(2, 2), "cpu")
model.compile("sparse_categorical_crossentropy", ["accuracy", "f1", "auc"])
model.evaluate(torch.rand(999, 2), [0, 1, 1] * 333, verbose=0)
print(*{"torchmetrics", "torchvision", "torch._dynamo", "pandas", "sklearn", "matplotlib"} & set(sys.modules))
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""
    )


def test_a_callback_that_changes_the_module_as_a_pass_begins_is_obeyed():
    x, _ = table(200)
    model = torchfit.Model(nn.BatchNorm1d(4))
    switch = torchfit.callbacks.LambdaCallback(on_predict_begin=lambda logs: model.module.train())
    batch_means = model.predict(x, batch_size=4, callbacks=switch, verbose=0).reshape(50, 4, 4).mean(1)
    np.testing.assert_allclose(batch_means, 0, atol=1e-5)
    assert "own batch size" in declined(model, "predict")


def test_a_compiled_module_validates_more_than_once(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    model = compiled(torch.nn.Linear(4, 3), "crossentropy", jit_compile=True)
    assert len(model.fit(*table(), epochs=2, validation_split=0.2, verbose=0).history["val_loss"]) == 2
    assert "captured forward" in declined(model, "validation")
