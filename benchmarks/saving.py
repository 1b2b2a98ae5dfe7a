"""Time `save_weights` and `save` beside `torch.save` plus its sync, and measure the memory that they add.

The contenders take turns, and the medians are shown. A file is only sure to survive a power cut once its
folder is synced too, so torch.save is timed both with and without that. Memory is read from Linux's /proc.

`--trainable-only` saves and loads the adapters on a frozen base, beside plain code that does the same with
the trainable tensors. That code does not check the base, so a whole file is timed too.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import torchfit


def synced_save(state, path, atomic):
    written = path.with_suffix(".new") if atomic else path
    with open(written, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    if atomic:
        os.replace(written, path)
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_megabytes(save):
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak_megabytes()
    save()
    return peak_megabytes() - before


def median_seconds(contenders, repeats):
    times = [[] for _ in contenders]
    for turn in range(repeats + 1):
        for index in range(turn, turn + len(contenders)):
            start = time.perf_counter()
            contenders[index % len(contenders)]()
            times[index % len(contenders)].append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]


def compare(parameters, repeats, folder):
    width = round((parameters / 4) ** 0.5)
    module = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    model = torchfit.Model(module, device="cpu")
    model.compile(loss="mse")
    history = model.fit(torch.randn(2, width), torch.randn(2, width), verbose=0).history

    def everything():
        return {"weights": module.state_dict(), "optimizer": model.optimizer.state_dict(), "history": history}

    cases = {
        "save_weights": (lambda: model.save_weights(folder / "ours.pt"), module.state_dict),
        "safetensors": (lambda: model.save_weights(folder / "ours.safetensors"), module.state_dict),
        "save": (lambda: model.save(folder / "ours.pt"), everything),
    }
    for name, (ours, state) in cases.items():
        contenders = [
            ours,
            lambda state=state: synced_save(state(), folder / "plain.pt", atomic=False),
            lambda state=state: synced_save(state(), folder / "atomic.pt", atomic=True),
        ]
        mine, plain, atomic = median_seconds(contenders, repeats)
        count = sum(parameter.numel() for parameter in module.parameters())
        print(
            f"| {count:,} | {name} | {mine * 1000:.2f} ms | {mine / plain:.2f}x | {mine / atomic:.2f}x "
            f"| {added_megabytes(ours):.0f} MB |",
            flush=True,
        )


class Adapted(nn.Module):
    """A frozen layer with a trainable one of low rank beside it."""

    def __init__(self, width, rank=16):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def compare_trainable_only(parameters, repeats, folder):
    width = round((parameters / 24) ** 0.5)
    module = nn.Sequential(*(Adapted(width) for _ in range(24)))
    model = torchfit.Model(module, device="cpu")
    model.compile(loss="mse")
    model.fit(torch.randn(2, width), torch.randn(2, width), verbose=0)

    def trainable():
        return {name: one.detach() for name, one in module.named_parameters() if one.requires_grad}

    cases = {
        "save_weights": [
            lambda: model.save_weights(folder / "ours.pt", trainable_only=True),
            lambda: synced_save(trainable(), folder / "plain.pt", atomic=True),
            lambda: synced_save(module.state_dict(), folder / "whole.pt", atomic=True),
        ],
        "load_weights": [
            lambda: model.load_weights(folder / "ours.pt"),
            lambda: module.load_state_dict(torch.load(folder / "plain.pt"), strict=False),
            lambda: module.load_state_dict(torch.load(folder / "whole.pt")),
        ],
    }
    count = sum(one.numel() for one in module.parameters() if not one.requires_grad)
    for name, contenders in cases.items():
        mine, plain, whole = median_seconds(contenders, repeats)
        print(
            f"| {count:,} | {name} | {mine * 1000:.2f} ms | {mine / plain:.2f}x | {mine / whole:.2f}x "
            f"| {added_megabytes(contenders[0]):.0f} MB |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, nargs="+")
    parser.add_argument("--trainable-only", action="store_true", help="`--parameters` counts the frozen ones")
    parser.add_argument("--repeats", type=int, help="default: 200 for a small model, 5 for a large one")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    arguments = parser.parse_args()
    if arguments.trainable_only:
        measure, sizes = compare_trainable_only, [25_000_000, 250_000_000]
        others = "vs torch, the trainable tensors | vs torch, all tensors"
    else:
        measure, sizes = compare, [1_000, 100_000_000]
        others = "vs torch.save + fsync | vs that + rename, folder sync"
    print(f"| Parameters | Call | Time | {others} | Added memory |")
    print("|---|---|---|---|---|---|")
    for parameters in arguments.parameters or sizes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            measure(parameters, arguments.repeats or (200 if parameters < 1e6 else 5), Path(folder))


if __name__ == "__main__":
    main()
