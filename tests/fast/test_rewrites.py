"""Rewrites and other kernels keep the reference's results, and stay out where they would not."""

import copy
import sys
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.model.kit import snapshot
from torchfit._fast import torch_internals
from torchfit._fast.program import Program
from torchfit.callbacks import SwapEMAWeights


@pytest.fixture
def programs(monkeypatch):
    """The programs that are replayed, on any processor with the kernels that AMD's get."""
    seen, function = [], Program.function
    monkeypatch.setattr(Program, "function", lambda self: seen.append(self) or function(self))
    for home in ("kernels", "inference"):
        monkeypatch.setattr(f"torchfit._fast.{home}.prefers_onednn", lambda: True)
    monkeypatch.setattr("torchfit._fast.batch_size._CPU_BUDGET", 1)
    return seen


def compare(build, shape, rows=8, steps=100, tolerance=1e-4, callbacks=list, **settings):
    results = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        x, y = torch.randn(rows * steps, *shape), torch.randn(rows * steps, 2)
        model = torchfit.Model(build(), "cpu")
        model.compile(torchfit.optimizers.SGD(1e-3), "mse", run_eagerly=eagerly, **settings)
        history = model.fit(x, y, rows, verbose=0, validation_data=(x, y), callbacks=callbacks()).history
        results.append((snapshot(model.module), history, model.predict(x, rows, verbose=0), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance / 10)
    assert model.plan.calls["fit"]["captured step"].used
    return model


class Pooling(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.middle = nn.Conv2d(2, 4, 3), middle
        self.out = nn.Linear(middle(torch.ones(1, 4, 5, 5)).numel(), 2)

    def forward(self, x):
        return self.out(self.middle(self.conv(x)).flatten(1))


def plain(x):
    return F.max_pool2d(F.relu(x), 2)


def in_place(x):
    return F.max_pool2d(x.relu_(), 2)


def overlapping(x):
    return F.max_pool2d(F.relu(x), 3, 2, 1, ceil_mode=True)


def skips_the_relu(x):
    return plain(x) + x.mean((2, 3), True)


def reads_the_indices(x):
    pooled, indices = F.max_pool2d(F.relu(x), 2, return_indices=True)
    return pooled + indices / 25


def skips_the_pooling(x):
    return F.max_pool2d(x.relu_(), 2) + x.mean((2, 3), True)


def changes_the_pooled(x):
    return plain(x).sub_(1)


def changes_the_input(x):
    active = F.relu(x)
    return x.mul_(-1).mean((2, 3), True) + F.max_pool2d(active, 2)


def pools_a_part(x):
    return F.max_pool2d(F.relu(x)[:, :, 1:], 2)


@pytest.mark.parametrize(
    ("middle", "swapped"),
    [(middle, True) for middle in (plain, in_place, overlapping, skips_the_relu)]
    + [
        (middle, False)
        for middle in (
            reads_the_indices,
            skips_the_pooling,
            changes_the_pooled,
            changes_the_input,
            pools_a_part,
        )
    ],
)
def test_pooling_goes_before_relu_where_nothing_can_tell(programs, middle, swapped):
    compare(lambda: Pooling(middle), (2, 7, 7))
    assert len(programs) == 3
    for program in programs:
        names = [line.name for line in program.lines]
        assert (names.index("max_pool2d_with_indices") < names.index("relu")) == swapped


def test_pooling_keeps_nan(programs):
    module, x = Pooling(plain), torch.randn(200, 2, 7, 7)
    x[100, 0, 0, 0] = torch.nan
    predicted = torchfit.Model(module, "cpu").predict(x, 8, verbose=0)
    torch.testing.assert_close(torch.tensor(predicted), module(x).detach(), equal_nan=True)
    assert programs


def test_large_products_and_dropout_masks(programs):
    def build():
        layers = nn.Linear(96, 256), nn.Dropout(0.3), nn.Linear(256, 128, bias=False), nn.Linear(128, 2)
        return nn.Sequential(*layers)

    compare(build, (96,), rows=160)
    if torch_internals.onednn_product():
        assert all(line.function is not torch.addmm for line in programs[0].lines[:2])
        assert any(line.function.__name__ == "<lambda>" for line in programs[0].lines if line.name == "mm")


def convolutions():
    return nn.Sequential(
        nn.Conv2d(2, 8, (3, 2), stride=(2, 1), padding=(1, 0)),
        nn.Conv2d(8, 8, 3, padding="same", dilation=2, groups=8, bias=False),
        nn.ConvTranspose2d(8, 4, 2),
        nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(6, 2, 1),
        nn.Flatten(),
    )


def test_packed_weights_are_those_that_validation_swaps_in(programs):
    model = compare(convolutions, (2, 7, 7), callbacks=lambda: [SwapEMAWeights()], use_ema=True)
    assert model.plan.calls["validation"]["captured forward"].used


def test_global_average_pooling_trains_with_channels_last(programs):
    compare(convolutions, (2, 7, 7))
    assert next(line for line in programs[0].lines if line.name == "convolution").results.stride[1] == 1


def test_a_weight_that_outweighs_its_input_keeps_the_plain_layout(programs):
    def build():
        layers = nn.Conv2d(2, 8, 3), nn.Conv2d(8, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Conv2d(32, 2, 2)
        return nn.Sequential(*layers, nn.Flatten())

    compare(build, (2, 4, 4))
    strides = [line.args[0].stride[1] for line in programs[0].lines if line.name == "convolution"]
    assert strides == [1, 4, 1]


def test_instance_norm_on_single_images():
    def build():
        layers = nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4, affine=True), nn.Conv2d(4, 2, 5)
        return nn.Sequential(*layers, nn.Flatten())

    compare(build, (2, 7, 7), rows=1)


@pytest.mark.parametrize("side", [45, 256, 1024])
def test_batch_norm_keeps_its_digits_on_a_plain_background(side, monkeypatch):
    monkeypatch.setattr("torchfit._fast.planner._STEPS_WORTH_TUNING", 1)
    results = []
    for dtype in (torch.float64, torch.float32):
        torch.manual_seed(0)
        x, norm = F.threshold(torch.rand(4, 1, side, side), 0.9, 0), nn.BatchNorm2d(2, momentum=0.9)
        layers = nn.Conv2d(1, 2, 1), norm, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = torchfit.Model(nn.Sequential(*layers).to(dtype), "cpu")
        model.compile("sgd", "mse", run_eagerly=dtype is torch.float64)
        loss = model.fit(x, torch.ones(4, 2), 4, verbose=0).history["loss"]
        results.append((loss, snapshot(norm.float())))
    assert model.plan.calls["fit"]["captured step"].used
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


class Thinned(nn.Conv2d):
    def forward(self, x):
        return OrderedDict(out=F.conv2d(x, self.weight[::2], self.bias[::2]))


def test_a_strided_bias_and_an_ordered_output(programs):
    module, x = Thinned(2, 8, 3), torch.randn(200, 2, 7, 7)
    model = torchfit.Model(module, "cpu")
    torch.testing.assert_close(torch.tensor(model.predict(x, 8, verbose=0)["out"]), module(x)["out"].detach())
    assert model.plan.calls["predict"]["captured forward"].used


def test_it_works_without_the_private_kernels(programs, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr("ctypes.PyDLL", lambda path: None)
    monkeypatch.setattr(torch_internals, "_thread_setters", torch_internals._thread_setters.__wrapped__)
    compare(convolutions, (2, 7, 7))
    assert len(programs) == 3


@pytest.mark.parametrize("flushing", [False, True])
def test_threads_and_denormals_are_as_before_also_after_an_error(flushing, monkeypatch):
    def state():
        return torch.get_num_threads(), (torch.tensor(1e-40) * 2).item() == 0

    def kernel(*args, **kwargs):
        seen.append(state())
        return 1 / (50 - len(seen))

    before, seen, model = torch.get_num_threads(), [], torchfit.Model(nn.Linear(2, 1), "cpu")
    model.compile("adam", "mse")
    monkeypatch.setattr("torchfit._fast.fused.fused_kernel", lambda name: kernel)
    torch.set_num_threads(3)
    flushing &= torch.set_flush_denormal(flushing)
    try:
        with pytest.raises(ZeroDivisionError):
            model.fit(torch.ones(100, 2), torch.ones(100), 1, verbose=0)
        assert state() == (3, flushing)
        assert seen[-1] == (1, True) or sys.platform != "linux"
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


def test_a_schedule_can_switch_momentum_on():
    def cycle(optimizer, _):
        return torch.optim.lr_scheduler.CyclicLR(optimizer, 1e-3, 1e-2, 20, base_momentum=0.9, max_momentum=0)

    compare(lambda: nn.Linear(2, 2), (2,), lr_schedule=cycle)


@pytest.mark.parametrize("channels", [3, 8, 24])
def test_batch_norm_on_few_channels_has_the_gradients_of_float64(channels, programs):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, channels, 1), nn.BatchNorm2d(channels), nn.Tanh(), nn.Conv2d(channels, 1, 1)
    module, x, y = nn.Sequential(*layers), torch.randn(8, 2, 64, 64) + 5, torch.randn(8, 1, 64, 64)
    exact = copy.deepcopy(module).double()
    F.mse_loss(exact(x.double()), y.double()).backward()
    model = torchfit.Model(module, "cpu")
    model.compile(loss="mse", optimizer="sgd", learning_rate=0.0)
    model.fit(x, y, batch_size=8, epochs=40, verbose=0)
    found, expected = ([weight.grad.float() for weight in one.parameters()] for one in (module, exact))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
    assert "differentiate" in [getattr(line.function, "__name__", "") for line in programs[-1].lines]


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_strided_shortcut_on_few_channels_keeps_the_plain_layout(kind, programs):
    """With channels last, oneDNN would corrupt the memory of this process."""

    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3), kind(4, 2, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    compare(build, (3, 32, 32), steps=40)
    shortcut = next(line for line in programs[0].lines if line.name == "convolution_backward")
    assert shortcut.args[0].is_contiguous
    assert shortcut.args[1].is_contiguous
