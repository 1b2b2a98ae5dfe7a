"""Targets that the user's loss masks, that weigh 0 or that a graph holds out count nowhere."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from sklearn import metrics as sk
from torch import nn
from torch_geometric.data import Data

import torchfit
from tests.model.kit import Echo, compiled

GENERATOR = torch.Generator().manual_seed(0)
LOGITS = torch.randn(6, 5, 4, generator=GENERATOR)
LABELS = torch.randint(1, 4, (6, 5), generator=GENERATOR)
IS_REAL = torch.arange(5) < torch.tensor([5, 5, 1, 2, 4, 1])[:, None]  # the first rows have no padding


def each(prediction, target):
    return F.cross_entropy(prediction.transpose(1, 2), target.clamp(0, 3), reduction="none")


def times_mask(prediction, target):
    mask = (target != 0).float()
    return (each(prediction, target) * mask).sum() / mask.sum()


def written_over(prediction, target):
    values = each(prediction, target)
    values[target == 0] = 0
    return values


def rescaled_mask(prediction, target):
    mask = target.bool().float()
    return (each(prediction, target) * mask / mask.mean()).mean()


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pad", torch.tensor(0))

    def forward(self, prediction, target):
        return F.cross_entropy(
            prediction.flatten(0, 1), target.masked_fill(target == self.pad, -100).flatten()
        )


def scores(model, *data, **settings):
    return model.evaluate(*data, verbose=0, return_dict=True, **settings)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    ("pad", "loss"),
    [
        (0, lambda p, t: F.cross_entropy(p.flatten(0, 1), t.flatten(), ignore_index=0)),
        (255, lambda p, t: F.nll_loss(p.log_softmax(-1).mT, t, ignore_index=255)),
        (-1, lambda p, t: F.cross_entropy(p[t >= 0], t[t >= 0])),
        (9, lambda p, t: each(p, t).masked_select(t < 4).mean()),
        (0, lambda p, t: torch.where(t > 0, each(p, t), 0.0)),
        (0, times_mask),
        (0, written_over),
        (0, rescaled_mask),
        (0, Buffered()),
    ],
)
def test_padding_that_the_loss_masks_counts_nowhere(pad, loss, batch_size):
    model = compiled(Echo(), loss, ["accuracy", "f1"])
    found = scores(model, LOGITS, LABELS.where(IS_REAL, pad), batch_size=batch_size)
    guess, truth = LOGITS[IS_REAL].argmax(1), LABELS[IS_REAL]
    assert found["loss"] == pytest.approx(F.cross_entropy(LOGITS[IS_REAL], truth).item())
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(truth, guess))
    assert found["f1"] == pytest.approx(sk.f1_score(truth, guess, average="macro"))
    assert "the loss masks them" in str(model.plan)


def test_a_mean_that_counts_its_masked_targets_is_joined_as_such():
    def loss(prediction, target):
        return (each(prediction, target) * (target != 0)).mean()

    labels = LABELS * IS_REAL
    found = scores(compiled(Echo(), loss), LOGITS, labels, batch_size=2)
    assert found["loss"] == pytest.approx(loss(LOGITS, labels).item())


class Overridden(torchfit.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return times_mask(y_pred, y)


class OwnLoss(Echo):
    def forward(self, x, labels):
        return times_mask(x, labels), x


class Projected(Echo):
    """A Linear layer computes on flat rows, so flattening its output gives an older tensor back."""

    def forward(self, x, labels):
        logits = F.linear(x, torch.eye(4, device=x.device))
        values = F.cross_entropy(logits.view(-1, 4), labels.view(-1), reduction="none")
        return values[labels.view(-1) != 0].mean(), logits


class LossAlone(Echo):
    def forward(self, x, labels):
        return F.cross_entropy(x.mT, labels, ignore_index=0)


@pytest.mark.parametrize(
    ("kind", "module", "metrics"),
    [
        (Overridden, Echo, ["accuracy"]),
        (Overridden, Echo, None),
        (torchfit.Model, OwnLoss, ["accuracy"]),
        (torchfit.Model, Projected, ["accuracy"]),
        (torchfit.Model, LossAlone, None),
    ],
)
def test_masks_are_found_wherever_the_loss_is_computed(kind, module, metrics):
    model = kind(module())
    model.compile(metrics=metrics)
    found = scores(model, LOGITS, LABELS * IS_REAL, batch_size=2)
    assert found["loss"] == pytest.approx(F.cross_entropy(LOGITS[IS_REAL], LABELS[IS_REAL]).item())
    assert not metrics or found["accuracy"] == (LOGITS.argmax(-1) == LABELS)[IS_REAL].double().mean()


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, t: torch.where(t == 1, -F.logsigmoid(p), -F.logsigmoid(-p)).mean(),
        lambda p, t: -((t == 1) * F.logsigmoid(p) + (t == 0) * F.logsigmoid(-p)).mean(),
        lambda p, t: -F.logsigmoid(p[t > 0]).sum(),
    ],
)
def test_a_comparison_that_only_tells_the_labels_apart_masks_nothing(loss):
    found = scores(compiled(Echo(), loss, ["accuracy"]), [1.0, 1.0, -1.0, 1.0], [1.0, 0.0, 0.0, 0.0])
    assert found["accuracy"] == 0.5


GUESS = torch.randn(12, 2, generator=GENERATOR)
VALUES = torch.rand(12, 2, generator=GENERATOR) * 50 + 1
VALUES[0, 0] = -100  # a number like any other
IS_KNOWN = (torch.rand(12, 2, generator=GENERATOR) < 0.6) | (torch.arange(12) < 3)[:, None]


@pytest.mark.parametrize("batch_size", [3, 12])
@pytest.mark.parametrize(
    ("missing", "loss"),
    [
        (np.nan, lambda p, t: (p - t)[~t.isnan()].abs().mean()),
        (np.nan, lambda p, t: (p - t).abs().nanmean()),
        (np.nan, lambda p, t: F.l1_loss(p[t.isfinite()], t[t.isfinite()])),
        (0.0, lambda p, t: F.l1_loss(p[t != 0], t[t != 0])),
        (-9999.0, lambda p, t: F.l1_loss(p[t > -999], t[t > -999])),
    ],
)
def test_missing_numbers_count_nowhere(missing, loss, batch_size):
    model = compiled(Echo(), loss, ["mae", "rmse", "r2", torchmetrics.MeanSquaredError()])
    found = model.evaluate(GUESS, VALUES.where(IS_KNOWN, missing), batch_size, verbose=0)
    errors = (GUESS - VALUES)[IS_KNOWN].double()
    r2 = np.mean([sk.r2_score(VALUES[IS_KNOWN[:, i], i], GUESS[IS_KNOWN[:, i], i]) for i in range(2)])
    expected = [errors.abs().mean()] * 2 + [errors.square().mean().sqrt(), r2, errors.square().mean()]
    assert found == pytest.approx(list(map(float, expected)), rel=1e-5)


def test_missing_binary_labels_count_nowhere():
    def loss(prediction, target):
        known = target == target
        return F.binary_cross_entropy_with_logits(prediction[known], target[known])

    flags = (VALUES > 25).float()
    found = scores(
        compiled(Echo(), loss, ["accuracy", "auc"]), GUESS, flags.where(IS_KNOWN, np.nan), batch_size=3
    )
    assert found["accuracy"] == pytest.approx(((GUESS > 0) == flags)[IS_KNOWN].double().mean().item())
    areas = [sk.roc_auc_score(flags[IS_KNOWN[:, i], i], GUESS[IS_KNOWN[:, i], i]) for i in range(2)]
    assert found["auc"] == pytest.approx(np.mean(areas))


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), "bce", lambda p, t: (p - t).square()])
def test_nan_that_weighs_0_trains_and_scores_as_any_number_would(loss):
    flags, runs = (VALUES > 25).float(), []
    for target in (flags.where(IS_KNOWN, np.nan), flags):
        torch.manual_seed(0)
        model = compiled(nn.Linear(2, 2), loss, weighted_metrics=["mae"])
        history = model.fit(GUESS, target, 3, epochs=30, sample_weight=IS_KNOWN.float(), verbose=0).history
        runs.append([*history["loss"], *history["mae"]])
    assert runs[0] == pytest.approx(runs[1], rel=1e-5)


def test_nan_that_weighs_something_is_not_hidden():
    target = torch.tensor([1.0, np.nan])
    with pytest.raises(torchfit.NonFiniteError):
        compiled(Echo(), "mse").fit(torch.ones(2), target, sample_weight=torch.ones(2), verbose=0)


class Nodes(nn.Linear):
    def forward(self, graph):
        return super().forward(graph.x)


class Parts(nn.Linear):
    def forward(self, x, edge_index):
        return super().forward(x)


def graph(**changes):
    part = torch.arange(30) % 3
    masks = {"train_mask": part == 0, "val_mask": part == 1, "test_mask": part == 2} | changes
    x, y = LOGITS.flatten(0, 1), LABELS.flatten()
    return Data(x, torch.zeros(2, 0).long(), y=y, **{k: v for k, v in masks.items() if v is not None})


@pytest.mark.parametrize("module", [Nodes, Parts])
@pytest.mark.parametrize("loss", ["ce", lambda p, t: F.cross_entropy(p, t)])
def test_each_stage_scores_its_own_nodes(module, loss):
    data, net, plain = graph(), module(4, 4), nn.Linear(4, 4)
    plain.load_state_dict(net.state_dict())
    F.cross_entropy(plain(data.x)[data.train_mask], data.y[data.train_mask]).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    expected = [F.cross_entropy(plain(data.x)[m], data.y[m]).item() for m in (data.val_mask, data.test_mask)]

    model = compiled(net, torch.optim.SGD(net.parameters(), 0.5), loss, ["accuracy"])
    history = model.fit([data], validation_data=[data], verbose=0).history
    torch.testing.assert_close(net.weight.cpu(), plain.weight)
    assert [*history["val_loss"], model.evaluate([data], verbose=0)[0]] == pytest.approx(expected)
    assert len(model.predict([data], verbose=0)) == 30


def test_a_step_of_the_users_gets_the_whole_graph_and_its_metrics_the_masked_nodes():
    class Own(torchfit.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return F.cross_entropy(y_pred[x.test_mask], y[x.test_mask])

    data, model = graph(), Own(Nodes(4, 4))
    model.compile(metrics=["accuracy"])
    hits = model(data).cpu().argmax(1) == data.y
    assert model.evaluate([data], verbose=0)[1] == hits[data.test_mask].double().mean()


def test_of_a_sampled_neighbourhood_the_seeds_alone_are_scored():
    data, model = graph(input_id=torch.arange(4), batch_size=4), compiled(Nodes(4, 4), "ce")
    expected = F.cross_entropy(model(data).cpu()[:4], data.y[:4]).item()
    assert model.evaluate([data], verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_mask": None}, "no `train_mask`"),
        ({"train_mask": torch.ones(30, 10).bool()}, "several splits"),
    ],
)
def test_unclear_masks_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        compiled(Nodes(4, 4), "ce").fit([graph(**changes)], verbose=0)


def test_a_loss_may_look_its_targets_up_in_a_table():
    costs = torch.tensor([0.0, 1.0, 2.0, 3.0])[:, None]

    def costly(prediction, target):
        weights = F.embedding(target, costs.to(target.device))[..., 0]
        return (each(prediction, target) * weights * (target != 0)).mean()

    found = compiled(Echo(), costly).evaluate(LOGITS, LABELS, verbose=0)
    assert found == pytest.approx((each(LOGITS, LABELS) * LABELS).mean().item())
