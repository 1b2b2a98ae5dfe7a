import copy
import functools
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from torchfit._data import Cursor, memory, open_source, tables
from torchfit._fast.gathering import gathered

CPU = torch.device("cpu")
ROWS = torch.arange(23)
PAIRS = TensorDataset(ROWS, ROWS * 2)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 200)
    monkeypatch.setattr(memory, "_LARGE_BYTES", 50)


def vision(kind, transform):
    """A torchvision data set of random images, made without its files."""
    dataset = kind.__new__(kind)
    datasets.VisionDataset.__init__(dataset, None, transform=transform)
    pixels = np.random.default_rng(0).integers(0, 256, (11, 5, 4, 3), dtype=np.uint8)
    if issubclass(kind, datasets.MNIST):
        dataset.data, dataset.targets = torch.tensor(pixels[..., 0]), torch.arange(11, dtype=torch.uint8)
    else:
        dataset.data, dataset.targets = pixels, list(range(11))
    return dataset


def trace(batches):
    """Three passes, with a random number after each batch as dropout would draw one."""
    torch.manual_seed(1)
    return [
        (type(batch), [(part.dtype, part.tolist()) for part in batch], torch.rand(()).item())
        for _ in range(3)
        for batch in batches()
    ]


def rows_of(source):
    return [batch[0].tolist() for batch in source.batches()]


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


class Backwards(data.SequentialSampler):
    def __iter__(self):
        return reversed(range(len(self)))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * part for part in super().__getitem__(index))


class Negated(DataLoader):
    def __iter__(self):
        return ([-x, y] for x, y in super().__iter__())


def resized(loader):
    loader.batch_sampler.batch_size = 7
    return loader


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(PAIRS, 4),
        lambda: DataLoader(PAIRS, 4, shuffle=True, drop_last=True, num_workers=1),
        lambda: DataLoader(PAIRS, 4, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: DataLoader(PAIRS, 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda: DataLoader(PAIRS, 4, sampler=data.RandomSampler(PAIRS, True, 40)),
        lambda: DataLoader(PAIRS, 4, sampler=data.SubsetRandomSampler(ROWS[3:12])),
        lambda: DataLoader(PAIRS, 4, sampler=data.WeightedRandomSampler(ROWS, 9)),
        lambda: DataLoader(PAIRS, 4, sampler=data.DistributedSampler(PAIRS, 2, 1)),
        lambda: resized(DataLoader(PAIRS, 4, shuffle=True)),
        lambda: DataLoader(PAIRS, 2, sampler=[5, -1, 2]),
        lambda: DataLoader(PAIRS, batch_sampler=data.BatchSampler(data.RandomSampler(PAIRS), 5, True)),
        lambda: DataLoader(Subset(Subset(PAIRS, range(20, 2, -1)), [3, 0, -1, 7, 7]), 2, shuffle=True),
    ],
)
def test_gathering_gives_the_loaders_rows_and_random_numbers(make):
    loader, source = make(), gathered(open_source(make(), training=True), CPU)
    assert trace(source.batches) == trace(loader.__iter__)
    assert trace(open_source(make(), training=True).batches) == trace(make().__iter__)
    assert (source.num_batches, source.rows) == (len(loader), sum(len(x) for x, _ in loader))


@pytest.mark.parametrize("kind", [datasets.MNIST, datasets.EMNIST, datasets.CIFAR100])
@pytest.mark.parametrize(
    "transform",
    [
        transforms.ToTensor(),
        transforms.PILToTensor(),
        transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.13,), (0.3,)), torch.flatten]),
        transforms.Compose([transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float64)]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]),
        v2.Compose([v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32)]), nn.Flatten()]),
        v2.Compose([v2.ToImage(), v2.ToPureTensor(), nn.Flatten(0, -2)]),
    ],
)
def test_images_are_converted_bit_for_bit(kind, transform):
    loader = DataLoader(vision(kind, transform), 3, shuffle=True)
    assert trace(gathered(open_source(loader, training=True), CPU).batches) == trace(loader.__iter__)


def patched(item, name):
    item = copy.copy(item)
    setattr(item, name, lambda *arguments: None)
    return item


def relabelled(targets):
    dataset = vision(datasets.CIFAR10, transforms.ToTensor())
    dataset.targets = targets
    return dataset


def hooked():
    normalize = transforms.Normalize(0.5, 0.5)
    normalize.register_forward_hook(lambda *arguments: None)
    return vision(datasets.MNIST, transforms.Compose([transforms.ToTensor(), normalize]))


@pytest.mark.parametrize(
    "loader",
    [
        Negated(PAIRS),
        DataLoader(Doubled(ROWS)),
        DataLoader(Subset(Doubled(ROWS), [0])),
        DataLoader(patched(PAIRS, "__getitems__")),
        DataLoader(TensorDataset(torch.ones(3, requires_grad=True))),
        DataLoader(PAIRS, collate_fn=list),
        DataLoader(PAIRS, worker_init_fn=print),
        DataLoader(PAIRS, sampler=Backwards(PAIRS)),
        DataLoader(PAIRS, batch_sampler=[[0, 1]]),
        DataLoader(PAIRS, batch_size=None),
        DataLoader(PAIRS, shuffle=True, generator=torch.default_generator),
        DataLoader(Subset(PAIRS, ROWS > 4)),
        DataLoader(Subset(PAIRS, (ROWS > 4).nonzero())),
        DataLoader(Subset(PAIRS, pd.Series([5, 6], index=[1, 0]))),
        DataLoader(PAIRS, sampler=[[0, 1], [2, 3]]),
        DataLoader(PAIRS, sampler=data.SubsetRandomSampler((ROWS > 4).nonzero())),
        DataLoader(PAIRS, sampler=patched(data.RandomSampler(PAIRS), "__iter__")),
        DataLoader(relabelled(["cat"] * 11)),
        DataLoader(relabelled([[0, 1]] * 11)),
        DataLoader(hooked()),
        DataLoader(vision(datasets.MNIST, None)),
        DataLoader(vision(datasets.MNIST, patched(v2.ToImage(), "forward"))),
        DataLoader(vision(datasets.CIFAR10, v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip()]))),
    ],
)
def test_the_users_code_is_never_skipped(loader):
    assert isinstance(gathered(open_source(loader, training=True), CPU), str)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (datasets.MNIST, "__getitem__"),
        (Subset, "__getitems__"),
        (v2.ToImage, "transform"),
        (DataLoader, "__iter__"),
    ],
)
def test_a_method_that_is_wrapped_on_its_class_is_not_skipped(kind, name, monkeypatch):
    loader, method = DataLoader(Subset(vision(datasets.MNIST, v2.ToImage()), [0])), getattr(kind, name)
    assert not isinstance(gathered(open_source(loader, training=True), CPU), str)
    monkeypatch.setattr(kind, name, functools.wraps(method)(lambda *arguments: method(*arguments)))
    assert isinstance(gathered(open_source(loader, training=True), CPU), str)


def random_number(image):
    return torch.rand(())


def count_samples(samples):
    return [torch.tensor(len(samples))]


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: setattr(loader.dataset, "transform", random_number),
        lambda loader: setattr(loader, "collate_fn", count_samples),
        lambda loader: setattr(loader.batch_sampler, "sampler", Backwards(loader.dataset)),
        resized,
    ],
)
def test_a_loader_that_is_changed_between_passes_is_followed(change):
    loader = DataLoader(vision(datasets.MNIST, transforms.ToTensor()), 4, shuffle=True, num_workers=1)
    source = gathered(open_source(loader, training=True), CPU)
    change(loader)
    assert trace(source.batches) == trace(loader.__iter__)


def test_a_transform_swapped_between_passes_is_run():
    dataset = vision(datasets.MNIST, transforms.ToTensor())
    source = gathered(open_source(dataset, training=True), CPU)
    dataset.transform = lambda image: torch.tensor(7)
    assert rows_of(source) == [[7] * 11]


def test_a_batch_may_be_changed_in_place_before_an_earlier_backward():
    source = gathered(open_source(torch.ones(4, 1), training=True, batch_size=2), CPU)
    first, second = (batch.x for batch in source.batches())
    weight = torch.ones((), requires_grad=True)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert weight.grad == 2


def test_rebatching_keeps_the_cut_of_drop_last():
    with pytest.warns(UserWarning, match="3 of its 23 rows"):
        source = open_source(DataLoader(PAIRS, 4, shuffle=True, drop_last=True), training=False)
    larger = replace(gathered(source, CPU).by_number(), size=15)
    assert rows_of(larger) == [list(range(15)), list(range(15, 20))]
    assert (larger.rows, larger.num_batches) == (20, 2)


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
