import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from torchfit import Callback, Model
from torchfit._steps.forward import Forward

X, Y = torch.linspace(-1, 1, 4000).reshape(1000, 4), torch.arange(1000) % 3


class Hooks(Callback):
    def __init__(self):
        self.seen = []

    def on_test_end(self, logs):
        self.seen.append("end")

    def on_step(self, phase, batch, read_logs):
        self.seen.append(batch)


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Model(nn.Linear(4, 3), device="cpu")
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.fixture
def fit_in_memory(monkeypatch):
    def limit(most):
        def limited(self, batch):
            if len(batch.x) > most:
                raise torch.OutOfMemoryError("out of memory")
            return call(self, batch)

        call = Forward.__call__
        monkeypatch.setattr(Forward, "__call__", limited)

    return limit


def test_our_own_batch_size_shrinks_without_repeating_rows_or_hooks(model, fit_in_memory):
    logits, hooks = model.module(X).detach(), Hooks()
    expected = F.cross_entropy(logits, Y).item(), (logits.argmax(1) == Y).double().mean().item()
    fit_in_memory(70)
    assert model.evaluate(X, Y, verbose=0, callbacks=[hooks]) == pytest.approx(expected)
    assert hooks.seen == [0, "end"]
    assert "62 rows, since more ran out of memory" in repr(model.plan)
    np.testing.assert_allclose(model.predict(X, verbose=0), logits, atol=1e-6)
    assert "ran out of memory" in model.plan.calls["predict"]["own batch size"].detail


def test_a_report_sees_each_row_once(model, fit_in_memory):
    expected = model.report(X, Y).to_dict()["metrics"]["accuracy"]
    fit_in_memory(70)
    assert model.report(X, Y).to_dict()["metrics"]["accuracy"] == pytest.approx(expected)
    assert "ran out of memory" in model.plan.calls["evaluate"]["own batch size"].detail


def test_a_batch_size_that_we_did_not_choose_is_kept(model, fit_in_memory):
    fit_in_memory(70)
    with pytest.raises(torch.OutOfMemoryError):
        model.predict(X, batch_size=500, verbose=0)
    assert not model.plan.calls["predict"]["own batch size"].used
