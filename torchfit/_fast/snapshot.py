"""Python state, held by identity, so that any change of it shows and can be undone."""

from __future__ import annotations

import gc
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfit._fast.torch_internals import has_tensor_hooks
from torchfit._fast.trusted import native_base

MISSING = object()
CONTAINERS = (OrderedDict, defaultdict, dict, list, set, deque)
CACHED_FUNCTION = type(lru_cache(len))

_DEFAULTS_OF = operator.attrgetter("__defaults__")


class LiveView:
    """A live view of values that no container holds."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def __len__(self) -> int:
        return len(list(self.read()))


class Contents(NamedTuple):
    """Something whose contents can change."""

    name: str
    keys: Any  # a live view, which is empty unless the contents have names
    values: Any  # a live view
    saved_keys: list[Any]
    saved_values: list[Any]
    owner: Any
    referents: list[Any] | None

    def changed_names(self) -> list[str]:
        keys, values = list(self.keys), list(self.values)
        if _are_same(keys, self.saved_keys) and _are_same(values, self.saved_values):
            return []
        before, now = (
            dict(zip(self.saved_keys, self.saved_values, strict=False)),
            dict(zip(keys, values, strict=False)),
        )
        changed = [key for key in before | now if before.get(key, MISSING) is not now.get(key, MISSING)]
        return [key for key in changed if type(key) is str] or [self.name]


class Snapshot:
    def __init__(self) -> None:
        self._noted: list[Contents] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._defaults: dict[types.FunctionType, Any] = {}
        self._objects: list[Any] = []
        self._classes: list[type] = []
        self._tensors: list[Tensor] = []
        self._layouts: list[tuple[Any, ...]] = []
        self._settings = _torch_settings()
        self._quick_check: Callable[[], bool] | None = None

    def add_contents(
        self, owner: Any, name: str, keys: Any, values: Any, *, is_inline: bool = False
    ) -> Contents:
        """`is_inline` says that `owner` holds the values itself, as a cell or an object with slots does."""
        referents = gc.get_referents(owner) if is_inline else None
        self._noted.append(Contents(name, keys, values, list(keys), list(values), owner, referents))
        self._quick_check = None
        return self._noted[-1]

    def add_global(self, scope: dict[str, Any], name: str) -> bool:
        """Returns whether it is new. A name that the scope lacks must stay missing."""
        if (id(scope), name) in self._globals:
            return False
        self._globals[id(scope), name] = scope, name, scope.get(name, MISSING)
        self._quick_check = None
        return True

    def add_tensor(self, tensor: Tensor) -> None:
        self._tensors.append(tensor)
        self._layouts.append(_layout_of(tensor))

    def add_class_of(self, value: object) -> None:
        self._objects.append(value)
        self._classes.append(type(value))

    def add_defaults(self, function: types.FunctionType) -> None:
        self._defaults[function] = function.__defaults__

    def holds(self) -> bool:
        """Whether nothing has changed. It may run before every step, so the loops are all in C."""
        self._quick_check = self._quick_check or self._make_quick_check()
        return self._quick_check() and self._has_same_facts()

    def changed_names(self) -> list[str]:
        """The names of what has changed."""
        names = [name for noted in self._noted for name in noted.changed_names()]
        names += [key for scope, key, value in self._globals.values() if scope.get(key, MISSING) is not value]
        return names if self._has_same_facts() else [*names, "a tensor, a class or a setting of torch"]

    def restore(self) -> None:
        """Put back the Python state that has changed."""
        for noted in self._noted:
            if noted.changed_names():
                _refill(noted)
        for scope, key, value in self._globals.values():
            if value is MISSING:
                scope.pop(key, None)
            else:
                scope[key] = value

    def _has_same_facts(self) -> bool:
        return (
            self._layouts == list(map(_layout_of, self._tensors))
            and self._classes == list(map(type, self._objects))
            and all(map(operator.is_, map(_DEFAULTS_OF, self._defaults), self._defaults.values()))
            and self._settings == _torch_settings()
        )

    def _make_quick_check(self) -> Callable[[], bool]:
        # For cells and objects with slots, the garbage collector's list of what they hold is the quickest.
        owners = [noted.owner for noted in self._noted if noted.referents is not None]
        others = [noted for noted in self._noted if noted.referents is None]
        # Most containers are a layer's empty dicts of hooks.
        empty = [noted.values for noted in others if not noted.saved_values]
        filled = [noted for noted in others if noted.saved_values]
        sized, lengths = [noted.values for noted in filled], [len(noted.saved_values) for noted in filled]
        views = [view for noted in filled for view in (noted.keys, noted.values)]
        scopes, keys, values = ([entry[place] for entry in self._globals.values()] for place in range(3))
        saved = [item for noted in filled for item in (*noted.saved_keys, *noted.saved_values)]
        saved += [*(item for noted in self._noted for item in noted.referents or ()), *values]

        def check() -> bool:
            named = map(dict.get, scopes, keys, repeat(MISSING))  # type: ignore[arg-type]
            now = chain(chain.from_iterable(views), gc.get_referents(*owners), named)
            return not any(empty) and list(map(len, sized)) == lengths and all(map(operator.is_, now, saved))

        return check


def _are_same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """A replay reads a tensor's values where they lie, so only these must stay the same."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad, has_tensor_hooks(tensor)


def _torch_settings() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.get_default_dtype()


def _refill(noted: Contents) -> None:
    owner, saved = noted.owner, dict(zip(noted.saved_keys, noted.saved_values, strict=False))
    base: Any = native_base(type(owner))  # type: ignore[arg-type]
    if base in CONTAINERS:
        base.clear(owner)
        for key, value in saved.items():
            base.__setitem__(owner, key, value)
        if not issubclass(base, dict):
            (base.update if base is set else base.extend)(owner, noted.saved_values)
    elif base is types.CellType:
        owner.cell_contents = next(iter(noted.saved_values), None)
    elif base not in (ContextVar, CACHED_FUNCTION):  # a class, or an object with slots
        root: Any = type if isinstance(owner, type) else object
        for name in noted.changed_names():
            if saved.get(name, MISSING) is MISSING:
                root.__delattr__(owner, name)
            else:
                root.__setattr__(owner, name, saved[name])
