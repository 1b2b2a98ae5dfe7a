"""One network of each family in keras.applications, with BatchNorm statistics measured on data."""

import numpy as np
import pytest
import torch

from tests.convert.support import convert, keras, layers

SMALL = {"MobileNetV3Small": 33}
LARGE = {
    **dict.fromkeys(["ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "MobileNet"], 65),
    **dict.fromkeys(["MobileNetV2", "NASNetMobile", "ResNet50", "ResNet50V2", "VGG16", "VGG19"], 65),
    **dict.fromkeys(["InceptionResNetV2", "InceptionV3", "Xception"], 107),
}
CASES = [*SMALL.items(), *(pytest.param(*case, marks=pytest.mark.slow) for case in LARGE.items())]


@pytest.mark.filterwarnings("ignore:.*input_shape")
@pytest.mark.parametrize(("name", "size"), CASES)
def test_an_application_gives_the_same_logits(name, size, tmp_path):
    keras.utils.set_random_seed(0)
    options = {"classes": 7, "classifier_activation": None, "input_shape": (size, size, 3)}
    theirs = getattr(keras.applications, name)(weights=None, **options)
    random = np.random.default_rng(0)
    x = random.uniform(0, 255, (10, size, size, 3)).astype("float32")
    for layer in theirs.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(random.normal(1, 0.3, layer.beta.shape))
        elif type(layer).__name__ == "LayerScale":  # it starts so small that its block would not count
            layer.gamma.assign(random.normal(0, 0.3, layer.gamma.shape))
    with torch.no_grad():
        theirs(x, training=True)
        expected = theirs(x[:3], training=False).numpy()
    theirs.save(tmp_path / "model.keras")
    found = convert(tmp_path / "model.keras").predict(x[:3], verbose=0)
    (tmp_path / "model.keras").unlink()
    scale = np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 1e-2 * scale, "The output hardly depends on the input."
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * scale)
