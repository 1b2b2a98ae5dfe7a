import io

import torch
from torch import nn
from torch.nn import functional as F

from torchfit._base.contracts import LossTerm, StepOutput
from torchfit._fast.fused import FusedStep, obstacle
from torchfit._update import Optimization


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


def batches(count, rows=6):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(rows, 4, generator=generator), torch.randn(rows, 1, generator=generator))
        for _ in range(count)
    ]


class Weight(nn.Module):
    """Its loss has the gradient that it is given."""

    def __init__(self, *values):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(values))

    def pushed(self, *gradient):
        return lambda: output(loss=LossTerm((self.w * torch.tensor(gradient)).sum(), 1))


def compiled(module, losses=(), device="cpu", **settings):
    return Optimization(module, losses, torch.device(device), **settings)


def fused_obstacle(optimization):
    return obstacle(optimization._module, optimization.optimizer)


def fitting(optimization, steps=100, epochs=1, fused=True):
    def fuse(optimizer):
        return FusedStep(optimizer) if fused and not fused_obstacle(optimization) else None

    return optimization.updater(steps_per_epoch=steps, epochs=epochs, fuse=fuse)


def output(**terms):
    return StepOutput(1, terms, {})


def mse(module, x, y):
    return lambda: output(loss=LossTerm(F.mse_loss(module(x), y), len(x)))


def train(module, optimization, data, fused=True):
    with fitting(optimization, len(data), fused=fused) as updater:
        for x, y in data:
            updater.step(mse(module, x, y))
        updater.end_pass()


def plain_loop(module, optimizer, data):
    for x, y in data:
        optimizer.zero_grad()
        F.mse_loss(module(x), y).backward()
        optimizer.step()


def assert_same(a, b, exact=False):
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(a.state_dict(), b.state_dict(), **tolerance)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
