import os
import shutil
from pathlib import Path

import pytest
import torch

import torchfit
from tests.callbacks.support import Crash, CrashError, Script, build, fit, saved_weight
from tests.checkpoint.support import needs_safetensors
from torchfit.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint

LOSSES = [5.0, 2.0, 4.0, 1.0, 3.0, 6.0]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder="run"):
    return " ".join(sorted(Path(name).stem for name in os.listdir(folder)))


def checkpoint(name="run/{epoch}.pt", **arguments):
    return ModelCheckpoint(name, save_weights_only=True, **arguments)


def after_epoch(number, action):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: epoch + 1 == number and action())


@pytest.mark.parametrize("suffix", ["pt", pytest.param("safetensors", marks=needs_safetensors)])
@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({"keep": 2}, "5 6"),
        ({"keep": 9}, "1 2 3 4 5 6"),
        ({"keep": 3, "save_best_only": True}, "2 4 5"),
        ({"keep": 3, "monitor": "val_loss"}, "2 4 5"),
        ({"keep": 2, "monitor": "val_loss", "mode": "max"}, "1 6"),
        ({"keep": 3, "save_best_only": True, "initial_value_threshold": 2.5}, "2 4"),
    ],
)
def test_the_last_or_the_best_files_stay(arguments, kept, suffix):
    fit(build(), Script(val_loss=LOSSES), checkpoint(f"run/{{epoch}}.{suffix}", **arguments), epochs=6)
    assert files() == kept


def test_the_older_wins_a_tie_and_nan_is_never_among_the_best():
    saver = checkpoint(keep=2, save_best_only=True)
    fit(build(), Script(val_loss=[float("nan"), 2.0, 2.0, 2.0, 1.0]), saver, epochs=5)
    assert (files(), saver.best) == ("2 5", 1.0)


def test_batches_count_too():
    fit(build(), checkpoint("run/{epoch}-{batch}.pt", keep=3, save_freq=2), epochs=2, batch_size=1)
    assert files() == "2-2 2-4 2-6"


@pytest.mark.parametrize(("name", "keep"), [("best.pt", 1), ("{val_loss:.0f}.pt", 2)])
def test_a_name_that_comes_again_keeps_its_better_file(name, keep):
    saver = checkpoint(name, keep=keep, save_best_only=True)
    fit(build(), Script(val_loss=[1.2, 1.1, 1.3]), saver, epochs=3)
    assert saved_weight(*os.listdir()) == pytest.approx(0.8**2)


@pytest.mark.parametrize(("name", "keep"), [("a.pt", 2), ("{{a}}.pt", 2), ("{epoch}", 0), ("{epoch}", True)])
def test_bad_arguments(name, keep):
    with pytest.raises(ValueError, match="keep"):
        ModelCheckpoint(name, keep=keep)


def test_only_its_own_files_are_deleted():
    fit(build(), checkpoint(keep=2), initial_epoch=7, epochs=9)

    def meddle():
        shutil.copy("run/2.pt", "run/copy.pt")
        shutil.copy("run/1.pt", "run/2.pt")
        torch.save({}, "run/1.pt")

    callbacks = [BackupAndRestore("backup"), after_epoch(2, meddle)]
    with pytest.raises(CrashError):
        fit(build(), checkpoint(keep=2), *callbacks, Crash(3), epochs=6)
    fit(build(), checkpoint(keep=2), *callbacks, epochs=6)
    assert files() == "1 2 5 6 8 9 copy"


def test_a_write_that_fails_deletes_nothing(monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fit(
            build(),
            checkpoint(keep=1),
            after_epoch(1, lambda: monkeypatch.setattr(os, "fsync", full)),
            epochs=2,
        )
    assert files() == "1"


@pytest.mark.parametrize("save_freq", ["epoch", 100])
@pytest.mark.parametrize(("best", "kept"), [(False, "5 6"), (True, "2 4")])
def test_a_resumed_run_in_a_moved_folder_ends_with_the_same_files(save_freq, best, kept):
    def run(folder, *more):
        saver = checkpoint(os.path.abspath(folder) + "/{epoch}.pt", keep=2, save_best_only=best)
        fit(build(), Script(val_loss=LOSSES), saver, BackupAndRestore("backup", save_freq), *more, epochs=6)

    with pytest.raises(CrashError):
        run("run", Crash(3))
    shutil.copytree("run", "moved[1]")
    run("moved[1]")
    assert files("moved[1]") == kept


def test_a_file_from_after_the_backup_goes_even_if_its_name_does_not_come_again():
    def run(losses, *more):
        saver = checkpoint("run/{val_loss:.0f}.pt", keep=1)
        fit(build(), Script(val_loss=losses), saver, BackupAndRestore("backup"), *more, epochs=3)

    with pytest.raises(CrashError):
        run([9.0, 8.0], Crash(1))
    run([9.0, 7.0, 6.0])
    assert files() == "6"


@pytest.mark.parametrize(("best", "kept"), [(False, "5 6"), (True, "2 4")])
def test_a_second_fit_carries_on(best, kept):
    model, callbacks = build(), [Script(val_loss=LOSSES), checkpoint(keep=2, save_best_only=best)]
    fit(model, *callbacks, epochs=3)
    fit(model, *callbacks, initial_epoch=3, epochs=6)
    assert files() == kept


def test_a_new_callback_does_not_replace_the_best_file_of_the_run_it_continues():
    model = build()
    for start, end in ((0, 4), (4, 6)):
        saver = checkpoint("best.pt", keep=1, save_best_only=True)
        fit(model, Script(val_loss=LOSSES), saver, initial_epoch=start, epochs=end)
    assert saved_weight("best.pt") == pytest.approx(0.8**4)


def test_a_save_of_the_users_own_that_leaves_no_note_is_an_error(monkeypatch):
    monkeypatch.setattr(torchfit.Model, "save_weights", lambda model, path: torch.save({}, path))
    with pytest.raises(ValueError, match="torchfit did not write"):
        fit(build(), checkpoint(keep=2))
