"""Devices without float64, and memory that runs out."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import torchfit
from tests.device import simulated
from tests.device.support import (
    DEVICE,
    FLAGS,
    X,
    Y,
    assert_as_on_the_cpu,
    compiled,
    fit,
    mlp,
    only_simulated,
    without_float64,
)  # fmt: skip


@without_float64
def test_a_float64_module_stays_on_the_cpu():
    model = compiled(mlp().double())
    assert model.device.type == "cpu"
    with pytest.raises(ValueError, match=r"'0.weight' of Sequential is torch.float64.*\.float\(\)"):
        model.to(DEVICE)
    assert (model.device.type, model.module[0].weight.dtype) == ("cpu", torch.float64)


@without_float64
def test_float64_state_of_torchmetrics_keeps_a_module_on_the_cpu():
    module = nn.ModuleList([pytest.importorskip("torchmetrics").MeanMetric().set_dtype(torch.float64)])
    assert torchfit.Model(module).device.type == "cpu"


@without_float64
def test_each_batch_begins_its_own_memory():
    module, offsets = mlp(), set()
    module.register_forward_pre_hook(lambda _, args: offsets.add(args[0].storage_offset()))
    fit(compiled(module))
    assert offsets == {0}


def test_a_loss_may_have_a_float64_weight():
    def run(device):
        loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(np.float64(2.5)))
        return fit(compiled(mlp(1), loss, device=device), X, FLAGS.double())

    assert_as_on_the_cpu(run)


def test_a_packed_sequence_may_be_float64():
    class Summing(nn.Linear):
        def forward(self, packed):
            return super().forward(packed.data).sum(0, keepdim=True)

    module, packed = Summing(3, 1), pack_sequence([torch.ones(2, 3, dtype=torch.float64)])
    expected = 2 * (module.weight.sum() + module.bias).item()
    assert torchfit.Model(module).predict_on_batch(packed).item() == pytest.approx(expected)


@without_float64
@pytest.mark.parametrize("is_weighted", [False, True])
def test_one_batch_counts_past_sixteen_million(is_weighted):
    pixels = 18_000_000
    target = torch.zeros(1, pixels, dtype=torch.uint8)
    target[0, : pixels // 20] = 1
    logits = torch.tensor([1.0, 0.0]).expand(1, pixels, 2)  # always class 0, which is right for 95%
    model = compiled(nn.Identity(), weighted_metrics=["precision_macro"])
    weight = torch.ones(1) if is_weighted else None
    assert model.test_on_batch(logits, target, weight)[1] == pytest.approx(0.95, rel=1e-12)


def test_small_batches_still_count_beside_a_large_total():
    errors = torch.tensor([2.0**30, *[1.0] * 200])[:, None]
    model = compiled(nn.Identity(), "mae", metrics=["mae"], run_eagerly=True)
    expected = pytest.approx([(2**30 + 200) / 201] * 2, rel=1e-12)
    assert model.evaluate(errors, 0 * errors, batch_size=1, verbose=0) == expected
    total = torchfit.metrics.Sum()
    for error in errors.to(DEVICE):
        total.update_state(error)
    assert total.result().item() == pytest.approx(2**30 + 200, abs=64)  # half a step of float32


def test_evaluate_chooses_its_own_batch_size():
    model = compiled()
    if simulated.state.like == "mps":  # whose `linear` is one operator
        library = torch.library.Library("aten", "IMPL")
        library.impl("linear", simulated.Kernel(torch.ops.aten.linear.default), "PrivateUse1")
    model.evaluate(X, Y, batch_size=2, verbose=0)
    assert model.plan.calls["evaluate"]["own batch size"] == (True, "16384 rows")


@only_simulated
def test_batches_shrink_to_fit_the_memory(monkeypatch):
    model = compiled(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 3)))
    expected = model.predict(X, verbose=0)
    monkeypatch.setattr(simulated.state, "largest_bytes", 24 * 512 * 4)
    np.testing.assert_allclose(model.predict(X, batch_size=2, verbose=0), expected, atol=1e-5)
    assert model.plan.calls["predict"]["own batch size"].detail == "24 rows, since more ran out of memory"
    assert model.find_batch_size(X, Y) == 16
