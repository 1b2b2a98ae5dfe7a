import math

import pytest
import torch

from tests.update.helpers import Weight, compiled, fitting
from torchfit import optimizers


def averaged(module, **settings):
    return compiled(module, optimizer=optimizers.SGD(1, use_ema=True, ema_momentum=0.9, **settings))


def push(module, optimization, steps):
    with fitting(optimization) as updater:
        for _ in range(steps):
            updater.step(module.pushed(1.0))


def test_the_average_is_copied_in_at_the_asked_frequency():
    module, seen = Weight(3.0), []
    optimization = averaged(module, ema_overwrite_frequency=3)
    for _ in range(3):
        push(module, optimization, 1)
        seen.append(module.w.item())
    assert seen == pytest.approx([2, 1, 1.71])


def test_swap_and_overwrite():
    module = Weight(3.0)
    optimization = averaged(module)
    optimization.average.swap()
    assert module.w.item() == 3
    push(module, optimization, 2)
    for expected in (1.9, 1, 1.9):
        optimization.average.swap()
        assert module.w.item() == pytest.approx(expected)
    push(module, optimization, 1)  # training takes the live weights back
    assert module.w.item() == 0
    optimization.average.swap()
    optimization.average.overwrite()
    optimization.average.swap()
    assert module.w.item() == pytest.approx(1.71)


def test_weights_loaded_between_fits_restart_the_average():
    module = Weight(3.0)
    optimization = averaged(module)
    push(module, optimization, 2)
    optimization.average.overwrite()
    module.load_state_dict({"w": torch.tensor([10.0])})
    push(module, optimization, 1)
    optimization.average.overwrite()
    assert module.w.item() == pytest.approx(9.9)


def test_float_buffers_are_averaged_but_not_counters_or_masks():
    module = Weight(0.0)
    module.register_buffer("mask", torch.tensor([0, -math.inf]))
    module.register_buffer("mean", torch.zeros(()))
    module.register_buffer("count", torch.tensor(0))
    optimization = averaged(module)
    with fitting(optimization) as updater:
        for _ in range(2):
            module.mean, module.count = module.mean + 1, module.count + 1
            updater.step(module.pushed(1.0))
    optimization.average.overwrite()
    assert (module.mean.item(), module.count.item()) == (pytest.approx(1.1), 2)
    assert module.mask.tolist() == [0, -math.inf]


def test_half_precision_weights_are_averaged_in_float32():
    module = Weight(200.0).bfloat16()
    optimization = averaged(module)
    push(module, optimization, 3)
    assert optimization.average.state_dict()["averages"]["0.w"].item() == pytest.approx(198.71)
