"""Training a new model from a factory, as a fold and an estimator both do."""

from __future__ import annotations

import inspect
import numbers
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchfit._rng import preserved_random_state, set_random_seed
from torchfit.callbacks import History
from torchfit.model import Model
from torchfit.model_selection._rows import part_of
from torchfit.model_selection._split import deal

FIT_ARGUMENTS = [name for name in inspect.signature(Model.fit).parameters if name not in ("self", "x", "y")]
_VALIDATION_SHARE = 0.1
# The random state belongs to the whole process, so threads take turns.
_RANDOM_STATE = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    with _RANDOM_STATE, preserved_random_state(device):
        set_random_seed(seed)
        yield


def new_model(build_model: Callable[[], Model]) -> Model:
    """A model from the factory, which is called twice to show that its models share nothing that trains."""
    if isinstance(build_model, (Model, torch.nn.Module)) or not callable(build_model):
        raise TypeError(
            "`build_model` must be a function that returns a new compiled torchfit.Model, but is a "
            f"{type(build_model).__name__}. Put the lines that make and compile it in a function."
        )
    model, other = build_model(), build_model()
    if not isinstance(model, Model):
        raise TypeError(
            f"`build_model` must return a compiled torchfit.Model, but returned {type(model).__name__}."
        )
    others = set(other.module.parameters())
    shared = [
        name for name, weight in model.module.named_parameters() if weight.requires_grad and weight in others
    ]
    if shared or model.module is other.module:
        what = "the same module" if model.module is other.module else f"the same parameter {shared[0]!r}"
        raise ValueError(
            f"`build_model` returned {what} twice, so one fold's training would leak into the next one's "
            "score. Create the module inside the function, or use copy.deepcopy there."
        )
    return model


def fit_rows(
    model: Model,
    dataset: Any,
    labels: np.ndarray | None,
    groups: np.ndarray | None,
    seed: int,
    arguments: dict[str, Any],
) -> History:
    """`fit`, with a validation part that is shuffled, stratified and grouped, and not the last rows."""
    arguments = {"verbose": 0, **arguments}
    share = arguments.pop("validation_split", None) or 0
    if not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
        raise ValueError(f"`validation_split` must be a number between 0 and 1, but is {share!r}.")
    if arguments.get("validation_data") is not None:
        return model.fit(dataset, validation_split=float(share), **arguments)
    monitors = [str(getattr(callback, "monitor", "")) for callback in arguments.get("callbacks") or ()]
    if not share and any(monitor.startswith("val_") for monitor in monitors):
        share = _VALIDATION_SHARE
    if share:
        parts = deal(len(dataset), (1 - float(share), float(share)), labels, groups, seed)
        dataset, arguments["validation_data"] = (part_of(dataset, rows) for rows in parts)
    return model.fit(dataset, **arguments)
