import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

import torchfit
from torchfit.callbacks import EarlyStopping
from torchfit.sklearn import Classifier, Regressor

IRIS = load_iris()
X, NAMES = scale(IRIS.data), IRIS.target_names[IRIS.target]


def compiled(module, loss, learning_rate=0.1):
    # float64, since scikit-learn wants a row's result to agree to 1e-7 in any batch.
    model = torchfit.Model(module.double(), device="cpu")
    model.compile(loss=loss, learning_rate=learning_rate)
    return model


def classifier(n_features, n_classes, learning_rate=0.1):
    return compiled(nn.Linear(n_features, n_classes), "sparse_categorical_crossentropy", learning_rate)


def either_classifier(n_features, n_classes, multi_label):
    loss = "binary_crossentropy" if multi_label else "sparse_categorical_crossentropy"
    return compiled(nn.Linear(n_features, n_classes), loss)


def regressor(n_features, n_outputs):
    return compiled(nn.Linear(n_features, n_outputs), "mse")


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Repeating a row changes the batches and the number of steps, which weighting it does not."
    ),
    "check_sample_weight_equivalence_on_sparse_data": "The same.",
}


@pytest.mark.parametrize(
    ("kind", "build_model"),
    [(Classifier, classifier), (Classifier, either_classifier), (Regressor, regressor)],
)
def test_scikit_learns_checks(kind, build_model):
    estimator = kind(build_model, epochs=3, batch_size=8)
    results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILURES, on_skip=None)
    assert {result["check_name"] for result in results if result["status"] == "xfail"} == set(
        EXPECTED_FAILURES
    )
    assert sum(result["status"] == "passed" for result in results) > 50


def test_arguments_are_read_and_set_as_attributes():
    estimator = Classifier(classifier, epochs=3, batch_size=8)
    estimator.epochs += 1
    assert (clone(estimator).epochs, clone(estimator).batch_size) == (4, 8)


def test_a_pipeline_with_text_labels_is_searched_and_pickled():
    pipeline = make_pipeline(StandardScaler(), PCA(3), Classifier(classifier, random_state=0))
    grid = {"classifier__learning_rate": [1e-6, 0.1], "classifier__epochs": [10]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(IRIS.data, NAMES)
    assert search.best_params_["classifier__learning_rate"] == 0.1
    assert search.best_score_ > 0.85
    assert search.best_estimator_[-1].history_.epoch == list(range(10))
    restored = pickle.loads(pickle.dumps(search))
    assert restored.predict(IRIS.data[[0, -1]]).tolist() == ["setosa", "virginica"]
    np.testing.assert_array_equal(restored.predict_proba(IRIS.data), search.predict_proba(IRIS.data))


def test_early_stopping_works_on_sorted_labels_and_leaves_the_callback_alone():
    stopping = EarlyStopping(patience=3)
    estimator = Classifier(classifier, epochs=10, callbacks=[stopping], random_state=0)
    assert cross_val_score(estimator, X, NAMES, cv=3, error_score="raise").mean() > 0.85
    assert "val_loss" in estimator.fit(X, NAMES).history_.history
    assert not hasattr(stopping, "model")


@pytest.mark.parametrize("head", [nn.Identity, nn.Sigmoid])
def test_one_output_unit_gives_two_columns(head):
    y = np.where(NAMES == "setosa", "yes", "no")
    estimator = Classifier(lambda: compiled(nn.Sequential(nn.Linear(4, 1), head()), "binary_crossentropy"))
    chances = estimator.set_params(epochs=5, random_state=0).fit(X, y).predict_proba(X)
    expected = estimator.model_.module[0](torch.tensor(X)).sigmoid().detach().numpy()
    np.testing.assert_allclose(chances, np.hstack([1 - expected, expected]), atol=1e-6)
    assert estimator.score(X, y) > 0.95


FLAGS = (X[:, 1:] > 0).astype(int)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sparse.csr_array, lambda flags: flags == 1])
def test_multi_label_targets_give_what_scikit_learns_network_gives(form):
    estimator = Classifier(either_classifier, epochs=10, validation_data=(X, form(FLAGS)), random_state=0)
    chances, theirs = estimator.fit(X, form(FLAGS)).predict_proba(X), MLPClassifier(max_iter=1).fit(X, FLAGS)
    expected = estimator.model_.module(torch.tensor(X)).sigmoid().detach().numpy()
    np.testing.assert_allclose(chances, expected, atol=1e-6)
    np.testing.assert_array_equal(estimator.classes_, theirs.classes_)
    np.testing.assert_array_equal(
        estimator.predict(X), (expected > 0.5).astype(theirs.predict(X).dtype), strict=True
    )
    assert estimator.score(X, FLAGS) == ((expected > 0.5) == FLAGS).all(1).mean() > 0.8
    assert get_tags(estimator).classifier_tags.multi_label


@pytest.mark.parametrize("y", [FLAGS * 2 - 1, FLAGS + np.arange(3)])
def test_several_columns_of_other_labels_are_refused(y):
    with pytest.raises(ValueError, match="matrix of 0 and 1"):
        Classifier(either_classifier).fit(X, y)


def test_a_module_may_have_more_units_than_the_data_has_classes():
    estimator = Classifier(classifier, n_classes=3).fit(X[50:], NAMES[50:])
    assert estimator.predict_proba(X).shape == (150, 2)
    np.testing.assert_allclose(estimator.predict_proba(X).sum(1), 1)


def test_class_weight_and_validation_data_use_the_users_labels():
    weights = {"setosa": 0, "versicolor": 0}
    estimator = Classifier(classifier, epochs=5, class_weight=weights, validation_data=(X[::7], NAMES[::7]))
    assert set(estimator.set_params(random_state=0).fit(X + 3, NAMES).predict(X + 3)) == {"virginica"}
    expected = estimator.model_.evaluate(X[::7], IRIS.target[::7], verbose=0)
    assert estimator.history_.history["val_loss"][-1] == pytest.approx(expected)


def test_a_lone_callback_needs_no_list():
    assert "val_loss" in Classifier(classifier, callbacks=EarlyStopping()).fit(X, NAMES).history_.history


def test_validation_data_must_have_the_columns_in_the_order_of_training():
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(ValueError, match="same order as they were in fit"):
        Classifier(classifier, validation_data=(frame[list("dcba")], NAMES)).fit(frame, NAMES)


def test_a_linear_regressor_finds_the_least_squares_fit():
    x, y = load_diabetes(return_X_y=True)
    x, y = scale(x[:, :4]), scale(y)
    estimator = Regressor(regressor, epochs=150, batch_size=len(y), random_state=0).fit(x, y)
    np.testing.assert_allclose(estimator.predict(x), LinearRegression().fit(x, y).predict(x), atol=5e-3)


def test_random_state_or_else_torchs_seed_governs_a_fit(capsys):
    def chances(seed, **arguments):
        torch.manual_seed(seed)
        return clone(Classifier(classifier, **arguments)).fit(X, NAMES).predict_proba(X)

    np.testing.assert_array_equal(chances(0), chances(0))
    assert not np.array_equal(chances(0), chances(1))
    np.testing.assert_array_equal(chances(0, random_state=5), chances(1, random_state=5))
    assert capsys.readouterr() == ("", "")


SHARED = nn.Linear(4, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"epoch": 3}, ValueError, "Did you mean 'epochs'"),
        ({"lerning_rate": 3}, ValueError, "Did you mean 'learning_rate'"),
        ({"class_weight": {0: 2.0}}, ValueError, "`class_weight` has the label 0.*setosa"),
        ({"sample_weight": np.ones(150)}, ValueError, "estimator's `fit`"),
        ({"build_model": SHARED}, TypeError, "must be a function"),
        ({"build_model": lambda: compiled(SHARED, "mse")}, ValueError, "the same module twice"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        Classifier(**{"build_model": classifier, **arguments}).fit(X, NAMES)
