"""Time torchfit beside the hand-written loop on MNIST.

Each run of each contender has a process of its own, the contenders take turns, and the medians are shown.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from workloads import CONTENDERS, WORKLOADS, digit_logits, tensors

DEFAULT = ["tutorial", "arrays", "cnn", "no-fast-path", "import"]
TIMES = ["fit", "warm epoch", "first evaluate", "warm evaluate"]
ACCURACY_GAP = 0.02  # between contenders, which may shuffle differently


def measure(workload, name, root, epochs, device):
    """One run of one contender, in this process."""

    def now():
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    torch.manual_seed(42)
    job = WORKLOADS[workload][0]
    train, test, module = job.read(root, True), job.read(root, False), job.module().to(device)
    contender = CONTENDERS[name](job, module, device)

    epoch_ends, start = [], now()
    contender.fit(train, epochs, lambda: epoch_ends.append(now()))
    marks = [now()]
    # A pass of a few milliseconds is repeated until its median is steady.
    while len(marks) < 3 or marks[-1] - marks[1] < 0.5:
        accuracy = contender.evaluate(test)
        marks.append(now())

    check_accuracy(name, accuracy, module, root, device)
    times = [marks[0] - start, median_gap(epoch_ends), marks[1] - marks[0], median_gap(marks[1:])]
    return dict(zip(TIMES, times, strict=True), accuracy=accuracy)


def median_gap(marks):
    return statistics.median(later - earlier for earlier, later in pairwise(marks))


@torch.no_grad()
def check_accuracy(name, reported, module, root, device):
    images, digits = tensors(root, train=False)
    module.eval()
    guesses = torch.cat([digit_logits(module(part.to(device))).argmax(1) for part in images.split(100)])
    actual = (guesses.cpu() == digits).double().mean().item()
    if abs(actual - reported) > 1e-3:
        sys.exit(
            f"Refused: {name} reports an accuracy of {reported:.4f}, but its weights score {actual:.4f}."
        )


def last_line(*arguments):
    """What a new Python process prints last, read as JSON."""
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads(process.stdout.splitlines()[-1])


def take_turns(names, runs, run):
    """The medians of `run(name)` for each name. Who goes first alternates."""
    results = {name: [] for name in names}
    for turn in range(runs):
        for name in names[::-1] if turn % 2 else names:
            results[name].append(run(name))
    return [
        {key: statistics.median(row[key] for row in rows) for key in rows[0]} for rows in results.values()
    ]


def print_row(label, cells):
    print(f"{label:<16}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def time_workload(workload, options):
    names = WORKLOADS[workload][1]
    command = [Path(__file__).resolve(), workload, f"--data={options.data.resolve()}"]
    command += [f"--epochs={options.epochs}", f"--device={options.device}"]
    baseline, challenger = take_turns(names, options.runs, lambda name: last_line(*command, f"--only={name}"))
    if abs(baseline["accuracy"] - challenger["accuracy"]) > ACCURACY_GAP:
        sys.exit(
            f"Refused: on {workload}, {names[0]} reaches an accuracy of {baseline['accuracy']:.4f} and "
            f"{names[1]} {challenger['accuracy']:.4f}, so they did not do the same work."
        )
    print()
    print_row(workload, [*TIMES, "accuracy"])
    for name, result in zip(names, (baseline, challenger), strict=True):
        print_row(f"  {name}", [*(f"{result[key]:.4f} s" for key in TIMES), f"{result['accuracy']:.2%}"])
    print_row("  speed-up", [f"{baseline[key] / challenger[key]:.2f}x" for key in TIMES])


def time_import(options):
    # Both in one process, since two imports of torch differ by more than what torchfit adds.
    code = (
        "import json; from time import perf_counter as now; "
        "a = now(); import torch; b = now(); import torchfit; "
        "print(json.dumps({'torch': b - a, 'more': now() - b}))"
    )
    (seconds,) = take_turns(["import"], options.runs, lambda _: last_line("-c", code))
    print(f"\nimport torch takes {seconds['torch']:.3f} s, and import torchfit {seconds['more']:.3f} s more")


def parse_options():
    choices = [*WORKLOADS, "import"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=DEFAULT,
        help=f"all, or any of {', '.join(choices)} (default: {' '.join(DEFAULT)})",
    )
    parser.add_argument("--data", type=Path, default="data", help="where MNIST is, or is downloaded to")
    parser.add_argument("--runs", type=int, default=3, help="processes for each contender (default: 3)")
    parser.add_argument("--epochs", type=int, default=2, help="the first is not warm (default: 2)")
    parser.add_argument("--device", type=torch.device, default="cpu", help="default: cpu")
    parser.add_argument("--only", choices=CONTENDERS, help="run this contender once, here, and print JSON")
    options = parser.parse_args()
    if options.workloads == ["all"]:
        options.workloads = choices
    if unknown := set(options.workloads) - set(choices):
        parser.error(f"unknown workload {min(unknown)!r}; choose from {', '.join(choices)}")
    if options.epochs < 2 or options.runs < 1:
        parser.error("--epochs must be at least 2, and --runs at least 1")
    return options


def main():
    options = parse_options()
    if options.only:
        result = measure(options.workloads[0], options.only, options.data, options.epochs, options.device)
        print(json.dumps(result))
        return
    tensors(options.data, train=False)  # downloads, if need be, before anything is timed
    print(
        f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads; "
        f"{options.epochs} epochs; median of {options.runs} runs"
    )
    for workload in options.workloads:
        if workload == "import":
            time_import(options)
        else:
            time_workload(workload, options)


if __name__ == "__main__":
    main()
