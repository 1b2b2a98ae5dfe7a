"""Training a new model from a factory, as a fold and an estimator both do."""

from __future__ import annotations

import inspect
import numbers
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.devices import HOST, accelerator
from torchfit._base.rng import preserved_random_state, set_random_seed
from torchfit._data.held_out import for_scoring
from torchfit.callbacks import History
from torchfit.model import Model
from torchfit.model_selection._rows import part_of
from torchfit.model_selection._split import deal
from torchfit.model_selection._time import Timeline

FIT_ARGUMENTS = [name for name in inspect.signature(Model.fit).parameters if name not in ("self", "x", "y")]
_VALIDATION_SHARE = 0.1
# The random state belongs to the whole process, so threads take turns.
_RANDOM_STATE = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    device = accelerator() or HOST
    with _RANDOM_STATE, preserved_random_state(device):
        set_random_seed(seed)
        yield


def check_factory(build_model: Any) -> None:
    if isinstance(build_model, (Model, nn.Module)) or not callable(build_model):
        raise TypeError(
            "`build_model` must be a function that returns a new compiled torchfit.Model, but is a "
            f"{type(build_model).__name__}. Put the lines that make and compile it in a function."
        )


def _weights(model: Model) -> dict[str, Tensor]:
    module, *losses = model._modules()
    state = module.state_dict(keep_vars=True) | nn.ModuleList(losses).state_dict(
        prefix="loss ", keep_vars=True
    )
    return {name: one for name, one in state.items() if isinstance(one, Tensor)}


def _address(weight: Tensor) -> int:
    """Two parameters that were made from one tensor, as by `Embedding.from_pretrained`, share its memory."""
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

    def checksum(weight: Tensor) -> str:
        return repr(weight.detach().to_dense().contiguous().sum().item())

    weights = _weights(model)
    before = {name: checksum(weights[name]) for name in shared}
    yield
    for name in shared:
        if checksum(weights[name]) != before[name]:
            raise _leak(f"the same weight {name!r} twice, and training has changed it")


def fit_rows(
    model: Model,
    dataset: Any,
    arguments: dict[str, Any],
    seed: int,
    labels: Any = None,
    groups: Any = None,
    timeline: Timeline | None = None,
) -> History:
    """`fit`, with a validation part that is the end of the `timeline`, or else is cut as `split` cuts."""
    arguments = {"verbose": 0, **arguments}
    share = arguments.pop("validation_split", None) or 0
    if not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
        raise ValueError(f"`validation_split` must be a number between 0 and 1, but is {share!r}.")
    if arguments.get("validation_data") is not None:
        return model.fit(dataset, validation_split=float(share), **arguments)
    monitors = [str(getattr(callback, "monitor", "")) for callback in arguments["callbacks"]]
    if not share and any(monitor.startswith("val_") for monitor in monitors):
        share = _VALIDATION_SHARE
    if share:
        if timeline is None or timeline.sorts(labels):
            parts = deal(len(dataset), (1 - float(share), float(share)), labels, groups, seed)
        else:
            parts = timeline.cut(float(share))
        arguments["validation_data"] = part_of(for_scoring(dataset), parts[1])
        dataset = part_of(dataset, parts[0])
    return model.fit(dataset, **arguments)
