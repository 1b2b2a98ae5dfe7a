"""Which of the user's own batches are worth a recording. They may all differ in shape."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchfit._base.contracts import RawBatch
from torchfit._base.tree import leaves, map_tensors

_SIGHTINGS_WORTH_RECORDING = 20
_MOST_RECORDED, _MOST_COUNTED = 16, 256


class BatchForms:
    """The first form is recorded at once, and others once they keep coming. A backup holds the counts."""

    def __init__(self) -> None:
        self.first: str | None = None
        self.sightings: dict[str, int] = {}
        self._texts: dict[tuple[Any, ...], str] = {}  # of flat batches, since writing one out is slow

    def recurring(self, raw: RawBatch) -> str | None:
        """Count the form of `raw`. Return it as a text if it is to be recorded."""
        if (form := self._text(raw)) is None:
            return None
        self.first = self.first or form
        count = self.sightings.get(form, 0)
        if form == self.first or count == _SIGHTINGS_WORTH_RECORDING:
            return form
        is_full = list(self.sightings.values()).count(_SIGHTINGS_WORTH_RECORDING) >= _MOST_RECORDED
        if not is_full and (count or len(self.sightings) < _MOST_COUNTED):
            self.sightings[form] = count + 1
        return None

    def _text(self, raw: Any) -> str | None:
        is_sequence = isinstance(raw, (list, tuple))
        flat = (type(raw), *(one is None or _plain_form(one) for one in raw)) if is_sequence else (None,)
        if flat in self._texts:
            return self._texts[flat]
        if not all(_plain_form(one) for one in leaves(raw) if one is not None):
            return None
        text = repr(map_tensors(_plain_form, raw))
        if all(flat) and len(self._texts) < _MOST_COUNTED:
            self._texts[flat] = text
        return text


def _plain_form(item: Any) -> tuple[Any, ...] | None:
    """What a replay relies on in a tensor, or None if `item` is not a tensor that it can take."""
    if type(item) is not Tensor or item.layout is not torch.strided or item.is_nested or item.requires_grad:
        return None
    return item.shape, item.stride(), item.dtype, item.device
