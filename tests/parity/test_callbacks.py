"""The order of hooks, their logs and each callback's decisions, beside real Keras."""

import csv
import inspect
import os
import random

import numpy as np
import pytest
import torch

import torchfit

keras = pytest.importorskip("keras")

X = np.linspace(-1, 1, 12, dtype="float32").reshape(6, 2)
Y = X.sum(axis=1, keepdims=True) ** 2
HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]


@pytest.mark.parametrize("name", sorted({*torchfit.callbacks.__all__} - {"MLflow", "OptunaPruning", "WandB"}))
def test_arguments_have_the_same_names_order_and_defaults(name):
    def arguments(library):
        parameters = inspect.signature(getattr(library.callbacks, name)).parameters.values()
        return [(one.name, one.default) for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]

    assert arguments(torchfit) == arguments(keras)


def build(library, **optimizer_arguments):
    if library is keras:
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((2,)), layer])
    else:
        model = torchfit.Model(torch.nn.Linear(2, 1, bias=False), device="cpu")
        torch.nn.init.ones_(model.module.weight)
    model.compile(optimizer=library.optimizers.SGD(0.1, **optimizer_arguments), loss="mse", metrics=["mae"])
    return model


def fit(model, callbacks, **arguments):
    arguments = {"validation_data": (X, Y), "shuffle": False, "verbose": 0, **arguments}
    history = model.fit(X, Y, callbacks=callbacks, **arguments)
    return {**history.history, "epoch": history.epoch, "weights": model.get_weights()[0].ravel().tolist()}


def agree(run):
    expected, actual = run(keras), run(torchfit)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert actual[key] == pytest.approx(value, rel=1e-5, abs=1e-7), key


def script(library, seed):
    """Replaces val_loss with a slowly falling series that has ties and setbacks."""
    draw = random.Random(seed)
    losses = [draw.randrange(5) / 4 + 1 - epoch // 2 / 4 for epoch in range(10)]
    return library.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(val_loss=losses[epoch])
    )


@pytest.mark.parametrize("verb", ["fit", "evaluate", "predict"])
def test_hooks_come_in_the_same_order_with_the_same_logs(verb):
    def run(library):
        calls = []

        def recorder(name):
            def hook(self, *arguments, logs=None):
                numbers = [value for value in arguments if isinstance(value, int)]
                logs = next((value for value in arguments if not isinstance(value, int)), logs) or {}
                calls.append(
                    ((name, *numbers), {key: torch.as_tensor(logs[key]).sum().item() for key in logs})
                )

            return hook

        hooks = {name: recorder(name) for name in HOOKS if not name.startswith("on_batch")}
        callback, model = type("Recorder", (library.callbacks.Callback,), hooks)(), build(library)
        if verb == "fit":
            fit(model, [callback], batch_size=4, epochs=2, validation_freq=2)
        else:
            data = (X, Y) if verb == "evaluate" else (X,)
            getattr(model, verb)(*data, batch_size=4, callbacks=[callback], verbose=0)
        return calls, callback.params

    (expected, expected_params), (actual, actual_params) = run(keras), run(torchfit)
    assert [call for call, _ in actual] == [call for call, _ in expected]
    assert [logs for _, logs in actual] == [pytest.approx(logs, rel=1e-5) for _, logs in expected]
    assert actual_params == expected_params


@pytest.mark.parametrize("seed", range(12))
def test_early_stopping(seed):
    draw = random.Random(seed)
    arguments = {
        "patience": draw.randrange(5),
        "min_delta": draw.choice([0, 0.25]),
        "mode": draw.choice(["auto", "auto", "max"]),
        "baseline": draw.choice([None, 1.0]),
        "start_from_epoch": draw.choice([0, 2]),
        "restore_best_weights": seed % 3 > 0,
    }

    def run(library):
        stopper = library.callbacks.EarlyStopping(**arguments)
        result = fit(build(library), [script(library, seed), stopper], epochs=10)
        return result | {
            name: getattr(stopper, name) for name in ("stopped_epoch", "best", "best_epoch", "wait")
        }

    agree(run)


@pytest.mark.parametrize("seed", range(8))
def test_reduce_lr_on_plateau(seed):
    draw = random.Random(seed)
    arguments = {
        "patience": draw.randrange(3),
        "cooldown": draw.randrange(4),
        "min_lr": draw.choice([0, 0.03]),
    }

    def run(library):
        reducer = library.callbacks.ReduceLROnPlateau(factor=0.5, **arguments)
        result = fit(build(library), [script(library, seed), reducer], epochs=10)
        return result | {name: getattr(reducer, name) for name in ("best", "wait", "cooldown_counter")}

    agree(run)


@pytest.mark.parametrize("schedule", [lambda epoch, rate: rate / 2, lambda epoch: 0.3 / epoch])
def test_learning_rate_scheduler(schedule):
    def run(library):
        return fit(
            build(library), [library.callbacks.LearningRateScheduler(schedule)], initial_epoch=1, epochs=4
        )

    agree(run)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("{epoch:02d}-{val_loss:.2f}", {}),
        ("{epoch}", {"save_best_only": True}),
        ("{epoch}", {"save_best_only": True, "mode": "max", "initial_value_threshold": 1.5}),
        ("{epoch}-{batch}-{loss:.2f}", {"save_freq": 3}),
    ],
)
def test_model_checkpoint(tmp_path, name, arguments):
    for library in (keras, torchfit):
        path = str(tmp_path / library.__name__ / f"{name}.weights.h5")
        checkpoint = library.callbacks.ModelCheckpoint(path, save_weights_only=True, **arguments)
        fit(build(library), [script(library, 1), checkpoint], epochs=6, batch_size=4)
    assert sorted(os.listdir(tmp_path / "torchfit")) == sorted(os.listdir(tmp_path / "keras"))


@pytest.mark.parametrize("arguments", [{}, {"validation_freq": 2}, {"validation_data": None}])
def test_csv_logger(tmp_path, arguments):
    def run(library):
        path = tmp_path / library.__name__
        fit(build(library), [library.callbacks.CSVLogger(path)], epochs=3, **arguments)
        header, *rows = csv.reader(path.read_text().splitlines())
        return {
            (position, name): [-1.0 if row[position] == "NA" else float(row[position]) for row in rows]
            for position, name in enumerate(header)
        }

    agree(run)


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_swap_ema_weights(swap_on_epoch):
    def run(library):
        model = build(library, use_ema=True, ema_momentum=0.7)
        return fit(model, [library.callbacks.SwapEMAWeights(swap_on_epoch)], epochs=3, batch_size=4)

    agree(run)
