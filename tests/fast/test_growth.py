"""Proving and recording a module take work in proportion to its operations."""

import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from torchfit._fast.batch_size import choose_batch_size
from torchfit._fast.recording import record

CPU, PACKAGE = torch.device("cpu"), str(Path(torchfit.__file__).parent)


def lines_run(function):
    """How many lines of torchfit the call runs. Each turn of a comprehension counts as one."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    trace.__module__ = "coverage"  # any other tracer is taken for a debugger, under which nothing is watched
    before = sys.gettrace()
    gc.disable()  # a collection would run some lines too
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
        gc.enable()
    return count


class Dense(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


class Pooled(nn.Conv2d):
    def forward(self, x):
        return F.max_pool2d(F.relu(super().forward(x)), 3, 1, 1)


class Overwriting(nn.Module):
    def forward(self, x):
        copies = x.clone().clone().clone()
        return x.add_(copies).relu_()


class Looping(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def network(kind, depth):
    if kind == "pooled":
        return nn.Sequential(*(Pooled(2, 2, 1) for _ in range(depth))), torch.ones(3, 2, 4, 4)
    layers = [Dense(2, 2) if kind == "dense" else Overwriting() for _ in range(depth)]
    return Looping([nn.Linear(2, 2), *layers]), torch.ones(3, 2)


def record_a_step(module, x):
    weights = list(module.parameters())
    recording = record(lambda x, _: torch.autograd.grad(module(x).sum(), weights), x, module, CPU)
    recording.program.function()


@torch.no_grad()
def prove_rows(module, x):
    assert isinstance(choose_batch_size(module.eval(), module, lambda rows: x[:rows], 2, CPU), int)


@pytest.mark.parametrize("job", [record_a_step, prove_rows])
@pytest.mark.parametrize("kind", ["dense", "pooled", "overwriting"])
def test_each_further_layer_costs_the_same(kind, job):
    if (kind, job) == ("overwriting", record_a_step):  # Autograd refuses it, so record the forward pass.
        job = lambda module, x: record(lambda x, _: module(x), x, module, CPU)  # noqa: E731
    networks = [network(kind, depth) for depth in (2, 4, 14, 24)]
    _, small, middle, large = (lines_run(lambda pair=pair: job(*pair)) for pair in networks)
    assert large - middle == pytest.approx(middle - small, rel=0.002)
