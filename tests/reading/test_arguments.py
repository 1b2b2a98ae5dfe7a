"""What `forward`, a loss and a metric are called with."""

import functools
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.model.kit import Echo, compiled, same_bits, snapshot, table

X, Y = table()


@pytest.mark.parametrize(
    ("names", "target_first"),
    [
        *[
            (names, True)
            for names in ("y_actual y_pred", "true pred", "gt out", "real pred", "y x", "x x_hat")
        ],
        *[(names, True) for names in ("actual predicted", "labels probs", "yTrue yPred", "mask pred_mask")],
        *[(names, False) for names in ("a b", "x y", "y t", "y y_true", "input target", "y_hat y", "p q")],
        *[(names, False) for names in ("pred_labels true_labels", "student teacher_logits", "z scores")],
    ],
)
def test_the_order_of_a_function_follows_both_names(names, target_first):
    first, second = names.split()
    ratio = eval(f"lambda {first}, {second}: {first} / {second}")
    found = compiled(Echo(), ratio, [ratio]).evaluate([1.0], [4.0], verbose=0)
    assert found == [4 if target_first else 0.25] * 2


def test_a_torch_loss_with_its_own_call_runs_on_each_batch_as_given():
    class Root(nn.MSELoss):
        calls = 0

        def __call__(self, prediction, target):
            self.calls += 1
            return super().__call__(prediction, target).sqrt()

    model = compiled(Echo(), loss := Root())
    x = torch.tensor([3.0, 3.0, 1.0, 1.0]).repeat(60)
    assert model.evaluate(x, 0 * x, batch_size=2, verbose=0) == pytest.approx(2)
    model.fit(x, 0 * x, batch_size=2, verbose=0)
    assert loss.calls == 240


def test_a_keras_loss_with_its_own_call_keeps_the_order_of_keras():
    class Doubled(torchfit.losses.MeanAbsolutePercentageError):
        def __call__(self, *arguments):
            return 2 * super().__call__(*arguments)

    assert compiled(Echo(), Doubled()).evaluate([1.0], [4.0], verbose=0) == 150


def test_class_weights_that_a_callback_gives_a_torch_loss_are_in_its_denominator():
    model = compiled(Echo(), loss := nn.CrossEntropyLoss())
    model.evaluate(X, Y, verbose=0)
    loss.weight = torch.tensor([1.0, 5.0, 0.2, 1.0])
    assert model.evaluate([*zip(X.split(7), Y.split(7), strict=True)], verbose=0) == pytest.approx(
        loss.cpu()(X, Y).item()
    )


class Told(Echo):
    def forward(self, x, training=False):
        return super().forward(x) + training


def test_a_training_parameter_is_told_the_mode():
    model, zeros = compiled(Told(), "mae"), torch.zeros(400)
    history = model.fit(zeros, zeros, 2, validation_data=(zeros, zeros), verbose=0).history
    assert (history["loss"], history["val_loss"]) == ([1], [0])
    assert (model.predict(zeros, verbose=0).max(), model(zeros).max()) == (0, 1)


class Flagged(Echo):
    def forward(self, x, return_features=False):
        return super().forward(x)


class Typed(Echo):
    def forward(self, x, temperature: float | None = None):
        return super().forward(x)


class Masked(Echo):
    def forward(self, x, mask=None):
        return super().forward(x) if mask is None else (x * mask).sum(1)


WEIGHTED = torch.tensor([1.0, 2.0]), torch.tensor([2.0, 5.0]), torch.tensor([1.0, 3.0])


@pytest.mark.parametrize("module", [Told, Flagged, Typed])
def test_a_setting_does_not_swallow_the_target(module):
    model = compiled(module(), "mae")
    assert model.evaluate(TensorDataset(*WEIGHTED), verbose=0) == 5
    assert model.predict(TensorDataset(*WEIGHTED[:2]), verbose=0).tolist() == [1, 2]


def test_an_optional_input_that_could_be_the_target_must_be_named():
    model, (x, y, weight) = compiled(Masked(), "mae"), WEIGHTED
    with pytest.raises(ValueError, match=r"could be \(x, mask, target\).*sample_weight"):
        model.evaluate([WEIGHTED], verbose=0)
    assert model.evaluate([({"x": x}, y, weight)], verbose=0) == 5
    assert model.evaluate([(torch.ones(2, 3), torch.eye(2, 3), y)], verbose=0) == 2.5


@pytest.mark.parametrize("module", [Echo, Masked])
@pytest.mark.parametrize("place", [0, 2])
def test_file_names_in_a_batch_are_passed_over(module, place):
    rows = [[torch.tensor(float(row)), 0.0] for row in range(4)]
    loader = DataLoader([(*row[:place], "a.png", *row[place:]) for row in rows], 3)
    model = compiled(module(), "mae")
    assert model.evaluate(loader, verbose=0) == 1.5
    assert model.predict(loader, verbose=0).tolist() == [0, 1, 2, 3]


def test_text_that_forward_requires_reaches_it():
    class Lengths(Echo):
        def forward(self, x, text):
            return x + torch.tensor([len(one) for one in text], device=x.device)

    assert (
        compiled(Lengths(), "mae").evaluate([(torch.zeros(2), ["a", "abc"], torch.zeros(2))], verbose=0) == 2
    )


class Margin(Echo):
    def forward(self, x, labels=None):
        return super().forward(x) - (0 if labels is None else F.one_hot(labels, 4))


class LossFirst(Echo):
    def forward(self, x, labels=None):
        return x if labels is None else (F.cross_entropy(x, labels), x)


class LossAlone(Echo):
    def forward(self, x, labels=None):
        return x if labels is None else F.cross_entropy(x, labels)


@pytest.mark.parametrize("loss", ["ce", lambda p, t: F.cross_entropy(p, t)])
@pytest.mark.parametrize(("module", "margin"), [(Margin, 1), (LossFirst, 0), (LossAlone, 0)])
def test_a_label_key_that_names_a_parameter_reaches_it(module, margin, loss):
    model, data = compiled(module(), loss), {"x": X, "labels": Y}
    expected = F.cross_entropy(X - margin * F.one_hot(Y, 4), Y).item()
    assert model.evaluate(data, batch_size=2, verbose=0) == pytest.approx(expected)
    np.testing.assert_array_equal(model.predict(data, verbose=0), X)


@pytest.mark.parametrize(
    "build", [lambda p: torch.optim.SGD(p, 0.1), functools.partial(torch.optim.SGD, lr=0.1)]
)
def test_a_function_that_builds_an_optimizer_may_come_first(build):
    model = compiled(Echo(), build, "mse")
    assert (type(model.optimizer), model.metrics_names) == (torch.optim.SGD, ["loss"])


def test_a_loss_of_one_argument_may_come_first_too():
    assert compiled(Echo(), lambda output: output.sum(), "mse").evaluate([3.0], [1.0], verbose=0) == [3, 4]


def test_objects_of_keras_itself_are_named():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    with pytest.raises(TypeError, match="is a Keras Sequential"):
        torchfit.Model(keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.5)]))
    with pytest.raises(TypeError, match="`optimizer`"):
        compiled(Echo(), keras.optimizers.Adam(), "mse")


class Recurrent(nn.Module):
    def __init__(self, layer, prepare=lambda x: x):
        super().__init__()
        self.layer, self.prepare = layer, prepare

    def forward(self, x):
        output = self.layer(self.prepare(x))
        return self.prepare(output[0] if isinstance(output, tuple) else output).flatten(1).mean(1)


@pytest.mark.parametrize("steps", [3, 4, 8])
@pytest.mark.parametrize("build", [lambda: nn.LSTM(2, 2), lambda: nn.TransformerEncoderLayer(2, 1, 4)])
def test_rows_that_reach_a_layer_as_its_time_axis_are_refused(build, steps):
    x, y = torch.randn(8, steps, 2), torch.zeros(8)
    model = compiled(Recurrent(build()), "mse")
    before = snapshot(model.module)
    calls = [lambda: model.fit(x, y, 4, verbose=0), lambda: model.predict(x, 1, verbose=0)]
    for call in [*calls, lambda: model.evaluate(DataLoader(TensorDataset(x, y), 4), verbose=0)]:
        with pytest.raises(ValueError, match="batch_first=True"):
            call()
    assert same_bits(before, snapshot(model.module))

    model.fit([(x, y)], verbose=0)
    swapped = Recurrent(build(), lambda x: x.transpose(0, 1).contiguous()).eval()
    np.testing.assert_allclose(
        torchfit.Model(swapped).predict(x, 4, verbose=0), swapped.cpu()(x).detach(), atol=1e-5
    )


def test_a_table_given_to_a_recurrent_layer_is_refused():
    with pytest.raises(ValueError, match=r"\(rows, steps, features\)"):
        compiled(Recurrent(nn.GRU(4, 2, batch_first=True)), "mse").fit(X, Y, verbose=0)
