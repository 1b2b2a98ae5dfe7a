"""Files that other people saved. `--keras-files` names a folder with NAME.h5 or NAME.keras, and NAME.npz.

That file holds the inputs as x0, x1 and so on, and Keras's outputs as y0, y1.
"""

import numpy as np
import pytest

import torchfit


@pytest.mark.filterwarnings("ignore:Not all of the Keras model")
def test_it_predicts_as_keras_did_and_trains_on(published_file):
    [path] = [one for end in (".h5", ".keras") if (one := published_file.with_suffix(end)).exists()]
    with np.load(published_file) as arrays:
        x, expected = ([arrays[key] for key in sorted(arrays) if key[0] == letter] for letter in "xy")
    model = torchfit.from_keras(path)
    found = model.predict(x, verbose=0)
    for ours, theirs in zip(found if expected[1:] else [found], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)

    model.compile("adam", ["mse"] * len(expected))
    model.fit(x, [y + 1 for y in expected] if expected[1:] else expected[0] + 1, verbose=0)
    learning = [one for one in model.module.parameters() if one.requires_grad]
    assert all(one in model.optimizer.state for one in learning)
