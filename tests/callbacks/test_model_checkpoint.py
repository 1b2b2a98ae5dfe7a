import math
import os

import pytest
import torch

from tests.callbacks.support import Crash, CrashError, Script, build, fit, saved_weight, weight
from torchfit.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint, ReduceLROnPlateau
from torchfit.errors import NonFiniteError


def best_only(path, **arguments):
    return ModelCheckpoint(path, save_best_only=True, save_weights_only=True, **arguments)


def test_names_take_the_epoch_and_the_logs(tmp_path):
    fit(build(), ModelCheckpoint(tmp_path / "new/{epoch:02d}/{val_loss:.2f}.pt"), epochs=2)
    files = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*"))
    assert files == ["new/01/0.64.pt", "new/02/0.41.pt"]
    assert sorted(os.listdir(tmp_path / "new")) == ["01", "02"]
    model = build()
    model.load(tmp_path / files[0])
    assert weight(model) == pytest.approx(0.8)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_file_holds_the_history_of_the_epoch_that_wrote_it(tmp_path, by_hand):
    model, loaded = build(), build()
    saving = LambdaCallback(on_epoch_end=lambda epoch, _: model.save(tmp_path / str(epoch + 1)))
    saving = saving if by_hand else ModelCheckpoint(tmp_path / "{epoch}")
    history = fit(model, Script(extra=[7, 8, 9]), saving, epochs=3)
    loaded.load(tmp_path / "2")
    assert (loaded.history.epoch, loaded.history.history["extra"]) == ([0, 1], [7, 8])
    assert loaded.history.history["val_loss"] == pytest.approx([0.64, 0.64**2])
    assert history.epoch == [0, 1, 2]


def test_a_complex_weight_that_is_not_finite_never_reaches_the_file(tmp_path):
    model = build()
    model.module.register_buffer("phase", torch.ones(2, dtype=torch.complex64))
    spoil = LambdaCallback(on_epoch_begin=lambda *_: model.module.phase.imag.fill_(math.inf))
    with pytest.raises(NonFiniteError, match="phase"):
        fit(model, spoil, ModelCheckpoint(tmp_path / "w"))
    assert os.listdir(tmp_path) == []


def test_the_best_survives_nan_and_another_fit(tmp_path):
    model, checkpoint = build(), best_only(tmp_path / "best")
    fit(model, Script(val_loss=[math.nan, 2, 1, 1, 3]), checkpoint, epochs=5)
    fit(model, Script(val_loss=[1.5]), checkpoint)
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8**3)
    assert os.listdir(tmp_path) == ["best"]


def test_initial_value_threshold(tmp_path):
    checkpoint = best_only(tmp_path / "{epoch}", initial_value_threshold=2)
    fit(build(), Script(val_loss=[3, 2, 1]), checkpoint, epochs=3)
    assert os.listdir(tmp_path) == ["3"]


@pytest.mark.parametrize(("name", "only_best"), [("{epoch}", True), ("{epoch}{val_loss!s:.0}", False)])
def test_epochs_without_validation_are_skipped(tmp_path, name, only_best):
    fit(build(), ModelCheckpoint(tmp_path / name, save_best_only=only_best), epochs=5, validation_freq=2)
    assert sorted(os.listdir(tmp_path)) == ["2", "4"]


def test_the_monitor_matters_only_for_save_best_only(tmp_path):
    fit(build(), ModelCheckpoint(tmp_path / "last"), validation_data=None)
    assert os.listdir(tmp_path) == ["last"]


def test_batches_are_counted_across_epochs(tmp_path):
    checkpoint = best_only(tmp_path / "{epoch}-{batch}", monitor="loss", save_freq=4)
    fit(build(), checkpoint, epochs=3, batch_size=2)
    assert sorted(os.listdir(tmp_path)) == ["2-1", "3-2"]
    assert saved_weight(tmp_path / "3-2") == pytest.approx(0.8**8)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("{val_los}", {}, "Did you mean 'val_loss'"),
        ("{batch}", {}, "'batch'"),
        ("{loss:02d}", {}, "cannot be filled in"),
        ("{}", {}, "without a name"),
        ("{epoch", {}, "not a format string"),
        ("best", {"save_best_only": True, "monitor": "val_acc"}, "Choices: .*val_loss"),
        ("best", {"save_best_only": True, "save_freq": 2}, "between batches"),
        ("best", {"save_freq": 0}, "save_freq"),
        ("best", {"save_freq": "batch"}, "save_freq"),
        ("", {}, "folder"),
        ("whole.safetensors", {}, "save_weights_only"),
        ("file/{epoch}", {}, "file"),
        *[("12:30-{epoch:02d}.pt", {}, "Windows allows no ':'")] * (os.name == "nt"),
    ],
)
def test_mistakes_are_refused_before_the_first_update(tmp_path, name, arguments, message):
    (tmp_path / "file").touch()
    model = build()
    with pytest.raises((OSError, ValueError), match=message):
        fit(model, ModelCheckpoint(tmp_path / name, **arguments))
    assert weight(model) == 1


@pytest.mark.parametrize("save_freq", ["epoch", 1])
def test_a_nan_gradient_never_reaches_the_file(tmp_path, save_freq):
    model = build()
    model.module.weight.register_hook(lambda gradient: gradient * (1 if weight(model) > 0.7 else math.nan))
    with pytest.raises(NonFiniteError):
        fit(model, ModelCheckpoint(tmp_path / "w", save_weights_only=True, save_freq=save_freq), epochs=5)
    assert saved_weight(tmp_path / "w") == pytest.approx(0.8**2)


@pytest.mark.parametrize(("replayed", "best_epoch"), [([5, 4, 3, 2, 9], 4), ([5, 4, 3, 9, 0], 5)])
def test_a_replay_never_replaces_a_better_file(tmp_path, replayed, best_epoch):
    def run(losses, *more):
        backup = BackupAndRestore(tmp_path / "backup", save_freq=100)
        fit(build(), Script(val_loss=losses), best_only(tmp_path / "best"), backup, *more, epochs=5)

    with pytest.raises(CrashError):
        run([5, 4, 3, 1, 9], Crash(3))
    with pytest.raises(CrashError):
        run(replayed, Crash(1))
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8**4)
    run(replayed)
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8**best_epoch)
    assert sorted(os.listdir(tmp_path)) == ["backup", "best"]


def test_a_new_run_ignores_the_scores_of_an_abandoned_one(tmp_path):
    def run(folder, losses, *more):
        backup = BackupAndRestore(tmp_path / folder)
        fit(build(), Script(val_loss=losses), best_only(tmp_path / "best"), backup, *more, epochs=2)

    with pytest.raises(CrashError):
        run("abandoned", [0, 0], Crash(1))
    with pytest.raises(CrashError):
        run("new", [5, 4], Crash(0, batch=0))
    run("new", [5, 4])
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8**2)


def test_a_name_may_hold_the_learning_rate(tmp_path):
    fit(build(), ReduceLROnPlateau(), ModelCheckpoint(tmp_path / "{learning_rate:.2f}"))
    assert os.listdir(tmp_path) == ["0.10"]


def test_a_threshold_does_not_hide_a_missing_monitor(tmp_path):
    checkpoint = best_only(tmp_path / "best", monitor="other_loss", initial_value_threshold=1)
    with pytest.raises(ValueError, match="other_loss"):
        fit(build(), Script(), checkpoint)
