"""The adapter files of peft, whose keys lack the adapter's name. peft itself puts them in place."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchfit._checkpoint.archive import unreadable
from torchfit._checkpoint.frozen import apart_from_base, refuse_shards
from torchfit._checkpoint.matching import has_unknown_keys, listed, misfits_of
from torchfit.errors import require, warn

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_LORA_KEY = re.compile(r"base_model\.model\..*\.lora_A\.weight")
# Settings that change what the same weights compute.
_SETTINGS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "alpha", "scaling")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def file_in(path: str) -> str:
    """The adapter's file, if `path` is a folder that `save_pretrained` wrote. Otherwise `path`."""
    return next(filter(os.path.isfile, (os.path.join(path, name) for name in _FILES)), path)


def is_adapter(path: str, saved: Mapping[str, Any], module: nn.Module) -> bool:
    looks_so = os.path.basename(path) in _FILES or any(map(_LORA_KEY.fullmatch, saved))
    return looks_so and has_unknown_keys(saved, module)


def read_settings(path: str) -> dict[str, Any]:
    file = Path(path).with_name("adapter_config.json")
    if not (os.path.basename(path) in _FILES and file.is_file()):
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise unreadable(file, f"it is not the configuration of an adapter ({error}).") from error


def _hosts(module: nn.Module, place: str = "module") -> dict[str, Any]:
    """The outermost layers that peft has wrapped, or has put adapters in."""
    if hasattr(type(module), "peft_config") or "peft_config" in vars(module):
        return {place: module}
    found = (_hosts(child, f"{place}.{name}") for name, child in module.named_children())
    return {name: host for hosts in found for name, host in hosts.items()}


def _active_adapter(module: nn.Module, path: str) -> tuple[Any, str]:
    hosts = {host: place for place, host in _hosts(module).items()}
    if not hosts:
        raise unreadable(
            path,
            "it is a peft adapter, but the module has no adapters. Wrap the module first, with "
            "peft.get_peft_model(module, config) and the adapter's configuration.",
        )
    if len(hosts) > 1:
        raise unreadable(
            path,
            f"it is one peft adapter, but {' and '.join(hosts.values())} each have their own. Load it into "
            "one of them, with torchfit.Model(that_part).load_weights(path).",
        )
    (host,) = hosts
    names = list(host.peft_config)
    if len(names) > 1:
        active = getattr(host, "active_adapters", names)
        names = active() if callable(active) else active  # a method in transformers' own models
    if len(names) != 1:
        raise unreadable(path, f"the adapters {names} are all active. Choose one with `set_adapter`.")
    config = host.peft_config[names[0]]
    has_encoder = config.peft_type == "P_TUNING" or getattr(config, "prefix_projection", False)
    if has_encoder and not config.inference_mode:
        raise unreadable(
            path, "peft saves a prompt without its encoder. Configure the adapter with inference_mode=True."
        )
    if any(getattr(layer, "merged_adapters", None) for layer in host.modules()):
        raise unreadable(path, "the module's adapter is merged into its base. Call `unmerge_adapter` first.")
    return host, names[0]


def _other_settings(saved: Mapping[str, Any], config: Any) -> list[str]:
    starts = saved.get("init_lora_weights"), getattr(config, "init_lora_weights", None)
    changes_base = any(str(start).startswith(_STARTS_THAT_CHANGE_THE_BASE) for start in starts)
    return [
        f"{name} is {saved[name]!r} in adapter_config.json but {own!r} in the module"
        for name in (*_SETTINGS, *["init_lora_weights"] * changes_base)
        if name in saved and (own := getattr(config, name, saved[name])) != saved[name]
    ]


def load_adapter(
    module: nn.Module, saved: Mapping[str, Any], settings: Mapping[str, Any], path: str, skip_mismatch: bool
) -> None:
    """Fill the active adapter. peft would skip what does not fit, or stop halfway, so checks come first."""
    host, name = _active_adapter(module, path)
    refuse_shards(module, "Loading a peft adapter", "Load it before the module is sharded.")
    peft = require("peft", "Loading an adapter")
    # Left to decide about the embeddings, peft would ask the hub. A file may hold them beside the adapter.
    needed = peft.get_peft_model_state_dict(host, adapter_name=name, save_embedding_layers=False)
    own = host.state_dict() | needed
    keys = {key.removeprefix(_PREFIX): key for key in own}
    state = {keys.get(key.removeprefix(_PREFIX), key): value for key, value in saved.items()}
    misfits = misfits_of(state, own) | {key: "is not in the file" for key in needed if key not in state}
    misfits |= {key: "is not in the module" for key in state if key not in own}
    fitting = {key: value for key, value in state.items() if key not in misfits}
    problems = _other_settings(settings, host.peft_config[name])
    problems += [f"{key} {reason}" for key, reason in misfits.items()]
    if problems and not (skip_mismatch and fitting):
        raise ValueError(
            f"The adapter in {path!r} does not fit the module's, so nothing was loaded:{listed(problems)}\n"
            "Wrap the same base with the configuration that the adapter was trained with."
        )
    if problems:
        warn(f"Skipped these differences while loading {path!r}:{listed(problems)}")
    before = {key: one.clone() for key in needed | fitting if isinstance(one := own[key], Tensor)}
    try:
        with apart_from_base(host):
            peft.set_peft_model_state_dict(host, before | fitting, adapter_name=name)
    except BaseException:
        peft.set_peft_model_state_dict(host, before, adapter_name=name)
        raise
