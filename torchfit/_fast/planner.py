"""Takes each fast path where it is known to give the reference path's result, and records why elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from torchfit._base.contracts import Observer, Sink, Step
from torchfit._base.devices import abilities, free_bytes, is_host
from torchfit._base.modes import eval_mode
from torchfit._base.replicas import replicas
from torchfit._base.undo import no_trace
from torchfit._data import Changes, Cursor, Source
from torchfit._engine.plan import Choice
from torchfit._engine.planner import Planner
from torchfit._engine.scored_pass import ScoredPass
from torchfit._engine.setup import Setup
from torchfit._engine.spread import Spread
from torchfit._fast import fused
from torchfit._fast.batch_size import choose_batch_size
from torchfit._fast.coalescing import CoalescedTracker
from torchfit._fast.device_cache import DeviceCache
from torchfit._fast.gathering import gathered
from torchfit._fast.image_batches import holds_images, image_batches
from torchfit._fast.image_files import ImageFiles
from torchfit._fast.inference import CapturedForward, gains_from_replay
from torchfit._fast.pieces import InPieces
from torchfit._fast.program import Refusal
from torchfit._fast.recording import prefers_channels_last
from torchfit._fast.training import STEPS_WORTH_RECORDING, CapturedStep
from torchfit._fast.trimming import MASK, TrimmedForward
from torchfit._fast.watch import Watch
from torchfit._steps.batches import Batch
from torchfit._steps.forward import Forward
from torchfit.metrics._tracker import Tracker

# Below these counts, setting a fast path up costs more than it saves.
_BATCHES_WORTH_PROBING = 16
_BATCHES_WORTH_RECORDING = 4
_ROWS_TO_PROBE = 32
_ROWS_TO_SORT = 512  # by their length, across batches of padded text
_STEPS_WORTH_TUNING = 40  # convolutions gain from better kernels, and not only from less Python


class FastPlanner(Planner):
    def __init__(self, setup: Setup, call: str, spread: Spread) -> None:
        super().__init__(setup, call, spread)
        self._cache: DeviceCache | None = None
        self._files: ImageFiles | None = None
        self._fused: fused.FusedStep | None = None  # kept from one lone batch to the next
        self._captured: CapturedStep | None = None
        self._resumed: dict[str, Any] | None = None
        self._joined_size: int | None = None  # of the user's batches, where several go to trimming as one

    def tracker_class(self) -> type[Tracker]:
        dependent = self.setup.compiled.objectives.batch_dependent_metric()
        is_allowed = self.allows("coalesced metrics", dependent and f"{dependent!r} sees each batch")
        return CoalescedTracker if is_allowed else Tracker

    def fused_update(self, optimizer: Optimizer) -> fused.FusedStep | None:
        is_allowed = self.allows("fused optimizer", fused.obstacle(self.setup.module, optimizer))
        self._fused = (self._fused or fused.FusedStep(optimizer)) if is_allowed else None
        return self._fused

    def reading(self, source: Source, *, is_reread: bool) -> Source:
        device = self.setup.device
        if abilities(device).is_proven and self._cache is None:
            self._cache = DeviceCache(
                device, free_bytes(device) // 8 if is_reread and not source.changes else 0
            )
        fast = gathered(source, device, self._cache)
        self.allows("whole batches", fast if isinstance(fast, str) else None)
        if isinstance(fast, str) and holds_images(source):
            self._files = self._files or ImageFiles.for_call(self.call, is_reread=is_reread)
            fast = image_batches(source, self._files)
            if self.allows("image batches", fast if isinstance(fast, str) else None):
                self.allows("whole batches", "image batches take their place")
        else:
            self.choices.pop("image batches", None)  # of an earlier validation, with another transform
        return source if isinstance(fast, str) else fast

    def training_step(self, scored: ScoredPass, cursor: Cursor, epochs: int, *, is_start: bool) -> Step:
        if self._captured is None:
            if not self.allows(
                "captured step", self._capture_obstacle(scored, (cursor.num_batches or 0) * epochs)
            ):
                return scored.step()
            self._captured = CapturedStep(scored, cursor, epochs, partial(self.allows, "captured step"))
        elif not cursor.source.changes:
            return self._captured.for_epoch(self._captured.is_gathered, is_start=is_start)
        if self._resumed is not None:
            self._captured.load_state_dict(self._resumed)
            self._resumed = None
        # Then all batches are cut from one table, whose labels have been checked.
        source = scored.source
        is_gathered = source is not None and source.changes is not Changes.BETWEEN_BATCHES
        is_gathered = is_gathered and not isinstance(gathered(source, self.setup.device), str)  # type: ignore[arg-type]
        return self._captured.for_epoch(is_gathered, is_start=is_start)

    def _capture_obstacle(self, scored: ScoredPass, steps: int) -> str | None:
        """What rules a captured step out for the whole `fit`. The step itself looks for what may change."""
        device = self.setup.device
        if scored.custom is not None:
            return "`train_step` is overridden"
        has_convolutions = prefers_channels_last(self.setup.module, device)
        if steps < (_STEPS_WORTH_TUNING if has_convolutions else STEPS_WORTH_RECORDING):
            return "too few steps to gain"
        if not (is_host(device) or (abilities(device).has_graphs and abilities(device).is_proven)):
            return f"it is off on {device.type}"
        if replicas().count > 1:
            return "several processes are training"
        return "torch.compile is on" if self.setup.compiled.jit_compile else None

    def state_dict(self) -> dict[str, Any]:
        return {"capture": self._resumed or (self._captured and self._captured.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed = state.get("capture")

    def rebatched(self, source: Source, forward: Forward, obstacle: str | None) -> Source:
        # What stood in for the module in an earlier pass was made for other weights.
        if isinstance(forward.call, (CapturedForward, TrimmedForward)):
            forward.call = forward.module
        if not self.choices["whole batches"].used:
            obstacle = "the data is read batch by batch"
        self._joined_size = None
        rebatched = self._with_own_size(source, forward, obstacle)
        may_trim = MASK in forward.reader.names and not _call_obstacle(forward)
        if rebatched is not source or obstacle or not may_trim or replicas().count > 1:
            return rebatched
        rows = source.by_number()
        assert rows is not None
        self._joined_size = rows.size
        return replace(rows, size=rows.size * max(1, _ROWS_TO_SORT // rows.size))

    def _with_own_size(self, source: Source, forward: Forward, obstacle: str | None) -> Source:
        if forward.own_loss:
            obstacle = obstacle or "the loss may depend on the batch"
        if (source.num_batches or 0) < _BATCHES_WORTH_PROBING or (source.rows or 0) < _ROWS_TO_PROBE:
            obstacle = obstacle or "too few batches to gain"
        if not self.allows("own batch size", obstacle):
            return source
        rows = source.by_number()
        assert rows is not None

        def sample(count: int) -> Batch:
            return forward.read(rows.first_rows(count))

        module, device = forward.module, forward.device
        verdicts = self.setup.state.cache.setdefault(f"batch size of {self.call}", {})
        probe = forward.guarded(forward, is_probe=True)
        size = choose_batch_size(module, probe, sample, rows.size, device, len(rows.order), verdicts)
        if isinstance(size, str):
            self.allows("own batch size", size)
            return source
        self.choices["own batch size"] = Choice(True, f"{size} rows")
        return replace(rows, size=size)

    def prepare_forward(self, forward: Forward, cursor: Cursor, obstacle: str | None) -> None:
        is_rowwise = self.choices["own batch size"].used
        if MASK in forward.reader.names and self.allows(
            "trimmed padding", obstacle or _call_obstacle(forward)
        ):
            report = partial(self.allows, "trimmed padding")
            forward.call = TrimmedForward(forward.module, report, self._joined_size)
            obstacle = "trimming has more to gain"
        obstacle = obstacle or _replay_obstacle(forward)
        batches = cursor.num_batches or 0
        if batches < (_BATCHES_WORTH_RECORDING if is_rowwise else 1):
            obstacle = obstacle or "too few batches to gain"
        if not (obstacle or gains_from_replay(forward.module, forward.device, cursor.source.batch_size or 1)):
            obstacle = "no kernel would gain"
        if self.allows("captured forward", obstacle):
            verdicts = None if is_rowwise else self.setup.state.cache.setdefault(f"slices of {self.call}", {})
            forward.call = CapturedForward(
                forward.module, forward.device, self._note_replay, batches, verdicts
            )

    def _note_replay(self, obstacle: str | None, slice_rows: int | None) -> None:
        if self.allows("captured forward", obstacle) and slice_rows:
            self.choices["captured forward"] = Choice(True, f"in slices of {slice_rows} rows")

    def inference_step(self, step: Step, sink: Sink, observer: Observer | None) -> Step:
        if self.choices["own batch size"].used:
            return InPieces(step, sink, observer, self._note_shrunk)
        if self._joined_size:
            return InPieces(step, sink, observer, None)
        return super().inference_step(step, sink, observer)

    def _note_shrunk(self, rows: int) -> None:
        self.choices["own batch size"] = Choice(True, f"{rows} rows, since more ran out of memory")

    def try_out(self, call: Callable[[], object]) -> None:
        module = self.setup.module
        with (
            eval_mode([module]),
            no_trace(module, self.setup.device),
            suppress(Refusal),
            Watch(module).trial(),
        ):
            call()


def _replay_obstacle(forward: Forward) -> str | None:
    return "the module computes its own loss" if forward.own_loss else _call_obstacle(forward)


def _call_obstacle(forward: Forward) -> str | None:
    """Why nothing can stand in for the call of the module."""
    if not is_host(forward.device):
        return "the module is not on the CPU"
    if forward.call is not forward.module or forward.autocast_dtype or forward.integer_layers:
        return "the module is compiled or its inputs are cast"
    return None
