"""Troubles that users of other trainers have reported."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchmetrics.segmentation import DiceScore

import torchfit
from tests.model.kit import Echo, compiled, table

X, Y = table()
WEIGHTS = torch.tensor([1.0, 20.0, 0.5, 1.0])


@pytest.mark.parametrize("batch_size", [1, 7, 40])
@pytest.mark.parametrize(
    ("loss", "target", "divisor"),
    [
        (lambda p, t: F.cross_entropy(p, t, WEIGHTS.to(p)), Y, 1),
        (lambda p, t: 2 * F.cross_entropy(p, t, WEIGHTS.to(p), ignore_index=0), Y, 1),
        (lambda p, t: F.mse_loss(p, t, reduction="sum"), -X, 40),
        (lambda p, t: (p - t).abs().sum() - 0.05 * (1 + p - p.exp()).sum(), -X, 40),
        (lambda p, t: 0.5 * (p - t).square().sum(1).sum(), -X, 40),
        (lambda p, t: (p - t).abs().sum() / len(p), -X, 1),
        (lambda p, t: (1 / len(p)) * (p - t).abs().sum(), -X, 1),
        (lambda p, t: ((p - t).abs() / len(p)).sum(), -X, 1),
        (lambda p, t: (p - t).abs().mean(0).sum(), -X, 1),
    ],
)
def test_a_function_is_joined_by_the_reduction_that_it_applies(loss, target, divisor, batch_size):
    found = compiled(Echo(), loss).evaluate(X, target, batch_size, verbose=0)
    assert found == pytest.approx(loss(X, target).item() / divisor, rel=1e-5)


def test_accumulated_sums_give_the_gradient_of_the_joined_batch():
    net = nn.Linear(4, 4)
    before = net.weight.detach().clone()
    [gradient] = torch.autograd.grad((net(X) + X).square().sum(), net.weight)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    model = compiled(net, optimizer, lambda p, t: (p - t).square().sum(), gradient_accumulation_steps=4)
    model.fit(X, -X, 10, verbose=0)
    torch.testing.assert_close(net.weight.cpu(), before - 0.01 * gradient)


def test_a_modules_own_summed_loss_is_logged_per_row():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    convolutions = {
        "conv_dim": [4],
        "conv_stride": [4],
        "conv_kernel": [4],
        "num_conv_pos_embedding_groups": 1,
    }
    net = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=5, **sizes, **convolutions)).eval()
    data = {"input_values": torch.randn(6, 48), "labels": torch.randint(1, 5, (6, 2))}
    assert compiled(net).evaluate(data, batch_size=4, verbose=0) == pytest.approx(
        net.cpu()(**data).loss.item() / 6, 1e-5
    )


@pytest.mark.not_simulated("the CPU has no histogram of integers")
def test_a_mixture_of_experts_keeps_its_balancing_loss():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    router = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_key_value_heads": 1}
    net, ids = hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=9, **sizes, **router)).eval(), Y.view(5, 8)
    found = compiled(net, "ce").evaluate({"input_ids": ids, "labels": ids}, verbose=0)
    assert found == pytest.approx(net.cpu()(ids, labels=ids).loss.item(), rel=1e-5)


class Named(Echo):
    def forward(self, x):
        return {"mean": x[:, :1], "spread": x[:, 1:]}


@pytest.mark.parametrize(("module", "pick"), [(Echo, lambda p: p[:, :1]), (Named, lambda p: p["mean"])])
def test_a_function_that_broadcasts_rows_against_rows_is_refused(module, pick):
    with pytest.raises(ValueError, match="broadcasts"):
        compiled(module(), lambda p, t: (pick(p) - t).abs().mean()).evaluate(X, X[:, 0], verbose=0)


def test_a_function_may_compare_the_targets_with_each_other():
    def ranking(scores, relevance):
        return F.softplus(-(scores[:, None] - scores) * (relevance[:, None] - relevance).sign()).mean()

    found = compiled(Echo(), ranking).evaluate(X[:, 0], X[:, 1], 40, verbose=0)
    assert found == pytest.approx(ranking(X[:, 0], X[:, 1]).item())


def passing(dtype=torch.float32):
    layer = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.ones_(layer.weight)
    return layer


def test_a_confident_mistake_has_a_gradient_under_mixed_precision():
    model = compiled(
        nn.Sequential(layer := passing(), nn.Sigmoid()), "sgd", "bce", precision="mixed_bfloat16"
    )
    history = model.fit(torch.full((2, 1), 7.0), torch.zeros(2), verbose=0).history
    assert [*history["loss"], layer.weight.item()] == pytest.approx([7, 0.93], rel=1e-2)


@pytest.mark.parametrize("loss", [lambda p, t: (p.float() - t).abs(), lambda p, t: 0.5 + F.huber_loss(p, t)])
def test_half_precision_weights_round_no_target(loss):
    history = compiled(passing(torch.bfloat16), loss).fit([[1000.0]], [1001.5], verbose=0).history
    assert history["loss"] == [1.5]


def test_half_precision_weights_round_no_probability_and_no_input_that_the_module_takes():
    class Timed(nn.Sequential):
        def forward(self, time):
            return super().forward(time.sin().bfloat16())

    time = torch.tensor([[991.0], [993.0]])
    found = torchfit.Model(Timed(passing(torch.bfloat16))).predict(time, verbose=0)
    np.testing.assert_allclose(found, time.sin(), atol=0.01)
    found = compiled(passing(torch.bfloat16), "bce").predict_proba([[7.0], [8.0]], verbose=0)
    np.testing.assert_allclose(found, 1 / (1 + np.exp([[-7], [-8]])), atol=1e-6)


def test_a_torchmetrics_area_ranks_logits_that_a_sigmoid_would_tie():
    model = compiled(Echo(), "bce", [torchmetrics.AUROC("binary")])
    assert model.evaluate([98.0, 99.0, 100.0], [0, 1, 1], verbose=0)[1] == 1


def test_a_segmentation_metric_of_indices_gets_the_predicted_classes():
    logits, labels = torch.randn(2, 3, 5, 5), torch.randint(3, (2, 5, 5))
    metric = DiceScore(3, average="macro", input_format="index")
    found = compiled(Echo(), "ce", [metric]).evaluate(logits, labels, verbose=0)[1]
    assert found == pytest.approx(metric(logits.argmax(1), labels).item())


def test_a_metric_that_spans_epochs_is_refused():
    with pytest.raises(TypeError, match="start afresh"):
        compiled(Echo(), "mse", [torchmetrics.MinMaxMetric(torchmetrics.MeanSquaredError())])


def test_a_pos_weight_for_channels_gets_its_shape_named():
    model = compiled(Echo(), nn.BCEWithLogitsLoss(pos_weight=torch.ones(2)))
    with pytest.raises(ValueError, match=r"shape \[2, 1, 1\]"):
        model.evaluate(torch.ones(1, 2, 3, 3), torch.ones(1, 2, 3, 3), verbose=0)


def test_a_forward_that_takes_a_derivative_is_told_how():
    class Force(nn.Linear):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x)[0]

    with pytest.raises(RuntimeError, match="enable_grad"):
        torchfit.Model(Force(4, 1)).predict(X, verbose=0)


def test_predict_joins_the_fields_of_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        first: torch.Tensor
        second: torch.Tensor

    class Paired(Echo):
        def forward(self, x):
            return Pair(x[:, 0], x[:, 1:])

    found = torchfit.Model(Paired()).predict(X, 16, verbose=0)
    np.testing.assert_array_equal(np.column_stack([found.first, found.second]), X)


def test_predict_reads_each_row_of_an_oversampling_loader_once():
    loader = DataLoader(TensorDataset(X, Y), 8, sampler=WeightedRandomSampler(WEIGHTS[Y], 40))
    np.testing.assert_array_equal(torchfit.Model(Echo()).predict(loader, verbose=0), X)


def test_validation_teaches_no_quantisation_range():
    def scale(**validation):
        net = nn.Sequential(torch.ao.quantization.FakeQuantize(), Echo())
        compiled(net, "mse").fit(X, X, epochs=2, shuffle=False, verbose=0, **validation)
        return net[0].scale.item()

    assert scale(validation_data=(100 * X, X)) == scale()
