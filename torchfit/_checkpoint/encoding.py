"""Turns a state into values that `torch.load(weights_only=True)` reads, and back.

torch refuses NumPy values and bytes, so each becomes a pair of a tag and its content. The walk is not that of
`_base/tree.py`: it must also enter sets and the keys of dicts, and refuse any subclass of a container.
"""

from __future__ import annotations

import io
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_READABLE = frozenset(
    {type(None), bool, int, float, complex, str}
    | {torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device}
)
_COLLECTIONS = (list, tuple, set)
_CONTAINERS = (*_COLLECTIONS, dict, OrderedDict, Counter)
_ARRAY = "torchfit:array"
_SCALAR = "torchfit:scalar"
_BYTES = "torchfit:bytes"


def _map_items(function: Callable[[Any, Any], Any], container: Any) -> Any:
    """A copy of `container` in which each item and key is replaced by `function(it, its key or index)`."""
    if type(container) in _COLLECTIONS:
        return type(container)([function(item, index) for index, item in enumerate(container)])
    mapped = container.copy()
    mapped.clear()
    if type(container) is OrderedDict:
        vars(mapped).update(vars(container))  # A state dict keeps its layers' versions in an attribute.
    for key, item in container.items():
        mapped[function(key, key)] = function(item, key)
    return mapped


def encode(value: Any, where: tuple[Any, ...] = ()) -> Any:
    """`value` with NumPy values and bytes as tagged pairs. No tensor is copied."""
    kind = type(value)
    if kind in _READABLE:
        return value
    if kind in _CONTAINERS:
        return _map_items(
            lambda item, key: item if type(item) in _READABLE else encode(item, (*where, key)), value
        )
    if kind is bytes:
        return (_BYTES, value.hex())
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        npy = io.BytesIO()
        np.save(npy, value, allow_pickle=False)
        tag = _ARRAY if kind is np.ndarray else _SCALAR
        return (tag, torch.frombuffer(npy.getbuffer(), dtype=torch.uint8))
    if kind in torch.serialization.get_safe_globals():
        return value
    place = "state" + "".join(f"[{key!r}]" for key in where)
    if torch.nn.parameter.is_lazy(value):
        raise ValueError(
            f"Cannot save {place}: its lazy layer has no weights yet. Run the module once first."
        )
    raise TypeError(
        f"Cannot save {place}, of type {kind.__name__}: loading it would have to run code. A state may hold "
        "tensors, NumPy numbers and arrays, numbers, text, bytes and None, in dicts, lists, tuples and sets."
    )


def decode(value: Any) -> Any:
    kind = type(value)
    if (
        kind is tuple
        and len(value) == 2
        and isinstance(value[0], str)
        and value[0] in (_ARRAY, _SCALAR, _BYTES)
    ):
        tag, content = value
        if tag == _BYTES:
            return bytes.fromhex(content)
        array = np.load(io.BytesIO(content.numpy()), allow_pickle=False)
        return array if tag == _ARRAY else array[()]
    if kind in _CONTAINERS:
        return _map_items(lambda item, _: decode(item), value)
    return value
