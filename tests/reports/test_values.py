"""Every value of a report, beside scikit-learn's."""

import gc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit, log_softmax, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve
from torch import nn

import torchfit
from tests.reports.support import SPARSE, cancer, diabetes, digits, noisy_logits, passing_on, values
from torchfit.reports import _pass_record


def close(expected):
    return pytest.approx(expected, rel=1e-6, abs=1e-6, nan_ok=True)


def scores(y, guess, average="macro"):
    found = metrics.precision_recall_fscore_support(y, guess, average=average, zero_division=np.nan)
    return {"accuracy": np.mean(y == guess), **dict(zip(("precision", "recall", "f1"), found, strict=False))}


def assert_per_class(report, y, guess):
    labels = range(len(report.per_class))
    expected = metrics.precision_recall_fscore_support(y, guess, labels=labels, zero_division=np.nan)
    for key, column in zip(("precision", "recall", "f1"), expected, strict=False):
        assert [one[key].value for one in report.per_class.values()] == close(column.tolist())
    assert [one["support"] for one in report.per_class.values()] == expected[3].tolist()


@pytest.fixture(params=[64, 1 << 17], ids=["many chunks", "one chunk"])
def _chunks(request, monkeypatch):
    monkeypatch.setattr(_pass_record, "_CHUNK_ELEMENTS", request.param)


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize("kind", ["sparse", "one-hot", "softmax", "log-softmax", "function"])
def test_multi_class(kind):
    logits, y = digits()
    model = {
        "sparse": passing_on(),
        "one-hot": passing_on("categorical_crossentropy"),
        "softmax": passing_on(module=nn.Softmax(-1)),
        "log-softmax": passing_on(nn.NLLLoss(), module=nn.LogSoftmax(-1)),
        "function": passing_on(lambda prediction, target: F.cross_entropy(prediction, target)),
    }[kind]
    logits = logits / 4  # no probability is small enough to be clipped
    report = model.report(logits, np.eye(10)[y] if kind == "one-hot" else y, batch_size=50)
    chances, guess = softmax(logits, 1), logits.argmax(1)
    auc = metrics.roc_auc_score(y, chances, multi_class="ovr", average=None)
    expected = {"loss": metrics.log_loss(y, chances), **scores(y, guess), "auc": auc.mean()}
    assert report.task == "multi-class"
    assert values(report.metrics) == close(expected)
    assert all(one.low < one.value < one.high for one in report.metrics.values())
    assert_per_class(report, y, guess)
    assert [one["auc"].value for one in report.per_class.values()] == close(auc.tolist())
    assert np.array_equal(report.confusion_matrix, metrics.confusion_matrix(y, guess))
    assert report.baseline == close({**scores(y, np.full_like(y, np.bincount(y).argmax())), "auc": 0.5})
    observed, predicted = calibration_curve(guess == y, chances.max(1), n_bins=10)
    assert report.calibration.observed == close(observed)
    assert report.calibration.predicted == close(predicted)
    losses = -log_softmax(logits, 1)[np.arange(len(y)), y]
    worst = [(i, close(losses[i]), str(y[i]), str(guess[i])) for i in np.argsort(-losses)[:5]]
    assert report.worst(5) == worst


@pytest.mark.parametrize("kind", ["flat", "column", "two units"])
def test_binary(kind):
    logits, y = cancer()
    x = {"flat": logits, "column": logits[:, None], "two units": np.c_[0 * logits, logits]}[kind]
    model = passing_on(SPARSE if kind == "two units" else "binary_crossentropy")
    report = model.report(x, y, class_names=["malignant", "benign"])
    chances, guess = expit(logits), (logits > 0).astype(int)
    expected = {**scores(y, guess, "binary"), "auc": metrics.roc_auc_score(y, logits)}
    assert report.task == "binary"
    assert values(report.metrics) == close({"loss": metrics.log_loss(y, chances), **expected})
    assert_per_class(report, y, guess)
    assert report.per_class["malignant"]["auc"] == close(report.metrics["auc"])
    assert np.array_equal(report.confusion_matrix, metrics.confusion_matrix(y, guess))
    assert report.baseline == close({**scores(y, np.ones_like(y), "binary"), "auc": 0.5})
    [(name, curve)] = report.curves.items()
    rates = metrics.roc_curve(y, chances, drop_intermediate=False)
    assert name == "benign"
    assert np.stack([curve.false_positive_rate, curve.recall, curve.threshold]) == close(
        np.stack(rates)[:, 1:]
    )
    assert curve.precision == close(metrics.precision_recall_curve(y, chances)[0][-2::-1])
    assert report.calibration.observed == close(calibration_curve(y, chances, n_bins=10)[0])
    worst = report.worst(1)[0]
    assert (worst.target, worst.prediction) == (("malignant", "benign")[:: -1 if y[worst.index] else 1])


@pytest.mark.usefixtures("_chunks")
def test_multi_label():
    logits, digit = digits()
    y = np.c_[digit % 2, digit > 4, digit == 3].astype(int)
    logits = (
        np.round(softmax(logits, 1) @ np.c_[np.arange(10) % 2, np.arange(10) > 4, np.arange(10) == 3] * 8) - 4
    )
    report = passing_on("binary_crossentropy").report(logits, y, class_names=["odd", "large", "three"])
    guess = (logits > 0).astype(int)
    expected = {**scores(y, guess), "auc": metrics.roc_auc_score(y, logits)}
    assert report.task == "multi-label"
    assert values(report.metrics) == close(
        {"loss": metrics.log_loss(y.ravel(), expit(logits).ravel()), **expected}
    )
    assert_per_class(report, y, guess)
    assert np.array_equal(report.confusion_matrix, metrics.multilabel_confusion_matrix(y, guess))
    majority = np.broadcast_to(y.mean(0) > 0.5, y.shape).astype(int)
    assert report.baseline == close({**scores(y, majority), "auc": 0.5})
    worst = report.worst(1)[0]
    assert worst.target == np.array(["odd", "large", "three"])[y[worst.index] == 1].tolist()


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize("columns", [1, 2])
def test_regression(columns):
    prediction, y = diabetes()
    if columns == 2:
        prediction, y = np.c_[prediction, prediction / 2], np.c_[y, y / 4 + 30]
    report = passing_on("mse").report(prediction, y)

    def expected(prediction):
        return {
            "mae": metrics.mean_absolute_error(y, prediction),
            "rmse": metrics.mean_squared_error(y, prediction) ** 0.5,
            "r2": metrics.r2_score(y, prediction),
        }

    assert report.task == "regression"
    assert values(report.metrics) == close({"loss": np.mean((y - prediction) ** 2), **expected(prediction)})
    assert all(one.low < one.value < one.high for one in report.metrics.values())
    assert report.baseline == close(expected(np.broadcast_to(y.mean(0), y.shape)))
    assert report.residuals.residual == close((y - prediction).ravel())
    errors = ((y - prediction) ** 2).reshape(len(y), -1).mean(1)
    assert report.worst(1) == [
        (i := errors.argmax(), close(errors[i]), y[i].tolist(), prediction[i].tolist())
    ]
    assert report.confusion_matrix is None


def test_constant_targets_score_as_in_scikit_learn():
    report = passing_on("mse").report(np.arange(4.0), np.full(4, 0.1))
    assert report.metrics["r2"].value == metrics.r2_score(np.full(4, 0.1), np.arange(4.0)) == 0


def test_a_large_regression_keeps_a_sample_of_residuals_from_all_over():
    y = np.arange(20_000.0)
    residuals = passing_on("mse").report(y - 1, y, batch_size=4096).residuals
    assert len(residuals.prediction) == 5000
    assert residuals.prediction.mean() == pytest.approx(10_000, rel=0.03)


def test_an_absent_class_is_undefined():
    logits = np.array([[3.0, 0, -5], [0, 3, -5], [3, 0, -5], [3, 0, -5]])
    report = passing_on().report(logits, [0, 1, 1, 0], class_names=["cat", "dog", "eel"])
    eel = report.per_class["eel"]
    assert eel["support"] == 0
    assert np.isnan([eel[key] for key in ("precision", "recall", "f1", "auc")]).all()
    assert report.metrics["recall"].value == 0.75
    assert ["eel", *["undefined"] * 3, "0"] in [line.split() for line in str(report).splitlines()]
    assert report.to_dict()["per_class"]["eel"]["recall"] == {"value": None, "low": None, "high": None}


def test_saturated_logits_keep_their_ranking():
    assert passing_on("binary_crossentropy").report([40.0, 50.0], [0, 1]).metrics["auc"].value == 1


def test_subgroups_equal_reports_on_their_rows():
    logits, y = digits()
    by, model = np.where(y < 3, "day", "night"), passing_on(metrics=["f1_weighted"])
    report = model.report(logits, y, by=by)
    assert report.rows_by_group == {"day": (y < 3).sum(), "night": (y >= 3).sum()}
    for name, found in report.by_group.items():
        labels, guess = y[by == name], logits[by == name].argmax(1)
        alone = model.report(logits[by == name], labels).metrics
        assert np.array(list(found.values())) == close(np.array([alone[key] for key in found]))
        assert {key: found[key].value for key in ("accuracy", "precision", "recall", "f1")} == close(
            scores(labels, guess)
        )


def test_regression_subgroups_have_their_own_mean():
    prediction, y = diabetes()
    report = passing_on("mae").report(prediction, y, by=prediction > 150)
    chosen = prediction > 150
    assert report.by_group[True]["r2"].value == close(metrics.r2_score(y[chosen], prediction[chosen]))


def test_padded_tokens_in_batches_of_several_lengths():
    batches = [noisy_logits((6, length), 4, seed=length) for length in (5, 9, 7)]
    for _, y in batches:
        y[::2, 3:] = -100
    report = passing_on().report([tuple(map(torch.tensor, batch)) for batch in batches])
    logits, y = (np.concatenate([batch[part][batch[1] >= 0] for batch in batches]) for part in (0, 1))
    expected = {"loss": metrics.log_loss(y, softmax(logits, 1)), **scores(y, logits.argmax(1))}
    assert (report.rows, values(report.metrics)) == (18, close(expected))
    assert all(one.low < one.value < one.high for one in report.metrics.values())
    assert_per_class(report, y, logits.argmax(1))
    assert np.array_equal(report.confusion_matrix, metrics.confusion_matrix(y, logits.argmax(1)))
    assert report.calibration.support.sum() == len(y)
    losses = [
        F.cross_entropy(*map(torch.tensor, row)) for batch in batches for row in zip(*batch, strict=True)
    ]
    assert report.worst(1) == [(np.argmax(losses), close(max(losses).item()), None, None)]


@pytest.mark.parametrize("classes", [2, 3])
def test_pixels(classes):
    logits, y = noisy_logits((12, 9, 8), classes)
    chances, guess, flat = softmax(logits, -1).reshape(-1, classes), logits.argmax(-1).ravel(), y.ravel()
    if classes == 2:
        model, x = passing_on("binary_crossentropy", ["auc"]), (logits[..., 1] - logits[..., 0])[:, None]
        auc = metrics.roc_auc_score(flat, chances[:, 1])
    else:
        model, x = passing_on(nn.CrossEntropyLoss(), ["auc"]), logits.transpose(0, 3, 1, 2)
        auc = metrics.roc_auc_score(flat, chances, multi_class="ovr")
    report = model.report(x, y, batch_size=5)
    expected = scores(flat, guess, "binary" if classes == 2 else "macro")
    assert values(report.metrics) == close({"loss": metrics.log_loss(flat, chances), "auc": auc, **expected})
    assert all(one.low < one.value < one.high for one in report.metrics.values())
    assert np.array_equal(report.confusion_matrix, metrics.confusion_matrix(flat, guess))
    curve = report.curves[1]
    assert curve.recall == close([np.mean(chances[flat == 1, 1] >= cut) for cut in curve.threshold])


def test_pixel_outputs_are_never_kept_whole():
    shape, alive = (4, 3, 112, 112), []

    def batches():
        for _ in range(5):
            yield torch.randn(shape), torch.randint(3, (4, 112, 112))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = [
                one for one in gc.get_objects() if type(one) is torch.Tensor and one.shape[1:] == shape[1:]
            ]
        alive.append(sum({one.data_ptr(): len(one) for one in found}.values()))

    model = passing_on(
        nn.CrossEntropyLoss(), [torchfit.metrics.MeanIoU(3), torchfit.metrics.Precision(class_id=1)]
    )
    assert model.report(batches()).rows == 20
    assert alive[0] <= 2 * 4 + 3  # two batches, and the rows that `export` would use


def test_a_vocabulary_needs_no_dense_matrix():
    logits, y = noisy_logits((4, 5), 50_257, margin=5)
    report = passing_on().report(logits, y)
    assert report.metrics["accuracy"].value == close(np.mean(logits.argmax(-1) == y))
    assert list(report.curves) == ["all classes"]
    assert report.to_dict()["confusion_matrix"] is None


def test_images_as_regression_targets():
    y = np.random.default_rng(0).random((6, 1, 5, 4)).astype(np.float32)
    report = passing_on("mse").report(y * 0.75, y)
    assert report.metrics["mae"].value == close(y.mean() / 4)
    assert report.metrics["r2"].value == close(metrics.r2_score(y.reshape(-1, 4), 0.75 * y.reshape(-1, 4)))
    assert set(report.baseline) == {"rmse", "r2"}
