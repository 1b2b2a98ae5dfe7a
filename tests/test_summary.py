import io
import re
import sys

import pytest
import torch
from torch import nn

from torchfit import Model
from torchfit._summary import count_params, summarize


def table(module, x=None, **arguments):
    lines = summarize(module, None if x is None else lambda: module(x), **arguments).splitlines()
    end = max(index for index, line in enumerate(lines) if line.startswith("="))
    return [re.split(r"\s{2,}", line.strip()) for line in lines[4:end]], lines[end + 1 :]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))
        self.register_buffer("cache", torch.ones(9), persistent=False)
        self.embed = nn.Embedding(5, 2)
        self.blocks = nn.ModuleList([nn.GRU(2, 2, batch_first=True)])
        self.head = nn.Linear(2, 5)
        self.head.weight = self.embed.weight
        self.unused = nn.ReLU()

    def forward(self, x):
        return self.head(self.blocks[0](self.embed(x) * self.scale)[0])


def test_shapes_counts_and_totals():
    module = nn.Sequential(nn.Linear(300, 4), nn.BatchNorm1d(4), nn.Linear(4, 2).requires_grad_(False))
    rows, totals = table(module, torch.ones(3, 300), show_trainable=True)
    assert rows == [
        ["0 (Linear)", "(None, 4)", "1,204", "Y"],
        ["1 (BatchNorm1d)", "(None, 4)", "16", "Y"],
        ["2 (Linear)", "(None, 2)", "10", "N"],
    ]
    assert totals == [
        "Total params: 1,230 (4.80 KB)",
        "Trainable params: 1,212 (4.73 KB)",
        "Non-trainable params: 18 (72.00 B)",
    ]
    assert count_params(module) == 1230


def test_shared_and_directly_held_weights_count_once():
    rows, _ = table(Tied(), torch.zeros(3, 7, dtype=torch.long))
    assert rows == [
        ["scale (Parameter)", "2"],
        ["embed (Embedding)", "(None, 7, 2)", "10"],
        ["blocks.0 (GRU)", "[(None, 7, 2), (1, 3, 2)]", "36"],
        ["head (Linear)", "(None, 7, 5)", "(shared) 5"],
        ["unused (ReLU)", "-", "0"],
    ]
    assert count_params(Tied()) == 53


def test_a_reused_layer_shows_each_use():
    relu = nn.ReLU()
    rows, _ = table(nn.Sequential(relu, nn.Linear(2, 5), relu), torch.ones(3, 2))
    assert [row[1] for row in rows] == ["(None, 2)", "(None, 5)", "(None, 5)"]

    class Twice(nn.Sequential):
        def forward(self, x):
            return self[0](self[0](x)[:, :1])

    assert table(Twice(relu), torch.ones(3, 2))[0] == [["0 (ReLU)", "(None, 2) or (None, 1)", "0"]]


def test_lazy_layers():
    module = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    rows, totals = table(module)
    assert rows == [["0 (LazyLinear)", "?", "?"], ["1 (LazyBatchNorm1d)", "?", "?"]]
    assert "Lazy" in totals[-1]
    with pytest.raises(ValueError, match="lazy"):
        count_params(module)
    assert table(module, torch.ones(3, 2))[0][0] == ["0 (Linear)", "(None, 4)", "12"]


def test_nesting_and_ranges():
    module = nn.Sequential(nn.Sequential(nn.Linear(1, 2), nn.Tanh()), nn.Linear(2, 1))
    assert table(module)[0] == [["0 (Sequential)", "?", "4"], ["1 (Linear)", "?", "3"]]
    assert [row[2] for row in table(module, expand_nested=True)[0]] == ["(4)", "4", "0", "3"]
    rows, totals = table(module, expand_nested=True, layer_range=["0.1", "1"])
    assert [row[0] for row in rows] == ["0.1 (Tanh)", "1 (Linear)"]
    assert totals[0].startswith("Total params: 7 ")


def test_a_lone_layer():
    assert table(nn.Linear(2, 3), torch.ones(4, 2))[0] == [["Linear", "(None, 3)", "9"]]


@pytest.mark.parametrize(
    "arguments", [{"line_length": 40, "positions": [0.3, 0.7, 1]}, {"positions": [12, 28, 40]}]
)
def test_column_positions(arguments):
    lines = summarize(Tied(), None, **arguments).splitlines()
    assert max(map(len, lines)) == 40
    assert lines[2].index("Output Shape") == 12


@pytest.mark.parametrize(
    "arguments", [{"positions": [0.5, 1]}, {"layer_range": ["embed", "tail"]}, {"layer_range": "ab"}]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        summarize(Tied(), None, **arguments)


def test_hooks_are_removed_after_an_error():
    module = nn.Sequential(nn.Linear(2, 3))
    with pytest.raises(RuntimeError):
        table(module, torch.ones(1, 5))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())


def test_a_name_that_the_output_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    Model(nn.ModuleDict({"λ": nn.Linear(1, 1)})).summary()
    assert b"\\u03bb (Linear)" in sys.stdout.buffer.getvalue()
