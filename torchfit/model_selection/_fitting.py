"""Training a new model from a factory, as a fold and an estimator both do."""

from __future__ import annotations

import inspect
import numbers
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._base.checksums import checksums
from torchfit._base.devices import HOST, accelerator
from torchfit._base.rng import set_random_seed
from torchfit._base.undo import preserved, saved_random_state
from torchfit._base.weights import saved_tensors
from torchfit._data.held_out import for_scoring
from torchfit.callbacks import History
from torchfit.model import Model
from torchfit.model_selection._rows import part_of
from torchfit.model_selection._split import Timeline, deal

FIT_ARGUMENTS = [name for name in inspect.signature(Model.fit).parameters if name not in ("self", "x", "y")]
_VALIDATION_SHARE = 0.1
# The random state belongs to the whole process, so threads take turns.
_RANDOM_STATE = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    device = accelerator() or HOST
    with _RANDOM_STATE, preserved(saved_random_state(device)):
        set_random_seed(seed)
        yield


def check_factory(build_model: object) -> None:
    if isinstance(build_model, (Model, nn.Module)) or not callable(build_model):
        raise TypeError(
            "`build_model` must be a function that returns a new compiled torchfit.Model, but is a "
            f"{type(build_model).__name__}. Put the lines that make and compile it in a function."
        )


def _weights(model: Model) -> dict[str, Tensor]:
    module, *others = model.all_modules()
    return saved_tensors(module) | {
        f"loss {name}": one for name, one in saved_tensors(nn.ModuleList(others)).items()
    }


def _address(weight: Tensor) -> int:
    """Identify a weight by its memory, which two parameters share after `Embedding.from_pretrained`."""
    has_memory = not nn.parameter.is_lazy(weight) and weight.layout is torch.strided
    return (has_memory and weight.data_ptr()) or id(weight)


def _leak(what: str) -> ValueError:
    return ValueError(
        f"`build_model` returned {what}, so one fold's training would leak into the next one's score. "
        "Create the module inside the function, or use copy.deepcopy there."
    )


def new_model(build_model: Callable[[], Model]) -> tuple[Model, list[str]]:
    """A model from the factory, and the names of the frozen weights that it shares with the next one."""
    model, other = build_model(), build_model()
    if not isinstance(model, Model):
        raise TypeError(
            f"`build_model` must return a compiled torchfit.Model, but returned {type(model).__name__}."
        )
    if model.module is other.module:
        raise _leak("the same module twice")
    others = set(map(_address, _weights(other).values()))
    shared = {name: weight for name, weight in _weights(model).items() if _address(weight) in others}
    for name, weight in shared.items():
        if weight.requires_grad or nn.parameter.is_lazy(weight):
            raise _leak(f"the same parameter {name!r} twice")
    return model, list(shared)


@contextmanager
def left_unchanged(model: Model, shared: list[str]) -> Iterator[None]:
    """A shared weight can change though it is frozen: a callback may unfreeze it, or it may be a buffer."""
    weights = _weights(model)
    before = checksums(weights[name] for name in shared)
    yield
    for name, old, new in zip(shared, before, checksums(weights[name] for name in shared), strict=True):
        if old != new:
            raise _leak(f"the same weight {name!r} twice, and training has changed it")


class TrainingRows(NamedTuple):
    """A data set, with all that decides which of its rows validate."""

    dataset: Any
    classes: np.ndarray | None
    groups: np.ndarray | None
    timeline: Timeline | None

    def take(self, rows: np.ndarray) -> TrainingRows:
        classes = None if self.classes is None else self.classes[rows]
        groups = None if self.groups is None else self.groups[rows]
        timeline = None if self.timeline is None else self.timeline.of(rows)
        return TrainingRows(part_of(self.dataset, rows), classes, groups, timeline)

    def cut(self, share: float, seed: int) -> list[np.ndarray]:
        """The rows that train, and the `share` that validates: the latest, or else as `split` picks them."""
        if self.timeline is None or self.timeline.sorts_classes(self.classes):
            return deal(len(self.dataset), (1 - share, share), self.classes, self.groups, seed)
        return self.timeline.cut(share)


def fit_rows(model: Model, rows: TrainingRows, arguments: dict[str, Any], seed: int) -> History:
    """`fit`, with validation rows held out if `validation_split` or a callback asks for them."""
    arguments = {"verbose": 0, **arguments}
    share = arguments.pop("validation_split", None) or 0
    if not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
        raise ValueError(f"`validation_split` must be a number between 0 and 1, but is {share!r}.")
    if arguments.get("validation_data") is not None:
        return model.fit(rows.dataset, validation_split=float(share), **arguments)
    monitors = [str(getattr(callback, "monitor", "")) for callback in arguments["callbacks"]]
    if not share and any(monitor.startswith("val_") for monitor in monitors):
        share = _VALIDATION_SHARE
    if not share:
        return model.fit(rows.dataset, **arguments)
    train, held_out = rows.cut(float(share), seed)
    arguments["validation_data"] = part_of(for_scoring(rows.dataset), held_out)
    return model.fit(part_of(rows.dataset, train), **arguments)
