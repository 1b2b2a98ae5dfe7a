"""Keras's three kinds of gradient clipping, for dense and sparse gradients."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.shards import is_shard, own_part, whole
from torchfit._base.torch_internals import foreach


class Clipping:
    def __init__(self, kind: str, limit: float) -> None:
        self.kind, self.limit = kind, limit

    @classmethod
    def choose(cls, **limits: Any) -> Clipping | None:
        given = {kind: limit for kind, limit in limits.items() if limit is not None}
        if len(given) > 1:
            raise ValueError(f"Only one kind of clipping can be set, but got {' and '.join(given)}.")
        for kind, limit in given.items():
            if not (isinstance(limit, numbers.Real) and float(limit) > 0):
                raise ValueError(f"`{kind}` must be a number above 0, or None, but is {limit!r}.")
            return cls(kind, float(limit))
        return None

    def apply(self, parameters: list[Tensor]) -> None:
        """Clip in place. Each of `parameters` has a gradient."""
        values = [_values(parameter) for parameter in parameters]
        if is_shard(values[0]):
            self._apply_to_shards(values)
        elif self.kind == "global_clipnorm":
            nn.utils.clip_grads_with_norm_(parameters, self.limit, nn.utils.get_total_norm(values))
        elif self.kind == "clipnorm":
            excess = foreach("norm")(values)
            foreach("div_")(excess, self.limit)
            foreach("clamp_min_")(excess, 1.0)
            foreach("div_")(values, excess)
        else:
            foreach("clamp_min_")(values, -self.limit)
            foreach("clamp_max_")(values, self.limit)

    def _apply_to_shards(self, gradients: list[Any]) -> None:
        own = list(map(own_part, gradients))
        if self.kind == "clipvalue":
            foreach("clamp_min_")(own, -self.limit)
            foreach("clamp_max_")(own, self.limit)
            return
        norms = whole(torch.stack([torch.linalg.vector_norm(one) for one in gradients]))
        norms = norms if self.kind == "clipnorm" else (norms.norm() + 1e-6).expand_as(norms)
        foreach("div_")(own, list((norms / self.limit).clamp(min=1)))


def total_norm(parameters: list[Any]) -> Tensor:
    """The norm of all their gradients, which stay as they are. All processes must call it together."""
    values = [one.grad.coalesce().values() if one.grad.is_sparse else one.grad for one in parameters]
    shards = [torch.linalg.vector_norm(one) for one in values if is_shard(one)]
    joined = [whole(torch.stack(shards))] if shards else []
    return nn.utils.get_total_norm([*joined, *(one for one in values if not is_shard(one))])


def _values(parameter: Any) -> Tensor:
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()  # a row that was looked up twice is listed twice
    return parameter.grad.values()
