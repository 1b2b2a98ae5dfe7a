"""Schedules, and weights that are spared from decay, beside real Keras."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from torchfit import optimizers

keras = pytest.importorskip("keras")

SCHEDULES = [
    ("ExponentialDecay", (0.1, 7, 0.5)),
    ("ExponentialDecay", (0.1, 7, 0.5, True)),
    ("InverseTimeDecay", (0.1, 7, 0.5)),
    ("InverseTimeDecay", (0.1, 7, 0.5, True)),
    ("PiecewiseConstantDecay", ([3, 20], [0.1, 0.0, 0.02])),
    ("PolynomialDecay", (0.1, 11)),
    ("PolynomialDecay", (0.1, 11, 0.01, 2.0, True)),
    ("CosineDecay", (0.1, 30, 0.2)),
    ("CosineDecay", (0.0, 20, 0.1, "name", 0.1, 5)),
    ("CosineDecay", (0.1, 20, 0.0, "name", None, 5)),
    ("CosineDecayRestarts", (0.1, 5)),
    ("CosineDecayRestarts", (0.1, 8, 1.0, 0.5, 0.1)),
    ("CosineDecayRestarts", (0.1, 37, 0.5, 0.9)),
]


@pytest.mark.parametrize(("name", "arguments"), SCHEDULES, ids=str)
def test_a_schedule_gives_the_rates_of_keras(name, arguments):
    kinds = [getattr(package.optimizers.schedules, name) for package in (torchfit, keras)]
    ours, theirs = (kind(*arguments) for kind in kinds)
    np.testing.assert_allclose([ours(n) for n in range(45)], [float(theirs(n)) for n in range(45)], atol=1e-7)
    assert ours.get_config() == theirs.get_config()
    defaults = [
        {key: one.default for key, one in inspect.signature(kind).parameters.items()} for kind in kinds
    ]
    assert list(defaults[0].items()) == list(defaults[1].items())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "Nadam"])
@pytest.mark.parametrize("spared", [["bias"], ["gamma", "beta"], "first kernel"], ids=str)
def test_two_fits_with_a_schedule_and_spared_weights(name, spared):
    torch.manual_seed(0)
    x, y = torch.randn(24, 4).numpy(), torch.randn(24, 2).numpy()
    module = nn.Sequential(
        nn.Linear(4, 5), nn.LayerNorm(5, eps=1e-3, bias=spared != ["bias"]), nn.Linear(5, 2)
    )
    norm = keras.layers.LayerNormalization(center=spared != ["bias"])
    theirs = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5), norm, keras.layers.Dense(2)])
    ours = torchfit.Model(module, "cpu")
    theirs.set_weights([one.T for one in ours.get_weights()])
    for package, model, first in ((torchfit, ours, module[0].weight), (keras, theirs, theirs.weights[0])):
        rate = package.optimizers.schedules.CosineDecay(0.0, 8, warmup_target=0.05, warmup_steps=2)
        optimizer = getattr(package.optimizers, name)(rate, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(*(([first], None) if isinstance(spared, str) else (None, spared)))
        model.compile(optimizer=optimizer, loss="mse")
        for _ in range(2):
            model.fit(x, y, batch_size=6, shuffle=False, verbose=0)
    for found, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found.T, expected, atol=2e-5)


def test_every_class_of_keras_is_there():
    classes = {name for name, one in vars(keras.optimizers.schedules).items() if inspect.isclass(one)}
    assert classes == set(optimizers.schedules.__all__)
