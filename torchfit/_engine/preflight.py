"""Checks that move a failure from the end of an epoch to before the first update."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.modes import eval_mode, train_mode
from torchfit._base.output_format import is_counted
from torchfit._base.torch_internals import BATCH_NORM_BASE
from torchfit._base.undo import no_trace
from torchfit._data import Source, check_validation_classes
from torchfit._engine.planner import Planner
from torchfit._engine.scored_pass import ScoredPass
from torchfit._engine.setup import Setup

_ROWS_TO_TRY = 5


def check_frozen_as_in_torch(setup: Setup) -> None:
    """On a layer, `trainable = False` and `requires_grad = False` set attributes that torch never reads."""
    stock = ("torch", "torchvision", "timm", "transformers")
    layers = [part for part in setup.module.modules() if type(part).__module__.partition(".")[0] in stock]
    owners = [
        ("Model", setup.attributes, setup.module),
        *((type(one).__name__, vars(one), one) for one in layers),
    ]
    for name, attributes, layer in owners:
        for flag in ("trainable", "requires_grad"):
            if attributes.get(flag) is False and any(one.requires_grad for one in layer.parameters()):
                raise ValueError(
                    f"`{flag} = False` was set on a {name}, but freezes nothing in torch. "
                    "Remove it, and call `requires_grad_(False)` on the module or layer."
                )


def has_one_value_per_channel(scored: ScoredPass, source: Source) -> bool:
    """Whether a training BatchNorm would get a single value per channel from a batch of one row."""
    module, forward = scored.setup.module, scored.forward
    with train_mode([module]):
        norms = [part for part in module.modules() if isinstance(part, BATCH_NORM_BASE) and part.training]
    raw = source.first_rows(2) if norms else None
    if raw is None or scored.custom:
        return any(isinstance(norm, nn.BatchNorm1d) for norm in norms)
    values_per_channel: list[int] = []

    def note(norm: nn.Module, args: tuple[Any, ...]) -> None:
        values_per_channel.append(args[0].numel() // args[0].shape[1])

    with ExitStack() as hooks, eval_mode([module]), no_trace(module, forward.device):
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(note))
        forward(forward.read(raw))
    return 2 in values_per_channel


def try_validation(planner: Planner, scored: ScoredPass, source: Source) -> None:
    """Run the module on a few validation rows, where that is known to have no effect."""
    if scored.custom or planner.spread.is_sharded or isinstance(rows := source.in_memory(), str):
        return
    forward = scored.forward
    batch = forward.read(rows.first_rows(min(rows.size, _ROWS_TO_TRY)))
    planner.try_out(lambda: forward(batch))
    if batch.y is None and scored.objectives.needs_target:
        raise ValueError("`validation_data` has no targets. Pass (x, y), or batches of (inputs, target).")


def check_split(scored: ScoredPass, train: Source, validation: Source) -> None:
    """Refuse a `validation_split` of rows that are sorted by class."""
    format = scored.formats.get("")
    if format is None or not format.classifies or scored.runs_user_code:
        return
    sides = []
    for source in (train, validation):
        labels = []
        known = source.labels(scored.target_of)
        for target in known or source.spot_labels(scored.target_of):
            if not isinstance(target, Tensor):
                return
            target = target.float().argmax(-1) if format.encoding == "one_hot" else target
            if target.numel() != len(target):  # several labels per row cannot be sorted by class
                return
            labels.append(target[is_counted(format, target)].float().round().long().cpu())
        sides.append(labels)
    if all(sides):
        check_validation_classes(torch.cat(sides[0]), torch.cat(sides[1]), complete=known is not None)
