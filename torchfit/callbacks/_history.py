"""The record of a `fit`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchfit._base.contracts import Direction, Logs
from torchfit._base.tree import map_tensors, to_numpy
from torchfit.callbacks._base import Callback, as_number, on_host
from torchfit.callbacks._monitor import direction_of
from torchfit.errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


def new_figure(width: float, height: float) -> Figure:
    pyplot = require("matplotlib.pyplot", "Plotting")
    from torchfit.callbacks._figure import ShownOnce

    figure: Figure = pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=ShownOnce)
    return figure


def storable(value: Any) -> Any:
    """Anything can be logged, so all but numbers and their arrays is saved as text, which cannot fail."""
    if isinstance(value, Mapping):
        return {storable(key): storable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(storable, value))
    if not isinstance(value, np.ndarray):
        value = on_host(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return np.asarray(value)  # A file holds no subclass, such as a masked array.
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


class History(Callback):
    """What `fit` returns: `.history` maps each log key to its values, and `.epoch` lists the epochs from 0.

    A key has a value only for the epochs that logged it, so with `validation_freq` the `val_` lists are
    shorter. `plot` and `to_dataframe` put each value at its own epoch.

    As in Keras it holds the epochs of one call. `.earlier` is the History of those before `initial_epoch`.
    """

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: list[int] = []
        self.params = {}
        self.initial_epoch = 0
        self.earlier: History | None = None
        # The epoch and the digest of the weights that EarlyStopping put back as the `fit` ended.
        self.restored: tuple[int, str] | None = None
        self._compiled_at = 0  # the first epoch under the present settings of `compile`
        self._rows: dict[str, list[int]] = {}  # each value's position in `epoch`
        self._declared: dict[str, Direction | None] = {}
        self._ending: tuple[int, Logs] | None = None

    def __repr__(self) -> str:
        return f"<History of {len(self.epoch)} epochs: {', '.join(self.history)}>"

    def on_log_keys(self, keys: Mapping[str, Direction | None], complete: bool) -> None:
        self._declared.update(keys)

    def follow(self, previous: History | None, initial_epoch: int, compiled_at: int) -> None:
        """Take over what `previous`, and those before it, know of the epochs before `initial_epoch`."""
        self.initial_epoch = initial_epoch
        self._compiled_at = compiled_at
        self.earlier = None
        if previous is None or not initial_epoch:
            return
        earlier = History()
        for epoch, logs in (previous.earlier_logs() | previous._logs_by_epoch()).items():
            if epoch < initial_epoch:
                earlier.on_epoch_end(epoch, logs)
        # If the previous `fit` failed at its start, these are known only to the History before it.
        before = previous.earlier or History()
        earlier._declared = before._declared | previous._declared
        earlier.restored = previous.restored or before.restored
        self.earlier = earlier

    def earlier_logs(self, *, since_compile: bool = False) -> dict[int, Logs]:
        """The logs of the epochs before `initial_epoch`, by epoch."""
        logs = self.earlier._logs_by_epoch() if self.earlier else {}
        return {epoch: one for epoch, one in logs.items() if not since_compile or epoch >= self._compiled_at}

    def _logs_by_epoch(self) -> dict[int, Logs]:
        columns = {key: self._by_row(key) for key in self.history}
        return {
            epoch: {key: values[row] for key, values in columns.items() if row in values}
            for row, epoch in enumerate(self.epoch)
        }

    def expect(self, epoch: int, logs: Logs) -> None:
        """Note an epoch that is ending. A checkpoint is saved before `on_epoch_end`, but must hold it."""
        self._ending = epoch, logs

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._ending = None
        for key, value in (logs or {}).items():
            self.history.setdefault(key, []).append(on_host(value))
            self._rows.setdefault(key, []).append(len(self.epoch))
        self.epoch.append(epoch)

    def on_teardown(self) -> None:
        self._ending = None

    def state_dict(self) -> dict[str, Any]:
        if self._ending is None:
            return self._state()
        ahead = History()
        ahead.load_state_dict(self._state())
        ahead.on_epoch_end(*self._ending)
        return ahead._state()

    def _state(self) -> dict[str, Any]:
        return {
            "history": storable(self.history),
            "epoch": list(self.epoch),
            "rows": {key: list(rows) for key, rows in self._rows.items()},
            "directions": dict(self._declared),
            "params": storable(self.params),
            "earlier": self.earlier and self.earlier._state(),
            "restored": self.restored,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The files of release 0.1.0 hold logged arrays as tensors.
        self.history = {key: map_tensors(to_numpy, list(values)) for key, values in state["history"].items()}
        self.epoch = list(state["epoch"])
        self._rows = {key: list(rows) for key, rows in state["rows"].items()}
        self._declared = {**state["directions"], **self._declared}
        self.params = self.params or dict(state["params"])
        self.restored = state.get("restored")
        if state.get("earlier"):
            self.earlier = History()
            self.earlier.load_state_dict(state["earlier"])

    def to_dataframe(self) -> DataFrame:
        """One row per epoch, indexed as `.epoch` is, with NaN where a key was not logged."""
        pandas = require("pandas", "History.to_dataframe")
        columns = {key: pandas.Series(self._by_row(key)) for key in self.history}
        frame = pandas.DataFrame(columns, index=range(len(self.epoch)))
        return frame.set_axis(pandas.Index(self.epoch, name="epoch"))

    def plot(self) -> Figure:
        """Draw one panel per metric, with its training and validation curves and its best epoch."""
        names = list(dict.fromkeys(key.removeprefix("val_") for key in self.history if self._curve(key)))
        if not names:
            raise ValueError("This History has nothing to plot, since no epoch has ended.")
        rows = math.ceil(len(names) / 3)
        columns = math.ceil(len(names) / rows)
        figure = new_figure(4.4 * columns, 3.3 * rows)
        for position, name in enumerate(names, start=1):
            self._draw(figure.add_subplot(rows, columns, position), name)
        return figure

    def _by_row(self, key: str) -> dict[int, Any]:
        values = self.history.get(key, [])
        return dict(zip(self._rows.get(key, range(len(self.epoch))), values, strict=False))

    def _curve(self, key: str) -> list[tuple[int, float]]:
        """The key's numbers by epoch, counted from 1 as in the progress lines."""
        numbers = {row: as_number(value) for row, value in self._by_row(key).items()}
        return [(self.epoch[row] + 1, number) for row, number in numbers.items() if number is not None]

    def _best(self, key: str) -> tuple[int, float] | None:
        """The first of the best points of the key's curve, if its direction is known."""
        direction = direction_of(key, self._declared)
        if direction is None:
            return None
        points = [(epoch, value) for epoch, value in self._curve(key) if not math.isnan(value)]
        choose = min if direction == "min" else max
        return choose(points, key=lambda point: point[1], default=None)

    def _draw(self, axes: Axes, name: str) -> None:
        for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if curve := self._curve(key):
                marker = "." if len(curve) <= 50 else ""
                axes.plot(*zip(*curve, strict=True), marker=marker, color=colour, label=label)
        if best := self._best(f"val_{name}") or self._best(name):
            label = f"best: {best[1]:.4g} at epoch {best[0]}"
            axes.plot(*best, "o", markersize=10, fillstyle="none", color="C3", label=label)
        axes.set_title(name, parse_math=False, usetex=False)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
