"""How a loss that the user wrote turns a batch into one number, which decides how batches are joined."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from torchfit._reading.masks import COPIES, MEAN, NLL_LOSSES
from torchfit._reading.tape import Node, ancestors, descendants

_SUM = 2  # torch's number for reduction="sum"
_ALONG_AN_AXIS = (
    "sum",
    "mean",
    "softmax",
    "log_softmax",
    "logsumexp",
    "linalg_vector_norm",
    "var",
    "std",
    "amax",
)


def addends(node: Node, factor: float = 1.0) -> Iterator[tuple[Node, float]]:
    """The single numbers that `node` adds up, each with its constant factor."""
    first, other = node.arguments.get("self"), node.arguments.get("other")
    if isinstance(first, Node) and math.prod(first.shape) == 1 and len(first.shape) == len(node.shape):
        if node.operator in ("add", "sub"):
            yield from addends(first, factor)
            yield from addends(other, factor) if isinstance(other, Node) else ()
            return
        if node.operator in (*COPIES, "neg") or (node.operator == "mul" and not isinstance(other, Node)):
            yield from addends(first, factor * abs(1 if other is None else other))
            return
    yield node, factor


def _spans_rows(node: Node) -> bool:
    """Whether `node` is computed from several rows at once, or is divided by what may be their number."""
    if node.operator == "div" and node.dtype.is_floating_point:
        return not getattr(node.arguments["other"], "shape", ())
    if node.operator in _ALONG_AN_AXIS and node.inputs[0].shape:
        axes = node.arguments.get("dim")
        axes = [axes] if isinstance(axes, int) else axes or [0]
        return 0 in [axis % len(node.inputs[0].shape) for axis in axes]
    return bool(node.operator and not node.shape and any(one.shape for one in node.inputs))


def is_sum_over_rows(nodes: Sequence[Node], output: Node) -> bool:
    """Whether the loss, which is the last of `nodes`, is certain to grow with the number of rows."""
    from_output = descendants(nodes, output)
    parts = [(node, factor) for node, factor in addends(nodes[-1]) if node in from_output]
    for node, _ in parts:
        is_sum = node.operator == "sum" or node.arguments.get("reduction") == _SUM
        if not is_sum or any(_spans_rows(one) for one in ancestors(node, output)[:-1] if one is not output):
            return False
    # A factor below 1 may be 1 / rows. But 0.5 is common in formulas, so it is only suspect for two rows.
    half = 0.5 if output.shape[:1] != (2,) else None
    return not nodes[-1].shape and any(factor >= 1 or factor == half for _, factor in parts)


def class_weights_of(nodes: Sequence[Node], target: Node) -> Tensor | None:
    """The weights of a loss that is one weighted cross-entropy, whose mean divides by those of its labels."""
    (node, _), *others = addends(nodes[-1])
    if others or node.operator not in NLL_LOSSES or node.arguments["reduction"] != MEAN:
        return None
    weight = node.arguments["weight"]
    return None if weight is None or weight in descendants(nodes, target) else weight.class_weights
