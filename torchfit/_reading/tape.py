"""Writes down which tensor came from which, so that a loss can be read after it has run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torchfit._base.torch_internals import Operator


@dataclass(eq=False)
class Node:
    """One tensor, without its values. Writing to a tensor in place makes a new node."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    number: int = 0  # nodes are numbered in the order in which they were made
    operator: str = ""  # empty for a tensor that is older than the tape
    arguments: dict[str, Any] = field(default_factory=dict)  # with a node in place of each tensor
    inputs: list[Node] = field(default_factory=list)
    is_view: bool = False
    same_as: Node | None = None  # an older view of the same memory in the same shape
    with_gradients: bool = False  # the mode in which it was made
    value: float | None = None  # of a lone number that is older than the tape, such as a padding id
    class_weights: Tensor | None = None  # the tensor itself, if a cross-entropy has weighed its classes by it


class Tape:
    """An observer of operators. It keeps no activation alive."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._by_storage: dict[StorageWeakRef, dict[tuple[Any, ...], Node]] = {}

    def node_of(self, tensor: Tensor) -> Node:
        views, view = self._place(tensor)
        if view not in views:
            views[view] = Node(*view[:3])
            if type(tensor) is Tensor and tensor.ndim == 0 and not (tensor.is_complex() or tensor.is_meta):
                views[view].value = float(tensor.item())
        return views[view]

    def _place(self, tensor: Tensor) -> tuple[dict[tuple[Any, ...], Node], tuple[Any, ...]]:
        """The nodes that share the memory of `tensor`, and its own key among them."""
        try:
            view = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.storage_offset()
            return self._by_storage.setdefault(StorageWeakRef(tensor.untyped_storage()), {}), view
        except RuntimeError:  # sparse and nested tensors have no plain memory, and are not followed
            return {}, ((), (), tensor.dtype, 0)

    def _as_nodes(self, argument: Any, inputs: list[Node]) -> Any:
        if isinstance(argument, (tuple, list)):
            return [self._as_nodes(item, inputs) for item in argument]
        if isinstance(argument, Tensor):
            inputs.append(self.node_of(argument))
            return inputs[-1]
        return argument

    def __call__(
        self, operator: Operator, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        inputs: list[Node] = []
        given = operator.bind(args, kwargs)
        arguments = {name: self._as_nodes(argument, inputs) for name, argument in given.items()}
        if "ignore_index" in given and given.get("weight") is not None:
            arguments["weight"].class_weights = given["weight"]
        result = run(*args, **kwargs)
        for tensor in result if isinstance(result, (tuple, list)) else [result]:
            if not isinstance(tensor, Tensor):
                continue
            views, view = self._place(tensor)
            older, is_view = views.get(view), bool(views) and not operator.writes
            views[view] = made = self._add(view, operator.name, arguments, inputs, is_view)
            made.same_as = older if is_view else None
            # Other views of the same memory may have changed with it.
            for other in views.keys() - {view} if operator.writes else ():
                views[other] = self._add(other, "partly written", {}, [views[other], made], False)
        return result

    def _add(
        self, view: tuple[Any, ...], name: str, arguments: dict[str, Any], inputs: list[Node], is_view: bool
    ) -> Node:
        shape, strides, dtype, _ = view
        number, mode = len(self.nodes) + 1, torch.is_grad_enabled()
        self.nodes.append(
            Node(shape, strides, dtype, number, name, arguments, inputs, is_view, with_gradients=mode)
        )
        return self.nodes[-1]

    def latest_scalar_from(self, source: Node) -> Node | None:
        """The last single number that was computed from `source`, leaving out a backward pass."""
        reached, latest = {source}, None
        for node in self.nodes[source.number :]:
            if node.with_gradients >= source.with_gradients and not reached.isdisjoint(node.inputs):
                reached.add(node)
                latest = node if not node.shape and node.dtype.is_floating_point else latest
        return latest


def ancestors(node: Node, stop: Node | None) -> list[Node]:
    """`node` and all that it was computed from, apart from what made `stop`, in the order of making."""
    found, waiting = {node}, [node]
    while waiting:
        if (current := waiting.pop()) is not stop:
            waiting += [one for one in dict.fromkeys(current.inputs) if one not in found]
            found.update(current.inputs)
    return sorted(found, key=lambda one: one.number)


def descendants(nodes: Sequence[Node], source: Node) -> set[Node]:
    """`source`, and those of `nodes` that were computed from it."""
    reached = {source}
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached
