"""What the layers hand to each other. Data flows one way: source, step, sink, logs, callbacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from torchfit._head import ONE_OF_SEVERAL, Head, Scale, is_counted
from torchfit._late_checks import is_checked_late
from torchfit._tree import concatenate

Logs = dict[str, Any]
Phase = Literal["train", "test", "predict"]
Direction = Literal["min", "max"]

# A step hands on private copies of outputs and targets up to this many elements, so a sink may hold them.
KEPT_ELEMENTS = 1 << 16


class Columns(NamedTuple):
    """A batch cut from arrays, whose parts are known and need no guessing."""

    x: Any
    y: Any = None
    weight: Any = None


class Scored(NamedTuple):
    """One output of the module beside its target."""

    head: Head
    output: Any
    target: Any
    weight: Tensor | None = None
    padded: bool = True  # False promises that no label is padding


def joined(batches: Sequence[Scored]) -> Scored:
    """The rows of several batches as one."""
    if len(batches) == 1:
        return batches[0]
    heads, outputs, targets, weights, padded = map(list, zip(*batches, strict=True))
    return Scored(heads[0], concatenate(outputs), concatenate(targets), concatenate(weights), any(padded))


class Term(NamedTuple):
    """A scalar of one batch, and what it weighs when batches are joined."""

    value: Any  # a tensor, or a float once it is known on the host
    size: Any  # the denominator of a mean, as a number or a tensor; the rows of a sum
    summed: bool = False  # a sum over the rows, which is logged per row
    factor: float = 1.0  # its share of "loss"; 0 for a value that is only logged


class Joining(NamedTuple):
    """What a loss that the user's code has reduced to one number stands for. By default, a mean."""

    summed: bool = False  # a sum over the rows
    averages_all: bool = False  # a mean whose denominator includes the targets that it masks
    class_weights: Tensor | None = None  # a mean whose denominator is the weight of its labels

    def size(self, head: Head, output_ndim: int, target: Tensor, *, padded: bool) -> Any:
        """The denominator of the mean for one batch."""
        is_soft = head.task in ONE_OF_SEVERAL and target.ndim == output_ndim > 1
        if is_soft and (classes := target.shape[head.axis or -1]) > 1:
            return target.numel() // classes
        if self.class_weights is not None:
            counted = is_counted(head, target).to(self.class_weights.device)
            return (self.class_weights[target.to(counted.device).where(counted, 0).long()] * counted).sum()
        may_skip = padded and (head.has_masks or not target.is_floating_point()) and not self.averages_all
        return is_counted(head, target).sum() if may_skip else target.numel()


class StepOutput(NamedTuple):
    """What one batch produced."""

    rows: int
    terms: Mapping[str, Term]
    scored: Mapping[str, Scored]  # by output name, which is "" for a lone output
    output: Any = None  # set by predict alone

    def total_loss(self) -> Any:
        """The terms, weighted by their factors and summed."""
        terms = self.terms.values()
        shares = [one.value if one.factor == 1 else one.value * one.factor for one in terms if one.factor]
        shares = shares or [0 * one.value for one in terms]
        return sum(shares[1:], shares[0])

    def has_diverged(self, total: Tensor) -> bool:
        """Whether the `total` loss rules out an update. On an accelerator that is mostly not known yet."""
        if (not total.is_cpu and is_checked_late(total)) or math.isfinite(total.item()):
            return False
        # A mean over nothing is NaN too, but its gradients are zero and do no harm.
        counted = (term.value for term in self.terms.values() if term.factor and term.size > 0)
        return not all(torch.as_tensor(value).isfinite() for value in counted)


class Criterion(Protocol):
    """A loss for one output."""

    @property
    def head(self) -> Head:
        """What it knows about its output. With an encoding, `term` gets aligned and checked tensors."""

    @property
    def rowwise(self) -> bool:
        """Whether its terms join to the same value at any batch size."""

    @property
    def expects(self) -> Scale | None:
        """The scale that a torch loss's type implies."""

    @property
    def module(self) -> nn.Module | None:
        """The user's loss when it is a module, which then moves, trains and is saved with the model."""

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's code that `term` calls."""

    def term(self, scored: Scored) -> Term: ...


Step = Callable[[Any], StepOutput]


class Sink(Protocol):
    """Gathers the outputs of one pass."""

    def reset(self) -> None: ...

    def add(self, output: StepOutput) -> None: ...

    def running(self) -> Logs:
        """The values so far, for batch hooks and the progress bar."""

    def result(self) -> Logs: ...


@runtime_checkable
class Stateful(Protocol):
    """Anything that resumes. Its state holds tensors and plain Python values alone."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Run(Stateful, Protocol):
    """A `fit` in progress, as a backup sees it."""

    @property
    def epoch(self) -> int: ...

    @property
    def batch(self) -> int:
        """Batches done in this epoch."""

    @property
    def steps(self) -> int:
        """Batches done in all epochs."""

    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for another run to continue this one, by readable name."""
