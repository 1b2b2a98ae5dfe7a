"""One pass of one model, reduced as it goes to what its metrics and their intervals need.

Batches are joined into chunks, and each chunk goes to a few reducers. A metric's tally says which kind of
statistic it is, and so which reducer it needs; metrics of one kind share it. The others are resampled.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchfit import _calls
from torchfit._base.contracts import KEPT_ELEMENTS, Columns, ScoredOutput, StepOutput, joined
from torchfit._base.labels import check_labels
from torchfit._base.output_format import PADDING, Encoding, OutputFormat, main_tensor, same_rows, settle
from torchfit._base.tree import tensors
from torchfit.errors import unknown_name
from torchfit.metrics._base import AlignedRows, CountRatio, PlainR2, RocArea, RowMean, Scorer, read_as
from torchfit.metrics._counts import F_SCORES
from torchfit.metrics._named import lookup
from torchfit.model import Model, setup_of
from torchfit.reports._counts import Counts
from torchfit.reports._curves import Histograms, Rankings
from torchfit.reports._intervals import Linearised, Sample, Statistic
from torchfit.reports._means import Means, ResidualSample, TargetSpread
from torchfit.reports._resampling import Resampler, form_of
from torchfit.reports._sampling_units import SamplingUnits
from torchfit.reports._worst import Images, RowLosses, images_in

# Small batches, which are private copies, are reduced together once they hold this many numbers.
_CHUNK_ELEMENTS = KEPT_ELEMENTS


class Reducer(Protocol):
    def add(self, rows: AlignedRows, span: range) -> None:
        """Reduce one chunk, whose rows have these numbers in the pass."""


_Reducer = TypeVar("_Reducer", bound=Reducer)


class ReportedMetric(NamedTuple):
    kind: object  # equal for two models' metrics if they can be compared
    statistics: Callable[[Sample], dict[str | None, Statistic]]


def _inferred_format(base: OutputFormat, output: Any, target: Any) -> OutputFormat | None:
    """The task behind a loss of the user's own, if the tensors show one."""
    try:
        same_shape = same_rows(main_tensor(output).shape, target.shape)
        only_flags = bool(((target == 0) | (target == 1) | (target == PADDING)).all())
        encoding: Encoding = "values" if same_shape and not only_flags else "classes"
        format = settle(base._replace(encoding=encoding), output, target)
        check_labels(format, target)
        AlignedRows(ScoredOutput(format, output, target))
    except (AttributeError, TypeError, ValueError):
        return None
    return format


class PassRecord:
    """What one pass of `model` leaves for a report. Making it runs the pass."""

    # A classifier has the first two, and `rankings` unless it is `positional`. A regression has the last two.
    counts: Counts
    histograms: Histograms
    rankings: Rankings
    spread: TargetSpread
    residuals: ResidualSample

    def __init__(
        self, model: Model, sampling: SamplingUnits, output: str | None, batch_size: int | None
    ) -> None:
        self.model, self.sampling, self.output = model, sampling, output
        self.rows = 0
        self.format: OutputFormat | None = None  # None if the task is neither classification nor regression
        self.positional = False  # whether each row has tokens or pixels
        self.usual: dict[str, ReportedMetric] = {}  # those that every report on this task shows
        self.compiled: dict[str, ReportedMetric] = {}  # with the loss
        self.losses: RowLosses | None = None
        self._reducers: dict[tuple[OutputFormat, bool, Hashable], Any] = {}
        self._held: list[ScoredOutput] = []
        self._held_rows = self._held_elements = 0
        _, logs = _calls.evaluate(
            setup_of(model), Columns(sampling.x, sampling.y), batch_size, observer=self._observe
        )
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
    def _release(self, images: Images | None = None) -> None:
        """Hand the held batches to the reducers as one chunk."""
        span = range(self.rows, self.rows + self._held_rows)
        held, self._held = self._held, []
        self._held_rows = self._held_elements = 0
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
        """Settle the task on the first chunk, and choose how to record each metric."""
        base, output, target = scored[:3]
        objectives = setup_of(self.model).compiled.objectives
        declared = {key: one for key, one in objectives.declared().items() if one.output == self.output}
        formats = {key: settle(one.scorer.format.over(base), output, target) for key, one in declared.items()}
        stated = [base, *formats.values()]
        known = [one for one in stated if one.classifies] or [one for one in stated if one.encoding]
        self.format = format = known[0] if known else _inferred_format(base, output, target)
        main = output[0] if isinstance(output, tuple) and output else output
        self.positional = not isinstance(main, Tensor) or main.ndim > 2
        first = format and read_as(format, scored, False)
        losses = RowLosses(objectives.criteria[self.output or ""], scored, first)
        self.loss_key = "loss" if len(objectives.criteria) == 1 else f"{self.output}_loss"
        if losses.criterion is not None:
            loss = ReportedMetric(
                losses.criterion.name, lambda sample: {None: losses.means.statistic(sample)}
            )
            self.compiled[self.loss_key] = loss
        for key, (_, scorer, weighted) in declared.items():
            has_weights = weighted and scored.weight is not None
            self.compiled[key] = self._metric(scorer, scored, formats[key], has_weights)
        if format is not None and first is not None:
            names = self._start_task(format, first)
            self.usual = {name: self._metric(lookup(name), scored, format, False) for name in names}
        return losses

    def _start_task(self, format: OutputFormat, first: AlignedRows) -> list[str]:
        """Start the reducers behind the tables and charts, and name the task's usual metrics."""
        if not format.classifies:
            self.spread = self._shared(format, False, TargetSpread(first))
            self.residuals = self._shared(format, False, ResidualSample(self.sampling.seed))
            return ["mae", "rmse", "r2"]
        self.counts = self._shared(format, False, Counts(first))
        self.histograms = self._shared(format, False, Histograms(first, self.positional))
        if self.positional:  # An exact AUC would need the scores of every token or pixel.
            return ["accuracy", *F_SCORES]
        self.rankings = self._shared(format, False, Rankings(first, False), RocArea(pooled=False))
        return ["accuracy", *F_SCORES, "auc"]

    def _shared(
        self, format: OutputFormat, weighted: bool, reducer: _Reducer, key: Hashable = None
    ) -> _Reducer:
        """Have `reducer` see the pass, unless one of its type with the same `key` already does."""
        return self._reducers.setdefault((format, weighted, (type(reducer), key)), reducer)

    def _metric(
        self, scorer: Scorer, scored: ScoredOutput, format: OutputFormat, weighted: bool
    ) -> ReportedMetric:
        first = read_as(format, scored, weighted)
        start = partial(scorer.start, format, self.model.device)
        kind = type(scorer), type(getattr(scorer, "metric", None)), weighted
        statistic: Callable[[Sample], Linearised]
        match form := start().per_row(first):
            case RowMean():
                statistic = self._shared(format, weighted, Means(form), form).statistic
            case CountRatio():
                statistic = partial(self._shared(format, weighted, Counts(first)).statistic, form)
            case RocArea():
                statistic = self._shared(format, weighted, Rankings(first, form.pooled), form).statistic
            case PlainR2():
                statistic = self._shared(format, weighted, TargetSpread(first)).statistic
            case None:
                resampler = Resampler(start, self.sampling, self.positional)
                self._shared(format, weighted, resampler, start)
                return ReportedMetric((kind, self.positional), resampler.statistics)
        return ReportedMetric(kind, lambda sample: {None: statistic(sample)})

    def statistics(self, metrics: dict[str, ReportedMetric], sample: Sample) -> dict[str, Statistic]:
        """By log key. The items of a metric that returns a dict have keys of their own."""
        statistics = {}
        for key, metric in metrics.items():
            for item, statistic in metric.statistics(sample).items():
                name = key if item is None else item
                if item is not None and f"{key}_{item}" in self.logs:
                    name = f"{key}_{item}"
                statistics[name] = statistic
        return statistics

    def as_logged(self, metrics: dict[str, ReportedMetric], whole: Sample) -> dict[str, Statistic]:
        """The statistics of compiled metrics, with exactly the values that `evaluate` gives.

        One that disagrees is left out: it depends on the batches, or on code that a report cannot run again.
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
