"""`fit` against the plain loop, and what it must leave as it found it."""

import copy
import gc
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.model.kit import Echo, compiled, mlp, same_bits, snapshot, table, used

OPTIMIZERS = [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD]
LONG = 17  # epochs of six batches, which are enough for the step to be captured


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    batch_size=st.sampled_from([2, 7, 16, 64]),
    shuffle=st.booleans(),
    norm=st.booleans(),
    optimizer=st.sampled_from(OPTIMIZERS),
    eagerly=st.booleans(),
    epochs=st.just(3),
)
@example(seed=187, batch_size=2, shuffle=False, norm=True, optimizer=OPTIMIZERS[0], eagerly=False, epochs=3)
@example(seed=0, batch_size=7, shuffle=True, norm=True, optimizer=OPTIMIZERS[0], eagerly=False, epochs=LONG)
@example(seed=1, batch_size=7, shuffle=False, norm=False, optimizer=OPTIMIZERS[1], eagerly=False, epochs=LONG)
@example(seed=2, batch_size=7, shuffle=True, norm=False, optimizer=OPTIMIZERS[2], eagerly=False, epochs=LONG)
@example(seed=3, batch_size=7, shuffle=False, norm=True, optimizer=OPTIMIZERS[3], eagerly=False, epochs=LONG)
def test_fit_ends_with_the_plain_loops_weights(seed, batch_size, shuffle, norm, optimizer, eagerly, epochs):
    loader = DataLoader(TensorDataset(*table(seed=seed)), batch_size, shuffle=shuffle)
    ours, plain = (mlp(dropout=0.3, norm=norm, seed=seed) for _ in range(2))
    model = compiled(ours, optimizer(ours.parameters(), lr=0.01), nn.CrossEntropyLoss(), run_eagerly=eagerly)
    torch.manual_seed(seed)
    history = model.fit(loader, epochs=epochs, verbose=0)
    paths = {"whole batches", "coalesced metrics"}
    paths |= {"fused optimizer"} if optimizer is not torch.optim.RMSprop else set()
    paths |= {"captured step"} if epochs == LONG and model.device.type == "cpu" else set()
    assert used(model, "fit") == (set() if eagerly else paths)

    # Batch norm over two rows blows up the last bit, in which torch's fused kernels differ from its others.
    kernel = {"fused": True} if norm and batch_size == 2 and "fused optimizer" in used(model, "fit") else {}
    stepper, losses = optimizer(plain.to(model.device).parameters(), lr=0.01, **kernel), []
    torch.manual_seed(seed)
    for _ in range(epochs):
        total = 0.0
        for x, y in loader:
            stepper.zero_grad()
            loss = nn.functional.cross_entropy(plain(x.to(model.device)), y.to(model.device))
            loss.backward()
            stepper.step()
            total += loss.item() * len(y)
        losses.append(total / 40)
    assert history.history["loss"] == pytest.approx(losses, rel=1e-4)
    tolerance = 0 if eagerly else 1e-4
    torch.testing.assert_close(snapshot(ours), snapshot(plain), rtol=tolerance, atol=tolerance)


def test_validation_does_not_change_training():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x) + random.random() + np.random.rand()

    def train(validate):
        model = compiled(nn.Sequential(Noisy(), mlp(dropout=0.5)), "sparse_categorical_crossentropy")
        torchfit.set_random_seed(1)
        shared = torch.Generator().manual_seed(0)
        loaders = [DataLoader(TensorDataset(*table()), 8, shuffle=True, generator=shared) for _ in range(2)]
        model.fit(loaders[0], epochs=3, validation_data=loaders[1] if validate else None, verbose=0)
        return snapshot(model.module)

    assert same_bits(train(True), train(False))


def test_a_tensor_cached_during_evaluate_can_be_trained_through():
    class Caching(nn.Linear):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = torch.full((3,), 2.0, device=x.device)
            return super().forward(x) * self.scale

    model = compiled(Caching(4, 3), "sparse_categorical_crossentropy", learning_rate=0.1)
    before = model.evaluate(*table(), verbose=0)
    model.fit(*table(), epochs=5, verbose=0)
    assert model.evaluate(*table(), verbose=0) < before


def test_unfrozen_parameters_are_picked_up():
    module = mlp()
    model = compiled(module, "adam", "sparse_categorical_crossentropy")
    before = snapshot(module[0].requires_grad_(False))
    model.fit(*table(), verbose=0)
    assert same_bits(before, snapshot(module[0]))
    module.requires_grad_(True)
    model.fit(*table(), verbose=0)
    assert not same_bits(before, snapshot(module[0]))


def test_a_last_batch_of_one_row_joins_the_one_before_for_batch_norm():
    model = compiled(mlp(norm=True), "sparse_categorical_crossentropy")
    assert model.fit(*table(33), batch_size=32, verbose=0).params["steps"] == 1
    before = snapshot(model.module)
    with pytest.raises(ValueError, match="drop_last"):
        model.fit(DataLoader(TensorDataset(*table(33)), 32), verbose=0)
    assert same_bits(before, snapshot(model.module))


def test_a_last_image_stays_alone_since_it_has_many_pixels():
    module = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(4, 3))
    x, y = table(33)
    loader = DataLoader(TensorDataset(x.view(33, 1, 2, 2), y), 32)
    compiled(module, "sparse_categorical_crossentropy").fit(loader, verbose=0)
    assert module[0].num_batches_tracked == 2


def test_lbfgs_scores_each_row_once():
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    model = torchfit.Model(module)
    model.compile(torch.optim.LBFGS(module.parameters()), "mse", ["mae"])
    x = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    assert model.fit(x, 2 * x, verbose=0).history == {"loss": [30.0], "mae": [5.0]}
    assert module.weight.item() == pytest.approx(2, abs=1e-4)


def test_metrics_see_the_output_from_before_the_update():
    class Constant(Echo):
        def forward(self, x):
            return self.unused.expand(len(x))

    model = compiled(Constant(), "sgd", "mae", ["mae"], learning_rate=1.0)
    assert model.fit([0.0], [5.0], epochs=2, verbose=0).history == {"loss": [5, 4], "mae": [5, 4]}


def test_nothing_is_kept_per_batch():
    def live_tensors():
        gc.collect()
        return sum(type(one) is torch.Tensor for one in gc.get_objects())

    counts = []

    def batches():
        for step in range(10_000):
            if step % 2048 == 1000:
                counts.append(live_tensors())
            yield torch.ones(2, 2), torch.tensor([0, 1])

    compiled(nn.Identity(), "sparse_categorical_crossentropy", ["accuracy", "f1"]).evaluate(
        batches(), verbose=0
    )
    assert max(counts) - min(counts) < 10


def test_a_loss_that_is_not_finite_names_its_step():
    x, y = table()
    x[25] = torch.inf
    model = compiled(mlp(), "sparse_categorical_crossentropy")
    with pytest.raises(torchfit.NonFiniteError, match=r"epoch 1.*step 3"):
        model.fit(x, y, batch_size=10, shuffle=False, verbose=0)
    assert model.history.epoch == []


def test_the_users_data_survives_a_forward_that_works_in_place():
    x, y = table()
    kept = x.clone()
    model = compiled(nn.Sequential(nn.ReLU(inplace=True), mlp()), "sparse_categorical_crossentropy")
    ready = [(x[:20], y[:20]), (x[20:], y[20:])]
    for data in [(x, y), (x.numpy(), y), (ready,), (DataLoader(ready, batch_size=None),)]:
        model.fit(*data, shuffle=False, verbose=0)
        model.evaluate(*data, verbose=0)
        model.predict(data[0], verbose=0)
    model.train_on_batch(x, y)
    assert torch.equal(x, kept)


def test_a_quiet_run_leaves_no_trace(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model = compiled(mlp(norm=True), "sparse_categorical_crossentropy", ["accuracy"])
    model.fit(*table(), validation_split=0.25, verbose=0)
    weights, gradients = snapshot(model.module), [one.grad.clone() for one in model.module.parameters()]
    state = torch.get_rng_state()
    value = model.evaluate(DataLoader(TensorDataset(*table()), 8, shuffle=True), verbose=0)
    assert torch.equal(state, torch.get_rng_state())
    model.predict(table()[0], verbose=0)
    assert same_bits(weights, snapshot(model.module))
    assert all(map(torch.equal, gradients, (one.grad for one in model.module.parameters())))
    assert (list(tmp_path.iterdir()), tuple(capfd.readouterr())) == ([], ("", ""))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.evaluate(*table(), verbose=0) == pytest.approx(value)


def test_a_moving_average_passes_over_an_expanded_buffer():
    module = mlp()
    module.register_buffer("shared", torch.ones(1).expand(4))
    model = torchfit.Model(module, "cpu")
    model.compile("sparse_categorical_crossentropy", use_ema=True)
    model.fit(*table(), verbose=0)
    assert module.shared.tolist() == [1, 1, 1, 1]
