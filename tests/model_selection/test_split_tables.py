"""`split` in time order, and of tables that are not encoded yet."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from torch import nn
from torch.utils.data import DataLoader

from tests.model.kit import compiled
from torchfit import split

X, Y = np.arange(20.0)[:, None], np.arange(20) % 2
DAYS = np.random.default_rng(0).permutation(20) // 2  # two shops' rows for ten days, in no order
DATES = pd.Timestamp("2024-01-25") + pd.to_timedelta(DAYS, "D")
FRAME = pd.DataFrame(
    {"age": [np.nan, *range(19)], "note": [None, *"abcdefghijklmnopqré"], "label": ["no"] * 15 + ["yes"] * 5},
    index=np.arange(20)[::-1] * 3,
).assign(day=DATES.to_numpy())


def indices(*arguments, **settings):
    return [part.indices for part in split(*arguments, **settings)]


def spans(*edges):
    return [list(range(*pair)) for pair in edges]


def test_the_order_of_the_rows():
    assert indices(X, Y, shuffle=False) == spans((0, 16), (16, 18), (18, 20))
    assert indices(X, Y, (0.5, 0.25, 0.25), shuffle=False, gap=2) == spans((0, 8), (10, 13), (15, 20))
    assert indices(X, Y, shuffle=False, gap=5) == spans((0, 8), (13, 14), (19, 20))


@pytest.mark.parametrize(
    "arguments",
    [
        {"x": X, "time": DAYS},
        {"x": X, "time": DATES.tz_localize("UTC")},
        {"x": X, "time": DATES.strftime("%Y-%m-%d")},
        {"x": X, "time": list(DATES.date)},
        {"x": X, "groups": DATES, "shuffle": False},
        {"x": pd.DataFrame(X, DATES), "shuffle": False},
        {"x": FRAME, "time": "day"},
        {"x": pl.from_pandas(FRAME), "time": "day"},
    ],
)
def test_each_form_of_time(arguments):
    days = [DAYS[part].tolist() for part in indices(fractions=(0.7, 0.3), gap=1, **arguments)]
    assert days == [[0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5], [7, 7, 8, 8, 9, 9]]


def test_groups_stay_whole_whatever_their_names():
    groups = list("zzzzzzzyxyxyxyaaaaaa")
    assert indices(X, Y, (0.6, 0.4), groups=groups, shuffle=False) == spans((0, 14), (14, 20))


@pytest.mark.parametrize("columns", [["age", "note", "day"], ["age"], ["note"], "note"])
def test_a_frame_is_split_as_its_clean_arrays_are(columns):
    x, y = FRAME[columns], FRAME["label"]
    parts = split(x, y, (0.6, 0.4))
    assert [part.indices for part in parts] == indices(X, (y == "yes").to_numpy(), (0.6, 0.4))
    for part in parts:
        assert part.x.equals(x.iloc[part.indices])
        assert part.y.equals(y.iloc[part.indices])
    inner = split(parts[0], fractions=(0.5, 0.5))[1]
    assert inner.x.equals(parts[0].x.iloc[inner.indices])


def test_labels_and_groups_from_columns_and_lists():
    expected = indices(X, (FRAME["label"] == "yes").to_numpy())
    for frame in (FRAME, pl.from_pandas(FRAME)):
        assert indices(frame) == indices(frame, stratify="label") == expected
        assert indices(frame, groups="day", stratify=False) == indices(X, groups=DAYS)
        assert split(frame, shuffle=False)[2][1]["note"] == "é"
    assert indices(list("abcde") * 4, list(FRAME["label"])) == expected


def test_missing_labels_are_spread_like_a_class():
    y = FRAME["label"].where(FRAME["label"] == "no")
    assert [part.y.isna().sum() for part in split(FRAME, y, (0.6, 0.4))] == [3, 2]


def test_a_frame_of_numbers_gives_its_rows_too():
    frame = pd.DataFrame(X, FRAME.index)
    part = split(frame, Y)[1]
    assert part.x.equals(frame.iloc[part.indices])
    assert part.y.tolist() == Y[part.indices].tolist()
    assert split(frame, {"a": Y, "b": Y + 5}, shuffle=False)[2].y["b"].tolist() == [5, 6]


def test_rows_with_text_need_encoding():
    part = split(FRAME[["age", "note"]], Y, shuffle=False)[2]
    assert next(iter(DataLoader(part, 2, collate_fn=list))) == [
        ({"age": 17, "note": "r"}, 0),
        ({"age": 18, "note": "é"}, 1),
    ]
    with pytest.raises(ValueError, match="Encode the part's"):
        compiled(nn.Linear(2, 1), "mse").fit(part, verbose=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gap": 1}, "needs time order"),
        ({"shuffle": False, "gap": 9}, "smaller `gap`"),
        ({"shuffle": False, "stratify": True}, "cannot be stratified"),
        ({"shuffle": False, "groups": Y}, "overlap in time"),
        ({"time": DATES.strftime("%d/%m/%Y")}, "pandas.to_datetime"),
        ({"time": DATES.where(DAYS > 0)}, "`time` has no value in row"),
        ({"time": "days"}, "Did you mean 'day'"),
        ({"y": Y[1:]}, "each of the 20 rows"),
        ({"x": FRAME.iloc[:0]}, "no rows"),
        ({"y": FRAME["label"].sort_index()}, "different orders"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        split(**{"x": FRAME, **arguments})
