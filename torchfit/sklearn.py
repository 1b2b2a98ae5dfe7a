"""scikit-learn estimators that build and train a torchfit Model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from torchfit.errors import require, unknown_name
from torchfit.model import Model
from torchfit.model_selection._callbacks import fresh_copies
from torchfit.model_selection._fitting import (
    FIT_ARGUMENTS,
    TrainingRows,
    check_factory,
    fit_rows,
    left_unchanged,
    new_model,
    seeded,
)
from torchfit.model_selection._rows import as_dataset
from torchfit.model_selection._split import Timeline

require("sklearn", "torchfit.sklearn", "scikit-learn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_Self = TypeVar("_Self", bound="_Estimator")

# What X may be. The Model makes sparse rows dense a batch at a time.
_INPUTS = {"allow_nd": True, "accept_sparse": "csr"}


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self, build_model: Callable[..., Model], *, random_state: Any = None, **arguments: Any
    ) -> None:
        self.build_model = build_model
        self.random_state = random_state
        self._arguments = arguments  # scikit-learn forbids public attributes that the signature lacks.

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_arguments", ()):
            return self._arguments[name]
        return super().__getattribute__(name)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # Names with an underscore at either end are private or were learnt by `fit`.
        assigned = {name: value for name, value in vars(self).items() if name.strip("_") == name}
        return self._arguments | assigned

    def set_params(self: _Self, **params: Any) -> _Self:
        # A search may try an argument that the constructor was not given. `fit` checks the names.
        for name, value in params.items():
            setattr(self, name, value)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.sparse = True
        return tags

    def _split_arguments(self, **sizes: int) -> tuple[Callable[[], Model], dict[str, Any]]:
        """The factory with its arguments filled in, and the arguments of `fit`."""
        check_factory(self.build_model)
        arguments = self.get_params()
        del arguments["build_model"], arguments["random_state"]
        if "sample_weight" in arguments:
            raise ValueError("`sample_weight` belongs to the rows: pass it to the estimator's `fit`.")
        for_fit = {name: arguments.pop(name) for name in FIT_ARGUMENTS if name in arguments}
        for_fit["callbacks"] = fresh_copies(for_fit.get("callbacks"))
        if isinstance(held := for_fit.get("validation_data"), (tuple, list)):
            for_fit["validation_data"] = (validate_data(self, held[0], reset=False, **_INPUTS), *held[1:])
        accepted = inspect.signature(self.build_model).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in accepted.values()):
            for name in sorted(arguments.keys() - accepted.keys()):
                raise unknown_name("argument of `build_model` or `fit`", name, [*accepted, *FIT_ARGUMENTS])
        wanted = {name: size for name, size in sizes.items() if name in accepted}
        return partial(self.build_model, **wanted | arguments), for_fit

    def _train(self, build_model: Callable[[], Model], arguments: dict[str, Any], rows: TrainingRows) -> None:
        if rows.timeline is None and not arguments.get("shuffle", True):
            # Rows that may not be shuffled are taken to be in time order.
            rows = rows._replace(timeline=Timeline(np.arange(len(rows.dataset))))
        if self.random_state is None:  # Then torch.manual_seed governs the fit, as it does a Model's.
            seed = int(torch.randint(2**31, (), device="cpu"))
        else:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        with seeded(seed):
            model, shared = new_model(build_model)
            with left_unchanged(model, shared):
                self.history_ = fit_rows(model, rows, arguments, seed)
        self.model_ = model

    def _outputs(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_INPUTS)
        outputs = getattr(self.model_, method)(X, batch_size=getattr(self, "batch_size", None), verbose=0)
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        return np.asarray(outputs, dtype=np.float64).reshape(X.shape[0], -1)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A classifier for one label per row, of any type, or for a multi-label matrix of 0 and 1.

    The Model sees single labels numbered from 0.

    Args:
        build_model: A function that returns a new compiled Model. If it has parameters named `n_features`,
            `n_classes` or `multi_label`, it gets those of the data.
        random_state: Fixes the initial weights and the training.
        **arguments: Those of `Model.fit` go to it, and the others to `build_model`.

    After `fit` it has `classes_`, `model_` and `history_`.
    """

    _multi_label = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # A factory that takes `n_classes` but not `multi_label` can only build for one label per row.
        asked = inspect.signature(self.build_model).parameters if callable(self.build_model) else ()
        is_single = "n_classes" in asked and "multi_label" not in asked
        tags.classifier_tags.multi_label = self._multi_label or not is_single
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Classifier:
        timeline = _timeline_of_index(X, y)
        X, y = validate_data(self, X, y, multi_output=True, **_INPUTS)
        y = _dense(y)
        check_classification_targets(y)
        multi_label = y.ndim == 2 and y.shape[1] > 1
        if multi_label:
            classes, targets = np.arange(y.shape[1]), _flags(y, "`y`")
        else:
            classes, targets = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"`y` must hold at least two classes, but holds one class: {classes[0]}.")
        build_model, arguments = self._split_arguments(
            n_features=X.shape[1], n_classes=len(classes), multi_label=multi_label
        )
        numbers = {label: number for number, label in enumerate(classes.tolist())}
        if isinstance(weights := arguments.get("class_weight"), Mapping):
            # An unknown label is a mistake, unless every class has a weight: then this fold just lacks it.
            if numbers.keys() - weights.keys():
                _numbered(weights, numbers, "class_weight")
            arguments["class_weight"] = {number: weights.get(label, 1.0) for label, number in numbers.items()}
        if isinstance(held := arguments.get("validation_data"), (tuple, list)):
            if multi_label:
                held_targets = _flags(_dense(held[1]), "`validation_data`")
            else:
                held_targets = _numbered(column_or_1d(held[1]).tolist(), numbers, "validation_data")
            arguments["validation_data"] = (held[0], held_targets, *held[2:])
        data = as_dataset(X, targets, _checked_weights(sample_weight))
        rows = TrainingRows(data, None if multi_label else targets, None, timeline)
        self._train(build_model, arguments, rows)
        self.classes_, self._multi_label = classes, multi_label
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`. Those of a multi-label task need not sum to 1."""
        chances = self._outputs("predict_proba", X)
        if self._multi_label:
            return chances
        if chances.shape[1] == 1:
            return np.hstack([1 - chances, chances])
        chances = chances[:, : len(self.classes_)]  # A fold may have fewer classes than the module has units.
        return chances / chances.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        chances = self.predict_proba(X)
        return (chances > 0.5).astype(int) if self._multi_label else self.classes_[chances.argmax(1)]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A regressor for one target or several.

    Args:
        build_model: A function that returns a new compiled Model. If it has parameters named `n_features`
            or `n_outputs`, it gets those of the data.
        random_state: Fixes the initial weights and the training.
        **arguments: Those of `Model.fit` go to it, and the others to `build_model`.

    After `fit` it has `model_` and `history_`.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Regressor:
        timeline = _timeline_of_index(X, y)
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUTS)
        y = _dense(y)
        build_model, arguments = self._split_arguments(n_features=X.shape[1], n_outputs=y[:1].size)
        data = as_dataset(X, y, _checked_weights(sample_weight))
        self._train(build_model, arguments, TrainingRows(data, None, None, timeline))
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs("predict", X)
        return outputs.reshape(len(outputs), *self._target_shape)


def _timeline_of_index(*tables: object) -> Timeline | None:
    """The rows' order in time, if a pandas object is indexed by dates."""
    for table in tables:
        index: Any = getattr(table, "index", None)
        if type(index).__name__ in ("DatetimeIndex", "PeriodIndex") and index.nunique() > 1:
            return Timeline(np.asarray(index.asi8))
    return None


def _dense(y: Any) -> np.ndarray:
    return np.asarray(y.toarray() if hasattr(y, "toarray") else y)


def _flags(y: np.ndarray, argument: str) -> np.ndarray:
    if y.ndim != 2 or not np.isin(y, (0, 1)).all():
        raise ValueError(
            f"Multi-label {argument} must be a matrix of 0 and 1 with a column for each label, but has shape "
            f"{y.shape} and the values {np.unique(y)[:5].tolist()}. For several outputs with classes of "
            "their own, use scikit-learn's MultiOutputClassifier."
        )
    return y.astype(np.float32)


def _numbered(labels: Iterable[Any], numbers: dict[Any, int], argument: str) -> np.ndarray:
    for label in labels:
        if label not in numbers:
            raise ValueError(
                f"`{argument}` has the label {label!r}, but the classes of `y` are {list(numbers)}."
            )
    return np.array([numbers[label] for label in labels])


def _checked_weights(sample_weight: Any) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, dtype=np.float64)
    if weights.ndim != 1:
        raise ValueError(f"`sample_weight` must hold one weight per row, but has shape {weights.shape}.")
    if not weights.any():
        raise ValueError("Every weight in `sample_weight` is zero, which leaves nothing to train on.")
    return weights
