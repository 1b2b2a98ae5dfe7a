"""Scripts written for one process, which each launch runs in turn. They return what is compared.

With SHARD set, every model is sharded, and each of its layers that can be is a block of its own.
"""

import contextlib
import io
import os
import pickle
import signal
import sys
import traceback
import warnings
from itertools import islice, pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import torchfit
from torchfit import Model, callbacks, metrics
from torchfit._distributed import sharded, transport

RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SHARD = bool(os.environ.get("SHARD"))
SPARSE = "sparse_categorical_crossentropy"
QUIET = {"verbose": 0}
ALIKE, OTHERS = {}, {}


def alike(function):
    """Any number of processes must give the result of one."""
    ALIKE[function.__name__] = function
    return function


def replicated(function):
    """The same, for a script that cannot also be sharded."""
    return function if SHARD else alike(function)


def other(function):
    OTHERS[function.__name__] = function
    return function


def rows(count=25):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)


def mlp(outputs=3, *middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, outputs))


def compiled(module=None, loss=SPARSE, kind=Model, **settings):
    model = kind(mlp() if module is None else module, device="cpu", shard=SHARD)
    model.compile(loss=loss, **{"optimizer": "sgd", "learning_rate": 0.2} | settings)
    return model


def trained(model, *arguments, **settings):
    """25 rows in batches of 8 end in a lone row, so all processes but one go without."""
    size = {"batch_size": 8} if len(arguments) == 2 else {}
    history = model.fit(*arguments, **{"epochs": 2, "verbose": 0} | size | settings)
    return {"history": history.history, "weights": model.get_weights()}


def error_of(function, *arguments, **settings):
    try:
        function(*arguments, **settings)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


class Rows(data.Dataset):
    def __init__(self, count=25):
        (self.x, self.y), self.read = rows(count), []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.read.append(index)
        return self.x[index], self.y[index]


@alike
def arrays():
    model = compiled(metrics=["accuracy", "f1", "auc"], optimizer="adam", learning_rate=0.01)
    return trained(model, *rows(), validation_data=rows(11)), torch.rand(2)


@alike
def unseeded_weights_and_order():
    torch.manual_seed(RANK)
    return trained(compiled(), *rows())


@alike
def loaders():
    weighted = data.WeightedRandomSampler([0, 1, 2, 3, 4] * 5, 17)
    torch.manual_seed(RANK)
    return [
        trained(compiled(), data.DataLoader(dataset, 8, **settings))
        for dataset in (Rows(), data.TensorDataset(*rows()))
        for settings in ({"shuffle": True}, {"sampler": weighted}, {"drop_last": True})
    ]


class Rotating(data.SequentialSampler):
    """Its order follows from the epoch's number."""

    def set_epoch(self, epoch):
        self.first = 3 * epoch

    def __iter__(self):
        return iter(np.roll(np.arange(len(self)), self.first).tolist())


@alike
def sampler_that_is_told_the_epoch():
    dataset = Rows()
    sampler = Rotating(dataset)
    return trained(compiled(), data.DataLoader(dataset, 8, sampler=sampler), epochs=3), sampler.first


def drop_class_0(samples):
    kept = [sample for sample in samples if sample[1] != 0]
    return data.default_collate(kept) if kept else None


@alike
def batches_that_are_none():
    x, y = rows()
    y[:4], y[4:6], y[8:10], y[10:12] = 0, 1, 2, 0  # a whole batch, and one process's part of another
    loader = data.DataLoader(data.TensorDataset(x, y), 4, collate_fn=drop_class_0)
    model = compiled()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*were None")
        return (
            trained(model, loader),
            trained(model, iter(list(loader)), epochs=1),
            model.evaluate(loader, **QUIET),
            model.predict(loader, **QUIET),
        )


class Reshuffling:
    """A Keras Sequence without its base class."""

    def __init__(self):
        self.x, self.y = (part.numpy() for part in rows())

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.x[8 * index :][:8], self.y[8 * index :][:8]

    def on_epoch_end(self):
        self.x, self.y = np.roll(self.x, 3, 0), np.roll(self.y, 3)


@alike
def keras_sequence():
    return trained(compiled(), Reshuffling(), validation_data=Reshuffling())


@alike
def loader_with_workers():
    return trained(compiled(), data.DataLoader(Rows(), 8, True, num_workers=1, persistent_workers=True))


class Stream(data.IterableDataset):
    def __iter__(self):
        x, y = rows()
        return ((x[row], y[row]) for row in np.random.permutation(25))


@alike
def ready_batches_and_streams():
    x, y = rows()
    batches = list(zip(x.split(8), y.split(8), strict=True))
    model = compiled()
    listed = [{"input": x, "labels": y, "names": ["a"] * len(x)} for x, y in batches]  # cannot be cut
    runs = [trained(model, source) for source in (batches, Stream(), listed)]
    return runs, trained(model, iter(batches), steps_per_epoch=2), model.predict(batches, **QUIET)


@alike
def padded_targets_with_accumulation_and_clipping():
    x, y = torch.randint(9, (25, 5)), torch.randint(3, (25, 5))
    y[torch.rand(25, 5) < 0.4] = -100
    y[:4] = -100
    module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3))
    settings = {"gradient_accumulation_steps": 3, "global_clipnorm": 0.1, "lr_schedule": "cosine"}
    torch_loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.1]))
    return [
        trained(compiled(module, metrics=["accuracy"], use_ema=True, **settings), x, y, shuffle=False),
        trained(compiled(loss=torch_loss, **settings), *rows()),
        trained(compiled(), *rows(), class_weight={0: 9.0}, sample_weight=torch.rand(25)),
    ]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.size = mlp(), mlp(1)

    def forward(self, x):
        return {"kind": self.kind(x), "size": self.size(x)}


def two_targets():
    x, y = rows()
    return x, {"kind": y.masked_fill(x[:, 0] > 0.3, -100), "size": x[:, :1] * 2}


TWO_LOSSES = {"kind": SPARSE, "size": nn.MSELoss(reduction="sum")}


@alike
def several_outputs():
    model = compiled(TwoHeads(), TWO_LOSSES, learning_rate=0.02, gradient_accumulation_steps=2)
    run = trained(model, *two_targets())
    fresh = compiled(model.module, TWO_LOSSES)
    x, y = two_targets()
    lone = fresh.evaluate(x[:1], {key: part[:1] * 0 for key, part in y.items()}, **QUIET)
    return run, lone, fresh.predict(x, batch_size=8, **QUIET)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = mlp(), nn.Linear(4, 3), mlp()
        self.register_buffer("constant", torch.ones(3).expand(2, 3))

    def forward(self, x):
        chosen = x[:, :1] > 1.2
        return self.common(x) + (self.rare(x) * chosen if chosen.any() else 0)


@alike
def unused_parameters():
    model = compiled(Routed(), optimizer=lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1))
    return trained(model, *rows())


@alike
def sparse_gradients():
    model = compiled(nn.Embedding(30, 3, sparse=True), optimizer=torch.optim.SparseAdam, learning_rate=0.01)
    return trained(model, torch.randint(30, (25,)), rows()[1])


@alike
def lazy_layers_and_unfreezing():
    torch.manual_seed(RANK)
    module = nn.Sequential(nn.Linear(4, 6).requires_grad_(False), nn.LazyLinear(3))
    thaw = callbacks.LambdaCallback(on_epoch_end=lambda *_: module.requires_grad_(True))
    return trained(compiled(module), *rows(), callbacks=[thaw])


@alike
def loss_scaling_that_overflows_on_one_process():
    x, y = rows()
    x[7] *= 1e4
    model = compiled(nn.Linear(4, 3), precision="mixed_float16")
    model.fit(x[:8], y[:8], shuffle=False, **QUIET)
    return model.get_weights()


@alike
def closures():
    model = compiled(mlp().double(), optimizer=lambda p: torch.optim.LBFGS(p, max_iter=2))
    return trained(model, *rows(), epochs=1)


class OwnStep(Model):
    def train_step(self, batch):
        x, y = batch
        self.optimizer.zero_grad()
        loss = self.compute_loss(x, y, output := self(x)) + 0.1 * output["size"].square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.module.parameters(), 0.5)
        self.optimizer.step()
        self.seen.update_state(x[:, 0])
        self.total.update(x[:, 0])
        self.hits.update_state(x[:, 0] > 0, x[:, 1].sigmoid())
        return {"first": x[:, 0].mean()}


class TwoOptimizers(Model):
    def train_step(self, batch):
        x, y = batch
        for module, optimizer in ((self.critic, self.critic_optimizer), (self.module, self.optimizer)):
            optimizer.zero_grad()
            loss = F.cross_entropy(module(x), y)
            loss.backward()
            optimizer.step()
        return {"loss": loss}


class SetsGradients(Model):
    def train_step(self, batch):
        loss, parameters = F.cross_entropy(self(batch[0]), batch[1]), list(self.module.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        self.optimizer.step()
        return {"loss": loss}


class CallsDefault(Model):
    def train_step(self, batch):
        return super().train_step((batch[0] * 2, batch[1]))


@alike
def custom_steps():
    own = compiled(TwoHeads(), TWO_LOSSES, OwnStep)
    own.seen, own.hits = metrics.Sum(name="seen"), metrics.Precision(name="hits")
    own.total = torchmetrics.SumMetric()
    two = compiled(kind=TwoOptimizers)
    two.critic = mlp()
    next(two.critic.parameters()).data += RANK  # as in a script without a seed
    two.critic_optimizer = torch.optim.SGD(two.critic.parameters(), 0.1)
    runs = [trained(model, *rows()) for model in (two, compiled(kind=CallsDefault))]
    return runs, two.critic.state_dict(), trained(own, *two_targets()), own.total.compute()


@alike
def step_that_sets_gradients():
    return trained(compiled(kind=SetsGradients), *rows())


def squares(module):
    return 0.1 * sum(one.square().sum() for one in module.parameters())


class PenalisedStep(Model):
    def train_step(self, batch):
        self.optimizer.zero_grad()
        (loss := self.compute_loss(*batch, self(batch[0])) + squares(self.module)).backward()
        self.optimizer.step()
        return {"loss": loss}


class PenalisedLoss(Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return super().compute_loss(x, y, y_pred, sample_weight) + squares(self.module)


@alike
def penalties_in_overrides():
    summed = compiled(loss=nn.CrossEntropyLoss(reduction="sum"), kind=PenalisedLoss, learning_rate=0.02)
    return trained(summed, *rows(), validation_data=rows(11)), trained(compiled(kind=PenalisedStep), *rows())


@alike
def penalty():
    settings = {"loss": nn.CrossEntropyLoss(reduction="sum"), "learning_rate": 0.02, "penalty": squares}
    return [
        trained(compiled(**settings, gradient_accumulation_steps=steps), *rows(), validation_data=rows(11))
        for steps in (1, 2)
    ]


@alike
def every_kind_of_clipping():
    return [
        trained(compiled(**{kind: 0.05}), *rows()) for kind in ("clipnorm", "clipvalue", "global_clipnorm")
    ]


class Contrastive(nn.Module):
    """Rows of one class belong together."""

    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, output, target):
        together = target[:, None] == target[None, :]
        return -((output @ output.T * self.temperature).log_softmax(1) * together).sum(1).mean()


class ComparingLoss(Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return (torch.cdist(y_pred, y_pred) - torch.cdist(x, x)).square().mean()


class ComparingStep(Model):
    def train_step(self, batch):
        self.optimizer.zero_grad()
        (loss := self.compute_loss(*batch, self(batch[0]))).backward()
        self.optimizer.step()
        return {"loss": loss}


@alike
def losses_that_compare_rows():
    x, y = rows()
    models = [
        compiled(loss=Contrastive(2.0), metrics=["accuracy"], task="multiclass", learning_rate=0.01),
        compiled(loss=Contrastive(2.0), kind=ComparingStep, learning_rate=0.01),
        compiled(loss=None, kind=ComparingLoss, learning_rate=0.01),
        compiled(loss=torchfit.losses.Circle(), learning_rate=1e-4),
    ]
    root = compiled(mlp(1), lambda output, target: F.mse_loss(output, target).sqrt())
    runs = [trained(model, x, y, validation_data=rows(11)) for model in models]
    return runs, trained(root, x, x[:, :1]), models[0].evaluate(x, y, batch_size=9, **QUIET)


@alike
def loss_with_weights_of_its_own():
    loss = Contrastive(nn.Parameter(torch.tensor(2.0)))
    return trained(compiled(loss=loss, learning_rate=0.01), *rows()), loss.temperature.item()


def masked_mean(output, target):
    counted = target != -100
    return (F.cross_entropy(output, target.clamp(min=0), reduction="none") * counted).sum() / counted.sum()


@alike
def own_mean_over_nothing():
    x, y = rows(24)
    y[:4] = -100
    return trained(compiled(mlp(3, nn.BatchNorm1d(6)), masked_mean), x, y, shuffle=False)


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.norm, self.reentrant = mlp(), nn.BatchNorm1d(3), reentrant

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.norm, x.sin(), use_reentrant=self.reentrant)
        return x


@alike
def batch_norm():
    images = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3, momentum=None))
    images.extend([nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)])
    models = [
        compiled(mlp(3, nn.BatchNorm1d(6)), gradient_accumulation_steps=2, learning_rate=0.05),
        compiled(images.double(), kind=CallsDefault, learning_rate=0.05),
        *(compiled(Recomputed(reentrant), learning_rate=0.01) for reentrant in (False, True)),
    ]
    return [trained(model, *rows(27), validation_data=rows(5)) for model in models]


class TimeFirst(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(4, 1)

    def forward(self, x):
        return self.head(x.cumsum(0) if self.layer is None else self.layer(x)[0])


@alike
def time_first_batches():
    batches = [(x, x[..., :1]) for x in torch.randn(3, 6, 5, 4)]
    models = [compiled(TimeFirst(layer), "mse", learning_rate=0.02) for layer in (nn.GRU(4, 4), None)]
    return [(trained(model, batches), model.predict(batches, **QUIET)) for model in models]


class OwnShare(data.IterableDataset):
    """Six rows of each dozen and more go to the first process, so the others end earlier."""

    def __iter__(self):
        x, y = rows(23)
        owners = [row % COUNT if row < 12 else 0 for row in range(23)]
        return ((x[row], y[row]) for row in range(23) if owners[row] == RANK)


@alike
def streams_that_divide_themselves():
    (x, y), model = rows(23), compiled(metrics=["accuracy", "auc"])
    size = 6 // COUNT
    edges = [0, 6, 12, *range(12 + size, 23, size), 23]
    same_batches = [(x[low:high], y[low:high]) for low, high in pairwise(edges)]
    reference = compiled(metrics=["accuracy", "auc"])
    reference.set_weights(model.get_weights())
    only_last = iter(same_batches * (RANK == COUNT - 1))
    scores = [model.evaluate(one, **QUIET) for one in (data.DataLoader(OwnShare(), size), only_last)]
    outputs = np.sort(model.predict(data.DataLoader(OwnShare(), size), **QUIET), 0)
    found = trained(model, data.DataLoader(OwnShare(), size))["weights"]
    pairs = zip(found, trained(reference, same_batches)["weights"], strict=True)
    return scores, outputs, [np.abs(one - expected).max() for one, expected in pairs]


@alike
def callback_on_the_first_process():
    calls = []

    class Judge(callbacks.Callback):
        first_process_only = True

        def on_epoch_end(self, epoch, logs):
            calls.append((self.process_rank, self.process_count))
            logs["judged"] = abs(epoch - 1)

    early = callbacks.EarlyStopping("judged", mode="min")
    run = trained(compiled(), *rows(), epochs=5, callbacks=[Judge(), early])
    return (
        run,
        calls == [(0, COUNT)] * 3 * (RANK == 0),
        (early.process_rank, early.process_count) == (RANK, COUNT),
    )


@alike
def tied_weights():
    def build():
        module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3))
        module[2].weight = module[0].weight
        return compiled(module, optimizer="adam", learning_rate=0.01, use_ema=True)

    first, second = build(), build()
    trained(first, *rows())
    first.save_weights("tied.safetensors")
    second.load_weights("tied.safetensors")
    weights = second.get_weights()
    first.save("tied.pt")
    second.load("tied.pt")
    return weights, trained(second, *rows())


@replicated
def wrapped_by_the_user():
    def build(inner, **settings):
        inner.constant = None  # DDP cannot copy an expanded buffer
        return compiled(DistributedDataParallel(inner) if COUNT > 1 else inner, **settings)

    models = [build(mlp()), build(Routed(), gradient_accumulation_steps=3), build(mlp(), kind=ComparingStep)]
    runs = [trained(model, *rows(), validation_data=rows(5)) for model in models]
    models[0].save("wrapped.pt")
    return runs, list(torch.load("wrapped.pt")["weights"])


@replicated
def sharded_by_the_user():
    module = mlp()
    if COUNT > 1:
        mesh = init_device_mesh("cpu", (COUNT,))
        fully_shard(module[0], mesh=mesh)
        fully_shard(module, mesh=mesh)
    return trained(compiled(module, optimizer="adam", learning_rate=0.01), *rows(), validation_data=rows(5))


@alike
def lone_batches():
    torch.manual_seed(RANK)
    model = compiled(loss=nn.CrossEntropyLoss(reduction="sum"), learning_rate=0.01)
    return [model.train_on_batch(*rows()) for _ in range(2)], model.test_on_batch(*rows())


class Above(metrics.Metric):
    def reset_state(self):
        self.threshold, self.count, self.values = 0.25, 0, []

    def update_state(self, y_true, y_pred):
        self.count += int((y_pred > self.threshold).sum())
        self.values += y_pred.flatten().tolist()

    def result(self):
        return self.count + self.threshold + np.median(self.values)


def wiggle(y_true, y_pred):
    """Depends on the order of the rows."""
    return y_pred.flatten().diff().abs().sum()


@alike
def every_kind_of_metric():
    x, y = rows()
    of_values = [
        "r2", "mae", wiggle, lambda y_true, y_pred: (y_true - y_pred).abs()[:, 0], Above(),
        torchmetrics.PearsonCorrCoef(), torchmetrics.SpearmanCorrCoef(), torchmetrics.MeanSquaredError(),
    ]  # fmt: skip
    of_classes = [
        torchmetrics.AUROC("multiclass", num_classes=3),
        torchmetrics.F1Score("multiclass", num_classes=3),
    ]
    regressor, classifier = compiled(mlp(1), "mse", metrics=of_values), compiled(metrics=of_classes)
    return [
        model.evaluate(x[:count], target[:count], batch_size=8, return_dict=True, **QUIET)
        for model, target, count in ((regressor, x[:, :1], 25), (classifier, y, 25), (classifier, y, 1))
    ]


@alike
def three_rows_of_which_the_first_is_wrong():
    model = compiled(nn.Identity(), metrics=["accuracy"])
    dataset = data.TensorDataset(torch.eye(3), torch.tensor([1, 1, 2]))
    padding = data.DistributedSampler(dataset, COUNT, RANK)
    sources = dataset, data.DataLoader(dataset, 1, sampler=padding)
    return [model.evaluate(source, **QUIET)[1] for source in sources]


@alike
def picked_rows():
    model = compiled(nn.Identity(), "mae")
    dataset = data.TensorDataset(torch.arange(6.0)[:, None], torch.zeros(6, 1))
    samplers = data.SubsetRandomSampler([2, 3]), data.WeightedRandomSampler([0, 0, 0, 0, 1, 0], 5)
    return [model.evaluate(data.DataLoader(dataset, 2, sampler=one), **QUIET) for one in samplers]


class ShuffledBatches:
    def __len__(self):
        return 4

    def __iter__(self):
        return (part.tolist() for part in torch.randperm(25).split(8))


@alike
def predictions():
    torch.manual_seed(RANK)
    model, x, seen = compiled(), rows(700)[0], []
    watch = callbacks.LambdaCallback(on_predict_batch_end=lambda _, logs: seen.append(logs["outputs"]))
    sources = (
        x,
        x[:1],
        data.DataLoader(Rows(), 8, True),
        data.DataLoader(Rows(), batch_sampler=ShuffledBatches()),
    )
    model.predict(x[:9], batch_size=4, callbacks=[watch], **QUIET)
    return [model.predict(one, **QUIET) for one in sources], model.predict_proba(x[:2], **QUIET), seen


@alike
def report():
    x, y = rows(41)
    made = compiled(metrics=["accuracy"]).report(
        x, y, by=(x[:, 0] > 0), groups=np.arange(41) // 2, batch_size=8
    )
    made.save("report.json")
    return made.to_dict(), Path("report.json").exists()


@alike
def stopping():
    seen = []

    class Stop(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            seen.append(logs)
            self.model.stop_training = len(seen) == 6 and RANK == COUNT - 1

    early = callbacks.EarlyStopping(patience=1, min_delta=1, restore_best_weights=True)
    stopped = trained(compiled(metrics=["accuracy"]), *rows(), epochs=5, callbacks=[Stop()])
    return stopped, seen, trained(compiled(), *rows(), epochs=5, validation_split=0.2, callbacks=[early])


@alike
def divergence():
    x, y = rows()
    x[15] = torch.nan
    model = compiled()
    error = error_of(trained, model, x, y, shuffle=False)
    ended = trained(model, x, y, shuffle=False, callbacks=[callbacks.TerminateOnNaN()])
    return error.partition(":")[0], ended


@alike
def files():
    model, x = compiled(optimizer="adam", learning_rate=0.01), rows()[0]
    best = callbacks.ModelCheckpoint("best.pt", "loss", save_best_only=True, save_freq=3)
    trained(model, *rows(), callbacks=[best, callbacks.CSVLogger("log.csv", append=True)])
    model.save_weights("weights.safetensors")
    loaded, outputs = compiled(optimizer="adam"), []
    for load, path in ((loaded.load, "best.pt"), (loaded.load_weights, "weights.safetensors")):
        load(path)
        outputs.append(loaded.predict(x, **QUIET))
    missing = error_of(loaded.load, "missing.pt").partition(":")[0]
    return outputs, np.loadtxt("log.csv", delimiter=",", skiprows=1, usecols=(0, 1)), missing


@other
def rows_read():
    dataset, model = Rows(24), compiled()
    model.fit(data.DataLoader(dataset, 6, True), **QUIET)
    model.evaluate(dataset, batch_size=6, **QUIET)
    return dataset.read


@other
def own_distributed_sampler():
    dataset = Rows(24)
    loader = data.DataLoader(dataset, 12 // COUNT, sampler=data.DistributedSampler(dataset, COUNT, RANK))
    return trained(compiled(), loader, epochs=1), dataset.read


@other
def batch_norm_and_dropout():
    masks = []
    model = compiled(mlp(3, nn.BatchNorm1d(6), dropout := nn.Dropout()))
    dropout.register_forward_hook(lambda layer, x, output: masks.append(output[:2] == 0))
    return trained(model, *rows(27))["weights"], masks[-1].tolist()


@other
def printed():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = compiled()
        board = callbacks.TensorBoard("board", update_freq=2, histogram_freq=1)
        trained(model, *rows(), verbose=2, callbacks=[callbacks.ModelCheckpoint("last.pt", verbose=1), board])
        model.evaluate(*rows())
    return output.getvalue(), len(list(Path("board/train").iterdir()))


@other
def different_data():
    torch.manual_seed(RANK)
    parts = [data.random_split(dataset, [20, 5])[0] for dataset in (Rows(), data.TensorDataset(*rows()))]
    x, y = rows()
    picks = data.SubsetRandomSampler(parts[0].indices)
    sources = *parts, data.DataLoader(parts[0]), data.DataLoader(Rows(), sampler=picks), [(x + RANK, y)]
    errors = [error_of(trained, compiled(), source) for source in sources]
    return [*errors, error_of(compiled().evaluate, x + RANK, y, **QUIET)]


@other
def failures():
    def fail(*_):
        if RANK == COUNT - 1:
            raise KeyError("broken")

    hooks = "on_train_begin", "on_train_batch_end", "on_test_begin", "on_epoch_end", "on_train_end"
    failing = [callbacks.LambdaCallback(**{hook: fail}) for hook in hooks]
    return [error_of(trained, compiled(), *rows(), validation_split=0.2, callbacks=[one]) for one in failing]


class Breaking(nn.Module):
    """Fails on the last process in its third call, forward or backward."""

    def __init__(self, where):
        super().__init__()
        self.where, self.calls = where, 0

    def fail(self, *_):
        raise KeyError("broken")

    def forward(self, x):
        self.calls += 1
        if (self.calls, RANK) == (3, COUNT - 1):
            self.fail() if self.where == "forward" else x.register_hook(self.fail)
        return x


@other
def failures_within_a_step():
    orders = [
        [Breaking(where), *[nn.BatchNorm1d(6)] * norms]
        for where in ("forward", "backward")
        for norms in (0, 1)
    ]
    orders.append([nn.BatchNorm1d(6), Breaking("backward")])
    errors = [error_of(trained, compiled(mlp(3, *layers)), *rows(24)) for layers in orders]
    return errors, trained(compiled(), *rows())


@other
def different_rates():
    def halve(*_):
        model.optimizer.learning_rate = 0.1

    model, lone = compiled(), callbacks.LambdaCallback(on_epoch_end=halve)
    lone.first_process_only = True
    return error_of(trained, model, *rows(), callbacks=[lone])


@other
def same_stream_in_other_orders():
    x, y = rows()
    order = np.random.default_rng(RANK).permutation(25)
    return error_of(compiled().evaluate, ((x[part], y[part]) for part in np.split(order, 5)), **QUIET)


@other
def pickles_and_plan():
    def pickles(steps):
        with mock.patch.object(transport, "encode", wraps=transport.encode) as encode:
            loader = data.DataLoader(
                Rows(6 * steps), 6, True, collate_fn=lambda one: data.default_collate(one)
            )
            trained(model, loader, epochs=1, callbacks=[callbacks.BackupAndRestore("counted")])
        return encode.call_count

    model = compiled(mlp(3, nn.BatchNorm1d(6)), lambda output, target: F.cross_entropy(output, target))
    return [pickles(steps) for steps in (2, 3, 9)][1:], str(model.plan)


@other
def held():
    model = compiled(nn.Sequential(nn.Linear(4, 60), nn.Linear(60, 60), nn.Linear(60, 3)), optimizer="adam")
    trained(model, *rows(), validation_data=rows(5))
    state = model.optimizer.state
    kept = [
        one for weight in model.module.parameters() for one in (weight, *state[weight].values()) if one.ndim
    ]
    model.save_weights("held.pt")
    own = sum((one.to_local() if SHARD and COUNT > 1 else one).untyped_storage().nbytes() for one in kept)
    return own, torch.load("held.pt", weights_only=True), model.get_weights()


@other
def weights_on_the_first_process():
    def predict(*_):
        outputs.append(model.predict(rows()[0], **QUIET))
        model.save_weights("alone.pt")

    model, lone, outputs = compiled(), callbacks.LambdaCallback(on_epoch_end=predict), []
    lone.first_process_only = True
    return error_of(trained, model, *rows(), callbacks=[lone]), len(outputs)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.calls = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), 0

    def forward(self, x):
        self.calls += 1
        for index, block in enumerate(self.blocks):
            x = x if (self.calls, index) == (3, RANK) else block(x)
        return x


@other
def skipped_block():
    return error_of(trained, compiled(Skipping()), *rows())


@other
def different_calls():
    model = compiled()
    return error_of(model.save, "first.pt") if RANK == 0 else error_of(model.predict, rows()[0], **QUIET)


def crash():
    raise InterruptedError


def terminate_one():
    if RANK == COUNT - 1:
        signal.raise_signal(signal.SIGTERM)


def resumable(folder, stop_at=None, stop=crash, save_freq=1):
    torchfit.set_random_seed(0)
    module = mlp(3, nn.BatchNorm1d(6), nn.Dropout())
    model = compiled(
        module, metrics=["accuracy"], optimizer="adam", gradient_accumulation_steps=2, use_ema=True
    )
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == stop_at:
            stop()

    hooks = [
        callbacks.LambdaCallback(on_train_batch_begin=count),
        callbacks.BackupAndRestore(folder, save_freq),
    ]
    source = SOURCES[folder.rstrip("0123456789")]()
    return trained(model, source, callbacks=hooks, validation_data=rows(5)) | {"steps": len(steps)}


SOURCES = {
    "gathered": lambda: data.DataLoader(data.TensorDataset(*rows(27)), 8, True),
    "loader": lambda: data.DataLoader(Rows(27), 8, True),
    "stream": lambda: data.DataLoader(Stream(), 9),
    "own": lambda: data.DataLoader(OwnShare(), 3),
}


@other
def resuming():
    pairs = []
    for name in SOURCES:
        unbroken = resumable(name)
        for stop_at in (2, 5):
            with contextlib.suppress(InterruptedError):
                resumable(f"{name}{stop_at}", stop_at)
            pairs.append((unbroken, resumable(f"{name}{stop_at}"), stop_at))
    with contextlib.suppress(InterruptedError):
        resumable("own9", 3)
    return pairs


def normalised():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6), nn.Linear(6, 3))


def elastic(folder, stop_at=None):
    """Without dropout, whose masks depend on the number of processes. It stops amid an accumulation."""
    torchfit.set_random_seed(0)
    settings = {"optimizer": "adam", "learning_rate": 0.01, "gradient_accumulation_steps": 3, "use_ema": True}
    model, steps = compiled(normalised(), metrics=["accuracy", "auc"], lr_schedule="cosine", **settings), []

    def count(*_):
        steps.append(None)
        if len(steps) == stop_at:
            crash()

    hooks = [callbacks.LambdaCallback(on_train_batch_begin=count), callbacks.BackupAndRestore(folder, 1)]
    return trained(model, *rows(37), epochs=3, callbacks=hooks), len(steps)


@other
def resized():
    """Continues what the launch before has left, and leaves the same to the next."""
    with contextlib.suppress(InterruptedError):
        elastic("left", 8)
    return elastic("handed") if os.path.exists("handed") else None, elastic("unbroken")


@other
def terminated():
    try:
        resumable("loader7", 3, terminate_one, save_freq=False)
    except SystemExit as ending:
        return ending.code, resumable("loader7"), resumable("loader")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = mlp(), torchmetrics.SumMetric()

    def forward(self, x):
        return self.layers(x)


class CountingSteps(Model):
    def train_step(self, batch):
        self.module.seen.update(len(batch[0]))
        return super().train_step(batch)

    def test_step(self, batch):
        self.module.seen.update(len(batch[0]))
        return super().test_step(batch)


@other
def rows_counted_by_the_module():
    model = compiled(Counting(), kind=CountingSteps)
    trained(model, *rows(), validation_data=rows(9), epochs=1)
    return model.module.seen.compute().item()


class GradientPenalty(Model):
    def train_step(self, batch):
        x = batch[0].requires_grad_()
        [slope] = torch.autograd.grad(self.critic(x).square().sum(), x, create_graph=True)
        loss = slope.square().mean() + F.cross_entropy(self(x), batch[1])
        for optimizer in (self.optimizer, self.critic_optimizer):
            optimizer.zero_grad()
        loss.backward()
        for optimizer in (self.optimizer, self.critic_optimizer):
            optimizer.step()
        return {"loss": loss}


@alike
def gradient_penalty_through_batch_norm():
    model = compiled(mlp(3, nn.BatchNorm1d(6)).double(), kind=GradientPenalty)
    model.critic = mlp(1, nn.BatchNorm1d(6)).double()
    model.critic_optimizer = torch.optim.SGD(model.critic.parameters(), 0.01)
    return trained(model, *rows(27)), list(model.critic.state_dict().values())


class Positioned(data.DataLoader):
    """Keeps its own position, as torchdata's loader does. Over a stream, its `len` raises."""

    done = 0

    def __iter__(self):
        for batch in islice(super().__iter__(), self.done, None):
            self.done += 1
            yield batch
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@alike
def loader_with_a_position_and_no_length():
    return trained(compiled(), Positioned(Stream(), 8), callbacks=[callbacks.BackupAndRestore("placed", 1)])


@alike
def same_model_after_an_error():
    def after(where, call):
        model = compiled(nn.Sequential(*mlp(6), broken := Breaking(where), nn.Linear(6, 3), nn.PReLU()))
        weights, broken.calls = model.get_weights(), 1
        error = error_of(call, model, *rows(), batch_size=8, **QUIET)
        model.set_weights(weights)
        return "broken" in error, trained(model, *rows(), shuffle=False)

    return after("forward", Model.evaluate), after("forward", Model.fit), after("backward", Model.fit)


@other
def failures_in_lone_batches():
    def error(call, *arguments):
        model = compiled(mlp(3, broken := Breaking("forward")))
        broken.calls = 2
        return error_of(call, model, *arguments)

    x, y = rows()
    return error(Model.test_on_batch, x, y), error(Model.predict_on_batch, x), error(Model.summary, x)


@alike
def outputs_of_blocks_that_are_written_to():
    layers = [layer for _ in range(3) for layer in (nn.Linear(2, 2), nn.LeakyReLU(inplace=True))]
    module = nn.Sequential(nn.Unflatten(1, (2, 2)), *layers, nn.Flatten())
    return trained(compiled(module), *rows())


@alike
def lightning_steps_that_call_layers():
    from lightning import LightningModule

    class Steps(LightningModule):
        def __init__(self, calls_self):
            super().__init__()
            self.body, self.head, self.calls_self = Routed(), nn.Linear(3, 3), calls_self

        def forward(self, x):
            return self.body(x)

        def training_step(self, batch):
            return F.cross_entropy(self.head((self if self.calls_self else self.body)(batch[0])), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

    models = [compiled(Steps(calls_self), None) for calls_self in (False, True)]
    return [trained(model, *rows(), validation_data=rows(9)) for model in models]


def with_sharded_critic(shard):
    model = TwoOptimizers(mlp(), device="cpu", shard=shard)
    model.compile("sgd", SPARSE, learning_rate=0.2)
    model.critic = mlp()
    if COUNT > 1:
        fully_shard(model.critic, mesh=init_device_mesh("cpu", (COUNT,)))
    model.critic_optimizer = torch.optim.Adam(model.critic.parameters(), 0.01)
    return model


@alike
def second_network_sharded_by_the_user():
    first, second = with_sharded_critic(True), with_sharded_critic(True)
    trained(first, *rows())
    first.save("critic.pt")
    second.load("critic.pt")
    trained(second, *rows())
    return second.critic(rows()[0]).detach()


@other
def only_the_second_network_sharded():
    return error_of(trained, with_sharded_critic(False), *rows())


class CallsLayer(Model):
    def test_step(self, batch):
        return {"loss": self.module.rare(batch[0]).mean()}


@other
def layer_called_alone():
    return error_of(compiled(Routed(), kind=CallsLayer).evaluate, *rows(), **QUIET)


@alike
def optimizer_that_writes_by_a_mask():
    return trained(compiled(mlp().double(), optimizer=torch.optim.Rprop, learning_rate=0.01), *rows())


@alike
def summary():
    tables = []
    compiled().summary(rows()[0], print_fn=tables.append)
    return tables


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    found, sharded._LEAST_WEIGHTS = {}, 1
    for name in sys.argv[1:] or ALIKE | OTHERS:
        torchfit.set_random_seed(0)
        try:
            found[name] = (ALIKE | OTHERS)[name]()
        except Exception:
            found[name] = RuntimeError(traceback.format_exc())
    Path(f"results-{RANK}.pickle").write_bytes(pickle.dumps(found))
