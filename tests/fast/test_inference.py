"""The channels-last replay gives the module's own outputs, and leaves the module alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.model.kit import declined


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


@pytest.mark.parametrize("is_all_lazy", [True, False])
def test_lazy_layers_predict_before_any_training(is_all_lazy):
    first = nn.LazyConv2d(2, 3) if is_all_lazy else nn.Conv2d(3, 2, 3)
    module, x = nn.Sequential(first, nn.Flatten(), nn.LazyLinear(2)), torch.randn(200, 3, 4, 4)
    model = torchfit.Model(module, "cpu")
    predicted = model.predict(x, batch_size=4, verbose=0)
    torch.testing.assert_close(torch.tensor(predicted), module(x).detach())
    # A convolution without weights promises no gain, so a replay is not even tried.
    assert declined(model, "predict") == {"own batch size", *["captured forward"] * (not is_all_lazy)}


class Sampling(Net):
    def forward(self, x):
        return super().forward(x.mul_(2)) + torch.randn(len(x), 3) - x.mean()


class Stubborn(Net):
    def train(self, mode=True):
        return super().train(True)


@pytest.mark.parametrize("build", [Net, Sampling, Stubborn])
def test_ready_batches_of_any_shape_give_the_modules_own_outputs(build):
    torch.manual_seed(0)
    module, x = build(), torch.randn(130, 1, 32, 32)
    twin, batches = copy.deepcopy(module).eval(), [(part,) for part in x.clone().split([2] * 50 + [3, 2] * 6)]
    model = torchfit.Model(module, "cpu")
    torch.manual_seed(1)
    predicted = torch.tensor(model.predict(batches, verbose=0))
    torch.manual_seed(1)
    expected = torch.cat([twin(part.clone()) for (part,) in batches]).detach()
    torch.testing.assert_close((predicted, module.state_dict()), (expected, twin.state_dict()))
    assert torch.equal(torch.cat([part for (part,) in batches]), x)
    assert model.plan.calls["predict"]["captured forward"].used


def test_a_generator_may_change_the_module_between_batches():
    class Steered(list):
        def __iter__(self):
            for index, batch in enumerate(super().__iter__()):
                module[1].negative_slope = index
                yield batch

    module = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.LeakyReLU(), nn.Flatten(0))
    nn.init.ones_(module[0].weight)
    model = torchfit.Model(module, "cpu")
    predicted = model.predict(Steered([(-torch.ones(1, 1, 1, 1),)] * 60), verbose=0)
    assert predicted.tolist() == [-index for index in range(60)]
    assert "captured forward" in declined(model, "predict")
