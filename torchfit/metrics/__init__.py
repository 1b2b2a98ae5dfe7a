"""Keras's metrics, with Keras's names and arguments."""

# Any kind of metric becomes a `Scorer`, which starts a `Tally` for each pass. The `Tracker` feeds those.
#
#   __init__.py, _named.py            the table of built-in metrics, and finding one by name
#   _base.py                          `Scorer`, `Tally`, and the rows that they read
#   _sums.py, _counts.py, _curves.py  the built-in tallies: means, counted decisions and ranked scores
#   _keras.py                         `Metric` and the other classes with Keras's interface
#   _adapters.py                      the scorer for each entry of `metrics`; torchmetrics and scikit-learn
#   _torchmetrics_names.py            torchmetrics' classes by name
#   _functions.py, _keras_style.py    the user's functions, and objects with `update_state`
#   _tracker.py                       the losses and metrics of one pass

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchfit import losses
from torchfit._base.contracts import Direction
from torchfit._base.output_format import Encoding
from torchfit.losses._arguments import REQUIRED
from torchfit.losses._keras import FormulaLoss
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
    loss: type[FormulaLoss], arguments: dict[str, Any] | None = None, *names: str, title: str = "", **own: Any
) -> type[TallyMetric]:
    formula = loss.formula
    traits = {"direction": "min", "scaled": formula.scaled, "margins": formula.signed, "loss": loss, **own}
    title = title or loss.__name__
    return built_in(title, _sums.LossAverage, formula.encoding, arguments=arguments, names=names, **traits)


def _pooled(
    title: str, score: Callable[[Tensor], Tensor], direction: Direction = "max", **arguments: Any
) -> type[TallyMetric]:
    arguments = {"thresholds": None, **arguments}
    return built_in(
        title, _counts.Pooled, "classes", direction, arguments, scaled=True, score=staticmethod(score)
    )


def _best_at(wanted: str, held: str) -> type[TallyMetric]:
    title = f"{wanted.title()}At{held.title()}"
    arguments = {held: REQUIRED, "num_thresholds": None, "class_id": None}
    return built_in(title, _curves.BestAt, "classes", "max", arguments, scaled=True, rates=(wanted, held))


def _overlap(title: str, one_hot: bool = False, **ids: Any) -> type[TallyMetric]:
    sparse = {"sparse_y_pred": False} if one_hot else {"sparse_y_true": True, "sparse_y_pred": True}
    arguments = {"num_classes": REQUIRED, **ids, **_NAMED, "ignore_class": None, **sparse, "axis": None}
    encoding: Encoding = "one_hot" if one_hot else "classes"
    return built_in(title, _counts.Overlap, encoding, "max", arguments, base=OverlapMetric)


_NAMED: dict[str, Any] = {"name": None, "dtype": None}  # for the classes whose first arguments these are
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

Precision = _pooled("Precision", _counts.F_SCORES["precision"], top_k=None, class_id=None)
Recall = _pooled("Recall", _counts.F_SCORES["recall"], top_k=None, class_id=None)
TruePositives = _pooled("TruePositives", _counts.true_positives)
TrueNegatives = _pooled("TrueNegatives", _counts.true_negatives)
FalsePositives = _pooled("FalsePositives", _counts.false_positives, "min")
FalseNegatives = _pooled("FalseNegatives", _counts.false_negatives, "min")

_F1 = {"average": None, "threshold": None}
_F_BETA = {"average": None, "beta": 1.0, "threshold": None, "name": "fbeta_score"}
_BY_BETA: dict[str, Any] = {"scaled": True, "score": property(lambda self: _counts.FScore(1, self.beta**2))}
F1Score = built_in("F1Score", _counts.ClassScores, "classes", "max", _F1, beta=1.0, **_BY_BETA)
FBetaScore = built_in("FBetaScore", _counts.ClassScores, "classes", "max", _F_BETA, **_BY_BETA)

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
_TOKENS = {**_NAMED, "from_logits": None, "ignore_class": None, "axis": None}
Perplexity = built_in(
    "Perplexity",
    _sums.ExpAverage,
    "sparse",
    "min",
    _TOKENS,
    loss=losses.SparseCategoricalCrossentropy,
    then="exp",
)

RootMeanSquaredError = _loss(losses.MeanSquaredError, None, "rmse", title="RootMeanSquaredError", then="root")
_ALONG = {**_NAMED, "axis": -1}
CosineSimilarity = _loss(losses.CosineSimilarity, _ALONG, direction="max", then="negate")
PearsonCorrelation = built_in("PearsonCorrelation", _sums.Pearson, "values", "max", _ALONG)
ConcordanceCorrelation = built_in("ConcordanceCorrelation", _sums.Concordance, "values", "max", _ALONG)
_R2 = {"class_aggregation": "uniform_average", "num_regressors": 0}
R2Score = built_in("R2Score", _sums.R2, "values", "max", _R2, ("r2",))

__all__ = ["BatchMean", "Mean", "MeanMetricWrapper", "Metric", "Sum"]
__all__ += dict.fromkeys(kind.__name__ for kind in CLASSES.values())
