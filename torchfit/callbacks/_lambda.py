"""A callback made of functions."""

from __future__ import annotations

from collections.abc import Callable

from torchfit.callbacks._base import Callback
from torchfit.errors import unknown_name

Hook = Callable[..., object] | None


class LambdaCallback(Callback):
    """Run the given functions as hooks. Each takes its hook's arguments, and any hook can go by keyword."""

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_train_batch_begin: Hook = None,
        on_train_batch_end: Hook = None,
        **hooks: Hook,
    ) -> None:
        hooks.update(
            on_epoch_begin=on_epoch_begin,
            on_epoch_end=on_epoch_end,
            on_train_begin=on_train_begin,
            on_train_end=on_train_end,
            on_train_batch_begin=on_train_batch_begin,
            on_train_batch_end=on_train_batch_end,
        )
        known = [name for name in vars(Callback) if name.startswith("on_")]
        for name, hook in hooks.items():
            if name not in known:
                raise unknown_name("hook", name, known)
            if callable(hook):
                setattr(self, name, hook)
            elif hook is not None:
                raise TypeError(f"`{name}` must be a function, but is {hook!r}.")
