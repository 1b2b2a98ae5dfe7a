"""Each mistake is an error that names its cause, with the weights untouched."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.model.kit import compiled, mlp, same_bits, snapshot, table
from torchfit.callbacks import EarlyStopping

X, Y = (part.numpy() for part in table())
SPARSE = "sparse_categorical_crossentropy"


def last_changed(array, value):
    changed = array.astype(np.result_type(array, value))
    changed[-1] = value
    return changed


@pytest.mark.parametrize(
    ("loss", "arguments", "message"),
    [
        (SPARSE, {"x": X, "y": Y[:-1]}, "39"),
        (SPARSE, {"x": X[:0], "y": Y[:0]}, "no rows"),
        (SPARSE, {"x": X}, "needs a target"),
        (SPARSE, {"x": X[:, 0], "y": Y}, r"x\[:, None\]"),
        (SPARSE, {"x": X, "y": last_changed(Y, 3)}, "label 3.*3 classes"),
        (SPARSE, {"x": X, "y": last_changed(Y, -1)}, "label -1"),
        (SPARSE, {"x": X, "y": last_changed(Y, 0.5)}, "whole numbers"),
        (SPARSE, {"x": X, "y": Y.astype(str)}, "text"),
        (SPARSE, {"x": X, "y": np.eye(3)[Y]}, "'categorical_crossentropy'"),
        (SPARSE, {"x": last_changed(X, np.nan), "y": Y}, "missing"),
        (SPARSE, {"x": pd.DataFrame(X).assign(city="Oslo"), "y": Y}, "'city'"),
        (SPARSE, {"x": pd.DataFrame(X).assign(age=last_changed(Y, np.nan)), "y": Y}, "'age'"),
        (SPARSE, {"x": X, "y": Y, "validation_data": (X, Y + 1)}, "label 3"),
        (SPARSE, {"x": X, "y": Y, "validation_data": (X[:, :2], Y)}, "shapes"),
        (SPARSE, {"x": X, "y": np.sort(Y), "validation_split": 0.2}, "torchfit.split"),
        (SPARSE, {"x": X, "y": Y, "validation_split": 0.2, "validation_data": (X, Y)}, "not both"),
        (SPARSE, {"x": X, "y": Y, "sample_weight": -np.ones(40)}, "sample_weight"),
        (SPARSE, {"x": X, "y": Y, "sample_weight": np.ones(4)}, "sample_weight"),
        (SPARSE, {"x": X, "y": Y, "class_weight": {3: 2.0}}, "class 3"),
        (SPARSE, {"x": X, "y": Y, "class_weight": {0: -1}}, "class_weight"),
        (SPARSE, {"x": X, "y": Y, "callbacks": [EarlyStopping("los")]}, "Did you mean 'loss'"),
        (SPARSE, {"x": X, "y": Y, "callbacks": [EarlyStopping]}, "instances"),
        (SPARSE, {"x": X, "y": Y, "epochs": 1.5}, "epochs"),
        (SPARSE, {"x": X, "y": Y, "verbose": 3}, "verbose"),
        (SPARSE, {"x": X, "y": Y, "epoch": 3}, "'epoch'.*'epochs'"),
        (SPARSE, {"x": [(X, ("cat", "dog") * 20)]}, "text labels"),
        (SPARSE, {"x": [(X, Y, -np.ones(40))]}, "sample_weight"),
        (SPARSE, {"x": [(X, (Y[:, None] + 1).astype("uint16"))]}, "label 3"),
        (nn.BCELoss(), {"x": X, "y": np.eye(3)[Y]}, "sigmoid"),
        ("categorical_crossentropy", {"x": X, "y": Y}, "sparse_categorical_crossentropy"),
        ("binary_crossentropy", {"x": X, "y": 2 * np.eye(3)[Y]}, r"\[0, 1\]"),
        ("binary_crossentropy", {"x": X, "y": Y % 2}, "Class indices take"),
        (["mse", "mse"], {"x": X, "y": [X, X]}, "one output"),
        ("mse", {"x": X, "y": Y[:, None]}, "broadcast"),
        (nn.MSELoss(), {"x": X, "y": Y}, "broadcast"),
        (None, {"x": X, "y": Y}, "No `loss` was compiled"),
        (
            nn.CrossEntropyLoss(),
            {"x": DataLoader(TensorDataset(table()[0], torch.arange(40) // 13), 4)},
            "label 3",
        ),
    ],
)
def test_fit_refuses(loss, arguments, message):
    model = compiled(mlp(norm=True), loss=loss)
    before = snapshot(model.module)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        model.fit(**{"verbose": 0, "shuffle": False, **arguments})
    assert same_bits(before, snapshot(model.module))


@pytest.mark.parametrize(
    ("positional", "settings", "message"),
    [
        (("mean_sqared_error",), {}, "Did you mean 'mean_squared_error'"),
        (("mse", ["acuracy"]), {}, "Did you mean 'accuracy'"),
        (("adma", "mse"), {}, "(?i)Did you mean 'adam'"),
        (("mse",), {"loss": "mae"}, "optimizer 'mse'|both"),
        (("mse",), {"optimizer": torch.optim.SGD(mlp().parameters())}, "parameters"),
        (("mse",), {"metrics": [3]}, "must be a name"),
        (("mse",), {"metric": ["mae"]}, "'metric'.*'metrics'"),
        ((), {"loss": {"a": "mse"}, "loss_weights": {"b": 1}}, "'b'.*Choices: a"),
        ((), {"loss": {"a": "mse", "b": "mse"}, "metrics": {"c": "mae"}}, "'c'.*Choices: a, b"),
    ],
)
def test_compile_refuses(positional, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compiled(mlp(), *positional, **settings)


def test_fit_needs_compile_and_something_to_train():
    with pytest.raises(RuntimeError, match="compile"):
        torchfit.Model(mlp()).fit(X, Y)
    for module in (mlp().requires_grad_(False), nn.ReLU()):
        with pytest.raises(ValueError, match="nothing to train"):
            compiled(module, SPARSE).fit(X, Y)


def test_a_broken_metric_shows_before_the_first_update():
    model = compiled(mlp(norm=True), SPARSE, [lambda prediction, target: prediction @ prediction])
    before = snapshot(model.module)
    with pytest.raises(RuntimeError, match="shapes"):
        model.fit(X, Y, verbose=0)
    assert same_bits(before, snapshot(model.module))


@pytest.mark.parametrize(
    ("habit", "fix"),
    [
        (lambda model: setattr(model, "trainable", False), "requires_grad_"),
        (lambda model: setattr(model.module[0], "trainable", False), "requires_grad_"),
        (lambda model: setattr(model.optimizer, "lr", 0.0), "learning_rate"),
    ],
)
def test_keras_habits_that_torch_would_ignore(habit, fix):
    model = compiled(mlp(), SPARSE)
    before = snapshot(model.module)
    habit(model)
    with pytest.raises(ValueError, match=fix):
        model.fit(X, Y, verbose=0)
    assert same_bits(before, snapshot(model.module))
