"""What a `fit` takes over from the epochs before `initial_epoch`."""

import math
import os
import shutil

import pytest
import torch

from tests.callbacks.support import Crash, CrashError, Script, build, fit, saved_weight, weight
from tests.checkpoint.support import needs_safetensors
from torchfit.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    ReduceLROnPlateau,
)


def loaded(path, **settings):
    model = build(**settings)
    model.load(path)
    return model


def rates(model, *callbacks, **arguments):
    seen = []
    note = LambdaCallback(on_train_batch_begin=lambda *_: seen.append(model.optimizer.learning_rate))
    fit(model, note, *callbacks, **arguments)
    return seen


def cosine(total):
    return [0.05 * (1 + math.cos(math.pi * step / total)) for step in range(total)]


@pytest.mark.parametrize("route", ["load", "load_weights", "the same model"])
def test_the_schedule_goes_on(tmp_path, route):
    model = build(lr_schedule="cosine")
    with pytest.raises(CrashError):
        fit(model, ModelCheckpoint(tmp_path / "last"), Crash(1), epochs=4, batch_size=3)
    if route != "the same model":
        model = build(lr_schedule="cosine")
        getattr(model, route)(tmp_path / "last")
    assert rates(model, initial_epoch=2, epochs=4, batch_size=3) == pytest.approx(cosine(8)[4:])
    assert model.optimizer.learning_rate == 0.1


def on_plateau(optimizer, total):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.999)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr_schedule": "onecycle"},
        {"lr_schedule": "linear", "gradient_accumulation_steps": 2},
        {"lr_schedule": "cosine", "lr_interval": "epoch"},
        {"lr_schedule": on_plateau, "lr_interval": "epoch"},
        {"lr_schedule": "cosine", "use_ema": True, "run_eagerly": True},
    ],
)
def test_a_continued_run_ends_as_the_unbroken_one(tmp_path, settings):
    unbroken = build(**settings)
    expected = rates(unbroken, ModelCheckpoint(tmp_path / "{epoch}"), epochs=6, batch_size=2)
    model = loaded(tmp_path / "4", **settings)
    assert rates(model, initial_epoch=4, epochs=6, batch_size=2) == expected[12:]
    assert weight(model) == weight(unbroken)


def test_a_new_compile_starts_its_schedule_at_initial_epoch(tmp_path):
    model = build()
    fit(model, epochs=2)
    model.compile("sgd", "mse", learning_rate=0.1, lr_schedule="cosine")
    last = ModelCheckpoint(tmp_path / "{epoch}")
    assert rates(model, last, initial_epoch=2, epochs=6) == pytest.approx(cosine(4))
    later = loaded(tmp_path / "4", lr_schedule="cosine")
    assert rates(later, initial_epoch=4, epochs=6) == pytest.approx(cosine(4)[2:])
    assert rates(later, epochs=3) == pytest.approx(cosine(3))


def test_a_backup_of_a_continued_run_keeps_its_place_in_the_schedule(tmp_path):
    arguments = {"initial_epoch": 2, "epochs": 5, "batch_size": 3}
    with pytest.raises(CrashError):
        fit(build(lr_schedule="cosine"), BackupAndRestore(tmp_path, 1), Crash(3, batch=1), **arguments)
    found = rates(build(lr_schedule="cosine"), BackupAndRestore(tmp_path, 1), **arguments)
    assert found == pytest.approx(cosine(10)[7:])


def test_the_history_keeps_the_earlier_epochs_through_several_files(tmp_path):
    model = build()
    fit(model, epochs=3, validation_freq=2)
    for start in (2, 3):
        model.save(tmp_path / "model")
        model = loaded(tmp_path / "model")
        history = fit(model, initial_epoch=start, epochs=start + 1)
    assert (history.earlier.epoch, history.epoch) == ([0, 1, 2], [3])
    assert history.earlier.history["loss"] == pytest.approx([1, 0.64, 0.64**3])
    assert history.earlier.to_dataframe()["val_loss"].isna().tolist() == [True, False, False]
    assert fit(model).earlier is None


def best(path, **arguments):
    return ModelCheckpoint(path, save_best_only=True, **{"save_weights_only": True} | arguments)


def weight_in(path):
    model = build()
    model.load_weights(path)
    return weight(model)


@pytest.mark.parametrize(
    ("name", "weights_only"),
    [("best", False), ("best", True), pytest.param("b.safetensors", True, marks=needs_safetensors)],
)
@pytest.mark.parametrize("route", ["load", "load_weights"])
@pytest.mark.parametrize(("later", "best_epoch"), [([2, 1.5], 2), ([2, 0.5], 5)])
def test_only_a_better_epoch_replaces_the_best_file(tmp_path, name, weights_only, route, later, best_epoch):
    script = Script(val_loss=[2, 1, 3, *later])
    saving = best(tmp_path / name, save_weights_only=weights_only), ModelCheckpoint(tmp_path / "last")
    fit(build(), script, *saving, epochs=3)
    moved = shutil.copytree(tmp_path, tmp_path / "another machine")
    model, checkpoint = build(), best(moved / name, save_weights_only=weights_only)
    getattr(model, route)(moved / "last")
    fit(model, script, checkpoint, initial_epoch=3, epochs=5)
    assert weight_in(moved / name) == pytest.approx(0.8**best_epoch)
    assert checkpoint.best == min(1, *later)
    assert sorted(os.listdir(moved)) == [name, "last"]


@needs_safetensors
def test_the_scores_in_a_best_file_trouble_no_other_reader(tmp_path):
    import safetensors.torch

    fit(build(), best(tmp_path / "best.pt"), best(tmp_path / "best.safetensors"))
    states = (
        torch.load(tmp_path / "best.pt", mmap=True),
        safetensors.torch.load_file(tmp_path / "best.safetensors"),
    )
    for state in states:
        assert {key: value.item() for key, value in state.items()} == {"weight": pytest.approx(0.8)}


def test_a_best_file_from_after_the_loaded_epoch_is_kept(tmp_path):
    saving = best(tmp_path / "best"), ModelCheckpoint(tmp_path / "{epoch}")
    fit(build(), Script(val_loss=[3, 2, 1]), *saving, epochs=3)
    fit(loaded(tmp_path / "1"), Script(val_loss=[3, 1.5]), best(tmp_path / "best"), initial_epoch=1, epochs=2)
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8**3)


def test_the_best_file_is_judged_by_the_new_monitor(tmp_path):
    fit(build(["mae"]), best(tmp_path / "best"), epochs=3)
    fit(build(["mae"]), best(tmp_path / "best", monitor="val_mae"), initial_epoch=3, epochs=5)
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8**3)


def test_names_with_fields_get_no_file_for_a_worse_epoch(tmp_path):
    model, script = build(), Script(val_loss=[2, 1, 1.5, 0.5])
    fit(model, script, best(tmp_path / "{epoch}-{val_loss}"), epochs=2)
    fit(model, script, best(tmp_path / "{epoch}-{val_loss}"), initial_epoch=2, epochs=4)
    assert sorted(os.listdir(tmp_path)) == ["1-2", "2-1", "4-0.5"]


def test_a_better_epoch_without_a_file_does_not_prevent_saving(tmp_path):
    model, script = build(), Script(val_loss=[1, 2])
    fit(model, script)
    fit(model, script, best(tmp_path / "best"), initial_epoch=1, epochs=2)
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8**2)


def test_a_run_from_epoch_0_replaces_an_older_runs_file(tmp_path):
    fit(build(), best(tmp_path / "best"), epochs=3)
    fit(build(), best(tmp_path / "best"))
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8)


def test_a_file_without_scores_is_judged_by_the_history(tmp_path):
    model, script = build(), Script(val_loss=[1, 2])
    fit(model, script)
    model.save_weights(tmp_path / "best")
    fit(model, script, best(tmp_path / "best"), initial_epoch=1, epochs=2)
    assert saved_weight(tmp_path / "best") == pytest.approx(0.8)


def test_a_file_of_which_nothing_is_known_is_kept_under_another_name(tmp_path):
    build().save_weights(tmp_path / "best.pt")
    with pytest.warns(UserWarning, match="best.before-epoch-4.pt"):
        fit(build(), best(tmp_path / "best.pt"), initial_epoch=3, epochs=4)
    assert saved_weight(tmp_path / "best.before-epoch-4.pt") == 1
    assert saved_weight(tmp_path / "best.pt") == pytest.approx(0.8)


WORSENING = Script(val_loss=[2, 1, 3, 4, 3.5, 5, 6, 7, 8, 9])


def test_patience_counts_on_after_load(tmp_path):
    fit(build(), WORSENING, ModelCheckpoint(tmp_path / "last"), epochs=3)
    stop = EarlyStopping(patience=3)
    history = fit(loaded(tmp_path / "last"), WORSENING, stop, initial_epoch=3, epochs=10)
    assert (history.epoch, stop.best, stop.best_epoch) == ([3, 4], 1, 1)


def test_a_run_that_had_stopped_gets_its_whole_patience():
    model = build()
    assert fit(model, WORSENING, EarlyStopping(patience=2), epochs=10).epoch == [0, 1, 2, 3]
    assert fit(model, WORSENING, EarlyStopping(patience=2), initial_epoch=4, epochs=10).epoch == [4, 5]


def test_patience_starts_afresh_after_a_new_compile():
    model, stop = build(), EarlyStopping(patience=3)
    fit(model, WORSENING, stop, epochs=3)
    model.compile("sgd", "mae")
    assert fit(model, WORSENING, stop, initial_epoch=3, epochs=10).epoch == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("route", ["the same callback", "a new callback", "a file"])
def test_the_best_weights_of_the_earlier_epochs_are_restored(tmp_path, route):
    model, stop = build(), EarlyStopping(patience=9, restore_best_weights=True)
    if route == "the same callback":
        with pytest.raises(CrashError):
            fit(model, WORSENING, stop, Crash(3, batch=0), epochs=5)
    else:
        fit(model, WORSENING, stop, epochs=3)
        stop = EarlyStopping(patience=9, restore_best_weights=True)
    if route == "a file":
        model.save(tmp_path / "model")
        model = loaded(tmp_path / "model")
    fit(model, WORSENING, stop, initial_epoch=3, epochs=5)
    assert (weight(model), stop.best) == (pytest.approx(0.8**2), 1)


def test_a_best_epoch_whose_weights_are_gone_does_not_count():
    model = build()
    fit(model, WORSENING, EarlyStopping(patience=9, restore_best_weights=True), epochs=3)
    model.set_weights([[[10.0]]])
    stop = EarlyStopping(patience=9, restore_best_weights=True)
    fit(model, WORSENING, stop, initial_epoch=3, epochs=6)
    assert (weight(model), stop.best) == (pytest.approx(10 * 0.8**2), 3.5)


@pytest.mark.parametrize("saved_first", [False, True])
@pytest.mark.parametrize("start", range(1, 8))
def test_reduce_on_plateau_goes_on(tmp_path, start, saved_first):
    def plateau():
        return ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2)

    watchers = [plateau(), ModelCheckpoint(tmp_path / "{epoch}")]
    fit(build(), WORSENING, *watchers[:: -1 if saved_first else 1], epochs=start)
    found = rates(loaded(tmp_path / str(start)), WORSENING, plateau(), initial_epoch=start, epochs=9)
    assert found == pytest.approx(([0.1] * 4 + [0.05] * 3 + [0.025] * 2)[start:])
