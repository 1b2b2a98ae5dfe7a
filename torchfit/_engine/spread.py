"""How a call is spread over processes. With one process, each method leaves its argument as it is.

`_distributed/` has the subclass for several.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn

from torchfit._base.contracts import BatchHook, Observer, Phase, Sink, Step
from torchfit._data import Source
from torchfit._engine.predictions import Predictions
from torchfit._engine.scored_pass import ScoredPass
from torchfit._engine.setup import RunningPass
from torchfit._update import Updater
from torchfit.metrics._tracker import Tracker


class Spread:
    is_sharded = False  # then each call of the module is a talk among all processes

    def check_same_rows(self, source: Source) -> None:
        """Refuse data that differs from one process to the next."""

    def divided(self, source: Source, call: str, least: int = 1) -> Source:
        """This process's part of each batch, of at least `least` rows. `call` is its name in the plan."""
        return source

    def share_losses(self, scored: ScoredPass, call: str) -> None:
        """See that a loss which needs the whole batch gets it."""

    def training_step(self, step: Step, running: RunningPass) -> Step:
        """`step`, with BatchNorm over the whole batch, and with filler batches."""
        return step

    def with_fillers(self, step: Step, plain: Step, running: RunningPass | None) -> Step:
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

    def updater_class(self, *, is_divided: bool) -> Callable[..., Updater]:
        return Updater

    def agree_on_stopping(self, phase: Phase) -> None:
        """Tell every process to stop if any has been told to."""

    def stop_test(self, flags: dict[str, bool], *, is_agreed: bool) -> Callable[[], bool]:
        """Whether training ends after this step. `is_agreed` says that `agree_on_stopping` follows each."""
        return partial(flags.__getitem__, "train")

    def whole_scores(self, tracker: Tracker) -> Sink:
        """A sink that reports on the rows of all processes."""
        return tracker

    def whole_outputs(self, own: Predictions) -> Predictions:
        return own

    def whole_observer(self, observer: Observer) -> tuple[Observer, list[BatchHook]]:
        """What to call in place of `observer`, and the hooks that then show it the rows of all processes."""
        return observer, []
