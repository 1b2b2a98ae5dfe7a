"""How batches reach `forward`, and what the steps make of its output."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import torchfit
from tests.model.kit import Echo, compiled, mlp, table, used

A, B, Y = torch.tensor([5.0, 7.0]), torch.tensor([1.0, 2.0]), torch.tensor([4.0, 3.0])


class Difference(nn.Module):
    def forward(self, first, second):
        return first - second


class Optional(nn.Module):
    def forward(self, first, second=0):
        return first - second


class Whole(nn.Module):
    def forward(self, batch):
        return batch["first"] - batch["second"]


@dataclass(frozen=True)
class Parts:
    first: torch.Tensor
    second: torch.Tensor


class Fields(nn.Module):
    def forward(self, parts):
        assert parts.first.dtype is torch.float32
        return parts.first - parts.second


@pytest.mark.parametrize(
    ("module", "data"),
    [
        (Difference, ([(A, B, Y)],)),
        (Difference, ([((A, B), Y)],)),
        (Difference, (DataLoader(TensorDataset(A, B, Y), 2),)),
        (Difference, ([A, B], Y)),
        (Difference, ({"second": B, "first": A}, Y)),
        (Difference, ([UserDict(first=A, second=B, labels=Y, row=B)],)),
        (Optional, ([({"first": A, "second": B}, Y)],)),
        (Echo, ([A - B], Y)),
        (Echo, ([([4.0, 5.0], [4.0, 3.0])],)),
        (Whole, ([(MappingProxyType({"first": A.double(), "second": B}), Y)],)),
        (Fields, ([(Parts(A.double(), B), Y)],)),
        (Optional, ((A.numpy(), B.numpy()), Y)),
        (Whole, ([{"first": A, "second": B, "y": Y}],)),
        (Whole, ({"first": A, "second": B}, Y)),
    ],
)
def test_inputs_reach_forward(module, data):
    model = compiled(module(), "mae")
    assert model.evaluate(*data, verbose=0) == 1
    assert model.predict(data[0], verbose=0).tolist() == [4, 5]


def test_a_third_floating_item_is_a_weight_and_an_index_is_refused():
    model = compiled(Echo(), "mae")
    assert model.evaluate([(A, Y, B)], verbose=0) == (1 * 1 + 4 * 2) / 2
    with pytest.raises(ValueError, match="floating-point weights"):
        model.fit([(A, Y, torch.arange(2))], verbose=0)


def test_predict_refuses_a_batch_that_reads_two_ways():
    with pytest.raises(ValueError, match="could be a target or an input"):
        torchfit.Model(Optional()).predict([(A, B)], verbose=0)


def test_a_misspelt_keyword_is_not_dropped():
    with pytest.raises(ValueError, match="'second'"):
        compiled(Optional(), "mae").evaluate([{"first": A, "secnd": B, "y": Y}], verbose=0)


def test_a_list_of_images_counts_its_images():
    class Brightness(nn.Module):
        def forward(self, images, targets):
            return {"loss": torch.stack([image.mean() for image in images]).mean()}

    def batch(count, value):
        return [torch.full((3, 4, 4 + n), value) for n in range(count)], [{"id": torch.ones(1)}] * count

    assert compiled(Brightness()).evaluate([batch(8, 1.0), batch(2, 6.0)], verbose=0) == 2


def test_containers_keep_their_type():
    pair = namedtuple("pair", "left right")

    class Named(nn.Module):
        def forward(self, x):
            return pair(x.left, x.right.data.sum() + pad_packed_sequence(x.right, batch_first=True)[0])

    batch = pair(A.double(), pack_sequence([torch.ones(2).double(), torch.ones(1).double()]))
    result = torchfit.Model(Named()).predict([(batch,)], verbose=0)
    assert (result.left.dtype, result.right.tolist()) == (np.float32, [[4, 4], [4, 3]])


def test_evaluate_reads_only_the_rows_that_the_sampler_picks():
    data = TensorDataset(torch.tensor([100.0, 100.0, 1.0, 3.0]), torch.zeros(4))
    assert (
        compiled(Echo(), "mae").evaluate(DataLoader(data, sampler=SubsetRandomSampler([2, 3])), verbose=0)
        == 2
    )


def test_a_generator_loses_no_batch_and_serves_one_epoch():
    def batches():
        return ((np.full(1, value), np.zeros(1)) for value in (1.0, 2.0, 3.0, 10.0))

    model, spent = compiled(Echo(), "mae"), batches()
    assert model.fit(spent, verbose=0).history["loss"] == [4]
    with pytest.raises(ValueError, match="spent"):
        model.fit(spent, verbose=0)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        model.fit(batches(), epochs=2, verbose=0)
    assert model.fit(batches(), epochs=2, steps_per_epoch=2, verbose=0).history["loss"] == [1.5, 6.5]


def test_a_table_is_read_by_position_whatever_its_dtypes():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 1.5, 2.5], "c": [True, False, True]}, index=[7, 0, 3])
    module = nn.Linear(3, 1)
    model = compiled(module, "mae")
    model.set_weights([[[1.0, 10.0, 100.0]], [0.0]])
    assert model.evaluate(frame, pd.Series([106, 17, 128], index=[0, 1, 2]), verbose=0) == 0
    assert model.predict(frame.to_numpy(np.float64), verbose=0).ravel().tolist() == [106, 17, 128]


def test_integer_pixels_are_cast_and_not_rescaled():
    model = compiled(nn.Sequential(nn.Flatten(), nn.Linear(4, 1, bias=False)), "sgd", "mae", learning_rate=0)
    model.set_weights([np.ones((1, 4))])
    pixels = np.full((600, 2, 2), 255, np.uint8)
    assert model.fit(pixels, np.zeros(600), verbose=0).history["loss"] == [1020]
    assert model.evaluate(pixels, np.zeros(600), verbose=0) == 1020
    assert "own batch size" in used(model, "evaluate")


def test_integer_pixels_are_cast_in_a_compiled_module_too():
    model = compiled(nn.Linear(4, 1, bias=False), "mae", jit_compile=True)
    model.set_weights([np.ones((1, 4))])
    with pytest.warns(UserWarning, match="jit_compile"):
        assert model.evaluate(np.full((40, 4), 255, np.uint8), np.zeros(40), verbose=0) == 1020


def test_a_sampling_module_gives_new_samples():
    class Sampler(nn.Module):
        def forward(self, x):
            return torch.randn_like(x)

    model = torchfit.Model(Sampler())
    assert not np.array_equal(model.predict(A, verbose=0), model.predict(A, verbose=0))


def test_steps_limit_each_verb():
    x, y = table()
    model = compiled(mlp(), "sparse_categorical_crossentropy")
    assert len(model.predict(x, batch_size=2, steps=3, verbose=0)) == 6
    assert model.evaluate(x, y, 2, steps=3, verbose=0) == pytest.approx(
        model.evaluate(x[:6], y[:6], verbose=0)
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_module_shows_its_parameters():
    assert compiled(torch.jit.trace(Difference(), (A, B)), "mae").evaluate([(A, B, Y)], verbose=0) == 1


def test_a_list_of_samples_stays_a_list_in_a_short_last_batch():
    class Lengths(nn.Module):
        def forward(self, samples):
            return torch.tensor([len(sample) for sample in samples])

    loader = DataLoader([torch.ones(n) for n in range(1, 7)], 4, collate_fn=list)
    assert torchfit.Model(Lengths()).predict(loader, verbose=0).tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("forward", "batch"),
    [
        (lambda self, x, truth: ((x - truth).mean(), x), (A, Y)),
        (lambda self, x, **rest: {"loss": (x - rest["y"]).mean(), "logits": x}, {"x": A, "y": Y}),
        (lambda self, row: ((row["x"] - row["y"]).mean(), row["x"]), {"x": A, "y": Y}),
    ],
)
def test_the_target_reaches_a_module_that_computes_its_loss(forward, batch):
    model = compiled(type("Own", (nn.Module,), {"forward": forward})(), metrics=["mse"])
    assert model.evaluate([batch], verbose=0) == [2.5, 8.5]


def test_a_modules_own_loss_takes_a_penalty_and_no_weights():
    class Own(nn.Module):
        def forward(self, x):
            return x.mean()

    class Penalised(torchfit.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight) + 1

    model = Penalised(Own())
    model.compile()
    assert model.evaluate(A, verbose=0) == 7
    with pytest.raises(ValueError, match="cannot be weighted"):
        compiled(Own()).evaluate(A, sample_weight=B, verbose=0)


def test_probabilities_replace_the_outputs_that_classify():
    class Forked(nn.Module):
        def forward(self, x):
            return x, x, None

    chances, values, nothing = compiled(Forked(), ["bce", "mse"]).predict_proba(A, verbose=0)
    np.testing.assert_allclose(chances, 1 / (1 + np.exp([-5, -7])), rtol=1e-6)
    assert (values.tolist(), nothing) == ([5, 7], None)
    with pytest.raises(ValueError, match="needs a classifier"):
        compiled(Echo(), "mse").predict_proba(A, verbose=0)
    with pytest.raises(ValueError, match="axis"):
        compiled(Echo(), "sparse_categorical_crossentropy").predict_proba(torch.ones(2, 3, 4), verbose=0)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("y target targets label labels", 5), ("y target targets label", 4), ("y target targets", 3)],
)
def test_the_target_of_a_mapping_is_the_first_of_the_known_keys(keys, expected):
    batch = {"x": torch.zeros(1)} | {key: torch.tensor([n]) for n, key in enumerate(keys.split(), 1)}
    assert compiled(Echo(), "mae").evaluate([batch], verbose=0) == expected


def test_a_list_stays_whole_where_a_tuple_is_spread():
    class Counting(nn.Module):
        def forward(self, first, second=None):
            return torch.tensor([isinstance(first, list)])

    model, parts = torchfit.Model(Counting()), (torch.zeros(1), torch.zeros(1))
    assert model.predict([(list(parts),)], verbose=0).tolist() == [True]
    assert model.predict([(parts,)], verbose=0).tolist() == [False]


def test_predict_reads_batches_as_fit_did():
    class Shifted(Echo):
        def forward(self, x, shift=0):
            return super().forward(x) + shift

    one = torch.ones(1)
    for batch, expected in [((one, one), 1), ((one, one, -one), 2)]:
        model = compiled(Shifted(), "mse")
        model.fit([batch], verbose=0)
        assert model.predict([(one, one)], verbose=0).tolist() == [expected]


def test_floats_take_the_modules_dtype_and_integers_are_left_alone():
    class Noting(Echo):
        def forward(self, real, whole):
            self.seen = real.dtype, whole.dtype
            return real

    model = torchfit.Model(Noting().double(), device="cpu")
    model.predict([torch.ones(1).half(), torch.ones(1).short()], verbose=0)
    assert model.module.seen == (torch.float64, torch.int16)
