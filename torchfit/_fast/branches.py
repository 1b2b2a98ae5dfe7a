"""Branches on the values of a batch, such as `if mask.all():` in Hugging Face's models.

A recording holds one side of each branch. Its conditions are worked out again for each batch, ahead of the
replay. That needs them to follow from the batch alone, without random numbers or writes.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from torchfit._fast.program import Line, Program, Refusal, Value, values

_MOST_LINES = 50  # more would be a part of the network, which then ran twice


def takes_same_branches(program: Program, answers: list[tuple[Value, bool]]) -> Callable[..., bool]:
    """A function that tells of the program's inputs whether they give the recorded `answers`."""
    conditions = [condition for condition, _ in answers]
    compute = Program(program.inputs, _lines_behind(conditions, program), conditions).function()
    expected = [answer for _, answer in answers]

    def check(*inputs: Tensor) -> bool:
        try:
            return list(map(bool, compute(*inputs))) == expected
        except (IndexError, RuntimeError):  # an earlier branch may exist to prevent this very error
            return False

    return check


def _lines_behind(conditions: list[Value], program: Program) -> list[Line]:
    needed, lines = set(conditions), []
    for line in reversed(program.lines):
        if needed.intersection(values(line.results)):
            lines.append(line)
            needed.update(line.reads)
    written = {memory for line in program.lines for memory in line.writes}
    # torch does not declare that BatchNorm writes its statistics.
    has_effect = any(line.is_random or "batch_norm" in line.name for line in lines)
    is_plain = not has_effect and not any(one.memory in written for one in needed)
    uses_weights = any(one.original is not None and one.original.requires_grad for one in needed)
    if not is_plain or uses_weights or len(lines) > _MOST_LINES:
        raise Refusal("it branches on values that it has computed")
    return lines[::-1]
