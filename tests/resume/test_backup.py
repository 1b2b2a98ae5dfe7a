import os
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

import torchfit
from tests.resume.scenarios import BATCHES, Augmented, Batches, Crash, Cut, Script, X, Y, after_step
from torchfit.callbacks import BackupAndRestore, Callback, ModelCheckpoint, TerminateOnNaN
from torchfit.errors import NonFiniteError

LATEST = "backup/torchfit-backup.pt"


def crash(script, folder, step=8, **options):
    with pytest.raises(Crash):
        script.run(folder, after_step(step), **options)


@pytest.mark.parametrize(("save_freq", "steps_kept"), [("epoch", 5), (1, 7), (3, 6), (100, 0), (False, 0)])
def test_save_freq_decides_how_much_is_trained_again(tmp_path, save_freq, steps_kept):
    script, resumed = Script(save_freq=save_freq), after_step()
    crash(script, tmp_path)
    script.run(tmp_path, resumed)
    assert len(resumed.seen) == 3 * BATCHES - steps_kept


@pytest.mark.parametrize(
    "arguments", [("",), (None,), ("a", 0), ("a", "epochs"), ("a", 1.5), ("a", None), ("a", True)]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="save_freq" if arguments[1:] else "backup_dir"):
        BackupAndRestore(*arguments)


def test_only_our_own_files_are_deleted(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    Script().run(tmp_path, backup=BackupAndRestore(tmp_path, double_checkpoint=True))
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_kept_backup_makes_a_finished_run_return_at_once(tmp_path):
    backup, again = BackupAndRestore(tmp_path, delete_checkpoint=False), after_step()
    assert Script().run(tmp_path, backup=backup) == Script().run(tmp_path, again, seed=1, backup=backup)
    assert not again.seen


def test_fit_continues_on_the_same_objects_and_the_next_fit_starts_afresh(tmp_path):
    script = Script(accumulation=2, schedule="cosine", ema=True)
    torchfit.set_random_seed(0)
    model, watchers = script.model(), [BackupAndRestore(tmp_path, 1), after_step(8)]
    with pytest.raises(Crash):
        model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=watchers)
    history = model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=watchers)
    assert history.history == script.unbroken(tmp_path)["history"]
    model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=watchers)
    assert len(watchers[1].seen) == 2 * 3 * BATCHES + 1


def test_a_run_can_be_continued_for_more_epochs(tmp_path):
    crash(Script(epochs=2), tmp_path)
    assert Script(epochs=4).run(tmp_path) == Script(epochs=4).unbroken(tmp_path)


@pytest.mark.parametrize(
    ("change", "fit_options", "named"),
    [
        ({"learning_rate": 0.01}, {}, r"0\.05.*0\.01"),
        ({"optimizer": "sgd"}, {}, "optimizer"),
        ({"accumulation": 2}, {}, "accumulation"),
        ({"schedule": "linear"}, {}, "schedule"),
        ({"epochs": 4}, {}, "schedule|epochs"),
        ({"ema": True}, {}, "ema"),
        ({"width": 7}, {}, "module"),
        ({"dropout": 0.9}, {}, r"2\.p was 0\.3, and is now 0\.9"),
        ({"shuffle": False}, {}, "shuffle"),
        ({"watchers": True}, {}, "callbacks"),
        ({}, {"batch_size": 9}, "batch.size"),
        ({}, {"x": X[:36], "y": Y[:36]}, "38.*36"),
        ({}, {"y": Y.flip(0)}, "targets"),
        ({}, {"x": X * 2}, "first rows"),
        ({"validate": True}, {}, "validation"),
        ({}, {"class_weight": {0: 2.0}}, "class.weight"),
    ],
)
def test_a_backup_of_another_run_is_refused_and_kept(tmp_path, change, fit_options, named):
    script = Script(schedule="cosine")
    crash(script, tmp_path)
    with pytest.raises(ValueError, match=f"(?s)is of another run:.*({named})"):
        replace(script, **change).run(tmp_path, **fit_options)
    assert script.run(tmp_path) == script.unbroken(tmp_path)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda other: DataLoader(Augmented(), 8, shuffle=other), "Sequential.*Random"),
        (lambda other: DataLoader(Augmented(), 8, sampler=[*range(38)][:: 1 - 2 * other]), "sampler"),
        (
            lambda other: DataLoader(Augmented(), 8, sampler=SubsetRandomSampler(range(other, 36 + other))),
            "indices",
        ),
        (
            lambda other: DataLoader(Augmented(), 8, sampler=WeightedRandomSampler(Y + 1 + other, 38)),
            "weights",
        ),
        (lambda other: DataLoader(Augmented(), batch_sampler=[[0, 1], [2, 3 + other]] * 3), "batch_sampler"),
        (lambda other: DataLoader(Subset(Augmented(), [*range(other, 36 + other)]), 8), "Subset"),
        (lambda other: Subset(Augmented(), torch.arange(36) + other), "Subset"),
    ],
)
def test_a_backup_that_read_other_rows_is_refused(tmp_path, make, named):
    script = Script("loader")
    crash(script, tmp_path, step=3, x=make(False))
    with pytest.raises(ValueError, match=f"(?s)is of another run:.*{named}"):
        script.run(tmp_path, x=make(True))
    assert script.run(tmp_path, x=make(False)) == script.unbroken(tmp_path, x=make(False))


@pytest.mark.parametrize(
    "loss",
    [
        lambda amount: nn.CrossEntropyLoss(label_smoothing=amount),
        lambda amount: nn.CrossEntropyLoss(torch.tensor([1, 1, amount])),
        lambda amount: partial(nn.functional.cross_entropy, label_smoothing=amount),
        lambda amount: torchfit.losses.SparseCategoricalCrossentropy(ignore_class=round(10 * amount)),
    ],
)
def test_a_backup_with_other_arguments_of_the_loss_is_refused(tmp_path, loss):
    def fit(amount, cut):
        model = torchfit.Model(nn.Linear(4, 3), device="cpu")
        model.compile(loss=loss(amount))
        model.fit(X, Y, 8, verbose=0, callbacks=[BackupAndRestore(tmp_path, 1), cut])
        return len(cut.seen)

    with pytest.raises(Crash):
        fit(0.1, after_step(3))
    with pytest.raises(ValueError, match="is of another run:\n  loss"):
        fit(0.2, after_step())
    assert fit(0.1, after_step()) == BATCHES - 2


def test_a_backup_that_is_past_the_last_epoch_is_refused(tmp_path):
    crash(Script(), tmp_path)
    with pytest.raises(ValueError, match="reached epoch 2, but epochs=1"):
        Script(epochs=1).run(tmp_path)
    assert Script(epochs=2).run(tmp_path) == Script(epochs=2).unbroken(tmp_path)


def test_a_backup_without_any_training_binds_nobody(tmp_path):
    crash(Script(), tmp_path, step=1)
    assert Script(width=7).run(tmp_path) == Script(width=7).unbroken(tmp_path)


def test_a_damaged_backup_is_an_error_and_changes_nothing(tmp_path):
    crash(Script(), tmp_path)
    os.truncate(tmp_path / LATEST, 1000)
    model = Script().model()
    before = model.module[0].weight.clone()
    with pytest.raises(ValueError, match="truncated"):
        model.fit(X, Y, 8, verbose=0, callbacks=[BackupAndRestore(tmp_path / "backup")])
    assert model.module[0].weight.equal(before)
    assert (tmp_path / LATEST).stat().st_size == 1000


def test_double_checkpoint_falls_back_on_the_backup_before(tmp_path):
    backup, resumed = BackupAndRestore(tmp_path / "backup", 1, double_checkpoint=True), after_step()
    crash(Script(), tmp_path, backup=backup)
    os.truncate(tmp_path / LATEST, 1000)
    with pytest.warns(UserWarning, match="the backup before it"):
        assert Script().run(tmp_path, resumed, backup=backup) == Script().unbroken(tmp_path)
    assert len(resumed.seen) == 3 * BATCHES - 6


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    def start_another():
        with pytest.raises(RuntimeError, match="Another live run"):
            Script().run(tmp_path)
        assert (tmp_path / LATEST).exists()

    cut = after_step(2, start_another)
    Script().run(tmp_path, cut)
    assert len(cut.seen) == 3 * BATCHES


@pytest.mark.parametrize("kind", [BackupAndRestore, lambda path: ModelCheckpoint(path / "a.pt", "loss")])
def test_a_path_that_cannot_be_written_is_an_error_before_training(tmp_path, kind):
    (tmp_path / "file").touch()
    cut = after_step()
    with pytest.raises(OSError, match="file"):
        Script().run(tmp_path, cut, backup=kind(tmp_path / "file"))
    assert not cut.seen


def test_a_state_that_cannot_be_saved_is_an_error_before_training(tmp_path):
    class Unsavable(Cut):
        def state_dict(self):
            return {"handle": object()}

        def load_state_dict(self, state): ...

    cut = Unsavable()
    with pytest.raises(TypeError, match="handle"):
        Script().run(tmp_path, cut)
    assert not cut.seen


def test_a_worse_epoch_after_a_restart_keeps_the_best_file(tmp_path):
    class Scores(Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["loss"] = [0.1, 0.5][epoch]

    def fit(cut):
        best = ModelCheckpoint(tmp_path / "best.pt", "loss", save_best_only=True)
        watchers = [BackupAndRestore(tmp_path), Scores(), best, cut]
        return Script().model().fit(X, Y, 8, epochs=2, verbose=0, callbacks=watchers)

    with pytest.raises(Crash):
        fit(after_step(BATCHES + 1))
    best = (tmp_path / "best.pt").read_bytes()
    assert fit(after_step()).history["loss"] == [0.1, 0.5]
    assert (tmp_path / "best.pt").read_bytes() == best


@pytest.mark.parametrize("save_freq", ["epoch", 1])
@pytest.mark.parametrize("terminate", [False, True])
def test_a_nan_gradient_on_an_epochs_last_step_reaches_no_file(tmp_path, save_freq, terminate):
    model = Script().model()
    weight = model.module[0].weight
    watchers = [
        BackupAndRestore(tmp_path / "backup", save_freq),
        ModelCheckpoint(tmp_path / "last.pt", save_weights_only=True, save_freq=save_freq),
        after_step(2 * BATCHES - 1, lambda: weight.register_hook(lambda gradient: gradient * torch.nan)),
    ]
    if terminate:
        model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=[*watchers, TerminateOnNaN()])
    else:
        with pytest.raises(NonFiniteError):
            model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=watchers)
    assert torch.load(tmp_path / "last.pt")["0.weight"].isfinite().all()
    assert torch.load(tmp_path / LATEST)["run"]["weights"]["0.weight"].isfinite().all()


def test_resuming_says_that_persistent_workers_are_not_restored(tmp_path):
    def loader():
        return DataLoader(Augmented(), 8, num_workers=1, persistent_workers=True)

    crash(Script("loader"), tmp_path, x=loader())
    with pytest.warns(UserWarning, match="persistent"):
        Script("loader").run(tmp_path, x=loader())


def test_resuming_says_that_an_iterator_is_not_restored(tmp_path):
    def endless():
        while True:
            yield from Batches()

    script = Script("batches", steps_per_epoch=5)
    crash(script, tmp_path, x=endless())
    with pytest.warns(UserWarning, match="iterator"):
        script.run(tmp_path, x=endless())


def test_layers_that_a_callback_froze_stay_frozen(tmp_path):
    class Freeze(Cut):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.module[:2].requires_grad_(False)

    with pytest.raises(Crash):
        Script().run(tmp_path, Freeze(2 * BATCHES + 2, ["train"]))
    assert Script().run(tmp_path, Freeze()) == Script().unbroken(tmp_path, Freeze())


@pytest.mark.parametrize("save_freq", ["epoch", 1])
def test_a_layer_that_a_callback_set_to_eval_stays_so(tmp_path, save_freq):
    class StopDropping(Cut):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                self.model.module[2].eval()

    script = Script(save_freq=save_freq)
    with pytest.raises(Crash):
        script.run(tmp_path, StopDropping(BATCHES + 3, ["train"]))
    assert script.run(tmp_path, StopDropping()) == script.unbroken(tmp_path, StopDropping())


def test_resuming_says_that_a_validation_iterator_is_not_restored(tmp_path):
    crash(Script(), tmp_path, validation_data=iter(Batches()), validation_steps=1)
    with pytest.warns(UserWarning, match="validation_data"):
        Script().run(tmp_path, validation_data=iter(Batches()), validation_steps=1)


def test_a_fit_inside_an_except_block_deletes_its_backup(tmp_path):
    try:
        raise Crash
    except Crash:
        Script().run(tmp_path)
    assert os.listdir(tmp_path / "backup") == []


def test_a_lazy_module_and_a_loss_with_parameters(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, prediction, target):
            return nn.functional.cross_entropy(prediction * self.scale, target)

    def fit(folder, cut):
        torchfit.set_random_seed(0)
        model, loss = torchfit.Model(nn.LazyLinear(3), device="cpu"), Scaled()
        model.compile(loss=loss, gradient_accumulation_steps=2)
        history = model.fit(X, Y, 8, epochs=2, verbose=0, callbacks=[BackupAndRestore(folder, 1), cut])
        return history.history, loss.scale.item(), model.module.weight.tolist()

    with pytest.raises(Crash):
        fit(tmp_path / "a", after_step(4))
    assert fit(tmp_path / "a", after_step()) == fit(tmp_path / "b", after_step())


class Tempered(nn.Linear):
    def __init__(self, heat=1.0, activation=torch.tanh, run_name=""):
        super().__init__(4, 3)
        self.temperature, self.activation, self.run_name = heat, activation, run_name
        self.created, self.calls = time.time(), len(run_name)

    def forward(self, x):
        self.calls += 1
        return super().forward(self.activation(x)) / self.temperature


def steps_trained(module, folder, cut):
    model = torchfit.Model(module, device="cpu")
    model.compile(loss="sparse_categorical_crossentropy")
    model.fit(X, Y, 8, verbose=0, callbacks=[BackupAndRestore(folder, 1), cut])
    return len(cut.seen)


def with_frozen_bias():
    module = Tempered()
    module.bias.requires_grad_(False)
    return module


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (partial(Tempered, heat=2.0), "temperature was 1.0, and is now 2.0"),
        (partial(Tempered, activation=torch.relu), "activation was tanh, and is now relu"),
        (with_frozen_bias, "bias.requires_grad was True, and is now False"),
    ],
)
def test_a_backup_of_a_module_with_other_settings_is_refused(tmp_path, make, named):
    with pytest.raises(Crash):
        steps_trained(Tempered(), tmp_path, after_step(3))
    with pytest.raises(ValueError, match=f"is of another run:\n  module setting {named}"):
        steps_trained(make(), tmp_path, after_step())
    # A name, a time and a counter are no settings.
    assert steps_trained(Tempered(run_name="second"), tmp_path, after_step()) == BATCHES - 2


@pytest.mark.parametrize("same_model", [False, True])
@pytest.mark.parametrize("save_freq", ["epoch", 1])
@pytest.mark.parametrize("step", [BATCHES + 2, 2 * BATCHES + 2])
def test_a_run_whose_callback_changes_settings_resumes(tmp_path, same_model, save_freq, step):
    class Change(Cut):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.module[2].p = 0.6
                self.model.module[0].requires_grad_(False)

    def fit(model, cut):
        watchers = [BackupAndRestore(tmp_path, save_freq), cut]
        return model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=watchers).history

    torchfit.set_random_seed(0)
    expected = fit(Script().model(), Change())
    torchfit.set_random_seed(0)
    model = Script().model()
    with pytest.raises(Crash):
        fit(model, Change(step, ["train"]))
    assert fit(model if same_model else Script().model(), Change()) == expected


def test_load_weights_reads_a_backup(tmp_path):
    crash(Script(save_freq="epoch"), tmp_path)
    model = Script().model()
    model.load_weights(tmp_path / LATEST)
    expected = Script(epochs=1).unbroken(tmp_path)["weights"]
    assert {key: one.numpy().tobytes() for key, one in model.module.state_dict().items()} == expected
