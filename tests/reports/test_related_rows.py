"""Intervals of metrics that compare rows with each other, for which a resample's copies are no new rows."""

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from tests.reports.support import diabetes, passing_on
from torchfit.reports import _resampling


def pull(embedding, label):
    return embedding.square().mean()


def nearest_is_kin(embedding, label):
    distances = torch.cdist(embedding, embedding).fill_diagonal_(torch.inf)
    return (label[distances.argmin(1)] == label).double().mean()


def clusters(seed, rows=120, spread=0.7):
    random = np.random.default_rng(seed)
    y = random.integers(4, size=rows)
    return (np.eye(4)[y] * 1.5 + spread * random.normal(size=(rows, 4))).astype(np.float32), y


def by_numpy(x, y):
    distances = np.linalg.norm(x[:, None] - x, axis=2) + np.diag(np.full(len(x), np.inf))
    return np.mean(y[distances.argmin(1)] == y)


def test_a_retrieval_interval_covers_the_mean_over_test_sets():
    truth = np.array([by_numpy(*clusters(seed)) for seed in range(100, 400)])
    model = passing_on(pull, [nearest_is_kin])
    found = [model.report(*clusters(seed)).metrics["nearest_is_kin"] for seed in range(30)]
    assert found[0].value == pytest.approx(by_numpy(*clusters(0)))
    assert all(low < value < high for value, low, high in found)
    assert sum(low < truth.mean() < high for _, low, high in found) >= 27
    assert 1 < np.mean([high - low for _, low, high in found]) / (2 * 1.96 * truth.std()) < 1.7


def test_so_do_those_of_groups_subgroups_and_the_items_of_a_dict():
    def both(embedding, label):
        return {"kin": nearest_is_kin(embedding, label), "mean": embedding.mean()}

    x, y = clusters(0, spread=3)
    report = passing_on(pull, [both]).report(x, y, groups=np.arange(120) // 2, by=np.arange(120) // 60)
    for metrics in (report.metrics, *report.by_group.values()):
        assert all(low < value < high for value, low, high in (metrics["kin"], metrics["mean"]))


class Columns(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.start = start

    def forward(self, x):
        return x[:, self.start : self.start + 4]


@pytest.mark.parametrize("spread", [0.01, 0.4])
def test_a_comparison_holds_its_difference(spread):
    """With no spread to speak of one model is always right, and copies change nothing for it alone."""
    (blurred, y), (sharp, _) = clusters(0, spread=2), clusters(0, spread=spread)
    a, b = (passing_on(pull, [nearest_is_kin], Columns(start)) for start in (0, 4))
    gain = torchfit.compare(a, b, np.hstack([blurred, sharp]), y).metrics["nearest_is_kin"]
    assert gain.value == pytest.approx(by_numpy(sharp, y) - by_numpy(blurred, y))
    assert 0 < gain.low < gain.value < gain.high
    assert gain.p_value < 0.01


def test_a_count_of_different_rows_holds_its_value():
    def different(prediction, target):
        return len(prediction.unique())

    value, low, high = passing_on("mse", [different]).report(*diabetes()).metrics["different"]
    assert low <= value <= high


@pytest.mark.parametrize("summary", [torch.mean, torch.sum, torch.std, torch.median, torch.max])
def test_a_summary_of_single_rows_is_still_bootstrapped(summary, monkeypatch):
    monkeypatch.setattr(_resampling, "RESAMPLES", 100)
    calls = []

    def metric(prediction, target):
        calls.append(len(target))
        return summary((prediction - target).abs())

    passing_on("mse", [metric]).report(*diabetes())
    assert len(calls) > 100
