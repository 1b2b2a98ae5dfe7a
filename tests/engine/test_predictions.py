"""How the outputs of the batches are joined into predictions."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.model.kit import Echo, compiled, table


def test_predictions_line_up_with_a_shuffling_loaders_data_set():
    x = torch.arange(50.0)
    loader = DataLoader(TensorDataset(x, x), 7, shuffle=True)
    assert torchfit.Model(Echo()).predict(loader, verbose=0).tolist() == x.tolist()


def test_a_squeezed_last_row_keeps_its_place():
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    x, y = table(5)
    for outputs, loss in [(1, "mse"), (3, "sparse_categorical_crossentropy")]:
        model = compiled(Squeezing(4, outputs), loss, ["mae" if outputs == 1 else "accuracy"])
        np.testing.assert_allclose(model.predict(x, 2, verbose=0), model.predict(x, verbose=0), atol=1e-6)
        assert model.evaluate(x, y, 2, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0))


def test_outputs_of_several_lengths_come_one_per_sample():
    result = torchfit.Model(Echo()).predict([(torch.ones(2, 3),), (torch.ones(1, 5),)], verbose=0)
    assert [one.shape for one in result] == [(3,), (3,), (5,)]


def test_a_recurrent_state_is_joined_along_its_rows():
    model = torchfit.Model(nn.LSTM(2, 4, num_layers=2, batch_first=True))
    x = torch.randn(5, 3, 2)
    output, (hidden, _) = model.predict(x, batch_size=2, verbose=0)
    np.testing.assert_allclose(hidden[-1], output[:, -1], atol=1e-6)
