import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchfit import Model


@pytest.mark.parametrize(("accumulation", "updates"), [(1, 3 * 3), (2, 3 * 2)])
def test_a_schedule_spans_the_updates_of_epochs_that_cross_passes(accumulation, updates):
    made = []

    def schedule(optimizer, total):
        made.append(torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total))
        return made[0]

    model = Model(nn.Linear(1, 1))
    model.compile("sgd", "mse", lr_schedule=schedule, gradient_accumulation_steps=accumulation)
    five_batches = DataLoader(TensorDataset(torch.ones(5, 1), torch.ones(5, 1)))
    model.fit(five_batches, epochs=3, steps_per_epoch=3, verbose=0)
    assert made[0].total_iters == made[0].last_epoch == updates
