"""Losses and metrics that do not depend on the batch size, against values worked out elsewhere."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax
from sklearn import metrics as sk
from torch import nn
from torchmetrics import classification

import torchfit
from tests.model.kit import Echo, compiled, used
from torchfit._base.devices import has_float64

SKEWED = torch.tensor([[0.75, 0.25]] * 2).log()


def test_a_short_last_batch_weighs_its_rows(capsys):
    model = compiled(Echo(), "mse")
    x, y = [0.0, 0.0, 3.0], [0.0, 0.0, 0.0]
    assert model.evaluate(x, y, batch_size=2) == 3.0
    assert model.fit(x, y, batch_size=2, shuffle=False).history == {"loss": [3.0]}
    assert [line.endswith("loss: 3.0000") for line in capsys.readouterr().out.splitlines()] == [True, True]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_class_weights_of_a_torch_loss_divide_by_their_sum(batch_size):
    model = compiled(Echo(), nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0])))
    assert model.evaluate(SKEWED, [0, 1], batch_size, verbose=0) == pytest.approx(1.1116, abs=1e-4)


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(), "sparse_categorical_crossentropy", lambda p, t: F.cross_entropy(p, t)]
)
def test_a_batch_of_padding_counts_nowhere(loss):
    batches = [(SKEWED, torch.tensor([-100, -100])), (SKEWED, torch.tensor([0, 1]))]
    model = compiled(Echo(), loss=loss, metrics=["accuracy"])
    assert model.evaluate(batches, verbose=0) == pytest.approx([0.8370, 0.5], abs=1e-4)
    assert model.fit(batches, epochs=2, verbose=0).history["loss"] == pytest.approx([0.8370] * 2, abs=1e-4)


@pytest.mark.parametrize(
    "loss", ["mse", nn.MSELoss(), F.mse_loss, lambda y_true, y_pred: (y_true - y_pred) ** 2]
)
@pytest.mark.parametrize("flipped", [False, True])
def test_a_column_and_a_vector_are_aligned(loss, flipped):
    pair = [[1.0], [2.0], [3.0]], [1.0, 2.0, 3.0]
    metrics = ["mae", lambda p, t: (p - t).abs().mean(), torchmetrics.MeanSquaredError()]
    model = compiled(Echo(), loss=loss, metrics=metrics)
    assert model.evaluate(*pair[:: -1 if flipped else 1], verbose=0) == [0, 0, 0, 0]


class Headed(Echo):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x):
        return self.head(super().forward(x))


@pytest.mark.parametrize(
    "head",
    [
        nn.Softmax(1),
        nn.LogSoftmax(1),
        nn.Identity(),
        lambda x: (x.softmax(1) + (2 * x).softmax(1)) / 2,
        lambda x: F.softmax(x, 1).clamp(1e-9, 1),
    ],
)
def test_keras_names_suit_every_kind_of_head(head):
    model = compiled(Headed(head), "sparse_categorical_crossentropy")
    x, y = 50 * torch.eye(10), torch.arange(10)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(0, abs=1e-5)
    assert model.fit(x, y, verbose=0).history["loss"] == pytest.approx([0], abs=1e-5)
    np.testing.assert_allclose(model.predict_proba(x, verbose=0), np.eye(10), atol=1e-6)


def test_a_torch_loss_keeps_its_meaning_after_a_softmax_and_warns():
    model = compiled(Headed(nn.Softmax(1)), nn.CrossEntropyLoss())
    with pytest.warns(UserWarning, match="Remove that layer"):
        assert model.evaluate(50 * torch.eye(10), torch.arange(10), verbose=0) == pytest.approx(
            1.4612, abs=1e-4
        )


@pytest.mark.parametrize("eagerly", [False, True])
def test_logits_inside_the_unit_interval_are_still_logits(eagerly):
    metrics = ["accuracy", classification.BinaryAccuracy(), torchmetrics.Accuracy(task="binary")]
    model = compiled(Echo(), nn.BCEWithLogitsLoss(), metrics, run_eagerly=eagerly)
    assert model.evaluate([0.2, -2.0], [1, 0], batch_size=1, verbose=0)[1:] == [1, 1, 1]
    assert ("coalesced metrics" in used(model, "evaluate")) != eagerly


def test_a_regression_loss_puts_the_threshold_between_the_labels():
    assert compiled(Echo(), "mse", ["accuracy"]).evaluate([0.1, 0.9], [0, 1], verbose=0)[1] == 1


def test_auc_ranks_saturated_logits():
    assert compiled(Echo(), "binary_crossentropy", ["auc"]).evaluate([40.0, 50.0], [0, 1], verbose=0)[1] == 1


def test_training_and_validation_share_no_metric_state():
    model = compiled(Echo(), "binary_crossentropy", [classification.BinaryAccuracy()])
    x = [3.0, -3.0]
    history = model.fit(x, [1, 0], epochs=2, validation_data=(x, [0, 1]), verbose=0).history
    assert (history["binary_accuracy"], history["val_binary_accuracy"]) == ([1, 1], [0, 0])


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_a_scalar_function_sees_the_whole_pass(batch_size):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(30, 3)), rng.integers(3, size=30)

    def f1(y_true, y_pred):
        return sk.f1_score(y_true, y_pred.argmax(1), average="weighted")

    def by_class(y_true, y_pred):
        return sk.recall_score(y_true, y_pred.argmax(1), labels=[0, 1, 2], average=None, zero_division=0)

    def auc(y_true, y_pred):
        return sk.roc_auc_score(y_true, y_pred.softmax(1), multi_class="ovr")

    model = compiled(Echo(), "sparse_categorical_crossentropy", [f1, by_class, auc])
    logs = model.evaluate(logits, labels, batch_size, verbose=0, return_dict=True)
    assert logs["f1"] == pytest.approx(f1(labels, logits))
    assert logs["by_class"] == pytest.approx(by_class(labels, logits))
    assert logs["auc"] == pytest.approx(auc(labels, torch.tensor(logits)))


def test_a_scalar_function_past_the_memory_limit_names_batch_mean(monkeypatch):
    def worst(prediction, target):
        return (prediction - target).abs().max()

    monkeypatch.setattr("torchfit.metrics._functions.WHOLE_PASS_BYTES", 20)
    x, y = [1.0, 2.0, 3.0, 4.0, 8.0], [0.0] * 5
    with pytest.raises(ValueError, match="BatchMean"):
        compiled(Echo(), "mse", [worst]).evaluate(x, y, batch_size=2, verbose=0)
    model = compiled(Echo(), "mse", [torchfit.metrics.BatchMean(worst)])
    assert model.evaluate(x, y, batch_size=2, verbose=0)[1] == (2 * 2 + 2 * 4 + 8) / 5


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), "sparse_categorical_crossentropy"])
@pytest.mark.parametrize("channels_first", [False, True])
def test_padded_tokens_count_nowhere(loss, channels_first):
    def hits(prediction, target):
        return (prediction.argmax(1 if channels_first else -1) == target).float()

    labels = torch.tensor([[0, 1, 2], [3, 2, 1]])
    logits = 30.0 * F.one_hot(labels, 4)
    labels[:, -1] = -100
    metrics = ["accuracy", "f1", hits, classification.MulticlassAccuracy(4, average="micro")]
    model = compiled(Echo(), loss, metrics)
    values = model.evaluate(logits.transpose(1, 2) if channels_first else logits, labels, verbose=0)
    assert values == pytest.approx([0, 1, 1, 1, 1], abs=1e-6)


def test_a_square_output_asks_for_its_class_axis():
    logits, labels = torch.randn(2, 3, 3), torch.tensor([[0, 1, 2], [2, 1, 1]])
    with pytest.raises(ValueError, match="axis="):
        compiled(Echo(), "sparse_categorical_crossentropy").evaluate(logits, labels, verbose=0)
    by_torch = compiled(Echo(), nn.CrossEntropyLoss()).evaluate(logits, labels, verbose=0)
    assert by_torch == pytest.approx(F.cross_entropy(logits, labels).item())
    last = torchfit.losses.SparseCategoricalCrossentropy(axis=-1)
    assert compiled(Echo(), last).evaluate(logits, labels, verbose=0) == pytest.approx(
        F.cross_entropy(logits.transpose(1, 2), labels).item()
    )


def test_macro_scores_skip_absent_classes():
    model = compiled(Echo(), "sparse_categorical_crossentropy", ["f1", "auc"])
    assert model.evaluate(torch.eye(3)[:2], [0, 1], verbose=0)[1:] == [1, 1]


def test_a_summed_loss_is_reported_per_row():
    model = compiled(Echo(), nn.MSELoss(reduction="sum"))
    assert model.evaluate([[1.0, 1.0], [2.0, 2.0], [0.0, 1.0]], np.zeros((3, 2)), 2, verbose=0) == 11 / 3


def test_a_metric_of_whole_vectors_leaves_padding_out():
    model = compiled(Echo(), "bce", ["cosine_similarity"])
    found = model.evaluate([[0.0, 0.0, 5.0], [1.0, 2.0, 3.0]], [[1.0, 0.0, -100.0], [-100.0] * 3], verbose=0)
    assert found[1] == pytest.approx(0.5**0.5)


def test_large_float64_targets_are_not_rounded():
    model = compiled(Echo(), "mae", ["mse"])
    if not has_float64(model.device):
        pytest.skip("needs float64")
    assert model.evaluate([2.0**25], np.array([2**25 + 0.5]), verbose=0) == [0.5, 0.25]


def test_a_collection_and_a_dict_of_metrics_keep_their_names():
    collection = torchmetrics.MetricCollection(
        {"right": classification.MulticlassAccuracy(2, average="micro")}
    )
    model = compiled(Echo(), nn.CrossEntropyLoss(), [collection, {"hit": "accuracy"}, "acc", "acc"])
    assert model.metrics_names == ["loss", "right", "hit", "acc", "acc_1"]
    assert model.evaluate(SKEWED, [0, 1], verbose=0)[1:] == [0.5] * 4


def test_targets_in_a_reused_buffer_are_scored_as_they_were():
    def batches():
        x, y = torch.zeros(1), torch.zeros(1)
        for value in (1.0, 2.0, 6.0):
            yield x, y.fill_(value)

    assert compiled(nn.Identity(), "mse", ["mae"]).evaluate(batches(), verbose=0)[1] == 3


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    rows=st.integers(20, 150),
    batch_size=st.integers(1, 160),
    task=st.sampled_from(["classes", "binary", "regression"]),
    eagerly=st.booleans(),
)
@example(seed=0, rows=150, batch_size=4, task="classes", eagerly=False)
@example(seed=0, rows=150, batch_size=4, task="binary", eagerly=False)
@example(seed=0, rows=150, batch_size=4, task="regression", eagerly=False)
def test_evaluate_equals_a_float64_calculation(seed, rows, batch_size, task, eagerly):
    rng = np.random.default_rng(seed)
    x = rng.normal(scale=3, size=(rows, 4) if task == "classes" else rows).astype(np.float32)
    wide = x.astype(np.float64)
    if task == "classes":
        y = rng.permutation(np.arange(rows) % 5 - 1)
        y[y < 0] = -100
        weight = rng.uniform(0.5, 3, 4).astype(np.float32)
        loss, metrics = nn.CrossEntropyLoss(torch.tensor(weight)), ["accuracy", "f1", "auc"]
        wide, labels = wide[y >= 0], y[y >= 0]
        expected = [
            np.average(-log_softmax(wide, 1)[np.arange(len(labels)), labels], weights=weight[labels]),
            sk.accuracy_score(labels, wide.argmax(1)),
            sk.f1_score(labels, wide.argmax(1), average="macro"),
            sk.roc_auc_score(labels, softmax(wide, 1), multi_class="ovr"),
        ]
    elif task == "binary":
        y = rng.permutation(np.arange(rows) % 2)
        loss, metrics = "binary_crossentropy", ["accuracy", "recall", "auc"]
        scores = [sk.accuracy_score(y, wide > 0), sk.recall_score(y, wide > 0), sk.roc_auc_score(y, wide)]
        expected = [sk.log_loss(y, expit(wide)), *scores]
    else:
        y = wide + rng.normal(size=rows)
        loss, metrics = "mae", ["rmse", "r2"]
        expected = [np.abs(y - wide).mean(), math.sqrt(((y - wide) ** 2).mean()), sk.r2_score(y, wide)]
    model = compiled(Echo(), loss, metrics, run_eagerly=eagerly)
    assert model.evaluate(x, y, batch_size, verbose=0) == pytest.approx(expected, rel=1e-5, abs=1e-7)
    is_long = rows >= 32 and math.ceil(rows / batch_size) >= 16
    paths = {"whole batches", "coalesced metrics", *["own batch size"] * is_long}
    assert used(model, "evaluate") == (set() if eagerly else paths)


@pytest.mark.parametrize(
    "head", [lambda x: (x.tanh() + 1) / 2, lambda x: torch.exp(-x.abs()), lambda x: x.clamp(0, 1)]
)
def test_an_output_built_to_lie_in_the_unit_interval_is_a_probability(head):
    x, y = torch.tensor([0.1, 0.9, 0.4]), [0, 1, 1]
    model = compiled(Headed(head), "binary_crossentropy")
    assert model.evaluate(x, y, verbose=0) == pytest.approx(sk.log_loss(y, head(x)))


def test_a_function_can_compute_with_boolean_labels():
    model = compiled(Echo(), loss=lambda prediction, target: prediction * (1 - target))
    assert model.evaluate([2.0, 6.0], [True, False], verbose=0) == 3
