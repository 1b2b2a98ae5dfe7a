"""A result as a page of tables, and that page as text or as HTML that needs no other file and no script."""

from __future__ import annotations

import base64
import io
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torchfit.errors import require

if TYPE_CHECKING:
    from torchfit.losses._criterion import Array
    from torchfit.reports._plots import Chart
    from torchfit.reports._results import Comparison, Difference, Estimate, Report, WorstRow

ROWS_SHOWN = 20
WORST_SHOWN = 24
HTML_PURPOSE = "A report as HTML"


class PageTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    shown: int | None = None  # the rows beyond these are folded away


class Page(NamedTuple):
    title: str
    summary: str
    tables: list[PageTable]
    worst: PageTable | None = None
    pictures: Sequence[Array] = ()


def number(value: float) -> str:
    if np.isnan(value):
        return "undefined"
    if 0 < abs(value) < 0.001:
        return f"{value:.2e}"
    return f"{value:.4f}" if abs(value) < 1000 else f"{value:.6g}"


def label(name: str, width: int = 40) -> str:
    """A name cut to one short line."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= width else f"{name[: width // 2 - 1]}...{name[2 - width // 2 :]}"


def weakest_first(per_class: Mapping[str, Any]) -> list[str]:
    """Class names by rising F1, with the classes that the data lacks at the end."""
    return sorted(
        per_class, key=lambda name: per_class[name]["f1"].value if per_class[name]["support"] else 2
    )


def scalars(metrics: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """One entry per number: a short vector is spelt out, and a larger array is left to the attribute."""
    for name, result in metrics.items():
        if np.ndim(result.value) == 0:
            yield name, result
        elif np.ndim(result.value) == 1 and len(result.value) <= ROWS_SHOWN:
            for position, parts in enumerate(zip(*np.broadcast_arrays(*result), strict=True)):
                yield f"{name}[{position}]", type(result)(*parts)


def _interval(result: Estimate | Difference) -> str:
    return "" if np.isnan(result.low) else f"[{number(result.low)}, {number(result.high)}]"


def _cell(result: Estimate | None) -> str:
    return "" if result is None else f"{number(result.value)} {_interval(result)}".rstrip()


def _answer(answer: Any) -> str:
    if isinstance(answer, list):
        return label(", ".join(map(_answer, answer))) or "none"
    return label(answer) if isinstance(answer, str) else number(answer)


def _summary(result: Report | Comparison) -> str:
    groups = f" in {result.groups:,} groups" if result.groups else ""
    return f"{result.rows:,} rows{groups}, {100 * result.confidence:g}% confidence intervals"


def _metrics(report: Report) -> PageTable:
    header = ["metric", "value", "interval"]
    rows = [[name, number(result.value), _interval(result)] for name, result in scalars(report.metrics)]
    if report.baseline:
        header.append("predict the mean" if report.task == "regression" else "majority class")
        for row in rows:
            row.append(number(report.baseline[row[0]]) if row[0] in report.baseline else "")
    return PageTable("Metrics", header, rows)


def _classes(per_class: Mapping[str, Any]) -> PageTable:
    many = len(per_class) > ROWS_SHOWN
    columns = ["precision", "recall", "f1"]
    rows = [
        [label(name), *(_cell(per_class[name][key]) for key in columns), f"{per_class[name]['support']:,}"]
        for name in (weakest_first(per_class) if many else per_class)
    ]
    title = "Classes, lowest F1 first" if many else "Classes"
    return PageTable(title, ["class", *columns, "support"], rows, ROWS_SHOWN)


def _subgroups(report: Report) -> PageTable:
    """One column per subgroup while they are few; otherwise one row each, for the leading metrics."""
    results = {name: dict(scalars(metrics)) for name, metrics in report.by_group.items()}
    keys = list(next(iter(results.values())))
    keys = keys if len(results) <= 4 else keys[:4]
    grid = [["subgroup", "rows", *keys]] + [
        [label(name), f"{report.rows_by_group[name]:,}", *(_cell(metrics.get(key)) for key in keys)]
        for name, metrics in results.items()
    ]
    if len(results) > 4:
        return PageTable("Subgroups", grid[0], grid[1:], ROWS_SHOWN)
    header, *rows = map(list, zip(*grid, strict=True))
    return PageTable("Subgroups", header, rows)


def _worst(rows: list[WorstRow]) -> PageTable | None:
    if not rows:
        return None
    width = 2 if rows[0].target is None else 4
    cells = [[str(row.index), *map(_answer, row[1:width])] for row in rows]
    return PageTable("Worst rows", ["index", "loss", "target", "prediction"][:width], cells)


def of_report(report: Report, pictures: Sequence[Array]) -> Page:
    tables = [_metrics(report)]
    if report.per_class:
        tables.append(_classes(report.per_class))
    if report.by_group:
        tables.append(_subgroups(report))
    kind = {"other": "Model", "regression": "Regression"}.get(report.task, f"{report.task} classification")
    worst = _worst(report.worst(WORST_SHOWN))
    return Page(f"{kind.capitalize()} report", _summary(report), tables, worst, pictures)


def of_comparison(comparison: Comparison) -> Page:
    rows = [
        [name, *map(number, (result.a, result.b, result.value)), _interval(result), p_value(result.p_value)]
        for name, result in scalars(comparison.metrics)
    ]
    table = PageTable("Metrics", ["metric", "a", "b", "b - a", "interval", "p-value"], rows)
    return Page("Comparison of two models", _summary(comparison), [table])


def p_value(value: float) -> str:
    if np.isnan(value):
        return "undefined"
    return "<0.0001" if value < 0.0001 else f"{value:.4f}"


def _width(text: str) -> int:
    """Terminal columns: two for an East Asian character, and none for an accent."""
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return wide + sum(not unicodedata.combining(character) for character in text)


def _aligned(table: PageTable) -> str:
    rows = [table.header, *table.rows[: table.shown]]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))]
        lines.append("  ".join(cells).rstrip())
    if hidden := len(table.rows) + 1 - len(rows):
        lines.append(f"... and {hidden:,} more")
    return "\n".join([table.title, *lines])


def as_text(page: Page) -> str:
    return "\n\n".join([f"{page.title}: {page.summary}", *map(_aligned, page.tables)])


def as_html(template: str, page: Page, charts: list[Chart]) -> str:
    jinja2 = require("jinja2", HTML_PURPOSE)
    loader = jinja2.PackageLoader("torchfit.reports", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template).render(
        page=page,
        charts=[(chart.title, _address("svg+xml", chart.as_svg())) for chart in charts],
        pictures=[_address("png", _png(picture)) for picture in page.pictures],
    )


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _png(picture: Array) -> bytes:
    content = io.BytesIO()
    require("PIL.Image", HTML_PURPOSE, "pillow").fromarray(picture).save(content, format="png")
    return content.getvalue()
