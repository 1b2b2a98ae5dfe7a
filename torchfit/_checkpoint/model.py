"""The files of `save_weights` and `save`."""

from __future__ import annotations

import json
import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from torchfit._base.contracts import Stateful
from torchfit._base.replicas import replicas
from torchfit._base.shards import whole_on_first
from torchfit._base.torch_internals import unwrap
from torchfit._base.tree import describe
from torchfit._base.undo import preserved, saved_state
from torchfit._checkpoint import adapters
from torchfit._checkpoint.archive import (
    is_versioned,
    read_archive,
    read_versioned,
    unreadable,
    write_archive,
    write_versioned,
)
from torchfit._checkpoint.atomic import FilePath, as_path
from torchfit._checkpoint.frozen import base_of
from torchfit._checkpoint.matching import filled
from torchfit._checkpoint.safetensors import (
    is_safetensors,
    read_safetensors,
    read_safetensors_metadata,
    write_safetensors,
)
from torchfit._checkpoint.shard_files import read_shards
from torchfit._checkpoint.subclass import SubclassState

_MEANING = "meaning"
_BASE = "base"


class Meaning(NamedTuple):
    """What must be known beside the weights to use them, in plain values."""

    columns: dict[str, list[str]]  # of the data frames that training saw
    readings: dict[str, Any]  # of the outputs

    @classmethod
    def of(cls, content: Mapping[str, Any]) -> Meaning:
        return cls(content.get("columns", {}), content.get("readings", {}))


def _weights_to_save(module: nn.Module, trainable_only: bool) -> dict[str, Any]:
    """The entry "weights" of a file, and with `trainable_only` the checksums of those that it lacks."""
    weights = unwrap(module).state_dict()
    if not trainable_only:
        return {"weights": weights}
    base = base_of(unwrap(module))
    for key in base:
        del weights[key]
    return {"weights": weights, _BASE: base}


def save_weights(
    module: nn.Module, path: FilePath, meaning: Meaning | None = None, trainable_only: bool = False
) -> None:
    content = _weights_to_save(module, trainable_only)
    state = whole_on_first(content["weights"])
    notes = {_MEANING: json.dumps(meaning._asdict())} if meaning and any(meaning) else {}
    if trainable_only:
        notes[_BASE] = json.dumps(content[_BASE])
    if as_path(path).endswith(".safetensors"):
        write_safetensors(path, state, notes)
        return
    if notes:
        # A state dict carries each layer's version in this attribute, and layers ignore its other entries.
        layers = dict(getattr(state, "_metadata", {}))
        state = OrderedDict(state)
        vars(state)["_metadata"] = layers | {"": layers.get("", {}) | {"torchfit": notes}}
    write_archive(path, state)


def _read_weights(path: FilePath) -> tuple[dict[str, Any], dict[str, str] | None, Meaning]:
    content: Any = read_safetensors(path) if is_safetensors(path) else read_archive(path)
    if is_versioned(path, content, "backup"):
        weights = read_shards(os.path.dirname(path), content.get("shards"), content["run"]["weights"], [])
        return weights, content.get(_BASE), Meaning.of(content["run"])
    if is_versioned(path, content, "model"):
        return content["weights"], content.get(_BASE), Meaning.of(content)
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):  # Lightning's layout
        content = content["state_dict"]
    if not (isinstance(content, dict) and all(isinstance(key, str) for key in content)):
        raise unreadable(path, f"it holds {describe(content)}, not a module's state_dict().")
    if is_safetensors(path):
        notes = read_safetensors_metadata(path)
    else:
        notes = getattr(content, "_metadata", {}).get("", {}).get("torchfit", {})
    return content, json.loads(notes.get(_BASE, "null")), Meaning.of(json.loads(notes.get(_MEANING, "{}")))


def load_weights(module: nn.Module, path: FilePath, skip_mismatch: bool = False) -> Meaning:
    def read() -> tuple[Any, ...]:
        file = adapters.file_in(as_path(path))
        return file, *_read_weights(file), adapters.read_settings(file)

    file, weights, base, meaning, settings = replicas().from_first("load_weights", read)
    if base is None and adapters.is_adapter(file, weights, module):
        adapters.load_adapter(module, weights, settings, file, skip_mismatch)
        return meaning
    with filled(module, weights, base, file, skip_mismatch):
        return meaning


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
    held: SubclassState,
    meaning: Meaning,
    trainable_only: bool = False,
) -> None:
    check_model_suffix(as_path(path))
    content = {
        **_weights_to_save(module, trainable_only),
        "optimization": None if optimization is None else optimization.state_dict(),
        "history": history,
    }
    if held.parts:
        content["held"] = held.state_dict()
    content |= {name: part for name, part in meaning._asdict().items() if part}
    write_versioned(path, "model", whole_on_first(content))


def _read_model(path: FilePath) -> dict[str, Any]:
    advice = "load reads what save wrote; use load_weights for weights alone."
    if is_safetensors(path):
        raise unreadable(path, f"it is a safetensors file. {advice}")
    return read_versioned(path, "model", advice)


def load_model(
    path: FilePath, module: nn.Module, optimization: Stateful, held: SubclassState
) -> tuple[dict[str, Any] | None, Meaning]:
    """Fill `module`, `optimization` and `held`, and return the history and the meaning."""
    path = as_path(path)
    content = replicas().from_first("load", lambda: _read_model(path))
    with (
        filled(module, content["weights"], content.get(_BASE), path, skip_mismatch=False),
        preserved(saved_state(held), only_on_error=True),
    ):
        if "held" in content:
            held.load_state_dict(content["held"])
        if content["optimization"] is not None:
            optimization.load_state_dict(content["optimization"])
    return content["history"], Meaning.of(content)
