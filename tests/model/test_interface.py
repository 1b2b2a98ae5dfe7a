"""Small promises of Model, one test each."""

import copy
import inspect
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from tests.model.kit import Echo, compiled, table

X, Y = table()
SPARSE = "sparse_categorical_crossentropy"


def test_a_model_holds_the_users_own_module():
    module = nn.Linear(4, 3)
    model = compiled(module, SPARSE)
    model.fit(X.long(), Y, validation_split=0.2, verbose=0)
    model.predict_proba(X.long(), verbose=0)
    assert model.module is module
    assert not isinstance(model, nn.Module)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert list(twin.state_dict()) == ["weight", "bias"]
        assert vars(twin).keys() == vars(nn.Linear(1, 1)).keys()
        assert not twin._forward_pre_hooks


@pytest.mark.skipif(torch.accelerator.is_available(), reason="pretends to have a GPU")
@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_the_default_device_is_the_accelerator_or_else_the_cpu(monkeypatch, kind):
    assert torchfit.Model(nn.Identity()).device.type == "cpu"
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    with pytest.raises(ValueError, match=f"`device` is .*'{kind}'"):  # chosen, and then found missing
        torchfit.Model(nn.Identity())


@pytest.mark.parametrize(
    ("method", "names"),
    [
        (
            "fit",
            "x y batch_size epochs verbose callbacks validation_split validation_data shuffle class_weight "
            "sample_weight initial_epoch steps_per_epoch validation_steps validation_batch_size "
            "validation_freq",
        ),
        ("evaluate", "x y batch_size verbose sample_weight steps callbacks return_dict"),
        ("predict", "x batch_size verbose steps callbacks"),
    ],
)
def test_arguments_come_in_the_order_of_keras(method, names):
    parameters = inspect.signature(getattr(torchfit.Model, method)).parameters.values()
    assert [one.name for one in parameters if one.kind is not one.KEYWORD_ONLY] == ["self", *names.split()]


@pytest.mark.parametrize(
    ("positional", "optimizer", "names"),
    [
        (("mse", ["mae"]), torch.optim.Adam, ["loss", "mae"]),
        (("sgd", "mse"), torch.optim.SGD, ["loss"]),
        (("sgd", "mse", ["mae"]), torch.optim.SGD, ["loss", "mae"]),
        ((lambda prediction, target: (prediction - target) ** 2,), torch.optim.Adam, ["loss"]),
    ],
)
def test_compile_by_position(positional, optimizer, names):
    model = compiled(Echo(), *positional)
    assert isinstance(model.optimizer, optimizer)
    assert model.metrics_names == names
    assert model.evaluate([3.0], [1.0], verbose=0) == ([4, 2] if "mae" in names else 4)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="mixed_float16"):
        compiled(Echo(), "mse", precision="float16")


def test_evaluate_builds_no_optimizer():
    built = []
    model = compiled(Echo(), "mse", optimizer=lambda weights: built.append(1) or torch.optim.SGD(weights))
    assert model.evaluate([3.0], [1.0], verbose=0) == 4
    assert not built


def test_one_seed_serves_python_numpy_and_torch():
    torchfit.set_random_seed(3)
    assert random.random() == random.Random(3).random()
    assert np.random.rand() == np.random.RandomState(3).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))


def test_torchs_seed_alone_governs_shuffling():
    def order(seed):
        module, seen = Echo(), []
        module.register_forward_pre_hook(lambda _, args: seen.extend(args[0].tolist()))
        torch.manual_seed(seed)
        compiled(module, "mse").fit(np.arange(20.0), np.zeros(20), verbose=0)
        return seen

    assert order(1) == order(1) != order(2)


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, prediction, target):
        return (self.scale * prediction - target) ** 2


def test_the_parameters_of_a_loss_are_trained_and_saved(tmp_path):
    trained, loaded = Temperature(), Temperature()
    model = compiled(Echo(), "sgd", trained, learning_rate=0.25)
    model.fit([1.0], [3.0], verbose=0)
    model.save(tmp_path / "model.pt")
    compiled(Echo(), "sgd", loaded).load(tmp_path / "model.pt")
    assert trained.scale.item() == loaded.scale.item() == 1 + 0.25 * 2 * 2
