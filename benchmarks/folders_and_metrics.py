"""Image folders, metrics by name and `split`, each beside the plain code that does the same.

Each job runs at a usual size and at ten times that. A ratio above 1 means that torchfit is faster.

    python benchmarks/folders_and_metrics.py [--only folder ssim] [--repeats 5] [--scales 1 10]
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torchmetrics
from PIL import Image
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

import torchfit

BATCH, SIDE, CLASSES = 32, 64, 10


def write_photos(root, count):
    random = np.random.default_rng(0)
    for number in range(count):
        path = root / f"class {number % CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize((320, 240)).save(path)


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(SIDE**2 // 2, CLASSES))


def folder(epochs, scale, scratch):
    """From the directory to a trained and validated network."""
    write_photos(scratch, int(500 * scale))

    def ours():
        train, held = torchfit.data.images_from_directory(scratch, SIDE, validation_split=0.2, augment=True)
        model = torchfit.Model(network(), "cpu")
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(train, validation_data=held, batch_size=BATCH, epochs=epochs, verbose=0)

    def plain():
        resize, last = transforms.Resize((SIDE, SIDE)), transforms.ToTensor()
        shift = transforms.RandomCrop(SIDE, SIDE // 8, padding_mode="reflect")
        pipelines = [resize, shift, transforms.RandomHorizontalFlip(), last], [resize, last]
        train, held = (datasets.ImageFolder(scratch, transforms.Compose(steps)) for steps in pipelines)
        rows = train_test_split(range(len(train)), test_size=0.2, stratify=train.targets, random_state=0)
        module = network()
        optimizer = torch.optim.Adam(module.parameters())
        for _ in range(epochs):
            for x, y in DataLoader(Subset(train, rows[0]), BATCH, shuffle=True):
                optimizer.zero_grad()
                F.cross_entropy(module(x), y).backward()
                optimizer.step()
            with torch.no_grad():
                sum(F.cross_entropy(module(x), y).item() for x, y in DataLoader(Subset(held, rows[1]), BATCH))

    return ours, plain


def scoring(name, metric, module, loss, x, y):
    """The loss and one metric over all rows. Both sides return the metric."""
    model = torchfit.Model(module, "cpu")
    model.compile(loss=loss, metrics=[name])

    @torch.no_grad()
    def plain():
        total = 0.0
        metric.reset()
        for inputs, targets in zip(x.split(BATCH), y.split(BATCH), strict=True):
            output = module(inputs)
            flat = (
                (output.flatten(0, -2), targets.flatten()) if loss is F.cross_entropy else (output, targets)
            )
            total += loss(*flat).item() * len(inputs)
            metric.update(output, targets)
        return metric.compute().item()

    return lambda: model.evaluate(x, y, batch_size=BATCH, verbose=0)[1], plain


def classes(name, kind, scale, _):
    x = torch.randn(int(10_000 * scale), 32)
    metric, module = kind("multiclass", num_classes=CLASSES), nn.Linear(32, CLASSES)
    return scoring(name, metric, module, F.cross_entropy, x, x[:, :CLASSES].argmax(1))


def images(name, kind, scale, _):
    x, module = torch.rand(int(500 * scale), 3, 32, 32), nn.Conv2d(3, 3, 3, padding=1)
    return scoring(name, kind(data_range=1.0), module, F.mse_loss, x, x)


def perplexity(scale, _):
    x, y = torch.randint(1000, (2, int(1000 * scale), 32))
    module = nn.Sequential(nn.Embedding(1000, 32), nn.Linear(32, 1000))
    return scoring("perplexity", torchmetrics.text.Perplexity(), module, F.cross_entropy, x, y)


def table(by_time, scale, _):
    """Both sides end with two frames."""
    random, rows = np.random.default_rng(0), int(100_000 * scale)
    frame = pd.DataFrame(random.normal(size=(rows, 8))).add_prefix("x").mask(random.random((rows, 8)) < 0.1)
    frame["city"] = random.choice(["Lyon", "Zürich", "São Paulo"], rows)
    frame["label"] = random.integers(CLASSES, size=rows)
    frame["time"] = pd.to_datetime(random.permutation(rows), unit="m")

    def ours():
        parts = torchfit.split(frame, fractions=(0.8, 0.2), time="time" if by_time else None)
        return [len(part.x) for part in parts]

    def plain():
        if by_time:
            parts = np.split(frame["time"].to_numpy().argsort(kind="stable"), [int(0.8 * rows)])
        else:
            parts = train_test_split(np.arange(rows), test_size=0.2, stratify=frame["label"], random_state=0)
        return [len(frame.iloc[part]) for part in parts]

    return ours, plain


JOBS = {
    "folder": partial(folder, 3),
    "folder_one_epoch": partial(folder, 1),
    "matthews_corrcoef": partial(classes, "matthews_corrcoef", torchmetrics.MatthewsCorrCoef),
    "cohen_kappa": partial(classes, "cohen_kappa", torchmetrics.CohenKappa),
    "ssim": partial(images, "ssim", torchmetrics.image.StructuralSimilarityIndexMeasure),
    "psnr": partial(images, "psnr", torchmetrics.image.PeakSignalNoiseRatio),
    "perplexity": perplexity,
    "split_text": partial(table, False),
    "split_time": partial(table, True),
}


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    print(f"{'job':<20}{'scale':>6}{'torchfit s':>12}{'plain s':>10}{'ratio':>8}")
    for name in arguments.only:
        for scale in arguments.scales:
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as scratch:
                sides = JOBS[name](scale, Path(scratch))
                found, expected = (side() for side in sides)  # This also warms both up.
                assert found is None or np.allclose(found, expected, 1e-3, 1e-5), (found, expected)
                runs = [[seconds(side) for side in sides] for _ in range(arguments.repeats)]
            ours, plain = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:<20}{scale:>6g}{ours:>12.4f}{plain:>10.4f}{plain / ours:>8.2f}", flush=True)


if __name__ == "__main__":
    main()
