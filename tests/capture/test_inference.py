"""The channels-last replay gives the module's own outputs, and leaves the module alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit


class Net(nn.Module):
    def __init__(self, through_view=False):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(1, 64, 3), nn.BatchNorm2d(64), nn.Linear(64 * 9, 3)
        self.through_view = through_view

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv(x))), 10)
        flat = x.view(-1, 64 * 9)
        if self.through_view:
            x.mul_(2)
        return self.out(flat).softmax(1)


@pytest.mark.parametrize("through_view", [False, True])
def test_predictions_equal_the_modules_own(through_view):
    torch.manual_seed(0)
    module, x = Net(through_view).eval(), torch.randn(16 * 17 + 3, 1, 32, 32)
    model = torchfit.Model(module, "cpu")
    torch.testing.assert_close(
        torch.tensor(model.predict_proba(x, batch_size=8, verbose=0)), module(x).detach()
    )
    assert model.plan.calls["predict"]["captured forward"].used
    assert all(parameter.is_contiguous() for parameter in module.parameters())


def test_lazy_layers_predict_before_any_training():
    module, x = nn.Sequential(nn.LazyConv2d(2, 3), nn.Flatten(), nn.LazyLinear(2)), torch.randn(200, 3, 4, 4)
    predicted = torchfit.Model(module, "cpu").predict(x, batch_size=4, verbose=0)
    torch.testing.assert_close(torch.tensor(predicted), module(x).detach())
