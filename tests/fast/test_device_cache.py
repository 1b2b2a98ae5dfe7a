"""Rows that stay on the device, or travel through pinned memory, are the rows that were asked for."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

from torchfit._base.devices import accelerator
from torchfit._data import open_source
from torchfit._fast.device_cache import DeviceCache
from torchfit._fast.gathering import gathered


def digits():
    data = MNIST.__new__(MNIST)
    data.data, data.targets = torch.randint(256, (3000, 28, 28), dtype=torch.uint8), torch.arange(3000)
    data.transform, data.target_transform = ToTensor(), None
    return data


@pytest.mark.parametrize("device", dict.fromkeys(["cpu", str(accelerator() or "cpu")]))
@pytest.mark.parametrize("room", [0, 1 << 30])
def test_batches_are_the_loaders_own(device, room, monkeypatch):
    blocks, take = [], DeviceCache.take
    monkeypatch.setattr(DeviceCache, "take", lambda *arguments: blocks.append(1) or take(*arguments))
    device, loader = torch.device(device), DataLoader(Subset(digits(), range(5, 3000, 7)), 50, shuffle=True)
    source = gathered(open_source(loader, training=True), device, DeviceCache(device, room))
    for seed in range(2):
        torch.manual_seed(seed)
        expected = [[part.to(device) for part in batch] for batch in loader]
        torch.manual_seed(seed)
        torch.testing.assert_close(list(source.batches()), expected)
    assert blocks


@pytest.mark.parametrize(("room", "kept"), [(79, False), (80, True)])
def test_only_what_fits_is_kept(room, kept):
    x, cpu = np.arange(10.0)[::-1], torch.device("cpu")
    source = gathered(open_source(x, training=False), cpu, DeviceCache(cpu, room))
    next(source.batches()).x.zero_()
    x[0] = -1
    assert next(source.batches()).x.tolist() == [9 if kept else -1, *range(8, -1, -1)]
