"""Keras's `optimizer.learning_rate` on a stock torch optimizer, which has one rate per group instead."""

from __future__ import annotations

import math
import numbers
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def checked_rate(argument: str, value: Any) -> float:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(number, numbers.Real) and not isinstance(number, bool) and 0 <= float(number) < math.inf:
        return float(number)
    hint = " Take a schedule from torchfit.optimizers.schedules, or pass `lr_schedule`." * callable(value)
    raise ValueError(f"`{argument}` must be a number of at least 0, but is {value!r}.{hint}")


def set_group_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def full_rate(group: dict[str, Any]) -> float:
    """The group's rate as it would be without a warm-up, which keeps that rate and its own factor there."""
    return float(group["warmup"][0] if "warmup" in group else group["lr"])


def set_full_rate(group: dict[str, Any], rate: float, factor: float | None = None) -> None:
    _, present = group.pop("warmup", (rate, 1.0))
    factor = present if factor is None else factor
    if factor < 1:
        group["warmup"] = rate, factor
    set_group_rate(group, rate * factor)


def scale_rates(optimizer: Optimizer, factor: float) -> None:
    """Give each group a share of its full rate."""
    reconcile_rate(optimizer)
    is_changed = False
    for group in optimizer.param_groups:
        if "warmup" in group:
            is_changed |= not math.isclose(group["lr"], math.prod(group["warmup"]), rel_tol=1e-6)
        if "warmup" in group or factor < 1:
            set_full_rate(group, full_rate(group), factor)
    reconcile_rate(optimizer)
    if is_changed:
        raise ValueError(
            "The learning rate was changed during `warmup`, and could be meant as the present rate or as the "
            "peak. Change it later, or with the callbacks LearningRateScheduler or ReduceLROnPlateau."
        )


def set_rate(optimizer: Optimizer, rate: float) -> None:
    """Give the first group `rate`, and keep the others in proportion."""
    first = float(optimizer.param_groups[0]["lr"])
    for group in optimizer.param_groups:
        current, remembered = float(group["lr"]), group.pop("lr_share", 1.0)
        if first or not current:
            share = current / first if first else remembered
            set_group_rate(group, rate * share)
            if not rate:  # at a rate of 0, as in a warm-up, the proportions must be remembered
                group["lr_share"] = share


def reconcile_rate(optimizer: Optimizer) -> None:
    """Apply an assignment to `optimizer.learning_rate` to the groups, then set it to the first's rate."""
    attributes = vars(optimizer)
    if "lr" in attributes and type(optimizer).__module__.startswith("torch.optim"):
        del attributes["lr"]  # a refused value is reported once
        raise ValueError("`optimizer.lr` was assigned, which torch never reads. Assign `learning_rate`.")
    shown, assigned = attributes.get("_shown_learning_rate"), attributes.get("learning_rate")
    if assigned is not shown:
        attributes["learning_rate"] = shown  # a refused value is reported once
        set_rate(optimizer, checked_rate("optimizer.learning_rate", assigned))
    attributes["learning_rate"] = attributes["_shown_learning_rate"] = optimizer.param_groups[0].get("lr")
