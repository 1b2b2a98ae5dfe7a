"""Tables as people hold them give the results of the clean arrays."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

import torchfit
from torchfit.sklearn import Classifier, Regressor

RANDOM = np.random.default_rng(0)
FEATURES = ["size", "count", "flag", "grade"]
CLEAN = pd.DataFrame(
    {
        "size": RANDOM.integers(-8, 8, 60) / 4,
        "count": RANDOM.integers(5, size=60),
        "flag": RANDOM.random(60) < 0.5,
        "grade": RANDOM.integers(3, size=60),
        "ill": np.arange(60) % 3 == 0,
        "patient": [f"né {row // 3:02}" for row in range(60)],
        "site": ["Zürich", "São Paulo"] * 30,
    }
)
X, Y = CLEAN[FEATURES].to_numpy(float), CLEAN["ill"].to_numpy(int)
GROUPS = np.arange(60) // 3


@pytest.fixture(params=["pandas", "nullable", "float labels", "polars"])
def table(request, tmp_path):
    path = tmp_path / "données de test.csv"
    CLEAN.to_csv(path, index=False)
    if request.param == "polars":
        return pl.read_csv(path, schema_overrides={"site": pl.Categorical, "patient": pl.Categorical})
    frame = pd.read_csv(path, **({"dtype_backend": "numpy_nullable"} if request.param == "nullable" else {}))
    kinds = dict.fromkeys(["grade", "patient", "site"], "category")
    frame = frame.astype(kinds | ({"ill": float} if request.param == "float labels" else {}))
    return frame.set_index(np.random.default_rng(1).permutation(60))


def build():
    model = torchfit.Model(nn.Linear(4, 1), device="cpu")
    model.compile(loss="binary_crossentropy", metrics=["accuracy"], learning_rate=0.1)
    return model


def test_split(table):
    parts = torchfit.split(table[FEATURES], table["ill"], groups=table["patient"])
    for part, expected in zip(parts, torchfit.split(X, Y, groups=GROUPS), strict=True):
        assert part.indices == expected.indices
        assert part[0][0].tolist() == X[part.indices[0]].tolist()


def test_cross_validate(table):
    found = torchfit.cross_validate(build, table[FEATURES], table["ill"], 2, table["patient"])
    assert found.predictions == pytest.approx(torchfit.cross_validate(build, X, Y, 2, GROUPS).predictions)


def test_report(table):
    model, names = build(), {"class_names": pd.Series(["sain", "malade"], [1, 0])}
    found = model.report(table[FEATURES], table["ill"], groups=table["patient"], by=table["site"], **names)
    expected = model.report(X, Y, ["sain", "malade"], GROUPS, CLEAN["site"].tolist())
    assert str(found) == str(expected)
    assert found.per_class["malade"]["support"] == 20


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_estimators(table, kind):
    found = kind(build, random_state=0).fit(table[FEATURES], table["ill"]).predict(table[FEATURES])
    assert found.astype(float) == pytest.approx(kind(build, random_state=0).fit(X, Y).predict(X))


@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: torch.utils.data.DataLoader(part, 8)])
def test_the_parts_of_a_split_keep_the_column_names(wrap):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=list("abc"))
    backwards, model = frame[list("cba")], torchfit.Model(nn.Linear(3, 1), "cpu")
    model.compile(loss="mse")
    model.fit(wrap(torchfit.split(frame, frame.a, (0.8, 0.2))[0]), verbose=0)
    expected = model.module(torch.tensor(frame.to_numpy("float32"))).detach()
    np.testing.assert_allclose(model.predict(backwards, verbose=0), expected, atol=1e-6)
    with pytest.raises(ValueError, match="before you split"):
        model.evaluate(wrap(torchfit.split(backwards, frame.a, (0.8, 0.2))[1]), verbose=0)
