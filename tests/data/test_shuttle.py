"""Rows that stay on the device, or travel through pinned memory, are the rows that were asked for."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

from tests.model.kit import compiled, mlp, snapshot, table
from torchfit._data import Shuttle, open_source
from torchfit.callbacks import LambdaCallback

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def digits():
    data = MNIST.__new__(MNIST)
    data.data, data.targets = torch.randint(256, (3000, 28, 28), dtype=torch.uint8), torch.arange(3000)
    data.transform, data.target_transform = ToTensor(), None
    return data


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("room", [0, 1 << 30])
def test_batches_are_the_loaders_own(device, room):
    device, loader = torch.device(device), DataLoader(Subset(digits(), range(5, 3000, 7)), 50, shuffle=True)
    source = open_source(loader, training=True).gathered(device, Shuttle(device, room))
    for seed in range(2):
        torch.manual_seed(seed)
        expected = [[part.to(device) for part in batch] for batch in loader]
        torch.manual_seed(seed)
        torch.testing.assert_close(list(source.batches()), expected)


@pytest.mark.parametrize(("room", "kept"), [(79, False), (80, True)])
def test_only_what_fits_is_kept(room, kept):
    x, cpu = np.arange(10.0)[::-1], torch.device("cpu")
    source = open_source(x, training=False).gathered(cpu, Shuttle(cpu, room))
    next(source.batches()).x.zero_()
    x[0] = -1
    assert next(source.batches()).x.tolist() == [9 if kept else -1, *range(8, -1, -1)]


@needs_cuda
@pytest.mark.parametrize("changes_data", [False, True])
def test_fit_equals_the_reference(monkeypatch, changes_data):
    monkeypatch.setattr("torchfit._plan.CUDA_PATHS", True)
    results = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        x, y = table(400)
        model = compiled(mlp(), "sparse_categorical_crossentropy", run_eagerly=eagerly)
        callbacks = [LambdaCallback(on_epoch_end=lambda *_, x=x: x.neg_())] * changes_data
        loader = DataLoader(TensorDataset(x, y), 8, shuffle=True)
        history = model.fit(loader, epochs=3, validation_data=(x, y), callbacks=callbacks, verbose=0).history
        results.append((snapshot(model.module), history))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
