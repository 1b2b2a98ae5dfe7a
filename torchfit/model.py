"""The public face of torchfit. It checks arguments and delegates."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from torchfit import _checkpoint
from torchfit._base import weights as _weights
from torchfit._base.contracts import Columns, Logs, Step
from torchfit._base.devices import accelerator, devices_of, is_host, place, tensorfloat32
from torchfit._base.late_checks import raise_late_errors
from torchfit._base.modes import eval_mode
from torchfit._base.output_format import Task
from torchfit._base.rng import preserved_random_state
from torchfit._base.tree import map_tensors
from torchfit._data import as_batch, open_source, open_validation, split_for_validation, warn_of_rounding
from torchfit._engine import calls as _calls
from torchfit._engine.calls import Callbacks, Verbose
from torchfit._engine.compile import Compiled, Objectives, name_positionals
from torchfit._engine.fit import Validation
from torchfit._engine.passes import Observer, ScoredPass
from torchfit._engine.plan import Plan, Planner
from torchfit._engine.predictions import Predictions
from torchfit._lightning import Lightning, has_lightning_steps
from torchfit._steps.batches import BatchReader
from torchfit._steps.forward import Forward, move_arguments
from torchfit._steps.guards import Guards
from torchfit._steps.predicting import Predicting, Probabilities
from torchfit._summary import count_params, summarize
from torchfit._update import Optimization, WeightAverage
from torchfit._update.binding import parameters_of, reload_state
from torchfit.callbacks import History
from torchfit.callbacks._progress import announce
from torchfit.errors import check_count, checks_keywords
from torchfit.metrics._keras_style import is_keras_style

if TYPE_CHECKING:
    from torchfit.reports import Report
    from torchfit.tuning import LearningRateSearch

FilePath = str | os.PathLike[str]
LossWeight = float | Tensor
_OVERRIDABLE = ("compute_loss", "train_step", "test_step", "predict_step")


class Model:
    """Gives any `nn.Module` Keras's `compile`, `fit`, `evaluate` and `predict`.

    Args:
        module: Your network. It stays your own object, as `model.module`.
        device: Where to run. By default a module that is on an accelerator stays there, and any other moves
            to the machine's accelerator, if it has one that can hold the module's dtypes.
    """

    def __init__(self, module: nn.Module, device: str | int | torch.device | None = None) -> None:
        if any(base.__module__.partition(".")[0] in ("keras", "tf_keras") for base in type(module).__mro__):
            raise TypeError(
                f"`module` is a Keras {type(module).__name__}, which ignores torch's train and eval modes, "
                "so its dropout and normalisation would not train. Write its layers as a torch.nn.Module."
            )
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"`module` must be an instance of torch.nn.Module, such as MLP(), but is {module!r}."
            )
        self.module = module
        self.history: History | None = None
        self.plan = Plan()
        self.stop_training = self.stop_evaluating = self.stop_predicting = False
        self._settings: Compiled | None = None
        self._lightning: Lightning | None = None
        self._reader = BatchReader(module)
        self._columns: dict[Any, Any] = {}
        self._never_finite: set[str] = set()
        self._forget_calls()
        self.to(device)

    def _forget_calls(self) -> None:
        self._scorekeeping: ScoredPass | None = None
        self._on_batch: dict[bool, ScoredPass] = {}
        self._jitted: Callable[..., Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorekeeping": None, "_on_batch": {}, "_jitted": None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.module).__name__}, device='{self.device}')"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module in its present mode, which a `training` parameter is told. Inputs move to it."""
        if self._scorekeeping is None:  # or else this is the user's own step, for which all is in place
            self._place()
        args, kwargs = move_arguments(args, kwargs, self.device) if accelerator() else (args, kwargs)
        if self._reader.takes_mode and len(args) <= self._reader.accepted:
            kwargs = {"training": self.module.training, **kwargs}
        return self.module(*args, **kwargs)

    def to(self, device: str | int | torch.device | None) -> Model:
        """Move the model to `device`."""
        chosen = _weights.choose_device(self.module, device)
        if self._settings is not None:
            self._settings.optimization.check_device(chosen)
        self._is_spread = device is None and len(devices_of(self.module)) > 1
        self._move(chosen)
        has_moved, self.device = chosen != getattr(self, "device", chosen), chosen
        for optimizer in _checkpoint.SubclassState(self).optimizers() if has_moved else ():
            reload_state(optimizer)
        if self._settings is not None:
            self._settings.optimization.follow(chosen)
        self._forget_calls()
        return self

    @checks_keywords
    def compile(
        self,
        *positional: Any,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        learning_rate: float | Mapping[str, float] | None = None,
        lr_schedule: Any = None,
        lr_interval: Literal["step", "epoch"] | None = None,
        loss_weights: LossWeight | Sequence[LossWeight] | Mapping[str, LossWeight] | None = None,
        weighted_metrics: Any = None,
        task: Task | Mapping[str, Task] | None = None,
        precision: Literal["float32", "tensorfloat32", "mixed_bfloat16", "mixed_float16"] = "float32",
        gradient_accumulation_steps: int = 1,
        global_clipnorm: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        run_eagerly: bool = False,
        jit_compile: bool | Literal["auto"] = "auto",
    ) -> None:
        """Choose the loss, metrics and optimizer. It keeps the weights and replaces every earlier setting.

        Args:
            positional: `([optimizer,] loss, metrics)`.
            loss: A Keras name, an object from `torchfit.losses`, a torch loss or a function; a list or dict
                of them for several outputs; None when the module computes its own, as a LightningModule does.
            metrics: Names, objects from `torchfit.metrics` or torchmetrics, and functions.
            optimizer: A Keras name, an object from `torchfit.optimizers`, a torch optimizer, or a function
                from parameters to one. Adam by default.
            learning_rate: A number, or a dict from submodule name to number.
            lr_schedule: "cosine", "onecycle", "linear", a function `(optimizer, total_steps) -> scheduler`,
                or a torch scheduler, which also needs `lr_interval`.
            weighted_metrics: Metrics that see `sample_weight` and `class_weight`.
            task: What the output means, where the loss and the data leave that open: "binary", "multiclass",
                "multilabel", "regression" or "next_token", or a dict of these by output.
            precision: "tensorfloat32" lets an NVIDIA GPU round the inputs of matrix products, and the
                mixed ones run the module under autocast.
            gradient_accumulation_steps: Batches per update. The gradient is that of the joined batch.
            global_clipnorm: A limit on the norm of all gradients; `clipnorm` limits each tensor's norm, and
                `clipvalue` each element.
            use_ema: Keep a moving average of the weights, which replaces them as `fit` ends.
            run_eagerly: Turn every fast path off, which gives the plain loop's weights bit for bit.
            jit_compile: True runs the module through `torch.compile`.
        """
        named = name_positionals(self.module, positional, optimizer=optimizer, loss=loss, metrics=metrics)
        if jit_compile not in ("auto", True, False) or (jit_compile is True and run_eagerly):
            raise ValueError(
                f"`jit_compile` must be 'auto', False, or True without `run_eagerly`, but is {jit_compile!r}."
            )
        objectives = Objectives(named["loss"], loss_weights, named["metrics"], weighted_metrics, task)
        optimize = partial(
            Optimization,
            self.module,
            objectives.loss_modules,
            self.device,
            optimizer=named["optimizer"],
            learning_rate=learning_rate,
            lr_schedule=lr_schedule,
            lr_interval=lr_interval,
            precision=precision,
            gradient_accumulation_steps=gradient_accumulation_steps,
            global_clipnorm=global_clipnorm,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
        )
        lightning = None
        if (
            objectives.own_loss
            and has_lightning_steps(self.module)
            and not self._is_overridden("compute_loss")
        ):
            lightning = Lightning(self, optimize, jit_compile is True)
        optimization = lightning.optimization() if lightning else optimize()
        self._lightning = lightning
        self.plan.readings.begin_anew()
        self._settings = Compiled(objectives, optimization, precision, bool(run_eagerly), jit_compile is True)
        self._forget_calls()
        self._place()

    @checks_keywords
    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbose = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | Literal["balanced"] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
    ) -> History:
        """Train from `initial_epoch` up to `epochs`, and return each epoch's loss and metrics.

        Args:
            x: A DataLoader, a Dataset, any iterable of batches, or arrays with their targets in `y`.
            batch_size: Rows per batch for arrays and Datasets, 32 by default.
            verbose: 0 is silent, 1 draws a bar where it can be redrawn, 2 prints one line per epoch.
            validation_split: The share of rows, taken from the end, to validate on.
            validation_data: `(x, y)`, `(x, y, sample_weight)`, a DataLoader or a Dataset.
            shuffle: For arrays and Datasets. A DataLoader keeps its own order.
            class_weight: A weight by class index, or "balanced". It applies to training alone.
            sample_weight: A weight for each row or time step.
            steps_per_epoch: Batches per epoch. The data carries on from one epoch to the next.
            validation_freq: Validate every so many epochs, or after the listed ones, counted from 1.
        """
        self._compiled()
        check_count("epochs", -1 if epochs is None else epochs, 0)
        check_count("initial_epoch", initial_epoch, 0)
        check_count("steps_per_epoch", steps_per_epoch)
        check_count("validation_steps", validation_steps)
        span = range(initial_epoch, epochs)
        reading: dict[str, Any] = {"shuffle": shuffle, "steps": steps_per_epoch, "columns": self._columns}
        held_out = None
        if validation_split and validation_data is not None:
            raise ValueError("Pass either `validation_split` or `validation_data`, not both.")
        if validation_split:
            source, held_out = split_for_validation(
                x, y, sample_weight, validation_split,
                batch_size=batch_size, validation_batch_size=validation_batch_size, **reading,
            )  # fmt: skip
        else:
            source = open_source(x, y, sample_weight, training=True, batch_size=batch_size, **reading)
        if validation_data is not None:
            rows = batch_size if validation_batch_size is None else validation_batch_size
            held_out = open_validation(validation_data, batch_size=rows, columns=self._columns)
        due = _calls.validation_epochs(validation_freq, span)
        validation = Validation(held_out, validation_steps, due, bool(validation_split)) if held_out else None
        run, history = _calls.prepare_fit(
            self, source, span, steps_per_epoch, class_weight, validation, callbacks, verbose
        )
        with self._precision():
            run.run(verbose)
        return history

    @checks_keywords
    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
    ) -> Any:
        """The loss and metrics over all rows, in the order of `metrics_names`; a bare loss if it is alone.

        The result does not depend on the batch size. No weight or mode changes.
        """
        evaluation, logs = _calls.evaluate(self, x, y, sample_weight, batch_size, steps, callbacks, verbose)
        return logs if return_dict else _calls.listed(evaluation.keeping)

    @checks_keywords
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Any:
        """The raw outputs as NumPy, in data set order and in the output's structure."""
        return _calls.predict(self, self._predicting(), x, batch_size, verbose, steps, callbacks)

    @checks_keywords
    def predict_proba(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> Any:
        """Like `predict`, but probabilities, whether the module gives logits or not."""
        objectives = self._settings.objectives if self._settings else Objectives()
        step = Probabilities(self._predicting(), objectives, self.plan.readings)
        return _calls.predict(self, step, x, batch_size, verbose, steps, callbacks)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | Literal["balanced"] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """One update. It returns this batch's loss and metrics from before it, as `evaluate` would."""
        batch = self._as_batch(x, y, sample_weight, training=True)
        return _calls.train_on_batch(self, batch, class_weight, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """`evaluate` on one batch."""
        return _calls.test_on_batch(self, self._as_batch(x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """`predict` on one batch, in one call of the module."""
        sink = Predictions()
        self._place()
        with eval_mode(self._modules()), self._precision():
            sink.add(self._guarded(self._predicting())(self._as_batch(x)))
        return sink.joined(None)

    @checks_keywords
    def report(
        self,
        x: Any,
        y: Any = None,
        class_names: Sequence[Any] | None = None,
        groups: Any = None,
        by: Any = None,
        confidence: float = 0.95,
        seed: int = 0,
        batch_size: int | None = None,
        output: str | None = None,
    ) -> Report:
        """Every metric with a confidence interval, scores per class and subgroup, and the worst rows.

        Args:
            groups: Marks rows that belong together, which are resampled as one.
            by: Names each row's subgroup.
            output: The output to report on, when there are several.
        """
        from torchfit.reports import report

        return report(
            self, x, y, class_names=class_names, groups=groups, by=by,
            confidence=confidence, seed=seed, batch_size=batch_size, output=output,
        )  # fmt: skip

    @checks_keywords
    def find_learning_rate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        min_rate: float = 1e-6,
        max_rate: float = 10.0,
        steps: int = 100,
        class_weight: Any = None,
        sample_weight: Any = None,
    ) -> LearningRateSearch:
        """Train for `steps` batches at a rising rate, to suggest one. The model stays as it was."""
        from torchfit.tuning import find_learning_rate

        return find_learning_rate(
            self, x, y, batch_size, min_rate, max_rate, steps, class_weight, sample_weight
        )

    @checks_keywords
    def find_batch_size(self, x: Any, y: Any = None, max_batch_size: int | None = None) -> int:
        """The largest power of two that trains within memory. The model stays as it was."""
        from torchfit.tuning import find_batch_size

        return find_batch_size(self, x, y, max_batch_size)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss of one batch. Override it to add a penalty, or to compute the loss yourself."""
        return (self._scorekeeping or self._keeping(False)).task.compiled_loss(x, y, y_pred, sample_weight)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Logs:
        """In your own step, say what the compiled metrics score. Their values are logged for you."""
        self._in_step("compute_metrics").task.record(x, y, y_pred, sample_weight)
        return {}

    def train_step(self, data: Any) -> Mapping[str, Any]:
        """Train on one batch, which is on the device. Numbers in an override's dict are averaged by rows."""
        return self._in_step("train_step").run_default(data)

    def test_step(self, data: Any) -> Mapping[str, Any]:
        """Evaluate one batch, in eval mode and without gradients."""
        return self._in_step("test_step").run_default(data)

    def predict_step(self, data: Any) -> Any:
        """The output for one batch."""
        return Predicting(self._forward(predicting=True), None)(data).output

    @property
    def metrics(self) -> list[Any]:
        """The trackers among the attributes, which your own step updates. Compiled ones are not listed."""
        return [one for one in vars(self).values() if is_keras_style(one)]

    @property
    def metrics_names(self) -> list[str]:
        """The names of the values that `evaluate` returns."""
        return self._settings.objectives.keys if self._settings else []

    @property
    def optimizer(self) -> Any:
        """The torch optimizer, with a `learning_rate` to read and assign."""
        return self._compiled().optimization.optimizer

    @property
    def weight_average(self) -> WeightAverage | None:
        """The moving average that `use_ema` keeps."""
        return self._settings.optimization.average if self._settings else None

    @checks_keywords
    def summary(
        self,
        x: Any = None,
        *,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
        layer_range: Sequence[str] | None = None,
    ) -> None:
        """Print the layers and their parameters, with output shapes from `x` or from the last data seen."""
        self._place()
        forward, batch = self._forward(predicting=True), self._reader.last_shapes
        if x is not None:
            batch = forward.read(as_batch(x, columns=self._columns))
        elif batch is not None:
            batch = batch._replace(x=map_tensors(partial(torch.ones_like, device=self.device), batch.x))
        with preserved_random_state(self.device), eval_mode([self.module]):
            table = summarize(
                self.module, None if batch is None else partial(forward, batch),
                line_length=line_length, positions=positions, expand_nested=expand_nested,
                show_trainable=show_trainable, layer_range=layer_range,
            )  # fmt: skip
        (print_fn or announce)(table)

    def count_params(self) -> int:
        """The number of weights, as `summary` totals them."""
        return count_params(self.module)

    def get_weights(self) -> list[np.ndarray]:
        """Copies of the parameters and buffers, in `state_dict` order and torch's layout."""
        return _weights.get_weights(self.module)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """The inverse of `get_weights`. It sets all of them or none."""
        if self.weight_average is not None:
            self.weight_average.watch()
        _weights.set_weights(self.module, weights)

    def check_finite_weights(self) -> None:
        """Raise `NonFiniteError` if the latest `fit` has made a weight NaN or infinite."""
        raise_late_errors()
        _weights.check_finite(self.module, self._never_finite)

    def save_weights(self, path: FilePath) -> None:
        """Write the module's plain `state_dict`, as safetensors if the name ends so."""
        raise_late_errors()
        _checkpoint.save_weights(self.module, path, self._meaning())

    def load_weights(self, path: FilePath, skip_mismatch: bool = False) -> None:
        """Read a state dict, safetensors, a `save` file or a Lightning checkpoint. No code in it runs."""
        meaning = _checkpoint.load_weights(self.module, path, skip_mismatch)
        if not skip_mismatch:  # or else the first and last layers, which it is about, may be new
            self._columns = meaning.columns or self._columns
            self.plan.readings.load_state_dict(meaning.readings, continues_training=False)

    def save(self, path: FilePath) -> None:
        """Write the weights, the optimizer's state and the history to one file."""
        raise_late_errors()
        optimization = self._settings and self._settings.optimization
        history = self.history.state_dict() if self.history else None
        _checkpoint.save_model(
            path, self.module, optimization, history, _checkpoint.SubclassState(self), self._meaning()
        )

    def load(self, path: FilePath) -> None:
        """Fill this compiled model from a file that `save` wrote."""
        saved, (self._columns, readings) = _checkpoint.load_model(
            path, self.module, self._compiled().optimization, _checkpoint.SubclassState(self)
        )
        self.plan.readings.load_state_dict(readings)
        self.history = None if saved is None else History()
        if self.history is not None and saved is not None:
            self.history.load_state_dict(saved)

    def _meaning(self) -> _checkpoint.Meaning:
        return _checkpoint.Meaning(self._columns, self.plan.readings.state_dict())

    def _compiled(self) -> Compiled:
        if self._settings is None:
            raise RuntimeError(
                "The model has no loss yet. Call `compile` first, as in model.compile(loss='mse')."
            )
        return self._settings

    def _as_batch(self, x: Any, y: Any = None, weight: Any = None, *, training: bool = False) -> Columns:
        batch = as_batch(x, y, weight, self._columns, training)
        # The usual call is spared the look at the module.
        if getattr(batch.x, "dtype", None) is not torch.float32:
            warn_of_rounding(batch, self._forward().dtype)
        return batch

    def _modules(self) -> list[nn.Module]:
        """The module, then the losses and the networks that a subclass holds."""
        losses = self._settings.objectives.loss_modules if self._settings else []
        return list(dict.fromkeys([self.module, *losses, *self._networks().values()]))

    def _networks(self) -> dict[str, nn.Module]:
        return _checkpoint.held_networks(
            vars(self) | dict.fromkeys(["_jitted", "_settings", "_on_batch"]), self.module
        )

    def _optimized(self) -> set[Tensor]:
        """The parameters that some optimizer of this model holds."""
        return {*parameters_of(self.optimizer), *_checkpoint.SubclassState(self).optimized()}

    def _training_modules(self) -> list[nn.Module]:
        """Those that go into train mode. A held network in eval mode stays so, unless it is trained."""
        resting = [one for one in self._networks().values() if not one.training]
        optimized = self._optimized() if resting else set()
        resting = [
            one for one in resting if not any(p.requires_grad and p in optimized for p in one.parameters())
        ]
        return [one for one in self._modules() if one not in resting]

    def _place(self) -> None:
        """Move what is not on the device, such as a head that was replaced since the last call."""
        if accelerator() is not None:
            self._move(self.device)

    def _move(self, device: torch.device) -> None:
        losses = self._settings.objectives.loss_modules if self._settings else []
        for module in self._modules()[self._is_spread :]:
            is_loss = module in losses or type(module).__module__ == "torch.nn.modules.loss"
            place(module, device, may_round=is_loss)
        for weight in vars(self).values():
            if isinstance(weight, nn.Parameter) and weight.device != device:
                place(nn.ParameterList([weight]), device)

    def _precision(self) -> AbstractContextManager[None]:
        return (
            tensorfloat32 if self._settings and self._settings.precision == "tensorfloat32" else nullcontext()
        )

    def _guards(self) -> Guards:
        return Guards(self._modules(), is_jitted=bool(self._settings and self._settings.jit_compile))

    def _guarded(self, step: Step) -> Step:
        return step if is_host(self.device) else partial(self._guards().run, step)

    def _is_overridden(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Model, name)

    def _override(self, name: str) -> Any:
        """What stands in for a default method: the subclass's own, else a LightningModule's step."""
        if self._is_overridden(name):
            return getattr(self, name)
        return self._lightning.step_for(name) if self._lightning else None

    def _planner(self, call: str) -> Planner:
        return Planner(self.plan, call, bool(self._settings and self._settings.run_eagerly))

    def _forward(self, **reading: bool) -> Forward:
        settings = self._settings
        if settings and settings.jit_compile and self._jitted is None:
            self._jitted = torch.compile(self.module)
        if settings and settings.objectives.needs_target and not reading.get("predicting"):
            reading["needs_target"] = not any(
                map(self._override, ("compute_loss", "train_step", "test_step"))
            )
        # The user's own code gets the inputs in the module's dtype, as other networks of theirs may need.
        reading["keeps_precision"] = not any(map(self._override, _OVERRIDABLE))
        precision = settings.precision if settings else "float32"
        return Forward(
            self.module, self._reader, self.device, call=self._jitted, precision=precision, **reading
        )

    def _predicting(self) -> Predicting:
        return Predicting(self._forward(predicting=True), self._override("predict_step"))

    def _keeping(self, training: bool) -> ScoredPass:
        """The step of `train_on_batch` or `test_on_batch`, which settles its outputs once for all calls."""
        self._place()
        if training not in self._on_batch:
            self._on_batch[training] = ScoredPass(self, Planner(Plan(), "", True), None, training=training)
        return self._on_batch[training]

    def _in_step(self, method: str) -> Any:
        if self._scorekeeping is None or self._scorekeeping.custom is None:
            raise RuntimeError(
                f"`{method}` is for overrides to call. Use `train_on_batch` or `test_on_batch`."
            )
        return self._scorekeeping.custom

    def _observe(self, x: Any, y: Any, observer: Observer, batch_size: int | None = None) -> Logs:
        _, logs = _calls.evaluate(self, x, y, None, batch_size, None, None, 0, observer)
        return logs
