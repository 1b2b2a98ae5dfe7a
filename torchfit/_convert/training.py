"""Compiles a converted model as Keras had it. What cannot carry over is left out, and named in a note."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from torchfit import losses, metrics
from torchfit._convert.files import SavedKeras
from torchfit._convert.graph import decoded, is_keras, name_of
from torchfit._convert.optimizing import SavedOptimizer
from torchfit._convert.translation import Translation
from torchfit.losses._arguments import spelling
from torchfit.metrics._named import lookup
from torchfit.model import Model


def _agreement(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """What Keras logs as the accuracy of a regression. torchfit's own would refuse such targets."""
    if y_pred.shape[-1] == 1:
        return (y_true.reshape(y_pred.shape) == (y_pred > 0.5))[..., 0].float()
    return (y_true.argmax(-1) == y_pred.argmax(-1)).float()


def _opened(entry: Any) -> tuple[str, dict[str, Any]]:
    """The name and the settings of a loss or a metric."""
    if not isinstance(entry, dict):
        return str(entry), {}
    if not is_keras(entry.get("module") or "keras"):
        raise ValueError("it is not one of Keras's own")
    config = dict(entry["config"]) if isinstance(entry["config"], dict) else {}
    config.pop("dtype", None)
    return name_of(config.pop("fn", entry)), config


def _loss(entry: Any) -> Any:
    try:
        name, config = _opened(entry)
        kind = type(losses.as_criterion(name).loss)
        if "from_logits" in inspect.signature(kind).parameters:
            config.setdefault("from_logits", False)  # Keras's names take probabilities, whatever they get
        return kind(**{key: value for key, value in config.items() if value != "auto"})
    except Exception as error:
        raise ValueError(f"torchfit does not have the loss {name_of(entry)!r}, so call `compile`") from error


def _metric(entry: Any, output: str, is_regression: bool) -> Any:
    name, config = _opened(entry)
    if "name" in config:  # Keras 2 has put the output's name in front, as torchfit will again
        config["name"] = config["name"].removeprefix(f"{output}_")
    if is_regression and config.get("name", name) in ("acc", "accuracy"):
        return metrics.MeanMetricWrapper(_agreement, config.get("name", name))
    if not config:
        lookup(name)
        return name
    kinds = (getattr(metrics, known) for known in metrics.__all__ if spelling(known) == spelling(name))
    return (next(kinds, None) or type(lookup(name)))(**config)


@contextmanager
def _left_out(what: str, note: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the settings come from a file, and may be anything
        note(f"{what:.120} is left out: {str(error).split('. ')[0].rstrip('.'):.200}.")


def _by_output(value: Any, translation: Translation) -> list[Any]:
    if isinstance(value, dict) and "class_name" not in value:
        names = zip(translation.outputs, translation.keras_outputs, strict=True)
        return [value.get(ours, value.get(theirs)) for ours, theirs in names]
    count = len(translation.outputs)
    return list(value) if isinstance(value, tuple) and len(value) == count else [value] * count


def _entries(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [entry for one in value for entry in _entries(one)]
    return [] if value is None else [value]


def _objectives(config: dict[str, Any], translation: Translation) -> dict[str, Any]:
    if not config.get("loss"):
        raise ValueError("it names no loss, so call `compile`")
    names, found = translation.outputs, translation.found
    columns = {"loss": [entry and _loss(entry) for entry in _by_output(config["loss"], translation)]}
    columns["loss_weights"] = _by_output(config.get("loss_weights"), translation)
    columns |= {key: [[] for _ in names] for key in ("metrics", "weighted_metrics")}
    for key in ("metrics", "weighted_metrics"):
        listed = config.get(key)
        # Keras 2 gives a flat list to every output. Keras 3 wants one entry for each.
        if found.version < (3,) and isinstance(listed, tuple) and set(map(type, listed)) != {tuple}:
            listed = (listed,) * len(names)
        for place, entries in enumerate(_by_output(listed, translation)):
            loss, output = columns["loss"][place], translation.keras_outputs[place]
            is_regression = loss and loss.formula.encoding == "values" and not loss.formula.signed
            # A mask reaches the metrics as weights.
            chosen = columns["weighted_metrics" if translation.masked_outputs[place] else key][place]
            for entry in _entries(entries):
                with _left_out(f"The metric {name_of(entry)!r}", found.note):
                    chosen.append(_metric(entry, output, is_regression))
    if names[1:] or translation.gives_dict:
        return {key: dict(zip(names, column, strict=True)) for key, column in columns.items()}
    return {key: column[0] for key, column in columns.items()}


def compile_as_saved(model: Model, saved: SavedKeras, translation: Translation) -> None:
    note, optimizer = translation.found.note, None
    with _left_out("All that `compile` set", note):
        config = decoded(saved.compiled)
        arguments = _objectives(config, translation)
        with _left_out("The optimizer, which Adam replaces,", note):
            found = SavedOptimizer(
                config.get("optimizer_config") or config.get("optimizer"), saved, translation
            )
            arguments, optimizer = arguments | {"optimizer": found.recipe}, found
        model.compile(**arguments)
        if optimizer is not None:
            with _left_out("The optimizer's state", note):
                optimizer.fill(model)
