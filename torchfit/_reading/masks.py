"""Which targets a loss leaves out, found from the operations that it ran.

The constants that the loss compares its target with cut the number line into points and ranges. For one value
from each, the loss is followed at the positions whose target has that value. If the output's values at those
positions do not reach the result, the loss masks them. No data is needed, so a first batch without any
padding shows as much as one with it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from torchfit._reading.tape import Node, descendants


class _State(Enum):
    """What a tensor holds at the positions in question, when that is not a known number."""

    OUTPUT = "something that depends on the output there"
    REMOVED = "nothing, since those positions were taken out"
    OTHER = "something else"


class Masks(NamedTuple):
    values: tuple[tuple[float, float], ...] = ()  # (v, v) is one value, and (low, high) all between the two
    averages_all: bool = False  # masked targets add nothing to the mean, but stay in its denominator


COPIES = frozenset({"clone", "to_copy", "to", "contiguous", "detach", "alias", "lift_fresh", "reshape"})
NLL_LOSSES = frozenset({"nll_loss_forward", "nll_loss2d_forward", "nll_loss_nd", "cross_entropy_loss"})
MEAN = 1  # torch's number for reduction="mean"

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "rsub": lambda a, b: b - a,
    "isnan": math.isnan,
    **dict.fromkeys(["logical_not", "bitwise_not"], operator.not_),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: a and b),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda a, b: a or b),
}
_ZERO_WITH_A_ZERO = ("mul", "logical_and", "bitwise_and")
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


def drops_first_step(node: Node) -> bool:
    """Whether `node` is `x[..., 1:]`, or `x` rolled one place to the left."""
    given = node.arguments
    if node.operator == "roll":
        return given["shifts"] == [-1]
    return node.operator == "slice" and given["start"] == 1 and given["dim"] in (-1, len(node.shape) - 1)


def keeps_values(node: Node) -> bool:
    """Whether each value of `node` is the value at a like position of its first input."""
    if node.operator in COPIES or node.operator == "constant_pad_nd" or drops_first_step(node):
        return True
    # One column of a target may mean something else than the next, so a view must hold all of them.
    return node.is_view and bool(node.inputs) and math.prod(node.shape) >= math.prod(node.inputs[0].shape)


class _Positions:
    """Follows the positions whose target is `value` through `nodes`."""

    def __init__(self, nodes: Sequence[Node], output: Node, target: Node, value: float) -> None:
        self.states: dict[Node, Any] = {output: _State.OUTPUT, target: value}
        for node in nodes:
            if node not in self.states:
                self.states[node] = self._follow(node)
        self.result = self.states[nodes[-1]]

    def _of(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            return self.states.get(argument, _State.OTHER)
        return argument if isinstance(argument, (int, float)) else _State.OTHER

    def _follow(self, node: Node) -> Any:
        name, given = node.operator, node.arguments
        first, other = self._of(given.get("self")), self._of(given.get("other"))
        if not name:
            return _State.OTHER if node.value is None else node.value
        if name in _FILLS or name in ("scalar_tensor", "full", "full_like", "new_full"):
            return self._of(given.get("s", given.get("fill_value", _FILLS.get(name))))
        if keeps_values(node):
            return bool(first) if node.dtype is torch.bool and _is_number(first) else first
        if name in _ZERO_WITH_A_ZERO and 0 in (first, other):
            return 0
        if name in _ARITHMETIC:
            operands = [first, other] if "other" in given else [first]
            if all(map(_is_number, operands)):
                return _ARITHMETIC[name](*operands)
        if name == "div" and first == 0:
            return 0
        if name in NLL_LOSSES and self._of(given["target"]) == given["ignore_index"]:
            return _State.REMOVED if given["reduction"] == MEAN else 0
        if name.startswith("binary_cross_entropy") and self._of(given["weight"]) == 0:
            return 0
        if (selected := self._select(node, first)) is not None:
            return selected
        inputs = [self._of(one) for one in node.inputs]
        return next((state for state in _State if state in inputs), _State.OTHER)

    def _select(self, node: Node, first: Any) -> Any:
        """The state after an operator that chooses by a mask, or None."""
        name, given = node.operator, node.arguments
        listed = given.get("indices")  # an embedding has a lone tensor under this name
        indices = [one for one in listed if isinstance(one, Node)] if isinstance(listed, list) else []
        if _State.REMOVED in map(self._of, indices) and name == "index":
            return _State.REMOVED
        masks = [given.get("condition"), given.get("mask"), *indices, *node.inputs * (name == "nonzero")]
        mask = next((self._of(one) for one in masks if one and one.dtype is torch.bool), None)
        if not _is_number(mask):
            return None
        if name in ("index", "masked_select", "nonzero"):
            return first if mask else _State.REMOVED
        if name in ("masked_fill", "index_put"):
            return self._of(given.get("value", given.get("values"))) if mask else first
        return (first if mask else self._of(given["other"])) if name == "where" else None


def _is_number(state: Any) -> bool:
    return isinstance(state, (int, float))


def _constants(nodes: Sequence[Node], from_target: set[Node]) -> list[float]:
    """The numbers at which the loss may treat a target differently."""
    found: list[Any] = []
    for node in filter(from_target.__contains__, nodes):
        if node.operator in NLL_LOSSES:
            found.append(node.arguments["ignore_index"])
        elif node.operator in _COMPARISONS:
            found += [one.value if isinstance(one, Node) else one for one in node.arguments.values()]
        elif node.operator in COPIES and node.dtype is torch.bool:
            found.append(0)
    return sorted({float(one) for one in found if _is_number(one) and math.isfinite(one)})


def _inside(low: float, high: float) -> float:
    """A value of a point or range. It avoids round numbers, since a factor of 0 would look like a mask."""
    if math.isinf(low) or math.isinf(high):
        return high - math.pi if math.isinf(low) else low + math.pi
    return low + (high - low) / math.pi


def find_masks(nodes: Sequence[Node], output: Node, target: Node) -> Masks:
    """`nodes` are the operations behind a loss, which is the last of them."""
    from_target, from_output = descendants(nodes, target), descendants(nodes, output)
    cuts = _constants(nodes, from_target)
    parts = [*zip(cuts, cuts, strict=True), *pairwise([-math.inf, *cuts, math.inf] if cuts else [])]
    results = {part: _Positions(nodes, output, target, _inside(*part)).result for part in parts}
    if cuts and _State.OUTPUT not in results.values():  # the loss reaches the output in a way not seen here
        return Masks()
    masked = {part: result for part, result in results.items() if result is not _State.OUTPUT}
    for_nan = _Positions(nodes, output, target, math.nan).result
    outcomes = {*masked.values(), for_nan} - {_State.OUTPUT}
    fills_nan = any(node.operator == "nan_to_num" for node in from_target - from_output)
    keeps_positions = bool(outcomes or fills_nan) and _State.REMOVED not in outcomes
    return Masks(tuple(sorted(masked)), keeps_positions and _is_plain_mean(nodes, from_output))


def _is_plain_mean(nodes: Sequence[Node], from_output: set[Node]) -> bool:
    """Whether the loss takes a mean, and does not correct it by a count such as `mask.mean()`."""
    divisors = [node.arguments["other"] for node in nodes if node.operator == "div"]
    counts = [one for one in divisors if isinstance(one, Node) and one.operator and not one.shape]
    takes_mean = any(one.operator == "mean" or one.arguments.get("reduction") == MEAN for one in from_output)
    return takes_mean and from_output.issuperset(counts)
