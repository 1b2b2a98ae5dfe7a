"""Code whose meaning depends on the memory layout gives the reference's result under channels last."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.model.kit import snapshot


def writes_to_a_copy(hidden, training):
    copy = hidden.permute(0, 2, 3, 1).contiguous()
    return copy.sigmoid_().flatten(1) + hidden.flatten(1)


def writes_through_a_view(hidden, training):
    flat = hidden.flatten(1)
    hidden.relu_()
    return flat


def drops_patches(hidden, training):
    return F.dropout(hidden.flatten(2).transpose(1, 2) + 1, 0.5, training).flatten(1)


def normalises_groups(hidden, training):
    return F.group_norm(hidden + 300, 4).flatten(1)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.middle = nn.Conv2d(3, 4, 3, padding=1), middle

    def forward(self, x):
        return self.middle(self.conv(x), self.training)[:, :5]


def models(middle):
    for eagerly in (True, False):
        torch.manual_seed(0)
        model = torchfit.Model(Net(middle), "cpu")
        model.compile("sgd", "mse", run_eagerly=eagerly)
        yield model


@pytest.mark.parametrize("middle", [writes_to_a_copy, writes_through_a_view, drops_patches])
def test_training(middle):
    x, weights = torch.randn(200, 3, 4, 4), []
    for model in models(middle):
        model.fit(x, torch.ones(200, 5), batch_size=2, verbose=0)
        weights.append(snapshot(model.module))
    assert model.plan.calls["fit"]["captured step"].used
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("middle", [writes_to_a_copy, writes_through_a_view, normalises_groups])
def test_prediction(middle, monkeypatch):
    monkeypatch.setattr("torchfit._fast.batch_size._CPU_BUDGET", 1)
    x, (eager, fast) = torch.randn(128, 3, 32, 32), models(middle)
    expected = eager.predict(x, batch_size=8, verbose=0)
    torch.testing.assert_close(fast.predict(x, batch_size=8, verbose=0), expected, rtol=0, atol=1e-3)
    assert fast.plan.calls["predict"]["captured forward"].used
