"""Five jobs from the Keras and PyTorch tutorials, as their readers write them, with their usual mistakes."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.model.kit import same_bits, snapshot

RANDOM = np.random.default_rng(0)
WINDOWS = np.lib.stride_tricks.sliding_window_view(np.sin(np.arange(140) / 3), 7)
PAST, NEXT = WINDOWS[:, :-1], WINDOWS[:, -1]
TOKENS = RANDOM.integers(0, 20, (96, 3))
LIKED = (TOKENS < 4).any(1)
IMAGES = RANDOM.random((48, 1, 1)) * np.ones((6, 6))
LEFT, RIGHT = RANDOM.normal(size=(2, 64, 4))
RATINGS = pd.DataFrame({"user": RANDOM.integers(0, 5, 80), "item": RANDOM.integers(0, 7, 80)})
RATINGS["stars"] = RATINGS.user % 2 * 2 + RATINGS.item % 3


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def compiled(module, loss, metrics=None):
    model = torchfit.Model(module, device="cpu")
    model.compile(optimizer="adam", loss=loss, metrics=metrics, learning_rate=0.05)
    return model


class Forecaster(nn.Module):
    def __init__(self, step=-1):
        super().__init__()
        self.lstm, self.head, self.step = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 1), step

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, self.step])


class Sentiment(nn.Module):
    def __init__(self, words=20):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, 4), nn.Linear(4, 1)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(1)).sigmoid()


def autoencoder():
    return nn.Sequential(nn.Conv2d(1, 4, 2, 2), nn.ConvTranspose2d(4, 1, 2, 2), nn.Sigmoid())


class Twins(nn.Linear):
    def forward(self, left, right):
        return super().forward(left), super().forward(right)


class Triplets(nn.Linear):
    def forward(self, anchor, positive, negative):
        return super().forward(anchor), super().forward(positive), super().forward(negative)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(5, 4), nn.Embedding(7, 4)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)


def test_time_series_windows():
    model = compiled(Forecaster(), "mse", ["mae"])
    history = model.fit(PAST[..., None], NEXT, epochs=8, validation_split=0.2, verbose=0)
    repeating_the_last_value = np.abs(PAST[:, -1] - NEXT).mean()
    assert history.history["val_mae"][-1] < repeating_the_last_value


def test_a_series_of_counts_is_cast_for_a_recurrent_layer():
    model, counts = torchfit.Model(Forecaster()), TOKENS[..., None]
    assert np.array_equal(model.predict(counts, verbose=0), model.predict(counts * 1.0, verbose=0))


@pytest.mark.parametrize("dtype", ["int32", "int16", "uint8", "float32", "float64"])
def test_text_with_ids_of_any_dtype(dtype):
    def trained(tokens):
        torch.manual_seed(0)
        model = compiled(Sentiment(), "binary_crossentropy", ["accuracy"])
        model.fit(tokens, LIKED, batch_size=8, epochs=20, verbose=0)
        assert model.evaluate(tokens, LIKED, verbose=0)[1] > 0.95
        return pickle.loads(pickle.dumps(model.module))(torch.tensor(TOKENS))

    torch.testing.assert_close(trained(TOKENS.astype(dtype)), trained(TOKENS), atol=1e-3, rtol=0)


def test_ids_that_their_float_dtype_has_rounded_are_refused():
    model = torchfit.Model(nn.Embedding(300, 2).bfloat16(), device="cpu")
    with pytest.raises(ValueError, match="Pass them as integers"):
        model.predict([257.0], verbose=0)


def test_finding_the_layers_to_cast_leaves_no_mark_on_training():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
            self.embedding = nn.Embedding(20, 1)

        def forward(self, numbers, word):
            return self.dense(numbers) + self.embedding(word)

    first = Mixed()
    second = copy.deepcopy(first)
    for module, dtype in [(first, "int64"), (second, "int8")]:
        torch.manual_seed(0)
        compiled(module, "mse").fit([LEFT, TOKENS[:64, 0].astype(dtype)], RIGHT[:, 0], verbose=0)
    assert same_bits(snapshot(first), snapshot(second))


def test_an_autoencoder():
    model, images = compiled(autoencoder(), "binary_crossentropy", ["mse"]), IMAGES[:, None]
    model.fit(images, images, batch_size=16, epochs=15, verbose=0)
    error = ((model.predict(images, verbose=0) - images) ** 2).mean()
    assert model.evaluate(images, images, verbose=0)[1] == pytest.approx(error)
    assert error < images.var() / 10


def test_a_siamese_pair():
    def contrastive(left, right, label):
        distance = F.pairwise_distance(left, right)
        return (label * distance**2 + (1 - label) * (1 - distance).relu() ** 2).mean()

    same, right = np.arange(64) % 2, RIGHT.copy()
    right[:, 0] = LEFT[:, 0] + 3 * (1 - same)
    model = compiled(Twins(4, 2), contrastive)
    model.fit([LEFT, right], same, batch_size=16, epochs=10, verbose=0)
    distance = np.linalg.norm(np.subtract(*model.predict([LEFT, right], verbose=0)), axis=1)
    assert np.array_equal(distance < 0.5, same)


def test_a_loader_of_triplets_has_no_target():
    parts = torch.randn(3, 10, 4)
    model, loader = compiled(Triplets(4, 2), nn.TripletMarginLoss()), DataLoader(TensorDataset(*parts), 4)
    model.fit(loader, verbose=0)
    expected = F.triplet_margin_loss(*model.module(*parts)).item()
    assert model.evaluate(loader, verbose=0) == pytest.approx(expected)
    assert [part.shape for part in model.predict(loader, verbose=0)] == [(10, 2)] * 3


def test_a_loss_that_cannot_learn_from_zeros_refuses_them():
    model = compiled(Twins(4, 2), nn.CosineEmbeddingLoss())
    with pytest.raises(ValueError, match=r"2 \* y - 1"):
        model.fit([LEFT, RIGHT], np.arange(64) % 2, verbose=0)


def test_a_recommender_on_category_codes():
    codes = {name: RATINGS[name].astype("category").cat.codes for name in ("item", "user")}
    model = compiled(Recommender(), "mse", ["rmse"])
    model.fit(codes, RATINGS.stars, batch_size=16, epochs=40, verbose=0)
    assert np.abs(model.predict([RATINGS.user, RATINGS.item], verbose=0) - RATINGS.stars).mean() < 0.2


SCRIPT = """
import torch
from torch.utils.data import DataLoader, Dataset

import torchfit


class Lines(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, row):
        assert torch.utils.data.get_worker_info() is not None
        return torch.tensor([row / 32]), 2 * row / 32


if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn")
    loader = DataLoader(Lines(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    model = torchfit.Model(torch.nn.Linear(1, 1))
    model.compile("sgd", "mse", learning_rate=0.4)
    model.fit(loader, epochs=20, verbose=0)
    print(model.predict([[0.25]], verbose=0).item())
"""


def test_a_script_whose_workers_are_spawned(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(Path(torchfit.__file__).parents[1]), prepend=os.pathsep)
    run = subprocess.run([sys.executable, tmp_path / "job.py"], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert float(run.stdout) == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("module", "x", "y", "fix"),
    [
        (Forecaster(), PAST, NEXT, r"'lstm'.*float32\[32, 6\].*x\[\.\.\., None\]"),
        (Forecaster(slice(None)), PAST[..., None], NEXT, r"output\[:, -1\]"),
        (nn.Sequential(nn.LSTM(1, 2), nn.Linear(2, 1)), PAST[..., None], NEXT, "returns a tuple"),
        (nn.Conv1d(1, 1, 3), PAST[..., None], NEXT, "np.moveaxis"),
        (Sentiment(19), TOKENS, LIKED, "'embedding'.*id 19.*0 to 18"),
        (Sentiment(), TOKENS / 20, LIKED, "whole numbers"),
        (autoencoder(), IMAGES[..., None], IMAGES, r"\[32, 6, 6, 1\].*np.moveaxis"),
        (autoencoder(), IMAGES, IMAGES, r"x\[:, None\]"),
        (autoencoder(), np.stack([IMAGES] * 3, 1), IMAGES, "`in_channels`"),
        (autoencoder(), IMAGES[:, None], None, r"fit\(x, x\)"),
        (autoencoder(), IMAGES[:, None], np.arange(48), r"autoencoder needs \(x, x\)"),
        (nn.Linear(36, 36), IMAGES, IMAGES, "nn.Flatten"),
        (nn.Linear(5, 1), LEFT, LEFT, "needs 5.*`in_features`"),
        (Twins(4, 2), np.stack([LEFT, RIGHT], 1), LEFT, "takes 2 inputs"),
        (Recommender(), RATINGS[["user", "item"]], RATINGS.stars, r"\[frame\['user'\], frame\['item'\]\]"),
        (Recommender(), [RATINGS.user - 1, RATINGS.item], RATINGS.stars, "id -1.*from 0"),
    ],
)
def test_a_mistake_is_told_with_its_fix(module, x, y, fix):
    with pytest.raises((ValueError, TypeError, RuntimeError, IndexError), match=fix):
        compiled(module, "mse").fit(x, y, verbose=0)


def test_a_label_that_comes_first_shows_in_the_error():
    batch = (RATINGS.stars / 2, RATINGS.user, RATINGS.item)
    with pytest.raises(ValueError, match="whole numbers") as caught:
        compiled(Recommender(), "mse").fit([batch], verbose=0)
    assert "the target int64[80], which must come last" in caught.value.__notes__[0]
