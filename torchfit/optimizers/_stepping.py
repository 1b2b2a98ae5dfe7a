"""What happens around an update: a schedule's next rate, and all else for an optimizer that stands alone."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch.optim import Optimizer

from torchfit._base.clipping import Clipping
from torchfit._base.rates import checked_rate, reconcile_rate, set_rate
from torchfit.optimizers._decay import decay_weights
from torchfit.optimizers.schedules import LearningRateSchedule


def rate_at(schedule: LearningRateSchedule, step: int) -> float:
    return checked_rate(f"{type(schedule).__name__}(step={step})", schedule(step))


def follow(schedule: LearningRateSchedule, optimizer: Optimizer, updates: int) -> None:
    """Move on by some updates. The first group keeps count, so the optimizer's saved state has it."""
    group = optimizer.param_groups[0]
    done, rate = group.get("schedule", (0, group["lr"]))
    if not math.isclose(group["lr"], rate, rel_tol=1e-6):
        set_rate(optimizer, rate)
        raise ValueError(f"The learning rate was assigned, but it follows a {type(schedule).__name__}.")
    group["schedule"] = done + updates, (rate := rate_at(schedule, done + updates))
    set_rate(optimizer, rate)


def _take_assigned_rate(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    reconcile_rate(optimizer)


class OwnSteps(NamedTuple):
    """The hooks of an optimizer that the user's code steps. For the compiled one, `fit` does their work."""

    clipping: Clipping | None
    decay: float
    schedule: LearningRateSchedule | None

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if any(map(callable, (*args[1:], *kwargs.values()))):
            raise ValueError("Clipping and decay need the gradients first. Call `step` without a closure.")
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if self.clipping and parameters:
            self.clipping.apply(parameters)
        if self.decay:
            decay_weights(optimizer, self.decay)

    def after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        assert self.schedule is not None
        follow(self.schedule, optimizer, 1)
        reconcile_rate(optimizer)

    def attach(self, optimizer: Optimizer) -> None:
        reconcile_rate(optimizer)
        optimizer.register_load_state_dict_post_hook(reconcile_rate)
        optimizer.register_step_pre_hook(_take_assigned_rate)
        if self.clipping or self.decay:
            optimizer.register_step_pre_hook(self.before)
        if self.schedule is not None:
            optimizer.register_step_post_hook(self.after)
