import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchfit
from torchfit import tuning

find_learning_rate, find_batch_size = torchfit.Model.find_learning_rate, torchfit.Model.find_batch_size

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(100, 4, generator=GENERATOR)
Y = X @ torch.tensor([[1.0], [-2.0], [0.5], [3.0]])


class Noisy(nn.Module):
    """Changes everything that a module can change as it trains."""

    def __init__(self, lazy=False):
        super().__init__()
        first = nn.LazyLinear(8) if lazy else nn.Linear(4, 8)
        self.layers = nn.Sequential(first, nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.register_buffer("level", torch.zeros(()), persistent=False)
        self.register_buffer("ones", torch.tensor([1]).expand(4))
        self.calls, self.fail_at = 0, None
        self.sizes, self.drift, self.generator = [], torch.zeros(()), torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        if self.calls == self.fail_at:
            raise KeyError("failed")
        self.sizes.append(len(x))
        self.drift += 1e-3 * torch.rand((), generator=self.generator)
        self.level = self.level + self.drift + 1e-6 * sum(self.sizes)
        return self.layers(x * self.ones) + self.level + 1e-3 * (random.random() + np.random.rand())


def scheduled(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=15)
    return {"optimizer": optimizer, "lr_schedule": scheduler}


SETTINGS = {
    "default": lambda module: {},
    "everything": lambda module: {
        "lr_schedule": "cosine",
        "use_ema": True,
        "gradient_accumulation_steps": 2,
        "learning_rate": {"layers.0": 0.01},
        "metrics": ["mae", "r2"],
    },
    "own scheduler": scheduled,
}
FINDERS = pytest.mark.parametrize("find", [find_learning_rate, find_batch_size])


def prepared(settings="default", lazy=False, **loading):
    torchfit.set_random_seed(0)
    model = torchfit.Model(Noisy(lazy), device="cpu")
    model.compile(loss="mse", **SETTINGS[settings](model.module))
    generator = torch.Generator().manual_seed(1)
    return model, DataLoader(TensorDataset(X, Y), 16, shuffle=True, generator=generator, **loading)


def assert_same_fit(reference, searched):
    """Each argument returns a model and its loader, in the random state from which it then trains."""
    ends = []
    for build in (reference, searched):
        model, loader = build()
        history = model.fit(loader, verbose=0).history
        ends.append((history, model.module.calls, model.module.state_dict()))
    assert ends[0][:2] == ends[1][:2]
    torch.testing.assert_close(ends[0][2], ends[1][2], rtol=0, atol=0)


@FINDERS
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("trained", [False, True])
def test_a_fit_after_a_search_has_the_same_bits(find, settings, trained):
    def reference():
        model, loader = prepared(settings)
        model.fit(loader, epochs=int(trained), verbose=0)
        return model, loader

    def searched():
        model, loader = reference()
        find(model, loader)
        return model, loader

    assert_same_fit(reference, searched)


@FINDERS
@pytest.mark.parametrize("options", [{"lazy": True}, {"num_workers": 1, "persistent_workers": True}])
def test_lazy_layers_and_persistent_workers_start_as_they_would_have(find, options):
    def searched():
        model, loader = prepared(**options)
        find(model, loader)
        return model, loader

    assert_same_fit(lambda: prepared(**options), searched)


@FINDERS
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_changes_even_after_an_error(find, fails, capsys):
    model, loader = prepared("everything")
    history = model.fit(loader, verbose=0)
    model.module.eval()
    model.module.fail_at = model.module.calls + 4 if fails else None
    for parameter in model.module.parameters():
        parameter.grad = torch.ones_like(parameter)

    def state():
        optimizer = model.optimizer.state_dict()
        tensors = {
            "weights": dict(model.module.named_parameters()) | dict(model.module.named_buffers()),
            "gradients": [parameter.grad for parameter in model.module.parameters()],
            "optimizer": optimizer["state"],
            "random": [torch.get_rng_state(), loader.generator.get_state()],
        }
        plain = (optimizer["param_groups"], history.history, repr(model.plan), random.getstate())
        return copy.deepcopy((tensors, plain, [part.training for part in model.module.modules()]))

    before = state()
    if fails:
        with pytest.raises(KeyError, match="failed"):
            find(model, loader)
    else:
        find(model, loader)
    after = state()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]
    assert model.history is history
    assert not model.stop_training
    assert capsys.readouterr() == ("", "")


def linear(model_class=torchfit.Model, **settings):
    torch.manual_seed(0)
    model = model_class(nn.Linear(4, 1), device="cpu")
    model.compile(**{"loss": "mse", "optimizer": "sgd"} | settings)
    return model


@pytest.mark.parametrize("settings", [{}, {"lr_schedule": "onecycle"}])
def test_the_losses_are_those_of_the_plain_loop(settings):
    model, batches = linear(**settings), list(zip(X.split(30), Y.split(30), strict=True))
    search = find_learning_rate(model, batches, min_rate=1e-4, max_rate=0.1, steps=31)
    assert search.learning_rates == pytest.approx([10 ** (step / 10 - 4) for step in range(31)])
    expected = []
    for step, rate in enumerate(search.learning_rates):
        x, y = batches[step % 4]
        optimizer = torch.optim.SGD(model.module.parameters(), lr=rate)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model.module(x), y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert search.losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scale", [1, 10])
def test_the_suggestion_is_below_the_rate_at_which_descent_diverges(scale):
    x = X * scale
    ones = torch.cat([x, torch.ones(100, 1)], dim=1)
    critical = 1 / torch.linalg.eigvalsh(ones.T @ ones / 100).max().item()
    search = find_learning_rate(linear(), x, Y + 0.3 * X[:, :1].flip(0), batch_size=100, max_rate=1e3)
    assert critical / 50 < search.suggestion < critical / 2
    assert len(search.losses) == len(search.learning_rates) < 100
    assert np.isfinite(search.losses).all()


def test_no_rate_is_suggested_when_the_loss_never_falls():
    with pytest.warns(UserWarning, match="Lower min_rate"):
        search = find_learning_rate(linear(), X, Y, min_rate=1e3, max_rate=1e9)
    assert search.suggestion is None


def test_a_loss_that_is_never_finite_is_an_error():
    with pytest.raises(torchfit.NonFiniteError):
        find_learning_rate(linear(), X * torch.inf, Y)


def test_the_plot_marks_the_suggestion():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    search = find_learning_rate(linear(), X, Y)
    (axes,) = search.plot().axes
    assert axes.get_xscale() == "log"
    assert list(axes.lines[0].get_ydata()) == search.losses
    assert axes.lines[-1].get_xdata()[0] == search.suggestion
    pyplot.close(axes.figure)


def test_an_optimizer_of_a_subclass_keeps_its_state():
    class Own(torchfit.Model):
        def train_step(self, data):
            loss = (self(data[0]) - data[1]).square().mean()
            self.own.zero_grad()
            loss.backward()
            self.own.step()
            return {"error": loss}

    model = linear(Own)
    model.own = torch.optim.Adam(model.module.parameters())
    assert find_batch_size(model, X, Y) == 64
    with pytest.raises(ValueError, match=r"return 'loss'.*error"):
        find_learning_rate(model, X, Y)
    assert not model.own.state


class Bounded(nn.Linear):
    def __init__(self, rows):
        super().__init__(4, 1)
        self.rows = rows

    def forward(self, x):
        if len(x) > self.rows:
            raise torch.OutOfMemoryError("no room")
        return super().forward(x)


def bounded(rows):
    model = torchfit.Model(Bounded(rows), device="cpu")
    model.compile(loss="mse")
    return model


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    ("rows", "limit", "expected"),
    [(20, None, 16), (16, None, 16), (1, None, 1), (999, None, 64), (999, 9, 8)],
)
@pytest.mark.parametrize("data", [(X, Y), (TensorDataset(X, Y),), (DataLoader(TensorDataset(X, Y), 3),)])
def test_the_batch_size_stops_at_memory_the_data_or_the_limit(data, rows, limit, expected):
    assert find_batch_size(bounded(rows), *data, max_batch_size=limit) == expected


def test_a_stream_needs_a_limit():
    assert find_batch_size(bounded(999), Stream(), max_batch_size=32) == 32
    with pytest.raises(ValueError, match="max_batch_size"):
        find_batch_size(bounded(999), Stream())


def test_no_room_for_one_row_is_an_error():
    with pytest.raises(torch.OutOfMemoryError):
        find_batch_size(bounded(0), X, Y)


def test_the_cpu_never_tries_a_batch_beyond_its_limit(monkeypatch):
    monkeypatch.setattr(tuning, "CPU_MEMORY_LIMIT", 100)  # 25 outputs of four bytes
    model, seen = linear(), []
    model.module.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    assert find_batch_size(model, X, Y) == max(seen) == 16


@pytest.mark.parametrize(
    ("find", "x", "arguments", "message"),
    [
        (find_learning_rate, iter([(X, Y)]), {}, "one-shot"),
        (find_learning_rate, X, {"y": Y, "min_rate": 0}, "min_rate"),
        (find_learning_rate, X, {"y": Y, "min_rate": 1, "max_rate": 0.1}, "max_rate"),
        (find_learning_rate, X, {"y": Y, "steps": 3}, "steps"),
        (find_learning_rate, X, {"y": Y, "max_rat": 1}, "Did you mean 'max_rate'"),
        (find_batch_size, [(X, Y)], {}, "ready batches"),
        (find_batch_size, X, {"y": Y, "max_batch_size": 0}, "max_batch_size"),
    ],
)
def test_bad_arguments_are_named(find, x, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find(linear(), x, **arguments)


@FINDERS
def test_a_search_needs_compile(find):
    with pytest.raises(RuntimeError, match="compile"):
        find(torchfit.Model(nn.Linear(4, 1)), X, Y)
