"""On random models, settings and data, the default path equals `run_eagerly=True` within float rounding."""

import random
from collections import Counter
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchfit
from tests.fast.equivalence.random_modules import CLASSES, convolutional, dense, sequential, unsettle
from tests.model.kit import snapshot

BUILDERS = (dense, convolutional, sequential, convolutional)
SEEDS = range(32)
STEPS = 104  # enough for a step to be captured


def random_task(pick, rows):
    """A loss, the layers that end the module, the targets and the metrics."""
    labels, numbers = torch.randint(CLASSES, (rows,)), torch.randn(rows, CLASSES)
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1)
    return pick.choice(
        [
            ("sparse_categorical_crossentropy", [], labels, ["accuracy", "f1"]),
            ("sparse_categorical_crossentropy", [nn.Softmax(1)], labels, ["accuracy"]),
            ("categorical_crossentropy", [], torch.eye(CLASSES)[labels], ["accuracy"]),
            (weighted, [], labels, ["accuracy"]),
            (nn.NLLLoss(), [nn.LogSoftmax(1)], labels, []),
            ("binary_crossentropy", [nn.Sigmoid()], (numbers > 0).float(), ["accuracy"]),
            (nn.BCEWithLogitsLoss(), [], (numbers > 0).float(), []),
            ("mse", [], numbers, ["mae", "r2"]),
            (nn.HuberLoss(), [], numbers, ["rmse"]),
        ]
    )


def random_update(pick):
    # Adam's usual epsilon would blow a gradient that is nothing but rounding up to a whole step.
    optimizer = pick.choice(
        [
            partial(torch.optim.SGD, lr=3e-3),
            partial(torch.optim.SGD, lr=5e-4, momentum=0.9, nesterov=True, weight_decay=0.01),
            partial(torch.optim.Adam, lr=5e-4, eps=1e-3),
            partial(torch.optim.Adam, lr=5e-4, eps=1e-3, amsgrad=True, weight_decay=0.01),
            partial(torch.optim.AdamW, lr=5e-4, eps=1e-3),
            partial(torch.optim.RMSprop, lr=3e-4, eps=1e-3),
        ]
    )
    return {
        "optimizer": optimizer,
        "lr_schedule": pick.choice([None, None, "cosine", "linear", "onecycle"]),
        **pick.choice([{}, {}, {"global_clipnorm": 1.0}, {"clipnorm": 0.5}, {"clipvalue": 0.1}]),
        **pick.choice(
            [{}] * 6 + [{"use_ema": True, "ema_momentum": 0.9}, {"gradient_accumulation_steps": 2}]
        ),
    }


def random_data(pick, x, y, size):
    """The arguments that hand the rows to `fit` and `evaluate`."""
    dataset, weights = TensorDataset(x, y), 2 * torch.rand(len(x))
    return pick.choice(
        [
            {"x": x, "y": y, "batch_size": size},
            {"x": x.numpy(), "y": y.numpy(), "batch_size": size, "sample_weight": weights.numpy()},
            {"x": dataset, "batch_size": size},
            {"x": DataLoader(dataset, size, shuffle=True)},
            {"x": DataLoader(TensorDataset(x, y, weights), size)},
            {"x": DataLoader(Subset(dataset, range(size, len(x))), size, shuffle=True)},
        ]
    )


class Run(NamedTuple):
    start: dict
    weights: dict
    history: dict
    next_random_number: torch.Tensor
    scores: dict
    predictions: torch.Tensor
    fast_paths: set


def run(seed, eagerly, weights_to_score=None):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    module, inputs = BUILDERS[seed % len(BUILDERS)](pick)
    size, epochs = pick.choice([5, 8]), pick.choice([1, 2])
    x = inputs(size * (STEPS // epochs) + pick.choice([0, 3, 4]))
    loss, ending, y, metrics = random_task(pick, len(x))
    model = torchfit.Model(unsettle(module.extend(ending), pick), "cpu")
    model.compile(loss=loss, metrics=metrics, run_eagerly=eagerly, **random_update(pick))
    data, start = random_data(pick, x, y, size), snapshot(module)
    extra = pick.choice([{}, {"validation_data": (x[:90], y[:90]), "validation_batch_size": 5}])
    if y.ndim == 1 and "y" in data and "sample_weight" not in data:
        extra["class_weight"] = {0: 0.5, 1: 1.0, 2: 2.0}
    # With a budget this small, even these few rows make enough batches for a captured forward.
    with patch("torchfit._fast.batch_size._CPU_BUDGET", pick.choice([1, 1, 1 << 14, 1 << 22])):
        history = model.fit(**data, **extra, epochs=epochs, verbose=0).history
        weights, number = snapshot(module), torch.rand(1)
        module.load_state_dict(weights_to_score or weights)
        scores = model.evaluate(**data, return_dict=True, verbose=0)
        predictions = torch.tensor(model.predict(x, batch_size=size, verbose=0))
    torch.testing.assert_close(snapshot(module), weights_to_score or weights, rtol=0, atol=0)
    assert all(parameter.is_contiguous() for parameter in module.parameters())
    used = {(call, path) for call, paths in model.plan.calls.items() for path in paths if paths[path].used}
    return Run(start, weights, history, number, scores, predictions, used)


@cache
def both(seed):
    eager = run(seed, eagerly=True)
    return run(seed, eagerly=False, weights_to_score=eager.weights), eager


def assert_same_logs(fast, eager, tolerance):
    assert fast.keys() == eager.keys()
    for key in eager:
        counts_hits = key.endswith(("accuracy", "f1"))  # rounding may tip a row that lies on the border
        assert fast[key] == pytest.approx(eager[key], rel=tolerance, abs=0.02 if counts_hits else tolerance)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_default_path_equals_the_reference(seed):
    fast, eager = both(seed)
    moved = max((eager.weights[key] - one).abs().max() for key, one in eager.start.items() if "bias" in key)
    assert moved > 1e-3
    torch.testing.assert_close(fast.weights, eager.weights, rtol=1e-4, atol=0.01 * float(moved))
    assert_same_logs(fast.history, eager.history, 1e-3)
    assert fast.next_random_number == eager.next_random_number
    assert_same_logs(fast.scores, eager.scores, 1e-5)
    torch.testing.assert_close(fast.predictions, eager.predictions, rtol=1e-4, atol=2e-5)
    assert not eager.fast_paths


def test_most_cases_take_the_fast_paths():
    taken = Counter(path for seed in SEEDS for path in both(seed)[0].fast_paths)
    shares = {
        ("fit", "whole batches"): 0.9,
        ("fit", "coalesced metrics"): 0.9,
        ("fit", "fused optimizer"): 0.6,
        ("fit", "captured step"): 0.75,
        ("evaluate", "own batch size"): 0.9,
        ("predict", "own batch size"): 0.9,
        ("evaluate", "captured forward"): 0.25,
        ("predict", "captured forward"): 0.25,
    }
    assert not {path: taken[path] for path, share in shares.items() if taken[path] < share * len(SEEDS)}
