"""What stands behind a model's calls: each gathers its data, callbacks and planner, and runs the engine."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Any, Literal

import torch

from torchfit._base.contracts import Columns, Logs, Observer
from torchfit._base.modes import eval_mode, train_mode
from torchfit._base.replicas import replicas
from torchfit._base.rng import apart_from_training
from torchfit._base.shards import together_if_sharded
from torchfit._base.turns import Turn
from torchfit._base.undo import preserved, saved_random_state
from torchfit._base.weights import non_finite_weights
from torchfit._checkpoint import note_base
from torchfit._data import (
    DEFAULT_BATCH_SIZE,
    Cursor,
    as_batch,
    open_source,
    warn_of_rounding,
    without_resampling,
)
from torchfit._engine.fit import Fit
from torchfit._engine.inference import Evaluation, Prediction
from torchfit._engine.planner import Planner
from torchfit._engine.predictions import Predictions
from torchfit._engine.preflight import check_frozen_as_in_torch
from torchfit._engine.scored_pass import ScoredPass
from torchfit._engine.setup import Setup
from torchfit._engine.training_run import FitRequest, TrainingRun
from torchfit._plugins import planner_for
from torchfit._steps.batches import Batch
from torchfit._steps.predicting import Predicting
from torchfit.callbacks import Callback, History, ProgbarLogger
from torchfit.callbacks._dispatch import Dispatch, as_callbacks
from torchfit.errors import check_count

Verbose = Literal["auto", 0, 1, 2] | bool
Callbacks = Sequence[Callback] | Callback | None


def _dispatch(setup: Setup, call: str, callbacks: Callbacks, verbose: Verbose, *ours: Callback) -> Dispatch:
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"`verbose` must be 'auto', 0, 1 or 2, but is {verbose!r}.")
    every = [*as_callbacks(callbacks), *ours]
    if setup.state.module_hooks:
        every.insert(0, setup.state.module_hooks.callback_for(call))
    if verbose != 0 and not any(isinstance(one, ProgbarLogger) for one in every):
        every.append(ProgbarLogger())
    return Dispatch(every, setup.introduce)


def validation_epochs(frequency: int | Collection[int], epochs: range) -> frozenset[int]:
    if isinstance(frequency, Collection):
        for epoch in frequency:
            check_count("validation_freq", epoch)
        return frozenset(epoch - 1 for epoch in frequency if epoch - 1 in epochs)
    check_count("validation_freq", frequency)
    return frozenset(epoch for epoch in epochs if (epoch + 1) % frequency == 0)


def prepare_fit(
    setup: Setup, request: FitRequest, callbacks: Callbacks, verbose: Verbose, previous: History | None
) -> tuple[Fit, History]:
    check_frozen_as_in_torch(setup)
    history = History()
    dispatch = _dispatch(setup, "fit", callbacks, verbose, history)
    setup.place()
    if hooks := setup.state.module_hooks:
        if request.validation and list(request.validation.sources) != ["val_"]:
            raise ValueError("A LightningModule names its own logs, so it takes one validation set.")
        batches = request.steps or request.source.num_batches
        hooks.prepare_fit(request.epochs, batches, request.validation is not None, request.class_weight)
        setup = setup._replace(settings=setup.state.compiled)  # the optimizer may have been built anew
    setup.state.never_finite = non_finite_weights(setup.module)
    return Fit(TrainingRun(planner_for(setup, "fit"), request, dispatch), previous), history


def evaluate(
    setup: Setup,
    data: Columns,
    batch_size: int | None,
    steps: int | None = None,
    callbacks: Callbacks = None,
    verbose: Verbose = 0,
    observer: Observer | None = None,
) -> tuple[ScoredPass, Logs]:
    setup.state.require_compiled()
    setup.place()
    dispatch, params = _dispatch(setup, "evaluate", callbacks, verbose), {"verbose": verbose, "epochs": 1}
    source = open_source(
        *data, training=False, batch_size=batch_size, steps=steps, columns=setup.state.columns
    )
    evaluation = Evaluation(planner_for(setup, "evaluate"), source, steps, dispatch, observer)
    with Turn.at(setup.modules()), setup.precision(), dispatch.attached(params):
        logs = evaluation.run(params)
        if hooks := setup.state.module_hooks:
            logs |= hooks.evaluated
            evaluation.scored.tracker.values |= hooks.evaluated
    return evaluation.scored, logs


def predict(
    setup: Setup,
    step: Predicting,
    x: Any,
    batch_size: int | None,
    verbose: Verbose,
    steps: int | None,
    callbacks: Callbacks,
    dropout: bool = False,
) -> Any:
    check_count("batch_size", batch_size)
    setup.place()
    dispatch, params = _dispatch(setup, "predict", callbacks, verbose), {"verbose": verbose, "epochs": 1}
    if setup.state.reader.lists_images(x):
        size, batch_size = batch_size or DEFAULT_BATCH_SIZE, None
        x = [(x[start : start + size],) for start in range(0, len(x), size)]
    x = without_resampling(x)
    source = open_source(x, training=False, batch_size=batch_size, steps=steps, columns=setup.state.columns)
    with Turn.at(setup.modules()), setup.precision(), dispatch.attached(params):
        return Prediction(planner_for(setup, "predict"), source, steps, dispatch).run(
            step, params, dropout=dropout
        )


def example_of(setup: Setup, x: Any) -> Batch | None:
    """A few rows of `x` as the module would get them, or else of the last data seen."""
    if x is None:
        return setup.state.reader.last_rows
    with preserved(saved_random_state(setup.device)):
        source = open_source(x, training=False, columns=setup.state.columns)
        with closing(Cursor(source, setup.device, carry_on=False).epoch()) as batches:
            return setup.forward(predicting=True).read(next(batches))


def on_batch_pass(setup: Setup, stage: Literal["train", "test"]) -> tuple[ScoredPass, Planner]:
    """The pass of `train_on_batch` or `test_on_batch`. It is kept, so that it reads its outputs only once."""
    setup.place()
    if stage not in setup.state.cache:
        planner = planner_for(setup, "")
        setup.state.cache[stage] = ScoredPass(setup, stage), planner
        if stage == "train":
            planner.spread.copy_weights(setup.modules())
            note_base(setup.module)
    return setup.state.cache[stage]


def train_on_batch(setup: Setup, data: Columns, class_weight: Any, return_dict: bool) -> Any:
    batch = _read_batch(setup, data, training=True)
    optimization, (scored, planner) = setup.compiled.optimization, on_batch_pass(setup, "train")
    scored.weigh_classes(class_weight, lambda: iter([scored.target_of(batch)]))
    updating = optimization.updater(
        steps_per_epoch=None,
        epochs=None,
        fuse=planner.fused_update,
        updater_class=planner.spread.updater_class(is_divided=False),
        held=setup.subclass_state().parts.values() if scored.custom else (),
    )
    together = replicas().together("train_on_batch")
    with together, Turn.at(setup.modules()), updating as updater, train_mode(setup.training_modules()):
        optimization.check_unfrozen(setup.optimized)
        scored.train_with(updater)
        return _score_batch(scored, batch, return_dict)


def test_on_batch(setup: Setup, data: Columns, return_dict: bool) -> Any:
    batch = _read_batch(setup, data)
    together = together_if_sharded(setup.module, "test_on_batch")
    with together, eval_mode(setup.modules()), apart_from_training(setup.device):
        return _score_batch(on_batch_pass(setup, "test")[0], batch, return_dict)


def predict_on_batch(setup: Setup, x: Any) -> Any:
    sink = Predictions()
    setup.place()
    with together_if_sharded(setup.module, "predict_on_batch"), eval_mode(setup.modules()), setup.precision():
        sink.add(setup.guards().around(setup.predicting())(_read_batch(setup, Columns(x))))
    return sink.joined(None)


def _read_batch(setup: Setup, data: Columns, *, training: bool = False) -> Columns:
    batch = as_batch(*data, setup.state.columns, training)
    if getattr(batch.x, "dtype", None) is not torch.float32:  # the usual call need not look at the module
        warn_of_rounding(batch, setup.forward().dtype)
    return batch


def _score_batch(scored: ScoredPass, batch: Columns, return_dict: bool) -> Any:
    scored.tracker.reset()
    with scored.active(), scored.setup.precision():
        scored.tracker.add(scored.step()(batch))
    logs = scored.tracker.result()
    return logs if return_dict else listed(scored)


def listed(scored: ScoredPass) -> Any:
    """The values of `metrics_names`, or all values if there are none of those. A lone one is bare."""
    values, keys = scored.tracker.values, scored.objectives.keys
    if 0 < len(scored.scoring.outputs) < len(scored.objectives.criteria):  # eval mode has left an output out
        values = dict.fromkeys(keys, math.nan) | values
    # A LightningModule logs its loss under the name of the stage.
    found = ([one for one in (key, f"test_{key}", f"val_{key}") if one in values] for key in keys)
    named = [values[names[0]] for names in found if names] if values.keys() & keys else list(values.values())
    return named[0] if len(named) == 1 else named
