"""Whether a loss compares the rows of a batch, so that its value on some of them says nothing of the whole.

The rows are followed along axis 0 through the tape. A loss that keeps them apart may add them up, and then
only scale that sum, add others to it, or divide it by a count of targets. Anything else mixes them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from torchfit._base.torch_internals import words
from torchfit._reading.masks import COPIES
from torchfit._reading.reductions import addends
from torchfit._reading.tape import Node, ancestors

_RESHAPES = words("view unsafe_view squeeze expand")
_LINEAR = COPIES | _RESHAPES | words("add sub rsub neg sum mean stack cat unsqueeze select")
_PAIRS = words("mm addmm mv dot cdist_forward euclidean_dist")
# These mix rows, although their result may have as many.
_MIXING = words("pdist_forward unique unique2 bincount histc native_batch_norm linalg_svd linalg_eigh")


def compares_rows(
    nodes: Sequence[Node], outputs: Collection[Node], targets: Collection[Node], losses: Sequence[Node]
) -> tuple[bool, bool]:
    """Whether the loss mixes the rows of the output, and whether it mixes those of anything at all."""
    needed = {one for loss in losses for one in ancestors(loss, None)}
    with_rows, from_output = {*outputs, *targets}, set(outputs)
    sums: set[Node] = set()
    mixed = []
    for node in nodes:
        rowed = [one for one in node.inputs if one in with_rows]
        summed = [one for one in node.inputs if one in sums]
        if not (rowed or summed):
            continue
        if not from_output.isdisjoint(node.inputs):
            from_output.add(node)
        adds_up = bool(rowed) and _adds_rows(node, rowed[0])
        (with_rows if rowed and not adds_up else sums).add(node)
        # A miner may find no pair in this batch, and then leaves its distances out of the loss.
        if node in needed or node.operator in _PAIRS:
            mixed += [] if adds_up or not rowed or _keeps_rows(node, rowed) else rowed
            mixed += [] if not summed or _keeps_sums(node, summed, from_output, bool(rowed)) else summed
    return not from_output.isdisjoint(mixed), bool(mixed)


def _axes(node: Node, given: Node) -> list[int] | None:
    """The axes along which the operator works, or None if it names none."""
    names = [name for name in ("dim", "dims", "dim0", "dim1", "dim2", "dimension") if name in node.arguments]
    values = [node.arguments[name] for name in names]
    axes = [axis for one in values for axis in ([one] if isinstance(one, int) else one or [0])]
    return [axis % max(len(given.shape), len(node.shape), 1) for axis in axes] if names else None


def _adds_rows(node: Node, given: Node) -> bool:
    if node.operator in ("sum", "mean", "nansum", "count_nonzero"):
        return 0 in (_axes(node, given) or [0])
    return "reduction" in node.arguments and not node.shape


def _keeps_rows(node: Node, rowed: list[Node]) -> bool:
    name, given, arguments = node.operator, rowed[0], node.arguments
    if name in _PAIRS:
        return len(rowed) == 1 and given is arguments.get("mat1", arguments.get("self", arguments.get("x1")))
    if name in ("index", "index_put") and given is arguments["self"]:
        first = arguments["indices"][0]
        return first is None or first.dtype is torch.bool or first.operator == "arange"
    if name in ("masked_select", "squeeze") or not given.shape or node.shape == given.shape == (1,):
        return True
    if name in _RESHAPES:  # rows may be flattened together with their steps, or laid out again
        return len(node.shape) > 0 and (node.shape[0] > 1 or given.shape[0] <= 1 or len(node.shape) == 1)
    if name == "permute":
        return bool(arguments["dims"][0] % len(given.shape) == 0)
    if name in _MIXING or (name == "t" and len(given.shape) == 2):
        return False
    if (axes := _axes(node, given)) is not None:
        return 0 not in axes or (name == "slice" and node.shape == given.shape)
    # A tensor with fewer axes than another that has rows is broadcast along these.
    is_broadcast = (
        name in ("add", "sub", "mul", "div", "eq", "ne") and len({len(one.shape) for one in rowed}) > 1
    )
    return node.shape[:1] == given.shape[:1] and not is_broadcast


def _keeps_sums(node: Node, summed: list[Node], from_output: set[Node], meets_rows: bool) -> bool:
    if node.operator == "div" and node.arguments["other"] in summed:
        return node.arguments["other"] not in from_output and not node.arguments["other"].shape
    if meets_rows:
        return False
    is_scaled = node.operator in ("mul", "div") and len(summed) == 1
    return is_scaled or node.operator in _LINEAR or from_output.isdisjoint(summed)


def further_addends(loss: Node, inputs: Collection[Node], scored: Collection[Node]) -> tuple[bool, bool]:
    """Whether the loss adds a number made of weights alone, and one that the module has kept from its inputs.

    The tape must hold the forward pass too. `scored` are the output and the target.
    """
    while loss.same_as is not None:
        loss = loss.same_as
    origins = [set(ancestors(node, None)) for node, _ in addends(loss)]
    kept = [not origin.isdisjoint(inputs) for origin in origins if origin.isdisjoint(scored)]
    return not all(kept), any(kept)
