"""A converted model goes on as Keras's would have, and survives what any other Model does."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchfit
from tests.convert.support import assert_predicts_alike, chain, convert, keras, layers, normal

pytestmark = pytest.mark.usefixtures("listed_in_process")
X, Y = normal(12, 4, 3), normal(12, 2, seed=1)
optimizers, schedules = keras.optimizers, keras.optimizers.schedules


def assert_trains_alike(ours, theirs, x=X, y=Y, rtol=1e-4, **options):
    options = {"epochs": 3, "batch_size": 6, "shuffle": False, "verbose": 0, **options}
    found, expected = (model.fit(x, y, **options).history for model in (ours, theirs))
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=rtol, atol=1e-6, err_msg=key)


OPTIMIZERS = {
    "adam": lambda: optimizers.Adam(0.05, amsgrad=True, clipnorm=0.5),
    "adamw": lambda: optimizers.AdamW(0.05, weight_decay=0.1),
    "sgd": lambda: optimizers.SGD(0.1, 0.9, nesterov=True),
    "rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True, epsilon=1e-14),
    "adagrad": lambda: optimizers.Adagrad(0.1),
    "adadelta": lambda: optimizers.Adadelta(1.0),
    "adamax": lambda: optimizers.Adamax(0.05),
    "nadam": lambda: optimizers.Nadam(0.05),
    "exponential": lambda: optimizers.Adam(schedules.ExponentialDecay(0.05, 3, 0.5, True), clipvalue=0.1),
    "cosine": lambda: optimizers.SGD(schedules.CosineDecay(0.01, 4, 0.1, warmup_target=0.2, warmup_steps=5)),
    "piecewise": lambda: optimizers.SGD(schedules.PiecewiseConstantDecay([5, 7], [0.2, 0.1, 0.01])),
    "polynomial": lambda: optimizers.SGD(schedules.PolynomialDecay(0.2, 6, 0.01, 2.0, cycle=True)),
    "inverse": lambda: optimizers.SGD(schedules.InverseTimeDecay(0.2, 2, 0.5)),
}


@pytest.mark.parametrize(("name", "end"), [*((name, "keras") for name in OPTIMIZERS), ("adam", "h5")])
def test_the_optimizer_goes_on_from_its_state(name, end, tmp_path):
    theirs = chain((4, 3), layers.Dense(3, trainable=False), layers.GRU(3), layers.Dense(2))
    theirs.compile(OPTIMIZERS[name](), "mse", metrics=["mae"])
    theirs.fit(X, Y, batch_size=3, verbose=0)
    theirs.save(tmp_path / f"m.{end}")
    assert_trains_alike(convert(tmp_path / f"m.{end}"), theirs, rtol=3e-4)


def test_losses_weights_and_metrics_of_several_outputs():
    start = keras.Input((4, 3))
    x = layers.Flatten()(start)
    theirs = keras.Model(start, [layers.Dense(3, name="kind")(x), layers.Dense(1, "sigmoid", name="flag")(x)])
    theirs.compile(
        "sgd",
        {"flag": "binary_crossentropy", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
        {"flag": 0.3, "kind": 2.0},
        {
            "kind": ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2, "top")],
            "flag": [keras.metrics.Precision(name="precision")],
        },
    )
    y = {"kind": np.arange(12) % 3, "flag": np.arange(12)[:, None] % 2}
    ours = convert(theirs)
    assert_trains_alike(ours, theirs, y=y, batch_size=12)
    assert ours.evaluate(X, list(y.values()), verbose=0) == ours.evaluate(X, y, verbose=0)


def test_the_accuracy_of_a_regression_is_logged_as_keras_logs_it():
    theirs = chain((4, 3), layers.Flatten(), layers.Dense(2))
    theirs.compile("sgd", "mse", metrics=["accuracy"])
    assert_trains_alike(convert(theirs), theirs)


def test_masked_steps_count_in_neither_the_loss_nor_the_metrics():
    theirs = chain((5,), layers.Embedding(7, 3, mask_zero=True), layers.Dense(4, "softmax"))
    theirs.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    random = np.random.default_rng(0)
    x, y = random.integers(0, 7, (12, 5)) * (np.arange(5) < 4), random.integers(0, 4, (12, 5))
    ours = convert(theirs)
    assert_trains_alike(ours, theirs, x, y, validation_data=(x[:6], y[:6]))
    weights = random.random((12, 5))
    found, expected = (one.evaluate(x, y, sample_weight=weights, verbose=0)[0] for one in (ours, theirs))
    assert found == pytest.approx(expected, rel=1e-4)


def padded_rows():
    """Ids of which the later rows have more, and a label for each."""
    random = np.random.default_rng(0)
    x = random.integers(1, 7, (12, 5)) * (np.arange(5) <= np.arange(12)[:, None] // 3)
    return x, random.integers(1, 4, (12, 5)) * (x > 0)


@pytest.mark.parametrize(
    "setting",
    [
        {"ignore_class": 0},
        {"ignore_class": 1},
        {"reduction": "sum"},
        {"reduction": "mean_with_sample_weight"},
    ],
    ids=str,
)
def test_a_masked_loss_has_the_scale_of_keras(setting):
    theirs = chain((5,), layers.Embedding(7, 3, mask_zero=True), layers.Dense(4, "softmax"))
    theirs.compile(optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(**setting))
    ours, (x, y) = convert(theirs), padded_rows()
    for model in (ours, theirs):
        model.fit(x, y, batch_size=6, epochs=2, shuffle=False, verbose=0)
    assert_predicts_alike(ours, theirs, x)


def test_several_outputs_keep_their_names_and_masks_in_a_new_compile():
    keras.utils.set_random_seed(0)
    start = keras.Input((5,))
    steps = layers.Embedding(7, 3, mask_zero=True)(start)
    kind = layers.Dense(4, "softmax", name="kind")(layers.GlobalAveragePooling1D()(steps))
    theirs = keras.Model(start, [layers.Dense(4, "softmax", name="tag")(steps), kind])
    ours, (x, y), loss = convert(theirs), padded_rows(), "sparse_categorical_crossentropy"
    theirs.compile("sgd", [loss, loss], metrics=[["accuracy"], ["accuracy"]])
    expected = theirs.evaluate(x, [y, y[:, 0]], verbose=0, return_dict=True)
    for given in ([loss, loss], loss):
        ours.compile("sgd", given, [["accuracy"], ["accuracy"]])
        assert ours.evaluate(x, [y, y[:, 0]], verbose=0, return_dict=True) == pytest.approx(expected, 1e-5)
    ours.compile("sgd", torchfit.losses.SparseCategoricalCrossentropy())
    assert ours.evaluate(x, [y, y[:, 0]], verbose=0)[0] == pytest.approx(expected["loss"], 1e-5)


def test_masked_metrics_outlast_a_new_compile_and_do_not_depend_on_the_batches():
    theirs = chain((5,), layers.Embedding(7, 3, mask_zero=True), layers.Dense(4, "softmax"))
    theirs.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, y = padded_rows()
    ours, again = convert(theirs), convert(theirs)
    again.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])
    for size in (3, 12):
        expected = theirs.evaluate(x, y, batch_size=size, verbose=0)
        for model in (ours, again):
            assert model.evaluate(x, y, batch_size=size, verbose=0) == pytest.approx(expected, rel=1e-5)
    assert_trains_alike(again, theirs, x, y)


def regularised():
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l1", "kernel_constraint": "non_neg"}
    theirs = chain((4, 3), layers.LSTM(3, recurrent_dropout=0.2), layers.Dense(2, **options))
    theirs.compile("adam", "mse")
    return theirs


def test_regularizers_and_constraints_outlast_a_new_compile():
    theirs = regularised()
    ours = convert(theirs)
    ours.compile("sgd", "mse")
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(theirs.evaluate(X, Y, verbose=0), rel=1e-5)
    ours.fit(X, Y, verbose=0)
    assert ours.module.get_submodule(theirs.layers[1].name).weight.min() == 0
    ours.compile("sgd", "mse", penalty=None)
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(
        np.mean((ours.predict(X, verbose=0) - Y) ** 2), rel=1e-5
    )


def test_a_frozen_layer_is_constrained_once_it_is_unfrozen():
    frozen = layers.Dense(3, kernel_constraint="non_neg", trainable=False)
    theirs = chain((4, 3), layers.Flatten(), frozen, layers.Dense(2))
    theirs.compile("sgd", "mse")
    ours = convert(theirs)
    assert_trains_alike(ours, theirs)
    frozen.trainable = True
    ours.module.requires_grad_(True)
    theirs.compile("sgd", "mse")
    assert_trains_alike(ours, theirs)


def attend(layer, x):
    return layer(x, x[:, 1:], 2 * x[:, 1:], return_attention_scores=True)[0]


ACTIVE = {
    "steps": lambda x, **own: layers.TimeDistributed(layers.Dense(3, **own))(x),
    "wrapper": lambda x, **own: layers.TimeDistributed(layers.Dense(3), **own)(x),
    "steps_of_a_model": lambda x, **own: layers.TimeDistributed(chain((3,), layers.Dense(3, **own)))(x),
    "attention": lambda x, **own: attend(layers.MultiHeadAttention(2, 2, **own), x),
    "grouped": lambda x, **own: layers.GroupQueryAttention(2, 4, 2, **own)(x, x[:, 1:]),
}


@pytest.mark.parametrize("name", ACTIVE)
def test_an_activity_regularizer_counts_where_keras_applies_it(name):
    keras.utils.set_random_seed(0)
    start = keras.Input((4, 3))
    x = ACTIVE[name](start, activity_regularizer="l2")
    theirs = keras.Model(start, layers.Dense(2)(layers.Flatten()(x)))
    theirs.compile("sgd", "mse")
    assert_trains_alike(convert(theirs), theirs)


def test_a_base_that_was_called_with_training_false_stays_in_that_mode_when_it_is_unfrozen():
    base = chain((4, 3), layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5), layers.Flatten())
    base.trainable, start = False, keras.Input((4, 3))
    theirs = keras.Model(start, layers.Dense(2)(base(start, training=False)))
    ours = convert(theirs)
    base.trainable = True
    ours.module.requires_grad_(True)
    for model in (ours, theirs):
        model.compile("sgd", "mse")
    assert_trains_alike(ours, theirs)


def test_batch_norm_keeps_its_momentum_and_a_frozen_one_its_statistics_in_a_plain_loop():
    norms = (
        layers.BatchNormalization(momentum=0.8, name="a"),
        layers.BatchNormalization(trainable=False, name="b"),
    )
    net = convert(chain((4, 3), *norms)).module.train()
    net(torch.tensor(X))
    np.testing.assert_allclose(net.a.running_mean, 0.2 * X.mean((0, 1)), atol=1e-6)
    assert not net.b.running_mean.any()


def test_what_cannot_carry_over_is_named_and_the_model_still_predicts():
    def pinball(y_true, y_pred):
        return keras.ops.abs(y_true - y_pred)

    theirs = chain((4, 3), layers.Flatten(), layers.Dense(2))
    theirs.compile(optimizers.Lion(), "mse", metrics=[pinball, "mae"])
    with pytest.warns(UserWarning, match=r"(?s)metric 'pinball'.*Adam replaces.*Lion"):
        assert convert(theirs).metrics_names == ["loss", "mae"]
    theirs.compile("adam", pinball)
    with pytest.warns(UserWarning, match="the loss 'pinball'"):
        ours = convert(theirs)
    assert not ours.metrics_names
    assert ours.predict(X, verbose=0).shape == (12, 2)


def test_it_can_be_copied_pickled_saved_and_resumed(tmp_path):
    class Stop(torchfit.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise RuntimeError("stopped")

    def trained(model, *callbacks):
        torchfit.set_random_seed(0)
        model.fit(X, Y, batch_size=4, epochs=2, callbacks=list(callbacks), verbose=0)
        return model.predict(X, verbose=0)

    regularised().save(path := tmp_path / "m.keras")
    ours, loaded, stopped, resumed = (convert(path) for _ in range(4))
    first = trained(ours)
    ours.save(tmp_path / "m.pt")
    loaded.load(tmp_path / "m.pt")
    others = [loaded, copy.deepcopy(ours), pickle.loads(pickled := pickle.dumps(ours))]
    second = trained(ours)
    for other in others:
        np.testing.assert_array_equal(trained(other), second)

    with pytest.raises(RuntimeError, match="stopped"):
        trained(stopped, torchfit.callbacks.BackupAndRestore(tmp_path / "backup"), Stop())
    np.testing.assert_array_equal(
        trained(resumed, torchfit.callbacks.BackupAndRestore(tmp_path / "backup")), first
    )

    script = "import pickle, sys, torch; pickle.load(sys.stdin.buffer).module(torch.ones(1, 4, 3))"
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True)


def test_a_stateful_layer_carries_its_state_from_batch_to_batch():
    theirs = chain((4, 3), layers.LSTM(3, stateful=True), layers.Dense(2), batch_size=6)
    theirs.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="not compared"):
        ours = convert(theirs)
    expected = theirs.predict(X, batch_size=6, verbose=0)
    np.testing.assert_allclose(ours.predict(X, batch_size=6, verbose=0), expected, atol=1e-5)
    ours.module.reset_states()
    theirs.layers[0].reset_state()
    assert_trains_alike(ours, theirs)


def test_the_backward_pass_of_a_thin_strided_convolution_of_one_pixel():
    theirs = chain(
        (60, 60, 8), layers.Conv2D(16, 1, strides=2), layers.GlobalAveragePooling2D(), layers.Dense(2)
    )
    theirs.compile("sgd", "mse")
    ours, x = convert(theirs), normal(12, 60, 60, 8)
    assert "stride" not in ours.source  # with one, torch's kernel for the CPU writes past its buffer
    losses = ours.fit(x, Y, epochs=3, verbose=0).history["loss"]
    assert losses[2] < losses[0]


NOISY = {
    "dropout": lambda: layers.Dropout(0.3),
    "shared": lambda: layers.Dropout(0.3, noise_shape=(None, 1, 3)),
    "spatial": lambda: layers.SpatialDropout1D(0.3),
    "alpha": lambda: layers.AlphaDropout(0.3),
    "noise": lambda: layers.GaussianNoise(0.3),
    "gaussian": lambda: layers.GaussianDropout(0.3),
    "inputs": lambda: layers.GRU(3, dropout=0.3, return_sequences=True),
    "lstm": lambda: layers.LSTM(3, dropout=0.3, recurrent_dropout=0.4, return_sequences=True),
    "gru": lambda: layers.GRU(3, recurrent_dropout=0.5, reset_after=False, return_sequences=True),
}


@pytest.mark.parametrize("name", NOISY)
def test_noise_has_the_mean_and_the_spread_of_keras(name):
    theirs, x = chain((4, 3), NOISY[name]()), np.tile(2 * X[:1], (20_000, 1, 1))
    with torch.no_grad():
        found, expected = convert(theirs).module.train()(torch.tensor(x)), theirs(x, training=True)
    # A sum over the steps shows whether they share their noise.
    for ours, keras_own in [(found, expected), (found.sum(1), expected.sum(1))]:
        spread = float(keras_own.std(0).max())
        torch.testing.assert_close(ours.mean(0), keras_own.mean(0), rtol=0, atol=0.05 * spread)
        torch.testing.assert_close(ours.std(0), keras_own.std(0), rtol=0, atol=0.05 * spread)
