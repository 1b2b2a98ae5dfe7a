"""Search for a classifier's settings with Optuna, prune the poor trials, and track each one in MLflow."""

import argparse
from pathlib import Path

import mlflow
import optuna
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler
from torch import nn

import torchfit
from torchfit import callbacks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", type=Path, help="holds numbers, and one column of classes")
parser.add_argument("--target", default="target", help="the column of classes")
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--output", type=Path, default="runs/search")
args = parser.parse_args()
args.output.mkdir(parents=True, exist_ok=True)

# The digits that come with scikit-learn stand in for your table.
table = load_digits(as_frame=True).frame if args.csv is None else pd.read_csv(args.csv)
table = table.dropna(subset=args.target)
labels, classes = pd.factorize(table.pop(args.target), sort=True)
parts = torchfit.split(table, labels, fractions=(0.6, 0.2, 0.2))
scaler = StandardScaler().fit(parts[0].x)
train, validation, test = ((scaler.transform(part.x), part.y) for part in parts)


def build_model(trial: optuna.trial.BaseTrial) -> torchfit.Model:
    torchfit.set_random_seed(0)  # Trials then differ by their settings alone.
    width = trial.suggest_int("width", 16, 256, log=True)
    dropout = nn.Dropout(trial.suggest_float("dropout", 0.0, 0.5))
    layers = nn.Linear(table.shape[1], width), nn.ReLU(), dropout, nn.Linear(width, len(classes))
    model = torchfit.Model(nn.Sequential(*layers))
    rate = trial.suggest_float("learning_rate", 1e-4, 1e-1, log=True)
    model.compile("adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"], learning_rate=rate)
    return model


def objective(trial: optuna.Trial) -> float:
    model = build_model(trial)
    tracking = [callbacks.OptunaPruning(trial, "val_loss"), callbacks.MLflow()]
    history = model.fit(
        *train, args.batch_size, args.epochs, verbose=0, validation_data=validation, callbacks=tracking
    )
    model.save_weights(args.output / f"trial-{trial.number}.pt")
    return history.history["val_loss"][-1]


store = f"sqlite:///{args.output.resolve().as_posix()}/mlflow.db"
mlflow.set_tracking_uri(store)
mlflow.set_experiment("search")
pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=1)
study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
with mlflow.start_run(run_name="study"):
    study.optimize(objective, n_trials=args.trials, catch=[torchfit.NonFiniteError])
    best = build_model(study.best_trial)
    best.load_weights(args.output / f"trial-{study.best_trial.number}.pt")
    scores = best.evaluate(*test, return_dict=True, callbacks=[callbacks.MLflow()])

print(f"Trial {study.best_trial.number} is the best, with {study.best_params}.")
print(f"Test accuracy: {scores['accuracy']:.1%}. To see the trials: mlflow ui --backend-store-uri {store}")
