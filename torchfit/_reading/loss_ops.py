"""What a loss that the user wrote does with the output and the target, read from a tape of its operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torchfit._base.contracts import Joining
from torchfit._base.output_format import Scale, main_or_none
from torchfit._base.tree import tensors
from torchfit._reading.masks import COPIES, NLL_LOSSES, drops_first_step, find_masks, keeps_values
from torchfit._reading.reductions import class_weights_of, is_sum_over_rows
from torchfit._reading.tape import Node, Tape, ancestors, descendants

Treatment = Literal["softmax", "sigmoid", "difference"]


class LossOperations(NamedTuple):
    treatment: Treatment | None = None  # None if it applies none of them to the output, or several
    scale: Scale | None = None  # what that treatment takes
    axis: int | None = None  # of the output, along which a softmax runs
    masked: tuple[tuple[float, float], ...] = ()  # as in an OutputFormat
    shifts_labels: bool = False  # it scores each position against the next label
    joining: Joining = Joining()
    broadcasts_rows: bool = False  # it subtracts every row's target from every row's output


_TREATMENTS: dict[str, tuple[Treatment, Scale]] = {
    **dict.fromkeys(["softmax", "safe_softmax", "log_softmax", "logsumexp"], ("softmax", "logits")),
    **dict.fromkeys(NLL_LOSSES, ("softmax", "log_probabilities")),
    **dict.fromkeys(["cross_entropy_loss", "multi_margin_loss"], ("softmax", "logits")),
    **dict.fromkeys(
        ["sigmoid", "special_expit", "log_sigmoid", "log_sigmoid_forward"], ("sigmoid", "logits")
    ),
    **dict.fromkeys(["binary_cross_entropy_with_logits", "soft_margin_loss"], ("sigmoid", "logits")),
    "binary_cross_entropy": ("sigmoid", "probabilities"),
}
_DIFFERENCES = ("sub", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_TORCH_LOSSES = {*NLL_LOSSES, *_DIFFERENCES[1:], "binary_cross_entropy", "binary_cross_entropy_with_logits"}
# After these a tensor still holds the output's scores, perhaps with a temperature, a margin or a mask.
_CARRIERS = COPIES | {
    *("add", "sub", "mul", "div", "neg", "clamp", "clamp_min", "clamp_max", "where", "masked_fill"),
    *("index", "index_select", "masked_select", "cat", "constant_pad_nd"),
}


def read_loss(tape: Tape, prediction: Any, target: Any, loss: Tensor | None) -> LossOperations:
    """Without `loss`, the last scalar that was computed from the output is taken to be the loss."""
    output = main_or_none(prediction)
    source = None if output is None else _before_copies(tape.node_of(output))
    last = tape.node_of(loss) if loss is not None else source and tape.latest_scalar_from(source)
    if last is None:
        return LossOperations()
    # A target that is no tensor gets a node from which nothing is computed.
    labels = _before_copies(tape.node_of(target)) if isinstance(target, Tensor) else Node((), (), last.dtype)
    nodes = ancestors(last, source)
    picked = _picked_from(nodes, labels)
    from_outputs = {node for one in tensors(prediction) for node in descendants(nodes, tape.node_of(one))}
    found = LossOperations(broadcasts_rows=_broadcasts_rows(from_outputs, picked))
    if source is not None and source in nodes:
        found = found._replace(**_treatment(nodes, source, picked))
    else:
        # A module that returns its loss alone has still computed it from some scores.
        scored = [node.inputs[0] for node in nodes if node.operator in _TORCH_LOSSES]
        if len(scored) != 1:
            return found
        source, nodes = scored[0], ancestors(last, scored[0])
    masks = find_masks(nodes, source, labels)
    return found._replace(
        masked=masks.values,
        shifts_labels=_shifts(nodes, source, picked),
        joining=Joining(is_sum_over_rows(nodes, source), masks.averages_all, class_weights_of(nodes, labels)),
    )


def _broadcasts_rows(from_outputs: set[Node], picked: dict[Node, bool]) -> bool:
    for node in from_outputs:
        if node.operator == "sub" and len(node.shape) == 2 and any(one in picked for one in node.inputs):
            rows = node.shape[0]
            if rows > 1 and {one.shape for one in node.inputs} == {(rows,), (rows, 1)}:
                return True
    return False


def _shifts(nodes: Sequence[Node], output: Node, picked: dict[Node, bool]) -> bool:
    """Whether a cross-entropy gets the labels without their first step, but the output with its own."""
    if any(node.operator == "slice" and node.arguments["start"] == 1 for node in descendants(nodes, output)):
        return False
    return any(picked.get(node.arguments["target"]) for node in nodes if node.operator in NLL_LOSSES)


def _before_copies(node: Node) -> Node:
    """The original of a copy. Under mixed precision, the output is a copy of what the loss has read."""
    while node.same_as or (node.operator in ("clone", "to_copy") and node.inputs):
        node = node.same_as or node.inputs[0]
    return node


def _picked_from(nodes: Sequence[Node], target: Node) -> dict[Node, bool]:
    """The tensors that hold values of `target` as they are, and whether each is shifted by one position."""
    picked = {target: False}
    for node in nodes:
        picks = (
            node.is_view or keeps_values(node) or node.operator in ("index", "masked_select", "masked_fill")
        )
        if picks and node.inputs and node.inputs[0] in picked:
            picked[node] = picked[node.inputs[0]] or drops_first_step(node)
    return picked


def _treatment(nodes: Sequence[Node], output: Node, targets: dict[Node, bool]) -> dict[str, Any]:
    """The first three fields of LossOperations, or none of them."""
    # For each tensor that carries the output's scores: which of its axes is which axis of the output.
    carried = {output: {axis: axis for axis in range(len(output.shape))}}
    found: list[LossOperations] = []
    for node in nodes:
        sources = [one for one in node.inputs if one in carried]
        if not sources or node is output:
            continue
        name, source = node.operator, sources[0]
        if name in _TREATMENTS and source is node.inputs[0]:
            treatment, scale = _TREATMENTS[name]
            axis = carried[source].get(_axis_of(node, source)) if treatment == "softmax" else None
            # A softmax over the rows compares them with each other, and says nothing about the classes.
            if axis != 0:
                found.append(LossOperations(treatment, scale, axis))
        elif name in _DIFFERENCES and any(one in targets for one in node.inputs):
            found.append(LossOperations("difference", "probabilities"))
        elif name == "sub" and len(sources) == 2:
            continue  # a ranking loss applies its sigmoid to the gap between two scores
        elif node.is_view or name in _CARRIERS or name.startswith("upsample_"):
            matches = _matching_axes(node, source).items()
            carried[node] = {own: carried[source][old] for own, old in matches if old in carried[source]}
    if len({one.treatment for one in found}) != 1:
        return {}
    axis = found[0].axis if len({one.axis for one in found}) == 1 else None
    return {"treatment": found[0].treatment, "scale": found[0].scale, "axis": axis}


def _axis_of(node: Node, source: Node) -> int:
    """The axis of `source` that a softmax runs along. torch's losses take the classes on axis 1."""
    axis = node.arguments.get("dim", min(1, len(source.shape) - 1))
    if isinstance(axis, list):
        axis = axis[0] if len(axis) == 1 else 0
    return int(axis) % max(len(source.shape), 1)


def _matching_axes(node: Node, source: Node) -> dict[int, int]:
    """For each axis of `node`, the axis of `source` that it is."""
    if node.is_view:
        old = {key: axis for axis, key in enumerate(zip(source.shape, source.strides, strict=True))}
        new = enumerate(zip(node.shape, node.strides, strict=True))
        return {axis: old[key] for axis, key in new if key in old}
    gap = len(source.shape) - len(node.shape)  # a mask joins leading axes, and broadcasting adds some
    return {axis: axis + gap for axis in range(max(-gap, 0), len(node.shape))}
