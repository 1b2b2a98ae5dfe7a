"""Hugging Face models are read alike at any depth of wrapping. Their own loss gives the expected values."""

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.model.kit import compiled

IDS = torch.randint(3, 30, (6, 7), generator=torch.Generator().manual_seed(0))
SPARSE = "sparse_categorical_crossentropy"


@pytest.fixture
def causal():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=30, initializer_range=0.5, **sizes)).eval()


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels=None):
        return self.inner(input_ids=input_ids, labels=labels)


class Logits(Wrapper):
    def forward(self, input_ids):
        return self.inner(input_ids=input_ids).logits


def lora(net):
    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules="all-linear"))


def next_token_scores(net):
    output = net.cpu()(IDS, labels=IDS)
    return [output.loss.item(), (output.logits.argmax(-1)[:, :-1] == IDS[:, 1:]).double().mean().item()]


def shifting(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("wrap", [lambda net: net, Wrapper, Logits, lora, lambda net: Wrapper(lora(net))])
@pytest.mark.parametrize("loss", [SPARSE, nn.CrossEntropyLoss(), flat, shifting])
def test_labels_are_shifted_exactly_once(causal, wrap, loss):
    expected, model = next_token_scores(causal), compiled(wrap(causal), loss, ["accuracy"])
    assert model.evaluate({"input_ids": IDS, "labels": IDS}, batch_size=4, verbose=0) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("wrap", [lambda net: net, Logits])
def test_labels_that_are_the_next_tokens_already_stay(causal, wrap):
    found = compiled(wrap(causal), SPARSE, ["accuracy"]).evaluate(IDS[:, :-1], IDS[:, 1:], verbose=0)
    assert found == pytest.approx(next_token_scores(causal))


def test_such_labels_are_refused_where_the_model_shifts_them_again(causal):
    with pytest.raises(ValueError, match="shifts the labels again"):
        compiled(causal).evaluate({"input_ids": IDS[:, :-1], "labels": IDS[:, 1:]}, verbose=0)


def test_plain_logits_beside_other_labels_need_a_task(causal):
    labels, logits = IDS.flip(0), causal(IDS).logits
    with pytest.raises(ValueError, match="task='next_token'"):
        compiled(Logits(causal), SPARSE).evaluate(IDS, labels, verbose=0)
    for task, expected in [("next_token", shifting), ("multiclass", flat)]:
        found = compiled(Logits(causal), SPARSE, task=task).evaluate(IDS, labels, verbose=0)
        assert found == pytest.approx(expected(logits, labels).item())


def test_a_shift_inside_any_modules_own_loss_reaches_the_metrics():
    class Copying(nn.Module):
        def forward(self, ids, labels):
            logits = 5.0 * F.one_hot(ids, 30)
            return shifting(logits, labels), logits

    accuracy = compiled(Copying(), metrics=["accuracy"]).evaluate(IDS, IDS, verbose=0)[1]
    assert accuracy == pytest.approx((IDS[:, 1:] == IDS[:, :-1]).double().mean().item())


def classifier(**config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=30, num_labels=3, **sizes, **config)
    ).eval()


@pytest.mark.parametrize("wrap", [lambda net: net, Wrapper, Logits])
@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_the_config_tells_an_untrained_model_its_activation(wrap, problem):
    net = classifier(problem_type=problem)
    logits = net(IDS).logits.detach()
    found = compiled(wrap(net)).predict_proba({"input_ids": IDS}, verbose=0)
    np.testing.assert_allclose(found, logits.sigmoid() if problem else logits.softmax(1), atol=1e-6)


def test_a_multi_label_model_is_scored_by_label_when_every_row_has_one():
    net, labels = classifier(problem_type="multi_label_classification"), torch.eye(3).repeat(2, 1)
    found = compiled(net, metrics=["accuracy"]).evaluate({"input_ids": IDS, "labels": labels}, verbose=0)
    assert found[1] == pytest.approx(((net.cpu()(IDS).logits > 0) == labels).double().mean().item())


def test_a_wrapped_model_whose_own_loss_cannot_take_the_labels_does_without():
    net, labels = classifier(), torch.eye(3).repeat(2, 1).long()
    found = compiled(Wrapper(net), "bce").evaluate({"input_ids": IDS, "labels": labels}, verbose=0)
    assert found == pytest.approx(
        F.binary_cross_entropy_with_logits(net.cpu()(IDS).logits, labels.float()).item()
    )


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes))


def bart():
    sizes = {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    widths = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    return hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=30, init_std=0.5, **sizes, **widths))


@pytest.mark.parametrize("build", [t5, bart])
@pytest.mark.parametrize("wrap", [lambda net: net, Wrapper, lora])
def test_an_encoder_decoder_is_forced_on_its_labels_under_a_compiled_loss(build, wrap):
    net, labels = build().eval(), IDS.flip(0)
    logits = net(IDS, labels=labels).logits
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1).item()
    model = compiled(wrap(net), nn.CrossEntropyLoss(label_smoothing=0.1))
    assert model.evaluate({"input_ids": IDS, "labels": labels}, verbose=0) == pytest.approx(expected)
    assert model.evaluate({"input_ids": IDS}, labels, verbose=0) == pytest.approx(expected)
