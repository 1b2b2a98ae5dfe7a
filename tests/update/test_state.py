import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.update.helpers import (
    Weight,
    assert_same,
    batches,
    compiled,
    fitting,
    mlp,
    mse,
    through_a_file,
    train,
)
from torchfit import optimizers


def with_scheduler(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"optimizer": optimizer, "lr_schedule": scheduler, "lr_interval": "step"}


SETTINGS = [
    lambda module: {"lr_schedule": "onecycle", "use_ema": True, "learning_rate": {"0": 0.1}},
    lambda module: {"lr_schedule": "cosine", "gradient_accumulation_steps": 2, "precision": "mixed_float16"},
    lambda module: {"optimizer": "nadam", "gradient_accumulation_steps": 5, "precision": "mixed_float16"},
    lambda module: {"optimizer": torch.optim.LBFGS, "learning_rate": 0.01},
    with_scheduler,
]


@pytest.mark.parametrize("stop", [3, 7])
@pytest.mark.parametrize("settings", SETTINGS)
def test_a_resumed_run_ends_with_the_same_bits(settings, stop):
    def run(module, data, state=None):
        optimization, saved = compiled(module, **settings(module)), None
        with fitting(optimization, 7) as updater:
            if state:
                module.load_state_dict(state["weights"])
                optimization.load_state_dict(state["optimization"])
            for step, batch in enumerate(data, start=1):
                updater.step(mse(module, *batch))
                if step == stop:
                    saved = {"weights": module.state_dict(), "optimization": optimization.state_dict()}
                    saved = through_a_file(saved)
            updater.end_pass()
        if optimization.average:
            optimization.average.overwrite()
        return saved, optimization

    unbroken, resumed = mlp(), mlp(seed=1)
    state, first = run(unbroken, batches(7))
    _, second = run(resumed, batches(7)[stop:], state)
    assert_same(resumed, unbroken, exact=True)
    assert second.optimizer.learning_rate == first.optimizer.learning_rate
    assert second.describe() == through_a_file(first.describe())


def test_state_from_inside_a_schedule_loads_outside_at_the_peak():
    module = mlp()
    optimization = compiled(module, lr_schedule="linear", learning_rate=0.5)
    with fitting(optimization, 4) as updater:
        updater.step(mse(module, *batches(1)[0]))
        state = through_a_file(optimization.state_dict())
    other = compiled(mlp(), lr_schedule="linear")
    other.load_state_dict(state)
    assert other.optimizer.learning_rate == 0.5
    with fitting(other, 8), pytest.raises(ValueError, match="spans 4 updates"):
        other.load_state_dict(state)


def test_state_from_outside_leaves_a_running_schedule_where_it_is():
    module = Weight(0.0)
    optimization = compiled(module, optimizer="sgd", learning_rate=1, lr_schedule="linear")
    state = optimization.state_dict()
    with fitting(optimization, 4) as updater:
        for _ in range(4):
            updater.step(module.pushed(1.0))
            optimization.load_state_dict(state)
    assert module.w.item() == pytest.approx(-2.5)


def test_saving_copies_nothing_and_loading_shares_nothing():
    module, other = mlp(), mlp()
    source, target = compiled(module), compiled(other)
    train(module, source, batches(2))
    state = source.state_dict()
    moment = state["optimizer"]["state"][0]["exp_avg"]
    assert moment is source.optimizer.state[module[0].weight]["exp_avg"]
    before = moment.clone()
    target.load_state_dict(state)
    train(other, target, batches(2))
    assert torch.equal(moment, before)


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (mlp(), {"optimizer": "sgd"}, "saved optimizer is Adam"),
        (mlp(), {"use_ema": True}, "without `use_ema`"),
        (mlp(), {"learning_rate": {"0": 0.1}}, "other parameters or groups"),
        (nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1)), {}, "other parameters or groups"),
    ],
)
def test_state_of_other_settings_is_refused(module, settings, message):
    with pytest.raises(ValueError, match=message):
        compiled(module, **settings).load_state_dict(compiled(mlp()).state_dict())


def test_a_load_that_fails_late_changes_nothing():
    state = compiled(mlp(), [Weight(1.0)], learning_rate=0.5).state_dict()
    loss = Weight(2.0)
    optimization = compiled(mlp(), [loss])
    with pytest.raises(KeyError):
        optimization.load_state_dict(state | {"window": {}})
    assert (loss.w.item(), optimization.optimizer.learning_rate) == (2, 0.001)
    optimization.load_state_dict(state)
    assert (loss.w.item(), optimization.optimizer.learning_rate) == (1, 0.5)


def test_the_description_tells_settings_apart_and_ignores_training():
    variants = [
        {},
        {"learning_rate": 0.1},
        {"optimizer": optimizers.Adam(beta_1=0.5)},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1)},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.2)},
        {"optimizer": optimizers.SGD(0.2, weight_decay=0.1)},
        {"lr_schedule": "cosine"},
        {"clipnorm": 1},
        {"global_clipnorm": 1},
        {"use_ema": True},
    ]
    assert len({repr(compiled(mlp(), **settings).describe()) for settings in variants}) == len(variants)
    module = mlp()
    optimization = compiled(module, **with_scheduler(module))
    before = optimization.describe()
    train(module, optimization, batches(3))
    assert optimization.describe() == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[1], with_scheduler])
def test_a_copy_trains_like_the_original(clone, settings):
    module = mlp()
    optimization = compiled(module, **settings(module))
    train(module, optimization, batches(3))
    twin, twins_optimization = clone((module, optimization))
    train(module, optimization, batches(3))
    train(twin, twins_optimization, batches(3))
    assert_same(twin, module, exact=True)
