"""Tallies of the user's own metrics add the rows of other tallies to theirs."""

import pytest
import torch
import torchmetrics

from torchfit._contracts import Scored
from torchfit._head import Head
from torchfit.metrics import Metric
from torchfit.metrics._adapters import as_scorers
from torchfit.metrics._base import Rows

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
    scorer, head = as_scorers(metric, None)[0], Head("values")
    first, *others = (scorer.start(head, torch.device("cpu")) for _ in range(3))
    for tally, *pair in zip((first, *others), OUTPUT.split(2), TARGET.split(2), strict=True):
        tally.add(Rows(Scored(head, *pair)))
    for other in others:
        first.absorb(other.state_dict())
    return float(first.result())


def test_stacked_torchmetrics_states():
    expected = torch.corrcoef(torch.cat([OUTPUT, TARGET], 1).T)[0, 1].item()
    assert in_three_parts(torchmetrics.PearsonCorrCoef()) == pytest.approx(expected)


def test_a_metric_with_merge_state():
    assert in_three_parts(WorstError()) == 3


def test_the_variables_of_a_keras_metric(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    assert in_three_parts(keras.metrics.MeanAbsoluteError()) == pytest.approx(8 / 6)
