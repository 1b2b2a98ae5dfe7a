"""Data in the forms that people have it in, through the public Model."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from torchfit import Model, NonFiniteError
from torchfit._data import as_batch, open_source
from torchfit.callbacks import LambdaCallback

CSV = """id,age,dose,smoker,ward,city,sick
7,30,0.5,True,10,Oslo,True
2,41,1.5,False,30,Lima,False
9,52,2.25,False,20,Oslo,True
4,63,0.75,True,10,Graz,False
"""
FEATURES = ["age", "dose", "smoker", "ward"]
X = np.array([[30, 0.5, 1, 10], [41, 1.5, 0, 30], [52, 2.25, 0, 20], [63, 0.75, 1, 10]])
Y = np.array([1, 0, 1, 0])
WEIGHT = np.array([[0.01, -0.5, 0.25, 0.02], [-0.02, 0.5, 1, 0.01]])
LOGITS = X @ WEIGHT.T
LOSSES = np.logaddexp(*LOGITS.T) - LOGITS[np.arange(4), Y]
SCORES = pytest.approx([LOSSES.mean(), (LOGITS.argmax(1) == Y).mean()], rel=1e-5)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(text=CSV, **options):
    return pd.read_csv(io.StringIO(text), **options)


def fixed(loss="sparse_categorical_crossentropy"):
    """A classifier that `fit` leaves as it is."""
    model = Model(nn.Linear(4, 2, bias=False), device="cpu")
    model.set_weights([WEIGHT])
    model.compile("sgd", loss, ["accuracy"], learning_rate=0)
    return model


def assert_clean(x, y, model=None):
    model = model or fixed()
    history = model.fit(x, y, batch_size=3, validation_data=(x, y), verbose=0).history
    assert history["loss"] + history["accuracy"] == SCORES
    assert history["val_loss"] + history["val_accuracy"] == SCORES
    assert model.evaluate(x, y, verbose=0) == SCORES
    assert model.train_on_batch(x, y) == SCORES
    np.testing.assert_allclose(model.predict(x, verbose=0), LOGITS, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"index_col": "id"},
        {"index_col": ["city", "id"]},
        {"dtype_backend": "numpy_nullable"},
        {"dtype": {"age": "UInt8", "dose": "Float32", "smoker": "boolean", "sick": "boolean"}},
        {"dtype": {"ward": pd.CategoricalDtype([30, 20, 10]), "sick": pd.CategoricalDtype([True, False])}},
    ],
)
def test_a_table_from_read_csv(options):
    table = read(**options)
    assert_clean(table[FEATURES], table["sick"])
    assert_clean(table[FEATURES].to_numpy(), table[["sick"]])


def test_a_polars_table():
    table = pytest.importorskip("polars").read_csv(CSV.encode())
    assert_clean(table[FEATURES], table["sick"])
    with pytest.raises(TypeError, match=r"`x`.*LazyFrame.*\.collect\(\)"):
        fixed().fit(table.lazy(), Y)
    with pytest.raises(TypeError, match=r"`y`.*LazyFrame.*\.collect\(\)"):
        fixed().fit(X, table.lazy())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (read()[["age", "city"]], "Column 'city' of `x`.*text, such as 'Oslo'.*get_dummies"),
        (read(dtype={"city": "category"})[["city"]], "Column 'city' of `x`.*text"),
        (read(CSV.replace("52", "?"))[FEATURES], r"Column 'age' of `x`.*text, such as '\?'.*to_numeric"),
        (read(CSV.replace("1.5", "inf"))[FEATURES], "Column 'dose' of `x` is infinite in row 1"),
        (read(CSV.replace("1.5", ""))[FEATURES], "Column 'dose' of `x` has missing values.*row 1"),
        (read(CSV.replace("False,20", ",20"))[FEATURES], "Column 'smoker' of `x` has missing values.*row 2"),
        (read(CSV.replace("63", ""), dtype_backend="numpy_nullable")[FEATURES], "'age'.*missing.*row 3"),
    ],
)
def test_a_column_that_cannot_be_read_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        fixed().fit(table, Y)


def test_a_table_shuffled_as_a_whole():
    table = read().iloc[[2, 0, 3, 1]]
    assert fixed().evaluate(table[FEATURES], table["sick"], verbose=0) == SCORES
    assert fixed().evaluate(table[FEATURES], table["sick"].to_numpy(), verbose=0) == SCORES
    table = read(index_col="id")
    assert_clean(table[FEATURES], table["sick"].reset_index(drop=True))


@pytest.mark.parametrize("index", ["id", ["city", "id"]])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x, y: model.fit(x, y),
        lambda model, x, y: model.fit(x, y, validation_split=0.5),
        lambda model, x, y: model.fit(X, Y, validation_data=(x, y)),
        lambda model, x, y: model.fit(x, Y, sample_weight=y),
        lambda model, x, y: model.fit([(x, y)]),
        lambda model, x, y: model.evaluate(x, y),
        lambda model, x, y: model.report(x, y),
        lambda model, x, y: model.predict({"a": x, "b": y}),
        lambda model, x, y: model.train_on_batch(x, y),
    ],
)
def test_rows_that_were_shuffled_apart_are_refused(call, index):
    table = read(index_col=index)
    with pytest.raises(ValueError, match=r"same index labels in different orders.*\.loc\["):
        call(fixed(), table[FEATURES], table["sick"].iloc[[2, 0, 3, 1]])


def test_an_index_that_may_have_been_reset_goes_by_position_with_a_warning():
    table = read().iloc[[2, 0, 3, 1]]
    with pytest.warns(UserWarning, match=r"y\.loc\[x\.index\]"):
        assert fixed().evaluate(table[FEATURES], table["sick"].reset_index(drop=True), verbose=0) == SCORES


def test_a_shifted_series_goes_by_position():
    assert_clean(pd.DataFrame(X, index=range(1, 5)), pd.Series(Y, index=range(2, 6)))


def test_columns_are_found_by_name_after_fit():
    model, table = fixed(), read()
    model.fit(table[FEATURES], Y, verbose=0)
    assert_clean(table[FEATURES[::-1]], Y, model)
    np.testing.assert_allclose(model.predict(pd.DataFrame(X), verbose=0), LOGITS, atol=1e-6)
    with pytest.raises(ValueError, match=r"lacks \['age'\] and adds \['id'\]"):
        model.predict(table[["id", *FEATURES[1:]]])
    with pytest.raises(ValueError, match=r"adds \['sick'\]"):
        model.evaluate(table[[*FEATURES, "sick"]], Y)


def test_column_names_are_learnt_from_one_batch_and_saved(tmp_path):
    model, loaded, table = fixed(), fixed(), read()
    model.train_on_batch(table[FEATURES], Y)
    model.save(tmp_path / "model.pt")
    loaded.load(tmp_path / "model.pt")
    np.testing.assert_allclose(loaded.predict(table[FEATURES[::-1]], verbose=0), LOGITS, atol=1e-6)


def test_a_table_read_in_chunks():
    def chunks(features):
        return ((chunk[features], chunk["sick"]) for chunk in read(chunksize=3))

    model = fixed()
    assert model.fit(chunks(FEATURES), verbose=0).history["loss"] == pytest.approx([LOSSES.mean()])
    assert model.evaluate(chunks(FEATURES[::-1]), verbose=0) == SCORES
    inputs = (x for x, _ in chunks(FEATURES[::-1]))
    np.testing.assert_allclose(model.predict(inputs, verbose=0), LOGITS, atol=1e-6)
    with pytest.raises(ValueError, match="other columns"):
        model.fit([*chunks(FEATURES), *chunks(["id", *FEATURES[1:]])], verbose=0)


@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", nn.CrossEntropyLoss()])
@pytest.mark.parametrize("dtype", [bool, "f2", "f4", "f8", "u1", "i2", object])
def test_class_labels_of_any_numeric_type(dtype, loss):
    assert_clean(X, Y.astype(dtype), fixed(loss))
    assert_clean(X, Y.astype(dtype).tolist(), fixed(loss))


@pytest.mark.parametrize("loss", ["categorical_crossentropy", nn.CrossEntropyLoss()])
def test_labels_from_get_dummies(loss):
    assert_clean(X, pd.get_dummies(Y), fixed(loss))


def test_views_with_negative_strides():
    assert_clean(X[::-1, ::-1].copy()[::-1, ::-1], Y[::-1].copy()[::-1])


def test_memory_maps_at_a_path_with_spaces_and_accents(tmp_path):
    folder = tmp_path / "données d'été"
    folder.mkdir()
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", Y)
    assert_clean(np.load(folder / "x.npy", mmap_mode="r"), np.load(folder / "y.npy", mmap_mode="r"))
    with pytest.raises(TypeError, match="read a file first"):
        fixed().fit(folder / "x.npy", Y)


@pytest.mark.parametrize("flip", [1, -1])
def test_read_only_uint8_images(flip):
    pixels = np.random.default_rng(0).integers(0, 256, (700, 3, 8, 8), dtype=np.uint8)[..., ::flip]
    pixels.flags.writeable = False
    model = Model(nn.Sequential(nn.Conv2d(3, 1, 8, bias=False), nn.Flatten()), device="cpu")
    kernel = np.arange(192).reshape(1, 3, 8, 8) % 5
    model.set_weights([kernel])
    model.compile("sgd", "mae", learning_rate=0)
    sums = (pixels * kernel).sum((1, 2, 3))
    assert model.fit(pixels, sums + 1, verbose=0).history["loss"] == pytest.approx([1], abs=0.05)
    np.testing.assert_allclose(model.predict(pixels, verbose=0).ravel(), sums, rtol=1e-6)


class Samples(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def tensors(x, y):
    return TensorDataset(torch.tensor(x), torch.tensor(y))


@pytest.mark.parametrize(
    "data",
    [
        Samples(X, Y),
        Stream(X, Y),
        tensors(X, Y),
        DataLoader(Samples(X, Y), 3, shuffle=True),
        DataLoader(Stream(X, Y), 3),
        DataLoader([(X[:3], Y[:3]), (X[3:], Y[3:])], batch_size=None),
        [(X[:3], Y[:3]), (X[3:], Y[3:])],
        [{"input": X[:3], "label": Y[:3]}, {"input": X[3:], "label": Y[3:]}],
    ],
)
def test_every_kind_of_x(data):
    model = fixed()
    assert model.fit(data, epochs=2, verbose=0).history["loss"] == pytest.approx([LOSSES.mean()] * 2)
    assert model.evaluate(data, verbose=0) == SCORES
    np.testing.assert_allclose(model.predict(data, verbose=0), LOGITS, atol=1e-6)


@pytest.mark.parametrize("kind", [Samples, tensors])
def test_the_sampler_picks_the_rows_of_fit_and_drop_last_is_honoured(kind):
    model, picked = fixed(), DataLoader(kind(X, Y), 2, sampler=SubsetRandomSampler([3, 0, 1]))
    assert model.fit(picked, verbose=0).history["loss"] == pytest.approx([LOSSES[[0, 1, 3]].mean()])
    with pytest.warns(UserWarning, match="leaves out 1 of its 4 rows"):
        loss, _ = model.evaluate(DataLoader(kind(X, Y), 3, shuffle=True, drop_last=True), verbose=0)
    assert loss == pytest.approx(LOSSES[:3].mean())


@pytest.mark.parametrize("kind", [Samples, tensors])
def test_the_last_rows_of_a_data_set_validate(kind):
    history = fixed().fit(kind(X, Y), validation_split=0.25, verbose=0).history
    assert history["loss"] + history["val_loss"] == pytest.approx([LOSSES[:3].mean(), LOSSES[3]])


@pytest.mark.parametrize("kind", [Samples, tensors])
def test_a_data_set_sorted_by_class_points_to_split(kind):
    with pytest.raises(ValueError, match=r"torchfit\.split"):
        fixed().fit(kind(X.repeat(50, 0), np.arange(200) // 100), validation_split=0.25, verbose=0)


@pytest.mark.parametrize("kind", [Samples, Stream, tensors])
def test_batch_norm_never_gets_a_lone_last_row(kind):
    model = Model(nn.BatchNorm1d(4, momentum=None), device="cpu")
    model.compile(loss="mse")
    model.fit(kind(X, X), batch_size=3, verbose=0)
    np.testing.assert_allclose(model.module.running_mean, X.mean(0), rtol=1e-6)
    if kind is not Stream:
        with pytest.raises(ValueError, match="drop_last=True"):
            model.fit(DataLoader(kind(X, X), 3), verbose=0)
        assert model.module.num_batches_tracked == 1


def fitted_on(frame):
    model = fixed()
    model.fit(frame, Y, verbose=0)
    return model


def test_a_single_row_of_a_frame_is_read_by_name():
    model, row = fitted_on(read()[FEATURES]), read()[FEATURES[::-1]].iloc[2]
    np.testing.assert_allclose(model.predict(row, verbose=0), LOGITS[2:3], atol=1e-6)
    watching = LambdaCallback(on_predict_batch_end=lambda *_: None)
    np.testing.assert_allclose(model.predict(row, verbose=0, callbacks=watching), LOGITS[2:3], atol=1e-6)
    np.testing.assert_allclose(model.predict_on_batch(row), LOGITS[2:3], atol=1e-6)
    with pytest.raises(ValueError, match=r"lacks \['age'\]"):
        model.predict(row.drop("age"))


@pytest.mark.parametrize(
    "labels", [pd.MultiIndex.from_product([list("abcde"), ["mean"]]), pd.Index(range(2020, 2025))]
)
def test_columns_whose_labels_are_not_text(labels):
    frame = pd.DataFrame(X, columns=labels[:4])
    model = fitted_on(frame)
    np.testing.assert_allclose(model.predict(frame.iloc[:, ::-1], verbose=0), LOGITS, atol=1e-6)
    with pytest.raises(ValueError, match="other columns"):
        model.predict(pd.DataFrame(X, columns=labels[1:]))


def test_columns_that_share_a_name_must_keep_their_order():
    frame = pd.DataFrame(X, columns=list("aabc"))
    model = fitted_on(frame)
    np.testing.assert_allclose(model.predict(frame, verbose=0), LOGITS, atol=1e-6)
    with pytest.raises(ValueError, match=r"\['a'\] occur more than once"):
        model.fit(frame.iloc[:, ::-1], Y)
    with pytest.raises(ValueError, match=r"lacks \['a'\] and adds \['b'\]"):
        model.predict(pd.DataFrame(X, columns=list("abbc")))


@pytest.mark.parametrize(
    "arguments", [lambda x: (x, Y), lambda x: (torch.tensor(x), Y), lambda x: (DataLoader(tensors(x, Y), 2),)]
)
def test_infinity_is_named_when_training_diverges(arguments):
    with pytest.raises(NonFiniteError, match="`x` holds infinity in row 2, column 0") as caught:
        fixed().fit(*arguments(np.where(X == 52, -np.inf, X)), verbose=0)
    assert "learning rate" not in str(caught.value)


def test_infinity_that_the_module_expects_passes():
    model = Model(nn.Sequential(nn.Softmax(-1), nn.Linear(2, 1, bias=False)), device="cpu")
    model.set_weights([np.array([[2, 5]])])
    model.compile(loss="mae")
    assert model.fit(np.array([[0, -np.inf]]), np.zeros(1), verbose=0).history["loss"] == [2]


IDS = pd.DataFrame({"price": [0.5, 1.5], "product": [5, 100_100_037]})


@pytest.mark.parametrize("x", [IDS, IDS.to_numpy(), torch.tensor(IDS.to_numpy())])
@pytest.mark.parametrize("call", ["fit", "evaluate", "predict", "predict_on_batch"])
def test_ids_that_float32_rounds_are_named(call, x):
    model = Model(nn.Linear(2, 1), device="cpu")
    model.compile(loss="mae")
    with pytest.warns(UserWarning, match="Column 1 of `x`.*100100037 becomes 100100040"):
        getattr(model, call)(*[x] if "predict" in call else [x, np.zeros(2)])


def test_large_numbers_that_lose_nothing_of_note_pass():
    ids = IDS[["product"]]
    assert Model(nn.Identity(), "cpu").predict(ids, verbose=0).tolist() == [[5], [100_100_037]]
    assert Model(nn.Identity(), "cpu").predict(IDS + 0.25, verbose=0)[1, 1] == np.float32(100_100_037.25)
    wide = Model(nn.PReLU().double(), "cpu")
    assert wide.predict(IDS, verbose=0)[1, 1] == 100_100_037


HOLES = np.array([[1, np.nan], [2, 3], [np.nan, np.nan], [4, 5]])


@pytest.mark.parametrize(
    "y",
    [
        HOLES,
        np.ma.masked_invalid(HOLES),
        pd.DataFrame(HOLES).convert_dtypes(),
        np.where(np.isnan(HOLES), None, HOLES).tolist(),
    ],
)
@pytest.mark.parametrize("weight", [np.array([0, 1, 0, 2]), torch.tensor(~np.isnan(HOLES)).float()])
def test_a_target_may_be_missing_where_it_weighs_0(y, weight):
    np.testing.assert_array_equal(next(open_source(X, y, weight, training=True).batches()).y, HOLES)
    with pytest.raises(ValueError, match=r"`y` has missing values.*1 in all.*row 0, column 1"):
        open_source(X, y, [1, 1, 0, 1], training=True)


def test_each_output_may_be_missing_where_its_own_weight_is_0():
    y = {"a": HOLES[:, 0], "b": HOLES[:, 1]}
    batch = as_batch(X, y, {"a": [1, 1, 0, 1], "b": [0, 1, 0, 1]})
    assert batch.y["b"].isnan().tolist() == [True, False, True, False]
    with pytest.raises(ValueError, match=r"`y\['b'\]` has missing values"):
        as_batch(X, y, {"a": [0, 1, 0, 1], "b": [1, 1, 0, 1]})
