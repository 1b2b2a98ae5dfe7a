"""The charts of a report. Each draws on the axes that it is given."""

from __future__ import annotations

import io
import math
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchfit.callbacks._history import new_figure
from torchfit.errors import ignored_warnings, require
from torchfit.reports._page import HTML_PURPOSE, ROWS_SHOWN, label, p_value, scalars, weakest_first

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from scipy.sparse import coo_array, csr_array

    from torchfit.losses._criterion import Array
    from torchfit.reports._results import Calibration, Comparison, Curve, Report, Residuals

WIDTH, HEIGHT = 4.8, 4.2
_CURVES_SHOWN = 10
_GUIDE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1, "zorder": 0}
# A name such as "$5 to $9" must not be read as a formula.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
# The settings of matplotlib belong to the whole process, so threads take turns to change them.
_SETTINGS_LOCK = threading.Lock()


class Chart(NamedTuple):
    title: str
    draw: Callable[[Axes], None]

    def on(self, axes: Axes) -> None:
        axes.set_title(self.title, **_LITERAL)
        axes.spines[["top", "right"]].set_visible(False)
        self.draw(axes)

    def as_svg(self) -> bytes:
        figure = require("matplotlib.figure", HTML_PURPOSE).Figure((WIDTH, HEIGHT), layout="constrained")
        self.on(figure.add_subplot())
        content = io.BytesIO()
        # Names stay text, so that the browser finds a font for any script that matplotlib's own font lacks.
        settings = {"svg.fonttype": "none", "svg.hashsalt": "torchfit", "svg.image_inline": True}
        with (
            _SETTINGS_LOCK,
            require("matplotlib", HTML_PURPOSE).rc_context(settings),
            ignored_warnings("Glyph .* missing|Matplotlib currently does not support"),
        ):
            figure.savefig(content, format="svg", dpi=150, metadata={"Date": None})
        return content.getvalue()


def together(charts: list[Chart]) -> Figure:
    rows = math.ceil(len(charts) / 3) or 1
    columns = math.ceil(len(charts) / rows) or 1
    figure = new_figure(WIDTH * columns, HEIGHT * rows)
    for position, chart in enumerate(charts, 1):
        chart.on(figure.add_subplot(rows, columns, position))
    return figure


def of_report(report: Report, confusion: csr_array) -> list[Chart]:
    charts = []
    names = list(report.per_class)
    if names and report.task != "multi-label":
        if len(names) <= ROWS_SHOWN:
            charts.append(Chart("Confusion matrix", partial(_matrix, confusion.toarray(), names)))
        else:
            charts.append(Chart("Commonest confusions", partial(_confusions, confusion.tocoo(), names)))
    if names:
        weakest = weakest_first(report.per_class)
        scores = {name: report.per_class[name]["f1"] for name in weakest[:ROWS_SHOWN]}
        title = "F1 by class" if len(names) <= ROWS_SHOWN else f"F1 of the {ROWS_SHOWN} weakest classes"
        charts.append(Chart(title, partial(_intervals, scores, None)))
        curves: Mapping[str, Curve] = report.curves
        which = ""
        if len(curves) > _CURVES_SHOWN:
            chosen = [name for name in weakest if name in curves][:_CURVES_SHOWN]
            curves = {name: curves[name] for name in chosen}
            which = ", weakest classes"
        if curves:
            charts.append(Chart(f"ROC{which}", partial(_roc, curves)))
            charts.append(Chart(f"Precision and recall{which}", partial(_precision_recall, curves)))
    if report.calibration is not None:
        title = f"Calibration, expected error {report.calibration.error:.3f}"
        charts.append(Chart(title, partial(_calibration, report.calibration)))
    if report.residuals is not None:
        charts.append(Chart("Target against prediction", partial(_fit, report.residuals)))
        charts.append(Chart("Residual against prediction", partial(_residuals, report.residuals)))
        charts.append(Chart("Residuals", partial(_histogram, report.residuals)))
    overall = dict(scalars(report.metrics))
    if report.by_group and overall:
        key = next((key for key in ("accuracy", "mae") if key in overall), next(iter(overall)))
        results = {name: dict(scalars(metrics))[key] for name, metrics in report.by_group.items()}
        largest = set(sorted(results, key=lambda name: -report.rows_by_group[name])[:ROWS_SHOWN])
        title = f"{key} by subgroup" if len(results) <= ROWS_SHOWN else f"{key} of the largest subgroups"
        results = {name: result for name, result in results.items() if name in largest}
        charts.append(Chart(title, partial(_intervals, results, overall[key].value)))
    return charts or [Chart("Metrics", partial(_intervals, overall, None))]


def of_comparison(comparison: Comparison) -> list[Chart]:
    results = {f"{key}, p {p_value(result.p_value)}": result for key, result in scalars(comparison.metrics)}
    return [Chart("Model b minus model a", partial(_intervals, results, 0.0))]


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names, fontsize=8, **_LITERAL)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)


def _intervals(results: Mapping[str, Any], guide: float | None, axes: Axes) -> None:
    values, lows, highs = np.array([result[:3] for result in results.values()]).reshape(-1, 3).T
    axes.hlines(range(len(values)), lows, highs, linewidth=2, alpha=0.5)
    axes.plot(values, range(len(values)), "o")
    for row in np.flatnonzero(np.isnan(values)).tolist():
        axes.text(0.02, row, "undefined", transform=axes.get_yaxis_transform(), va="center", color="0.5")
    if guide is not None:
        axes.axvline(guide, **_GUIDE)
    _name_rows(axes, [label(name, 24) for name in results])


def _matrix(counts: Array, names: list[str], axes: Axes) -> None:
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    size = min(10, 330 / len(names) / max(len(str(counts.max())), 3))
    for true, predicted in np.argwhere(counts).tolist():
        colour = "white" if shares[true, predicted] > 0.6 else "black"
        axes.text(predicted, true, counts[true, predicted], ha="center", va="center", size=size, color=colour)
    names = [label(name, 16) for name in names]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    style = _LITERAL | slant if max(map(len, names)) > 2 else _LITERAL
    axes.set_xticks(range(len(names)), names, fontsize=8, **style)
    _name_rows(axes, names)
    axes.set(xlabel="predicted class", ylabel="true class")


def _confusions(cells: coo_array, names: list[str], axes: Axes) -> None:
    wrong = np.flatnonzero((cells.row != cells.col) & (cells.data > 0))
    top = wrong[np.argsort(-cells.data[wrong], kind="stable")[:ROWS_SHOWN]]
    axes.barh(range(len(top)), cells.data[top])
    _name_rows(axes, [f"{label(names[cells.row[i]], 16)} as {label(names[cells.col[i]], 16)}" for i in top])
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="count")


def _lines(points: Mapping[str, tuple[Array, Array]], corner: Any, axes: Axes, **style: Any) -> None:
    lines = [axes.plot(x, y, linewidth=1.2, **style)[0] for x, y in points.values()]
    legend = axes.legend(lines, ["name"] * len(lines), fontsize=8, loc=corner)
    # Named afterwards, since some releases drop a legend entry that starts with an underscore.
    for text, name in zip(legend.get_texts(), points, strict=True):
        text.set(text=label(name, 24), **_LITERAL)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _roc(curves: Mapping[str, Curve], axes: Axes) -> None:
    points = {name: (np.r_[0, c.false_positive_rate], np.r_[0, c.recall]) for name, c in curves.items()}
    _lines(points, "lower right", axes)
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.set(xlabel="false positive rate", ylabel="true positive rate")


def _precision_recall(curves: Mapping[str, Curve], axes: Axes) -> None:
    points = {name: (np.r_[0, c.recall], np.r_[c.precision[0], c.precision]) for name, c in curves.items()}
    _lines(points, "best", axes, drawstyle="steps-pre")
    axes.set(xlabel="recall", ylabel="precision")


def _calibration(calibration: Calibration, axes: Axes) -> None:
    shares = calibration.support / calibration.support.sum()
    centres = (np.ceil(calibration.predicted * 10).clip(1) - 0.5) / 10
    axes.bar(centres, shares, width=0.09, color="0.88", zorder=0, label="share of predictions")
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.plot(calibration.predicted, calibration.observed, "o-", label="observed frequency")
    axes.legend(fontsize=8, loc="best")
    axes.set(xlabel="predicted probability", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _scatter(x: Array, y: Array, axes: Axes) -> None:
    axes.scatter(x, y, s=10, alpha=0.6 if len(x) < 1000 else 0.25, linewidths=0, rasterized=True)


def _fit(residuals: Residuals, axes: Axes) -> None:
    _scatter(residuals.prediction, residuals.prediction + residuals.residual, axes)
    ends = axes.get_xlim()
    axes.plot(ends, ends, **_GUIDE)
    axes.set(xlabel="prediction", ylabel="target")


def _residuals(residuals: Residuals, axes: Axes) -> None:
    _scatter(residuals.prediction, residuals.residual, axes)
    axes.axhline(0, **_GUIDE)
    axes.set(xlabel="prediction", ylabel="target - prediction")


def _histogram(residuals: Residuals, axes: Axes) -> None:
    # In float32, so that residuals which differ by rounding alone share a bin.
    values = residuals.residual.astype(np.float32).astype(float)
    axes.hist(values, bins=min(40, 1 + math.isqrt(len(values))))
    axes.set(xlabel="target - prediction", ylabel="count")
