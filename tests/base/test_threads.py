"""Calls from several threads, and the random numbers that they share."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchfit
from tests.model.kit import Echo, compiled, mlp, same_bits, snapshot, table
from torchfit.callbacks import LambdaCallback

X, Y = table()


def overlapped(first, second):
    """Offer `second` the chance to begin while `first` runs, and to go on after it has ended."""
    began, joined, ended = threading.Event(), threading.Event(), threading.Event()

    def batches(tell, wait):
        yield X, Y
        tell.set()
        wait.wait(0.3)
        yield X, Y

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: began.wait(10) and second(batches(joined, ended), verbose=0))
        first(batches(began, joined), verbose=0)
        ended.set()
        return other.result()


@pytest.mark.parametrize("shares", ["the model", "a backbone"])
def test_overlapping_predictions_stay_in_eval_mode(shares):
    backbone = mlp(dropout=0.5, norm=True)
    expected, before = copy.deepcopy(backbone).eval()(X).detach(), snapshot(backbone)
    first = torchfit.Model(nn.Sequential(backbone))
    second = first if shares == "the model" else torchfit.Model(nn.Sequential(backbone))
    np.testing.assert_allclose(overlapped(first.predict, second.predict), expected.repeat(2, 1), atol=1e-6)
    assert same_bits(before, snapshot(backbone))
    assert backbone.training


def test_many_threads_evaluate_their_own_data():
    class Doubled(torchfit.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return 2 * super().compute_loss(x, y, y_pred)

    model = Doubled(Echo())
    model.compile("mae", ["mae"])
    with ThreadPoolExecutor(4) as pool:
        found = list(
            pool.map(lambda n: model.evaluate(np.full(40, n), np.zeros(40), 2, verbose=0), range(12))
        )
    assert found == [[2 * n, n] for n in range(12)]


def test_predicting_from_another_thread_does_not_change_training():
    def train(serves):
        model, done = compiled(mlp(dropout=0.3, norm=True), "ce", run_eagerly=True), threading.Event()

        def serve():
            while serves and not done.is_set():
                model.predict_on_batch(X)

        with ThreadPoolExecutor(2) as pool:
            serving = pool.submit(serve)
            # A callback that waits for such a thread must not wait for ever.
            waits = LambdaCallback(on_epoch_end=lambda *_: pool.submit(model.predict_on_batch, X).result(30))
            try:
                model.fit(X, Y, 4, epochs=3, callbacks=[waits], verbose=0)
            finally:
                done.set()
            serving.result()
        return snapshot(model.module)

    assert same_bits(train(True), train(False))


class Noisy(Dataset):
    def __init__(self, draw):
        self.draw, self.drawn = draw, []

    def __len__(self):
        return 4

    def __getitem__(self, row):
        self.drawn.append(self.draw())
        return torch.tensor(self.drawn[-1]), 0.0


DRAWS = [random.random, np.random.rand, lambda: torch.rand(()).item()]


@pytest.mark.parametrize("draw", DRAWS)
def test_evaluate_goes_on_with_the_users_random_numbers(draw):
    torchfit.set_random_seed(0)
    expected = [draw() for _ in range(9)]
    model, data = compiled(Echo(), "mae"), Noisy(draw)
    torchfit.set_random_seed(0)
    model.evaluate(data, verbose=0)
    model.evaluate(data, verbose=0)
    assert [*data.drawn, draw()] == expected


@pytest.mark.parametrize("draw", DRAWS)
def test_evaluation_within_fit_has_numbers_of_its_own(draw):
    def run(evaluates):
        torchfit.set_random_seed(0)
        model, train, held_out = compiled(Echo(), "mae"), Noisy(draw), Noisy(draw)
        again = LambdaCallback(on_epoch_end=lambda *_: model.evaluate(held_out, verbose=0))
        settings = {"validation_data": DataLoader(held_out, 4), "callbacks": [again]} if evaluates else {}
        model.fit(train, epochs=3, shuffle=False, verbose=0, **settings)
        return train.drawn, held_out.drawn

    (alone, _), (train, held_out) = run(False), run(True)
    assert train == alone
    assert len({*train, *held_out}) == len(train) + len(held_out) >= 36
    assert run(True) == (train, held_out)
