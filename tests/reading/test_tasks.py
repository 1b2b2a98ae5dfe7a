"""What an output means is settled from evidence, whatever the first batch happens to hold."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from safetensors.torch import load_file
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torch import nn
from torchvision.ops import sigmoid_focal_loss

import torchfit
from tests.model.kit import Echo, compiled

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(24, 3)).astype(np.float32)
LABELS = RNG.integers(3, size=24)
ONE_HOT = np.eye(3, dtype=np.float32)[LABELS]
# The first rows look one-hot, and only the last show that a row may have several labels.
SEVERAL = np.maximum(ONE_HOT, (np.arange(24)[:, None] >= 20) * np.array([1, 1, 0], np.float32))
BY_ELEMENT = ((LOGITS > 0) == SEVERAL).mean()
BY_ARGMAX = (LOGITS.argmax(1) == LABELS).mean()


def focal(prediction, target):
    return sigmoid_focal_loss(prediction, target, reduction="mean")


def unreadable(prediction, target):
    """It applies no operation that tells the task."""
    return (F.softplus(prediction) - prediction * target).mean()


def scores(model, *data, **settings):
    return model.evaluate(*data, verbose=0, return_dict=True, **settings)


def stream(*columns, size=4):
    """Batches whose targets are not at hand."""
    return zip(*(torch.as_tensor(column).split(size) for column in columns), strict=True)


@pytest.mark.parametrize("loss", [focal, unreadable, "crossentropy"])
@pytest.mark.parametrize("batch_size", [4, 24])
def test_several_labels_in_the_last_rows_decide_for_all(loss, batch_size):
    found = scores(compiled(Echo(), loss, ["accuracy", "f1"]), LOGITS, SEVERAL, batch_size=batch_size)
    assert found["accuracy"] == pytest.approx(BY_ELEMENT)
    assert found["f1"] == pytest.approx(sk.f1_score(SEVERAL, LOGITS > 0, average="macro"))


def test_a_sigmoid_in_the_loss_decides_without_any_row_of_several_labels():
    model = compiled(Echo(), focal, ["accuracy"])
    assert scores(model, stream(LOGITS, ONE_HOT))["accuracy"] == pytest.approx(
        ((LOGITS > 0) == ONE_HOT).mean()
    )
    np.testing.assert_allclose(model.predict_proba(LOGITS, verbose=0), expit(LOGITS), atol=1e-6)
    assert "multilabel (the loss applies a sigmoid)" in str(model.plan)


@pytest.mark.parametrize("loss", [unreadable, "crossentropy"])
def test_a_stream_that_contradicts_its_first_batch_asks_for_the_task(loss):
    with pytest.raises(ValueError, match="task="):
        scores(compiled(Echo(), loss, ["accuracy"]), stream(LOGITS, SEVERAL))
    model = compiled(Echo(), loss, ["accuracy"], task="multilabel")
    assert scores(model, stream(LOGITS, SEVERAL))["accuracy"] == pytest.approx(BY_ELEMENT)


def test_validation_rows_are_read_as_training_read_its_own():
    model = compiled(Echo(), "sgd", "crossentropy", ["accuracy"])
    history = model.fit(LOGITS, SEVERAL, validation_data=(LOGITS, ONE_HOT), verbose=0).history
    assert history["val_accuracy"] == pytest.approx([((LOGITS > 0) == ONE_HOT).mean()])


def test_training_under_a_new_compile_reads_afresh():
    model = compiled(Echo(), "crossentropy")
    model.fit(LOGITS, SEVERAL, verbose=0)
    model.compile("crossentropy", ["accuracy"])
    assert model.fit(LOGITS, ONE_HOT, verbose=0).history["accuracy"] == pytest.approx([BY_ARGMAX])


@pytest.mark.parametrize("loss", [None, unreadable, "crossentropy"])
def test_predict_proba_asks_for_the_task_where_nothing_tells_it(loss):
    with pytest.raises(ValueError, match="task="):
        compiled(Echo(), loss=loss).predict_proba(LOGITS, verbose=0)
    for task, expected in [("multiclass", softmax(LOGITS, 1)), ("multilabel", expit(LOGITS))]:
        found = compiled(Echo(), loss=loss, task=task).predict_proba(LOGITS, verbose=0)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_first_batch_alone_does_not_choose_the_softmax():
    model = compiled(Echo(), unreadable)
    model.fit(stream(LOGITS, SEVERAL), verbose=0)
    with pytest.raises(ValueError, match="task="):
        model.predict_proba(LOGITS, verbose=0)


def test_one_unit_needs_no_task():
    found = torchfit.Model(Echo()).predict_proba(LOGITS[:, :1], verbose=0)
    np.testing.assert_allclose(found, expit(LOGITS[:, :1]), atol=1e-6)


class ByHand(torchfit.Model):
    def train_step(self, data):
        x, y = data
        loss = focal(self(x), y)
        loss.backward()
        return {"loss": loss}


class Overridden(torchfit.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return focal(y_pred, y)


class OwnLoss(Echo):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"logits": logits} | ({} if labels is None else {"loss": focal(logits, labels)})


@pytest.mark.parametrize("metrics", [None, ["accuracy"]])
@pytest.mark.parametrize(("kind", "module"), [(ByHand, Echo), (Overridden, Echo), (torchfit.Model, OwnLoss)])
def test_the_loss_is_read_wherever_it_is_computed(kind, module, metrics):
    model = kind(module())
    model.compile(metrics=metrics)
    history = model.fit(LOGITS, ONE_HOT, verbose=0).history
    np.testing.assert_allclose(model.predict_proba(LOGITS, verbose=0), expit(LOGITS), atol=1e-6)
    assert not metrics or history["accuracy"] == pytest.approx([((LOGITS > 0) == ONE_HOT).mean()])


def test_a_function_that_takes_the_difference_puts_the_threshold_at_one_half():
    model = compiled(Echo(), lambda guess, truth: (guess - truth).square(), ["accuracy"])
    assert scores(model, [0.2, 0.4, 0.9], [0, 0, 1])["accuracy"] == 1


def test_errors_under_a_function_with_a_sigmoid_are_those_of_the_probabilities():
    found = scores(compiled(Echo(), focal, ["mae"]), LOGITS, SEVERAL)["mae"]
    assert found == pytest.approx(np.abs(expit(LOGITS) - SEVERAL).mean())


def test_a_binary_loss_may_train_declared_exclusive_classes():
    model = compiled(Echo(), "bce", ["accuracy"], task="multiclass")
    assert scores(model, LOGITS, ONE_HOT)["accuracy"] == pytest.approx(BY_ARGMAX)


def test_two_units_may_be_declared_binary():
    found = compiled(Echo(), nn.CrossEntropyLoss(), task="binary").predict_proba(LOGITS[:, :2], verbose=0)
    np.testing.assert_allclose(found, softmax(LOGITS[:, :2], 1), atol=1e-6)


def test_tasks_by_output():
    class Two(Echo):
        def forward(self, x):
            return {"tags": super().forward(x), "size": x[:, :1]}

    model = compiled(Two(), loss=unreadable, task={"tags": "multilabel", "size": "regression"})
    found = model.predict_proba(LOGITS, verbose=0)
    np.testing.assert_allclose(found["tags"], expit(LOGITS), atol=1e-6)
    np.testing.assert_array_equal(found["size"], LOGITS[:, :1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "mse", "task": "multi-label"}, "Did you mean 'multilabel'"),
        ({"loss": "sparse_categorical_crossentropy", "task": "multilabel"}, "picks one of several classes"),
        ({"loss": "ce", "task": "next_token"}, "rows, steps, classes"),
    ],
)
def test_a_task_that_cannot_hold_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        scores(compiled(Echo(), **settings), LOGITS, LABELS)


CUBE = torch.tensor(RNG.normal(size=(6, 4, 4))).float()
STEPS = torch.tensor(RNG.integers(4, size=(6, 4)))


@pytest.mark.parametrize("axis", [1, -1])
def test_the_class_axis_follows_the_softmax_where_both_fit(axis):
    expected = (CUBE.argmax(axis) == STEPS).double().mean().item()
    in_module = compiled(nn.Softmax(axis), "sparse_categorical_crossentropy", ["accuracy"])
    in_loss = compiled(Echo(), lambda p, t: F.cross_entropy(p.movedim(axis, 1).contiguous(), t), ["accuracy"])
    by_torch = compiled(nn.LogSoftmax(axis), nn.NLLLoss(), ["accuracy"])
    for model in (in_module, in_loss, by_torch):
        found = scores(model, CUBE, STEPS)
        assert found["accuracy"] == pytest.approx(expected)
        assert found["loss"] == pytest.approx(F.cross_entropy(CUBE.movedim(axis, 1), STEPS).item())
        np.testing.assert_allclose(model.predict_proba(CUBE, verbose=0), CUBE.softmax(axis), atol=1e-6)


def test_one_hot_masks_with_the_channels_first():
    logits, labels = (
        torch.tensor(RNG.normal(size=(3, 2, 5, 5))),
        torch.tensor(RNG.integers(2, size=(3, 5, 5))),
    )
    found = scores(compiled(Echo(), "categorical_crossentropy"), logits, F.one_hot(labels).movedim(-1, 1))
    assert found["loss"] == pytest.approx(F.cross_entropy(logits, labels).item())


@pytest.mark.parametrize(
    ("ending", "loss", "x", "y"),
    [
        (nn.Softmax(-1), "ce", torch.rand(4, 3, 8, 8), torch.zeros(4, 8, 8).long()),
        (nn.Softmax(0), "ce", LOGITS, LABELS),
        (nn.LogSoftmax(0), nn.NLLLoss(), LOGITS, LABELS),
        (nn.Softmax(1), "bce", LOGITS[:, :1], LABELS % 2),
    ],
)
def test_a_softmax_along_another_axis_is_refused(ending, loss, x, y):
    with pytest.raises(ValueError, match="ends in a softmax over"):
        scores(compiled(ending, loss), x, y)


def test_nll_loss_refuses_logits_that_happen_to_be_negative():
    with pytest.raises(ValueError, match="log-softmax"):
        scores(compiled(Echo(), nn.NLLLoss()), np.full((4, 3), -0.1), LABELS[:4])


@pytest.mark.parametrize("loss", [nn.SoftMarginLoss(), nn.HingeEmbeddingLoss()])
def test_a_signed_loss_refuses_a_0_in_any_batch(loss):
    with pytest.raises(ValueError, match=r"2 \* y - 1"):
        scores(compiled(Echo(), loss), stream([1.0, 2.0, 3.0], [1.0, -1.0, 0.0], size=1))


def test_binary_crossentropy_takes_jittered_labels():
    found = torchfit.losses.BinaryCrossentropy(from_logits=True)(
        [[1.1], [-0.05]], torch.tensor([[1.0], [2.0]])
    )
    assert found == pytest.approx((np.log1p(np.e) - 1.1 + np.log1p(np.e**2) + 0.1) / 2)


SOFT = torch.tensor(0.7 * ONE_HOT + 0.1)
X, Y = torch.tensor(LOGITS), torch.tensor(LABELS)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), "crossentropy", lambda p, t: F.cross_entropy(p, t)])
@pytest.mark.parametrize("order", [(Y, SOFT), (SOFT, Y)])
def test_hard_and_soft_targets_may_alternate(loss, order):
    top = torchmetrics.classification.MulticlassAccuracy(3, average="micro")
    metrics = ["accuracy", "sparse_categorical_accuracy", "categorical_accuracy", top, "auc"]
    model = compiled(Echo(), "sgd", loss, metrics)
    history = model.fit([(X, one) for one in order], validation_data=(X, order[1]), verbose=0).history
    assert history["loss"] == pytest.approx([sum(F.cross_entropy(X, one).item() for one in order) / 2])
    assert history["val_loss"] == pytest.approx([F.cross_entropy(X, order[1]).item()])
    for prefix in ("", "val_"):
        found = [history[prefix + key][0] for key in model.metrics_names[1:]]
        area = sk.roc_auc_score(LABELS, softmax(LOGITS, 1), multi_class="ovr")
        assert found == pytest.approx([BY_ARGMAX] * 4 + [area])


def test_balanced_class_weights_count_hard_and_soft_targets():
    model = compiled(Echo(), "sgd", "crossentropy")
    found = model.fit([(X, Y), (X[:5], SOFT[:5])], class_weight="balanced", verbose=0).history["loss"]
    labels = torch.cat([Y, Y[:5]])
    losses = torch.cat(
        [F.cross_entropy(X, Y, reduction="none"), F.cross_entropy(X, SOFT, reduction="none")[:5]]
    )
    assert found == pytest.approx([(losses * 29 / 3 / labels.bincount()[labels]).mean().item()])


class WithAuxiliary(Echo):
    def __init__(self, in_training, in_eval):
        super().__init__()
        self.forms = in_eval, in_training

    def forward(self, x):
        return self.forms[self.training](super().forward(x), -x)


@pytest.mark.parametrize(
    ("in_training", "in_eval", "names"),
    [
        (lambda a, b: {"logits": a, "aux": b}, lambda a, b: a, ["logits", "aux"]),
        (lambda a, b: {"main": a, "side": b}, lambda a, b: {"main": a}, ["main", "side"]),
        (lambda a, b: (a, b), lambda a, b: a, ["output_1", "output_2"]),
    ],
)
def test_an_output_may_exist_in_training_alone(in_training, in_eval, names):
    model = compiled(
        WithAuxiliary(in_training, in_eval),
        loss=dict.fromkeys(names, "ce"),
        loss_weights={names[1]: 0.4},
        metrics=dict.fromkeys(names, "accuracy"),
    )
    history, main = model.fit(X, Y, validation_data=(X, Y), verbose=0).history, F.cross_entropy(X, Y).item()
    assert history["loss"] == pytest.approx([main + 0.4 * F.cross_entropy(-X, Y).item()])
    assert history["val_loss"] == pytest.approx([main])
    expected = [main, main, np.nan, BY_ARGMAX, np.nan]
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(expected, nan_ok=True)
    found = model.predict_proba(X, verbose=0)
    np.testing.assert_allclose(found["main"] if isinstance(found, dict) else found, X.softmax(1), atol=1e-6)


def test_a_list_of_losses_follows_the_order_of_a_dict_of_outputs():
    module = WithAuxiliary(*[lambda a, b: {"z": a, "a": b}] * 2)
    found = scores(compiled(module, ["mse", "mae"]), [2.0, 2.0], [np.zeros(2), np.zeros(2)])
    assert found == {"loss": 6, "z_loss": 4, "a_loss": 2}


@pytest.mark.parametrize(
    ("hook", "expected"), [("on_epoch_end", [1, 2]), ("on_train_batch_end", [60.5, 180.5])]
)
def test_a_tensor_among_the_loss_weights_is_followed(hook, expected):
    beta, x = torch.tensor(0.0), torch.ones(120, 1)
    model = compiled(WithAuxiliary(*[lambda a, b: (a, b)] * 2), "sgd", ["mse", "mse"], loss_weights=[1, beta])
    anneal = torchfit.callbacks.LambdaCallback(**{hook: lambda *_: beta.add_(1)})
    assert model.fit(x, 0 * x, 1, epochs=2, callbacks=[anneal], verbose=0).history["loss"] == expected


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_the_reading_and_the_columns_travel_with_the_weights(name, tmp_path):
    frame, trained = pd.DataFrame(LOGITS, columns=[*"abc"]), compiled(nn.Linear(3, 3), "crossentropy")
    trained.fit(frame, SEVERAL, verbose=0)
    trained.save_weights(tmp_path / name)

    served, bare = torchfit.Model(nn.Linear(3, 3)), nn.Linear(3, 3)
    served.load_weights(tmp_path / name)
    bare.load_state_dict((torch.load if name == "w.pt" else load_file)(tmp_path / name))
    found = served.predict_proba(frame[[*"cab"]], verbose=0)
    np.testing.assert_allclose(found, bare(X).sigmoid().detach(), atol=1e-6)
    assert "multilabel (a row of the targets does not sum to 1)" in str(served.plan)


def test_a_resumed_run_reads_its_output_as_the_first_batch_showed(tmp_path):
    class Batches:
        def __iter__(self):
            return iter([(X, torch.tensor(SEVERAL)), (X, torch.tensor(ONE_HOT))])

    def interrupt(batch, logs):
        if batch == 1:
            raise InterruptedError

    def run(*callbacks):
        backup = torchfit.callbacks.BackupAndRestore(tmp_path, save_freq=1)
        return compiled(Echo(), "sgd", "ce").fit(Batches(), callbacks=[backup, *callbacks], verbose=0).history

    with pytest.raises(InterruptedError):
        run(torchfit.callbacks.LambdaCallback(on_train_batch_begin=interrupt))
    expected = F.binary_cross_entropy_with_logits(X.repeat(2, 1), torch.tensor(np.vstack([SEVERAL, ONE_HOT])))
    assert run()["loss"] == pytest.approx([expected.item()])
