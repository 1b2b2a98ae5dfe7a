"""Keras's learning-rate schedules: functions from the number of updates so far to the rate."""

from __future__ import annotations

import math
import numbers
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

from torchfit._base.rates import checked_rate

__all__ = ["CosineDecay", "CosineDecayRestarts", "ExponentialDecay", "InverseTimeDecay"]
__all__ += ["LearningRateSchedule", "PiecewiseConstantDecay", "PolynomialDecay"]


class LearningRateSchedule:
    """Subclass it, and give the rate in `__call__`. `step` is an int, which is 0 for the first update."""

    def __call__(self, step: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(self, step)`.")

    def get_config(self) -> dict[str, Any]:
        """The arguments that would build it again."""
        if not is_dataclass(self):
            raise NotImplementedError(f"{type(self).__name__} must define `get_config`.")
        return asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> LearningRateSchedule:
        """The inverse of `get_config`."""
        return cls(**config)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith(("decay_steps", "t_mul")):
                if not (isinstance(value, numbers.Real) and float(value) > 0):
                    raise ValueError(f"`{name}` must be a number above 0, but is {value!r}.")
            elif name.endswith(("rate", "warmup_steps", "power", "alpha", "m_mul")):
                checked_rate(name, value)


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


@dataclass
class ExponentialDecay(LearningRateSchedule):
    """Multiplies the rate by `decay_rate` over every `decay_steps` updates, or after them if `staircase`."""

    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False
    name: str = "ExponentialDecay"

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate * math.pow(self.decay_rate, periods)


@dataclass
class InverseTimeDecay(LearningRateSchedule):
    """Divides the rate by `1 + decay_rate * step / decay_steps`."""

    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False
    name: str = "InverseTimeDecay"

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate / (1 + self.decay_rate * periods)


@dataclass
class PiecewiseConstantDecay(LearningRateSchedule):
    """Each value holds up to and including its boundary, and the last from then on."""

    boundaries: Sequence[float]
    values: Sequence[float]
    name: str = "PiecewiseConstant"

    def __post_init__(self) -> None:
        if len(self.values) != len(self.boundaries) + 1 or sorted(self.boundaries) != list(self.boundaries):
            raise ValueError(
                f"`boundaries` must rise, and `values` must have one item more, but they are "
                f"{self.boundaries!r} and {self.values!r}."
            )
        for value in self.values:
            checked_rate("values", value)

    def __call__(self, step: int) -> float:
        return self.values[bisect_left(self.boundaries, step)]


@dataclass
class PolynomialDecay(LearningRateSchedule):
    """Falls to `end_learning_rate` in `decay_steps` updates. With `cycle`, it rises and falls again."""

    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float = 0.0001
    power: float = 1.0
    cycle: bool = False
    name: str = "PolynomialDecay"

    def __call__(self, step: int) -> float:
        periods, end = step / self.decay_steps, self.end_learning_rate
        share = periods / max(math.ceil(periods), 1) if self.cycle else min(periods, 1)
        return end + (self.initial_learning_rate - end) * math.pow(1 - share, self.power)


@dataclass
class CosineDecay(LearningRateSchedule):
    """Falls along a cosine to `alpha` times the peak. With a `warmup_target`, it first rises to that."""

    initial_learning_rate: float
    decay_steps: float
    alpha: float = 0.0
    name: str = "CosineDecay"
    warmup_target: float | None = None
    warmup_steps: float = 0

    def __call__(self, step: int) -> float:
        start, target = self.initial_learning_rate, self.warmup_target
        peak, rise = (start, 0.0) if target is None else (target, self.warmup_steps)
        if step < rise:
            return start + (peak - start) * step / rise
        return peak * (self.alpha + (1 - self.alpha) * _half_cosine(min((step - rise) / self.decay_steps, 1)))


@dataclass
class CosineDecayRestarts(LearningRateSchedule):
    """Cosines in a row. Each is `t_mul` times as long as the last, and `m_mul` times as high."""

    initial_learning_rate: float
    first_decay_steps: float
    t_mul: float = 2.0
    m_mul: float = 1.0
    alpha: float = 0.0
    name: str = "SGDRDecay"

    def __call__(self, step: int) -> float:
        periods, growth = step / self.first_decay_steps, self.t_mul
        if growth == 1:
            restarts, share = divmod(periods, 1)
        elif (reach := 1 + periods * (growth - 1)) <= 0:  # ever shorter cosines have come to their end
            restarts, share = 0, 1
        else:  # the margin keeps a restart from rounding to the end of the cosine before it
            restarts = math.floor(math.log(reach, growth) + 1e-12)
            share = (reach / math.pow(growth, restarts) - 1) / (growth - 1)
        height = math.pow(self.m_mul, restarts) * _half_cosine(share)
        return self.initial_learning_rate * (self.alpha + (1 - self.alpha) * height)
