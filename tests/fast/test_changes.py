"""Each case hides a setting or an effect from a careless guard. The default run must equal the reference."""

import builtins
import contextlib
import functools
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.fast.support import train_both
from torchfit._fast.program import Refusal
from torchfit._fast.watch import Watch
from torchfit.callbacks import LambdaCallback

pytestmark = pytest.mark.usefixtures("unproven_paths")

settings = types.ModuleType("shared_settings")
std = np.ones(4)  # as a script has it, under the name of a tensor's method


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.first, self.last, self.scale = nn.Linear(4, 4), nn.Linear(4, 3), scale

    def forward(self, x):
        return self.last(self.scale(self.first(x)))


def nested_name(patch):
    config = types.SimpleNamespace(stage1=types.SimpleNamespace(factor=1.0))
    return lambda x, n=1: x * getattr(config, f"stage{n}").factor, lambda: patch.setattr(
        config.stage1, "factor", 3
    )


def name_in_a_python_module(patch):
    settings.SCALE_1 = 1.0
    return lambda x, n=1: x * getattr(settings, f"SCALE_{n}"), lambda: patch.setattr(settings, "SCALE_1", 3)


def name_in_a_key(patch):
    config, names = types.SimpleNamespace(inner=[1.0]), {"inner": None}
    return lambda x: x * sum(getattr(config, name)[0] for name in names), lambda: config.inner.insert(0, 3)


def all_attributes(patch):
    config = types.SimpleNamespace(parts=types.SimpleNamespace(inner=[1.0]))
    return (
        lambda x: x * sum(one[0] for one in vars(config.parts).values()),
        lambda: config.parts.inner.insert(0, 3),
    )


def imported_inside(patch):
    def scale(x):
        from shared.settings import FACTOR

        return x * FACTOR

    settings.FACTOR = 1.0
    patch.setitem(sys.modules, "shared", types.ModuleType("shared"))
    patch.setitem(sys.modules, "shared.settings", settings)
    return scale, lambda: patch.setattr(settings, "FACTOR", 3)


def bound_method(patch):
    config = {"factor": 1.0}
    patch.setitem(globals(), "setting", config.get)
    return lambda x: x * setting("factor"), lambda: config.update(factor=3)  # noqa: F821


def cleared_cache(patch):
    factors = [1.0]
    factor = functools.lru_cache(lambda: torch.tensor(factors[-1]))
    factor()
    return lambda x: x * factor().to(x.device), lambda: (factors.append(3.0), factor.cache_clear())


def swapped_class(patch):
    class Tripling(nn.Identity):
        def forward(self, x):
            return 3 * x

    layer = nn.Identity()
    return layer, lambda: setattr(layer, "__class__", Tripling)


def default_argument(patch):
    def scale(x, factor=1.0):
        return x * factor

    return scale, lambda: setattr(scale, "__defaults__", (3.0,))


def added_builtin(patch):
    patch.setattr(builtins, "FACTOR", 1.0, raising=False)
    return lambda x: x * FACTOR, lambda: patch.setattr(builtins, "FACTOR", 3)  # noqa: F821


def patched_torch(patch):
    patch.setattr(F, "softsign", torch.tanh)
    return lambda x: F.softsign(x), lambda: patch.setattr(F, "softsign", torch.sin)


@pytest.mark.parametrize(
    "case",
    [
        *(nested_name, name_in_a_python_module, name_in_a_key, all_attributes, imported_inside, bound_method),
        *(cleared_cache, swapped_class, default_argument, added_builtin, patched_torch),
    ],
)
def test_a_change_between_two_steps_is_obeyed(case, monkeypatch):
    changes = []

    def build():
        scale, change = case(monkeypatch)
        changes[:] = [change]
        return Scaled(scale)

    def change_once(batch, logs):
        if batch == 50 and changes:
            changes.pop()()

    choice = train_both(build, prepare=lambda model: LambdaCallback(on_train_batch_end=change_once))
    assert choice.used or torch.accelerator.is_available()  # in the second epoch


def test_a_change_of_a_built_in_loss_is_obeyed():
    loss = torchfit.losses.SparseCategoricalFocalCrossentropy()

    def prepare(model):
        loss.gamma = 2.0
        return LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(loss, "gamma", 6.0))

    assert train_both(lambda: Scaled(torch.tanh), {"loss": loss}, prepare=prepare).used


def test_an_optimizer_hook_that_is_added_later_may_change_the_module():
    def prepare(model):
        def anneal(*_):
            factors[0] *= 0.99

        factors[0] = 1.0
        return LambdaCallback(
            on_epoch_end=lambda epoch, logs: model.optimizer.register_step_post_hook(anneal)
        )

    factors = [1.0]
    assert not train_both(lambda: Scaled(lambda x: x * factors[0]), prepare=prepare).used


@contextlib.contextmanager
def nothing():
    yield


@pytest.mark.parametrize(
    "decorator",
    [nothing(), np.errstate(all="ignore"), functools.singledispatch, torch.profiler.record_function("loss")],
)
def test_a_decorated_loss_runs_at_each_step(decorator):
    @decorator
    def loss(prediction, target):
        calls.append(None)
        return F.cross_entropy(prediction, target)

    calls = []
    assert not train_both(lambda: Scaled(torch.tanh), {"loss": loss}).used
    assert len(calls) == 2 * 2 * 102


def test_a_weak_dictionary_is_written_at_each_step():
    def count(x):
        counts[Scaled] = counts.get(Scaled, 0) + 1
        return x

    counts = weakref.WeakKeyDictionary()
    assert not train_both(lambda: Scaled(count)).used
    assert counts[Scaled] == 2 * 2 * 102


def test_a_cache_of_random_numbers_leaves_the_later_draws_as_they_are():
    def build():
        noise = functools.lru_cache(lambda device: torch.rand(4, device=device))
        return Scaled(lambda x: F.dropout(x * noise(x.device)))

    assert train_both(build).used


def test_a_global_that_shares_its_name_with_a_method_is_no_obstacle():
    assert train_both(lambda: Scaled(lambda x: x / x.std())).used


def test_what_another_thread_writes_during_a_trial_is_kept():
    shared = {"factor": 2.0}
    module, writer = (
        Scaled(lambda x: x * shared["factor"]),
        threading.Thread(target=shared.update, kwargs={"seen": 1}),
    )

    def call():
        module(torch.ones(2, 4))
        writer.start()
        writer.join()

    with pytest.raises(Refusal, match="it changes"), Watch(module).trial():
        call()
    assert shared == {"factor": 2.0, "seen": 1}
