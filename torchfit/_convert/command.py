"""`python -m torchfit convert`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from torchfit._convert.converted import check_free, convert
from torchfit._convert.files import SavedKeras, failing_as
from torchfit.errors import ignored_warnings, require


def _load_in_keras(path: str, weights: str | None, saved: SavedKeras) -> Any:
    """Keras sees a file only after it has been converted, so it holds nothing but known layers."""
    is_old = saved.version < (3,) and importlib.util.find_spec("tf_keras") is not None
    if not is_old and importlib.util.find_spec("tensorflow") is None:
        os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = require("tf_keras" if is_old else "keras", "--verify")
    with failing_as(f"Keras {keras.__version__} cannot open it, so leave out --verify"), ignored_warnings():
        if path.endswith(".json"):
            model = keras.models.model_from_json(Path(path).read_text(encoding="utf-8"))
        else:
            model = keras.models.load_model(path, compile=False)
        if weights is not None:
            model.load_weights(weights)
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchfit")
    about = "Write a Keras model as model.py, which defines Net, and weights.pt."
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "convert", help=about, description=about
    )
    command.add_argument("model", help="a .keras or .h5 file, or a JSON architecture")
    command.add_argument("folder", help="where to write; no file is overwritten")
    command.add_argument("--weights", help="the file of weights for a JSON architecture")
    command.add_argument("--verify", action="store_true", help="compare the predictions with those of Keras")
    given = parser.parse_args(arguments)
    reference = (lambda saved: _load_in_keras(given.model, given.weights, saved)) if given.verify else None
    try:
        check_free(Path(given.folder))
        model, notes = convert(given.model, given.weights, {}, reference, "cpu", compiles=False)
        model.save_code(given.folder)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(str(error))
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote model.py and weights.pt to {given.folder}, with {model.count_params():,} parameters.")
