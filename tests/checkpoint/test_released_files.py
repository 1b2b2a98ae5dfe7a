"""Files and backups that release 0.1.0 (commit cc4252d) wrote, by running `released.py` beside this file.

Never write them again with a later one. The runs that they are compared with happen on this machine, so
values agree to float rounding.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import torchfit
from tests.checkpoint import released
from tests.checkpoint.released import BACKUPS, FRAME, CrashAfter, Y, backed_up_run, train
from tests.checkpoint.support import SAFETENSORS

FILES = Path(__file__).parents[1] / "fixtures" / "cc4252d"


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["weights.pt", SAFETENSORS])
def test_weights(name):
    model = torchfit.Model(released.tied(), device="cpu")
    model.set_weights([0 * one for one in model.get_weights()])
    model.load_weights(FILES / name)
    torch.testing.assert_close(model.module.state_dict(), released.tied().state_dict(), rtol=0, atol=0)


def test_a_model_file_has_its_history_and_its_columns():
    loaded = released.averaged()
    loaded.load(FILES / "averaged.pt")
    expected = train(released.averaged(), 2, FRAME, validation_data=(FRAME, Y))
    assert loaded.history.epoch == [0, 1]
    assert_close(loaded.history.history, expected.history)
    with pytest.raises(ValueError, match="columns"):
        loaded.predict(FRAME.rename(columns={"age": "height"}), verbose=0)


def test_a_model_file_trains_on_with_its_optimizer_scheduler_and_average():
    loaded, unbroken = released.averaged(), released.averaged()
    loaded.load(FILES / "averaged.pt")
    train(loaded, 3, FRAME, initial_epoch=2)
    train(unbroken, 3, FRAME)
    assert_close(loaded.module.state_dict(), unbroken.module.state_dict())


def test_a_model_file_trains_on_with_what_a_subclass_holds():
    loaded, unbroken = released.WithCritic(), released.WithCritic()
    loaded.load(FILES / "with-critic.pt")
    train(loaded, 3, initial_epoch=2)
    train(unbroken, 3)
    assert_close(loaded.module.state_dict(), unbroken.module.state_dict())
    assert_close(loaded.critic.state_dict(), unbroken.critic.state_dict())


def left_behind(model):
    log = pd.read_csv("log.csv").to_dict("list")
    return [model.module.state_dict(), model.history.history, log, torch.load("best.pt")]


@pytest.mark.parametrize("name", BACKUPS)
def test_a_backup_ends_as_an_unbroken_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FILES / name, tmp_path / "resumed"))
    counter = CrashAfter(None)
    resumed = left_behind(backed_up_run(name, counter, seed=1))
    assert counter.seen == 16 - BACKUPS[name][-1]
    monkeypatch.chdir(tmp_path)
    assert_close(resumed, left_behind(backed_up_run(name, CrashAfter(None), new_schedule=True)))


def test_a_backup_with_short_epochs_goes_on_with_whole_ones(tmp_path, monkeypatch):
    class Rates(torchfit.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            rates.append(self.model.optimizer.learning_rate)

    rates = []
    monkeypatch.chdir(shutil.copytree(FILES / "short-epochs", tmp_path / "resumed"))
    assert released.run_by_steps(Rates()).epoch == [0, 1, 2, 3]
    # It had made 3, 1 and 1 updates. The curve now spans 12, and 2 + 3 are left.
    assert rates == pytest.approx([0.05 * (1 - update / 12) for update in range(5, 10)])
