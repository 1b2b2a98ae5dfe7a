"""Batches whose rows cannot be picked by number: ready ones, and those of generators and streams."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from torchfit._base.checksums import checksums, digest
from torchfit._base.contracts import RawBatch
from torchfit._base.devices import HOST
from torchfit._base.modes import eval_mode
from torchfit._base.replicas import replicas
from torchfit._base.rng import random_state, set_random_state
from torchfit._base.tree import describe, leaves, map_leaves, tensors
from torchfit._base.undo import no_trace, preserved, saved_items, saved_random_state
from torchfit._data.numeric import is_array
from torchfit._data.source import Source, skip
from torchfit._distributed.dividing import FillerBatch, PartOfSource, check_same_data, in_step, own_rows
from torchfit._engine.setup import Setup
from torchfit._steps.forward import as_tensors
from torchfit.errors import warn

_ROWS_TO_PROBE = 4


def is_stream(source: Source) -> bool:
    """Whether each process may have been given rows of its own."""
    data = source.origin.dataset if isinstance(source.origin, DataLoader) else source.origin
    return isinstance(data, (IterableDataset, Iterator))


class Dealt(PartOfSource):
    """The first process reads the batches and hands them round, unless each has a stream of its own."""

    def __init__(self, whole: Source, least: int, setup: Setup, report: Callable[[bool], object]) -> None:
        super().__init__(whole, least)
        self._setup, self._report = setup, report
        self.is_own: bool | None = None  # unknown until a first batch has been compared
        self._is_checked = self._is_loaded = self._warned = False
        is_collated = getattr(whole.origin, "collate_fn", default_collate) is default_collate
        self._rows_lead: bool | None = True if is_collated and whole.batch_size else None
        self.stateful = None if whole.stateful is None else self
        lengths = replicas().gather("the length of the data", whole.num_batches)
        self.num_batches = None if None in lengths else max(lengths)  # type: ignore[type-var]

    def state_dict(self) -> Any:
        assert self.whole.stateful is not None
        return self.whole.stateful.state_dict() if replicas().is_first or self.is_own else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert self.whole.stateful is not None
        self.whole.stateful.load_state_dict(state)
        self._is_loaded = True

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        group = replicas()
        if self.stateful and self.is_own is None:
            # Only processes with streams of their own have saved a position.
            loaded = group.gather("who has a position", self._is_loaded)
            self.is_own = all(loaded) if loaded[0] else None
            start = 0 if loaded[0] else start
        state = group.from_first("the random state", partial(random_state, HOST, self.generators))
        if self.is_own is False and not group.is_first:
            return self._dealt(iter(()))
        # Streams that shuffle and then take every n-th row must all shuffle alike.
        with nullcontext() if group.is_first else preserved(saved_random_state(HOST, self.generators)):
            set_random_state(state, HOST, self.generators)
            batches = self.whole.batches()
            found = [] if self._is_loaded else list(islice(batches, 1))
        self._is_loaded, batches = False, chain(found, batches)
        if self.is_own is None and not is_stream(self.whole):
            check_same_data(digest(found))
        if self.is_own is None:
            self.is_own = len(set(group.gather("the first batches", _fingerprint(found)))) > 1
        self._report(self.is_own)
        if not self.is_own:
            return self._dealt(skip(batches, start) if group.is_first else iter(()))
        next(islice(batches, start, start), None)
        return in_step(self._until_all_end(batches))

    def _until_all_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        group, total = replicas(), 0
        while group.anyone("the next batch", bool(found := list(islice(batches, 1)))):
            total += 0 if self._is_checked else sum(checksums(tensors(as_tensors(found))))
            yield found[0] if found else None
        if not self._is_checked and set(group.gather("the sums of the rows", total)) == {total} != {0}:
            raise ValueError(
                "The processes' streams hold the same rows in different orders, so each row would count once "
                "for each process. Seed the stream's shuffling, or divide it by rank."
            )
        self._is_checked = True

    def _dealt(self, batches: Iterator[Any]) -> Iterator[Any]:
        while found := replicas().from_first("the next batch", lambda: list(islice(batches, 1))):
            yield None if found[0] is None else self._cut(found[0])

    def _cut(self, batch: Any) -> Any:
        sizes = {len(leaf) for leaf in leaves(batch) if _has_rows(leaf)}
        plain = all(is_array(leaf) or isinstance(leaf, (int, float, type(None))) for leaf in leaves(batch))
        rows = sizes.pop() if plain and len(sizes) == 1 and not _holds_list(batch) else 0
        if rows > 1 and self._rows_lead is None:
            self._rows_lead = not replicas().anyone(
                "the axis of the rows", _mixes_axis_0(self._setup, batch, rows)
            )
        if rows and self._rows_lead is not False:
            part, fills = own_rows(rows, self.least)
            batch = _sliced(batch, part)
        else:
            fills = not replicas().is_first
            if not (fills or self._warned):
                self._warned = True
                warn(
                    f"The ready batch {describe(batch)} cannot be cut into rows along axis 0, so one process "
                    "does all the work. Pass a DataLoader over a Dataset with a length, and make batches in "
                    "`collate_fn`."
                )
        return FillerBatch(batch) if fills else batch


def _fingerprint(batches: list[Any]) -> str:
    return digest(batches) + repr([leaf for leaf in leaves(batches) if isinstance(leaf, (str, int, float))])


def _mixes_axis_0(setup: Setup, batch: Any, rows: int) -> bool:
    """Whether the module's output for the last of a few rows depends on the others, as for time steps."""
    module, end = setup.module, min(rows, _ROWS_TO_PROBE)
    forward = setup.forward(own_loss=bool(setup.settings and setup.settings.objectives.own_loss))
    forward.call = module

    def outputs(start: int) -> list[Tensor]:
        attributes = [saved_items(vars(part)) for part in module.modules()]
        with preserved(*attributes), eval_mode([module]):
            output = forward(forward.read(_sliced(batch, slice(start, end))))
        return [one.float() for one in tensors(output) if one.ndim]

    def agree(many: Tensor, few: Tensor) -> bool:
        tolerance = 1e-2 if forward.autocast_dtype or forward.dtype.itemsize < 4 else 1e-3
        if many.shape[1:] != few.shape[1:] or len(many) <= len(few):
            return False
        return bool((many[-len(few) :] - few).abs().max() <= tolerance * many.abs().max())

    layers = (nn.RNNBase, nn.MultiheadAttention)
    may_be_time = any(isinstance(one, layers) and not one.batch_first for one in module.modules())
    try:
        with no_trace(module, setup.device):
            whole, again, part = outputs(0), outputs(0), outputs(end // 2)
    except Exception:  # a `train_step` may take batches that fit no rule
        return may_be_time
    # An output that is random, or a loss alone, tells nothing.
    pairs = [(many, few) for many, same, few in zip(whole, again, part, strict=True) if many.equal(same)]
    return not agree(*pairs[0]) if pairs else may_be_time


def _sliced(batch: Any, part: slice) -> Any:
    return map_leaves(lambda leaf: leaf[part] if _has_rows(leaf) else leaf, batch)


def _has_rows(leaf: Any) -> bool:
    return is_array(leaf) and bool(leaf.shape)


def _holds_list(batch: Any) -> bool:
    """Whether a part of the batch is a list, whose items may be rows, as a detector's images are."""
    parts = (
        batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else ()
    )
    return any(isinstance(part, list) for part in parts)
