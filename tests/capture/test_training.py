"""The captured step trains as the reference step does, and steps aside for the user's code."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.model.kit import compiled, mlp, snapshot, table
from torchfit.callbacks import LambdaCallback

SPARSE = "sparse_categorical_crossentropy"
ROWS = 406  # 101 batches of 4, and a short one


@pytest.fixture(autouse=True)
def _cuda_graphs(monkeypatch):
    monkeypatch.setattr("torchfit._plan.CUDA_PATHS", True)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer, self.idle = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(1, 1)
        self.first, self.second = nn.Parameter(torch.zeros(4, 3)), nn.Parameter(torch.ones(4, 3))
        self.scale = 0.5
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def forward(self, x):
        hidden = F.gelu(self.inner(x.mul_(2))) * self.scale
        hidden += x
        return self.outer(F.dropout(hidden, 0.2, self.training)) + x @ (self.first + self.second)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=2, bias=False), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.out = nn.BatchNorm2d(4), nn.Linear(16, 3)

    def forward(self, x):
        x = F.dropout(self.norm(self.first(x.view(-1, 1, 2, 2))).tanh(), 0.2, self.training)
        x = F.max_pool2d(F.dropout2d(self.second(x), 0.2, self.training), 2)
        return self.out(x.view(-1, 16))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.cell = nn.Embedding(2, 4), kind(4, 3, batch_first=True)

    def forward(self, x):
        return self.cell(self.embed((x > 0).long()))[0][:, -1]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.out = nn.Linear(1, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, x):
        return self.out(self.layer(self.up(x.unsqueeze(-1))).mean(1))


def train_both(build, settings=None, arguments=None, prepare=lambda model: []):
    """The plan's verdict, after checking the default run against the reference run."""
    runs = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        options = {"optimizer": "sgd", "loss": SPARSE, "metrics": ["accuracy"], **(settings or {})}
        model = compiled(build(), run_eagerly=eagerly, **options)
        data = dict(zip("xy", table(ROWS), strict=True), batch_size=4, epochs=2, verbose=0)
        history = model.fit(**data | (arguments or {}), callbacks=prepare(model)).history
        runs.append((snapshot(model.module), history, torch.rand(1, device=model.device)))
    tolerance = 1e-4 if model.device.type == "cpu" else 5e-3  # cuDNN multiplies with 10 bits
    torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)
    return model.plan.calls["fit"]["captured step"]


@pytest.mark.parametrize(
    "build",
    [lambda: mlp(dropout=0.3, norm=True), Residual, Convolutional, Attending]
    + [partial(Recurrent, kind) for kind in (nn.LSTM, nn.GRU, nn.RNN)],
)
def test_modules_train_as_in_the_reference(build):
    assert train_both(build) == (True, "")


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"optimizer": "adam", "lr_schedule": "cosine", "use_ema": True}, {}),
        ({"optimizer": "rmsprop", "global_clipnorm": 0.1}, {"validation_split": 0.1}),
        ({"clipnorm": 0.1, "weighted_metrics": ["f1"]}, {"sample_weight": torch.linspace(0, 2, ROWS)}),
        ({}, {"class_weight": "balanced"}),
        ({"loss": nn.CrossEntropyLoss()}, {"y": torch.arange(ROWS) // 8 % 2 * -100, "shuffle": False}),
        ({"loss": "mse", "metrics": ["mae"]}, {"y": torch.ones(ROWS, 3).double()}),
        ({"precision": "mixed_bfloat16"}, {}),
        ({}, {"x": table(6)[0], "y": table(6)[1], "epochs": 100}),
    ],
)
def test_settings_apply_as_in_the_reference(settings, arguments):
    assert train_both(Residual, settings, arguments) == (True, "")


class Counting(Residual):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Branching(Residual):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Masking(Residual):
    def forward(self, x):
        return super().forward(x) + x[x > 0].sum()


@pytest.mark.parametrize("build", [Counting, Branching, Masking])
def test_state_and_branches_in_forward_still_run(build):
    assert not train_both(build).used


def hook_module(model):
    calls = iter(range(1, 10**6))
    model.module.outer.register_forward_hook(lambda module, args, output: output / next(calls))


def hook_parameter(model):
    calls = iter(range(1, 10**6))
    model.module.outer.weight.register_hook(lambda gradient: gradient / next(calls))


def change_between_batches(model):
    return LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(model.module, "scale", batch % 3))


@pytest.mark.parametrize("prepare", [hook_module, hook_parameter, change_between_batches])
def test_hooks_still_run(prepare):
    assert not train_both(Residual, prepare=prepare).used


def test_a_loss_with_state_still_runs():
    calls = []

    def loss(prediction, target):
        calls.append(None)
        return F.cross_entropy(prediction, target) * (len(calls) % 2)

    assert not train_both(Residual, {"loss": loss}).used
    assert len(calls) == 2 * 2 * 102


def test_changes_between_epochs_and_optimizer_hooks_are_obeyed():
    def prepare(model):
        def change(epoch, logs):
            model.module.scale = 2.0
            model.module.inner.requires_grad_(False)
            model.optimizer.learning_rate = 0.03

        model.optimizer.register_step_post_hook(lambda *_: model.module.first.data.mul_(0.9))
        return LambdaCallback(on_epoch_end=change)

    assert train_both(Residual, prepare=prepare).used


def test_a_loss_that_is_not_finite_names_its_step():
    x, y = table(ROWS)
    x[41] = torch.inf
    model = compiled(mlp(), SPARSE)
    with pytest.raises(torchfit.NonFiniteError, match="step 11"):
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert model.plan.calls["fit"]["captured step"].used


def test_it_works_without_python_bindings(monkeypatch):
    monkeypatch.setattr("torchfit._capture.recorder.direct_call", lambda function, args, kwargs: function)
    assert train_both(Residual).used


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_graphs_give_their_memory_back():
    model, used = compiled(mlp(), SPARSE), []
    note = LambdaCallback(on_epoch_end=lambda *_: used.append(torch.cuda.memory_reserved()))
    model.fit(*table(400), batch_size=4, epochs=30, callbacks=[note], verbose=0)
    assert model.plan.calls["fit"]["captured step"].used
    assert used[-1] <= used[4]
