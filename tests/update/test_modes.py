"""Optimizers with `train()` and `eval()`, against the plain loop that their package describes."""

import copy

import pytest
import torch
from torch.nn import functional as F

import torchfit
from tests.callbacks.support import Crash, CrashError
from tests.update.helpers import assert_same, mlp, plain_loop
from torchfit.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    SwapEMAWeights,
)

schedulefree = pytest.importorskip("schedulefree")

X, Y = torch.randn(20, 5, generator=torch.Generator().manual_seed(0)).split([4, 1], dim=1)
BATCHES = [(x.contiguous(), y.contiguous()) for x, y in zip(X.split(5), Y.split(5), strict=True)]


def adamw(parameters):
    return schedulefree.AdamWScheduleFree(parameters, 0.05)


def build(optimizer=adamw, seed=0, **settings):
    model = torchfit.Model(mlp(seed), device="cpu")
    model.compile(optimizer=optimizer, loss=F.mse_loss, **settings)
    return model


def fit(model, *callbacks, epochs=2, **arguments):
    arguments |= {"validation_data": (X, Y), "callbacks": list(callbacks)}
    return model.fit(X, Y, 5, epochs, verbose=0, shuffle=False, **arguments)


def by_hand(passes, make=adamw):
    """The module in eval mode after each pass over some batches."""
    module, after = mlp(), []
    optimizer = make(module.parameters())
    for batches in passes:
        optimizer.train()
        plain_loop(module, optimizer, batches)
        optimizer.eval()
        after.append(copy.deepcopy(module))
    return after


def loss_of(module):
    return F.mse_loss(module(X), Y).item()


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_validation_files_and_the_result_have_the_weights_of_eval_mode(tmp_path, name):
    def make(parameters):
        return getattr(schedulefree, name)(parameters, 0.05)

    model, expected = build(make, run_eagerly=True), by_hand([BATCHES] * 2, make)
    history = fit(model, ModelCheckpoint(tmp_path / "{epoch}", save_weights_only=True))
    assert history.history["val_loss"] == pytest.approx([*map(loss_of, expected)], rel=1e-5)
    torch.testing.assert_close(torch.load(tmp_path / "1"), expected[0].state_dict(), rtol=0, atol=0)
    assert_same(model.module, expected[1], exact=True)


def test_train_on_batch():
    model = build()
    for batch in BATCHES:
        model.train_on_batch(*batch)
    assert_same(model.module, by_hand([BATCHES])[0])


def test_an_error_leaves_eval_mode():
    model = build()
    with pytest.raises(CrashError):
        fit(model, Crash(0, batch=3))
    assert_same(model.module, by_hand([BATCHES[:3]])[0])


def test_between_batches_callbacks_see_eval_mode_and_change_no_bit(tmp_path):
    model, losses = build(), []
    scoring = LambdaCallback(on_train_batch_end=lambda *_: losses.append(model.evaluate(X, Y, verbose=0)))
    fit(model, scoring)
    expected = by_hand([[batch] for batch in BATCHES * 2])
    assert losses == pytest.approx([*map(loss_of, expected)], rel=1e-5)
    saving = build()
    fit(saving, ModelCheckpoint(tmp_path / "{epoch}-{batch}", save_weights_only=True, save_freq=3))
    torch.testing.assert_close(torch.load(tmp_path / "1-3"), expected[2].state_dict())
    for one in (model, saving):
        assert_same(one.module, by_hand([BATCHES] * 2)[1], exact=True)


def test_a_script_that_switches_the_modes_itself_gets_the_same():
    model = build()
    switching = LambdaCallback(
        on_epoch_begin=lambda *_: model.optimizer.train(), on_test_begin=lambda _: model.optimizer.eval()
    )
    for _ in range(2):
        model.optimizer.train()
        fit(model, switching)
    assert_same(model.module, by_hand([BATCHES] * 4)[-1])


@pytest.mark.parametrize("settings", [{}, {"use_ema": True, "gradient_accumulation_steps": 3}])
@pytest.mark.parametrize("save_freq", ["epoch", 1])
@pytest.mark.parametrize("same_model", [False, True])
def test_a_resumed_run_has_the_same_bits(tmp_path, settings, save_freq, same_model):
    def run(model, *more):
        swap = [SwapEMAWeights(swap_on_epoch=True)] * bool(settings)
        return fit(model, BackupAndRestore(tmp_path, save_freq), *swap, *more, epochs=3).history

    unbroken, model = build(**settings), build(**settings)
    expected = run(unbroken)
    with pytest.raises(CrashError):
        run(model, Crash(1, batch=2))
    model = model if same_model else build(seed=1, **settings)
    assert run(model) == expected
    assert_same(model.module, unbroken.module, exact=True)


def test_a_loaded_model_trains_on_with_the_same_bits(tmp_path):
    fit(build(), ModelCheckpoint(tmp_path / "{epoch}"))
    model = build(seed=1)
    model.load(tmp_path / "1")
    fit(model, initial_epoch=1)
    assert_same(model.module, by_hand([BATCHES] * 2)[1], exact=True)


def test_a_file_that_was_saved_in_train_mode_loads_in_eval_mode(tmp_path):
    saved, model = build(), build(seed=1)
    fit(saved)
    saved.optimizer.train()
    saved.save(tmp_path / "model")
    model.load(tmp_path / "model")
    assert_same(model.module, by_hand([BATCHES] * 2)[1])


def test_restored_best_weights_are_those_that_were_scored():
    model, stop = build(), EarlyStopping(mode="max", patience=9, restore_best_weights=True)
    fit(model, stop, epochs=3)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(stop.best)


def test_loaded_weights_are_not_pulled_back_to_the_old_ones():
    model = build()
    fit(model)
    model.module.load_state_dict(mlp(seed=1).state_dict())
    model.optimizer.learning_rate = 0.0
    fit(model)
    assert_same(model.module, mlp(seed=1))


def test_a_search_for_the_rate_leaves_no_trace():
    model = build()
    fit(model, epochs=1)
    model.find_learning_rate(X, Y, batch_size=20, steps=40)
    fit(model, epochs=1)
    assert_same(model.module, by_hand([BATCHES] * 2)[1], exact=True)


class OwnStep(torchfit.Model):
    def __init__(self):
        super().__init__(mlp(), device="cpu")
        self.own = adamw(self.module.parameters())
        self.compile(loss="mse")

    def train_step(self, data):
        plain_loop(self.module, self.own, [data[:2]])
        return {}


def test_an_optimizer_that_a_subclass_holds():
    model = OwnStep()
    fit(model)
    assert_same(model.module, by_hand([BATCHES] * 2)[1], exact=True)


def test_an_optimizer_that_a_subclass_holds_in_train_on_batch():
    model = OwnStep()
    for batch in BATCHES:
        model.train_on_batch(*batch)
    assert_same(model.module, by_hand([BATCHES])[0])
