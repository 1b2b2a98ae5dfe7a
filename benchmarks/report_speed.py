"""The time of a report with intervals, beside scipy.stats.bootstrap around scikit-learn's metrics.

The module hands its input on, so no forward pass is timed. The bootstrap draws 1,000 resamples, a tenth of
its default, for the five overall metrics alone; the report also has the loss, every class and the curves.

    python benchmarks/report_speed.py [--rows 10000 100000 1000000] [--resamples 1000]
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
from scipy import special, stats
from sklearn import metrics
from torch import nn

import torchfit

CLASSES = 10


def predictions(rows):
    generator = np.random.default_rng(0)
    y = generator.integers(CLASSES, size=rows)
    return (2.5 * np.eye(CLASSES)[y] + generator.normal(size=(rows, CLASSES))).astype(np.float32), y


def with_scipy(logits, y, resamples):
    chances, guesses = special.softmax(logits.astype(float), axis=1), logits.argmax(1)

    def score(rows):
        return [
            metrics.accuracy_score(y[rows], guesses[rows]),
            *metrics.precision_recall_fscore_support(y[rows], guesses[rows], average="macro")[:3],
            metrics.roc_auc_score(y[rows], chances[rows], multi_class="ovr"),
        ]

    rows = (np.arange(len(y)),)
    return stats.bootstrap(rows, score, n_resamples=resamples, vectorized=False, method="percentile")


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--resamples", type=int, default=1000)
    arguments = parser.parse_args()
    model = torchfit.Model(nn.Identity(), device="cpu")
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])

    logits, y = predictions(arguments.rows[0])
    first, report = timed(partial(model.report, logits, y))
    peer, bootstrap = timed(partial(with_scipy, logits, y, arguments.resamples))
    print(
        f"{len(y):,} rows: the first report takes {first:.3f} s, scipy {peer:.1f} s ({peer / first:.0f}x)\n"
    )
    print(f"{'metric':<12}{'report':>18}{'scipy':>20}")
    keys = ["accuracy", "precision", "recall", "f1", "auc"]
    for key, low, high in zip(keys, *bootstrap.confidence_interval, strict=True):
        ours = report.metrics[key]
        print(f"{key:<12}[{ours.low:.5f}, {ours.high:.5f}]  [{low:.5f}, {high:.5f}]")

    print(f"\n{'rows':>10}{'seconds':>10}{'us per row':>12}")
    for rows in arguments.rows:
        run = partial(model.report, *predictions(rows))
        seconds = statistics.median(timed(run)[0] for _ in range(3))
        print(f"{rows:>10,}{seconds:>10.3f}{1e6 * seconds / rows:>12.2f}")


if __name__ == "__main__":
    main()
