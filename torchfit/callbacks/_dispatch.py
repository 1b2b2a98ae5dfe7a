"""Calls the hooks that callbacks override, and no others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torchfit._base.contracts import BatchHook, Direction, Logs, Phase
from torchfit.callbacks._base import Callback
from torchfit.callbacks._history import History
from torchfit.callbacks._lazy_logs import call_lazily


def as_callbacks(callbacks: Any) -> list[Callback]:
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, (list, tuple)) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"`callbacks` must hold instances of torchfit.callbacks.Callback, not {callback!r}."
            )
    return listed


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _is_ours(code: object) -> bool:
    # functools.wraps copies `__module__`, but not the globals.
    home = code.__module__ if isinstance(code, type) else getattr(code, "__globals__", {}).get("__name__", "")
    return home.startswith("torchfit.callbacks.")


def is_users(callback: Callback) -> bool:
    """Whether it is of the user's own class, or has been given a method of the user's, as a lambda is."""
    kind = type(callback)
    assigned = [value for name, value in vars(callback).items() if callable(getattr(kind, name, None))]
    return not all(map(_is_ours, [kind, *assigned]))


class Dispatch:
    """`introduce` gives a callback its model."""

    def __init__(self, callbacks: Sequence[Callback], introduce: Callable[[Callback], None]) -> None:
        self.callbacks, self._introduce = callbacks, introduce

    @contextmanager
    def attached(self, params: dict[str, Any]) -> Iterator[None]:
        """Give the callbacks their model and parameters, and tear each down afterwards whatever happens."""
        with ExitStack() as stack:
            for callback in self.callbacks:
                self._introduce(callback)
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

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        for callback in self.callbacks:
            if isinstance(callback, History):
                callback.expect(epoch, logs)
        self.call("on_epoch_end", epoch, logs)

    def of_users(self) -> Dispatch:
        """The callbacks that run the user's own code, which may change the module."""
        return Dispatch([one for one in self.callbacks if is_users(one)], self._introduce)

    def watches_batches(self, phase: Phase) -> bool:
        return any(self.listeners(f"on_{phase}_batch_{edge}") for edge in ("begin", "end"))

    def runs_between_batches(self, phase: Phase) -> bool:
        """Whether any hook does, of Keras's or of torchfit's own."""
        own = ("on_step", "on_resume_point") if phase == "train" else ("on_step",)
        return self.watches_batches(phase) or any(map(self.listeners, own))

    def batch_hooks(
        self, phase: Phase, read_logs: Callable[[], Logs], *, lazily: bool = False
    ) -> tuple[list[BatchHook], list[BatchHook]]:
        """What to call with the batch's number before it and after it."""
        begins, ends = self.listeners(f"on_{phase}_batch_begin"), self.listeners(f"on_{phase}_batch_end")
        steps = self.listeners("on_step")

        def before(batch: int) -> None:
            for hook in begins:
                hook(batch, {})

        def after(batch: int) -> None:
            if ends and lazily:
                call_lazily(ends, batch, read_logs)
            elif ends:
                logs = read_logs()
                for hook in ends:
                    hook(batch, logs)
            for hook in steps:
                hook(phase, batch, read_logs)

        return [before] if begins else [], [after] if ends or steps else []

    def announce_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        for callback in self.callbacks:
            callback.on_log_keys(keys, complete)
            complete = complete and not (is_users(callback) and _overrides(callback, "on_epoch_end"))
