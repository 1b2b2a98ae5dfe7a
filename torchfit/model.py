"""The public face of torchfit. It checks arguments and delegates."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import torch
from torch import Tensor, nn

from torchfit import _calls, _checkpoint
from torchfit._base import weights as _weights
from torchfit._base.contracts import Columns, Logs, Phase
from torchfit._base.devices import accelerator, devices_of
from torchfit._base.late_checks import raise_late_errors
from torchfit._base.modes import eval_mode
from torchfit._base.output_format import Task
from torchfit._base.shards import together_if_sharded
from torchfit._base.tree import map_tensors
from torchfit._base.undo import preserved, saved_random_state
from torchfit._calls import Callbacks, Verbose
from torchfit._data import Collate, as_batch, collated, open_source, open_validation, split_for_validation
from torchfit._engine.objectives import Objectives, name_positionals
from torchfit._engine.plan import Plan
from torchfit._engine.setup import Compiled, ModelState, Overrides, Setup
from torchfit._engine.training_run import FitRequest, Validation
from torchfit._export import export
from torchfit._lightning import Lightning, has_lightning_steps
from torchfit._plugins import check_compiled, device_for, follow_sharding
from torchfit._steps.batches import BatchReader
from torchfit._steps.custom import CustomStep
from torchfit._steps.forward import move_arguments
from torchfit._steps.predicting import Predicting, Probabilities
from torchfit._summary import count_params, summarize
from torchfit._update import Optimization, WeightAverage, reload_state
from torchfit.callbacks import History
from torchfit.callbacks._progress import announce
from torchfit.errors import check_count, checks_keywords
from torchfit.metrics._keras_style import is_keras_style
from torchfit.optimizers.schedules import LearningRateSchedule

if TYPE_CHECKING:
    from torchfit.reports import Report
    from torchfit.tuning import LearningRateSearch

FilePath = str | os.PathLike[str]
LossWeight = float | Tensor


class _StopFlag:
    """Keras's `model.stop_training` and its kin. They are kept where the engine can read them."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase

    def __get__(self, model: Model | None, owner: type | None = None) -> bool:
        return model is not None and model._model_state.should_stop[self.phase]

    def __set__(self, model: Model, value: bool) -> None:
        model._model_state.should_stop[self.phase] = value


class Model:
    """Gives any `nn.Module` Keras's `compile`, `fit`, `evaluate` and `predict`.

    Args:
        module: Your network. It stays your own object, as `model.module`.
        device: Where to run. By default a module that is on an accelerator stays there, and any other moves
            to the machine's accelerator, if it has one that can hold the module's dtypes.
        shard: Divide the weights and the optimizer's state among the processes, with FSDP2. It changes the
            module in place, so build any optimizer of your own afterwards. With one process it does nothing.
    """

    stop_training = _StopFlag("train")
    stop_evaluating = _StopFlag("test")
    stop_predicting = _StopFlag("predict")

    def __init__(
        self, module: nn.Module, device: str | int | torch.device | None = None, *, shard: bool = False
    ) -> None:
        if any(base.__module__.partition(".")[0] in ("keras", "tf_keras") for base in type(module).__mro__):
            raise TypeError(
                f"`module` is a Keras {type(module).__name__}, which ignores torch's train and eval modes, "
                "so its dropout and normalisation would not train. Convert it: torchfit.from_keras(model)."
            )
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"`module` must be an instance of torch.nn.Module, such as MLP(), but is {module!r}."
            )
        self.module = module
        self.history: History | None = None
        self.plan = Plan()
        self._model_state = ModelState(BatchReader(module))
        follow_sharding(module, device, shard=shard)
        self.to(device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.module).__name__}, device='{self.device}')"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module in its present mode, which a `training` parameter is told. Inputs move to it."""
        reader = self._model_state.reader
        if accelerator() is not None:
            if self._model_state.running is None:  # or else the user's own step calls, and all is in place
                setup_of(self).move()
            args, kwargs = move_arguments(args, kwargs, self.device)
        if reader.takes_mode and len(args) <= reader.accepted:
            kwargs = {"training": self.module.training, **kwargs}
        return self.module(*args, **kwargs)

    def to(self, device: str | int | torch.device | None) -> Model:
        """Move the model to `device`."""
        state, chosen = self._model_state, device_for(self.module, device)
        if state.compiled is not None:
            state.compiled.optimization.check_device(chosen)
        state.is_spread = device is None and len(devices_of(self.module)) > 1
        self.device: torch.device = getattr(self, "device", chosen)
        setup = setup_of(self)._replace(device=chosen)
        setup.move()
        if chosen != self.device:
            self.device = chosen
            for optimizer in setup.subclass_state().optimizers():
                reload_state(optimizer)
        if state.compiled is not None:
            state.compiled.optimization.follow(chosen)
        state.running, state.cache = None, {}
        return self

    @checks_keywords
    def compile(
        self,
        *positional: Any,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        learning_rate: float | Mapping[str, float] | LearningRateSchedule | None = None,
        lr_schedule: Any = None,
        lr_interval: Literal["step", "epoch"] | None = None,
        warmup: float = 0,
        loss_weights: LossWeight | Sequence[LossWeight] | Mapping[str, LossWeight] | None = None,
        penalty: Callable[..., Tensor] | None = None,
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
            learning_rate: A number, a dict from submodule name to number, or one of `optimizers.schedules`.
            lr_schedule: "cosine", "onecycle", "linear", a function `(optimizer, total_steps) -> scheduler`,
                or a torch scheduler, which also needs `lr_interval`.
            warmup: The rate first rises for so many updates, or for this share of the `fit`'s.
            penalty: A function from the module to a scalar, which is added to the loss, also in evaluation.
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
        objectives = Objectives(
            named["loss"], loss_weights, named["metrics"], weighted_metrics, task, penalty
        )
        optimize = partial(
            Optimization,
            self.module,
            objectives.loss_modules,
            self.device,
            optimizer=named["optimizer"],
            learning_rate=learning_rate,
            lr_schedule=lr_schedule,
            lr_interval=lr_interval,
            warmup=warmup,
            precision=precision,
            gradient_accumulation_steps=gradient_accumulation_steps,
            global_clipnorm=global_clipnorm,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
        )
        state, lightning = self._model_state, None
        if objectives.own_loss and has_lightning_steps(self.module) and not _override(self, "compute_loss"):
            if penalty is not None:
                raise ValueError("A LightningModule's own steps make its loss. Add the `penalty` there.")
            lightning = Lightning(self.module, state, optimize, jit_compile is True)
        optimization = lightning.optimization() if lightning else optimize()
        compiled = Compiled(objectives, optimization, precision, bool(run_eagerly), jit_compile is True)
        check_compiled(setup_of(self)._replace(settings=compiled))
        state.compiled, state.module_hooks, state.running, state.cache = compiled, lightning, None, {}
        self.plan.readings.begin_anew()
        setup_of(self).place()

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
        *,
        collate_fn: Collate | None = None,
        validation_collate_fn: Collate | None = None,
    ) -> History:
        """Train from `initial_epoch` up to `epochs`, and return each epoch's loss and metrics.

        Args:
            x: A DataLoader, a Dataset, any iterable of batches, or arrays with their targets in `y`.
            batch_size: Rows per batch for arrays and Datasets, 32 by default.
            verbose: 0 is silent, 1 draws a bar where it can be redrawn, 2 prints one line per epoch.
            validation_split: The share of rows, taken from the end, to validate on.
            validation_data: `(x, y)`, `(x, y, sample_weight)`, a DataLoader or a Dataset. A dict of these
                by name logs `val_<name>_loss` and so on.
            shuffle: For arrays and Datasets. A DataLoader keeps its own order.
            class_weight: A weight by class index, or "balanced". It applies to training alone.
            sample_weight: A weight for each row or time step.
            steps_per_epoch: Batches per epoch. The data runs on across epochs, and starts again as it ends.
            validation_freq: Validate every so many epochs, or after the listed ones, counted from 1.
            collate_fn: Joins a list of a Dataset's samples into a batch, as in a DataLoader.
            validation_collate_fn: The same for validation. By default `collate_fn`, unless that is random.
        """
        setup = setup_of(self)
        setup.state.require_compiled()
        check_count("epochs", -1 if epochs is None else epochs, 0)
        check_count("initial_epoch", initial_epoch, 0)
        check_count("steps_per_epoch", steps_per_epoch)
        check_count("validation_steps", validation_steps)
        span, columns = range(initial_epoch, epochs), setup.state.columns
        reading: dict[str, Any] = {"shuffle": shuffle, "steps": steps_per_epoch, "columns": columns}
        reading["collate_fn"], held_out = collate_fn, {}
        if validation_split and validation_data is not None:
            raise ValueError("Pass either `validation_split` or `validation_data`, not both.")
        if validation_split:
            source, held_out["val_"] = split_for_validation(
                x, y, sample_weight, validation_split,
                batch_size=batch_size, validation_batch_size=validation_batch_size,
                validation_collate_fn=validation_collate_fn, **reading,
            )  # fmt: skip
        else:
            source = open_source(x, y, sample_weight, training=True, batch_size=batch_size, **reading)
        if validation_data is not None:
            rows = batch_size if validation_batch_size is None else validation_batch_size
            held_out = open_validation(
                validation_data,
                batch_size=rows,
                columns=columns,
                collate_fn=validation_collate_fn,
                training_collate_fn=collate_fn,
            )
        due = _calls.validation_epochs(validation_freq, span)
        validation = Validation(held_out, validation_steps, due, bool(validation_split)) if held_out else None
        request = FitRequest(source, span, steps_per_epoch, class_weight, validation)
        fit, history = _calls.prepare_fit(setup, request, callbacks, verbose, self.history)
        self.history = history
        with setup.precision():
            fit.train(verbose)
        return history

    @overload
    def evaluate(
        self,
        x: Any,
        y: Any = ...,
        batch_size: int | None = ...,
        verbose: Verbose = ...,
        sample_weight: Any = ...,
        steps: int | None = ...,
        callbacks: Callbacks = ...,
        *,
        return_dict: Literal[True],
        collate_fn: Collate | None = ...,
    ) -> Logs: ...

    # The result is a float if only the loss is compiled, and else a list. Its type cannot tell which.
    @overload
    def evaluate(
        self,
        x: Any,
        y: Any = ...,
        batch_size: int | None = ...,
        verbose: Verbose = ...,
        sample_weight: Any = ...,
        steps: int | None = ...,
        callbacks: Callbacks = ...,
        return_dict: bool = ...,
        *,
        collate_fn: Collate | None = ...,
    ) -> list[Any] | Any: ...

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
        *,
        collate_fn: Collate | None = None,
    ) -> Any:
        """The loss and metrics over all rows, in the order of `metrics_names`; a bare loss if it is alone.

        The result does not depend on the batch size. No weight or mode changes.
        """
        x, batch_size = collated(x, collate_fn, batch_size)
        data = Columns(x, y, sample_weight)
        scored, logs = _calls.evaluate(setup_of(self), data, batch_size, steps, callbacks, verbose)
        return logs if return_dict else _calls.listed(scored)

    @checks_keywords
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        collate_fn: Collate | None = None,
        dropout: bool = False,
    ) -> Any:
        """The raw outputs as NumPy, in data set order and in the output's structure.

        With `dropout=True` each call draws new dropout masks, while BatchNorm stays in eval mode.
        """
        setup, (x, batch_size) = setup_of(self), collated(x, collate_fn, batch_size)
        return _calls.predict(setup, setup.predicting(), x, batch_size, verbose, steps, callbacks, dropout)

    @checks_keywords
    def predict_proba(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        collate_fn: Collate | None = None,
        dropout: bool = False,
    ) -> Any:
        """Like `predict`, but probabilities, whether the module gives logits or not."""
        setup, (x, batch_size) = setup_of(self), collated(x, collate_fn, batch_size)
        objectives = setup.settings.objectives if setup.settings else Objectives()
        step = Probabilities(setup.predicting(), objectives, self.plan.readings)
        return _calls.predict(setup, step, x, batch_size, verbose, steps, callbacks, dropout)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | Literal["balanced"] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """One update. It returns this batch's loss and metrics from before it, as `evaluate` would."""
        return _calls.train_on_batch(setup_of(self), Columns(x, y, sample_weight), class_weight, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """`evaluate` on one batch."""
        return _calls.test_on_batch(setup_of(self), Columns(x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """`predict` on one batch, in one call of the module."""
        return _calls.predict_on_batch(setup_of(self), x)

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
        *,
        collate_fn: Collate | None = None,
    ) -> Report:
        """Every metric with a confidence interval, scores per class and subgroup, and the worst rows.

        Args:
            groups: Marks rows that belong together, which are resampled as one.
            by: Names each row's subgroup.
            output: The output to report on, when there are several.
        """
        from torchfit.reports import report

        x, batch_size = collated(x, collate_fn, batch_size)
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
        *,
        collate_fn: Collate | None = None,
    ) -> LearningRateSearch:
        """Train for `steps` batches at a rising rate, to suggest one. The model stays as it was."""
        from torchfit.tuning import find_learning_rate

        x, batch_size = collated(x, collate_fn, batch_size, shuffle=True)
        return find_learning_rate(
            self, x, y, batch_size, min_rate, max_rate, steps, class_weight, sample_weight
        )

    @checks_keywords
    def find_batch_size(
        self, x: Any, y: Any = None, max_batch_size: int | None = None, *, collate_fn: Collate | None = None
    ) -> int:
        """The largest power of two that trains within memory. The model stays as it was."""
        from torchfit.tuning import find_batch_size

        return find_batch_size(self, collated(x, collate_fn, None)[0], y, max_batch_size)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss of one batch. Override it to compute the loss yourself."""
        running = self._model_state.running or _calls.on_batch_pass(setup_of(self), "test")[0]
        return running.task.compiled_loss(x, y, y_pred, sample_weight)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Logs:
        """In your own step, say what the compiled metrics score. Their values are logged for you."""
        _custom_step(self, "compute_metrics").task.record(x, y, y_pred, sample_weight)
        return {}

    def train_step(self, data: Any) -> Mapping[str, Any]:
        """Train on one batch, which is on the device. Numbers in an override's dict are averaged by rows."""
        return _custom_step(self, "train_step").run_default(data)

    def test_step(self, data: Any) -> Mapping[str, Any]:
        """Evaluate one batch, in eval mode and without gradients."""
        return _custom_step(self, "test_step").run_default(data)

    def predict_step(self, data: Any) -> Any:
        """The output for one batch."""
        return Predicting(setup_of(self).forward(predicting=True), None)(data).output

    @property
    def metrics(self) -> list[Any]:
        """The trackers among the attributes, which your own step updates. Compiled ones are not listed."""
        return [one for one in vars(self).values() if is_keras_style(one)]

    @property
    def metrics_names(self) -> list[str]:
        """The names of the values that `evaluate` returns."""
        compiled = self._model_state.compiled
        return compiled.objectives.keys if compiled else []

    @property
    def optimizer(self) -> Any:
        """The torch optimizer, with a `learning_rate` to read and assign."""
        return self._model_state.require_compiled().optimization.optimizer

    @property
    def weight_average(self) -> WeightAverage | None:
        """The moving average that `use_ema` keeps."""
        compiled = self._model_state.compiled
        return compiled.optimization.average if compiled else None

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
        setup = setup_of(self)
        setup.place()
        forward, batch = setup.forward(predicting=True), setup.state.reader.last_shapes
        if x is not None:
            batch = forward.read(as_batch(x, columns=setup.state.columns))
        elif batch is not None:
            batch = batch._replace(x=map_tensors(partial(torch.ones_like, device=self.device), batch.x))
        together = together_if_sharded(self.module, "summary")
        with together, preserved(saved_random_state(self.device)), eval_mode([self.module]):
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

    def all_modules(self) -> list[nn.Module]:
        """The module, then the losses that are modules, and the networks that a subclass holds."""
        return setup_of(self).modules()

    def check_finite_weights(self) -> None:
        """Raise `NonFiniteError` if the latest `fit` has made a weight NaN or infinite."""
        setup_of(self).check_finite_weights()

    def save_weights(self, path: FilePath, *, trainable_only: bool = False) -> None:
        """Write the module's plain `state_dict`, as safetensors if the name ends so.

        `trainable_only` leaves out the frozen weights that training has not changed. Loading checks them.
        """
        raise_late_errors()
        _checkpoint.save_weights(self.module, path, setup_of(self).meaning(), trainable_only)

    def load_weights(self, path: FilePath, skip_mismatch: bool = False) -> None:
        """Read a state dict, safetensors, a `save` file, a Lightning checkpoint or a peft adapter, safely."""
        meaning = _checkpoint.load_weights(self.module, path, skip_mismatch)
        # The meaning is about the first and last layers, which may be among the skipped ones.
        if not skip_mismatch:
            self._model_state.columns = meaning.columns or self._model_state.columns
            self.plan.readings.load_state_dict(meaning.readings, continues_training=False)

    def save(self, path: FilePath, *, trainable_only: bool = False) -> None:
        """Write the weights, the optimizer's state and the history to one file. See `save_weights`."""
        raise_late_errors()
        setup = setup_of(self)
        optimization = setup.settings and setup.settings.optimization
        history = self.history.state_dict() if self.history else None
        _checkpoint.save_model(
            path, self.module, optimization, history, setup.subclass_state(), setup.meaning(), trainable_only
        )

    def export(self, path: FilePath, x: Any = None) -> None:
        """Write an .onnx or .pt2 file for any batch size, once it has been shown to agree with `predict`.

        Args:
            x: An example of the input, in any form that `predict` takes. By default, the last data seen.
        """
        setup = setup_of(self)
        setup.place()
        export(setup, path, _calls.example_of(setup, x))

    def load(self, path: FilePath) -> None:
        """Fill this compiled model from a file that `save` wrote."""
        setup = setup_of(self)
        saved, meaning = _checkpoint.load_model(
            path, self.module, setup.compiled.optimization, setup.subclass_state()
        )
        setup.state.columns, self.history = meaning.columns, None
        self.plan.readings.load_state_dict(meaning.readings)
        if saved is not None:
            self.history = History()
            self.history.load_state_dict(saved)


def setup_of(model: Model) -> Setup:
    """The description of a call that starts now. It is how the engine and the tools reach a model."""
    state = model._model_state
    methods = [_override(model, name) for name in Overrides._fields]
    if hooks := state.module_hooks:
        methods = [own or hooks.step_for(name) for name, own in zip(Overrides._fields, methods, strict=True)]
    return Setup(
        model.module,
        model.device,
        state.compiled,
        Overrides(*methods),
        vars(model),
        lambda callback: callback.set_model(model),
        model.plan,
        state,
    )


def _override(model: Model, name: str) -> Any:
    method = getattr(model, name)
    return None if getattr(method, "__func__", None) is getattr(Model, name) else method


def _custom_step(model: Model, method: str) -> CustomStep:
    running = model._model_state.running
    if running is None or running.custom is None:
        raise RuntimeError(f"`{method}` is for overrides to call. Use `train_on_batch` or `test_on_batch`.")
    return running.custom
