"""Time the rest of the interface beside the plain code that does the same, and list the worst gaps first.

Both sides use a small network, batches of 32 and one epoch, and take turns in one process. Results that
do not depend on shuffling must agree. The plain report has no intervals; report_speed.py times those.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn import metrics as sk
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.nn import functional as F

import torchfit
from torchfit.sklearn import Classifier, Regressor

FEATURES, CLASSES, BATCH, FOLDS = 20, 10, 32, 3

# For each kind of target: the module's outputs, and the loss by name and as plain code.
TASKS = {
    "sparse": (CLASSES, "sparse_categorical_crossentropy", F.cross_entropy),
    "one-hot": (CLASSES, "categorical_crossentropy", F.cross_entropy),
    "binary": (1, "binary_crossentropy", F.binary_cross_entropy_with_logits),
    "values": (3, "mse", F.mse_loss),
}


def accuracy(out, y):
    return (out.argmax(1) == y).double().mean()


def top_five(out, y):
    return (out.topk(5).indices == y[:, None]).any(1).double().mean()


def of_guesses(score, **options):
    return lambda out, y: score(y.numpy(), out.argmax(1).numpy(), **options)


def auc(average):
    return lambda out, y: sk.roc_auc_score(
        np.eye(CLASSES)[y.numpy()], out.double().softmax(1).numpy(), average=average
    )


def concordance(out, y):
    a, b = out - out.mean(1, True), y - y.mean(1, True)
    return (2 * (a * b).mean(1) / ((a * a + b * b).mean(1) + (out - y).mean(1) ** 2)).mean()


# Every name that needs no arguments, without its synonyms.
METRICS = {
    "sparse": {
        "accuracy": accuracy,
        "sparse_categorical_accuracy": accuracy,
        "sparse_top_k_categorical_accuracy": top_five,
        "sparse_categorical_crossentropy": F.cross_entropy,
        **{
            f"{name}_{average}": of_guesses(score, average=average, zero_division=np.nan)
            for name, score in {
                "precision": sk.precision_score,
                "recall": sk.recall_score,
                "f1": sk.f1_score,
            }.items()
            for average in ("macro", "micro", "weighted")
        },
        **{f"auc_{average}": auc(average) for average in ("macro", "micro", "weighted")},
    },
    "one-hot": {
        "categorical_accuracy": lambda out, y: accuracy(out, y.argmax(1)),
        "top_k_categorical_accuracy": lambda out, y: top_five(out, y.argmax(1)),
        "categorical_crossentropy": F.cross_entropy,
        "categorical_hinge": lambda out, y: (((1 - y) * out).amax(1) - (y * out).sum(1) + 1).relu().mean(),
        "kld": lambda out, y: F.kl_div(out.log_softmax(1), y, reduction="batchmean"),
        "fbeta_score": lambda out, y: of_guesses(sk.f1_score, average=None)(out, y.argmax(1)),
    },
    "binary": {
        "binary_accuracy": lambda out, y: ((out > 0) == y).double().mean(),
        "binary_crossentropy": F.binary_cross_entropy_with_logits,
        "precision": lambda out, y: sk.precision_score(y, out > 0, zero_division=np.nan),
        "recall": lambda out, y: sk.recall_score(y, out > 0),
        "f1": lambda out, y: sk.f1_score(y, out > 0),
        "auc": lambda out, y: sk.roc_auc_score(y, out),
        "true_positives": lambda out, y: ((out > 0) & (y == 1)).sum(),
        "true_negatives": lambda out, y: ((out <= 0) & (y == 0)).sum(),
        "false_positives": lambda out, y: ((out > 0) & (y == 0)).sum(),
        "false_negatives": lambda out, y: ((out <= 0) & (y == 1)).sum(),
        "binary_iou": lambda out, y: sk.jaccard_score(y, out > 0, average="macro"),
        "hinge": lambda out, y: (1 - (2 * y - 1) * out).relu().mean(),
        "squared_hinge": lambda out, y: (1 - (2 * y - 1) * out).relu().square().mean(),
    },
    "values": {
        "mse": F.mse_loss,
        "mae": F.l1_loss,
        "rmse": lambda out, y: F.mse_loss(out, y).sqrt(),
        "mape": lambda out, y: 100 * ((out - y) / y).abs().mean(),
        "msle": lambda out, y: F.mse_loss(out.log1p(), y.log1p()),
        "logcosh": lambda out, y: (out - y).cosh().log().mean(),
        "poisson": lambda out, y: (out - y * out.log()).mean(),
        "cosine_similarity": lambda out, y: F.cosine_similarity(out, y).mean(),
        "r2": lambda out, y: sk.r2_score(y, out),
        "pearson_correlation": lambda out, y: stats.pearsonr(out, y, axis=1).statistic.mean(),
        "concordance_correlation": concordance,
    },
}


def make_data(rows):
    generator = np.random.default_rng(0)
    classes = generator.permutation(rows) % CLASSES
    x = (generator.normal(size=(rows, FEATURES)) + np.eye(CLASSES, FEATURES)[classes]).astype(np.float32)
    return x, {
        "sparse": classes,
        "one-hot": np.eye(CLASSES, dtype=np.float32)[classes],
        "binary": (classes[:, None] % 2).astype(np.float32),
        "values": np.abs(x[:, :3]) + 1,
    }


def network(task="sparse"):
    torch.manual_seed(0)
    positive = [nn.Softplus()] if task == "values" else []
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, TASKS[task][0]), *positive)


def build(task="sparse", metrics=("accuracy",)):
    model = torchfit.Model(network(task), device="cpu")
    model.compile(loss=TASKS[task][1], metrics=list(metrics))
    return model


def batches(*arrays):
    return ([array[start : start + BATCH] for array in arrays] for start in range(0, len(arrays[0]), BATCH))


@torch.no_grad()
def plain_predict(module, x):
    # torch shares no memory that is read-only, as a memory-mapped file's or a DataFrame's is.
    convert = torch.from_numpy if x.flags.writeable else torch.tensor
    module.eval()
    return torch.cat([module(convert(part)) for (part,) in batches(x)])


def plain_evaluate(module, x, y, task="sparse", score=accuracy):
    out, y = plain_predict(module, x), torch.from_numpy(y)
    return [TASKS[task][2](out, y), score(out, y)]


def plain_step(module, x, y, optimizer=None, task="sparse"):
    y = torch.from_numpy(y)
    with torch.set_grad_enabled(optimizer is not None):
        out = module(torch.from_numpy(x))
        loss = TASKS[task][2](out, y)
    if optimizer is not None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [loss.item(), (out.argmax(1) == y).sum().item() / len(y)] if task == "sparse" else [loss.item()]


def plain_fit(x, y, task="sparse"):
    module = network(task)
    optimizer = torch.optim.Adam(module.parameters())
    for (rows,) in batches(torch.randperm(len(x)).numpy()):
        plain_step(module, x[rows], y[rows], optimizer, task)
    return module


def plain_cross_validate(x, y):
    predictions, scores = torch.empty(len(x), CLASSES), []
    for train, test in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(x, y):
        predictions[test] = out = plain_predict(plain_fit(x[train], y[train]), x[test])
        scores.append([score(out, torch.from_numpy(y[test])) for score in (F.cross_entropy, accuracy)])
    return predictions, scores


def plain_report(module, x, y):
    out, classes = plain_predict(module, x), torch.from_numpy(y)
    worst = F.cross_entropy(out, classes, reduction="none").topk(10)
    per_class = sk.classification_report(y, out.argmax(1), zero_division=np.nan)
    return worst, per_class, sk.confusion_matrix(y, out.argmax(1)), auc(None)(out, classes)


def exact_cases(x, targets, frame, mapped):
    """Names, each with torchfit's call and the plain code, whose results must agree."""
    y, model, module = targets["sparse"], build(), network()
    predict = partial(model.predict, verbose=0)
    yield "predict", lambda: predict(x), lambda: plain_predict(module, x)
    yield (
        "predict_proba",
        lambda: model.predict_proba(x, verbose=0),
        lambda: plain_predict(module, x).softmax(1),
    )
    yield (
        "DataFrame, predict",
        lambda: predict(frame),
        lambda: plain_predict(module, frame.to_numpy("float32")),
    )
    yield "memory-mapped, predict", lambda: predict(mapped), lambda: plain_predict(module, mapped)
    yield (
        "predict_on_batch",
        lambda: np.concatenate([model.predict_on_batch(part) for (part,) in batches(x)]),
        lambda: plain_predict(module, x),
    )
    yield (
        "test_on_batch",
        lambda: [model.test_on_batch(*batch) for batch in batches(x, y)],
        lambda: [plain_step(module, *batch) for batch in batches(x, y)],
    )
    for task, scores in METRICS.items():
        for name, score in scores.items():
            ours = partial(build(task, [name]).evaluate, x, targets[task], verbose=0)
            plain = partial(plain_evaluate, network(task), x, targets[task], task, score)
            yield f"evaluate, {name}", ours, plain


def other_cases(x, targets, frame, mapped):
    """The same for calls that train, or whose results take different forms."""
    y, values, model, module = targets["sparse"], targets["values"], build(), network()
    optimizer, regression = torch.optim.Adam(module.parameters()), partial(build, "values", ())
    yield "report", lambda: model.report(x, y), lambda: plain_report(module, x, y)
    yield (
        "train_on_batch",
        lambda: [model.train_on_batch(*batch) for batch in batches(x, y)],
        lambda: [plain_step(module, *batch, optimizer) for batch in batches(x, y)],
    )
    yield (
        "fit with validation",
        lambda: build().fit(x, y, validation_data=(x, y), verbose=0),
        lambda: plain_evaluate(plain_fit(x, y), x, y),
    )
    yield (
        "DataFrame, fit",
        lambda: build().fit(frame, y, verbose=0),
        lambda: plain_fit(frame.to_numpy("float32"), y),
    )
    yield "memory-mapped, fit", lambda: build().fit(mapped, y, verbose=0), lambda: plain_fit(mapped, y)
    yield (
        "cross_validate",
        lambda: torchfit.cross_validate(build, x, y, cv=FOLDS, verbose=0),
        lambda: plain_cross_validate(x, y),
    )
    yield (
        "Classifier, fit and predict",
        lambda: Classifier(build, verbose=0).fit(x, y).predict(x),
        lambda: plain_predict(plain_fit(x, y), x).argmax(1),
    )
    yield (
        "Regressor, fit and predict",
        lambda: Regressor(regression, verbose=0).fit(x, values).predict(x),
        lambda: plain_predict(plain_fit(x, values, "values"), x),
    )


def race(*calls):
    """The median milliseconds of each call, and their results. Quick calls are repeated."""
    times, results, begun = [[] for _ in calls], [None for _ in calls], time.perf_counter()
    while len(times[0]) < 5 and time.perf_counter() - begun < 0.2:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            results[index] = call()
            times[index].append(1000 * (time.perf_counter() - start))
    return [statistics.median(one) for one in times], results


def agree(ours, plain):
    ours, plain = (
        np.hstack([np.ravel(part) for part in one]) if isinstance(one, list) else one for one in (ours, plain)
    )
    return np.allclose(ours, plain, rtol=1e-3, atol=1e-4, equal_nan=True)


def measure(rows, match):
    x, targets = make_data(rows)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "x.npy"), x)
        data = x, targets, pd.DataFrame(x, dtype=float).add_prefix("x"), np.load(path, mmap_mode="r")
        for cases in (exact_cases, other_cases):
            for name, ours, plain in cases(*data):
                if match in name:
                    times, results = race(ours, plain)
                    yield name, rows, *times, cases is other_cases or agree(*results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10_000, 100_000])
    parser.add_argument("--match", default="", help="only the cases with this in their name")
    options = parser.parse_args()
    list(measure(100, options.match))  # so that no case pays for an import
    lines = [line for rows in options.rows for line in measure(rows, options.match)]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'':<44}{'rows':>8}{'torchfit ms':>13}{'plain ms':>11}{'speed-up':>10}")
    for name, rows, ours, plain, agreed in sorted(lines, key=lambda line: line[3] / line[2]):
        note = "  slower by over 3% and 20 ms" if ours - plain > max(0.03 * plain, 20) else ""
        note += "" if agreed else "  THE RESULTS DIFFER"
        print(f"{name:<44}{rows:>8,}{ours:>13.2f}{plain:>11.2f}{plain / ours:>9.2f}x{note}")
    return int(not all(agreed for *_, agreed in lines))


if __name__ == "__main__":
    sys.exit(main())
