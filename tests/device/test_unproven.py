"""Graphs and data that stays on the device give the reference path's results."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.device.support import X, Y, compiled, fit, mlp, waits_per_step
from torchfit._fast.step_recording import CudaGraph
from torchfit.callbacks import LambdaCallback

pytestmark = pytest.mark.usefixtures("unproven_paths")
ROWS = X.repeat(5, 1), Y.repeat(5)


def verdict_beside_the_reference(changes_data=False):
    runs = []
    for eagerly in (True, False):
        x, y = (part.clone() for part in ROWS)
        model = compiled(mlp().insert(1, nn.Dropout()), metrics=["accuracy", "auc"], run_eagerly=eagerly)
        callbacks = [LambdaCallback(on_epoch_end=lambda *_, x=x: x.neg_())] * changes_data
        loader = DataLoader(TensorDataset(x, y), 4, shuffle=True)
        logs = fit(model, loader, None, epochs=2, validation_data=(x, y), callbacks=callbacks)
        runs.append((model.get_weights(), logs, torch.rand(1, device=model.device)))
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-3)
    return model.plan.calls["fit"]["captured step"]


@pytest.mark.parametrize("changes_data", [False, True])
def test_fit_equals_the_reference(changes_data):
    assert verdict_beside_the_reference(changes_data) == (True, "")


def test_no_replay_waits():
    def run(steps):
        fit(model := compiled(metrics=["accuracy"]), *(part[: 4 * steps] for part in ROWS), batch_size=4)
        assert model.plan.calls["fit"]["captured step"].used

    waits, places = waits_per_step(run, 100, 120)
    assert waits == 0, places


def test_ids_are_still_checked():
    ids = torch.cat([ROWS[1][:-1], torch.tensor([3])])
    model = compiled(nn.Embedding(3, 3))
    with pytest.raises(IndexError, match="the layer knows 0 to 2"):
        fit(model, ids, ROWS[1], batch_size=4)
    assert model.plan.calls["fit"]["captured step"] == (False, "a graph could not check an embedding's ids")


@pytest.mark.not_simulated("it has no allocator")
def test_graphs_give_their_memory_back():
    model, used = compiled(), []
    note = LambdaCallback(on_epoch_end=lambda *_: used.append(torch.cuda.memory_reserved()))
    fit(model, *ROWS, batch_size=4, epochs=30, callbacks=[note])
    assert model.plan.calls["fit"]["captured step"].used
    assert used[-1] <= used[4]


def test_a_capture_that_fails_leaves_the_device_usable(monkeypatch):
    """It comes last, since a device that it does spoil would fail every later test."""
    stock = CudaGraph.__init__

    def with_a_wait(self, function, inputs):
        stock(self, lambda *batch: (function(*batch), batch[0].sum().item())[0], inputs)

    monkeypatch.setattr(CudaGraph, "__init__", with_a_wait)
    assert not verdict_beside_the_reference().used
