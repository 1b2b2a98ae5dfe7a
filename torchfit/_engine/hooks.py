"""What the callbacks of a call mean for its loop and for its data."""

from __future__ import annotations

from torchfit._base.contracts import BatchHook, Phase, Sink
from torchfit._base.devices import is_host
from torchfit._base.replicas import replicas
from torchfit._data import Changes, Source, has_users_hooks
from torchfit._engine.setup import Setup
from torchfit.callbacks import LearningRateScheduler
from torchfit.callbacks._dispatch import Dispatch


def batch_hooks(
    setup: Setup, dispatch: Dispatch, phase: Phase, sink: Sink
) -> tuple[list[BatchHook], list[BatchHook]]:
    """What to call before and after each batch."""
    # Reading the logs waits for an accelerator. But several processes must all compute them together.
    lazily = not is_host(setup.device) and replicas().count == 1
    return dispatch.batch_hooks(phase, sink.running, lazily=lazily)


def changes_to(
    source: Source, dispatch: Dispatch, phase: Phase, *, is_overridden: bool, steps: int | None = None
) -> Changes:
    """When the user's code runs during the call, and so may change the data that `source` reads.

    `is_overridden` tells that a step is the user's own. `steps` is `steps_per_epoch`.
    """
    users = dispatch.of_users()
    if is_overridden or users.runs_between_batches(phase):
        return Changes.BETWEEN_BATCHES
    has_schedule = any(isinstance(one, LearningRateScheduler) for one in dispatch.callbacks)
    if not (users.callbacks or has_schedule or has_users_hooks(source.origin)):
        return Changes.NEVER
    ends_amid_a_pass = steps is not None and (not source.num_batches or steps % source.num_batches)
    return Changes.BETWEEN_BATCHES if ends_amid_a_pass else Changes.BETWEEN_PASSES
