"""Backs a run up as it trains, and continues it when the script is started again.

A backup holds the run's state and a fingerprint of its module, data and settings. `fit` continues from it
only if the fingerprints agree. Of several processes, only the first touches the folder, since the machines of
the others may lack it. Only the shards of a sharded module are written by each process, in a folder inside.
"""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from torchfit._base.contracts import Logs, Run
from torchfit._base.replicas import replicas
from torchfit._checkpoint import as_path, read_versioned, remove_written, write_versioned
from torchfit._checkpoint.fingerprint import differences
from torchfit._checkpoint.frozen import base_differences, refuse_shards
from torchfit._checkpoint.shard_files import read_shards, remove_shards, write_shards
from torchfit._checkpoint.sharing import locked, move
from torchfit._checkpoint.signals import DeferredSignals
from torchfit.callbacks._base import Callback, check_frequency
from torchfit.errors import NonFiniteError, warn

_LATEST = "torchfit-backup.pt"
_PREVIOUS = "torchfit-backup-previous.pt"
_LOCK = "torchfit-backup.lock"


class BackupAndRestore(Callback):
    """Makes an interrupted `fit` continue, when it is run again, to the same bits as an unbroken one.

    Ctrl-C and SIGTERM finish the step and write a backup before they stop the run.

    Args:
        backup_dir: A folder that no other live run uses. Only the backup's own files are deleted from it.
        save_freq: `"epoch"`, a number of batches, or False to back up on Ctrl-C and SIGTERM alone.
        double_checkpoint: Also keep the backup before the latest, for when the disk damages the latest.
        delete_checkpoint: Delete the backup once `fit` has finished, unless training diverged.
        trainable_only: Leave out the frozen weights that training has not changed. Resuming checks them.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: Literal["epoch", False] | int = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
        *,
        trainable_only: bool = False,
    ) -> None:
        if save_freq is not False:
            check_frequency("save_freq", save_freq, "epoch")
        self.backup_dir = as_path(backup_dir, "backup_dir")
        self.save_freq = save_freq
        self.double_checkpoint = double_checkpoint
        self.delete_checkpoint = delete_checkpoint
        self.trainable_only = trainable_only
        self._cleanup = ExitStack()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.trainable_only:
            refuse_shards(self.model.module, "`trainable_only`")
        self._folder = Path(self.backup_dir).absolute()
        self._signals = DeferredSignals()
        self._diverged = False
        self._shards: list[Any] = []  # the folders that the backups name, the latest last
        self._cleanup.callback(self._signals.deliver)
        self._cleanup.callback(self._signals.uninstall)
        if not replicas().is_first:
            return
        if self._folder.is_file():
            raise NotADirectoryError(f"`backup_dir` must be a folder, but {str(self._folder)!r} is a file.")
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._cleanup.enter_context(locked(self._folder / _LOCK, wait=False))
        except TimeoutError:
            raise RuntimeError(
                f"Another live run is using `backup_dir` {str(self._folder)!r}. Give each run its own folder."
            ) from None

    def on_run_ready(self, run: Run) -> None:
        self._fingerprint = replicas().gather("the fingerprint", run.fingerprint())[0]
        backup = replicas().from_first("reading the backup", self._read)
        if backup is not None and self._should_continue(backup):
            weights = list(self.model.module.parameters())
            run.load_state_dict(read_shards(self._folder, backup.get("shards"), backup["run"], weights))
            self._shards = [backup["shards"]["folder"]] if backup.get("shards") else []
        elif self.save_freq:
            # An early backup shows at once whether the state can be saved. It also lets the logs be rewound
            # after a kill in the first epoch.
            self._write(run)
        self._signals.install()

    def _should_continue(self, backup: dict[str, Any]) -> bool:
        """Whether the backup is of this run. That of another run is an error, unless it never trained."""
        backup["fingerprint"].pop("number of processes", None)  # Release 0.1.0 saved it.
        changes = differences(backup["fingerprint"], self._fingerprint)
        if "base" in backup:
            refuse_shards(self.model.module, "A `trainable_only` backup", "Resume it without sharding.")
            others = base_differences(backup["base"], self.model.module.state_dict())[:5]
            changes += [f"\n  the frozen weight {one}" for one in replicas().gather("the base", others)[0]]
        if backup["epochs"] > self.params["epochs"]:
            changes.append(f"\n  it has reached epoch {backup['epochs']}, but epochs={self.params['epochs']}")
        if changes and backup["steps"]:
            raise ValueError(
                f"The backup in {str(self._folder)!r} is of another run:{''.join(changes)}\nTo continue it, "
                "undo that change. To start afresh, give another `backup_dir` or delete torchfit-backup*.pt."
            )
        return not changes

    def on_resume_point(self, run: Run) -> None:
        if self.save_freq == "epoch":
            due = run.batch == 0
        else:
            due = bool(self.save_freq) and run.batch > 0 and run.steps % self.save_freq == 0
        signal = None
        if replicas().anyone("whether a signal has come", self._signals.pending is not None):
            signal = next(filter(None, replicas().gather("the signals", self._signals.pending)), None)
        if due or signal:
            self._write(run)
        # A lone process also obeys a signal that came during the write. Several must all learn of it first.
        if signal or (due and replicas().count == 1):
            self._signals.pending = self._signals.pending or signal
            self._signals.deliver()

    def on_non_finite(self, error: NonFiniteError) -> bool:
        self._diverged = True  # The backup may now hold the only finite weights.
        return False

    def on_run_done(self) -> None:
        if replicas().from_first("deleting the backup", self._delete):
            remove_shards(self._folder, keep=[])

    def _delete(self) -> bool:
        if not self.delete_checkpoint or self._signals.pending or self._diverged:
            return False
        try:
            remove_written(self._folder / _PREVIOUS)
            remove_written(self._folder / _LATEST)
        except PermissionError as error:  # Raising would keep the script from saving its model.
            warn(f"The backup stays, and the next `fit` will continue from it. {error}")
            return False
        return True

    def on_teardown(self) -> None:
        self._cleanup.close()

    def _read(self) -> dict[str, Any] | None:
        latest, previous = self._folder / _LATEST, self._folder / _PREVIOUS
        advice = "Move it away, or give another `backup_dir`."
        fall_back = self.double_checkpoint and previous.exists()
        try:
            return read_versioned(latest, "backup", advice)
        except FileNotFoundError:
            return read_versioned(previous, "backup", advice) if fall_back else None
        except ValueError as error:
            if not fall_back:
                raise
            backup = read_versioned(previous, "backup", advice)
            warn(f"{error} Continuing from the backup before it.")
            move(previous, latest)  # Otherwise the next write would keep the damaged file as the spare.
            return backup

    def _write(self, run: Run) -> None:
        epochs = run.epoch + 1 if run.batch else run.epoch  # counts an epoch that has only begun
        content = {"fingerprint": self._fingerprint, "steps": run.steps, "epochs": epochs}
        state = run.state_without_base() if self.trainable_only else run.state_dict()
        content["run"], shards = write_shards(self._folder, state)
        if self.trainable_only:
            content["base"] = state["base"]
        if shards:
            content["shards"] = shards
        if self.double_checkpoint and replicas().is_first:
            with suppress(FileNotFoundError):
                move(self._folder / _LATEST, self._folder / _PREVIOUS)
        write_versioned(self._folder / _LATEST, "backup", content)
        if shards or self._shards:  # only now does no backup name the older ones
            self._shards = [*self._shards, shards and shards["folder"]][-1 - self.double_checkpoint :]
            remove_shards(self._folder, keep=self._shards)
