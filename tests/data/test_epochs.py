"""Data that has a protocol of its own: `set_epoch`, and Keras's Sequence."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.resume.scenarios import Crash, Cut
from torchfit._data import Cursor, open_source
from torchfit.callbacks import BackupAndRestore, LambdaCallback

X = torch.arange(12.0)[:, None]
PAIRS = TensorDataset(X, X)


class Watching(nn.Linear):
    """Notes the rows of each training batch."""

    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, x):
        if self.training:
            self.seen.append(x.flatten().int().tolist())
        return super().forward(x)


def fit(x, **options):
    model = torchfit.Model(Watching(), "cpu")
    model.compile("sgd", "mse", learning_rate=1e-3)
    model.fit(x, verbose=0, **options)
    return model


class Told:
    told = ()

    def set_epoch(self, epoch):
        self.told += (epoch,)


class ToldSampler(Told, data.SequentialSampler):
    pass


class ToldBatches(Told, data.BatchSampler):
    pass


class Forwarding(data.BatchSampler):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


class ToldRows(Told, TensorDataset):
    pass


class ToldLoader(Told, DataLoader):
    pass


class ToldStream(Told, data.IterableDataset):
    def __iter__(self):
        return zip(X, X, strict=True)


class Wrapper:
    def __init__(self, loader):
        self.inner = loader

    def __iter__(self):
        return iter(self.inner)


def sampler():
    return ToldSampler(PAIRS)


def dataset():
    return ToldRows(X, X)


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (sampler, lambda part: DataLoader(PAIRS, 4, sampler=part)),
        (sampler, lambda part: DataLoader(PAIRS, batch_sampler=data.BatchSampler(part, 4, False))),
        (sampler, lambda part: DataLoader(PAIRS, batch_sampler=Forwarding(part, 4, False))),
        (sampler, lambda part: ToldLoader(PAIRS, 4, sampler=part)),
        (sampler, lambda part: Wrapper(DataLoader(PAIRS, 4, sampler=part))),
        (lambda: ToldBatches(range(12), 4, False), lambda part: DataLoader(PAIRS, batch_sampler=part)),
        (lambda: ToldLoader(PAIRS, 4), lambda part: part),
        (dataset, lambda part: part),
        (dataset, lambda part: DataLoader(data.Subset(part, range(5)), 4, shuffle=True)),
        (dataset, lambda part: data.ConcatDataset([PAIRS, part, data.Subset(part, [0])])),
        (ToldStream, lambda part: part),
        (ToldStream, lambda part: DataLoader(data.ChainDataset([part]), 4)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 1}])
def test_each_part_is_told_each_epoch_once(make, wrap, options):
    part = make()
    fit(wrap(part), initial_epoch=2, epochs=5, **options)
    assert part.told == (2, 3, 4)


def test_validation_is_not_told():
    whole, held = dataset(), dataset()
    fit(whole, epochs=2, validation_split=0.25)
    fit(PAIRS, epochs=2, validation_data=held)
    assert (whole.told, held.told) == ((0, 1), ())


def shuffling():
    return DataLoader(PAIRS, 3, sampler=data.DistributedSampler(PAIRS, 1, 0))


def plain_order(epochs):
    loader, batches = shuffling(), []
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        batches += [x.flatten().int().tolist() for x, _ in loader]
    return batches


def test_a_distributed_sampler_gives_the_plain_loops_order():
    assert fit(shuffling(), epochs=3).module.seen == plain_order(range(3))


def test_a_callback_has_the_last_word():
    loader = shuffling()
    later = LambdaCallback(on_epoch_begin=lambda epoch, logs: loader.sampler.set_epoch(epoch + 7))
    assert fit(loader, epochs=2, callbacks=later).module.seen == plain_order([7, 8])


@pytest.mark.parametrize(("steps", "opened"), [(None, range(4)), (2, [0, 2])])
@pytest.mark.parametrize("stop", range(2, 9))
def test_a_resumed_run_keeps_the_order(tmp_path, steps, opened, stop):
    def run(cut):
        callbacks = [BackupAndRestore(tmp_path, 1), cut]
        return fit(shuffling(), epochs=4, steps_per_epoch=steps, callbacks=callbacks).module.seen

    with pytest.raises(Crash):
        run(Cut(stop, ("train",)))
    assert run(Cut()) == plain_order(opened)[stop - 1 :]


def test_a_position_without_an_epoch_goes_on_in_the_order_that_it_had():
    def cursor():
        return Cursor(open_source(shuffling(), training=True), torch.device("cpu"), carry_on=True)

    stopped, resumed = cursor(), cursor()
    batches = stopped.epoch()
    next(batches)
    state = stopped.state_dict()
    del state["epoch"], state["opening"]["epoch"]
    resumed.load_state_dict(state)
    assert [x.flatten().int().tolist() for x, _ in resumed.epoch()] == plain_order([0])[1:]


def test_a_hugging_face_stream_reshuffles():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": X.tolist(), "label": X.tolist()})
    stream, expected = table.to_iterable_dataset().shuffle(seed=0), []
    for epoch in range(3):
        stream.set_epoch(epoch)
        expected.append([int(row["x"][0]) for row in stream])
    assert expected[0] != expected[1]
    assert fit(stream, epochs=3).module.seen == expected


class Batches:
    """Three batches of four rows."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = X[4 * index : 4 * index + 4].numpy()
        return rows, rows


class Hooks:
    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


class Sized:
    batch_size = 4


def made_of(*bases):
    return type("Data", bases, {})()


@pytest.fixture
def base(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras").utils.PyDataset


IN_ORDER = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_a_py_dataset_gives_batches_and_hears_of_epochs(base):
    train, held = made_of(Batches, Hooks, base), made_of(Batches, Hooks, base)
    note = LambdaCallback(on_epoch_end=lambda *_: train.events.append("callback"))
    model = fit(train, epochs=2, shuffle=False, validation_data=held, callbacks=note)
    assert model.module.seen == IN_ORDER * 2
    assert model.history.params["steps"] == 3
    assert train.events == ["begin", "end", "callback"] * 2
    assert held.events == ["begin", "end"] * 2
    np.testing.assert_allclose(model.predict(held, verbose=0), model.module(X).detach(), rtol=1e-6)


def test_shuffling_changes_the_order_of_whole_batches(base):
    torch.manual_seed(0)
    seen = fit(made_of(Batches, base), epochs=6).module.seen
    epochs = [seen[start : start + 3] for start in range(0, 18, 3)]
    assert all(sorted(epoch) == IN_ORDER for epoch in epochs)
    assert len(set(map(str, epochs))) > 1


def test_a_step_limit_carries_on_and_ends_each_epoch(base):
    sequence = made_of(Batches, Hooks, base)
    assert fit(sequence, epochs=3, steps_per_epoch=1, shuffle=False).module.seen == IN_ORDER
    assert sequence.events == ["begin", "end"] * 3


def test_an_endless_py_dataset_needs_a_step_limit(base):
    class Endless(base):
        num_batches = None

        def __getitem__(self, index):
            return np.full((1, 1), float(index)), np.zeros(1)

    model = fit(Endless(), epochs=2, steps_per_epoch=2, validation_data=Endless(), validation_steps=1)
    assert model.module.seen == [[0], [1], [2], [3]]
    with pytest.raises(ValueError, match=r"never ends.*steps_per_epoch"):
        fit(Endless())
    with pytest.raises(ValueError, match=r"never ends.*validation_steps"):
        fit(PAIRS, validation_data=Endless())
    with pytest.raises(ValueError, match="balanced"):
        fit(Endless(), steps_per_epoch=1, class_weight="balanced")


def test_the_third_item_is_a_weight_and_a_list_holds_several_inputs(base):
    class Sum(nn.Module):
        def forward(self, first, second, third=0):
            return first + second + third

    class Weighted(base):
        num_batches = 1

        def __getitem__(self, index):
            return [np.ones(2), np.array([1.0, 2.0])], np.zeros(2), np.array([1, 3])

    model = torchfit.Model(Sum(), "cpu")
    model.module.unused = nn.Parameter(torch.ones(()))
    model.compile(loss="mae")
    assert model.evaluate(Weighted(), verbose=0) == pytest.approx((2 * 1 + 3 * 3) / 2)


@pytest.mark.parametrize("bases", [(Hooks,), (Sized,), (Hooks, Sized, data.Dataset)])
def test_a_sequence_without_its_base_class(bases):
    sequence = made_of(Batches, *bases)
    assert fit(sequence, epochs=2, shuffle=False).module.seen == IN_ORDER * 2
    assert sequence.events == ["begin", "end"] * 2 * (Hooks in bases)


@pytest.mark.parametrize("bases", [(), (Hooks, data.Dataset), (Sized, data.Dataset)])
def test_items_that_could_be_samples_or_batches_are_refused(bases):
    unclear = made_of(Batches, *bases)
    with pytest.raises(ValueError, match=r"one sample or a batch of 4.*batch_size=None"):
        fit(unclear)
    assert fit(DataLoader(unclear, batch_size=None)).module.seen == IN_ORDER
    assert unclear.events == ["begin", "end"] * (Hooks in bases)


def test_samples_with_hooks_stay_samples():
    class Samples(Hooks, Sized, Batches):
        def __getitem__(self, index):
            return X[index], 0.5

    samples = Samples()
    assert fit(samples, shuffle=False).module.seen == [[0, 1, 2]]
    assert samples.events == ["begin", "end"]


def test_resuming_says_that_the_hooks_work_is_lost(tmp_path):
    with pytest.raises(Crash):
        fit(made_of(Batches, Hooks), callbacks=[BackupAndRestore(tmp_path, 1), Cut(2, ("train",))])
    with pytest.warns(UserWarning, match="what `on_epoch_begin` has changed in Data"):
        assert len(fit(made_of(Batches, Hooks), callbacks=BackupAndRestore(tmp_path, 1)).module.seen) == 2
