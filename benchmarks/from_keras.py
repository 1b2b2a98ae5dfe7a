"""Times `from_keras` on a ResNet-50, and converted models beside hand-written ones and Keras on JAX.

    python benchmarks/from_keras.py --keras .venv/peers/bin/python

`--keras` is a Python that has Keras and JAX. It saves the models and times its own `predict`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SHAPES = {
    "mlp": (20_000, 784),
    "convnet": (4_000, 28, 28, 1),
    "resnet50": (32, 224, 224, 3),
    "lstm": (1_000, 100),
    "transformer": (1_000, 64, 64),
}
REPEATS = 5


def inputs(name):
    random = np.random.default_rng(0)
    return (
        random.integers(1, 5000, SHAPES[name]) if name == "lstm" else random.random(SHAPES[name], "float32")
    )


def fastest(*functions):
    """The best time of each. They take turns, so that a busy moment does not favour one."""
    times = [[] for _ in functions]
    for _ in range(REPEATS + 1):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [min(own[1:]) for own in times]


def in_keras(name):
    import keras
    from keras import layers

    if name == "resnet50":
        return keras.applications.ResNet50(weights=None)
    x = start = keras.Input(SHAPES[name][1:], dtype="int32" if name == "lstm" else "float32")
    if name == "mlp":
        x = layers.Dense(128, "relu")(layers.Dense(256, "relu")(x))
    elif name == "convnet":
        for filters in (32, 64):
            x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
        x = layers.Flatten()(x)
    elif name == "lstm":
        x = layers.Bidirectional(layers.LSTM(64))(layers.Embedding(5000, 64)(x))
    else:
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "relu")(x)))
        x = layers.GlobalAveragePooling1D()(x)
    return keras.Model(start, layers.Dense(10, "softmax")(x))


def by_hand(name):
    import torch
    import torchvision
    from torch import nn

    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = (
                nn.Embedding(5000, 64),
                nn.LSTM(64, 64, batch_first=True, bidirectional=True),
            )

        def forward(self, x):
            _, (h, _) = self.lstm(self.embedding(x))
            return torch.cat([h[0], h[1]], 1)

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

        def forward(self, x):
            return self.block(x).mean(1)

    if name == "resnet50":
        net = torchvision.models.resnet50()
        for stage in (net.layer2, net.layer3, net.layer4):  # Keras has the stride on the first convolution
            stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
        return nn.Sequential(net, nn.Softmax(1))
    if name == "mlp":
        body, width = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()], 128
    elif name == "convnet":
        body = [
            nn.Conv2d(1, 32, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        body, width = [*body, nn.Flatten()], 1600
    else:
        body, width = ([Text()], 128) if name == "lstm" else ([Encoder()], 64)
    return nn.Sequential(*body, nn.Linear(width, 10), nn.Softmax(1))


def time_keras(folder, name):
    model, x = in_keras(name), inputs(name)
    model.save(folder / f"{name}.keras")
    return fastest(lambda: model.predict(x, batch_size=32, verbose=0))


def time_torch(folder, name):
    import torch

    import torchfit

    def loop(module, x):
        with torch.inference_mode():
            return torch.cat([module(batch) for batch in torch.from_numpy(x).split(32)])

    x = inputs(name)
    own = x.transpose(0, 3, 1, 2).copy() if x.ndim == 4 else x  # each gets its own layout, ready made
    converted = torchfit.from_keras(folder / f"{name}.keras", device="cpu")
    written = torchfit.Model(by_hand(name).eval(), "cpu")
    return fastest(
        lambda: loop(converted.module, x),
        lambda: loop(written.module, own),
        lambda: converted.predict(x, verbose=0),
        lambda: written.predict(own, verbose=0),
    )


def time_conversion(folder, name):
    """Seconds, and the growth of this process's peak memory over the size of the file. Linux only."""
    import torchfit

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    path, before, start = folder / f"{name}.keras", peak(), time.perf_counter()
    torchfit.from_keras(path, device="cpu")
    return [time.perf_counter() - start, (peak() - before) / path.stat().st_size]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keras", default=sys.executable)
    parser.add_argument("--models", nargs="+", default=SHAPES, choices=SHAPES)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    jobs = {one.__name__: one for one in (time_keras, time_torch, time_conversion)}
    if given.job:
        return print(json.dumps(jobs[given.job[0]](Path(given.job[1]), given.job[2])))

    def run(python, job, name):
        command = [python, __file__, "--job", job.__name__, folder, name]
        return json.loads(subprocess.check_output(command, env=os.environ | {"KERAS_BACKEND": "jax"}))

    print("| Model | Loop | Loop, by hand | `predict` | `predict`, by hand | Keras on JAX |")
    with tempfile.TemporaryDirectory() as folder:
        for name in given.models:
            jax = run(given.keras, time_keras, name)
            times = [*run(sys.executable, time_torch, name), *jax]
            print(f"| {name} | {' | '.join(f'{1000 * one:.0f} ms' for one in times)} |", flush=True)
        if "resnet50" in given.models:
            seconds, growth = run(sys.executable, time_conversion, "resnet50")
            print(f"ResNet-50 converts in {seconds:.2f} s and {growth:.2f} times its size in memory.")


if __name__ == "__main__":
    main()
