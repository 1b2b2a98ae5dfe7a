"""Where rows are in time order, validation comes after training."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit
from torch import nn

import torchfit
from torchfit.sklearn import Classifier, Regressor

DAYS = np.arange(120)


class Diary(nn.Linear):
    """Its input is the row's day. It notes the days that it trains and validates on."""

    def __init__(self):
        super().__init__(1, 1)
        self.days, self.is_fitting = {True: set(), False: set()}, True

    def forward(self, days):
        if self.is_fitting:
            self.days[self.training].update(days.flatten().int().tolist())
        return super().forward(days)


class CloseDiary(torchfit.Callback):
    def on_train_end(self, logs=None):
        self.model.module.is_fitting = False


def build(loss="mse"):
    model = torchfit.Model(Diary(), "cpu")
    model.compile(loss=loss)
    return model


def days_of(model):
    return [sorted(model.module.days[training]) for training in (True, False)]


def inner_splits(days, cv, groups=None, share=0.25):
    models, x = [], days[:, None] * 1.0
    result = torchfit.cross_validate(
        lambda: models.append(build()) or models[-1],
        x,
        x + 0.5,
        cv,
        groups,
        validation_split=share,
        callbacks=[CloseDiary()],
    )
    return [days_of(model) for model in models[-len(result.folds) :]]


def spans(*bounds):
    return [list(range(*pair)) for pair in bounds]


def forward_folds(days):
    return [
        (np.flatnonzero(days < day), np.flatnonzero((days >= day) & (days < day + 40))) for day in (40, 80)
    ]


SHUFFLED = np.random.default_rng(0).permutation(DAYS)
PANEL = np.tile(DAYS, 3)  # three shops, one after the other


@pytest.mark.parametrize(
    ("days", "cv", "groups"),
    [
        (DAYS, TimeSeriesSplit(2), None),
        (DAYS, forward_folds(DAYS), None),
        (DAYS[::-1], forward_folds(DAYS[::-1]), None),
        (DAYS, forward_folds(DAYS), SHUFFLED[DAYS // 10].astype(str)),
        (PANEL, forward_folds(PANEL), PANEL),
        (SHUFFLED, forward_folds(SHUFFLED), SHUFFLED.astype("datetime64[D]")),
    ],
)
def test_folds_in_time_order_validate_on_their_latest_rows(days, cv, groups):
    assert inner_splits(days, cv, groups) == [spans((0, 30), (30, 40)), spans((0, 60), (60, 80))]


def test_a_window_and_its_gap_are_kept():
    cv = TimeSeriesSplit(2, max_train_size=20, gap=5)
    assert inner_splits(DAYS, cv) == [spans((15, 25), (30, 35)), spans((55, 65), (70, 75))]


@pytest.mark.parametrize("cv", [3, KFold(3), ShuffleSplit(2, random_state=0)])
def test_other_folds_validate_on_random_rows(cv):
    assert all(min(held) < max(train) for train, held in inner_splits(DAYS, cv))


def test_an_unknown_order_is_an_error_only_where_it_is_needed():
    with pytest.raises(ValueError, match="Sort the rows by time, or pass each row's time as `groups`"):
        inner_splits(SHUFFLED, forward_folds(SHUFFLED))
    assert inner_splits(SHUFFLED, forward_folds(SHUFFLED), share=0)[0] == [list(range(40)), []]


def test_an_estimator_follows_dates_or_rows_that_it_may_not_shuffle():
    def days_seen(x, **arguments):
        return days_of(Regressor(build, validation_split=0.25, **arguments).fit(x, np.ones(120)).model_)

    dated = pd.DataFrame({"day": SHUFFLED * 1.0}, index=pd.to_datetime(SHUFFLED, unit="D"))
    assert days_seen(dated) == days_seen(DAYS[:, None] * 1.0, shuffle=False) == spans((0, 90), (90, 120))
    assert min(days_seen(DAYS[:, None] * 1.0)[1]) < 60


def test_rows_sorted_by_class_are_still_stratified():
    estimator = Classifier(build, loss="binary_crossentropy", validation_split=0.25, shuffle=False)
    _, held = days_of(estimator.fit(DAYS[:, None] * 1.0, DAYS >= 60).model_)
    assert sum(day < 60 for day in held) == pytest.approx(15, abs=1)
