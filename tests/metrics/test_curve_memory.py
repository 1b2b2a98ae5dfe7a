"""Curves keep every score, and need only a few times their memory."""

import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.multiprocessing.reductions import StorageWeakRef

import torchfit
from tests.model.kit import Echo, compiled
from torchfit._base.torch_internals import observe_operators
from torchfit._base.tree import tensors


def peak_bytes(function):
    """The most that torch's tensors take at once, plus the most that NumPy's arrays do."""
    sizes, peak = {}, 0

    def observer(operator, run, args, kwargs):
        nonlocal sizes, peak
        given = {StorageWeakRef(one.untyped_storage()) for one in tensors((args, kwargs))}
        result = run(*args, **kwargs)
        sizes = {memory: size for memory, size in sizes.items() if not memory.expired()}
        for storage in (one.untyped_storage() for one in tensors(result)):
            if StorageWeakRef(storage) not in given:
                sizes[StorageWeakRef(storage)] = storage.nbytes()
        peak = max(peak, sum(sizes.values()))
        return result

    tracemalloc.start()
    try:
        with observe_operators(observer):
            function()
        return peak + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("loss", "metric", "most"), [("ce", "auc", 4), ("bce", "auc", 4), ("bce", torchfit.metrics.AUC(), 6)]
)
def test_the_peak_is_a_few_times_the_scores(loss, metric, most, monkeypatch):
    monkeypatch.setattr("torchfit.metrics._curves._SLICE", 1 << 14)
    torch.manual_seed(0)
    x = torch.randn(4000, 200)
    y = torch.randint(200, (4000,)) if loss == "ce" else torch.rand(4000, 200) > 0.5
    model = compiled(Echo(), loss, [metric], run_eagerly=True).to("cpu")
    model.evaluate(x[:8], y[:8], verbose=0)
    assert x.nbytes < peak_bytes(lambda: model.evaluate(x, y, 200, verbose=0)) < most * x.nbytes


@pytest.mark.parametrize("weights", ["none", "by batch", "by row"])
def test_slices_and_shared_weights_leave_the_value_exact(weights, monkeypatch):
    monkeypatch.setattr("torchfit.metrics._curves._SLICE", 7)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(30, 3)).astype(np.float32), np.arange(30) % 3
    weight = None if weights == "none" else random.random(30).astype(np.float32)
    chances = torch.tensor(x).double().softmax(1).numpy()
    model = compiled(Echo(), "ce", weighted_metrics=["auc"], run_eagerly=True)
    found = model.evaluate(x, y, 1 if weights == "by batch" else 8, sample_weight=weight, verbose=0)[1]
    assert found == pytest.approx(roc_auc_score(y, chances, multi_class="ovr", sample_weight=weight))
