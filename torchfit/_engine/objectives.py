"""The losses and metrics of `compile`, checked and matched to the module's outputs."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any, get_args

from torch import Tensor, nn
from torch.optim import Optimizer

from torchfit import optimizers
from torchfit._base.output_format import OutputFormat, Task
from torchfit._reading.outputs import part_names
from torchfit.errors import unknown_name
from torchfit.losses import as_criterion
from torchfit.losses._criterion import Criterion
from torchfit.losses._penalty import Penalty
from torchfit.metrics._adapters import TorchmetricsScorer, as_scorers
from torchfit.metrics._named import lookup
from torchfit.metrics._tracker import Declared


def name_positionals(module: nn.Module, positional: tuple[Any, ...], **keywords: Any) -> dict[str, Any]:
    """Merge `([optimizer,] loss, metrics)` into the keyword arguments of those names."""
    leads = bool(positional) and _is_optimizer(positional[0])
    if positional and not leads and keywords["optimizer"] is None:
        first, is_loss_taken = positional[0], keywords["loss"] is not None or len(positional) == 3
        # An unknown name is a misspelt optimizer if a loss follows it.
        if isinstance(first, str):
            leads = is_loss_taken or _is_loss_name(positional[1:])
        elif callable(first) and not isinstance(first, (nn.Module, type)):
            leads = _builds_optimizer(first, module)
    names = ["optimizer", "loss", "metrics"][not leads :]
    if len(positional) > len(names):
        raise TypeError(f"`compile` takes ([optimizer,] loss, metrics) by position, but got {positional!r}.")
    for name, value in zip(names, positional, strict=False):
        if keywords[name] is not None:
            raise TypeError(f"`compile` got `{name}` both by position, as {value!r}, and by keyword.")
        keywords[name] = value
    return keywords


def _is_optimizer(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in (
            name.lower() for name in optimizers.__all__ if name not in ("Optimizer", "get")
        )
    kind = value if isinstance(value, type) else type(value)
    # Keras's own optimizers count too, so that the message about them names the right argument.
    return issubclass(kind, (Optimizer, optimizers.Optimizer)) or hasattr(kind, "apply_gradients")


def _builds_optimizer(function: Any, module: nn.Module) -> bool:
    """A loss of the output alone also takes one argument, so only a call tells the two apart."""
    try:
        inspect.signature(function).bind(None)
        return isinstance(function(list(module.parameters())), Optimizer)
    except Exception:
        return False


def _is_loss_name(rest: tuple[Any, ...]) -> bool:
    return bool(rest) and not isinstance(rest[0], (list, tuple, Mapping))


class Objectives:
    """Losses and metrics by output name. A lone output is named ""."""

    def __init__(
        self,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        task: Any = None,
        penalty: Penalty | None = None,
    ) -> None:
        if not (penalty is None or callable(penalty)):
            raise TypeError(
                f"`penalty` must be a function of the module, but is {penalty!r}. Write it as in "
                "penalty=lambda module: 1e-3 * module.dense.weight.square().sum()."
            )
        self.penalty = penalty
        self.loss, self.loss_weights, self.task = loss, loss_weights, task
        self.listed = {False: metrics, True: weighted_metrics}
        self.own_loss = loss is None
        self.warned: set[str] = set()  # the outputs about whose loss a warning has been given
        nested = [one for one in self.listed.values() if _has_lists(one)]
        names = next(
            (part_names(one) for one in (loss, loss_weights, task, *nested) if part_names(one)), [""]
        )
        self._bind([""] if names == ["output_1"] else names)

    def fit_to(self, output: Any, target: Any) -> None:
        """Name the outputs as the module does. A lone built-in loss then serves each of several targets."""
        names, lone = list(self.criteria), self.criteria.get("")
        several = isinstance(target, (Mapping, tuple, list)) and len(target) > 1
        is_named = part_names(self.loss) or part_names(self.task)
        if several and lone is not None and lone.format.encoding is not None:
            names = part_names(target)
        elif several and lone is None and isinstance(target, Mapping) and not is_named:
            names = [""] if self.own_loss else part_names(target)
        if isinstance(output, Mapping) and names == part_names(list(output)) and not set(names) & set(output):
            names = list(output)
        if names != list(self.criteria):
            self._bind(names)

    def _bind(self, names: list[str]) -> None:
        losses = _by_output("loss", self.loss, names)
        self.criteria: dict[str, Criterion | None] = {
            name: None if loss is None else as_criterion(loss) for name, loss in losses.items()
        }
        if not self.own_loss and not any(self.criteria.values()):
            raise ValueError(f"`loss` must give at least one output a loss, but is {self.loss!r}.")
        weights = _by_output("loss_weights", self.loss_weights, names)
        if not all(map(_is_loss_weight, weights.values())):
            raise ValueError(
                "`loss_weights` must be finite numbers, or tensors of one number that need no gradient, but "
                f"is {self.loss_weights!r}. To learn the weights, override `compute_loss`."
            )
        if self.own_loss and self.loss_weights is not None:
            raise ValueError("`loss_weights` needs a `loss` to weigh.")
        self.loss_factors: dict[str, float | Tensor] = {
            name: weight if isinstance(weight, Tensor) else 1.0 if weight is None else float(weight)
            for name, weight in weights.items()
        }
        self.tasks: dict[str, Task | None] = _by_output("task", self.task, names)
        for task in self.tasks.values():
            if task is not None and task not in get_args(Task):
                raise unknown_name("`task`", task, get_args(Task))
        self.loss_keys = ["loss"]
        if len(names) > 1:
            self.loss_keys += [f"{name}_loss" for name, criterion in self.criteria.items() if criterion]
        self.metrics: dict[str, Declared] = {}
        for weighted, listed in self.listed.items():
            argument = "weighted_metrics" if weighted else "metrics"
            by_name = len(names) > 1 or (names != [""] and isinstance(listed, Mapping))
            entries = _by_output(argument, listed, names) if by_name else {names[0]: listed}
            for name, entry in entries.items():
                self._declare(name, f"{name}_" * (len(names) > 1), entry, weighted)

    def _declare(
        self, output: str, prefix: str, entry: Any, weighted: bool, label: str | None = None
    ) -> None:
        if isinstance(entry, (list, tuple, Mapping)):
            for key, item in entry.items() if isinstance(entry, Mapping) else ((None, one) for one in entry):
                self._declare(output, prefix, item, weighted, key)
            return
        for scorer in [] if entry is None else as_scorers(entry, lookup):
            if weighted and isinstance(scorer, TorchmetricsScorer):
                raise ValueError(
                    f"`weighted_metrics` holds {scorer.name!r}, but torchmetrics takes no weights. Use a "
                    "name such as 'accuracy', or an object from torchfit.metrics."
                )
            taken, name = self.keys, label or scorer.name
            stem = key = f"{prefix}{'weighted_' * (weighted and prefix + name in taken)}{name}"
            for repeat in range(1, len(taken) + 1):
                key = f"{stem}_{repeat}" if key in taken else key
            self.metrics[key] = Declared(output, scorer, weighted)

    def class_metrics(self, name: str) -> list[OutputFormat]:
        """What each metric that reads the output `name` as classes states about it."""
        formats = [metric.scorer.format for metric in self.metrics.values() if metric.output == name]
        return [format for format in formats if format.classifies]

    @property
    def factors(self) -> dict[str, float]:
        """The present value of each output's weight."""
        return {name: float(factor) for name, factor in self.loss_factors.items()}

    def declared(self) -> dict[str, Declared]:
        return self.metrics

    @property
    def keys(self) -> list[str]:
        return [*self.loss_keys, *self.metrics]

    @property
    def loss_modules(self) -> list[nn.Module]:
        held = [*(one and one.module for one in self.criteria.values()), self.penalty]
        return [one for one in held if isinstance(one, nn.Module)]

    @property
    def needs_target(self) -> bool:
        return any(one is not None and one.format.encoding is not None for one in self.criteria.values())

    def batch_dependent_metric(self) -> str | None:
        return next((key for key, metric in self.metrics.items() if not metric.scorer.rowwise), None)

    def batch_dependence(self) -> str | None:
        """Why the compiled losses and metrics may depend on how the rows are batched, or None."""
        if not all(one is None or one.rowwise for one in self.criteria.values()):
            return "the loss may depend on the batch"
        if self.penalty is not None:
            return "the penalty runs after each batch"
        dependent = self.batch_dependent_metric()
        return dependent and f"{dependent!r} may depend on the batch"


def _is_loss_weight(weight: Any) -> bool:
    if isinstance(weight, Tensor):
        return weight.numel() == 1 and not weight.requires_grad and bool(weight.isfinite())
    return weight is None or (isinstance(weight, numbers.Real) and math.isfinite(weight))


def _has_lists(metrics: Any) -> bool:
    return isinstance(metrics, (list, tuple)) and any(isinstance(one, (list, tuple)) for one in metrics)


def _by_output(argument: str, value: Any, names: list[str]) -> dict[str, Any]:
    """One entry of `value` for each output. A lone value serves all, and a dict may leave some out."""
    if isinstance(value, Mapping):
        for key in value:
            if key not in names:
                raise unknown_name(f"output in `{argument}`:", key, names)
        return {name: value.get(name) for name in names}
    if not isinstance(value, (list, tuple)):
        return dict.fromkeys(names, value)
    if argument.endswith("metrics") and len(value) <= 1:
        return dict.fromkeys(names, value)
    if len(value) != len(names):
        raise ValueError(
            f"`{argument}` has {len(value)} entries for {len(names)} outputs. Give one entry for each "
            "output, in order, or a dict by output name."
        )
    return dict(zip(names, value, strict=True))
