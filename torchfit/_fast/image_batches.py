"""Image batches: torchvision's data sets that are no table, since they augment or lie on disk.

Each batch is made when it is asked for, so its random numbers fall between the module's as the loader's do.
Such a source is never `in_memory`, so nothing takes its rows to be the same each time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import torch
from torch.utils.data import DistributedSampler, default_collate

from torchfit._base.contracts import RawBatch
from torchfit._base.devices import is_host
from torchfit._base.replicas import replicas
from torchfit._data import Changes, Source
from torchfit._data.indexed import IndexedSource
from torchfit._data.kinds import SubsetAdapter, adapter_for
from torchfit._data.loader import LoaderOrder, LoaderSource
from torchfit._data.memory import Rows, as_indices, pick, take
from torchfit._data.source import skip
from torchfit._data.vision import is_image_set, read_pixels, read_targets, unpack
from torchfit._fast.augmentation import Augmentation
from torchfit._fast.gathering import IdleLoader, draw_seed, must_be_iterated
from torchfit._fast.image_files import ImageFiles, fixed_start, has_stock_loader

_MOST_THREADS = 8  # each holds whole decoded images, and part of the work needs the interpreter's lock


def holds_images(source: Source) -> bool:
    return is_image_set(_unwrapped(_data_of(source))[0], in_memory=False)


def image_batches(source: Source, files: ImageFiles) -> Source | str:
    """The same batches, with what is known of their making done in bulk or once, or the reason why not."""
    if isinstance(source, LoaderSource):
        return _loader_obstacle(source, files) or _ImageLoader(source, files)
    assert isinstance(source, IndexedSource)
    reader = _reader(_data_of(source), files)
    return reader if isinstance(reader, str) else replace(source, gather=partial(_gather, files))


def _data_of(source: Source) -> Any:
    if isinstance(source, LoaderSource):
        return source.loader.dataset
    return source.adapter().data if isinstance(source, IndexedSource) else None


def _unwrapped(data: Any) -> tuple[Any, list[Any]]:
    """The data set within any plain Subsets, and their indices, the outermost first."""
    picks = []
    while isinstance(adapter := adapter_for(data), SubsetAdapter) and adapter.is_plain:
        picks.append(data.indices)
        data = data.dataset
    return data, picks


class _ImageReader:
    """Makes batches of a data set as it is now. It holds until the user's code runs."""

    def __init__(self, dataset: Any, picks: list[Any], files: ImageFiles, threads: int) -> None:
        self.dataset, self.picks, self.files, self.threads = dataset, picks, files, threads
        self.pixels = read_pixels(dataset) if is_image_set(dataset, in_memory=True) else None
        transforms = [] if dataset.transform is None else unpack(dataset.transform)
        self.start = fixed_start(transforms) if self.pixels is None else []
        self.augmentation = Augmentation(transforms[len(self.start) :])

    def batch(self, picked: Rows) -> RawBatch:
        rows = as_indices(picked).tolist()
        for indices in self.picks:
            rows = pick(indices, rows).tolist()
        if isinstance(targets := read_targets(self.dataset, rows), str):
            return default_collate([self.dataset[row] for row in rows])
        if self.pixels is not None:
            pixels = take(as_indices(rows), self.pixels)
            assert pixels is not None
            return [self.augmentation.on_pixels(pixels), targets]
        with closing(self.files.read(self.dataset, rows, self.start, self.threads)) as images:
            return [self.augmentation.on_images(images), targets]


def _reader(data: Any, files: ImageFiles, workers: int = 0) -> _ImageReader | str:
    dataset, picks = _unwrapped(data)
    if not is_image_set(dataset, in_memory=False):
        return f"{type(dataset).__name__} is read sample by sample, by its own code"
    if torch.get_default_dtype() != torch.float32 or not is_host(torch.empty(0).device):
        return "torch's default type or device has been changed"
    if isinstance(targets := read_targets(dataset, [0][: len(dataset)]), str):
        return targets
    threads = max(workers, min(torch.get_num_threads(), _MOST_THREADS))
    reader = _ImageReader(dataset, picks, files, threads)
    if reader.pixels is None:
        return reader if has_stock_loader(dataset) else "the files are opened by your own loader"
    if isinstance(reader.pixels, str):
        return reader.pixels
    return reader if reader.augmentation.gains_on(reader.pixels.shape[1:]) else "no transform can run in bulk"


def _gather(
    files: ImageFiles, source: IndexedSource, rows: Rows, edges: list[int], start: int, workers: int = 0
) -> Iterator[RawBatch]:
    """Stands in for `IndexedSource.read`."""
    reader: _ImageReader | str | None = None
    for low, high in pairwise(edges[start:]):
        # A callback may have changed the data set since the last batch, and so may an unknown transform.
        is_quiet = isinstance(reader, _ImageReader) and not reader.augmentation.head
        if reader is None or not is_quiet or source.changes is Changes.BETWEEN_BATCHES:
            reader = _reader(_data_of(source), files, workers)
        picked = rows[low:high]
        yield source.fetch(source.adapter(), picked) if isinstance(reader, str) else reader.batch(picked)


def _loader_obstacle(source: LoaderSource, files: ImageFiles) -> str | None:
    loader = source.loader
    if isinstance(rule := source.stock_rule(), str):
        return rule
    if replicas().count > 1 and not isinstance(rule.sampler, DistributedSampler):
        return "several processes divide the DataLoader's batches"
    if isinstance(reader := must_be_iterated(source) or _reader(loader.dataset, files), str):
        return reader
    if not loader.num_workers:
        return None
    # The workers are replaced only where little is left of their work, since they run side by side.
    if reader.augmentation.head:
        step = reader.augmentation.head[-1]
        return f"the workers run {getattr(step, '__name__', type(step).__name__)} image by image"
    if loader.persistent_workers and reader.augmentation.is_random:
        return "persistent workers keep their own random state"
    if reader.pixels is None:
        first = files.first_of(reader.dataset, reader.start, len(loader.dataset))  # type: ignore[arg-type]
        if not reader.augmentation.is_all_bulk(first):
            return "the workers decode the images, which are read once, large or too many to keep"
    return None


class _ImageLoader(IdleLoader):
    def __init__(self, source: LoaderSource, files: ImageFiles) -> None:
        vars(self).update(vars(source))
        self._files = files
        if self.loader.persistent_workers:  # they would have drawn nothing
            self.hidden_state = None

    def batches(self, start: int = 0) -> Iterator[RawBatch]:
        # Asked anew for each pass, because a callback may have changed the loader or its data set.
        loader, rule = self.loader, self.stock_rule()
        if isinstance(rule, str) or _loader_obstacle(self, self._files):
            return super().batches(start)
        workers = loader.num_workers
        seed = draw_seed(loader) if self.training or workers else 0
        source = IndexedSource(loader.dataset, LoaderOrder(rule), rule.batch_size, changes=self.changes)
        rows = source.order.draw()
        read = partial(_gather, self._files, source, rows, source.edges(len(rows)))
        if not workers:
            return read(start)
        # Only making the earlier batches again brings the workers' generators to where they were.
        return skip(_as_workers(read(0, workers), seed, workers), start)


def _as_workers(batches: Iterator[RawBatch], seed: int, workers: int) -> Iterator[RawBatch]:
    """Workers take the batches in turn, and each draws from a global generator with a seed of its own."""
    states = [torch.Generator().manual_seed(seed + worker).get_state() for worker in range(workers)]
    for worker in cycle(range(workers)):
        outer = torch.get_rng_state()
        try:
            torch.set_rng_state(states[worker])
            batch = next(batches, None)
            states[worker] = torch.get_rng_state()
        finally:
            torch.set_rng_state(outer)
        if batch is None:
            return
        yield batch
