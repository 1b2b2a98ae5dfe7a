"""What all trackers share: the values of a step, and what it costs to measure them."""

import itertools
import sys

import pytest
import torch
from torch import nn

import torchfit
from tests.callbacks.trackers import InMemory, Raise, X, Y, assert_logged, compiled, plain_loop, train
from tests.device.support import noting_waits, only_simulated, passing_on
from torchfit.callbacks import (
    BackupAndRestore,
    LambdaCallback,
    MLflow,
    OptunaPruning,
    TensorBoard,
    WandB,
    _step_values,
    _tracking,
)


class OwnStep(torchfit.Model):
    def train_step(self, data):
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self(data[0]), data[1])
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


@pytest.mark.parametrize("kind", [torchfit.Model, passing_on("train_step"), OwnStep])
def test_two_trackers_each_get_the_values_of_the_plain_loop(kind):
    often, seldom = InMemory("batch"), InMemory(4)
    train(compiled(kind), often, seldom)
    assert_logged(often.logged, plain_loop(1))
    assert_logged(seldom.logged, plain_loop(4))


@pytest.mark.parametrize("every", [1, 5])
def test_an_accumulated_batch_gets_the_norm_of_its_update(every):
    train(compiled(gradient_accumulation_steps=4), tracker := InMemory(every))
    assert_logged(tracker.logged, plain_loop(every, accumulated=4))


def test_a_step_that_waits_for_its_update_outlasts_a_backup(tmp_path):
    tracker = InMemory(7)
    with pytest.raises(InterruptedError):
        train(compiled(gradient_accumulation_steps=4), tracker, BackupAndRestore(tmp_path, 1), Raise(9))
    train(compiled(gradient_accumulation_steps=4), tracker, BackupAndRestore(tmp_path, 1))
    assert_logged(tracker.logged, plain_loop(7, accumulated=4))


def test_an_evaluation_within_the_fit_may_share_its_tracker():
    model, tracker = compiled(), InMemory(4)
    testing = LambdaCallback(on_epoch_end=lambda *_: model.evaluate(X, Y, callbacks=[tracker], verbose=0))
    train(model, testing, tracker)
    expected = plain_loop(4)
    expected["test_loss"] = [(6 * epoch + 6, loss) for epoch, loss in expected["val_loss"]]
    assert_logged(tracker.logged, expected)


def test_rows_per_second_are_of_the_batches_since_the_last_value(monkeypatch):
    monkeypatch.setattr(_step_values, "perf_counter", itertools.count(step=2).__next__)
    train(compiled(), tracker := InMemory(4), epochs=2)
    assert tracker.logged["step/rows_per_second"] == [(4, 16 / 2), (8, 8 / 2), (12, 14 / 2)]


@pytest.mark.usefixtures("unproven_paths")
def test_the_step_stays_captured_and_the_weights_keep_their_bits(tmp_path):
    tracked, untracked, tracker = compiled(), compiled(), InMemory(7)
    train(tracked, tracker, TensorBoard(tmp_path, update_freq=5), epochs=20)
    train(untracked, epochs=20)
    assert tracked.plan.calls["fit"]["captured step"].used
    assert all(map(torch.equal, tracked.module.parameters(), untracked.module.parameters()))
    assert_logged(tracker.logged, plain_loop(7, epochs=20))


@pytest.mark.not_simulated("it has no sparse tensors")
def test_the_norm_of_a_sparse_gradient_counts_a_repeated_row_once():
    model = torchfit.Model(nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True))
    model.compile("sgd", "mse")
    model.fit(torch.tensor([0, 0, 1, 1]), torch.zeros(4, 1), callbacks=[tracker := InMemory(1)], verbose=0)
    assert tracker.logged["step/gradient_norm"] == [(1, pytest.approx(2**0.5))]


@only_simulated
def test_only_logged_steps_wait_for_the_device(tmp_path):
    def waits(*trackers):
        with noting_waits() as noted:
            train(compiled(), *trackers, epochs=1, batch_size=1)
        return len(noted)

    waits()
    assert (
        waits() == waits(TensorBoard(tmp_path, update_freq=50)) < waits(TensorBoard(tmp_path, update_freq=5))
    )


def test_a_failing_tracker_warns_once_and_rests_in_proportion(monkeypatch):
    class Failing(InMemory):
        def _write(self, axis, number, values):
            if axis == "step" and number in (2, 7):
                self.delay += 0.2
                raise OSError("no space left")
            super()._write(axis, number, values)

    tracker = Failing("batch")
    tracker.delay = 0
    monkeypatch.setattr(_tracking, "perf_counter", lambda: tracker._steps.batches + tracker.delay + 0.5)
    monkeypatch.setattr(_tracking, "_REST_AFTER_FAILURE", 12)
    with pytest.warns(UserWarning, match="Failing failed with OSError: no space left") as caught:
        history = train(compiled(), tracker, epochs=2)
    assert (len(caught), history.epoch) == (1, [0, 1])
    assert [step for step, _ in tracker.logged["step/loss"]] == [1, 5, 6, 10, 11, 12]


@pytest.mark.parametrize(
    ("package", "make"), [("mlflow", MLflow), ("wandb", WandB), ("optuna", lambda: OptunaPruning(None))]
)
def test_a_missing_package_names_itself(package, make, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}"):
        compiled().fit(X, Y, callbacks=[make()], verbose=0)


@pytest.mark.parametrize("arguments", [{"update_freq": 0}, {"update_freq": "step"}, {"params": ["a"]}])
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        MLflow(**arguments)


def test_the_logged_rate_follows_a_warmup():
    model, used = compiled(lr_schedule=None, warmup=4), []
    model.optimizer.register_step_pre_hook(lambda own, *_: used.append(own.param_groups[0]["lr"]))
    train(model, tracker := InMemory(1), epochs=1)
    assert tracker.logged["step/learning_rate"] == list(enumerate(used, 1))
    assert used[0] < used[-1] == 0.1
