"""Code that Python runs without a visible call is refused, and the plain objects of its kinds are not."""

import dataclasses
import enum
import math
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from tests.fast.support import impurity
from tests.model.kit import declined

CALLS = []


def noting(result):
    """A method that leaves a trace of its call."""
    return lambda *_: CALLS.append(None) or result


def having(name, result, *bases):
    return type("Odd", bases, {name: noting(result)})


def module_with(body, **names):
    scope = {**globals(), "math": math, **names}
    exec(f"class Net(nn.Module):\n  def forward(self, x):\n    {body}\n    return x", scope)
    return scope["Net"]()


def assert_refused(module):
    CALLS.clear()
    assert impurity(module, torch.ones(2, 2))
    assert not CALLS
    module(torch.ones(2, 2))
    assert CALLS


USES = """
eq True: odd == 2 | 2 != odd | 2 in [odd] | [odd] == [2] | odd in (1, 2)
ne True: odd != 2
hash 1: {odd} | {odd: 1} | {one for one in [odd]} | {one: 1 for one in [odd]} | {*[odd]} | dict([(odd, 1)])
hash 1: {}.get(odd) | {}.update([(odd, 1)]) | odd in {1: 2} | y = {}; y[odd] = 1
str "a": f"{odd}" | f"{odd!s}" | str(odd) | "%s" % odd | "%s" % (odd,) | "{}".format(odd)
repr "a": f"{odd!r}" | f"{[odd]}" | str([odd]) | "%r" % {"a": odd} | f"{holder}"
index 1: x[:odd] | x[::odd] | enumerate([1], odd) | torch.Size([odd]) | [1] * odd
float 1.0: float(odd) | torch.tensor([odd], dtype=torch.float32)
divmod (1, 1): divmod(odd, 2)
array np.ones(1): np.sqrt(odd)
ceil 1: math.ceil(odd)
"""


def uses():
    for line in USES.strip().splitlines():
        method, bodies = line.split(": ", 1)
        yield from ((*method.split(" ", 1), body) for body in bodies.split(" | "))


@pytest.mark.parametrize(("name", "result", "body"), list(uses()))
def test_a_special_method_is_refused_wherever_it_runs(name, result, body):
    odd = having(f"__{name}__", eval(result))()
    assert_refused(module_with(body, odd=odd, holder=types.SimpleNamespace(odd=odd)))


class Watched(enum.Enum):
    ON = 1
    __eq__, __hash__ = noting(True), enum.Enum.__hash__


class Ticking(enum.Enum):
    ON = 1

    @property
    def tick(self):
        CALLS.append(None)


class Compared(NamedTuple):
    first: int

    def __eq__(self, other):
        CALLS.append(None)


class Colliding:
    __eq__ = noting(False)

    def __hash__(self):
        return 2


class Described(nn.Module):
    extra_repr = noting("")


def lazy_module():
    module = types.ModuleType("lazy")
    module.__getattr__ = noting(1)
    return module


@pytest.mark.parametrize(
    ("body", "odd"),
    [
        ("odd == 1", Watched.ON),
        ("[one == 1 for one in odd]", Watched),
        ("odd.tick", Ticking.ON),
        ("odd(1) == 1", Compared),
        ("odd == 1", having("__eq__", True, np.float64)(1)),
        ("odd[2]", {Colliding(): 1, 2: 1}),
        ("odd == 1", having("__eq__", True, type)("Kind", (), {})),
        ("odd.rate", having("__getattr__", 1, type)("Kind", (), {})),
        ("isinstance(x, odd)", having("__instancecheck__", True, type)("Kind", (), {})),
        ("isinstance(odd, int)", type("Disguised", (), {"__class__": property(noting(int))})()),
        ("odd[1]", having("__class_getitem__", 1)),
        ("odd.rate", type("Kind", (), {"rate": having("__get__", 1)()})),
        ("odd.rate", type("Kind", (), {"rate": having("__get__", 1, staticmethod)(print)})()),
        ("odd.rate", lazy_module()),
        ("f'{odd}'", nn.Sequential(Described())),
        ("nn.Dropout(odd)", type("Rate", (), {"__lt__": noting(0), "__gt__": noting(0)})()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_so_is_that_of_an_enum_a_class_a_key_or_a_descriptor(body, odd):
    assert_refused(module_with(body, odd=odd))


def test_so_is_what_a_stock_layer_runs():
    class Computed(nn.Linear):
        bias = type("Bias", (), {"__get__": noting(None), "__set__": noting(None)})()

    computed = nn.Linear(2, 2)
    computed.__class__ = Computed
    assert_refused(computed)
    assert_refused(nn.Dropout(having("__lt__", False, float)(0.5)))


class Mode(str, enum.Enum):
    FAST = "fast"


class Size(NamedTuple):
    width: int


@dataclasses.dataclass
class Config:
    mode: Mode
    level: enum.IntEnum
    size: Size
    rate: np.float32


@pytest.mark.parametrize(
    "body",
    [
        "x = x * (config.mode == Mode.FAST) * (config.mode.value == 'fast') * config.level * config.rate",
        "x = x.view(-1, *config.size) * Size(2).width",
        "x = x * isinstance(config, Config) * isinstance(x, (torch.Tensor, np.ndarray, nn.Parameter))",
        "assert x.ndim in {2, 3}, f'{config.mode} cannot take {x.shape}'",
    ],
)
def test_plain_settings_pass(body):
    level = enum.IntEnum("Level", "LOW HIGH").HIGH
    module = module_with(body, config=Config(Mode.FAST, level, Size(2), np.float32(0.5)))
    assert module(torch.ones(2, 2)).shape == (2, 2)
    assert impurity(module, torch.ones(2, 2)) is None


def test_a_comparison_that_counts_runs_at_every_step():
    class EveryThird:
        asked = 0

        def __eq__(self, other):
            self.asked += 1
            return self.asked % 3 == 0

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (3 if self.turn == "now" else 1)

    results = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        model = torchfit.Model(Net(2, 1), "cpu")
        model.module.turn = EveryThird()
        model.compile(loss="mse", run_eagerly=eagerly)
        model.fit(torch.randn(120, 2), torch.randn(120, 1), batch_size=1, verbose=0)
        results.append((model.module.turn.asked, model.module.weight))
    torch.testing.assert_close(*results)
    assert results[1][0] == 120
    assert "captured step" in declined(model, "fit")
