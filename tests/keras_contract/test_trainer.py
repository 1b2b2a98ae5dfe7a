"""The values that Keras's own tests expect of a model, which need no Keras to check."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from torchfit.callbacks import EarlyStopping, LambdaCallback, LearningRateScheduler, ReduceLROnPlateau

X, Y = np.ones((100, 4)), np.zeros((100, 3))
BATCH = torch.ones(2, 4), torch.zeros(2, 3)


def ones():
    layer = nn.Linear(4, 3, bias=False)
    nn.init.ones_(layer.weight)
    return layer


class Heads(nn.Module):
    def __init__(self, names, named):
        super().__init__()
        self.named, self.heads = named, nn.ModuleDict({name: ones() for name in names})

    def forward(self, x):
        outputs = {name: head(x) for name, head in self.heads.items()}
        return outputs if self.named else list(outputs.values())


def build(module=None, model_class=torchfit.Model, **settings):
    model = model_class(module or ones(), device="cpu")
    model.compile(**{"optimizer": "sgd", "loss": "mse"} | settings)
    return model


def near(expected):
    return pytest.approx(expected, rel=1e-5)


def counter(hook):
    batches = []
    return batches, LambdaCallback(**{hook: lambda batch, logs: batches.append(batch)})


def test_fit_evaluate_and_predict():
    model = build(metrics=["mean_squared_error"])
    assert model.evaluate(X, Y, batch_size=16, verbose=0) == [16.0, 16.0]
    assert np.array_equal(model.predict(X, batch_size=16, verbose=0), np.full((100, 3), 4.0))
    history = model.fit(X, Y, batch_size=20, epochs=3, verbose=0).history
    assert history["loss"] == near([14.402392, 10.991339, 8.388159])
    assert history["mean_squared_error"] == near(history["loss"])
    assert model.evaluate(X, Y, 80, verbose=0) == near(model.evaluate(X, Y, 100, verbose=0))


def test_lone_batches():
    model, weight = build(), np.arange(100) / 50
    assert model.train_on_batch(X, Y) == 16.0
    assert model.train_on_batch(X, Y, return_dict=True) == near({"loss": 15.158045})
    assert model.test_on_batch(X, Y) == near(14.360394)
    assert model.predict_on_batch(X)[0] == near([3.789511] * 3)
    assert model.train_on_batch(X, Y, weight) == near(14.216789)
    assert model.test_on_batch(X, Y, weight) == near(13.476053)
    assert model.predict_on_batch(X)[0] == near([3.689468] * 3)
    assert model.train_on_batch(X, Y, class_weight={0: 0.2, 1: 0.3}) == near(2.722435)


def test_the_weight_of_a_lone_loss():
    history = build(loss_weights=0.2).fit(X[:40], Y[:40], batch_size=20, epochs=3, verbose=0)
    assert history.history == {"loss": near([3.182979, 3.115617, 3.049681])}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("lone", [False, True])
def test_the_weights_of_two_losses(named, lone):
    def pair(first, second):
        return {"b": second, "a": first} if named else [first, second]

    model = build(Heads("ab", named), loss="mse" if lone else pair("mse", "mse"), loss_weights=pair(0.1, 0.2))
    history = model.fit(X[:40], pair(Y[:40], Y[:40]), batch_size=20, epochs=3, verbose=0)
    assert history.history["loss"] == near([4.778718, 4.694403, 4.611693])


@pytest.mark.parametrize(("steps", "total"), [(10, 40), (5, 20), (9, 36), (11, 44)])
def test_steps_per_epoch(steps, total):
    """Keras would end an epoch with the data, which gives 20 and 40 batches in the last two cases."""
    batches, count = counter("on_train_batch_end")
    build().fit(X, Y, batch_size=10, epochs=4, steps_per_epoch=steps, callbacks=[count], verbose=0)
    assert len(batches) == total


def constant(name, value):
    return {name: lambda y_true, y_pred: torch.full((len(y_true),), value)}


def test_values_come_in_compile_order_and_compiling_again_replaces_them():
    model = build(metrics=[constant("z", 1.0), constant("a", 2.0)], weighted_metrics=[constant("z", 3.0)])
    assert model.evaluate(X, Y, verbose=0) == [16.0, 1.0, 2.0, 3.0]
    assert model.metrics_names == ["loss", "z", "a", "weighted_z"]
    model.compile(loss="mae", metrics=["mse", "mse"])
    assert model.evaluate(X, Y, verbose=0, return_dict=True) == {"loss": 4.0, "mse": 16.0, "mse_1": 16.0}
    model.compile(loss="mae")
    assert model.evaluate(X, Y, verbose=0) == 4.0


def test_several_outputs_have_one_order_everywhere():
    model = build(
        Heads("ab", True),
        loss={"b": "mae", "a": "mse"},
        metrics={"a": ["mse", "mae"], "b": "mse"},
        weighted_metrics={"b": "mse"},
    )
    keys, y = ["loss", "b_loss", "a_loss", "b_mse", "a_mse", "a_mae", "b_weighted_mse"], {"a": Y, "b": Y + 1}
    assert model.metrics_names == keys
    assert model.evaluate(X, y, verbose=0) == model.test_on_batch(X, y) == [19, 3, 16, 9, 16, 4, 9]
    assert list(model.evaluate(X, y, verbose=0, return_dict=True)) == keys
    history = model.fit(X, y, validation_split=0.2, verbose=0).history
    assert list(history) == keys + [f"val_{key}" for key in keys]


def test_a_steps_own_keys_are_logged_but_not_listed():
    class Extra(torchfit.Model):
        def train_step(self, data):
            return super().train_step(data) | {"mine": 10.0}

        def test_step(self, data):
            return super().test_step(data) | {"mine": 5.0}

    model = build(model_class=Extra, metrics=["mae"])
    logs = model.evaluate(X, Y, verbose=0, return_dict=True)
    assert list(logs.items()) == [("loss", 16), ("mae", 4), ("mine", 5)]
    assert model.evaluate(X, Y, verbose=0) == [16, 4]
    history = model.fit(X, Y, validation_data=(X, Y), verbose=0).history
    assert (history["mine"], history["val_mine"]) == ([10], [5])


class OnlyInTraining(nn.Linear):
    def forward(self, x):
        return x * self.training + 0 * self.bias


def test_the_mode_reaches_the_module():
    model = build(OnlyInTraining(1, 1))
    assert model.fit(X, 0 * X, verbose=0).history["loss"] == [1]
    assert model.train_on_batch(X, 0 * X) == 1
    assert model.evaluate(X, 0 * X, verbose=0) == model.test_on_batch(X, 0 * X) == 0
    assert not model.predict(X, verbose=0).any()
    assert not model.predict_on_batch(X).any()


@pytest.mark.parametrize(
    ("verb", "phase", "flag"),
    [("fit", "train", "training"), ("evaluate", "test", "evaluating"), ("predict", "predict", "predicting")],
)
def test_a_stop_flag_ends_an_endless_source(verb, phase, flag):
    model, (batches, count) = build(), counter(f"on_{phase}_batch_end")
    stop = LambdaCallback(**{f"on_{phase}_batch_end": lambda at, _: setattr(model, f"stop_{flag}", at == 4)})
    getattr(model, verb)(itertools.repeat(BATCH), callbacks=[count, stop], verbose=0)
    assert len(batches) == 5


def test_endless_validation_data():
    (trained, first), (tested, second) = counter("on_train_batch_end"), counter("on_test_batch_end")
    build().fit(
        itertools.repeat(BATCH), validation_data=itertools.repeat(BATCH),
        epochs=2, steps_per_epoch=3, validation_steps=4, callbacks=[first, second], verbose=0,
    )  # fmt: skip
    assert (trained, tested) == ([0, 1, 2] * 2, [0, 1, 2, 3] * 2)


def test_outputs_without_a_loss_add_nothing():
    full = build(Heads("abc", False), loss=["mse"] * 3).evaluate(X, [Y] * 3, verbose=0)
    part = build(Heads("abc", False), loss=["mse", None, None]).evaluate(X, [Y] * 3, verbose=0)
    assert (full, part) == ([48, 16, 16, 16], [16, 16])


def test_predictions_keep_structure_and_order():
    class Nested(nn.Module):
        def forward(self, inputs):
            return {"sum": inputs["a"] + inputs["b"]["c"], "pair": [inputs["a"], -inputs["a"]]}

    rows = np.arange(50.0)[:, None]
    predicted = torchfit.Model(Nested()).predict({"a": rows, "b": {"c": 2 * rows}}, batch_size=7, verbose=0)
    np.testing.assert_equal(predicted, {"sum": 3 * rows, "pair": [rows, -rows]})


def test_a_loss_from_inside_the_module_alone():
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = ones()

        def forward(self, x):
            return self.layer(x).square().mean()

    history = build(Inner(), loss=None).fit(X, batch_size=20, epochs=3, verbose=0)
    assert history.history == {"loss": near([14.402392, 10.991339, 8.388159])}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_callback_can_set_weights_between_batches(optimizer):
    model = build(optimizer=optimizer)
    start = model.get_weights()
    reset = LambdaCallback(on_train_batch_end=lambda *_: model.set_weights(start))
    assert model.fit(X, Y, epochs=2, callbacks=[reset], verbose=0).history["loss"] == [16, 16]


def test_weights_are_copies_with_buffers_and_are_set_all_or_none():
    model = build(nn.Sequential(ones(), nn.BatchNorm1d(3)))
    start = model.get_weights()
    assert [one.shape for one in start] == [(3, 4), (3,), (3,), (3,), (3,), ()]
    model.fit(X, Y + 1, verbose=0)
    after = model.get_weights()
    assert (start[3].tolist(), start[5], after[5]) == ([0, 0, 0], 0, 4)
    for wrong, message in ((start[1:], "5 arrays"), ([*start[:4], np.ones(2), start[5]], "running_var")):
        with pytest.raises(ValueError, match=message):
            model.set_weights(wrong)
        np.testing.assert_equal(model.get_weights(), after)
    model.set_weights(start)
    np.testing.assert_equal(model.get_weights(), start)


TRUE = np.array([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]])
FIRST = np.array([[0.4, 0.1], [0.2, 0.6], [0.6, 0.1]])
SECOND = np.array([[0.3, 0.2], [0.1, 0.4], [0.2, 0.3]])


def test_compiled_metrics_with_and_without_weights():
    model = build(nn.Identity(), metrics=["mean_squared_error"], weighted_metrics=["mean_squared_error"])
    data = np.vstack([FIRST, SECOND]), np.vstack([TRUE, TRUE])
    for _ in range(2):
        values = model.evaluate(*data, batch_size=3, sample_weight=[1, 0, 1] * 2, verbose=0)
        assert values[1:] == near([0.0558333, 0.0725])


def test_losses_and_accuracy_by_name():
    assert build(nn.Identity()).test_on_batch(FIRST, TRUE) == near(0.0683333)
    loss = torchfit.losses.CategoricalCrossentropy(from_logits=False)
    model = build(nn.Identity(), loss=loss, metrics=["acc", "accuracy"])
    assert model.test_on_batch(FIRST, TRUE) == near([0.706595, 1 / 3, 1 / 3])


class Both(nn.Module):
    def forward(self, first, second):
        return first, second


@pytest.mark.parametrize(
    ("loss", "weight", "expected"),
    [
        ("mse", None, 0.953333),
        (["mse", "mse"], [np.array([1, 2, 3]), np.array([3, 2, 1])], 1.266666),
        (["mse", "mae"], None, 1.076666),
    ],
)
def test_two_outputs(loss, weight, expected):
    outputs = [TRUE[::-1, ::-1] + 0.6, TRUE[::-1, ::-1]]
    assert build(Both(), loss=loss).test_on_batch(outputs, [TRUE, TRUE + 0.6], weight)[0] == near(expected)


@pytest.mark.parametrize(
    ("arguments", "epochs", "rate"),
    [({}, 2, 0.01), ({"min_lr": 0.005}, 4, 0.005), ({"cooldown": 2}, 4, 0.001)],
)
def test_a_plateau(arguments, epochs, rate):
    model, plateau = build(learning_rate=0.1), ReduceLROnPlateau(patience=1, min_delta=100, **arguments)
    model.fit(X, Y, epochs=epochs, validation_data=(X, Y), callbacks=[plateau], verbose=0)
    assert model.optimizer.learning_rate == near(rate)


def test_halving_the_rate():
    halve = LearningRateScheduler(lambda epoch, rate: rate / 2)
    history = build(learning_rate=0.03).fit(X, Y, epochs=2, callbacks=[halve], verbose=0)
    assert history.history["learning_rate"] == [0.015, 0.0075]


def test_a_compiled_auc_is_maximised():
    model, targets = build(OnlyInTraining(1, 1), loss="bce", metrics=["auc"]), np.arange(100) % 2
    scores, stopper = iter([0.5, 0.6, 0.7]), EarlyStopping("val_auc")
    script = LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_auc=next(scores)))
    data = X[:, :1], targets
    model.fit(*data, epochs=3, validation_data=data, callbacks=[script, stopper], verbose=0)
    assert (stopper.best_epoch, stopper.stopped_epoch) == (2, 0)


def test_a_short_last_window_is_a_whole_step():
    accumulating, joined = build(gradient_accumulation_steps=4), build()
    x = np.random.default_rng(0).normal(size=(100, 4))
    accumulating.fit(x, Y, batch_size=20, shuffle=False, verbose=0)
    joined.fit(x, Y, batch_size=80, shuffle=False, verbose=0)
    assert accumulating.get_weights()[0] == near(joined.get_weights()[0])


def test_one_cycle_ticks_once_per_update():
    made = []

    def cycle(optimizer, total_steps):
        made.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total_steps))
        return made[-1]

    build(gradient_accumulation_steps=2, lr_schedule=cycle).fit(X, Y, batch_size=5, epochs=5, verbose=0)
    assert (made[-1].total_steps, made[-1].last_epoch) == (50, 50)


def test_a_scheduler_that_is_meant_per_epoch():
    module = ones()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    settings = {"optimizer": optimizer, "lr_schedule": torch.optim.lr_scheduler.StepLR(optimizer, 2)}
    with pytest.raises(ValueError, match="lr_interval"):
        build(module, **settings)
    build(module, lr_interval="epoch", **settings).fit(X, Y, batch_size=5, epochs=3, verbose=0)
    assert optimizer.param_groups[0]["lr"] == near(0.001)


def test_a_sparse_embedding_trains_with_the_default_optimizer_and_clipping():
    ends = []
    for sparse in (True, False):
        embedding = nn.Embedding.from_pretrained(torch.ones(5, 3), freeze=False, sparse=sparse)
        model = build(embedding, optimizer=None, clipvalue=1)
        model.fit(np.arange(100) % 4, Y, shuffle=False, verbose=0)
        ends.append(model.get_weights()[0])
    assert ends[0] == near(ends[1])
    assert (ends[0][:, 0] < 1).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"sample_weight": np.ones(99)}, "sample_weight"),
        ({}, {"sample_weight": -np.ones(100)}, "sample_weight"),
        ({}, {"sample_weight": np.ones((100, 2))}, "sample_weight"),
        ({}, {"sample_weight": {"a": np.ones(100), "c": np.ones(100)}}, "'c'"),
        ({}, {"class_weight": {0: 2}}, "single output"),
        ({}, {"class_weight": {0: -1}}, "class_weight"),
        ({}, {"class_weight": [1, 2]}, "class_weight"),
        ({}, {"validation_freq": 0}, "validation_freq"),
        ({}, {"y": {"a": Y}}, "target"),
        ({"loss": {"a": "mse", "c": "mse"}}, {}, "'c'.*a, b"),
        ({"loss_weights": {"c": 1}}, {}, "'c'.*a, b"),
        ({"loss_weights": [1, 2, 3]}, {}, "3 entries for 2"),
        ({"metrics": {"c": "mae"}}, {}, "'c'.*a, b"),
    ],
)
def test_mistakes_come_before_the_first_update(settings, arguments, message):
    module = Heads("ab", True)
    settings, arguments = {"loss": {"a": "mse", "b": "mse"}} | settings, {"y": {"a": Y, "b": Y}} | arguments
    with pytest.raises(ValueError, match=message):
        build(module, **settings).fit(X, verbose=0, **arguments)
    assert all(parameter.eq(1).all() for parameter in module.parameters())
