"""What `report` and `compare` return."""

from __future__ import annotations

import json
import math
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from torchfit._checkpoint import atomic_write
from torchfit.errors import check_count
from torchfit.losses._criterion import Array
from torchfit.reports import _page, _plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CLASSES_IN_A_SAVED_MATRIX = 1000


class Estimate(NamedTuple):
    """A value and its confidence interval. NaN means undefined; a metric that is an array gives arrays."""

    value: Any
    low: Any = math.nan
    high: Any = math.nan


class Difference(NamedTuple):
    """Model b's value minus model a's, with its interval and two-sided p-value."""

    value: Any
    low: Any
    high: Any
    p_value: Any
    a: Any
    b: Any


class WorstRow(NamedTuple):
    """A row of the user's data set. `target` and `prediction` are None if it has many positions."""

    index: int  # type: ignore[assignment]
    loss: float
    target: Any = None
    prediction: Any = None


class Curve(NamedTuple):
    """The ROC and precision-recall curves of one class against the rest, by falling probability."""

    threshold: Array
    false_positive_rate: Array
    recall: Array
    precision: Array


class Calibration(NamedTuple):
    """The bins of predicted probability that hold something, and the expected calibration error."""

    predicted: Array
    observed: Array
    support: Array
    error: float


class Residuals(NamedTuple):
    """Predictions and what they miss by: all of them, or a seeded sample of a large data set."""

    prediction: Array
    residual: Array


_Value = TypeVar("_Value")


class ByName(dict[Any, _Value]):
    """A dict with text keys, in which the label 1, 1.0 or True also finds the key that spells it."""

    def __missing__(self, key: Any) -> _Value:
        whole = isinstance(key, (numbers.Real, np.bool_)) and float(key).is_integer()
        spellings = [kind(key) for kind in (int, float, bool) if whole and kind(key) == key]
        for name in map(str, [key, *spellings]):
            if name in self:
                return self[name]
        raise KeyError(key)


def _plain(value: Any) -> Any:
    """`value` in the types of strict JSON, which has null for what is not finite."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist() if np.isfinite(value).all() else _plain(value.tolist())
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _Readable(ABC):
    """A result that prints as tables, shows in a notebook, and saves as HTML or JSON."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def _as_page(self) -> _page.Page: ...

    @abstractmethod
    def _charts(self) -> list[_plots.Chart]: ...

    def __repr__(self) -> str:
        return _page.as_text(self._as_page())

    def _repr_html_(self) -> str:
        return _page.as_html("body.html.jinja", self._as_page(), self._charts())

    def plot(self) -> Figure:
        """Draw the charts on one new pyplot figure, and return it."""
        return _plots.together(self._charts())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page (.html) or `to_dict()` as strict JSON (.json)."""
        path = Path(path)
        if path.suffix.lower() == ".json":
            text = json.dumps(self.to_dict(), allow_nan=False)
        elif path.suffix.lower() in (".html", ".htm"):
            text = _page.as_html("page.html.jinja", self._as_page(), self._charts())
        else:
            raise ValueError(f"`path` must end in .html or .json, but is {str(path)!r}.")
        with atomic_write(path) as file:
            file.write(text.encode(errors="replace"))


@dataclass(repr=False, eq=False)
class Report(_Readable):
    """How good a model is on one data set, how sure that is, and where it fails."""

    task: str  # "binary", "multi-class", "multi-label", "regression" or "other"
    rows: int
    groups: int | None
    confidence: float
    metrics: dict[str, Estimate]
    by_group: ByName[dict[str, Estimate]]
    rows_by_group: ByName[int]
    _worst: Ranking
    baseline: dict[str, float] = field(default_factory=dict)
    per_class: ByName[dict[str, Any]] = field(default_factory=ByName)  # Estimates, and "support"
    curves: ByName[Curve] = field(default_factory=ByName)
    calibration: Calibration | None = None
    residuals: Residuals | None = None
    _confusion: Any = None  # sparse

    @property
    def confusion_matrix(self) -> Array | None:
        """Counts with the true class by row; one 2 by 2 matrix per label for a multi-label task."""
        matrix = None if self._confusion is None else self._confusion.toarray()
        return matrix.reshape(-1, 2, 2) if matrix is not None and self.task == "multi-label" else matrix

    def worst(self, n: int = 10) -> list[WorstRow]:
        """The `n` rows with the highest loss, highest first."""
        check_count("n", n, minimum=0)
        return self._worst.first(n, list(self.per_class), self.task)

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain Python values, with None for what is undefined."""
        names = "task rows groups confidence metrics baseline per_class by_group rows_by_group curves"
        content = {name: getattr(self, name) for name in [*names.split(), "calibration", "residuals"]}
        fits = self.task == "multi-label" or len(self.per_class) <= _MOST_CLASSES_IN_A_SAVED_MATRIX
        content["confusion_matrix"] = self.confusion_matrix if fits else None
        return _plain({**content, "worst": self.worst(_page.WORST_SHOWN)})

    def _as_page(self) -> _page.Page:
        return _page.of_report(self, self._worst.pictures)

    def _charts(self) -> list[_plots.Chart]:
        return _plots.of_report(self, self._confusion)


class Ranking(NamedTuple):
    """The rows that have a loss, worst first."""

    index: Array  # type: ignore[assignment]
    loss: Array
    answers: tuple[Array, ...]  # the targets and the predictions, or nothing
    pictures: list[Array]  # of the first few rows, or none

    def first(self, n: int, class_names: list[str], task: str) -> list[WorstRow]:
        def spell(answer: Array) -> Any:
            if task == "multi-label":
                return [class_names[label] for label in np.flatnonzero(answer)]
            return class_names[int(answer)] if class_names else answer.squeeze().tolist()

        columns = zip(self.index[:n], self.loss[:n], *self.answers, strict=False)
        return [WorstRow(int(index), float(loss), *map(spell, answers)) for index, loss, *answers in columns]


@dataclass(repr=False, eq=False)
class Comparison(_Readable):
    """Paired differences between two models on the same rows."""

    rows: int
    groups: int | None
    confidence: float
    metrics: dict[str, Difference]

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain Python values, with None for what is undefined."""
        return _plain(vars(self))

    def _as_page(self) -> _page.Page:
        return _page.of_comparison(self)

    def _charts(self) -> list[_plots.Chart]:
        return _plots.of_comparison(self)
