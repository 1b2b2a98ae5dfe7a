"""Watches the first batch of a call, and settles from it how each output is scored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from torchfit._base.contracts import KEPT_ELEMENTS, Joining
from torchfit._base.output_format import MAIN_KEYS, OutputFormat, Task, main_or_none, settle
from torchfit._base.readings import Readings
from torchfit._base.torch_internals import observe_operators
from torchfit._base.tree import describe, map_tensors, tensors
from torchfit._reading.evidence import Clues, read_output, still_holds
from torchfit._reading.loss_ops import LossOperations, read_loss
from torchfit._reading.next_token import Labels, has_tokens, next_tokens, read_labels
from torchfit._reading.outputs import (
    part_names,
    pick_output,
    pick_target,
    with_row_axis,
    zero_where_weightless,
)
from torchfit._reading.scales import ScaleTrace, trace_scales
from torchfit._reading.tape import Tape
from torchfit._steps.forward import move
from torchfit._steps.mistakes import check_loss
from torchfit.errors import unknown_name
from torchfit.losses._criterion import Criterion
from torchfit.losses._function import FunctionCriterion


class Losses(Protocol):
    """What `compile` was told, by output name."""

    criteria: dict[str, Criterion | None]
    loss_factors: dict[str, float | Tensor]
    tasks: dict[str, Task | None]
    own_loss: bool
    warned: set[str]

    def fit_to(self, output: Any, target: Any) -> None: ...

    def class_metrics(self, name: str) -> list[OutputFormat]: ...


@dataclass(slots=True)
class Output:
    """What the first batch has settled about one output."""

    name: str
    format: OutputFormat
    ndim: int
    criterion: Criterion | None
    key: str  # of its loss in the logs
    factor: Any
    alternates: bool  # its loss takes class indices and class probabilities alike
    stands_alone: bool  # the module returns it bare, and leaves out its other outputs
    shifts: bool  # position t is scored against label t + 1
    loss_shifts: bool  # the user's function does that itself, so it gets the labels as they are
    joining: Joining  # for a loss that the user's code reduces


def present_outputs(output: Any, names: list[str], readings: Readings) -> list[str]:
    """Those of `names` that a module gives in eval mode, where it may leave out auxiliary outputs.

    A name that training has never seen may be misspelt, so it stays in, and raises an error later.
    """
    known = readings.by_output
    were_seen = set(names) <= set(known)
    if isinstance(output, Tensor):
        main = [name for name in names if name in MAIN_KEYS]
        return (main or [name for name in names if were_seen and known[name].rank == 0])[:1] or names
    return [name for name in names if were_seen and name in part_names(output)] or names


class FirstBatch:
    """`all_targets` gives the targets of the whole call, if they are at hand."""

    def __init__(
        self,
        module: nn.Module,
        losses: Losses,
        readings: Readings,
        all_targets: Callable[[], Iterable[Any] | None],
        *,
        training: bool,
    ) -> None:
        self.module, self.losses, self.readings = module, losses, readings
        self.all_targets, self.training = all_targets, training
        self.order: list[str] = []  # of the outputs, and so of a list of targets
        self.loss_values: dict[str, Tensor] = {}  # what the user's losses gave while they were watched
        self._inputs: Any = None
        self._scales = ScaleTrace()
        self.tape: Tape | None = None

    @contextmanager
    def watching(self, inputs: Any, *, with_tape: bool) -> Iterator[Callable[[], None]]:
        """Watch the operations in the block. It yields a function that stops the watching early.

        The tape is for a loss that is computed in the block, by the module or by the user's own step.
        """
        before = self._inputs, self._scales, self.tape
        try:
            with ExitStack() as observers:
                self._inputs, self.tape = inputs, Tape() if with_tape else None
                self._scales = observers.enter_context(trace_scales())
                if self.tape is not None:
                    observers.enter_context(observe_operators(self.tape))
                yield observers.close
        finally:
            self._inputs, self._scales, self.tape = before

    def settle(
        self,
        output: Any,
        target: Any,
        weight: Any,
        weighs_classes: bool,
        *,
        with_loss: bool,
        loss: Any,
        whole: Any = None,
    ) -> list[Output]:
        """`whole` is what the module returned, where `output` is that without the module's own loss."""
        for name in weight if isinstance(weight, Mapping) else ():
            if name not in part_names(output):
                raise unknown_name("output in `sample_weight`:", name, part_names(output))
        # A loader's text labels come as a tuple, and are not several targets.
        self.losses.fit_to(output, target if tensors(target) else None)
        names = list(self.losses.criteria)
        if weighs_classes and len(names) > 1:
            raise ValueError("`class_weight` needs a single output. With several, pass `sample_weight`.")
        predictions = self._predictions(output, names)
        known = self.readings.by_output
        self.order = part_names(output) if set(names) <= set(part_names(output)) else names
        if len(predictions) < len(names) and set(names) <= set(known):
            self.order = sorted(names, key=lambda name: known[name].rank)
        self.loss_values = {}
        context = _Context(output if whole is None else whole, weighs_classes, with_loss, loss)
        try:
            return [
                self._settle_one(name, prediction, target, weight, context)
                for name, prediction in predictions.items()
            ]
        except ValueError as error:
            if len(predictions) > 1 and isinstance(target, Tensor):
                raise ValueError(
                    f"Each of the outputs {', '.join(predictions)} got the one target {describe(target)}. To "
                    f"give each its own, pass a dict by name, such as dict(frame). {error}"
                ) from error
            raise

    def _predictions(self, output: Any, names: list[str]) -> dict[str, Any]:
        if output is None:
            return dict.fromkeys(names)
        present = names if self.training else present_outputs(output, names, self.readings)
        if len(present) < len(names) and isinstance(output, Tensor):
            return {present[0]: output}
        return {name: pick_output(output, name) for name in present}

    def _settle_one(self, name: str, prediction: Any, target: Any, weight: Any, context: _Context) -> Output:
        criterion, declared = self.losses.criteria[name], self.losses.tasks[name]
        target, weight = pick_target(target, name, self.order), pick_target(weight, name, self.order)
        stands_alone = bool(name) and isinstance(context.output, Tensor)
        if type(prediction) is Tensor and isinstance(target, Tensor) and prediction.ndim <= target.ndim:
            prediction = with_row_axis(prediction, target)
        tensor = main_or_none(prediction)
        labels: Labels | None = "unshifted" if declared == "next_token" else None
        if declared == "next_token" and tensor is not None and not has_tokens(tensor, target):
            raise ValueError(
                "task='next_token' needs logits of shape (rows, steps, classes) and integer labels of shape "
                f"(rows, steps), but got {describe(tensor)} and {describe(target)}."
            )
        if declared is None and tensor is not None and has_tokens(tensor, target):
            ignore = (criterion.format if criterion else OutputFormat()).ignore
            labels = read_labels(self.module, context.output, tensor, self._inputs, target, ignore)
        operations = self._operations(name, prediction, target, weight, labels == "unshifted", context)
        if operations is not None and operations.broadcasts_rows:
            raise ValueError(
                "The loss subtracts a tensor of shape (rows,) from one of shape (rows, 1), which broadcasts "
                "every row's target against every row's output. Give both the same shape, as with "
                "`squeeze(1)`."
            )
        shift = _why_shifted(labels, operations, is_users_step=criterion is None)
        if shift is not None:
            target = next_tokens(target, prediction)
        earlier = self.readings.earlier(name, training=self.training)
        clues = Clues(
            self.module,
            context.output,
            tensor,
            criterion,
            declared,
            still_holds(earlier, tensor) if self.training else earlier,
            [*self.losses.class_metrics(name), *[OutputFormat("classes")] * context.weighs_classes],
            None if tensor is None else self._scales.scale_of(tensor),
            None if tensor is None else self._scales.ending_of(tensor),
            target,
            lambda: self._all_targets_of(name),
            operations,
            shift,
            weight is not None,
        )
        format, reading = read_output(clues)
        if criterion is not None and check_loss(
            criterion, clues.traced, prediction, name in self.losses.warned
        ):
            self.losses.warned.add(name)
        format = settle(format, prediction if tensor is None else tensor, target)
        if prediction is not None:
            rank = self.order.index(name) if name in self.order else 0
            self.readings.note(name, reading._replace(rank=rank), training=self.training)
        if isinstance(criterion, FunctionCriterion) and operations is not None:
            criterion.joining = operations.joining
        return Output(
            name,
            format,
            getattr(tensor, "ndim", 0),
            criterion,
            f"{name}_loss" if len(self.losses.criteria) > 1 else "loss",
            self.losses.loss_factors[name],
            alternates=criterion is not None and criterion.format.encoding == "classes",
            stands_alone=stands_alone,
            shifts=shift is not None,
            loss_shifts=clues.loss.shifts_labels and name in self.loss_values,
            joining=clues.loss.joining,
        )

    def _all_targets_of(self, name: str) -> Iterable[Any] | None:
        targets = self.all_targets()
        return None if targets is None else (pick_target(one, name, self.order) for one in targets)

    def _operations(
        self, name: str, prediction: Any, target: Any, weight: Any, shifts: bool, context: _Context
    ) -> LossOperations | None:
        """What the user's own loss does with this output. None if a loss of a known type scores it."""
        criterion = self.losses.criteria[name]
        if type(criterion) is FunctionCriterion and context.with_loss:
            device = next((one.device for one in tensors(prediction)), None)
            target = target if device is None else move(target, device)
            if isinstance(target, Tensor) and isinstance(weight, Tensor):
                target = zero_where_weightless(target, weight.to(target.device))
            found = self._watch(
                name, criterion, prediction, next_tokens(target, prediction) if shifts else target
            )
            # The labels must not be shifted twice.
            return (
                self._watch(name, criterion, prediction, target) if shifts and found.shifts_labels else found
            )
        if criterion is not None and criterion.format.encoding is not None:
            return None
        if self.tape is None or (criterion is not None and context.with_loss):
            return LossOperations()
        loss = context.loss if isinstance(context.loss, Tensor) else None
        return read_loss(self.tape, prediction, target, loss)

    def _watch(self, name: str, criterion: FunctionCriterion, prediction: Any, target: Any) -> LossOperations:
        """Make this batch's call of the user's function now, and keep its result for the scoring."""
        # The function may write to the output, of which the metrics have yet to take their copy.
        given = map_tensors(lambda one: one.clone() if one.numel() <= KEPT_ELEMENTS else one, prediction)
        tape = Tape()
        with observe_operators(tape):
            values = self.loss_values[name] = criterion.call(criterion.function, given, target)
        return read_loss(tape, given, target, values)


@dataclass(slots=True)
class _Context:
    output: Any
    weighs_classes: bool
    with_loss: bool  # the compiled losses are about to be called
    loss: Any


def _why_shifted(
    labels: Labels | None, operations: LossOperations | None, *, is_users_step: bool
) -> str | None:
    if operations is not None and operations.shifts_labels:
        if labels == "already shifted":
            raise ValueError(
                "Each label is already the next token of the inputs, and the loss shifts the labels again, "
                "so the model would learn to skip a token. Pass the inputs themselves as the labels."
            )
        return "the loss scores each position against the next label"
    if is_users_step and operations is not None and operations.treatment == "softmax":
        return None  # that loss was seen to take the labels as they are
    if labels == "unsure":
        raise ValueError(
            "The module returns the logits of a causal language model, but the labels are neither its inputs "
            "nor their next tokens. To score position t against label t + 1, use compile(task='next_token'). "
            "To score it against label t, use compile(task='multiclass')."
        )
    return "a causal language model" if labels == "unshifted" else None
