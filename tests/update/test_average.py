import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchfit
from tests.model import kit
from tests.update.helpers import Weight, compiled, fitting
from torchfit import optimizers
from torchfit.callbacks import LambdaCallback, ModelCheckpoint, SwapEMAWeights


def averaged(module, **settings):
    return compiled(module, optimizer=optimizers.SGD(1, use_ema=True, ema_momentum=0.9, **settings))


def push(module, optimization, steps):
    with fitting(optimization) as updater:
        for _ in range(steps):
            updater.step(module.pushed(1.0))


def test_the_average_is_copied_in_at_the_asked_frequency():
    module, seen = Weight(3.0), []
    optimization = averaged(module, ema_overwrite_frequency=3)
    for _ in range(3):
        push(module, optimization, 1)
        seen.append(module.w.item())
    assert seen == pytest.approx([2, 1, 1.71])


def test_swap_and_overwrite():
    module = Weight(3.0)
    optimization = averaged(module)
    optimization.average.swap()
    assert module.w.item() == 3
    push(module, optimization, 2)
    for expected in (1.9, 1, 1.9):
        optimization.average.swap()
        assert module.w.item() == pytest.approx(expected)
    push(module, optimization, 1)  # training takes the live weights back
    assert module.w.item() == 0
    optimization.average.swap()
    optimization.average.overwrite()
    optimization.average.swap()
    assert module.w.item() == pytest.approx(1.71)


def test_weights_loaded_between_fits_restart_the_average():
    module = Weight(3.0)
    optimization = averaged(module)
    push(module, optimization, 2)
    optimization.average.overwrite()
    module.load_state_dict({"w": torch.tensor([10.0])})
    push(module, optimization, 1)
    optimization.average.overwrite()
    assert module.w.item() == pytest.approx(9.9)


def test_running_statistics_are_averaged_but_not_counters_or_masks():
    module = Weight(0.0)
    module.register_buffer("mask", torch.tensor([0, -math.inf]))
    for name in ("running_mean", "count"):
        module.register_buffer(name, torch.zeros(()))
    optimization = averaged(module)
    with fitting(optimization) as updater:
        for _ in range(2):
            module.running_mean, module.count = module.running_mean + 1, module.count + 1
            updater.step(module.pushed(1.0))
    optimization.average.overwrite()
    assert (module.running_mean.item(), module.count.item()) == (pytest.approx(1.1), 2)
    assert module.mask.tolist() == [0, -math.inf]


def test_half_precision_weights_are_averaged_in_float32():
    module = Weight(200.0).bfloat16()
    optimization = averaged(module)
    push(module, optimization, 3)
    assert optimization.average.state_dict()["averages"]["0.w"].item() == pytest.approx(198.71)


NORMALISED = {
    "hook": nn.utils.spectral_norm,
    "parametrization": parametrizations.spectral_norm,
    "chain": lambda layer: parametrizations.spectral_norm(parametrizations.weight_norm(layer)),
}


def trained_with_spectral_norm(form, *callbacks, frozen=False):
    torch.manual_seed(0)
    layer, x = NORMALISED[form](nn.Linear(8, 8, bias=False)), torch.randn(256, 8)
    module = nn.Sequential(layer.requires_grad_(not frozen).train(not frozen), nn.Linear(8, 8))
    start, y = kit.snapshot(layer), x @ torch.randn(8, 8)
    model = kit.compiled(module, loss="mse", use_ema=True, learning_rate=0.02)
    history = model.fit(x, y, batch_size=8, epochs=3, validation_data=(x, y), callbacks=callbacks, verbose=0)
    final_loss = model.evaluate(x, y, verbose=0)
    return layer.cpu(), start, history.history, final_loss


@pytest.mark.parametrize("form", NORMALISED)
def test_the_average_of_a_normalised_weight_has_norm_one(form):
    layer, _, logs, _ = trained_with_spectral_norm(form)
    assert torch.linalg.matrix_norm(layer.eval()(torch.eye(8)), 2).item() == pytest.approx(1, abs=0.01)
    _, _, swapping, final_loss = trained_with_spectral_norm(form, SwapEMAWeights())
    assert swapping["loss"] == logs["loss"]
    assert swapping["val_loss"][-1] == pytest.approx(final_loss)


@pytest.mark.parametrize("form", ["hook", "parametrization"])
def test_a_frozen_normalised_layer_keeps_its_vectors(form):
    layer, start, _, _ = trained_with_spectral_norm(form, frozen=True)
    assert kit.same_bits(layer.state_dict(), start)


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_pruning_during_fit_keeps_its_mask_and_the_average_of_its_weight(tmp_path, hook, is_prepared):
    layer, (x, _), seen = nn.Linear(4, 4), kit.table(), []
    weight, mask = layer.weight, torch.eye(4, device=torchfit.Model(layer).device)
    if is_prepared:
        prune.identity(layer, "weight")
    cut = LambdaCallback(**{hook: lambda at, _: at == 1 and prune.custom_from_mask(layer, "weight", mask)})
    note = LambdaCallback(on_train_batch_end=lambda *_: seen.append(weight.detach().clone()))
    model = kit.compiled(layer, "sgd", "mse", use_ema=True, ema_momentum=0.9)
    model.fit(x, x, batch_size=8, epochs=3, callbacks=[cut, note, ModelCheckpoint(tmp_path / "m")], verbose=0)
    expected = seen[0]
    for value in seen[1:]:
        expected = 0.9 * expected + 0.1 * value
    torch.testing.assert_close(layer.state_dict()["weight_orig"], expected)
    assert layer.weight_mask.equal(mask)
    saved = torch.load(tmp_path / "m")["optimization"]["average"]["averages"]
    torch.testing.assert_close(saved["0.weight_orig"], expected, check_device=False)


def test_pruning_may_be_made_permanent_during_fit():
    layer, (x, _) = prune.custom_from_mask(nn.Linear(4, 4), "weight", torch.eye(4)), kit.table()
    end = LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 1 and prune.remove(layer, "weight"))
    seen = []
    note = LambdaCallback(on_epoch_end=lambda *_: seen.append(copy.deepcopy(layer.state_dict())))
    model = kit.compiled(layer, "sgd", "mse", use_ema=True, ema_momentum=0.5)
    model.fit(x, x, batch_size=40, epochs=2, callbacks=[end, note], verbose=0)
    torch.testing.assert_close(
        layer.weight, (seen[0]["weight_orig"] * torch.eye(4).to(layer.weight) + seen[1]["weight"]) / 2
    )
