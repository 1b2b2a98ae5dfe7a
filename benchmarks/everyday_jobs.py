"""The jobs that everyday.py times, written the way people write them.

Each job is a function of a `Form` that returns a `Job`. It imports its own libraries, so that a missing one
costs only that job. The data is made up, but it can be learnt, so that the final loss shows what was done.
"""

from __future__ import annotations

import pickle
import shutil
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
    loss: Callable | None = None  # of the outputs and the targets, in place of the usual one
    regulariser: Callable | None = None  # of the outputs. torchfit's user overrides `compute_loss` to add it.
    accumulation: int = 1
    clipnorm: float | None = None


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


# Five further jobs, which were written after the others had been tuned


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()

        def block(before, after):
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())

        self.down, self.bottom, self.merge = block(3, width), block(width, 2 * width), block(2 * width, width)
        self.up, self.out = nn.ConvTranspose2d(2 * width, width, 2, 2), nn.Conv2d(width, 1, 1)

    def forward(self, images):
        skipped = self.down(images)
        raised = self.up(self.bottom(F.max_pool2d(skipped, 2)))
        return self.out(self.merge(torch.cat([skipped, raised], 1))).sigmoid()


def dice_and_entropy(outputs, masks):
    overlap = 2 * (outputs * masks).sum((1, 2, 3)) / (outputs + masks).sum((1, 2, 3))
    return F.binary_cross_entropy(outputs, masks) + 1 - overlap.mean()


def segmentation(form):
    def scenes(rows):
        masks = (F.interpolate(torch.randn(rows, 1, 6, 6), side, mode="bilinear") > 0.3).float()
        return torch.randn(rows, 3, side, side).add_(masks), masks

    side, rows = form.pick(tuning=48, report=64), form.rows(tuning=640, report=400)
    module = UNet(form.pick(tuning=16, report=12))
    settings = {"epochs": 3, "batch_size": form.pick(tuning=16, report=8), "is_regression": True}
    return Job(module, scenes(held_out(rows)), scenes(rows), loss=dice_and_entropy, **settings)


class Reader(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.out = nn.Embedding(5_000, width, padding_idx=0), nn.Linear(2 * width, 2)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0].amax(1))


def text_lstm(form):
    def collate(samples):
        batch = pad(samples)
        return batch["input_ids"], batch["labels"]

    rows, longest = form.rows(tuning=3_000, report=4_000), form.pick(tuning=60, report=40)
    train, validation = (list(sentences(count, longest, 5_000)) for count in (rows, held_out(rows)))
    data = loaders(train, validation, 32, collate_fn=collate)
    return Job(Reader(form.pick(tuning=48, report=64)), **data, epochs=3, clipnorm=1.0)


def autoencoder(form):
    columns, width = form.pick(tuning=(256, 96), report=(400, 128))
    layers = nn.Linear(columns, width), nn.ReLU(), nn.Linear(width, 16), nn.Linear(16, width), nn.ReLU()
    rows = form.rows(tuning=30_000, report=25_000)
    train, validation = (clouds(count, columns)[0] for count in (rows, held_out(rows)))
    return Job(
        nn.Sequential(*layers, nn.Linear(width, columns)),
        train=(train, train),
        validation=(validation, validation),
        epochs=4,
        batch_size=form.pick(tuning=32, report=64),
        is_regression=True,
        regulariser=lambda outputs: 0.01 * outputs.diff().abs().mean(),
    )


def transfer(form):
    module = form.pick(tuning=models.mobilenet_v3_small, report=models.resnet18)(num_classes=32)
    rows, side = form.rows(tuning=480, report=320), form.pick(tuning=96, report=64)
    scoring_images(module, 10, side)
    module = nn.Sequential(FrozenBase(module), nn.Linear(32, 10))
    return Job(module, patterned_images(held_out(rows), side), patterned_images(rows, side), epochs=3)


class FrozenBase(nn.Module):
    """A pretrained network, which stays in eval mode."""

    def __init__(self, network):
        super().__init__()
        self.network = network.requires_grad_(False).eval()

    def train(self, mode=True):
        self.training = mode
        return self

    def forward(self, images):
        return self.network(images)


class LanguageModel(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.embed, self.places = nn.Embedding(100, width), nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers, self.out = nn.TransformerEncoder(layer, 2), nn.Linear(width, 100)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, ids):
        return self.out(self.layers(self.embed(ids) + self.places, self.mask, is_causal=True)).mT


def language_model(form):
    def text(rows):
        ids = torch.randint(3, (rows, length + 1)).cumsum(1).add_(torch.randint(100, (rows, 1))) % 100
        return ids[:, :-1], ids[:, 1:]

    (width, length), rows = form.pick(tuning=(48, 24), report=(64, 32)), form.rows(tuning=2_400, report=1_600)
    settings = {"epochs": 2, "batch_size": 8, "accumulation": 4, "clipnorm": 1.0}
    return Job(LanguageModel(width, length), text(held_out(rows)), text(rows), **settings)


@dataclass(frozen=True)
class Entry:
    """What the runner must know of a job before it is built."""

    build: Callable[[Form], Job]
    needs: tuple[str, ...] = ()
    trains: bool = True
    writes_files: bool = False
    is_further: bool = False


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
    "segmentation": Entry(segmentation, is_further=True),
    "text-lstm": Entry(text_lstm, is_further=True),
    "autoencoder": Entry(autoencoder, is_further=True),
    "transfer": Entry(transfer, is_further=True),
    "language-model": Entry(language_model, is_further=True),
}
