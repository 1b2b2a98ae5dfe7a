"""A module's layers, output shapes and weight counts as a table."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchfit._base.shards import class_name
from torchfit._base.tree import leaves, tensors
from torchfit._base.weights import saved_tensors
from torchfit.errors import check_count

_GAP = 2


class _LayerRow(NamedTuple):
    path: str
    kind: str
    weights: list[Tensor]
    depth: int = 0
    heading: bool = False  # the rows below it count its weights


def count_params(module: nn.Module) -> int:
    """The number of values in the module's parameters and saved float buffers. Shared ones count once."""
    weights = _weights(module).values()
    if any(map(is_lazy, weights)):
        raise ValueError("The module has lazy layers whose size is not known yet. Call it on a batch first.")
    return _size(weights)


def summarize(
    module: nn.Module,
    run_forward: Callable[[], object] | None,
    *,
    line_length: int | None = None,
    positions: Sequence[float] | None = None,
    expand_nested: bool = False,
    show_trainable: bool = False,
    layer_range: Sequence[str] | None = None,
) -> str:
    """Keras's summary table. `run_forward` calls the module once, which gives the output shapes."""
    check_count("line_length", line_length)
    shapes = _output_shapes(module, run_forward) if run_forward else {}
    weights = _weights(module)
    rows = list(_rows(module, "", 0, weights, expand_nested)) if _children(module) else []
    rows = rows or [_LayerRow("", class_name(module), list(weights.values()))]

    seen: set[int] = set()
    table = []
    for row in rows:
        label = "  " * row.depth + (f"{row.path} ({row.kind})" if row.path else row.kind)
        unknown = "" if row.kind in ("Parameter", "buffer") else "-" if run_forward else "?"
        table.append([label, shapes.get(row.path, unknown), _count_cell(row, seen), _trainable_cell(row)])
    header = ["Layer (type)", "Output Shape", "Param #", "Trainable"][: 3 + bool(show_trainable)]
    table = [header] + [cells[: len(header)] for cells in table[_select(rows, layer_range)]]

    widths = _widths(table, line_length, positions)
    head, *body = (_line(cells, widths) for cells in table)
    rule = "=" * sum(widths)
    title = f'Model: "{class_name(module)}"'
    return "\n".join([title, rule, head, "-" * len(rule), *body, rule, *_totals(list(weights.values()))])


def _weights(module: nn.Module) -> dict[int, Tensor]:
    """What Keras calls weights, by id: also running statistics, but no counters and no unsaved caches."""
    saved = set(map(id, saved_tensors(module).values()))
    buffers = [buffer for buffer in module.buffers() if id(buffer) in saved and buffer.is_floating_point()]
    return {id(weight): weight for weight in [*module.parameters(), *buffers]}


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights if not is_lazy(weight))


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    # named_children would list a layer that is used twice only once.
    layers = module.named_modules(remove_duplicate=False)
    return [(name, layer) for name, layer in layers if name and "." not in name]


def _rows(
    module: nn.Module, prefix: str, depth: int, counted: dict[int, Tensor], expand: bool
) -> Iterator[_LayerRow]:
    for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if id(weight) in counted:
            yield _LayerRow(
                prefix + name, "Parameter" if isinstance(weight, nn.Parameter) else "buffer", [weight], depth
            )
    for name, layer in _children(module):
        path, kind = prefix + name, class_name(layer)
        weights = [weight for weight in [*layer.parameters(), *layer.buffers()] if id(weight) in counted]
        if isinstance(layer, (nn.ModuleList, nn.ModuleDict)):  # never called, so it has no output to show
            yield from _rows(layer, f"{path}.", depth, counted, expand)
        elif expand and _children(layer):
            yield _LayerRow(path, kind, weights, depth, heading=True)
            yield from _rows(layer, f"{path}.", depth + 1, counted, expand)
        else:
            yield _LayerRow(path, kind, weights, depth)


def _output_shapes(module: nn.Module, run_forward: Callable[[], object]) -> dict[str, str]:
    """What each layer that ran gave, by its path."""
    calls: dict[int, list[str]] = defaultdict(list)
    batch_size: list[int] = []

    def note_batch_size(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not batch_size:
            batch_size.extend([tensor.size(0) for tensor in tensors((args, kwargs)) if tensor.ndim][:1])

    def note_output(layer: nn.Module, args: Any, output: Any) -> None:
        parts = [_shape(leaf, batch_size) for leaf in leaves(output) if leaf is not None]
        calls[id(layer)].append(parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]")

    paths: dict[int, list[str]] = defaultdict(list)
    for path, layer in module.named_modules(remove_duplicate=False):
        paths[id(layer)].append(path)
    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # these take no hooks
                hooks.enter_context(layer.register_forward_pre_hook(note_batch_size, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(note_output))
        run_forward()

    shapes: dict[str, str] = {}
    for key, outputs in calls.items():
        # A layer that is listed once per call, as in a Sequential, shows each call in its own row.
        if len(outputs) != len(paths[key]):
            outputs = [" or ".join(dict.fromkeys(outputs))] * len(paths[key])
        shapes.update(zip(paths[key], outputs, strict=True))
    return shapes


def _shape(value: Any, batch_size: list[int]) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    if value.is_nested:
        return "ragged"
    sizes = list(value.shape)
    return str((None, *sizes[1:]) if sizes and sizes[:1] == batch_size else tuple(sizes))


def _count_cell(row: _LayerRow, seen: set[int]) -> str:
    """A shared weight counts in the first row that holds it, so that the column adds up."""
    new = [weight for weight in row.weights if id(weight) not in seen]
    if not row.heading:
        seen.update(map(id, new))
    count = "?" if any(map(is_lazy, new)) else f"{_size(new):,}"
    if row.heading:
        return f"({count})"
    return count if len(new) == len(row.weights) else f"(shared) {count}"


def _trainable_cell(row: _LayerRow) -> str:
    flags = {weight.requires_grad for weight in row.weights if isinstance(weight, nn.Parameter)}
    return "-" if not flags else "partly" if len(flags) > 1 else "Y" if True in flags else "N"


def _select(rows: list[_LayerRow], layer_range: Sequence[str] | None) -> slice:
    if layer_range is None:
        return slice(None)
    if isinstance(layer_range, str) or len(layer_range) != 2:
        raise ValueError(f"`layer_range` must be the first and last layer's names, but is {layer_range!r}.")
    matches = [[i for i, row in enumerate(rows) if re.match(name, row.path)] for name in layer_range]
    if not all(matches):
        names = ", ".join(row.path for row in rows)
        raise ValueError(f"`layer_range` {layer_range!r} has a name that matches no layer. Layers: {names}.")
    first, last = sorted((matches[0][0], matches[1][-1]))
    return slice(first, last + 1)


def _widths(table: list[list[str]], line_length: int | None, positions: Sequence[float] | None) -> list[int]:
    natural = [max(map(len, column)) + _GAP for column in zip(*table, strict=True)]
    line_length = line_length or sum(natural)
    if positions is None:
        positions = [end / sum(natural) for end in itertools.accumulate(natural)]
    elif len(positions) != len(natural) or any(a >= b for a, b in itertools.pairwise([0, *positions])):
        raise ValueError(f"`positions` must be {len(natural)} rising column ends, but is {positions!r}.")
    ends = [round(end * line_length if positions[-1] <= 1 else end) for end in positions]
    return [max(end - start, _GAP + 1) for start, end in itertools.pairwise([0, *ends])]


def _line(cells: list[str], widths: list[int]) -> str:
    wrapped = [textwrap.wrap(cell, width - _GAP) for cell, width in zip(cells, widths, strict=True)]
    lines = [
        "".join(f"{part:{side}{width}}" for part, side, width in zip(parts, "<<>>", widths, strict=False))
        for parts in itertools.zip_longest(*wrapped, fillvalue="")
    ]
    return "\n".join(line.rstrip() for line in lines)


def _totals(weights: list[Tensor]) -> Iterator[str]:
    sized = [weight for weight in weights if not is_lazy(weight)]
    for label, flags in (("Total", (True, False)), ("Trainable", (True,)), ("Non-trainable", (False,))):
        chosen = [weight for weight in sized if weight.requires_grad in flags]
        size = sum(weight.numel() * weight.element_size() for weight in chosen)
        power = min(max(size.bit_length() - 1, 0) // 10, 3)
        yield f"{label} params: {_size(chosen):,} ({size / 1024**power:.2f} {('B', 'KB', 'MB', 'GB')[power]})"
    if len(sized) < len(weights):
        yield "Lazy layers are not counted until the module has been called."
