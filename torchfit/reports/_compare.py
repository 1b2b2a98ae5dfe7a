"""A paired comparison of two models."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchfit._base.undo import preserved, saved_random_state
from torchfit._data.source import is_one_shot
from torchfit.model import Model, setup_of
from torchfit.reports._intervals import difference
from torchfit.reports._pass_record import PassRecord
from torchfit.reports._results import Comparison, Difference
from torchfit.reports._sampling_units import SamplingUnits


def compare(
    a: Model,
    b: Model,
    x: Any,
    y: Any = None,
    *,
    groups: Any = None,
    confidence: float = 0.95,
    seed: int = 0,
    batch_size: int | None = None,
    output: str | None = None,
) -> Comparison:
    """Model `b` minus model `a` on the same rows, with an interval and a p-value for each metric.

    It covers the task's usual metrics, and the loss and the metrics that both models were compiled with.
    """
    for argument, model in (("a", a), ("b", b)):
        if not isinstance(model, Model):
            raise TypeError(
                f"`{argument}` must be a compiled torchfit.Model, but is a {type(model).__name__}."
            )
        setup_of(model).state.require_compiled()
    if is_one_shot(x):
        raise ValueError("`x` can be read only once, but each model needs a pass over it. Pass list(x).")
    sampling = SamplingUnits(x, y, groups, None, confidence, seed)
    with preserved(saved_random_state(a.device)):  # so that both models see the same random augmentation
        first = PassRecord(a, sampling, output, batch_size)
    second = PassRecord(b, sampling, output, batch_size)
    _check_paired(first, second)
    whole, _ = sampling.samples(first.rows, first.positional)
    kinds = {key: metric.kind for key, metric in second.compiled.items()}
    shared = [key for key, metric in first.compiled.items() if kinds.get(key) == metric.kind]
    with np.errstate(all="ignore"):  # what is undefined is NaN
        compiled = [
            one.as_logged({key: one.compiled[key] for key in shared}, whole) for one in (first, second)
        ]
        usual = [one.statistics(one.usual, whole) for one in (first, second)]
        differences: dict[str, Difference] = {}
        for of_a, of_b in (compiled, usual):
            for key, before in of_a.items():
                if key in of_b and (gap := difference(before, of_b[key], whole)):
                    differences.setdefault(key, gap)
    if not differences:
        raise ValueError("The two models share no metric that scores single rows. Compile both with one.")
    return Comparison(first.rows, None if groups is None else whole.units, sampling.confidence, differences)


def _task(record: PassRecord) -> tuple[str, Any]:
    """The task in words, and numbers that stand for each row's target."""
    if record.format is None:
        return "neither classes nor values", 0
    if not record.format.classifies:
        return f"values of width {record.spread.width}", record.spread.targets
    counts = record.counts
    task = f"{counts.width} labels" if counts.multi_label else f"{counts.classes} classes"
    return task, np.concatenate(counts.targets)


def _check_paired(a: PassRecord, b: PassRecord) -> None:
    (task_a, targets_a), (task_b, targets_b) = _task(a), _task(b)
    if task_a != task_b:
        raise ValueError(
            f"The outputs cannot be paired: `a` predicts {task_a}, and `b` {task_b}. Compare models that "
            "are compiled for the same task."
        )
    if a.rows != b.rows or not np.allclose(targets_a, targets_b, rtol=1e-6, atol=1e-9, equal_nan=True):
        raise ValueError(
            f"The outputs cannot be paired: the {a.rows} rows that `a` scored have other targets than the "
            f"{b.rows} that `b` scored. `x` must give the same rows in the same order on every pass (a list "
            "of batches does), and both losses must ignore the same labels."
        )
