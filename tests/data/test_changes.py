"""The user's code may change the data at any time, and every path then sees what the plain loop sees."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets, transforms

import torchfit
from tests.data.support import vision
from tests.model.kit import declined, used
from torchfit import callbacks
from torchfit._data import Changes, open_source
from torchfit._engine.hooks import changes_to
from torchfit.callbacks import LambdaCallback
from torchfit.callbacks._dispatch import Dispatch

ROWS, SIZE = 240, 2  # enough steps for the step to be captured
both_paths = pytest.mark.parametrize("eagerly", [False, True])


def summing(eagerly, width=2, kind=torchfit.Model):
    """Its loss is the mean of each row's sum less its target, and `fit` leaves it so."""
    model = kind(nn.Linear(width, 1, bias=False), "cpu")
    model.set_weights([np.ones((1, width))])
    model.compile("sgd", "mae", learning_rate=0, run_eagerly=eagerly)
    return model


def assert_fast(model, eagerly=False):
    paths = {"whole batches", "captured step"}
    assert used(model, "fit") & paths == (set() if eagerly else paths)


def add_one(array):
    array += 1


def tensors():
    x = torch.zeros(ROWS, 2)
    return {"x": x, "y": torch.zeros(ROWS), "batch_size": SIZE}, lambda: x[:, 0].add_(1)


def by_column():
    x = np.zeros((ROWS, 2), order="F")
    return {"x": x, "y": np.zeros(ROWS), "batch_size": SIZE}, lambda: add_one(x[:, 0])


def mixed_frame():
    x = pd.DataFrame({"count": np.zeros(ROWS, int), "dose": np.zeros(ROWS, "float32")})

    def change():
        x["count"] = x["count"] + 1

    return {"x": x, "y": np.zeros(ROWS), "batch_size": SIZE}, change


def listed_targets():
    y = [0] * ROWS

    def change():
        y[:] = [value - 1.0 for value in y]

    return {"x": np.zeros((ROWS, 2)), "y": y, "batch_size": SIZE}, change


def listed_weights():
    weight = [0] * ROWS

    def change():
        weight[:] = [value + 1 for value in weight]

    return {"x": np.zeros((ROWS, 2)), "y": np.ones(ROWS), "sample_weight": weight, "batch_size": SIZE}, change


def convertible():
    class Convertible:
        value = 0.0

        def __array__(self, dtype=None, copy=None):
            return np.full((ROWS, 2), self.value)

    x = Convertible()
    return {"x": x, "y": np.zeros(ROWS), "batch_size": SIZE}, lambda: setattr(x, "value", x.value + 0.5)


def replaced_in_a_dict():
    x = {"input": np.zeros((ROWS, 2))}
    return {"x": x, "y": np.zeros(ROWS), "batch_size": SIZE}, lambda: x.update(input=x["input"] + 0.5)


def sparse_matrix():
    x = pytest.importorskip("scipy.sparse").csr_array(np.ones((ROWS, 2)))
    x.data[:] = 0
    return {"x": x, "y": np.zeros(ROWS), "batch_size": SIZE}, lambda: add_one(x.data[::2])


def loader():
    dataset = TensorDataset(torch.zeros(ROWS + 5, 2), torch.zeros(ROWS + 5))

    def change():
        dataset.tensors = dataset.tensors[0], dataset.tensors[1] - 1

    return {"x": DataLoader(Subset(dataset, list(range(ROWS))), SIZE, shuffle=True)}, change


KINDS = [
    tensors,
    by_column,
    mixed_frame,
    listed_targets,
    listed_weights,
    convertible,
    replaced_in_a_dict,
    sparse_matrix,
    loader,
]


@both_paths
@pytest.mark.parametrize("steps", [None, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_between_epochs(kind, steps, eagerly):
    arguments, change = kind()
    hook = LambdaCallback(on_epoch_end=lambda *_: change())
    model = summing(eagerly)
    history = model.fit(**arguments, epochs=3, steps_per_epoch=steps, callbacks=hook, verbose=0)
    assert history.history["loss"] == pytest.approx([0, 1, 2])
    assert_fast(model, eagerly)


@both_paths
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_between_batches(kind, eagerly):
    arguments, change = kind()
    hook = LambdaCallback(on_train_batch_end=lambda *_: change())
    model = summing(eagerly)
    history = model.fit(**arguments, callbacks=hook, verbose=0)
    assert history.history["loss"] == pytest.approx([np.arange(ROWS // SIZE).mean()])
    assert_fast(model, eagerly)


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_during_evaluation(kind):
    arguments, change = kind()
    hook = LambdaCallback(on_test_begin=lambda _: change(), on_test_batch_end=lambda *_: change())
    model = summing(False)
    loss = model.evaluate(**arguments, callbacks=hook, verbose=0)
    assert loss == pytest.approx(1 + np.arange(ROWS // SIZE).mean())
    assert "whole batches" in used(model, "evaluate")


def test_a_change_of_the_rows_that_validate():
    arguments, change = mixed_frame()
    hook = LambdaCallback(on_epoch_end=lambda *_: change())
    model = summing(False)
    history = model.fit(**arguments, epochs=3, validation_split=0.5, callbacks=hook, verbose=0)
    assert history.history["val_loss"] == pytest.approx([0, 1, 2])
    assert used(model, "validation") >= {"whole batches", "own batch size"}


def test_a_change_by_an_overridden_step():
    arguments, change = tensors()

    class Changing(torchfit.Model):
        def train_step(self, data):
            change()
            return super().train_step(data)

    model = summing(False, kind=Changing)
    history = model.fit(**arguments, verbose=0)
    assert history.history["loss"] == pytest.approx([np.arange(ROWS // SIZE).mean()])
    assert "whole batches" in used(model, "fit")


@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])
def test_transforms_and_labels_swapped_between_batches(kind):
    def run(plainly):
        dataset = vision(kind, transforms.Compose([transforms.ToTensor(), torch.flatten]))
        data = DataLoader(Subset(dataset, [9, 1, 4, 7, 0, 3, 2, 8]), 2)

        def change(batch, logs=None):
            dataset.targets[batch * 3] = 40
            steps = transforms.Normalize(0.5, 0.1), lambda image: image * 3, transforms.Normalize(0, 2)
            dataset.transform.transforms.insert(1, steps[batch % 3])

        model = summing(False, dataset[0][0].numel())
        if not plainly:
            loss = model.evaluate(data, callbacks=LambdaCallback(on_test_batch_end=change), verbose=0)
            assert "whole batches" in used(model, "evaluate")
            return loss
        losses = []
        for batch, (x, y) in enumerate(data):
            losses.append((x.sum(1) - y).abs().mean().item())
            change(batch)
        return np.mean(losses)

    assert run(False) == pytest.approx(run(True), rel=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="spawned workers share their tensors")
@pytest.mark.parametrize(("persistent", "hook"), [(False, "on_train_batch_end"), (True, "on_epoch_end")])
def test_workers_keep_their_own_copy_on_both_paths(persistent, hook):
    def losses(eagerly):
        y = torch.zeros(8)
        data = DataLoader(
            TensorDataset(torch.zeros(8, 2), y), 4, num_workers=1, persistent_workers=persistent
        )
        change = LambdaCallback(**{hook: lambda *_: y.add_(1)})
        model = summing(eagerly)
        history = model.fit(data, epochs=2, callbacks=change, verbose=0)
        assert "whole batches" in declined(model, "fit")
        return history.history["loss"]

    assert losses(False) == losses(True) == [0, 0 if persistent else 2]


def classifier(eagerly):
    torch.manual_seed(0)
    model = torchfit.Model(nn.Linear(3, 1), "cpu")
    model.compile("sgd", "binary_crossentropy", learning_rate=0, run_eagerly=eagerly)
    x = torch.randn(ROWS, 3)
    return model, x, (x[:, 0] > 0).float()


def row_losses(model, x, y):
    return F.binary_cross_entropy_with_logits(model(x)[:, 0].detach(), y, reduction="none")


@both_paths
@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
def test_padding_that_is_added_later_counts_nowhere(hook, eagerly):
    model, x, y = classifier(eagerly)
    expected = row_losses(model, x, y)[1::2].mean().item()
    pad = LambdaCallback(**{hook: lambda *_: y[::2].fill_(-100)})
    history = model.fit(x, y, SIZE, epochs=2, validation_data=(x, y), callbacks=pad, verbose=0).history
    assert [history["loss"][1], history["val_loss"][1]] == pytest.approx([expected] * 2, rel=1e-5)
    assert_fast(model, eagerly)


def test_a_label_that_is_spoilt_later_is_refused():
    model, x, y = classifier(False)
    spoil = LambdaCallback(on_epoch_end=lambda *_: y[5:6].fill_(7))
    with pytest.raises(ValueError, match="7"):
        model.fit(x, y, SIZE, epochs=2, callbacks=spoil, verbose=0)
    assert_fast(model)


@both_paths
def test_balanced_weights_follow_the_labels(eagerly):
    model, x, y = classifier(eagerly)
    relabel = LambdaCallback(on_epoch_end=lambda *_, y=y: y[:200].fill_(1))
    history = model.fit(x, y, SIZE, epochs=2, class_weight="balanced", callbacks=relabel, verbose=0).history
    losses, y = row_losses(model, x, y).numpy(), y.numpy()
    assert history["loss"][1] == pytest.approx((losses[y == 0].mean() + losses[y == 1].mean()) / 2, rel=1e-5)
    assert_fast(model, eagerly)


def test_a_data_set_may_grow_and_arrays_may_not():
    class Growing(Dataset):
        rows = 2

        def __len__(self):
            return self.rows

        def __getitem__(self, index):
            return torch.zeros(2), float(index)

    dataset, y = Growing(), [0.0, 0.0]
    grow = LambdaCallback(on_epoch_end=lambda *_: (setattr(dataset, "rows", 5), y.append(0.0)))
    with pytest.raises(ValueError, match="`y` had 2 rows, and now has 3"):
        summing(False).fit(np.zeros((2, 2)), y, epochs=2, callbacks=grow, verbose=0)
    dataset.rows = 2
    assert summing(False).fit(dataset, epochs=2, callbacks=grow, verbose=0).history["loss"] == [0.5, 2]


@pytest.mark.parametrize("make", [callbacks.Callback, callbacks.TerminateOnNaN, callbacks.History])
def test_a_hook_that_is_assigned_to_a_callback_reaches_the_step(make):
    class Scaled(nn.Linear):
        scale = 0.0

        def forward(self, x):
            return super().forward(x) * 0 + self.scale

    model, callback = torchfit.Model(Scaled(1, 1), "cpu"), make()
    model.compile("sgd", "mae")
    callback.on_epoch_begin = lambda epoch, logs: setattr(model.module, "scale", float(epoch))
    history = model.fit(torch.ones(ROWS, 1), torch.zeros(ROWS), SIZE, 3, verbose=0, callbacks=callback)
    assert model.plan.calls["fit"]["captured step"].used
    assert history.history["loss"] == [0, 1, 2]


def test_built_in_callbacks_cannot_change_the_data(tmp_path):
    source = open_source(np.ones(4), training=True)
    ours = [callbacks.ModelCheckpoint(tmp_path / "last.pt", save_freq=100), callbacks.EarlyStopping("loss")]
    assert changes_to(source, Dispatch(ours, print), "train", is_overridden=False) is Changes.NEVER
