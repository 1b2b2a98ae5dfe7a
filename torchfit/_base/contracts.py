"""What the layers hand to each other. Data flows one way: source, step, sink, logs, callbacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchfit._base.late_checks import is_checked_late
from torchfit._base.output_format import ONE_OF_SEVERAL, OutputFormat, is_counted
from torchfit._base.tree import concatenate

Logs = dict[str, Any]
Phase = Literal["train", "test", "predict"]
Direction = Literal["min", "max"]

# The keys under which a mapping may hold its target.
TARGET_KEYS = ("labels", "label", "targets", "target", "y")
# A step copies outputs and targets of up to this many elements, so that a sink may keep them.
KEPT_ELEMENTS = 1 << 16


class Columns(NamedTuple):
    """A batch cut from arrays, whose parts are known and need no guessing."""

    x: Any
    y: Any = None
    weight: Any = None


class GraphBatch(Protocol):
    """An object that holds a whole batch and can move it, as torch_geometric's do."""

    def to(self, device: torch.device, /) -> GraphBatch: ...


# A tensor, or tensors in tuples, lists and mappings to any depth. `tree.py` walks them.
Nested = Tensor | Sequence[Any] | Mapping[Any, Any]
# A batch as its source gives it, before anyone has told the inputs from the target.
RawBatch = Columns | Nested | GraphBatch
# A number that is a tensor until it is known on the host.
Scalar = Tensor | float


class ScoredOutput(NamedTuple):
    """One output of the module beside its target."""

    format: OutputFormat
    output: Any
    target: Any
    weight: Tensor | None = None
    padded: bool = True  # False promises that no label is padding


def joined(batches: Sequence[ScoredOutput]) -> ScoredOutput:
    """The rows of several batches as one."""
    if len(batches) == 1:
        return batches[0]
    formats, outputs, targets, weights, padded = map(list, zip(*batches, strict=True))
    return ScoredOutput(
        formats[0], concatenate(outputs), concatenate(targets), concatenate(weights), any(padded)
    )


class LossTerm(NamedTuple):
    """One batch's loss or logged number, with the denominator that joins it to other batches."""

    value: Scalar
    size: Scalar  # the denominator of a mean, or the rows of a sum
    summed: bool = False  # a sum over the rows, which is logged per row
    factor: float = 1.0  # its share of "loss"; 0 for a value that is only logged


class Joining(NamedTuple):
    """How the user's code has reduced a batch to one number. It decides how batches are joined."""

    summed: bool = False  # a sum over the rows
    averages_all: bool = False  # a mean whose denominator includes the targets that it masks
    class_weights: Tensor | None = None  # a mean whose denominator is the weight of its labels

    def size(self, format: OutputFormat, output_ndim: int, target: Tensor, *, padded: bool) -> Tensor | int:
        """The denominator of the mean for one batch."""
        is_soft = format.task in ONE_OF_SEVERAL and target.ndim == output_ndim > 1
        if is_soft and (classes := target.shape[format.axis or -1]) > 1:
            return target.numel() // classes
        if self.class_weights is not None:
            counted = is_counted(format, target).to(self.class_weights.device)
            return (self.class_weights[target.to(counted.device).where(counted, 0).long()] * counted).sum()
        may_skip = padded and (format.has_masks or not target.is_floating_point()) and not self.averages_all
        return is_counted(format, target).sum() if may_skip else target.numel()


class StepOutput(NamedTuple):
    """What one batch produced."""

    rows: int
    terms: Mapping[str, LossTerm]
    scored: Mapping[str, ScoredOutput]  # by output name, which is "" for a lone output
    output: Nested | None = None  # set by predict alone

    def total_loss(self) -> Tensor:
        """The terms, weighted by their factors and summed."""
        terms = self.terms.values()
        shares = [one.value if one.factor == 1 else one.value * one.factor for one in terms if one.factor]
        shares = shares or [0 * one.value for one in terms]
        total = sum(shares[1:], shares[0])
        return total if isinstance(total, Tensor) else torch.tensor(total)

    def has_diverged(self, total: Tensor) -> bool:
        """Whether the `total` loss rules out an update. An accelerator is not waited for, and says False."""
        if (not total.is_cpu and is_checked_late(total)) or math.isfinite(total.item()):
            return False
        # A mean over nothing is NaN too, but its gradients are zero and do no harm.
        counted = (term.value for term in self.terms.values() if term.factor and term.size > 0)
        return not all(torch.as_tensor(value).isfinite() for value in counted)


Step = Callable[[RawBatch], StepOutput]
BatchHook = Callable[[int], object]  # gets the number of the batch within its pass
Observer = Callable[[Any, StepOutput], None]  # sees a batch, or its inputs, beside what it produced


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
    """A `fit` in progress, as a backup or a checkpoint sees it."""

    @property
    def epoch(self) -> int: ...

    @property
    def batch(self) -> int:
        """Batches done in this epoch."""

    @property
    def steps(self) -> int:
        """Batches done in all epochs."""

    @property
    def has_schedule(self) -> bool:
        """Whether `compile` was given an `lr_schedule`."""

    def optimizers_in_use(self) -> dict[str, Optimizer]:
        """The compiled one under "", unless it has stood idle beside those of a subclass, and then those."""

    @property
    def is_accumulating(self) -> bool:
        """Whether the latest batch still waits for its update."""

    def observe(
        self, on_output: Callable[[StepOutput], None], on_update: Callable[[Callable[[], Tensor]], None]
    ) -> None:
        """Show each batch's output, and before each update, a function that gives the gradient's norm."""

    def whole_terms(self, terms: Mapping[str, LossTerm]) -> Logs:
        """The logs of one batch's loss terms, over the rows of all processes."""

    def settings(self) -> dict[str, Any]:
        """What `compile` and `fit` were told, for people to read."""

    def between_steps(self) -> AbstractContextManager[None]:
        """For saving the weights in the middle of an epoch. Some optimizers train on other weights."""

    def state_without_base(self) -> dict[str, Any]:
        """`state_dict`, with the frozen base's checksums under "base" in place of its weights."""

    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for another run to continue this one, by readable name."""
