"""Each fit starts from fresh callbacks, and what the user gave them hears from every fit."""

import io
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import torchfit
from torchfit.callbacks import Callback, EarlyStopping, LambdaCallback
from torchfit.model_selection._callbacks import fresh_copies
from torchfit.sklearn import Classifier

X, Y = np.random.default_rng(0).normal(size=(24, 2)), np.arange(24) % 2


def build():
    model = torchfit.Model(nn.Linear(2, 2), "cpu")
    model.compile(loss="sparse_categorical_crossentropy")
    return model


class Counter(Callback):
    """Tells the user's list how many epochs it has seen."""

    def __init__(self, heard):
        self.audience, self.epochs = heard, []

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(epoch)
        self.audience.append(len(self.epochs))


def by_folds(callbacks):
    torchfit.cross_validate(build, X, Y, cv=2, epochs=2, callbacks=callbacks)


def by_two_fits(callbacks):
    Classifier(build, epochs=2, callbacks=callbacks).fit(X, Y).fit(X, Y)


def by_a_cloned_pipeline(callbacks):
    pipeline = make_pipeline(StandardScaler(), Classifier(build, epochs=2, callbacks=callbacks))
    cross_val_score(pipeline, X, Y, cv=2, error_score="raise")


def by_a_grid(callbacks):
    GridSearchCV(Classifier(build, epochs=2), {"callbacks": [callbacks]}, cv=2, refit=False).fit(X, Y)


@pytest.mark.parametrize("fit_twice", [by_folds, by_two_fits, by_a_cloned_pipeline, by_a_grid])
def test_a_list_a_file_and_a_method_hear_from_fresh_callbacks(fit_twice, tmp_path):
    class Writer(Callback):
        def __init__(self):
            self.file = open(tmp_path / "log", "w")  # noqa: SIM115

        def on_epoch_end(self, epoch, logs=None):
            self.file.write(str(epoch))

    heard, by_epoch, writer = [], {}, Writer()
    counter = Counter(heard)
    fit_twice([counter, writer, LambdaCallback(on_epoch_end=by_epoch.__setitem__)])
    writer.file.close()
    assert (heard, counter.epochs, list(by_epoch)) == ([1, 2, 1, 2], [], [0, 1])
    assert (tmp_path / "log").read_text() == "0101"


def test_an_optuna_trial_hears_and_prunes():
    optuna = pytest.importorskip("optuna")

    class Pruning(Callback):
        def __init__(self, trial):
            self.trial = trial

        def on_epoch_end(self, epoch, logs=None):
            self.trial.report(epoch + 0.5, epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def objective(trial):
        by_folds([Pruning(trial)])

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
    study.optimize(objective, n_trials=1)
    assert study.trials[0].intermediate_values == {0: 0.5, 1: 1.5}
    assert study.trials[0].state.name == "PRUNED"


def test_parts_of_arguments_and_outer_variables_are_shared():
    outer, settings = [], {"run": SimpleNamespace(log=io.StringIO())}

    class Keeper(Callback):
        def __init__(self, settings):
            self.log, self.outer, self.meter = settings["run"].log, outer, SimpleNamespace(total=0)

    [twin] = fresh_copies(keeper := Keeper(settings=settings))
    assert twin.log is settings["run"].log
    assert twin.outer is outer
    assert twin.meter is not keeper.meter


def test_callbacks_and_modules_that_a_callback_is_given_are_fresh_too():
    class Wrapper(Callback):
        def __init__(self, inner, probe):
            self.inner, self.probe = inner, probe

    heard, stopping, probe = [], EarlyStopping(), nn.Linear(1, 1)
    counter = Counter(heard)
    own_stopping, twin = fresh_copies([stopping, Wrapper([stopping, counter], probe)])
    assert twin.inner[0] is own_stopping is not stopping
    assert twin.inner[1].audience is heard
    assert twin.inner[1].epochs is not counter.epochs
    assert twin.probe is not probe
    assert torch.equal(twin.probe.weight, probe.weight)


def test_a_list_that_collects_callbacks_keeps_hearing():
    class Spy(Callback):
        def __init__(self, seen):
            self.seen = seen

        def on_train_begin(self, logs=None):
            self.seen.append(self)

    by_two_fits([Spy(seen := [])])
    assert len(set(seen)) == 2


class Forgetful(Callback):
    def __init__(self, lock):
        self.was_locked = lock.locked()


def test_an_argument_that_a_callback_drops_is_not_pickled():
    assert pickle.loads(pickle.dumps(Forgetful(threading.Lock()))).was_locked is False


def test_a_schedule_and_a_generator_start_anew():
    class Halving:
        rate = 1.0

        def __call__(self, epoch):
            self.rate /= 2
            return self.rate

    class Drawing(Callback):
        def __init__(self, generator):
            self.generator = generator

        def on_epoch_end(self, epoch, logs=None):
            logs["drawn"] = self.generator.random()

    callbacks = [torchfit.callbacks.LearningRateScheduler(Halving()), Drawing(np.random.default_rng(0))]
    for history in torchfit.cross_validate(build, X, Y, cv=2, epochs=2, callbacks=callbacks).histories:
        assert history.history["learning_rate"] == [0.5, 0.25]
        assert history.history["drawn"] == np.random.default_rng(0).random(2).tolist()
