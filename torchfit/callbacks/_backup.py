"""Backs a run up as it trains, and continues it when the script is started again."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from torchfit._base.contracts import Logs, Run
from torchfit._checkpoint import as_path, read_versioned, remove_written, write_versioned
from torchfit._checkpoint.fingerprint import differences
from torchfit._checkpoint.sharing import locked, move
from torchfit._checkpoint.signals import DeferredSignals
from torchfit._distributed import replicas
from torchfit.callbacks._base import Callback
from torchfit.callbacks._values import check_frequency
from torchfit.errors import NonFiniteError, warn

_LATEST, _PREVIOUS, _LOCK = "torchfit-backup.pt", "torchfit-backup-previous.pt", "torchfit-backup.lock"


class BackupAndRestore(Callback):
    """Makes an interrupted `fit` continue, when it is run again, to the same bits as an unbroken one.

    Ctrl-C and SIGTERM finish the step and write a backup before they stop the run.

    Args:
        backup_dir: A folder that no other live run uses. Only the backup's own files are deleted from it.
        save_freq: `"epoch"`, a number of batches, or False to back up on Ctrl-C and SIGTERM alone.
        double_checkpoint: Also keep the backup before the latest, for when the disk damages the latest.
        delete_checkpoint: Delete the backup once `fit` has finished, unless training diverged.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: Literal["epoch", False] | int = "epoch",
        double_checkpoint: bool = False,
        delete_checkpoint: bool = True,
    ) -> None:
        if save_freq is not False:
            check_frequency("save_freq", save_freq, "epoch")
        self.backup_dir = as_path(backup_dir, "backup_dir")
        self.save_freq = save_freq
        self.double_checkpoint = double_checkpoint
        self.delete_checkpoint = delete_checkpoint
        self._cleanup: ExitStack | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._folder = Path(self.backup_dir).absolute()
        self._signals = DeferredSignals()
        self._diverged = False
        cleanup = ExitStack()
        cleanup.callback(self._signals.deliver)
        cleanup.callback(self._signals.uninstall)
        if replicas().is_first:  # the others never touch the folder, which their machines may lack
            self._lock(cleanup)
        self._cleanup = cleanup

    def _lock(self, cleanup: ExitStack) -> None:
        if self._folder.is_file():
            raise NotADirectoryError(f"`backup_dir` must be a folder, but {str(self._folder)!r} is a file.")
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            cleanup.enter_context(locked(self._folder / _LOCK, wait=False))
        except TimeoutError:
            raise RuntimeError(
                f"Another live run is using `backup_dir` {str(self._folder)!r}. Give each run its own folder."
            ) from None

    def on_run_ready(self, run: Run) -> None:
        self._fingerprint = replicas().gather("the fingerprint", run.fingerprint())[0]
        backup = replicas().from_first("reading the backup", self._read)
        changes = [] if backup is None else differences(backup["fingerprint"], self._fingerprint)
        if backup is not None and backup["epochs"] > self.params["epochs"]:
            changes.append(f"\n  it has reached epoch {backup['epochs']}, but epochs={self.params['epochs']}")
        if backup is not None and not changes:
            run.load_state_dict(backup["run"])
        elif backup is not None and backup["steps"]:
            raise ValueError(
                f"The backup in {str(self._folder)!r} is of another run:{''.join(changes)}\nTo continue it, "
                "undo that change. To start afresh, give another `backup_dir` or delete torchfit-backup*.pt."
            )
        elif self.save_freq:
            # Shows now whether the state can be saved, and lets logs rewind after a kill in the first epoch.
            self._write(run)
        self._signals.install()

    def on_resume_point(self, run: Run) -> None:
        if self.save_freq == "epoch":
            due = run.batch == 0
        else:
            due = bool(self.save_freq) and run.batch > 0 and run.steps % self.save_freq == 0
        signal = next(filter(None, replicas().gather("the signals", self._signals.pending)), None)
        if due or signal:
            self._write(run)
        # With several processes, one that arrives during the write waits until all know of it.
        if signal or (due and replicas().count == 1):
            self._signals.pending = self._signals.pending or signal
            self._signals.deliver()

    def on_non_finite(self, error: NonFiniteError) -> bool:
        self._diverged = True  # the backup may now hold the only finite weights
        return False

    def on_run_done(self) -> None:
        if self.delete_checkpoint and replicas().is_first and not (self._signals.pending or self._diverged):
            try:
                remove_written(self._folder / _PREVIOUS)
                remove_written(self._folder / _LATEST)
            except PermissionError as error:  # the script has yet to save what it has trained
                warn(f"The backup stays, and the next `fit` will continue from it. {error}")

    def on_teardown(self) -> None:
        if self._cleanup is not None:
            cleanup, self._cleanup = self._cleanup, None
            cleanup.close()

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
            move(previous, latest)  # or the next write would keep the damaged one as its spare
            return backup

    def _write(self, run: Run) -> None:
        reached = {"steps": run.steps, "epochs": run.epoch + bool(run.batch)}
        content = {"fingerprint": self._fingerprint, **reached, "run": run.state_dict()}
        if self.double_checkpoint and replicas().is_first:
            with suppress(FileNotFoundError):
                move(self._folder / _LATEST, self._folder / _PREVIOUS)
        write_versioned(self._folder / _LATEST, "backup", content)
