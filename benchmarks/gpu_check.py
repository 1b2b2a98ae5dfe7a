"""Check torchfit on this machine's accelerator, offline and within 8 minutes, and write one table.

Each part runs in a process of its own, so that one which hangs or spoils the device costs only its own rows.
It needs pytest. Tests that need another package which is not installed are skipped.
"""

import argparse
import dataclasses
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
UNPROVEN = ["tests/fast/test_device_cache.py", "tests/fast/test_training.py", "tests/device/test_unproven.py"]
# Each part's seconds. What one leaves over goes to the next.
SECONDS = {"device": 90, "unproven": 70, "waits": 30, "speed": 140, "features": 130}
GRACE = 5


def say(name, result, passed=True):
    print(json.dumps([name, result, passed]), flush=True)


def count_waits():
    from tests.device.jobs import FLOAT16, JOBS, plain_loop
    from tests.device.support import IS_LIKE_CUDA, waits_per_step

    if not IS_LIKE_CUDA:
        return say("Waits per step", "skipped: only CUDA counts them")
    waits = {name: waits_per_step(job)[0] for name, job in JOBS.items()}
    waiting = ", ".join(f"{count:.2g} with {name}" for name, count in waits.items() if count)
    say(f"Waits per step, {len(waits)} jobs", waiting or "0", not waiting)
    ours, plain = waits_per_step(FLOAT16)[0], waits_per_step(lambda steps: plain_loop(steps, mixed=True))[0]
    say("Waits per step, float16", f"{ours:.2g}; the plain loop has {plain:.2g}", ours <= plain)


def jobs_to_time(is_rehearsal):
    """The workloads of speed.py on made-up rows, since there may be no MNIST, and two large models."""
    from torchvision.models import resnet50
    from workloads import WORKLOADS, Job, documents

    def noise(*shape):
        return lambda root, train, rows: [torch.rand(rows, *shape), torch.arange(rows) % 10]

    readers = {"arrays": noise(1, 28, 28), "cnn": noise(1, 28, 28), "lstm": noise(28, 28)}
    jobs = {name: dataclasses.replace(WORKLOADS[name][0], read=read) for name, read in readers.items()}
    jobs |= {name: WORKLOADS[name][0] for name in ("tabular", "text")}
    jobs = {name: dataclasses.replace(job, rows=300 * job.batch_size) for name, job in jobs.items()}
    side = 32 if is_rehearsal else 224
    jobs["ResNet-50"] = Job(lambda: resnet50(num_classes=10), noise(3, side, side), rows=640, test_rows=640)
    if find_spec("transformers"):
        jobs["DistilBERT"] = Job(distilbert, documents, rows=1600, test_rows=1600)
    if is_rehearsal:
        jobs = {
            name: dataclasses.replace(job, rows=4, test_rows=4, batch_size=2) for name, job in jobs.items()
        }
    return jobs


def distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    class Logits(DistilBertForSequenceClassification):
        def forward(self, words):
            return super().forward(words).logits

    return Logits(DistilBertConfig(num_labels=10))


def seconds_of(kind, job, device, train, test):
    """Of a whole `fit` of two epochs, and of a warm `evaluate`."""

    def timed(call):
        contender.wait()
        start = time.perf_counter()
        call()
        contender.wait()
        return time.perf_counter() - start

    torch.manual_seed(0)
    contender = kind(job, job.module(), device)
    fit = timed(lambda: contender.fit(train, 2, lambda: None))
    return fit, min(timed(lambda: contender.evaluate(test)) for _ in range(2))


def time_jobs(is_rehearsal):
    from workloads import PlainLoop, Torchfit

    from torchfit._base.devices import ABILITIES, abilities, accelerator

    device = accelerator()
    default = abilities(device)
    variants = {"": default}
    if default.has_graphs and not default.is_proven:
        variants["; with graphs: "] = default._replace(is_proven=True)
    for name, job in jobs_to_time(is_rehearsal).items():
        data = job.data(None, True), job.data(None, False)
        few = [[column[: 2 * job.batch_size] for column in part] for part in data]
        for kind in (PlainLoop, Torchfit):  # kernels are loaded on their first use
            seconds_of(kind, job, device, *few)
        plain, result = seconds_of(PlainLoop, job, device, *data), ""
        for label, ABILITIES[device.type] in variants.items():
            ours = seconds_of(Torchfit, job, device, *data)
            result += f"{label}fit {plain[0] / ours[0]:.2f}x, evaluate {plain[1] / ours[1]:.2f}x"
        say(f"{name}, against the plain loop", result)


def run(arguments, seconds, log):
    """The output of a Python process, and why it did not finish, if it did not."""
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    if "pytest" in arguments:  # whose workers would fight over the cores
        variables["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], cwd=ROOT, env=variables, stdout=output, stderr=log
        )
        try:
            trouble = f"exit status {code}" if (code := process.wait(seconds - GRACE)) else None
        except subprocess.TimeoutExpired:
            trouble = f"stopped after {seconds:.0f} s"
            with suppress(subprocess.TimeoutExpired, ValueError):  # Windows cannot send it
                process.send_signal(signal.SIGINT)  # upon which pytest reports what it has run
                process.wait(GRACE)
        finally:
            process.kill()
        output.seek(0)
        print(text := output.read(), file=log, flush=True)
    return text, trouble


def run_tests(name, arguments, seconds, options, log):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        settings = ["-q", "--tb=short", "--skip-missing", f"--junitxml={report}", *options.passed_on]
        _, trouble = run(["-m", "pytest", *settings, *arguments], seconds, log)
        if not report.exists():
            return [[name, trouble, False]]
        suite = ElementTree.parse(report).find("testsuite")
    total, skipped, *wrong = (int(suite.get(key)) for key in ("tests", "skipped", "failures", "errors"))
    passed = total - skipped - sum(wrong)
    return [
        [
            name,
            f"{passed} passed, {sum(wrong)} failed, {skipped} skipped" + f"; {trouble}" * bool(trouble),
            not trouble,
        ]
    ]


def run_part(part, seconds, options, log):
    """Its rows of the table: a name, a result, and whether that is a pass."""
    apart = [f"--ignore={path}" for path in UNPROVEN]
    # An accelerator idles through most of these tests, so several processes share it.
    workers = [f"--numprocesses={min(os.cpu_count(), 8)}"] if find_spec("xdist") else []
    tests = {
        "device": ("Device tests", ["tests/device", *apart, *workers]),
        "unproven": ("Graphs and data on the device", UNPROVEN),
        "features": (
            "Docs and features",
            ["@tests/device/features.txt", "--ignore=tests/device", *apart, *workers],
        ),
    }
    if part in tests:
        return run_tests(*tests[part], seconds, options, log)
    text, trouble = run([Path(__file__).resolve(), f"--only={part}", *options.passed_on], seconds, log)
    rows = [json.loads(line) for line in text.splitlines() if line.startswith('["')]
    return rows + [[part, trouble, False]] * bool(trouble)


def describe_machine(options):
    device = torch.accelerator.current_accelerator(check_available=True)
    if options.simulate:
        name = f"A simulated device like {options.simulate}, whose times mean nothing"
    elif device is None:
        sys.exit("This machine has no accelerator. Rehearse with --simulate=cuda.")
    else:
        name = getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
    return f"{name}; torch {torch.__version__}; Python {platform.python_version()} on {platform.system()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=SECONDS, help=f"any of {', '.join(SECONDS)} (default: all)"
    )
    parser.add_argument("--simulate", choices=["cuda", "mps"], help="rehearse on the simulated device")
    parser.add_argument("--output", type=Path, default=".", help="the folder for gpu-check.md and its log")
    parser.add_argument("--only", choices=["waits", "speed"], help="run this part here, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(SECONDS):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(SECONDS)}")
    if missing := [name for name in ("pytest", "torchvision", "tqdm") if not find_spec(name)]:
        parser.error(f"it needs {' and '.join(missing)}")
    options.passed_on = [f"--simulate={options.simulate}"] if options.simulate else []
    if options.only:
        if options.simulate:
            from tests.device import simulated

            simulated.install(options.simulate)
        return count_waits() if options.only == "waits" else time_jobs(bool(options.simulate))

    lines, passed = [describe_machine(options), "", "| Check | Result | |", "|---|---|---|"], True
    print(*lines, sep="\n", flush=True)
    # Fewer parts share the whole time among them.
    deadline, stretch = time.monotonic(), sum(SECONDS.values()) / sum(map(SECONDS.get, options.parts))
    with (options.output / "gpu-check.log").open("w", encoding="utf-8") as log:
        for part in options.parts:
            deadline += SECONDS[part] * stretch
            for name, result, is_fine in run_part(part, deadline - time.monotonic(), options, log):
                lines.append(f"| {name} | {result} | {'' if is_fine else 'FAILED'} |")
                print(lines[-1], flush=True)
                passed = passed and is_fine
            (options.output / "gpu-check.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
