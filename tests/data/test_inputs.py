from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from torchfit._data import check_validation_classes, open_source, open_validation, split_for_validation
from torchfit._fast.gathering import gathered

CPU = torch.device("cpu")
ROWS = torch.arange(10)
PAIRS = TensorDataset(ROWS, ROWS)


class Numbers(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, torch.rand(())


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((row, row) for row in range(self.rows))


def rows_of(source):
    return [batch[0].tolist() for batch in source.batches()]


def split(x, y=None, weight=None, fraction=0.2):
    options = {"batch_size": 20, "validation_batch_size": None, "shuffle": True, "steps": None}
    return split_for_validation(x, y, weight, fraction, columns=None, **options)


@pytest.mark.parametrize("x", [ROWS, PAIRS, Numbers(), Stream(10)])
def test_rows_are_cut_into_batches(x):
    source = open_source(x, training=False, shuffle=True, batch_size=4)
    assert rows_of(source) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert (source.num_batches, source.rows) == ((None, None) if isinstance(x, Stream) else (3, 10))


def test_default_batch_size():
    assert open_source(np.ones(100), training=True).batch_size == 32
    assert open_source(np.ones(100), training=True, steps=8).batch_size == 13


@pytest.mark.parametrize("x", [ROWS, PAIRS])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_shuffled_pass_draws_one_seed(x, shuffle):
    source = open_source(x, training=True, shuffle=shuffle, batch_size=10)
    torch.manual_seed(0)
    for _ in range(2 * shuffle):
        torch.empty((), dtype=torch.int64).random_()
    expected, runs = torch.get_rng_state(), []
    for variant in (source, gathered(source, CPU)):
        torch.manual_seed(0)
        runs.append(rows_of(variant) + rows_of(variant))
        assert torch.equal(torch.get_rng_state(), expected)
    assert runs[0] == runs[1]
    assert (runs[0][0] != runs[0][1]) == shuffle
    assert sorted(runs[0][0]) == list(range(10))


def test_sampling_draws_nothing():
    state = torch.get_rng_state()
    assert open_source(Numbers(), training=True, shuffle=True).first_rows(3)[0].tolist() == [0, 1, 2]
    assert open_source(DataLoader(PAIRS, 2, shuffle=True), training=True).first_rows(3)[0].tolist() == [
        0,
        1,
        2,
    ]
    assert open_source(iter([(ROWS, ROWS)]), training=True).first_rows(3) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "batch", [(ROWS, ROWS), [ROWS], (["a"], ROWS), {"x": ROWS}, SimpleNamespace(to=None, y=ROWS)]
)
def test_a_list_of_batches_is_handed_on_as_it_is(batch):
    source = open_source([batch, batch], training=True)
    assert [found is batch for found in source.batches()] == [True, True]
    assert (source.num_batches, source.one_shot) == (2, False)


@pytest.mark.parametrize("rows", [1, 3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize("kind", [torch.arange, lambda rows: TensorDataset(torch.arange(rows)), Stream])
def test_a_lone_row_joins_the_batch_before(kind, rows):
    sizes = {1: [1], 3: [3], 4: [4], 5: [3, 2], 6: [3, 3], 7: [3, 4], 8: [3, 3, 2]}[rows]
    source = open_source(kind(rows), training=True, batch_size=3)
    joined = source.without_lone_row()
    assert rows_of(joined) == [part.tolist() for part in torch.arange(rows).split(sizes)]
    if kind is not Stream:
        assert source.has_lone_row == (rows in (4, 7))
        assert (joined.num_batches, joined.has_lone_row) == (len(sizes), False)
        assert rows_of(gathered(joined, CPU)) == rows_of(joined)


def test_a_lone_row_in_a_loader_names_drop_last():
    source = open_source(DataLoader(PAIRS, 3), training=True)
    for variant in (source, gathered(source, CPU)):
        with pytest.raises(ValueError, match="drop_last"):
            variant.without_lone_row()
    assert not open_source(DataLoader(PAIRS, 3, drop_last=True), training=True).has_lone_row


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (DataLoader(PAIRS), {"y": ROWS}, "`y`.*DataLoader"),
        (DataLoader(PAIRS), {"sample_weight": ROWS}, "`sample_weight`.*DataLoader"),
        (DataLoader(PAIRS), {"batch_size": 2}, "`batch_size`.*DataLoader"),
        (PAIRS, {"y": ROWS}, "`y`.*TensorDataset"),
        (TensorDataset(ROWS[:0]), {}, "no rows"),
        (ROWS, {"batch_size": 0}, "`batch_size`"),
        (ROWS, {"steps": 1.5}, "`steps_per_epoch`"),
        (ROWS, {"shuffle": "batch"}, "`shuffle`"),
        ("data.csv", {}, "`x` must be.*str"),
        (None, {}, "`x` must be.*None"),
    ],
)
def test_bad_arguments(x, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        open_source(x, training=True, **arguments)


@pytest.mark.parametrize(
    "data",
    [
        (ROWS, ROWS),
        [ROWS, ROWS],
        (ROWS, ROWS, ROWS),
        PAIRS,
        Stream(10),
        DataLoader(PAIRS, 5, shuffle=True),
        [(ROWS[:5], ROWS[:5]), (ROWS[5:], ROWS[5:])],
    ],
)
def test_forms_of_validation_data(data):
    assert rows_of(open_validation(data, batch_size=5, columns={})["val_"]) == [
        [0, 1, 2, 3, 4],
        [5, 6, 7, 8, 9],
    ]


@pytest.mark.parametrize("data", [(ROWS,) * 4, (), (ROWS, ROWS[:3]), (ROWS, ["a"] * 10), 0.2])
def test_bad_validation_data_is_named(data):
    with pytest.raises((ValueError, TypeError), match="validation_data"):
        open_validation(data, batch_size=None, columns={})


@pytest.mark.filterwarnings("ignore:.*random augmentation")
@pytest.mark.parametrize("x", [ROWS, PAIRS, Numbers()])
@pytest.mark.parametrize(("fraction", "kept"), [(0.2, 8), (0.8, 2), (0.9, 1), (0.25, 7)])
def test_the_last_rows_validate(x, fraction, kept):
    train, validation = split(x, fraction=fraction)
    assert sorted(rows_of(train)[0]) == list(range(kept))
    assert rows_of(validation) == [list(range(kept, 10))]


def test_a_split_cuts_labels_and_weights():
    train, validation = split(ROWS, ROWS * 2, ROWS * 3)
    assert next(validation.batches()).weight.tolist() == [24, 27]
    assert torch.cat(list(train.labels(lambda batch: batch.y))).tolist() == list(range(0, 16, 2))


@pytest.mark.parametrize(
    ("x", "fraction"), [(DataLoader(PAIRS), 0.2), (Stream(9), 0.2), (ROWS, 1), (ROWS, "a"), (ROWS[:1], 0.5)]
)
def test_impossible_splits(x, fraction):
    with pytest.raises(ValueError, match="validation_split"):
        split(x, fraction=fraction)


@pytest.mark.parametrize("labels", [[0] * 80 + [1] * 20, [1] * 50 + [0] * 50, [0, 1] * 49 + [2, 0]])
def test_sorted_or_left_out_classes_point_to_split(labels):
    with pytest.raises(ValueError, match=r"torchfit\.split"):
        check_validation_classes(*torch.tensor(labels).split(80))


@pytest.mark.parametrize(
    ("train", "validation"),
    [([0, 1, 0, 1], [1, 1]), ([0, 0, 1], [1]), ([0] * 90, [0] * 9), ([1] + [0] * 90, [0]), ([0, 1], [-100])],
)
def test_chance_is_not_taken_for_sorting(train, validation):
    assert check_validation_classes(torch.tensor(train), torch.tensor(validation)) is None


@pytest.mark.filterwarnings("ignore:.*random augmentation")
def test_a_few_rows_of_the_users_data_set_show_that_it_is_sorted():
    class Animals(Dataset):
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            return torch.rand(index % 3), index // 2000

    state = torch.get_rng_state()
    train, validation = (torch.cat(side.spot_labels(lambda batch: batch[1])) for side in split(Animals()))
    assert torch.equal(torch.get_rng_state(), state)
    assert (train.bincount().tolist(), validation.tolist()) == ([8] * 4, [4] * 32)
    with pytest.raises(ValueError, match="the labels are sorted by class"):
        check_validation_classes(train, validation, complete=False)
    assert check_validation_classes(torch.tensor([0, 1, 0]), torch.tensor([2]), complete=False) is None
