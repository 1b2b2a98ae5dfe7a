"""A result as HTML that needs no other file and no script."""

from __future__ import annotations

import base64
import io
import threading
from typing import Any

from torchfit.errors import ignored_warnings, require
from torchfit.reports._page import Page
from torchfit.reports._plots import HEIGHT, WIDTH, Chart

_PURPOSE = "A report as HTML"
# The settings of matplotlib belong to the whole process, so threads take turns to change them.
_SETTINGS_LOCK = threading.Lock()


def render(template: str, page: Page, charts: list[Chart]) -> str:
    jinja2 = require("jinja2", _PURPOSE)
    loader = jinja2.PackageLoader("torchfit.reports", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(template).render(
        page=page,
        charts=[(chart.title, _svg(chart)) for chart in charts],
        pictures=[_png(picture) for picture in page.pictures],
    )


def _address(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _svg(chart: Chart) -> str:
    figure = require("matplotlib.figure", _PURPOSE).Figure((WIDTH, HEIGHT), layout="constrained")
    chart.on(figure.add_subplot())
    content = io.BytesIO()
    # Names stay text, so that the browser finds a font for any script that matplotlib's own font lacks.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "torchfit", "svg.image_inline": True}
    with (
        _SETTINGS_LOCK,
        require("matplotlib", _PURPOSE).rc_context(settings),
        ignored_warnings("Glyph .* missing|Matplotlib currently does not support"),
    ):
        figure.savefig(content, format="svg", dpi=150, metadata={"Date": None})
    return _address("svg+xml", content)


def _png(picture: Any) -> str:
    content = io.BytesIO()
    require("PIL.Image", _PURPOSE, "pillow").fromarray(picture).save(content, format="png")
    return _address("png", content)
