"""Augmentation against Keras. Its lookup layers need TensorFlow, so their files are written by hand."""

import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import torch

from tests.convert.support import (
    assert_predicts_alike,
    chain,
    convert,
    layer,
    layers,
    normal,
    sequential,
    write_h5,
)

pytestmark = pytest.mark.usefixtures("listed_in_process")
IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 7, 9, 3)).astype("float32")


def augmented(theirs, x=IMAGES):
    return convert(theirs, verify=False).module.train()(torch.tensor(x))


# A range of one value leaves nothing to chance.
FIXED = {
    "rotation": lambda **fill: layers.RandomRotation((0.1, 0.1), **fill),
    "zoom": lambda **fill: layers.RandomZoom((0.3, 0.3), (-0.2, -0.2), **fill),
    "translation": lambda **fill: layers.RandomTranslation((2 / 7, 2 / 7), (-1 / 3, -1 / 3), **fill),
}


@pytest.mark.parametrize("mode", ["reflect", "nearest", "constant"])
@pytest.mark.parametrize("name", FIXED)
def test_an_image_moves_as_in_keras(name, mode):
    theirs = chain((7, 9, 3), FIXED[name](fill_mode=mode, fill_value=9.0))
    torch.testing.assert_close(augmented(theirs), theirs(IMAGES, training=True), rtol=0, atol=0.02)


def test_colours_flips_and_crops():
    brighter = chain((7, 9, 3), layers.RandomBrightness((0.2, 0.2)))
    np.testing.assert_allclose(augmented(brighter), np.clip(IMAGES + 51, 0, 255), atol=1e-3)

    many = np.tile(IMAGES[:1] / 4 + 100, (300, 1, 1, 1))
    factors = augmented(chain((7, 9, 3), layers.RandomContrast((0.2, 0.5))), many).std((1, 2))[:, 0]
    factors /= many[0, ..., 0].std(ddof=1)
    np.testing.assert_allclose([factors.min(), factors.max()], [0.8, 1.5], atol=0.03)

    flipped = augmented(chain((7, 9, 3), layers.RandomFlip("horizontal")), many).numpy()
    counts = [(flipped == one).all((1, 2, 3)).sum() for one in (many, many[:, :, ::-1])]
    assert sum(counts) == 300
    assert min(counts) > 100

    crop = augmented(chain((7, 9, 3), layers.RandomCrop(4, 5))).numpy()
    assert any((crop == IMAGES[:, a : a + 4, b : b + 5]).all() for a in range(4) for b in range(5))


def test_bytes_are_scaled_as_floats():
    theirs = chain((7, 9, 3), layers.Resizing(5, 4), layers.Rescaling(1 / 255))
    assert_predicts_alike(convert(theirs), theirs, IMAGES.astype("uint8"))


@pytest.mark.parametrize("mode", ["int", "one_hot", "multi_hot", "count"])
def test_numbers_become_categories(mode):
    steps = [layers.Discretization([-0.5, 0.0, 1.0], output_mode=mode)]
    theirs = chain((5,), *steps, *[layers.CategoryEncoding(4, "count")] * (mode == "int"))
    assert_predicts_alike(convert(theirs), theirs, normal(6, 5).round(1))


def test_integers_are_looked_up_inside_the_module(tmp_path):
    config = sequential(
        (4,),
        layer("IntegerLookup", "ids", vocabulary=[30, 7, 500], mask_token=0, oov_token=-1, num_oov_indices=2),
    )
    found = convert(write_h5(tmp_path / "m.h5", config)).predict(
        np.array([[7, 0, 500, 30], [8, 9, 501, -3]]), verbose=0
    )
    assert found.tolist() == [[4, 0, 5, 3], [1, 2, 2, 2]]


def test_strings_get_an_encoder_and_stay_text(tmp_path):
    words = ["a, b", "'); boom(#", '"', "\\", "line\nbreak", "é" * 200, *map(str, range(100))]
    config = sequential(
        (1,), layer("StringLookup", "ids", vocabulary=words, oov_token="[UNK]", output_mode="one_hot")
    )
    model = pickle.loads(pickle.dumps(convert(write_h5(tmp_path / "m.h5", config))))
    found = model.predict(model.encode(np.array([["other"], *([word] for word in words)])), verbose=0)
    np.testing.assert_array_equal(found, np.eye(len(words) + 1))


@pytest.mark.parametrize(
    ("options", "tokens", "expected"),
    [
        ({"output_sequence_length": 4}, "\n[UNK]\nthe\ncat\nÉtÉ", [[2, 3, 2, 1], [4, 0, 0, 0]]),
        ({"output_mode": "count", "ngrams": 2}, "[UNK]\nthe\ncat the", [[6, 2, 1], [1, 0, 0]]),
        ({"output_mode": "tf_idf"}, "[UNK]\nthe\ncat", [[1, 4, 3], [0.5, 0, 0]]),
    ],
)
def test_text_is_split_and_looked_up(options, tokens, expected, tmp_path):
    options = {"standardize": "lower_and_strip_punctuation", "split": "whitespace", **options}
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        group = file.create_group("layers/text_vectorization/vars")
        group.update({"idf_weights": [0.5, 2, 3]} if options.get("output_mode") == "tf_idf" else {})
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        archive.writestr(
            "config.json", json.dumps(sequential((1,), layer("TextVectorization", "text", **options)))
        )
        archive.writestr("metadata.json", '{"keras_version": "3.10.0"}')
        archive.writestr("assets/layers/text_vectorization/vocabulary.txt", tokens)
        archive.write(tmp_path / "weights.h5", "model.weights.h5")
    model = convert(tmp_path / "m.keras")
    assert model.predict(model.encode(["The c-at,  the\tdog ran.", "ÉTÉ"]), verbose=0).tolist() == expected
