"""Changes around max pooling that keep a program's results, and spare it passes over memory."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchfit._fast.program import Line, Program, Value

_POOL_BACKWARD = ["max_pool2d_with_indices_backward", "threshold_backward"]


def pool_before_relu(program: Program) -> None:
    """ReLU and max pooling commute, and after the pooling ReLU has a quarter of the work, in both passes."""
    readers, changes = program.readers(), {}
    last_write = {memory: place for place, line in enumerate(program.lines) for memory in line.writes}
    for place, relu in enumerate(program.lines):
        if relu.name != "relu":
            continue
        before = relu.args[0]
        after = relu.results or before
        # The pattern has at most three users, so the last four tell whether it fits.
        users = readers.get(after.memory, [])[-4:]
        users = users[users.index(relu) + 1 :] if relu in users else users
        names = [line.name if line and after in line.args[:2] else None for line in users]
        if names != ["max_pool2d_with_indices", *_POOL_BACKWARD][: 1 if len(names) == 1 else 3]:
            continue
        pool, *backward = [line for line in users if line]
        pooled, indices = pool.results
        # Where all of a window is negative, the index changes. Only a gradient of zero may follow it.
        is_private = readers.get(indices.memory, []) == backward[:1]
        if backward:
            unpool, mask = backward
            is_private &= readers.get(unpool.results.memory) == [mask] and mask.args == (
                unpool.results,
                after,
                0,
            )
            is_private &= unpool.results.is_like(mask.results) and unpool.args[1] is after
        is_written = any(last_write.get(value.memory, 0) > place for value in (before, pooled))
        if is_private and before.bound is None and before.is_like(after) and not is_written:
            changes.update(_swapped(relu, pool, backward))
    program.rewrite(changes)


def _swapped(relu: Line, pool: Line, backward: list[Line]) -> dict[Line, list[Line]]:
    before, pooled = relu.args[0], pool.results[0]
    late_relu = Line("relu", Tensor.relu_, (pooled,), None, writes=frozenset({pooled.memory}))
    changes = {relu: [], pool: [replace(pool, args=(before, *pool.args[1:])), late_relu]}
    if backward:
        unpool, mask = backward
        masked = copy.copy(unpool.args[0])
        masked.memory, masked.bound = -mask.results.memory, None  # a number that no other memory has
        changes[mask] = []
        changes[unpool] = [
            replace(mask, args=(unpool.args[0], pooled, 0), results=masked),
            replace(unpool, args=(masked, before, *unpool.args[2:]), results=mask.results),
        ]
    return changes


def lighten_unpooling(program: Program) -> None:
    """The backward pass of max pooling needs only the shape of its input, and makes mostly zeros."""
    readers, changes = program.readers(), {}
    for line in [line for line in program.lines if line.name == _POOL_BACKWARD[0] and not line.kwargs]:
        pooled, _, *settings = line.args
        spread = line.results
        lighter = replace(line, function=_unpool, args=(spread.shape, spread.stride, pooled, *settings))
        changes[line] = [lighter]
        user, *others = readers.get(spread.memory, [None])
        if user and not others and _sums_bias(user, spread):
            total = Line("sum", torch.sum, (pooled, (0, 2, 3)), user.results[2])
            changes[line] = [total, lighter]
            user.args = (*user.args[:-1], [*user.args[-1][:2], False])
            user.results = [*user.results[:2], None]
    program.rewrite(changes)


def _sums_bias(line: Line, gradient: Value) -> bool:
    return (
        line.name == "convolution_backward"
        and line.args[0] is gradient
        and len(line.args[2].shape) == 4
        and line.args[-1][2]
    )


def _unpool(shape: torch.Size, stride: tuple[int, ...], gradient: Tensor, *settings: Any) -> Tensor:
    spread = gradient.new_empty_strided(shape, stride)
    return torch.ops.aten.max_pool2d_with_indices_backward.grad_input(
        gradient, spread, *settings, grad_input=spread
    )
