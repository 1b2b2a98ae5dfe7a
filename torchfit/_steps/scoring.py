"""From the module's output and the target to loss terms, and to the pairs that metrics read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchfit._contracts import KEPT_ELEMENTS, Criterion, Scored, StepOutput, Term
from torchfit._head import Head, Scale, check_labels, is_counted, main_tensor, settle, spread_weight
from torchfit._steps.class_weights import ClassWeights
from torchfit._steps.forward import move
from torchfit._steps.mistakes import check_loss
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
from torchfit.errors import unknown_name
from torchfit.losses._criterion import for_loss


class Losses(Protocol):
    """The compiled losses by output name."""

    criteria: dict[str, Criterion | None]
    factors: dict[str, float]
    heads: dict[str, Head]  # as an earlier call has settled them
    own_loss: bool

    def fit_to(self, target: Any) -> None: ...


class _Output(NamedTuple):
    """What the first batch has settled about one output."""

    name: str
    head: Head
    ndim: int
    criterion: Criterion | None
    key: str  # of its loss in the logs
    factor: float


def _kept(tree: Any) -> Any:
    # The output may be a view of a parameter, and the target a buffer that a generator fills again.
    if not isinstance(tree, Tensor):
        return None if tree is None else map_tensors(_kept, tree)
    tensor = tree.detach() if tree.requires_grad else tree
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
        self.scale_of: Callable[[Tensor], Scale | None] = lambda tensor: None  # knows the first batch
        self.outputs: list[_Output] = []
        self.order: list[str] = []
        self.is_weighted = False
        self.padding: dict[str, bool] = {}  # for outputs whose labels have all been checked already

    @property
    def heads(self) -> dict[str, Head]:
        return {output.name: output.head for output in self.outputs}

    def _settle(self, output: Any, target: Any, weight: Any) -> None:
        self.is_weighted = weight is not None
        for name in weight if isinstance(weight, Mapping) else ():
            if name not in part_names(output):
                raise unknown_name("output in `sample_weight`:", name, part_names(output))
        if tensors(target):  # a loader's text labels come as a tuple, and are not several targets
            self.losses.fit_to(target)
        self.shift_labels |= self.losses.own_loss and is_next_token_output(output)
        known_axis = -1 if self.shift_labels else known_class_axis(output)
        predictions = {name: pick_output(output, name) for name in self.losses.criteria}
        self.order = part_names(output if predictions.keys() <= set(part_names(output)) else predictions)
        if self.class_weights and len(predictions) > 1:
            raise ValueError("`class_weight` needs a single output. With several, pass `sample_weight`.")
        self.outputs = [
            self._settle_one(name, prediction, pick_target(target, name, self.order), known_axis)
            for name, prediction in predictions.items()
        ]

    def _settle_one(self, name: str, prediction: Any, target: Any, known_axis: int | None) -> _Output:
        criterion, earlier = self.losses.criteria[name], self.losses.heads.get(name, Head())
        traced = next(map(self.scale_of, tensors(prediction)), None)
        head = scaled(criterion, traced)
        if criterion and head.scale != earlier.scale:  # once, and not again for each call
            check_loss(criterion, traced, prediction, target)
        if isinstance(prediction, Mapping) and head.classifies:
            prediction = main_tensor(prediction)
        if isinstance(prediction, Tensor) and isinstance(target, Tensor):
            if prediction.ndim <= target.ndim:
                prediction = _with_row_axis(prediction, target)
            if head.axis is None and prediction.ndim > 2 and prediction.shape[1] == prediction.shape[-1]:
                axis = known_axis if target.ndim < prediction.ndim else None
                head = head._replace(axis=axis or earlier.axis)
        head, ndim = settle(head, prediction, target), getattr(prediction, "ndim", 0)
        key = f"{name}_loss" if len(self.losses.criteria) > 1 else "loss"
        return _Output(name, head, ndim, criterion, key, self.losses.factors[name])

    def check_labels(self, targets: Iterable[Any], heads: list[tuple[str, Head]]) -> dict[str, bool]:
        """Check labels ahead of `score`, and return the value of `padding` that holds for them."""
        checks = {(name, head) for name, head in [*self.heads.items(), *heads] if head.encoding != "values"}
        padding = dict.fromkeys(self.heads, self.shift_labels)
        for target in targets if checks or self.is_weighted else ():  # reading them checks the weights
            for name, head in checks:
                padding[name] |= check_labels(head, pick_target(target, name, self.order))
        return padding

    def score(
        self, output: Any, target: Any, weight: Any, rows: int, *, with_loss: bool = True
    ) -> StepOutput:
        if not self.outputs:
            self._settle(output, target, weight)
        terms: dict[str, Term] = {}
        kept: dict[str, Scored] = {}
        for name, head, ndim, criterion, key, factor in self.outputs:
            pair = self._pair(name, head, ndim, output, target, weight)
            if self.keep_pairs:
                kept[name] = Scored(
                    head, _kept(pair.output), _kept(pair.target), _kept(pair.weight), pair.padded
                )
            if criterion is not None and with_loss:
                term = criterion.term(for_loss(pair, exact=not self.training))
                terms[key] = term if factor == 1 else term._replace(factor=factor)
        return StepOutput(rows, terms, kept)

    def score_own_loss(
        self, with_losses: Any, output: Any, target: Any, weight: Any, rows: int
    ) -> StepOutput:
        """For a module that computes its loss. `output` is what metrics read, which may be the same thing."""
        if not self.outputs:
            self._settle(output, target, None)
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

    def _pair(self, name: str, head: Head, ndim: int, output: Any, target: Any, weight: Any) -> Scored:
        if name or type(output) is not Tensor:
            output = pick_output(output, name)
            target, weight = pick_target(target, name, self.order), pick_target(weight, name, self.order)
        if self.shift_labels and isinstance(target, Tensor):
            target = next_tokens(target)
        padded = self.padding.get(name)
        if padded is None:
            on_device = head.encoding is None and isinstance(target, Tensor) and not target.is_cpu
            padded = on_device or check_labels(head, target)
        if type(output) is Tensor:
            device = output.device
            if output.ndim < ndim and type(target) is Tensor:
                output = _with_row_axis(output, target)
        else:
            device = next((tensor.device for tensor in tensors(output)), torch.device("cpu"))
        target = move(target, device)
        if weight is not None:
            weight = move(weight, device)
        if self.class_weights:
            by_class = self.class_weights.weigh(head, output, target)
            weight = by_class if weight is None else by_class * spread_weight(weight, by_class.shape)
        return Scored(head, output, target, weight, padded)


def _with_row_axis(prediction: Tensor, target: Tensor) -> Tensor:
    """Give back the row axis that `squeeze()` takes from a batch of one."""
    lost = target.shape[:1] == (1,) and prediction.shape[:1] != (1,)
    return prediction.unsqueeze(0) if lost else prediction
