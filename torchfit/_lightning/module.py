"""What a LightningModule defines, what it may not, and the stand-in for its Trainer."""

from __future__ import annotations

import inspect
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.contracts import Logs, LossTerm, Scalar
from torchfit._base.replicas import replicas
from torchfit._base.shards import as_forward
from torchfit._base.tree import describe

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_STAGES = ("train", "validation", "test", "predict")
_STAGE_OF_FLAG = dict(zip(("training", "validating", "testing", "predicting"), _STAGES, strict=True))
_CALLED = {
    *_STEPS,
    *(
        f"on_{stage}_{span}{edge}"
        for stage in _STAGES
        for span in ("", "epoch_", "batch_")
        for edge in ("start", "end")
    ),
    *("on_fit_start", "on_fit_end", "on_after_batch_transfer", "configure_optimizers"),
}
# The Trainer's hooks, beside those that start with "on_" or "configure_".
_OTHER_HOOKS = (
    *("prepare_data", "setup", "teardown", "transfer_batch_to_device"),
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
)


def _base_of(module: nn.Module) -> type | None:
    """LightningModule, from whichever package the user took it."""
    return next((base for base in type(module).__mro__[::-1] if base.__name__ == "LightningModule"), None)


def _defines(module: nn.Module, name: str) -> bool:
    method = getattr(module, name)
    return callable(method) and getattr(method, "__func__", method) is not getattr(_base_of(module), name)


def has_lightning_steps(module: nn.Module) -> bool:
    return _base_of(module) is not None and any(_defines(module, name) for name in _STEPS)


def _arguments_taken(method: Any) -> int | None:
    parameters = inspect.signature(method).parameters
    if "dataloader_iter" in parameters:
        raise ValueError(f"torchfit cannot give `{method.__name__}` a `dataloader_iter`. Take `batch`.")
    return None if any(one.kind is one.VAR_POSITIONAL for one in parameters.values()) else len(parameters)


class Trainer:
    """What the module finds at `self.trainer`."""

    logger = progress_bar_callback = None
    loggers = ()
    sanity_checking = False

    def __init__(self) -> None:
        self.stage = ""
        self.current_epoch = self.global_step = 0
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Tensor] = {}
        # Epochs and updates. `configure_optimizers` gets a guess until a `fit` knows better.
        self.length: tuple[int, int | None] = (1000, 100_000)
        self.length_was_read = False

    @property
    def max_epochs(self) -> int:
        self.length_was_read = True
        return self.length[0]

    @property
    def estimated_stepping_batches(self) -> int:
        self.length_was_read = True
        if self.length[1] is None:
            raise ValueError("`estimated_stepping_batches` needs data with a length, or `steps_per_epoch`.")
        return self.length[1]

    def __getattr__(self, name: str) -> Any:
        if name in _STAGE_OF_FLAG:
            return self.stage == _STAGE_OF_FLAG[name]
        group = replicas()
        processes = {"global_rank": group.rank, "is_global_zero": group.is_first, "world_size": group.count}
        processes["local_rank"] = int(os.environ.get("LOCAL_RANK", group.rank))
        if name in processes:
            return processes[name]
        raise AttributeError(f"There is no Lightning Trainer under torchfit, so no `self.trainer.{name}`.")


class Journal:
    """Stands in for `self.log`, which `self.log_dict` calls too."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.entries: list[tuple[str, Any, int | None]] = []
        self.metrics: dict[str, dict[str, Any]] = {stage: {} for stage in _STAGES}

    def log(
        self,
        name: str,
        value: Any,
        *_: Any,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **__: Any,
    ) -> None:
        if isinstance(value, nn.Module) and hasattr(value, "compute"):
            self.metrics[self.trainer.stage][name] = value
        elif reduce_fx not in ("mean", "avg", torch.mean):
            raise ValueError(
                f"`self.log({name!r})` has reduce_fx={reduce_fx!r}, but torchfit takes the mean. Log a "
                "torchmetrics SumMetric, MinMetric or MaxMetric."
            )
        elif isinstance(value, Tensor) and value.numel() == 1:
            self.entries.append((name, value.detach().reshape(()), batch_size))
        elif isinstance(value, numbers.Real):
            self.entries.append((name, float(value), batch_size))
        else:
            raise TypeError(f"`self.log({name!r})` needs a number or a Metric, but got {describe(value)}.")

    def take_terms(self, rows: int) -> dict[str, LossTerm]:
        """The numbers logged since the last call. One that was logged twice is averaged."""
        terms: dict[str, LossTerm] = {}
        for name, value, given in self.entries:
            size: Scalar = rows if given is None else given
            if (earlier := terms.get(name)) and earlier.size:
                total, size = earlier.value * earlier.size + value * size, earlier.size + size
                value = total / size
            terms[name] = LossTerm(value, size, factor=0.0)
        self.entries = []
        return terms

    def take_numbers(self) -> Logs:
        return {name: float(term.value) for name, term in self.take_terms(1).items()}

    def take_metrics(self) -> Logs:
        """The value of each Metric that this stage has logged. They then start afresh."""
        metrics = self.metrics[self.trainer.stage]
        logs = {name: float(metric.compute()) for name, metric in metrics.items()}
        for metric in metrics.values():
            metric.reset()
        metrics.clear()
        return logs


class Guest:
    """A LightningModule, which has a Trainer and a log only while one of its methods is being called."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self.trainer = Trainer()
        self.journal = Journal(self.trainer)
        self._parts: list[Any] = [part for part in module.modules() if _base_of(part)]
        names = [
            name
            for name in dir(_base_of(module))
            if name.startswith(("on_", "configure_")) and name != "on_gpu"
        ]
        defined = [name for name in (*names, *_STEPS, *_OTHER_HOOKS) if _defines(module, name)]
        if refused := [f"`{name}`" for name in defined if name not in _CALLED]:
            raise ValueError(
                f"{type(module).__name__} defines {', '.join(refused)}, which torchfit does not call. Do "
                "that work before `compile` or in a torchfit callback, and remove the hook."
            )
        if not self.module.automatic_optimization:
            raise ValueError(
                "torchfit does not run manual optimization (`automatic_optimization = False`). Return the "
                "loss from `training_step`, or subclass Model and override `train_step`."
            )
        self.defined = {name: _arguments_taken(getattr(module, name)) for name in defined}
        self.has_validation_data = _defines(module, "val_dataloader")

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a step or hook, if it is defined, with as many of `arguments` as it takes."""
        if name not in self.defined:
            return None
        taken, method = self.defined[name], getattr(self.module, name)
        if name in _STEPS:  # which often call the layers, and not `self`
            method = partial(as_forward, self.module, method)
        with self._attached():
            # A step with one more parameter gets the index of the data loader, which is 0.
            return method(*(arguments if taken is None else (*arguments, 0)[:taken]))

    def _optimizer(self, use_pl_optimizer: bool = True) -> Any:
        return self.trainer.optimizers[0]

    @contextmanager
    def _attached(self) -> Iterator[None]:
        lent = {"_trainer": self.trainer, "log": self.journal.log, "optimizers": self._optimizer}
        before = [{name: vars(part)[name] for name in lent if name in vars(part)} for part in self._parts]
        for part in self._parts:
            vars(part).update(lent)
        try:
            yield
        finally:
            for part, own in zip(self._parts, before, strict=True):
                for name in lent:
                    del vars(part)[name]
                vars(part).update(own)
