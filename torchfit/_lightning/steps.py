"""A LightningModule's steps as a model's own, and its optimizer as the compiled one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor, nn

from torchfit._base.contracts import Logs, LossTerm, StepOutput
from torchfit._base.tree import describe, map_tensors
from torchfit._engine.setup import ModelState, RunningPass
from torchfit._lightning.hooks import Hooks, without_val
from torchfit._lightning.module import Guest
from torchfit._lightning.schedulers import Schedulers, read_configuration
from torchfit._steps.custom import rows_of
from torchfit._update import Optimization


class _NoLoss(Exception):
    """`training_step` returned None, which skips the batch."""


class Lightning:
    """Made by `compile`. `optimize` builds the Optimization from `compile`'s arguments."""

    def __init__(
        self, module: nn.Module, state: ModelState, optimize: partial[Optimization], jit_compile: bool
    ) -> None:
        if jit_compile:
            raise ValueError("`jit_compile` does not reach a LightningModule's steps. Compile its layers.")
        self.state, self.optimize = state, optimize
        self.window = optimize.keywords["gradient_accumulation_steps"] or 1
        self.guest = Guest(module)
        self.schedulers: Schedulers | None = None
        self.follows_length = False  # `configure_optimizers` asked how long training will be
        self.batches = {"train": 0, "validation": 0, "test": 0, "predict": 0}  # done in the current pass
        self.validating = False  # inside a `fit`, which puts "val_" before each key
        self.evaluated: Logs = {}  # what the last evaluation logged outside its batches

    def optimization(self) -> Optimization:
        guest, given = self.guest, self.optimize.keywords
        if given["optimizer"] is not None or "configure_optimizers" not in guest.defined:
            return self.optimize()
        guest.trainer.length_was_read = False
        optimizer, configs = read_configuration(guest.call("configure_optimizers"))
        self.follows_length, guest.trainer.lr_scheduler_configs = guest.trainer.length_was_read, configs
        if not configs:
            return self.optimize(optimizer=optimizer)
        if given["lr_schedule"] is not None or given["lr_interval"] is not None or given["warmup"]:
            raise ValueError(
                "`configure_optimizers` has a scheduler. Drop `lr_schedule`, `lr_interval` and `warmup`."
            )
        self.schedulers = Schedulers(optimizer, configs)
        return self.optimize(optimizer=optimizer, lr_schedule=self.schedulers, lr_interval="step")

    def prepare_fit(self, epochs: range, batches: int | None, validates: bool, class_weight: Any) -> None:
        guest = self.guest
        if class_weight is not None:
            raise ValueError("`class_weight` cannot weigh a loss that `training_step` has already reduced.")
        for step in ["training_step", *["validation_step"] * validates]:
            self._require(step)
        if guest.has_validation_data and not validates and "validation_step" in guest.defined:
            raise ValueError("torchfit does not call `val_dataloader`. Pass its result as `validation_data`.")
        guest.trainer.length = epochs.stop, batches and math.ceil(batches / self.window) * epochs.stop
        settings = self.state.require_compiled()
        if self.follows_length:
            carries_on = epochs.start and (self.schedulers is None or self.schedulers.updates)
            optimization = self.optimization()
            if carries_on:
                optimization.load_state_dict(settings.optimization.state_dict())
            self.state.compiled = settings._replace(optimization=optimization)

    def drop_schedule(self) -> None:
        if self.schedulers:
            self.schedulers, self.follows_length = None, False

    def _require(self, step: str) -> None:
        if step not in self.guest.defined:
            raise ValueError(
                f"{type(self.guest.module).__name__} has no `{step}`. Define it, or pass a `loss` to "
                "`compile` to treat the module as a plain one."
            )

    def callback_for(self, call: str) -> Hooks:
        return Hooks(self, call == "fit")

    @property
    def evaluation_stage(self) -> str:
        return "test" if "test_step" in self.guest.defined and not self.validating else "validation"

    def step_for(self, method: str) -> Callable[[Any], Any] | None:
        """What stands in for this method of Model."""
        if method == "predict_step":
            predicts = any(
                name.startswith(("predict_step", "on_predict_batch")) for name in self.guest.defined
            )
            return self._predict if predicts else None
        return {"train_step": self._train, "test_step": self._evaluate}.get(method)

    def _begin_batch(self, stage: str, batch: Any) -> tuple[Any, int]:
        guest, index = self.guest, self.batches[stage]
        guest.trainer.stage, self.batches[stage] = stage, index + 1
        if "on_after_batch_transfer" in guest.defined:
            batch = guest.call("on_after_batch_transfer", batch, 0)
        if guest.call(f"on_{stage}_batch_start", batch, index) == -1:
            raise ValueError("torchfit cannot end an epoch when `on_train_batch_start` returns -1.")
        return batch, index

    def _train(self, batch: Any) -> Logs:
        running, guest = self._running(), self.guest
        assert running.updater is not None
        self._require("training_step")
        guest.trainer.optimizers = [running.updater.optimizer]
        batch, index = self._begin_batch("train", batch)
        results: list[Any] = []

        def forward() -> StepOutput:
            returned, output = self._run(running, "training_step", batch, index)
            if returned is None:
                raise _NoLoss
            results.append(returned if isinstance(returned, Mapping) else {"loss": returned})
            loss = results[-1].get("loss")
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError(
                    "`training_step` must return a scalar tensor, a dict with one under 'loss', or None, but "
                    f"returned {describe(returned)}."
                )
            output = output._replace(terms={"loss": LossTerm(loss.reshape(()), output.rows)})
            running.task.announce(output)
            return output

        output = StepOutput(rows_of(batch), {}, {})
        with suppress(_NoLoss):
            output = running.updater.step(forward)
        returned = {**results[0], "loss": results[0]["loss"].detach()} if results else None
        guest.trainer.global_step += (index + 1) % self.window == 0
        return self._end_batch(running, "train", output, returned, batch, index)

    def _evaluate(self, batch: Any) -> Logs:
        running, stage = self._running(), self.evaluation_stage
        self._require(f"{stage}_step")
        batch, index = self._begin_batch(stage, batch)
        returned, output = self._run(running, f"{stage}_step", batch, index)
        return self._end_batch(running, stage, output, returned, batch, index)

    def _predict(self, batch: Any) -> Any:
        guest = self.guest
        batch, index = self._begin_batch("predict", batch)
        output = (
            guest.call("predict_step", batch, index)
            if "predict_step" in guest.defined
            else guest.module(batch)
        )
        guest.call("on_predict_batch_end", output, batch, index)
        return output

    def _running(self) -> RunningPass:
        assert self.state.running is not None
        return self.state.running

    def _run(self, running: RunningPass, step: str, batch: Any, index: int) -> tuple[Any, StepOutput]:
        """What the step returns, and what the compiled metrics score: the output of its call of `self`."""
        outputs: list[Any] = []
        with ExitStack() as hooks:
            if running.task.scoring.keep_pairs:
                hooks.enter_context(
                    self.guest.module.register_forward_hook(lambda *call: outputs.append(call[2]))
                )
            returned = self.guest.call(step, batch, index)
        if not running.task.scoring.keep_pairs:
            return returned, StepOutput(rows_of(batch), {}, {})
        if len(outputs) != 1:
            raise ValueError(
                f"`metrics` and `report` score the output of `self(x)`, but `{step}` called it "
                f"{len(outputs)} times. Call it once, or log your metrics with `self.log`."
            )
        parts = running.task.forward.read(batch)
        return returned, running.task.score(
            outputs[0], parts.y, parts.weight, rows_of(batch), with_loss=False
        )

    def _end_batch(
        self, running: RunningPass, stage: str, output: StepOutput, returned: Any, batch: Any, index: int
    ) -> Logs:
        self.guest.call(f"on_{stage}_batch_end", returned, batch, index)
        named = returned if isinstance(returned, Mapping) else {"loss": returned}
        terms = {
            name: LossTerm(map_tensors(Tensor.detach, value), output.rows, factor=0.0)
            for name, value in named.items()
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)
        }
        terms = {**terms, **output.terms}
        logged = self.guest.journal.take_terms(output.rows)
        terms = without_val(terms) | without_val(logged) if self.validating else terms | logged
        if "loss" in terms:
            terms["loss"] = terms["loss"]._replace(factor=1.0)
        running.task.recorded = output._replace(terms=terms)
        return {}
