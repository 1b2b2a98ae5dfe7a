"""Sparse arrays and Hugging Face's data sets, as they come."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import sparse
from torch import nn

import torchfit
from tests.data.test_as_people_hold_it import LOGITS, LOSSES, SCORES, X, Y, assert_clean, fixed
from torchfit._data import open_source

FORMATS = ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"]


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("format", FORMATS)
def test_scipy_in_every_format(format, kind):
    make = getattr(sparse, f"{format}_{kind}")
    assert_clean(make(X), Y)
    assert_clean(make(X), make(np.eye(2, dtype=int)[Y]), fixed("categorical_crossentropy"))
    history = fixed().fit(make(X), Y, validation_split=0.25, verbose=0).history
    assert history["loss"] + history["val_loss"] == pytest.approx([LOSSES[:3].mean(), LOSSES[3]])


def test_sparse_arrays_of_other_ranks_beside_dense_ones():
    cube = np.arange(24).reshape(4, 3, 2) % 5
    x, y, _ = next(open_source([sparse.coo_array(cube), X], sparse.coo_array(Y), training=False).batches())
    assert [x[0].tolist(), x[1].tolist(), y.tolist()] == [cube.tolist(), X.tolist(), Y.tolist()]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors(make):
    x = make(torch.tensor(X))
    assert fixed().fit(x, Y, batch_size=3, verbose=0).history["loss"] == pytest.approx([LOSSES.mean()])
    np.testing.assert_allclose(fixed().predict(x, verbose=0), LOGITS, atol=1e-6)


def test_sparse_batches_and_parts_of_a_split():
    x = sparse.csr_array(X)
    assert fixed().evaluate([(x[:3], Y[:3]), (x[3:], Y[3:])], verbose=0) == SCORES
    _, part = torchfit.split(x, Y, (0.5, 0.5))
    np.testing.assert_allclose(fixed().predict(part, verbose=0), LOGITS[part.indices], atol=1e-6)


def test_a_sparse_matrix_is_never_dense_as_a_whole():
    x = sparse.eye_array(4000, 10_000, dtype="float32")  # 160 MB if dense
    model = torchfit.Model(nn.Linear(10_000, 1), "cpu")
    model.compile(loss="mse")
    tracemalloc.start()
    try:
        model.fit(x, np.ones(4000), validation_split=0.5, verbose=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40e6


def test_nan_in_a_sparse_matrix_is_named():
    with pytest.raises(ValueError, match=r"`x` has missing values.*row 2"):
        fixed().fit(sparse.csc_array(np.where(X == 52, np.nan, X)), Y)


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def table(datasets):
    words = [["a"], ["b", "c"], [], ["d"]]
    return datasets.Dataset.from_dict(
        {"text": ["a", None, "c", "d"], "words": words, "input": X.tolist(), "label": Y.tolist()}
    )


@pytest.mark.parametrize(
    "prepare",
    [
        lambda table: table,
        lambda table: table.with_format("torch"),
        lambda table: table.with_format("numpy"),
        lambda table: table.with_transform(lambda rows: rows),
        lambda table: table.to_iterable_dataset(),
        lambda table: torch.utils.data.Subset(table, range(4)),
    ],
)
def test_a_hugging_face_data_set(table, prepare):
    model, data = fixed(), prepare(table)
    history = model.fit(data, batch_size=3, validation_data=data, verbose=0).history
    assert history["loss"] + history["accuracy"] == SCORES
    assert history["val_loss"] + history["val_accuracy"] == SCORES
    np.testing.assert_allclose(model.predict(data, verbose=0), LOGITS, atol=1e-6)


def test_its_columns_as_arrays_and_its_last_rows_for_validation(table):
    assert fixed().evaluate(table["input"], table["label"], verbose=0) == SCORES
    history = fixed().fit(table, validation_split=0.25, verbose=0).history
    assert history["val_loss"] == pytest.approx([LOSSES[3]])


def test_images_come_as_the_format_torch_has_them(datasets):
    pixels = np.arange(48, dtype=np.uint8).reshape(2, 2, 4, 3)
    table = datasets.Dataset.from_dict({"image": [Image.fromarray(one) for one in pixels]})
    batch = next(open_source(table, training=False).batches())
    assert torch.equal(batch["image"], table.with_format("torch")[:]["image"])


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
def test_token_lists_of_different_lengths_are_named(datasets, format):
    table = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3]], "label": [0, 1]}).with_format(format)
    with pytest.raises(ValueError, match=r"'input_ids'.*different lengths.*DataCollatorWithPadding"):
        fixed().fit(table, verbose=0)


def test_a_missing_label_is_named(datasets):
    with pytest.raises(ValueError, match=r"'label'.*missing"):
        fixed().fit(datasets.Dataset.from_dict({"input": X[:2].tolist(), "label": [None, 1]}), verbose=0)


def test_a_dict_of_splits_says_to_pick_one(datasets, table):
    splits = datasets.DatasetDict(train=table, test=table)
    with pytest.raises(TypeError, match=r"`x` is a DatasetDict.*data\['train'\]"):
        fixed().fit(splits)
    with pytest.raises(TypeError, match=r"validation_data.*DatasetDict"):
        fixed().fit(table, validation_data=splits)
