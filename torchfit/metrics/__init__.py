"""Keras's metrics, with Keras's names and arguments."""

from __future__ import annotations

from typing import Any

from torchfit import losses
from torchfit.losses._arguments import REQUIRED
from torchfit.metrics import _counts, _curves, _sums
from torchfit.metrics._functions import BatchMean
from torchfit.metrics._keras import (
    EqualityMetric,
    Mean,
    MeanMetricWrapper,
    Metric,
    OverlapMetric,
    Sum,
    TallyMetric,
)
from torchfit.metrics._named import CLASSES, built_in


def _loss(
    loss: Any, arguments: dict[str, Any] | None = None, *names: str, title: str = ""
) -> type[TallyMetric]:
    formula, title = loss.formula, title or loss.__name__
    traits = {"loss": loss, "scaled": formula.scaled, "margins": formula.signed}
    return built_in(title, _sums.LossAverage, formula.encoding, "min", arguments, names, **traits)


def _of_classes(
    title: str, tally: type, arguments: Any, direction: Any = "max", **traits: Any
) -> type[TallyMetric]:
    return built_in(title, tally, "classes", direction, arguments, scaled=True, **traits)


def _pooled(title: str, score: Any, direction: Any = "max", **arguments: Any) -> type[TallyMetric]:
    return _of_classes(title, _counts.Pooled, {"thresholds": None, **arguments}, direction, score=score)


def _best_at(wanted: str, held: str) -> type[TallyMetric]:
    arguments = {held: REQUIRED, "num_thresholds": None, "class_id": None}
    return _of_classes(f"{wanted.title()}At{held.title()}", _curves.BestAt, arguments, rates=(wanted, held))


def _overlap(title: str, one_hot: bool = False, **ids: Any) -> type[TallyMetric]:
    sparse = {"sparse_y_pred": False} if one_hot else {"sparse_y_true": True, "sparse_y_pred": True}
    arguments = {"num_classes": REQUIRED, **ids, **_NAMED, "ignore_class": None, **sparse, "axis": None}
    encoding: Any = "one_hot" if one_hot else "classes"
    return built_in(title, _counts.Overlap, encoding, "max", arguments, base=OverlapMetric)


_NAMED: dict[str, Any] = {"name": None, "dtype": None}  # where Keras puts these two first
_ENTROPY = {**_NAMED, "from_logits": None, "label_smoothing": 0.0}

Accuracy = built_in("Accuracy", _counts.Hits, "classes", "max", names=("acc",), base=EqualityMetric)
BinaryAccuracy = built_in(
    "BinaryAccuracy", _counts.Hits, "binary", "max", {**_NAMED, "threshold": 0.5}, scaled=True
)
CategoricalAccuracy = built_in("CategoricalAccuracy", _counts.Hits, "one_hot", "max")
SparseCategoricalAccuracy = built_in("SparseCategoricalAccuracy", _counts.Hits, "sparse", "max")
TopKCategoricalAccuracy = built_in("TopKCategoricalAccuracy", _counts.TopHits, "one_hot", "max", {"k": 5})
SparseTopKCategoricalAccuracy = built_in(
    "SparseTopKCategoricalAccuracy", _counts.TopHits, "sparse", "max", {"k": 5}
)

Precision = _pooled("Precision", _counts.precision, top_k=None, class_id=None)
Recall = _pooled("Recall", _counts.recall, top_k=None, class_id=None)
TruePositives = _pooled("TruePositives", _counts.true_positives)
TrueNegatives = _pooled("TrueNegatives", _counts.true_negatives)
FalsePositives = _pooled("FalsePositives", _counts.false_positives, "min")
FalseNegatives = _pooled("FalseNegatives", _counts.false_negatives, "min")

_F1 = {"average": None, "threshold": None}
_F_BETA = {"average": None, "beta": 1.0, "threshold": None, "name": "fbeta_score"}
F1Score = _of_classes("F1Score", _counts.ClassScores, _F1, score=_counts.f_score, beta=1.0)
FBetaScore = _of_classes("FBetaScore", _counts.ClassScores, _F_BETA, score=_counts.f_score)

_AREA = {"num_thresholds": None, "curve": "ROC", "summation_method": None, **_NAMED, "thresholds": None}
_LABELS = {"multi_label": False, "num_labels": None, "label_weights": None}
AUC = built_in("AUC", _curves.Area, "classes", "max", {**_AREA, **_LABELS, "from_logits": None})
PrecisionAtRecall = _best_at("precision", "recall")
RecallAtPrecision = _best_at("recall", "precision")
SensitivityAtSpecificity = _best_at("sensitivity", "specificity")
SpecificityAtSensitivity = _best_at("specificity", "sensitivity")

IoU = _overlap("IoU", target_class_ids=REQUIRED)
MeanIoU = _overlap("MeanIoU")
OneHotIoU = _overlap("OneHotIoU", True, target_class_ids=REQUIRED)
OneHotMeanIoU = _overlap("OneHotMeanIoU", True)
BinaryIoU = built_in(
    "BinaryIoU", _counts.Overlap, "binary", "max", {"target_class_ids": (0, 1), "threshold": 0.5}, scaled=True
)

MeanSquaredError = _loss(losses.MeanSquaredError, None, "mse")
MeanAbsoluteError = _loss(losses.MeanAbsoluteError, None, "mae")
MeanAbsolutePercentageError = _loss(losses.MeanAbsolutePercentageError, None, "mape")
MeanSquaredLogarithmicError = _loss(losses.MeanSquaredLogarithmicError, None, "msle")
LogCoshError = _loss(losses.LogCosh, {"name": "logcosh"}, "log_cosh_error", title="LogCoshError")
Poisson = _loss(losses.Poisson)
Hinge = _loss(losses.Hinge)
SquaredHinge = _loss(losses.SquaredHinge)
CategoricalHinge = _loss(losses.CategoricalHinge)
KLDivergence = _loss(losses.KLDivergence, None, "kld")
BinaryCrossentropy = _loss(losses.BinaryCrossentropy, _ENTROPY, "bce")
CategoricalCrossentropy = _loss(losses.CategoricalCrossentropy, {**_ENTROPY, "axis": None})
SparseCategoricalCrossentropy = _loss(
    losses.SparseCategoricalCrossentropy, {**_NAMED, "from_logits": None, "ignore_class": None, "axis": None}
)

RootMeanSquaredError = built_in(
    "RootMeanSquaredError", _sums.RootAverage, "values", "min", names=("rmse",), loss=losses.MeanSquaredError
)
_ALONG = {**_NAMED, "axis": -1}
CosineSimilarity = built_in(
    "CosineSimilarity", _sums.NegatedAverage, "values", "max", _ALONG, loss=losses.CosineSimilarity
)
PearsonCorrelation = built_in("PearsonCorrelation", _sums.Pearson, "values", "max", _ALONG)
ConcordanceCorrelation = built_in("ConcordanceCorrelation", _sums.Concordance, "values", "max", _ALONG)
_R2 = {"class_aggregation": "uniform_average", "num_regressors": 0}
R2Score = built_in("R2Score", _sums.R2, "values", "max", _R2, ("r2",))

__all__ = ["BatchMean", "Mean", "MeanMetricWrapper", "Metric", "Sum"]
__all__ += dict.fromkeys(kind.__name__ for kind in CLASSES.values())
