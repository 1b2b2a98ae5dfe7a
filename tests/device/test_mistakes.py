"""A mistake that would kill a CUDA process, or get torch's bare message, gets one that names the fix."""

import contextlib
import math

import pytest
import torch
from torch import nn

import torchfit
from tests.device.support import DEVICE, FLAGS, X, Y, batches, compiled, fit, mlp, passing_on
from torchfit.callbacks import LambdaCallback, ModelCheckpoint

KINDS = [torchfit.Model, passing_on("train_step"), passing_on("compute_loss")]


def spoilt(values, row, value):
    values = values.to(torch.result_type(values, value), copy=True)
    values[row] = value
    return values


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["cpu", DEVICE])
@pytest.mark.parametrize("row", [1, 50])
@pytest.mark.parametrize(("label", "message"), [(3, "label 3, but"), (-2, "label -2, but"), (0.5, "whole")])
def test_a_wrong_label(kind, place, row, label, message):
    model = compiled(kind=kind, metrics=["f1"])
    with pytest.raises(ValueError, match=message):
        fit(model, batches(24, X, spoilt(Y, row, label).to(place)), None)
    assert model.evaluate(X, Y, verbose=0)[0] > 0


def test_a_wrong_label_in_the_first_batch_changes_no_weight():
    model = compiled(kind=passing_on("train_step"))
    with pytest.raises(ValueError, match="label 3"):
        fit(model, batches(2, X, spoilt(Y, 1, 3).to(DEVICE)), None)
    assert model.module[0].weight.cpu().equal(mlp()[0].weight)


def test_no_checkpoint_holds_what_a_wrong_label_has_taught(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path / "{batch}.pt", save_freq=2)
    with pytest.raises(ValueError, match="label 3"):
        fit(compiled(), batches(8, X, spoilt(Y, 9, 3).to(DEVICE)), None, callbacks=[checkpoint])
    assert [path.name for path in tmp_path.iterdir()] == ["2.pt"]


def infinite_at(row):
    return batches(8, X, spoilt(FLAGS, row, math.inf))


def test_no_file_holds_what_follows_an_infinite_loss(tmp_path):
    saving = LambdaCallback(on_train_batch_end=lambda batch, _: model.save_weights(tmp_path / f"{batch}.pt"))
    with pytest.raises(torchfit.NonFiniteError, match="at step 2"):
        fit(model := compiled(mlp(1), "mae"), infinite_at(4), None, callbacks=[saving])
    assert [path.name for path in tmp_path.iterdir()] == ["0.pt"]


@pytest.mark.parametrize(
    "train", [lambda model, data: fit(model, data, None), lambda model, data: model.train_on_batch(*data[0])]
)
def test_an_infinite_first_loss_changes_no_weight(train):
    with pytest.raises(torchfit.NonFiniteError):
        train(model := compiled(mlp(1), "mse"), infinite_at(0))
    assert model.module[0].weight.cpu().equal(mlp(1)[0].weight)


def test_a_hook_cannot_swallow_a_late_error():
    def careless(batch, logs):
        with contextlib.suppress(Exception):
            logs["loss"]

    with pytest.raises(torchfit.NonFiniteError, match="at step 2"):
        fit(
            compiled(mlp(1), "mae"),
            infinite_at(4),
            None,
            callbacks=[LambdaCallback(on_train_batch_end=careless)],
        )


def test_padding_on_the_device_counts_nowhere():
    labels, model = spoilt(Y, slice(40, 50), -100), compiled(metrics=["accuracy"])
    expected = model.evaluate(X[labels >= 0], Y[labels >= 0], verbose=0)
    assert model.evaluate(batches(24, X, labels.to(DEVICE)), verbose=0) == pytest.approx(expected)


def test_wrong_binary_targets_and_weights_on_the_device():
    with pytest.raises(ValueError, match="but the target holds 2"):
        fit(compiled(mlp(1), "bce"), batches(24, X, spoilt(FLAGS, 50, 2).to(DEVICE)), None)
    weights = spoilt(torch.ones(96), 50, -1).to(DEVICE).split(4)
    with pytest.raises(ValueError, match="runs from -1 to 1"):
        fit(compiled(), [(*batch, weight) for batch, weight in zip(batches(24), weights, strict=True)], None)


class Shifting(nn.Module):
    """Its ids are not its input's own values."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3)

    def forward(self, x):
        return self.table(x + 1) if self.training else self.table(input=x + 1)


CALLS = {
    "fit": lambda model, ids: fit(model, ids, Y),
    "validation": lambda model, ids: fit(model, Y, Y, validation_data=(ids, Y)),
    "evaluate": lambda model, ids: model.evaluate(ids, Y, batch_size=2, verbose=0),
    "predict": lambda model, ids: model.predict(ids, batch_size=2, verbose=0),
    "train_on_batch": lambda model, ids: [model.train_on_batch(x, Y) for x in (Y, ids)],
    "predict_on_batch": lambda model, ids: model.predict_on_batch(ids),
    "summary": lambda model, ids: model.summary(ids),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("row", [0, 2, 90])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_an_id_beyond_the_embedding(call, row, kind):
    model = compiled(Shifting(), kind=kind)
    with pytest.raises(IndexError, match=r"'table'.*the id 4, but the layer knows 0 to 3"):
        CALLS[call](model, spoilt(Y, row, 3))
    assert model.evaluate(Y, Y, verbose=0) > 0


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [(7.0, IndexError, "id 7"), (-1.0, IndexError, "id -1"), (0.5, ValueError, "0.5")],
)
def test_a_wrong_id_among_floats(value, error, message):
    with pytest.raises(error, match=message):
        fit(compiled(nn.Embedding(3, 3)), spoilt(Y, 90, value), Y)


class WithState(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.zeros(len(x), 8))


def weighing(y_pred, y_true):
    return nn.functional.cross_entropy(y_pred, y_true, torch.ones(3))


@pytest.mark.parametrize(
    "run",
    [
        lambda: fit(compiled(WithState(8, 3))),
        lambda: compiled(WithState(8, 3)).predict(X),
        lambda: fit(compiled(WithState(8, 3), kind=passing_on("train_step"))),
        lambda: fit(compiled(loss=weighing)),
    ],
)
def test_a_cpu_tensor_in_the_users_code(run):
    with pytest.raises(RuntimeError, match=r"device=x\.device") as caught:
        run()
    assert str(caught.value).count("register_buffer") == 1
