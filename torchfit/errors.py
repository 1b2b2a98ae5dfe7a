"""Errors and warnings that several parts of torchfit share."""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import numbers
import os
import re
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_P = ParamSpec("_P")
_R = TypeVar("_R")


class NonFiniteError(RuntimeError):
    """Training produced a loss or a weight that is NaN or infinite."""


def unknown_name(argument: str, name: object, choices: Iterable[str]) -> ValueError:
    """The error for a name that is not among `choices`, with the nearest that is."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    typed = str(name).lower()
    transposed = [choice for choice in by_lower_case if sorted(choice) == sorted(typed)]
    nearest = transposed or difflib.get_close_matches(typed, by_lower_case, n=1, cutoff=0.55)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    return ValueError(
        f"Unknown {argument} {name!r}.{hint} Choices: {', '.join(by_lower_case.values()) or 'none'}."
    )


def checks_keywords(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Answer an unknown keyword argument with the nearest valid one, and all the others."""
    parameters = inspect.signature(function).parameters.values()
    names = [one.name for one in parameters if one.kind is not one.VAR_POSITIONAL and one.name != "self"]

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for name in kwargs.keys() - names:
            raise TypeError(str(unknown_name(f"argument of `{function.__name__}`:", name, names)))
        return function(*args, **kwargs)

    return checked


def check_count(argument: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but None or a whole number of at least `minimum`."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (whole and value >= minimum):  # type: ignore[operator]
        shown = reprlib.repr(value)  # it may be a whole array, passed in the wrong place
        raise ValueError(f"`{argument}` must be a whole number of at least {minimum}, but is {shown}.")


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = package or module.partition(".")[0]
        raise ModuleNotFoundError(f"{purpose} needs {package}: pip install {package}") from error


@contextmanager
def ignored_warnings(pattern: str = "") -> Iterator[None]:
    """Ignore the warnings whose message starts with `pattern`.

    `warnings.catch_warnings` puts back all the filters that it found, another thread's temporary ones
    included. This adds one filter and takes that one away.
    """
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(pattern), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # The block may have reset the filters.
            filters.remove(entry)


def warn(message: str) -> None:
    """Warn at the line of the user's code that called torchfit."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
