"""Time torchfit beside the hand-written loop on jobs that are written the way people write them.

Each run of each contender has a process of its own, the contenders take turns, and the medians are shown.
The seconds are those of the whole `fit` or `evaluate` on the CPU, with set-up but without imports. Memory is
the peak resident size of the process. Tune on the form "tuning", and quote the form "report".
"""

import argparse
import gc
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from everyday_contenders import CONTENDERS
from everyday_jobs import JOBS, Form
from speed import last_line, peak_megabytes, print_row, take_turns

COLUMNS = ["seconds", "speed-up", "peak MB", "final loss"]


def build(job, options):
    torch.manual_seed(0)
    return JOBS[job].build(Form(options.form, options.scale, options.cache))


def measure(job, name, options):
    """One run of one contender, in this process."""
    # Some libraries load these wherever they are installed, which would count as their memory.
    sys.modules.update(dict.fromkeys(["tensorflow", "jax"]))
    with tempfile.TemporaryDirectory() as folder:
        # Every run compiles from nothing. Otherwise the first would pay for the others.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        contender = CONTENDERS[name](build(job, options))
        torch.manual_seed(1)
        gc.collect()  # or the full collection that the imports have made due falls on some contenders' clocks
        start = time.perf_counter()
        loss = contender.fit() if JOBS[job].trains else contender.evaluate()
        seconds = time.perf_counter() - start
    result = {"seconds": seconds, "peak memory": peak_megabytes(), "loss": loss}
    return result | {"logged batches": len(contender.batch_losses)} | contender.notes()


def tolerance(job, name):
    """How far a validation loss may lie from the plain loop's, as a share of it."""
    if not JOBS[job].trains:
        return 1e-4
    # With the same batches and dropout only rounding differs, but training magnifies that.
    return 0.02 if CONTENDERS[name].draws_the_same_dropout else 0.1


def refuse_other_work(job, results):
    plain = results.get("plain", {})
    if "loss" not in plain:
        return
    for name, result in results.items():
        if "refused" in result:
            continue
        if not math.isclose(result["loss"], plain["loss"], rel_tol=tolerance(job, name)):
            results[name] = {"refused": f"its loss is {result['loss']:.5f}, not {plain['loss']:.5f}"}
        elif result["logged batches"] != plain["logged batches"]:
            results[name] = {"refused": "it did not log each batch"}


def lack(needs):
    missing = [package for package in needs if not find_spec(package)]
    return f"skipped: {missing[0]} is not installed" if missing else None


def run_job(job, names, options):
    """Each contender's medians, or why it was refused."""
    settings = {"form": options.form, "scale": options.scale}
    command = [Path(__file__).resolve(), job, f"--cache={options.cache.resolve()}"]
    command += [f"--{key}={value}" for key, value in settings.items()]
    # Files are written in a process of their own, since that would raise the peak of whoever came first.
    if JOBS[job].writes_files and "refused" in (outcome := last_line(*command, "--prepare")):
        return dict.fromkeys(names, outcome)
    results = take_turns(job, {name: [*command, f"--only={name}"] for name in names}, options, settings)
    refuse_other_work(job, results)
    return results


def time_job(job, options, speed_ups):
    """Print the job's rows, add to each contender's `speed_ups`, and tell whether every result stood."""
    if reason := lack(JOBS[job].needs):
        print(f"{job:<22}{reason}")
        return True
    print(job, flush=True)
    names = [name for name in options.contenders if CONTENDERS[name].trains or not JOBS[job].trains]
    lacks = {name: lack(CONTENDERS[name].needs) for name in names}
    results = run_job(job, [name for name in names if not lacks[name]], options)
    plain = results.get("plain", {}).get("seconds")

    def show(label, seconds, *rest):
        print_row(f"  {label}", [f"{seconds:.2f}", f"{plain / seconds:.2f}x" if plain else "", *rest])
        if plain and label != "plain":
            speed_ups.setdefault(label, []).append(plain / seconds)

    for name in names:
        result = results.get(name, {})
        if lacks[name] or "refused" in result:
            print(f"  {name:<20}{lacks[name] or 'refused: ' + result['refused']}")
            continue
        show(name, result["seconds"], f"{result['peak memory']:.0f}", f"{result['loss']:.5f}")
        if "set-up" in result:
            print_row(f"  {name}, set-up alone", [f"{result['set-up']:.2f}"])
            show(f"{name}, after set-up", result["seconds"] - result["set-up"])
        if options.plan and "plan" in result:
            print(textwrap.indent(result["plan"], " " * 6))
    return not any("refused" in result for result in results.values())


def processor():
    # `platform.processor` gives only the architecture on Linux and macOS.
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    description = Path("/proc/cpuinfo")
    for line in description.read_text().splitlines() if description.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} (default: the first eleven)")
    parser.add_argument("--further", action="store_true", help="time the last five jobs by default")
    parser.add_argument("--form", choices=["tuning", "report"], default="report", help="default: report")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=["plain", "torchfit"],
        help="onnx only evaluates; without plain there is no ratio and no check (default: plain torchfit)",
    )
    parser.add_argument("--runs", type=int, default=3, help="processes for each contender (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows (default: 1)")
    parser.add_argument("--plan", action="store_true", help="print torchfit's model.plan for each job")
    parser.add_argument("--cache", type=Path, default="data/everyday", help="where made-up images are kept")
    parser.add_argument("--json", type=Path, default=os.devnull, help="append each run here, as a line")
    parser.add_argument("--only", choices=CONTENDERS, help="run this contender once, here, and print JSON")
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.jobs = options.jobs or [name for name, job in JOBS.items() if job.is_further == options.further]
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown job {min(unknown)!r}; choose from {', '.join(JOBS)}")
    if options.runs < 1 or not 0 < options.scale < math.inf:
        parser.error("--runs must be at least 1, and --scale above 0")
    if options.only and len(options.jobs) > 1:
        parser.error("--only takes one job")
    if options.only and JOBS[options.jobs[0]].trains and not CONTENDERS[options.only].trains:
        parser.error(f"{options.only} cannot train, as {options.jobs[0]} does")
    return options


def main():
    options = parse_options()
    if options.prepare:
        build(options.jobs[0], options)
        print("{}")
        return 0
    if options.only:
        print(json.dumps(measure(options.jobs[0], options.only, options)))
        return 0
    print_row("", COLUMNS)
    speed_ups = {}
    stood = [time_job(job, options, speed_ups) for job in options.jobs]
    if speed_ups:
        print("\ngeometric mean")
    for label, ratios in speed_ups.items():
        mean = statistics.geometric_mean(ratios)
        print_row(f"  {label}", ["", f"{mean:.2f}x", f"{len(ratios)} of {len(options.jobs)} jobs"])
    print(
        f"\n{processor()}, {torch.get_num_threads()} threads; torch {torch.__version__}; "
        f"form {options.form}, scale {options.scale:g}; median of {options.runs} runs"
    )
    return int(not all(stood))


if __name__ == "__main__":
    sys.exit(main())
