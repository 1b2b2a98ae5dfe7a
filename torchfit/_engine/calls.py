"""What stands behind a model's calls: each gathers its source, callbacks and pass, and runs them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torchfit._base.contracts import Logs
from torchfit._base.modes import eval_mode, train_mode
from torchfit._base.rng import apart_from_training
from torchfit._base.turns import Turn
from torchfit._base.weights import non_finite_weights
from torchfit._checkpoint import SubclassState
from torchfit._data import Source, open_source
from torchfit._data.inputs import DEFAULT_BATCH_SIZE
from torchfit._data.samplers import without_resampling
from torchfit._engine.fit import Fit, Validation
from torchfit._engine.passes import Evaluation, Observer, Prediction, ScoredPass
from torchfit._engine.preflight import check_frozen_as_in_torch
from torchfit._steps.predicting import Predicting
from torchfit.callbacks import Callback, History, ProgbarLogger
from torchfit.callbacks._dispatch import Dispatch, as_callbacks
from torchfit.errors import check_count

if TYPE_CHECKING:
    from torchfit.model import Model

Verbose = Literal["auto", 0, 1, 2] | bool
Callbacks = Sequence[Callback] | Callback | None


def _dispatch(model: Model, call: str, callbacks: Callbacks, verbose: Verbose, *ours: Callback) -> Dispatch:
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"`verbose` must be 'auto', 0, 1 or 2, but is {verbose!r}.")
    given = as_callbacks(callbacks)
    hooks = [model._lightning.hooks(call)] if model._lightning else []
    needs_progress = verbose != 0 and not any(isinstance(one, ProgbarLogger) for one in given)
    return Dispatch([*hooks, *given, *ours, *([ProgbarLogger()] if needs_progress else [])])


def validation_epochs(frequency: int | Collection[int], epochs: range) -> frozenset[int]:
    if isinstance(frequency, Collection):
        for epoch in frequency:
            check_count("validation_freq", epoch)
        return frozenset(epoch - 1 for epoch in frequency if epoch - 1 in epochs)
    check_count("validation_freq", frequency)
    return frozenset(epoch for epoch in epochs if (epoch + 1) % frequency == 0)


def prepare_fit(
    model: Model,
    source: Source,
    epochs: range,
    steps: int | None,
    class_weight: Any,
    validation: Validation | None,
    callbacks: Callbacks,
    verbose: Verbose,
) -> tuple[Fit, History]:
    check_frozen_as_in_torch(model)
    history = History()
    dispatch = _dispatch(model, "fit", callbacks, verbose, history)
    model._place()
    if model._lightning:
        model._lightning.prepare_fit(
            epochs, steps or source.num_batches, validation is not None, class_weight
        )
    model._never_finite = non_finite_weights(model.module)
    run = Fit(model, source, epochs, steps, class_weight, validation, dispatch)
    model.history = history
    return run, history


def evaluate(
    model: Model,
    x: Any,
    y: Any,
    sample_weight: Any,
    batch_size: int | None,
    steps: int | None,
    callbacks: Callbacks,
    verbose: Verbose,
    observer: Observer | None = None,
) -> tuple[Evaluation, Logs]:
    model._compiled()
    model._place()
    dispatch, params = _dispatch(model, "evaluate", callbacks, verbose), {"verbose": verbose, "epochs": 1}
    source = open_source(
        x, y, sample_weight, training=False, batch_size=batch_size, steps=steps, columns=model._columns
    )
    evaluation = Evaluation(model, "evaluate", source, steps, dispatch, observer)
    with Turn.at(model._modules()), model._precision(), dispatch.attached(model, params):
        logs = evaluation.run(params)
        if model._lightning:
            logs |= model._lightning.evaluated
            evaluation.keeping.tracker.values |= model._lightning.evaluated
    return evaluation, logs


def predict(
    model: Model,
    step: Predicting,
    x: Any,
    batch_size: int | None,
    verbose: Verbose,
    steps: int | None,
    callbacks: Callbacks,
) -> Any:
    check_count("batch_size", batch_size)
    model._place()
    dispatch, params = _dispatch(model, "predict", callbacks, verbose), {"verbose": verbose, "epochs": 1}
    if model._reader.lists_images(x):
        size, batch_size = batch_size or DEFAULT_BATCH_SIZE, None
        x = [(x[start : start + size],) for start in range(0, len(x), size)]
    x = without_resampling(x)
    source = open_source(x, training=False, batch_size=batch_size, steps=steps, columns=model._columns)
    with Turn.at(model._modules()), model._precision(), dispatch.attached(model, params):
        return Prediction(model, "predict", source, steps, dispatch).run(step, params)


def train_on_batch(model: Model, batch: Any, class_weight: Any, return_dict: bool) -> Any:
    settings, keeping = model._compiled(), model._keeping(True)
    keeping.weigh_classes(class_weight, lambda: iter([keeping.target_of(batch)]))
    held = SubclassState(model).parts.values() if keeping.custom else ()
    updating = settings.optimization.updater(
        steps_per_epoch=None, epochs=None, fused=not settings.run_eagerly, held=held
    )
    with Turn.at(model._modules()), updating as updater, train_mode(model._training_modules()):
        settings.optimization.check_unfrozen(model._optimized)
        keeping.train_with(updater)
        return _score_batch(keeping, batch, return_dict)


def test_on_batch(model: Model, batch: Any, return_dict: bool) -> Any:
    with eval_mode(model._modules()), apart_from_training(model.device):
        return _score_batch(model._keeping(False), batch, return_dict)


def _score_batch(keeping: ScoredPass, batch: Any, return_dict: bool) -> Any:
    keeping.tracker.reset()
    with keeping.active(), keeping.model._precision():
        keeping.tracker.add(keeping.step(batch))
    logs = keeping.tracker.result()
    return logs if return_dict else listed(keeping)


def listed(keeping: ScoredPass) -> Any:
    """The values of `metrics_names`, or all values if there are none of those. A lone one is bare."""
    values, keys = keeping.tracker.values, keeping.objectives.keys
    if (
        0 < len(keeping.scoring.outputs) < len(keeping.objectives.criteria)
    ):  # eval mode has left an output out
        values = dict.fromkeys(keys, math.nan) | values
    # A LightningModule logs its loss under the name of the stage.
    found = ([one for one in (key, f"test_{key}", f"val_{key}") if one in values] for key in keys)
    named = [values[names[0]] for names in found if names] if values.keys() & keys else list(values.values())
    return named[0] if len(named) == 1 else named
