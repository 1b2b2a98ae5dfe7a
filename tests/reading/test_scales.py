import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchfit._reading.scales import trace_scales

SCALES = {
    "probabilities": """
        x.softmax(1)
        x.sigmoid()
        x.clone().sigmoid_()
        F.softmin(x, 1)
        1 / (1 + torch.exp(-x))
        x.exp() / x.exp().sum(1, keepdim=True)
        x.log_softmax(1).exp()
        x.log_softmax(1).detach().exp_()
        p.t().reshape(-1)[2:].double().clone()
        p[:, [1, 0]].half()
        p.clamp(1e-7, 1 - 1e-7)
        p.clone().clamp_(min=1e-7)
        p.clamp(min=0.1) / p.clamp(min=0.1).sum(1, keepdim=True)
        torch.cat([1 - s, s], 1)
        torch.ones_like(s) - s
        p + 1e-8
        0.9 * p + 0.1 / 4
        s * s
        p * (x > 0.5)
        p * (x > 0.1).float() / (p * (x > 0.1).float()).sum(1, keepdim=True)
        1 - (1 - s).prod(1)
        s.cumprod(1)
        p**2 / (p**2).sum(1, keepdim=True)
        (p * q).sqrt()
        p @ torch.eye(4).softmax(1)
        (1 + x.erf()) / 2
        s.masked_fill(x > 0, 0)
        torch.where(x > 0, p, q)
        torch.maximum(p, q)
        s.max(1).values
        F.adaptive_avg_pool2d(s[None], 1)
        F.max_pool1d(s, 2)
        F.interpolate(s[None, None], scale_factor=2, mode="bilinear")
        (p + q) / 2
        0.3 * p + 0.7 * q
        p.clone().add_(q).div_(2)
        torch.zeros(6, 4).add_(p, alpha=0.5).add_(q, alpha=0.5)
        torch.stack([p, q]).mean(0)
        torch.stack([p, q]).sum(0) / 2
        sum([p, q, p]) / 3
        s[:, :1] * p + (1 - s[:, :1]) * q
        weight * p + (1 - weight) * q
        (gate[:, :, None] * torch.stack([p, q], 1)).sum(1)
        torch.einsum("nk,nkc->nc", gate, torch.stack([p, q], 1))
    """,
    "log_probabilities": """
        x.log_softmax(1)
        F.logsigmoid(x)
        p.log()
        (p + 1e-8).log_()
        ((p + q) / 2).clamp_min(1e-9).log()
        (weight * p + (1 - weight) * q).log()
        x.log_softmax(1).clamp(min=-100).t().contiguous()
        (p.log() + q.log()) / 2
    """,
    None: """
        x
        x.clamp(-5, 5)
        x.tanh()
        x.abs()
        x.exp()
        torch.zeros(2)
        5 * s
        5 * (x - 9).sigmoid()
        2 * s - 1
        p + q
        x * s
        x * (x > 0.5)
        x.log_softmax(1) * (x > 0.5)
        s**-1
        (s * torch.tensor([0.5, -0.2, 0.4, -0.1])).sum(1)
        s + x
        s * x.mean() + x.mean()
        -p.log()
        p.log() / 3
        p @ torch.eye(4)
        F.linear(p, torch.eye(4), torch.zeros(4))
        F.scaled_dot_product_attention(x[None], x[None], x[None])
        (p[:, :, None] * x[:, None].expand(6, 4, 4)).sum(1)
        (9 * weight) * p + (9 * weight) * q
        torch.cat([s, x])
        torch.cat([p, p.log()])
        p.argmax(1)
        p.clone().mul_(5)
        p.clone().add_(x)
        p.clone().copy_(x)
        torch.logit(s)
    """,
}


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize(
    ("expression", "scale"),
    [(line.strip(), scale) for scale, lines in SCALES.items() for line in lines.strip().splitlines()],
)
def test_scale_follows_the_operations(expression, scale, grad):
    torch.manual_seed(0)
    x = torch.rand(6, 4, requires_grad=True)  # logits that look like probabilities
    names = {"torch": torch, "F": F, "x": x, "weight": nn.Parameter(torch.tensor(0.3))}
    with torch.set_grad_enabled(grad), trace_scales() as trace:
        names |= {"p": x.softmax(1), "q": (2 * x).softmax(1), "s": x.sigmoid(), "gate": x[:, :2].softmax(1)}
        output = eval(expression, names)
        assert trace.scale_of(output) == scale
    assert trace.scale_of(output) == scale


def test_a_write_through_a_view_reaches_the_whole_tensor():
    x = torch.randn(3, 4)
    with trace_scales() as trace:
        changed, partly, filled = x.sigmoid(), x.clone(), torch.zeros(3, 4)
        changed[:, 0] += x[:, 0]
        partly[:, 0].sigmoid_()
        for column in range(4):
            filled[:, column] = x[:, column].sigmoid()
    assert [trace.scale_of(tensor) for tensor in (changed, partly, filled)] == [None, None, "probabilities"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5), nn.Dropout())
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        self.recurrent = nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        padding = torch.arange(5) > torch.arange(1, len(x) + 1)[:, None]  # makes nested tensors in eval mode
        x = self.encoder(self.convolution(x), src_key_padding_mask=padding)
        return self.head(self.recurrent(x)[0] * 0.1).softmax(-1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_tracing_changes_no_bit(training, autocast):
    def run(module):
        torch.manual_seed(1)
        with torch.set_grad_enabled(training), torch.autocast("cpu", enabled=autocast and training):
            output = module(torch.randn(4, 5, 8))
        if training:
            output.square().sum().backward()
        gradients = [weight.grad for weight in module.parameters() if training]
        return [output, torch.get_rng_state(), *gradients, *module.buffers()]

    module = Mixed().train(training)
    expected = run(copy.deepcopy(module))
    with trace_scales() as trace:
        results = run(module)
    assert all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))
    assert trace.scale_of(results[0]) == "probabilities"


def test_no_tensor_is_kept_alive():
    with trace_scales() as trace:
        hidden = torch.randn(4, 4).sigmoid()
        output, storage = hidden.mean(1), weakref.ref(hidden.untyped_storage())
        del hidden
        assert storage() is None
    assert trace.scale_of(output) == "probabilities"


@pytest.mark.filterwarnings("ignore")
def test_torchscript_sparse_and_nested_tensors_pass():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.LogSoftmax(1)))
    embedding = nn.Embedding(3, 2, sparse=True)
    with trace_scales() as trace:
        output = scripted(embedding(torch.tensor([0, 2])))
        output.sum().backward()
        sparse = torch.eye(2).to_sparse().mul_(2) + torch.eye(2).to_sparse()
        for layout in (torch.strided, torch.jagged):
            nested = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=layout)
            assert (nested.softmax(-1) * 2).unbind()[0].tolist() == [[1, 1]]
    assert embedding.weight.grad.is_sparse
    assert (trace.scale_of(output), trace.scale_of(sparse)) == ("log_probabilities", None)
