"""Cross-validation, with a new model for each fold."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchfit._base.contracts import Logs, StepOutput
from torchfit._data.collating import for_held_out
from torchfit._data.frames import check_labels_beside
from torchfit._data.held_out import for_scoring
from torchfit._engine.predictions import Predictions
from torchfit.callbacks import History
from torchfit.errors import check_count, require, unknown_name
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
from torchfit.model_selection._rows import (
    ArrayRows,
    are_classes,
    as_dataset,
    one_per_row,
    part_of,
    read_labels,
)
from torchfit.model_selection._split import Fold, check_class_sizes, codes_of, timeline_of

# The attributes in which Keras's callbacks keep a path.
_FILES = ("filepath", "filename")
_FOLDERS = ("log_dir", "backup_dir")


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """What `cross_validate` found."""

    scores: dict[str, np.ndarray]  # for each of `evaluate`'s keys, one value per fold
    predictions: Any  # as from `predict`, in row order; None unless the folds score each row once
    histories: list[History]
    folds: list[Fold]  # the numbers of the rows that were not scored, and of those that were

    @property
    def mean(self) -> dict[str, Any]:
        return {name: values.mean(0) for name, values in self.scores.items()}

    @property
    def std(self) -> dict[str, Any]:
        return {name: values.std(0) for name, values in self.scores.items()}

    def __repr__(self) -> str:
        numeric = {name: values for name, values in self.scores.items() if values.ndim == 1}
        width = max(map(len, numeric), default=0)
        lines = [
            f"{name:<{width}}  {values.mean():.4f} ± {values.std():.4f}" for name, values in numeric.items()
        ]
        return "\n".join([f"Mean ± standard deviation over {len(self.folds)} folds", *lines])


def cross_validate(
    build_model: Callable[[], Model],
    x: Any,
    y: Any = None,
    cv: Any = 5,
    groups: Any = None,
    n_jobs: int | None = None,
    seed: int | None = 0,
    **fit_arguments: Any,
) -> CrossValidation:
    """Train a new model for each fold, and score it on the rows that it has not seen.

    Args:
        build_model: A function that returns a new compiled Model.
        x, y: Arrays as `fit` takes them, or a Dataset and no `y`.
        cv: The number of shuffled, stratified folds, a scikit-learn splitter, or (train, test) row numbers.
        groups: A value for each row. Rows with the same value stay in one fold.
        n_jobs: How many folds joblib runs at once.
        seed: Fixes the folds, and each fold's initial weights and training.
        **fit_arguments: For `fit`. Each fold gets copies of the callbacks, with files of its own. The
            `validation_split` is cut from the training rows, and is 0.1 if a callback needs one.
            If the folds are in time order, it takes the latest of them.
    """
    joblib = require("joblib", "cross_validate", "scikit-learn")  # scikit-learn installs joblib.
    for name in fit_arguments:
        if name not in FIT_ARGUMENTS:
            raise unknown_name("argument of `fit`", name, FIT_ARGUMENTS)
    check_factory(build_model)
    check_count("seed", seed, minimum=0)
    seed = secrets.randbits(32) if seed is None else seed
    check_labels_beside(x, y, groups=groups)
    dataset = as_dataset(x, y, fit_arguments.pop("sample_weight", None))
    groups = None if groups is None else one_per_row(groups, "groups", len(dataset))
    labels = read_labels(dataset)
    folds = _draw_folds(cv, len(dataset), labels, groups, seed)
    classes = labels if are_classes(labels) else None
    timeline = timeline_of(folds, len(dataset), groups, getattr(cv, "gap", 0))
    rows = TrainingRows(dataset, classes, groups, timeline)
    with seeded(seed):
        shared = new_model(build_model)[1]
    run = joblib.delayed(_run_fold)
    seeds = np.random.SeedSequence(seed).generate_state(len(folds)).tolist()
    results = joblib.Parallel(n_jobs=n_jobs)(
        run(build_model, shared, rows, fold, fold_seed, _arguments_for_fold(fit_arguments, number))
        for number, (fold, fold_seed) in enumerate(zip(folds, seeds, strict=True), 1)
    )
    logs, predictions, histories = map(list, zip(*results, strict=True))
    scores = {name: np.array([fold[name] for fold in logs]) for name in logs[0]}
    return CrossValidation(scores, _in_row_order(predictions, folds, len(dataset)), histories, folds)


def _draw_folds(
    cv: Any, rows: int, labels: np.ndarray | None, groups: np.ndarray | None, seed: int
) -> list[Fold]:
    selection = require("sklearn.model_selection", "cross_validate", "scikit-learn")
    cv = 5 if cv is None else cv  # as in scikit-learn
    if not hasattr(cv, "split") and not np.iterable(cv):
        check_count("cv", cv, minimum=2)
        kind = "KFold" if groups is None else "GroupKFold"
        if labels is not None and are_classes(labels):
            check_class_sizes(
                labels, groups, cv, "folds", f"pass cv={kind}({cv}, shuffle=True, random_state=0)"
            )
            kind = "Stratified" + kind
        cv = getattr(selection, kind)(cv, shuffle=True, random_state=seed)
    numbering = np.arange(rows)
    with seeded(seed):  # for a splitter that shuffles without a random_state
        drawn = selection.check_cv(cv).split(numbering[:, None], labels, groups)
        folds = [(numbering[train], numbering[test]) for train, test in drawn]
    if not folds:
        raise ValueError("`cv` gave no folds. A generator can be used only once: pass the splitter itself.")
    unit = "rows" if groups is None else "groups"
    units = numbering if groups is None else codes_of(groups)
    for number, (train, test) in enumerate(folds, 1):
        if not (len(train) and len(test)):
            raise ValueError(f"Fold {number} of `cv` has no rows to {'score' if len(train) else 'train on'}.")
        if np.isin(units[test], units[train]).any():
            raise ValueError(
                f"Fold {number} of `cv` trains and scores on the same {unit}. Pass a number of folds, or a "
                f"splitter that keeps {unit} apart."
            )
    return folds


def _arguments_for_fold(arguments: dict[str, Any], number: int) -> dict[str, Any]:
    """`arguments` with copies of the callbacks, which write to files and folders of the fold's own."""
    callbacks = fresh_copies(arguments.get("callbacks"))
    for callback in callbacks:
        for name in _FILES + _FOLDERS:
            if isinstance(path := getattr(callback, name, None), (str, os.PathLike)):
                # Absolute, since a worker may have been started in another folder.
                folder, file = os.path.split(os.path.abspath(path))
                own = [f"fold{number}-{file}"] if name in _FILES else [file, f"fold{number}"]
                setattr(callback, name, type(path)(os.path.join(folder, *own)))  # type: ignore[call-arg]
    return {**arguments, "callbacks": callbacks}


def _run_fold(
    build_model: Callable[[], Model],
    shared: list[str],
    rows: TrainingRows,
    fold: Fold,
    seed: int,
    arguments: dict[str, Any],
) -> tuple[Logs, Any, History]:
    train, test = fold
    scored = part_of(for_scoring(rows.dataset), test)
    if isinstance(scored, ArrayRows):  # As in scikit-learn, sample weights do not enter the scores.
        scored = replace(scored, columns=scored.columns._replace(weight=None))
    size = arguments.get("validation_batch_size") or arguments.get("batch_size")
    collate_fn = for_held_out(arguments.get("validation_collate_fn"), arguments.get("collate_fn"), [scored])
    reading: dict[str, Any] = {"batch_size": size, "verbose": 0, "collate_fn": collate_fn}
    with seeded(seed), left_unchanged(model := build_model(), shared):
        history = fit_rows(model, rows.take(train), arguments, seed)
        logs = model.evaluate(scored, return_dict=True, **reading)
        predictions = model.predict(scored, **reading)
    del history.model  # It would keep every fold's weights in memory.
    return logs, predictions, history


def _in_row_order(predictions: list[Any], folds: list[Fold], rows: int) -> Any:
    scored = np.concatenate([test for _, test in folds])
    order = np.argsort(scored)
    if not np.array_equal(scored[order], np.arange(rows)):
        return None
    ragged = len(set(map(type, predictions))) > 1  # some folds gave an array, others a list of samples
    joined = Predictions()
    for output, (_, test) in zip(predictions, folds, strict=True):
        joined.add(StepOutput(len(test), {}, {}, list(output) if ragged else output))
    return joined.joined(order)
