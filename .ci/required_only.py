"""Runs where only the required dependencies exist: the core works, and the rest says what to install."""

import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import torchfit
from torchfit import callbacks

assert torchfit.__file__.startswith(sys.prefix), f"torchfit came from {torchfit.__file__}."
assert not any(map(find_spec, ["joblib", "matplotlib", "pandas", "safetensors", "scipy", "sklearn"]))
assert files(torchfit).joinpath("py.typed").is_file()
assert any(file.name.endswith(".jinja") for file in files(torchfit).joinpath("reports").iterdir())

x = np.random.default_rng(0).normal(size=(600, 3))
y = x.argmax(axis=1)
train, validation, test = torchfit.split(x, y)


def build_model():
    model = torchfit.Model(nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 3)))
    metrics = ["accuracy", "auc", MulticlassAccuracy(3, average="micro")]
    model.compile(loss="sparse_categorical_crossentropy", metrics=metrics, learning_rate=0.03)
    return model


torchfit.set_random_seed(0)
model = build_model()
keepers = [
    callbacks.EarlyStopping(patience=3),
    callbacks.CSVLogger("log.csv"),
    callbacks.BackupAndRestore("b"),
]
history = model.fit(train, epochs=5, validation_data=validation, callbacks=keepers, verbose=1)
_, accuracy, _, same_accuracy = model.evaluate(test)
hits = np.mean(model.predict(test).argmax(axis=1) == y[test.indices])
assert hits > 0.9
assert np.allclose([accuracy, same_accuracy], hits)

model.save("model.pt")
loaded = build_model()
loaded.load("model.pt")
assert np.array_equal(loaded.predict_proba(x), model.predict_proba(x))


def check_asks_for(packages, feature):
    try:
        feature()
    except ModuleNotFoundError as error:
        message = str(error)
    else:
        message = "It ran."
    assert any(f"pip install {package}" in message for package in packages.split()), message


def round_trip(path):
    model.save_weights(path)
    model.load_weights(path)


check_asks_for("matplotlib", history.plot)
check_asks_for("matplotlib", model.find_learning_rate(train).plot)
Path("model.h5").write_bytes(b"\x89HDF")
check_asks_for("h5py", lambda: torchfit.from_keras("model.h5"))
check_asks_for("pandas", history.to_dataframe)
check_asks_for("safetensors", lambda: round_trip("weights.safetensors"))
check_asks_for("tensorboard", lambda: model.fit(train, callbacks=[callbacks.TensorBoard("logs")]))
check_asks_for("mlflow", lambda: model.fit(train, callbacks=[callbacks.MLflow()]))
check_asks_for("wandb", lambda: model.fit(train, callbacks=[callbacks.WandB(mode="offline")]))
check_asks_for("optuna", lambda: callbacks.OptunaPruning(None))
check_asks_for("scipy", lambda: model.report(test))
check_asks_for("scipy", lambda: torchfit.compare(model, loaded, test))
check_asks_for("scikit-learn", lambda: torchfit.cross_validate(build_model, x, y))
check_asks_for("scikit-learn", lambda: torchfit.sklearn.Classifier(build_model))
