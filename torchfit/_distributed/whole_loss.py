"""Shows the whole batch to a loss that compares rows, or that adds a penalty to a sum over them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchfit._base.contracts import StepOutput
from torchfit._base.torch_internals import observe_operators
from torchfit._base.tree import describe, map_tensors, tensors
from torchfit._distributed.group import processes
from torchfit._engine.scored_pass import ScoredPass
from torchfit._reading.row_mixing import compares_rows, further_addends
from torchfit._reading.tape import Tape
from torchfit._steps.batches import Batch, count_rows
from torchfit._steps.supervised import Score
from torchfit.losses._criterion import take_rows


class WholeLoss:
    """The first batch decides. Then each process computes the whole loss, and keeps an equal share of it."""

    def __init__(
        self, scored: ScoredPass, counts: Callable[[], bool], report: Callable[[str | None], object]
    ):
        self.scoring, self.is_override = scored.scoring, scored.task.compute_loss is not None
        self.counts, self.report = counts, report
        self.is_needed: bool | None = None

    def __call__(self, score: Score, batch: Batch, output: Any) -> StepOutput:
        rows = count_rows(batch.x, batch.y, batch.passing)
        if self.is_needed is None:
            result, reason = self._watched(score, batch, output, rows)
            reason = next(filter(None, processes().gather("how the loss reads rows", reason)), None)
            self.is_needed = reason is not None
            self.report(reason)
            if not self.is_needed:
                return result
        return self._over_all_rows(score, batch, output, rows) if self.is_needed else score(batch, output)

    def _watched(self, score: Score, batch: Batch, output: Any, rows: int) -> tuple[StepOutput, str | None]:
        tape, given = Tape(), [batch.x if self.is_override else None, batch.y, batch.weight]
        outputs, targets = ([tape.node_of(one) for one in _with_rows(part, rows)] for part in (output, given))
        with observe_operators(tape):
            result = score(batch, output)
        losses = map(tape.node_of, tensors([term.value for term in result.terms.values() if term.factor]))
        if not outputs or batch.node_masks is not None:
            return result, None
        of_output, of_any = compares_rows(tape.nodes, outputs, targets, list(losses))
        # An override may weigh its rows by masks that the module has kept, which cannot be gathered.
        if of_output or (of_any and not self.is_override):
            return result, "it compares rows"
        total, whole_step = result.terms.get("loss"), self.scoring.first.tape
        if not (self.is_override and whole_step and total and total.summed):
            return result, None
        inputs, scored = ([*map(whole_step.node_of, tensors(part))] for part in (batch.x, (output, batch.y)))
        has_penalty, has_kept = further_addends(whole_step.node_of(total.value), inputs, scored)  # type: ignore[arg-type]
        if has_penalty and has_kept:
            raise ValueError(
                "`compute_loss` adds a penalty on the weights to a sum over rows, so each process would add "
                "it again. Move it to compile(penalty=...)."
            )
        return result, "it adds a penalty to a sum" if has_penalty else None

    def _over_all_rows(self, score: Score, batch: Batch, output: Any, rows: int) -> StepOutput:
        group, parts = processes(), (batch.x if self.is_override else None, batch.y, batch.weight, output)
        count, own = rows * self.counts(), tensors(parts)
        sent = [one.detach()[:count] if one.shape[:1] == (rows,) else None for one in own]
        counts, everyone = zip(*group.gather("the rows of the loss", (count, sent)), strict=True)
        holders, columns = sum(map(bool, counts)), zip(*everyone, strict=True)

        def joined(tensor: Tensor) -> Tensor:
            column = list(next(columns))
            if any(one is None for one in column):  # such as a learnt temperature
                return tensor
            if len({one.shape[1:] for one in column}) > 1:
                raise ValueError(
                    f"The loss compares rows, but the processes hold them as {describe(column)}, which "
                    "cannot be joined. Pad every batch to the same length."
                )
            column[group.rank] = tensor[:count]
            if tensor.requires_grad:  # each process has a share of the loss, but the only way to these rows
                column[group.rank].register_hook(lambda gradient: gradient * holders)
            return torch.cat([one.to(tensor.device) for one in column])

        x, y, weight, output = map_tensors(joined, parts)
        # `x` tells the number of rows where there is no target.
        x = x if self.is_override else torch.empty(sum(counts), 0)
        whole = score(batch._replace(x=x, y=y, weight=weight, passing="whole"), output)
        terms = {
            name: term._replace(
                value=term.value / holders if term.summed else term.value, size=term.size / holders
            )
            for name, term in whole.terms.items()
        }
        chosen = np.arange(count) + sum(counts[: group.rank])
        return StepOutput(
            rows, terms, {name: take_rows(one, sum(counts), chosen) for name, one in whole.scored.items()}
        )


def _with_rows(tree: Any, rows: int) -> list[Tensor]:
    return [one for one in tensors(tree) if one.shape[:1] == (rows,)]
