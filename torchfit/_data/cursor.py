"""The position in a source: step limits, and resuming in the middle of a pass."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator
from typing import Any

import torch

from torchfit._base.contracts import RawBatch
from torchfit._base.rng import random_state, set_random_state
from torchfit._base.tree import leaves, map_leaves
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data.epochs import call_hooks, state_of_hooks
from torchfit._data.source import Source
from torchfit.errors import warn

_NONE_BATCHES_TO_GIVE_UP = 10_000  # at the start of a pass that may be endless


class Cursor:
    """Cuts a source into epochs of at most `steps` batches.

    With `carry_on`, an epoch continues the pass where the last one stopped, and runs on into further passes.
    Otherwise it starts a new one.
    """

    def __init__(
        self, source: Source, device: torch.device, steps: int | None = None, *, carry_on: bool
    ) -> None:
        self._training = carry_on
        if source.endless and steps is None:
            argument = "`steps_per_epoch`" if carry_on else "`steps`, or `validation_steps` in `fit`"
            raise ValueError(f"The data never ends, since its `num_batches` is None. Set {argument}.")
        self.source, self._device, self._steps = source, device, steps
        self._carry_on = carry_on and steps is not None
        self._runs_on = self._carry_on and not source.one_shot
        limits = [steps] if self._runs_on else [steps, source.num_batches]
        self.num_batches = min((n for n in limits if n is not None), default=None)
        self._batches: Iterator[Any] | None = None
        self._opening: dict[str, Any] | None = (
            None  # the random state and the epoch at which the open pass began
        )
        self._consumed = 0  # in the open pass
        self._step = 0  # in the current epoch
        self._epoch: int | None = None  # the number that the data was last told
        self._used = False
        self._interrupted: dict[str, Any] | None = None  # a loaded state from the middle of an epoch

    def check_epochs(self, epochs: int) -> None:
        if epochs > 1 and self.source.one_shot and self._steps is None:
            raise ValueError(
                f"The data is a one-shot iterator, such as a generator, but {epochs} epochs must read it. "
                "Pass a list, a DataLoader or another object that can be iterated again, or set "
                f"`{'steps_per_epoch' if self._training else 'validation_steps'}`."
            )

    def begin_epoch(self, number: int) -> None:
        """Where an epoch holds several passes, their numbers have run ahead of the epochs'."""
        self.set_epoch(max(number, self._epoch or 0))

    def set_epoch(self, number: int | None) -> None:
        """Tell the samplers and data sets that have a `set_epoch` which epoch begins."""
        if number is not None and number != self._epoch:
            self._epoch = number
            call_hooks(self.source.origin, "set_epoch", number)

    def epoch(self) -> Generator[RawBatch, None, None]:
        if self._interrupted is not None:
            self._seek(self._interrupted)
        else:
            self._step = 0
            if not self._carry_on:
                self.close()
            call_hooks(self.source.origin, "on_epoch_begin")
        skipped = 0
        while True:
            fresh, first_step = self._batches is None, self._step
            batches = self._open() if self._batches is None else self._batches
            for batch in () if self._step == self._steps else batches:
                self._consumed += 1
                if batch is None:  # a `collate_fn` has dropped all its samples
                    skipped += 1
                    if skipped == _NONE_BATCHES_TO_GIVE_UP and not (self._step or self.source.num_batches):
                        raise self._no_batches()
                    continue
                self._step += 1
                yield batch
                if self._step == self._steps:
                    break
            ran_out = self._step != self._steps
            if not self._step and fresh:
                error = self._no_batches()
                self.close()
                raise error
            runs_on = ran_out and self._runs_on and not (fresh and self._step == first_step)
            if (
                runs_on
                and self._epoch is not None
                and self._opening
                and self._opening.get("epoch") == self._epoch
            ):
                self.set_epoch(self._epoch + 1)  # or else a sampler would repeat its order
            if ran_out or not self._carry_on:
                self.close()
            if self._step and not runs_on:
                break
        call_hooks(self.source.origin, "on_epoch_end")
        if skipped and not self._training:
            warn(f"{skipped} of the batches were None, so their rows are left out of the result.")
        if ran_out and self._steps is not None:
            warn(
                f"The data ran out after {self._step} of the {self._steps} batches that "
                f"`{'steps_per_epoch' if self._training else 'steps'}` asks for, so this pass ends early."
            )
        self._step = 0

    def close(self) -> None:
        """Let go of the open pass, which ends its workers. The user's own generator stays open."""
        self._batches, self._opening, self._consumed = None, None, 0

    def _open(self) -> Iterator[Any]:
        if self._training:  # nothing else is resumed
            random = random_state(self._device, self.source.generators)
            self._opening = {
                "random": random,
                "workers_started": self.source.workers_started,
                "epoch": self._epoch,
            }
        self._batches, self._used = self.source.batches(), True
        return self._batches

    def _no_batches(self) -> ValueError:
        if self._consumed:
            return ValueError(
                f"All {self._consumed} batches of the data were None. Check that the `collate_fn` or the "
                "generator gives its batch back, and that it does not drop every sample."
            )
        if self.source.one_shot:
            return ValueError(
                "The data gave no batches: it is an iterator that is empty or already spent. "
                "Pass a fresh one, or a list or DataLoader, which can be read many times."
            )
        return ValueError(
            "The data gave no batches, so there are no rows to read. Check that it is not empty, that it "
            "can be iterated more than once, and that drop_last does not drop its only batch."
        )

    def state_dict(self) -> dict[str, Any]:
        if self._interrupted is not None:
            return self._interrupted
        stateful = self.source.stateful if self._used else None
        return {
            "epoch": self._epoch,
            "step": self._step,
            "consumed": self._consumed,
            "opening": self._opening,
            "read_ahead": list(leaves(self.source.read_ahead)),
            "workers_started": self.source.workers_started,
            "generators": [generator.get_state() for generator in self.source.generators],
            "source": None if stateful is None else copy.deepcopy(stateful.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved position. The global random state is left as it is."""
        lost = self.source.hidden_state or state_of_hooks(self.source.origin)
        if lost and self._interrupted is None:
            warn(
                f"Resuming cannot restore {lost}, so this run may differ from one that was never interrupted."
            )
        for generator, saved in zip(self.source.generators, state["generators"], strict=True):
            generator.set_state(saved)
        if state["step"]:
            self.set_epoch(state.get("epoch"))
        # An interrupted epoch is reopened when it is read, after callbacks have set its sampler up.
        self._interrupted = state if state["step"] else None
        if self._interrupted is None:
            self._seek(state)

    def _seek(self, state: dict[str, Any]) -> None:
        source, opening, start = self.source, state["opening"], state["consumed"]
        self.close()
        with preserved(saved_random_state(self._device, source.generators)):
            if state["step"]:
                call_hooks(source.origin, "on_epoch_begin")
            # A pass that spans several epochs keeps the order of the epoch in which it began.
            self.set_epoch(opening and opening.get("epoch"))
            source.restore_workers((opening or state)["workers_started"])
            if opening is not None:
                set_random_state(opening["random"], self._device, source.generators)
            if source.stateful is not None and state["source"] is not None:
                source.stateful.load_state_dict(copy.deepcopy(state["source"]))
                # A StatefulDataLoader draws a seed when it applies a state, which it puts off until asked.
                source.stateful.state_dict()
                start, self._used = 0, True
            if opening is not None:
                self._batches, self._used = source.batches(start), True
                ahead = iter(state["read_ahead"])
                source.read_ahead = map_leaves(lambda _: next(ahead), source.read_ahead)
            if state["step"]:
                self.set_epoch(state.get("epoch"))
        self._opening, self._consumed, self._step = opening, state["consumed"], state["step"]
        self._interrupted = None
