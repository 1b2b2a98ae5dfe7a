"""scikit-learn's classification scores as metrics. They cannot read logits, so each gets what it asks for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchfit._base.contracts import Direction
from torchfit._base.output_format import OutputFormat, probabilities
from torchfit.losses._function import name_of
from torchfit.metrics._base import AlignedRows, Scorer, Tally
from torchfit.metrics._counts import decide
from torchfit.metrics._curves import KeptScores

_RANKINGS = ("roc_auc_score", "average_precision_score")
_DIRECTIONS: dict[str, Direction] = {"score": "max", "loss": "min"}  # scikit-learn's rule for names


def _unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def scores_classes(function: Any) -> bool:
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
        self.direction = _DIRECTIONS.get(self.title.rpartition("_")[2])

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        return _SklearnTally(self, format, device)

    def check_several_columns(self, format: OutputFormat) -> None:
        """Its own refusal would come only as the first pass ends."""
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
        format, title, binary = self.format, self.metric.title, self.format.encoding == "binary"
        if weight.shape[1] > 1 and (weight != weight[:, :1]).any():
            raise ValueError(f"{title} cannot leave out or weigh single labels of a row. Use a named metric.")
        if format.encoding == "one_hot":
            labels = labels.max(1, keepdim=True).indices
        if title in _RANKINGS and binary:
            given = scores  # they rank as their probabilities do, which could saturate
        elif title in _RANKINGS or "log_loss" in title or "brier" in title:
            given = probabilities(format._replace(axis=-1), scores.double())
            given = given[:, 1:] if not binary and format.classes == 2 else given
        else:
            given = decide(format, scores, None)[0].long() if binary else scores.argmax(1, keepdim=True)
        counted = weight[:, 0] != 0
        columns = labels.long(), given, weight[:, :1]
        y_true, y_pred, weights = (part[counted].squeeze(1).numpy() for part in columns)
        return self.metric.function(y_true, y_pred, sample_weight=None if (weights == 1).all() else weights)
