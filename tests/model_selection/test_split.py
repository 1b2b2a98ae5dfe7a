import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_diabetes, load_iris
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import torchfit
from torchfit.model_selection import split

Y = np.repeat([0, 1, 2], [140, 40, 20])
X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
SHARES = [[112, 32, 16], [14, 4, 2], [14, 4, 2]]


def class_counts(parts, labels=Y):
    return [np.bincount(labels[part.indices], minlength=labels.max() + 1).tolist() for part in parts]


def indices(parts):
    return [part.indices for part in parts]


class Samples(Dataset):
    def __init__(self, make):
        self.make, self.reads = make, 0

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        self.reads += 1
        return self.make(row)


@pytest.mark.parametrize("seed", range(25))
def test_parts_cover_every_row_once_with_their_share_of_each_class(seed):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(4), random.integers(20, 300, 4)))
    fractions = random.dirichlet([6] * (2 + seed % 2))
    parts = split(np.zeros((len(labels), 1)), labels, fractions, seed=seed)
    assert sorted(np.concatenate(indices(parts))) == list(range(len(labels)))
    assert np.abs([len(part) for part in parts] - fractions * len(labels)).max() <= 1
    assert np.abs(class_counts(parts, labels) - np.outer(fractions, np.bincount(labels))).max() < 2


@pytest.mark.parametrize("y", [Y, Y[:, None], Y.astype(float), np.eye(3)[Y], pd.Series(Y), Y.tolist()])
def test_every_form_of_class_labels_is_stratified(y):
    assert class_counts(split(X, y)) == SHARES


def test_whole_numbered_regression_targets_are_not_classes():
    x, y = load_diabetes(return_X_y=True)
    for targets in (y, y.astype(int), y / 7):
        assert indices(split(x, targets)) == indices(split(x, targets, stratify=False))


def test_stratify_takes_any_value_per_row():
    sites = pd.Series(np.array(["north", "south", "west"])[Y])
    assert class_counts(split(X, X[:, 0], stratify=sites)) == SHARES


def test_the_seed_alone_decides_and_no_global_state_moves():
    dataset = Samples(lambda row: (torch.rand(4), Y[row]))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert indices(split(dataset, seed=3)) == indices(split(dataset, seed=3)) != indices(split(dataset))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.array_equal(np.random.get_state()[1], before[1])


def test_each_row_is_equally_likely_to_be_tested():
    labels = np.repeat([0, 1], [34, 6])
    tested = [split(X[:40], labels, (0.75, 0.25), seed=seed)[1].indices for seed in range(400)]
    assert np.abs(np.bincount(np.concatenate(tested)) / 400 - 0.25).max() < 0.09


@pytest.mark.parametrize("seed", range(10))
def test_groups_stay_whole_and_are_stratified(seed):
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(np.arange(100), random.integers(3, 8, 100)))
    labels = (groups < 20).astype(int)
    names = pd.Series([f"patient {group}" for group in groups])
    parts = split(np.zeros((len(groups), 1)), labels, (0.6, 0.2, 0.2), groups=names, seed=seed)
    assert sorted(np.concatenate([np.unique(groups[part.indices]) for part in parts])) == list(range(100))
    expected = np.outer((0.6, 0.2, 0.2), np.bincount(labels))
    assert np.abs(class_counts(parts, labels) - expected).max() <= 10


def test_no_part_is_empty():
    assert [len(part) for part in split(X[:3])] == [1, 1, 1]
    assert [len(part) for part in split(X, groups=np.arange(200) // 50)] == [100, 50, 50]


@pytest.mark.parametrize(
    "make",
    [
        lambda row: (X[row], int(Y[row])),
        lambda row: (X[row], X[row], torch.tensor(Y[row])),
        lambda row: {"pixels": X[row], "label": Y[row]},
        lambda row: (X[row], "abc"[Y[row]]),
        lambda row: (X[row], torch.eye(3)[Y[row]]),
    ],
)
def test_labels_are_read_from_samples(make):
    assert class_counts(split(Samples(make))) == SHARES


@pytest.mark.parametrize("target", [torch.zeros(5, 5), {"boxes": torch.zeros(2, 4)}, (1, 2)])
def test_one_sample_shows_that_targets_are_not_labels(target):
    dataset = Samples(lambda row: (X[row], target))
    assert [len(part) for part in split(dataset)] == [160, 20, 20]
    assert dataset.reads == 1


def test_exposed_labels_cost_no_sample():
    dataset = Samples(lambda row: (X[row], Y[row]))
    dataset.targets = Y.tolist()
    assert class_counts(split(dataset)) == SHARES
    assert class_counts(split(Subset(dataset, range(199, -1, -1))), Y[::-1]) == SHARES
    tensors = TensorDataset(torch.tensor(X), torch.tensor(Y))
    assert (
        class_counts(split(ConcatDataset([Subset(dataset, range(50)), Subset(tensors, range(50, 200))])))
        == SHARES
    )
    assert dataset.reads == 0


def test_an_image_folder_is_split_without_opening_an_image(tmp_path):
    labels = np.repeat([0, 1], [8, 4])
    for row, label in enumerate(labels):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / str(label) / f"{row}.png")
    folder = ImageFolder(tmp_path, loader=pytest.fail)
    assert class_counts(split(folder, fractions=(0.75, 0.25)), labels) == [[6, 3], [2, 1]]


def test_a_part_is_a_dataset_that_can_be_split_again():
    train, _ = split(X, Y, (0.5, 0.5))
    _, inner = split(pickle.loads(pickle.dumps(train)), fractions=(0.8, 0.2))
    rows = np.array(train.indices)[inner.indices]
    x, y = next(iter(DataLoader(inner, batch_size=100)))
    np.testing.assert_array_equal(x, X[rows])
    np.testing.assert_array_equal(y, Y[rows])
    assert np.bincount(y).tolist() == [14, 4, 2]
    assert len(list(inner)) == 20


def test_a_tuple_of_inputs_comes_out_of_a_worker_as_a_tuple():
    train, _, _ = split((X, X + 1), Y)
    inputs, _ = next(iter(DataLoader(train, batch_size=200, num_workers=1)))
    assert isinstance(inputs, tuple)
    np.testing.assert_array_equal(inputs[1], X[train.indices] + 1)


def test_parts_share_the_memory_of_the_arrays():
    x = X.copy()[::-1]
    train, _, _ = split(x, Y)
    x[train.indices[0]] = 7
    assert train[0][0].tolist() == [7] * 4


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, left, right=None):
        return self.linear(left if right is None else torch.cat([left, right], 1))


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        torch.tensor,
        pd.DataFrame,
        lambda x: (x[:, :1], x[:, 1:]),
        lambda x: {"right": x[:, 1:], "left": x[:, :1]},
    ],
)
def test_a_part_trains_as_its_rows_do_on_the_same_path(form, run_eagerly):
    x, y = load_iris(return_X_y=True)
    train, _ = torchfit.split(form(x), y, (0.8, 0.2))
    results = []
    for data in [(train,), (form(x[train.indices]), y[train.indices])]:
        torch.manual_seed(0)
        model = torchfit.Model(Joined(), device="cpu")
        model.compile(loss="sparse_categorical_crossentropy", run_eagerly=run_eagerly)
        history = model.fit(*data, epochs=2, validation_split=0.2, verbose=0)
        results.append((history.history, str(model.plan)))
    assert results[0] == results[1]
    model.fit(DataLoader(train, batch_size=8), verbose=0)
    for plan in (results[0][1], str(model.plan)):
        assert bool(re.search("whole batches +yes", plan)) is not run_eagerly


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fractions": (0.8, 0.1)}, ValueError, "must sum to 1.*0.9"),
        ({"fractions": 0.8}, ValueError, "two or more numbers"),
        ({"fractions": (1.0, 0.0)}, ValueError, "between 0 and 1"),
        ({"y": np.r_[Y[:-2], 3, 3]}, ValueError, "Class 3 is too small.*2 rows for 3 parts.*stratify=False"),
        ({"groups": Y}, ValueError, "too small.*1 group for 3 parts"),
        ({"groups": Y > 0, "stratify": False}, ValueError, "3 parts need as many groups"),
        ({"groups": np.arange(199)}, ValueError, "`groups`.*200 rows.*199"),
        ({"groups": ["a"] * 199 + [None]}, ValueError, "`groups` has no value in row 199"),
        ({"groups": pd.array([pd.NA] + ["a"] * 199)}, ValueError, "`groups` has no value in row 0"),
        ({"stratify": "atuo"}, ValueError, "Did you mean 'auto'"),
        ({"stratify": True, "y": None}, ValueError, "one label per row"),
        ({"y": Y[1:]}, ValueError, "same number of rows"),
        ({"x": TensorDataset(torch.tensor(X))}, ValueError, "`y` cannot be given"),
        ({"x": DataLoader(X), "y": None}, TypeError, r"`\.dataset`"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        split(**{"x": X, "y": Y, **arguments})
