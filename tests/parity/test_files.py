"""Files that real Keras wrote."""

import pytest
from torch import nn

import torchfit

keras = pytest.importorskip("keras")


@pytest.mark.parametrize("method", ["load", "load_weights"])
@pytest.mark.parametrize("name", ["model.keras", "model.h5", "model.weights.h5"])
def test_a_keras_file_is_named_as_such_whatever_it_is_called(tmp_path, name, method):
    theirs = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    (theirs.save_weights if "weights" in name else theirs.save)(tmp_path / name)
    model = torchfit.Model(nn.Linear(3, 1))
    model.compile(loss="mse")
    with pytest.raises(ValueError, match=r"torchfit.from_keras"):
        getattr(model, method)((tmp_path / name).rename(tmp_path / "file"))
