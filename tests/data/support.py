"""Data sets and loaders that are read both batch by batch and in bulk."""

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets

ROWS = torch.arange(23)
PAIRS = TensorDataset(ROWS, ROWS * 2)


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


LOADERS = [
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
]
