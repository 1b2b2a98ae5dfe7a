"""Checks that move a failure from the end of an epoch to before the first update."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchfit._base.modes import eval_mode, no_trace, train_mode
from torchfit._base.output_format import is_counted
from torchfit._base.torch_internals import BATCH_NORM_BASE
from torchfit._data import Source, check_validation_classes
from torchfit._engine.passes import ScoredPass
from torchfit._fast.purity import impurity
from torchfit._steps.forward import Forward

if TYPE_CHECKING:
    from torchfit.model import Model


def check_frozen_as_in_torch(model: Model) -> None:
    """On a layer, `trainable = False` and `requires_grad = False` set attributes that torch never reads."""
    stock = ("torch", "torchvision", "timm", "transformers")
    layers = [part for part in model.module.modules() if type(part).__module__.partition(".")[0] in stock]
    for owner, layer in [(model, model.module), *zip(layers, layers, strict=True)]:
        for flag in ("trainable", "requires_grad"):
            if vars(owner).get(flag) is False and any(one.requires_grad for one in layer.parameters()):
                raise ValueError(
                    f"`{flag} = False` was set on a {type(owner).__name__}, but freezes nothing in torch. "
                    "Remove it, and call `requires_grad_(False)` on the module or layer."
                )


def has_one_value_per_channel(model: Model, forward: Forward, source: Source) -> bool:
    """Whether a training BatchNorm would get a single value per channel from a batch of one row."""
    with train_mode([model.module]):
        norms = [
            part for part in model.module.modules() if isinstance(part, BATCH_NORM_BASE) and part.training
        ]
    raw = source.sample(2) if norms else None
    if raw is None or model._override("train_step"):
        return any(isinstance(norm, nn.BatchNorm1d) for norm in norms)
    values_per_channel: list[int] = []

    def note(norm: nn.Module, args: tuple[Any, ...]) -> None:
        values_per_channel.append(args[0].numel() // args[0].shape[1])

    with ExitStack() as hooks, eval_mode([model.module]), no_trace(model.module, model.device):
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(note))
        forward(forward.read(raw))
    return 2 in values_per_channel


def try_validation(model: Model, keeping: ScoredPass, source: Source) -> None:
    """Run the module on a few validation rows, where that is known to have no effect."""
    if keeping.custom or isinstance(source.gathered(model.device), str) or impurity(model.module):
        return
    with eval_mode([model.module]), no_trace(model.module, model.device):
        batch = keeping.forward.read(source.sample(source.batch_size or 2))
        keeping.forward(batch)
    if batch.y is None and keeping.objectives.needs_target:
        raise ValueError("`validation_data` has no targets. Pass (x, y), or batches of (inputs, target).")


def check_split(keeping: ScoredPass, train: Source, validation: Source) -> None:
    """Refuse a `validation_split` of rows that are sorted by class."""
    format = keeping.formats.get("")
    if format is None or not format.classifies or keeping.runs_user_code:
        return
    sides = []
    for source in (train, validation):
        labels = []
        known = source.labels(keeping.target_of)
        for target in known or source.spot_labels(keeping.target_of):
            if not isinstance(target, Tensor):
                return
            target = target.float().argmax(-1) if format.encoding == "one_hot" else target
            if target.numel() != len(target):  # several labels per row cannot be sorted by class
                return
            labels.append(target[is_counted(format, target)].float().round().long().cpu())
        sides.append(labels)
    if all(sides):
        check_validation_classes(torch.cat(sides[0]), torch.cat(sides[1]), complete=known is not None)
