"""Each kind of metric is given what it can read, through a Model."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torch import nn
from torchmetrics.segmentation import DiceScore
from torchmetrics.text import Perplexity
from torchmetrics.wrappers import LambdaInputTransformer

import torchfit
from tests.model.kit import Echo, compiled, mlp, same_bits, snapshot, table

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(40, 3)).astype(np.float32)
LABELS = (LOGITS + RNG.normal(size=(40, 3))).argmax(1)
FLAGS = (LOGITS + RNG.normal(size=(40, 3)) > 0).astype(np.float32)
WEIGHTS = RNG.uniform(0.5, 2, 40)


def scores(loss, metrics, x, y, head=(), weights=None, **settings):
    argument = "metrics" if weights is None else "weighted_metrics"
    model = compiled(nn.Sequential(Echo(), *head), loss=loss, **{argument: metrics}, **settings)
    return model.evaluate(x, y, batch_size=7, sample_weight=weights, verbose=0)[1:]


@pytest.mark.parametrize("head", [(), (nn.Sigmoid(),)])
def test_errors_of_a_binary_classifier_are_those_of_its_probabilities(head):
    chances = expit(LOGITS.astype(float))
    expected = [
        sk.mean_squared_error(FLAGS, chances),
        np.abs(FLAGS - chances).mean(),
        sk.r2_score(FLAGS, chances),
    ]
    assert scores("bce", ["mse", "mae", "r2"], LOGITS, FLAGS, head) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("head", [(), (nn.Softmax(1),), (nn.LogSoftmax(1),)])
def test_elementwise_metrics_of_a_softmax_classifier_read_its_probabilities(head):
    chances, truth = softmax(LOGITS.astype(float), 1), np.eye(3)[LABELS]
    expected = [((chances - truth) ** 2).mean(), ((chances > 0.5) == truth).mean()]
    ours = scores("categorical_crossentropy", ["mse", "binary_accuracy"], LOGITS, truth, head)
    assert ours == pytest.approx(expected, rel=1e-5)


def test_padded_labels_add_to_no_error():
    x, y = [0.0, 5.0, 0.0], [1.0, -100.0, 0.0]
    assert scores("bce", ["mae", "rmse"], x, y) == [0.5, 0.5]
    assert scores("bce", ["mae"], x, y, weights=[1.0, 2.0, 3.0]) == [0.5]


def test_a_hinge_and_a_torchmetrics_regression_read_the_output_as_it_is():
    assert scores("bce", ["hinge", torchmetrics.MeanAbsoluteError()], [3.0, 2.0], [1.0, 0.0]) == [1.5, 2]


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("kind", ["binary", "two classes", "sparse", "one-hot", "multi-label"])
def test_bare_scikit_learn_scores(kind, weights):
    wide = LOGITS.astype(float)
    loss, x, y, truth, guess, chances = {
        "binary": ("bce", LOGITS[:, :1], FLAGS[:, 0], FLAGS[:, 0], wide[:, 0] > 0, expit(wide[:, 0])),
        "two classes": (
            "ce",
            LOGITS[:, :2],
            LABELS % 2,
            LABELS % 2,
            wide[:, :2].argmax(1),
            softmax(wide[:, :2], 1)[:, 1],
        ),
        "sparse": ("ce", LOGITS, LABELS, LABELS, wide.argmax(1), softmax(wide, 1)),
        "one-hot": ("ce", LOGITS, np.eye(3)[LABELS], LABELS, wide.argmax(1), softmax(wide, 1)),
        "multi-label": ("bce", LOGITS, FLAGS, FLAGS, wide > 0, expit(wide)),
    }[kind]
    f1 = sk.f1_score if chances.ndim == 1 else partial(sk.f1_score, average="macro")
    auc = partial(sk.roc_auc_score, multi_class="ovr") if kind in ("sparse", "one-hot") else sk.roc_auc_score
    given = {sk.accuracy_score: guess, f1: guess, auc: chances, sk.average_precision_score: chances}
    if kind != "multi-label":
        given |= {sk.cohen_kappa_score: guess, sk.log_loss: chances}
    expected = [score(truth, argument, sample_weight=weights) for score, argument in given.items()]
    assert scores(loss, list(given), x, y, weights=weights) == pytest.approx(expected, rel=1e-6)


def test_a_scikit_learn_score_skips_padding_ranks_large_logits_and_has_a_direction():
    assert scores("bce", [sk.roc_auc_score, sk.accuracy_score], [40.0, 50.0, 0.0], [0, 1, -100]) == [1, 0.5]
    model = compiled(Echo(), "bce", [sk.f1_score])
    stop = torchfit.callbacks.EarlyStopping("f1_score")
    assert model.fit([1.0, -1.0], [1, 0], epochs=5, callbacks=[stop], verbose=0).history["f1_score"] == [1, 1]


@pytest.mark.parametrize("batch_size", [3, 32])
@pytest.mark.parametrize(
    ("metric", "error", "message"),
    [
        (sk.f1_score, ValueError, r'partial\(f1_score, average="macro"\)'),
        (sk.roc_auc_score, ValueError, r'partial\(roc_auc_score, multi_class="ovr"\)'),
        (lambda y_true, y_pred: sk.f1_score(y_true, y_pred), ValueError, r"y_pred.argmax\(-1\)"),
        (lambda y_true, y_pred: None, TypeError, "must return numbers"),
    ],
)
def test_a_function_that_cannot_work_is_refused_before_the_first_update(metric, error, message, batch_size):
    model, (x, y) = compiled(mlp(), "ce", [metric]), table()
    before, y[:3] = snapshot(model.module), 0
    with pytest.raises(error, match=message):
        model.fit(x, y, batch_size, shuffle=False, verbose=0)
    assert same_bits(before, snapshot(model.module))


def test_one_value_per_class_is_not_taken_for_one_per_row():
    def recalls(y_true, y_pred):
        return sk.recall_score(y_true, y_pred > 0, average=None, labels=[0, 1], zero_division=0)

    model = compiled(Echo(), "bce", [recalls])
    assert model.evaluate([1.0, 1.0, -1.0, 1.0], [1, 1, 0, 0], 2, verbose=0)[1].tolist() == [0.5, 1]


def test_a_function_may_return_bfloat16():
    assert scores("mse", [lambda p, t: (p - t).max().bfloat16()], [1.0, 3.0], [0.0, 0.0]) == [3]


@pytest.mark.parametrize("head", [(), (nn.Softmax(-1),)])
def test_perplexity_skips_padding_after_either_head(head):
    logits, labels = (
        torch.tensor(RNG.normal(size=(9, 4, 120))).float(),
        torch.tensor(RNG.integers(120, size=(9, 4))),
    )
    labels[:, -1] = -100
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten()).exp().item()
    ours = scores("ce", [Perplexity(), Perplexity(ignore_index=-100)], logits, labels, head)
    assert ours == pytest.approx([expected] * 2, rel=1e-5)


def test_a_segmentation_metric_gets_the_decisions_of_a_lone_mask():
    logits, mask = torch.tensor([[[[2.0, 2.0], [-2.0, -2.0]]]]), torch.tensor([[[[1.0, 0.0], [1.0, 0.0]]]])
    assert scores("bce", [DiceScore(1, average="macro")], logits, mask) == [0.5]


def test_a_transformer_of_the_users_gets_the_raw_output():
    metric = LambdaInputTransformer(torchmetrics.Accuracy("binary"), transform_pred=torch.sigmoid)
    assert scores("bce", [metric], [2.0, -2.0], [1, 0]) == [1]


def test_a_torchmetrics_mean_is_refused():
    with pytest.raises(TypeError, match="MeanMetric adds up"):
        compiled(Echo(), "mse", [torchmetrics.MeanMetric()])
