"""Small modules and data that the tests of Model share."""

import torch
from torch import nn

import torchfit


class Echo(nn.Module):
    """Returns its input, so that a test chooses the outputs. Its parameter gets a zero gradient."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + 0 * self.unused


def compiled(module, *positional, **settings):
    model = torchfit.Model(module)
    model.compile(*positional, **settings)
    return model


def mlp(inputs=4, outputs=3, dropout=0.0, norm=False, seed=0):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(8)] * norm + [nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(nn.Linear(inputs, 8, bias=not norm), *middle, nn.Linear(8, outputs))


def table(rows=40, inputs=4, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, inputs, generator=generator)
    return x, x[:, :classes].argmax(1)


def snapshot(module):
    return {name: value.cpu().clone() for name, value in module.state_dict().items()}


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def used(model, call):
    """The fast paths that the latest such call took."""
    return {path for path, choice in model.plan.calls[call].items() if choice.used}


def declined(model, call):
    """The fast paths that stepped aside, other than those that the call was too small for."""
    choices = model.plan.calls[call].items()
    return {path for path, choice in choices if not (choice.used or choice.detail.endswith(" gain"))}
