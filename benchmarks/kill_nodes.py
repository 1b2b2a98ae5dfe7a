"""Kill a job on two torchrun nodes at random moments, and compare its end with that of an unbroken one.

    python benchmarks/kill_nodes.py --kills 20 [--shard]

Each kill hits one worker with SIGKILL, and `torchrun --max-restarts` starts them all again. A second job,
without dropout, is then killed on two processes and finished on three.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import torchfit

STEP_SECONDS, EPOCHS, STEPS = 0.01, 12, 50


def work(name, dropout, shard):
    torchfit.set_random_seed(0)
    x, y = torch.randn(STEPS * 20 + 100, 8), torch.randint(3, (STEPS * 20 + 100,))
    hidden = [nn.Linear(8, 300), nn.Tanh(), nn.BatchNorm1d(300), nn.Dropout(dropout), nn.Linear(300, 300)]
    model = torchfit.Model(nn.Sequential(*hidden, nn.Tanh(), nn.Linear(300, 3)).double(), "cpu", shard=shard)
    settings = {"lr_schedule": "cosine", "gradient_accumulation_steps": 3, "use_ema": True}
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"], **settings)

    def announce(*_):
        if not (marker := Path(f"running-{os.getpid()}")).exists():
            marker.touch()
        time.sleep(STEP_SECONDS)

    callbacks = [
        torchfit.callbacks.LambdaCallback(on_train_batch_begin=announce),
        torchfit.callbacks.BackupAndRestore(f"{name}-backup", save_freq=4),
    ]
    model.fit(x[100:], y[100:], 20, EPOCHS, 0, callbacks, validation_data=(x[:100], y[:100]))
    model.save_weights(f"{name}.pt")


def run(folder, name, counts, kills, arguments, *, restarts=True):
    """`counts` are the processes of each node."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} "
        f"--local-addr 127.0.0.1 --max-restarts {(2 * kills) * restarts} --monitor-interval 0.1"
    ).split()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    script = [Path(__file__).absolute(), "--work", name, *arguments]
    with open(folder / f"{name}.log", "a") as log:
        nodes = [
            subprocess.Popen(
                [sys.executable, *torchrun, f"--nproc-per-node={count}", *script],
                cwd=folder, env=environment, stdout=log, stderr=log,
            )
            for count in counts
        ]  # fmt: skip
    try:
        for _ in range(kills):
            known = set(folder.glob("running-*"))
            while len(started := sorted(set(folder.glob("running-*")) - known)) < sum(counts):
                assert all(node.poll() is None for node in nodes), (folder / f"{name}.log").read_text()[
                    -4000:
                ]
                time.sleep(0.01)
            time.sleep(random.uniform(0.1, 0.6))
            os.kill(int(random.choice(started).name.partition("-")[2]), signal.SIGKILL)
        codes = [node.wait(600) for node in nodes]
        assert not (restarts and any(codes)), (folder / f"{name}.log").read_text()[-4000:]
    finally:
        for node in nodes:
            node.terminate()


def distance(folder, *names):
    first, second = (torch.load(folder / f"{name}.pt") for name in names)
    return max((first[key] - second[key]).abs().max().item() for key in first)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--shard", action="store_true")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    parser.add_argument("--dropout", type=float, default=0.0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work, options.dropout, options.shard)
    random.seed(0)
    plain = ["--shard"] * options.shard
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(folder, "unbroken", (1, 2), 0, [*plain, "--dropout=0.2"])
        run(folder, "killed", (1, 2), options.kills, [*plain, "--dropout=0.2"])
        same = distance(folder, "unbroken", "killed")
        print(f"After {options.kills} kills, the weights differ by {same:g}.", flush=True)
        run(folder, "fixed", (1, 1), 0, plain)
        run(folder, "resized", (1, 1), 1, plain, restarts=False)
        assert (folder / "resized-backup" / "torchfit-backup.pt").exists()
        run(folder, "resized", (1, 2), 0, plain)
        resized = distance(folder, "fixed", "resized")
        print(f"Begun on two processes and finished on three, they differ by {resized:g}.")
    return same != 0 or resized > 1e-9


if __name__ == "__main__":
    sys.exit(main())
