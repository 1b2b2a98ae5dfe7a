"""Overridden steps, against hand arithmetic and the plain loop."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchfit

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(10, 4, generator=GENERATOR), torch.randn(10, 1, generator=GENERATOR)
LABELS = torch.tensor([0, 1, 0, 0, 2, 0, 1, 0, 0, 0])
QUIET = {"batch_size": 4, "verbose": 0}


def build(methods, module=None, **settings):
    torch.manual_seed(0)
    model = type("Custom", (torchfit.Model,), methods)(module or nn.Linear(4, 1), device="cpu")
    model.compile(**{"optimizer": "sgd", "loss": "mse"} | settings)
    return model


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Pair(nn.Linear):
    def forward(self, first, second):
        return super().forward(first + second)


@pytest.mark.parametrize(
    ("data", "column"),
    [
        ((X,), lambda data: data),
        (([X, X],), lambda data: data[0]),
        (([X, X], Y), lambda data: data[0][0]),
        (([X, X], [Y, Y]), lambda data: data[0][0]),
        (({"first": X},), lambda data: data["first"]),
        (([[[x, x], y] for x, y in zip(X.split(4), Y.split(4), strict=True)],), lambda data: data[0][0]),
        (([(list(x), [{"box": row} for row in x]) for x in X.split(4)],), lambda data: torch.stack(data[0])),
    ],
)
def test_returned_numbers_are_averaged_by_rows(data, column):
    model = build({"test_step": lambda self, data: {"mean": column(data).mean()}}, loss=None)
    is_batches = isinstance(data[0], list) and len(data[0]) == 3
    logs = model.evaluate(*data, batch_size=None if is_batches else 4, verbose=0, return_dict=True)
    assert logs == pytest.approx({"mean": X.mean().item()})


def test_inputs_without_a_target_pass_through_the_default_step():
    def train_step(self, data):
        return torchfit.Model.train_step(self, data)

    module = Pair(4, 1)
    first, second = (
        build(methods, copy.deepcopy(module), loss=lambda output: output.square().mean(1))
        .fit([X, X], shuffle=False, **QUIET)
        .history
        for methods in ({"train_step": train_step}, {})
    )
    assert first == second


def test_predict_step_passes_several_inputs_on():
    model = build({"predict_step": lambda self, data: -torchfit.Model.predict_step(self, data)}, Pair(4, 1))
    expected = -model.module(X, 2 * X).detach().numpy()
    assert model.predict([X, 2 * X], **QUIET) == pytest.approx(expected, abs=1e-6)


class TwoHeads(nn.Linear):
    def forward(self, x):
        return super().forward(x), super().forward(x) + 3


def test_metrics_score_the_output_of_the_first_loss():
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        main, auxiliary = (torchfit.Model.compute_loss(self, x, y, one) for one in y_pred)
        return main + auxiliary / 2

    model = build({"compute_loss": compute_loss}, TwoHeads(4, 1), metrics=["mae"])
    main, auxiliary = (one.detach() for one in model.module(X))
    expected = [F.mse_loss(main, Y) + F.mse_loss(auxiliary, Y) / 2, F.l1_loss(main, Y)]
    assert model.evaluate(X, Y, **QUIET) == pytest.approx([one.item() for one in expected])


@pytest.mark.parametrize("metrics_first", [False, True])
def test_compute_metrics_says_what_is_scored(metrics_first):
    def test_step(self, data):
        x, y = data
        calls = [lambda: self.compute_loss(x, y, y + 2), lambda: self.compute_metrics(x, y, y + 1)]
        for call in calls[:: -1 if metrics_first else 1]:
            call()

    assert build({"test_step": test_step}, metrics=["mae"]).evaluate(X, Y, **QUIET) == pytest.approx([4, 1])


def test_metrics_follow_a_step_that_calls_the_module_once():
    def test_step(self, data):
        return {"loss": (self(data[0]) - data[1]).square().mean()}

    expected = build({}, metrics=["r2"]).evaluate(X, Y, **QUIET)
    assert build({"test_step": test_step}, metrics=["r2"]).evaluate(X, Y, **QUIET) == pytest.approx(expected)


def test_a_returned_part_of_the_loss_keeps_its_share():
    def test_step(self, data):
        self.compute_loss(*data, (data[1][0] + 1, data[1][1] + 2))
        return {"output_1_loss": 1.0}

    model = build({"test_step": test_step}, loss=["mse", "mse"], loss_weights=[2, 1])
    assert model.evaluate(X, [Y, Y], **QUIET) == pytest.approx([6, 1, 4])


def test_a_tracker_that_only_training_updates_is_not_validated():
    def train_step(self, data):
        self.seen.update_state(1.0)
        return torchfit.Model.train_step(self, data)

    model = build({"train_step": train_step})
    model.seen = torchfit.metrics.Mean(name="seen")
    assert list(model.fit(X, Y, validation_data=(X, Y), **QUIET).history) == ["loss", "seen", "val_loss"]


def adversarial_step(parts, optimizers, real):
    noise = torch.randn(len(real), 2)
    critic_loss = (
        F.softplus(-parts["critic"](real)) + F.softplus(parts["critic"](parts["maker"](noise).detach()))
    ).mean()
    descend(optimizers[0], critic_loss)
    maker_loss = F.softplus(-parts["critic"](parts["maker"](noise))).mean()
    descend(optimizers[1], maker_loss)
    return {"critic": critic_loss, "maker": maker_loss}


class Adversarial(torchfit.Model):
    def __init__(self):
        super().__init__(nn.ModuleDict({"critic": nn.Linear(4, 1), "maker": nn.Linear(2, 4)}), "cpu")
        self.optimizers = [torch.optim.Adam(part.parameters(), 0.1) for part in self.module.values()]

    def train_step(self, data):
        return adversarial_step(self.module, self.optimizers, data)


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_a_gan_with_its_own_optimizers_is_the_plain_loop(precision):
    torch.manual_seed(0)
    model = Adversarial()
    model.compile(precision=precision)
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    history = model.fit(X, shuffle=False, **QUIET).history
    torch.manual_seed(1)
    totals = {"critic": 0, "maker": 0}
    for real in X.split(4):
        with torch.autocast("cpu", enabled=precision != "float32", cache_enabled=False):
            for key, loss in adversarial_step(plain.module, plain.optimizers, real).items():
                totals[key] += loss.item() * len(real)
    torch.testing.assert_close(model.module.state_dict(), plain.module.state_dict(), rtol=0, atol=0)
    assert history == {key: pytest.approx([total / 10]) for key, total in totals.items()}
    assert len(pickle.loads(pickle.dumps(model)).train_on_batch(X)) == 2


def test_balanced_classes_weigh_the_same_in_a_step():
    def train_step(self, data):
        _, y, weight = data
        return {f"class {label}": (weight * (y == label)).mean() for label in range(3)}

    model = build({"train_step": train_step}, loss=None)
    history = model.fit(X, LABELS, class_weight="balanced", **QUIET).history
    assert history == {f"class {label}": pytest.approx([1 / 3]) for label in range(3)}


def test_class_weight_weighs_each_label_of_a_multi_label_target():
    y = (X > 0).float()
    for loss in ("binary_crossentropy", nn.BCEWithLogitsLoss()):
        model = build({}, nn.Linear(4, 4), loss=loss)
        expected = F.binary_cross_entropy_with_logits(model(X), y, pos_weight=torch.tensor(3.0)).item()
        assert model.train_on_batch(X, y, class_weight={1: 3}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({"train_step": lambda self, data: [1.0]}, TypeError, "dict of numbers"),
        ({"train_step": lambda self, data: {"rows": self(data[0])}}, TypeError, "'rows'.*mean"),
        (
            {"train_step": lambda self, data: {"a": (self(data[0]) + self(data[0])).sum()}},
            ValueError,
            "2 times",
        ),
        ({"compute_loss": lambda self, x, y, y_pred, weight: y_pred}, TypeError, "scalar"),
        (
            {
                "compute_loss": lambda self, *parts: torchfit.Model.compute_loss(self, *parts) + 1,
                "train_step": lambda self, data: {"mine": self.compute_loss(*data, self(data[0]))},
            },
            ValueError,
            "does not return its value",
        ),
    ],
)
def test_mistakes(methods, error, message):
    metrics = None if message == "dict of numbers" else ["mae"]
    with pytest.raises(error, match=message):
        build(methods, metrics=metrics).fit(X, Y, **QUIET)
