"""`collate_fn` and named validation sets, beside DataLoaders and `evaluate`."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

import torchfit

SAMPLES = [(torch.arange(1, 2 + row % 5), row % 2) for row in range(21)]
X, Y = torch.linspace(-2, 2, 63).view(21, 3), torch.arange(21) % 2


def pad(samples):
    ids, labels = zip(*samples, strict=True)
    return pad_sequence(ids, batch_first=True), torch.tensor(labels)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def compiled(*layers):
    torch.manual_seed(0)
    model = torchfit.Model(nn.Sequential(*layers or [nn.EmbeddingBag(6, 4, padding_idx=0), nn.Linear(4, 2)]))
    for parameter in model.module.parameters():
        parameter.data.copy_(torch.randn(parameter.shape))
    model.compile("sgd", "sparse_categorical_crossentropy", ["accuracy"])
    return model


@pytest.mark.parametrize(
    "data", [SAMPLES, Subset(SAMPLES, range(21)), Stream()], ids=["list", "Dataset", "stream"]
)
def test_every_call_reads_as_a_loader_would(data):
    ours, theirs = compiled(), compiled()
    loader = DataLoader(data, 4, not isinstance(data, Stream), collate_fn=pad)
    held_out, found = DataLoader(data, 4, collate_fn=pad), []
    torch.manual_seed(1)
    found.append(ours.fit(data, None, 4, 2, 0, validation_data=data, collate_fn=pad).history)
    torch.manual_seed(1)
    assert theirs.fit(loader, None, None, 2, 0, validation_data=held_out).history == found[0]
    assert ours.evaluate(data, batch_size=4, verbose=0, collate_fn=pad) == theirs.evaluate(
        held_out, verbose=0
    )
    for call in ("predict", "predict_proba"):
        result = getattr(ours, call)(data, 4, verbose=0, collate_fn=pad)
        np.testing.assert_array_equal(result, getattr(theirs, call)(held_out, verbose=0))


def test_the_tools_take_it():
    model = compiled()
    assert model.find_batch_size(SAMPLES, collate_fn=pad) == 16
    assert (
        len(model.find_learning_rate(SAMPLES, steps=40, max_rate=1.0, min_rate=1e-3, collate_fn=pad).losses)
        == 40
    )
    assert str(model.report(SAMPLES, collate_fn=pad)) == str(
        model.report(DataLoader(SAMPLES, 32, collate_fn=pad))
    )


def test_cross_validation_scores_with_it():
    folds = [(range(14), range(14, 21))]
    found = torchfit.cross_validate(compiled, Subset(SAMPLES, range(21)), cv=folds, collate_fn=pad)
    (model := compiled()).train_on_batch(*pad(SAMPLES[:14]))
    assert found.scores["loss"] == pytest.approx([model.test_on_batch(*pad(SAMPLES[14:]))[0]])


def test_validation_split_holds_out_the_last_rows_and_sees_sorted_labels():
    model = compiled()
    history = model.fit(SAMPLES, verbose=0, validation_split=1 / 3, collate_fn=pad).history
    assert history["val_loss"] == pytest.approx([model.test_on_batch(*pad(SAMPLES[14:]))[0]])
    with pytest.raises(ValueError, match="sorted by class"):
        model.fit(sorted(SAMPLES, key=lambda one: one[1]), verbose=0, validation_split=0.3, collate_fn=pad)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, np.random.rand])
@pytest.mark.parametrize(
    "how", [{"validation_split": 1 / 3}, {"validation_data": TensorDataset(X[14:], Y[14:])}]
)
def test_augmentation_does_not_reach_validation_unasked(draw, how):
    def noisy(samples):
        x, y = default_collate(samples)
        return x + 10 * (draw() < 1), y

    model, data = compiled(nn.Linear(3, 2)), TensorDataset(X, Y)
    with pytest.raises(ValueError, match="validation_collate_fn"):
        model.fit(data, collate_fn=noisy, **how)
    history = model.fit(
        data, verbose=0, collate_fn=noisy, validation_collate_fn=default_collate, **how
    ).history
    assert history["val_loss"] == pytest.approx([model.test_on_batch(X[14:], Y[14:])[0]])


def test_a_lone_last_row_joins_the_batch_before_it_for_batch_norm():
    sizes = []

    def counting(samples):
        sizes.append(len(samples))
        return default_collate(samples)

    model = compiled(nn.Linear(3, 2), nn.BatchNorm1d(2))
    model.fit(TensorDataset(X, Y), batch_size=10, epochs=2, verbose=0, collate_fn=counting)
    assert sizes == [10, 11, 10, 11]


@pytest.mark.parametrize(
    ("x", "y", "words"), [(X, Y, "TensorDataset"), (DataLoader(SAMPLES), None, "Give it to")]
)
def test_it_is_never_ignored(x, y, words):
    with pytest.raises(ValueError, match=words):
        compiled().fit(x, y, collate_fn=pad)


def test_named_validation_sets(tmp_path):
    model, far = compiled(nn.Linear(3, 2)), TensorDataset(-X, Y)
    sets = {
        "near": (X[:9], Y[:9]),
        "far": far,
        "loaded": DataLoader(far, 5),
        "keyed": {"input": X, "labels": Y},
    }
    stop = torchfit.callbacks.EarlyStopping("val_far_accuracy", patience=5)
    log = torchfit.callbacks.CSVLogger(tmp_path / "log.csv")
    history = model.fit(
        X, Y, epochs=2, verbose=0, validation_data=sets, validation_freq=2, callbacks=[stop, log]
    )
    for name, data in {"near": (X[:9], Y[:9]), "far": (-X, Y), "loaded": (-X, Y), "keyed": (X, Y)}.items():
        found = [history.history[f"val_{name}_{key}"][0] for key in ("loss", "accuracy")]
        assert found == pytest.approx(model.test_on_batch(*data))
    assert set((tmp_path / "log.csv").read_text().splitlines()[0].split(",")) == {"epoch", *history.history}
    with pytest.raises(ValueError, match="val_near_loss"):
        model.fit(X, Y, verbose=0, validation_data=sets, callbacks=[torchfit.callbacks.EarlyStopping()])
