"""A frozen base is folded in the captured step, and follows every change of its weights."""

import pytest
import torch
from torch import nn

import torchfit
from tests.model.kit import snapshot
from torchfit._fast.program import Program
from torchfit.callbacks import BackupAndRestore, LambdaCallback, SwapEMAWeights


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).requires_grad_(False)
        self.base[1].running_mean.normal_()
        self.top, self.norm, self.out = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Linear(4, 2)

    def forward(self, x):
        return self.out(self.norm(self.top(self.base(x))).tanh().mean((2, 3)))


class Sharing(Tuned):
    """It reads a trained weight where no gradient shows that."""

    def forward(self, x):
        hidden = torch.conv2d(self.base(x), self.top.weight.detach())
        return super().forward(x) + hidden.mean((2, 3))[:, :2]


class Behind(Tuned):
    """Gradients pass through the frozen layers, as in a perceptual loss."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return super().forward(self.first(x))


def trained(build=Tuned, prepare=lambda model: [], **settings):
    torch.manual_seed(0)
    x, y, model = torch.randn(164, 2, 6, 6), torch.randn(164, 2), torchfit.Model(build(), "cpu")
    model.compile(torchfit.optimizers.SGD(0.01), "mse", **settings)
    history = model.fit(
        x, y, 8, epochs=3, validation_data=(x, y), callbacks=prepare(model), verbose=0
    ).history
    return (snapshot(model.module), history), model.plan.calls["fit"]["captured step"]


def both(*given, **settings):
    (found, choice), (expected, _) = (trained(*given, run_eagerly=one, **settings) for one in (False, True))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    return choice


def test_only_the_frozen_batch_norm_is_folded(monkeypatch):
    seen, function = [], Program.function
    monkeypatch.setattr(Program, "function", lambda self: seen.append(self) or function(self))
    assert both() == (True, "")
    assert [line.name for line in seen[0].lines].count("native_batch_norm") == 1


@pytest.mark.parametrize("build", [Sharing, Behind])
def test_trained_weights_and_gradients_stay_live(build):
    assert both(build) == (True, "")


def test_the_average_of_the_weights_may_be_swapped_in():
    assert both(Tuned, lambda model: SwapEMAWeights(), use_ema=True).used


@pytest.mark.parametrize("moment", ["on_train_batch_end", "on_epoch_end"])
@pytest.mark.parametrize(
    "change",
    [
        lambda base: base[0].weight[1, 1].mul_(0.9),
        lambda base: base[0].weight.data.mul_(0.9),
        lambda base: base[1].running_var.data.add_(0.1),
        lambda base: base.requires_grad_(True),
    ],
)
def test_a_change_of_the_base_is_obeyed(moment, change):
    both(Tuned, lambda model: LambdaCallback(**{moment: lambda *_: change(model.module.base)}))


def test_it_resumes_with_the_same_bits(tmp_path):
    def backed_up(folder, stop_at=None):
        stop = LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch != stop_at))
        return trained(prepare=lambda model: [stop, BackupAndRestore(tmp_path / folder)])[0]

    with pytest.raises(ZeroDivisionError):
        backed_up("broken", 1)
    torch.testing.assert_close(backed_up("broken"), backed_up("whole"), rtol=0, atol=0)
