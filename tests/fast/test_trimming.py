"""Padding is trimmed only for a module that ignores it, and the results keep their order and shape."""

import pytest
import torch
from torch import nn

import torchfit

ROWS, LENGTH = 70, 48
LABELS = torch.arange(ROWS) % 3
DIFFERS = "its outputs depend on the padding or on other rows"


@pytest.fixture(autouse=True)
def calls_are_cheap(monkeypatch):
    monkeypatch.setattr("torchfit._fast.trimming._MULTIPLICATIONS_OF_A_CALL", 0)


def masked_mean(self, tokens, mask):
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


class Text(nn.Module):
    def __init__(self, pool=masked_mean):
        super().__init__()
        self.embed, self.out, self.pool, self.scale = nn.Embedding(20, 8), nn.Linear(8, 3), pool, 1.0
        self.conv = nn.Conv1d(8, 8, 3, padding=1)

    def forward(self, input_ids, attention_mask):
        return self.out(self.pool(self, self.embed(input_ids), attention_mask) * self.scale)


def sentences(shortest=2, longest=20):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (ROWS, 1), generator=generator)
    lengths[::16] = LENGTH
    mask = (torch.arange(LENGTH) < lengths).long()
    return {"input_ids": torch.randint(1, 20, mask.shape, generator=generator) * mask, "attention_mask": mask}


def both(build, x=None, batches=None, loss="sparse_categorical_crossentropy", y=LABELS):
    """The plan's verdict, after checking the default results against the reference path's."""
    results, x = [], x or sentences()
    for eagerly in (True, False):
        torch.manual_seed(0)
        model = torchfit.Model(build(), "cpu")
        model.compile(loss=loss, metrics=["auc"], run_eagerly=eagerly)
        scores = None if batches else model.evaluate(x, y, verbose=0)
        results.append((scores, model.predict(batches(model, x) if batches else x, verbose=0), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    return model.plan.calls["predict" if batches else "evaluate"]["trimmed padding"]


def test_a_module_that_ignores_its_padding_gets_less_of_it(monkeypatch):
    tokens, stock = [], torchfit._fast.trimming.TrimmedForward._run_group

    def count(self, batch, group):
        tokens.append(len(group.rows) * group.length)
        return stock(self, batch, group)

    monkeypatch.setattr("torchfit._fast.trimming.TrimmedForward._run_group", count)
    assert both(Text).used
    assert 0 < sum(tokens) < ROWS * LENGTH  # in two passes


@pytest.mark.parametrize(
    "pool",
    [
        lambda self, tokens, mask: tokens.mean(1),
        lambda self, tokens, mask: tokens[:, -1],
        lambda self, tokens, mask: tokens[:, 30],
        lambda self, tokens, mask: masked_mean(self, self.conv(tokens.mT).mT, mask),
        lambda self, tokens, mask: tokens[:, 0] - tokens[:, 0].mean(0),
        lambda self, tokens, mask: tokens[:, 0] + torch.randn(len(tokens), 8),
    ],
)
def test_a_module_that_reads_its_padding_or_other_rows_gets_all_of_it(pool):
    assert both(lambda: Text(pool)) == (False, DIFFERS)


def test_padding_that_leaks_only_into_a_later_and_shorter_row_is_found(monkeypatch):
    monkeypatch.setattr("torchfit._fast.trimming._TOKENS_OF_A_CALL", 0)
    monkeypatch.setattr("torchfit._fast.trimming._LENGTH_STEP", 1)
    x = sentences(shortest=3)
    x["attention_mask"][40, 1:] = x["input_ids"][40, 1:] = 0
    assert both(lambda: Text(lambda self, tokens, mask: self.conv(tokens.mT)[..., 0]), x) == (False, DIFFERS)


def of_lengths(lengths):
    mask = (torch.arange(LENGTH) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (torch.arange(mask.numel()).view_as(mask) % 17 + 1) * mask, "attention_mask": mask}


@pytest.mark.parametrize(
    "ending",
    [
        lambda output: output.squeeze(),
        lambda output: output - output.mean(0),
    ],
)
def test_a_first_batch_of_one_group_does_not_hide_that_rows_depend_on_each_other(ending):
    class Ending(Text):
        def forward(self, input_ids, attention_mask):
            return ending(super().forward(input_ids, attention_mask))

    assert both(Ending, of_lengths([4] * 63 + [40] + [4] * 6)) == (False, DIFFERS)


@pytest.mark.parametrize("banned", [-1e9, -torch.inf])
def test_a_banned_class_does_not_hide_that_the_padding_is_read(banned):
    class Banning(Text):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask).masked_fill(torch.arange(3) == 2, banned)

    choice = both(lambda: Banning(lambda self, tokens, mask: tokens.mean(1)), batches=lambda model, x: x)
    assert choice == (False, DIFFERS)


def test_a_second_text_keeps_its_own_length():
    class Pair(Text):
        def forward(self, input_ids, attention_mask, other_ids):
            return super().forward(input_ids, attention_mask) + super().forward(other_ids, other_ids > 0)

    other = of_lengths([4] * 40 + [30] + [4] * 29)["input_ids"]
    assert both(Pair, of_lengths([8] * ROWS) | {"other_ids": other}).used


def test_an_effect_that_only_a_later_batch_has_happens_once():
    class Counting(Text):
        def forward(self, input_ids, attention_mask):
            if (input_ids == 19).any():
                unknown.append(len(input_ids))
            return super().forward(input_ids, attention_mask)

    x, unknown = of_lengths([4] * 48 + [30] * 22), []
    x["input_ids"][[40, 60], 0] = 19
    assert both(Counting, x) == (False, "it changes `unknown`")
    assert unknown == [32] * 4


def test_probabilities_are_still_read_as_such():
    class Soft(Text):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask).softmax(1)

    assert both(Soft).used


def test_an_output_for_each_token_keeps_its_length():
    assert both(lambda: Text(lambda self, tokens, mask: tokens), batches=lambda model, x: x) == (
        False,
        DIFFERS,
    )


def test_a_module_with_an_effect_runs_once_for_each_batch():
    calls = []
    assert not both(lambda: Text(lambda self, tokens, mask: calls.append(len(mask)) or tokens[:, 0])).used
    assert calls == [32, 32, 6] * 4


def test_padding_in_front_or_little_of_it_is_left():
    in_front = {name: column.flip(1) for name, column in sentences().items()}
    for x in (in_front, sentences(LENGTH - 3, LENGTH)):
        assert both(Text, x) == (False, "too little padding to gain")


def test_a_later_batch_with_a_hole_or_an_empty_row_is_run_whole():
    x = sentences()
    x["attention_mask"][48, 5], x["attention_mask"][66] = 0, 0
    assert both(Text, x).used


def test_a_change_between_two_batches_is_obeyed():
    def batches(model, x):
        yield x
        model.module.pool = lambda self, tokens, mask: tokens.mean(1)
        yield x

    assert both(Text, batches=batches) == (False, "your code has changed the module between two batches")


@pytest.mark.parametrize(
    ("name", "is_trimmed"), [("Bert", True), ("Roberta", True), ("Llama", True), ("ConvBert", False)]
)
def test_hugging_face_models(name, is_trimmed):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=20, num_labels=3, pad_token_id=0, use_cache=False, initializer_range=0.3, **sizes
    )
    build = getattr(transformers, f"{name}ForSequenceClassification")
    assert both(lambda: build(config)).used == is_trimmed
    some_unlabelled = LABELS.masked_fill(torch.arange(ROWS) % 50 > 45, -100)
    assert both(lambda: build(config), loss=None, y=some_unlabelled).used == is_trimmed


def test_a_loss_of_the_users_own_module_is_not_joined():
    class Weighing(Text):
        def forward(self, input_ids, attention_mask, labels=None):
            logits = super().forward(input_ids, attention_mask)
            if labels is None:
                return logits
            return {
                "loss": nn.functional.cross_entropy(logits, labels, torch.tensor([1.0, 9, 1])),
                "logits": logits,
            }

    assert not both(Weighing, loss=None, y=LABELS.sort().values // 2).used


def rows_of_groups(monkeypatch):
    sizes, stock = [], torchfit._fast.trimming.TrimmedForward._run_group

    def count(self, batch, group):
        sizes.append((len(group.rows), group.length))
        return stock(self, batch, group)

    monkeypatch.setattr("torchfit._fast.trimming.TrimmedForward._run_group", count)
    return sizes


def test_rows_are_sorted_across_batches_within_the_memory_of_one(monkeypatch):
    sizes, x = rows_of_groups(monkeypatch), of_lengths([4, 40] * 200)
    assert both(Text, x, y=torch.arange(400) % 3).used
    assert max(rows for rows, _ in sizes) == 184  # all short rows after the first batch
    assert max(rows * length for rows, length in sizes) <= 32 * LENGTH


def test_rows_are_not_sorted_across_batches_for_a_loss_of_the_users(monkeypatch):
    def spread(output, target):
        return output.std(0).sum() + 0 * target.sum()

    sizes, x = rows_of_groups(monkeypatch), of_lengths([4, 40] * 200)
    results = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        model = torchfit.Model(Text(), "cpu")
        model.compile(loss=spread, run_eagerly=eagerly)
        results.append(model.evaluate(x, torch.zeros(400), verbose=0))
    assert results[1] == pytest.approx(results[0], rel=1e-5)
    assert max(rows for rows, _ in sizes) == 16


def test_a_batch_that_does_not_fit_is_an_error_where_smaller_ones_would_differ():
    def centred(self, tokens, mask):
        if len(tokens) > 16:
            raise torch.OutOfMemoryError
        return tokens[:, 0] - tokens[:, 0].mean(0)

    with pytest.raises(torch.OutOfMemoryError):
        torchfit.Model(Text(centred), "cpu").predict(sentences(), verbose=0)


def test_a_wide_module_gives_the_same_through_onednn(monkeypatch):
    class Wide(Text):
        def __init__(self):
            super().__init__()
            self.out = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 3))

    monkeypatch.setattr("torchfit._fast.trimming.prefers_onednn", lambda: True)
    assert both(Wide).used
