import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.callbacks.trackers import Raise, assert_logged, compiled, plain_loop, train, wandb_run
from torchfit.callbacks import BackupAndRestore, LambdaCallback, WandB

wandb = pytest.importorskip("wandb")
# Describing the machine takes longer than all else here.
QUICK = {"x_disable_stats": True, "x_disable_machine_info": True, "x_disable_meta": True, "console": "off"}


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    with mock.patch.dict(os.environ, folders):
        yield
        wandb.teardown()


def stored():
    wandb.teardown()  # which waits until the files are written
    return wandb_run(".")


def test_a_resumed_run_has_the_settings_and_each_value_of_the_plain_loop_once():
    def run(*others):
        tracker = WandB("cats", config={"width": 8}, update_freq=2, settings=QUICK)
        train(compiled(), tracker, BackupAndRestore("backup", 5), *others)
        assert wandb.run is None
        return tracker.run_id

    with pytest.raises(InterruptedError):
        run(Raise(15))
    run_id, found = run(), stored()
    assert (found["ids"], found["exits"]) == ({run_id}, [1, 0])
    assert {"optimizer": "SGD", "learning_rate": 0.1, "width": 8}.items() <= found["config"].items()
    assert_logged(found["values"], plain_loop(2))


def test_the_users_run_stays_open_and_keeps_its_own_steps():
    with wandb.init(config={"optimizer": "mine"}, settings=QUICK) as own:
        own.log({"before": 1}, step=1000)
        with pytest.raises(InterruptedError):
            train(compiled(), WandB(update_freq=4), BackupAndRestore("backup"), Raise(10))
        train(compiled(), WandB(update_freq=4), BackupAndRestore("backup"))
        assert wandb.run is own
    found = stored()
    assert (found["config"]["optimizer"], found["config"]["optimizer_2"]) == ("mine", "SGD")
    assert_logged(found["values"], plain_loop(4))


@pytest.mark.slow
def test_training_outlives_the_run():
    ending = LambdaCallback(on_epoch_end=lambda *_: wandb.finish())
    with pytest.warns(UserWarning, match="WandB failed") as caught:
        assert train(compiled(), ending, WandB(update_freq=1, settings=QUICK)).epoch == [0, 1, 2]
    assert sum("WandB" in str(one.message) for one in caught) == 1


@pytest.mark.slow
def test_a_thread_does_not_offer_its_run_to_the_others():
    seen = []
    looking = LambdaCallback(on_epoch_end=lambda *_: seen.append(wandb.run))
    with ThreadPoolExecutor() as pool:
        pool.submit(train, compiled(), WandB(settings=QUICK), looking, epochs=1).result()
    assert (seen, stored()["exits"]) == ([None], [0])


def test_a_disabled_run_is_no_failure():
    train(compiled(), WandB(mode="disabled", update_freq=1), BackupAndRestore("backup"), epochs=1)
