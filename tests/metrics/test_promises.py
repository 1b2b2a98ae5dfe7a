"""What the manual says about each kind of metric, through a Model."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torchmetrics import classification

import torchfit
from tests.model.kit import Echo, compiled, mlp, same_bits, snapshot, table


def test_log_keys_are_the_names_as_typed():
    model, (x, y) = compiled(mlp(), "ce", ["ACC", "f1_score", "Precision"]), table()
    keys = ["loss", "ACC", "f1_score", "Precision"]
    history = model.fit(x, y, validation_data=(x, y), verbose=0).history
    assert list(history) == keys + [f"val_{key}" for key in keys]


@pytest.mark.parametrize(("loss", "expected"), [("bce", 2 / 3), (nn.BCEWithLogitsLoss(), 2 / 3), ("ce", 1)])
def test_accuracy_follows_the_loss_where_the_targets_look_one_hot(loss, expected):
    model = compiled(Echo(), loss, ["accuracy"])
    assert model.evaluate([[2.0, 1.0, -1.0]], [[1.0, 0.0, 0.0]], verbose=0)[1] == pytest.approx(expected)


def test_a_torchmetrics_object_keeps_its_own_average():
    model = compiled(Echo(), "ce", [classification.MulticlassAccuracy(2), "accuracy"])
    assert model.evaluate([[1.0, 0.0]] * 4, [0, 0, 0, 1], verbose=0)[1:] == [0.5, 0.75]


@pytest.mark.parametrize(
    ("loss", "metric", "x", "y"),
    [
        ("bce", classification.MultilabelAccuracy(2), [[0.2, 0.3], [-2.0, -3.0]], [[1, 1], [0, 0]]),
        ("ce", classification.MulticlassAUROC(2), [[0.2, 0.0], [-2.0, -1.9]], [0, 1]),
    ],
)
def test_torchmetrics_never_guesses_that_a_batch_holds_probabilities(loss, metric, x, y):
    assert compiled(Echo(), loss, [metric], run_eagerly=True).evaluate(x, y, 1, verbose=0)[1] == 1


def test_a_function_is_streamed_or_called_once_on_the_pass(monkeypatch):
    sizes = []

    def median(prediction, target):
        sizes.append(len(target))
        return prediction.median()

    x = torch.arange(11.0)
    assert compiled(Echo(), "mse", [median]).evaluate(x, x, 4, verbose=0)[1] == 5
    assert sizes == [4, 11]  # the first batch is a probe
    monkeypatch.setattr("torchfit.metrics._functions.WHOLE_PASS_BYTES", 0)
    assert (
        compiled(Echo(), "mse", [lambda prediction, target: prediction]).evaluate(x, x, 4, verbose=0)[1] == 5
    )


def test_the_memory_limit_is_foreseen_before_the_first_update(monkeypatch):
    monkeypatch.setattr("torchfit.metrics._functions.WHOLE_PASS_BYTES", 500)
    model = compiled(mlp(), "ce", [lambda prediction, target: prediction.max()])
    before = snapshot(model.module)
    with pytest.raises(ValueError, match=r"torchfit.metrics.BatchMean\(fn\)"):
        model.fit(*table(), batch_size=4, verbose=0)
    assert same_bits(before, snapshot(model.module))


def test_a_function_of_the_whole_pass_gets_sequences_padded_to_the_longest():
    def share_counted(prediction, target):
        assert prediction.shape[:2] == target.shape
        return (target != -100).float().mean()

    batches = [
        (torch.zeros(rows, steps, 2), torch.ones(rows, steps).long()) for rows, steps in [(2, 4), (1, 3)]
    ]
    assert compiled(Echo(), "ce", [share_counted]).evaluate(batches, verbose=0)[1] == pytest.approx(11 / 12)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_curves_with_many_ties_equal_scikit_learn(seed, weighted, monkeypatch):
    monkeypatch.setattr("torchfit.metrics._curves._SLICE", seed**2 + 1)  # The curve comes in several slices.
    rng = np.random.default_rng(seed)
    x, y = rng.integers(-3, 4, 60).astype(np.float32), rng.integers(2, size=60)
    weights = rng.integers(3, size=60).astype(np.float32) if weighted else None
    false_rate, true_rate, _ = sk.roc_curve(y, x, sample_weight=weights, drop_intermediate=False)
    precision, recall, _ = sk.precision_recall_curve(y, x, sample_weight=weights)
    expected = {
        "auc": sk.roc_auc_score(y, x, sample_weight=weights),
        torchfit.metrics.AUC(curve="PR"): sk.average_precision_score(y, x, sample_weight=weights),
        torchfit.metrics.PrecisionAtRecall(0.41): precision[recall >= 0.41].max(),
        torchfit.metrics.RecallAtPrecision(0.51): recall[precision >= 0.51].max(),
        torchfit.metrics.SensitivityAtSpecificity(0.41): true_rate[1 - false_rate >= 0.41].max(),
        torchfit.metrics.SpecificityAtSensitivity(0.41): 1 - false_rate[true_rate >= 0.41].min(),
    }
    model = compiled(Echo(), "bce", weighted_metrics=list(expected))
    ours = model.evaluate(x, y, 7, sample_weight=weights, verbose=0)[1:]
    assert ours == pytest.approx(list(expected.values()))
