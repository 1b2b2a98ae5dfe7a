"""Saving the model as it trains."""

from __future__ import annotations

import json
import os
import re
import string
import uuid
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchfit._checkpoint import as_path, atomic_write, check_writable
from torchfit._checkpoint.model import check_model_suffix
from torchfit._contracts import Direction, Logs, Phase
from torchfit._distributed import replicas
from torchfit.callbacks._monitor import LEARNING_RATE, MonitorCallback
from torchfit.callbacks._progress import announce
from torchfit.callbacks._values import check_frequency


class ModelCheckpoint(MonitorCallback):
    """Save the model, or its weights, after each epoch or after every `save_freq` batches.

    `filepath` is a format string over the log keys and `epoch`, and `batch` when `save_freq` is a number;
    both count from 1. With `save_best_only` a file is written only when `monitor` beats
    `initial_value_threshold` and every earlier value, also those of an earlier `fit`.
    """

    _state_names = ("_batches",)

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        check_frequency("save_freq", save_freq, "epoch")
        self.filepath = as_path(filepath, "filepath")
        if not save_weights_only:
            check_model_suffix(self.filepath)
        self.verbose = verbose
        self.save_best_only = save_best_only
        self.save_weights_only = save_weights_only
        self.save_freq = save_freq
        self.best = None if initial_value_threshold is None else float(initial_value_threshold)
        self._epoch = self._batches = 0
        self._fields = _log_keys_in(self.filepath) - {"epoch"}
        self._record = _ScoreRecord(self.filepath)
        if save_freq == "epoch":
            return
        self._fields -= {"batch"}
        for key in [*self._fields, *[monitor] * bool(save_best_only)]:
            if key.startswith("val_"):
                raise ValueError(
                    f"With save_freq={save_freq}, ModelCheckpoint saves between batches, where there is no "
                    f"{key!r}. Use save_freq='epoch', or a training key such as 'loss'."
                )
        self.on_step = self._count_batch  # type: ignore[method-assign]

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._record = _ScoreRecord(self.filepath)
        # A name with fields is known only later, so try a file in the last folder that is known now.
        check_writable(self._record.path if "{" in self.filepath else self.filepath)

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        self._declared = dict(keys)
        if self.save_best_only:
            super().on_log_keys(keys, complete)
        missing = self._fields - keys.keys() - {LEARNING_RATE}
        if missing and complete:
            raise self._not_logged("`filepath` field", min(missing), ["epoch", *keys])
        if not missing and "[" not in self.filepath:
            self._path(0, dict.fromkeys(self._fields, 0.0))

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch
        if self.save_freq == "epoch":
            self._save(0, logs or {})

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._record.remove()

    def _count_batch(self, phase: Phase, batch: int, read_logs: Callable[[], Logs]) -> None:
        if phase != "train":
            return
        self._batches += 1
        if self._batches == self.save_freq:
            self._batches = 0
            self.model.check_finite_weights()
            self._save(batch, read_logs() if self._fields or self.save_best_only else {})

    def _path(self, batch: int, logs: Logs) -> str:
        try:
            return self.filepath.format_map({"batch": batch + 1, **logs, "epoch": self._epoch + 1})
        except ValueError as error:
            raise ValueError(f"`filepath` {self.filepath!r} cannot be filled in: {error}.") from None

    def _save(self, batch: int, logs: Logs) -> None:
        for key in sorted(self._fields - logs.keys()):
            if self._awaits_validation(key, logs):
                return
            raise self._not_logged("`filepath` field", key, ["epoch", *logs])
        path = self._path(batch, logs)
        if not self.save_best_only:
            self._write(path, f"saved {path}")
        elif (value := self._read(logs)) is not None:
            self._save_if_best(path, value)

    def _save_if_best(self, path: str, value: float) -> None:
        before = "" if self.best is None else f" from {self.best:.5f}"
        if not self._is_improvement(value, self.best):
            self._say(f"{self.monitor} did not improve{before}")
            return
        on_disk = self._record.scores.get(path)
        is_better = on_disk is not None and self._is_improvement(on_disk, value)
        if replicas().from_first("the best file", lambda: is_better and os.path.exists(path)):
            self._say(f"kept {path}, whose {self.monitor} is {on_disk:.5f}")
        else:
            self._record.add(path, value)
            self._write(path, f"{self.monitor} improved{before} to {value:.5f}, saved {path}")
        self.best = value

    def _write(self, path: str, message: str) -> None:
        (self.model.save_weights if self.save_weights_only else self.model.save)(path)
        self._say(message)

    def _say(self, message: str) -> None:
        if self.verbose:
            announce(f"Epoch {self._epoch + 1}: {message}")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": super().state_dict(), "run": self._record.start()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["monitor"])
        self._record.resume(state["run"])


class _ScoreRecord:
    """The scores of the best files, in a hidden file beside them, kept only in a run that is backed up.

    A resumed run goes back to its last backup, which knows nothing of better files written after it.
    """

    def __init__(self, filepath: str) -> None:
        folder = os.path.dirname(filepath.partition("{")[0])
        self.path = Path(folder, f".torchfit-best-{zlib.crc32(os.fsencode(filepath)):08x}.json")
        self.scores: dict[str, float] = {}
        self._run: str | None = None

    def start(self) -> str:
        """Keep the record from now on. Returns the name by which this run knows it from an older run's."""
        self._run = self._run or uuid.uuid4().hex
        return self._run

    def resume(self, run: str) -> None:
        self._run = run
        with suppress(FileNotFoundError):
            self.scores = json.loads(self.path.read_bytes()).get(run, {})

    def add(self, path: str, score: float) -> None:
        if self._run:
            self.scores[path] = score
            with atomic_write(self.path) as file:
                file.write(json.dumps({self._run: self.scores}).encode())

    def remove(self) -> None:
        if replicas().is_first:
            self.path.unlink(missing_ok=True)


def _log_keys_in(filepath: str) -> set[str]:
    advice = "Name each field, as in '{epoch:02d}-{val_loss:.3f}.pt', and double any other brace."
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(filepath) if field is not None]
    except ValueError as error:
        raise ValueError(f"`filepath` {filepath!r} is not a format string: {error}. {advice}") from None
    if any(not field or field.isdigit() for field in fields):
        raise ValueError(f"`filepath` {filepath!r} has a field without a name. {advice}")
    return {re.split(r"[.\[]", field)[0] for field in fields}
