"""A DataLoader's workers, its random numbers, and batches that are None."""

import multiprocessing
import os
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset, get_worker_info

import torchfit
from tests.resume.scenarios import Crash, Cut
from torchfit._data import open_source
from torchfit._fast.gathering import gathered
from torchfit.callbacks import BackupAndRestore

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
X = torch.arange(12.0)[:, None]
PAIRS = TensorDataset(X, X)


class Stream(data.IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return ((torch.tensor([float(value)]), torch.zeros(1)) for value in self.values())


def share_of(values):
    worker = get_worker_info()
    return islice(values, worker.id, None, worker.num_workers)


def echo():
    model = torchfit.Model(nn.Linear(1, 1, bias=False), "cpu")
    model.set_weights([np.ones((1, 1))])
    model.compile("sgd", "mae", learning_rate=0)
    return model


def predicted(dataset, batch_size=5, num_workers=2, **options):
    loader = DataLoader(dataset, batch_size, num_workers=num_workers, **options)
    return echo().predict(loader, verbose=0).ravel().tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 1}, {"batch_size": 20, "num_workers": 3}, {"worker_init_fn": np.random.seed}],
)
def test_a_stream_that_each_worker_repeats_is_read_once(options):
    stream = Stream(partial(range, 12))
    with pytest.warns(UserWarning, match="workers reads the whole IterableDataset Stream"):
        assert predicted(stream, **options) == list(range(12))


def test_training_on_a_repeated_stream_resumes(tmp_path):
    def fit(cut):
        loader = DataLoader(Stream(partial(range, 12)), 4, num_workers=2)
        return echo().fit(loader, epochs=2, callbacks=[BackupAndRestore(tmp_path, 1), cut], verbose=0)

    with pytest.warns(UserWarning, match="whole IterableDataset"), pytest.raises(Crash):
        fit(Cut(3, ("train",)))
    steps = Cut(hooks=("train",))
    with pytest.warns(UserWarning, match="whole IterableDataset"):
        assert fit(steps).history["loss"] == [5.5, 5.5]
    assert len(steps.seen) == 4


def test_a_stream_that_each_worker_shuffles_is_refused():
    with pytest.raises(ValueError, match=r"whole IterableDataset.*2 times.*get_worker_info"):
        predicted(Stream(partial(torch.randperm, 40)))


def test_copies_that_cannot_be_left_out_are_refused():
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    with pytest.raises(ValueError, match="whole IterableDataset"):
        echo().fit(loaders.StatefulDataLoader(Stream(partial(range, 12)), 4, num_workers=2), verbose=0)
    with pytest.raises(ValueError, match="whole IterableDataset"):
        predicted(Stream(partial(range, 12)), in_order=False)


class Augmented(data.IterableDataset):
    def __iter__(self):
        return ((torch.rand(1), label) for label in np.random.default_rng(0).integers(2, size=80))


def test_an_augmented_stream_is_known_by_its_labels():
    with pytest.warns(UserWarning, match="whole IterableDataset Augmented.*same labels"):
        predicted(Augmented())


def alike_at_first():
    return [0, *torch.randint(2, (49,))]


def keep_own_half(worker):
    get_worker_info().dataset.values = lambda: [1] * 6


@pytest.mark.parametrize(
    ("values", "options", "rows"),
    [
        (partial(share_of, range(12)), {}, 12),
        (partial(share_of, [1] * 12), {}, 12),
        (partial(share_of, np.arange(20).repeat(2)), {}, 40),
        (partial(list, [1] * 12), {"worker_init_fn": keep_own_half}, 12),
        (partial(torch.randn, 50), {}, 100),
        (alike_at_first, {"batch_size": 1}, 100),
    ],
    ids=["divided", "equal rows", "each row twice", "divided from outside", "random", "alike by chance"],
)
def test_a_stream_that_is_divided_or_random_raises_no_alarm(values, options, rows):
    assert len(predicted(Stream(values), **options)) == rows


class Noting(data.Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 4

    def __getitem__(self, index):
        (self.folder / str(os.getpid())).touch()
        return X[index], X[index]


@pytest.mark.parametrize("shuffle", [False, True])
def test_persistent_workers_serve_every_validation(tmp_path, shuffle):
    before = set(multiprocessing.active_children())
    loader = DataLoader(Noting(tmp_path), 2, shuffle, num_workers=1, persistent_workers=True)
    echo().fit(X, X, epochs=3, validation_data=loader, verbose=0)
    assert len(list(tmp_path.iterdir())) == 1
    # Only the workers of the user's own loader outlive the call.
    assert len(set(multiprocessing.active_children()) - before) == (not shuffle)


class Plain(TensorDataset):
    pass


class Noise(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (torch.rand(1),)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(PAIRS, 4),
        DataLoader(PAIRS, 4, shuffle=True, num_workers=1),
        DataLoader(Plain(X, X), 4, shuffle=True),
        DataLoader(Plain(X, X), 4, sampler=data.SubsetRandomSampler([4, 2, 7])),
        DataLoader(Stream(lambda: range(5)), 4),
    ],
)
def test_reading_for_evaluation_leaves_the_global_generator_alone(loader, monkeypatch):
    monkeypatch.setattr(torch, "set_rng_state", pytest.fail)
    state, source = torch.get_rng_state(), open_source(loader, training=False)
    assert list(source.batches())
    if loader.dataset is PAIRS:
        assert list(gathered(source, torch.device("cpu")).batches())
    else:
        assert isinstance(gathered(source, torch.device("cpu")), str)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("workers", [0, 1])
def test_passes_over_random_data_differ_and_follow_the_seed(workers):
    loader = DataLoader(Noise(), 4, num_workers=workers)

    def two_passes():
        torch.manual_seed(0)
        return [next(open_source(loader, training=False).batches())[0].tolist() for _ in range(2)]

    first, second = two_passes()
    assert first != second
    assert two_passes() == [first, second]


def test_trying_out_a_validation_sampler_costs_training_no_random_number():
    def next_number(**options):
        torch.manual_seed(0)
        echo().fit(X, X, epochs=2, verbose=0, **options)
        return torch.rand(())

    drawing = DataLoader(PAIRS, 4, sampler=data.RandomSampler(PAIRS, replacement=True))
    assert next_number(validation_data=drawing) == next_number()


def without_odd_fours(samples):
    return None if samples[0][0] // 4 % 2 else data.default_collate(samples)


def test_a_batch_that_is_none_is_skipped():
    model, loader = echo(), DataLoader(TensorDataset(X, 0 * X), 2, collate_fn=without_odd_fours)
    kept = [0, 1, 2, 3, 8, 9, 10, 11]
    assert model.fit(loader, verbose=0).history["loss"] == [np.mean(kept)]
    assert model.fit(loader, epochs=2, steps_per_epoch=2, verbose=0).history["loss"] == [1.5, 9.5]
    with pytest.warns(UserWarning, match="2 of the batches were None"):
        assert model.predict(loader, verbose=0).ravel().tolist() == kept


def test_resuming_counts_the_batches_that_were_none(tmp_path):
    def fit(cut):
        loader = DataLoader(TensorDataset(X, 0 * X), 2, collate_fn=without_odd_fours)
        return echo().fit(loader, callbacks=[BackupAndRestore(tmp_path, 1), cut], verbose=0)

    with pytest.raises(Crash):
        fit(Cut(4, ("train",)))
    assert fit(Cut()).history["loss"] == [5.5]


def test_data_whose_batches_are_all_none_is_refused():
    with pytest.raises(ValueError, match="All 3 batches of the data were None"):
        echo().fit(DataLoader(PAIRS, 4, collate_fn=lambda samples: None), verbose=0)
    with pytest.raises(ValueError, match="were None"):
        echo().fit((None for _ in iter(int, 1)), steps_per_epoch=2, verbose=0)
