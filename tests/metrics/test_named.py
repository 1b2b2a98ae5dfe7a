"""Named metrics against scikit-learn, and the metric classes inside and outside a Model."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from torchfit import metrics
from torchfit._base.contracts import ScoredOutput
from torchfit._base.labels import check_labels
from torchfit._base.output_format import OutputFormat, settle
from torchfit.metrics._base import AlignedRows
from torchfit.metrics._named import lookup

ROWS = 50
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def score(metric, output, target, weight=None, scale="logits", size=7):
    """Score in batches. Each one goes to a tally of its own, so that merging is tested too."""
    scorer = lookup(metric) if isinstance(metric, str) else metric
    output, target = torch.as_tensor(output), torch.as_tensor(target)
    format = settle(scorer.format.over(OutputFormat(scale=scale)), output, target)
    streamed, merged = scorer.start(format, CPU), scorer.start(format, CPU)
    for start in range(0, len(output), size):
        part, single = slice(start, start + size), scorer.start(format, CPU)
        batch = [None if t is None else t[part].clone() for t in (output, target, weight)]
        rows = AlignedRows(ScoredOutput(format, *batch, check_labels(format, batch[1])))
        streamed.add(rows)
        single.add(rows)
        merged.absorb(pickle.loads(pickle.dumps(single.state_dict())))
        for tensor in batch[: 2 if weight is None else 3]:
            tensor.zero_()  # a loader or a CUDA graph may reuse its buffers
    np.testing.assert_allclose(merged.result(), streamed.result(), rtol=1e-12)
    return streamed.result()


def task(kind):
    """Logits, their probabilities and target, then scikit-learn's labels, decisions and scores."""
    width = {"binary": 1, "two_classes": 2}.get(kind, 4)
    logits = torch.randn(ROWS, width, dtype=torch.float64)
    if kind in ("binary", "multi_label"):
        logits = logits.round(decimals=1)  # ties
        target, chances = (torch.randn_like(logits) + logits > 0.5).double(), logits.sigmoid()
        return (
            logits,
            chances,
            target,
            target.squeeze(1),
            (logits > 0).double().squeeze(1),
            chances.squeeze(1),
        )
    labels, chances = (logits + torch.randn_like(logits)).argmax(1), logits.softmax(1)
    target = torch.eye(width)[labels] if kind == "one_hot" else labels
    return logits, chances, target, labels, logits.argmax(1), chances[:, 1] if width == 2 else chances


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["binary", "two_classes", "sparse", "one_hot", "multi_label"])
def test_classification_equals_scikit_learn(kind, weighted):
    logits, chances, target, truth, guess, scores = task(kind)
    weight = torch.rand(ROWS, dtype=torch.float64) * (torch.arange(ROWS) % 9 > 0) if weighted else None
    truth, guess, scores, w = (
        truth.numpy(),
        guess.numpy(),
        scores.numpy(),
        weight.numpy() if weighted else None,
    )
    binary = kind in ("binary", "two_classes")
    expected = {"accuracy": np.average((truth == guess).reshape(ROWS, -1).mean(1), weights=w)}
    for suffix in ("", "_micro", "_macro", "_weighted"):
        average = suffix[1:] or ("binary" if binary else "macro")
        values = sk.precision_recall_fscore_support(truth, guess, average=average, sample_weight=w)
        expected |= {
            name + suffix: value for name, value in zip(("precision", "recall", "f1"), values, strict=False)
        }
        expected["auc" + suffix] = sk.roc_auc_score(
            truth, scores, average=suffix[1:] or "macro", multi_class="ovr", sample_weight=w
        )
    expected[metrics.AUC(curve="PR", multi_label=True)] = sk.average_precision_score(
        truth, scores, sample_weight=w
    )
    if kind in ("sparse", "one_hot"):
        top = metrics.SparseTopKCategoricalAccuracy if kind == "sparse" else metrics.TopKCategoricalAccuracy
        expected[top(k=2)] = sk.top_k_accuracy_score(truth, scores, k=2, sample_weight=w)
        expected[metrics.MeanIoU(4)] = sk.jaccard_score(truth, guess, average="macro", sample_weight=w)
    for output, scale in [
        (logits, "logits"),
        (chances, "probabilities"),
        (chances.log(), "log_probabilities"),
    ]:
        ours = {metric: score(metric, output, target, weight, scale, size=17) for metric in expected}
        assert ours == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1), (ROWS, 3)])
def test_regression_equals_scikit_learn_far_from_zero(shape, weighted):
    target = 1e7 + torch.randn(shape, dtype=torch.float64)
    output, weight = target + torch.randn(shape), torch.rand(ROWS).double() if weighted else None
    arguments = {
        "y_true": target.numpy(),
        "y_pred": output.numpy(),
        "sample_weight": weight.numpy() if weighted else None,
    }
    expected = {
        "mse": sk.mean_squared_error(**arguments),
        "rmse": sk.mean_squared_error(**arguments) ** 0.5,
        "mae": sk.mean_absolute_error(**arguments),
        "mape": 100 * sk.mean_absolute_percentage_error(**arguments),
        "r2": sk.r2_score(**arguments),
    }
    assert {name: score(name, output, target, weight) for name in expected} == pytest.approx(
        expected, rel=1e-7
    )


def test_r2_of_a_constant_target():
    target, weight = torch.full((20,), 0.1, dtype=torch.float64), torch.rand(20)
    assert score("r2", target, target, weight) == 1
    assert score("r2", target + 1, target, weight) == 0
    assert math.isnan(score("r2", [1.0], [2.0]))


def test_correlation_runs_across_samples_that_hold_one_value():
    output, target = torch.randn(ROWS, 1).double(), torch.randn(ROWS).double()
    (a, c), (_, b) = np.cov(output[:, 0].numpy(), target.numpy(), bias=True)
    gap = (output.mean() - target.mean()).item()
    assert score("pearson_correlation", output, target) == pytest.approx(c / math.sqrt(a * b))
    assert score("concordance_correlation", output, target) == pytest.approx(2 * c / (a + b + gap**2))


@pytest.mark.parametrize(
    ("metric", "output", "target", "expected"),
    [
        ("accuracy", [0.2, -2.0], [1, 0], 1),
        ("accuracy", [[1.0, 0.0]] * 4, [0, 0, 0, 1], 0.75),
        ("auc", [40.0, 50.0], [0, 1], 1),
        ("auc", [[0.0, 800.0], [0.0, 900.0]], [0, 1], 1),
        ("auc", [[0.0, 1.0], [5.0, 6.0]], [0, 1], 0.5),
        ("auc", [[9.0, 0, 0], [0, 9.0, 0]], [0, 1], 1),
        ("f1", [[9.0, 0, 0], [0, 9.0, 0]], [0, 1], 1),
        ("f1_macro", [1.0, 1.0], [1, 1], 1),
        ("precision", [[9.0, 0, 0], [9.0, 0, 0]], [0, 1], 0.5),
        ("precision_weighted", [[9.0, 0, 0]], [1], 0),
        ("precision", [-1.0, -1.0], [0, 1], math.nan),
        ("auc", [1.0, 2.0], [1, 1], math.nan),
        ("auc", [1.0, math.nan], [0, 1], math.nan),
        (metrics.Precision(), [-1.0, -1.0], [0, 1], 0),
        (metrics.Precision(), [[0.0, 1], [0, 1], [1, 0]], [1, 0, 0], 0.5),
        (metrics.Precision(thresholds=0), [-1.0, 1.0], [0, 1], 1),
        (metrics.Recall(thresholds=[0.6, 0.8]), [1.0, 2.0], [1, 1], [1, 0.5]),
        (metrics.F1Score(), [-1.0, 1.0], [0, 1], 1),
        (metrics.Accuracy(), [[0.1, 0.7]], [1], 1),
        (metrics.MeanIoU(2), [-1.0, 1.0, 1.0], [0, 0, 1], 0.5),
        (metrics.SparseTopKCategoricalAccuracy(2), [[0.0] * 4] * 4, [0, 1, 2, 3], 0.5),
    ],
)
def test_worked_examples(metric, output, target, expected):
    np.testing.assert_allclose(score(metric, output, target, size=1), expected)


@pytest.mark.parametrize(
    "metric", ["accuracy", "f1", "auc", "auc_micro", "recall_weighted", "true_negatives"]
)
@pytest.mark.parametrize("layout", ["last", "first", "binary"])
def test_padding_counts_nowhere(metric, layout):
    output = torch.randn(20, 5, 1 if layout == "binary" else 3)
    target, weight, kept = (
        torch.randint(2 if layout == "binary" else 3, (20, 5)),
        torch.rand(20, 5),
        torch.rand(20, 5) > 0.3,
    )
    kept[:7] = False
    expected = score(metric, output[kept], target[kept], weight[kept])
    output = output.movedim(-1, 1) if layout == "first" else output
    assert score(metric, output, target.where(kept, -100), weight) == pytest.approx(expected)


def test_the_pixels_of_a_mask_are_one_label():
    output, target = torch.randn(9, 1, 4, 4), torch.randint(2, (9, 4, 4))
    assert score("f1", output, target) == pytest.approx(sk.f1_score(target.flatten(), output.flatten() > 0))


def test_names_stay_as_typed_and_declare_a_direction():
    for direction, names in {
        "max": "acc ACC AUC F1Score f1_score r2 binary_iou",
        "min": "rmse MSE hinge false_positives",
    }.items():
        assert {name: (lookup(name).name, lookup(name).direction) for name in names.split()} == {
            name: (name, direction) for name in names.split()
        }


@pytest.mark.parametrize(
    "make", [metrics.Mean, metrics.Sum, metrics.AUC, metrics.F1Score, metrics.R2Score, metrics.Hinge]
)
def test_state_survives_pickle_deepcopy_and_state_dict(make):
    first, second = ([0.0, 1.0, 1.0], [0.6, 0.4, 0.9]), ([1.0, 0.0], [0.7, 0.1])
    metric, loaded = make(), make()
    metric.update_state(*first)
    loaded.load_state_dict(metric.state_dict())
    expected = make()(first[0] + second[0], first[1] + second[1]).item()
    for twin in (loaded, pickle.loads(pickle.dumps(metric)), copy.deepcopy(metric), metric):
        assert twin(*second).item() == pytest.approx(expected)


def test_own_state_holds_no_graph():
    value = torch.ones(2, requires_grad=True)
    assert not metrics.Mean()(value).requires_grad
    assert not metrics.MeanSquaredError()(torch.zeros(2), value).requires_grad


def test_a_subclass_keeps_its_own_update_state():
    class Shifted(metrics.MeanAbsoluteError):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, y_pred + 10, sample_weight)

    assert score(Shifted(), [1.0, 3.0], [0.0, 0.0]) == 12


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lookup("acuracy"), ValueError, "Did you mean 'accuracy'"),
        (lambda: lookup("mean_iou"), ValueError, r"MeanIoU\(num_classes=...\)"),
        (
            lambda: metrics.Precision(thresholds=[0.5, 2]),
            ValueError,
            "`thresholds` must be numbers from 0 to 1",
        ),
        (lambda: metrics.F1Score(average="mean"), ValueError, "`average` must be one of"),
        (lambda: metrics.PrecisionAtRecall(), TypeError, "recall"),
        (lambda: metrics.Precision()([1], [3.0]), ValueError, "apply sigmoid or softmax"),
        (lambda: metrics.MeanIoU(2)([0, 1], [0.2, 0.9]), ValueError, "BinaryIoU"),
        (lambda: score(metrics.MeanIoU(3), [[0.0, 1.0]], [1]), ValueError, "`num_classes`"),
        (lambda: score(metrics.IoU(2, [2]), [[0.0, 1.0]], [1]), ValueError, "`target_class_ids`"),
        (lambda: score(metrics.Recall(class_id=2), [[0.0, 1.0]], [1]), ValueError, "`class_id`"),
        (lambda: score(metrics.Mean(), [1.0], [1.0]), TypeError, "custom step"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
