"""Finds the saved array of each weight that the rules have asked for, and lays it out for torch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchfit._convert.files import ConversionError, SavedKeras
from torchfit._convert.graph import INPUT, MODEL, KerasLayer
from torchfit._convert.writer import Shape

_NORM_WEIGHTS = ("gamma", "beta", "moving_mean", "moving_variance")


@dataclass(eq=False)
class KerasWeight:
    name: str  # Keras's, such as "kernel"
    shape: Shape  # likewise
    keys: list[str]  # in the state dict. Several keys share the rows.
    axes: tuple[int, ...] = ()  # Keras's axes in torch's order
    form: Shape | None = None  # torch's shape, if it joins some of those axes
    gates: tuple[int, ...] = ()  # the blocks of Keras's last axis in torch's order
    windows: int = 0  # how many of the first axes are a convolution's window
    folder: str = ""  # the attribute of the layer that holds it
    is_trainable: bool = True
    saved: str = ""  # its path in the file
    is_flipped: bool = False

    @property
    def order(self) -> tuple[int, ...]:
        return self.axes or tuple(range(len(self.shape)))

    def for_torch(self, array: np.ndarray) -> dict[str, Tensor]:
        """`array` is the weight, or anything of its shape such as an optimizer's average."""
        tensor = torch.from_numpy(array)
        tensor = tensor.flip(tuple(range(self.windows))) if self.is_flipped else tensor
        if self.gates:
            tensor = torch.cat([tensor.chunk(len(self.gates), -1)[gate] for gate in self.gates], -1)
        tensor = tensor.permute(self.order).clone(memory_format=torch.contiguous_format)
        parts = [row.clone() for row in tensor] if self.keys[1:] else [tensor.view(self.form or tensor.shape)]
        return dict(zip(self.keys, parts, strict=True))


Declared = Mapping[KerasLayer, list[KerasWeight]]


def in_order(layer: KerasLayer, declared: Declared) -> list[KerasWeight]:
    return [weight for part in layer.walk() for weight in declared.get(part, ())]


def _plain(path: str) -> str:
    """Releases differ in the underscores that they put into names, and Windows wrote backslashes."""
    path = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
    return re.sub(r"_(?!\d+(/|$))", "", path.lower()).replace("groupedquery", "groupquery")


class WeightFinder:
    """An .h5 file lists the arrays of each outermost layer. A .keras file has a path for every layer."""

    def __init__(self, saved: SavedKeras, model: KerasLayer) -> None:
        self._saved, self._model, file = saved, model, saved.weights
        self._lists: dict[str, list[str]] = {}
        self._arrays = {_plain(path): path for path in file.shapes}
        self._groups = {_plain(path).removesuffix("/vars") for path in file.groups}
        # Keras 2.13 comes across each layer twice, and so leaves out every other number.
        self._gap = 2 if any(path.startswith("/_layer_checkpoint") for path in file.groups) else 1
        self._paths: dict[KerasLayer, str] = {}
        self._by_name: dict[tuple[str, str], KerasLayer] = {}
        self.twins: dict[KerasLayer, KerasLayer] = {}  # layers that are an earlier one of another inner model
        start = "/model_weights" if "/model_weights" in file.groups else ""
        self._is_listed = any(key.startswith("layer_names") for key in file.groups[start])
        for name in [*file.listed(start, "layer_names"), "top_level_model_weights"]:
            if names := file.listed(f"{start}/{name}", "weight_names"):
                self._lists[name] = [f"{start}/{name}/{one}" for one in names]
        if not self._is_listed:
            self._locate(model, "")

    def _locate(self, layer: KerasLayer, path: str) -> None:
        self._paths[layer] = path
        if layer.folder == "layers":
            self._by_name.setdefault((layer.name, layer.saved_class), layer)
        # Keras 2 takes its operations for layers, but numbers them apart from any real layer.
        children = [child for child in layer.children if not child.is_operation and child.kind != INPUT]
        stems = {one: _plain(f"{path}/{one.folder}/{one.saved_class}") for one in children}
        counts, seen = Counter(stems.values()), Counter[str]()
        for child, stem in stems.items():
            own, last = (f"{stem}_{n * self._gap}" if n else stem for n in (seen[stem], counts[stem] - 1))
            own = own if child.folder in ("layers", "cells") else stem.rpartition("/")[0]
            # A layer that two inner models share is saved once. Keras 2 does not even count it again.
            is_counted = self._saved.version >= (3,)
            is_missing = layer.kind == MODEL and (own if is_counted else last) not in self._groups
            if twin := self._by_name.get((child.name, child.saved_class)) if is_missing else None:
                self.twins.update(zip(child.walk(), twin.walk(), strict=True))
            if twin and not is_counted:
                counts[stem] -= 1
            else:
                seen[stem] += 1
            self._locate(child, self._paths[twin] if twin else own)

    def vocabulary(self, layer: KerasLayer) -> bytes | None:
        found = {_plain(path): text for path, text in self._saved.vocabularies.items()}
        return found.get(self._paths.get(layer, ""))

    def take_all(self, layer: KerasLayer) -> dict[str, Tensor]:
        """The weights of a layer that the user rewrites, by their names in the file."""
        if self._is_listed:
            owner = next(one for one in self._model.children if layer in one.walk())
            listed, mark = self._lists.get(owner.name, []), re.compile(f"/{re.escape(layer.name)}(_\\d+)?/")
            paths = [path for path in listed if owner is layer or mark.search(path)]
            self._lists[owner.name] = [path for path in listed if path not in paths]
            names = [path.rpartition(f"/{layer.name}/")[2].removesuffix(":0") for path in paths]
        else:
            start = self._paths.get(layer, "?") + "/"
            paths = [self._arrays.pop(path) for path in list(self._arrays) if path.startswith(start)]
            paths.sort(key=lambda path: (path.count("/"), path.rpartition("/")[0], len(path), path))
            names = ["/".join(re.split(r"[/\\]", path)[start.count("/") :]) for path in paths]
            names = [name.replace("vars/", "") for name in names]
        return {
            name: torch.from_numpy(self._saved.weights.read(path))
            for name, path in zip(names, paths, strict=True)
        }

    def bind(self, declared: Declared) -> None:
        """Give each weight its path. Every weight needs an array of its shape, and every array a weight."""
        for layer, orders, paths in self._by_list(declared) if self._is_listed else self._by_path(declared):
            weights = next((order for order in orders if self._fits(order, paths)), None)
            if weights is None:
                wanted = [one.shape for one in orders[0]]
                given = [self._saved.weights.shapes.get(path) for path in paths]
                raise ConversionError(
                    f"the layer {layer} needs weights of the shapes {wanted!s:.300}, but the file has "
                    f"{given!s:.300}."
                )
            for weight, path in zip(weights, paths, strict=True):
                # Theano's convolution turns its kernel round.
                weight.saved, weight.is_flipped = (
                    path,
                    self._saved.weights.groups[""].get("backend") == "theano",
                )

    def _fits(self, weights: list[KerasWeight], paths: list[str]) -> bool:
        if [one.shape for one in weights] != [self._saved.weights.shapes.get(path) for path in paths]:
            return False
        # Shapes cannot tell the weights of a BatchNorm apart, but the names of an .h5 file can.
        names = [re.sub(r".*/|:0$", "", path) for path in paths]
        return all(
            name == one.name for name, one in zip(names, weights, strict=True) if name in _NORM_WEIGHTS
        )

    def _by_list(self, declared: Declared) -> Iterator[tuple[KerasLayer, list[list[KerasWeight]], list[str]]]:
        lists = {name: paths for name, paths in self._lists.items() if paths}
        layers = [layer for layer in self._model.children if in_order(layer, declared)]
        names = [layer.name for layer in layers]
        if not lists.keys() <= {layer.name for layer in self._model.children}:
            names = list(lists)  # as in Keras, a separate file of weights goes by position
        if len(names) != len(layers):
            raise ConversionError(f"it has {len(layers)} layers with weights, but weights for {len(names)}.")
        for layer, name in zip(layers, names, strict=True):
            weights = in_order(layer, declared)
            yield layer, [sorted(weights, key=lambda one: not one.is_trainable), weights], lists.pop(name, [])
        for layer in self._model.children:
            if layer.name in lists and layer in declared:
                yield layer, [[]], lists[layer.name]

    def _by_path(self, declared: Declared) -> Iterator[tuple[KerasLayer, list[list[KerasWeight]], list[str]]]:
        folders: dict[str, list[str]] = {}
        for path in sorted(self._arrays, key=lambda path: (len(path), path)):
            folders.setdefault(path.rpartition("/vars/")[0], []).append(self._arrays[path])
        for layer, weights in declared.items():
            for folder in (
                dict.fromkeys(["", *(one.folder for one in weights)]) if layer in self._paths else ()
            ):
                path = _plain(f"{self._paths[layer]}/{folder}".rstrip("/"))
                yield layer, [[one for one in weights if one.folder == folder]], folders.get(path, [])
