"""The update's options as a user meets them, through Model."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchfit
from tests.update.helpers import assert_same, mlp

X, Y = torch.randn(20, 5, generator=torch.Generator().manual_seed(0)).split([4, 1], dim=1)


def fitted(module, x, y, batch_size, loss="mse", kind=torchfit.Model, **settings):
    model = kind(module, device="cpu")
    model.compile(loss=loss, **settings)
    model.fit(x, y, batch_size=batch_size, epochs=2, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize(
    "loss", ["sparse_categorical_crossentropy", nn.CrossEntropyLoss(torch.arange(1.0, 6))]
)
def test_accumulating_padded_targets_equals_the_joined_batch(loss):
    labels = torch.tensor([-100] * 4 + [0, 1, -100, 4] * 4)
    settings = {"loss": loss, "optimizer": "sgd", "learning_rate": 0.5, "lr_schedule": "cosine"}
    small = fitted(mlp()[:1], X, labels, 4, gradient_accumulation_steps=3, **settings)
    assert_same(small.module, fitted(mlp()[:1], X, labels, 12, **settings).module)


def test_a_train_step_of_ones_own_gets_the_options():
    class Own(torchfit.Model):
        def train_step(self, data):
            x, y = data[:2]
            self.optimizer.zero_grad()
            loss = F.mse_loss(self.module(x), y)
            loss.backward()
            self.optimizer.step()
            return {"loss": loss}

    settings = {"learning_rate": 0.1, "clipnorm": 0.1, "use_ema": True, "lr_schedule": "linear"}
    assert_same(
        fitted(mlp(), X, Y, 5, kind=Own, **settings).module, fitted(mlp(), X, Y, 5, **settings).module
    )


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_stays_near_float32(precision):
    settings = {"optimizer": "sgd", "global_clipnorm": 0.5, "gradient_accumulation_steps": 2}
    x, y = X / 4, Y / 4  # small enough for the first scale not to overflow
    mixed = fitted(mlp(), x, y, 5, precision=precision, **settings).module
    full = fitted(mlp(), x, y, 5, **settings).module
    torch.testing.assert_close(mixed.state_dict(), full.state_dict(), atol=5e-4, rtol=0)


def test_lone_batches_follow_fit():
    model = torchfit.Model(mlp(), device="cpu")
    model.compile("adam", "mse", gradient_accumulation_steps=2)
    for x, y in [*zip(X.split(5), Y.split(5), strict=True)] * 2:
        model.train_on_batch(x, y)
    assert_same(model.module, fitted(mlp(), X, Y, 5, gradient_accumulation_steps=2).module)


def test_a_saved_model_trains_on_with_the_same_bits(tmp_path):
    settings = {"learning_rate": {"0": 0.1}, "use_ema": True, "lr_schedule": "onecycle"}
    first, second = fitted(mlp(), X, Y, 5, **settings), torchfit.Model(mlp(seed=1), device="cpu")
    first.save(tmp_path / "model.pt")
    second.compile(loss="mse", **settings)
    second.load(tmp_path / "model.pt")
    for model in (first, second):
        model.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
    assert_same(first.module, second.module, exact=True)


def test_an_optimizer_object_hands_its_options_to_compile():
    options = {"clipnorm": 0.1, "use_ema": True, "ema_momentum": 0.5, "gradient_accumulation_steps": 2}
    through_object = fitted(mlp(), X, Y, 5, optimizer=torchfit.optimizers.SGD(**options))
    assert_same(through_object.module, fitted(mlp(), X, Y, 5, optimizer="sgd", **options).module, exact=True)


def test_an_optimizer_that_the_user_built_gains_no_parameters():
    module = mlp()
    module[0].requires_grad_(False)
    model = fitted(module, X, Y, 5, optimizer=torch.optim.SGD(module[2].parameters(), lr=0.1))
    module[0].requires_grad_(True)
    with pytest.raises(ValueError, match="has been unfrozen"):
        model.fit(X, Y, verbose=0)
    assert_same(module[0], mlp()[0], exact=True)


def test_a_cyclic_scheduler_ticks_every_step():
    module = mlp()
    optimizer = torch.optim.SGD(module.parameters())
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.11, step_size_up=10)
    model = fitted(module, X, Y, 5, optimizer=optimizer, lr_schedule=scheduler)
    assert model.optimizer.learning_rate == pytest.approx(0.09)


@pytest.mark.parametrize("rows", [1, 4], ids=["found in the weights", "found in the loss"])
def test_divergence_in_float16_is_blamed_on_float16(rows):
    layer = nn.Linear(2, 1).half()
    model = torchfit.Model(layer, device="cpu")
    model.compile(torch.optim.Adam(layer.parameters()), "mse")
    # An input of 0 gives a gradient of 0, which Adam then divides by 0.
    with pytest.raises(torchfit.NonFiniteError, match=r"are float16.*mixed_float16"):
        model.fit(torch.zeros(rows, 2), torch.ones(rows, 1), batch_size=1, verbose=0)
