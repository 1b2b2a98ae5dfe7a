"""Gradient accumulation that gives the gradient of the joined batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchfit._base.contracts import LossTerm
from torchfit._base.shards import placed_like

Gradients = tuple[list[Tensor], list[Tensor]]  # some parameters, and the gradient of each


@dataclass
class _GradientSum:
    """The gradients of one mean over several batches, each weighted by its size."""

    unit: Any  # the first batch's size. Sizes are divided by it, so that gradients stay in float16's range.
    size: Any = 0
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)


class Window:
    """The batches since the last update.

    What a batch weighs in a mean is known only when the window closes, and may differ from term to term.
    So each mean has a backward pass and gradients of its own, until the batch that closes the window.
    """

    def __init__(self) -> None:
        self.batches = 0
        self._sums: dict[
            str | None, _GradientSum
        ] = {}  # by term; None is for terms whose weight is already final

    def add(
        self,
        terms: Mapping[str, LossTerm],
        parameters: list[Tensor],
        backward: Callable[[Tensor, bool], None],
        last: bool,
    ) -> None:
        objectives: dict[str | None, Tensor] = {}
        for name, term in terms.items():
            weight = term.factor if term.summed else self._weigh(name, term, last)
            if isinstance(term.value, Tensor) and term.value.requires_grad:
                key, weighted = None if term.summed or last else name, term.value * weight
                objectives[key] = objectives[key] + weighted if key in objectives else weighted
        if last:
            self._join()
        for remaining, (key, objective) in enumerate(objectives.items(), start=1 - len(objectives)):
            total = self._sums.setdefault(key, _GradientSum(unit=1))
            for parameter in parameters:
                parameter.grad = total.gradients.get(parameter)
            backward(objective, remaining != 0)  # the graph is kept for the next
            total.gradients = {p: p.grad for p in parameters if p.grad is not None}
        for parameter in parameters:
            parameter.grad = None  # the window keeps the gradients, where a `zero_grad` cannot reach them
        self.batches += 1

    def add_gradients(self, terms: Mapping[str, LossTerm], gradients: Mapping[str, Gradients]) -> None:
        """`add`, for a batch that brings the gradients of each term's value."""
        for name, term in terms.items():
            weight = float(term.factor if term.summed else self._weigh(name, term, last=False))
            total = self._sums.setdefault(None if term.summed else name, _GradientSum(unit=1)).gradients
            for parameter, gradient in zip(*gradients.get(name, ((), ())), strict=True):
                if (earlier := total.get(parameter)) is None:
                    total[parameter] = gradient * weight
                else:
                    earlier.add_(gradient, alpha=weight)
        self.batches += 1

    def _weigh(self, name: str, term: LossTerm, last: bool) -> Any:
        """Add a batch to its mean, and return its weight. Only the last batch's weight is final."""
        size = term.size.detach() if isinstance(term.size, Tensor) else term.size
        mean = self._sums.setdefault(name, _GradientSum(unit=_nonzero(size)))
        mean.size = mean.size + size
        return term.factor * size / (_nonzero(mean.size) if last else mean.unit)

    def close(self, parameters: list[Tensor]) -> None:
        """Leave the joined batch's gradient in each parameter's `.grad`."""
        gradients = self._join()
        for parameter in parameters:
            parameter.grad = gradients.get(parameter)
        self.clear()

    def clear(self) -> None:
        self.batches, self._sums = 0, {}

    def follow_parameters(self) -> None:
        """Catch up with parameters that have moved since the last batch."""
        for total in self._sums.values():
            total.unit, total.size = (
                one.cpu() if isinstance(one, Tensor) else one for one in (total.unit, total.size)
            )
            total.gradients = {p: gradient.to(p.device) for p, gradient in total.gradients.items()}

    def state_dict(self, parameters: list[Tensor]) -> dict[str, Any]:
        sums = [
            vars(total) | {"term": key, "gradients": [*map(total.gradients.get, parameters)]}
            for key, total in self._sums.items()
        ]
        return {"batches": self.batches, "sums": sums}

    def load_state_dict(self, state: dict[str, Any], parameters: list[Tensor]) -> None:
        sums = {}
        for saved in state["sums"]:
            pairs = zip(parameters, saved["gradients"], strict=True)
            gradients = {p: placed_like(one.to(p.device), p) for p, one in pairs if one is not None}
            sums[saved["term"]] = _GradientSum(saved["unit"], saved["size"], gradients)
        self.batches, self._sums = state["batches"], sums

    def _join(self) -> dict[Tensor, Tensor]:
        """Give every mean its final weight, and fold it into one set of gradients."""
        final = self._sums.pop(None, _GradientSum(unit=1))
        for mean in self._sums.values():
            weight = mean.unit / _nonzero(mean.size)
            for parameter, gradient in mean.gradients.items():
                gradient.mul_(weight if getattr(weight, "is_cpu", True) else weight.to(gradient.device))
                if (other := final.gradients.get(parameter)) is not None:
                    gradient = other.add_(gradient) if gradient.is_sparse else gradient.add_(other)
                final.gradients[parameter] = gradient
        self._sums = {None: final}
        return final.gradients


def joined_windows(states: list[dict[str, Any]], *, with_gradients: bool) -> dict[str, Any]:
    """The state of one window that has the gradients of several processes' windows, or none of them."""

    def total(*parts: Tensor | None) -> Tensor | None:
        found = [part for part in parts if part is not None and with_gradients]
        return sum(found[1:], found[0]) if found else None

    by_term: dict[str | None, list[dict[str, Any]]] = {}
    for saved in (saved for state in states for saved in state["sums"]):
        by_term.setdefault(saved["term"], []).append(saved)
    sums = [
        parts[0] | {"gradients": list(map(total, *(part["gradients"] for part in parts)))}
        for parts in by_term.values()
    ]
    return {"batches": states[0]["batches"], "sums": sums}


def _nonzero(size: Any) -> Any:
    """A size to divide by. Where it is 0, so are the gradients."""
    return torch.where(size == 0, 1, size) if isinstance(size, Tensor) else size or 1
