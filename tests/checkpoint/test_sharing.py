"""Files that another program has open, and locks between processes."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.callbacks.support import build, fit, saved_weight
from torchfit._checkpoint import sharing
from torchfit._checkpoint.sharing import locked
from torchfit.callbacks import BackupAndRestore, CSVLogger, LambdaCallback


@pytest.fixture
def readers():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def hold_open(readers, monkeypatch):
    """Opens a file until `readers` is closed. Other systems are made to refuse as Windows then does."""

    def refusing(change):
        def call(*paths):
            if any(not file.closed and file.name in map(os.fspath, paths) for file in files):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            change(*paths)

        return call

    files = []
    monkeypatch.setattr(sharing, "_PAUSES", (0, 0))
    if os.name != "nt":
        monkeypatch.setattr(os, "replace", refusing(os.replace))
        monkeypatch.setattr(os, "unlink", refusing(os.unlink))
    return lambda path: files.append(readers.enter_context(path.open("rb")))


def trained():
    model = build()
    fit(model)
    return model


def test_a_save_waits_for_a_reader(tmp_path, readers, hold_open, monkeypatch):
    build().save_weights(tmp_path / "a.pt")
    hold_open(tmp_path / "a.pt")
    model = trained()
    monkeypatch.setattr(sharing.time, "sleep", lambda _: readers.close())
    model.save_weights(tmp_path / "a.pt")
    assert saved_weight(tmp_path / "a.pt") == pytest.approx(0.8)


def test_a_reader_that_stays_is_named_and_keeps_the_old_file(tmp_path, hold_open):
    build().save_weights(tmp_path / "a.pt")
    hold_open(tmp_path / "a.pt")
    with pytest.raises(PermissionError, match=r"a\.pt': a program has it open"):
        trained().save_weights(tmp_path / "a.pt")
    assert os.listdir(tmp_path) == ["a.pt"]
    assert saved_weight(tmp_path / "a.pt") == 1


@pytest.mark.parametrize("double", [False, True])
def test_a_run_whose_backup_is_held_open_can_be_resumed(tmp_path, readers, hold_open, double):
    backup = BackupAndRestore(tmp_path, double_checkpoint=double)
    reader = LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch and hold_open(tmp_path / "torchfit-backup.pt")
    )
    with pytest.raises(PermissionError, match="a program has it open"):
        fit(build(), backup, reader, epochs=3)
    readers.close()
    epochs = []
    history = fit(build(), backup, LambdaCallback(on_epoch_end=lambda at, _: epochs.append(at)), epochs=3)
    assert epochs == [1, 2]
    assert history.history == fit(build(), epochs=3).history
    assert os.listdir(tmp_path) == []


def test_a_backup_that_cannot_be_deleted_does_not_fail_a_finished_run(tmp_path, hold_open):
    reader = LambdaCallback(on_train_end=lambda _: hold_open(tmp_path / "torchfit-backup.pt"))
    with pytest.warns(UserWarning, match="The backup stays.*a program has it open"):
        assert fit(build(), BackupAndRestore(tmp_path), reader).epoch == [0]
    assert os.listdir(tmp_path) == ["torchfit-backup.pt"]


@pytest.mark.skipif(os.name != "nt", reason="only Windows lets a reader bar writers")
def test_a_log_that_a_spreadsheet_has_open_is_named_and_keeps_its_rows(tmp_path, readers, monkeypatch):
    import _winapi

    def open_as_a_spreadsheet(epoch, logs):
        if epoch == 1:
            share_with_readers = 1
            arguments = _winapi.GENERIC_READ, share_with_readers, 0, _winapi.OPEN_EXISTING, 0, 0
            readers.callback(_winapi.CloseHandle, _winapi.CreateFile(str(path), *arguments))

    path = tmp_path / "log.csv"
    monkeypatch.setattr(sharing, "_PAUSES", (0, 0))
    with pytest.raises(PermissionError, match=r"log\.csv': a program has it open"):
        fit(build(), CSVLogger(path), LambdaCallback(on_epoch_begin=open_as_a_spreadsheet), epochs=2)
    assert [line.partition(",")[0] for line in path.read_text().splitlines()] == ["epoch", "0"]


def test_a_run_in_another_process_holds_its_folder_until_it_is_killed(tmp_path):
    script = """
import os, sys
from tests.callbacks.support import build, fit
from torchfit.callbacks import BackupAndRestore
os.replace = lambda *_: (print("writing", flush=True), sys.stdin.read())
fit(build(), BackupAndRestore(sys.argv[1]))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], **pipes
    ) as run:
        try:
            assert run.stdout.readline() == "writing\n"
            with pytest.raises(RuntimeError, match="Another live run"):
                fit(build(), BackupAndRestore(tmp_path))
        finally:
            run.kill()
    assert {path.suffix for path in tmp_path.iterdir()} == {".lock", ".torchfit-lock", ".torchfit-partial"}
    fit(build(), BackupAndRestore(tmp_path))
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(os.name != "posix", reason="Windows has no flock")
@pytest.mark.parametrize("answer", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_is_written_all_the_same(tmp_path, monkeypatch, answer):
    def flock(*_):
        raise OSError(answer, os.strerror(answer))

    monkeypatch.setattr("fcntl.flock", flock)
    fit(build(), BackupAndRestore(tmp_path, delete_checkpoint=False))
    assert os.listdir(tmp_path) == ["torchfit-backup.pt"]


@pytest.mark.skipif(os.name != "posix", reason="Windows has no fork")
def test_a_forked_child_does_not_keep_the_lock_of_a_killed_run(tmp_path):
    started, tell_started = os.pipe()
    if not (run := os.fork()):
        with locked(tmp_path / "lock", wait=False):
            if not os.fork():
                os.write(tell_started, str(os.getpid()).encode())
            signal.pause()
    worker = int(os.read(started, 20))
    try:
        try:
            with pytest.raises(TimeoutError), locked(tmp_path / "lock", wait=False):
                pass
        finally:
            os.kill(run, signal.SIGKILL)
            os.waitpid(run, 0)
        with locked(tmp_path / "lock", wait=False):
            pass
    finally:
        os.kill(worker, signal.SIGKILL)
        os.close(started)
        os.close(tell_started)
    assert os.listdir(tmp_path) == []
