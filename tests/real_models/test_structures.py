"""Packed sequences, graphs, signed labels, and structures that fit no rule."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

import torchfit


def check(module, batches, by_hand):
    """`by_hand(module, batch)` gives logits and labels. Training and values must equal that loop's."""
    twin = copy.deepcopy(module)
    model, optimizer = torchfit.Model(module, device="cpu"), torch.optim.SGD(twin.parameters(), 0.01)
    model.compile("sgd", "sparse_categorical_crossentropy", ["accuracy"])
    model.fit(batches, validation_data=batches, verbose=0)
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(*by_hand(twin, batch)).backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    logits, labels = map(torch.cat, zip(*(by_hand(twin, batch) for batch in batches), strict=True))
    hits = (logits.argmax(1) == labels)[labels != -100]
    expected = [F.cross_entropy(logits, labels).item(), hits.double().mean().item()]
    assert model.evaluate(batches, verbose=0) == pytest.approx(expected, rel=1e-5)
    return model, logits.detach()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(2, 4), nn.Linear(4, 3)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0][-1])


class PackingReader(Reader):
    def forward(self, padded, lengths):
        return super().forward(rnn.pack_padded_sequence(padded, lengths.cpu(), True, enforce_sorted=False))


class Tagger(Reader):
    def forward(self, packed):
        states = self.lstm(packed)[0]
        return states._replace(data=self.head(states.data))


SEQUENCES = [torch.randn(n, 2, generator=torch.Generator().manual_seed(n)) for n in (3, 5, 2, 4, 1, 6, 3)]


def pack(rows):
    return rnn.pack_sequence(rows, enforce_sorted=False)


def lengths(rows):
    return torch.tensor([len(row) for row in rows])


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        (Reader, lambda rows: [pack(rows)]),
        (PackingReader, lambda rows: [rnn.pad_sequence(rows, True), lengths(rows)]),
    ],
)
def test_an_lstm_on_packed_sequences(kind, inputs):
    batches = DataLoader(SEQUENCES, 3, collate_fn=lambda rows: (*inputs(rows), lengths(rows) % 3))
    model, logits = check(kind(), batches, lambda module, batch: (module(*batch[:-1]), batch[-1]))
    np.testing.assert_allclose(model.predict(batches, verbose=0), logits, atol=1e-6)


def test_packed_outputs_and_targets_give_one_result_per_sequence():
    batches = DataLoader(
        SEQUENCES, 3, collate_fn=lambda rows: (pack(rows), pack([r.argmax(1) for r in rows]))
    )
    model, _ = check(Tagger(), batches, lambda module, batch: (module(batch[0]).data, batch[1].data))
    for result, row in zip(model.predict(batches, verbose=0), SEQUENCES, strict=True):
        np.testing.assert_allclose(result, model.module(pack([row])).data.detach(), atol=1e-6)


def test_padded_sequences_of_several_lengths_give_one_result_each():
    batches = DataLoader(SEQUENCES, 2, collate_fn=lambda rows: rnn.pad_sequence(rows, True))
    results = torchfit.Model(nn.Linear(2, 3)).predict(batches, verbose=0)
    assert [result.shape for result in results] == [(n, 3) for n in (5, 5, 4, 4, 6, 6, 3)]


@pytest.fixture
def geometric():
    return pytest.importorskip("torch_geometric")


def graphs(geometric, label):
    def ring(x):
        nodes = torch.arange(len(x))
        return geometric.data.Data(x, torch.stack([nodes, nodes.roll(1)]), y=label(x))

    return [ring(x) for x in SEQUENCES]


def test_classifying_graphs(geometric):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = geometric.nn.GCNConv(2, 3)

        def forward(self, data):
            return geometric.nn.global_mean_pool(self.conv(data.x, data.edge_index), data.batch)

    data = graphs(geometric, lambda x: torch.tensor([len(x) % 3]))
    model, logits = check(
        Net(), geometric.loader.DataLoader(data, 3), lambda net, batch: (net(batch), batch.y)
    )
    shuffled = geometric.loader.DataLoader(data, 3, shuffle=True)
    np.testing.assert_allclose(model.predict(shuffled, verbose=0), logits, atol=1e-6)


def test_classifying_nodes_with_a_stock_network_that_takes_the_parts(geometric):
    data = graphs(geometric, lambda x: x.argmax(1).where(x[:, 0] > -1, -100))
    batches, module = geometric.loader.DataLoader(data, 3), geometric.nn.GCN(2, 4, 2, 3)
    model, logits = check(module, batches, lambda net, batch: (net(batch.x, batch.edge_index), batch.y))
    np.testing.assert_allclose(model.predict(batches, verbose=0), logits, atol=1e-6)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("negative", [-1, 0])
def test_hinge_labels_work_with_classification_metrics(loss, negative):
    margins = np.array([[0.2], [-0.3], [0.4], [-2], [3]], "float32")
    labels = np.array([1, negative, negative, negative, 1])
    model = torchfit.Model(nn.Identity())
    model.compile(loss=loss, metrics=["accuracy", "precision", "mae"])
    expected = [4 / 5, 2 / 3, np.abs(margins[:, 0] - labels).mean()]
    assert model.evaluate(margins, labels, batch_size=2, verbose=0)[1:] == pytest.approx(expected)


def test_one_against_the_rest_hinge_labels_are_classes():
    margins, labels = torch.tensor([[0.1, 0.3, -1], [-3, -2, -1]]), torch.tensor([[1, -1, -1], [-1, -1, 1]])
    model = torchfit.Model(nn.Identity())
    model.compile(loss="hinge", metrics=["accuracy"])
    assert model.evaluate(margins, labels, verbose=0)[1] == 0.5


class Pair(nn.Linear):
    def forward(self, x):
        return {"mean": super().forward(x), "spread": super().forward(x).exp()}


X, Y = torch.zeros(4, 2), torch.zeros(4, 1)


@pytest.mark.parametrize(
    ("module", "loss", "batch", "structure", "method"),
    [
        (Pair(2, 1), "mse", (X, Y), "dict(mean=float32[4, 1], spread=float32[4, 1])", "compute_loss"),
        (Pair(2, 1), None, (X,), "dict(mean=float32[4, 1], spread=float32[4, 1])", "compute_loss"),
        (nn.Linear(2, 1), "mse", (X, Y, Y, Y), "tuple(float32[4, 2], float32[4, 1], ", "test_step"),
        (nn.Linear(2, 1), "mse", {"input": X, "price": Y}, "price=float32[4, 1]", "test_step"),
        (nn.Linear(2, 1), "mse", {"image": X, "label": Y}, "dict(image=float32[4, 2])", "test_step"),
        (nn.Bilinear(2, 2, 1), "mse", {"a": X, "b": X, "y": Y}, "dict(a=float32[4, 2], b=", "test_step"),
        (nn.Linear(2, 3), "ce", (X, {"kind": Y}), "dict(kind=float32[4, 1])", "compute_loss"),
    ],
)
def test_a_structure_that_fits_no_rule_is_printed_with_the_method_to_write(
    module, loss, batch, structure, method
):
    model = torchfit.Model(module)
    model.compile(loss=loss)
    with pytest.raises((TypeError, ValueError), match=rf"def {method}\(self") as caught:
        model.evaluate([batch], verbose=0)
    assert structure in str(caught.value)


def test_the_step_that_the_error_shows_works():
    class Priced(torchfit.Model):
        def test_step(self, data):
            return super().test_step((data["image"], data["price"]))

    model = Priced(nn.Linear(2, 1, bias=False))
    model.compile(loss="mse")
    assert model.evaluate([{"image": X, "price": Y + 3}], verbose=0) == 9
