from collections import namedtuple
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from torchfit._data import as_batch, memory, open_source
from torchfit._fast.gathering import gathered

CPU = torch.device("cpu")
GRID = np.arange(24).reshape(6, 4)


def read(x, *rest, **options):
    return next(open_source(x, *rest, **{"training": False, "batch_size": 100, **options}).batches())


def read_only(array):
    array.flags.writeable = False
    return array


def field():
    records = np.zeros((6, 4), dtype=[("flag", "u1"), ("value", "f4")])
    records["value"] = GRID
    return records["value"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (GRID.astype("f8"), torch.float64),
        (GRID.astype("f2"), torch.float16),
        (GRID.astype("u1"), torch.uint8),
        (GRID.astype("u2"), torch.int64),
        (GRID.astype(">u8"), torch.int64),
        (GRID.astype(">f4"), torch.float32),
        (GRID.astype(np.longdouble), torch.float64),
        (GRID.astype(object), torch.int64),
        (GRID[::-1, ::-2], torch.int64),
        (GRID[:, :1].copy()[:, ::-1], torch.int64),
        (GRID > 5, torch.bool),
        (np.asfortranarray(GRID), torch.int64),
        (np.broadcast_to(GRID[0], (6, 4)), torch.int64),
        (np.ma.masked_array(GRID), torch.int64),
        (read_only(GRID.copy()), torch.int64),
        (field(), torch.float32),
    ],
)
@pytest.mark.parametrize("large", [1, 1 << 30])
def test_every_numpy_layout_is_read(array, dtype, large, monkeypatch):
    monkeypatch.setattr(memory, "_LARGE_BYTES", large)
    source = open_source(array, np.arange(6), training=True, shuffle=True, batch_size=4)
    for x, y, _ in [read(array, np.arange(6)), *source.batches(), *gathered(source, CPU).batches()]:
        assert (x.dtype, x.is_contiguous()) == (dtype, True)
        assert x.tolist() == array[y.numpy()].tolist()
    assert read(array).x.data_ptr() % 64 == 0


def test_a_memory_map_is_read_in_place(tmp_path):
    writer = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=(5, 2))
    source = open_source(np.memmap(tmp_path / "tokens", np.uint16, "r", shape=(5, 2)), training=False)
    writer[:] = 7
    assert next(source.batches()).x.tolist() == [[7, 7]] * 5


@pytest.mark.parametrize("data", [np.ones((4, 2)), torch.ones(4, 2), pd.DataFrame(np.ones((4, 2)))])
@pytest.mark.parametrize("large", [1, 1 << 30])
def test_batches_are_private_copies(data, large, monkeypatch):
    monkeypatch.setattr(memory, "_LARGE_BYTES", large)
    source = open_source(data, training=False)
    for batch in [*source.batches(), *gathered(source, CPU).batches(), source.first_rows(2)]:
        batch.x.zero_()
    assert np.asarray(data).sum() == 8


def test_tensors_are_detached_and_may_hold_nan():
    x = read(torch.tensor([1.0, float("nan")], requires_grad=True)).x
    assert (x.requires_grad, x.isnan().tolist()) == (False, [False, True])


def test_nestings_keep_their_type():
    pair = namedtuple("pair", "left right")
    x = {"a": [GRID, GRID], "b": pair(GRID, list(range(6)))}
    source = open_source(x, (GRID, GRID), training=False, batch_size=4)
    for batch in [*source.batches(), *gathered(source, CPU).batches()]:
        assert [type(part) for part in (batch.x, *batch.x.values(), batch.y)] == [dict, list, pair, tuple]
        assert (batch.x["b"].right * 4).tolist() == batch.x["a"][1][:, 0].tolist()
        assert batch.weight is None


@pytest.mark.parametrize("rows", [[[1, 2], [3, 4]], [(1, 2), (3, 4)], ((1, 2), (3, 4))])
def test_lists_of_numbers_are_one_array(rows):
    batch = read(rows, [torch.tensor(0), torch.tensor(1)])
    assert (batch.x.tolist(), batch.y.tolist()) == ([[1, 2], [3, 4]], [0, 1])


def test_a_mixed_frame_is_read_by_position():
    frame = pd.DataFrame(
        {
            "float": [0.5, 1.5],
            "nullable": pd.array([1, 2], "Int64"),
            "flag": [True, False],
            "nullable_flag": pd.array([False, True], "boolean"),
            "category": pd.Categorical([30, 10]),
            "decimal": [Decimal("2.5"), Decimal(3)],
        },
        index=[9, 4],
    )
    batch = read(frame, pd.Series([1, 0], index=[9, 4], dtype="category"))
    assert batch.x.tolist() == [[0.5, 1, 1, 0, 30, 2.5], [1.5, 2, 0, 1, 10, 3]]
    assert (batch.y.tolist(), batch.y.dtype) == ([1, 0], torch.int64)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_columns_are_put_in_the_order_of_training(library):
    frame, columns = pytest.importorskip(library).DataFrame, {}
    assert read(frame({"a": [1.0], "b": [True]}), training=True, columns=columns).x.tolist() == [[1, 1]]
    swapped = frame({"b": [2], "a": [3]})
    assert read(swapped, columns=columns).x.tolist() == [[3, 2]]
    assert read(swapped, training=True, columns=columns).x.tolist() == [[3, 2]]
    assert as_batch(swapped, columns=columns).x.tolist() == [[3, 2]]
    with pytest.raises(ValueError, match=r"lacks \['a'\] and adds \['c'\]"):
        read(frame({"b": [2], "c": [3]}), columns=columns)


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "b"], "text"),
        ([1.0, float("nan")], "missing values.* row 1"),
        ([None, 1], "missing values.* row 0"),
        (np.array(["2020-01-01", "2020-01-02"], "M8[ms]"), "dates"),
    ],
)
def test_a_bad_column_is_named(library, values, message):
    frame = pytest.importorskip(library).DataFrame({"good": [1.0, 2.0], "bad": values})
    with pytest.raises(ValueError, match=f"Column 'bad' of `x`.*{message}"):
        read(frame)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GRID, list("abcdef")), "`y`.*text"),
        ((GRID, pd.Series(list("abcdef"), dtype="category")), "`y`.*text"),
        (({"age": np.array([[1, 2], [3, np.nan]])},), r"`x\['age'\]`.*row 1, column 1"),
        ((np.ma.masked_equal(GRID, 9),), "missing.*row 2, column 1"),
        (([1, None],), "missing.*row 1"),
        ((np.array([1.5, pd.NA]),), "missing.*row 1"),
        (([[1, 2], [3]],), "different lengths"),
        ((GRID, np.arange(5)), "`x` has 6, `y` has 5"),
        (([GRID, GRID[:2]],), r"`x\[0\]` has 6, `x\[1\]` has 2"),
        ((GRID[:0], GRID[:0]), "no rows"),
        (([],), "no rows"),
        (({}, GRID), "no rows"),
        ((pd.DataFrame({"a": []}),), "no rows"),
        ((np.array(1.0),), "single number"),
        ((GRID, GRID, np.ones(5)), "`sample_weight` has 5"),
        ((GRID, GRID, [1, 1, -2, 1, 1, 1]), "`sample_weight`.*-2"),
        ((GRID, GRID, torch.full((6,), float("nan"))), "`sample_weight`.*nan"),
        ((GRID, GRID, np.full(6, np.inf)), "`sample_weight`.*inf"),
    ],
)
def test_bad_arrays(arguments, message):
    with pytest.raises(ValueError, match=message):
        read(*arguments)


def test_as_batch_converts_arrays_and_leaves_the_rest():
    images, graph, array = [torch.ones(3, 2), torch.ones(3, 5)], object(), np.ones(2)
    x, y, weight = as_batch({"images": images, "graph": graph, "text": ["a"], "array": array}, [0, 1])
    assert x["images"][1] is images[1]
    assert (x["graph"], x["text"], y.tolist(), weight) == (graph, ["a"], [0, 1], None)
    assert not np.shares_memory(x["array"].numpy(), array)
    with pytest.raises(ValueError, match="sample_weight"):
        as_batch(array, array, [1, -1])
