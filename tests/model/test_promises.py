"""Modes, repeatability and the History, as a user sees them."""

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from tests.model.kit import used
from torchfit.callbacks import LambdaCallback

X = torch.linspace(-1, 1, 24).reshape(12, 2)
Y = X.sum(1, keepdim=True)


def compiled(module):
    model = torchfit.Model(module, device="cpu")
    model.compile(loss="mse")
    return model


def test_two_runs_with_one_torch_seed_agree_bit_for_bit():
    def run(seed):
        torch.manual_seed(0)
        model = compiled(nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1)))
        torch.manual_seed(seed)
        history = model.fit(X, Y, batch_size=2, epochs=20, verbose=0).history
        assert "captured step" in used(model, "fit")
        return history, [one.tobytes() for one in model.get_weights()]

    assert run(1) == run(1) != run(2)


def test_a_forward_can_take_gradients_during_evaluation():
    class Slope(nn.Module):
        def forward(self, x):
            assert (self.training, torch.is_grad_enabled()) == (False, False)
            with torch.enable_grad():
                x = x.clone().requires_grad_()
                return torch.autograd.grad(x.square().sum(), x)[0]

    model = compiled(Slope())
    np.testing.assert_array_equal(model.predict(X, verbose=0), 2 * X)
    assert model.evaluate(X, 2 * X + 3, verbose=0) == pytest.approx(9)


def test_the_history_stays_at_the_model_after_an_error():
    model, fail = compiled(nn.Linear(2, 1)), LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (2 - epoch))
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, batch_size=5, epochs=4, verbose=0, callbacks=[fail])
    assert (model.history.epoch, len(model.history.history["loss"])) == ([0, 1], 2)
    assert model.history.params == {"verbose": 0, "epochs": 4, "steps": 3}
