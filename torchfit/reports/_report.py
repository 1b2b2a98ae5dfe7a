"""A report on one model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Set
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from torchfit.reports._intervals import Sample, Statistic
from torchfit.reports._pass_record import PassRecord
from torchfit.reports._results import ByName, Estimate, Ranking, Report
from torchfit.reports._sampling_units import SamplingUnits

if TYPE_CHECKING:
    from torchfit.model import Model


def report(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    class_names: Iterable[Any] | None = None,
    groups: Any = None,
    by: Any = None,
    confidence: float = 0.95,
    seed: int = 0,
    batch_size: int | None = None,
    output: str | None = None,
) -> Report:
    """Judge a compiled model on `x` and `y`, which are what `evaluate` takes, in one pass.

    `groups` marks rows that belong together, and `by` names each row's subgroup: both hold one value for
    each row of the data set. `output` picks one of several outputs.
    """
    names = None if class_names is None else _as_names(class_names)
    sampling = SamplingUnits(x, y, groups, by, confidence, seed)
    record = PassRecord(model, sampling, output, batch_size)
    whole, subgroups = sampling.samples(record.rows, record.positional)
    with np.errstate(all="ignore"):  # what is undefined is NaN
        logs = record.own_logs()
        recomputed = record.as_logged(record.compiled, whole)
        usual = {key: metric for key, metric in record.usual.items() if key not in logs}
        metrics = {key: Estimate(value, value * np.nan, value * np.nan) for key, value in logs.items()}
        metrics |= _estimates(recomputed | record.statistics(usual, whole), whole)
        by_group: ByName[dict[str, Estimate]] = ByName()
        for name, sample in subgroups.items():
            found = _estimates(record.statistics(record.compiled | usual, sample), sample)
            by_group[name] = {key: found.get(key, Estimate(np.nan)) for key in [*recomputed, *usual]}
        details = _details(record, whole, names)
    nothing = Ranking(np.empty(0), np.empty(0), (), [])
    return Report(
        rows=record.rows,
        groups=None if groups is None else whole.units,
        confidence=sampling.confidence,
        metrics=metrics,
        by_group=by_group,
        rows_by_group=ByName({name: len(sample.rows) for name, sample in subgroups.items()}),
        _worst=record.losses.ranking(sampling.indices(0, record.rows)) if record.losses else nothing,
        **details,
    )


def _as_names(class_names: Any) -> list[str]:
    if isinstance(class_names, (str, Mapping, Set)) or not isinstance(class_names, Iterable):
        raise TypeError(
            f"`class_names` must list the names in the order of the classes, but is {class_names!r:.80}."
        )
    names = [str(name) for name in (class_names.tolist() if hasattr(class_names, "tolist") else class_names)]
    # Two classes may share a name, as ImageNet's two cranes do.
    repeats = Counter(names)
    return [f"{name} ({number})" if repeats[name] > 1 else name for number, name in enumerate(names)]


def _estimates(statistics: dict[str, Statistic], sample: Sample) -> dict[str, Estimate]:
    return {key: statistic.estimate(sample) for key, statistic in statistics.items()}


def _details(record: PassRecord, whole: Sample, names: list[str] | None) -> dict[str, Any]:
    if record.format is not None and record.format.classifies:
        return _classification(record, whole, names)
    if names is not None:
        raise ValueError(
            "`class_names` was given, but the model is not compiled as a classifier. Leave it out, or "
            "compile a classification loss or metric."
        )
    if record.format is None:
        return {"task": "other"}
    return {
        "task": "regression",
        "baseline": record.spread.baseline(),
        "residuals": record.residuals.residuals(),
    }


def _classification(record: PassRecord, whole: Sample, names: list[str] | None) -> dict[str, Any]:
    counts = record.counts
    scores = counts.per_class(whole)
    names = [str(number) for number in range(len(scores))] if names is None else names
    if len(names) != len(scores):
        raise ValueError(
            f"`class_names` has {len(names)} names, but the output has {len(scores)} classes. Name every "
            "class, also those that the data lacks."
        )
    baseline = counts.baseline()
    curve_names = names[1:] if counts.classes == 2 else names  # two classes have one curve between them
    if record.positional:
        curve_names = ["all classes"] if record.histograms.pooled else curve_names
        curves = record.histograms.curves()
    else:
        _, columns, curves = record.rankings.areas(whole)
        for score, area in zip(scores, cycle(columns.estimates(whole))):
            score["auc"] = area
        baseline["auc"] = 0.5 if curves else np.nan
    task = "binary" if len(scores) == 2 else "multi-class"
    return {
        "task": "multi-label" if counts.multi_label else task,
        "baseline": baseline,
        "per_class": ByName(zip(names, scores, strict=True)),
        "curves": ByName({curve_names[column]: curve for column, curve in curves.items()}),
        "calibration": record.histograms.calibration(),
        "_confusion": counts.confusion.astype(np.int64),
    }
