"""Each way in which Keras has saved a model. The oldest are written by hand and checked against NumPy."""

import base64
import json
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from tests.convert.support import (
    assert_predicts_alike,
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

pytestmark = pytest.mark.usefixtures("listed_in_process")


@pytest.fixture(scope="module")
def nested():
    inner = chain(
        (5, 2), layers.BatchNormalization(), layers.Dense(3), layers.BatchNormalization(trainable=False)
    )
    start = keras.Input((5, 2))
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(inner(start))
    model = keras.Model(start, layers.MultiHeadAttention(2, 3)(x, x))
    model.set_weights([np.abs(normal(*one.shape, seed=n)) for n, one in enumerate(model.get_weights())])
    return model


@pytest.mark.parametrize("form", ["keras", "h5", "folder", "json", "json and h5", "windows"])
def test_every_container_gives_the_same_model(nested, form, tmp_path):
    path, options = tmp_path / ("model.h5" if "h5" in form else "model.keras"), {}
    nested.save(path)
    if "json" in form:
        if form == "json":
            nested.save_weights(path := tmp_path / "model.weights.h5")
        options["weights"] = path
        (path := tmp_path / "model.json").write_text(nested.to_json())
    elif form in ("folder", "windows"):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path := tmp_path / "folder")
    if form == "windows":
        with h5py.File(path / "model.weights.h5", "a") as file:
            for name in list(file["layers"]):
                file.move(f"layers/{name}", f"layers\\{name}")
    assert_predicts_alike(convert(path, **options), nested, normal(3, 5, 2))


def test_a_file_is_read_without_keras(nested, tmp_path):
    nested.save(tmp_path / "model.keras")
    script = "import sys; sys.modules['keras'] = None; import torchfit; torchfit.from_keras(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.keras"], check=True)


def test_inputs_and_outputs_keep_their_names():
    a, b = keras.Input((3,), name="price"), keras.Input((2,), name="size")
    joined = layers.Concatenate()([a, b])
    heads = layers.Dense(1, name="score")(joined), layers.Dense(2, name="kind")(joined)
    x = {"size": normal(4, 2), "price": normal(4, 3)}
    listed, named = (
        keras.Model([a, b], heads),
        keras.Model({"size": b, "price": a}, {"s": heads[0], "k": heads[1]}),
    )
    expected = named.predict(x, verbose=0)
    score, kind = outputs = convert(listed).predict([x["price"], x["size"]], verbose=0)
    assert outputs._fields == ("score", "kind")
    found = convert(named).predict(x, verbose=0)
    for ours, key in [(score, "s"), (kind, "k"), (found["s"], "s"), (found["k"], "k")]:
        np.testing.assert_allclose(ours, expected[key], atol=1e-6)


def test_a_layer_that_two_inner_models_share_stays_one(tmp_path):
    shared, start = layers.Dense(3, name="shared"), keras.Input((3,))
    x = chain((3,), shared, layers.Dense(3))(chain((3,), layers.Dense(3), shared)(start))
    theirs = keras.Model(start, x)
    ours = convert(theirs)
    assert ours.count_params() == theirs.count_params() == 36


@pytest.mark.parametrize(("version", "slope"), [("2.1.4", 0.2), ("3.0.0", 1 / 6)])
def test_a_gru_without_reset_after_and_the_hard_sigmoid_of_its_version(version, slope, tmp_path):
    kernel, recurrent, bias, x = normal(2, 9), normal(3, 9, seed=1), normal(9), normal(4, 5, 2)
    config = sequential((5, 2), layer("GRU", "gru", units=3, recurrent_activation="hard_sigmoid"))
    weights = {"gru": {"gru_7/kernel:0": kernel, "gru_7/recurrent_kernel:0": recurrent, "gru_7/bias:0": bias}}
    h = np.zeros((4, 3))
    for step in x.transpose(1, 0, 2) @ kernel.astype(float) + bias:
        z, r = np.split(np.clip(slope * (step[:, :6] + h @ recurrent[:, :6]) + 0.5, 0, 1), 2, 1)
        h = z * h + (1 - z) * np.tanh(step[:, 6:] + (r * h) @ recurrent[:, 6:])
    found = convert(write_h5(tmp_path / "m.h5", config, weights, version)).predict(x, verbose=0)
    np.testing.assert_allclose(found, h, atol=1e-5)


def test_keras_2_passes_a_mask_through_a_recurrent_layer_and_needs_every_mask_in_a_sum(tmp_path):
    config = functional(
        (3, 1),
        layer("Masking", "zero", [["in", 0, 0, {}]], mask_value=0.0),
        layer("Masking", "two", [["in", 0, 0, {}]], mask_value=2.0),
        layer("Add", "sum", [["zero", 0, 0, {}], ["two", 0, 0, {}]]),
        layer(
            "SimpleRNN",
            "rnn",
            [["sum", 0, 0, {}]],
            units=1,
            activation="linear",
            use_bias=False,
            return_sequences=True,
        ),
        layer("GlobalAveragePooling1D", "mean", [["rnn", 0, 0, {}]]),
    )
    weights = {"rnn": {"kernel": np.ones((1, 1)), "recurrent_kernel": np.ones((1, 1))}}
    x = np.array([[1, 0, 3], [2, 5, 0]], "float32")[..., None]
    found = convert(write_h5(tmp_path / "m.h5", config, weights)).predict(x, verbose=0)
    np.testing.assert_allclose(found, [[(2 + 8) / 2], [10]])


@pytest.mark.parametrize("first_call", [0, 1])
def test_the_calls_of_an_inner_model_may_count_from_one(first_call, tmp_path):
    inner = functional((2,), layer("Dense", "d", [["in", 0, 0, {}]], units=2, use_bias=False), name="inner")
    inner |= {"name": "inner", "inbound_nodes": [[["in", 0, 0, {}]], [["inner", first_call, 0, {}]]]}
    config, kernel, x = functional((2,), inner), normal(2, 2), normal(3, 2)
    config["config"]["output_layers"] = [["inner", first_call + 1, 0]]
    model = convert(write_h5(tmp_path / "m.h5", config, {"inner": {"d/kernel:0": kernel}}))
    np.testing.assert_allclose(model.predict(x, verbose=0), x @ kernel @ kernel, atol=1e-6)


def test_the_operations_of_tensorflow(tmp_path):
    def call(name, function, *node):
        return layer("TFOpLambda", name, list(node), function=function)

    form = {"block_size": {"i": "2"}, "data_format": {"s": base64.b64encode(b"NHWC").decode()}}
    everything = {"start": None, "stop": None, "step": None}
    config = functional(
        (2, 3, 8),
        layer(
            "TensorFlowOpLayer",
            "up",
            [["in", 0, 0, {}]],
            node_def={"op": "DepthToSpace", "attr": form},
            constants={},
        ),
        layer(
            "TensorFlowOpLayer",
            "less",
            [["up", 0, 0, {}]],
            node_def={"op": "Sub"},
            constants={"0": [1.0, 2.0]},
        ),
        call("twice", "math.multiply", "_CONSTANT_VALUE", -1, 2.0, {"y": ["less", 0, 0], "name": None}),
        call(
            "turned",
            "__operators__.getitem",
            "twice",
            0,
            0,
            {"slice_spec": [everything, everything | {"step": -1}]},
        ),
        call("shape", "compat.v1.shape", "turned", 0, 0, {"out_type": "int32"}),
        call("rows", "__operators__.getitem", "shape", 0, 0, {"slice_spec": 0}),
        call("flat", "reshape", "turned", 0, 0, {"shape": [["rows", 0, 0], -1]}),
    )
    x = normal(5, 2, 3, 8)
    up = x.reshape(5, 2, 3, 2, 2, 2).transpose(0, 1, 3, 2, 4, 5).reshape(5, 4, 6, 2)
    found = convert(write_h5(tmp_path / "m.h5", config, version="2.4.0")).predict(x, verbose=0)
    np.testing.assert_allclose(found, (2 * ([1, 2] - up))[:, ::-1].reshape(5, -1), atol=1e-5)


def test_a_kernel_from_theano_is_turned_round(tmp_path):
    config = sequential((4, 1), layer("Conv1D", "conv", filters=1, kernel_size=[2], use_bias=False))
    weights = {"conv": {"kernel": np.array([1.0, 10.0]).reshape(2, 1, 1)}}
    model = convert(write_h5(tmp_path / "m.h5", config, weights, backend="theano"))
    found = model.predict(np.arange(4.0).reshape(1, 4, 1), verbose=0)
    np.testing.assert_allclose(found.ravel(), np.convolve(np.arange(4), [1, 10], "valid"))


def test_a_separate_file_of_weights_goes_by_position_when_its_names_differ(tmp_path):
    config = sequential(
        (2,), layer("Dense", "a", units=2, use_bias=False), layer("Dense", "b", units=2, use_bias=False)
    )
    (tmp_path / "m.json").write_text(json.dumps(config | {"keras_version": "2.2.4"}))
    first, second, x = normal(2, 2), normal(2, 2, seed=1), normal(3, 2)
    write_h5(tmp_path / "w.h5", config, {"z": {"kernel": first}, "y": {"kernel": second}})
    found = convert(tmp_path / "m.json", weights=tmp_path / "w.h5").predict(x, verbose=0)
    np.testing.assert_allclose(found, x @ first @ second, atol=1e-6)
