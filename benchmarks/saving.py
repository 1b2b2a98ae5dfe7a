"""Time `save_weights` and `save` beside `torch.save` plus its sync, and measure the memory that they add.

The contenders take turns, and the medians are shown. A file is only sure to survive a power cut once its
folder is synced too, so torch.save is timed both with and without that. Memory is read from Linux's /proc.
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
        times = [[] for _ in contenders]
        for turn in range(repeats + 1):
            for index in range(turn, turn + len(contenders)):
                start = time.perf_counter()
                contenders[index % len(contenders)]()
                times[index % len(contenders)].append(time.perf_counter() - start)
        mine, plain, atomic = (statistics.median(seconds[1:]) for seconds in times)
        count = sum(parameter.numel() for parameter in module.parameters())
        print(
            f"| {count:,} | {name} | {mine * 1000:.2f} ms | {mine / plain:.2f}x | {mine / atomic:.2f}x "
            f"| {added_megabytes(ours):.0f} MB |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, nargs="+", default=[1_000, 100_000_000])
    parser.add_argument("--repeats", type=int, help="default: 200 for a small model, 5 for a large one")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    arguments = parser.parse_args()
    print(
        "| Parameters | Call | Time | vs torch.save + fsync | vs that + rename, folder sync | Added memory |"
    )
    print("|---|---|---|---|---|---|")
    for parameters in arguments.parameters:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            compare(parameters, arguments.repeats or (200 if parameters < 1e6 else 5), Path(folder))


if __name__ == "__main__":
    main()
