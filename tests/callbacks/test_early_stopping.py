import math

import numpy as np
import pytest
import torch

import torchfit
from tests.callbacks.support import Crash, CrashError, Script, X, Y, build, fit, weight
from torchfit.callbacks import BackupAndRestore, EarlyStopping, LambdaCallback, TerminateOnNaN
from torchfit.callbacks._monitor import direction_of
from torchfit.errors import NonFiniteError


@pytest.mark.parametrize(("patience", "stopped"), [(0, 3), (1, 3), (2, 4), (3, 5)])
def test_patience(patience, stopped):
    stopper = EarlyStopping(patience=patience)
    history = fit(build(), Script(val_loss=[10, 9, 8, 9, 8.9, 8.8, 8.7, 8.6, 8.5]), stopper, epochs=9)
    assert (stopper.stopped_epoch, history.epoch[-1], stopper.best_epoch) == (stopped, stopped, 2)


@pytest.mark.parametrize(
    ("losses", "arguments", "epochs_run"),
    [
        ([0.2, 0.15, 0.1, 0.11, 0.12, 0.01], {"patience": 2}, 5),
        ([0.9, 0.8, 0.7, 0.71, 0.72, 0.73], {"patience": 5, "baseline": 0.5}, 5),
        ([0.3, 0.2, 0.1, 0.4], {"patience": 9}, 4),
        ([math.nan, 0.5, 0.4, math.nan, math.nan, 0.1], {"patience": 2}, 5),
        ([0.0, 0.0, 0.5, 0.6, 0.1], {"start_from_epoch": 2}, 4),
        ([3.0, 2.0, 1.0, 0.5, 0.0], {"min_delta": 0.5}, 4),
    ],
)
def test_restores_the_third_epoch(losses, arguments, epochs_run):
    model, stopper = build(), EarlyStopping(restore_best_weights=True, **arguments)
    history = fit(model, Script(val_loss=losses), stopper, epochs=len(losses))
    assert len(history.epoch) == epochs_run
    assert weight(model) == pytest.approx(0.8**3)


def test_auc_is_maximised():
    model = torchfit.Model(torch.nn.Linear(1, 1))
    model.compile(loss="binary_crossentropy", metrics=["auc"])
    data, stopper = (X, torch.tensor([0.0, 1, 0, 1, 0, 1])), EarlyStopping("val_auc")
    callbacks = [Script(val_auc=[0.5, 0.6, 0.7]), stopper]
    model.fit(*data, validation_data=data, epochs=3, callbacks=callbacks, verbose=0)
    assert (stopper.best, stopper.best_epoch, stopper.stopped_epoch) == (0.7, 2, 0)


def test_patience_counts_validations_and_each_fit_starts_afresh():
    stopper = EarlyStopping(patience=2)
    script = Script(val_loss=[None, 1, None, 2, None, 3, None, 4])
    for _ in range(2):
        assert fit(build(), script, stopper, epochs=8, validation_freq=2).epoch[-1] == 5


def strange(prediction, target):
    return (prediction - target).abs()


@pytest.mark.parametrize(
    ("monitor", "arguments", "message"),
    [
        ("val_los", {}, "Did you mean 'val_loss'.*strange"),
        ("val_loss", {"validation_data": None}, "validation_data"),
        ("val_strange", {}, "mode='max'"),
    ],
)
def test_a_bad_monitor_is_refused_before_the_first_update(monitor, arguments, message):
    model = build([strange])
    with pytest.raises(ValueError, match=message):
        fit(model, EarlyStopping(monitor), **arguments)
    assert weight(model) == 1


def test_a_key_from_an_earlier_callback_may_skip_epochs():
    stopper = EarlyStopping("score", mode="max")
    assert fit(build(), Script(score=[1, None, 2, None, 2, 3]), stopper, epochs=6).epoch[-1] == 4


def test_a_key_that_no_callback_logs_is_refused_at_the_first_validation():
    model = build()
    with pytest.raises(ValueError, match="'val_score'"):
        fit(model, Script(), EarlyStopping("val_score", mode="max"), epochs=5, validation_freq=2)
    assert weight(model) == pytest.approx(0.8**2)


def test_a_vector_cannot_be_monitored():
    with pytest.raises(ValueError, match="one number"):
        fit(build(), Script(val_loss=[np.ones(3)]), EarlyStopping())


@pytest.mark.parametrize("arguments", [{"mode": "maximum"}, {"patience": -1}, {"monitor": ["loss"]}])
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        EarlyStopping(**arguments)


def test_resuming_keeps_the_count_and_the_best_weights(tmp_path):
    def callbacks():
        stopper = EarlyStopping(patience=3, restore_best_weights=True)
        return Script(val_loss=[2, 1, 3, 3, 3, 3, 3]), stopper, BackupAndRestore(tmp_path)

    with pytest.raises(CrashError):
        fit(build(), *callbacks(), Crash(3), epochs=7)
    model = build()
    assert fit(model, *callbacks(), epochs=7).epoch == [0, 1, 2, 3, 4]
    assert weight(model) == pytest.approx(0.8**2)


def test_a_run_that_had_stopped_does_not_resume_training(tmp_path):
    for _ in range(2):
        model, backup = build(), BackupAndRestore(tmp_path, delete_checkpoint=False)
        assert fit(model, Script(val_loss=[1, 2, 0, 0]), EarlyStopping(), backup, epochs=4).epoch == [0, 1]
        assert weight(model) == pytest.approx(0.8**2)


def test_terminate_on_nan(capsys):
    def run(callback):
        model = build()
        poison = LambdaCallback(on_epoch_end=lambda epoch, logs: model.module.weight.data.fill_(1e30))
        return model.fit(X, Y, epochs=9, callbacks=[callback, poison], verbose=0)

    assert run(TerminateOnNaN()).epoch == [0]
    assert capsys.readouterr().out == ""
    with pytest.raises(NonFiniteError):
        run(TerminateOnNaN(raise_error=True))


@pytest.mark.parametrize(("key", "direction"), [("val_map", "max"), ("mar_100", "max"), ("val_mape", None)])
def test_the_scores_of_a_detector_should_rise(key, direction):
    assert direction_of(key, {}) == direction
