"""Batches that are gathered in bulk are the loader's own, and no code of the user's is skipped for them."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from tests.data.support import (
    LOADERS,
    PAIRS,
    ROWS,
    Backwards,
    Doubled,
    Negated,
    resized,
    rows_of,
    trace,
    vision,
)
from torchfit._data import memory, open_source, tables
from torchfit._fast import gathering
from torchfit._fast.gathering import gathered

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 200)
    monkeypatch.setattr(memory, "_LARGE_BYTES", 50)


@pytest.fixture
def blocks(monkeypatch):
    """Has an item for each block that is cut into batches. A gathered source may fall back to plain reads."""
    seen, cut = [], gathering._cut
    monkeypatch.setattr(gathering, "_cut", lambda *arguments: seen.append(1) or cut(*arguments))
    return seen


@pytest.mark.parametrize("make", LOADERS)
def test_gathering_gives_the_loaders_rows_and_random_numbers(make, blocks):
    loader, source = make(), gathered(open_source(make(), training=True), CPU)
    assert trace(source.batches) == trace(loader.__iter__)
    assert (source.num_batches, source.rows) == (len(loader), sum(len(x) for x, _ in loader))
    assert blocks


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
def test_images_are_converted_bit_for_bit(kind, transform, blocks):
    loader = DataLoader(vision(kind, transform), 3, shuffle=True)
    assert trace(gathered(open_source(loader, training=True), CPU).batches) == trace(loader.__iter__)
    assert blocks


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
def test_a_loader_that_is_changed_between_passes_is_followed(change, blocks):
    loader = DataLoader(vision(datasets.MNIST, transforms.ToTensor()), 4, shuffle=True, num_workers=1)
    source = gathered(open_source(loader, training=True), CPU)
    change(loader)
    assert trace(source.batches) == trace(loader.__iter__)
    assert bool(blocks) == (change is resized)


def test_a_transform_swapped_between_passes_is_run(blocks):
    dataset = vision(datasets.MNIST, transforms.ToTensor())
    source = gathered(open_source(dataset, training=True), CPU)
    dataset.transform = lambda image: torch.tensor(7)
    assert rows_of(source) == [[7] * 11]
    assert not blocks


def test_a_batch_may_be_changed_in_place_before_an_earlier_backward(blocks):
    source = gathered(open_source(torch.ones(4, 1), training=True, batch_size=2), CPU)
    first, second = (batch.x for batch in source.batches())
    weight = torch.ones((), requires_grad=True)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert weight.grad == 2
    assert blocks


def test_rebatching_keeps_the_cut_of_drop_last(blocks):
    with pytest.warns(UserWarning, match="3 of its 23 rows"):
        source = open_source(DataLoader(PAIRS, 4, shuffle=True, drop_last=True), training=False)
    larger = replace(gathered(source, CPU).by_number(), size=15)
    assert rows_of(larger) == [list(range(15)), list(range(15, 20))]
    assert (larger.rows, larger.num_batches) == (20, 2)
    assert blocks


@pytest.mark.parametrize(("limit", "seen"), [(1 << 20, 0), (100, 7)])
def test_only_a_small_table_is_copied_for_shuffling(limit, seen, monkeypatch, blocks):
    monkeypatch.setattr("torchfit._fast.gathering._ROW_MAJOR_BYTES", limit)
    table = np.asfortranarray(np.arange(2600).reshape(1300, 2))
    source = open_source(table, np.arange(1300), training=True, shuffle=True, batch_size=1300)
    batches = gathered(source, CPU).batches()
    table += 7
    x, y, _ = next(batches)
    assert (x - 2 * y[:, None]).unique(dim=0).tolist() == [[seen, seen + 1]]
    assert blocks
