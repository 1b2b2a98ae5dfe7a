"""Keras 2 files written by hand, and shorthands for the tests."""

import json

import h5py
import numpy as np
import pytest

import torchfit

keras = pytest.importorskip("keras")
layers = keras.layers


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def chain(shape, *steps, **input_options):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape, **input_options), *steps])


def convert(model, **options):
    return torchfit.from_keras(model, device="cpu", **options)


def assert_predicts_alike(ours, theirs, x):
    expected = theirs.predict(x, verbose=0)
    np.testing.assert_allclose(ours.predict(x, verbose=0), expected, rtol=1e-4, atol=1e-5)


def layer(kind, name, *calls, **config):
    return {
        "class_name": kind,
        "name": name,
        "config": {"name": name, "trainable": True, **config},
        "inbound_nodes": list(calls),
    }


def sequential(shape, *entries):
    """As Keras 2.0 wrote it: a bare list, in which the first layer has the input's shape."""
    entries[0]["config"]["batch_input_shape"] = [None, *shape]
    return {"class_name": "Sequential", "config": list(entries)}


def functional(shape, *entries, name="model"):
    start = layer("InputLayer", "in", batch_input_shape=[None, *shape])
    ends = {"input_layers": [["in", 0, 0]], "output_layers": [[entries[-1]["name"], 0, 0]]}
    return {"class_name": "Model", "config": {"name": name, "layers": [start, *entries], **ends}}


def write_h5(path, config, weights=None, version="2.2.4", **attributes):
    """`weights` holds a dict of arrays for each layer."""
    with h5py.File(path, "w") as file:
        file.attrs.update(model_config=json.dumps(config), keras_version=version, **attributes)
        outer = file.create_group("model_weights")
        outer.attrs["layer_names"] = [name.encode() for name in weights or {}]
        for name, arrays in (weights or {}).items():
            group = outer.create_group(name)
            group.attrs["weight_names"] = [key.encode() for key in arrays]
            group.update(arrays)
    return path
