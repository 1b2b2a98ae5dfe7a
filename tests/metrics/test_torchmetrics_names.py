"""Metrics that torchmetrics supplies by name, and the perplexity, against independent calculations."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from scipy import ndimage, special, stats
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

import torchfit
from tests.model.kit import Echo, compiled
from torchfit.callbacks import BackupAndRestore, EarlyStopping, LambdaCallback
from torchfit.metrics._named import lookup

RANDOM = np.random.default_rng(0)
SPARSE, BINARY = "sparse_categorical_crossentropy", "binary_crossentropy"
LABELS, FLAGS = RANDOM.integers(4, size=23), RANDOM.integers(2, size=(23, 3))
LOGITS = (RANDOM.normal(size=(23, 4)) + np.eye(4)[LABELS]).astype("float32")
TOKENS = np.where(RANDOM.random((9, 5)) < 0.3, -100, RANDOM.integers(4, size=(9, 5)))
TOKENS[2] = -100
TOKEN_LOGITS = (RANDOM.normal(size=(9, 5, 4)) + 2 * np.eye(4)[TOKENS.clip(0)]).astype("float32")
# Each image has a range of its own, so a range that was taken from each batch would show.
IMAGES = (RANDOM.random((5, 3, 14, 16)) * np.linspace(0.2, 1, 5)[:, None, None, None]).astype("float32")
NOISY = (IMAGES + RANDOM.normal(0, 0.05, IMAGES.shape)).clip(0.01, 0.99).astype("float32")


def check(expected, x, y, loss, module=None, **settings):
    for size, eagerly in ((1, True), (4, False), (64, True)):
        model = compiled(module or Echo(), loss=loss, metrics=list(expected), run_eagerly=eagerly, **settings)
        found = model.evaluate(x, y, batch_size=size, verbose=0, return_dict=True)
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-5)


def of_classes(y, guesses):
    return {
        "matthews_corrcoef": sk.matthews_corrcoef(y, guesses),
        "CohenKappa": sk.cohen_kappa_score(y, guesses),
        "jaccard_index": sk.jaccard_score(y, guesses, average="macro" if y.max() > 1 else "binary"),
        "jaccard_weighted": sk.jaccard_score(y, guesses, average="weighted"),
        "hamming_distance": sk.hamming_loss(y, guesses),
    }


def test_several_classes_in_every_form():
    expected = of_classes(LABELS, LOGITS.argmax(1))
    expected["auroc"] = sk.roc_auc_score(LABELS, special.softmax(LOGITS, 1), multi_class="ovr")
    check(expected, LOGITS, LABELS, SPARSE)
    check(
        expected, LOGITS, np.eye(4)[LABELS], "categorical_crossentropy", nn.Sequential(Echo(), nn.Softmax(1))
    )


@pytest.mark.parametrize("form", ["logit", "sigmoid", "two units"])
def test_two_classes_score_the_positive_one(form):
    # Logits between 0 and 1 would pass for probabilities with torchmetrics.
    y, logits = FLAGS[:, 0], LOGITS[:, :1] / 4
    expected = of_classes(y, logits[:, 0] > 0)
    expected["specificity"] = sk.recall_score(y, logits[:, 0] > 0, pos_label=0)
    expected["average_precision"] = sk.average_precision_score(y, logits[:, 0])
    if form == "two units":
        check(expected, np.hstack([0 * logits, logits]), y, SPARSE)
    else:
        check(expected, logits, y, BINARY, nn.Sequential(Echo(), *[nn.Sigmoid()] * (form == "sigmoid")))


def test_several_labels_with_a_row_of_padding():
    scores, y = LOGITS[1:, :3], FLAGS[1:]
    expected = {
        "jaccard_index": sk.jaccard_score(y, scores > 0, average="macro"),
        "hamming_distance": sk.hamming_loss(y, scores > 0),
        "exact_match": sk.accuracy_score(y, scores > 0),
        "multilabel_ranking_loss": sk.label_ranking_loss(y, scores),
    }
    check(expected, LOGITS[:, :3], np.vstack([[-100] * 3, y]), BINARY)


@pytest.mark.parametrize("ignore", [-100, 255])
def test_padded_sequences_with_the_classes_on_either_axis(ignore):
    counted, guesses = TOKENS >= 0, TOKEN_LOGITS.argmax(2)
    expected = of_classes(TOKENS[counted], guesses[counted])
    expected["exact_match"] = ((guesses == TOKENS) | ~counted).all(1)[counted.any(1)].mean()
    chances = special.softmax(TOKEN_LOGITS[counted].astype(float), 1)
    expected["perplexity"] = np.exp(sk.log_loss(TOKENS[counted], chances))
    if ignore == -100:
        check(expected, TOKEN_LOGITS, TOKENS, SPARSE)
    else:
        loss = nn.CrossEntropyLoss(ignore_index=255, label_smoothing=0.1)
        check(expected, TOKEN_LOGITS.swapaxes(1, 2), np.where(counted, TOKENS, 255), loss)


@pytest.mark.parametrize("columns", [1, 3])
def test_regressions_average_their_columns(columns):
    x = LOGITS[:, :columns] + 1000
    y = x + RANDOM.normal(size=x.shape)

    def mean_of(score):
        return np.mean([score(*pair)[0] for pair in zip(x.T.astype(float), y.T, strict=True)])

    expected = {
        "pearson_corrcoef": mean_of(stats.pearsonr),
        "spearman": mean_of(stats.spearmanr),
        "kendall_rank_corrcoef": mean_of(stats.kendalltau),
        "explained_variance": sk.explained_variance_score(y, x),
        "smape": np.mean(2 * abs(x - y) / (x + y)),
    }
    check(expected, x, y.squeeze(), "mse")


def test_targets_that_the_loss_masks():
    def masked(prediction, target):
        return (prediction - target)[~target.isnan()].square().mean()

    x, y = torch.tensor(LOGITS[:, :1]), torch.tensor(LOGITS[:, 1:2])
    y[5::3] = torch.nan
    known = ~y.isnan()
    expected = {"pearson": stats.pearsonr(x[known], y[known])[0]}
    check(expected | {"wmape": ((x - y)[known].abs().sum() / y[known].abs().sum()).item()}, x, y, masked)


def of_images(x, y, white):
    """Wang's SSIM with a Gaussian window of 11 pixels, on images that are mirrored at their edges."""
    x, y = x.astype(float) / white, y.astype(float) / white
    blur = partial(ndimage.gaussian_filter, sigma=(0, 0, 1.5, 1.5), mode="mirror")
    means, squares = blur(x) * blur(y), blur(x) ** 2 + blur(y) ** 2
    similarity = (2 * means + 1e-4) * (2 * (blur(x * y) - means) + 9e-4)
    similarity /= (squares + 1e-4) * (blur(x * x + y * y) - squares + 9e-4)
    return {"ssim": similarity.mean(), "psnr": -10 * np.log10(np.mean((x - y) ** 2))}


def test_images(monkeypatch):
    monkeypatch.setattr("torchfit.metrics._torchmetrics_names._PIECE_VALUES", 1400)
    expected = of_images(NOISY, IMAGES, 1)
    check(expected, NOISY, IMAGES, "mse")
    check(expected, special.logit(NOISY), IMAGES, BINARY)
    check(expected, np.moveaxis(NOISY, 1, 3), np.moveaxis(IMAGES, 1, 3), "mae")
    pixels = (IMAGES[:, :1] * 255).astype("uint8")
    check(of_images(NOISY[:, :1] * 255, pixels, 255), NOISY[:, 0] * 255, pixels[:, 0], "mse")


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("name", ["ssim", "psnr"])
def test_another_range_of_pixels_must_be_declared(name, size):
    with pytest.raises(ValueError, match=r"from 0 to 1, .* torchmetrics.image.\w+\(data_range=...\)"):
        compiled(Echo(), "mse", [name]).evaluate(NOISY, IMAGES * 2, batch_size=size, verbose=0)


def test_masks_leave_out_ignored_pixels():
    logits, y = RANDOM.normal(size=(5, 3, 6, 7)), RANDOM.integers(3, size=(5, 6, 7))
    y[:, :2] = y[3] = 255
    pairs = [(one[2:].ravel(), scores.argmax(0)[2:].ravel()) for one, scores in zip(y, logits, strict=True)]
    dice = np.mean([sk.f1_score(*pair, average="macro") for pair in pairs[:3] + pairs[4:]])
    check({"dice_score": dice}, logits, y, nn.CrossEntropyLoss(ignore_index=255))


def test_directions_and_the_names_that_keras_has():
    rising = "mcc cohen_kappa ssim psnr specificity pearson kendall negative_predictive_value si_sdr"
    falling = "perplexity calibration_error hamming_distance eer tweedie_deviance_score smape d_lambda"
    assert {lookup(name).direction for name in rising.split()} == {"max"}
    assert {lookup(name).direction for name in falling.split()} == {"min"}
    for name in ("precision", "f1_score", "binary_accuracy", "cosine_similarity", "r2_score", "hinge"):
        assert isinstance(lookup(name), torchfit.metrics.Metric)


def test_early_stopping_and_a_backup_in_the_middle_of_an_epoch(tmp_path):
    def fit(*callbacks):
        torch.manual_seed(0)
        model = compiled(nn.Linear(4, 4), SPARSE, ["mcc", "auroc", "perplexity"], run_eagerly=True)
        callbacks = [EarlyStopping("mcc", patience=1, min_delta=2), *callbacks]
        return model.fit(LOGITS, LABELS, batch_size=4, epochs=9, callbacks=callbacks, verbose=0).history

    with pytest.raises(ZeroDivisionError):
        fit(BackupAndRestore(tmp_path, 2), LambdaCallback(on_train_batch_begin=lambda n, logs: 1 / (n - 3)))
    assert fit(BackupAndRestore(tmp_path, 2)) == (expected := fit())
    assert len(expected["mcc"]) == 2


def test_a_report_has_intervals():
    report = compiled(Echo(), SPARSE, ["perplexity", "cohen_kappa"]).report(LOGITS, LABELS)
    loss, found, kappa = (report.metrics[key] for key in ("loss", "perplexity", "cohen_kappa"))
    assert found.low < found.value == pytest.approx(np.exp(loss.value))
    assert (found.low, found.high) == pytest.approx(np.exp([loss.low, loss.high]), rel=0.1)
    assert kappa.low < sk.cohen_kappa_score(LABELS, LOGITS.argmax(1)) < kappa.high


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["lpips"]}, "downloads a network, so pass torchmetrics.image.LearnedPerceptual"),
        ({"metrics": ["minkowski_distance"]}, r"torchmetrics.regression.MinkowskiDistance\(p=...\)"),
        ({"metrics": ["bleu_score"]}, "torchmetrics.text.BLEUScore"),
        ({"metrics": ["cohen_kapa"]}, "Did you mean 'cohen_kappa'"),
        ({"metrics": ["mcc_macro"]}, "Unknown metric"),
        ({"metrics": ["cohen_kappa"]}, "no multilabel form"),
        ({"metrics": ["dice"]}, "needs masks of images"),
        ({"weighted_metrics": ["mcc"]}, "takes no weights"),
    ],
)
def test_names_that_cannot_serve(settings, message):
    with pytest.raises(ValueError, match=message):
        compiled(Echo(), BINARY, **settings).evaluate(LOGITS[:, :3], FLAGS, verbose=0)


def test_a_changing_number_of_labels_is_an_error():
    batches = [(torch.zeros(2, width), torch.ones(2, width)) for width in (2, 4)]
    with pytest.raises(ValueError, match="one batch has 2 and another has 4"):
        compiled(Echo(), BINARY, ["mcc"]).evaluate(batches, verbose=0)


def test_perplexity_of_the_next_token():
    logits, labels = torch.tensor(TOKEN_LOGITS), torch.tensor(TOKENS)
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).exp().item()
    check({"perplexity": expected}, logits, labels, SPARSE, task="next_token")


def test_perplexity_on_its_own():
    assert torchfit.metrics.Perplexity()([0, 1], [[0.5, 0.5], [0.875, 0.125]]) == pytest.approx(4)


@pytest.mark.slow
def test_perplexity_of_a_language_model_with_its_own_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=4, bos_token_id=0, eos_token_id=0, **sizes)
    module = transformers.GPT2LMHeadModel(config).eval()
    data = {"input_ids": torch.tensor(TOKENS.clip(0)), "labels": torch.tensor(TOKENS)}
    check({"perplexity": module(**data).loss.exp().item()}, data, None, None, module)


@pytest.mark.slow
def test_built_in_names_import_neither_library():
    script = (
        "import sys, torch, torchfit; model = torchfit.Model(torch.nn.Linear(1, 2));"
        "model.compile(loss='crossentropy', metrics=['f1', 'perplexity']);"
        "model.fit(torch.ones(2, 1), torch.arange(2));"
        "assert not {'torchmetrics', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
