"""What a reader of the manual tries next."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.model.kit import compiled, same_bits, snapshot, table

X, Y = table(rows=240)
SPARSE = "sparse_categorical_crossentropy"


def weighted(kind, target, weight):
    if kind == "loader":
        return DataLoader(TensorDataset(X, target, weight), batch_size=2)
    batches = zip(X.split(2), target.split(2), weight.split(2), strict=True)
    return [tuple(part.numpy() if kind == "numpy" else part for part in batch) for batch in batches]


@pytest.mark.parametrize("kind", ["loader", "tensors", "numpy"])
@pytest.mark.parametrize(("loss", "target"), [(SPARSE, Y), ("mse", X[:, :3])])
@pytest.mark.parametrize("bad", [-1.0, float("nan"), float("inf")])
def test_a_bad_weight_in_a_late_batch_is_refused(kind, loss, target, bad):
    weight = torch.ones(len(X))
    weight[-3] = bad
    model = compiled(nn.Linear(4, 3), loss)
    before = snapshot(model.module)
    for call in (model.evaluate, model.fit):
        with pytest.raises(ValueError, match="`sample_weight`, which must be finite and 0 or more"):
            call(weighted(kind, target, weight), verbose=0)
    assert same_bits(before, snapshot(model.module)) == (kind == "loader")  # whose rows are all known


@pytest.mark.parametrize("kind", ["loader", "tensors"])
def test_checking_weights_keeps_the_captured_step(kind):
    model = compiled(nn.Linear(4, 3), SPARSE).to("cpu")
    model.fit(weighted(kind, Y, torch.rand(len(X))), verbose=0)
    assert model.plan.calls["fit"]["captured step"].used


def test_a_step_of_ones_own_may_get_anything_as_the_third_item():
    class Rewarded(torchfit.Model):
        def test_step(self, data):
            self(data[0])
            return {"loss": data[2].mean()}

    model = Rewarded(nn.Linear(4, 3))
    model.compile(loss=SPARSE, metrics=["accuracy"])
    assert model.evaluate(weighted("loader", Y, -torch.ones(len(X))), verbose=0)[0] == -1


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("layer", [nn.GroupNorm(2, 4), nn.RMSNorm(4), nn.GRUCell(4, 3)])
def test_integers_are_cast_for_every_normalisation_and_recurrent_layer(layer):
    counts = torch.arange(24).reshape(6, 4)
    expected = layer(counts.float()).detach()
    np.testing.assert_allclose(compiled(layer, "mse").predict(counts, verbose=0), expected, atol=1e-5)


def test_text_gets_the_advice_that_suits_its_argument():
    model, words = compiled(nn.Linear(4, 3), SPARSE), ["a cat", "a dog"] * 120
    for arguments in ({"x": words, "y": Y}, {"x": pd.DataFrame({"y": words}), "y": Y}):
        with pytest.raises(ValueError, match=r"get_dummies.*token ids"):
            model.fit(**arguments)
    for arguments in ({"y": words}, {"y": Y, "validation_data": (X, words)}):
        with pytest.raises(ValueError, match=r"np\.unique"):
            model.fit(X, **arguments)


@pytest.mark.parametrize("labels", [Y, Y.numpy(), Y.tolist()])
def test_a_list_of_samples_is_told_to_use_a_loader(labels):
    model, samples = compiled(nn.Linear(4, 3), SPARSE), list(zip(X, labels, strict=True))
    with pytest.raises(ValueError, match=r"one sample.*DataLoader\(samples"):
        model.fit(samples, verbose=0)
    assert model.evaluate(DataLoader(samples, batch_size=32), verbose=0) == pytest.approx(
        model.evaluate(X, Y, verbose=0)
    )


@pytest.mark.parametrize(
    ("loss", "units", "target", "metric"),
    [("mse", 1, X.sum(1), "accuracy"), (SPARSE, 3, Y, "binary_accuracy"), (SPARSE, 3, Y, "mse")],
)
def test_a_metric_that_does_not_suit_the_targets_is_named(loss, units, target, metric):
    with pytest.raises(ValueError, match=f"The metric '{metric}' does not suit"):
        compiled(nn.Linear(4, units), loss, [metric]).fit(X, target, verbose=0)
