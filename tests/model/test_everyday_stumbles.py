"""What goes wrong on the way through a GAN, an autoencoder, a recommender and a tagger."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics as sk
from torch import nn

import torchfit
from tests.model.kit import Echo, compiled
from torchfit import callbacks, optimizers
from torchfit.callbacks._tracking import TrackingCallback

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 2)).astype("float32")


class TwoPlayers(torchfit.Model):
    def __init__(self):
        super().__init__(nn.ModuleDict({"maker": nn.Linear(2, 2), "critic": nn.Linear(2, 1)}))
        halving = optimizers.schedules.ExponentialDecay(0.08, 2, 0.5)
        self.maker_optimizer = optimizers.SGD(halving).build(self.module.maker)
        self.others = {"critic": optimizers.SGD(0.3).build(self.module.critic)}
        self.compile()

    def train_step(self, x):
        loss = self.module.critic(self.module.maker(x)).tanh().mean()
        self.module.zero_grad()
        loss.backward()
        self.maker_optimizer.step()
        self.others["critic"].step()
        return {"loss": loss}


class Notes(TrackingCallback):
    def _open(self):
        self.epochs = []

    def _write(self, axis, number, values):
        self.epochs.append(values)

    _write_settings = _close = lambda *_: None


def test_a_tracker_logs_the_rates_of_the_optimizers_that_train():
    TwoPlayers().fit(X, batch_size=8, epochs=2, verbose=0, callbacks=[notes := Notes("epoch")])
    for logs, rate in zip(notes.epochs, [0.04, 0.02], strict=True):
        del logs["loss"]
        own = {"learning_rate_maker_optimizer": rate, "learning_rate_others_critic": 0.3}
        assert logs == pytest.approx({"learning_rate": rate, **own})


@pytest.mark.parametrize(
    "callback", [callbacks.ReduceLROnPlateau("loss"), callbacks.LearningRateScheduler(lambda epoch: 0.1)]
)
def test_a_rate_callback_says_that_its_optimizer_is_idle(callback):
    with pytest.warns(UserWarning, match="has no effect.*only maker_optimizer") as caught:
        TwoPlayers().fit(X, epochs=3, verbose=0, callbacks=[callback])
    assert len(caught) == 1


def test_a_built_optimizer_takes_an_assigned_rate():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = optimizers.SGD(0.1).build([weight])
    assert optimizer.learning_rate == 0.1
    optimizer.learning_rate, weight.grad = 0.5, torch.ones(())
    optimizer.step()
    assert weight.item() == -0.5


def test_a_module_without_forward_is_named_and_keeps_its_summary(capsys):
    model = TwoPlayers()
    with pytest.raises(NotImplementedError, match="wrap that alone"):
        model.predict(X, verbose=0)
    model.summary()
    assert "maker (Linear)" in capsys.readouterr().out


def test_images_as_their_own_targets(tmp_path):
    for level in range(10):
        Image.new("L", (4, 4), 20 * level).save(tmp_path / f"{level}.png")
    train, held = torchfit.data.images_from_directory(tmp_path, 4, labels="input", validation_split=0.2)
    assert len(held) == 2
    assert sorted(train.file_paths + held.file_paths) == sorted(map(str, tmp_path.iterdir()))
    levels = np.array([20 * int(path[-5]) / 255 for path in held.file_paths])
    model = torchfit.Model(nn.Tanh())
    model.compile(loss="mae")
    assert model.evaluate(held, verbose=0) == pytest.approx(np.mean(levels - np.tanh(levels)), abs=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y, other: compiled(nn.Linear(2, 1), "mse").report(x, y, by=other),
        lambda x, y, other: compiled(nn.Linear(2, 1), "mse").report(x.to_numpy(), y, groups=other),
        lambda x, y, other: torchfit.split(x, y, groups=other),
        lambda x, y, other: torchfit.split({"x": x}, y.to_numpy(), stratify=other),
        lambda x, y, other: torchfit.split(x, y, time=other),
        lambda x, y, other: torchfit.cross_validate(lambda: None, x, y, groups=other),
    ],
)
def test_values_of_the_rows_in_another_order_are_refused(call):
    x = pd.DataFrame(X, index=range(100, 116))
    with pytest.raises(ValueError, match="same index labels in different orders"):
        call(x, x[0], pd.Series(np.arange(16) % 4, x.index).sort_values())


def test_a_stop_without_any_score_gives_its_cause():
    model = compiled(nn.Linear(2, 1), "bce", metrics=["auc"])
    stopping = callbacks.EarlyStopping("val_auc", patience=2)
    with pytest.warns(UserWarning, match="'val_auc' was NaN in every epoch"):
        model.fit(
            X, X[:, 0] > 0, epochs=9, verbose=0, validation_data=(X, np.zeros(16)), callbacks=[stopping]
        )


def test_a_cut_that_a_scheduler_undoes_is_reported():
    def rates(schedule):
        both = [
            callbacks.LearningRateScheduler(schedule),
            callbacks.ReduceLROnPlateau("loss", 0.5, 0, min_delta=9),
        ]
        model = compiled(nn.Linear(2, 2), "mse", learning_rate=0.1)
        return model.fit(X, X, epochs=3, verbose=0, callbacks=both).history["learning_rate"]

    assert rates(lambda epoch, rate: rate * 0.9) == pytest.approx([0.09, 0.081, 0.03645])
    with pytest.warns(UserWarning, match="undone the cut"):
        rates(lambda epoch: 0.1 * 0.9**epoch)


class Rater(nn.Module):
    def forward(self, user, item):
        return {"stars": user.repeat(1, 3), "returned": item[:, 0]}


def test_a_misspelt_key_and_a_frame_of_targets():
    model = compiled(Rater(), {"stars": "sparse_categorical_crossentropy", "returned": "bce"})
    targets = pd.DataFrame({"stars": np.arange(16) % 5, "returned": np.arange(16) % 2})
    with pytest.raises(TypeError, match=r"needs the keys \['user'\], but the input is dict\(users="):
        model.evaluate({"users": X, "item": X}, dict(targets), verbose=0)
    with pytest.raises(ValueError, match=r"outputs stars, returned got the one target.*dict\(frame\)"):
        model.evaluate({"user": X, "item": X}, targets, verbose=0)


def test_one_rare_tag_moves_a_macro_interval_by_its_own_share_at_most():
    tags = (RANDOM.random((1000, 6)) < np.r_[[0.35] * 5, 0]).astype("float32")
    logits, tags[0, 5] = tags * 10 - 5, 1
    report = compiled(Echo(), "bce").report(logits, tags)
    for name in ("f1", "recall"):
        value, low, high = report.metrics[name]
        assert 0.8 < low <= value == pytest.approx(5 / 6)
        assert high > 5.5 / 6
    assert report.metrics["auc"].low > 0.8


def test_names_from_torchmetrics_skip_a_class_that_the_data_lacks():
    tags, logits = RANDOM.integers(2, size=(30, 3)) * [1, 1, 0], RANDOM.normal(size=(30, 3)) - [0, 0, 9]
    model = compiled(Echo(), "bce", metrics=["jaccard", "average_precision", "auroc"])
    truth, scores = tags[:, :2], logits[:, :2]
    expected = [
        sk.jaccard_score(truth, scores > 0, average="macro"),
        sk.average_precision_score(truth, scores),
        sk.roc_auc_score(truth, scores),
    ]
    assert model.evaluate(logits, tags, 7, verbose=0)[1:] == pytest.approx(expected)
    model = compiled(Echo(), "sparse_categorical_crossentropy", metrics=["auroc"])
    labels = np.where(np.arange(30) < 3, -100, tags[:, 0])
    area = sk.roc_auc_score(labels[3:], (logits[:, 1] - logits[:, 0])[3:])
    assert model.evaluate(logits, labels, 7, verbose=0)[1] == pytest.approx(area)
