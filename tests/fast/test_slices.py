"""Large batches of images are replayed in slices, with BatchNorm folded in, and give the module's outputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchfit
from torchfit._fast.recording import record

CPU = torch.device("cpu")
SLICED = (True, "in slices of 8 rows")


@pytest.fixture(autouse=True)
def small_images_count_as_large(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("torchfit._fast.inference._PIXELS_WORTH_SLICING", 1)
    monkeypatch.setattr("torchfit._fast.batch_size._CPU_BUDGET", 1)


def trained_norm(**settings):
    norm = nn.BatchNorm2d(4, **settings)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    return norm.eval()


class Net(nn.Module):
    def __init__(self, ending=lambda self, x: x, bias=True, **settings):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, bias=bias, groups=2), trained_norm(**settings)
        self.out, self.ending, self.scale = nn.Linear(4, 3), ending, 1.0

    def features(self, x):
        return self.norm(self.conv(x))

    def forward(self, x):
        return self.ending(self, self.out(self.features(x).relu().mean((2, 3)) * self.scale))


class Skipping(Net):
    def features(self, x):
        x = self.conv(x)
        return self.norm(x) + x


class Shifting(Net):
    def features(self, x):
        return self.norm(self.conv(x).add_(1))


@pytest.mark.parametrize(
    ("build", "is_folded"),
    [
        (Net, True),
        (lambda: Net(bias=False), True),
        (lambda: Net(affine=False, eps=0.5), True),
        (lambda: Net(track_running_stats=False), False),
        (Skipping, False),
        (Shifting, False),
    ],
)
@torch.no_grad()
def test_a_norm_is_folded_only_where_it_alone_reads_the_convolution(build, is_folded):
    module, x = build().eval(), torch.randn(5, 2, 6, 6)
    program = record(lambda batch, _: module(batch), x, module, CPU).program
    has_norm = any("batch_norm" in line.name for line in program.lines)
    assert has_norm != (is_folded and torch.backends.mkldnn.is_available())
    x[0, 0, 3, 3] = torch.nan
    torch.testing.assert_close(program.function()(x), module(x), equal_nan=True)


class Images(Dataset):
    def __init__(self, on_row=lambda row: None):
        generator = torch.Generator().manual_seed(1)
        self.x, self.on_row, self.reads = torch.randn(100, 2, 6, 6, generator=generator), on_row, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.on_row(row)
        self.reads += 1
        return self.x[row].clone(), row % 3


def both(build, on_row=lambda module, row: None, batch_size=32, loss="sparse_categorical_crossentropy"):
    """The plan's verdict, after checking the default results against the reference path's."""
    results = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        module = build()
        model, data = torchfit.Model(module, "cpu"), Images(lambda row, one=module: on_row(one, row))
        model.compile(loss=loss, metrics=["accuracy", "auc"], run_eagerly=eagerly)
        scores = model.evaluate(DataLoader(data, batch_size), verbose=0)
        results.append((scores, model.predict(data, batch_size, verbose=0), data.reads, torch.rand(1)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    return model.plan.calls["evaluate"]["captured forward"]


@pytest.mark.parametrize(
    "ending",
    [
        lambda self, x: x,
        lambda self, x: x.softmax(1),
        lambda self, x: x.log_softmax(1),
        lambda self, x: x.view(x.size(0), -1),
        lambda self, x: {"logits": x, "other": x[:, 0]},
    ],
)
def test_any_source_is_sliced_and_its_output_is_read_as_before(ending):
    assert both(lambda: Net(ending)) == SLICED


def test_a_slice_divides_the_batch():
    assert both(Net, batch_size=30) == (True, "in slices of 6 rows")
    assert both(Net, batch_size=23) == (True, "")


def test_a_loss_that_compares_rows_sees_the_whole_batch():
    assert both(Net, loss=lambda output, target: F.cross_entropy(output - output.mean(0), target)) == SLICED


@pytest.mark.parametrize(
    "ending",
    [
        lambda self, x: x - x.mean(0),
        lambda self, x: x * len(x),
        lambda self, x: x * 2 if len(x) > 16 else x,
        lambda self, x: x + torch.randn_like(x),
    ],
)
def test_a_module_that_depends_on_the_batch_is_replayed_whole(ending):
    assert both(lambda: Net(ending)) == (True, "")


def test_a_module_with_an_effect_runs_once_for_each_batch():
    calls = []
    assert not both(lambda: Net(lambda self, x: calls.append(len(x)) or x)).used
    assert calls == [32, 32, 32, 4] * 4


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "scale", module.scale + 1),
        lambda module: module.conv.weight.mul_(2),
        lambda module: module.conv.weight.data.mul_(2),
        lambda module: module.conv.bias.add_(1),
        lambda module: module.norm.weight.mul_(2),
        lambda module: module.norm.running_mean.add_(1),
        lambda module: (module.norm.train()(torch.ones(2, 4, 2, 2)), module.norm.eval()),
    ],
)
def test_a_change_between_two_batches_is_obeyed(change):
    choice = both(Net, lambda module, row: row == 70 and change(module))
    assert choice == (False, "your code has changed the module between two batches")


def test_each_validation_sees_the_new_weights():
    histories = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        model = torchfit.Model(Net().train(), "cpu")
        model.compile("sgd", "sparse_categorical_crossentropy", learning_rate=0.1, run_eagerly=eagerly)
        histories.append(model.fit(Images(), validation_data=Images(), epochs=3, verbose=0).history)
    torch.testing.assert_close(*histories, rtol=1e-5, atol=1e-5)
    assert model.plan.calls["validation"]["captured forward"] == SLICED
