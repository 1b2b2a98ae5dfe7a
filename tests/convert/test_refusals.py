"""Files that cannot be converted get a clear error, and nothing in them runs."""

import ast
import contextlib
import copy
import json
import random
import warnings
import zipfile

import h5py
import numpy as np
import pytest

import torchfit
from tests.convert.support import (
    chain,
    convert,
    functional,
    keras,
    layer,
    layers,
    normal,
    sequential,
    write_h5,
)
from torchfit._convert import files
from torchfit._convert.files import ConversionError

DENSE = {"d": {"kernel": np.ones((2, 1))}}


def dense(name="d", **options):
    return layer("Dense", name, **{"units": 1, "use_bias": False} | options)


@pytest.mark.usefixtures("listed_in_process")
def test_one_error_lists_all_that_is_unknown(tmp_path):
    inner = {"class_name": "Sequential", "config": {"name": "inner", "layers": [layer("Capsule", "caps")]}}
    config = sequential(
        (2,), dense(activation="snake"), layer("Lambda", "double", function=["4wEAAA", None, None]), inner,
        dense("e", lora_rank=4, kernel_regularizer={"class_name": "Mine", "config": {}}),
        layer("LSTM", "lstm", units=2, time_major=True), layer("GRU", "gru", units=2, activation="snake"),
        layer("UpSampling2D", "up", interpolation="lanczos3"),
    )  # fmt: skip
    with pytest.raises(ConversionError) as caught:
        convert(write_h5(tmp_path / "m.h5", config))
    expected = [
        ("activation snake", "snake"), ("Python code", "double"), ("'caps' (Capsule)", "Capsule"),
        ("lora_rank=4, kernel_regularizer='Mine'", "e"), ("time_major=True", "lstm"), ("snake", "gru"),
        ("interpolation='lanczos3'", "up"),
    ]  # fmt: skip
    for line, (what, key) in zip(str(caught.value).splitlines()[1:], expected, strict=True):
        assert what in line
        assert f"custom_layers={{{key!r}: factory}}" in line


def test_a_lambda_does_not_run(tmp_path):
    marker = str(tmp_path / "ran")
    theirs = chain(
        (2,), layers.Lambda(lambda x, path: open(path, "w").close() or x, (2,), arguments={"path": marker})
    )
    theirs.save(tmp_path / "m.keras")
    (tmp_path / "ran").unlink(missing_ok=True)
    with pytest.raises(ConversionError, match="Python code, which is never run"):
        convert(tmp_path / "m.keras")
    assert not (tmp_path / "ran").exists()


def test_a_class_of_the_users_is_not_taken_for_the_layer_of_that_name():
    class Dropout(layers.Layer):
        def call(self, x):
            return 2 * x

    with pytest.raises(ConversionError, match=r"\(Dropout\) is not a layer that torchfit knows"):
        convert(chain((2,), Dropout()))


NAMES = [
    '"""; boom() #',
    "a\nboom()",
    "class",
    "forward",
    "self",
    "torch",
    "F",
    "nn",
    "1",
    "é",
    "\0 0\0",
    "x",
    "len",
]


@pytest.mark.usefixtures("listed_in_process")
@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text(name, tmp_path):
    inner = functional((2,), layer("Dropout", name + " ", [["in", 0, 0, {}]], rate=0.5), name=name + "m")
    inner |= {"name": name + "m", "inbound_nodes": [[[name, 0, 0, {}]]]}
    config = functional(
        (2,), inner, layer("Reshape", name + "!", [[name + "m", 0, 0, {}]], target_shape=[2, 1])
    )
    config["config"]["layers"][0]["name"], config["config"]["input_layers"] = name, [[name, 0, 0]]
    config["config"]["output_layers"] = {name: [name + "!", 0, 0], "other": [name + "m", 0, 0]}
    model, x = convert(write_h5(tmp_path / "m.h5", config)), normal(3, 2)
    np.testing.assert_array_equal(model.predict(x, verbose=0)[name], x[..., None])
    assert "boom" not in {
        ast.unparse(one.func) for one in ast.walk(ast.parse(model.source)) if type(one) is ast.Call
    }


@pytest.mark.usefixtures("listed_in_process")
@pytest.mark.parametrize("value", ["boom()", ["boom()", 1], {"boom()": 1, "2": 2}])
@pytest.mark.parametrize(
    ("kind", "option"), [("RepeatVector", "n"), ("Cropping1D", "cropping"), ("ReLU", "max_value")]
)
def test_text_is_refused_where_a_number_belongs(kind, option, value, tmp_path):
    with pytest.raises(ConversionError, match=f"has {option}="):
        convert(write_h5(tmp_path / "m.h5", sequential((2,), layer(kind, "a", **{option: value}))))


@pytest.mark.usefixtures("listed_in_process")
def test_text_is_refused_as_a_mask_and_behind_a_harmless_argument(tmp_path):
    masked = layer("GlobalAveragePooling1D", "a", [["in", 0, 0, {"mask": "boom()"}]])
    hidden = layer("RepeatVector", "b", [["in", 0, 0, {"n": 1}]], n="boom()")
    config = functional((2, 2), masked, layer("TimeDistributed", "c", [["in", 0, 0, {}]], layer=hidden))
    with pytest.raises(ConversionError, match=r"(?s)has mask='boom.*has n='boom"):
        convert(write_h5(tmp_path / "m.h5", config))


@pytest.mark.usefixtures("listed_in_process")
def test_a_setting_cannot_ask_for_gigabytes(tmp_path):
    config = sequential((10**9,), layer("Normalization", "a", mean=0, variance=1))
    with pytest.raises(ConversionError, match="values that it does not hold"):
        convert(write_h5(tmp_path / "m.h5", config))


def _link(file, other):
    file["model_weights/d/kernel"] = h5py.ExternalLink(other, "model_weights/d/kernel")


def _external(file, other):
    file.create_dataset("model_weights/d/kernel", (2, 1), "f4", external=[(other, 0, 8)])


def _virtual(file, other):
    layout = h5py.VirtualLayout((2, 1), "f8")
    layout[:] = h5py.VirtualSource(other, "model_weights/d/kernel", (2, 1))
    file.create_virtual_dataset("model_weights/d/kernel", layout)


def _huge(file, other):
    file.create_dataset("model_weights/d/kernel", (10**6, 10**6), "f4", chunks=(8, 8))


def _loop(file, other):
    file["model_weights/d/kernel"] = file["model_weights"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_link, "is a link"),
        (_external, "another file"),
        (_virtual, "another file"),
        (_huge, "20 times"),
        (_loop, "deep"),
    ],
)
def test_an_array_must_be_in_the_file(change, message, tmp_path):
    path, other = (write_h5(tmp_path / name, sequential((2,), dense()), DENSE) for name in ("a.h5", "b.h5"))
    with h5py.File(path, "a") as file:
        del file["model_weights/d/kernel"]
        change(file, str(other))
    with pytest.raises(ConversionError, match=message):
        convert(path)


def nest(depth, calls):
    config = functional((2,), layer("ReLU", "a", [["in", 0, 0, {}]]))
    for _ in range(depth):
        links = [[["in", 0, 0, {}]], *([["m", n, 0, {}]] for n in range(calls - 1))]
        config = functional((2,), config | {"name": "m", "inbound_nodes": links})
        config["config"]["output_layers"] = [["m", calls - 1, 0]]
    return config


@pytest.mark.usefixtures("listed_in_process")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (nest(21, 1), "nested more than 20 deep"),
        (nest(12, 9), "more than 10,000 times"),
        (functional((2,), layer("ReLU", "a", [["a", 0, 0, {}]])), "its own output"),
        (sequential((2,), dense(units=10**9)), r"needs weights of the shapes \[\(2, 1000000000\)\]"),
        (
            sequential((2,), layer("ReLU", "d")),
            r"needs weights of the shapes \[\], but the file has \[\(2, 1\)\]",
        ),
    ],
)
def test_an_architecture_past_the_limits_or_at_odds_with_its_weights(config, message, tmp_path):
    with pytest.raises(ConversionError, match=message):
        convert(write_h5(tmp_path / "m.h5", config, DENSE))


def test_an_archive_that_unpacks_too_far(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("metadata.json", "{}")
        archive.writestr("model.weights.h5", bytes(90 << 20))
    with pytest.raises(ConversionError, match="unpacks to more than"):
        convert(tmp_path / "m.keras")


def test_each_kind_of_wrong_file_has_its_message(tmp_path):
    class Own(keras.Model):
        def call(self, x):
            return x

    theirs, own = chain((2,), layers.Dense(1)), Own()
    own(normal(1, 2))
    theirs.save_weights(tmp_path / "m.weights.h5")
    (tmp_path / "m.json").write_text(theirs.to_json())
    for name in ("m.keras", "m.h5"):
        theirs.save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "saved_model.pb").touch()
    (tmp_path / "empty.h5").touch()
    (tmp_path / "lfs.h5").write_text("version https://git-lfs.github.com/spec/v1")
    write_h5(tmp_path / "one.h5", {}, version="1.2.2")
    messages = {"m.weights.h5": "weights but no architecture", "m.json": "architecture but no weights"}
    messages |= {
        "m.keras": "damaged",
        "m.h5": "damaged or cut short",
        "saved": "SavedModel",
        "": "neither a file",
    }
    messages |= {
        "empty.h5": "not a .keras archive",
        "lfs.h5": "git lfs pull",
        "one.h5": "Keras 1.2.2 wrote it",
    }
    for name, message in messages.items():
        with pytest.raises(ConversionError, match=message):
            convert(tmp_path / name)
    with pytest.raises(ConversionError, match=r"subclass of keras\.Model"):
        convert(own)
    with pytest.raises(FileNotFoundError):
        convert(tmp_path / "missing.h5")
    with pytest.raises(TypeError, match="a path or a Keras model"):
        convert(3)
    with pytest.raises(TypeError, match=r"torchfit\.from_keras"):
        torchfit.Model(theirs)


@pytest.mark.parametrize(
    ("script", "message"), [("import os; os._exit(3)", "crashed"), ("while 1: pass", "not listed")]
)
def test_a_crash_or_a_hang_of_the_hdf5_library_is_an_error(script, message, tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(script)
    monkeypatch.setattr(files.hdf5, "__file__", str(tmp_path / "stand_in.py"))
    monkeypatch.setattr(files, "_SECONDS_TO_INDEX", 0.3 if "while" in script else 60)
    with pytest.raises(ConversionError, match=message):
        convert(write_h5(tmp_path / "m.h5", sequential((2,), dense()), DENSE))


@pytest.fixture(scope="module")
def sound_file(tmp_path_factory):
    start = keras.Input((6,), dtype="int32")
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(
        layers.Embedding(5, 3, mask_zero=True)(start)
    )
    inner = chain(
        (6, 4), layers.Conv1D(2, 3, 2, "same", kernel_regularizer="l2"), layers.BatchNormalization()
    )
    x = layers.MaxPooling1D()(inner(layers.MultiHeadAttention(1, 2)(x, x)[:, ::1] * 2))
    theirs = keras.Model(start, layers.Dense(2, "softmax", kernel_constraint="max_norm")(layers.Flatten()(x)))
    theirs.compile("adam", "categorical_crossentropy", metrics=["accuracy", keras.metrics.AUC()])
    theirs.optimizer.build(theirs.trainable_weights)
    theirs.save(path := tmp_path_factory.mktemp("sound") / "m.h5")
    return path


def converts(path):
    with warnings.catch_warnings(), contextlib.suppress(ConversionError):
        warnings.simplefilter("ignore")
        return bool(convert(path))
    return False


def places_in(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, (dict, list)):
            yield from places_in(value)


@pytest.mark.usefixtures("listed_in_process")
@pytest.mark.parametrize("count", [40, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_changed_settings_give_only_our_own_error(sound_file, count, tmp_path):
    chance, path, outcomes = random.Random(count), tmp_path / "m.h5", set()
    odd = [
        None,
        -1,
        0,
        10**12,
        1e308,
        float("nan"),
        True,
        "",
        "boom()",
        [],
        [[]],
        {},
        [10**9] * 3,
        {"class_name": 1},
    ]
    for _ in range(count):
        path.write_bytes(sound_file.read_bytes())
        with h5py.File(path, "a") as file:
            name = chance.choice(["model_config"] * 3 + ["training_config"])
            tree = json.loads(file.attrs[name])
            (owner, key), (other, place) = chance.sample(list(places_in(tree)), 2)
            owner[key] = copy.deepcopy(chance.choice([*odd, other[place], other[place]]))
            if chance.random() < 0.2:
                del owner[key]
            file.attrs[name] = json.dumps(tree)
        outcomes.add(converts(path))
    assert outcomes == {False, True}


@pytest.mark.parametrize("count", [5, pytest.param(60, marks=pytest.mark.exhaustive)])
def test_changed_bytes_give_only_our_own_error(sound_file, count, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SECONDS_TO_INDEX", 3)
    chance, outcomes = random.Random(count), set()
    for _ in range(count):
        data = bytearray(sound_file.read_bytes())
        for _ in range(chance.choice([3, 30, 300])):
            data[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / "m.h5").write_bytes(data)
        outcomes.add(converts(tmp_path / "m.h5"))
    assert False in outcomes
