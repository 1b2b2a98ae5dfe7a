"""A tracked job that breaks off, resumes and is then pruned. It runs replicated, and then sharded."""

import contextlib
import os
import pickle
from pathlib import Path

import optuna

from tests.callbacks.trackers import Raise, compiled, mlflow_runs, mlflow_values, train
from torchfit.callbacks import BackupAndRestore, MLflow, OptunaPruning

RANK = int(os.environ["RANK"])


def tracked(shard):
    def callbacks():
        return MLflow(tracking_uri=Path(f"store-{shard}"), update_freq=2), BackupAndRestore("backup")

    with contextlib.suppress(InterruptedError):
        train(compiled(shard=shard), *callbacks(), Raise(11))
    train(compiled(shard=shard), *callbacks())

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=1))
    model, pruning = compiled(shard=shard), OptunaPruning(None if RANK else study.ask())
    with contextlib.suppress(optuna.TrialPruned):
        train(model, pruning, *callbacks())
        return None
    return model.history.epoch, [] if RANK else [
        (run.info.status, mlflow_values(run)) for run in mlflow_runs()
    ]


if __name__ == "__main__":
    Path(f"results-{RANK}.pickle").write_bytes(pickle.dumps([tracked(False), tracked(True)]))
