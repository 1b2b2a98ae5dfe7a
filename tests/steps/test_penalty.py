"""`compile(penalty=...)` gives what the plain loop gives with the same sum."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.model.kit import table

SPARSE = "sparse_categorical_crossentropy"


def ridge(module):
    return 0.1 * module.weight.square().sum()


def penalised(kind=torchfit.Model, penalty=ridge, **settings):
    torch.manual_seed(0)
    model = kind(nn.Linear(4, 3))
    model.compile(loss=SPARSE, optimizer="sgd", learning_rate=0.1, penalty=penalty, **settings)
    return model


class OwnLoss(torchfit.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return super().compute_loss(x, y, y_pred, sample_weight)


class OwnStep(torchfit.Model):
    def train_step(self, data):
        x, y = data
        loss = self.compute_loss(x, y, self(x))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


@pytest.mark.parametrize(
    ("kind", "pieces"), [(torchfit.Model, 1), (torchfit.Model, 2), (OwnLoss, 1), (OwnLoss, 2), (OwnStep, 1)]
)
def test_it_counts_once_for_each_update(kind, pieces):
    x, y = table(408)
    model = penalised(kind, gradient_accumulation_steps=pieces)
    plain = copy.deepcopy(model.module).cpu()
    optimizer, losses = torch.optim.SGD(plain.parameters(), 0.1), []
    for rows, labels in zip(x.split(4), y.split(4), strict=True):
        loss = F.cross_entropy(plain(rows), labels) + ridge(plain)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    history = model.fit(x, y, batch_size=4 // pieces, shuffle=False, verbose=0).history
    torch.testing.assert_close(model.module.weight.cpu(), plain.weight, rtol=1e-4, atol=1e-5)
    assert history["loss"] == pytest.approx([sum(losses) / len(losses)], rel=1e-5)


def test_it_counts_once_beside_an_override_that_sums_twice():
    class Twice(torchfit.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return super().compute_loss(x, y, y_pred) + super().compute_loss(x, y, y_pred)

    torch.manual_seed(0)
    (x, y), model = table(48), Twice(nn.Linear(4, 3))
    plain = copy.deepcopy(model.module).cpu()
    (2 * F.cross_entropy(plain(x), y, reduction="sum") + ridge(plain)).backward()
    loss = nn.CrossEntropyLoss(reduction="sum")
    model.compile("sgd", loss, learning_rate=0.1, penalty=ridge, gradient_accumulation_steps=4)
    model.fit(x, y, batch_size=12, verbose=0)
    torch.testing.assert_close(model.module.weight.cpu(), plain.weight - 0.1 * plain.weight.grad)


def test_the_weights_of_a_penalty_are_trained():
    class Prior(nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = nn.Parameter(torch.tensor(1.0))

        def forward(self, module):
            return (module.weight - self.centre).square().mean()

    model = penalised(penalty=(prior := Prior()))
    expected = 1 - 0.1 * 2 * (1 - model.module.weight.mean().item())
    model.fit(*table(8), verbose=0)
    assert prior.centre.item() == pytest.approx(expected)


def test_it_is_part_of_the_evaluated_loss():
    (x, y), model = table(50), penalised(metrics=["accuracy"])
    plain = copy.deepcopy(model.module).cpu()
    share = ridge(plain).item()
    expected = F.cross_entropy(plain(x), y).item() + share
    logs = model.evaluate(x, y, batch_size=7, verbose=0, return_dict=True)
    assert (logs["loss"], logs["penalty"]) == pytest.approx((expected, share))
    assert model.test_on_batch(x, y) == pytest.approx([expected, logs["accuracy"]])
    assert model.report(x, y).metrics["loss"].value == pytest.approx(expected)


def test_a_strength_that_a_callback_changes_is_followed():
    strength, (x, y) = [0.1], table(600)
    model = penalised(penalty=lambda module: strength[0] * module.weight.square().sum())
    relax = torchfit.callbacks.LambdaCallback(on_epoch_end=lambda *_: strength.__setitem__(0, 0.0))
    first, second = model.fit(x, y, batch_size=4, epochs=2, verbose=0, callbacks=[relax]).history["penalty"]
    assert first > 0 == second


def test_mistakes_are_named():
    class Forgetful(torchfit.Model):
        def test_step(self, data):
            return {"loss": F.cross_entropy(self(data[0]), data[1])}

    with pytest.warns(UserWarning, match="no gradient"):
        penalised(penalty=lambda module: module.state_dict()["weight"].sum()).fit(*table(8), verbose=0)
    with pytest.raises(TypeError, match="function of the module"):
        penalised(penalty=0.01)
    with pytest.raises(TypeError, match="`penalty` must return a scalar"):
        penalised(penalty=lambda module: module.weight.abs()).fit(*table(8), verbose=0)
    with pytest.raises(ValueError, match="has not called"):
        penalised(Forgetful).evaluate(*table(8), verbose=0)
