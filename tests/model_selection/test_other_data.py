"""Sparse matrices and Hugging Face's data sets give the results of the dense arrays."""

import numpy as np
import pytest
from scipy import sparse
from torch import nn

import torchfit
from torchfit.model_selection._rows import read_labels
from torchfit.sklearn import Classifier

X = np.random.default_rng(0).normal(size=(60, 5)).clip(0).astype(np.float32)
Y = X[:, :3].argmax(1)


class Net(nn.Linear):
    def forward(self, features):
        return super().forward(features)


def build():
    model = torchfit.Model(Net(5, 3), "cpu")
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def assert_like_the_arrays(*data):
    ours, dense = (torchfit.cross_validate(build, *one, cv=2, validation_split=0.2) for one in (data, (X, Y)))
    np.testing.assert_equal(ours.folds, dense.folds)
    np.testing.assert_allclose(ours.predictions, dense.predictions, atol=1e-6)
    model, part, rows = build(), torchfit.split(*data)[0], torchfit.split(X, Y)[0].indices
    assert part.indices == rows
    assert model.report(part).metrics["loss"] == pytest.approx(model.report(X[rows], Y[rows]).metrics["loss"])
    ours, dense = (model.report(*one, by=Y).by_group[1]["loss"] for one in (data, (X, Y)))
    assert ours == pytest.approx(dense)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array])
def test_a_sparse_matrix(kind):
    assert_like_the_arrays(kind(X), Y)
    ours, dense = (Classifier(build, random_state=0, validation_data=(x, Y)).fit(x, Y) for x in (kind(X), X))
    np.testing.assert_allclose(ours.predict_proba(kind(X)), dense.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("form", [None, "torch"])
def test_a_hugging_face_dataset(form):
    datasets = pytest.importorskip("datasets")
    assert_like_the_arrays(datasets.Dataset.from_dict({"features": X, "label": Y}).with_format(form))


def test_its_labels_are_read_as_a_column_unless_a_transform_may_change_them(monkeypatch):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"features": X, "label": Y}).select(range(59, -1, -1))
    shifted = data.with_transform(lambda rows: {"label": [label + 1 for label in rows["label"]]})
    np.testing.assert_array_equal(read_labels(shifted), Y[::-1] + 1)
    reads, read = [], datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda *args: reads.append(1) or read(*args))
    np.testing.assert_array_equal(read_labels(data), Y[::-1])
    assert len(reads) < 5
