"""The base class of all callbacks, and the helpers that several of them share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from torchfit._base.contracts import Direction, Logs, Phase, Run
from torchfit.errors import NonFiniteError, check_count, unknown_name

if TYPE_CHECKING:
    from torchfit.model import Model

_Self = TypeVar("_Self", bound="Callback")
_NEVER_COPIED = (NoneType, int, float, str, FunctionType, BuiltinFunctionType)


class Given(list[Any]):
    """The objects that a callback's constructor was given. Copies and pickles of this list are empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Given, ()


def callbacks_in(value: object) -> list[Callback]:
    """The callbacks that `value` is, is a method of, or lists."""
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, (list, tuple)) else [value]
    owners = (item.__self__ if isinstance(item, MethodType) else item for item in items)
    return [owner for owner in owners if isinstance(owner, Callback)]


class Callback:
    """Override the hooks you need; the others cost nothing.

    `self.model` and `self.params` (`verbose`, `epochs`, `steps`) are set before any hook runs. Epochs and
    batches count from 0. Set `self.model.stop_training` to end `fit` after the current batch.

    Define `state_dict` and `load_state_dict` for state that a backup should hold. A resumed run loads it
    after `on_train_begin`.

    Under torchrun, `process_rank` and `process_count` tell the processes apart. With `first_process_only`,
    the hooks run on the first alone.
    """

    first_process_only = False

    model: Model
    params: dict[str, Any]

    def __new__(cls: type[_Self], /, *args: Any, **kwargs: Any) -> _Self:
        # Remember the arguments, so that each fold's copy reports to the user's own list or Optuna trial.
        callback = super().__new__(cls)
        objects = [one for one in (*args, *kwargs.values()) if not isinstance(one, _NEVER_COPIED)]
        if given := Given(one for one in objects if not callbacks_in(one)):
            vars(callback)["_given"] = given
        return callback

    def __sklearn_clone__(self: _Self) -> _Self:
        """Keep scikit-learn's `clone` from copying the callback, since each fit makes its own copy."""
        return self

    @property
    def process_rank(self) -> int:
        """This process's number, from 0."""
        return dist.get_rank() if self.process_count > 1 else 0

    @property
    def process_count(self) -> int:
        """The number of processes that run the script."""
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    def set_model(self, model: Model) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Called once as `fit` starts."""

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Called as `fit` returns, with the last epoch's logs. An exception skips it."""

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Called before each epoch."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Called after validation. All callbacks share `logs`, and keys added to it reach the History."""

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Called before each training batch."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Called after each training batch, with the values since the epoch began."""
        self.on_batch_end(batch, logs)

    def on_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Keras's other name for `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Keras's other name for `on_train_batch_end`."""

    def on_test_begin(self, logs: Logs | None = None) -> None:
        """Called as `evaluate` or a validation starts."""

    def on_test_end(self, logs: Logs | None = None) -> None:
        """Called as `evaluate` or a validation ends, with its values."""

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Called before each evaluation batch."""

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Called after each evaluation batch, with the values so far."""

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        """Called as `predict` starts."""

    def on_predict_end(self, logs: Logs | None = None) -> None:
        """Called as `predict` ends."""

    def on_predict_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Called before each prediction batch."""

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Called after each prediction batch, with its predictions in `logs["outputs"]`."""

    # The hooks below are torchfit's own.

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        """Called once per `fit`, before the first update, with the log keys and which way each improves.

        `complete` is False when a custom step or an earlier callback may log further keys.
        """

    def on_step(self, phase: Phase, batch: int, read_logs: Callable[[], Logs]) -> None:
        """Called after each batch of any phase. No log is computed unless `read_logs` is called.

        Unlike Keras's batch hooks it lets `evaluate` and `predict` choose their own batch size.
        """

    def on_run_ready(self, run: Run) -> None:
        """Called after every callback's `on_train_begin`, where `run` can be restored."""

    def on_resume_point(self, run: Run) -> None:
        """Called after all hooks of each training batch and of each epoch, where `run` can be saved."""

    def on_run_done(self) -> None:
        """Called after every callback's `on_train_end`, when nothing is left to resume."""

    def on_non_finite(self, error: NonFiniteError) -> bool:
        """Called when training turns NaN or infinite. Return True to have `fit` return and not raise."""
        return False

    def on_teardown(self) -> None:
        """Called last in every `fit`, `evaluate` and `predict`, also after an exception. Close files here."""


def check_frequency(argument: str, value: object, *names: str) -> None:
    """Refuse anything but one of `names` or a number of batches."""
    if value is not None and not isinstance(value, str):
        check_count(argument, value)
    elif value not in names:
        raise unknown_name(f"`{argument}`", value, names)


def initial_epoch_of(model: Model) -> int:
    """The `initial_epoch` of the running `fit`."""
    return model.history.initial_epoch if model.history else 0


def on_host(value: Any) -> Any:
    """A Python number for a scalar and a NumPy copy of a longer tensor or array. Anything else is kept."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return np.array(value.tolist()) if value.ndim else value.item()
    return value


def as_number(value: Any) -> float | None:
    """The value as a float, or None unless it is one real number."""
    value = on_host(value)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, (int, float)) else None
