"""Every metric beside real Keras."""

import inspect

import numpy as np
import pytest
import torch

import torchfit
from torchfit import metrics

keras = pytest.importorskip("keras")

ROWS, CLASSES = 60, 6


def make(kind):
    torch.manual_seed(0)
    shape = (ROWS, 1 if kind == "binary" else CLASSES)
    scores, labels = torch.randn(shape), torch.randint(CLASSES, (ROWS,))
    # One score to each of Keras's 200 bins, so that its binned curves are exact.
    grid = (torch.randint(199, shape) + 0.5) / 199
    return {
        "values": lambda: (scores + torch.randn(shape), scores),
        "positive": lambda: (torch.rand(shape) * 3, scores.exp()),
        "signs": lambda: ((torch.rand(shape) > 0.5).float(), scores),
        "binary": lambda: ((torch.rand(shape) < grid).float(), grid),
        "multi_label": lambda: ((torch.rand(shape) < grid).float(), grid),
        "one_hot": lambda: (torch.eye(CLASSES)[labels], (2 * scores).softmax(-1)),
        "soft": lambda: (torch.randn(shape).softmax(-1), scores.softmax(-1)),
        "sparse": lambda: (labels, scores.softmax(-1)),
        "labels": lambda: (labels, scores.argmax(-1)),
    }[kind]()


COUNTS = ["Precision", "Recall", "TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"]
REGRESSION = """MeanSquaredError MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredLogarithmicError
    RootMeanSquaredError LogCoshError CosineSimilarity R2Score PearsonCorrelation ConcordanceCorrelation"""
CASES = [
    *[(name, "values", {}) for name in REGRESSION.split()],
    ("R2Score", "values", {"class_aggregation": None}),
    ("R2Score", "values", {"class_aggregation": "variance_weighted_average", "num_regressors": 3}),
    ("Poisson", "positive", {}),
    ("Hinge", "signs", {}),
    ("SquaredHinge", "signs", {}),
    ("CategoricalHinge", "one_hot", {}),
    ("KLDivergence", "soft", {}),
    ("BinaryCrossentropy", "multi_label", {"label_smoothing": 0.1}),
    ("BinaryCrossentropy", "signs", {"from_logits": True}),
    ("CategoricalCrossentropy", "soft", {"label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "sparse", {"from_logits": True}),
    ("Accuracy", "labels", {}),
    ("BinaryAccuracy", "multi_label", {"threshold": 0.3}),
    ("BinaryAccuracy", "signs", {"threshold": 0.0}),
    ("CategoricalAccuracy", "one_hot", {}),
    ("SparseCategoricalAccuracy", "sparse", {}),
    ("TopKCategoricalAccuracy", "one_hot", {"k": 2}),
    ("SparseTopKCategoricalAccuracy", "sparse", {"k": 3}),
    *[(name, kind, {}) for name in COUNTS for kind in ("binary", "multi_label", "one_hot")],
    *[(name, "binary", {"thresholds": [0.0, 0.2, 0.7, 1.0]}) for name in COUNTS],
    *[(name, "one_hot", {"top_k": 2}) for name in COUNTS[:2]],
    *[(name, "one_hot", {"class_id": 2, "top_k": 2, "thresholds": 0.3}) for name in COUNTS[:2]],
    *[("F1Score", "one_hot", {"average": average}) for average in (None, "micro", "macro", "weighted")],
    ("F1Score", "binary", {"threshold": 0.5, "average": "macro"}),
    ("FBetaScore", "multi_label", {"beta": 2.0, "threshold": 0.4, "average": "weighted"}),
    ("AUC", "binary", {}),
    ("AUC", "multi_label", {}),
    ("AUC", "multi_label", {"multi_label": True}),
    ("AUC", "multi_label", {"multi_label": True, "label_weights": [1, 2, 3, 4, 5, 6]}),
    ("AUC", "multi_label", {"label_weights": [1, 2, 3, 4, 5, 6]}),
    ("PrecisionAtRecall", "binary", {"recall": 0.63}),
    ("RecallAtPrecision", "binary", {"precision": 0.77}),
    ("SensitivityAtSpecificity", "multi_label", {"specificity": 0.71}),
    ("SpecificityAtSensitivity", "multi_label", {"sensitivity": 0.71, "class_id": 1}),
    ("IoU", "labels", {"num_classes": CLASSES, "target_class_ids": [0, 2]}),
    ("MeanIoU", "labels", {"num_classes": CLASSES, "ignore_class": 1}),
    ("MeanIoU", "sparse", {"num_classes": CLASSES, "sparse_y_pred": False}),
    ("OneHotIoU", "one_hot", {"num_classes": CLASSES, "target_class_ids": [1, 3]}),
    ("OneHotMeanIoU", "one_hot", {"num_classes": CLASSES, "ignore_class": 0}),
    ("BinaryIoU", "binary", {"threshold": 0.3}),
    ("MeanMetricWrapper", "values", {"fn": lambda y_true, y_pred: (y_true - y_pred) ** 4}),
]
IDS = [f"{name}-{kind}{list(arguments) or ''}" for name, kind, arguments in CASES]


def weights(weighted):
    return torch.randint(1, 4, (ROWS,)).float() if weighted else None  # Keras's IoU rounds fractions down


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, keras.ops.convert_to_numpy(theirs), rtol=1e-5, atol=1e-6)


def test_every_keras_metric_is_offered_and_compared():
    theirs = {name for name, value in vars(keras.metrics).items() if inspect.isclass(value)}
    assert theirs - {"Metric", "Mean", "Sum"} <= {name for name, _, _ in CASES}


@pytest.mark.parametrize(("name", "arguments"), {name: arguments for name, _, arguments in CASES}.items())
def test_arguments_and_names_are_those_of_keras(name, arguments):
    ours, theirs = getattr(metrics, name), getattr(keras.metrics, name)
    expected = [
        argument for argument in inspect.signature(theirs).parameters if argument != "from_sorted_ids"
    ]
    assert list(inspect.signature(ours).parameters) == expected
    assert theirs(**arguments).name.rstrip("_0123456789") == ours(**arguments).name


@pytest.mark.filterwarnings("ignore:You are passing weight as")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "kind", "arguments"), CASES, ids=IDS)
def test_streamed_on_its_own(name, kind, arguments, weighted):
    (target, output), weight = make(kind), weights(weighted)
    ours, theirs = getattr(metrics, name)(**arguments), getattr(keras.metrics, name)(**arguments)
    for part in (slice(0, 7), slice(7, 8), slice(8, None)):
        ours.update_state(target[part], output[part], None if weight is None else weight[part])
    by_element = weighted and (name in (*COUNTS, "AUC") or "At" in name)
    assert_close(ours.result(), theirs(target, output, weight[:, None] if by_element else weight))
    ours.reset_state()
    assert ours.result() == 0


@pytest.mark.parametrize("name", ["Mean", "Sum"])
def test_trackers(name):
    ours, theirs = getattr(metrics, name)(), getattr(keras.metrics, name)()
    for arguments in [(2.0,), ([1.0, 5.0],), ([1.0, 3.0], [0.5, 2.0]), (4.0, 3.0)]:
        assert_close(ours(*arguments), theirs(*arguments))


NAMES = {
    "values": "mse MSE mean_squared_error mae MAE mean_absolute_error mape mean_absolute_percentage_error "
    "mean_squared_logarithmic_error log_cosh_error root_mean_squared_error RootMeanSquaredError r2_score "
    "msle cosine_similarity pearson_correlation concordance_correlation",
    "positive": "poisson",
    "signs": "hinge squared_hinge",
    "binary": "binary_accuracy precision Precision recall true_positives true_negatives false_positives "
    "false_negatives auc AUC binary_crossentropy bce binary_io_u",
    "one_hot": "categorical_accuracy top_k_categorical_accuracy categorical_crossentropy categorical_hinge "
    "kl_divergence f_beta_score",
    "sparse": "sparse_categorical_accuracy sparse_top_k_categorical_accuracy sparse_categorical_crossentropy",
}
LOSSES = {"binary": "bce", "one_hot": "categorical_crossentropy", "sparse": "sparse_categorical_crossentropy"}


@pytest.mark.filterwarnings("ignore:You are passing weight as")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", NAMES)
def test_evaluate_by_name(kind, weighted):
    (target, output), weight, names = make(kind), weights(weighted), NAMES[kind].split()
    module, x = torch.nn.Identity(), output
    if kind in LOSSES:
        module, x = (
            (torch.nn.Sigmoid(), output.logit()) if kind == "binary" else (torch.nn.Softmax(-1), output.log())
        )
    model = torchfit.Model(module, device="cpu")
    model.compile(loss=LOSSES.get(kind, "mse"), weighted_metrics=names)
    logs = model.evaluate(x, target, sample_weight=weight, batch_size=7, verbose=0, return_dict=True)
    for name in names:
        theirs = keras.metrics.get(name)
        theirs = keras.metrics.MeanMetricWrapper(theirs) if inspect.isfunction(theirs) else theirs
        assert_close(logs[name], theirs(target, output, weight))
