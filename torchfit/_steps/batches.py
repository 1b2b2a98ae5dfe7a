"""Which part of a batch is input, target and weight, and how the inputs reach `forward`."""

from __future__ import annotations

import difflib
import inspect
import math
import os
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchfit._base.contracts import TARGET_KEYS, Columns
from torchfit._base.late_checks import check_later
from torchfit._base.torch_internals import unwrap
from torchfit._base.tree import describe, leaves, map_tensors, to_numpy
from torchfit._steps.graphs import masks_of

Passing = Literal["whole", "positional", "keywords"]  # how `x` is handed to `forward`

STEP_TO_WRITE = (
    "Or take the batch apart yourself: subclass Model with this, and likewise `train_step`:\n"
    "    def test_step(self, data):\n"
    "        return super().test_step((data[...], data[...]))  # (inputs, target)"
)
_LIST_OF_TENSORS = re.compile(r"(typing\.)?[Ll]ist\[(torch\.)?Tensor\]")
_PLAIN_TYPE = re.compile(r"((typing\.)?Optional\[)?(bool|int|float|str)(\]| \| None)?")


class Batch(NamedTuple):
    x: Any
    y: Any
    weight: Any
    passing: Passing = "whole"
    target_key: str | None = None  # where a mapping held the target
    node_masks: Mapping[str, Tensor] | None = None


class BatchReader:
    """Reads batches against the signature of one module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        try:
            parameters = list(inspect.signature(unwrap(module).forward).parameters.values())
        except ValueError:  # a TorchScript method shows its signature in its schema alone
            arguments = module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
            kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
            parameters = [
                inspect.Parameter(one.name, kind, default=None if one.has_default_value() else empty)
                for one in arguments
            ]
        kinds = {parameter.kind for parameter in parameters}
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self.takes_mode = any(one.name == "training" for one in named)
        # A setting, such as a flag, gets no part of a batch. Nor can any later parameter by position.
        inputs = list(takewhile(lambda one: not _is_setting(one), named))
        positional = [one for one in inputs if one.kind != one.KEYWORD_ONLY]
        named = [one for one in named if one.name != "training"]
        self.names = [one.name for one in named]
        self.required_names = {one.name for one in named if one.default is one.empty}
        self.required = sum(one.default is one.empty for one in positional)
        self.accepted = math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else max(len(positional), 1)
        self.any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        # As in a detector, whose first argument is a list with one tensor for each sample.
        self.takes_images = self.names[:2] == ["images", "targets"] or (
            self.names[:1] == ["images"] and bool(_LIST_OF_TENSORS.fullmatch(str(named[0].annotation)))
        )
        self.inputs_seen: int | None = None  # how many items of a batch fit or evaluate have read as inputs
        self.sample_lists = False  # a batch has been a list of samples, so a short one has no target either
        self.last_shapes: Batch | None = None
        self.last_rows: Batch | None = None

    def remember(self, batch: Batch) -> None:
        """Keep the shapes of the inputs for `summary`, and a few rows for `export`."""
        self.last_rows = None
        if all(isinstance(leaf, Tensor) for leaf in leaves(batch.x)):
            self.last_shapes = Batch(map_tensors(lambda x: x.to("meta"), batch.x), None, None, batch.passing)
            self.last_rows = self.last_shapes._replace(x=map_tensors(_first_rows, batch.x))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds none of the user's data."""
        return vars(self) | {"last_rows": None}

    def read(self, raw: Any, own_loss: bool) -> Batch:
        """Split `raw` ahead of its step, and check its weights, which a replay of the step cannot."""
        batch = self.split(raw, own_loss, False)
        if batch.weight is not None and type(raw) is not Columns:
            check_weights(batch.weight)
        return batch

    def split(self, raw: Any, own_loss: bool, predicting: bool) -> Batch:
        """Split `raw`. With `own_loss` the target is going to `forward` too, as one more argument."""
        if type(raw) is Columns:
            x, y, weight = raw
            if y is None and type(x) is not Tensor and isinstance(x, Mapping):
                return self._read_mapping(x, weight, predicting)
            if type(x) is list and len(x) == 1 and not self.lists_images(x):
                x = x[0]
        elif isinstance(raw, (tuple, list)) and not isinstance(raw, PackedSequence):
            x, y, weight = self._read_inputs(raw) if predicting else self._read_sequence(raw, own_loss)
        elif isinstance(raw, Mapping):
            return self._read_mapping(raw, None, predicting)
        else:
            return Batch(raw, None, None) if isinstance(raw, Tensor) else self._read_object(raw)
        if type(x) is Tensor:
            batch = Batch(x, y, weight)
        elif self.lists_images(x) or _has_target_per_sample(x, y):
            self.takes_images |= self.required - own_loss <= 1 and _is_images(x)
            batch = Batch(list(x), list(y) if isinstance(y, tuple) else y, weight)
        elif isinstance(x, Mapping):
            batch = self._with_keywords(x, y, weight, None)
        else:
            batch = Batch(x, y, weight, self._passing(x, own_loss and y is not None), None, masks_of(x))
        if not predicting:
            self.inputs_seen = len(x) if batch.passing == "positional" else 1
        return batch

    def lists_images(self, x: Any) -> bool:
        """Whether `x` is a detector's list of images, however few, and not several inputs."""
        return self.takes_images and _is_images(x)

    def _read_object(self, raw: Any) -> Batch:
        """A graph batch goes whole, unless `forward` asks for several of its parts by name."""
        y = getattr(raw, "y", None)
        key = None if y is None else "y"
        if len(wanted := self.required_names - set(TARGET_KEYS)) > 1:
            parts = {name: getattr(raw, name, None) for name in self.names if name not in TARGET_KEYS}
            parts = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
            if wanted <= set(parts):
                return Batch(parts, y, None, "keywords", key, masks_of(raw))
        return Batch(raw, y, None, "whole", key, masks_of(raw))

    def _read_sequence(self, raw: Any, own_loss: bool) -> tuple[Any, Any, Any]:
        raw = self._without_names(raw) if len(raw) > 2 else raw
        count = len(raw)
        if count <= 2:
            return raw[0], raw[1] if count == 2 else None, None
        if (
            count == self.required and not own_loss
        ):  # all are inputs, such as an anchor, a positive and a negative
            return tuple(raw), None, None
        ends_in_floats = count == 3 and all(_is_floating(leaf) for leaf in leaves(raw[2]))
        names_inputs = isinstance(raw[0], Mapping) and self.required_names <= raw[0].keys() & set(self.names)
        if count - 1 <= self.accepted and not (ends_in_floats and names_inputs and self.required_names):
            return tuple(raw[:-1]), raw[-1], None
        if ends_in_floats:
            return raw[0], raw[1], raw[2]
        raise ValueError(
            f"The batch {describe(raw)} has {count} items, but `forward` accepts {self.accepted}. A batch is "
            "(*inputs, target), or (x, y, sample_weight) with floating-point weights. Drop the extra items "
            f"in the data set or its `collate_fn`. {STEP_TO_WRITE}"
        )

    def _without_names(self, raw: Any) -> Any:
        """`raw` without text, such as file names, that `forward` has no use for."""
        items = [item for item in raw if not _is_text(item)]
        is_spare = _is_text(raw[-1]) or len(raw) - 1 > self.accepted or _is_text(raw[0])
        return tuple(items) if is_spare and max(self.required, 1) < len(items) < len(raw) else raw

    def may_end_in_weights(self, raw: Any, batch: Batch) -> bool:
        """Whether a batch that was read as (input, optional input, target) may be (input, target, weight)."""
        is_triple = type(raw) in (tuple, list) and len(raw) == 3 and batch.passing == "positional"
        if not is_triple or self.required > 1 or len(self.names) < 2 or batch.weight is not None:
            return False
        second, last = batch.x[-1], batch.y
        if not (isinstance(second, Tensor) and isinstance(last, Tensor) and last.is_floating_point()):
            return False
        lengths, wanted = ([n for n in one.shape if n != 1] for one in (last, second))
        return lengths == wanted[: len(lengths)] and bool((last >= 0).all())

    def _read_inputs(self, raw: Any) -> tuple[Any, None, None]:
        """A batch for `predict`, which may or may not end in a target."""
        if len(raw) > 1 and _is_text(raw[-1]) and len(raw) > self.required and not _is_text(raw[0]):
            raw = tuple(raw[:-1]) if self.inputs_seen != len(raw) else raw
        raw = self._without_names(raw) if len(raw) > 2 else raw
        count = len(raw)
        if self.lists_images(raw):
            return raw, None, None
        if self.lists_images(raw[0]) or (count == 2 and _has_target_per_sample(*raw)):
            return list(raw[0]), None, None
        if (
            self.required <= 1
            and isinstance(raw, list)
            and (self.sample_lists or count > max(3, self.accepted))
        ):
            self.sample_lists = True
            return raw, None, None
        if isinstance(raw[0], (tuple, list)) and count <= 2 and self._passing(raw[0], False) == "positional":
            return raw[0], None, None
        readings = [n for n in (count - 1, count) if max(self.required, 1) <= n <= self.accepted]
        if len(readings) > 1:
            if self.inputs_seen is None and not isinstance(raw[0], (Mapping, list, tuple)):
                raise ValueError(
                    f"The last item of the batch {describe(raw)} could be a target or an input of `forward`. "
                    "Pass the inputs as arrays, yield them in a dict by parameter name, or wrap them as "
                    "((*inputs,),)."
                )
            readings = [count if self.inputs_seen == count else count - 1]
        return tuple(raw[: readings[0]]) if readings and readings[0] > 1 else raw[0], None, None

    def _passing(self, x: Any, with_target: bool) -> Passing:
        if not isinstance(x, (tuple, list)) or isinstance(x, PackedSequence):
            return "whole"
        if isinstance(x, tuple):
            return "positional" if self.required - with_target <= len(x) <= self.accepted else "whole"
        return "positional" if 1 < len(x) == self.required - with_target else "whole"

    def _read_mapping(self, raw: Mapping[Any, Any], weight: Any, predicting: bool) -> Batch:
        key = next((key for key in TARGET_KEYS if key in raw), None)
        if key is None or (predicting and key in self.required_names):
            return self._with_keywords(raw, None, weight, None)
        rest = {name: value for name, value in raw.items() if name != key}
        return self._with_keywords(rest, raw[key], weight, key)

    def _with_keywords(self, x: Mapping[Any, Any], y: Any, weight: Any, key: str | None) -> Batch:
        named = {name: value for name, value in x.items() if name in self.names}
        batch = Batch(x, y, weight, "keywords", key, masks_of(x))
        missing = self.required_names - set(named) - ({key, *TARGET_KEYS} if y is not None else set())
        if missing or not (named or self.any_keyword):
            return batch._replace(passing="whole")
        if self.any_keyword or len(named) == len(x):
            return batch
        unfilled = [name for name in self.names if name not in named]
        for name in set(x) - set(named):
            if meant := difflib.get_close_matches(str(name), unfilled, n=1, cutoff=0.85):
                raise ValueError(
                    f"The batch has the key {name!r}, but `forward` calls it {meant[0]!r}. Rename it."
                )
        return batch._replace(x=named)

    def arguments(self, batch: Batch, y: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """What `forward` is called with. `y` is the target, if `forward` is to get it."""
        x, _, _, passing, key, _ = batch
        args = (x,) if passing == "whole" else tuple(x) if passing == "positional" else ()
        kwargs = x if passing == "keywords" else {}
        if y is None:
            return args, kwargs
        free = [name for name in self.names[len(args) :] if name not in kwargs]
        if name := next((name for name in (key, *TARGET_KEYS) if name in free), None):
            return args, {**kwargs, name: y}
        if passing == "keywords" and self.any_keyword:
            return args, {**kwargs, key or "labels": y}
        if passing != "keywords" and len(args) < self.accepted:
            return (*args, y), kwargs
        if passing == "whole" and key is not None:
            return ({**x, key: y} if isinstance(x, Mapping) else x,), kwargs
        raise ValueError(
            "No `loss` was compiled, so the module must compute its own, but its `forward` has no parameter "
            "for the target. Pass a loss, as in model.compile(loss='mse')."
        )


def _first_rows(x: Tensor) -> Tensor:
    return x.detach()[:3].clone() if x.ndim and x.layout is torch.strided and not x.is_nested else x.detach()


def _is_setting(parameter: inspect.Parameter) -> bool:
    """Whether a parameter of `forward` is meant for a flag, a number or a name, and not for a tensor."""
    if parameter.name == "training":
        return True
    annotation = parameter.annotation
    is_typed = _PLAIN_TYPE.fullmatch(annotation.__name__ if type(annotation) is type else str(annotation))
    is_flag = isinstance(parameter.default, (bool, str)) or bool(is_typed)
    return is_flag and parameter.default is not parameter.empty


def _is_text(item: Any) -> bool:
    return isinstance(item, (tuple, list)) and bool(item) and isinstance(item[0], (str, bytes, os.PathLike))


def _is_images(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and all(getattr(item, "ndim", None) == 3 for item in x)


def _has_target_per_sample(x: Any, y: Any) -> bool:
    """Whether `y` holds a mapping for each item of `x`, as in the batches of a detection data set."""
    are_listed = isinstance(x, (tuple, list)) and isinstance(y, (tuple, list)) and len(x) == len(y)
    return are_listed and all(isinstance(target, Mapping) for target in y)


def _is_floating(leaf: Any) -> bool:
    return "float" in str(getattr(leaf, "dtype", type(leaf)))


def check_weights(weights: Any) -> None:
    """On the host this is done in NumPy, which a recording of the step does not see."""
    for leaf in leaves(weights):
        if not isinstance(leaf, Tensor) or leaf.is_cpu:
            values = to_numpy(leaf) if isinstance(leaf, Tensor) else np.asarray(leaf)
            if values.size:
                _check_extremes(values.min(), values.max())
        elif leaf.numel():
            check_later(_check_extremes, *leaf.detach().aminmax())


def _check_extremes(low: float, high: float) -> None:
    if not 0 <= low <= high < math.inf:
        raise ValueError(
            "A batch's third item is its `sample_weight`, which must be finite and 0 or more, but it runs "
            f"from {low:g} to {high:g}."
        )


def count_rows(x: Any, y: Any = None, passing: Passing = "whole") -> int:
    """The number of samples in a batch."""
    if isinstance(leader := x if y is None else y, Tensor) and leader.ndim:
        return leader.shape[0]
    item = x[0] if passing == "positional" else x
    is_listed = isinstance(item, list) or (isinstance(item, tuple) and _has_target_per_sample(item, x[-1]))
    if is_listed and not isinstance(y, (tuple, Mapping)):
        return len(item)
    for leaf in leaves((y, item)):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf.shape[0]
    return getattr(item, "num_graphs", 1)
