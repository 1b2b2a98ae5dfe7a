"""Saving the model as it trains.

A continued run may not know of the best file: its backup, or the model that it loaded, can be older than that
file. So each best file carries a note with its scores and its run, which is read before the file is replaced.
"""

from __future__ import annotations

import os
import re
import string
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from torchfit._base.contracts import Direction, Logs, Phase, Run
from torchfit._base.replicas import replicas
from torchfit._checkpoint import as_path, check_writable
from torchfit._checkpoint.atomic import check_name
from torchfit._checkpoint.frozen import refuse_shards
from torchfit._checkpoint.model import check_model_suffix
from torchfit._checkpoint.notes import noting, read_note
from torchfit._checkpoint.series import Series
from torchfit._checkpoint.sharing import move
from torchfit.callbacks._base import as_number, check_frequency, initial_epoch_of
from torchfit.callbacks._monitor import LEARNING_RATE, MonitorCallback
from torchfit.callbacks._progress import announce_at
from torchfit.errors import check_count, warn

if TYPE_CHECKING:
    from torchfit.model import Model


class _Default(str):
    """Tells an argument that was left out from the same text that the user gave."""


_VAL_LOSS = _Default("val_loss")


class ModelCheckpoint(MonitorCallback):
    """Save the model, or its weights, after each epoch or after every `save_freq` batches.

    `filepath` is a format string over the log keys and `epoch`, and `batch` when `save_freq` is a number;
    both count from 1. With `save_best_only` a file is written only when `monitor` beats
    `initial_value_threshold` and every earlier value, also those of an earlier `fit`. Such a file notes its
    scores, so that a run which `initial_epoch` or a backup continues never replaces it by a worse one.

    `keep=k` keeps the last k files, or the best k if `save_best_only` or a `monitor` is given. It deletes
    only files that this callback wrote. `trainable_only` leaves a frozen base out, as in `save_weights`.
    """

    _state_names = ("_batches",)

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = _VAL_LOSS,
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        initial_value_threshold: float | None = None,
        *,
        keep: int | None = None,
        trainable_only: bool = False,
    ) -> None:
        is_default = isinstance(monitor, _Default)
        super().__init__(str(monitor) if is_default else monitor, mode, verbose)
        check_count("keep", keep)
        check_frequency("save_freq", save_freq, "epoch")
        self.filepath = as_path(filepath, "filepath")
        if not save_weights_only:
            check_model_suffix(self.filepath)
        self.save_best_only = save_best_only or (keep is not None and not is_default)
        self.keep = keep
        self.trainable_only = trainable_only
        self.save_weights_only = save_weights_only
        self.save_freq = save_freq
        self._threshold = None if initial_value_threshold is None else float(initial_value_threshold)
        self.best = self._threshold
        self._epoch = self._batches = 0
        self._fields = _log_keys_in(self.filepath) - {"epoch"}
        if keep is not None and keep > 1 and not _log_keys_in(self.filepath):
            stem, suffix = os.path.splitext(self.filepath)
            fields = "-{epoch}" if save_freq == "epoch" else "-{epoch}-{batch}"
            raise ValueError(
                f"keep={keep} needs {keep} names, but `filepath` {self.filepath!r} gives every file the same "
                f"one. Add a field, as in {stem + fields + suffix!r}."
            )
        self._series = Series(self.filepath)
        self._initial_epoch = 0
        self._run: str | None = None  # a random name that tells this run's files from an older run's
        self._between_steps: Callable[[], AbstractContextManager[None]] = nullcontext
        self._written: set[str] = set()
        # Which model wrote the best file. A callback may be used for one model after another.
        self._best_of: Literal["this", "another"] | None = None
        if save_freq == "epoch":
            return
        self._fields -= {"batch"}
        needed_keys = [*self._fields, monitor] if self.save_best_only else self._fields
        for key in needed_keys:
            if key.startswith("val_"):
                raise ValueError(
                    f"With save_freq={save_freq}, ModelCheckpoint saves between batches, where there is no "
                    f"{key!r}. Use save_freq='epoch', or a training key such as 'loss'."
                )
        # Set only here, so that saving by epoch costs nothing between batches.
        self.on_step = self._count_batch  # type: ignore[method-assign]

    def set_model(self, model: Model) -> None:
        if self._best_of and model.module is not self.model.module:
            self._best_of = "another"
        super().set_model(model)

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._best_of == "another":
            warn(
                f"{self.filepath!r} still holds another module's weights, whose {self.monitor} of "
                f"{self.best:.5f} this one never beat. For each model's own best, give each a new "
                "ModelCheckpoint."
            )

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        if self.trainable_only:
            refuse_shards(self.model.module, "`trainable_only`")
        if self.keep:
            self._series.begin()
        self._run = None
        self._written = set()
        self._initial_epoch = initial_epoch_of(self.model)
        # A name with fields is known only later, so try a file in the last folder that is known now.
        folder = os.path.dirname(self.filepath.partition("{")[0])
        check_writable(os.path.join(folder, ".torchfit") if "{" in self.filepath else self.filepath)
        if self.save_best_only and (earlier := self._earlier_values(since_compile=False)):
            for score in replicas().from_first("the best files", lambda: self._scores_of_files(earlier)):
                if self._is_improvement(score, self.best):
                    self.best = score

    def _scores_of_files(self, earlier: dict[int, float]) -> list[float]:
        """The scores of the earlier epochs' files. A better epoch without a file must not prevent saving."""
        assert self.model.history is not None
        logs = self.model.history.earlier_logs()
        scores = []
        for epoch, value in earlier.items():
            if self._fields <= logs[epoch].keys():
                path = self._path(epoch, 0, logs[epoch])
                if os.path.exists(path):
                    scores.append(read_note(path).get("scores", {}).get(self.monitor, value))
        return scores

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        self._declared = dict(keys)
        if self.save_best_only:
            super().on_log_keys(keys, complete)
        missing = self._fields - keys.keys() - {LEARNING_RATE}
        if missing and complete:
            raise self._not_logged("`filepath` field", min(missing), ["epoch", *keys])
        if not missing and "[" not in self.filepath:
            check_name(self._path(0, 0, dict.fromkeys(self._fields, 0.0)))

    def on_run_ready(self, run: Run) -> None:
        self._between_steps = run.between_steps

    def on_teardown(self) -> None:
        self._between_steps = nullcontext

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch
        if self.save_freq == "epoch":
            self._save(0, logs or {})

    def _count_batch(self, phase: Phase, batch: int, read_logs: Callable[[], Logs]) -> None:
        if phase != "train":
            return
        self._batches += 1
        if self._batches == self.save_freq:
            self._batches = 0
            self.model.check_finite_weights()
            with self._between_steps():
                self._save(batch, read_logs() if self._fields or self.save_best_only else {})

    def _path(self, epoch: int, batch: int, logs: Logs) -> str:
        try:
            return self.filepath.format_map({"batch": batch + 1, **logs, "epoch": epoch + 1})
        except ValueError as error:
            raise ValueError(f"`filepath` {self.filepath!r} cannot be filled in: {error}.") from None

    def _save(self, batch: int, logs: Logs) -> None:
        for key in sorted(self._fields - logs.keys()):
            if self._awaits_validation(key, logs):
                return
            raise self._not_logged("`filepath` field", key, ["epoch", *logs])
        path = self._path(self._epoch, batch, logs)
        if not self.save_best_only:
            self._write(path, f"saved {path}", {})
        elif (value := self._read(logs)) is not None:
            self._save_if_best(path, value, logs)
        if self.keep:  # also if nothing was written, since a kill may have come between writing and deleting
            replicas().from_first(
                "old checkpoints", lambda: self._series.remove([*self._ranked()][self.keep :])
            )

    def _ranked(self) -> dict[str, Any]:
        """This callback's files with their scores, the best or the latest first. The older wins a tie."""
        scores = {
            path: note.get("scores", {}).get(self.monitor) for path, note in self._series.notes().items()
        }
        if not self.save_best_only:
            return dict(reversed(scores.items()))
        scored = [pair for pair in scores.items() if pair[1] is not None]
        return dict(sorted(scored, key=lambda pair: pair[1], reverse=self._direction() == "max"))

    def _score_of_rival(self, path: str, keep: int) -> float | None:
        """What a file at `path` must beat to be among the best: the one it replaces, or the last of them."""
        best = dict([*self._ranked().items()][:keep])
        last = [*best.values()][-1] if len(best) == keep else self._threshold
        return best.get(os.path.abspath(path), last)

    def _save_if_best(self, path: str, value: float, logs: Logs) -> None:
        before = "" if self.best is None else f" from {self.best:.5f}"
        rival = self.best
        if keep := self.keep:
            rival = replicas().from_first("the best files", lambda: self._score_of_rival(path, keep))
        if not self._is_improvement(value, rival):
            self._say(f"{self.monitor} did not improve{before}")
            return
        on_disk = replicas().from_first("the best file", lambda: self._score_to_beat(path))
        if on_disk is not None and self._is_improvement(on_disk, value):
            self._say(f"kept {path}, whose {self.monitor} is {on_disk:.5f}")
            self.best = on_disk if self._is_improvement(on_disk, self.best) else self.best
            return
        is_best = self._is_improvement(value, self.best)
        news = f"improved{before} to {value:.5f}" if is_best else f"of {value:.5f} is among the best {keep}"
        scores = {key: as_number(one) for key, one in logs.items() if as_number(one) is not None}
        with self._scored_weights():
            self._write(path, f"{self.monitor} {news}, saved {path}", {"scores": scores, "run": self._run})
        self._written.add(path)
        if is_best:
            self.best, self._best_of = value, "this"

    def _score_to_beat(self, path: str) -> float | None:
        """The score of the file at `path`, if it belongs to the run that this `fit` continues."""
        if path in self._written or not os.path.isfile(path):
            return None
        note = read_note(path)
        is_of_this_run = self._run and note.get("run") == self._run
        if not (self._initial_epoch or is_of_this_run):
            return None
        score: float | None = note.get("scores", {}).get(self.monitor)
        if score is None and self.best is None:
            stem, suffix = os.path.splitext(path)
            aside = f"{stem}.before-epoch-{self._epoch + 1}{suffix}"
            move(path, aside)
            warn(f"The {self.monitor} of {path!r} is not known, so it is kept as {aside!r}.")
        return score

    def _write(self, path: str, message: str, note: dict[str, Any]) -> None:
        save = self.model.save_weights if self.save_weights_only else self.model.save
        if self.keep:
            note = note | replicas().from_first("the next checkpoint", lambda: self._series.next_note(path))
        with noting(note) if note else nullcontext():
            # The user's own version of the method may take a path alone.
            save(path, **{"trainable_only": True} if self.trainable_only else {})
        if self.keep:
            replicas().from_first("the new checkpoint", lambda: self._series.add(path))
        self._say(message)

    def _say(self, message: str) -> None:
        announce_at(self._epoch, message, self.verbose)

    def state_dict(self) -> dict[str, Any]:
        self._run = self._run or uuid.uuid4().hex
        return {"monitor": super().state_dict(), "run": self._run, "series": self._series.names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["monitor"])
        self._run = state["run"]
        self._series.resume(state.get("series", []))


def _log_keys_in(filepath: str) -> set[str]:
    advice = "Name each field, as in '{epoch:02d}-{val_loss:.3f}.pt', and double any other brace."
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(filepath) if field is not None]
    except ValueError as error:
        raise ValueError(f"`filepath` {filepath!r} is not a format string: {error}. {advice}") from None
    if any(not field or field.isdigit() for field in fields):
        raise ValueError(f"`filepath` {filepath!r} has a field without a name. {advice}")
    return {re.split(r"[.\[]", field)[0] for field in fields}
