"""From the module's output and the target to loss terms, and to the pairs that metrics read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from torchfit._base.contracts import KEPT_ELEMENTS, Joining, LossTerm, Nested, ScoredOutput, StepOutput
from torchfit._base.devices import HOST
from torchfit._base.labels import check_labels, guard_labels
from torchfit._base.output_format import ONE_OF_SEVERAL, OutputFormat, spread_weight
from torchfit._base.tree import describe, map_tensors, tensors
from torchfit._reading.next_token import next_tokens
from torchfit._reading.outputs import (
    own_losses,
    pick_output,
    pick_target,
    with_row_axis,
    without_own_loss,
    zero_where_weightless,
)
from torchfit._steps.batches import count_rows
from torchfit._steps.class_weights import ClassWeights
from torchfit._steps.first_batch import FirstBatch, Output
from torchfit._steps.forward import move
from torchfit._steps.graphs import Stage, only_chosen
from torchfit.losses._criterion import for_loss


def _kept(tree: Any) -> Any:
    # The output may be a view of a parameter, and the target a buffer that a generator fills again.
    if not isinstance(tree, Tensor):
        return None if tree is None else map_tensors(_kept, tree)
    tensor = tree.detach() if tree.requires_grad else tree
    return tensor.clone() if tensor.numel() <= KEPT_ELEMENTS else tensor


class Scoring:
    """Scores the batches of one call in one stage. `first` settles how each output is read."""

    def __init__(self, first: FirstBatch, stage: Stage, *, keep_pairs: bool) -> None:
        self.first, self.losses, self.stage = first, first.losses, stage
        self.training, self.keep_pairs = stage == "train", keep_pairs
        self.class_weights: ClassWeights | None = None
        self.outputs: list[Output] = []
        self.on_settled: Callable[[], None] | None = None
        self.is_weighted = False
        self.padding: dict[str, bool] = {}  # for outputs whose labels have all been checked already
        self.node_masks: Mapping[str, Tensor] | None = None  # of the graph in the present batch

    @property
    def formats(self) -> dict[str, OutputFormat]:
        return {output.name: output.format for output in self.outputs}

    def _settle(self, output: Any, target: Any, weight: Any, **evidence: Any) -> None:
        self.is_weighted = weight is not None
        self.outputs = self.first.settle(output, target, weight, self.class_weights is not None, **evidence)
        if self.on_settled is not None:
            self.on_settled()

    def glance(self, output: Any, target: Any, loss: Any) -> None:
        """Settle how to read an output that only the user's own loss scores. `predict_proba` needs that."""
        if not self.outputs and isinstance(target, Tensor) and list(self.losses.criteria) == [""]:
            with suppress(TypeError, ValueError):  # no result needs the reading yet, so a failure is no error
                self._settle(output, target, None, with_loss=False, loss=loss)

    def check_labels(
        self, targets: Iterable[Any], formats: list[tuple[str, OutputFormat]]
    ) -> dict[str, bool]:
        """Check labels ahead of `score`, and return the value of `padding` that holds for them.

        `formats` are the metrics', which take class indices and class probabilities alike.
        """
        outputs = {one.name: one for one in self.outputs}
        checks = {(one.name, one.format, one.alternates) for one in self.outputs}
        checks |= {(name, format, format.task in ONE_OF_SEVERAL) for name, format in formats}
        checks = {one for one in checks if one[1].encoding != "values" or one[1].has_masks or one[1].rule}
        padding = {one.name: one.shifts for one in self.outputs}
        for target in targets if checks or self.is_weighted else ():  # reading them checks the weights
            for name, format, alternates in checks:
                labels = pick_target(target, name, self.first.order)
                format = format.for_target(outputs[name].ndim, labels) if alternates else format
                padding[name] |= check_labels(format, labels)
        return padding

    def score(
        self,
        output: Nested,
        target: Nested | None,
        weight: Nested | None,
        rows: int,
        *,
        with_loss: bool = True,
        loss: Tensor | None = None,
    ) -> StepOutput:
        """`loss` is what the user's own code has computed from the same output, if that is known."""
        if self.node_masks is not None:
            target, output, weight = only_chosen(self.node_masks, self.stage, target, output, weight)
            rows = rows if target is None else count_rows(None, target)
        if not self.outputs:
            self._settle(output, target, weight, with_loss=with_loss, loss=loss)
        terms: dict[str, LossTerm] = {}
        kept: dict[str, ScoredOutput] = {}
        for one in self.outputs:
            pair = self._pair(one, output, target, weight)
            if self.keep_pairs:
                kept[one.name] = ScoredOutput(
                    pair.format, _kept(pair.output), _kept(pair.target), _kept(pair.weight), pair.padded
                )
            if one.criterion is not None and with_loss:
                term = self._term(one, pair, target)
                # A weight that is a tensor is read for each batch, since a callback may anneal it.
                factor = one.factor if type(one.factor) is float else one.factor.item()
                terms[one.key] = term if factor == 1 else term._replace(factor=factor)
        return StepOutput(rows, terms, kept)

    def _term(self, one: Output, pair: ScoredOutput, target: Any) -> LossTerm:
        criterion: Any = one.criterion
        if pair.weight is not None and pair.padded and pair.format.masks_nan:
            pair = _without_weightless_nan(pair)
        if not (one.loss_shifts or self.first.loss_values):
            return criterion.term(for_loss(pair, exact=not self.training))
        values = self.first.loss_values.pop(one.name, None)
        if values is None and one.loss_shifts:
            labels = move(pick_target(target, one.name, self.first.order), pair.target.device)
            values = criterion.call(criterion.function, pair.output, labels)
        if values is None:
            return criterion.term(for_loss(pair, exact=not self.training))
        return criterion.reduced(criterion.by_position(values, pair), pair)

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
        is_losses_alone = all(tensor.ndim == 0 for tensor in tensors(output)) and bool(tensors(output))
        rest: Any = None if is_losses_alone else without_own_loss(output)
        if not self.outputs:
            self._settle(rest, target, None, with_loss=False, loss=losses.get("loss"), whole=output)
        term = self.own_term(None, target, rows)
        terms = {key: term._replace(value=value) for key, value in losses.items()}
        if is_losses_alone:
            return StepOutput(rows, terms, {})
        if isinstance(rest, Mapping) and "logits" in rest:
            rest = rest["logits"]
        return self.score(rest, target, None, rows, with_loss=False)._replace(terms=terms)

    def own_term(self, value: Any, target: Any, rows: int) -> LossTerm:
        """A loss that the user's code has reduced to a scalar, with its denominator."""
        one = next((one for one in self.outputs if not one.name), None)
        if one is not None and one.joining.summed:
            return LossTerm(value, rows, summed=True)
        if not isinstance(target, Tensor):
            return LossTerm(value, rows)
        if self.node_masks is not None:
            [target] = only_chosen(self.node_masks, self.stage, target)
        format, ndim, joining = (one.format, one.ndim, one.joining) if one else (OutputFormat(), 0, Joining())
        target = target[:, 1:] if one and one.shifts else target
        return LossTerm(value, joining.size(format, ndim, target, padded=self.padding.get("") is not False))

    def _pair(self, one: Output, output: Any, target: Any, weight: Any) -> ScoredOutput:
        name, format = one.name, one.format
        if name or type(output) is not Tensor:
            output = output if one.stands_alone else pick_output(output, name)
            order = self.first.order
            target, weight = pick_target(target, name, order), pick_target(weight, name, order)
        if one.shifts and isinstance(target, Tensor):
            target = next_tokens(target, output)
        if one.alternates:
            format = format.for_target(one.ndim, target)
        padded = self.padding.get(name)
        if padded is None:
            target, padded = guard_labels(format, target)
        if type(output) is Tensor:
            device = output.device
            if output.ndim < one.ndim and type(target) is Tensor:
                output = with_row_axis(output, target)
        else:
            device = next((tensor.device for tensor in tensors(output)), HOST)
        target = move(target, device)
        if weight is not None:
            weight = move(weight, device)
        if self.class_weights:
            by_class = self.class_weights.weigh(format, output, target)
            weight = by_class if weight is None else by_class * spread_weight(weight, by_class.shape)
        return ScoredOutput(format, output, target, weight, padded)


def _without_weightless_nan(pair: ScoredOutput) -> ScoredOutput:
    """`pair` without NaN targets of weight 0, since NaN times 0 is NaN. Any other NaN must show."""
    format, output, target, weight, padded = pair
    assert weight is not None
    format = format._replace(masks_nan=format.encoding is None)
    return ScoredOutput(format, output, zero_where_weightless(target, weight), weight, padded)
