"""Time `fit` with each tracker beside a plain loop that logs the same values to the same library as often.

Each time includes opening and ending the run. The contenders take turns, and the medians are shown. MLflow
writes to a local SQLite store and W&B is offline, so nothing leaves the machine. The last column is `fit`
with no tracker, which shows what tracking itself costs.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

import torchfit
from torchfit import callbacks

BATCH_SIZE, EPOCHS, RATE = 32, 5, 1e-3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


@contextmanager
def plain_mlflow(settings):
    import mlflow

    with mlflow.start_run():
        mlflow.log_params(settings)
        yield lambda values, axis, number: mlflow.log_metrics(values, number)


@contextmanager
def plain_wandb(settings):
    import wandb

    with wandb.init(config=settings) as run:
        run.define_metric("step/*", step_metric="global_step")
        yield lambda values, axis, number: run.log(values | {axis: number})


@contextmanager
def plain_tensorboard(settings):
    from torch.utils.tensorboard import SummaryWriter

    def log(values, axis, number):
        for key, value in values.items():
            writer.add_scalar(key, value, number)

    with SummaryWriter(tempfile.mkdtemp(dir=".")) as writer:
        writer.add_text("settings", str(settings))
        yield log


def new_trial():
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.create_study().ask()


@contextmanager
def plain_optuna(settings):
    def log(values, axis, number):
        trial.report(values["loss"], number)
        assert not trial.should_prune()

    trial = new_trial()
    yield log


def plain_loop(x, y, tracker, every):
    module, step = network(), 0
    optimizer = torch.optim.Adam(module.parameters(), RATE)
    settings = {"loss": "crossentropy", "batch_size": BATCH_SIZE, "epochs": EPOCHS, **optimizer.defaults}
    with tracker(settings) as log:
        for epoch in range(EPOCHS):
            total, rows, since = torch.zeros(()), 0, time.perf_counter()
            for batch in torch.randperm(len(x)).split(BATCH_SIZE):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(module(x[batch]), y[batch])
                loss.backward()
                total += loss.detach() * len(batch)
                step, rows = step + 1, rows + len(batch)
                if every and step % every == 0:
                    norm = nn.utils.get_total_norm([one.grad for one in module.parameters()])
                    values = {
                        "step/loss": loss.item(),
                        "step/learning_rate": optimizer.param_groups[0]["lr"],
                        "step/gradient_norm": norm.item(),
                        "step/rows_per_second": rows / (time.perf_counter() - since),
                    }
                    rows, since = 0, time.perf_counter()
                    log(values, "global_step", step)
                optimizer.step()
            log({"loss": total.item() / len(x), "learning_rate": RATE}, "epoch", epoch)


def fit(x, y, make_callback):
    model = torchfit.Model(network(), "cpu")
    model.compile("adam", nn.CrossEntropyLoss(), learning_rate=RATE)
    model.fit(x, y, BATCH_SIZE, EPOCHS, verbose=0, callbacks=make_callback())


def contenders(every):
    """For each library: what makes its callback, its plain form, and how often that logs a step."""
    return {
        "MLflow": (lambda: callbacks.MLflow(update_freq=every), plain_mlflow, every),
        "WandB": (lambda: callbacks.WandB(update_freq=every), plain_wandb, every),
        "TensorBoard": (
            lambda: callbacks.TensorBoard(tempfile.mkdtemp(dir="."), update_freq=every),
            plain_tensorboard,
            every,
        ),
        "OptunaPruning": (lambda: callbacks.OptunaPruning(new_trial(), "loss"), plain_optuna, None),
    }


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(rows, every, repeats):
    x, y = torch.randn(rows, 64), torch.randint(10, (rows,))
    for name, (make_callback, tracker, frequency) in contenders(every).items():
        runs = [
            partial(plain_loop, tracker=tracker, every=frequency),
            partial(fit, make_callback=make_callback),
            partial(fit, make_callback=list),
        ]
        for run in runs:  # The first run imports the library and sets its store up.
            run(x[:1000], y[:1000])
        times = [[seconds(partial(run, x, y)) for run in runs] for _ in range(repeats)]
        plain, ours, untracked = map(statistics.median, zip(*times, strict=True))
        print(
            f"| {name} | {rows:,} | {plain:.2f} s | {ours:.2f} s | {plain / ours:.2f}x | {untracked:.2f} s |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="the usual size; ten times that follows")
    parser.add_argument("--every", type=int, default=50, help="batches from one logged step to the next")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, start = parser.parse_args(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{folder}/runs.db", MLFLOW_DISABLE_TELEMETRY="true")
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        os.environ.update({f"WANDB_{name}DIR": folder for name in ("", "CACHE_", "CONFIG_", "DATA_")})
        print("| Callback | Rows | Plain loop | fit | Speed-up | fit, untracked |\n|---|---|---|---|---|---|")
        for rows in (arguments.rows, 10 * arguments.rows):
            compare(rows, arguments.every, arguments.repeats)
        os.chdir(start)


if __name__ == "__main__":
    main()
