"""Whatever the task, loss, wrapper and kind of data, the batches and a trip through a file change nothing."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import torchfit

ROWS, CLASSES = 23, 3


def unreadable(prediction, target):
    return (F.softplus(prediction) - prediction * target).mean()


def ignoring(prediction, target):
    return F.cross_entropy(prediction, target, ignore_index=7)


def with_logits(truth, guess):
    return F.binary_cross_entropy_with_logits(guess, truth)


def without_nan(prediction, target):
    return (prediction - target)[~target.isnan()].square().mean()


BINARY = ["bce", "crossentropy", nn.BCEWithLogitsLoss, with_logits, unreadable]
# For each form of target: the losses that suit it, the first of which also suits a final activation.
LOSSES = {
    "indices": ["crossentropy", "sparse_categorical_crossentropy", nn.CrossEntropyLoss, ignoring],
    "one-hot": [
        "crossentropy",
        "categorical_crossentropy",
        nn.CrossEntropyLoss,
        lambda p, t: F.cross_entropy(p, t),
    ],
    "binary": BINARY,
    "multilabel": BINARY,
    "numbers": ["mse", nn.MSELoss, without_nan],
}


class Net(nn.Module):
    def __init__(self, units, ending, wrap):
        super().__init__()
        self.layer, self.ending, self.wrap = nn.Linear(4, units), ending, wrap

    def forward(self, x, training=False):
        return self.wrap(self.ending(self.layer(x)))


class Samples(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row], f"{row}.png"


KINDS = {
    "tensors": lambda x, y, size: {"x": x, "y": y, "batch_size": size},
    "frame": lambda x, y, size: {"x": pd.DataFrame(x.numpy(), columns=[*"abcd"]), "y": y, "batch_size": size},
    "dict": lambda x, y, size: {"x": {"x": x, "labels": y}, "batch_size": size},
    "loader": lambda x, y, size: {"x": DataLoader(TensorDataset(x, y), size, shuffle=True)},
    "dataset": lambda x, y, size: {"x": Samples(x, y), "batch_size": size},
    "batches": lambda x, y, size: {"x": list(zip(x.split(size), y.split(size), strict=True))},
}


def targets(form, loss):
    labels = torch.randint(CLASSES, (ROWS,))
    if form == "indices":
        return labels.where(torch.arange(ROWS) % 5 > 0, 7 if loss is ignoring else -100)
    if form == "binary":
        return (labels > 0).float()[:, None]
    if form == "numbers":
        values = torch.randn(ROWS, CLASSES) * 3
        return values.where(torch.rand(ROWS, CLASSES) < 0.8, np.nan) if loss is without_nan else values
    rows = F.one_hot(labels, CLASSES).float()
    if form == "multilabel":  # a single row shows it
        rows[torch.randint(ROWS, ())] = 1
    return rows


def expected(form, logits, y):
    """The loss, the metric and the probabilities, in NumPy."""
    if form == "numbers":
        return np.nanmean((logits - y) ** 2), np.nanmean(abs(logits - y)), None
    if form in ("binary", "multilabel"):
        return (np.logaddexp(0, logits) - logits * y).mean(), ((logits > 0) == y).mean(), expit(logits)
    chances, labels = softmax(logits, 1), y.argmax(1) if form == "one-hot" else y.astype(int)
    rows = np.flatnonzero((labels >= 0) & (labels < CLASSES))
    return -np.log(chances[rows, labels[rows]]).mean(), (logits.argmax(1) == labels)[rows].mean(), chances


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_results_depend_on_no_batch_size_row_order_or_file(data):
    def draw(choices):
        return data.draw(st.sampled_from(list(choices)))

    torch.manual_seed(draw(range(1000)))
    form = draw(LOSSES)
    loss = draw(LOSSES[form])
    ending, wrap = nn.Identity(), lambda output: output
    if loss == LOSSES[form][0] and form != "numbers" and draw([False, True]):
        ending = nn.Sigmoid() if LOSSES[form] is BINARY else draw([nn.Softmax(1), nn.LogSoftmax(-1)])
    if isinstance(loss, (str, type)):
        wrap = draw([wrap, lambda output: {"logits": output, "extra": -output}, lambda output: (output,)])
    x, y = torch.randn(ROWS, 4), targets(form, loss)

    def build():
        model = torchfit.Model(Net(1 if form == "binary" else CLASSES, ending, wrap))
        model.compile(loss=loss, metrics=["mae" if form == "numbers" else "accuracy"])
        return model

    trained, loaded = build(), build()
    trained.fit(**KINDS[draw(["tensors", "frame", "dict", "loader", "batches"])](x, y, 8), verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        save, name = draw([("save", "m.pt"), ("save_weights", "w.pt"), ("save_weights", "w.safetensors")])
        getattr(trained, save)(Path(folder, name))
        getattr(loaded, save.replace("save", "load"))(Path(folder, name))

    logits = trained.module.cpu().layer(x).detach().double().numpy()
    *scores, chances = expected(form, logits, y.double().numpy())
    for model in (trained, loaded):
        order = torch.randperm(ROWS)
        arguments = KINDS[draw(KINDS)](x[order], y[order], draw([1, 2, 5, ROWS]))
        if chances is not None:
            inputs = {name: value for name, value in arguments.items() if name != "y"}
            np.testing.assert_allclose(model.predict_proba(**inputs, verbose=0), chances[order], atol=1e-5)
        assert model.evaluate(**arguments, verbose=0) == pytest.approx(scores, rel=1e-4)
