import random

import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, Subset
from torchvision import datasets

from tests.data.support import LOADERS, PAIRS, ROWS, Backwards, Doubled, Negated, rows_of, trace, vision
from torchfit._data import Cursor, memory, open_source, tables

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 200)
    monkeypatch.setattr(memory, "_LARGE_BYTES", 50)


def labels_of(dataset, **options):
    chunks = open_source(DataLoader(dataset, 4, **options), training=True).labels(lambda batch: batch[-1])
    return None if chunks is None else torch.cat(list(chunks)).tolist()


class Shuffler(data.Sampler):
    def __init__(self, picks):
        self.picks, self.random = picks, random.Random(0)

    def __len__(self):
        return len(self.picks)

    def __iter__(self):
        return iter(self.random.sample(self.picks, len(self.picks)))


@pytest.mark.parametrize("make", LOADERS)
def test_a_source_gives_the_loaders_rows_and_random_numbers(make):
    assert trace(open_source(make(), training=True).batches) == trace(make().__iter__)


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (DataLoader(PAIRS, 30, shuffle=True), [list(range(23))]),
        (DataLoader(PAIRS, 2, sampler=data.SubsetRandomSampler([9, 2, 3])), [[2, 3], [9]]),
        (DataLoader(PAIRS, 2, sampler=data.WeightedRandomSampler([0, 1, 0, 1], 2, False)), [[1, 3]]),
        (DataLoader(PAIRS, 2, sampler=Shuffler([4, 1])), [[1, 4]]),
        (DataLoader(PAIRS, 30, sampler=data.DistributedSampler(PAIRS, 1, 0)), [list(range(23))]),
        (DataLoader(PAIRS, None, shuffle=True), list(range(23))),
        (Negated(PAIRS, 3, sampler=Shuffler([4, 1, 2])), [[-1, -2, -4]]),
        (DataLoader(PAIRS, 30, sampler=Backwards(PAIRS)), [list(range(22, -1, -1))]),
        (DataLoader(PAIRS, 3, sampler=[4, 1, 2]), [[4, 1, 2]]),
    ],
)
def test_evaluation_reads_shuffled_rows_in_data_set_order(loader, expected):
    before, state = dict(vars(loader)), torch.get_rng_state()
    source = open_source(loader, training=False)
    assert torch.equal(torch.get_rng_state(), state)
    assert rows_of(source) == expected
    assert source.row_order is None
    assert vars(loader) == before


def test_evaluation_leaves_persistent_workers_to_training():
    loader = DataLoader(PAIRS, 30, shuffle=True, num_workers=1, persistent_workers=True)
    list(loader)
    assert rows_of(open_source(loader, training=False)) == [list(range(23))]


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("slot", ["sampler", "batch_sampler"])
def test_a_shuffling_batch_sampler_keeps_its_batches(slot, steps):
    buckets = [[5, 0], [3, 1, 4], [2]]
    loader = DataLoader(PAIRS, 1 if slot == "batch_sampler" else None, **{slot: Shuffler(buckets)})
    source = open_source(loader, training=False)
    batches = [x for x, _ in Cursor(source, CPU, steps, carry_on=False).epoch()]
    assert all(batch.tolist() in buckets for batch in batches)
    assert torch.cat(batches)[source.row_order].tolist() == sorted(torch.cat(batches).tolist())


def test_generators_are_found():
    first, second = torch.Generator(), torch.Generator()
    loader = DataLoader(PAIRS, sampler=data.RandomSampler(PAIRS, generator=second), generator=first)
    assert open_source(loader, training=False).generators == (second, first)


def test_labels_follow_the_sampler_and_run_no_user_code():
    assert labels_of(PAIRS, shuffle=True) == (ROWS * 2).tolist()
    assert labels_of(PAIRS, sampler=data.SubsetRandomSampler([3, 1])) == [2, 6]
    assert labels_of(PAIRS, sampler=data.WeightedRandomSampler([0, 1, 5], 9)) == [2, 4]
    assert labels_of(Subset(vision(datasets.CIFAR10, pytest.fail), [7, 2])) == [7, 2]
    assert labels_of(Doubled(ROWS, ROWS)) is None
    assert labels_of(PAIRS, collate_fn=list) is None


def test_labels_of_an_image_folder(tmp_path):
    for name in ("cat/1.png", "dog/1.png", "dog/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (1, 1)).save(tmp_path / name)
    assert labels_of(datasets.ImageFolder(tmp_path, pytest.fail)) == [0, 1, 1]
    assert labels_of(datasets.ImageFolder(tmp_path, target_transform=abs)) is None
