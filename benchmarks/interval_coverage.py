"""How often the 95% intervals hold the truth, and how often `compare` tells two equal models apart.

Each simulated test set goes through `model.report` or `torchfit.compare` as a user's would. The module hands
its input on, so the inputs are the simulated predictions. The truth is scikit-learn's value on a huge set.

    python benchmarks/interval_coverage.py [--sets 1000] [--rows 500]
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn import metrics
from torch import nn

import torchfit


def binary(generator, rows):
    y = (generator.random(rows) < 0.3).astype(int)
    noise = generator.normal(size=(2, rows)) * 0.6 + generator.normal(size=rows) * 0.8
    return 1.8 * y - 1.2 + noise, y, None


def ten_classes(generator, rows):
    y = generator.choice(10, rows, p=np.arange(5, 15) / 95)
    noise = generator.normal(size=(2, rows, 10)) * 0.6 + generator.normal(size=(rows, 10)) * 0.8
    return 2.5 * np.eye(10)[y] + noise, y, None


def many_classes(generator, rows):
    """About three rows for each class, in a test set of the default size."""
    y = generator.integers(160, size=rows)
    logits = generator.standard_normal((2, rows, 160), np.float32)
    logits[:, np.arange(rows), y] += 3.4
    return logits, y, None


def rare_class(generator, rows):
    y = generator.choice(3, rows, p=[0.6, 0.39, 0.01])
    noise = generator.normal(size=(2, rows, 3)) * 0.6 + generator.normal(size=(rows, 3)) * 0.8
    return 2.5 * np.eye(3)[y] + noise - [0, 0, 2], y, None


def regression(generator, rows):
    y = generator.normal(size=rows) * 3
    return y + generator.laplace(size=(2, rows)) * 0.6 + generator.laplace(size=rows) * 0.8, y, None


def patients(generator, rows):
    """Five rows each, with one diagnosis and much of their noise in common."""
    groups = np.arange(rows) // 5
    y = (generator.random(groups[-1] + 1) < 0.4).astype(int)[groups]
    noise = (
        generator.normal(size=(2, groups[-1] + 1))[:, groups] * 0.8 + generator.normal(size=(2, rows)) * 0.6
    )
    return 1.8 * y - 1.0 + noise, y, groups


def binary_truth(logits, y):
    return {
        "accuracy": metrics.accuracy_score(y, logits > 0),
        "f1": metrics.f1_score(y, logits > 0),
        "auc": metrics.roc_auc_score(y, logits),
    }


def class_truth(logits, y):
    return {
        "accuracy": metrics.accuracy_score(y, logits.argmax(1)),
        "f1": metrics.f1_score(y, logits.argmax(1), average="macro"),
        "auc": np.mean([metrics.roc_auc_score(y == k, one) for k, one in enumerate(softmax(logits, 1).T)]),
    }


def regression_truth(predictions, y):
    return {
        "mae": metrics.mean_absolute_error(y, predictions),
        "rmse": metrics.root_mean_squared_error(y, predictions),
        "r2": metrics.r2_score(y, predictions),
    }


# Each draws the predictions of two equally good models, their targets, and any groups.
SCENARIOS = {
    "binary": (binary, binary_truth, "binary_crossentropy"),
    "10 classes": (ten_classes, class_truth, "sparse_categorical_crossentropy"),
    "160 classes": (many_classes, class_truth, "sparse_categorical_crossentropy"),
    "3 classes, one of 1%": (rare_class, class_truth, "sparse_categorical_crossentropy"),
    "regression": (regression, regression_truth, "mse"),
    "binary, groups of 5": (patients, binary_truth, "binary_crossentropy"),
}


class Pick(nn.Module):
    def __init__(self, which):
        super().__init__()
        self.which = which

    def forward(self, both):
        return both[:, self.which]


class Rates(NamedTuple):
    covered: float
    false_alarms: float


def simulate(scenario, sets, rows, population=2_000_000, seed=0):
    draw, score, loss = SCENARIOS[scenario]
    generator = np.random.default_rng(seed)
    predictions, y, _ = draw(generator, population // 10 if draw is many_classes else population)
    truth = score(predictions[0], y)
    a, b = (torchfit.Model(Pick(which), device="cpu") for which in (0, 1))
    for model in (a, b):
        model.compile(loss=loss)
    outcomes = {key: [] for key in truth}
    for _ in range(sets):
        predictions, y, groups = draw(generator, rows)
        x = predictions.swapaxes(0, 1)
        estimates = a.report(x, y, groups=groups, batch_size=rows).metrics
        differences = torchfit.compare(a, b, x, y, groups=groups, batch_size=rows).metrics
        for key, value in truth.items():
            covered = estimates[key].low <= value <= estimates[key].high
            outcomes[key].append((covered, differences[key].p_value < 0.05))
    return {key: Rates(*np.mean(pairs, axis=0)) for key, pairs in outcomes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--match", default="", help="only the scenarios with this in their name")
    arguments = parser.parse_args()
    print(f"{'scenario':<22}{'metric':<10}{'covered':>8}{'p < 0.05':>10}")
    missed = False
    for scenario in (name for name in SCENARIOS if arguments.match in name):
        for key, rates in simulate(scenario, arguments.sets, arguments.rows).items():
            most = (
                1 if SCENARIOS[scenario][0] in (many_classes, rare_class) else 0.97
            )  # these may be cautious
            met = 0.93 <= rates.covered <= most and rates.false_alarms <= 0.07
            missed |= not met
            line = f"{scenario:<22}{key:<10}{rates.covered:>8.1%}{rates.false_alarms:>10.1%}"
            print(line if met else f"{line}  misses 93% to {most:.0%}, or at most 7%", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
