"""What data is told of epochs: torch's `set_epoch`, and Keras's `on_epoch_begin` and `on_epoch_end`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

KERAS_HOOKS = ("on_epoch_begin", "on_epoch_end")
KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")

# torch accepts any object under these names, whatever its class.
_PART_NAMES = ("dataset", "datasets", "sampler", "batch_sampler")
_PART_KINDS = (Dataset, Sampler, DataLoader)


def held_parts(owner: object) -> Iterator[tuple[str, Any]]:
    """The loaders, samplers and data sets among the attributes of `owner`, each with the attribute's name."""
    for name, value in getattr(owner, "__dict__", {}).items():
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        first = next(iter(items), None)
        # A list under the name "dataset" holds samples, and there may be millions.
        is_named = name == "datasets" or (name in _PART_NAMES and first is value)
        if first is not None and (is_named or isinstance(first, _PART_KINDS)):
            yield from ((name, item) for item in items)


def all_parts(origin: object) -> list[Any]:
    """`origin` and its parts at any depth, each once and after all that it holds."""
    seen: set[int] = set()

    def walk(owner: object) -> Iterator[Any]:
        if id(owner) not in seen:
            seen.add(id(owner))
            for _, part in held_parts(owner):
                yield from walk(part)
            yield owner

    return [] if origin is None else list(walk(origin))


def hook_of(part: object, name: str) -> Callable[..., Any] | None:
    """The method `name` of `part`, unless it is Keras's empty one or is meant for something else."""
    if not (hasattr(type(part), name) or name in getattr(part, "__dict__", ())):
        return None
    hook = getattr(part, name)
    if not callable(hook) or _package_of(hook) in KERAS_PACKAGES:
        return None
    try:
        inspect.signature(hook).bind(*[0] * (name == "set_epoch"))
    except TypeError:  # such as a callback's on_epoch_end(epoch, logs)
        return None
    return hook


def _package_of(hook: object) -> str:
    return (getattr(hook, "__module__", None) or "").partition(".")[0]


def call_hooks(origin: object, name: str, *arguments: int) -> None:
    """Call the method `name` once on each part of `origin` that has it."""
    hooked = [(part, hook) for part in all_parts(origin) if (hook := hook_of(part, name))]
    passed_on = {id(inner) for part, hook in hooked for inner in _passes_on_to(part, hook, name)}
    for part, hook in hooked:
        if id(part) not in passed_on:
            hook(*arguments)


def _passes_on_to(owner: object, hook: object, name: str) -> list[Any]:
    """The parts that a hook calls itself, as in `self.sampler.set_epoch(epoch)`."""
    used = getattr(getattr(hook, "__code__", None), "co_names", ())
    return [part for attribute, part in held_parts(owner) if name in used and attribute in used]


def has_users_hooks(origin: object) -> bool:
    """Whether telling `origin` of an epoch runs other code than torch's, which may change anything."""
    hooks = (hook_of(part, name) for part in all_parts(origin) for name in ("set_epoch", *KERAS_HOOKS))
    return any(hook is not None and _package_of(hook) != "torch" for hook in hooks)


def state_of_hooks(origin: object) -> str | None:
    """What a resumed run cannot restore. Unlike `set_epoch`, Keras's hooks depend on earlier calls."""
    for part in all_parts(origin):
        for name in KERAS_HOOKS:
            if hook_of(part, name):
                return f"what `{name}` has changed in {type(part).__name__}"
    return None
