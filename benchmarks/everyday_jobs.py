"""The jobs that everyday.py times, written the way people write them, and the contenders that do them.

Each job is a function of a `Form` that returns a `Job`. It imports its own libraries, so that a missing one
costs only that job. The data is made up, but it can be learnt, so that the final loss shows what was done.
"""

from __future__ import annotations

import pickle
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models, transforms
from torchvision.transforms import v2


@dataclass(frozen=True)
class Form:
    """A job's two forms differ in sizes and layers, so that tuning on one cannot flatter the other."""

    name: str
    scale: float
    cache: Path

    def pick(self, *, tuning, report):
        return tuning if self.name == "tuning" else report

    def rows(self, *, tuning, report):
        return max(10, round(self.pick(tuning=tuning, report=report) * self.scale))

    def folder(self, kind, rows, write):
        """The folder that `write(folder, rows)` fills, unless an earlier run has done so."""
        folder = self.cache / f"{kind}-{self.name}-{rows}"
        if not folder.exists():
            # It gets its name last, so that an interrupted run leaves nothing that looks complete.
            unfinished = folder.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            write(unfinished, rows)
            unfinished.rename(folder)
        return folder


@dataclass(frozen=True)
class Job:
    """Data is a DataLoader, or a pair of inputs and targets. The inputs are a tensor or a dict of tensors."""

    module: nn.Module
    validation: DataLoader | tuple
    train: DataLoader | tuple | None = None  # without it, the job is one `evaluate`
    epochs: int = 0
    batch_size: int = 32  # for tensors, since a DataLoader has its own
    learning_rate: float = 1e-3
    is_regression: bool = False
    has_own_loss: bool = False
    logs_each_batch: bool = False


def loaders(train, validation, batch_size, **options):
    return {
        "train": DataLoader(train, batch_size, shuffle=True, **options),
        "validation": DataLoader(validation, batch_size, **options),
    }


def held_out(rows):
    """How many rows validate a job that trains on `rows`."""
    return max(10, rows // 5)


# Images


def pictures(rows, width, height, seed):
    """Smooth pictures with some grain, like photographs. Each of ten classes has a faint tint of its own."""
    tints = np.random.default_rng(0).uniform(-20, 20, (10, 3))
    random = np.random.default_rng(seed)
    for row in range(rows):
        coarse = (random.uniform(40, 215, (6, 6, 3)) + tints[row % 10]).astype(np.uint8)
        smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))
        yield smooth + random.integers(16, size=smooth.shape, dtype=np.uint8), row % 10


def write_cifar(folder, rows):
    folder /= datasets.CIFAR10.base_folder
    folder.mkdir()
    counts = {name: rows // 5 for name, _ in datasets.CIFAR10.train_list} | {"test_batch": held_out(rows)}
    for seed, (name, count) in enumerate(counts.items(), 1):
        images, labels = zip(*pictures(count, 32, 32, seed), strict=True)
        batch = {"data": np.stack(images).transpose(0, 3, 1, 2).reshape(count, -1), "labels": list(labels)}
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("0123456789")}))


def write_jpegs(folder, rows, size):
    for seed, (part, count) in enumerate({"train": rows, "validation": held_out(rows)}.items(), 1):
        for row, (image, label) in enumerate(pictures(count, *size, seed)):
            path = folder / part / str(label) / f"{row}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path, quality=90)


def small_cnn(*widths, stride=1, has_batch_norm=False):
    layers, channels = [], 3
    for width in widths:
        layers.append(nn.Conv2d(channels, width, 3, stride if channels == 3 else 1, padding=1))
        layers += [nn.BatchNorm2d(width)] if has_batch_norm else []
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
        channels = width
    return layers


def augmented(form):
    folder = form.folder("cifar", form.rows(tuning=5_000, report=6_000), write_cifar)
    statistics = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)
    if form.name == "tuning":
        augment = [v2.RandomHorizontalFlip(), v2.RandomCrop(32, padding=2)]
        finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*statistics)]
        compose = v2.Compose
        module = nn.Sequential(*small_cnn(8, 16, 32, has_batch_norm=True), nn.Flatten(), nn.Linear(512, 10))
    else:
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        finish = [transforms.ToTensor(), transforms.Normalize(*statistics)]
        compose = transforms.Compose
        module = nn.Sequential(*small_cnn(8, 16), nn.Flatten(), nn.Linear(1024, 10))
    # The class must be torchvision's own, and that one knows the checksums of the real files.
    with mock.patch("torchvision.datasets.cifar.check_integrity", return_value=True):
        train = datasets.CIFAR10(folder, train=True, transform=compose(augment + finish))
        validation = datasets.CIFAR10(folder, train=False, transform=compose(finish))
    batch_size = form.pick(tuning=128, report=64)
    return Job(module, **loaders(train, validation, batch_size), epochs=form.pick(tuning=2, report=3))


def image_folder(form):
    write = partial(write_jpegs, size=form.pick(tuning=(256, 256), report=(320, 240)))
    folder = form.folder("jpegs", form.rows(tuning=800, report=600), write)
    side = form.pick(tuning=48, report=64)
    steps = [transforms.Resize(side + 8), transforms.CenterCrop(side), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.25] * 3)])
    if form.name == "tuning":
        body = small_cnn(12, 24, stride=2, has_batch_norm=True)
        module = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10))
    else:
        module = nn.Sequential(*small_cnn(16, 32, 32, stride=2), nn.Flatten(), nn.Linear(512, 10))
    train, validation = (datasets.ImageFolder(folder / part, transform) for part in ("train", "validation"))
    batch_size = form.pick(tuning=16, report=32)
    return Job(module, **loaders(train, validation, batch_size), epochs=form.pick(tuning=4, report=5))


def patterned_images(rows, side):
    """Noise over a faint pattern for each of ten classes. It is added in place, which keeps the peak low."""
    images, labels = torch.randn(rows, 3, side, side), torch.arange(rows) % 10
    for label, pattern in enumerate(
        torch.randn(10, 3, side, side, generator=torch.Generator().manual_seed(0))
    ):
        images[label::10] += 0.1 * pattern
    return images, labels


def vit(form):
    from timm.models.vision_transformer import VisionTransformer

    side, layers = form.pick(
        tuning=(24, {"patch_size": 4, "embed_dim": 48, "depth": 2, "num_heads": 3, "global_pool": "avg"}),
        report=(32, {"patch_size": 8, "embed_dim": 64, "depth": 4, "num_heads": 4}),
    )
    rows = form.rows(tuning=3_000, report=2_000)
    return Job(
        VisionTransformer(img_size=side, num_classes=10, **layers),
        train=patterned_images(rows, side),
        validation=patterned_images(held_out(rows), side),
        epochs=3,
        batch_size=form.pick(tuning=64, report=32),
        learning_rate=3e-4,
    )


def scoring_images(module, rows, side):
    # Pretrained weights cannot be assumed to be at hand. With BatchNorm's initial statistics the outputs
    # would vanish or explode, and the loss would say nothing, so they are taken from a few images.
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    images, labels = patterned_images(rows, side)
    with torch.no_grad():
        module(images[:4])
    return Job(module, (images, labels))


def mobilenet(form):
    module = models.mobilenet_v2(**form.pick(tuning={"width_mult": 0.75, "num_classes": 100}, report={}))
    return scoring_images(module, form.rows(tuning=256, report=384), form.pick(tuning=192, report=160))


def resnet(form):
    module = form.pick(tuning=models.resnet18, report=models.resnet34)()
    return scoring_images(module, form.rows(tuning=448, report=384), form.pick(tuning=128, report=160))


# Tables and series


def clouds(rows, columns):
    """Four overlapping clouds of points."""
    centres = torch.randn(4, columns, generator=torch.Generator().manual_seed(0)) * 0.25
    labels = torch.randint(4, (rows,))
    return torch.randn(rows, columns).add_(centres[labels]), labels


def mlp(columns, *widths, after):
    layers = []
    for width in widths:
        layers += [nn.Linear(columns, width), *after(width)]
        columns = width
    return nn.Sequential(*layers, nn.Linear(columns, 4))


class FrameRows(Dataset):
    def __init__(self, frame):
        self.features, self.labels = frame.drop(columns="label"), frame["label"]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        features = torch.tensor(self.features.iloc[index].to_numpy(), dtype=torch.float32)
        return features, torch.tensor(self.labels.iloc[index])


def data_frame(form):
    import pandas as pd

    def dataset(rows):
        features, labels = clouds(rows, columns)
        return FrameRows(pd.DataFrame(features.double().numpy()).add_prefix("x").assign(label=labels.numpy()))

    columns, rows = form.pick(tuning=40, report=20), form.rows(tuning=30_000, report=16_000)
    if form.name == "tuning":
        module = mlp(columns, 96, 96, 48, after=lambda width: [nn.BatchNorm1d(width), nn.ReLU()])
    else:
        module = mlp(columns, 128, 64, after=lambda width: [nn.ReLU(), nn.Dropout(0.1)])
    data = loaders(dataset(rows), dataset(held_out(rows)), form.pick(tuning=64, report=32))
    return Job(module, **data, epochs=form.pick(tuning=2, report=3))


def callback(form):
    columns, rows = form.pick(tuning=30, report=50), form.rows(tuning=70_000, report=60_000)
    if form.name == "tuning":
        module = mlp(columns, 64, 64, 32, after=lambda width: [nn.GELU(), nn.Dropout(0.1)])
    else:
        module = mlp(columns, 128, 64, after=lambda width: [nn.ReLU()])
    return Job(
        module,
        train=clouds(rows, columns),
        validation=clouds(held_out(rows), columns),
        epochs=form.pick(tuning=4, report=3),
        batch_size=form.pick(tuning=64, report=32),
        logs_each_batch=True,
    )


class Windows(Dataset):
    """Each stretch of a series, with the first channel's next value."""

    def __init__(self, series, length):
        self.series, self.length = series, length

    def __len__(self):
        return len(self.series) - self.length

    def __getitem__(self, start):
        end = start + self.length
        return torch.from_numpy(self.series[start:end]), torch.from_numpy(self.series[end, :1])


class Forecaster(nn.Module):
    def __init__(self, channels, width, layers):
        super().__init__()
        self.gru, self.head = nn.GRU(channels, width, layers, batch_first=True), nn.Linear(width, 1)

    def forward(self, windows):
        return self.head(self.gru(windows)[0][:, -1])


def gru(form):
    def dataset(rows):
        waves = torch.sin(torch.arange(rows + length)[:, None] / torch.linspace(3, 11, channels))
        return Windows((waves + 0.3 * torch.randn_like(waves)).numpy(), length)

    channels, length, width, layers = form.pick(tuning=(3, 16, 48, 2), report=(6, 24, 32, 1))
    rows = form.rows(tuning=10_000, report=8_000)
    data = loaders(dataset(rows), dataset(held_out(rows)), form.pick(tuning=64, report=32))
    epochs = form.pick(tuning=2, report=3)
    return Job(Forecaster(channels, width, layers), **data, epochs=epochs, is_regression=True)


class Factors(nn.Module):
    def __init__(self, users, items, width):
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        nn.init.normal_(self.users.weight, std=0.1)
        nn.init.normal_(self.items.weight, std=0.1)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1, keepdim=True)


class BiasedFactors(Factors):
    def __init__(self, users, items, width):
        super().__init__(users, items, width)
        self.user_bias, self.item_bias = nn.Embedding(users, 1), nn.Embedding(items, 1)

    def forward(self, pairs):
        return super().forward(pairs) + self.user_bias(pairs[:, 0]) + self.item_bias(pairs[:, 1])


def factorisation(form):
    def ratings(rows):
        user, item = torch.randint(users, (rows,)), torch.randint(items, (rows,))
        scores = (tastes[user] * traits[item]).sum(1, keepdim=True) + 0.5 * torch.randn(rows, 1)
        return torch.stack([user, item], 1), scores

    users, items, width = form.pick(tuning=(2_000, 1_000, 16), report=(1_000, 1_700, 32))
    tastes, traits = torch.rand(users, 4), torch.rand(items, 4)
    rows = form.rows(tuning=200_000, report=140_000)
    return Job(
        form.pick(tuning=BiasedFactors, report=Factors)(users, items, width),
        train=ratings(rows),
        validation=ratings(held_out(rows)),
        epochs=form.pick(tuning=4, report=3),
        batch_size=form.pick(tuning=128, report=64),
        learning_rate=5e-3,
        is_regression=True,
    )


# Text


def sentences(rows, longest, vocabulary):
    """Token ids and a label, which the second token mostly tells. The mean length is 35% of `longest`."""
    # Most sentences are short and a few are long, as in real text.
    lengths = (longest * torch.empty(rows).log_normal_(-1.18, 0.55)).round().clamp(4, longest).long()
    lengths[0] = longest
    for length in lengths.tolist():
        label, words = int(torch.randint(2, ())), torch.randint(10, vocabulary, (length - 2,)).tolist()
        hint = label if torch.rand(()) < 0.8 else 1 - label
        yield {"input_ids": [1, 2 + hint, *words], "label": label}


def pad(samples):
    """A collator that pads each batch to its longest sentence."""
    ids = nn.utils.rnn.pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], True)
    labels = torch.tensor([sample["label"] for sample in samples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def bert(form):
    from transformers import BertConfig, BertForSequenceClassification

    width, layers, heads, longest = form.pick(tuning=(48, 3, 3, 32), report=(64, 2, 2, 48))
    config = BertConfig(
        vocab_size=2_000,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * width,
    )
    rows = form.rows(tuning=1_200, report=1_600)
    train, validation = (list(sentences(count, longest, 2_000)) for count in (rows, held_out(rows)))
    data = loaders(train, validation, form.pick(tuning=16, report=32), collate_fn=pad)
    return Job(BertForSequenceClassification(config), **data, epochs=3, learning_rate=1e-3, has_own_loss=True)


def distilbert(form):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    layers = form.pick(tuning={"n_layers": 4, "dim": 512, "n_heads": 8, "hidden_dim": 2048}, report={})
    config = DistilBertConfig(**layers)
    rows, longest = form.rows(tuning=192, report=128), form.pick(tuning=96, report=64)
    # All rows are padded to the longest, as one call of a tokenizer with `padding=True` leaves them.
    inputs = pad(list(sentences(rows, longest, config.vocab_size)))
    labels = inputs.pop("labels")
    module = DistilBertForSequenceClassification(config)
    return Job(module, (inputs, labels), batch_size=form.pick(tuning=32, report=16), has_own_loss=True)


@dataclass(frozen=True)
class Entry:
    """What the runner must know of a job before it is built."""

    build: Callable[[Form], Job]
    needs: tuple[str, ...] = ()
    trains: bool = True
    writes_files: bool = False


JOBS = {
    "augmented": Entry(augmented, writes_files=True),
    "image-folder": Entry(image_folder, writes_files=True),
    "data-frame": Entry(data_frame, ("pandas",)),
    "callback": Entry(callback),
    "gru": Entry(gru),
    "factorisation": Entry(factorisation),
    "vit": Entry(vit, ("timm",)),
    "bert": Entry(bert, ("transformers",)),
    "distilbert": Entry(distilbert, ("transformers",), trains=False),
    "mobilenet": Entry(mobilenet, trains=False),
    "resnet": Entry(resnet, trains=False),
}


# Contenders


class Contender:
    """It imports its library as it is built, off the clock. `fit` and `evaluate` give the validation loss."""

    needs: tuple[str, ...] = ()
    trains = True
    draws_the_same_dropout = True

    def __init__(self, job):
        self.job, self.batch_losses = job, []

    def adam(self):
        return torch.optim.Adam(self.job.module.parameters(), lr=self.job.learning_rate)

    def notes(self):
        return {}


class PlainLoop(Contender):
    """The loop that one writes by hand, with a running loss and an accuracy or a mean absolute error."""

    def __init__(self, job):
        super().__init__(job)
        self.forward = job.module

    def fit(self):
        optimizer = self.adam()
        for _ in range(self.job.epochs):
            self.job.module.train()
            self.run(self.job.train, optimizer)
            # A DataLoader draws a seed even if it does not shuffle. torchfit's validation does not, so the
            # two would otherwise train on different batches from the second epoch on.
            with torch.random.fork_rng(devices=[]):
                loss = self.evaluate()
        return loss

    def evaluate(self):
        self.job.module.eval()
        with torch.no_grad():
            return self.run(self.job.validation)[0]

    def run(self, data, optimizer=None):
        total, score, rows = 0.0, 0.0, 0
        for inputs, targets in self.batches(data, shuffle=optimizer is not None):
            outputs, loss = self.outputs_and_loss(inputs, targets)
            if optimizer is not None:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            total += loss.item() * len(targets)
            if self.job.is_regression:
                score += (outputs.detach() - targets).abs().sum().item()
            else:
                score += (outputs.argmax(1) == targets).sum().item()
            rows += len(targets)
            if self.job.logs_each_batch and optimizer is not None:
                self.batch_losses.append(total / rows)
        return total / rows, score / rows

    def batches(self, data, shuffle):
        if isinstance(data, DataLoader):
            for batch in data:
                yield (batch, batch.pop("labels")) if isinstance(batch, dict) else batch
            return
        inputs, targets = data
        size = self.job.batch_size
        if shuffle:
            # This is how a DataLoader's sampler shuffles, and so how torchfit does.
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
            parts = torch.randperm(len(targets), generator=generator).split(size)
        else:
            parts = (slice(start, start + size) for start in range(0, len(targets), size))
        for rows in parts:
            if isinstance(inputs, dict):
                yield {name: column[rows] for name, column in inputs.items()}, targets[rows]
            else:
                yield inputs[rows], targets[rows]

    def outputs_and_loss(self, inputs, targets):
        if self.job.has_own_loss:
            result = self.forward(**inputs, labels=targets)
            return result.logits, result.loss
        outputs = self.forward(inputs)
        return outputs, (F.mse_loss if self.job.is_regression else F.cross_entropy)(outputs, targets)


class Compiled(PlainLoop):
    """The plain loop under `torch.compile`, which compiles on the clock, as each kind of call first comes."""

    draws_the_same_dropout = False

    def __init__(self, job):
        super().__init__(job)
        self.forward = torch.compile(job.module)


class OnnxRuntime(PlainLoop):
    """The plain loop around a session. Exporting the module and opening the session are its set-up."""

    needs = ("onnxruntime", "onnx", "onnxscript")
    trains = False

    def __init__(self, job):
        import onnxruntime
        import onnxscript  # noqa: F401  (The exporter would import it on the clock.)

        super().__init__(job)
        self.runtime = onnxruntime

    def evaluate(self):
        start = time.perf_counter()
        inputs, _ = next(self.batches(self.job.validation, shuffle=False))
        args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
        # The exporter's default keeps the example's number of rows, which a last, shorter batch lacks.
        shapes = [{0: torch.export.Dim.DYNAMIC}] * (len(args) + len(kwargs))
        program = torch.onnx.export(
            self.job.module.eval(), args, kwargs=kwargs, dynamic_shapes=shapes, dynamo=True, verbose=False
        )
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = self.runtime.InferenceSession(
            program.model_proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self.input_names = [entry.name for entry in self.session.get_inputs()]
        self.set_up = time.perf_counter() - start
        return super().evaluate()

    def outputs_and_loss(self, inputs, targets):
        inputs = inputs if isinstance(inputs, dict) else {self.input_names[0]: inputs}
        feed = {name: inputs[name].numpy() for name in self.input_names}
        logits = torch.from_numpy(self.session.run(None, feed)[0])
        return logits, F.cross_entropy(logits, targets)

    def notes(self):
        return {"set-up": self.set_up}


class Torchfit(Contender):
    def __init__(self, job):
        import torchfit  # here, so that the plain loop's process never loads it

        super().__init__(job)
        self.torchfit = torchfit

    def compile(self, **options):
        loss, metric = (
            ("mse", "mae") if self.job.is_regression else ("sparse_categorical_crossentropy", "accuracy")
        )
        self.model = self.torchfit.Model(self.job.module, "cpu")
        self.model.compile(loss=None if self.job.has_own_loss else loss, metrics=[metric], **options)

    def callbacks(self):
        losses = self.batch_losses

        class LossLogger(self.torchfit.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                losses.append(logs["loss"])

        return [LossLogger()] if self.job.logs_each_batch else []

    def arguments(self, data):
        if isinstance(data, DataLoader):
            return {"x": data}
        return {"x": data[0], "y": data[1], "batch_size": self.job.batch_size}

    def fit(self):
        self.compile(optimizer=self.adam())
        history = self.model.fit(
            **self.arguments(self.job.train),
            validation_data=self.job.validation,
            epochs=self.job.epochs,
            callbacks=self.callbacks(),
            verbose=0,
        )
        return history.history["val_loss"][-1]

    def evaluate(self):
        self.compile()
        return self.model.evaluate(**self.arguments(self.job.validation), verbose=0)[0]

    def notes(self):
        return {"plan": str(self.model.plan)}


CONTENDERS = {"plain": PlainLoop, "torchfit": Torchfit, "compiled": Compiled, "onnx": OnnxRuntime}
