"""Compares image batches, and whole runs on them, with the plain loader's."""

from typing import Any, NamedTuple

import torch
from torch import nn

from tests.model.kit import compiled, snapshot, used
from torchfit import set_random_seed
from torchfit._base.tree import map_tensors
from torchfit._data import open_source
from torchfit._fast.image_batches import image_batches
from torchfit._fast.image_files import ImageFiles


def opened(data, training=True):
    settings = {} if isinstance(data, torch.utils.data.DataLoader) else {"batch_size": 4}
    return open_source(data, training=training, **settings)


def planned(data, limit=1 << 20, training=True):
    return image_batches(opened(data, training), ImageFiles(limit))


def trace(batches):
    """Three passes, with a random number after each batch as dropout would draw one, and the final state."""
    set_random_seed(1)
    seen = [
        (map_tensors(lambda one: (type(one), one.dtype, one.stride(), one.tolist()), batch), torch.rand(()))
        for _ in range(3)
        for batch in batches()
    ]
    return seen, torch.get_rng_state().tolist()


def assert_same_batches(data, twin=None, *, training=True, limit=1 << 20):
    """`twin` is an equal loader, for one that has a state."""
    source, twin = planned(data, limit, training), data if twin is None else twin
    assert not isinstance(source, str), source
    is_iterated = training and isinstance(twin, torch.utils.data.DataLoader)
    assert trace(source.batches) == trace(twin.__iter__ if is_iterated else opened(twin, training).batches)


class Failure(Exception):
    pass


class Network(nn.Module):
    def __init__(self, fails_after):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(3 * 5 * 4, 11))
        self.steps, self.has_failed = 0, lambda steps: steps == fails_after  # a backup compares numbers

    def forward(self, images):
        if self.training:
            if self.has_failed(self.steps):
                raise Failure
            self.steps += 1
        return self.layers(images)


class Fitted(NamedTuple):
    model: Any
    weights: dict
    history: dict
    random_state: torch.Tensor


def fit(arguments, *, eagerly=False, fails_after=None):
    """Three epochs on colour images of 5 by 4 pixels."""
    torch.manual_seed(0)
    model = compiled(Network(fails_after), "sgd", nn.CrossEntropyLoss(), run_eagerly=eagerly)
    history = model.fit(**arguments, epochs=3, verbose=0).history
    return Fitted(model, snapshot(model.module), history, torch.get_rng_state())


def assert_same_fit(arguments):
    expected, fitted = fit(arguments(), eagerly=True), fit(arguments())
    torch.testing.assert_close(fitted[1:], expected[1:], rtol=1e-5, atol=1e-6)
    assert "image batches" in used(fitted.model, "fit")
    return fitted.model
