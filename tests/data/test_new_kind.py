"""A new kind of data needs its adapter alone."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchfit
from tests.model.kit import compiled, mlp, snapshot, table
from torchfit._data import kinds

X, Y = table(60)


class Store:
    num_rows = len(X)

    def row(self, number):
        return X[number], Y[number]


class StoreAdapter(kinds.Adapter):
    @staticmethod
    def matches(data):
        return isinstance(data, Store)

    def length(self):
        return self.data.num_rows

    def sample(self, row):
        return self.data.row(row)


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setattr(kinds, "_KINDS", (*kinds._KINDS, StoreAdapter))


def build():
    torch.manual_seed(0)
    return compiled(mlp(), "sparse_categorical_crossentropy", metrics=["accuracy"])


def test_it_trains_and_scores_as_arrays_do():
    def run(*data):
        model = build()
        logs = model.fit(*data, validation_split=0.2, class_weight="balanced", epochs=2, verbose=0).history
        scores = model.evaluate(*data, verbose=0), model.report(*data).metrics["accuracy"].value
        return snapshot(model.module), logs, scores, model.predict(data[0], verbose=0)

    torch.testing.assert_close(run(Store()), run(X, Y))


def test_its_parts_go_in_a_loader():
    part, expected = torchfit.split(Store())[1], torchfit.split(X, Y)[1]
    assert part.indices == expected.indices
    assert torch.equal(torch.cat([x for x, _ in DataLoader(part, 5)]), X[expected.indices])


def test_it_is_cross_validated_as_arrays_are():
    found, expected = (torchfit.cross_validate(build, *data, cv=2, verbose=0) for data in ([Store()], [X, Y]))
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-6)
