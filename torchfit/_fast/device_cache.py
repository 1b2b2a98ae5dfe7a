"""Gets gathered rows to a GPU without stalling it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchfit._base.devices import abilities, send
from torchfit._base.tree import leaves, map_leaves, map_tensors
from torchfit._data.memory import Rows, take
from torchfit._data.tables import BLOCK_BYTES, Table


class DeviceCache:
    """Serves one source for one call. A table of up to `room` bytes stays on the device as it was first seen.

    A larger one goes through pinned memory, so that the host gathers the next block while the GPU works.
    """

    def __init__(self, device: torch.device, room: int) -> None:
        self.device, self.room = device, room
        self._kept: Table | None = None

    def take(self, table: Table, rows: Rows) -> Any:
        if self._kept is None:
            if sum(column.nbytes for column in leaves(table.columns) if column is not None) > self.room:
                return map_tensors(self._send, table.take(rows))
            self._kept = replace(table, columns=map_leaves(self._upload, table.columns))
        return self._kept.take(rows)

    def _send(self, tensor: Tensor) -> Tensor:
        pins = tensor.is_cpu and abilities(self.device).has_pinned_memory
        return send(tensor.pin_memory() if pins else tensor, self.device)

    def _upload(self, column: Any) -> Any:
        """In blocks, so that the host never holds a second copy."""
        if (first := take(range(1), column)) is None:
            return None
        whole = first.new_empty((len(column), *first.shape[1:]), device=self.device)
        count = max(1, BLOCK_BYTES // max(1, first.nbytes))
        for start in range(0, len(column), count):
            whole[start : start + count] = take(range(len(column))[start : start + count], column)  # type: ignore[assignment]
        return whole
