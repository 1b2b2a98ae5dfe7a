"""One pass of one model, reduced as it goes to what its metrics and their intervals need."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import KEPT_ELEMENTS, ScoredOutput, StepOutput, joined
from torchfit._base.labels import check_labels
from torchfit._base.output_format import PADDING, OutputFormat, main_tensor, same_rows, settle
from torchfit._base.tree import tensors
from torchfit.errors import unknown_name
from torchfit.losses._criterion import row_sums
from torchfit.metrics import _counts, _curves, _sums
from torchfit.metrics._base import AlignedRows, Scorer, read_as
from torchfit.metrics._named import lookup
from torchfit.reports._counts import POSITIVE, Counts, Score
from torchfit.reports._curves import Histograms, Rankings
from torchfit.reports._intervals import Linearised, Sample, Statistic
from torchfit.reports._means import Means, ResidualSample, Spread
from torchfit.reports._resampling import Resampler, form_of
from torchfit.reports._sampling_units import SamplingUnits
from torchfit.reports._worst import RowLosses, images_in

if TYPE_CHECKING:
    from torchfit.model import Model

# Small batches, which are private copies, are reduced together once they hold this many numbers.
_CHUNK_ELEMENTS = KEPT_ELEMENTS


class Reducer(Protocol):
    def add(self, rows: AlignedRows, span: range) -> None:
        """Reduce one chunk, whose rows have these numbers in the pass."""


class ReportedMetric(NamedTuple):
    kind: Any  # equal for two models' metrics if they can be compared
    statistics: Callable[[Sample], dict[str | None, Statistic]]


def _inferred_format(base: OutputFormat, output: Any, target: Any) -> OutputFormat | None:
    """The task behind a loss of the user's own, if the tensors show one."""
    try:
        same_shape = same_rows(main_tensor(output).shape, target.shape)
        only_flags = bool(((target == 0) | (target == 1) | (target == PADDING)).all())
        format = settle(
            base._replace(encoding="values" if same_shape and not only_flags else "classes"), output, target
        )
        check_labels(format, target)
        AlignedRows(ScoredOutput(format, output, target))
    except (AttributeError, TypeError, ValueError):
        return None
    return format


def _as_score(tally: Any, first: AlignedRows) -> Score | None:
    """A built-in metric as a ratio of the counts of the model's own decisions, if it is one."""
    if not isinstance(tally, (_counts.Decisions, _counts.Pooled)):
        return None
    options, format = vars(tally.metric), first.format
    binary, multi_label = format.encoding == "binary", Counts(first).multi_label
    at_one_half = options.get("threshold") in ((None, 0.5) if binary else (None,))
    if not at_one_half or (format.encoding == "one_hot" and format.ignore != PADDING):
        return None
    if isinstance(tally, _counts.Overlap):
        return None if multi_label else Score(1, 1, tally.ids)
    average, share = options.get("average"), 1 / (1 + options.get("beta", 1) ** 2)
    formulas = {_counts.precision: (1, 0), _counts.recall: (0, 1), _counts.f_score: (share, 1 - share)}
    if (errors := formulas.get(tally.metric.score)) is None:
        return None
    if isinstance(tally, _counts.Pooled):
        plain = all(options.get(name) is None for name in ("thresholds", "top_k", "class_id"))
        return Score(*errors, POSITIVE, "micro") if plain and binary else None
    if isinstance(tally, _counts.NamedScores):
        positive = multi_label or (average is None and format.classes == 2)
        return Score(*errors, POSITIVE if positive else slice(None), average)
    return Score(*errors, POSITIVE if binary else slice(None), average) if average else None


def _closed_form(tally: Any, first: AlignedRows, shared: Any) -> Callable[[Sample], Linearised] | None:
    """How a metric's interval follows without resampling, if it does."""
    if score := _as_score(tally, first):
        return partial(shared(Counts, Counts(first)).statistic, score)
    if isinstance(tally, _counts.Hits):
        hits = Means(lambda rows: (row_sums(tally.hits(rows) * rows.weight), row_sums(rows.weight)), "0 to 1")
        return shared(tally, hits).statistic
    if isinstance(tally, _sums.LossAverage):
        means = shared(tally, Means(lambda rows: tally.criterion.per_row(rows.scored)))
        finishes = {_sums.RootAverage: means.root, _sums.NegatedAverage: means.negated}
        return finishes.get(type(tally), means.statistic)
    if isinstance(tally, _curves.Area) and tally.metric.curve.upper() == "ROC":
        pooled = not tally.by_column
        if tally.label_weights is None and getattr(tally.metric, "average", None) != "weighted":
            return shared((Rankings, pooled), Rankings(first, pooled)).statistic
    if isinstance(tally, _sums.R2) and first.scored.weight is None:
        plain = tally.metric.class_aggregation == "uniform_average" and not tally.metric.num_regressors
        return shared(Spread, Spread(first)).statistic if plain else None
    return None


class PassRecord:
    """Runs the pass when it is made."""

    def __init__(
        self, model: Model, sampling: SamplingUnits, output: str | None, batch_size: int | None
    ) -> None:
        self.model, self.sampling, self.output = model, sampling, output
        self.rows = 0
        self.format: OutputFormat | None = (
            None  # None for a task that is neither classification nor regression
        )
        self.positional = False  # whether each row has tokens or pixels
        self.usual: dict[str, ReportedMetric] = {}
        self.compiled: dict[str, ReportedMetric] = {}  # with the loss
        self.losses: RowLosses | None = None
        self._reducers: dict[tuple[Any, ...], Any] = {}
        self._held: list[ScoredOutput] = []
        self._held_rows = self._held_elements = 0
        logs = model._observe(sampling.x, sampling.y, self._observe, batch_size)
        self._release()
        numeric: Any = numbers.Real, np.ndarray
        self.logs: dict[str, Any] = {key: value for key, value in logs.items() if isinstance(value, numeric)}

    def _observe(self, inputs: Any, batch: StepOutput) -> None:
        if not batch.scored:
            self.rows += batch.rows
            return
        scored = batch.scored[self._output_among(list(batch.scored))]
        images = images_in(inputs, batch.rows)
        if self._held and (images is not None or form_of(scored) != form_of(self._held[0])):
            self._release()
        self._held.append(scored)
        self._held_rows += batch.rows
        self._held_elements += sum(map(Tensor.numel, tensors(scored[1:3])))
        if images is not None or self._held_elements >= _CHUNK_ELEMENTS:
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
        held, span = self._held, range(self.rows, self.rows + self._held_rows)
        self._held, self._held_rows, self._held_elements = [], 0, 0
        if not span:
            return
        scored = joined(held)
        view = cache(lambda format, weighted: read_as(format, scored, weighted))
        self.losses = self.losses or self._start(scored)
        for (format, weighted, _), reducer in self._reducers.items():
            reducer.add(view(format, weighted), span)
        self.losses.add(view(scored.format, True), self.format and view(self.format, False), span, images)
        self.rows = span.stop

    def _start(self, scored: ScoredOutput) -> RowLosses:
        """Settle the task on the first chunk, and choose how to shared each metric."""
        base, output, target = scored[:3]
        objectives = self.model._compiled().objectives
        declared = {key: one for key, one in objectives.declared().items() if one.output == self.output}
        formats = {key: settle(one.scorer.format.over(base), output, target) for key, one in declared.items()}
        stated = [base, *formats.values()]
        known = [format for format in stated if format.classifies] or [
            format for format in stated if format.encoding
        ]
        self.format = format = known[0] if known else _inferred_format(base, output, target)
        main = output[0] if isinstance(output, tuple) and output else output
        self.positional = not isinstance(main, Tensor) or main.ndim > 2
        first = format and read_as(format, scored, False)
        losses = RowLosses(objectives.criteria[self.output or ""], AlignedRows(scored), first)
        self.loss_key = "loss" if len(objectives.criteria) == 1 else f"{self.output}_loss"
        if losses.criterion is not None:
            loss = ReportedMetric(
                losses.criterion.name, lambda sample: {None: losses.means.statistic(sample)}
            )
            self.compiled[self.loss_key] = loss
        for key, (_, scorer, weighted) in declared.items():
            self.compiled[key] = self._metric(
                scorer, scored, formats[key], weighted and scored.weight is not None
            )
        if format is None or first is None:
            return losses
        shared = partial(self._shared, format, False)
        if format.classifies:
            names = ["accuracy", "precision", "recall", "f1"]
            self.counts: Counts = shared(Counts, Counts(first))
            self.histograms: Histograms = shared(Histograms, Histograms(first, self.positional))
            if not self.positional:
                names.append("auc")
                self.rankings: Rankings = shared((Rankings, False), Rankings(first, False))
        else:
            names = ["mae", "rmse", "r2"]
            self.spread: Spread = shared(Spread, Spread(first))
            self.residuals: ResidualSample = shared(ResidualSample, ResidualSample(self.sampling.seed))
        self.usual = {name: self._metric(lookup(name), scored, format, False) for name in names}
        return losses

    def _shared(self, format: OutputFormat, weighted: bool, key: Any, reducer: Reducer) -> Any:
        """Have `reducer` see the pass, unless another metric has asked for the same shared."""
        return self._reducers.setdefault((format, weighted, key), reducer)

    def _metric(
        self, scorer: Scorer, scored: ScoredOutput, format: OutputFormat, weighted: bool
    ) -> ReportedMetric:
        first, shared = read_as(format, scored, weighted), partial(self._shared, format, weighted)
        start = partial(scorer.start, format, self.model.device)
        kind = type(scorer), type(getattr(scorer, "metric", None)), weighted
        if (statistic := _closed_form(start(), first, shared)) is not None:
            return ReportedMetric(kind, lambda sample: {None: statistic(sample)})
        resampler = shared(start, Resampler(start, self.sampling, self.positional))
        return ReportedMetric((kind, self.positional), resampler.statistics)

    def statistics(self, metrics: dict[str, ReportedMetric], sample: Sample) -> dict[str, Statistic]:
        """By log key. The items of a metric that returns a dict have keys of their own."""
        return {
            key if item is None else f"{key}_{item}" if f"{key}_{item}" in self.logs else item: statistic
            for key, metric in metrics.items()
            for item, statistic in metric.statistics(sample).items()
        }

    def as_logged(self, metrics: dict[str, ReportedMetric], whole: Sample) -> dict[str, Statistic]:
        """The statistics of compiled metrics that agree with `evaluate`, at its values.

        One that disagrees depends on the batches, or on code that a report cannot run again.
        """
        return {
            key: statistic._replace(value=np.asarray(self.logs[key])[()])
            for key, statistic in self.statistics(metrics, whole).items()
            if key in self.logs
            and np.shape(statistic.value) == np.shape(self.logs[key])
            and np.allclose(statistic.value, self.logs[key], rtol=1e-4, atol=1e-6, equal_nan=True)
        }

    def own_logs(self) -> dict[str, Any]:
        """What `evaluate` gives for this output."""
        if self.losses is None or self.loss_key == "loss":
            return self.logs
        return {key: value for key, value in self.logs.items() if key in (self.loss_key, *self.compiled)}
