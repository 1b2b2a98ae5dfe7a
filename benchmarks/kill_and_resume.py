"""Kill training processes with SIGKILL at random moments, and check that each run ends with the same bits.

Every process is forked from this one, which has done the imports. A run is killed up to three times, then
left to finish; its weights, history, CSV log and best checkpoint must equal those of a run without backups.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # torch's optimizers would import it in every process
import torchmetrics  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import torchfit
from torchfit import callbacks

SETUPS = {
    "arrays": {"save_freq": 1, "gradient_accumulation_steps": 3, "lr_schedule": "onecycle"},
    "captured step": {"save_freq": 7, "use_ema": True},
    "augmented": {"save_freq": 2, "use_ema": True, "run_eagerly": True},
    "tensor loader": {"save_freq": "epoch", "lr_schedule": "cosine"},
    "workers": {"save_freq": 1, "gradient_accumulation_steps": 2},
}
fork = multiprocessing.get_context("fork")


class Augmented(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] * random.uniform(0.9, 1.1) + np.random.randn() / 9 + torch.randn(16) / 9, self.y[
            index
        ]


def train(setup, folder, backup, started):
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    torchfit.set_random_seed(0)
    x = torch.randn(150, 16)
    y = x[:, :4].argmax(1)
    data = {
        "arrays": {"x": x, "y": y, "batch_size": 16},
        "captured step": {"x": x, "y": y, "batch_size": 4},
        "augmented": {"x": DataLoader(Augmented(x, y), 16, shuffle=True)},
        "tensor loader": {"x": DataLoader(TensorDataset(x, y), 16, shuffle=True)},
        "workers": {"x": DataLoader(Augmented(x, y), 16, shuffle=True, num_workers=2)},
    }[setup]
    options = dict(SETUPS[setup])
    save_freq = options.pop("save_freq")
    module = nn.Sequential(
        nn.Linear(16, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 4)
    )
    model = torchfit.Model(module, device="cpu")
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], learning_rate=0.01, **options)
    watchers = [
        callbacks.ModelCheckpoint(folder / "best.pt", save_best_only=True, save_weights_only=True),
        callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        callbacks.CSVLogger(folder / "log.csv"),
    ]
    if backup:
        watchers.append(callbacks.BackupAndRestore(folder / "backup", save_freq))
    started.send(None)
    history = model.fit(**data, epochs=4, validation_data=(x[:40], y[:40]), callbacks=watchers, verbose=0)
    model.save_weights(folder / "final.pt")
    (folder / "history.txt").write_text(repr(history.history))


def run(setup, folder, groups, backup=True, kill_after=None):
    """Train in a new process. Return its seconds, or None if it was killed."""
    begun, started = fork.Pipe(duplex=False)
    process = fork.Process(target=train, args=(setup, folder, backup, started))
    process.start()
    groups.append(process.pid)
    started.close()
    begun.recv()
    start = time.perf_counter()
    if kill_after is not None:
        time.sleep(kill_after)
        process.kill()  # its workers live on as orphans while the next process starts
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"The {setup} run failed with exit code {process.exitcode}.")
    return None if process.exitcode else time.perf_counter() - start


@contextlib.contextmanager
def workspace():
    """A folder, and a list for the process groups whose orphans are to be killed afterwards."""
    groups = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder), groups
        finally:
            for group in groups:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)


def outcome(folder):
    weights = {
        (name, key): value.numpy().tobytes()
        for name in ("best.pt", "final.pt")
        for key, value in torch.load(folder / name).items()
    }
    texts = [(folder / name).read_text() for name in ("history.txt", "log.csv")]
    return weights, texts, sorted(path.name for path in folder.rglob("*") if path.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw = random.Random(arguments.seed)

    expected, seconds = {}, {}
    for setup in SETUPS:
        with workspace() as (folder, groups):
            run(setup, folder / "plain", groups, backup=False)
            expected[setup] = outcome(folder / "plain")
            seconds[setup] = run(setup, folder / "timed", groups)

    kills = during_saves = runs = different = 0
    setups = cycle(SETUPS)
    while kills < arguments.kills:
        setup, wanted = next(setups), min(draw.randint(1, 3), arguments.kills - kills)
        with workspace() as (folder, groups):
            for _ in range(wanted):
                before = {(path, path.stat().st_mtime_ns) for path in folder.rglob(".*-partial")}
                if run(setup, folder, groups, kill_after=draw.uniform(0, seconds[setup] / wanted)):
                    break
                kills += 1
                after = {(path, path.stat().st_mtime_ns) for path in folder.rglob(".*-partial")}
                during_saves += bool(after - before)
            else:
                run(setup, folder, groups)
            runs += 1
            if outcome(folder) != expected[setup]:
                different += 1
                print(f"Run {runs} ({setup}) differs from the unbroken one.")
    print(f"{kills} kills, {during_saves} of them during a save.")
    print(f"{runs - different} of {runs} runs ended with the same bits.")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main())
