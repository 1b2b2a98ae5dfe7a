"""Objects from torchfit.optimizers: their schedules, their spared weights, and their use in the user's step."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchfit
from torchfit import optimizers
from torchfit.optimizers import schedules

X, Y = torch.linspace(-1, 1, 24).view(8, 3), torch.linspace(2, 3, 8).view(8, 1)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 4), nn.Unflatten(1, (2, 2)), nn.LayerNorm((2, 2)), nn.Flatten(), nn.Linear(4, 1)
    )


def assert_same(model, module):
    for found, expected in zip(model.get_weights(), module.state_dict().values(), strict=True):
        torch.testing.assert_close(torch.from_numpy(found), expected)


def test_biases_and_norms_are_spared_beside_rates_by_submodule():
    model, plain = torchfit.Model(network()), network()
    recipe = optimizers.AdamW(0.01, weight_decay=5.0, epsilon=1e-3, decay_biases_and_norms=False)
    model.compile(recipe, "mse", learning_rate={"4": 0.1})
    model.fit(X, Y, epochs=3, verbose=0)
    groups = [
        {"params": [plain[0].weight]},
        {"params": [plain[0].bias, *plain[2].parameters()], "weight_decay": 0},
        {"params": [plain[4].weight], "lr": 0.1},
        {"params": [plain[4].bias], "lr": 0.1, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-3, weight_decay=5.0)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(plain(X), Y).backward()
        optimizer.step()
    assert_same(model, plain)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"var_names": ["kernel"]}, "'kernel'.*0.weight"), ({"var_list": [torch.ones(1)]}, "no parameter")],
)
def test_an_exclusion_that_finds_nothing_is_refused(arguments, words):
    (recipe := optimizers.AdamW()).exclude_from_weight_decay(**arguments)
    (model := torchfit.Model(network())).compile(recipe, "mse")
    with pytest.raises(ValueError, match=words):
        model.fit(X, Y, verbose=0)


def test_a_late_exclusion_is_refused():
    (recipe := optimizers.AdamW()).build(network())
    with pytest.raises(ValueError, match="in use already"):
        recipe.exclude_from_weight_decay(var_names=["bias"])


class Halving(schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 * 0.5**step


class Pair(torchfit.Model):
    def __init__(self):
        super().__init__(network())
        self.second = network().to(self.device)
        recipe = optimizers.SGD(Halving(), weight_decay=0.5, clipvalue=0.3)
        recipe.exclude_from_weight_decay(var_names="bias")
        self.second_optimizer = recipe.build(self.second)
        self.compile("sgd", "mse")

    def train_step(self, data):
        self.second_optimizer.zero_grad()
        F.mse_loss(self.second(data[0]), data[1]).backward()
        self.second_optimizer.step()
        return super().train_step(data)


def test_a_second_optimizer_clips_decays_and_follows_its_schedule_across_a_file(tmp_path):
    first, second, plain = Pair(), Pair(), network()
    first.fit(X, Y, epochs=2, verbose=0)
    first.save(tmp_path / "model.pt")
    second.load(tmp_path / "model.pt")
    second.fit(X, Y, verbose=0)
    for rate in (0.1, 0.05, 0.025):
        gradients = torch.autograd.grad(F.mse_loss(plain(X), Y), list(plain.parameters()))
        for (name, weight), gradient in zip(plain.named_parameters(), gradients, strict=True):
            weight.data = weight * (1 - rate * 0.5 * ("bias" not in name)) - rate * gradient.clamp(-0.3, 0.3)
    assert_same(torchfit.Model(second.second), plain)


def test_what_a_second_optimizer_cannot_do():
    with pytest.raises(ValueError, match="use_ema"):
        optimizers.Adam(use_ema=True).build(network())
    with pytest.raises(ValueError, match="needs the module"):
        optimizers.AdamW(decay_biases_and_norms=False).build(network().parameters())
    with pytest.raises(AttributeError, match=r"build\(module\)"):
        optimizers.Adam().zero_grad()


@pytest.mark.parametrize("place", ["optimizer", "learning_rate", "lr_schedule"])
def test_a_schedule_counts_the_updates_of_all_calls(place, tmp_path):
    def compiled():
        model = torchfit.Model(network())
        model.module[0].requires_grad_(False)
        model.compile(
            loss="mse", **{place: optimizers.Adam(Halving()) if place == "optimizer" else Halving()}
        )
        return model

    model, loaded = compiled(), compiled()
    assert model.optimizer.learning_rate == 0.1
    model.train_on_batch(X, Y)
    model.module.requires_grad_(True)
    model.fit(X, Y, 4, verbose=0)
    model.save(tmp_path / "model.pt")
    loaded.load(tmp_path / "model.pt")
    for one in (loaded, copy.deepcopy(model)):
        one.train_on_batch(X, Y)
        assert one.optimizer.learning_rate == 0.1 / 16


def test_nothing_else_may_set_the_rate_of_a_schedule():
    model = torchfit.Model(network())
    for other in ({"lr_schedule": "cosine"}, {"learning_rate": {"0": 0.1}}):
        with pytest.raises(ValueError, match="Halving gives the whole rate"):
            model.compile(optimizers.Adam(Halving()), "mse", **other)
    model.compile(optimizers.Adam(Halving()), "mse")
    model.fit(X, Y, verbose=0)
    model.optimizer.learning_rate = 1.0
    with pytest.raises(ValueError, match="follows a Halving"):
        model.fit(X, Y, verbose=0)
    assert model.optimizer.learning_rate == 0.05


@pytest.mark.parametrize(
    "build",
    [
        lambda: schedules.CosineDecay(0.1, 0),
        lambda: schedules.ExponentialDecay(-0.1, 10, 0.5),
        lambda: schedules.PiecewiseConstantDecay([5, 2], [1, 2, 3]),
        lambda: schedules.PiecewiseConstantDecay([5], [1]),
    ],
)
def test_bad_schedules(build):
    with pytest.raises(ValueError, match="must"):
        build()
