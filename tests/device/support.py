"""What the tests of accelerators share. They run on a real one or on the simulated one."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import torchfit
from tests.device import simulated
from torchfit._base.devices import accelerator, has_float64

SPARSE = "sparse_categorical_crossentropy"
_generator = torch.Generator().manual_seed(1)
X = torch.randn(96, 8, generator=_generator)
Y = torch.randint(3, (96,), generator=_generator)
FLAGS = (Y > 0).float()[:, None]

DEVICE = accelerator() or torch.device("cpu")
IS_LIKE_CUDA = "cuda" in (DEVICE.type, simulated.state.like)
without_float64 = pytest.mark.skipif(has_float64(DEVICE), reason="needs a device without float64")
only_simulated = pytest.mark.skipif(not simulated.state.like, reason="needs --simulate")


def mlp(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, outputs))


def compiled(module=None, loss=SPARSE, *, kind=torchfit.Model, device=None, **settings):
    model = kind(mlp() if module is None else module, device)
    model.compile(loss=loss, **settings)
    return model


def fit(model, x=X, y=Y, **arguments):
    """The last epoch's logs."""
    defaults = {"batch_size": 8, "shuffle": False} if y is not None else {}
    history = model.fit(x, y, verbose=0, **defaults | arguments).history
    return {key: values[-1] for key, values in history.items()}


def assert_as_on_the_cpu(run, rel=1e-4):
    """`run` takes the `device` of a Model, and returns logs."""
    assert run(None) == pytest.approx(run("cpu"), rel=rel)


def batches(steps, x=X, y=Y):
    return list(zip(x.split(4), y.split(4), strict=True))[:steps]


def passing_on(method):
    """A subclass of Model that overrides `method`, only to call the default."""
    default = getattr(torchfit.Model, method)
    return type("PassingOn", (torchfit.Model,), {method: lambda self, *args: default(self, *args)})


@contextlib.contextmanager
def noting_waits():
    """Gives a list, which in the end has an entry for each time that the host has waited for the device."""
    if simulated.state.like:
        with simulated.noting_waits() as waits:
            yield waits
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield (waits := [])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [
        f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)
    ]


def waits_per_step(run, few=6, many=18):
    """How many waits each further step of `run(steps)` adds, and where the longer run has waited."""
    run(few)  # the first use of a library may wait
    with noting_waits() as short:
        run(few)
    with noting_waits() as long:
        run(many)
    return (len(long) - len(short)) / (many - few), sorted(set(long), key=long.count, reverse=True)
