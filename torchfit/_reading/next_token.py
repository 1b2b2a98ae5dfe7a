"""Language models whose labels equal their inputs, so that position t is scored against label t + 1."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from torchfit._base.output_format import PADDING
from torchfit._base.tree import tensors
from torchfit._reading import hugging_face

# "unsure" is for the plain logits of a wrapped language model, beside labels that are not its inputs.
Labels = Literal["unshifted", "already shifted", "unsure"]


def next_tokens(labels: Tensor, output: Any) -> Tensor:
    """Labels moved one position earlier. They are padded to the output's length, which spares copying it."""
    lacks_last_step = isinstance(output, Tensor) and output.shape[1:2] == (labels.shape[1] - 1,)
    return labels[:, 1:] if lacks_last_step else F.pad(labels[:, 1:], (0, 1), value=PADDING)


def has_tokens(logits: Tensor | None, target: Any) -> bool:
    is_sequences = isinstance(target, Tensor) and target.ndim == 2 and not target.is_floating_point()
    return is_sequences and logits is not None and logits.ndim == 3


def read_labels(
    module: nn.Module, output: Any, logits: Tensor, inputs: Any, labels: Tensor, ignore: int
) -> Labels | None:
    """How the labels of a causal language model relate to its inputs, or None for any other module."""
    if not hugging_face.is_causal_output(module, output, logits.shape[-1]):
        return None
    ids = _token_ids(inputs)
    if ids is not None and ids.shape[:1] == labels.shape[:1]:
        if ids.shape == labels.shape and _agree(ids, labels, ignore):
            return "unshifted"
        if _agree(ids[:, 1:], labels, ignore):
            return "already shifted"
    follows_convention = hugging_face.is_model_output(output) or hugging_face.has_stock_forward(module)
    return "unshifted" if follows_convention else "unsure"


def _token_ids(inputs: Any) -> Tensor | None:
    while isinstance(inputs, (tuple, list)) and inputs:
        inputs = inputs[0]
    if isinstance(inputs, Mapping):
        inputs = inputs.get("input_ids", inputs)
    return next((one for one in tensors(inputs) if one.ndim == 2 and not one.is_floating_point()), None)


def _agree(ids: Tensor, labels: Tensor, ignore: int) -> bool:
    steps = min(ids.shape[1], labels.shape[1])
    ids, labels = ids[:, :steps].cpu(), labels[:, :steps].cpu()
    counted = (labels >= 0) & (labels != ignore)
    return bool(counted.any() and (ids == labels)[counted].all())
