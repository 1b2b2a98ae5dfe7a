"""One pass of one model, reduced as it goes to what its metrics and their intervals need."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchfit._contracts import Scored, StepOutput
from torchfit._head import PADDING, Head, check_labels, main_tensor, same_rows, settle
from torchfit.errors import unknown_name
from torchfit.metrics import _counts, _curves, _sums
from torchfit.metrics._base import Rows, Scorer, Tally
from torchfit.metrics._named import lookup
from torchfit.reports._classes import Counts, Histograms, Rankings
from torchfit.reports._design import Design
from torchfit.reports._intervals import Linearised, Sample, Statistic
from torchfit.reports._means import Means, Recorder, ResidualSample, Spread, ratio
from torchfit.reports._resampling import Bootstrap, Jackknife, copied, form_of, joined
from torchfit.reports._worst import RowLosses, images_in

if TYPE_CHECKING:
    from torchfit.model import Model

# Small batches are reduced together, once they hold this many numbers.
_CHUNK_ELEMENTS = 1 << 17


class _Metric(NamedTuple):
    kind: Any  # equal for two models' metrics if they can be compared
    statistics: Callable[[Sample], dict[str | None, Any]]


def _inferred_head(base: Head, output: Any, target: Any) -> Head | None:
    """The task behind a loss of the user's own, if the tensors show one."""
    try:
        same_shape = same_rows(main_tensor(output).shape, target.shape)
        only_flags = bool(((target == 0) | (target == 1) | (target == PADDING)).all())
        head = settle(
            base._replace(encoding="values" if same_shape and not only_flags else "classes"), output, target
        )
        check_labels(head, target)
        _ = Rows(Scored(head, output, target)).prediction
    except (AttributeError, TypeError, ValueError):
        return None
    return head


def _closed_form(tally: Any, weighted: bool) -> tuple[Any, ...] | None:
    """The recorder, and its arguments, from which a metric's interval follows without resampling."""
    if isinstance(tally, (_counts.Hits, _sums.LossAverage)):
        return Means, tally
    metric: Any = getattr(tally, "metric", None)
    head = getattr(tally, "head", Head())
    if isinstance(tally, _counts.Decisions):
        scalar = type(tally) is not _counts.ClassScores or metric.average is not None
        cuts = (None, 0.5) if head.encoding == "binary" else (None,)
        skips_a_class = head.encoding == "one_hot" and head.ignore != PADDING
        if scalar and getattr(metric, "threshold", None) in cuts and not skips_a_class:
            return Counts, head
    if isinstance(tally, _counts.Pooled) and metric.score in (_counts.precision, _counts.recall):
        plain = metric.thresholds is None and metric.top_k is None and metric.class_id is None
        return (Counts, head) if plain and head.encoding == "binary" else None
    if isinstance(tally, _curves.Area):
        plain = tally.label_weights is None and getattr(metric, "average", None) != "weighted"
        return (Rankings, head, not tally.by_column) if plain and metric.curve.upper() == "ROC" else None
    if isinstance(tally, _sums.R2):
        plain = metric.class_aggregation == "uniform_average" and not metric.num_regressors
        return (Spread,) if plain and not weighted else None
    return None


def _reproduces(value: Any, logged: Any) -> bool:
    same_shape = np.shape(value) == np.shape(logged)
    return same_shape and np.allclose(value, logged, rtol=1e-4, atol=1e-6, equal_nan=True)


class Evidence:
    """Runs the pass when it is made."""

    def __init__(self, model: Model, design: Design, output: str | None, batch_size: int | None) -> None:
        self.model, self.design, self.output = model, design, output
        self.rows = 0
        self.head: Head | None = None  # None for a task that is neither classification nor regression
        self.positional = False  # whether each row has tokens or pixels
        self.usual: dict[str, _Metric] = {}
        self.compiled: dict[str, _Metric] = {}
        self.losses: RowLosses | None = None
        self._recorders: dict[tuple[Any, ...], tuple[Recorder, Head, bool]] = {}
        self._resamplers: list[tuple[Bootstrap | Jackknife, Head, bool]] = []
        self._held: list[Scored] = []
        self._held_form: Any = None
        self._held_rows = self._held_elements = 0
        self.logs = model._observe(design.x, design.y, self._observe, batch_size)
        self._release()

    def _observe(self, inputs: Any, batch: StepOutput) -> None:
        if not batch.scored:
            self.rows += batch.rows
            return
        scored = batch.scored[self._output_among(list(batch.scored))]
        form, images = form_of(scored), images_in(inputs, batch.rows)
        if form != self._held_form or images is not None:
            self._release()
        elements = scored.output.numel() if form and images is None else _CHUNK_ELEMENTS
        self._held_form, self._held_rows = form, self._held_rows + batch.rows
        self._held_elements += elements
        if self._held_elements < _CHUNK_ELEMENTS:
            self._held.append(copied(scored))
        else:
            self._held.append(scored)
            self._release(images)

    def _output_among(self, names: list[str]) -> str:
        if self.output is None and len(names) == 1:
            self.output = names[0]
        if self.output is None:
            raise ValueError(f"The model has the outputs {names}. Name one with `output=`.")
        if self.output not in names and names == [""]:
            raise ValueError(f"`output` is {self.output!r}, but the model has a single output. Leave it out.")
        if self.output not in names:
            raise unknown_name("`output`", self.output, names)
        return self.output

    @torch.no_grad()
    def _release(self, images: Any = None) -> None:
        held, rows = self._held, self._held_rows
        self._held, self._held_rows, self._held_elements = [], 0, 0
        if not rows:
            return
        scored = joined(held)
        if self.losses is None:
            self.losses = self._start(scored)
        if any(isinstance(resampler, Bootstrap) for resampler, _, _ in self._resamplers):
            scored = copied(scored)
        views: dict[tuple[Head, bool], Rows] = {}

        def view(head: Head, weighted: bool) -> Rows:
            if (head, weighted) not in views:
                views[head, weighted] = _read_as(head, scored, weighted)
            return views[head, weighted]

        for recorder, head, weighted in self._recorders.values():
            recorder.add(view(head, weighted))
        indices = self.design.indices(self.rows, self.rows + rows)
        for resampler, head, weighted in self._resamplers:
            resampler.add(view(head, weighted).scored, indices)
        self.losses.add(scored, self.head and view(self.head, False), images)
        self.rows += rows

    def _start(self, scored: Scored) -> RowLosses:
        """Settle the task on the first chunk, and choose how to record each metric."""
        base, output, target = scored[:3]
        recipe = self.model._compiled().recipe
        declared = {key: one for key, one in recipe.declared().items() if one.output == self.output}
        heads = {key: settle(one.scorer.head.over(base), output, target) for key, one in declared.items()}
        stated = [base, *heads.values()]
        known = [head for head in stated if head.classifies] or [head for head in stated if head.encoding]
        self.head = head = known[0] if known else _inferred_head(base, output, target)
        first = output[0] if isinstance(output, tuple) and output else output
        self.positional = not isinstance(first, Tensor) or first.ndim > 2
        self.loss_key = "loss" if len(recipe.criteria) == 1 else f"{self.output}_loss"
        for key, (_, scorer, weighted) in declared.items():
            self.compiled[key] = self._metric(scorer, heads[key], weighted and scored.weight is not None)
        if head is not None and head.classifies:
            names = ["accuracy", "precision", "recall", "f1"] + ["auc"] * (not self.positional)
            self.usual = {name: self._metric(lookup(name), head, False) for name in names}
            self.counts: Counts = self._recorder(head, False, Counts, head)
            self.histograms: Histograms = self._recorder(head, False, Histograms, head, self.positional)
        elif head is not None:
            self.usual = {name: self._metric(lookup(name), head, False) for name in ("mae", "rmse", "r2")}
            self.spread: Spread = self._recorder(head, False, Spread)
            self.residuals: ResidualSample = self._recorder(head, False, ResidualSample, self.design.seed)
        return RowLosses(recipe.criteria[self.output or ""], scored, head and _read_as(head, scored, False))

    def _recorder(self, head: Head, weighted: bool, kind: type, *arguments: Any) -> Any:
        """Metrics that need the same record share it."""
        key = head, weighted, kind, *arguments
        if key not in self._recorders:
            self._recorders[key] = kind(*arguments), head, weighted
        return self._recorders[key][0]

    @property
    def rankings(self) -> Rankings:
        assert self.head is not None
        return self._recorder(self.head, False, Rankings, self.head, False)

    def _metric(self, scorer: Scorer, head: Head, weighted: bool) -> _Metric:
        start: Callable[[], Tally] = partial(scorer.start, head, self.model.device)
        tally, kind = start(), (type(scorer), type(getattr(scorer, "metric", None)), weighted)
        if recipe := _closed_form(tally, weighted):
            recorder = self._recorder(head, weighted, *recipe)
            return _Metric((kind, recipe[0]), lambda sample: {None: recorder.statistic(tally, sample)})
        resampler = (Jackknife if self.positional else Bootstrap)(start, self.design)
        self._resamplers.append((resampler, head, weighted))
        return _Metric((kind, type(resampler)), resampler.statistics)

    def metrics_with_loss(self) -> dict[str, _Metric]:
        if self.losses is None or not self.losses.terms or self.loss_key not in self.logs:
            return self.compiled
        terms, name = self.losses.terms, self.losses.criterion.name
        return {self.loss_key: _Metric(name, lambda sample: {None: ratio(terms, sample)}), **self.compiled}

    def statistics(self, metrics: dict[str, _Metric], sample: Sample) -> dict[str, Statistic]:
        """By log key. The items of a metric that returns a dict have keys of their own."""
        found = {}
        for key, metric in metrics.items():
            for item, statistic in metric.statistics(sample).items():
                found[key if item is None else f"{key}_{item}" if f"{key}_{item}" in self.logs else item] = (
                    statistic
                )
        return found

    def as_logged(self, statistics: dict[str, Statistic]) -> dict[str, Statistic]:
        """The statistics of the whole pass that agree with `evaluate`, at its values.

        One that disagrees depends on the batches, or on code that a report cannot run again.
        """
        agreeing = (
            key
            for key, one in statistics.items()
            if key in self.logs and _reproduces(one.value, self.logs[key])
        )
        return {key: statistics[key]._replace(value=np.asarray(self.logs[key])[()]) for key in agreeing}

    def logged(self) -> dict[str, Statistic]:
        """What `evaluate` gives for this output, with no interval."""
        recipe = self.model._compiled().recipe
        own = (
            self.logs if len(recipe.criteria) == 1 or self.losses is None else {self.loss_key, *self.compiled}
        )
        numeric: Any = (numbers.Real, np.ndarray)
        values = {key: value for key, value in self.logs.items() if key in own and isinstance(value, numeric)}
        return {
            key: Linearised(value, np.full((2, *np.shape(value)), np.nan)) for key, value in values.items()
        }


def _read_as(head: Head, scored: Scored, weighted: bool) -> Rows:
    unchecked = head.classifies and head != scored.head
    padded = check_labels(head, scored.target) if unchecked else scored.padded
    return Rows(Scored(head, scored.output, scored.target, scored.weight if weighted else None, padded))
