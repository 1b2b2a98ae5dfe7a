"""The sink of training and evaluation: losses and metrics over one pass."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import Direction, Logs, LossTerm, ScoredOutput, StepOutput
from torchfit._base.devices import fetch, is_host
from torchfit._base.late_checks import check_later, run_late_checks
from torchfit._base.output_format import OutputFormat
from torchfit._base.torch_internals import is_view
from torchfit._base.tree import map_tensors, tensors, to_numpy
from torchfit._base.undo import Undo
from torchfit.errors import NonFiniteError, ignored_warnings
from torchfit.metrics._base import Scorer, Tally, read_as, settle_metric
from torchfit.metrics._functions import FunctionTally
from torchfit.metrics._keras_style import (
    keras_style_state,
    merge_keras_style,
    move_totals,
    set_keras_style_state,
)

# Values on an accelerator are fetched together once this many wait, since each fetch stalls it.
_PENDING_TERMS = 128


def _lasting(value: Tensor) -> Tensor:
    """Copy `value` if it may be a parameter, a buffer or a view of one, which change before the fetch."""
    return value.detach() if value.grad_fn is not None and not is_view(value) else value.detach().clone()


class TermMeans:
    """The exact mean of each loss or other scalar over one pass, summed in float64 on the host.

    With `must_be_finite`, a loss that is not finite is an error.
    """

    def __init__(self, must_be_finite: bool) -> None:
        self.must_be_finite = must_be_finite
        self.steps = 0
        self.sums: dict[str, list[float]] = {}  # total, size and first factor by key
        # A callback may change a loss's factor during the pass. This holds what that has added to the total.
        self.drifts: dict[str, float] = {}
        self.pending: list[tuple[int, str, LossTerm]] = []

    def add(self, terms: Mapping[str, LossTerm]) -> None:
        self.steps += 1
        for key, term in terms.items():
            value = term.value
            if not isinstance(value, Tensor):
                self._add(self.steps, key, term, value, float(term.size))
            elif value.is_cpu:
                self._add(self.steps, key, term, value.item(), float(term.size))
            else:
                self.sums.setdefault(key, [0.0, 0.0, term.factor])
                self.pending.append((self.steps, key, LossTerm(_lasting(value), *term[1:])))
        if self.pending and (self.steps == 1 or len(self.pending) >= _PENDING_TERMS):
            self._fetch()

    def _add(self, step: int, key: str, term: LossTerm, value: float, size: float) -> None:
        sums = self.sums.setdefault(key, [0.0, 0.0, term.factor])
        if size:  # a batch of padding alone has no mean
            total = value if term.summed else value * size
            sums[0] += total
            sums[1] += size
            if term.factor != sums[2]:
                self.drifts[key] = self.drifts.get(key, 0.0) + (term.factor - sums[2]) * total
            if not math.isfinite(value) and self.must_be_finite and term.factor:
                raise NonFiniteError(
                    f"The {key} is {value} at step {step}. Lower the learning rate, scale the inputs, or "
                    "clip with `global_clipnorm`."
                )

    def _fetch(self) -> None:
        run_late_checks()  # These go first, since a wrong label would explain a wrong loss.
        if not self.pending:
            return
        pending, self.pending = self.pending, []
        waiting = [n for _, _, term in pending for n in term[:2] if isinstance(n, Tensor)]
        fetched = map(float, fetch(waiting))
        for step, key, term in pending:
            value = next(fetched)
            size = next(fetched) if isinstance(term.size, Tensor) else term.size
            self._add(step, key, term, value, size)

    def result(self) -> Logs:
        """Each term's mean, after "loss": their sum weighted by their factors."""
        self._fetch()
        means = {key: total / size if size else math.nan for key, (total, size, _) in self.sums.items()}
        shares = [factor * means[key] for key, (_, size, factor) in self.sums.items() if factor and size]
        shares += [drift / self.sums[key][1] for key, drift in self.drifts.items()]
        if not (shares or any(factor for _, _, factor in self.sums.values())):
            return means
        means.pop("loss", None)
        return {"loss": sum(shares) if shares else math.nan, **means}

    def state_dict(self) -> dict[str, Any]:
        self._fetch()
        sums = {key: list(sums) for key, sums in self.sums.items()}
        return {"steps": self.steps, "sums": sums, "drifts": dict(self.drifts)}

    def absorb(self, state: dict[str, Any]) -> None:
        """Add the rows of another process."""
        for key, (total, size, factor) in state["sums"].items():
            sums = self.sums.setdefault(key, [0.0, 0.0, factor])
            sums[0] += total
            sums[1] += size
        for key, drift in state.get("drifts", {}).items():  # Release 0.1.0 did not save them.
            self.drifts[key] = self.drifts.get(key, 0.0) + drift

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.sums, self.drifts = state["steps"], {}, {}
        self.absorb(state)


class Declared(NamedTuple):
    """One compiled metric."""

    output: str
    scorer: Scorer
    weighted: bool


class Tracker:
    """Updates every metric on every batch.

    `declared` is read at the first batch, which settles how many outputs there are. `own` are Keras-style
    metrics that the user's step updates itself; they are reset and logged here.
    """

    def __init__(
        self,
        declared: Callable[[], Mapping[str, Declared]],
        device: torch.device,
        *,
        training: bool,
        own: Mapping[str, Any],
    ) -> None:
        self.declared, self.device, self.training, self.own = declared, device, training, own
        self.formats: dict[str, OutputFormat] = {}
        # Metrics with the same output, format and weighting share one conversion of each batch.
        self.readers: dict[tuple[str, OutputFormat, bool], list[str]] = {}
        self.terms = TermMeans(training)
        self.tallies: dict[str, Tally] = {}
        # For each key that the step returns, the `own` metrics whose result has equalled it on every batch.
        self.echoes: dict[str, list[str]] = {}
        self.values: Logs = {}  # the last result, with a dict-valued metric still under its own key
        self.observers: list[Callable[[StepOutput], None]] = []

    def reset(self) -> None:
        self.terms = TermMeans(self.training)
        self.tallies, self.echoes = {}, {}
        for metric in self.own.values():
            metric.reset_state()
            if not is_host(self.device):
                move_totals(metric, self.device)

    def add(self, output: StepOutput) -> None:
        self.terms.add(output.terms)
        for observer in self.observers:
            observer(output)
        if self.own:
            self._find_echoes(output.terms)
        if output.scored:
            self._take(output.scored)

    def _take(self, scored: Mapping[str, ScoredOutput]) -> None:
        self.score(scored, self.tallies)

    def _find_echoes(self, terms: Mapping[str, LossTerm]) -> None:
        """A Keras step returns the running results of its own metrics, which must not be averaged again."""
        for key in terms.keys() - self.own.keys():
            value = terms[key].value
            for name in [*self.echoes.setdefault(key, [*self.own])]:
                result = self.own[name].result()
                if isinstance(value, Tensor) and isinstance(result, Tensor) and result.device == value.device:
                    check_later(partial(self._note_echo, key, name), (result == value).all())
                else:
                    self._note_echo(key, name, bool(np.array_equal(_plain(result), _plain(value))))

    def _note_echo(self, key: str, name: str, is_equal: bool) -> None:
        self.echoes[key] = [one for one in self.echoes.get(key, ()) if is_equal or one != name]

    def score(self, scored: Mapping[str, ScoredOutput], tallies: dict[str, Tally]) -> None:
        if not (tallies and self.readers):
            self._start(scored, tallies)
        for (name, format, weighted), keys in self.readers.items():
            try:
                rows = read_as(format, scored[name], weighted)
            except ValueError as error:
                raise _misfit(keys[0], error) from error
            for key in keys:
                tallies[key].add(rows)

    def _start(self, scored: Mapping[str, ScoredOutput], tallies: dict[str, Tally]) -> None:
        self.readers = {}
        for key, (name, scorer, weighted) in self.declared().items():
            if name not in scored:  # An auxiliary output may be absent in eval mode.
                continue
            if key not in self.formats:
                try:
                    self.formats[key] = settle_metric(scorer, scored[name])
                except ValueError as error:
                    raise _misfit(key, error) from error
            if key not in tallies:
                tallies[key] = scorer.start(self.formats[key], self.device)
            self.readers.setdefault((name, self.formats[key], weighted), []).append(key)

    def probe(self, output: StepOutput, num_batches: int | None) -> None:
        """Try the metrics on the first batch, so that a mistake shows before the first update."""
        trial: dict[str, Tally] = {}
        with ignored_warnings():
            if output.scored:
                self._start(output.scored, trial)
                for tally in trial.values():
                    tally.is_trial = True
                self.score(output.scored, trial)
        for tally in trial.values():
            if isinstance(tally, FunctionTally):
                tally.check_memory(num_batches or 1)

    def label_formats(self) -> list[tuple[str, OutputFormat]]:
        """The name of each metric's output, with the format in which the metric reads it."""
        return [(self.declared()[key].output, format) for key, format in self.formats.items()]

    def directions(self) -> dict[str, Direction | None]:
        return {key: metric.scorer.direction for key, metric in self.declared().items()}

    def knows_all_keys(self) -> bool:
        """False if a metric may turn out to give a dict of values."""
        scorers = [metric.scorer for metric in self.declared().values()]
        return all(one.rowwise or not getattr(one, "gives_dict", True) for one in scorers)

    def running(self) -> Logs:
        values = self.terms.result()
        with ignored_warnings():
            for key, tally in self.tallies.items():
                with suppress(ValueError):  # too few rows as yet for a score such as R²
                    if tally.running:
                        values[key] = _plain(tally.result())
        return _flattened(values | self._own_values())

    def result(self) -> Logs:
        terms = self.terms.result()
        losses = {key: value for key, value in terms.items() if key == "loss" or self.terms.sums[key][2]}
        metrics = {key: _plain(tally.result()) for key, tally in self.tallies.items()}
        others = {key: value for key, value in terms.items() if key not in metrics}
        self.values = losses | metrics | others | self._own_values()
        return _flattened(self.values)

    def _own_values(self) -> Logs:
        values = {key: _plain(metric.result()) for key, metric in self.own.items()}
        return values | {key: values[names[0]] for key, names in self.echoes.items() if names}

    def state_dict(self) -> dict[str, Any]:
        own = {key: keras_style_state(metric) for key, metric in self.own.items()}
        return {
            "terms": self.terms.state_dict(),
            "heads": {key: tuple(format) for key, format in self.formats.items()},
            "tallies": {key: tally.state_dict() for key, tally in self.tallies.items()},
            "echoes": dict(self.echoes),
            "own": own,
            "own on the device": [not tensor.is_cpu for tensor in tensors(own)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self.terms.load_state_dict(state["terms"])
        self.echoes = dict(state["echoes"])
        self.formats = {key: OutputFormat(*fields) for key, fields in state["heads"].items()}
        for key, saved in state["tallies"].items():
            self.tallies[key] = self.declared()[key].scorer.start(self.formats[key], self.device)
            self.tallies[key].absorb(saved)
        # A backup's tensors load on the host, but the user's step expects each where it was.
        places = iter(state.get("own on the device", ()))
        own = map_tensors(lambda one: one.to(self.device) if next(places, False) else one, state["own"])
        for key, saved in own.items():
            set_keras_style_state(self.own[key], saved)

    def saved_own_metrics(self) -> Undo:
        """What undoes the updates that the user's step makes to its own metrics."""
        saved = copy.deepcopy({key: keras_style_state(metric) for key, metric in self.own.items()})

        def undo() -> None:
            for key, state in saved.items():
                self.own[key].reset_state()
                set_keras_style_state(self.own[key], state)

        return undo

    def summary(self, *, running: bool) -> dict[str, Any]:
        """This process's state, for `joined`. With `running`, it omits metrics that wait for the end."""
        state = Tracker.state_dict(self)
        kept = {key: one for key, one in state["tallies"].items() if self.tallies[key].running or not running}
        return state | {"tallies": kept}

    def joined(self, summaries: Sequence[dict[str, Any]]) -> Tracker:
        """A tracker that has seen the rows of all `summaries`."""
        summaries = sorted(summaries, key=lambda one: not one["tallies"])  # a process may have had no rows
        whole = Tracker(self.declared, self.device, training=self.training, own=copy.deepcopy(self.own))
        whole.load_state_dict(summaries[0])
        for summary in summaries[1:]:
            # A backup may leave the task unsaid, which contradicts none.
            tasks = {key: OutputFormat(*fields).task for key, fields in summary["heads"].items()}
            if any(len({task, whole.formats[key].task} - {None}) > 1 for key, task in tasks.items()):
                raise ValueError(
                    "The targets of one process hold one class per row, and those of another do not. Say "
                    "which is meant, as in compile(task='multilabel')."
                )
            whole.terms.absorb(summary["terms"])
            for key, saved in summary["tallies"].items():
                whole.tallies[key].absorb(saved)
            for key, saved in summary["own"].items():
                merge_keras_style(whole.own[key], saved)
        return whole


def _misfit(key: str, error: ValueError) -> ValueError:
    return ValueError(f"The metric {key!r} does not suit these targets: remove it or choose another. {error}")


def _plain(value: Any) -> Any:
    """A metric's result as a Python float, a NumPy array, or a dict or list of those."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        value = to_numpy(value)
    elif isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    elif isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    array = np.array(value)
    return float(array.item()) if array.size == 1 else array


def _flattened(values: Logs) -> Logs:
    """Log each item of a dict under its own name, with the metric's key in front if that name is taken."""
    logs: Logs = {}
    for key, value in values.items():
        items = value if isinstance(value, dict) else {key: value}
        for name, item in items.items():
            clashes = name != key and (name in values or name in logs)
            logs[f"{key}_{name}" if clashes else name] = item
    return logs
