"""Copies of callbacks, so that no fit sees the state of another and the user still hears from each.

A plain deep copy would also copy the list or the Optuna trial that a callback reports to. So what a callback
got from outside is shared with its copy, as is anything that cannot be copied. The rest is copied.
"""

from __future__ import annotations

import copy
import dis
import random
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from torchfit.callbacks._base import Callback, callbacks_in
from torchfit.callbacks._dispatch import as_callbacks, is_users

# A constructor may keep a part of what it is given, such as `settings["log"]` or `trial.study.storage`.
_DEEPEST_PART = 2
# These, and anything with a `state_dict`, are never shared: they would carry one fit's state into the next.
_STATEFUL = (Callback, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def fresh_copies(callbacks: Any) -> list[Callback]:
    originals = as_callbacks(callbacks)
    shared: dict[int, Any] = {}
    found = {id(callback): callback for callback in originals}
    pending = list(originals)
    while pending:
        callback = pending.pop()
        # torchfit's own callbacks are given only settings, such as a schedule, which must start afresh.
        if is_users(callback):
            _share(_from_outside(callback), shared, _DEEPEST_PART)
        for name, value in vars(callback).items():
            if id(value) in shared:
                continue
            if inner := callbacks_in(value):
                pending += [one for one in inner if id(one) not in found]
                found.update((id(one), one) for one in inner)
            # The next fit replaces `model`, so copying it would be a waste.
            elif name == "model" or not _can_be_copied(value, shared | found):
                shared[id(value)] = value
    # deepcopy takes whatever is in its memo as already copied.
    return copy.deepcopy(originals, shared)


def _from_outside(callback: Callback) -> list[Any]:
    """The arguments of its constructor, and the outer variables that the constructor reads."""
    outer: list[Any] = []
    for base in type(callback).__mro__:
        if isinstance(constructor := vars(base).get("__init__"), FunctionType):
            names = [one.argval for one in dis.get_instructions(constructor) if one.opname == "LOAD_GLOBAL"]
            outer += map(constructor.__globals__.get, names)
            for cell in constructor.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    outer.append(cell.cell_contents)
    return [*vars(callback).get("_given", ()), *(one for one in outer if not callbacks_in(one))]


def _share(values: Iterable[Any], shared: dict[int, Any], depth: int) -> None:
    for value in values:
        if isinstance(value, (*_STATEFUL, type, ModuleType)) or hasattr(type(value), "state_dict"):
            continue
        shared[id(value)] = value
        if depth:
            _share(_parts_of(value), shared, depth - 1)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple)):
        return value
    return (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()


def _can_be_copied(value: Any, memo: dict[int, Any]) -> bool:
    """False for an open file or a connection, and for anything that holds one."""
    try:
        copy.deepcopy(value, memo)
    except TypeError:
        return False
    return True
