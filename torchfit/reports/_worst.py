"""The loss of each row: for the loss's interval, and to find the worst rows and keep their pictures."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from torchfit._base.contracts import ScoredOutput
from torchfit._base.devices import widest_float
from torchfit._base.tree import tensors, to_numpy
from torchfit.losses import as_criterion
from torchfit.losses._criterion import Array, Criterion, take_rows
from torchfit.metrics._base import AlignedRows, RowMean
from torchfit.metrics._counts import predicted_classes, true_classes
from torchfit.reports._means import Means
from torchfit.reports._page import WORST_SHOWN
from torchfit.reports._results import Ranking

Images = list[Tensor] | Tensor

_PICTURE_SIDE = 128
_USUAL_LOSSES = {
    "sparse": "sparse_categorical_crossentropy",
    "one_hot": "categorical_crossentropy",
    "binary": "binary_crossentropy",
    "values": "mean_squared_error",
}


def images_in(inputs: Any, rows: int) -> Images | None:
    """One picture for each row, channels first, if the inputs hold such."""
    found = tensors(inputs)
    is_list_of_rows = isinstance(inputs, list) and len(found) == rows
    if is_list_of_rows and all(t.ndim == 3 and len(t) in (1, 3) for t in found):
        return found
    for batch in found:
        if batch.ndim == 3 and batch.shape[1] == batch.shape[2] >= 8:  # any other is likelier a sequence
            batch = batch[:, None]
        if batch.ndim == 4 and batch.shape[1] not in (1, 3):
            batch = batch.movedim(-1, 1)
        if batch.ndim == 4 and len(batch) == rows and batch.shape[1] in (1, 3) and min(batch.shape[2:]) > 3:
            return batch
    return None


def _picture(image: Tensor) -> Array:
    """Bytes with the channels last, stretched to the full range, since the inputs are often normalised."""
    image = image.float().nan_to_num(0, 0, 0).cpu()
    if (shrink := _PICTURE_SIDE / max(image.shape[1:])) < 1:
        size = [max(1, round(side * shrink)) for side in image.shape[1:]]
        image = F.interpolate(image[None], size, mode="area")[0]
    low, high = image.aminmax()
    image = 255 * (image - low) / (high - low).clamp(min=1e-30)
    return image.round().byte().movedim(0, -1).squeeze(-1).numpy()


def _highest_first(losses: Array) -> Array:
    return np.argsort(np.where(np.isnan(losses), -np.inf, -losses), kind="stable")


def _tells_rows_apart(criterion: Criterion, scored: ScoredOutput) -> bool:
    """Try the loss on a few rows, since one that gives a number per batch may refuse a lone row."""
    try:
        count = criterion.count_rows(scored)
        totals, _ = criterion.per_row(take_rows(scored, count, np.arange(count)[:8]))
        return not np.isnan(totals).all()
    except Exception:
        return False


def _answers(rows: AlignedRows) -> list[Tensor]:
    """The targets and the predictions, as the table of the worst rows shows them."""
    if rows.format.encoding == "values":
        return [rows.target.to(widest_float(rows.prediction)), rows.prediction]
    pair = true_classes(rows), predicted_classes(rows.format, rows.prediction)
    return [part.squeeze(1) if part.ndim == 2 else part for part in pair]


class RowLosses:
    """Each row's compiled loss. If that cannot score single rows, the task's usual loss stands in."""

    def __init__(self, criterion: Criterion | None, first: ScoredOutput, task: AlignedRows | None) -> None:
        self.compiled = criterion is not None and _tells_rows_apart(criterion, first)
        self.criterion: Any = criterion if self.compiled else None
        if not self.compiled and task is not None:
            self.criterion = as_criterion(_USUAL_LOSSES[str(task.format.encoding)])
        self.means = Means(RowMean(lambda rows: self.criterion.per_row(rows.scored)))
        self._losses: list[Array] = []
        self._answers: list[list[Array]] = []
        self._pictures: list[Array] = []
        self._pictured_losses = np.empty(0)

    def add(self, rows: AlignedRows, task: AlignedRows | None, span: range, images: Images | None) -> None:
        if self.criterion is None:
            return
        rows = rows if self.compiled or task is None else task
        self.means.add(rows, span)
        totals, sizes = self.means.parts[-1]
        if rows.scored.weight is not None:  # A heavy weight does not make a prediction worse.
            totals, sizes = self.criterion.per_row(rows.scored._replace(weight=None))
        losses = totals / np.where(sizes != 0, sizes, 1)
        self._losses.append(losses)
        if task is not None and task.prediction.ndim <= 2:
            self._answers.append([to_numpy(part) for part in _answers(task)])
        if images is not None:
            held = self._pictures
            losses = np.r_[self._pictured_losses, losses]
            order = _highest_first(losses)[:WORST_SHOWN]
            self._pictures = [held[i] if i < len(held) else _picture(images[i - len(held)]) for i in order]
            self._pictured_losses = losses[order]

    def ranking(self, indices: Array) -> Ranking:
        losses = np.concatenate(self._losses or [np.empty(0)])
        order = _highest_first(losses)
        # A sampler may pick a row twice.
        ranks = np.sort(np.unique(indices[order], return_index=True)[1])
        # If only some batches had pictures, they would be shown beside the wrong rows.
        complete = np.array_equal(self._pictured_losses, losses[order[:WORST_SHOWN]], equal_nan=True)
        pictures = [self._pictures[rank] for rank in ranks[ranks < WORST_SHOWN]] if complete else []
        order = order[ranks]
        alike = len({pair[0].shape[1:] for pair in self._answers}) == 1
        answers = [np.concatenate(parts)[order] for parts in zip(*self._answers, strict=True) if alike]
        return Ranking(indices[order], losses[order], tuple(answers), pictures)
