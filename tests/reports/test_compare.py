import json

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import torchfit
from benchmarks.interval_coverage import Pick
from tests.reports.support import SPARSE, cancer, diabetes, digits, noisy_logits, passing_on


def pair(loss=SPARSE, metrics=None):
    return [passing_on(loss, metrics, Pick(which)) for which in (0, 1)]


def with_noise(outputs, scale):
    noise = np.random.default_rng(0).normal(size=outputs.shape) * scale
    return np.stack([outputs + noise, outputs], 1).astype(np.float32)


def test_the_difference_is_b_minus_a():
    logits, y = digits()
    x = with_noise(logits, 2)
    found = torchfit.compare(*pair(), x, y).metrics
    before, after = (metrics.f1_score(y, x[:, which].argmax(1), average="macro") for which in (0, 1))
    assert list(found) == ["loss", "accuracy", "precision", "recall", "f1", "auc"]
    assert (found["f1"].value, found["f1"].a, found["f1"].b) == pytest.approx((after - before, before, after))
    assert 0 < found["f1"].low < found["f1"].value < found["f1"].high
    assert found["f1"].p_value < 0.001
    assert found["loss"].high < 0


def test_a_mean_has_the_paired_t_test():
    prediction, y = diabetes()
    x = with_noise(prediction, 12)
    found = torchfit.compare(*pair("mse"), x, y, confidence=0.9).metrics["mae"]
    expected = stats.ttest_rel(abs(x[:, 1] - y), abs(x[:, 0] - y))
    assert found.p_value == pytest.approx(expected.pvalue, abs=0.002)
    assert found[1:3] == pytest.approx(tuple(expected.confidence_interval(0.9)), abs=0.01)


@pytest.mark.parametrize(("gained", "lost"), [(4, 0), (8, 2), (40, 22)])
def test_accuracy_is_judged_much_as_by_mcnemars_exact_test(gained, lost):
    x = np.array([[-1.0, 1]] * gained + [[1.0, -1]] * lost + [[1.0, 1]] * 300)
    found = torchfit.compare(*pair("binary_crossentropy"), x, np.ones(len(x))).metrics["accuracy"]
    exact = stats.binomtest(gained, gained + lost).pvalue
    assert exact / 2 < found.p_value < exact * 1.1
    assert (found.low > 0) == (found.p_value < 0.05) == (exact < 0.05)


def share_right(prediction, target):
    return (prediction.argmax(-1) == target).float().mean()


@pytest.mark.parametrize("shape", [200, (40, 5)])
def test_a_model_does_not_differ_from_itself(shape):
    model = passing_on(metrics=[share_right])
    found = torchfit.compare(model, model, *noisy_logits(shape, 3), seed=None).metrics
    assert "share_right" in found
    assert {one[:4] for one in found.values()} == {(0, 0, 0, 1)}


def test_a_function_is_resampled_in_pairs():
    logits, y = digits()
    found = torchfit.compare(*pair(metrics=[share_right]), with_noise(logits, 0.7), y).metrics
    assert found["share_right"][:3] == pytest.approx(found["accuracy"][:3], abs=0.005)
    assert found["share_right"].p_value == pytest.approx(found["accuracy"].p_value, abs=0.1)


def test_groups_are_the_units():
    prediction, y = diabetes()
    x, rows = with_noise(prediction, 12), np.repeat(np.arange(len(y)), 3)
    once, grouped = (
        torchfit.compare(*pair("mse"), x, y),
        torchfit.compare(*pair("mse"), x[rows], y[rows], groups=rows),
    )
    assert grouped.metrics["mae"] == pytest.approx(once.metrics["mae"])


class TwoUnits(nn.Module):
    def forward(self, logits):
        return torch.stack([0 * logits, logits], 1)


def test_one_unit_pairs_with_two_and_unlike_losses_are_left_out():
    a, b = passing_on("binary_crossentropy", ["f1_macro"]), passing_on(module=TwoUnits())
    found = torchfit.compare(a, b, *cancer()).metrics
    assert list(found) == ["accuracy", "precision", "recall", "f1", "auc"]
    assert [one[:4] for one in found.values()] == [pytest.approx((0, 0, 0, 1))] * 5


def test_a_random_sampler_gives_both_models_the_same_rows():
    data = TensorDataset(*map(torch.tensor, digits()))
    loader = DataLoader(data, 16, sampler=RandomSampler(data, replacement=True, num_samples=100))
    comparison = torchfit.compare(passing_on(), passing_on(), loader)
    assert (comparison.rows, comparison.metrics["loss"].value) == (100, 0)


def test_it_prints_and_saves(tmp_path):
    logits, y = digits()
    comparison = torchfit.compare(*pair(), with_noise(logits, 2), y)
    accuracy = comparison.metrics["accuracy"]
    assert f"{accuracy.value:.4f}" in str(comparison)
    comparison.save(tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["metrics"]["accuracy"] == accuracy._asdict()
    assert "p-value" in comparison._repr_html_()


class Reshuffled:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        order = self.generator.permutation(100)
        yield tuple(torch.tensor(part[order]) for part in digits())


def test_what_cannot_be_paired_is_refused():
    model, (logits, y) = passing_on(), digits()
    with pytest.raises(ValueError, match="`a` predicts 10 classes, and `b` 12 classes"):
        torchfit.compare(model, passing_on(module=nn.Linear(10, 12)), logits, y)
    with pytest.raises(ValueError, match="`b` values of width 1"):
        torchfit.compare(model, passing_on("mse", module=nn.Linear(10, 1)), logits, y)
    with pytest.raises(ValueError, match="same rows in the same order"):
        torchfit.compare(model, model, Reshuffled())
    with pytest.raises(ValueError, match="only once"):
        torchfit.compare(model, model, iter(Reshuffled()))
    with pytest.raises(TypeError, match=r"`b` must be a compiled torchfit\.Model"):
        torchfit.compare(model, nn.Identity(), logits, y)
    with pytest.raises(ValueError, match="`groups` has 3 values"):
        torchfit.compare(model, model, logits, y, groups=[1, 2, 3])
