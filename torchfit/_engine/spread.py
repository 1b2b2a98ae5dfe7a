"""How a call is spread over processes. With one process, each method leaves its argument as it is.

`_distributed/` has the subclass for several.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from torchfit._base.contracts import BatchHook, Observer, Phase, Sink, Step
from torchfit._data import Source
from torchfit._engine.predictions import Predictions
from torchfit._engine.setup import RunningPass, Setup
from torchfit._update import Updater
from torchfit.metrics._tracker import Tracker


class Spread:
    def check_same_rows(self, source: Source) -> None:
        """Refuse data that differs from one process to the next."""

    def sharded(self, source: Source, least: int = 1) -> Source:
        """This process's part of each batch, of at least `least` rows."""
        return source

    def with_fillers(self, step: Step, plain: Step, setup: Setup, running: RunningPass | None) -> Step:
        """`step`, but a batch that only keeps this process in step with the others goes to `plain`."""
        return step

    def copy_weights(self, modules: Sequence[nn.Module]) -> None:
        """Give every process the first one's weights."""

    def same_weights(self, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
        """`copy_weights` now, and for each lazy layer as soon as it has made its weights in the block."""
        return nullcontext()

    def own_randomness(self, device: torch.device) -> AbstractContextManager[None]:
        """In the block, each process draws its own dropout masks."""
        return nullcontext()

    def updater_class(self, setup: Setup, *, is_sharded: bool) -> Callable[..., Updater]:
        return Updater

    def stop_hooks(self, setup: Setup, phase: Phase) -> list[BatchHook]:
        """Hooks that tell every process to stop if any has been told to."""
        return []

    def whole_scores(self, tracker: Tracker) -> Sink:
        """A sink that reports on the rows of all processes."""
        return tracker

    def whole_outputs(self, own: Predictions) -> Predictions:
        return own

    def whole_observer(self, observer: Observer) -> tuple[Observer, list[BatchHook]]:
        """What to call in place of `observer`, and the hooks that then show it the rows of all processes."""
        return observer, []
