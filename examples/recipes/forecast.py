"""Forecast a series, compare that with a naive forecast, and get a spread from Monte Carlo dropout."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

import torchfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", type=Path, help="has one row for each point in time")
parser.add_argument("--time", default="date", help="the column of dates, written as in 2024-01-31")
parser.add_argument("--target", default="sales", help="the column to forecast")
parser.add_argument("--window", type=int, default=28, help="how many past values the model sees")
parser.add_argument("--horizon", type=int, default=7, help="how many values it forecasts")
parser.add_argument("--season", type=int, default=7, help="the naive forecast repeats so many last values")
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--draws", type=int, default=50, help="how many forecasts make the spread")
parser.add_argument("--output", type=Path, default="runs/forecast")
args = parser.parse_args()
if args.season > args.window:
    parser.error("--season must not be longer than --window.")
args.output.mkdir(parents=True, exist_ok=True)

if args.csv is None:  # A trend, a weekly rhythm and noise stand in for your series.
    args.csv, days = args.output / "stand-in.csv", np.arange(900)
    sales = 200 + days / 10 + 20 * np.sin(2 * np.pi * days / 7) + np.random.default_rng(0).normal(0, 5, 900)
    pd.DataFrame({"date": pd.date_range("2022-01-01", periods=900), "sales": sales}).to_csv(args.csv)

table = pd.read_csv(args.csv, index_col=args.time, parse_dates=True, date_format="ISO8601")
series = table[args.target].sort_index().astype(float)
step = pd.DatetimeIndex(series.index, freq="infer").freq
if step is None or series.hasnans:
    parser.error("The series needs one value at each of evenly spaced times. Resample it, and fill its gaps.")

windows = sliding_window_view(series.to_numpy(), args.window + args.horizon)
past, future = windows[:, : args.window], windows[:, args.window :]
# With this gap, no value is a target in two parts.
train, validation, test = torchfit.split(past, future, (0.7, 0.15, 0.15), shuffle=False, gap=args.horizon - 1)


class Forecaster(nn.Module):
    """Forecasts the distance from the window's mean, so it follows a trend to levels that it never saw."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.layers = nn.Sequential(
            nn.Linear(args.window, args.width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(args.width, args.horizon),
        )

    def forward(self, past: Tensor) -> Tensor:
        level = past.mean(1, keepdim=True)
        return level + self.scale * self.layers((past - level) / self.scale)


torchfit.set_random_seed(0)
model = torchfit.Model(Forecaster(scale=float(past[train.indices].std())))
model.compile("adam", loss="mae", learning_rate=3e-3)
stopping = torchfit.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
history = model.fit(
    train, batch_size=args.batch_size, epochs=args.epochs, validation_data=validation, callbacks=[stopping]
)

actual = future[test.indices]
naive = past[test.indices][:, np.arange(args.horizon) % args.season - args.season]
error, naive_error = model.evaluate(test), np.abs(naive - actual).mean()
print(f"Test MAE: {error:.2f}, against {naive_error:.2f} for the naive forecast.")

draws = np.stack([model.predict(test, dropout=True, verbose=0) for _ in range(args.draws)])
low, high = np.quantile(draws, [0.05, 0.95], axis=0)
coverage = ((low <= actual) & (actual <= high)).mean()
# Dropout shows the model's doubt, and not the noise in the data, so expect less than 90%.
print(
    f"The middle 90% of the draws is {(high - low).mean():.2f} wide, and holds {coverage:.0%} of the values."
)

upcoming = model.predict(series.to_numpy()[None, -args.window :], verbose=0)[0]
times = pd.date_range(series.index[-1], periods=args.horizon + 1, freq=step, name=args.time)[1:]
pd.Series(upcoming, times, name=args.target).to_csv(args.output / "forecast.csv")
print(f"The next {args.horizon} values are in {args.output / 'forecast.csv'}.")
