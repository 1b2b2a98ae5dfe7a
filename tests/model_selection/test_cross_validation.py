import joblib
import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_iris
from sklearn.metrics import accuracy_score, f1_score, log_loss, mean_squared_error
from sklearn.model_selection import KFold, ShuffleSplit, StratifiedKFold
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from torchfit import callbacks, cross_validate

X, Y = load_iris(return_X_y=True)


def compiled(module, loss="sparse_categorical_crossentropy", metrics=("accuracy", "f1")):
    model = torchfit.Model(module, device="cpu")
    model.compile(loss=loss, metrics=list(metrics), learning_rate=0.05, run_eagerly=True)
    return model


def build():
    return compiled(nn.Linear(4, 3))


def test_folds_and_scores_are_scikit_learns():
    result = cross_validate(build, X, Y, cv=3, seed=4, epochs=2)
    folds = list(StratifiedKFold(3, shuffle=True, random_state=4).split(X, Y))
    np.testing.assert_equal(result.folds, folds)
    chances = torch.tensor(result.predictions).double().softmax(1).numpy()
    expected = {
        "loss": [log_loss(Y[test], chances[test]) for _, test in folds],
        "accuracy": [accuracy_score(Y[test], chances[test].argmax(1)) for _, test in folds],
        "f1": [f1_score(Y[test], chances[test].argmax(1), average="macro") for _, test in folds],
    }
    assert list(result.scores) == list(expected)
    for name, values in expected.items():
        assert result.scores[name] == pytest.approx(values, abs=1e-6)
        assert (result.mean[name], result.std[name]) == pytest.approx(
            (np.mean(values), np.std(values)), abs=1e-6
        )
    assert [history.epoch for history in result.histories] == [[0, 1]] * 3
    assert f"accuracy  {np.mean(expected['accuracy']):.4f} ± " in str(result)


def test_random_labels_score_at_chance_though_each_fold_learns_them():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(200, 300)), random.integers(0, 2, 200)
    result = cross_validate(lambda: compiled(nn.Linear(300, 2)), x, y, epochs=10, batch_size=200)
    assert min(history.history["accuracy"][-1] for history in result.histories) > 0.95
    assert 0.38 < result.mean["accuracy"] < 0.62


def test_regression_folds_are_shuffled_and_weights_stay_out_of_the_scores():
    x, y = load_diabetes(return_X_y=True)
    weights = np.linspace(0, 3, len(y))
    plain, weighted = (
        cross_validate(lambda: compiled(nn.Linear(10, 1), "mse", []), x, y, cv=2, sample_weight=weight)
        for weight in (None, weights)
    )
    np.testing.assert_equal(weighted.folds, list(KFold(2, shuffle=True, random_state=0).split(x)))
    assert not np.array_equal(plain.predictions, weighted.predictions)
    errors = [mean_squared_error(y[test], weighted.predictions[test]) for _, test in weighted.folds]
    assert weighted.scores["loss"] == pytest.approx(errors, rel=1e-6)


class RowRecorder(nn.Linear):
    """Its input is the row's number. It notes the rows of training, validation and scoring."""

    def __init__(self):
        super().__init__(1, 3)
        self.seen, self.stage = {"train": set(), "validation": set(), "scored": set()}, None

    def forward(self, rows):
        if self.stage:
            self.seen[self.stage].update(rows.flatten().int().tolist())
        return super().forward(rows)


def stage_setter():
    class Stages(callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.module.stage = "train"

        def on_test_begin(self, logs=None):
            self.model.module.stage = "validation"

        def on_train_end(self, logs=None):
            self.model.module.stage = "scored"

    return Stages()


@pytest.mark.parametrize(("share", "validating"), [({}, 10), ({"validation_split": 0.3}, 30)])
def test_early_stopping_watches_whole_groups_of_the_training_folds(share, validating):
    modules, groups = [], np.arange(150) // 5

    def recording():
        modules.append(RowRecorder())
        return compiled(modules[-1])

    watchers = [callbacks.EarlyStopping(), stage_setter()]
    result = cross_validate(recording, np.arange(150.0)[:, None], Y, 3, groups, callbacks=watchers, **share)
    for module, (_, test) in zip(modules[-3:], result.folds, strict=True):
        assert module.seen["scored"] == set(test)
        assert len(module.seen["validation"]) == pytest.approx(validating, abs=5)
        assert sorted(group for rows in module.seen.values() for group in set(groups[list(rows)])) == [
            *range(30)
        ]
    assert not any(hasattr(watcher, "model") for watcher in watchers)


def test_each_fold_has_its_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    writers = [
        callbacks.ModelCheckpoint("saved/{epoch}.pt", save_best_only=True),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.BackupAndRestore("backup", delete_checkpoint=False),
    ]
    cross_validate(build, X, Y, cv=2, callbacks=writers)
    found = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("fold*")}
    for fold in ("fold1", "fold2"):
        assert {f"saved/{fold}-1.pt", f"{fold}-log.csv", f"backup/{fold}"} <= found
    assert capsys.readouterr() == ("", "")


def test_the_seed_alone_decides_and_the_random_state_is_put_back():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(Y))
    first = cross_validate(build, X, Y, cv=2)
    torch.rand(1)
    state = torch.get_rng_state()
    np.testing.assert_array_equal(cross_validate(build, dataset, cv=2).predictions, first.predictions)
    assert torch.equal(torch.get_rng_state(), state)
    assert not np.array_equal(
        cross_validate(build, X, Y, cv=first.folds, seed=1).predictions, first.predictions
    )


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_parallel_folds_give_the_same_result(backend, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def factory():
        model = torchfit.Model(nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 3)), device="cpu")
        model.compile(loss="sparse_categorical_crossentropy")
        return model

    threads = callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: logs.update(threads=torch.get_num_threads())
    )
    with joblib.parallel_config(backend):
        parallel = cross_validate(factory, X, Y, cv=2, n_jobs=2, epochs=3, callbacks=[threads])
    serial = cross_validate(factory, X, Y, cv=2, epochs=3)
    np.testing.assert_allclose(parallel.predictions, serial.predictions, rtol=1e-5, atol=1e-6)
    if backend == "loky":
        assert parallel.histories[0].history["threads"][0] <= max(joblib.cpu_count() // 2, 1)


def test_predictions_keep_the_outputs_structure_in_row_order():
    class Echo(nn.Linear):
        def forward(self, x):
            return {"guess": super().forward(x), "echo": x}

    def factory():
        model = torchfit.Model(Echo(4, 3), device="cpu")
        model.compile(loss=lambda output, y: nn.functional.cross_entropy(output["guess"], y))
        return model

    np.testing.assert_allclose(cross_validate(factory, X, Y, cv=2).predictions["echo"], X, rtol=1e-6)


def test_a_splitter_that_is_no_partition_gives_scores_alone():
    result = cross_validate(build, X, Y, cv=ShuffleSplit(2))
    assert result.scores["accuracy"].shape == (2,)
    assert result.predictions is None


def test_models_may_share_only_what_is_frozen():
    shared = nn.Linear(4, 4)
    before = shared.weight.clone()

    def on_shared():
        return compiled(nn.Sequential(shared, nn.Linear(4, 3)))

    with pytest.raises(ValueError, match="the same module twice"):
        cross_validate(lambda: compiled(shared), X, Y)
    with pytest.raises(ValueError, match=r"the same parameter '0\.weight' twice"):
        cross_validate(on_shared, X, Y)
    shared.requires_grad_(False)
    assert len(cross_validate(on_shared, X, Y, cv=2).histories) == 2
    assert torch.equal(shared.weight, before)


def test_parameters_made_from_one_tensor_are_shared():
    vectors = torch.randn(150, 3)
    with pytest.raises(ValueError, match="the same parameter 'weight' twice"):
        cross_validate(
            lambda: compiled(nn.Embedding.from_pretrained(vectors, freeze=False)), np.arange(150), Y
        )


def test_a_loss_that_trains_may_not_be_shared():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.heat = nn.Parameter(torch.ones(()))

        def forward(self, logits, target):
            return nn.functional.cross_entropy(logits * self.heat, target)

    loss = Tempered()
    with pytest.raises(ValueError, match=r"the same parameter 'loss 0\.heat' twice"):
        cross_validate(lambda: compiled(nn.Linear(4, 3), loss), X, Y)


def test_a_shared_buffer_may_not_learn():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            return x - (self.mean.lerp_(x.mean(0), 0.1) if self.training else self.mean)

    shared = Centred()
    with pytest.raises(ValueError, match=r"'0\.mean' twice, and training has changed it"):
        cross_validate(lambda: compiled(nn.Sequential(shared, nn.Linear(4, 3))), X, Y)


def test_lazy_layers_are_new_in_each_fold():
    assert cross_validate(lambda: compiled(nn.LazyLinear(3)), X, Y, cv=2).predictions.shape == (150, 3)


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"build_model": nn.Linear(4, 3)}, TypeError, "must be a function"),
        ({"build_model": lambda: nn.Linear(4, 3)}, TypeError, "returned Linear"),
        ({"x": DataLoader(X), "y": None}, TypeError, r"pass its `\.dataset`.*`batch_size`"),
        ({"seed": -1}, ValueError, "`seed` must be a whole number"),
        ({"cv": 1}, ValueError, "`cv` must be a whole number of at least 2"),
        ({"cv": iter([])}, ValueError, "no folds"),
        ({"cv": [([0, 1, 2], [2, 3])]}, ValueError, "same rows"),
        ({"cv": KFold(3), "groups": np.arange(150) % 10}, ValueError, "same groups"),
        ({"groups": [0, 1]}, ValueError, "`groups`.*150 rows"),
        ({"x": X[:103], "y": Y[:103]}, ValueError, "Class 2 is too small.*3 rows for 5 folds.*cv=KFold"),
        ({"epoch": 3}, ValueError, "Did you mean 'epochs'"),
        ({"validation_split": 1.5}, ValueError, "`validation_split`"),
        ({"sample_weight": np.ones(3)}, ValueError, "same number of rows"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        cross_validate(**{"build_model": build, "x": X, "y": Y, **arguments})
