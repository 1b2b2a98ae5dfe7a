"""Intervals beside SciPy's, and their coverage in simulation."""

import numpy as np
import pytest
import torch
import torchmetrics
from scipy import stats
from scipy.special import softmax
from sklearn import metrics
from torch import nn

import torchfit
from benchmarks.interval_coverage import SCENARIOS, simulate
from tests.reports.support import SPARSE, cancer, diabetes, digits, noisy_logits, passing_on
from torchfit.reports import _resampling


@pytest.fixture(autouse=True)
def _fewer_resamples(monkeypatch):
    monkeypatch.setattr(_resampling, "RESAMPLES", 300)


def wilson(hits, trials, confidence=0.95):
    return pytest.approx(tuple(stats.binomtest(hits, trials).proportion_ci(confidence, "wilson")))


def width(estimate):
    return estimate.high - estimate.low


def bootstrap_width(score, rows):
    generator = np.random.default_rng(1)
    return 2 * 1.96 * np.std([score(generator.integers(rows, size=rows)) for _ in range(150)])


@pytest.mark.parametrize("confidence", [0.8, 0.95])
def test_proportions_have_wilsons_interval(confidence):
    logits, y = cancer()
    model = passing_on("binary_crossentropy", [torchfit.metrics.Recall(name="found")])
    report = model.report(logits, y, confidence=confidence)
    assert report.metrics["found"] == pytest.approx(report.metrics["recall"])
    (true_negatives, false_positives), (false_negatives, hits) = metrics.confusion_matrix(y, logits > 0)
    assert report.metrics["accuracy"][1:] == wilson(true_negatives + hits, len(y), confidence)
    assert report.metrics["precision"][1:] == wilson(hits, hits + false_positives, confidence)
    assert report.per_class[1]["recall"][1:] == wilson(hits, hits + false_negatives, confidence)


def test_a_perfect_score_is_not_certain():
    report = passing_on("binary_crossentropy").report([5.0] * 4 + [-5.0] * 16, [1] * 4 + [0] * 16)
    assert report.metrics["accuracy"][1:] == wilson(20, 20)
    for key in ("precision", "recall", "f1", "auc"):
        assert report.metrics[key][1:] == wilson(4, 4)


def test_a_score_of_zero_is_not_certain():
    report = passing_on("binary_crossentropy").report([-5.0] * 20, [1] * 4 + [0] * 16)
    assert report.metrics["recall"][1:] == wilson(0, 4)
    # F1 is 2J / (1 + J), where the Jaccard index J is a proportion of the hits and errors.
    jaccard = report.metrics["recall"].high
    assert report.metrics["f1"][1:] == pytest.approx((0, 2 * jaccard / (1 + jaccard)))
    assert np.isnan(report.metrics["precision"]).all()


def test_classes_of_one_row_do_not_look_certain():
    y, right = np.arange(100), np.arange(100) < 70
    report = passing_on().report(np.eye(100)[np.where(right, y, 0)], y)
    assert report.metrics["recall"][1:] == wilson(70, 100)  # here the macro recall is the accuracy


def test_closed_forms_are_as_wide_as_a_bootstrap():
    logits, y = digits()
    guess, chances = logits.argmax(1), softmax(logits, 1)
    compiled = [
        "f1_weighted",
        torchfit.metrics.MeanIoU(10),
        torchfit.metrics.SparseTopKCategoricalAccuracy(3),
    ]
    found = passing_on(metrics=compiled).report(logits, y).metrics
    in_top = (np.argsort(-logits)[:, :3] == y[:, None]).any(1)
    references = {
        "f1": lambda i: metrics.f1_score(y[i], guess[i], average="macro"),
        "f1_weighted": lambda i: metrics.f1_score(y[i], guess[i], average="weighted"),
        compiled[1].name: lambda i: metrics.jaccard_score(y[i], guess[i], average="macro"),
        compiled[2].name: lambda i: in_top[i].mean(),
        "auc": lambda i: np.mean(
            [stats.mannwhitneyu(c[y[i] == k], c[y[i] != k])[0] / (y[i] == k).sum() / (y[i] != k).sum()
             for k, c in enumerate(chances[i].T)]
        ),
    }  # fmt: skip
    for key, score in references.items():
        assert width(found[key]) == pytest.approx(bootstrap_width(score, len(y)), rel=0.2), key


def test_regression_intervals_are_as_wide_as_a_bootstrap():
    prediction, y = diabetes()
    found = passing_on("mse").report(prediction, y).metrics
    references = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
    for key, score in zip(("mae", "rmse", "r2"), references, strict=True):
        expected = bootstrap_width(lambda i, score=score: score(y[i], prediction[i]), len(y))
        assert width(found[key]) == pytest.approx(expected, rel=0.2), key


def share_right(prediction, target):
    return (prediction.argmax(-1) == target).float().mean()


def as_dict(prediction, target):
    return {"right": share_right(prediction, target), "wrong": 1 - share_right(prediction, target)}


def test_any_metric_is_bootstrapped():
    logits, y = digits()
    micro = torchmetrics.classification.MulticlassAccuracy(10, average="micro")
    model = passing_on(metrics=[share_right, micro, as_dict, torchfit.metrics.F1Score(name="each")])
    report = model.report(logits, y)
    for key in ("share_right", "multiclass_accuracy", "right"):
        assert report.metrics[key] == pytest.approx(report.metrics["accuracy"], abs=0.012)
    by_class = np.array([one["f1"] for one in report.per_class.values()])
    assert np.transpose(report.metrics["each"]) == pytest.approx(by_class, abs=0.05)
    assert "each[9]" in str(report)


def test_many_rows_take_the_jackknife_whose_variance_is_right_on_average(monkeypatch):
    monkeypatch.setattr(_resampling, "_MOST_BOOTSTRAPPED", 100)
    model, (logits, y) = (
        passing_on("binary_crossentropy", [torchfit.metrics.Recall(0.5, name="found"), "true_positives"]),
        cancer(),
    )
    order = np.argsort(y)  # sorted rows must not look steadier than they are
    reports = [model.report(logits[order], y[order], seed=seed).metrics for seed in range(20)]
    widening = stats.t.ppf(0.975, 9) / 1.96
    hits = (logits > 0) & (y == 1)
    expected = {"found": width(reports[0]["recall"]), "true_positives": 2 * 1.96 * hits.std() * len(y) ** 0.5}
    for key, value in expected.items():
        assert np.mean([width(found[key]) for found in reports]) == pytest.approx(widening * value, rel=0.2)


def test_the_seed_alone_decides_the_resamples():
    prediction, y = diabetes()
    model = passing_on("mse", [lambda prediction, target: (prediction - target).abs().median()])
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (model.report(prediction, y, seed=seed).metrics["lambda"] for seed in (3, 3, 4))
    assert first == again != other
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


def test_copies_of_a_row_in_one_group_add_no_certainty():
    logits, y = (part[:150] for part in digits())
    model = passing_on(metrics=[share_right])
    once, rows = model.report(logits, y), np.tile(np.arange(150), 4)
    grouped = model.report(logits[rows], y[rows], groups=[f"patient {row:03}" for row in rows])
    assert grouped.groups == 150
    for key, estimate in once.metrics.items():
        assert grouped.metrics[key] == pytest.approx(estimate, abs=0.002), key
    assert width(model.report(logits[rows], y[rows]).metrics["f1"]) < 0.6 * width(once.metrics["f1"])


def test_the_tokens_of_a_row_are_one_unit():
    logits, y = (part[:150] for part in digits())
    tokens = passing_on().report(logits[:, None].repeat(6, 1), y[:, None].repeat(6, 1)).metrics
    for key, estimate in passing_on().report(logits, y).metrics.items():
        assert key == "auc" or tokens[key] == pytest.approx(estimate, abs=0.002), key


def test_any_metric_on_tokens_gets_an_interval_and_subgroups():
    logits, y = noisy_logits((80, 6), 4)
    micro = torchmetrics.classification.MulticlassAccuracy(4, average="micro")
    model, by = passing_on(metrics=[micro, share_right]), np.arange(80) % 2
    report = model.report(logits, y, by=by, groups=np.arange(80) // 2)
    for found in (report.metrics, *report.by_group.values()):
        assert found["multiclass_accuracy"] == pytest.approx(found["share_right"], abs=1e-5)
        assert found["share_right"].value == pytest.approx(found["accuracy"].value)
        assert 0.5 < width(found["share_right"]) / width(found["accuracy"]) < 2


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(weight=torch.arange(1.0, 11)),
        nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1),
        nn.MultiMarginLoss(weight=torch.arange(1.0, 11)),  # which divides by the rows, not by the weights
        lambda prediction, target: nn.functional.cross_entropy(prediction, target, reduction="none"),
    ],
)
def test_the_loss_is_that_of_evaluate(loss):
    model, data = passing_on(loss), digits()
    estimate = model.report(*data).metrics["loss"]
    assert estimate.low < estimate.value == model.evaluate(*data, verbose=0) < estimate.high


def test_sample_weights_weigh_the_loss_and_the_weighted_metrics():
    logits, y = digits()
    weight, guess = np.random.default_rng(0).exponential(size=len(y)), logits.argmax(1)
    model = passing_on(metrics=["accuracy"], weighted_metrics=["accuracy", "f1", "auc"])
    data = torch.utils.data.TensorDataset(*map(torch.tensor, (logits, y, weight)))
    found = model.report(data).metrics
    assert found["accuracy"].value == pytest.approx(np.mean(guess == y))
    assert found["f1"].value == pytest.approx(
        metrics.f1_score(y, guess, average="macro", sample_weight=weight)
    )
    assert all(one.low < one.value < one.high for one in found.values())
    expected = bootstrap_width(lambda i: np.average(guess[i] == y[i], weights=weight[i]), len(y))
    assert width(found["weighted_accuracy"]) == pytest.approx(expected, rel=0.2)


def test_what_depends_on_the_batches_has_a_value_and_no_interval():
    def spread(prediction, target):
        return (prediction - target).var(correction=0)

    model = passing_on(spread, [torchfit.metrics.BatchMean(spread)])
    report = model.report(*diabetes(), batch_size=4, by=diabetes()[1] > 100)
    for key, value in model.evaluate(*diabetes(), batch_size=4, verbose=0, return_dict=True).items():
        assert report.metrics[key] == pytest.approx((value, np.nan, np.nan), nan_ok=True)
    assert list(report.by_group[True]) == ["mae", "rmse", "r2"]


def test_one_row_has_no_interval_for_a_mean():
    report = passing_on(SPARSE, [share_right]).report([[2.0, 0.0, 0.0]], [0])
    assert np.isnan([report.metrics["loss"].low, report.metrics["share_right"].low]).all()
    assert report.metrics["accuracy"][1:] == wilson(1, 1)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_coverage_and_false_alarms(scenario):
    # Three standard deviations for 80 sets. The benchmark's 1,000 sets hold the tight bounds.
    for key, rates in simulate(scenario, sets=80, rows=500, population=100_000).items():
        assert rates.covered >= 0.875, key
        assert rates.false_alarms <= 0.125, key


def test_a_macro_interval_reaches_past_the_jackknifes_bias():
    logits, y = noisy_logits(90, 30, margin=3)
    guess = logits.argmax(1)
    estimate = passing_on().report(logits, y).metrics["f1"]
    options = {"labels": np.union1d(y, guess), "average": None, "zero_division": np.nan}
    classes = np.array(
        [metrics.f1_score(np.delete(y, row), np.delete(guess, row), **options) for row in range(90)]
    )
    assert np.isnan(classes).any()  # A class that goes with the row keeps its score.
    without = np.where(np.isnan(classes), metrics.f1_score(y, guess, **options), classes).mean(1)
    bias, variance = 89 * (without.mean() - estimate.value), 89**2 / 90 * without.var()
    trials = estimate.value * (1 - estimate.value) / variance
    # Wilson's bounds are the roots of (value - p)² = z² p (1 - p) / trials.
    pull = stats.norm.ppf(0.975) ** 2 / trials
    low, high = np.sort(np.roots([1 + pull, -2 * estimate.value - pull, estimate.value**2]))
    assert bias < -0.02
    assert estimate[1:] == pytest.approx((low, high - bias))


def test_a_small_class_that_is_all_right_does_not_look_certain():
    y = np.repeat([0, 1], [4, 2000])
    found = passing_on("binary_crossentropy", ["recall_macro"]).report(10.0 * y - 5, y).metrics
    low = stats.binomtest(4, 4).proportion_ci(method="wilson").low
    assert found["recall_macro"].low == pytest.approx((low + 1) / 2, abs=1e-4)


def test_one_positive_says_little_about_the_auc():
    estimate = (
        passing_on("binary_crossentropy").report(np.arange(1000.0), np.arange(1000) == 800).metrics["auc"]
    )
    assert estimate.low < 0.4 < estimate.value == pytest.approx(800 / 999)


@pytest.mark.parametrize("task", ["multi-class", "binary", "multi-label"])
def test_every_built_in_score_has_an_interval_and_its_value_in_subgroups(task):
    (logits, y), kinds = noisy_logits(90, 3), torchfit.metrics
    x, y = {
        "multi-class": (logits, y),
        "binary": (logits[:, 0], y == 0),
        "multi-label": (logits, np.eye(3)[y]),
    }[task]
    names = [
        f"{score}_{mean}"
        for score in ("precision", "recall", "f1")
        for mean in ("micro", "macro", "weighted")
    ]
    overlap = kinds.IoU(3, [0, 2]) if task == "multi-class" else kinds.BinaryIoU()
    objects = [
        kinds.FBetaScore("macro", 2.0),
        kinds.Precision(name="pooled"),
        kinds.AUC(name="area"),
        overlap,
    ]
    model = passing_on(SPARSE if task == "multi-class" else "binary_crossentropy", names + objects)
    by = np.arange(90) % 3 == 0
    report = model.report(x, y, by=by)
    assert all(one.low < one.value < one.high for one in report.metrics.values())
    expected = model.evaluate(x[by], y[by], verbose=0, return_dict=True)
    assert {key: report.by_group[True][key].value for key in expected} == pytest.approx(expected)
