import math

import pytest
import torch
from torch.optim import lr_scheduler

from tests.update.helpers import Weight, batches, compiled, fitting, fused_obstacle, mlp, train

pytestmark = pytest.mark.filterwarnings("error")


def rates_used(module, optimization, steps, epochs, logs=None):
    """With SGD and a gradient of 1, each update moves the weight by its rate."""
    moves = []
    with fitting(optimization, steps, epochs) as updater:
        for epoch in range(epochs):
            for step in range(steps):
                module.w.data.zero_()
                updater.step(module.pushed(1.0))
                if step == steps - 1:
                    updater.end_pass()
                moves.append(-module.w.item())
            updater.end_epoch(logs[epoch] if logs else {})
    return moves


def halving(optimizer, total_steps):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr_schedule": "linear"}, [1 - step / 6 for step in range(6)]),
        ({"lr_schedule": "cosine"}, [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]),
        ({"lr_schedule": halving}, [0.5**step for step in range(6)]),
        ({"lr_schedule": "linear", "lr_interval": "epoch"}, [1, 1, 1, 0.5, 0.5, 0.5]),
        ({"lr_schedule": "linear", "gradient_accumulation_steps": 2}, [0, 1, 0.75, 0, 0.5, 0.25]),
    ],
)
def test_a_schedule_spans_each_fit(settings, expected):
    module = Weight(0.0)
    optimization = compiled(module, optimizer="sgd", learning_rate=1, **settings)
    before = optimization.optimizer.state_dict()["param_groups"]
    for _ in range(2):
        assert rates_used(module, optimization, 3, 2) == pytest.approx(expected)
    assert optimization.optimizer.state_dict()["param_groups"] == before
    optimization.optimizer.learning_rate = 2
    assert rates_used(module, optimization, 3, 2) == pytest.approx([2 * rate for rate in expected])


def test_onecycle_peaks_at_the_rate_and_ticks_every_step():
    module = Weight(0.0)
    rates = rates_used(module, compiled(module, optimizer="sgd", lr_schedule="onecycle"), 100, 5)
    assert len(set(rates)) == 500
    assert [rates[0], rates[149], rates[-1]] == pytest.approx([0.01 / 25, 0.01, 0.01 / 25e4])


@pytest.mark.parametrize("name", ["cosine", "linear", "onecycle"])
@pytest.mark.parametrize("planned", [1, 2, 3])
def test_tiny_schedules_survive_more_steps_than_planned(name, planned):
    module = Weight(0.0)
    with fitting(compiled(module, optimizer="sgd", lr_schedule=name), planned) as updater:
        for _ in range(5):
            updater.step(module.pushed(1.0))
    assert -0.05 < module.w.item() < 0


def test_an_assigned_rate_scales_the_rest_of_the_schedule():
    module = Weight(0.0)

    def schedule(optimizer, total):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)

    optimization = compiled(module, optimizer="sgd", learning_rate=1, lr_schedule=schedule)
    with fitting(optimization, 4) as updater:
        updater.step(module.pushed(1.0))
        optimization.optimizer.learning_rate *= 0.5
        for _ in range(3):
            updater.step(module.pushed(1.0))
    assert module.w.item() == pytest.approx(-1 - 0.5 * (0.75 + 0.5 + 0.25))


def test_a_failed_fit_puts_back_rate_and_momentum():
    def schedule(optimizer, total):
        return lr_scheduler.OneCycleLR(optimizer, 1.0, total)

    optimization = compiled(mlp(), lr_schedule=schedule)
    before = optimization.optimizer.state_dict()
    with pytest.raises(KeyboardInterrupt), fitting(optimization):
        raise KeyboardInterrupt
    assert optimization.optimizer.state_dict() == before


def test_errors_as_the_fit_begins():
    with (
        pytest.raises(ValueError, match="steps_per_epoch"),
        fitting(compiled(mlp(), lr_schedule="cosine"), None),
    ):
        pass
    with (
        pytest.raises(TypeError, match="must return"),
        fitting(compiled(mlp(), lr_schedule=lambda a, b: 0.1)),
    ):
        pass


def test_a_torch_scheduler_needs_its_interval_and_runs_on():
    module = Weight(0.0)
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    settings = {"optimizer": optimizer, "lr_schedule": lr_scheduler.StepLR(optimizer, 2, 0.5)}
    with pytest.raises(ValueError, match="lr_interval"):
        compiled(module, **settings)
    with pytest.raises(ValueError, match="another optimizer"):
        compiled(module, **settings | {"optimizer": "sgd"}, lr_interval="epoch")
    optimization = compiled(module, **settings, lr_interval="epoch")
    assert fused_obstacle(optimization) is None
    assert rates_used(module, optimization, 2, 3) == [1, 1, 1, 1, 0.5, 0.5]
    assert rates_used(module, optimization, 1, 2) == [0.5, 0.25]


def test_onecycle_implies_steps():
    module = mlp()
    optimizer = torch.optim.Adam(module.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
    train(module, compiled(module, optimizer=optimizer, lr_schedule=scheduler), batches(5))
    assert scheduler.last_epoch == 5


@pytest.mark.parametrize(
    ("logs", "expected"),
    [
        ([{"loss": 1}, {"loss": 2}, {"loss": 0}, {"loss": 0}], [1, 1, 0.5, 0.5]),
        ([{"loss": -epoch, "val_loss": epoch} for epoch in range(4)], [1, 1, 0.5, 0.25]),
        ([{"loss": 0}, {"loss": 0, "val_loss": 5}, {"loss": 9}, {"loss": 9, "val_loss": 4}], [1, 1, 1, 1]),
    ],
)
def test_a_plateau_scheduler_watches_one_loss(logs, expected):
    module = Weight(0.0)
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    assert (
        rates_used(module, compiled(module, optimizer=optimizer, lr_schedule=scheduler), 1, 4, logs)
        == expected
    )


def test_a_plateau_scheduler_cannot_wait_for_the_loss_to_rise():
    def rising(optimizer, total):
        return lr_scheduler.ReduceLROnPlateau(optimizer, "max")

    module = Weight(0.0)
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    with pytest.raises(ValueError, match=r'mode="max".*callbacks\.ReduceLROnPlateau'):
        compiled(module, optimizer=optimizer, lr_schedule=rising(optimizer, 1))
    with pytest.raises(ValueError, match='mode="max"'):
        rates_used(module, compiled(module, lr_schedule=rising, lr_interval="epoch"), 1, 1)
