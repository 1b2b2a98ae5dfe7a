"""How outputs and targets reach the loss: their dtypes, scales, class axes and weights."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchfit
from tests.model.kit import Echo, compiled, mlp, table
from torchfit import losses

X, Y = table()
SPARSE = "sparse_categorical_crossentropy"


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float64])
def test_targets_become_what_the_loss_needs(dtype):
    labels = Y % 2
    for x, loss, target in [
        (X, nn.CrossEntropyLoss(), labels),
        (X[:, 0], nn.BCEWithLogitsLoss(), labels.float()),
    ]:
        value = compiled(Echo(), loss).evaluate(x, labels.to(dtype), verbose=0)
        assert value == pytest.approx(loss(x, target).item())


def test_tokens_may_stay_unsigned():
    batch = X.reshape(10, 4, 4)[:, :2], Y[:20].reshape(10, 2)
    expected = F.cross_entropy(batch[0].mT, batch[1]).item()
    model = compiled(Echo(), SPARSE)
    assert model.evaluate([(batch[0], batch[1].to(torch.uint16))], verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
def test_a_loss_of_log_probabilities_refuses_any_other_ending(ending):
    with pytest.raises(ValueError, match="log-softmax"):
        compiled(ending, nn.NLLLoss()).evaluate(X, Y, verbose=0)


def test_a_one_hot_target_cannot_be_padded_with_a_label():
    one_hot = F.one_hot(Y).float()
    one_hot[-1] = -100
    with pytest.raises(ValueError, match=r"\[0, 1\].*-100"):
        compiled(mlp(), "categorical_crossentropy").evaluate(X, one_hot, verbose=0)


def test_class_weight_serves_what_can_be_read_twice_and_only_training():
    x, y = torch.tensor([1.0, 1.0, 1.0, 3.0]), torch.tensor([0, 0, 0, 1])

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    for data in (TensorDataset(x, y), Stream(), DataLoader(Stream(), 3), [(x, y)]):
        model = compiled(Echo(), "mae")
        logs = model.fit(data, class_weight="balanced", validation_data=(x, y), verbose=0).history
        assert logs == {"loss": [pytest.approx((3 * 2 / 3 + 2 * 2) / 4)], "val_loss": [5 / 4]}
    with pytest.raises(ValueError, match="balanced"):
        compiled(Echo(), "mae").fit(iter([(x, y)]), class_weight="balanced", verbose=0)


@pytest.mark.parametrize("negative", [0, -1])
@pytest.mark.parametrize("overrides", [False, True])
def test_balanced_classes_of_a_hinge_loss(negative, overrides):
    class Overriding(torchfit.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight)

    model = (Overriding if overrides else torchfit.Model)(Echo())
    model.compile(loss="hinge")
    history = model.fit([1.0, 1.0, 1.0, 1.0], [negative] * 3 + [1], class_weight="balanced", verbose=0)
    assert history.history["loss"] == [pytest.approx(3 * 2 / 3 * 2 / 4)]


def test_from_logits_then_the_operation_then_the_type_of_the_loss_settle_the_scale():
    chances = X.softmax(1)
    for module, x, loss, expected in [
        (nn.Softmax(1), X, losses.SparseCategoricalCrossentropy(from_logits=True), chances.softmax(1)),
        (nn.Identity(), chances, losses.SparseCategoricalCrossentropy(from_logits=False), chances),
        (nn.Softmax(1), X, SPARSE, chances),
        (nn.Identity(), chances, nn.BCELoss(), chances),
        (nn.Identity(), chances, SPARSE, chances.softmax(1)),
    ]:
        np.testing.assert_allclose(compiled(module, loss).predict_proba(x, verbose=0), expected, atol=1e-6)


def test_a_sequence_of_one_step_is_not_taken_for_a_single_unit():
    probabilities = compiled(Echo(), "categorical_crossentropy").predict_proba(X[:, None], verbose=0)
    np.testing.assert_allclose(probabilities, softmax(X[:, None].numpy(), -1), atol=1e-6)


def test_the_scale_is_settled_for_each_mode():
    class Deployed(Echo):
        def forward(self, x):
            return super().forward(x) if self.training else x.softmax(1)

    logs = compiled(Deployed(), SPARSE).fit(X, Y, validation_data=(X, Y), verbose=0).history
    assert [*logs["loss"], *logs["val_loss"]] == pytest.approx([F.cross_entropy(X, Y).item()] * 2)


def test_a_softmax_in_compute_loss_is_not_applied_twice():
    class Softened(torchfit.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return super().compute_loss(x, y, y_pred.softmax(1))

    model = Softened(Echo())
    model.compile(loss=SPARSE)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(F.cross_entropy(X, Y).item())


def test_built_in_losses_read_a_tuples_first_item_and_functions_all_of_it():
    class Pair(nn.Module):
        def forward(self, x):
            return x, 10 * x

    assert compiled(Pair(), "mae", ["mse"]).evaluate([3.0], [1.0], verbose=0) == [2, 4]
    assert compiled(Pair(), lambda pair, target: pair[1] - target).evaluate([3.0], [1.0], verbose=0) == 29


def test_a_square_one_hot_target_has_its_classes_last_for_keras_and_first_for_torch():
    x = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))
    y = torch.eye(3).expand(2, 3, 3)
    for loss, axis in [("categorical_crossentropy", 2), (nn.CrossEntropyLoss(), 1)]:
        expected = -(y.numpy() * np.log(softmax(x.numpy(), axis))).sum(axis).mean()
        assert compiled(Echo(), loss).evaluate(x, y, verbose=0) == pytest.approx(expected)


def test_a_batch_that_contradicts_the_class_axis_is_an_error():
    batches = [(torch.zeros(2, steps, 3), torch.zeros(2, steps)) for steps in (3, 4)]
    with pytest.raises(ValueError, match="as the first batch had"):
        compiled(Echo(), nn.CrossEntropyLoss()).evaluate(batches, verbose=0)


def test_a_function_gets_a_flattened_output_as_it_is_in_a_last_batch_of_one():
    x, y = X[:15].reshape(5, 3, 4), Y[:15].reshape(5, 3)
    model = compiled(nn.Flatten(0, 1), lambda output, labels: F.cross_entropy(output, labels.flatten()))
    assert model.evaluate(x, y, 2, verbose=0) == pytest.approx(F.cross_entropy(X[:15], Y[:15]).item())


def test_the_users_code_cannot_write_to_a_ready_batch():
    def hinge(prediction, target):
        target[target == 0] = -1
        return (1 - prediction * target).relu()

    class OwnLoss(nn.Module):
        def forward(self, x, labels):
            return hinge(x, labels).mean()

    class InLoss(torchfit.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return hinge(y_pred, y).mean()

    class InStep(torchfit.Model):
        def test_step(self, data):
            return {"loss": hinge(*data).mean()}

    batches = [(torch.ones(1), torch.zeros(1)) for _ in range(2)]
    assert compiled(Echo(), hinge, ["mae"]).evaluate(batches, verbose=0) == [2, 1]
    for model in (torchfit.Model(OwnLoss()), InLoss(Echo()), InStep(Echo())):
        model.compile()
        assert model.evaluate(batches, verbose=0) == 2
    assert [target.item() for _, target in batches] == [0, 0]


@pytest.mark.parametrize(
    "loss",
    [
        lambda first, second, truth: (first + second - truth).abs(),
        lambda output, truth: (sum(output) - truth).abs().mean(0, keepdim=True),
    ],
)
def test_a_function_of_two_outputs(loss):
    class Pair(nn.Module):
        def forward(self, x):
            return x, x

    assert compiled(Pair(), loss).evaluate([1.0, 2.0, 6.0], [0.0] * 3, batch_size=2, verbose=0) == 6


def test_a_half_precision_output_is_scored_in_float32():
    model = compiled(Echo().bfloat16(), "mse")
    assert model.evaluate([255.0], [0.5], verbose=0) == 254.5**2
    assert model.predict([255.0], verbose=0).dtype == np.float32
