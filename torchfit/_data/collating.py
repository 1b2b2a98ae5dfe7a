"""A Dataset with the user's `collate_fn`. It is read as the DataLoader that the user would have made."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from torchfit._base.checksums import digest
from torchfit._base.devices import HOST
from torchfit._base.rng import random_state
from torchfit._base.undo import preserved, saved_random_state
from torchfit._data import samplers
from torchfit._data.hugging_face import refuse_splits
from torchfit._data.kinds import as_indexable, is_dataset
from torchfit._data.loader import LoaderSource
from torchfit._data.source import Source
from torchfit._data.tables import ReadTarget
from torchfit.errors import check_count

Collate = Callable[[list[Any]], Any]
DEFAULT_BATCH_SIZE = 32
_ROWS_TO_TRY = 4
_SPOT_ROWS = 32


def has_samples(data: object) -> bool:
    return isinstance(data, (list, IterableDataset)) or is_dataset(data)


def collated(
    x: Any, collate_fn: Collate | None, batch_size: int | None, *, shuffle: bool = False
) -> tuple[Any, int | None]:
    """The data and the batch size to go on with. With a `collate_fn`, a DataLoader takes both over."""
    if collate_fn is None:
        return x, batch_size
    if not callable(collate_fn):
        raise TypeError(f"`collate_fn` must be a function from samples to a batch, but is {collate_fn!r}.")
    check_count("batch_size", batch_size)
    refuse_splits(x, "x")
    if not has_samples(x):
        advice = (
            "Give it to the DataLoader." if isinstance(x, DataLoader) else "Wrap arrays in a TensorDataset."
        )
        raise ValueError(
            f"`collate_fn` joins the samples of a Dataset or a list, but the data is a "
            f"{type(x).__name__}. {advice}"
        )
    is_stream = isinstance(x, IterableDataset)
    samples: Any = x if is_stream or isinstance(x, list) else as_indexable(x)
    size = int(batch_size or DEFAULT_BATCH_SIZE)
    return DataLoader(samples, size, bool(shuffle) and not is_stream, collate_fn=collate_fn), None


def for_held_out(
    own: Collate | None, collate_fn: Collate | None, candidates: Sequence[Any]
) -> Collate | None:
    """The held-out rows' `own` function, or else that of training, which is tried on some `candidates`.

    A random one is refused. It may be augmentation, as MixUp is, or be needed to validate, as masking is.
    """
    if own is not None or collate_fn is None:
        return own
    data = next((one for one in candidates if has_samples(one) and not isinstance(one, IterableDataset)), ())
    with preserved(saved_random_state(HOST)):
        samples = [data[row] for row in range(min(len(data), _ROWS_TO_TRY))]
        before = _random_state()
        outputs = {digest([collate_fn(copy.deepcopy(samples))]) for _ in range(2)} if samples else set()
        has_drawn = _random_state() != before
    if has_drawn or len(outputs) > 1:
        raise ValueError(
            "`collate_fn` draws random numbers, so it may be augmentation that validation should not see. "
            "Say which function validates: validation_collate_fn=torch.utils.data.default_collate for "
            "plain batches, or the same function again."
        )
    return collate_fn


def _random_state() -> tuple[Any, ...]:
    state = random_state(HOST)
    return state["python"], state["numpy"]["state"].get("pos"), digest([state["numpy"], state["torch"]])


class _WithoutLoneRow(BatchSampler):
    def __len__(self) -> int:
        return super().__len__() - 1

    def __iter__(self) -> Iterator[list[int]]:
        *batches, last, lone = super().__iter__()
        return iter([*batches, last + lone])


class CollatedSource(LoaderSource):
    """The loader is torchfit's own, so it does what `fit` does for any Dataset."""

    def spot_labels(self, read_target: ReadTarget) -> list[Any]:
        data: Any = self.loader.dataset
        spots = range(0, len(data), -(-len(data) // _SPOT_ROWS))
        with preserved(saved_random_state(HOST, self.generators)):
            batches = [self.loader.collate_fn([data[spot]]) for spot in spots]
        return [read_target(batch) for batch in batches if batch is not None]

    def without_lone_row(self) -> Source:
        if isinstance(self.loader.dataset, IterableDataset) or not self.has_lone_row:
            return super().without_lone_row()
        joined, rule = copy.copy(self), _WithoutLoneRow(self.loader.sampler, self.batch_size or 1, False)
        joined.loader = samplers.with_samplers(self.loader, batch_sampler=rule)
        joined.num_batches, joined.has_lone_row = len(rule), False
        return joined
