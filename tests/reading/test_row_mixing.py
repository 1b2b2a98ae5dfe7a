"""The verdict from a loss's operations, beside what its values show on the halves of a batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from torchfit._base.torch_internals import observe_operators
from torchfit._reading.row_mixing import compares_rows
from torchfit._reading.tape import Tape

ROWS, WEIGHTS, CENTRES = 8, torch.rand(4), torch.randn(4, 4)


def hot(y):
    return F.one_hot(y, 4).float()


def dice(x, y, axes):
    return 1 - (2 * (x.sigmoid() * hot(y)).sum(axes) / (x.sigmoid() + hot(y)).sum(axes)).mean()


def hardest_triplets(x, y):
    distances, together = torch.cdist(x, x), y[:, None] == y
    return ((distances * together).amax(1) - (distances + 99 * together).amin(1) + 9).relu().mean()


def ranking(x, y):
    return F.softplus((x[:, 0] - x[:, :1]) * (y - y[:, None])).mean()


LOSSES = {
    "cross_entropy": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
    "picked": lambda x, y: -x.log_softmax(-1)[torch.arange(len(x)), y].mean(),
    "gathered": lambda x, y: -(x.log_softmax(1).gather(1, y[:, None])[:, 0] * WEIGHTS[y]).mean(),
    "focal": lambda x, y: sigmoid_focal_loss(x, hot(y), reduction="mean"),
    "two_parts": lambda x, y: (
        0.3 * F.smooth_l1_loss(x, hot(y)) + F.binary_cross_entropy_with_logits(x, hot(y))
    ),
    "masked": lambda x, y: (
        (F.cross_entropy(x, y, reduction="none") * (y > 0)).sum() / (y > 0).sum().clamp(min=1)
    ),
    "selected": lambda x, y: F.cross_entropy(x[y > 0], y[y > 0]),
    "shifted_tokens": lambda x, y: F.cross_entropy(
        x[:, None].repeat(1, 3, 1)[:, :-1].reshape(-1, 4), y[:, None].repeat(1, 3)[:, 1:].flatten()
    ),
    "channels_first": lambda x, y: F.cross_entropy(x.view(-1, 1, 4).transpose(1, 2), y.view(-1, 1)),
    "dice_by_row": lambda x, y: dice(x, y, 1),
    "proxies": lambda x, y: F.cross_entropy(F.linear(F.normalize(x), CENTRES) / 0.1, y),
    "to_centres": lambda x, y: F.cross_entropy(-torch.cdist(x, CENTRES), y),
    "cosine": lambda x, y: 1 - F.cosine_similarity(x, hot(y)).mean(),
    "kl": lambda x, y: F.kl_div(x.log_softmax(1), hot(y).softmax(1), reduction="batchmean"),
    "stacked": lambda x, y: torch.stack([x.square().mean(), F.l1_loss(x, hot(y))]).sum(),
    "dice_by_class": lambda x, y: dice(x, y, 0),
    "dice_of_all": lambda x, y: dice(x, y, (0, 1)),
    "root": lambda x, y: F.mse_loss(x, hot(y)).sqrt(),
    "info_nce": lambda x, y: F.cross_entropy(x[:, :2] @ x[:, 2:].T, torch.arange(len(x))),
    "einsum": lambda x, y: torch.einsum("id,jd->ij", x, x).logsumexp(1).mean(),
    "cosines": lambda x, y: F.cosine_similarity(x[:, None], x[None], dim=-1).exp().mean(),
    "triplets": hardest_triplets,
    "ranking": ranking,
    "variance": lambda x, y: (2 - x.std(0)).relu().mean(),
    "centred": lambda x, y: (x - x.mean(0)).abs().mean(),
    "covariance": lambda x, y: (x.T @ x / len(x)).square().mean(),
    "hardest_rows": lambda x, y: F.cross_entropy(x, y, reduction="none").topk(2).values.mean(),
    "worst_row": lambda x, y: F.cross_entropy(x, y, reduction="none").max(),
    "rolled": lambda x, y: nn.TripletMarginLoss(9)(x, x.sin(), x.roll(1, 0)),
    "shuffled": lambda x, y: (x * x[torch.arange(len(x)).flip(0)]).mean(),
    "survival": lambda x, y: (x[:, 0].logcumsumexp(0) - x[:, 0]).mean(),
    "balanced": lambda x, y: (F.cross_entropy(x, y, reduction="none") * hot(y).mean(0)[y]).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_compares_rows_if_its_halves_do_not_average_to_the_whole(name):
    loss, tape = LOSSES[name], Tape()
    x = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    y = torch.tensor([0, 1, 1, 2, 3, 3, 3, 0])  # each half has one 0
    outputs, targets = [tape.node_of(x)], [tape.node_of(y)]
    with observe_operators(tape):
        value = loss(x, y)
    halves = (loss(x[:4], y[:4]) + loss(x[4:], y[4:])) / 2
    _, compares = compares_rows(tape.nodes, outputs, targets, [tape.node_of(value)])
    assert compares == (abs(halves - value).item() > 1e-5)
