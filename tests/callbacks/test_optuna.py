import pytest

import torchfit
from tests.callbacks.support import Crash, CrashError, Script, X, Y, build, fit, weight
from torchfit.callbacks import BackupAndRestore, EarlyStopping, LambdaCallback, OptunaPruning

optuna = pytest.importorskip("optuna")


def study_up_to(upper):
    return optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=upper))


def test_each_validation_is_reported():
    study = study_up_to(1)
    fit(build(), OptunaPruning(study.ask()), epochs=4, validation_freq=2)
    assert study.trials[0].intermediate_values == pytest.approx({1: 0.8**4, 3: 0.8**8})


def test_a_pruned_fit_ends_as_after_an_early_stop(tmp_path):
    study, model, ended = study_up_to(5), build(), []

    def objective(trial):
        later = EarlyStopping(patience=9, restore_best_weights=True), BackupAndRestore(tmp_path)
        ending = LambdaCallback(on_train_end=ended.append)
        fit(model, Script(val_loss=[1, 2, 9, 1]), OptunaPruning(trial), *later, ending, epochs=4)

    study.optimize(objective, n_trials=1)
    assert (study.trials[0].state.name, model.history.epoch) == ("PRUNED", [0, 1, 2])
    assert (weight(model), len(ended), list(tmp_path.glob("*.pt"))) == (pytest.approx(0.8), 1, [])


def test_an_error_is_not_hidden_by_pruning():
    with pytest.raises(CrashError):
        fit(build(), OptunaPruning(study_up_to(0).ask()), Crash(0))


@pytest.mark.filterwarnings("error")
def test_a_resumed_trial_repeats_an_epoch_quietly(tmp_path):
    study = study_up_to(1)
    trial = study.ask()
    with pytest.raises(CrashError):
        fit(build(), OptunaPruning(trial), BackupAndRestore(tmp_path), Crash(1), epochs=3)
    fit(build(), OptunaPruning(trial), BackupAndRestore(tmp_path), epochs=3)
    assert list(study.trials[0].intermediate_values) == [0, 1, 2]


def test_the_folds_report_to_the_study_itself():
    study = study_up_to(1)
    torchfit.cross_validate(build, X, Y, 2, epochs=2, callbacks=[OptunaPruning(study.ask(), "loss")])
    assert study.trials[0].intermediate_values == pytest.approx({0: 1, 1: 0.8**2})


def test_the_best_trial_can_be_trained_again():
    study = study_up_to(1)
    study.tell(study.ask(), 0)
    for trial in (study.best_trial, optuna.trial.FixedTrial({})):
        assert fit(build(), OptunaPruning(trial), epochs=2).epoch == [0, 1]


@pytest.mark.parametrize(
    ("direction", "monitor", "message"),
    [("minimize", "val_los", "Did you mean 'val_loss'"), ("maximize", "val_loss", "direction='minimize'")],
)
def test_a_wrong_monitor_is_an_error_before_the_first_update(direction, monitor, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        fit(model, OptunaPruning(optuna.create_study(direction=direction).ask(), monitor))
    assert weight(model) == 1


def test_bad_trials():
    with pytest.raises(TypeError, match="`trial` must be"):
        OptunaPruning("val_loss")
    with pytest.raises(TypeError, match="`trial` is None"):
        fit(build(), OptunaPruning(None))
    with pytest.raises(ValueError, match="several objectives"):
        OptunaPruning(optuna.create_study(directions=["minimize"] * 2).ask())
