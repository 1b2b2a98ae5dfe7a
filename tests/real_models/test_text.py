"""Hugging Face models, from their collators' batches, against hand-written loops."""

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import torchfit

transformers = pytest.importorskip("transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijk"]
LOSSES = [None, "sparse_categorical_crossentropy", nn.CrossEntropyLoss()]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return transformers.BertTokenizer.from_pretrained(folder)


def sentences(lengths=(5, 3, 2, 4, 9, 2, 7, 3, 3, 8, 6)):
    random = np.random.default_rng(0)
    return [{"input_ids": random.integers(5, len(WORDS), length).tolist()} for length in lengths]


def distilbert(kind, labels):
    torch.manual_seed(0)
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "initializer_range": 0.5}
    return kind(transformers.DistilBertConfig(vocab_size=len(WORDS), num_labels=labels, **sizes)).eval()


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=2, eos_token_id=3, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


@torch.no_grad()
def by_hand(module, batches, shift=False):
    """The loss and accuracy over all counted labels at once."""
    logits, labels = [], []
    for batch in batches:
        scores, truth = module.eval()(**batch).logits, batch["labels"]
        scores, truth = (scores[:, :-1], truth[:, 1:]) if shift else (scores, truth)
        logits.append(scores[truth != -100].double())
        labels.append(truth[truth != -100])
    logits, labels = torch.cat(logits), torch.cat(labels)
    return [F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).double().mean().item()]


def check(module, batches, loss, shift=False):
    """`fit` gives the plain loop's weights, and `evaluate` the values over the whole data set."""
    twin = copy.deepcopy(module).train()
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.05)
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        twin(**batch).loss.backward()
        optimizer.step()
    model = torchfit.Model(module, device="cpu")
    model.compile(loss=loss, optimizer=torch.optim.SGD(module.parameters(), lr=0.05), metrics=["accuracy"])
    torch.manual_seed(1)
    history = model.fit(batches, validation_data=batches, verbose=0).history
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    expected = by_hand(twin, batches, shift)
    assert model.evaluate(batches, verbose=0) == pytest.approx(expected, rel=1e-5)
    assert history["val_loss"] + history["val_accuracy"] == pytest.approx(expected, rel=1e-5)
    return model


@pytest.mark.parametrize("loss", LOSSES)
def test_classifying_a_collators_batches(tokenizer, loss):
    rows = [row | {"label": number % 3} for number, row in enumerate(sentences())]
    batches = DataLoader(rows, 5, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    assert not isinstance(next(iter(batches)), dict)
    model = check(distilbert(transformers.DistilBertForSequenceClassification, 3), batches, loss)
    logits = torch.cat([model.module(**batch).logits for batch in batches]).detach()
    np.testing.assert_allclose(model.predict(batches, verbose=0), logits, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(batches, verbose=0), logits.softmax(1), atol=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_tagging_with_padded_labels_and_as_many_tags_as_tokens(tokenizer, loss):
    rows = [row | {"labels": [-100] + [word % 5 for word in row["input_ids"][1:]]} for row in sentences()]
    batches = DataLoader(rows, 4, collate_fn=transformers.DataCollatorForTokenClassification(tokenizer))
    model = check(distilbert(transformers.DistilBertForTokenClassification, 5), batches, loss)
    shapes = [(5, 5)] * 4 + [(9, 5)] * 4 + [(8, 5)] * 3
    assert [row.shape for row in model.predict(batches, verbose=0)] == shapes
    for fresh in (model, torchfit.Model(model.module, device="cpu")):
        for row in fresh.predict_proba(batches, verbose=0):
            np.testing.assert_allclose(row.sum(-1), 1, atol=1e-6)


def test_tagging_probabilities_before_any_label_was_seen(tokenizer):
    model = torchfit.Model(distilbert(transformers.DistilBertForTokenClassification, 5))
    for loss in LOSSES:
        model.compile(loss=loss)
        scores = model.predict_proba({"input_ids": torch.arange(14).view(2, 7)}, verbose=0)
        np.testing.assert_allclose(scores.sum(-1), np.ones((2, 7)), atol=1e-6)


def language_batches(tokenizer):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return DataLoader(sentences(), 4, collate_fn=collator)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_causal_language_model_is_scored_per_shifted_token(tokenizer, loss):
    check(gpt2(), language_batches(tokenizer), loss, shift=True)


def test_a_causal_language_model_inside_the_users_module(tokenizer):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = gpt2()

        def forward(self, input_ids, attention_mask, labels=None):
            return self.inner(input_ids, attention_mask=attention_mask, labels=labels)

    check(Wrapper(), language_batches(tokenizer), None, shift=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_perfect_causal_language_model_scores_one_on_three_targets(loss):
    module = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1)
    )
    module.lm_head.register_forward_hook(
        lambda _, args, logits: 30 * torch.eye(4).roll(1, 1)[None].to(logits)
    )
    tokens, counted = torch.arange(4)[None], torchfit.metrics.TruePositives(name="counted")
    model = torchfit.Model(module)
    model.compile(loss=loss, metrics=["accuracy", counted])
    values = model.evaluate([{"input_ids": tokens, "labels": tokens}], verbose=0)
    assert values == pytest.approx([0, 1, 3], abs=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_large_logits_are_gone_before_the_next_batch(loss):
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1))
    storages, alive = [], []
    module.register_forward_pre_hook(lambda *_: alive.append(sum(one() is not None for one in storages)))
    module.lm_head.register_forward_hook(
        lambda *call: storages.append(weakref.ref(call[2].untyped_storage()))
    )
    batches = [{"input_ids": row, "labels": row} for row in torch.randint(99, (4, 2, 6))]
    model = torchfit.Model(module, device="cpu")
    model.compile(loss=loss, metrics=["accuracy"])
    model.fit(batches, validation_data=batches, verbose=0)
    assert alive == [0] * 8


def test_an_encoder_decoders_labels_are_not_shifted(tokenizer):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    rows = [row | {"labels": row["input_ids"][:0:-1]} for row in sentences()]
    batches = DataLoader(rows, 4, collate_fn=transformers.DataCollatorForSeq2Seq(tokenizer))
    check(transformers.T5ForConditionalGeneration(config), batches, None)
