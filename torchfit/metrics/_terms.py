"""Exact means of the losses and other per-batch scalars of one pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchfit._base.contracts import Logs, LossTerm
from torchfit._base.devices import fetch
from torchfit._base.late_checks import run_late_checks
from torchfit._base.torch_internals import is_view
from torchfit.errors import NonFiniteError

# Values on an accelerator are fetched together once this many wait, since each fetch stalls it.
_PENDING_TERMS = 128


def _lasting(value: Tensor) -> Tensor:
    """`value` as it is now. A parameter or a buffer, and any view of one, would change before the fetch."""
    return value.detach() if value.grad_fn is not None and not is_view(value) else value.detach().clone()


class TermMeans:
    """Sums in float64 on the host. With `must_be_finite`, a loss that is not finite is an error."""

    def __init__(self, must_be_finite: bool) -> None:
        self.must_be_finite = must_be_finite
        self.steps = 0
        self.sums: dict[str, list[float]] = {}  # total, size and first factor by key
        self.drifts: dict[str, float] = {}  # what a factor that changes during the pass has added to the loss
        self.pending: list[tuple[int, str, LossTerm]] = []

    def add(self, terms: Mapping[str, LossTerm]) -> None:
        self.steps += 1
        for key, term in terms.items():
            value = term.value
            if not isinstance(value, Tensor):
                self._add(self.steps, key, term, value, float(term.size))
            elif value.is_cpu:
                self._add(self.steps, key, term, value.item(), float(term.size))
            else:
                self.sums.setdefault(key, [0.0, 0.0, term.factor])
                self.pending.append((self.steps, key, LossTerm(_lasting(value), *term[1:])))
        if self.pending and (self.steps == 1 or len(self.pending) >= _PENDING_TERMS):
            self._fetch()

    def _add(self, step: int, key: str, term: LossTerm, value: float, size: float) -> None:
        sums = self.sums.setdefault(key, [0.0, 0.0, term.factor])
        if size:  # a batch of padding alone has no mean
            total = value if term.summed else value * size
            sums[0] += total
            sums[1] += size
            if term.factor != sums[2]:
                self.drifts[key] = self.drifts.get(key, 0.0) + (term.factor - sums[2]) * total
            if not math.isfinite(value) and self.must_be_finite and term.factor:
                raise NonFiniteError(
                    f"The {key} is {value} at step {step}. Lower the learning rate, scale the inputs, or "
                    "clip with `global_clipnorm`."
                )

    def _fetch(self) -> None:
        run_late_checks()  # first, since a wrong label would explain a wrong loss
        if not self.pending:
            return
        pending, self.pending = self.pending, []
        waiting = [n for _, _, term in pending for n in term[:2] if isinstance(n, Tensor)]
        fetched = map(float, fetch(waiting))
        for step, key, term in pending:
            value = next(fetched)
            self._add(step, key, term, value, next(fetched) if isinstance(term.size, Tensor) else term.size)

    def result(self) -> Logs:
        """Each term's mean, after "loss": their sum weighted by their factors."""
        self._fetch()
        means = {key: total / size if size else math.nan for key, (total, size, _) in self.sums.items()}
        shares = [factor * means[key] for key, (_, size, factor) in self.sums.items() if factor and size]
        shares += [drift / self.sums[key][1] for key, drift in self.drifts.items()]
        if not (shares or any(factor for _, _, factor in self.sums.values())):
            return means
        means.pop("loss", None)
        return {"loss": sum(shares) if shares else math.nan, **means}

    def state_dict(self) -> dict[str, Any]:
        self._fetch()
        sums = {key: list(sums) for key, sums in self.sums.items()}
        return {"steps": self.steps, "sums": sums, "drifts": dict(self.drifts)}

    def absorb(self, state: dict[str, Any]) -> None:
        """Add the rows of another process."""
        for key, (total, size, factor) in state["sums"].items():
            sums = self.sums.setdefault(key, [0.0, 0.0, factor])
            sums[0] += total
            sums[1] += size
        for key, drift in state.get("drifts", {}).items():
            self.drifts[key] = self.drifts.get(key, 0.0) + drift

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.sums, self.drifts = state["steps"], {}, {}
        self.absorb(state)
