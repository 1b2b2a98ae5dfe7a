"""A part of the loss that depends on the module alone, as Keras's regularizers do."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from torchfit._base.contracts import LossTerm, StepOutput
from torchfit._base.shards import reshard, whole_number
from torchfit._base.tree import describe
from torchfit.errors import warn

PENALTY = "penalty"  # its key in the logs
Penalty = Callable[..., Tensor]


def with_penalty(result: StepOutput, penalty: Penalty, module: nn.Module) -> StepOutput:
    """The term is a mean over rows, so it counts once when batches or processes are joined."""
    if PENALTY in result.terms:
        raise ValueError(
            f"The module returns a loss named {PENALTY!r}, and `compile` has one too. Rename it."
        )
    reshard(module)  # so that it sees shards alone, and not some whole weights beside them
    value = whole_number(penalty(module))
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise TypeError(f"`penalty` must return a scalar tensor, but returned {describe(value)}.")
    return result._replace(terms={**result.terms, PENALTY: LossTerm(value.reshape(()), result.rows)})


def check_penalty(result: StepOutput, module: nn.Module, *, training: bool) -> None:
    """Look at the first batch's result for a penalty that would have no effect."""
    if PENALTY not in result.terms:
        raise ValueError(
            "Your step has not called `self.compute_loss`, which adds the `penalty`. Call it, or add the "
            "penalty in your own code."
        )
    has_gradient = getattr(result.terms[PENALTY].value, "requires_grad", True)
    if training and not has_gradient and all(weight.requires_grad for weight in module.parameters()):
        warn(
            "`penalty` has no gradient, so it changes no weight. Look for `state_dict`, `.data` or `detach`."
        )
