import os
import pickle
import random
import shutil
from unittest import mock

import pytest

from tests.callbacks.support import Script
from tests.callbacks.trackers import (
    Raise,
    X,
    Y,
    assert_logged,
    compiled,
    mlflow_runs,
    mlflow_values,
    plain_loop,
    train,
)
from torchfit.callbacks import BackupAndRestore, MLflow, OptunaPruning, TerminateOnNaN

mlflow = pytest.importorskip("mlflow")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Plain files, since a new database takes seconds to set up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    with mock.patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
        mlflow.set_tracking_uri(tmp_path / "store")
        yield tmp_path / "store"
        assert mlflow.active_run() is None
        mlflow.set_tracking_uri(None)


@pytest.mark.parametrize("uri", [None, pytest.param("sqlite:///runs.db", marks=pytest.mark.slow)])
def test_a_run_has_the_settings_and_the_values_of_the_plain_loop(uri):
    tracker = MLflow("cats", "first", tracking_uri=uri, params={"width": 8}, tags={"fold": 1}, update_freq=4)
    train(compiled(metrics=["mae"]), Script(**{"recall@5": [1, 2, 3], "note": "abc"}), tracker)
    (run,) = mlflow_runs()
    assert (run.info.run_id, run.info.run_name, run.info.status) == (tracker.run_id, "first", "FINISHED")
    assert (mlflow.get_experiment(run.info.experiment_id).name, run.data.tags["fold"]) == ("cats", "1")
    expected = {"optimizer": "SGD", "learning_rate": "0.1", "loss": "mse", "metrics": "mae", "width": "8"}
    expected |= {"lr_schedule": "halving", "global_clipnorm": "0.5", "batch_size": "4", "epochs": "3"}
    assert expected.items() <= run.data.params.items()
    assert_logged(mlflow_values(run), plain_loop(4) | {"recall_5": [(0, 1), (1, 2), (2, 3)]})
    assert pickle.loads(pickle.dumps(tracker)).run_id == tracker.run_id


def test_the_users_random_numbers_stay_as_they_are():
    state = random.getstate()
    train(compiled(), MLflow(), epochs=1)
    assert random.getstate() == state


def test_the_users_run_stays_open_and_takes_several_fits():
    with mlflow.start_run() as own:
        mlflow.log_param("optimizer", "mine")
        train(compiled(), MLflow(), epochs=1)
        with pytest.raises(InterruptedError):
            train(compiled(learning_rate=0.2), MLflow(), Raise(2), epochs=1)
        (run,) = mlflow_runs()
        assert (mlflow.active_run(), run.info.status) == (own, "RUNNING")
    names = "optimizer", "optimizer_2", "learning_rate", "learning_rate_2", "optimizer_3"
    assert [*map(run.data.params.get, names)] == ["mine", "SGD", "0.1", "0.2", None]


@pytest.mark.parametrize(("error", "status"), [(KeyError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_the_status_tells_how_fit_ended(error, status):
    with pytest.raises(error):
        train(compiled(), MLflow(), Raise(2, error))
    assert [run.info.status for run in mlflow_runs()] == [status]


def test_a_diverged_run_has_failed_though_fit_returns():
    train(compiled(learning_rate=1e30, global_clipnorm=None), TerminateOnNaN(), MLflow())
    assert [run.info.status for run in mlflow_runs()] == ["FAILED"]


@pytest.mark.parametrize(
    ("save_freq", "broken_at", "order"), [("epoch", 5, 1), ("epoch", 11, -1), (5, 15, 1)]
)
def test_a_resumed_run_has_each_step_once(save_freq, broken_at, order):
    def callbacks():
        return [BackupAndRestore("backup", save_freq), MLflow(update_freq=2)][::order]

    with pytest.raises(InterruptedError):
        train(compiled(), *callbacks(), Raise(broken_at))
    train(compiled(), *callbacks())
    (run,) = mlflow_runs()
    assert run.info.status == "FINISHED"
    assert_logged(mlflow_values(run), plain_loop(2))


def test_an_earlier_fit_in_the_users_run_hides_no_step_of_a_resumed_one():
    with mlflow.start_run():
        train(compiled(), MLflow(), epochs=2)
        with pytest.raises(InterruptedError):
            train(compiled(), MLflow(), BackupAndRestore("backup"), Raise(2))
        train(compiled(), MLflow(), BackupAndRestore("backup"))
    assert [step for step, _ in mlflow_values(*mlflow_runs())["loss"]] == [0, 1, 0, 1, 2]


def test_a_deleted_run_does_not_keep_a_backup_from_resuming():
    with pytest.raises(InterruptedError):
        train(compiled(), tracker := MLflow(), BackupAndRestore("backup"), Raise(8))
    mlflow.delete_run(tracker.run_id)
    with pytest.warns(UserWarning, match="starts another"):
        train(compiled(), MLflow(), BackupAndRestore("backup"))
    assert [step for step, _ in mlflow_values(*mlflow_runs())["loss"]] == [1, 2]


def test_one_callback_goes_on_with_initial_epoch_and_evaluate_and_else_starts_afresh():
    model, tracker = compiled(lr_schedule=None), MLflow(update_freq=6)
    train(model, tracker, epochs=1)
    train(model, tracker, initial_epoch=1, epochs=2)
    loss = model.evaluate(X, Y, callbacks=[tracker], verbose=0)
    train(model, tracker, epochs=1)
    first, second = map(mlflow_values, mlflow_runs())
    assert [[step for step, _ in run["step/loss"]] for run in (first, second)] == [[6, 12], [6]]
    assert first["test_loss"] == [(12, loss)]
    assert {run.info.status for run in mlflow_runs()} == {"FINISHED"}


def test_training_outlives_the_store(store):
    class Vanish(Raise):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                shutil.rmtree(store)

    with pytest.warns(UserWarning, match="MLflow failed") as caught:
        assert train(compiled(), MLflow(update_freq=1), Vanish(0)).epoch == [0, 1, 2]
    assert len(caught) == 1


def test_a_store_that_cannot_open_is_an_error_before_training():
    with pytest.raises(Exception, match="nowhere"):
        train(compiled(), MLflow(tracking_uri="nowhere://"), Raise(1))


@pytest.mark.parametrize("opened", ["never", "around the study", "in each trial"])
def test_a_search_has_one_run_for_each_trial(opened):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        if opened == "in each trial":
            mlflow.start_run(run_name=f"trial-{trial.number}")
        try:
            model = compiled(learning_rate=trial.suggest_float("rate", 0, 1))
            return train(model, OptunaPruning(trial), MLflow(), epochs=2).history["val_loss"][-1]
        finally:
            if opened == "in each trial":
                mlflow.end_run()

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    study.enqueue_trial({"rate": 0.1})
    study.enqueue_trial({"rate": 0.0})
    parent = mlflow.start_run().info.run_id if opened == "around the study" else None
    study.optimize(objective, n_trials=2)
    mlflow.end_run()
    runs = [run for run in mlflow_runs() if run.info.run_id != parent]
    assert [(run.info.run_name, run.data.params["trial_rate"]) for run in runs] == [
        ("trial-0", "0.1"),
        ("trial-1", "0.0"),
    ]
    assert [run.info.status for run in runs] == ["FINISHED", "FINISHED" if "each" in opened else "KILLED"]
    assert {run.data.tags.get("mlflow.parentRunId") for run in runs} == {parent}
    for run, trial in zip(runs, study.trials, strict=True):
        assert mlflow_values(run)["val_loss"] == list(trial.intermediate_values.items())
