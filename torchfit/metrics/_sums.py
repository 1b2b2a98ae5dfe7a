"""Metrics whose state is a few sums: means, and the moments behind R² and correlations."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchfit._base.devices import HOST, fetch, has_float64, widest_float
from torchfit._base.output_format import OutputFormat, align, spread_weight
from torchfit._base.tree import describe, map_tensors
from torchfit.losses import as_criterion
from torchfit.metrics._base import AlignedRows, BuiltInTally, PerRowForm, PlainR2, RowMean

_WAITING_BATCHES = 128


class Sums(BuiltInTally):
    """Sums over the rows, kept on their device.

    A device without float64 sums each batch alone, and the host adds those sums up, many at a time.
    """

    def __init__(self, metric: Any, format: OutputFormat, device: torch.device) -> None:
        super().__init__(metric, format, device)
        self.sums: Sequence[Any] = ()
        self._adds_on_host = not has_float64(device)
        self._waiting: list[Sequence[Any]] = []

    @abstractmethod
    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        """The sums of `rows` alone, as tensors or numbers."""

    @abstractmethod
    def finish(self, *sums: Any) -> Tensor:
        """The result for the sums of all rows."""

    def merge(self, first: Sequence[Any], second: Sequence[Any]) -> Sequence[Any]:
        if first[0].ndim:
            self.check_columns(first[0].shape[-1], second[0].shape[-1])
        return [a + b for a, b in zip(first, second, strict=True)]

    def _include(self, sums: Sequence[Any]) -> None:
        self.sums = self.merge(self.sums, sums) if self.sums else sums

    def add(self, rows: AlignedRows) -> None:
        if not rows.prediction.numel():
            return
        if not self._adds_on_host:
            self._include(self.measure(rows))
            return
        self._waiting.append(self.measure(rows))
        if len(self._waiting) >= _WAITING_BATCHES:
            self._add_waiting()

    def _add_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for sums in map_tensors(Tensor.double, fetch(waiting)):
            self._include(sums)

    def result(self) -> Any:
        if self._waiting:
            self._add_waiting()
        if not self.sums:
            return math.nan
        value = self.finish(*self.sums)
        return value.cpu().numpy() if value.ndim else value.item()

    def state_dict(self) -> dict[str, Any]:
        self._add_waiting()
        return {"sums": list(self.sums)}

    def absorb(self, state: dict[str, Any]) -> None:
        if state["sums"]:
            home = HOST if self._adds_on_host else self.device
            self._include(map_tensors(lambda tensor: tensor.to(home), state["sums"]))


class Average(Sums):
    """The weighted mean of a value at each position."""

    def merge(self, first: Sequence[Any], second: Sequence[Any]) -> Sequence[Any]:
        return first[0] + second[0], first[1] + second[1]

    def finish(self, *sums: Any) -> Tensor:
        return torch.as_tensor(sums[0], device="cpu").double() / float(sums[1])

    def result(self) -> Any:
        # Counts need no tensor. A callback may ask for the result after every batch.
        is_count = self.sums and not self._waiting and type(self.sums[0]) is type(self.sums[1]) is int
        return self.sums[0] / self.sums[1] if is_count and self.sums[1] else super().result()


def _weighs_elements(rows: AlignedRows) -> bool:
    """Whether single values may be padding, which a weight of 0 then marks."""
    weight, prediction = rows.scored.weight, rows.prediction
    if rows.format.encoding != "values" or weight is None:
        return False
    return prediction.ndim > 1 and weight.shape == prediction.shape


class LossAverage(Average):
    """The mean of a loss's formula. The metric's `then` may ask for its root or its negative."""

    def __init__(self, metric: Any, format: OutputFormat, device: torch.device) -> None:
        super().__init__(metric, format, device)
        options = {
            name: getattr(metric, name) for name in metric.loss.formula.options if hasattr(metric, name)
        }
        self.then = getattr(metric, "then", None)
        self.criterion = as_criterion(metric.loss(reduction="mean_with_sample_weight", **options))

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        prediction, target = align(rows.format, rows.scored.output, rows.scored.target)
        dtype = widest_float(prediction)
        target = target if rows.format.encoding == "sparse" else target.to(dtype)
        scored = rows.scored._replace(output=prediction.to(dtype), target=target)
        if self.metric.loss.formula.unit != "element" and _weighs_elements(rows):
            # It scores whole vectors, each of which counts if any of its values does.
            output, target = (part.where(rows.weight != 0, 0) for part in (scored.output, target))
            weight = rows.weight.amax(getattr(self.metric, "axis", -1))
            scored = scored._replace(output=output, target=target, weight=weight)
        term = self.criterion.term(scored)
        return term.value * term.size, term.size

    def finish(self, *sums: Any) -> Tensor:
        mean = super().finish(*sums)
        if self.then == "root":
            return mean.sqrt()
        return -mean if self.then == "negate" else mean

    def per_row(self, first: AlignedRows) -> PerRowForm:
        return RowMean(lambda rows: self.criterion.per_row(rows.scored), then=self.then)


class ExpAverage(LossAverage):
    """The perplexity. Only the sums are widened, since a language model's logits are large."""

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        term = self.criterion.term(rows.scored)
        value = torch.as_tensor(term.value)
        return value.to(widest_float(value)) * term.size, term.size

    def finish(self, *sums: Any) -> Tensor:
        return super().finish(*sums).exp()


def _columns(rows: AlignedRows) -> tuple[Tensor, Tensor, Tensor]:
    """The prediction, target and weight, with one column for each item of the last axis."""
    width = rows.prediction.shape[-1] if rows.prediction.ndim > 1 else 1
    dtype = widest_float(rows.prediction)
    prediction, target, weight = (
        t.to(dtype).reshape(-1, width) for t in (rows.prediction, rows.target, rows.weight)
    )
    return prediction, target, weight


def _moments(prediction: Tensor, target: Tensor, weight: Tensor) -> list[Tensor]:
    """Along axis 0: the total weight, both means, the 2 x 2 scatter about them, and the squared error."""
    pair = torch.stack([prediction, target])
    total = weight.sum(0)
    # Measuring from a counted row makes the scatter of a constant exactly 0.
    origin = pair.take_along_dim(weight.argmax(0)[None, None], 1)
    mean = origin[:, 0] + ((pair - origin) * weight).sum(1) / total.where(total != 0, 1)
    centred = pair - mean[:, None]
    scatter = (centred[:, None] * (centred * weight)).sum(2)
    return [total, mean, scatter, ((prediction - target).square() * weight).sum(0)]


class Moments(Sums):
    """The means of the prediction and the target, and their scatter about those means.

    Raw sums of squares would cancel when the mean is large. So each batch is centred on its own mean, and
    `merge` adds the scatter that comes from the distance between two means (Chan's formula).
    """

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        prediction, target, weight = _columns(rows)
        return [*_moments(prediction, target, weight), weight.any(1).sum()]

    def merge(self, first: Sequence[Any], second: Sequence[Any]) -> Sequence[Any]:
        total, _, scatter, error, count = super().merge(first, second)
        first_total, first_mean = first[:2]
        second_total, second_mean = second[:2]
        share = second_total / total.where(total != 0, 1)
        shift = second_mean - first_mean
        scatter = scatter + shift[:, None] * shift * first_total * share
        return total, first_mean.lerp(second_mean, share), scatter, error, count


class R2(Moments):
    def finish(self, *sums: Any) -> Tensor:
        _, _, scatter, error, count = sums
        variance, aggregation = scatter[1, 1], self.metric.class_aggregation
        score = torch.where(variance != 0, 1 - error / variance, 1 - error.sign())
        if aggregation == "variance_weighted_average" and variance.any():
            score = (score * variance).sum() / variance.sum()
        elif aggregation is not None:
            score = score.mean()
        rows, regressors = int(count), self.metric.num_regressors
        if rows < regressors + 2:
            return score * math.nan
        return 1 - (1 - score) * (rows - 1) / (rows - regressors - 1) if regressors else score

    def per_row(self, first: AlignedRows) -> PerRowForm | None:
        is_plain = self.metric.class_aggregation == "uniform_average" and not self.metric.num_regressors
        return PlainR2() if is_plain and first.scored.weight is None else None


class Pearson(Moments):
    """The correlation within each sample along `axis`, as in Keras, whose mean needs only two sums.

    Where each sample holds one value, it is the correlation across the samples, from their `Moments`.
    """

    @staticmethod
    def correlate(total: Tensor, mean: Tensor, scatter: Tensor, *_: Tensor) -> Tensor:
        return scatter[0, 1] / (scatter[0, 0] * scatter[1, 1]).sqrt()

    def measure(self, rows: AlignedRows) -> Sequence[Any]:
        prediction, axis = rows.prediction, self.metric.axis
        if not -prediction.ndim <= axis < prediction.ndim:
            raise ValueError(f"`axis` is {axis}, but the output is {describe(prediction)}.")
        if axis % prediction.ndim == 0 or prediction.shape[axis] == 1:
            return super().measure(rows)
        pair = [t.to(widest_float(prediction)).movedim(axis, 0) for t in (prediction, rows.target)]
        each = rows.weight.movedim(axis, 0) if _weighs_elements(rows) else torch.ones_like(pair[0])
        values = self.correlate(*_moments(pair[0], pair[1], each))
        weight = each.amax(0)
        if rows.scored.weight is not None and not _weighs_elements(rows):
            weight = weight * spread_weight(rows.scored.weight, values.shape)
        return (values.where(weight != 0, 0) * weight).sum(), weight.sum()

    def merge(self, first: Sequence[Any], second: Sequence[Any]) -> Sequence[Any]:
        return Sums.merge(self, first, second) if len(first) == 2 else super().merge(first, second)

    def finish(self, *sums: Any) -> Tensor:
        return sums[0] / sums[1] if len(sums) == 2 else self.correlate(*sums).mean()


class Concordance(Pearson):
    @staticmethod
    def correlate(total: Tensor, mean: Tensor, scatter: Tensor, *_: Tensor) -> Tensor:
        return 2 * scatter[0, 1] / (scatter[0, 0] + scatter[1, 1] + total * (mean[0] - mean[1]).square())
