"""Random models give Keras's outputs, gradients and losses."""

import numpy as np
import pytest
import torch

import torchfit
from tests.convert.random_models import STEPS, random_model

keras = pytest.importorskip("keras")
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask")

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))]


def convert(theirs):
    return torchfit.from_keras(theirs, verify=False, device="cpu")


def assert_close(ours, theirs, what, tolerance=1e-4):
    scale = max(np.abs(theirs).max(), 1e-2)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, err_msg=what)


def as_module(theirs, values):
    """The trainable weights of a conversion in which Keras's are `values`."""
    before = theirs.get_weights()
    for weight, value in zip(theirs.trainable_weights, values, strict=True):
        weight.assign(value)
    module = convert(theirs).module
    theirs.set_weights(before)
    return {name: one.detach() for name, one in module.named_parameters() if one.requires_grad}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", STEPS)
def test_outputs_gradients_and_losses(name, seed):
    theirs, x, expected, is_random = random_model(keras, name, seed)
    ours = convert(theirs)
    assert_close(ours.predict(x, verbose=0), expected, ours.source)

    y = np.random.default_rng(seed).normal(size=expected.shape).astype("float32")
    (theirs(x, training=False) * torch.tensor(y)).sum().backward()
    (ours.module(torch.tensor(x)) * torch.tensor(y)).sum().backward()
    gradients = [
        one.value.grad if one.value.grad is not None else 0 * one.value for one in theirs.trainable_weights
    ]
    gradients = as_module(theirs, [one.detach() for one in gradients])
    largest = max(float(one.abs().max()) for one in gradients.values())
    for key, gradient in gradients.items():
        found = ours.module.get_parameter(key).grad
        found = 0 * gradient if found is None else found
        torch.testing.assert_close(found, gradient, rtol=0, atol=2e-4 * largest, msg=f"{key}\n{ours.source}")

    assert_close(ours.test_on_batch(x, y), theirs.evaluate(x, y, verbose=0), ours.source)
    losses = ours.fit(x, y, epochs=3, shuffle=False, verbose=0).history["loss"]
    if is_random:
        assert np.isfinite(losses).all()
    else:
        assert_close(
            losses, theirs.fit(x, y, epochs=3, shuffle=False, verbose=0).history["loss"], ours.source, 1e-3
        )
