"""Networks that a subclass of Model holds as attributes."""

import pytest
import torch
from torch import nn

import torchfit
from tests.model.kit import same_bits, snapshot, table

X, Y = table()


class Probe(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.modes = []

    def forward(self, x):
        self.modes.append(self.training)
        return super().forward(x)


class Decoding(torchfit.Model):
    def __init__(self, decoder):
        super().__init__(nn.Linear(4, 4))
        self.parts = {"decoder": decoder}

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return (self.parts["decoder"](y_pred) - x).square().mean()

    def predict_step(self, data):
        return self.parts["decoder"](self(data))


def modes_seen(model, probe):
    model.fit(X, batch_size=40, validation_data=(X,), verbose=0)
    model.predict(X, batch_size=40, verbose=0)
    return probe.modes


@pytest.mark.parametrize("arrives_training", [True, False])
def test_a_trained_network_changes_mode_with_the_model(arrives_training):
    model = Decoding(probe := Probe().train(arrives_training))
    model.compile(torch.optim.SGD([*model.module.parameters(), *probe.parameters()], 0.1))
    before = snapshot(probe)
    assert modes_seen(model, probe) == [True, False, False]
    assert probe.training == arrives_training
    assert not same_bits(before, snapshot(probe))


def test_a_teacher_in_eval_mode_stays_so():
    model = Decoding(probe := Probe().requires_grad_(False).eval())
    model.compile()
    assert modes_seen(model, probe) == [False] * 3


def test_a_held_network_moves_with_the_model():
    model = Decoding(probe := Probe())
    model.to("meta")
    assert probe.weight.is_meta


def test_gradients_that_no_optimizer_applies_are_refused_before_any_update():
    model = Decoding(Probe())
    model.compile()
    before = snapshot(model.module)
    with pytest.raises(ValueError, match=r"`self.parts\['decoder'\]` gets gradients"):
        model.fit(X, verbose=0)
    assert same_bits(before, snapshot(model.module))


@pytest.mark.parametrize("update", ["optimizer", "by hand", None])
def test_the_users_own_step_may_update_it_in_any_way(update):
    class Stepping(Decoding):
        def train_step(self, data):
            (loss := self.compute_loss(data, None, self(data))).backward()
            if update == "optimizer":
                self.own.step()
            elif update == "by hand":
                probe.weight.data -= 0.1 * probe.weight.grad
            return {"loss": loss}

    model = Stepping(probe := Probe())
    model.own = torch.optim.SGD(probe.parameters(), 0.1) if update == "optimizer" else None
    model.compile()
    if update is None:
        with pytest.raises(ValueError, match="decoder"):
            model.fit(X, verbose=0)
    else:
        losses = model.fit(X, epochs=2, batch_size=40, verbose=0).history["loss"]
        assert losses[1] < losses[0]
