"""A pass over a DataLoader's workers that lasts until a backup is written.

Ctrl-C reaches every process of a terminal. A run that holds it back still needs its workers, for the step or
the validation that it has to finish.
"""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from torchfit._base.contracts import Stateful
from torchfit._base.devices import HOST
from torchfit._base.rng import random_state, set_random_state
from torchfit._base.undo import preserved, saved_random_state
from torchfit._checkpoint.signals import signal_is_pending, signals_are_deferred
from torchfit._data.samplers import Loader, live_iterators
from torchfit._data.source import skip
from torchfit._data.spawning import spawning_out_of_reach


class WorkerPass(Iterator[Any]):
    """`iter(loader)`, with workers that ignore Ctrl-C, and that are replaced if a signal ends them anyway."""

    def __init__(self, loader: Loader, generators: tuple[torch.Generator, ...]) -> None:
        self._loader, self._generators, self._given = loader, generators, 0
        self._opening = random_state(HOST, generators)
        # A loader that goes on from an earlier pass would give other batches the second time.
        self._is_repeatable = not (live_iterators(loader) or isinstance(loader, Stateful))
        try:
            self._batches = _start(loader)
        except Exception:
            if not (self._is_repeatable and signal_is_pending()):
                raise
            self._start_again()

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            raise
        except Exception as error:
            if not signal_is_pending():
                raise
            # On Windows Ctrl-C ends the wait for a batch. torch's iterators can go on; a generator cannot.
            is_torchs = type(self._batches).__module__.startswith(("torch.", "torchdata."))
            if not (isinstance(error, InterruptedError) and is_torchs):
                if not self._is_repeatable:
                    raise
                with preserved(saved_random_state(HOST, self._generators)):
                    self._start_again()
            return next(self)
        self._given += 1
        return batch

    def _start_again(self) -> None:
        self._is_repeatable = False  # or an error of the data set itself would repeat for ever
        vars(self._loader).update(dict.fromkeys(live_iterators(self._loader)))
        set_random_state(self._opening, HOST, self._generators)
        self._batches = skip(_start(self._loader), self._given)


def _start(loader: Loader) -> Iterator[Any]:
    # Persistent workers may live on into a run that is backed up.
    if not (signals_are_deferred() or loader.persistent_workers):
        return iter(loader)
    with ExitStack() as undo:
        undo.callback(setattr, loader, "worker_init_fn", loader.worker_init_fn)
        loader.worker_init_fn = partial(_ignore_ctrl_c, loader.worker_init_fn)
        if (loader.multiprocessing_context or multiprocessing).get_start_method() == "spawn":
            undo.enter_context(spawning_out_of_reach())
        return iter(loader)


def _ignore_ctrl_c(then: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if then is not None:
        then(worker)
