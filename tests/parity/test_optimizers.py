"""Several epochs of `fit` beside real Keras, from the same weights and data."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from torchfit import optimizers

keras = pytest.importorskip("keras")

EXACT = 1e-5
# The looser bounds are those of docs/optimizers.md: torch places epsilon elsewhere.
CASES = [
    ("SGD", {}, EXACT),
    ("SGD", {"momentum": 0.9}, EXACT),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, EXACT),
    ("SGD", {"clipnorm": 0.1}, EXACT),
    ("SGD", {"global_clipnorm": 0.1}, EXACT),
    ("SGD", {"clipvalue": 0.1}, EXACT),
    ("SGD", {"gradient_accumulation_steps": 2}, EXACT),
    ("SGD", {"use_ema": True, "ema_momentum": 0.8}, EXACT),
    ("SGD", {"use_ema": True, "ema_overwrite_frequency": 5}, EXACT),
    ("Adam", {}, EXACT),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "beta_1": 0.8, "beta_2": 0.9}, EXACT),
    ("AdamW", {}, EXACT),
    ("AdamW", {"weight_decay": 0.5}, EXACT),
    ("Adagrad", {}, EXACT),
    ("Adagrad", {"learning_rate": 0.1, "weight_decay": 0.1}, EXACT),
    ("Adadelta", {}, EXACT),
    ("Adadelta", {"learning_rate": 1.0}, EXACT),
    ("Adamax", {}, EXACT),
    ("Nadam", {}, EXACT),
    ("Nadam", {"weight_decay": 0.1}, EXACT),
    ("Adafactor", {}, EXACT),
    ("Adafactor", {"learning_rate": 0.05, "weight_decay": 0.1}, EXACT),
    ("RMSprop", {}, 1e-3),
    ("RMSprop", {"epsilon": 1e-20}, EXACT),
    ("RMSprop", {"epsilon": 1e-20, "momentum": 0.5, "rho": 0.8}, EXACT),
    ("RMSprop", {"epsilon": 1e-20, "centered": True}, EXACT),
]


@pytest.mark.parametrize(("name", "arguments", "tolerance"), CASES, ids=str)
def test_fit_follows_keras(name, arguments, tolerance):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    x, y = torch.randn(32, 4).numpy(), torch.randn(32, 2).numpy()

    def keras_layout():
        return [parameter.detach().numpy().T.copy() for parameter in module.parameters()]

    theirs = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(2)])
    theirs.set_weights(keras_layout())
    theirs.compile(getattr(keras.optimizers, name)(**arguments) if arguments else name.lower(), "mse")
    ours = torchfit.Model(module, device="cpu")
    ours.compile(getattr(optimizers, name)(**arguments) if arguments else name.lower(), "mse")

    for _ in range(2):  # the moments and the average carry over to the next fit
        expected, actual = (
            model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history["loss"]
            for model in (theirs, ours)
        )
        np.testing.assert_allclose(actual, expected, rtol=tolerance)
    for actual, expected in zip(keras_layout(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", sorted({case[0] for case in CASES}))
def test_arguments_have_the_order_and_defaults_of_keras(name):
    def arguments(kind):
        parameters = inspect.signature(kind).parameters.values()
        others = ("self", "name", "kwargs", "decay_biases_and_norms")
        return [(p.name, p.default) for p in parameters if p.name not in others]

    assert arguments(getattr(optimizers, name)) == arguments(getattr(keras.optimizers, name).__init__)
