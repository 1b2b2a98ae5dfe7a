import math

import pytest
import torch

import torchfit
from tests.callbacks.support import Crash, CrashError, Script, build, fit, weight
from torchfit.callbacks import BackupAndRestore, LearningRateScheduler, ReduceLROnPlateau


def rates(model):
    return [float(group["lr"]) for group in model.optimizer.param_groups]


def two_groups(first, second):
    module = torch.nn.Linear(1, 1)
    groups = [{"params": [module.weight], "lr": first}, {"params": [module.bias], "lr": second}]
    model = torchfit.Model(module, device="cpu")
    model.compile(optimizer=torch.optim.SGD(groups), loss="mse")
    return model


@pytest.mark.parametrize(
    ("arguments", "logged", "last"),
    [
        ({}, [0.1, 0.1], 0.01),
        ({"min_lr": 0.005}, [0.1, 0.1, 0.01, 0.005], 0.005),
        ({"cooldown": 2}, [0.1, 0.1, 0.01, 0.01], 0.001),
    ],
)
def test_plateau(arguments, logged, last):
    model = build()
    history = fit(model, ReduceLROnPlateau(patience=1, min_delta=100, **arguments), epochs=len(logged))
    assert history.history["learning_rate"] == pytest.approx(logged)
    assert rates(model) == pytest.approx([last])


def test_plateau_cuts_every_group_and_raises_none():
    model = two_groups(0.001, 0.1)
    fit(model, ReduceLROnPlateau(patience=1, min_delta=100, factor=0.5, min_lr=0.01), epochs=2)
    assert rates(model) == pytest.approx([0.001, 0.05])


def test_a_tensor_rate_is_changed_in_place():
    model = two_groups(torch.tensor(0.1), torch.tensor(0.2))
    tensor = model.optimizer.param_groups[1]["lr"]
    fit(model, LearningRateScheduler(lambda epoch, rate: rate / 2), epochs=2)
    assert tensor.item() == pytest.approx(0.05)


@pytest.mark.parametrize("schedule", [lambda epoch, rate: rate / 2, lambda epoch: 0.05 / 2**epoch])
def test_a_schedule_sets_the_rate_that_trains(schedule):
    model = build()
    history = fit(model, LearningRateScheduler(schedule), epochs=2)
    assert history.history["learning_rate"] == pytest.approx([0.05, 0.025])
    assert weight(model) == pytest.approx(0.9 * 0.95)


def test_an_error_inside_a_schedule_is_not_taken_for_its_signature():
    with pytest.raises(TypeError, match="unsupported operand"):
        fit(build(), LearningRateScheduler(lambda epoch, rate=None: rate + "1"))


@pytest.mark.parametrize("rate", [None, -1.0, math.nan, "0.1"])
def test_a_schedule_must_return_a_rate(rate):
    with pytest.raises(ValueError, match="finite rate"):
        fit(build(), LearningRateScheduler(lambda epoch: rate))


def test_a_factor_must_reduce():
    with pytest.raises(ValueError, match="factor"):
        ReduceLROnPlateau(factor=1)


@pytest.mark.parametrize("callback", [ReduceLROnPlateau(), LearningRateScheduler(lambda epoch: 0.1)])
def test_a_compiled_schedule_excludes_the_callbacks(callback):
    model = build(lr_schedule="cosine")
    with pytest.raises(ValueError, match="lr_schedule"):
        fit(model, callback)
    assert weight(model) == 1


def test_resuming_midway_does_not_apply_a_schedule_twice(tmp_path):
    def run(*more):
        scheduler = LearningRateScheduler(lambda epoch, rate: rate / 2)
        return fit(build(), scheduler, BackupAndRestore(tmp_path, save_freq=1), *more, epochs=3, batch_size=2)

    with pytest.raises(CrashError):
        run(Crash(1, batch=2))
    assert run().history["learning_rate"] == pytest.approx([0.05, 0.025, 0.0125])


def test_resuming_keeps_the_plateau(tmp_path):
    def run(*more):
        callbacks = Script(val_loss=[1] * 5), ReduceLROnPlateau(patience=3), BackupAndRestore(tmp_path)
        return fit(build(), *callbacks, *more, epochs=5)

    with pytest.raises(CrashError):
        run(Crash(2))
    assert run().history["learning_rate"] == pytest.approx([0.1, 0.1, 0.1, 0.1, 0.01])
