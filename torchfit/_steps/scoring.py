"""From the module's output and the target to loss terms, and to the pairs that metrics read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from torchfit._contracts import KEPT_ELEMENTS, Criterion, Scored, StepOutput, Term
from torchfit._head import Head, Scale, align, check_labels, is_counted, main_tensor, settle, spread_weight
from torchfit._steps.class_weights import ClassWeights
from torchfit._steps.forward import move
from torchfit._steps.outputs import (
    is_next_token_output,
    known_class_axis,
    next_tokens,
    own_losses,
    part_names,
    pick_output,
    pick_target,
)
from torchfit._tree import describe, map_tensors, tensors
from torchfit.errors import warn

ScaleOf = Callable[[Tensor], Scale | None]


class Losses(Protocol):
    """The compiled losses by output name."""

    criteria: dict[str, Criterion | None]
    factors: dict[str, float]
    heads: dict[str, Head]  # as an earlier call has settled them
    own_loss: bool

    def fit_to(self, target: Any) -> None: ...


def _kept(tensor: Tensor) -> Tensor:
    # The output may be a view of a parameter, and the target a buffer that a generator fills again.
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.clone() if tensor.numel() <= KEPT_ELEMENTS else tensor


def scaled(criterion: Criterion | None, traced: Scale | None) -> Head:
    """The loss's head, with logits or probabilities settled."""
    head, expected = (criterion.head, criterion.expects) if criterion else (Head(), None)
    # A regression loss pulls the output towards the target itself, so 0.5 divides the labels 0 and 1.
    default: Scale = "probabilities" if head.encoding == "values" else "logits"
    is_margin = head.encoding == "values" and expected == "logits"
    return head._replace(scale=head.scale or traced or expected or default, signed=is_margin)


class Scoring:
    """Scores the batches of one call in one mode. The first batch settles how each output is read."""

    def __init__(
        self,
        losses: Losses,
        *,
        training: bool,
        keep_pairs: bool,
        shift_labels: bool,
        class_weights: ClassWeights | None = None,
    ) -> None:
        self.losses, self.training, self.keep_pairs = losses, training, keep_pairs
        self.shift_labels, self.class_weights = shift_labels, class_weights
        self.heads: dict[str, Head] = {}
        self.order: list[str] = []
        self.padding: dict[str, bool] = {}  # for outputs whose labels have all been checked already

    def settle(self, output: Any, target: Any, scale_of: ScaleOf) -> None:
        self.losses.fit_to(target)
        self.shift_labels |= self.losses.own_loss and is_next_token_output(output)
        known_axis = -1 if self.shift_labels else known_class_axis(output)
        names = list(self.losses.criteria)
        predictions = {name: pick_output(output, name) for name in names}
        self.order = part_names(output) if set(names) <= set(part_names(output)) else names
        if self.class_weights and len(names) > 1:
            raise ValueError("`class_weight` needs a single output. With several, pass `sample_weight`.")
        for name, criterion in self.losses.criteria.items():
            prediction = predictions[name]
            traced = next(map(scale_of, tensors(prediction)), None)
            if criterion and criterion.expects == "logits" and traced == "probabilities":
                warn(
                    "The loss expects logits, but the module ends in a softmax or sigmoid, so it is applied "
                    "twice. Remove that layer, or use a Keras loss name, which suits both."
                )
            wish = scaled(criterion, traced)
            part = pick_target(target, name, self.order)
            if isinstance(prediction, Mapping) and wish.classifies:
                prediction = main_tensor(prediction)
            if isinstance(prediction, Tensor) and isinstance(part, Tensor):
                prediction = _with_row_axis(prediction, part)
                if wish.axis is None and prediction.ndim > 2 and prediction.shape[1] == prediction.shape[-1]:
                    axis = known_axis if part.ndim < prediction.ndim else None
                    wish = wish._replace(axis=axis or self.losses.heads.get(name, wish).axis)
            self.heads[name] = settle(wish, prediction, part)

    def check_all_labels(self, targets: Iterable[Any], heads: list[tuple[str, Head]], *, own: bool) -> None:
        """Check a whole data set's labels at once. If they are this call's `own`, that is enough."""
        checks = {(name, head) for name, head in [*self.heads.items(), *heads] if head.encoding != "values"}
        padding = dict.fromkeys(self.heads, self.shift_labels)
        for target in targets if checks else ():
            for name, head in checks:
                padding[name] |= check_labels(head, pick_target(target, name, self.order))
        if own:
            self.padding = padding

    def score(
        self, output: Any, target: Any, weight: Any, rows: int, *, with_loss: bool = True
    ) -> StepOutput:
        terms: dict[str, Term] = {}
        pairs: dict[str, Scored] = {}
        for name, criterion in self.losses.criteria.items():
            pair = self._pair(name, output, target, weight)
            if criterion is not None and with_loss:
                term = criterion.term(self._for_loss(pair))
                if (factor := self.losses.factors[name]) != 1:
                    term = term._replace(factor=factor)
                terms[f"{name}_loss" if len(self.heads) > 1 else "loss"] = term
            if self.keep_pairs:
                head, prediction, part, part_weight, padded = pair
                kept_weight = None if part_weight is None else _kept(part_weight)
                pairs[name] = Scored(
                    head, map_tensors(_kept, prediction), map_tensors(_kept, part), kept_weight, padded
                )
        return StepOutput(rows, terms, pairs)

    def score_own_loss(
        self, with_losses: Any, output: Any, target: Any, weight: Any, rows: int
    ) -> StepOutput:
        """For a module that computes its loss. `output` is what metrics read, which may be the same thing."""
        losses = own_losses(with_losses)
        if not losses:
            raise ValueError(
                f"No `loss` was compiled, and the module returns {describe(with_losses)}, not a scalar, a "
                "dict of scalars or a mapping with 'loss'. Pass a loss to `compile`, or subclass Model with\n"
                "    def compute_loss(self, x, y, y_pred, sample_weight=None):\n"
                "        return ...  # a scalar tensor"
            )
        if weight is not None or self.class_weights:
            raise ValueError(
                "A loss that the module has already reduced cannot be weighted. Compile a `loss`."
            )
        size = self.counted(target, rows)
        terms = {key: Term(value, size) for key, value in losses.items()}
        if all(tensor.ndim == 0 for tensor in tensors(output)) and tensors(output):
            return StepOutput(rows, terms, {})
        if isinstance(output, Mapping) and "logits" in output:
            output = output["logits"]
        elif isinstance(output, tuple) and own_losses(output):
            output = output[1:]
        return self.score(output, target, None, rows, with_loss=False)._replace(terms=terms)

    def counted(self, target: Any, rows: int) -> Any:
        """How many targets a loss that is already a scalar stands for."""
        if not isinstance(target, Tensor):
            return rows
        if target.is_floating_point() or self.padding.get("") is False:
            return target.numel()
        return is_counted(self.heads.get("", Head()), target[:, 1:] if self.shift_labels else target).sum()

    def _pair(self, name: str, output: Any, target: Any, weight: Any) -> Scored:
        head, prediction = self.heads[name], pick_output(output, name)
        if name:
            target, weight = pick_target(target, name, self.order), pick_target(weight, name, self.order)
        if self.shift_labels and isinstance(target, Tensor):
            target = next_tokens(target)
        padded = self.padding.get(name)
        if padded is None:
            on_device = head.encoding is None and isinstance(target, Tensor) and not target.is_cpu
            padded = on_device or check_labels(head, target)
        if type(prediction) is Tensor:
            device = prediction.device
            prediction = _with_row_axis(prediction, target) if type(target) is Tensor else prediction
        else:
            device = next((tensor.device for tensor in tensors(prediction)), torch.device("cpu"))
        target = move(target, device)
        if weight is not None:
            weight = move(weight, device)
        if self.class_weights:
            by_class = self.class_weights.weigh(head, prediction, target)
            weight = by_class if weight is None else by_class * spread_weight(weight, by_class.shape)
        return Scored(head, prediction, target, weight, padded)

    def _for_loss(self, pair: Scored) -> Scored:
        head = pair.head
        if head.encoding is None:
            return pair
        prediction, target = align(head, pair.output, pair.target)
        if head.encoding == "values" and target.dtype != prediction.dtype:
            # Rounding large targets to float32 would show in the reported error.
            exact = not (self.training or prediction.is_mps)
            dtype = torch.float64 if exact else prediction.dtype
            prediction, target = prediction.to(dtype), target.to(dtype)
        return Scored(head, prediction, target, pair.weight, pair.padded)


def _with_row_axis(prediction: Tensor, target: Tensor) -> Tensor:
    """Give back the row axis that `squeeze()` takes from a batch of one."""
    lost = target.ndim and target.shape[0] == 1 and (prediction.ndim == 0 or prediction.shape[0] != 1)
    return prediction.unsqueeze(0) if lost else prediction
