"""Kinds of data and of model, and bad input."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from scipy.special import log_softmax
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchmetrics.detection import IntersectionOverUnion

import torchfit
from tests.reports.support import SPARSE, diabetes, digits, passing_on


class ShuffledBatches:
    def __len__(self):
        return 20

    def __iter__(self):
        return (list(range(start, 200, 20)) for start in torch.randperm(20).tolist())


LOADERS = {
    "shuffled": (lambda data: DataLoader(data, 64, shuffle=True), range(597)),
    "subset": (
        lambda data: DataLoader(data, 7, sampler=SubsetRandomSampler(range(5, 597, 3))),
        range(5, 597, 3),
    ),
    "backwards": (lambda data: DataLoader(data, 7, sampler=range(400, 300, -1)), range(301, 401)),
    "listed": (lambda data: DataLoader(data, 7, sampler=list(range(399, 299, -1))), range(300, 400)),
    "batch sampler": (lambda data: DataLoader(data, batch_sampler=ShuffledBatches()), range(200)),
    "repeats": (lambda data: DataLoader(data, 7, sampler=[*range(50, 90)] * 2), range(50, 90)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_indices_groups_and_subgroups_refer_to_the_data_set(kind):
    (logits, y), (make, rows) = digits(), LOADERS[kind]
    rows, by = np.array(rows), np.arange(len(y)) % 2
    loader = make(TensorDataset(torch.tensor(logits), torch.tensor(y)))
    report = passing_on().report(loader, by=by, groups=np.arange(len(y)) // 10)
    losses = -log_softmax(logits, 1)[rows, y[rows]]
    assert [row.index for row in report.worst(10)] == rows[np.argsort(-losses)[:10]].tolist()
    assert report.by_group[1]["loss"].value == pytest.approx(losses[by[rows] == 1].mean())
    assert report.groups == len(set(rows // 10))
    assert len(report.worst(10_000)) == len(rows)


def test_drop_last_still_warns():
    loader = DataLoader(TensorDataset(*map(torch.tensor, digits())), 100, drop_last=True)
    with pytest.warns(UserWarning, match="leaves out 97"):
        assert passing_on().report(loader, by=np.zeros(597)).rows == 500


def test_a_generator_that_refills_its_buffer_is_read_once():
    logits, y = digits()

    def batches():
        buffer = torch.empty(3, 10)
        for start in range(0, 597, 3):
            yield buffer.copy_(torch.tensor(logits[start : start + 3])), torch.tensor(y[start : start + 3])

    found = passing_on().report(batches(), by=y).metrics["auc"]
    assert found == pytest.approx(passing_on().report(logits, y).metrics["auc"])


def test_series_are_read_by_position():
    by = pd.Series(["a", None, "a", "b"], index=[3, 2, 1, 0], dtype=object)
    report = passing_on("mae").report([1.0, 2, 3, 4], np.zeros(4), by=by)
    assert {name: one["mae"].value for name, one in report.by_group.items()} == {"None": 2, "a": 2, "b": 4}


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, 2, None, 1], index=[3, 2, 1, 0], dtype="Int64"),
        pd.Series([True, False, None, True], dtype="boolean"),
        pd.Series([1, 2, None, 1], dtype="category"),
        pl.Series([1, 2, None, 1]),
        [1.0, 2.0, np.nan, 1.0],
    ],
    ids=["nullable", "boolean", "categorical", "polars", "floats"],
)
def test_a_missing_value_is_a_subgroup_but_no_group(column):
    model, data = passing_on("mae"), ([1.0, 2, 3, 5], np.zeros(4))
    found = model.report(*data, by=column).by_group
    assert (len(found), found[1]["mae"].value) == (3, 3)
    with pytest.raises(ValueError, match="`groups` has no value in row 2"):
        model.report(*data, groups=column)


@pytest.mark.parametrize("kind", [bool, float])
def test_a_class_is_found_by_the_label_that_the_data_holds(kind):
    y = np.array([0, 1, 1, 1]).astype(kind)
    report = passing_on("binary_crossentropy").report([-1.0, 1, 1, -1], y)
    assert report.per_class[y[1]]["recall"].value == pytest.approx(2 / 3)


def test_classes_that_share_a_name_stay_apart():
    report = passing_on().report(np.eye(3), [0, 1, 2], class_names=["crane", "cat", "crane"])
    assert list(report.per_class) == ["crane (0)", "cat", "crane (2)"]


class TwoHeads(nn.Module):
    def forward(self, x):
        return {"digit": x, "size": x[:, 0]}


def test_one_of_several_outputs():
    logits, y = digits()
    model = passing_on({"digit": SPARSE, "size": "mae"}, {"digit": ["accuracy"]}, TwoHeads())
    targets = {"digit": y, "size": logits[:, 0] + 2}
    digit, size = (model.report(logits, targets, output=name) for name in targets)
    assert list(digit.metrics)[:2] == ["digit_loss", "digit_accuracy"]
    assert digit.metrics["digit_accuracy"].value == pytest.approx(np.mean(logits.argmax(1) == y))
    assert list(size.metrics) == ["size_loss", "mae", "rmse", "r2"]
    assert size.metrics["size_loss"] == pytest.approx((2, 2, 2))
    with pytest.raises(ValueError, match=r"\['digit', 'size'\]. Name one with `output=`"):
        model.report(logits, targets)
    with pytest.raises(ValueError, match="Did you mean 'digit'"):
        model.report(logits, targets, output="digits")


class OwnLoss(nn.Module):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(x, labels), "logits": x}


def test_a_module_with_its_own_loss():
    logits, y = map(torch.tensor, digits())
    report = passing_on(None, module=OwnLoss()).report([{"x": logits.float(), "labels": y}])
    expected = passing_on().report(logits, y)
    assert report.metrics["loss"] == pytest.approx(expected.metrics["loss"])
    assert report.worst(3) == expected.worst(3)


def test_a_loss_that_refuses_a_lone_row_leaves_the_ranking_to_squared_error():
    def correlation(prediction, target):
        return -torch.corrcoef(torch.stack([prediction, target.float()]).squeeze())[0, 1]

    prediction, y = diabetes()
    report = passing_on(correlation).report(prediction, y)
    assert report.worst(1)[0].loss == pytest.approx(np.max((prediction - y) ** 2))
    assert np.isnan(report.metrics["loss"].low)


def test_a_task_that_is_neither_classes_nor_values():
    model = passing_on(lambda embedding: embedding.square().sum(1))
    report = model.report(np.array([[1.0, 0], [3, 0], [0, 2]]))
    assert (report.task, list(report.metrics)) == ("other", ["loss"])
    assert [row[:2] for row in report.worst()] == [(1, 9), (2, 4), (0, 1)]


def test_rows_whose_output_is_nan_are_the_worst():
    logits, y = digits()
    broken = logits.copy()
    broken[7] = np.nan
    report = passing_on().report(torch.tensor(broken), y)
    assert report.worst(1)[0].index == 7
    assert np.isnan([report.metrics["loss"].value, report.metrics["auc"].value]).all()


def test_a_report_can_be_made_under_inference_mode_and_pickled():
    with torch.inference_mode():
        report = passing_on().report(*digits(), by=digits()[1] > 4)
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()


class Unreachable(nn.Module):
    def forward(self, x):
        raise AssertionError("the pass has begun")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": [1, 2]}, "`groups` has 2 values, but the data set has 597 rows"),
        ({"by": np.zeros(600)}, "`by` has 600 values, but the data set has 597 rows"),
        ({"by": "site"}, "`by` must hold one value for each row, but is a lone str"),
        ({"groups": np.zeros((597, 2))}, r"has shape \[597, 2\]"),
        ({"confidence": 95}, "`confidence` must lie between 0 and 1"),
        ({"seed": -1}, "`seed` must be a whole number"),
        ({"class_names": {"cat": 0}}, "`class_names` must list the names"),
    ],
)
def test_bad_arguments_are_refused_before_the_pass(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        passing_on(module=Unreachable()).report(*digits(), **arguments)


def test_what_only_the_pass_can_tell_is_refused_too():
    model, (logits, y) = passing_on(), digits()
    with pytest.raises(ValueError, match="`class_names` has 2 names, but the output has 10 classes"):
        model.report(logits, y, class_names=["a", "b"])
    with pytest.raises(ValueError, match="not compiled as a classifier"):
        passing_on("mse").report(*diabetes(), class_names=["a"])
    with pytest.raises(ValueError, match="one group"):
        model.report(logits, y, groups=np.zeros(597))
    with pytest.raises(ValueError, match="single output"):
        model.report(logits, y, output="digit")
    for count in (5, 600):
        with pytest.raises(ValueError, match=f"`groups` has {count} values"):
            model.report(iter([(torch.tensor(logits), torch.tensor(y))]), groups=range(count))
    with pytest.raises(ValueError, match="`n` must be a whole number"):
        model.report(logits, y).worst(-1)
    with pytest.raises((RuntimeError, ValueError), match="compile"):
        torchfit.Model(nn.Identity()).report(logits, y)


def test_a_collate_function_that_drops_rows_is_refused():
    data = TensorDataset(*map(torch.tensor, digits()))
    loader = DataLoader(data, 100, collate_fn=lambda samples: torch.utils.data.default_collate(samples[1:]))
    with pytest.raises(ValueError, match=r"picks 597 rows, but its batches hold 591"):
        passing_on().report(loader)
    assert passing_on().report(iter(loader)).rows == 591


class Detector(nn.Module):
    def forward(self, images, targets=None):
        if self.training:
            return {"box": torch.tensor(1.0)}
        box, label = torch.tensor([[0.0, 0, 4, 4]]), torch.ones(1, dtype=torch.int64)
        return [{"boxes": box * image.mean(), "labels": label} for image in images]


def test_a_detectors_metric_has_an_interval():
    scales = torch.linspace(0.5, 1, 12)
    target = {"boxes": torch.tensor([[0.0, 0, 4, 4]]), "labels": torch.ones(1, dtype=torch.int64)}
    batches = [([torch.ones(3, 8, 8) * scale for scale in part], [target] * 3) for part in scales.split(3)]
    report = passing_on(None, [IntersectionOverUnion()], Detector()).report(batches, by=scales > 0.75)
    assert report.metrics["iou"].value == pytest.approx(scales.square().mean().item())
    assert report.metrics["iou"].low < report.metrics["iou"].value < report.metrics["iou"].high
    assert report.by_group[True]["iou"].value == pytest.approx(scales[6:].square().mean().item())
