"""The files of `save_weights` and `save`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from torchfit._checkpoint.archive import (
    is_versioned,
    read_archive,
    read_versioned,
    unreadable,
    write_archive,
    write_versioned,
)
from torchfit._checkpoint.atomic import FilePath, as_path
from torchfit._checkpoint.held import Held
from torchfit._checkpoint.matching import fill_module, weights_restored_on_error
from torchfit._checkpoint.safetensors import is_safetensors, read_safetensors, write_safetensors
from torchfit._contracts import Stateful
from torchfit._distributed import replicas
from torchfit._tree import describe


def save_weights(module: nn.Module, path: FilePath) -> None:
    write = write_safetensors if as_path(path).endswith(".safetensors") else write_archive
    write(path, module.state_dict())


def _read_weights(path: FilePath) -> Mapping[str, Any]:
    content: Any = read_safetensors(path) if is_safetensors(path) else read_archive(path)
    if is_versioned(path, content, "model"):
        content = content["weights"]
    elif is_versioned(path, content, "backup"):
        content = content["run"]["weights"]
    elif isinstance(content, dict) and isinstance(content.get("state_dict"), dict):  # Lightning's layout
        content = content["state_dict"]
    if not (isinstance(content, dict) and all(isinstance(key, str) for key in content)):
        raise unreadable(path, f"it holds {describe(content)}, not a module's state_dict().")
    return content


def load_weights(module: nn.Module, path: FilePath, skip_mismatch: bool = False) -> None:
    path = as_path(path)
    weights = replicas().from_first("load_weights", lambda: _read_weights(path))
    with weights_restored_on_error(module):
        fill_module(module, weights, path, skip_mismatch)


def check_model_suffix(path: str) -> None:
    if path.endswith(".safetensors"):
        raise ValueError(
            f"Cannot save a whole model as {path!r}: safetensors holds weights alone. "
            "Use save_weights or save_weights_only=True, or another suffix such as .pt."
        )


def save_model(
    path: FilePath,
    module: nn.Module,
    optimization: Stateful | None,
    history: dict[str, Any] | None,
    held: Held | None = None,
    columns: dict[str, list[str]] | None = None,
) -> None:
    check_model_suffix(as_path(path))
    content = {
        "weights": module.state_dict(),
        "optimization": None if optimization is None else optimization.state_dict(),
        "history": history,
    }
    if held and held.parts:
        content["held"] = held.state_dict()
    if columns:
        content["columns"] = columns
    write_versioned(path, "model", content)


def _read_model(path: FilePath) -> dict[str, Any]:
    advice = "load reads what save wrote; use load_weights for weights alone."
    if is_safetensors(path):
        raise unreadable(path, f"it is a safetensors file. {advice}")
    return read_versioned(path, "model", advice)


def load_model(
    path: FilePath, module: nn.Module, optimization: Stateful, held: Held | None = None
) -> tuple[dict[str, Any] | None, dict[str, list[str]]]:
    """Fill `module`, `optimization` and `held`, and return the history and training's column names."""
    path = as_path(path)
    content = replicas().from_first("load", lambda: _read_model(path))
    with weights_restored_on_error(module), ExitStack() as undo:
        fill_module(module, content["weights"], path, skip_mismatch=False)
        if held and "held" in content:
            undo.enter_context(held.restored_on_error())
            held.load_state_dict(content["held"])
        if content["optimization"] is not None:
            optimization.load_state_dict(content["optimization"])
    return content["history"], content.get("columns", {})
