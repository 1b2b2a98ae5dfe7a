"""The scorer for each entry of `metrics`, and the scorers that adapt torchmetrics and scikit-learn.

Neither library knows whether an output holds logits. So each of their metrics is handed what it asks for:
probabilities, predicted classes, or the output as it is.
"""

from __future__ import annotations

import copy
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchfit._base.contracts import Direction
from torchfit._base.devices import HOST, send, too_wide_for, widest_float
from torchfit._base.output_format import PADDING, OutputFormat, align_for_function, probabilities
from torchfit._base.tree import map_tensors
from torchfit.losses._function import name_of
from torchfit.metrics._base import AlignedRows, ObjectTally, Scorer, Tally
from torchfit.metrics._counts import predicted_classes, true_classes
from torchfit.metrics._curves import KeptScores
from torchfit.metrics._functions import FunctionScorer
from torchfit.metrics._keras_style import KerasStyleScorer, is_keras_style

_RANKINGS = ("roc_auc_score", "average_precision_score")


def as_scorers(metric: Any, lookup: Callable[[str], Scorer]) -> list[Scorer]:
    """The scorers for one entry of `metrics`; a collection gives several."""
    if isinstance(metric, str):
        return [lookup(metric)]
    if isinstance(metric, type):
        metric = metric()
    if isinstance(metric, Scorer):
        return [metric]
    # torchmetrics is slow to import, and if the user has not imported it, this is none of its objects.
    if torchmetrics := sys.modules.get("torchmetrics"):
        if isinstance(metric, torchmetrics.MetricCollection):
            return [TorchmetricsScorer(member, name) for name, member in metric.items()]
        if isinstance(metric, torchmetrics.Metric):
            return [TorchmetricsScorer(metric, name_of(metric))]
    if is_keras_style(metric):
        return [KerasStyleScorer(metric)]
    if _is_sklearn_classification(metric):
        return [SklearnScorer(metric)]
    if callable(metric):
        return [FunctionScorer(metric, name_of(metric))]
    raise TypeError(
        f"A metric must be a name, a metric object or a function, but `metrics` holds {metric!r}."
    )


class TorchmetricsScorer(Scorer):
    """Feeds classification metrics probabilities, so that they never guess per batch whether to squash."""

    def __init__(self, metric: Any, name: str) -> None:
        self.metric, self.name = metric, name
        directions: dict[Any, Direction] = {True: "max", False: "min"}
        self.direction = directions.get(metric.higher_is_better)
        family = _family(type(metric))
        if family == "aggregation":  # it would take the target for a weight
            raise TypeError(
                f"{type(metric).__name__} adds up the values that it is given, so `metrics` cannot hold it. "
                "Pass a function of (y_true, y_pred) instead."
            )
        if type(metric).__name__ == "MinMaxMetric":
            raise TypeError(
                "MinMaxMetric would start afresh with each pass. Pass the metric that it wraps, and take the "
                "minimum or maximum of its values in the History."
            )
        self.rowwise = family in ("classification", "regression")
        self.task, self.ignore_index = _task(metric)
        self.takes_indices = getattr(metric, "input_format", None) == "index"
        is_area = re.search("AUROC|AveragePrecision", type(metric).__name__) is not None
        self.only_ranks = is_area and getattr(metric, "thresholds", 0) is None
        if self.task:
            ignore = PADDING if self.ignore_index is None else self.ignore_index
            self.format = OutputFormat("binary" if self.task == "Multilabel" else "classes", ignore=ignore)
        elif family == "regression":
            self.format = OutputFormat("values", "probabilities")  # the output as it is
        elif family == "segmentation" and metric.input_format in ("one-hot", "index"):
            self.format = OutputFormat("classes")

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        metric = copy.deepcopy(self.metric)
        metric.to(HOST if too_wide_for(device, metric) else device)
        metric.reset()
        return _TorchmetricsTally(metric, self)


def _family(kind: type) -> str | None:
    package, _, inside = kind.__module__.partition(".")
    return inside.partition(".")[0] if package == "torchmetrics" else None


def _task(metric: Any) -> tuple[str | None, int | None]:
    """The task and ignored label of a torchmetrics metric that reads classes, also inside a wrapper."""
    for part in metric.modules():
        if "transform_pred" in vars(part):
            break  # the user's own code prepares the raw output
        for base in type(part).__mro__:
            task = re.match("Binary|Multiclass|Multilabel|Perplexity", base.__name__)
            if task and _family(base) in ("classification", "text"):
                return task[0], getattr(part, "ignore_index", None)
    return None, None


class _TorchmetricsTally(ObjectTally):
    def __init__(self, metric: Any, scorer: TorchmetricsScorer) -> None:
        super().__init__(metric, metric.device)
        self.scorer = scorer
        self.is_placed |= _family(type(metric)) is not None  # Only a user's subclass may fail on a device.
        self.parts = [part for part in metric.modules() if hasattr(part, "metric_state")]
        states = [state for part in self.parts for state in part.metric_state.values()]
        self.running = not any(isinstance(state, list) for state in states)
        for part in self.parts:
            part.distributed_available_fn = bool  # always False: `compute` must not wait for other processes
        # A mean of several states must be taken of all at once, so `absorb` keeps those that it has joined.
        self.absorbed: list[list[dict[str, Any]]] = []

    def add(self, rows: AlignedRows) -> None:
        self.absorbed = []
        if self.scorer.task:
            prediction, target = self.probabilities_and_labels(rows)
            if target.numel() == 0:
                return
        elif rows.format.encoding == "values":
            prediction, target = rows.prediction, rows.target.to(rows.prediction.dtype)
            if rows.counted is not None:
                prediction, target = self._counted_values(prediction, target, rows.counted)
        elif rows.format.encoding == "binary" or (self.scorer.takes_indices and rows.format.classifies):
            # A segmentation metric. It would take the argmax of a lone mask, which is always 0.
            prediction = predicted_classes(rows.format, rows.prediction).long()
            target = true_classes(rows).long()
        else:
            output = rows.scored.output
            prediction = output[0] if isinstance(output, tuple) else output
            target = align_for_function(prediction, rows.scored.target)
        self.feed(prediction, target)

    def move(self, metric: Any, device: torch.device) -> None:
        metric.to(device)

    def update(self, metric: Any, batch: tuple[Any, ...]) -> None:
        metric.update(*map_tensors(partial(send, device=metric.device), batch))

    def compute(self, metric: Any) -> Any:
        return metric.compute()

    def _counted_values(self, prediction: Tensor, target: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """torchmetrics takes no weights, so what the loss masks is taken out."""
        if getattr(self.metric, "num_outputs", 1) <= 1:
            return prediction[counted], target[counted]
        if not counted.all():
            raise ValueError(
                f"The metric {self.scorer.name!r} scores each column, and cannot leave out the single "
                "targets that the loss masks. Use a named metric such as 'mse' or 'r2'."
            )
        return prediction, target

    def probabilities_and_labels(self, rows: AlignedRows) -> tuple[Tensor, Tensor]:
        task, encoding, scores = self.scorer.task, rows.format.encoding, rows.prediction
        if task in ("Binary", "Multilabel"):
            scores = scores.to(widest_float(scores))  # a float32 sigmoid ties all logits above 17
        if self.scorer.only_ranks and encoding == "binary" and rows.format.scale == "logits":
            scores = scores.atan()  # It keeps their order. Even a float64 sigmoid ties all logits above 37.
        scores = probabilities(rows.format._replace(axis=-1), scores).clamp(0, 1)
        labels = rows.target.argmax(-1) if encoding == "one_hot" else rows.target.round().long()
        counted = rows.counted
        if encoding == "one_hot" and rows.scored.weight is not None:  # A weight of 0 marks padding there.
            counted = rows.weight != 0
        if encoding == "binary" and task == "Multiclass":
            scores = torch.stack([1 - scores, scores], -1).reshape(-1, 2)
            labels = labels.flatten()
        elif encoding != "binary" and task == "Binary":
            if rows.format.classes != 2:
                raise ValueError(
                    f"The metric {self.scorer.name!r} is binary, but the output has {rows.format.classes} "
                    "classes. Use its multiclass form."
                )
            scores = scores[..., 1]
        if counted is not None:
            counted = counted.reshape(labels.shape)
            if self.scorer.ignore_index is None and task != "Multilabel":
                scores, labels = scores[counted], labels[counted]
            else:
                labels = labels.where(counted, self.scorer.format.ignore)
        if task == "Perplexity":  # it takes the logits of sequences
            return scores.log().reshape(1, -1, rows.format.classes), labels.reshape(1, -1)
        if task == "Multiclass":
            scores = scores.movedim(-1, 1)
        return scores, labels

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [dict(part.metric_state) for part in self.parts], "fed": self.metric.update_called}

    def absorb(self, state: dict[str, Any]) -> None:
        if not state["fed"]:
            return
        if self.metric.update_called and not self.absorbed:
            self.absorbed.append(self.state_dict()["parts"])
        self.absorbed.append(map_tensors(lambda one: one.to(self.metric.device, copy=True), state["parts"]))
        # torchmetrics' own `merge_state` refuses many metrics, and joins means and stacks wrongly.
        for part, *states in zip(self.parts, *self.absorbed, strict=True):
            for name in states[0]:
                setattr(part, name, _reduced([one[name] for one in states], part._reductions[name]))
            part._update_count += 1
            part._computed = None


def _reduced(values: list[Any], reduction: Callable[[Tensor], Tensor] | None) -> Any:
    """One state of a torchmetrics object, joined as its `dist_reduce_fx` asks."""
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    if len(values) == 1:
        return values[0]
    if getattr(reduction, "__name__", "") == "dim_zero_cat":
        return torch.cat([torch.atleast_1d(value) for value in values])
    stacked = torch.stack(torch.broadcast_tensors(*values))
    return stacked if reduction is None else reduction(stacked)


def _unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def _is_sklearn_classification(function: object) -> bool:
    """Whether it is a scikit-learn function that takes predicted classes or probabilities."""
    module, name = (getattr(_unwrapped(function), key, None) for key in ("__module__", "__name__"))
    if module == "sklearn.metrics._ranking":
        return name in _RANKINGS
    return module == "sklearn.metrics._classification" and name not in ("hinge_loss", "classification_report")


class SklearnScorer(Scorer):
    format = OutputFormat("classes")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, name_of(function)
        self.title = _unwrapped(function).__name__
        directions: dict[str, Direction] = {"score": "max", "loss": "min"}  # scikit-learn's rule for names
        self.direction = directions.get(self.title.rpartition("_")[2])

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        return _SklearnTally(self, format, device)

    def check_several_columns(self, format: OutputFormat) -> None:
        """Refuse a binary score for more classes now. scikit-learn would do so only after a whole pass."""
        defaults = {name: one.default for name, one in inspect.signature(self.function).parameters.items()}
        if defaults.get("average") == "binary":
            fix = 'average="macro"'
        elif defaults.get("multi_class") == "raise" and format.encoding != "binary":
            fix = 'multi_class="ovr"'
        else:
            return
        raise ValueError(
            f"`metrics` holds {self.title}, which scores two classes, but the output has more classes or "
            f"labels. Pass functools.partial({self.title}, {fix})."
        )


class _SklearnTally(KeptScores):
    def table_of(self, rows: AlignedRows) -> Sequence[Tensor]:
        table = super().table_of(rows)
        if not self.tables and table[0].shape[1] > (1 if self.format.encoding == "binary" else 2):
            self.metric.check_several_columns(self.format)
        return table

    def finish(self, scores: Tensor, labels: Tensor, weight: Tensor) -> Any:
        format, title = self.format, self.metric.title
        binary = format.encoding == "binary"
        if weight.shape[1] > 1 and (weight != weight[:, :1]).any():
            raise ValueError(f"{title} cannot leave out or weigh single labels of a row. Use a named metric.")
        if format.encoding == "one_hot":
            labels = labels.max(1, keepdim=True).indices
        if title in _RANKINGS and binary:
            given = scores  # Logits rank as their probabilities do, and do not saturate.
        elif title in _RANKINGS or "log_loss" in title or "brier" in title:
            given = probabilities(format._replace(axis=-1), scores.double())
            given = given[:, 1:] if not binary and format.classes == 2 else given
        else:
            given = predicted_classes(format, scores).long().reshape(len(scores), -1)
        counted = weight[:, 0] != 0
        columns = labels.long(), given, weight[:, :1]
        y_true, y_pred, weights = (part[counted].squeeze(1).numpy() for part in columns)
        return self.metric.function(y_true, y_pred, sample_weight=None if (weights == 1).all() else weights)
