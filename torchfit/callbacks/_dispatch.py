"""Calls the hooks that callbacks override, and no others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torchfit._contracts import Direction, Logs, Phase
from torchfit.callbacks._base import Callback
from torchfit.callbacks._lambda import LambdaCallback

if TYPE_CHECKING:
    from torchfit.model import Model

BatchHook = Callable[[int], Any]


def as_callbacks(callbacks: Any) -> list[Callback]:
    listed = (
        list(callbacks) if isinstance(callbacks, (list, tuple)) else [] if callbacks is None else [callbacks]
    )
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"`callbacks` must hold instances of torchfit.callbacks.Callback, not {callback!r}."
            )
    return listed


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _is_users(callback: Callback) -> bool:
    return isinstance(callback, LambdaCallback) or not type(callback).__module__.startswith(
        "torchfit.callbacks."
    )


class Dispatch:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self.callbacks = callbacks

    @contextmanager
    def attached(self, model: Model, params: dict[str, Any]) -> Iterator[None]:
        """Give the callbacks their model and parameters, and tear each down afterwards whatever happens."""
        with ExitStack() as stack:
            for callback in self.callbacks:
                callback.set_model(model)
                callback.set_params(params)
                stack.callback(callback.on_teardown)
            yield

    def listeners(self, hook: str) -> list[Callable[..., Any]]:
        alias = hook.replace("on_train_batch", "on_batch")
        return [
            getattr(one, hook) for one in self.callbacks if _overrides(one, hook) or _overrides(one, alias)
        ]

    def call(self, hook: str, *arguments: Any) -> list[Any]:
        return [listener(*arguments) for listener in self.listeners(hook)]

    def of_users(self) -> Dispatch:
        """The callbacks that run the user's own code, which may change the module."""
        return Dispatch([one for one in self.callbacks if _is_users(one)])

    def watches_batches(self, phase: Phase) -> bool:
        return any(self.listeners(f"on_{phase}_batch_{edge}") for edge in ("begin", "end"))

    def batch_hooks(
        self, phase: Phase, read_logs: Callable[[], Logs]
    ) -> tuple[list[BatchHook], list[BatchHook]]:
        """What to call with the batch's number before it and after it."""
        before: list[BatchHook] = [
            partial(_with_empty_logs, hook) for hook in self.listeners(f"on_{phase}_batch_begin")
        ]
        after: list[BatchHook] = [
            partial(_with_reader, hook, phase, read_logs) for hook in self.listeners("on_step")
        ]
        if ends := self.listeners(f"on_{phase}_batch_end"):
            after.insert(0, partial(_with_logs, ends, read_logs))
        return before, after

    def announce_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        for callback in self.callbacks:
            callback.on_log_keys(keys, complete)
            complete = complete and not (_is_users(callback) and _overrides(callback, "on_epoch_end"))


def _with_empty_logs(hook: Callable[..., Any], batch: int) -> None:
    hook(batch, {})


def _with_reader(hook: Callable[..., Any], phase: Phase, read_logs: Callable[[], Logs], batch: int) -> None:
    hook(phase, batch, read_logs)


def _with_logs(hooks: list[Callable[..., Any]], read_logs: Callable[[], Logs], batch: int) -> None:
    logs = read_logs()
    for hook in hooks:
        hook(batch, logs)
