"""Weights on data, several inputs and outputs, and overridden steps, beside real Keras."""

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit

keras = pytest.importorskip("keras")

RANDOM = np.random.default_rng(0)
ROWS, STEPS = 14, 5
X, X2 = RANDOM.normal(size=(2, ROWS, 4)).astype("float32")
SEQUENCES = RANDOM.normal(size=(ROWS, STEPS, 4)).astype("float32")
VALUES = RANDOM.normal(size=(ROWS, 3)).astype("float32")
LABELS = np.array([0, 1, 0, 2, 0, 0, 1, 0, 0, 2, 0, 1, 0, 0])
TAGS = RANDOM.integers(3, size=(ROWS, STEPS))
ONE_HOT = np.eye(3, dtype="float32")
BY_ROW, BY_ROW_2 = RANDOM.uniform(0.1, 2, size=(2, ROWS)).astype("float32")
BY_STEP = RANDOM.uniform(0.1, 2, size=(ROWS, STEPS)).astype("float32")
SPARSE = "sparse_categorical_crossentropy"
ACTIVATIONS = {None: nn.Identity(), "softmax": nn.Softmax(-1), "sigmoid": nn.Sigmoid()}


def kernel(units):
    return np.random.default_rng(units).normal(size=(4, units)).astype("float32") / 2


def dense(library, units, activation=None, name=None):
    if library is keras:
        initializer = keras.initializers.Constant(kernel(units))
        return keras.layers.Dense(units, activation, kernel_initializer=initializer, name=name)
    layer = nn.Linear(4, units)
    layer.load_state_dict({"weight": torch.tensor(kernel(units).T), "bias": torch.zeros(units)})
    return nn.Sequential(layer, ACTIVATIONS[activation])


def single(library, units=3, activation=None, shape=(4,), model_class=None, **settings):
    model_class, layer = model_class or library.Model, dense(library, units, activation)
    if library is keras:
        inputs = keras.Input(shape)
        model = model_class(inputs, layer(inputs))
    else:
        model = model_class(layer, device="cpu")
    model.compile(optimizer=library.optimizers.SGD(0.1), **{"loss": "mse"} | settings)
    return model


class Forked(nn.Module):
    def __init__(self, named):
        super().__init__()
        self.named, self.kind, self.size = named, dense(torchfit, 3, "softmax"), dense(torchfit, 1)

    def forward(self, first, second):
        kind, size = self.kind(first + 2 * second), self.size(first + 2 * second)
        return {"kind": kind, "size": size} if self.named else (kind, size)


def forked(library, named, model_class=None, **settings):
    """Two inputs and two outputs, as dicts or as lists."""
    model_class = model_class or library.Model
    if library is keras:
        first, second = keras.Input((4,), name="first"), keras.Input((4,), name="second")
        names, joined = ("kind", "size") if named else ("output_1", "output_2"), first + 2 * second
        outputs = [dense(keras, 3, "softmax", names[0])(joined), dense(keras, 1, None, names[1])(joined)]
        if named:
            model = model_class({"first": first, "second": second}, dict(zip(names, outputs, strict=True)))
        else:
            model = model_class([first, second], outputs)
    else:
        model = model_class(Forked(named), device="cpu")
    model.compile(optimizer=library.optimizers.SGD(0.02), **settings)
    return model


def weights_of(model):
    return np.concatenate(
        [(one.T if isinstance(model, keras.Model) else one).ravel() for one in model.get_weights()]
    )


def trained(model, *data, **arguments):
    if not isinstance(data[0], DataLoader):
        arguments["batch_size"] = 4
    history = model.fit(*data, **{"epochs": 2, "shuffle": False, "verbose": 0} | arguments)
    return history.history | {"weights": weights_of(model), "epoch": history.epoch}


def assert_close(actual, expected):
    assert sorted(actual) == sorted(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(actual[key], value, rtol=1e-5, atol=1e-6, err_msg=key)


def agree(run):
    assert_close(run(torchfit), run(keras))


def loader(*arrays):
    return DataLoader(TensorDataset(*map(torch.tensor, arrays)), batch_size=4)


# Each is the model's arguments, the inputs and the targets.
TASKS = {
    "values": ({"loss": "mse"}, X, VALUES),
    "flat values": ({"units": 1, "loss": "mae"}, X, VALUES[:, 0]),
    "sparse": ({"activation": "softmax", "loss": SPARSE}, X, LABELS),
    "sparse column": ({"activation": "softmax", "loss": SPARSE}, X, LABELS[:, None]),
    "one-hot": ({"activation": "softmax", "loss": "categorical_crossentropy"}, X, ONE_HOT[LABELS]),
    "one-hot values": ({"activation": "softmax", "loss": "mse"}, X, ONE_HOT[LABELS]),
    "binary": ({"units": 1, "activation": "sigmoid", "loss": "bce"}, X, LABELS % 2),
    "tags": ({"activation": "softmax", "shape": (STEPS, 4), "loss": SPARSE}, SEQUENCES, TAGS),
    "one-hot tags": (
        {"activation": "softmax", "shape": (STEPS, 4), "loss": "categorical_crossentropy"},
        SEQUENCES,
        ONE_HOT[TAGS],
    ),
    "series": ({"shape": (STEPS, 4), "loss": "mse"}, SEQUENCES, SEQUENCES[..., :3]),
}


def scored(library, task, **settings):
    arguments = TASKS[task][0]
    metric = "mae" if arguments["loss"] in ("mse", "mae") else "accuracy"
    return single(library, **arguments, metrics=[metric], weighted_metrics=[metric], **settings)


@pytest.mark.parametrize("task", TASKS)
def test_sample_weight(task):
    _, x, y = TASKS[task]
    weight = BY_STEP if x is SEQUENCES else BY_ROW
    validation = (x[::2], y[::2], weight[1::2])
    agree(lambda lib: trained(scored(lib, task), x, y, sample_weight=weight, validation_data=validation))


def test_a_weight_per_row_covers_its_time_steps():
    by_step = np.repeat(BY_ROW[:, None], STEPS, axis=1)
    expected = trained(scored(keras, "tags"), SEQUENCES, TAGS, sample_weight=by_step)
    for weight in (BY_ROW, BY_ROW[:, None], BY_ROW.tolist()):
        assert_close(trained(scored(torchfit, "tags"), SEQUENCES, TAGS, sample_weight=weight), expected)


def test_weights_in_a_loader_and_in_a_split():
    agree(lambda lib: trained(scored(lib, "sparse"), loader(X, LABELS, BY_ROW)))
    agree(lambda lib: trained(scored(lib, "values"), X, VALUES, sample_weight=BY_ROW, validation_split=0.3))


CLASS_TASKS = ["sparse", "sparse column", "one-hot", "one-hot values", "binary", "tags", "one-hot tags"]


def labels_of(task):
    return TAGS if "tags" in task else LABELS % 2 if task == "binary" else LABELS


@pytest.mark.parametrize("task", CLASS_TASKS)
def test_class_weight_as_a_dict_and_balanced_for_arrays_and_loaders(task):
    (_, x, y), labels = TASKS[task], labels_of(task)
    balanced = compute_class_weight("balanced", classes=np.unique(labels), y=labels.ravel())
    for class_weight, table in (({1: 3.0, 0: 0.5}, np.array([0.5, 3, 1])), ("balanced", balanced)):
        weight = {"sample_weight": table[labels]}
        if isinstance(class_weight, dict) and labels.ndim == 1:  # Keras takes no other
            weight = {"class_weight": class_weight}
        expected = trained(scored(keras, task), x, y, validation_data=(x, y), **weight)
        for data in ((x, y), (loader(x, y),), (list(loader(x, y)),)):
            model = scored(torchfit, task)
            history = model.fit(
                *data, **{"batch_size": 4} if len(data) == 2 else {},
                epochs=2, shuffle=False, verbose=0, class_weight=class_weight, validation_data=(x, y),
            )  # fmt: skip
            assert_close(history.history | {"weights": weights_of(model), "epoch": [0, 1]}, expected)


def test_class_weight_multiplies_sample_weight():
    expected = trained(scored(keras, "sparse"), X, LABELS, sample_weight=BY_ROW * np.array([1, 3, 1])[LABELS])
    actual = trained(scored(torchfit, "sparse"), X, LABELS, sample_weight=BY_ROW, class_weight={1: 3})
    assert_close(actual, expected)


def test_padding_is_no_class_and_has_no_weight():
    padded = np.where(np.arange(STEPS) < 3, TAGS, -100)
    balanced = compute_class_weight("balanced", classes=np.arange(3), y=TAGS[:, :3].ravel())
    reference = single(keras, 3, "softmax", (3, 4), loss=SPARSE, metrics=["acc"], weighted_metrics=["acc"])
    model = single(torchfit, 3, "softmax", loss=SPARSE, metrics=["acc"], weighted_metrics=["acc"])
    assert_close(
        trained(model, SEQUENCES, padded, class_weight="balanced"),
        trained(reference, SEQUENCES[:, :3], TAGS[:, :3], sample_weight=balanced[TAGS[:, :3]]),
    )


def test_a_one_hot_row_of_zeros_is_no_class():
    counted = np.broadcast_to(np.arange(STEPS) < 3, TAGS.shape)
    balanced = compute_class_weight("balanced", classes=np.arange(3), y=TAGS[counted])
    y, arguments = ONE_HOT[TAGS] * counted[..., None], TASKS["one-hot tags"][0]
    assert_close(
        trained(single(torchfit, **arguments), SEQUENCES, y, class_weight="balanced"),
        trained(single(keras, **arguments), SEQUENCES, y, sample_weight=balanced[TAGS]),
    )


def test_class_weight_on_a_torch_loss_has_the_formula_of_keras():
    reference = single(keras, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert_close(
        trained(single(torchfit, loss=nn.CrossEntropyLoss()), X, LABELS, class_weight={1: 3}),
        trained(reference, X, LABELS, class_weight={1: 3}),
    )


SIZES = VALUES[:, :1]
LISTS = [X, X2], [LABELS, SIZES]
DICTS = {"second": X2, "first": X}, {"size": SIZES, "kind": LABELS}
BOTH = {"size": "mse", "kind": SPARSE}


@pytest.mark.parametrize(
    ("data", "settings", "sample_weight"),
    [
        (LISTS, {"loss": [SPARSE, "mse"], "metrics": ["acc", "mae"]}, None),
        (LISTS, {"loss": [SPARSE, "mse"], "metrics": [["acc"], ["mae", "mse"]]}, BY_ROW),
        (LISTS, {"loss": [SPARSE, "mse"], "loss_weights": [0.3, 2.0]}, [BY_ROW, BY_ROW_2]),
        (LISTS, {"loss": [SPARSE, "mse"], "loss_weights": [0.0, 2.0], "metrics": [[], ["mae"]]}, None),
        (LISTS, {"loss": {"output_2": "mse", "output_1": SPARSE}, "metrics": {"output_2": "mae"}}, None),
        (
            DICTS,
            {"loss": BOTH, "loss_weights": {"size": 0.2, "kind": 1.0}, "metrics": {"kind": ["acc"]}},
            None,
        ),
        (
            DICTS,
            {"loss": BOTH, "metrics": {"size": "mae"}, "weighted_metrics": {"size": "mae", "kind": "acc"}},
            {"size": BY_ROW, "kind": BY_ROW_2},
        ),
        ((LISTS[0], [ONE_HOT[LABELS], SIZES]), {"loss": "mse"}, None),
        ((LISTS[0], [ONE_HOT[LABELS], SIZES]), {"loss": "mse", "metrics": [["mae"], ["mae"]]}, BY_ROW),
        ((DICTS[0], {"kind": ONE_HOT[LABELS], "size": SIZES}), {"loss": "mae"}, None),
    ],
)
def test_several_inputs_and_outputs(data, settings, sample_weight):
    def run(library):
        model = forked(library, isinstance(data[0], dict), **settings)
        logs = trained(model, *data, sample_weight=sample_weight, validation_data=data)
        logs |= {
            f"test {key}": value
            for key, value in model.evaluate(
                *data, sample_weight=sample_weight, verbose=0, return_dict=True
            ).items()
        }
        predicted = model.predict(data[0], batch_size=4, verbose=0)
        return logs | (predicted if isinstance(predicted, dict) else {"0": predicted[0], "1": predicted[1]})

    agree(run)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("data", "loss", "key"),
    [
        (LISTS, [None, "mse"], "output_2_loss"),
        ((LISTS[0], [None, SIZES]), [None, "mse"], "output_2_loss"),
        (DICTS, {"size": "mse", "kind": None}, "size_loss"),
    ],
)
def test_an_output_without_a_loss(data, loss, key):
    actual, expected = (
        trained(forked(lib, isinstance(loss, dict), loss=loss), *data) for lib in (torchfit, keras)
    )
    assert actual.pop(key) == actual["loss"]  # Keras names a loss only beside another
    expected.pop(key, None)
    assert_close(actual, expected)


@pytest.mark.parametrize("task", ["values", "sparse", "binary"])
def test_lone_batches(task):
    _, x, y = TASKS[task]

    def run(library):
        model = scored(library, task)
        calls = [model.train_on_batch(x, y, return_dict=True)]
        calls += [model.train_on_batch(x, y, BY_ROW, return_dict=True)]
        calls += [model.test_on_batch(x[:5], y[:5], BY_ROW[:5], return_dict=True)]
        if task != "values":
            calls += [model.train_on_batch(x, y, class_weight={0: 0.2}, return_dict=True)]
        calls += [model.train_on_batch(x[:3], y[:3], return_dict=True)]
        logs = {f"{index} {key}": value for index, one in enumerate(calls) for key, value in one.items()}
        return logs | {"predicted": model.predict_on_batch(x), "weights": weights_of(model)}

    agree(run)


def test_lone_batches_of_several_outputs():
    def run(library):
        model = forked(library, False, loss=[SPARSE, "mse"], loss_weights=[2.0, 0.5], metrics=["acc", "mae"])
        logs = {"train": model.train_on_batch(*LISTS), "test": model.test_on_batch(*LISTS)}
        return logs | {"kind": model.predict_on_batch(LISTS[0])[0]}

    agree(run)


@pytest.mark.parametrize(
    "arguments",
    [
        {"initial_epoch": 2, "epochs": 5, "validation_freq": 2},
        {"initial_epoch": 1, "epochs": 4, "validation_freq": [1, 3, 9]},
        {"initial_epoch": 3, "epochs": 3},
        {"validation_steps": 2, "validation_batch_size": 3},
    ],
)
def test_which_epochs_train_and_validate(arguments):
    agree(lambda lib: trained(single(lib), X, VALUES, validation_data=(X2, VALUES), **arguments))


def test_weights_move_between_the_libraries_once_transposed():
    reference, model = single(keras), single(torchfit)
    trained(reference, X, VALUES)
    model.set_weights([one.T for one in reference.get_weights()])
    assert_close({"": model.predict(X, verbose=0)}, {"": reference.predict(X, verbose=0)})
    assert model.count_params() == reference.count_params()


def update(model, loss):
    """The one part of a step that is written differently in the two libraries."""
    if isinstance(model, keras.Model):
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            model.optimizer.apply(
                [one.value.grad for one in model.trainable_weights], model.trainable_weights
            )
    else:
        model.optimizer.zero_grad()
        loss.backward()
        model.optimizer.step()


def penalised(library):
    class Penalised(library.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            penalty = y_pred.square().mean() if training else 0.0
            return super().compute_loss(x, y, y_pred, sample_weight) + penalty

    return Penalised


def own_loss(library):
    class OwnLoss(library.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            losses = -y_pred[torch.arange(len(y)), y.long()]
            return (losses if sample_weight is None else losses * sample_weight).mean()

    return OwnLoss


def around_super(library):
    class AroundSuper(library.Model):
        def train_step(self, data):
            return super().train_step((2 * data[0], *data[1:])) | {"constant": 10.0}

        def test_step(self, data):
            return super().test_step(data) | {"constant": 5.0}

    return AroundSuper


def by_hand(library):
    class ByHand(library.Model):
        def train_step(self, data):
            x, y, *weight = data
            y_pred = self(x)
            loss = self.compute_loss(x, y, y_pred, *weight)
            update(self, loss)
            if library is keras:
                self.metrics[0].update_state(loss, len(x))
            return self.compute_metrics(x, y, y_pred, *weight)

    return ByHand


@pytest.mark.parametrize("subclass", [penalised, own_loss, around_super, by_hand])
@pytest.mark.parametrize("weight", [{}, {"sample_weight": BY_ROW}, {"class_weight": {1: 3.0, 0: 0.5}}])
def test_overrides(subclass, weight):
    def run(library, *data):
        model = scored(library, "sparse", model_class=subclass(library))
        return trained(model, *data, validation_data=(X2, LABELS), **weight)

    expected = run(keras, X, LABELS)
    assert_close(run(torchfit, X, LABELS), expected)
    if "sample_weight" not in weight:
        assert_close(run(torchfit, loader(X, LABELS)), expected)


@pytest.mark.parametrize("task", ["sparse column", "one-hot", "binary", "one-hot tags"])
def test_a_step_gets_class_weights_for_any_encoding(task):
    _, x, y = TASKS[task]
    model = scored(torchfit, task, model_class=by_hand(torchfit))
    assert_close(
        trained(model, x, y, class_weight={1: 3}),
        trained(scored(keras, task), x, y, sample_weight=np.array([1.0, 3, 1])[labels_of(task)]),
    )


@pytest.mark.parametrize("data", [LISTS, DICTS])
def test_a_step_by_hand_with_several_inputs_and_outputs(data):
    named = data is DICTS

    class ByHand(torchfit.Model):
        def train_step(self, data):
            x, y = data
            loss = self.compute_loss(x, y, self(**x) if named else self(*x))
            update(self, loss)
            return {"loss": loss}

    settings = {"loss": BOTH, "metrics": {"size": "mae"}} if named else {"loss": [SPARSE, "mse"]}
    actual = trained(forked(torchfit, named, ByHand, **settings), *data)
    expected = trained(forked(keras, named, **settings), *data)
    assert_close(actual, expected)


def tracking(library, key):
    class Tracking(library.Model):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.total = library.metrics.Mean(name="total")
            self.error = library.metrics.MeanAbsoluteError(name="error")

        def score(self, x, y):
            y_pred = self(x)
            loss = (y_pred - y).square().mean()
            self.total.update_state(loss)
            self.error.update_state(y, y_pred)
            return loss, {key: self.total.result(), "error": self.error.result()}

        def train_step(self, data):
            loss, logs = self.score(*data)
            update(self, loss)
            return logs

        def test_step(self, data):
            return self.score(*data)[1]

    return Tracking


@pytest.mark.parametrize(
    "key",
    ["total", "loss"],
)
def test_trackers_are_reset_and_logged(key):
    actual, expected = (
        trained(
            single(lib, model_class=tracking(lib, key), loss=None), X, VALUES, validation_data=(X2, VALUES)
        )
        for lib in (torchfit, keras)
    )
    assert_close({key: actual[key] for key in expected}, expected)


def test_the_step_of_the_keras_guide():
    def run(library):
        class Guide(library.Model):
            def train_step(self, data):
                x, y = data
                y_pred = self(x)
                loss = self.compute_loss(y=y, y_pred=y_pred)
                update(self, loss)
                for metric in self.metrics:
                    metric.update_state(*(loss,) if metric.name == "loss" else (y, y_pred))
                return {metric.name: metric.result() for metric in self.metrics}

        return trained(single(library, model_class=Guide, metrics=["mae"]), X[:12], VALUES[:12])

    agree(run)


def test_a_metric_object_of_keras_itself():
    def run(library):
        metrics = [keras.metrics.RootMeanSquaredError(name="root")]
        model = single(
            library, metrics=metrics, weighted_metrics=[keras.metrics.MeanAbsoluteError(name="mean")]
        )
        return trained(model, X, VALUES, sample_weight=BY_ROW, validation_data=(X2, VALUES))

    agree(run)


def test_predict_step():
    def run(library):
        class Ranked(library.Model):
            def predict_step(self, data):
                scores = super().predict_step(data)
                return {"best": scores.argmax(1), "top": scores.amax(1)}

        model = single(library, model_class=Ranked)
        return model.predict(X, batch_size=4, verbose=0) | {"lone": model.predict_on_batch(X)["best"]}

    agree(run)
