"""Time some options of `fit` and `predict`, and `export`, beside the plain code that they replace.

    python benchmarks/everyday_calls.py

Each job runs at its usual size and at ten times that. The figure is the plain code's time over torchfit's,
for the median of some runs in which the two take turns.
"""

import argparse
import statistics
import tempfile
import time
from itertools import chain, islice, repeat
from pathlib import Path

import onnxruntime
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import torchfit
from torchfit.optimizers import AdamW, schedules

BATCH = 64


def mlp(width=128):
    return nn.Sequential(
        nn.Linear(64, width), nn.LayerNorm(width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 10)
    )


def rows(count):
    return torch.randn(count, 64), torch.randint(10, (count,))


def compiled(module, optimizer="adamw", **settings):
    model = torchfit.Model(module, "cpu")
    model.compile(optimizer, "sparse_categorical_crossentropy", **settings)
    return model


def loop(module, batches, groups=None, rate=None):
    optimizer, total = torch.optim.AdamW(groups or module.parameters()), 0.0
    scheduler = rate and torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for x, y in batches:
        optimizer.zero_grad()
        (loss := F.cross_entropy(module(x), y)).backward()
        optimizer.step()
        total += loss.item()
        if scheduler:
            scheduler.step()


def sliced(x, y):
    return ((x[part], y[part]) for part in torch.randperm(len(x)).split(BATCH))


def by_steps(size):
    data, steps = rows(5000), 300 * size
    passes = chain.from_iterable
    return (
        lambda: loop(mlp(), islice(passes(sliced(*data) for _ in repeat(None)), steps)),
        lambda: compiled(mlp()).fit(*data, BATCH, 3, 0, steps_per_epoch=steps // 3),
    )


def warmup(size):
    data = rows(20_000 * size)
    return (
        lambda: loop(mlp(), sliced(*data), rate=lambda step: min(1, (step + 1) / (200 * size))),
        lambda: compiled(mlp(), warmup=200 * size).fit(*data, BATCH, verbose=0),
    )


def schedule_and_spared_weights(size):
    data = rows(20_000 * size)

    def plain():
        weights = list((module := mlp()).parameters())
        groups = [
            {"params": [one for one in weights if one.ndim > 1]},
            {"params": [one for one in weights if one.ndim < 2], "weight_decay": 0},
        ]
        loop(module, sliced(*data), groups, lambda step: 0.9 ** (step / 100))

    recipe = AdamW(schedules.ExponentialDecay(1e-3, 100, 0.9), decay_biases_and_norms=False)
    return plain, lambda: compiled(mlp(), recipe).fit(*data, BATCH, verbose=0)


def collate_fn(size):
    samples = [(torch.randint(1, 1000, (5 + row % 40,)), row % 10) for row in range(10_000 * size)]

    def pad(samples):
        ids, labels = zip(*samples, strict=True)
        return pad_sequence(ids, batch_first=True), torch.tensor(labels)

    def text():
        return nn.Sequential(nn.EmbeddingBag(1000, 64, padding_idx=0), mlp())

    return (
        lambda: loop(text(), DataLoader(samples, BATCH, shuffle=True, collate_fn=pad)),
        lambda: compiled(text()).fit(samples, None, BATCH, verbose=0, collate_fn=pad),
    )


def validation_sets(size):
    data, sets = rows(10_000 * size), {name: rows(5000 * size) for name in ("near", "far")}

    def plain():
        loop(module := mlp(), sliced(*data))
        with torch.no_grad():
            for x, y in sets.values():
                pairs = zip(x.split(BATCH), y.split(BATCH), strict=True)
                sum(F.cross_entropy(module.eval()(inputs), labels).item() for inputs, labels in pairs)

    return plain, lambda: compiled(mlp()).fit(*data, BATCH, verbose=0, validation_data=sets)


def dropout(size):
    x, module = rows(20_000 * size)[0], mlp()
    plain = torch.no_grad()(lambda: torch.cat([module(part) for part in x.split(BATCH)]).numpy())
    return plain, lambda: torchfit.Model(module, "cpu").predict(x, BATCH, 0, dropout=True)


def export(size):
    """The plain code also runs its file once."""
    x, module, path = rows(3)[0], mlp(20_000 * size).eval(), Path(FOLDER.name, "model.onnx")

    def plain():
        torch.onnx.export(module, (x,), path, dynamic_shapes=[{0: "batch"}], verbose=False)
        (found,) = onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})
        assert torch.allclose(torch.from_numpy(found), module(x), atol=1e-3)

    return plain, lambda: torchfit.Model(module, "cpu").export(path, x)


FOLDER = tempfile.TemporaryDirectory()
JOBS = [by_steps, warmup, schedule_and_spared_weights, collate_fn, validation_sets, dropout, export]


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=[job.__name__ for job in JOBS])
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    for job in (job for job in JOBS if job.__name__ in (options.jobs or [job.__name__])):
        for size in (1, 10):
            sides = job(size)
            runs = [list(map(seconds, sides)) for _ in range(options.runs)]
            theirs, ours = map(statistics.median, zip(*runs, strict=True))
            times = f"plain {theirs:6.3f} s  torchfit {ours:6.3f} s"
            print(f"{job.__name__:<28} x{size:<3} {times}  {theirs / ours:.2f}x")


if __name__ == "__main__":
    with FOLDER:
        main()
