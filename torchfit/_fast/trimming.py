"""Padded text in evaluate and predict: rows of similar length run together, without most of their padding.

That keeps the result only if the module ignores its padding and treats each row on its own. No list of
operations can show the first, since it rests on the values of a mask. So the first batch that would gain runs
whole, and its shortest rows must give the same outputs apart from it, with their padding and without. Padding
may leak into short rows alone, as through a convolution. So each later row that is the shortest so far is
also run both ways.

Where the planner may join batches, rows are sorted across them. A joined batch that cannot be trimmed is
handed back, and comes again as the user's own batches.

The module is called once for each group, so it must be pure. A loss among its outputs is joined only for
Hugging Face's own classes, where it is a plain mean over the rows.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfit._base.devices import HOST
from torchfit._base.output_format import PADDING
from torchfit._base.tree import leaves, map_tensors, tensors
from torchfit._base.undo import no_trace
from torchfit._fast.kernels import prefers_onednn
from torchfit._fast.layers import FOR_PLAIN_CALLS, quicker_layers
from torchfit._fast.pieces import TooManyRows
from torchfit._fast.program import Refusal
from torchfit._fast.recording import weights_of
from torchfit._fast.watch import Watch

MASK = "attention_mask"
_LENGTH_STEP = 4  # lengths are rounded up to this, which keeps the search for groups short
# Each further call reads all weights again and runs Python. These say what that costs, in equal work.
_TOKENS_OF_A_CALL, _MULTIPLICATIONS_OF_A_CALL = 48, 1 << 23
_WIDE_LAYER = 1 << 16  # weights. Below this, a function mode costs more than quicker products save.
_LEAST_GAIN = 1.25
_ROWS_TO_COMPARE = 3
_ROUNDING = 3e-5
_MASKED_SCORE = 1e4  # a score as far from 0 as this marks a banned class, and tells nothing of the others
_DIFFERS = "its outputs depend on the padding or on other rows"


class RowGroup(NamedTuple):
    rows: Tensor
    length: int


class TrimmedForward:
    """Stands in for a module in eval mode.

    Args:
        report: Is told each obstacle, and None once trimming is on.
        batch_size: The user's, if several of their batches come as one.
    """

    def __init__(
        self, module: nn.Module, report: Callable[[str | None], Any], batch_size: int | None
    ) -> None:
        self.module, self.report, self.batch_size = module, report, batch_size
        # The operations of the first call show how to read the output, so they stay torch's own.
        self.quicker: AbstractContextManager[Any] | None = None
        widest = max(map(Tensor.numel, weights_of(module, nn.Linear)), default=1)
        self.is_wide = widest >= _WIDE_LAYER and prefers_onednn()
        self.call_tokens = _TOKENS_OF_A_CALL + _MULTIPLICATIONS_OF_A_CALL // max(1, widest)
        self.watch: Watch | None = None  # once the module has passed the comparison
        self.shortest_checked = sys.maxsize
        self.is_refused = False
        self.has_mean_loss = type(module).forward.__module__.startswith("transformers.")
        report("too little padding to gain")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = args, kwargs
        is_joined = self.batch_size is not None and len(tensors(batch)[0]) > self.batch_size
        may_trim = not self.is_refused and (self.watch is not None or not is_joined)
        lengths = _lengths_of(batch) if may_trim else None
        groups = None if lengths is None else self._groups(lengths, kwargs[MASK].shape[1])
        if lengths is not None and groups is not None:
            if self.watch is None:
                return self._compare(batch, lengths)
            if (output := self._trimmed(batch, groups, lengths, self.watch)) is not None:
                return output
        if self.batch_size and is_joined:
            raise TooManyRows(self.batch_size)
        return self._call(batch)

    def _call(self, batch: Any) -> Any:
        with self.quicker or nullcontext():
            output = self.module(*batch[0], **batch[1])
        if self.quicker is None and self.is_wide:
            self.quicker = quicker_layers(self.module, FOR_PLAIN_CALLS)
        return output

    def _trimmed(self, batch: Any, groups: list[RowGroup], lengths: Tensor, watch: Watch) -> Any:
        """The joined outputs of the groups, or None if trimming has just been refused."""
        with self._refusing_on_failure():
            if not watch.guard.holds():
                raise Refusal("your code has changed the module between two batches")
            if lengths.min() < self.shortest_checked:
                self._check_shortest(batch, lengths, watch)
        if self.is_refused:
            return None
        outputs = [self._run_group(batch, group) for group in groups]
        # These values may have led to an effect that no trial saw. It is to happen once for each batch.
        if changed := watch.guard.undo_own_changes():
            self.is_refused = True
            self.report(f"it changes `{changed[0]}`")
        return (
            None
            if changed
            else _joined(outputs, torch.cat([group.rows for group in groups]).argsort(), groups)
        )

    def _groups(self, lengths: Tensor, padded: int) -> list[RowGroup] | None:
        """The cheapest way to cut the sorted rows into groups, or None if that gains too little."""
        rounded, order = (-(-lengths // _LENGTH_STEP) * _LENGTH_STEP).clamp(max=padded).sort(stable=True)
        sizes, counts = rounded.unique_consecutive(return_counts=True)
        # For each place where a group can end: the least cost of the rows before it, and their groups.
        best: dict[int, tuple[int, list[tuple[int, int, int]]]] = {0: (0, [])}
        for end, size in zip(counts.cumsum(0).tolist(), sizes.tolist(), strict=True):
            costs = {
                start: cost + (end - start) * size + self.call_tokens for start, (cost, _) in best.items()
            }
            start = min(costs, key=costs.__getitem__)
            best[end] = costs[start], [*best[start][1], (start, end, size)]
        cost, cuts = best[len(lengths)]
        if cost * _LEAST_GAIN > len(lengths) * padded + self.call_tokens:
            return None
        # No group takes more memory than one of the user's batches.
        tokens = (self.batch_size or len(lengths)) * padded
        return [
            RowGroup(rows, size)
            for start, end, size in cuts
            for rows in order[start:end].chunk(-(-(end - start) // (tokens // size)))
        ]

    def _run_group(self, batch: Any, group: RowGroup) -> Any:
        def cut(item: Tensor) -> Tensor:
            return (item[:, : group.length] if item.ndim > 1 else item)[group.rows]

        return self._call(map_tensors(cut, batch))

    def _compare(self, batch: Any, lengths: Tensor) -> Any:
        """The module's own output. On the way, find out whether trimming gives the same."""
        copy = map_tensors(Tensor.clone, batch)
        output = self._call(batch)
        with self._refusing_on_failure():
            if not self._can_join(output, len(lengths)):
                raise Refusal("it returns something other than tensors with one item per row")
            output = map_tensors(Tensor.detach, output)  # a first copy fills a cache on the output's class
            watch, few = Watch(self.module), lengths.argsort(stable=True)[:_ROWS_TO_COMPARE]
            # One row runs alone, since a `squeeze()` treats it differently.
            apart = [RowGroup(rows, int(lengths[rows].max())) for rows in (few[:1], few[1:]) if len(rows)]
            padded, *trimmed = self._tried(copy, [RowGroup(few, copy[1][MASK].shape[1]), *apart], watch)
            _check_same(_by_row(padded), [one[few] for one in _by_row(output)])
            _check_same(_joined(trimmed, torch.arange(len(few)), apart), padded)
            self.shortest_checked = int(lengths.min())
            self.watch = watch
            self.report(None)
        return output

    def _check_shortest(self, batch: Any, lengths: Tensor, watch: Watch) -> None:
        """Run the shortest row with its padding and without."""
        row, length, padded = lengths.argmin()[None], int(lengths.min()), batch[1][MASK].shape[1]
        trimmed, whole = self._tried(batch, [RowGroup(row, length), RowGroup(row, padded)], watch)
        _check_same(trimmed, whole)
        self.shortest_checked = length

    def _tried(self, batch: Any, groups: list[RowGroup], watch: Watch) -> list[Any]:
        with no_trace(self.module, HOST, is_observed=True), watch.trial():
            return [self._run_group(batch, group) for group in groups]

    def _can_join(self, output: Any, rows: int) -> bool:
        loss = getattr(output, "loss", None) if self.has_mean_loss else None
        parts = [one for one in leaves(output) if one is not None and one is not loss]
        return bool(parts) and all(isinstance(one, Tensor) and one.shape[:1] == (rows,) for one in parts)

    @contextmanager
    def _refusing_on_failure(self) -> Iterator[None]:
        """Any error counts too, since a module may well need its full length."""
        try:
            yield
        except (Refusal, Exception) as failure:
            self.is_refused = True
            self.report(str(failure) if isinstance(failure, Refusal) else _DIFFERS)


def _lengths_of(batch: Any) -> Tensor | None:
    """The length of each row, if all inputs go by token or by row, and are padded at the end alone."""
    mask = batch[1].get(MASK)
    if type(mask) is not Tensor or mask.ndim != 2 or not mask.numel():
        return None
    if any(one.shape[:2] not in (mask.shape, mask.shape[:1]) for one in tensors(batch)):
        return None
    labels = batch[1].get("labels")
    if isinstance(labels, Tensor) and (labels == PADDING).any():  # then a loss is no mean over all rows
        return None
    lengths = mask.count_nonzero(1)
    is_padded_at_end = (mask == (torch.arange(mask.shape[1], device=mask.device) < lengths[:, None])).all()
    # An input that varies where the mask is off may be a second text, with a length of its own.
    by_token = [one for one in tensors(batch) if one.ndim > 1 and one is not batch[1].get("position_ids")]
    is_blank = all((padding := one[mask == 0]).eq(padding[:1]).all() for one in by_token)
    return lengths if is_padded_at_end and is_blank and lengths.all() else None


def _by_row(output: Any) -> list[Tensor]:
    return [one for one in tensors(output) if one.ndim]


def _joined(outputs: list[Any], places: Tensor, groups: list[RowGroup]) -> Any:
    """The groups' outputs as one, with the rows taken from `places`. A number becomes its mean by row."""

    def join(parts: tuple[Tensor, ...]) -> Tensor:
        if parts[0].ndim:
            return torch.cat(parts)[places]
        return torch.cat(
            [one.expand(len(group.rows)) for one, group in zip(parts, groups, strict=True)]
        ).mean()

    joined = map(join, zip(*map(tensors, outputs), strict=True))
    return map_tensors(lambda _: next(joined), outputs[0])


def _check_same(trimmed: Any, whole: Any) -> None:
    """Outputs may differ by float rounding, which grows with their size."""
    for one, expected in zip(tensors(trimmed), tensors(whole), strict=True):
        share, sizes = _ROUNDING * expected.is_floating_point(), expected.double().abs()
        usual = float(sizes.where(sizes < _MASKED_SCORE, 0).max())
        if one.shape != expected.shape or not torch.allclose(one, expected, rtol=share, atol=share * usual):
            raise Refusal(_DIFFERS)
