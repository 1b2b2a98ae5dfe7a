import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, TensorDataset

import torchfit._base.rng as rng
from torchfit._data import Cursor, open_source, tables
from torchfit._fast.gathering import gathered

CPU = torch.device("cpu")
ROWS = torch.arange(10)
PAIRS = TensorDataset(ROWS, ROWS)


class Augmented(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += 1
        return (index + torch.rand(()) + random.random() + np.random.rand(),)


class Noisy(Augmented):
    def __init__(self):
        self.generator = torch.Generator()

    def __getitem__(self, index):
        return (torch.rand((), generator=self.generator),)


class Shuffled(IterableDataset):
    def __iter__(self):
        return ((row,) for row in random.sample(range(10), 10))


class Rewinding:
    def __iter__(self):
        self.left = 2
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Forwarding:
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        yield from self.iterator


def cursor_over(x, steps=None, carry_on=True):
    return Cursor(open_source(x, training=carry_on), CPU, steps, carry_on=carry_on)


def epochs(cursor, count):
    return [[int(batch[0]) for batch in cursor.epoch()] for _ in range(count)]


def numbered(count):
    return [(torch.tensor([number]),) for number in range(count)]


def test_training_carries_on_across_epochs():
    cursor = cursor_over(numbered(5), 3)
    assert epochs(cursor, 4) == [[0, 1, 2], [3, 4, 0], [1, 2, 3], [4, 0, 1]]
    assert epochs(cursor_over(numbered(2), 5), 2) == [[0, 1, 0, 1, 0], [1, 0, 1, 0, 1]]


@pytest.mark.parametrize("wrap", [iter, lambda batches: Forwarding(iter(batches))])
def test_data_that_cannot_be_read_again_ends_an_epoch_early(wrap):
    with pytest.warns(UserWarning, match="after 2 of the 3 batches"):
        assert epochs(cursor_over(wrap(numbered(5)), 3), 2) == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize("steps", [3, 5, 12])
def test_each_pass_gets_an_order_of_its_own_from_a_sampler(steps):
    loader = DataLoader(PAIRS, 2, sampler=DistributedSampler(PAIRS, 1, 0))
    cursor, rows = cursor_over(loader, steps), []
    for epoch in range(5):
        cursor.begin_epoch(epoch)
        rows += [row for batch in cursor.epoch() for row in batch[0].tolist()]
    passes = [tuple(rows[start : start + 10]) for start in range(0, len(rows), 10)]
    assert len(set(passes)) == len(passes) == steps
    assert all(sorted(one) == list(range(10)) for one in passes)


@pytest.mark.filterwarnings("error")
def test_a_pass_that_ends_with_an_epoch_gives_no_empty_one():
    assert epochs(cursor_over(numbered(4), 2), 3) == [[0, 1], [2, 3], [0, 1]]


def test_validation_restarts():
    assert epochs(cursor_over(numbered(5), 2, carry_on=False), 2) == [[0, 1], [0, 1]]


def test_no_batch_of_a_generator_is_lost():
    generator = ((number,) for number in itertools.count())
    cursor = cursor_over(generator, 2)
    cursor.check_epochs(2)
    assert epochs(cursor, 2) == [[0, 1], [2, 3]]
    cursor.close()
    assert next(generator) == (4,)


def test_a_one_shot_iterator_serves_one_epoch():
    cursor = cursor_over(iter(numbered(4)))
    with pytest.raises(ValueError, match="steps_per_epoch"):
        cursor.check_epochs(2)
    assert epochs(cursor, 1) == [[0, 1, 2, 3]]
    with pytest.raises(ValueError, match="spent"):
        epochs(cursor, 1)


def test_an_iterator_that_rewinds_serves_many():
    cursor = cursor_over(Rewinding())
    cursor.check_epochs(2)
    assert [list(cursor.epoch()) for _ in range(2)] == [[1, 0], [1, 0]]


def test_an_empty_pass_is_an_error():
    source = open_source(DataLoader(PAIRS, 11, drop_last=True), training=True)
    for variant in (source, gathered(source, CPU)):
        with pytest.raises(ValueError, match="drop_last"):
            epochs(Cursor(variant, CPU, carry_on=True), 1)


def test_closing_ends_the_workers():
    before = set(multiprocessing.active_children())
    cursor = cursor_over(DataLoader(PAIRS, num_workers=1), 1)
    epochs(cursor, 1)
    cursor.close()
    assert set(multiprocessing.active_children()) <= before


def opened(x, gather=False, **options):
    source = open_source(x, training=True, shuffle=True, **options)
    return gathered(source, CPU) if gather else source


def stateful_loader():
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return opened(loaders.StatefulDataLoader(Augmented(), 3, shuffle=True))


PERSISTENT = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
SOURCES = {
    "arrays": lambda: opened(ROWS, batch_size=3),
    "gathered arrays": lambda: opened(ROWS, True, batch_size=3),
    "dataset": lambda: opened(Augmented(), batch_size=3),
    "own generator": lambda: opened(DataLoader(Subset(Noisy(), range(7)), 3)),
    "stream": lambda: opened(Shuffled(), batch_size=3),
    "list": lambda: opened(numbered(4)),
    "loader": lambda: opened(DataLoader(Augmented(), 3, shuffle=True)),
    "ready batches": lambda: opened(DataLoader(numbered(4), None, shuffle=True)),
    "generator": lambda: opened(DataLoader(PAIRS, 5, shuffle=True, generator=torch.Generator())),
    "gathered loader": lambda: opened(DataLoader(PAIRS, 3, shuffle=True, generator=torch.Generator()), True),
    "gathered persistent": lambda: opened(DataLoader(PAIRS, 3, **PERSISTENT), True),
    "stateful": stateful_loader,
    "workers": lambda: opened(DataLoader(Augmented(), 3, shuffle=True, num_workers=1)),
    "persistent": lambda: opened(DataLoader(PAIRS, 3, **PERSISTENT)),
}


def train(cursor, first_epoch, save):
    seen = []
    for epoch in range(first_epoch, 3):
        for batch in cursor.epoch():
            seen.append((epoch, batch[0].tolist(), torch.rand(()).item()))
            save(epoch, len(seen))
        save(epoch + 1, len(seen))
    return seen


@pytest.mark.filterwarnings("ignore:Resuming cannot", "ignore:.*set_vital")
@pytest.mark.parametrize("steps", [None, 2, 3, 7])
@pytest.mark.parametrize("name", SOURCES)
def test_resuming_anywhere_gives_the_same_batches(name, steps, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 100)
    rng.set_random_seed(0)
    cursor, saves = Cursor(SOURCES[name](), CPU, steps, carry_on=True), []
    whole = train(cursor, 0, lambda *at: saves.append((*at, cursor.state_dict(), rng.random_state(CPU))))
    for epoch, done, state, randomness in saves[1::3] if name in ("workers", "persistent") else saves:
        rng.set_random_seed(1)
        resumed = Cursor(SOURCES[name](), CPU, steps, carry_on=True)
        rng.set_random_state(randomness, CPU)
        resumed.load_state_dict(state)
        assert train(resumed, epoch, lambda *at: None) == whole[done:]


def state_after(x, count):
    cursor = cursor_over(x)
    list(itertools.islice(cursor.epoch(), count))
    return cursor.state_dict()


def test_resuming_seeks_without_reading():
    dataset = Augmented()
    cursor = cursor_over(DataLoader(dataset, 2))
    cursor.load_state_dict(state_after(DataLoader(Augmented(), 2), 4))
    assert (len(list(cursor.epoch())), dataset.reads) == (1, 2)


def test_resuming_says_what_it_cannot_restore():
    cursor = cursor_over(iter(numbered(4)))
    with pytest.warns(UserWarning, match="one-shot"):
        cursor.load_state_dict(state_after(iter(numbered(4)), 3))
    cursor.load_state_dict(cursor.state_dict())  # loading twice must not skip twice
    assert epochs(cursor, 1) == [[3]]
    cursor = cursor_over(DataLoader(PAIRS, **PERSISTENT))
    with pytest.warns(UserWarning, match="persistent workers"):
        cursor.load_state_dict(cursor.state_dict())
    dataset = Augmented()
    dataset.noise = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="generator inside Augmented"):
        cursor_over(dataset).load_state_dict(state_after(dataset, 1))


def test_resuming_on_shorter_data_is_an_error():
    cursor = cursor_over(numbered(2))
    cursor.load_state_dict(state_after(numbered(4), 3))
    with pytest.raises(ValueError, match="same data"):
        epochs(cursor, 1)
