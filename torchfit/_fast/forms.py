"""Which of the user's own batches are worth a recording. They may all differ in shape."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchfit._base.contracts import RawBatch
from torchfit._base.tree import leaves, map_tensors

_SIGHTINGS_TO_JUDGE = 20
_USES_WORTH_RECORDING = 60
_MOST_RECORDED, _MOST_COUNTED = 16, 256


class BatchForms:
    """A form is chosen if the first two batches have it, or if the rest of the `steps` should repay it."""

    def __init__(self, steps: int) -> None:
        self.steps, self.seen = steps, 0
        self.sightings: dict[str, int] = {}
        self.chosen: list[str] = []
        self._texts: dict[tuple[Any, ...], str] = {}  # of flat batches, since writing one out is slow

    def recurring(self, raw: RawBatch) -> str | None:
        """Count the form of `raw`. Return it as a text if it is to be recorded."""
        form = self._text(raw)
        self.seen += 1
        if form is None or form in self.chosen:
            return form
        count = self.sightings.get(form, 0) + 1
        if count > 1 or len(self.sightings) < _MOST_COUNTED:
            self.sightings[form] = count
        uses = count / self.seen * (self.steps - self.seen)
        repays = count >= _SIGHTINGS_TO_JUDGE and uses >= _USES_WORTH_RECORDING
        if count == self.seen == 2 or (repays and len(self.chosen) < _MOST_RECORDED):
            self.chosen.append(form)
            return form
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self.seen, "sightings": dict(self.sightings), "chosen": list(self.chosen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen, self.sightings, self.chosen = (
            state["seen"],
            dict(state["sightings"]),
            list(state["chosen"]),
        )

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
