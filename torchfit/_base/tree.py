"""Nested batches and outputs: tuples, lists, mappings and dataclasses of tensors."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def children_of(tree: Any) -> Mapping[Any, Any] | None:
    if tree is None or isinstance(tree, (Tensor, np.ndarray, PackedSequence)):
        return None
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def rebuilt_with(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, (tuple, list)):
        values = children.values()
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if type(tree) is dict:
        return children
    if isinstance(tree, Mapping) and not isinstance(tree, (dict, UserDict)):
        return type(tree)(children)  # type: ignore[call-arg]
    rebuilt = copy.copy(tree)
    assign = type(tree).__setitem__ if isinstance(tree, (dict, UserDict)) else object.__setattr__
    for key, value in children.items():
        assign(rebuilt, key, value)
    return rebuilt


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf. Containers keep their type, and an unchanged one is not copied."""
    if type(tree) is Tensor or (children := children_of(tree)) is None:
        return function(tree)
    mapped = {key: map_leaves(function, child) for key, child in children.items()}
    return tree if all(map(operator.is_, mapped.values(), children.values())) else rebuilt_with(tree, mapped)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def leaves(tree: Any) -> Iterator[Any]:
    children = children_of(tree)
    if children is None:
        yield tree
    else:
        for child in children.values():
            yield from leaves(child)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def concatenate(trees: list[Any]) -> Any:
    """Join trees of one structure along the rows."""
    if isinstance(trees[0], Tensor):
        return torch.cat(trees)
    if trees[0] is None:
        return None
    branches: list[Any] = [children_of(tree) for tree in trees]
    if branches[0] is None:
        raise TypeError(f"Only tensors can be joined along their rows, not {describe(trees[0])}.")
    return rebuilt_with(trees[0], {key: concatenate([one[key] for one in branches]) for key in branches[0]})


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A copy on the host. NumPy has no bfloat16, which becomes float32."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True).copy()


def describe(tree: Any) -> str:
    """The structure, shapes and dtypes of `tree` in one line, for error messages."""
    if isinstance(tree, Tensor):
        return f"{str(tree.dtype).removeprefix('torch.')}{list(tree.shape)}"
    children = children_of(tree)
    if children is None:
        return "None" if tree is None else type(tree).__name__
    positional = isinstance(tree, (tuple, list))
    parts = [describe(child) if positional else f"{key}={describe(child)}" for key, child in children.items()]
    return f"{type(tree).__name__}({', '.join(parts[:8] + ['...'] * (len(parts) > 8))})"
