"""Small promises of Model and of its losses, one test each."""

import copy
import inspect
import pickle
import random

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
from torchfit.callbacks import LambdaCallback

X, Y = table()
SPARSE = "sparse_categorical_crossentropy"


def test_a_model_holds_the_users_own_module():
    module = nn.Linear(4, 3)
    model = compiled(module, SPARSE)
    model.fit(X.long(), Y, validation_split=0.2, verbose=0)
    model.predict_proba(X.long(), verbose=0)
    assert model.module is module
    assert not isinstance(model, nn.Module)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert list(twin.state_dict()) == ["weight", "bias"]
        assert vars(twin).keys() == vars(nn.Linear(1, 1)).keys()
        assert not twin._forward_pre_hooks


@pytest.mark.skipif(torch.accelerator.is_available(), reason="pretends to have a GPU")
@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_the_default_device_is_the_accelerator_or_else_the_cpu(monkeypatch, kind):
    assert torchfit.Model(nn.Identity()).device.type == "cpu"
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    with pytest.raises(ValueError, match=f"`device` is .*'{kind}'"):  # chosen, and then found missing
        torchfit.Model(nn.Identity())


@pytest.mark.parametrize(
    ("method", "names"),
    [
        (
            "fit",
            "x y batch_size epochs verbose callbacks validation_split validation_data shuffle class_weight "
            "sample_weight initial_epoch steps_per_epoch validation_steps validation_batch_size "
            "validation_freq",
        ),
        ("evaluate", "x y batch_size verbose sample_weight steps callbacks return_dict"),
        ("predict", "x batch_size verbose steps callbacks"),
    ],
)
def test_arguments_come_in_the_order_of_keras(method, names):
    assert list(inspect.signature(getattr(torchfit.Model, method)).parameters) == ["self", *names.split()]


@pytest.mark.parametrize(
    ("positional", "optimizer", "names"),
    [
        (("mse", ["mae"]), torch.optim.Adam, ["loss", "mae"]),
        (("sgd", "mse"), torch.optim.SGD, ["loss"]),
        (("sgd", "mse", ["mae"]), torch.optim.SGD, ["loss", "mae"]),
        ((lambda prediction, target: (prediction - target) ** 2,), torch.optim.Adam, ["loss"]),
    ],
)
def test_compile_by_position(positional, optimizer, names):
    model = compiled(Echo(), *positional)
    assert isinstance(model.optimizer, optimizer)
    assert model.metrics_names == names
    assert model.evaluate([3.0], [1.0], verbose=0) == ([4, 2] if "mae" in names else 4)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="mixed_float16"):
        compiled(Echo(), "mse", precision="float16")


def test_evaluate_builds_no_optimizer():
    built = []
    model = compiled(Echo(), "mse", optimizer=lambda weights: built.append(1) or torch.optim.SGD(weights))
    assert model.evaluate([3.0], [1.0], verbose=0) == 4
    assert not built


def test_the_history_outlives_an_exception():
    model = compiled(mlp(), SPARSE)
    failing = LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (2 - epoch))
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, epochs=5, callbacks=[failing], verbose=0)
    assert (model.history.epoch, model.history.params["epochs"]) == ([0, 1], 5)


def test_one_seed_serves_python_numpy_and_torch():
    torchfit.set_random_seed(3)
    assert random.random() == random.Random(3).random()
    assert np.random.rand() == np.random.RandomState(3).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))


def test_torchs_seed_alone_governs_shuffling():
    def order(seed):
        module, seen = Echo(), []
        module.register_forward_pre_hook(lambda _, args: seen.extend(args[0].tolist()))
        torch.manual_seed(seed)
        compiled(module, "mse").fit(np.arange(20.0), np.zeros(20), verbose=0)
        return seen

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("y target targets label labels", 5), ("y target targets label", 4), ("y target targets", 3)],
)
def test_the_target_of_a_mapping_is_the_first_of_the_known_keys(keys, expected):
    batch = {"x": torch.zeros(1)} | {key: torch.tensor([n]) for n, key in enumerate(keys.split(), 1)}
    assert compiled(Echo(), "mae").evaluate([batch], verbose=0) == expected


def test_a_list_stays_whole_where_a_tuple_is_spread():
    class Counting(nn.Module):
        def forward(self, first, second=None):
            return torch.tensor([isinstance(first, list)])

    model, parts = torchfit.Model(Counting()), (torch.zeros(1), torch.zeros(1))
    assert model.predict([(list(parts),)], verbose=0).tolist() == [True]
    assert model.predict([(parts,)], verbose=0).tolist() == [False]


def test_predict_reads_batches_as_fit_did():
    class Shifted(Echo):
        def forward(self, x, shift=0):
            return super().forward(x) + shift

    one = torch.ones(1)
    for batch, expected in [((one, one), 1), ((one, one, -one), 2)]:
        model = compiled(Shifted(), "mse")
        model.fit([batch], verbose=0)
        assert model.predict([(one, one)], verbose=0).tolist() == [expected]


def test_floats_take_the_modules_dtype_and_integers_are_left_alone():
    class Noting(Echo):
        def forward(self, real, whole):
            self.seen = real.dtype, whole.dtype
            return real

    model = torchfit.Model(Noting().double(), device="cpu")
    model.predict([torch.ones(1).half(), torch.ones(1).short()], verbose=0)
    assert model.module.seen == (torch.float64, torch.int16)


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


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, prediction, target):
        return (self.scale * prediction - target) ** 2


def test_the_parameters_of_a_loss_are_trained_and_saved(tmp_path):
    trained, loaded = Temperature(), Temperature()
    model = compiled(Echo(), "sgd", trained, learning_rate=0.25)
    model.fit([1.0], [3.0], verbose=0)
    model.save(tmp_path / "model.pt")
    compiled(Echo(), "sgd", loaded).load(tmp_path / "model.pt")
    assert trained.scale.item() == loaded.scale.item() == 1 + 0.25 * 2 * 2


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
