"""Tallies of the user's own metrics add the rows of other tallies to theirs."""

import pytest
import torch
import torchmetrics

from torchfit._base.contracts import ScoredOutput
from torchfit._base.output_format import OutputFormat
from torchfit.metrics import Mean, MeanAbsoluteError, Metric
from torchfit.metrics._adapters import as_scorers
from torchfit.metrics._base import AlignedRows

OUTPUT, TARGET = (
    torch.tensor([[1.0], [4], [2], [8], [5], [7]]),
    torch.tensor([[2.0], [3], [3], [5], [5], [9]]),
)


class WorstError(Metric):
    def reset_state(self):
        self.worst = 0.0

    def update_state(self, y_true, y_pred):
        self.worst = max(self.worst, float((y_true - y_pred).abs().max()))

    def merge_state(self, metrics):
        self.worst = max(one.worst for one in (self, *metrics))

    def result(self):
        return self.worst


def in_three_parts(metric):
    scorer, format = as_scorers(metric, None)[0], OutputFormat("values")
    first, second, third, whole = (scorer.start(format, torch.device("cpu")) for _ in range(4))
    for tally, *pair in zip((first, second, third), OUTPUT.split(2), TARGET.split(2), strict=True):
        tally.add(AlignedRows(ScoredOutput(format, *pair)))
        whole.absorb(tally.state_dict())
    return float(whole.result())


def test_stacked_torchmetrics_states():
    expected = torch.corrcoef(torch.cat([OUTPUT, TARGET], 1).T)[0, 1].item()
    assert in_three_parts(torchmetrics.PearsonCorrCoef()) == pytest.approx(expected)


def test_a_metric_with_merge_state():
    assert in_three_parts(WorstError()) == 3


def test_the_variables_of_a_keras_metric(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    assert in_three_parts(keras.metrics.MeanAbsoluteError()) == pytest.approx(8 / 6)


class Composed(Metric):
    """Its state is in other metrics, a dict and a set."""

    def __init__(self):
        super().__init__()
        self.absolute, self.others = MeanAbsoluteError(), [Mean()]
        self.reset_state()

    def reset_state(self):
        self.counts, self.seen = {"rows": 0}, set()
        for one in (self.absolute, *self.others):
            one.reset_state()

    def update_state(self, y_true, y_pred):
        self.absolute.update_state(y_true, y_pred)
        self.others[0].update_state(y_pred)
        self.counts["rows"] += len(y_true)
        self.seen.update(y_true.flatten().tolist())

    def result(self):
        return (
            self.absolute.result() * self.others[0].result() + 10 * self.counts["rows"] + 100 * len(self.seen)
        )


def test_a_metric_that_is_built_from_others():
    assert in_three_parts(Composed()) == pytest.approx(8 / 6 * 4.5 + 60 + 400)
