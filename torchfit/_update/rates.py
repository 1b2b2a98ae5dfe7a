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
    hint = " A schedule goes to `compile(lr_schedule=...)`." if callable(value) else ""
    raise ValueError(f"`{argument}` must be a number of at least 0, but is {value!r}.{hint}")


def set_group_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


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
