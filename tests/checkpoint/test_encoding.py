import random
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch

from torchfit._checkpoint import read_versioned, write_versioned


@pytest.mark.parametrize(
    "value",
    [
        np.float64(0.1),
        np.float32("nan"),
        np.bool_(True),
        np.str_("cat"),
        np.array(3),
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        np.empty((0, 2)),
        np.array(["a", "bc"]),
        {np.int64(1): [np.float16(2)], (1, 2): {3}},
        Counter({30: 1, 80: 2}),
        OrderedDict(a=(1, [2.5, None])),
        [b"", b"\xff", 1j, 2**127, float("inf"), torch.float16, torch.Size([1]), torch.device("cpu")],
        random.Random(0).getstate(),
        np.random.RandomState(0).get_state(legacy=False),
        np.random.default_rng(0).bit_generator.state,
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(tmp_path, value):
    write_versioned(tmp_path / "file", "test", {"value": value})
    assert torch.load(tmp_path / "file", weights_only=True)["format_version"] == 1
    loaded = read_versioned(tmp_path / "file", "test", "")["value"]
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(value)
    np.testing.assert_equal(loaded, value)


@pytest.mark.parametrize("value", [object(), deque(), len, np.array([None]), range(3)])
def test_anything_else_fails_at_save_time_with_its_place(tmp_path, value):
    with pytest.raises(TypeError, match=rf"state\['a'\]\[1\], of type {type(value).__name__}"):
        write_versioned(tmp_path / "file", "test", {"a": [0, value]})
    assert not list(tmp_path.iterdir())
