"""torchmetrics' classes by name, made once the first batch has shown the task and the classes."""

from __future__ import annotations

import importlib
import inspect
import re
from collections import defaultdict
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchfit._base.contracts import Direction
from torchfit._base.devices import HOST, has_float64
from torchfit._base.late_checks import refuse_any
from torchfit._base.output_format import PADDING, OutputFormat
from torchfit.errors import ignored_warnings, require
from torchfit.losses._arguments import spelling
from torchfit.metrics._adapters import TorchmetricsScorer
from torchfit.metrics._base import AlignedRows, BuiltInTally, Tally
from torchfit.metrics._counts import as_table, predicted_classes, true_classes

_FED = ("classification", "regression", "image", "audio", "segmentation")  # whose inputs we can prepare
_FAMILIES = (*_FED, "clustering", "nominal", "retrieval", "text", "detection", "shape")
_TASKS = ("Binary", "Multiclass", "Multilabel")
_FILLED = {"task", "num_classes", "num_labels", "data_range"}
_PIECE_VALUES = 1 << 17
_SHORT = {
    "ssim": "StructuralSimilarityIndexMeasure",
    "ms_ssim": "MultiScaleStructuralSimilarityIndexMeasure",
    "mcc": "MatthewsCorrCoef",
    "smape": "SymmetricMeanAbsolutePercentageError",
    "snr": "SignalNoiseRatio",
    "si_snr": "ScaleInvariantSignalNoiseRatio",
    "sdr": "SignalDistortionRatio",
    "si_sdr": "ScaleInvariantSignalDistortionRatio",
}
# torchmetrics lists most of these only where their optional packages are installed.
_DOWNLOADS = {
    "fid": "image.FrechetInceptionDistance",
    "kid": "image.KernelInceptionDistance",
    "inception_score": "image.InceptionScore",
    "lpips": "image.LearnedPerceptualImagePatchSimilarity",
    "dists": "image.DeepImageStructureAndTextureSimilarity",
    "bert_score": "text.BERTScore",
    "clip_score": "multimodal.CLIPScore",
}
# These need inputs of a special form, or their result may depend on the batch size.
_UNSUITED = "ContinuousRanked|NoReference|SpatialDistortion|BlockedEffect|SourceAggregated|Hausdorff|Hinge"
# Their macro averages would count a class that the data lacks as a score of 0.
_COUNTS_ABSENT = (
    "MultilabelJaccardIndex",
    "MultilabelAveragePrecision",
    "MultilabelAUROC",
    "MulticlassAUROC",
)
# For these, `higher_is_better` is missing or wrong.
_DIRECTIONS: dict[Direction, str] = {
    "max": "(Specificity|NegativePredictiveValue|CorrCoef)$",
    "min": "(EER|TweedieDevianceScore|SpectralDistortionIndex)$",
}


@cache
def catalogue() -> dict[str, Any]:
    """Each class under its own name, and under that of its file, such as "psnr", if it is alone there."""
    require("torchmetrics", "A metric that is not built in")
    kinds: dict[str, Any] = {}
    files = defaultdict(list)
    for family in _FAMILIES:
        package = importlib.import_module(f"torchmetrics.{family}")
        for title in package.__all__:
            kind = getattr(package, title)
            kinds.setdefault(spelling(title), kind)
            if not title.startswith(_TASKS):
                files[kind.__module__].append(kind)
    for file, (kind, *others) in files.items():
        if not others:
            kinds.setdefault(spelling(file.rpartition(".")[2]), kind)
    return kinds | {spelling(short): kinds[spelling(title)] for short, title in _SHORT.items()}


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    found = inspect.signature(kind.__new__ if "__new__" in vars(kind) else kind.__init__).parameters
    return {name: one for name, one in list(found.items())[1:] if one.kind is not one.VAR_KEYWORD}


def torchmetrics_scorer(name: str) -> NamedTorchmetric | None:
    """The scorer for `name`, or None if torchmetrics has no such metric either."""
    for short, path in _DOWNLOADS.items():
        if spelling(name) in (spelling(short), spelling(path.partition(".")[2])):
            raise ValueError(
                f"The metric {name!r} downloads a network, so pass torchmetrics.{path}(...) itself."
            )
    stem, average = re.fullmatch("(?s)(.*?)(micro|macro|weighted)?", spelling(name)).groups()  # type: ignore[union-attr]
    if (kind := catalogue().get(stem)) is None or (average and "average" not in _parameters(kind)):
        return None
    family, parameters = kind.__module__.split(".")[1], _parameters(kind)
    required = [key for key, one in parameters.items() if one.default is one.empty]
    # A task's own class, such as BinaryCohenKappa, has the `update` and the direction.
    by_task = [catalogue().get(spelling(task + kind.__name__)) for task in _TASKS]
    kinds = [one for one in by_task if one] if "task" in required else [kind]
    inputs = list(inspect.signature(kinds[0].update).parameters)[1:]
    is_fed = family in _FED and len(inputs) == 2 and inputs[0] in ("preds", "p")
    if not is_fed or set(required) - _FILLED or re.search(_UNSUITED, kind.__name__):
        raise ValueError(
            f"The metric {name!r} needs arguments or inputs that a name cannot give. Pass torchmetrics."
            f"{family}.{kind.__name__}({', '.join(f'{key}=...' for key in required)}) itself."
        )
    return NamedTorchmetric(name, family, kinds, average)


class NamedTorchmetric(TorchmetricsScorer):
    rowwise = True

    def __init__(self, name: str, family: str, kinds: list[Any], average: str | None) -> None:
        self.name, self.family, self.average = name, family, average
        self.kinds = {kind.__name__: kind for kind in kinds}
        self.parameters = _parameters(kinds[0])
        self.path = f"torchmetrics.{family}.{kinds[0].__name__}"
        self.format = OutputFormat("classes" if family in ("classification", "segmentation") else "values")
        stated: dict[Any, Direction] = {True: "max", False: "min"}
        mended = (way for way, pattern in _DIRECTIONS.items() if re.search(pattern, kinds[0].__name__))
        self.direction = next(mended, stated.get(kinds[0].higher_is_better))

    def start(self, format: OutputFormat, device: torch.device) -> Tally:
        return _NamedTally(self, format, device)

    def recipe(self, rows: AlignedRows) -> tuple[str, dict[str, Any]]:
        """The class that suits `rows`, and its arguments."""
        title, classes, average = next(iter(self.kinds)), rows.format.classes, self.average
        if self.family == "classification":
            labels = as_table(rows)[0].shape[1] if rows.format.encoding == "binary" else 1
            # As with "precision", two classes score the positive one unless an average is asked for.
            tasks = (
                ["Multilabel"] if labels > 1 else ["Binary"] * (classes == 2 and not average) + ["Multiclass"]
            )
            titles = [one for task in tasks for one in self.kinds if one.startswith(task)]
            if not titles:
                raise ValueError(f"The metric {self.name!r} has no {tasks[0].lower()} form. Choose another.")
            title = titles[0]
            # The Hamming distance is the share of all decisions that are wrong.
            average = average or ("micro" if "Hamming" in title else "macro")
            known = {
                "num_labels": labels,
                "ignore_index": PADDING,
                "validate_args": False,
                "average": "none" if average == "macro" and title in _COUNTS_ABSENT else average,
            }
        else:
            classes = _masks(rows)[0].shape[1] if self.family == "segmentation" else classes
            known = {
                "num_outputs": _width(rows.prediction),
                "data_range": 255.0 if _holds_bytes(rows) else 1.0,
            }
            known |= {"include_background": True} if rows.format.encoding == "binary" else {}
            known |= {"average": average} if average else {}
        taken = _parameters(self.kinds[title])
        return title, {
            key: value for key, value in (known | {"num_classes": classes}).items() if key in taken
        }


def _width(values: Tensor) -> int:
    return values.shape[-1] if values.ndim > 1 else 1


def _holds_bytes(rows: AlignedRows) -> bool:
    return rows.target.dtype is torch.uint8 and not rows.format.squashed


def _masks(rows: AlignedRows) -> list[Tensor]:
    """The predicted and true masks, with the classes on axis 1. An ignored pixel is in none of them."""
    format, counted = rows.format, rows.weight != 0
    masks = [predicted_classes(format, rows.prediction).long(), true_classes(rows).long()]
    if masks[0].ndim < 3:
        raise ValueError("A segmentation metric needs masks of images. For rows of labels, use 'f1'.")
    if format.encoding != "binary":
        return [(F.one_hot(mask, format.classes) * counted[..., None]).movedim(-1, 1) for mask in masks]
    masks = [mask * counted for mask in masks]
    return [_channels_first(mask) if format.axis is None else mask.movedim(format.axis, 1) for mask in masks]


def _channels_first(images: Tensor) -> Tensor:
    if images.ndim == 3:
        return images[:, None]
    return images.movedim(-1, 1) if images.ndim > 3 and images.shape[-1] <= 4 < images.shape[1] else images


def _is_defined(title: str, metric: Any) -> Tensor:
    """Which classes have a score, for one of `_COUNTS_ABSENT`."""
    if "Jaccard" in title:
        return torch.as_tensor(metric.confmat.flatten(1)[:, 1:].any(1))  # all but the true negatives
    truth = torch.cat(metric.target)
    truth = truth if truth.ndim > 1 else F.one_hot(truth, metric.num_classes)
    return (truth == 1).any(0) & ((truth == 0).any(0) | ("AUROC" not in title))


class _NamedTally(BuiltInTally):
    """Feeds the tally of a torchmetrics object, which it makes for the first rows or the first state."""

    inner: Any = None

    def _make(self, title: str, arguments: dict[str, Any]) -> None:
        with ignored_warnings(".* will save all targets"):  # as our own curve metrics do
            metric = self.metric.kinds[title](**arguments)
        if self.metric.family == "regression":
            metric.set_dtype(torch.float64)  # Its sums of squares would cancel in float32.
            self.device = self.device if has_float64(self.device) else HOST
        self.inner = TorchmetricsScorer(metric, self.metric.name).start(self.format, self.device)
        self.title, self.arguments, self.running = title, arguments, self.inner.running

    def add(self, rows: AlignedRows) -> None:
        if self.inner is None:
            self._make(*self.metric.recipe(rows))
        is_masked = rows.counted is not None or rows.scored.weight is not None
        counted = rows.weight != 0 if is_masked else None
        if self.metric.family == "segmentation":
            pair = self._counted_rows(_masks(rows), counted, is_partly_fine=True)
        elif self.metric.family == "classification":
            pair = self._classes(rows)
        else:
            pair = self._values(rows, counted)
        if not pair[0].numel():
            return
        # An image metric makes many copies of its input, which are slow once they outgrow the CPU's cache.
        is_cut = self.metric.family == "image" and pair[0].is_cpu
        size = max(1, _PIECE_VALUES // pair[0][0].numel()) if is_cut else len(pair[0])
        pieces = list(zip(*(one.split(size) for one in pair), strict=True))
        for piece in pieces[:1] if self.is_trial else pieces:
            self.inner.feed(*piece)

    def _classes(self, rows: AlignedRows) -> list[Tensor]:
        pair = self.inner.probabilities_and_labels(rows)
        if "num_labels" in self.arguments:
            pair = [self._in_columns(one.movedim(self.format.axis or -1, -1)) for one in pair]
        elif self.title.startswith("Binary"):
            pair = [one.flatten() for one in pair]
        counted = None if rows.counted is None else pair[1] != PADDING
        # torchmetrics' scores of rankings take an ignored label for a true one.
        return self._counted_rows(pair, counted, is_partly_fine=not re.search("Ranking|Coverage", self.title))

    def _values(self, rows: AlignedRows, counted: Tensor | None) -> list[Tensor]:
        scorer, is_table = self.metric, self.metric.family == "regression"
        device, dtype = self.inner.metric.device, torch.float64 if is_table else torch.float32
        pair = [one.to(device).to(dtype) for one in (rows.prediction, rows.target)]
        if is_table and {"num_outputs", "multioutput", "log_prob"} & scorer.parameters.keys():
            pair = [self._in_columns(one) for one in pair]
        elif is_table:  # Each value is scored by itself, so any may be left out.
            pair = [one.flatten() for one in pair]
        pair = self._counted_rows(pair, None if counted is None else counted.to(device).reshape_as(pair[0]))
        if (white := self.arguments.get("data_range")) is not None and pair[1].numel():
            # The range is never taken from a batch, so the targets can only confirm it or refute it.
            message = (
                f"The metric {scorer.name!r} takes pixels to run from 0 to {white:g}, but a target is "
                f"{{:g}}. Declare their range by passing {scorer.path}(data_range=...) itself."
            )
            ends = torch.stack(pair[1].aminmax())
            refuse_any((ends - white / 2).abs() > white * 0.501, ends, message)
        return [*map(_channels_first, pair)] if scorer.family == "image" else pair

    def _in_columns(self, values: Tensor) -> Tensor:
        before = self.arguments.get("num_labels") or self.arguments.get("num_outputs") or _width(values)
        self.check_columns(before, _width(values))
        return values.reshape(-1, before).squeeze(1)

    def _counted_rows(
        self, pair: list[Tensor], counted: Tensor | None, is_partly_fine: bool = False
    ) -> list[Tensor]:
        """torchmetrics takes no weights, so a row that is all padding is taken out."""
        if counted is None:
            return pair
        by_row = counted.reshape(len(counted), -1)
        if not is_partly_fine and (by_row != by_row[:, :1]).any():
            raise ValueError(
                f"The metric {self.metric.name!r} cannot leave out the single targets that the loss masks. "
                "Use a built-in metric such as 'mse', 'r2' or 'auc'."
            )
        return [one[by_row.any(1)] for one in pair]

    def result(self) -> Any:
        if self.inner is None or not self.inner.metric.update_called:
            return float("nan")
        if self.arguments.get("average") == "none":
            with ignored_warnings("No (posi|nega)tive samples"):
                return self.inner.result()[_is_defined(self.title, self.inner.metric)].mean()
        value = self.inner.result()
        is_by_column = "num_outputs" in self.arguments or self.title == "MultilabelEER"
        return value.mean() if is_by_column else value

    def state_dict(self) -> dict[str, Any]:
        if self.inner is None:
            return {}
        return {"title": self.title, "arguments": self.arguments, "state": self.inner.state_dict()}

    def absorb(self, state: dict[str, Any]) -> None:
        if state:
            if self.inner is None:
                self._make(state["title"], state["arguments"])
            self.inner.absorb(state["state"])
