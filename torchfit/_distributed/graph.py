"""What a backward pass will reach, read from autograd's graph before it runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchfit._base.tree import map_tensors


class Graph:
    def __init__(self, roots: Iterable[Any]) -> None:
        waiting = [root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None]
        self.nodes = nodes = set(waiting)
        while waiting:
            for node, _ in waiting.pop().next_functions:
                if node not in nodes and node is not None:
                    nodes.add(node)
                    waiting.append(node)
        self.leaves: set[Tensor] = {node.variable for node in nodes if hasattr(node, "variable")}

    def obstacle(self) -> str | None:
        """Why DDP, which takes each dense gradient once, cannot follow this pass."""
        for node in self.nodes:
            if getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False):
                return "a gradient is sparse"
            if type(node).__name__ == "CheckpointFunctionBackward":
                return "checkpointing with use_reentrant=True may deliver a gradient twice"
        return None

    def drop_nan(self) -> None:
        """For a mean over nothing, whose backward pass must run, but would divide 0 by 0."""
        for node in self.nodes:
            node.register_hook(lambda gradients, _: map_tensors(Tensor.nan_to_num, gradients))
