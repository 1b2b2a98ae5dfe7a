"""No fast path skips the user's code, or re-batches what depends on the batch.

Every case is long enough for each fast path, as the first test shows, and differs from it in one thing
whose effect shows in the results.
"""

import itertools
import sys
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset, default_collate

import torchfit
from tests.model.kit import declined, snapshot, used
from torchfit.callbacks import LambdaCallback

ROWS, SIZE = 203, 4


def paths(calls, *names):
    return set(itertools.product(calls.split(), names))


STEP, FUSED = paths("fit", "captured step"), paths("fit", "fused optimizer")
GATHERING = paths("fit evaluate predict", "whole batches")
COALESCING = paths("fit evaluate", "coalesced metrics")
REBATCHING = paths("evaluate predict", "own batch size")
WATCHED = STEP | REBATCHING | paths("evaluate predict", "captured forward")  # these need pure code
EVERY_PATH = WATCHED | FUSED | GATHERING | COALESCING


def images():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(ROWS, 1, 4, 4, generator=generator), torch.randn(ROWS, 2, generator=generator)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out, self.scale = nn.Conv2d(1, 2, 3), nn.Linear(8, 2), 1.0

    def forward(self, x):
        return self.out(self.conv(x).tanh().flatten(1)) * self.scale


def stock_loader():
    return DataLoader(TensorDataset(*images()), SIZE)


def run(eagerly=False, build=Net, loader=stock_loader, prepare=lambda model: None, settings=dict):
    """All that fit, evaluate and predict give, and the fast paths that they took."""
    torch.manual_seed(0)
    model, data = torchfit.Model(build(), "cpu"), loader()
    model.compile(
        **{"optimizer": "sgd", "loss": "mse", "metrics": ["mae"], **settings()}, run_eagerly=eagerly
    )
    arguments = {"callbacks": prepare(model), "verbose": 0}
    with patch("torchfit._fast.batch_size._CPU_BUDGET", 1 << 9):  # batches of 8 rows
        history = model.fit(data, epochs=2, **arguments).history
        scores, predictions = model.evaluate(data, **arguments), model.predict(data, **arguments)
    taken = {(call, path) for call in model.plan.calls for path in used(model, call)}
    return (snapshot(model.module), history, scores, predictions), taken


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)


def assert_obeyed(left_out, **case):
    """The case gives the reference path's results, which are not those of the plain case.

    It takes every fast path but those that are `left_out`.
    """
    expected, (results, taken) = run(eagerly=True, **case)[0], run(**case)
    assert_same(results, expected)
    assert taken == EVERY_PATH - left_out
    with pytest.raises(AssertionError):
        assert_same(run()[0], expected)


def test_the_plain_case_takes_every_fast_path():
    results, taken = run()
    assert_same(results, run(eagerly=True)[0])
    assert taken == EVERY_PATH


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn_like(x), y


class Backwards(Sampler):
    def __iter__(self):
        return reversed(range(ROWS))

    def __len__(self):
        return ROWS


def centre(samples):
    x, y = default_collate(samples)
    return x - x.mean(0), y


def negate_in_worker(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.tensors = (-dataset.tensors[0], dataset.tensors[1])


def digits(*steps):
    torchvision = pytest.importorskip("torchvision")
    dataset, (x, y) = object.__new__(torchvision.datasets.MNIST), images()
    dataset.data, dataset.targets = (x[:, 0].sigmoid() * 255).byte(), y.argmax(1)
    steps = [getattr(torchvision.transforms, one)() if isinstance(one, str) else one for one in steps]
    dataset.transform, dataset.target_transform = torchvision.transforms.Compose(steps), None
    return DataLoader(dataset, SIZE)


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(Noisy(*images()), SIZE),
        lambda: DataLoader(TensorDataset(*images()), SIZE, collate_fn=centre),
        lambda: DataLoader(TensorDataset(*images()), SIZE, sampler=Backwards()),
        pytest.param(
            lambda: DataLoader(
                TensorDataset(*images()), SIZE, num_workers=1, worker_init_fn=negate_in_worker
            ),
            marks=pytest.mark.skipif(sys.platform != "linux", reason="a spawned worker cannot import a test"),
        ),
    ],
    ids=["subclass", "collate", "sampler", "worker_init_fn"],
)
def test_code_in_a_loader(loader):
    assert_obeyed(GATHERING | REBATCHING, loader=loader)


@pytest.mark.parametrize("transform", ["RandomHorizontalFlip", lambda image: 1 - image])
def test_a_random_or_unknown_transform(transform):
    def results(*steps, eagerly=False):
        settings = {"loss": "sparse_categorical_crossentropy", "metrics": []}
        return run(eagerly, loader=lambda: digits("ToTensor", *steps), settings=lambda: settings)

    (plain, taken), expected = results(), results(transform, eagerly=True)[0]
    assert taken == EVERY_PATH
    transformed, taken = results(transform)
    assert_same(transformed, expected)
    assert taken == EVERY_PATH - GATHERING - REBATCHING | paths("fit evaluate predict", "image batches")
    assert plain[2] != pytest.approx(expected[2], rel=1e-4)


def factors():
    """A function whose value tells how often it has been called."""
    return itertools.cycle([0.5, 1.0, 1.5]).__next__


def scale_gradient(parameter, factor):
    parameter.grad.mul_(factor)


HOOKS = {
    "forward": lambda m, f: m.module.out.register_forward_hook(lambda _, args, output: output * f()),
    "pre-forward": lambda m, f: m.module.register_forward_pre_hook(lambda _, args: args[0] * f()),
    "backward": lambda m, f: m.module.out.register_full_backward_hook(lambda _, x, y: (x[0] * f(),)),
    "pre-backward": lambda m, f: m.module.out.register_full_backward_pre_hook(lambda _, y: (y[0] * f(),)),
    "global": lambda m, f: nn.modules.module.register_module_forward_pre_hook(
        lambda layer, args: args[0] * f() if layer is m.module.out else None
    ),
    "tensor": lambda m, f: m.module.out.weight.register_hook(lambda gradient: gradient * f()),
    "accumulated": lambda m, f: m.module.out.weight.register_post_accumulate_grad_hook(
        lambda parameter: scale_gradient(parameter, f())
    ),
    "pre-step": lambda m, f: m.optimizer.register_step_pre_hook(
        lambda *_: scale_gradient(m.module.out.weight, f())
    ),
    "post-step": lambda m, f: m.optimizer.register_step_post_hook(
        lambda *_: m.module.out.bias.data.mul_(f())
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_hooks(kind):
    left_out = {"tensor": STEP, "accumulated": STEP, "pre-step": STEP | FUSED, "post-step": STEP | FUSED}
    handles = []
    try:
        assert_obeyed(
            left_out.get(kind, WATCHED), prepare=lambda model: handles.append(HOOKS[kind](model, factors()))
        )
    finally:
        for handle in handles:
            handle.remove()


class Counting(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (self.calls % 3)


class ChangingLate(Net):
    """Its state shows only after many calls that look alike."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(len(x))
        return super().forward(x) * (2 if len(self.seen) > 60 else 1)


class Averaging(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        self.average.mul_(0.9).add_(x.mean())
        return super().forward(x + self.average)


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x[0].sum() > 0 else -x)


class BranchingRarely(Net):
    """The first batches never take the branch."""

    def forward(self, x):
        if x.max() > 3.5:
            x = x / 10
        return super().forward(x)


class Listing(Net):
    def forward(self, x):
        return super().forward(x) + torch.tensor([x.mean(), x.max()])


class HookingInside(Net):
    def forward(self, x):
        output = super().forward(x)
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * float(gradient.sum() > 0))
        return output


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient if gradient.sum() > 0 else -gradient


class OwnBackward(Net):
    def forward(self, x):
        return Flip.apply(super().forward(x))


class Centring(Net):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class DividingByRows(Net):
    def forward(self, x):
        return super().forward(x) / len(x)


class TreatingOneSizeApart(Net):
    def forward(self, x):
        return super().forward(x if len(x) == SIZE else -x)


class TreatingTheLastBatchApart(Net):
    def forward(self, x):
        return super().forward(-x if x.transpose(0, 1).size(1) == ROWS % SIZE else x)


@pytest.mark.parametrize(
    "build",
    [Counting, ChangingLate, Averaging, Branching, BranchingRarely, Listing, HookingInside, OwnBackward],
)
def test_state_and_branches_in_forward(build):
    left_out = {HookingInside: STEP, Branching: WATCHED - STEP, BranchingRarely: WATCHED - STEP}
    assert_obeyed(left_out.get(build, WATCHED), build=build)


@pytest.mark.parametrize("build", [Centring, DividingByRows, TreatingOneSizeApart, TreatingTheLastBatchApart])
def test_a_forward_that_depends_on_the_batch(build):
    assert_obeyed(REBATCHING, build=build)


CHANGES = {
    "attribute": lambda model: setattr(model.module, "scale", model.module.scale * 0.9),
    "weights": lambda model: setattr(model.module.conv.weight, "data", model.module.conv.weight.data * 0.9),
    "freezing": lambda model: model.module.conv.requires_grad_(False),
    "hook": lambda model: model.module.out.register_forward_hook(lambda _, args, output: output * 0.8),
    "rate": lambda model: setattr(model.optimizer, "learning_rate", 0.02),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("moment", ["on_epoch_end", "on_train_batch_end"])
def test_a_callback_that_changes_training(change, moment):
    def prepare(model):
        return LambdaCallback(**{moment: lambda index, logs: index % 20 or CHANGES[change](model)})

    def twice_as_long():  # so that a single epoch is worth capturing
        return DataLoader(TensorDataset(*images()), SIZE // 2)

    (fast, taken), (eager, _) = (run(on, loader=twice_as_long, prepare=prepare) for on in (False, True))
    assert_same(fast, eager)
    keeps_changing = moment == "on_train_batch_end" and change in ("attribute", "weights", "hook")
    assert taken == (EVERY_PATH - STEP if keeps_changing else EVERY_PATH)
    assert fast[2] != pytest.approx(run(loader=twice_as_long)[0][2], rel=1e-4)


@pytest.mark.parametrize("moment", ["on_test_batch_begin", "on_test_batch_end", "on_predict_batch_end"])
def test_a_callback_between_the_batches_of_inference(moment):
    def prepare(model):
        return LambdaCallback(**{moment: lambda index, logs: setattr(model.module, "scale", index % 3)})

    call = "predict" if "predict" in moment else "evaluate"
    assert_obeyed(paths(call, "own batch size", "captured forward"), prepare=prepare)


def worst(prediction, target):
    return (prediction - target).abs().max()


class RampingLoss(nn.MSELoss):
    calls = 0

    def forward(self, prediction, target):
        self.calls += 1
        return super().forward(prediction, target) * min(self.calls / 150, 1)


def drawing_loss():
    factor = factors()
    return lambda prediction, target: F.mse_loss(prediction, target) * factor()


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        (lambda: {"loss": worst}, set()),
        (lambda: {"loss": RampingLoss()}, STEP),
        (lambda: {"loss": drawing_loss()}, STEP),
        (lambda: {"metrics": [torchfit.metrics.BatchMean(worst)]}, COALESCING),
    ],
    ids=["function", "module with state", "function with state", "BatchMean"],
)
def test_a_loss_or_metric_that_depends_on_the_batch(settings, left_out):
    assert_obeyed(left_out | paths("evaluate", "own batch size"), settings=settings)


def test_the_plan_does_not_follow_the_clock(monkeypatch):
    expected, ticks = run(), itertools.count(step=1000.0)
    for clock in ("time", "perf_counter", "monotonic", "process_time"):
        monkeypatch.setattr(f"time.{clock}", ticks.__next__)
    results, taken = run()
    assert taken == expected[1] == EVERY_PATH
    torch.testing.assert_close(results, expected[0], rtol=0, atol=0)


def test_the_fast_paths_need_no_compiler(monkeypatch):
    expected = run()
    for name in ("PATH", "CXX", "CC"):
        monkeypatch.setenv(name, "")
    results, taken = run()
    assert taken == expected[1] == EVERY_PATH
    assert_same(results, expected[0])


@pytest.mark.filterwarnings("error")
def test_stepping_aside_is_silent_and_the_plan_says_why():
    model = torchfit.Model(Counting(), "cpu")
    model.compile("sgd", "mse")
    model.fit(stock_loader(), epochs=2, verbose=0)
    assert "it changes `calls`" in str(model.plan)


class Adapting(nn.BatchNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True)


def test_probes_leave_the_statistics_of_a_norm_that_always_learns():
    def build():
        return nn.Sequential(nn.Flatten(), Adapting(16), nn.Linear(16, 2))

    (x, y), model, module = images(), torchfit.Model(build(), "cpu"), build()
    model.compile(loss="mse")
    for batch in (x[:8], *x[:128].split(8)):
        module(batch)
    model.fit(x[:8], y[:8], 8, validation_data=(x[:128], y[:128]), verbose=0)
    torch.testing.assert_close(model.module[1].running_mean, module[1].running_mean, rtol=1e-5, atol=1e-7)
    assert "own batch size" in declined(model, "validation")
