"""Classify the rows of a CSV file that has text and missing values, and tune the decision threshold."""

import argparse
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import torchfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", type=Path)
parser.add_argument("--target", default="churned", help="the column to predict")
parser.add_argument("--positive", default="yes", help="the target's value in the rows to find")
parser.add_argument("--text", nargs="*", default=[], help="the columns of free text")
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--output", type=Path, default="runs/csv")
args = parser.parse_args()
args.output.mkdir(parents=True, exist_ok=True)

if args.csv is None:  # Made-up customers stand in for your table.
    args.csv, args.text, random = args.output / "stand-in.csv", ["note"], np.random.default_rng(0)
    months, plan = random.integers(1, 60, 8000), random.choice(["free", "plus", "team"], 8000)
    note = random.choice(["works well", "asked for a refund", "too slow", "asked for more seats"], 8000)
    risk = 2 * (note == "asked for a refund") + (plan == "free") - months / 15 + random.normal(size=8000)
    made = pd.DataFrame({"months": months, "plan": plan, "note": note}).mask(random.random((8000, 3)) < 0.1)
    made.assign(churned=np.where(risk > 0.7, "yes", "no")).to_csv(args.csv, index=False)

table = pd.read_csv(args.csv, dtype=dict.fromkeys([args.target, *args.text], str))
table = table.dropna(subset=args.target).fillna(dict.fromkeys(args.text, ""))
target = table.pop(args.target)
labels = target == args.positive
if labels.nunique() < 2:
    parser.error(f"--positive must match some rows, but not all. The target has {list(target.unique()[:5])}.")
categories = table.select_dtypes(exclude="number").columns.difference(args.text)

train, validation, test = torchfit.split(table, labels, fractions=(0.6, 0.2, 0.2))
numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
encoder = make_column_transformer(
    (numbers, make_column_selector(dtype_include="number")),
    (OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=5), categories),
    *[(TfidfVectorizer(max_features=5000), column) for column in args.text],
).fit(train.x)
x_train, x_validation, x_test = (encoder.transform(part.x) for part in (train, validation, test))

torchfit.set_random_seed(0)
network = nn.Sequential(nn.Linear(x_train.shape[1], args.width), nn.ReLU(), nn.Linear(args.width, 1))
model = torchfit.Model(network)
model.compile("adam", loss="binary_crossentropy", metrics=["auc"], learning_rate=0.01)
history = model.fit(
    x_train,
    train.y,
    batch_size=args.batch_size,
    epochs=args.epochs,
    validation_data=(x_validation, validation.y),
    callbacks=[torchfit.callbacks.EarlyStopping(patience=3, restore_best_weights=True)],
)

precision, recall, thresholds = precision_recall_curve(validation.y, model.predict_proba(x_validation)[:, 0])
f1 = 2 * precision * recall / (precision + recall).clip(1e-12)
threshold = float(thresholds[f1.argmax()])

chances = model.predict_proba(x_test)[:, 0]
tuned, untuned = f1_score(test.y, chances >= threshold), f1_score(test.y, chances >= 0.5)
print(f"Test F1: {tuned:.3f} at the tuned threshold {threshold:.3f}, and {untuned:.3f} at 0.5.")
model.save_weights(args.output / "model.pt")
joblib.dump({"encoder": encoder, "threshold": threshold}, args.output / "encoder.joblib")
