"""Monte Carlo dropout, beside a plain loop with the same random numbers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchfit

X = torch.linspace(-1, 1, 200 * 3 * 4).view(200, 3, 4)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        x = F.dropout(self.norm(x), 0.5, training=self.training)
        return (x, "an auxiliary output") if self.training else x


MODULES = {
    "layers": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout1d(0.2)),
    "functional": Functional,
    "transformer": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
    "recurrent": lambda: nn.GRU(4, 4, 2, batch_first=True, dropout=0.5),
}


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.not_simulated("the masks are compared with the host's")
@pytest.mark.parametrize("name", MODULES)
def test_dropout_is_on_and_batch_norm_is_not(name):
    model = torchfit.Model(MODULES[name](), "cpu")
    plain, x = copy.deepcopy(model.module), X[:8] if name == "recurrent" else X
    for layer in plain.modules():
        layer.training = not isinstance(layer, nn.BatchNorm1d)
    before = first(model.predict(x, 8, verbose=0))
    torch.manual_seed(0)
    expected = torch.cat([first(plain(rows)) for rows in x.split(8)]).detach()
    torch.manual_seed(0)
    np.testing.assert_allclose(first(model.predict(x, 8, verbose=0, dropout=True)), expected, atol=1e-5)
    assert not np.allclose(first(model.predict(x, 8, verbose=0, dropout=True)), expected, atol=1e-2)
    np.testing.assert_allclose(first(model.predict(x, 8, verbose=0)), before, atol=1e-6)


def test_probabilities_and_modes():
    model = torchfit.Model(nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(12, 3)).eval())
    model.compile(loss="sparse_categorical_crossentropy")
    draws = np.stack([model.predict_proba(X, verbose=0, dropout=True) for _ in range(2)])
    np.testing.assert_allclose(draws.sum(-1), 1, rtol=1e-5)
    assert draws.std(0).mean() > 0.005
    assert not any(layer.training for layer in model.module.modules())


def test_a_module_without_dropout_is_refused():
    with pytest.raises(ValueError, match="no dropout"):
        torchfit.Model(nn.Sequential(nn.Linear(4, 1), nn.Dropout(0))).predict(X, verbose=0, dropout=True)
