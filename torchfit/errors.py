"""Errors and warnings that several parts of torchfit share."""

from __future__ import annotations

import difflib
import importlib
import inspect
import numbers
import os
import warnings
from collections.abc import Iterable
from types import ModuleType

_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep


class NonFiniteError(RuntimeError):
    """Training produced a loss or a weight that is NaN or infinite."""


def unknown_name(argument: str, name: object, choices: Iterable[str]) -> ValueError:
    """The error for a name that is not among `choices`, with the nearest that is."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    return ValueError(f"Unknown {argument} {name!r}.{hint} Choices: {', '.join(by_lower_case.values())}.")


def check_count(argument: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but None or a whole number of at least `minimum`."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (whole and value >= minimum):  # type: ignore[operator]
        raise ValueError(f"`{argument}` must be a whole number of at least {minimum}, but is {value!r}.")


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = package or module.partition(".")[0]
        raise ModuleNotFoundError(f"{purpose} needs {package}: pip install {package}") from error


def warn(message: str) -> None:
    """Warn at the line of the user's code that called torchfit."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
