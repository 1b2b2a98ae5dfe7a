"""Time torchfit beside the hand-written loop and other trainers.

Each run of each contender has a process of its own, the contenders take turns, and the medians are shown.
"fit" is the whole call, with tracing and compiling but without imports. Memory is the peak resident size of
the process, without DataLoader workers. Every process loads torch, so "added" leaves that out.
"""

import argparse
import dataclasses
import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import torch
from peers import PEERS
from torchvision.datasets import MNIST
from workloads import WORKLOADS, PlainLoop, Torchfit, WithCallbacks

CONTENDERS = {"plain": PlainLoop, "torchfit": Torchfit, "with-callbacks": WithCallbacks, **PEERS}
DEFAULT = ["tutorial", "arrays", "cnn", "no-fast-path", "import"]
TIMES = ["fit", "warm epoch", "first evaluate", "warm evaluate"]
COLUMNS = dict.fromkeys(TIMES, "{:.4f} s") | {"peak memory": "{:.0f} MB", "added": "{:.0f} MB"}
COLUMNS["accuracy"] = "{:.2%}"


def job_of(workload, rows):
    job = WORKLOADS[workload][0]
    return job if rows is None else dataclasses.replace(job, rows=rows, test_rows=min(rows, job.test_rows))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 976.5625
    )


def measure(job, name, options):
    """One run of one contender, in this process."""

    def now():
        contender.wait()
        return time.perf_counter()

    # Keras and TensorBoard load these wherever they are installed, which would count as their memory.
    sys.modules.update(dict.fromkeys({"tensorflow", "jax"} - {*CONTENDERS[name].needs}))
    bare = peak_megabytes()
    torch.manual_seed(42)
    contender = CONTENDERS[name](job, job.module(), options.device)
    train, test = contender.read(options.data, True), contender.read(options.data, False)

    gc.collect()  # or the full collection that the imports have made due falls on some contenders' clocks
    epoch_ends, start = [], now()
    contender.fit(train, options.epochs, lambda: epoch_ends.append(now()))
    marks = [now()]
    # A pass of a few milliseconds is repeated until its median is steady.
    while len(marks) < 3 or marks[-1] - marks[1] < 0.5:
        accuracy = float(contender.evaluate(test))
        marks.append(now())
    peak = peak_megabytes()

    inputs, classes, *_ = job.arrays(options.data, train=False)
    actual = (contender.guess(inputs) == classes).double().mean().item()
    if abs(actual - accuracy) > 1e-3:
        sys.exit(f"it reports an accuracy of {accuracy:.4f}, but its weights score {actual:.4f}")
    times = [marks[0] - start, median_gap(epoch_ends), marks[1] - marks[0], median_gap(marks[1:])]
    return dict(zip(COLUMNS, [*times, peak, peak - bare, accuracy], strict=True)) | contender.notes()


def median_gap(marks):
    return statistics.median(later - earlier for earlier, later in pairwise(marks))


def last_line(*arguments):
    """What a new Python process prints last, read as JSON, or why it failed."""
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        return {"refused": (process.stderr.splitlines() or [f"exit status {process.returncode}"])[-1]}
    return json.loads(process.stdout.splitlines()[-1])


def take_turns(workload, commands, options, settings):
    """For each contender the medians of its runs, or a run that was refused. Who goes first alternates."""
    results = {name: [] for name in commands}
    for turn in range(options.runs):
        for name in reversed(commands) if turn % 2 else commands:
            results[name].append(result := last_line(*commands[name]))
            with options.json.open("a") as file:
                print(json.dumps({"workload": workload, "contender": name} | settings | result), file=file)
    return {name: medians(runs) for name, runs in results.items()}


def settings_of(options):
    return {"device": str(options.device), "epochs": options.epochs, "rows": options.rows}


def medians(runs):
    if refused := [run for run in runs if "refused" in run]:
        return refused[0]
    numbers = [key for key, value in runs[0].items() if not isinstance(value, str)]
    return runs[0] | {key: statistics.median(run[key] for run in runs) for key in numbers}


def refuse_other_work(results, job):
    """Refuse those whose accuracy is far from the first contender's."""
    accuracies = {name: result["accuracy"] for name, result in results.items() if "refused" not in result}
    gap = max(0.02, 3 / job.rows**0.5)  # contenders shuffle differently, which matters more with few rows
    for name, accuracy in accuracies.items():
        first, expected = next(iter(accuracies.items()))
        if abs(accuracy - expected) > gap:
            results[name] = {"refused": f"its accuracy is {accuracy:.2%}, but that of {first} {expected:.2%}"}


def print_row(label, cells):
    print(f"{label:<22}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def print_speed_up(label, results, challenger, rivals):
    """How many times faster `challenger` is than the fastest of `rivals`, column by column."""
    rivals = [name for name in rivals if name in results]
    if challenger in results and rivals:
        best = {key: min(rivals, key=lambda name: results[name][key]) for key in TIMES}
        print_row(label, [f"{results[best[key]][key] / results[challenger][key]:.2f}x" for key in TIMES])
        if len(rivals) > 1:
            print_row("    which is", best.values())


def time_workload(workload, options):
    """Print the workload's table, and tell whether every result stood."""
    names = [name for name in CONTENDERS if name.startswith(WORKLOADS[workload][1])]
    names = [name for name in names if name.startswith(tuple(options.contenders))]
    lacks = {
        name: [package for package in CONTENDERS[name].needs if not find_spec(package)] for name in names
    }
    job = job_of(workload, options.rows)
    command = [Path(__file__).resolve(), workload, f"--data={options.data.resolve()}"]
    command += [f"--epochs={options.epochs}", f"--device={options.device}"]
    command += [f"--rows={options.rows}"] if options.rows else []
    commands = {name: [*command, f"--only={name}"] for name in names if not lacks[name]}
    results = take_turns(workload, commands, options, settings_of(options))
    refuse_other_work(results, job)

    print()
    print_row(workload, COLUMNS)
    for name in names:
        if lacks[name]:
            print(f"  {name:<20}skipped: {lacks[name][0]} is not installed")
        elif "refused" in results[name]:
            print(f"  {name:<20}refused: {results[name]['refused']}")
        else:
            print_row(f"  {name}", [form.format(results[name][key]) for key, form in COLUMNS.items()])
    valid = {name: result for name, result in results.items() if "refused" not in result}
    print_speed_up("  speed-up over plain", valid, "torchfit", ["plain"])
    print_speed_up("  over fastest peer", valid, "torchfit", PEERS)
    print_speed_up("  over no callbacks", valid, "with-callbacks", ["torchfit"])
    return valid == results


def time_import(options):
    # Both in one process, since two imports of torch differ by more than what torchfit adds.
    code = (
        "import json; from time import perf_counter as now; "
        "a = now(); import torch; b = now(); import torchfit; "
        "print(json.dumps({'torch': b - a, 'more': now() - b}))"
    )
    seconds = take_turns("import", {"torchfit": ["-c", code]}, options, settings_of(options))["torchfit"]
    if "refused" in seconds:
        return False
    print(f"\nimport torch takes {seconds['torch']:.3f} s, and import torchfit {seconds['more']:.3f} s more")
    return True


def parse_options():
    choices = [*WORKLOADS, "import"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=DEFAULT,
        help=f"all, or any of {', '.join(choices)} (default: {' '.join(DEFAULT)})",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=CONTENDERS,
        help=f"any of {', '.join(CONTENDERS)}, or how they begin, such as keras-tf (default: all)",
    )
    parser.add_argument("--data", type=Path, default="data", help="where MNIST is, or is downloaded to")
    parser.add_argument("--runs", type=int, default=3, help="processes for each contender (default: 3)")
    parser.add_argument("--epochs", type=int, default=2, help="the first is not warm (default: 2)")
    parser.add_argument("--rows", type=int, help="training rows, in place of each workload's own number")
    parser.add_argument("--device", type=torch.device, default="cpu", help="default: cpu")
    parser.add_argument("--json", type=Path, default=os.devnull, help="append each run here, as a line")
    parser.add_argument("--only", choices=CONTENDERS, help="run this contender once, here, and print JSON")
    options = parser.parse_args()
    if options.workloads == ["all"]:
        options.workloads = choices
    if unknown := set(options.workloads) - set(choices):
        parser.error(f"unknown workload {min(unknown)!r}; choose from {', '.join(choices)}")
    for start in options.contenders:
        if not any(name.startswith(start) for name in CONTENDERS):
            parser.error(f"unknown contender {start!r}; choose from {', '.join(CONTENDERS)}")
    if options.epochs < 2 or options.runs < 1 or (options.rows is not None and options.rows < 1):
        parser.error("--epochs must be at least 2, and --runs and --rows at least 1")
    return options


def main():
    options = parse_options()
    if options.only:
        print(json.dumps(measure(job_of(options.workloads[0], options.rows), options.only, options)))
        return 0
    MNIST(options.data, train=False, download=True)
    print(
        f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads; "
        f"{options.epochs} epochs; median of {options.runs} runs"
    )
    stood = [
        time_import(options) if workload == "import" else time_workload(workload, options)
        for workload in options.workloads
    ]
    return int(not all(stood))


if __name__ == "__main__":
    sys.exit(main())
