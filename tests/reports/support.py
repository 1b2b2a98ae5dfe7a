"""Models whose outputs are their inputs, and real predictions to feed them."""

from functools import cache

import numpy as np
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from torch import nn

import torchfit

SPARSE = "sparse_categorical_crossentropy"


def passing_on(loss=SPARSE, metrics=None, module=None, **arguments):
    model = torchfit.Model(nn.Identity() if module is None else module, device="cpu")
    model.compile(loss=loss, metrics=metrics, **arguments)
    return model


def _as_float32(values):
    """The values that the module will see, in float64 for the references."""
    return values.astype(np.float32).astype(float)


@cache
def digits():
    """Held-out logits of a weak classifier, and their labels."""
    x, y = datasets.load_digits(return_X_y=True)
    x = x[:, 18:30]
    return _as_float32(LinearDiscriminantAnalysis().fit(x[:1200], y[:1200]).decision_function(x[1200:])), y[
        1200:
    ]


@cache
def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = x[:, :2]
    return _as_float32(LinearDiscriminantAnalysis().fit(x[::2], y[::2]).decision_function(x[1::2])), y[1::2]


@cache
def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return _as_float32(Ridge(0.1).fit(x[::2], y[::2]).predict(x[1::2])), y[1::2]


def noisy_logits(shape, classes, seed=0, margin=1.5):
    generator = np.random.default_rng(seed)
    y = generator.integers(classes, size=shape)
    logits = generator.normal(size=(*y.shape, classes))
    np.put_along_axis(logits, y[..., None], np.take_along_axis(logits, y[..., None], -1) + margin, -1)
    return _as_float32(logits), y


def values(estimates):
    return {key: estimate.value for key, estimate in estimates.items()}
