"""Metrics by name, and the maker of the built-in classes that most names stand for."""

from __future__ import annotations

import difflib
from typing import Any, ClassVar

from torchfit._base.contracts import Direction
from torchfit._base.output_format import Encoding
from torchfit.errors import unknown_name
from torchfit.losses._arguments import REQUIRED, define_named, snake_case, spelling
from torchfit.metrics import _counts, _curves
from torchfit.metrics._base import BuiltInTally, Scorer
from torchfit.metrics._keras import TallyMetric
from torchfit.metrics._torchmetrics_names import catalogue, torchmetrics_scorer

CLASSES: dict[str, type[TallyMetric]] = {}  # by name; the table in the package's __init__ fills it
_SUFFIXES = ("", "_micro", "_macro", "_weighted")
_AVERAGED = [score + suffix for score in (*_counts.F_SCORES, "auc") for suffix in _SUFFIXES]


def built_in(
    title: str,
    tally: type[BuiltInTally],
    encoding: Encoding | None,
    direction: Direction,
    arguments: dict[str, Any] | None = None,
    names: tuple[str, ...] = (),
    base: type = TallyMetric,
    **attributes: Any,
) -> type[TallyMetric]:
    """Make a metric class that takes `arguments`, and register it under its default `name` and `names`."""
    arguments = arguments or {}
    attributes |= {"tally": tally, "encoding": encoding, "direction": direction}
    attributes["required"] = [argument for argument, default in arguments.items() if default is REQUIRED]
    attributes.setdefault("scaled", "from_logits" in arguments)
    kind = define_named(title, base, "torchfit.metrics", arguments, **attributes)
    CLASSES.update(dict.fromkeys((arguments.get("name") or snake_case(title), *names), kind))
    return kind


class Averaged(TallyMetric):
    """Precision, recall or F1 as scikit-learn has them. With no `average`: the positive class, else macro."""

    tally: ClassVar[type[BuiltInTally]] = _counts.NamedScores
    encoding = "classes"
    direction = "max"
    scaled = True

    def __init__(self, name: str, score: _counts.FScore | None, average: str | None) -> None:
        super().__init__(name)
        self.score, self.average = score, average


class AveragedArea(Averaged):
    tally = _curves.Area
    curve = "ROC"

    @property
    def multi_label(self) -> bool:
        return self.average != "micro"


def lookup(name: str) -> Scorer:
    """The metric that `name` stands for, in any case and with or without underscores."""
    wanted = "f1" if spelling(name) == "f1score" else spelling(name)
    for known in _AVERAGED:
        if spelling(known) == wanted:
            score, _, average = known.partition("_")
            averaged = AveragedArea if score == "auc" else Averaged
            return averaged(name, _counts.F_SCORES.get(score), average or None)
    for known, kind in CLASSES.items():
        if wanted in (spelling(known), spelling(kind.__name__)):
            if kind.required:
                raise ValueError(
                    f"The metric {name!r} needs arguments: pass torchfit.metrics.{kind.__name__}"
                    f"({', '.join(f'{argument}=...' for argument in kind.required)})."
                )
            return kind(name=name)
    if scorer := torchmetrics_scorer(name):
        return scorer
    # torchmetrics has hundreds of names, so only the nearest is listed.
    others = [snake_case(kind.__name__) for kind in catalogue().values()]
    nearest = difflib.get_close_matches(name.lower(), [*others, *catalogue()], n=1, cutoff=0.8)
    error = unknown_name("metric", name, [*_AVERAGED, *CLASSES, *nearest])
    raise ValueError(f"{error} The names of torchmetrics' classes work too, such as 'cohen_kappa'.")
