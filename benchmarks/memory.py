"""Check that memory stays flat over a long `fit` and many calls of `evaluate`, and that nothing is left open.

Growth is counted from the end of the first fifth, once the caches are warm. It reads Linux's /proc.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import torchfit
from torchfit import callbacks

ALLOWED_GROWTH_MB = 5


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def open_files():
    return len(os.listdir("/proc/self/fd"))


class Sampler(callbacks.Callback):
    def __init__(self, every):
        self.every, self.steps, self.samples = every, 0, []

    def on_step(self, phase, batch, read_logs):
        self.steps += 1
        if self.steps % self.every == 0:
            self.samples.append(megabytes())


def long_fit(model, rows, steps, epochs):
    data = DataLoader(
        rows, 32, sampler=RandomSampler(rows, replacement=True, num_samples=steps // epochs * 32)
    )
    sampler = Sampler(max(steps // 50, 1))
    with tempfile.TemporaryDirectory() as folder:
        watchers = [sampler, callbacks.BackupAndRestore(folder), callbacks.CSVLogger(f"{folder}/log.csv")]
        model.fit(data, epochs=epochs, callbacks=watchers, verbose=0)
    return sampler.samples


def evaluations(model, data, calls):
    samples = []
    for _ in range(calls):
        model.evaluate(data, verbose=0)
        samples.append(megabytes())
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--evaluations", type=int, default=1_000)
    arguments = parser.parse_args()
    steps, calls = arguments.steps, arguments.evaluations

    torchfit.set_random_seed(0)
    x = torch.randn(2048, 16)
    rows = TensorDataset(x, x[:, :4].argmax(1))
    loader = DataLoader(rows, 32, shuffle=True)
    # A list of samples has no fast path, so these workers really start.
    workers = DataLoader([rows[index] for index in range(128)], 32, num_workers=2)
    model = torchfit.Model(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), device="cpu")
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy", "f1"])
    model.fit(workers, verbose=0)  # torch keeps a few descriptors from its first workers on

    cases = {
        f"fit, {steps:,} steps in one epoch": lambda: long_fit(model, rows, steps, 1),
        f"fit, {steps:,} steps in 100 epochs": lambda: long_fit(model, rows, steps, 100),
        f"evaluate, {calls:,} calls": lambda: evaluations(model, loader, calls),
        f"evaluate with workers, {calls:,} calls": lambda: evaluations(model, workers, calls),
    }
    print("| Case | Memory | Growth | Files left open | Workers left |\n|---|---|---|---|---|")
    failed = False
    for name, case in cases.items():
        files = open_files()
        samples = case()
        warm = samples[len(samples) // 5]
        growth, left_open = max(samples) - warm, open_files() - files
        left_running = len(multiprocessing.active_children())
        print(f"| {name} | {warm:.0f} MB | {growth:.1f} MB | {left_open} | {left_running} |", flush=True)
        failed |= growth > ALLOWED_GROWTH_MB or left_open > 0 or left_running > 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
