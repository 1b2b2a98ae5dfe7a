"""Calls the hooks that callbacks override, and no others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torchfit._base.contracts import BatchHook, Direction, Logs, Phase
from torchfit._base.replicas import alone, replicas
from torchfit.callbacks._base import Callback, as_number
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


def _hook_of(callback: Callback, name: str) -> Callable[..., Any]:
    hook = getattr(callback, name)
    return (
        partial(_on_first_alone, name, hook) if callback.first_process_only and replicas().count > 1 else hook
    )


def _on_first_alone(name: str, hook: Callable[..., Any], *arguments: Any) -> Any:
    """What the hook adds to an epoch's logs reaches all processes, whose other callbacks may read it."""
    group, result = replicas(), None
    if group.is_first:
        with alone():
            result = hook(*arguments)
    if name == "on_epoch_end":
        numbers = {key: as_number(value) for key, value in arguments[1].items()}
        shared = group.gather("the logs of a callback", numbers)[0]
        arguments[1].update(
            {key: one for key, one in shared.items() if one is not None and not group.is_first}
        )
    return group.gather("a callback's answer", result)[0] if name == "on_non_finite" else result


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
                stack.callback(_hook_of(callback, "on_teardown"))
            yield

    def listeners(self, hook: str) -> list[Callable[..., Any]]:
        alias = hook.replace("on_train_batch", "on_batch")
        return [
            _hook_of(one, hook) for one in self.callbacks if _overrides(one, hook) or _overrides(one, alias)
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
            _hook_of(callback, "on_log_keys")(keys, complete)
            complete = complete and not (is_users(callback) and _overrides(callback, "on_epoch_end"))
