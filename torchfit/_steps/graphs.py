"""A graph holds its training, validation and test nodes side by side, and masks say which are which."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from torchfit._base.devices import send
from torchfit._base.tree import describe, map_tensors, tensors

Stage = Literal["train", "validation", "test"]

# The masks that may serve each stage, in order of preference.
_MASKS: dict[Stage, tuple[str, ...]] = {
    "train": ("train_mask",),
    "validation": ("val_mask", "valid_mask"),
    "test": ("test_mask", "val_mask", "valid_mask"),
}
_NAMES = ("train_mask", "val_mask", "valid_mask", "test_mask")
_SEEDS = "seeds"


def masks_of(graph: Any) -> dict[str, Tensor] | None:
    """The masks of a graph object or of a mapping."""
    if isinstance(graph, Mapping):
        found = {name: graph[name] for name in _NAMES if name in graph}
    else:
        found = {name: getattr(graph, name, None) for name in _NAMES}
        # A neighbour sampler puts the nodes that it was asked for first, and their neighbours after them.
        if hasattr(graph, "input_id") and isinstance(getattr(graph, "batch_size", None), int):
            found[_SEEDS] = torch.arange(graph.num_nodes) < graph.batch_size
    return {name: torch.as_tensor(mask) for name, mask in found.items() if mask is not None} or None


def chosen_nodes(masks: Mapping[str, Tensor], stage: Stage, nodes: int) -> Tensor | None:
    """True for each of `nodes` targets that `stage` scores. None if the targets are not one per node."""
    if any(mask.dtype is torch.bool and len(mask) != nodes for mask in masks.values()):
        return None
    seeds = masks.get(_SEEDS)
    if seeds is not None and (stage != "train" or "train_mask" not in masks):
        return seeds  # the user has chosen them, and may be evaluating any of the three parts
    name = next((name for name in _MASKS[stage] if name in masks), None)
    if name is None:
        raise ValueError(
            f"The graph has {', '.join(masks)} but no `{_MASKS[stage][0]}`, so it is unclear which nodes to "
            "score. Add that mask, or delete the others to score every node."
        )
    mask = masks[name]
    if mask.shape[1:].numel() != 1:
        raise ValueError(
            f"`{name}` is {describe(mask)}, which holds several splits. Choose one, as in "
            f"graph.{name} = graph.{name}[:, 0], and likewise for the other masks."
        )
    mask = mask.flatten()
    if mask.dtype is not torch.bool:  # it holds either 0 or 1 for each node, or the numbers of the nodes
        is_flags = len(mask) == nodes and bool(mask.max() <= 1)
        mask = mask != 0 if is_flags else torch.isin(torch.arange(nodes, device=mask.device), mask)
    return mask if seeds is None else mask & seeds.to(mask.device)


def only_chosen(masks: Mapping[str, Tensor], stage: Stage, target: Any, *others: Any) -> list[Any]:
    """`target` and `others`, with the rows of the nodes that `stage` scores."""
    nodes = next((len(one) for one in tensors(target) if one.ndim), None)
    chosen = None if nodes is None else chosen_nodes(masks, stage, nodes)
    if chosen is None:
        return [target, *others]

    def pick(tensor: Tensor) -> Tensor:
        return tensor[send(chosen, tensor.device)] if tensor.shape[:1] == (nodes,) else tensor

    return [map_tensors(pick, part) for part in (target, *others)]
